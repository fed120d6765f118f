"""Join an array of the optimized module to the collective that the partitioner made for it.

Just after partitioning nothing is fused or merged, so each collective stands right beside the operation that it serves.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from itertools import islice
from typing import NamedTuple

from shardlens.analysis.graph.dataflow import Dataflow, HloValue
from shardlens.analysis.graph.flops import is_matmul
from shardlens.analysis.traffic.payload import Payload, behind_casts, uses_beyond_casts
from shardlens.analysis.traffic.slice_levels import sources
from shardlens.model.hlo.graph import Computation, Graph, Instruction
from shardlens.model.hlo.operations import PAIRWISE, REARRANGING, SUMS
from shardlens.model.hlo.origin import Origin
from shardlens.model.hlo.shapes import size
from shardlens.model.mesh import Groups, covers

_MOST_HOPS = 12
_MOST_CHAINS = 1024

Chain = tuple[Instruction, ...]
"""Calls, outermost first."""
Clue = tuple[str, object]
"""What is known of a collective, such as ("user", the identity of an operation that uses its result)."""


def call_chains(graph: Graph) -> dict[Computation, list[Chain]]:
    """The chains of calls that lead to each computation. Where there is no choice, one empty chain.

    Since JAX 0.12.2 all calls of one shard_map share its body until it is inlined, so an instruction there stands for
    several operations, each with its own caller's line.
    """

    @cache
    def to(computation: Computation) -> list[Chain]:
        return [(*chain, call) for call in computation.callers for chain in to(call.parent)][:_MOST_CHAINS] or [()]

    return {computation: to(computation) if len(to(computation)) > 1 else [()] for computation in graph.computations}


def origin_by(graph: Graph, instruction: Instruction, chain: Chain) -> Origin:
    """The operation that an instruction stands for when it is reached by `chain`."""
    return reduce(graph.within, map(graph.origin, reversed(chain)), graph.origin(instruction))


class PartitionedCollective(NamedTuple):
    """A collective of the partitioned module, and the operations beside it."""

    instruction: Instruction
    groups: Groups
    own: Origin
    makers: list[Origin]
    """What made its operand, and on back through casts."""
    users: list[Origin]
    """What first uses its result, after any further steps of the same reshard."""
    readers: list[Instruction]
    """Those users' instructions."""
    chain: Chain
    """The calls that lead to it, if several share its computation."""
    folded: bool = False
    """Whether it stands for a run of all-reduces, of which `instruction` is the last."""


_Test = Callable[[PartitionedCollective], bool]


