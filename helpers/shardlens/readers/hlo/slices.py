"""A module for several TPU slices, made into one for all their devices.

The compiler prints the program of one slice. What goes to other slices is a `send` to the host and a `recv` from it,
with the collective's kind and its devices in their attributes. Each such pair becomes an asynchronous collective.
"""

import math
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import cache

from shardlens.model.domains import Domains
from shardlens.model.errors import ShardlensError
from shardlens.model.hlo.graph import Computation, Graph, Instruction
from shardlens.model.hlo.operations import PAIRWISE, SUMS
from shardlens.model.hlo.shapes import element, parse_shape, size
from shardlens.model.mesh import Groups
from shardlens.readers.groups import device_count
from shardlens.readers.hlo.module_devices import header_counts, tiled_devices

_KINDS = {
    "ALL_REDUCE": "all-reduce",
    "ALL_GATHER": "all-gather",
    "REDUCE_SCATTER": "reduce-scatter",
    "ALL_TO_ALL": "all-to-all",
    "RAGGED_ALL_TO_ALL": "ragged-all-to-all",
    "ONE_TO_ONE": "collective-permute",
}
_IDS_A_SLICE = 100_000
"""Device 3 of the second slice has the id 200003."""
_TYPE = re.compile(r'_xla_megascale_transfer_type\s*+=\s*+"?(\w*+)')
_KEY = re.compile(r'(?:_xla_host_transfer_rendezvous|MegascaleRendezvousKeyName)\s*+=\s*+"([^"]*+)"')
_SET = r"\{([\d,:\s]++)\}"
_PRODUCT = re.compile(rf'_xla_megascale_target\s*+=\s*+"{_SET}x{_SET}"')
_LISTED = re.compile(r'_xla_megascale_target\s*+=\s*+"?\{((?:\s*+\{[\d,>\s-]++\}\s*+,?)++)\s*+\}')
_RANGE = re.compile(r"(\d{1,9})(?::(\d{1,9}))?")
_ID = re.compile(r"\d{1,19}")
_OFFSETS = re.compile(r'ragged_operand_index\s*+=\s*+"?[1-9]')


