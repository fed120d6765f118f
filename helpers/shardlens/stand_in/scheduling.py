"""The rules that order a chip's work: to free memory early, and to compute while collectives are under way."""

import heapq
from collections import defaultdict
from graphlib import TopologicalSorter
from typing import NamedTuple

from shardlens.analysis.graph.calls import CallGraph
from shardlens.analysis.time.operation_time import RoughTimer
from shardlens.analysis.time.schedule import Player
from shardlens.model.hlo.graph import Computation, Instruction
from shardlens.model.hlo.operations import VIEWS
from shardlens.model.topology import HOP_SECONDS
from shardlens.stand_in.editing import Module, Replaced, Users, bytes_of, metadata, settle, tuple_shape

_ASYNCHRONOUS = {
    "cuda": ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute"),
    "tpu": ("all-gather", "collective-permute"),
}
"""What each compiler overlaps with other work by default."""
_MOST_UNDER_WAY = {"cuda": 1, "tpu": 2}


def list_memory_scheduler(module: Module) -> None:
    """ListMemoryScheduler: an operation that frees more memory than it takes runs as soon as it can.

    The CPU's order is depth first, which would keep every layer's activations until its weights are updated.
    """
    for body in module.bodies:
        body.instructions = _freeing_first(body)


def _freeing_first(body: Computation) -> list[Instruction]:
    users = Users(body)
    home: dict[Instruction, Instruction] = {}  # A bitcast lies in its operand's array.
    readers: dict[Instruction, set[Instruction]] = defaultdict(set)  # Those of each array that have yet to run.
    for each in body.instructions:
        home[each] = home[each.operands[0]] if each.opcode == "bitcast" else each
        readers[home[each]].update(user for user in users[each] if user.opcode != "bitcast")
    order: dict[Instruction, None] = {}

    def frees(each: Instruction) -> bool:
        """Whether it can run now, and is the last to read more bytes than it writes."""
        if any(o not in order for o in each.operands) or _is_a_call(each) or each.opcode in ("tuple", "copy"):
            return False
        last_read = {home[operand] for operand in each.operands if readers[home[operand]] == {each}}
        return each.opcode in VIEWS or sum(bytes_of(a) for a in last_read if not _is_argument(a)) > bytes_of(each)

    for start in body.instructions:
        pending = [start]
        while pending:
            if (each := pending.pop()) in order or (each is not start and not frees(each)):
                continue
            order[each] = None
            for array in dict.fromkeys(home[operand] for operand in each.operands):
                readers[array].discard(each)
                pending += readers[array] if len(readers[array]) == 1 else ()
            pending += reversed(users[each])
    return list(order)


def _is_argument(array: Instruction) -> bool:
    return (array.operands[0] if array.opcode in VIEWS else array).opcode == "parameter"


def latency_hiding_scheduler(module: Module) -> None:
    """LatencyHidingScheduler: a collective starts early enough to end in time, if other work can go between."""
    player = Player(RoughTimer(CallGraph(module.graph), module.topology))
    kinds, sending = _ASYNCHRONOUS[module.topology.chip.platform], set[Computation]()
    for body in module.bodies:
        barriers = {each for each in body.instructions if not sending.isdisjoint(each.callees)}
        if barriers or any(each.kind for each in body.instructions):
            sending.add(body)
        sends = {each: _seconds(module, each) for each in body.instructions if each.opcode in kinds}
        if sends:
            settle(body, _reorder(module, body, sends, barriers, player))