class Steps:
    """The collectives of the partitioned module, and the search among them."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._flow = graph, Dataflow(through_copies=False)
        self._found: dict[Payload, PartitionedCollective | None] = {}
        self._by_clue: dict[Clue, list[PartitionedCollective]] = defaultdict(list)
        for step in self._steps():
            sent = step.instruction
            clues: list[Clue] = [("any", None), ("name", sent.name), ("channel", sent.word("channel_id"))]
            for side, origins in {"own": [step.own], "maker": step.makers, "user": step.users}.items():
                clues += {(side, origin.identity) for origin in origins if origin.identity}
            if sent.kind in SUMS:
                clues.append(("size", _size(sent) or 0))
            if sent.kind in (*SUMS, "all-gather"):
                clues += _output_clues(HloValue(sent, (), step.chain), self._flow)
            for clue in clues:
                self._by_clue[clue].append(step)

    def _steps(self) -> Iterator[PartitionedCollective]:
        """One for each collective, and one more for each run of all-reduces, which XLA's AllReduceFolder makes one."""
        chains = call_chains(self._graph)
        runs: dict[tuple[Instruction, Chain], list[PartitionedCollective]] = {}
        for sent, groups in self._graph.groups.items():
            readers = list(self._readers(sent))
            for chain in chains[sent.parent]:
                own, *users = (origin_by(self._graph, each, chain) for each in (sent, *readers))
                makers = [origin_by(self._graph, v.instruction, v.calls) for v in self._makers(sent, chain)]
                step = PartitionedCollective(sent, groups or (), own, makers, users, readers, chain)
                yield step
                if sent.kind == "all-reduce" and sent.operands:
                    maker = self._flow.maker(HloValue(sent.operands[0], (), chain))
                    before = runs.get((maker.instruction, maker.calls)) or runs.get((maker.instruction, ()), [])
                    folded = [
                        step._replace(groups=_joined(first.groups, step.groups), makers=first.makers, folded=True)
                        for first in before
                    ]
                    runs[sent, chain] = [step, *folded[:_MOST_HOPS]]
                    yield from folded

    def all(self) -> list[PartitionedCollective]:
        """Each collective, as the partitioner made it."""
        return [step for step in self._by_clue["any", None] if not step.folded]

    def find(self, payload: Payload) -> PartitionedCollective | None:
        """By the collective's own tag; for a merged or nameless one, by that of the array's maker or user."""
        if payload not in self._found:
            self._found[payload] = None  # In a loop, two collectives may each be made from the other.
            if not payload.graph.domains:
                self._found[payload] = self._find_by_clues(payload)
            else:
                self._found[payload] = self.find_whole(payload.levels) if payload.levels else self._find_part(payload)
        return self._found[payload]

    def _find_by_clues(self, payload: Payload) -> PartitionedCollective | None:
        groups, channel, kinds = payload.groups or (), payload.instruction.word("channel_id"), _kinds(payload)

        def likeness(step: PartitionedCollective) -> tuple[bool, ...]:
            return step.own.primitive == payload.own.primitive, step.instruction.word("channel_id") == channel

        left: list[PartitionedCollective] = []
        for key in _clues(payload):
            steps = self._by_clue[key]
            found = [step for step in steps if step.instruction.kind in kinds and _same(step.groups, groups)]
            if not found and key == ("own", payload.own.tags):
                # The compiler may do one collective as several, or as one of another kind, and keeps its name.
                found = [step for step in steps if payload.gathers or (step.instruction.kind in SUMS) == payload.sums]
            if payload.sums:
                found = [step for step in found if _size(step.instruction) == payload.size] or found
            if key[0] == "size" and _operations(found) > 1:
                break
            left = ([step for step in found if step in left] if left else found) or left
            # A merged collective has the name and channel of one part only, so it takes further clues to choose.
            if left and (not payload.merged or _operations(left) == 1):
                break
        return max(left, key=likeness, default=None)

    def find_whole(self, levels: Sequence[Payload]) -> PartitionedCollective | None:
        """The one collective that the compiler has split into these, if it has."""
        groups, first = _joined(levels[0].groups or (), levels[1].groups or ()), levels[0]
        # If the partitioner made just such a first step, a sum of another size over all of the devices is not theirs.
        made = any(_same(step.groups, first.groups or ()) for step in self._by_clue["size", first.size])
        return self._nameless(
            levels, lambda step: _same(step.groups, groups) and (not made or _size(step.instruction) == first.size)
        )

    def _find_part(self, payload: Payload) -> PartitionedCollective | None:
        """A permute within and between slices is two, and a small sum may have been joined to others between them."""
        groups, pairs = payload.groups or (), payload.kind in PAIRWISE
        return self._nameless([payload], lambda step: _same(step.groups, groups)) or self._nameless(
            [payload], lambda step: set(groups) <= set(step.groups) if pairs else covers(step.groups, groups)
        )

    def _nameless(self, levels: Sequence[Payload], fits: _Test) -> PartitionedCollective | None:
        """On several slices a collective has no tag. Each clue narrows the choice, until one operation is left."""
        kinds, left = _kinds(levels[0]), None
        for clue in self._clues_on_slices(levels):
            steps = (step for step in self._by_clue[clue] if step.instruction.kind in kinds and not step.folded)
            found = [step for step in steps if (step.instruction in left if left else fits(step))]
            if _operations(found) == 1:
                return found[0]
            left = {step.instruction for step in found} or left
        return None

    def _clues_on_slices(self, levels: Sequence[Payload]) -> Iterator[Clue]:
        first, names = levels[0], levels[0].graph.former_names
        yield from (("name", names[level.instruction]) for level in levels if level.instruction in names)
        if first.earlier and (before := self.find(first.earlier)):
            yield "maker", before.own.identity
        for value in (*sources(first), *first.terms()):
            yield from _maker_clues(value, first.graph)
        for user in levels[-1].usage.users[:_MOST_HOPS]:
            yield from (("own", user.identity), ("user", user.identity))
        # A transfer between slices has a new channel, and a merged collective that of only one array.
        kept = (level.instruction for level in levels if not level.merged and level.instruction not in names)
        yield from (("channel", instruction.word("channel_id")) for instruction in kept)
        yield "any", None

    def _makers(self, sent: Instruction, chain: Chain) -> Iterator[HloValue]:
        value = HloValue(sent, (), chain)
        for _ in range(2 * _MOST_HOPS if sent.operands else 0):
            # What only one device holds is summed with the others' zeros.
            value = self._flow.first_maker(value.operand(value.instruction.opcode == "select"))
            maker = value.instruction
            if maker.opcode == "while" and sent.kind in SUMS and (last := self._flow.next_iteration(maker, value.path)):
                # A loop may leave several arrays, so go on to what made this one.
                yield value
                value, maker = last, last.instruction
            yield value
            # JAX 0.12 gives an unreduced array a dimension for each axis, of length 1 on a device, and reduces those.
            squeezes = maker.opcode == "reduce" and _size(maker) == size(maker.shape)
            moves = maker.opcode in REARRANGING or maker.opcode in ("all-gather", "select") or squeezes
            if not maker.operands or not (moves or (maker.opcode == "all-reduce" and sent.kind in SUMS)):
                return

    def _readers(self, sent: Instruction) -> Iterator[Instruction]:
        own, pending = self._graph.origin(sent).identity, [sent]
        # A copy with a tag is a sharding constraint. One with an argument's name is the compiler's own.
        passing = ("reshape", "transpose") if isinstance(own, tuple) else ("reshape", "transpose", "copy")
        for instruction in islice(pending, _MOST_HOPS):
            for user in self._flow.users(instruction):
                origin = self._graph.origin(user)
                if not origin.path or user.kind or (origin.identity == own and user.opcode in passing):
                    pending.append(user)
                else:
                    yield user