class Slices:
    def __init__(self, graph: Graph, stated: int | None, device_ids: Sequence[int]) -> None:
        """`stated` is the user's count of all devices. `device_ids` has one for each position, if they are known."""
        self._graph = graph
        steps = [i for c in graph.computations for i in c.steps] if graph.platform in ("tpu", None) else []
        self._ends = [i for i in steps if i.opcode in ("send", "recv") and "megascale_transfer_type" in i.attributes]
        self._switches = [i for i in steps if _asks_for_its_slice(i)]
        self._targets = {i: targets for i in self._ends if i.opcode == "send" and (targets := self._read_targets(i))}
        known = len({each // _IDS_A_SLICE for each in device_ids}) > 1 and min(device_ids) >= _IDS_A_SLICE
        ids = device_ids if known else self._ids_in_order(stated)
        self._positions = {device: position for position, device in enumerate(ids)}
        members = defaultdict(list)
        for position, device in enumerate(ids):
            members[device // _IDS_A_SLICE].append(position)
        if members:
            graph.domains = Domains("slice", tuple(tuple(members[number]) for number in sorted(members)))
            graph.assumes_order = not known

    def _ids_in_order(self, stated: int | None) -> list[int]:
        """The ids of all devices, one slice after another. Empty if there is one slice."""
        counts = [count for count in header_counts(self._graph) if count]
        named = {device for groups in self._targets.values() for group in groups for device in group}
        each = math.prod(counts) if counts else 1 + max((device % _IDS_A_SLICE for device in named), default=0)
        found = [device // _IDS_A_SLICE for device in named] + [len(switch.callees) for switch in self._switches]
        totals = [stated if found else None]
        if self._graph.platform == "tpu" and counts:  # Before JAX 0.12, the parameters' shardings cover all slices.
            totals += map(tiled_devices, self._graph.parameters)
        count = max([1, *found, *(total // each for total in totals if total and total % each == 0)])
        if count == 1:
            return []
        try:
            device_count((count, each))
        except ShardlensError as error:
            raise ShardlensError(f"The module's {count:,} slices are refused: {error}.") from None
        return [number * _IDS_A_SLICE + device for number in range(1, count + 1) for device in range(each)]

    def _read_targets(self, send: Instruction) -> Groups | None:
        """Groups or pairs of device ids. "{1,2}x{0:3}" joins each of the devices 0 to 3 across slices 1 and 2."""
        if listed := _LISTED.search(send.attributes):
            return tuple(tuple(map(int, _ID.findall(group))) for group in listed[1].split("}")[:-1])
        if not (product := _PRODUCT.search(send.attributes)):
            return None
        slices, devices = (
            [range(int(first), int(last or first) + 1) for first, last in _RANGE.findall(part)]
            for part in product.groups()
        )
        try:
            device_count(sum(map(len, ranges)) for ranges in (slices, devices))
        except ShardlensError:
            return None
        numbers = [number for part in slices for number in part]
        return tuple(tuple(n * _IDS_A_SLICE + device for n in numbers) for part in devices for device in part)

    def join(self) -> None:
        """Call it once the graph has the groups of one slice."""
        if self._graph.domains:
            self._repeat_groups(self._graph.domains.members)
        for computation in dict.fromkeys(end.parent for end in self._ends):
            self._join_ends(computation)

    def _repeat_groups(self, slices: Groups) -> None:
        graph, local = self._graph, dict(self._graph.groups)

        def within(members: Sequence[int], groups: Groups) -> Groups:
            return tuple(tuple(members[p] for p in group) for group in groups if max(group) < len(members))

        everywhere = cache(lambda groups: tuple(group for members in slices for group in within(members, groups)))
        graph.groups.update({instruction: everywhere(groups) for instruction, groups in local.items() if groups})
        for switch in self._switches:
            # Where slices differ in their groups, each runs a branch of its own. One branch stands for them all.
            held = [list(_collectives_in(branch)) for branch in switch.callees[: len(slices)]]
            fullest = max(range(len(held)), key=lambda number: len(held[number]))
            if any([i.kind for i in each] != [i.kind for i in held[fullest]] for each in held if each):
                graph.problems.append(f"The slices run different collectives in the conditional on line {switch.line}.")
                continue
            for place, instruction in enumerate(held[fullest]):
                parts = (within(slices[n], local.get(each[place]) or ()) for n, each in enumerate(held) if each)
                graph.groups[instruction] = tuple(group for part in parts for group in part) or None
            switch.opcode, switch.callees = "call", (switch.callees[fullest],)
            switch.operands = switch.operands[fullest + 1 : fullest + 2]

    def _join_ends(self, computation: Computation) -> None:
        users: dict[Instruction, list[Instruction]] = defaultdict(list)
        for instruction in computation.instructions:
            for operand in instruction.operands:
                users[operand].append(instruction)
        ends = [end for end in self._ends if end.parent is computation and not _OFFSETS.search(end.attributes)]
        recvs: dict[str, deque[Instruction]] = defaultdict(deque)
        for recv in (end for end in ends if end.opcode == "recv"):
            recvs[_key(recv)].append(recv)
        for send in (end for end in ends if end.opcode == "send"):
            waiting = recvs[_key(send)]
            self._join_pair(send, waiting.popleft() if waiting else None, users)
        for recv in (recv for waiting in recvs.values() for recv in waiting):
            self._graph.problems.append(f"The recv on line {recv.line} from another TPU slice has lost its send.")

    def _join_pair(
        self, send: Instruction, recv: Instruction | None, users: dict[Instruction, list[Instruction]]
    ) -> None:
        graph, where = self._graph, f"The send on line {send.line} to another TPU slice"
        named = found[1] if (found := _TYPE.search(send.attributes)) else ""
        kind, groups = _KINDS.get(named), self._groups(send, _KINDS.get(named) in PAIRWISE)
        if kind is None:
            graph.problems.append(f"{where} is of an unknown kind, {named[:40]!r}, and is left out.")
            return
        if not send.operands or (recv is None and kind in ("all-gather", "reduce-scatter")):
            graph.problems.append(f"{where} has lost its {'recv' if send.operands else 'operand'}, and is left out.")
            return
        if groups is None:
            graph.problems.append(f"{where} names its devices in no known form.")
        done = next((user for user in users[recv] if user.opcode == "recv-done"), None) if recv else None
        data = send.operands[0]
        given, result = (str(element(parse_shape(end.shape), 0) or "") for end in (send, recv or send))
        # Sums travel in the shape of the chip's tiles. Where that pads nothing, keep the shape that the user knows.
        recast = data.opcode == "bitcast" and data.operands and size(data.operands[0].shape) == size(data.shape)
        if kind in SUMS and recast:
            data = data.operands[0]
            after = (user for taken in (users[done] if done else ()) for user in users[taken])
            cast = next((i.shape for i in after if i.opcode == "bitcast" and size(i.shape) == size(result)), result)
            given, result = data.shape, data.shape if size(data.shape) == size(result) else cast
        for user in users[send]:
            user.operands = []  # The send-done only says that the host has the array.
        send.opcode, send.operands = f"{kind}-start", [data]
        send.shape = result if kind == "all-reduce" else f"({given}, {result})"
        graph.groups[send] = groups
        graph.former_names[send] = _key(send).rpartition("_")[0]
        if done:
            done.opcode, done.operands = f"{kind}-done", [send]

    def _groups(self, send: Instruction, pairs: bool) -> Groups | None:
        targets = self._targets.get(send, ())
        devices = [device for group in targets for device in group]
        sound = all(len(pair) == 2 for pair in targets) if pairs else all(targets) and len(set(devices)) == len(devices)
        if not (devices and sound and all(device in self._positions for device in devices)):
            return None
        return tuple(sorted(tuple(self._positions[device] for device in group) for group in targets))


def _asks_for_its_slice(conditional: Instruction) -> bool:
    if conditional.opcode != "conditional" or not conditional.operands or not conditional.callees:
        return False
    return conditional.operands[0].word("custom_call_target") == "SliceId"


def _collectives_in(computation: Computation, depth: int = 4) -> Iterator[Instruction]:
    for step in computation.steps:
        if step.kind and not step.callees:
            yield step
        for callee in step.callees if depth else ():
            yield from _collectives_in(callee, depth - 1)


def _key(end: Instruction) -> str:
    """What pairs a send with its recv. Until the module is scheduled, it stands on the token that both take."""
    found = (_KEY.search(instruction.attributes) for instruction in (end, *end.operands[-1:]))
    return next((match[1] for match in found if match), "")