def _seconds(module: Module, collective: Instruction) -> float:
    """Only roughly: this decides how early it starts. The report's estimate times it on its own links."""
    topology, groups = module.topology, module.graph.groups[collective] or ((),)
    whole = max(bytes_of(collective), sum(map(bytes_of, collective.operands)))
    crosses = any(len({device // topology.domain_size for device in group}) > 1 for group in groups)
    bandwidth = min(topology.chip.link, topology.levels[-1].bandwidth) if crosses else topology.chip.link
    return (1 + (collective.opcode == "all-reduce")) * (whole / bandwidth + len(groups[0]) * HOP_SECONDS)


class _UnderWay(NamedTuple):
    """A collective whose end has been placed, and whose start has not."""

    collective: Instruction
    end: Instruction
    due: float
    """On the clock that runs backwards, when it has had all its time."""
    worked: float
    """The seconds of other work that lie after its end."""


def _reorder(
    module: Module, body: Computation, sends: dict[Instruction, float], barriers: set[Instruction], player: Player
) -> Replaced:
    """Schedule from the last instruction to the first. Gives the end of each collective that other work now overlaps.

    Work keeps its order where it can. A collective ends as late as its users allow, and starts no later than it did.
    None stays under way across one of the `barriers`, the loops and calls that need the links themselves.
    """
    users, place = Users(body), {each: number for number, each in enumerate(body.instructions)}
    sorter = TopologicalSorter({each: users[each] for each in body.instructions})
    sorter.prepare()
    ready_work: list[int] = []
    ready_sends: list[int] = []
    order: list[Instruction] = []
    under_way: list[_UnderWay] = []
    ends, clock, worked = Replaced(), 0.0, 0.0
    while sorter.is_active():
        for each in sorter.get_ready():
            heapq.heappush(ready_sends if each in sends else ready_work, -place[each])
        work = body.instructions[-ready_work[0]] if ready_work else None
        send = body.instructions[-ready_sends[0]] if ready_sends else None
        send_is_next = send and (work is None or place[send] > place[work])
        at_a_loop = work in barriers
        first = under_way[0] if under_way else None
        is_due = first and (work is None or at_a_loop or (first.due <= clock and place[work] < place[first.collective]))
        if send and len(under_way) < _MOST_UNDER_WAY[module.topology.chip.platform] and (send_is_next or not at_a_loop):
            heapq.heappop(ready_sends)
            order.append(end := _asynchronous(module, send))
            free = max(clock, under_way[-1].due) if under_way else clock  # The links carry one at a time.
            under_way.append(_UnderWay(send, end, free + sends[send], worked))
        elif first and (is_due or (send_is_next and first.due <= clock)):
            del under_way[0]
            clock = max(clock, first.due)
            if worked > first.worked:
                ends[first.collective] = first.end
                order.append(first.end.operands[0])
            else:  # Nothing went between, so it stays one instruction.
                order.remove(first.end)
                order.append(first.collective)
            sorter.done(first.collective)
        else:
            order.append(each := body.instructions[-heapq.heappop(ready_work)])
            seconds = _work_seconds(each, player)
            clock, worked = clock + seconds, worked + seconds
            sorter.done(each)
    body.instructions = order[::-1]
    return ends


def _work_seconds(each: Instruction, player: Player) -> float:
    if not _is_a_call(each):
        return max(player.timer.busy(each))
    return max(player.play(callee).seconds * (player.calls.runs(each, n) or 1) for n, callee in enumerate(each.callees))


def _is_a_call(each: Instruction) -> bool:
    return bool(each.callees) and each.opcode != "fusion"


def _asynchronous(module: Module, collective: Instruction) -> Instruction:
    """The end of the collective as a start and a done. XLA gives each kind of start a result of its own form."""
    kind, given = collective.opcode, [operand.shape for operand in collective.operands]
    if kind == "all-reduce":
        shape = collective.shape
    elif kind in ("all-gather", "collective-permute") and len(given) == 1:
        shape = tuple_shape([given[0], collective.shape])
    else:
        shape = tuple_shape([tuple_shape(given), collective.shape])
    start = module.new(collective.parent, f"{kind}-start", shape, collective.operands, collective.attributes)
    return module.new(collective.parent, f"{kind}-done", collective.shape, [start], metadata(collective))