def _clues(payload: Payload) -> Iterator[Clue]:
    """The surest first. To follow an array takes time, so that waits until such a clue is asked for."""

    def later(*, outputs: bool) -> Iterator[Clue]:
        yield from (("user", user.identity) for user in payload.usage.users[:_MOST_HOPS])
        yield from _output_clues(payload.result if outputs else None, payload.flow)

    carried, doubtful = not payload.sums and payload.inherits and _is_carried(payload), list[Clue]()
    if carried:
        yield from later(outputs=True)
    if not payload.merged:
        yield "own", payload.own.identity
    for value in payload.terms():
        if payload.sums and _cuts_merged_matmul(value, payload.flow):
            doubtful += _maker_clues(value, payload.graph)
        else:
            yield from _maker_clues(value, payload.graph)
    if not carried:
        yield from later(outputs=payload.sums)
    if payload.sums:
        yield from (*doubtful, ("size", payload.size))


def _maker_clues(value: HloValue, graph: Graph) -> list[Clue]:
    return [("maker", graph.origin(maker).identity) for maker in (value.instruction, *value.calls[-1:])]


def _output_clues(start: HloValue | None, flow: Dataflow) -> list[Clue]:
    """The places among the program's results where an array is returned, with no arithmetic done on it."""
    return [("output", use.value.path) for use in uses_beyond_casts(start, flow) if not use.user]


def _is_carried(payload: Payload) -> bool:
    """Whether it comes from the state of a loop or a cond. Those arrays share one name, or have none."""
    return not payload.own.identity or bool({payload.own.primitive, payload.maker.origin.primitive} & {"while", "cond"})


def _operations(steps: Sequence[PartitionedCollective]) -> int:
    """How many operations of the program they serve."""
    return len({step.own.identity for step in steps})


def _cuts_merged_matmul(value: HloValue, flow: Dataflow) -> bool:
    """XLA's DotMerger makes one matmul of several that share an operand, and names all its slices after one of them."""
    if value.instruction.opcode != "slice" or not value.instruction.operands:
        return False
    return is_matmul(behind_casts(value.operand(0), flow, (*REARRANGING, "reduce")).instruction)


def _size(instruction: Instruction) -> int | None:
    """The number of elements of its first operand."""
    return size(instruction.operands[0].shape) if instruction.operands else None


def _kinds(payload: Payload) -> tuple[str, ...]:
    return ("all-gather",) if payload.gathers else SUMS if payload.sums else (payload.kind,)


def _same(a: Groups, b: Groups) -> bool:
    return a == b or set(map(frozenset, a)) == set(map(frozenset, b))


def _joined(first: Groups, second: Groups) -> Groups:
    """The groups of the one collective that two amount to, if one follows the other."""
    home = {position: group for group in first for position in group}
    return tuple({tuple(sorted(p for member in group for p in home.get(member, ()))) for group in second})
