"""Rules about collectives that are repeated, by a loop or in the code, and that could run once."""

import math
from collections import defaultdict
from collections.abc import Iterator

from shardlens.analysis.findings.fixes import Fix
from shardlens.analysis.findings.parts import Part, Waste
from shardlens.analysis.graph.dataflow import Dataflow, HloValue, is_state, reachable
from shardlens.analysis.traffic.attribution.reasons import lines_of
from shardlens.analysis.traffic.payload import Payload, behind_casts, uses_beyond_casts
from shardlens.analysis.traffic.program_summary import Analysis
from shardlens.model.hlo.graph import UNDEFINED, Instruction
from shardlens.model.units import format_bytes

_MOST_STEPS = 128
_MOST_COPIES = 64
_IMPURE = ("rng", "rng-get-and-update-state", "infeed", "recv", "recv-done", "custom-call", "parameter", UNDEFINED)
_LINEAR = ("add", "subtract", "negate", "convert", "bitcast", "reshape", "transpose")
_WRAPPERS = ("fusion", "fusion-start", "async-start")

Path = tuple[int, ...]


def in_loop(part: Part) -> Waste | None:
    collective, payload = part.collective, part.payload
    # FSDP gathers a weight anew for each microbatch, so as never to hold all weights at once. And the compiler's
    # collective matmul starts by passing on totals that are still zero.
    intended = part.cause.kind == "matmul" and collective.kind in ("all-gather", "collective-permute")
    if intended or not collective.loops:
        return None
    steady = _steady_loops(payload.operand, payload) if payload.operand else 0
    # Adding up after a reduce-scatter is meant: it keeps the total as small as a shard.
    adds = collective.kind == "all-reduce" and part.is_added_up
    summed = _summed_loops(payload.result, payload) if payload.result and adds else 0
    lengths = [loop.trips for loop in collective.loops[::-1][: max(steady, summed)]]
    iterations = None if None in lengths else math.prod(length or 0 for length in lengths)
    share = 1 if iterations is None else 1 - 1 / max(1, iterations)
    often = f"each of {iterations:,} iterations" if iterations else "every iteration"
    runs = f"The {collective.kind}{part.on} runs on {often} of a loop"
    if steady:
        return Waste(share, f"{runs}, with the same values every time.", Fix.BEFORE_THE_LOOP)
    return Waste(share, f"{runs}, and its results are only added up.", Fix.AFTER_THE_LOOP)


def _loops(payload: Payload) -> Iterator[tuple[Instruction, tuple[Instruction, ...]]]:
    """The loops around it, innermost first and up to the first conditional, each with its own callers."""
    callers = payload.transfer.site.callers
    for depth, caller in reversed(list(enumerate(callers))):
        if caller.opcode == "conditional" or (caller.opcode == "while" and not caller.operands):
            return
        if caller.opcode == "while":
            yield caller, callers[:depth]


def _steady_loops(operand: HloValue, payload: Payload) -> int:
    """In how many loops, from the innermost out, every iteration computes the same `operand`."""
    values, count = [operand], 0
    for loop, outer in _loops(payload):
        paths = _steady_inputs(values, loop, payload.flow)
        if paths is None:
            break
        values, count = [HloValue(loop.operands[0], path, outer) for path in paths], count + 1
    return count


def _steady_inputs(values: list[HloValue], loop: Instruction, flow: Dataflow) -> set[Path] | None:
    """The parts of the loop's state that `values` rest on; None unless every one is known never to change."""
    paths = set[Path]()
    makers = reachable(map(flow.maker, values), lambda value: map(flow.maker, value.operands()))
    for steps, value in enumerate(makers, 1):
        if is_state(value, loop):
            paths.add(value.path)
        elif value.instruction.opcode in _IMPURE or steps + len(value.instruction.operands) > _MOST_STEPS:
            return None
    return paths if all(flow.is_unchanged(loop, path) for path in paths) else None


def _summed_loops(result: HloValue, payload: Payload) -> int:
    """In how many loops, from the innermost out, `result` is only added to a total that nothing reads meanwhile."""
    flow, count = payload.flow, 0
    for loop, outer in _loops(payload):
        path = _total(result, loop, flow)
        tested, state = (flow.parameter(computation, 0) for computation in loop.callees)
        if path is None or state is None or _total(HloValue(state, path, (*outer, loop)), loop, flow) != path:
            break
        if tested and any(flow.uses(HloValue(tested, path), within=loop.callees[0])):
            break
        result, count = HloValue(loop, path, outer), count + 1
    return count


def _total(start: HloValue, loop: Instruction, flow: Dataflow) -> Path | None:
    """The one part of the loop's state into which all of `start` goes, by steps that are linear in it."""
    pending, ends = [start], set[Path]()
    for value in pending:
        for user, number, used, _ in flow.uses(value, within=loop.callees[1]):
            if user is None:
                ends.add(used.path)
                continue
            pending.append(HloValue(user, (), used.calls))
            if len(pending) >= _MOST_STEPS or not _is_linear(pending[-1], number, loop, flow):
                return None
    return ends.pop() if len(ends) == 1 else None


def _is_linear(step: HloValue, number: int, loop: Instruction, flow: Dataflow) -> bool:
    """Whether a step is linear in its operand of this number, in the same way in every iteration."""
    opcode = step.instruction.opcode
    if opcode == "multiply" or (opcode == "divide" and number == 0):
        return _steady_inputs([v for i, v in enumerate(step.operands()[:2]) if i != number], loop, flow) is not None
    # The TPU compiler selects zeros for the total on the first iteration.
    return opcode in _LINEAR or (opcode == "select" and number != 0)


def gathered_again(part: Part) -> Waste | None:
    gathers = part.once(_regathers).get(part.payload) if part.collective.kind == "all-gather" else None
    if not gathers:
        return None
    sources = {gather.blamed.source for gather in gathers}
    uses = f", for {lines_of(sources)}" if len(sources - {None}) > 1 else ""
    array = f"The array of {format_bytes(part.result_bytes)} used{part.on}"
    return Waste(1, f"{array} is gathered over {part.axes} {len(gathers)} times{uses}.", Fix.GATHER_ONCE)


def _regathers(analysis: Analysis) -> dict[Payload, tuple[Payload, ...]]:
    """For each gather that is needless, all the gathers of its array, starting with the one that could serve.

    FSDP gathers a weight again so as not to hold it meanwhile. So a gather counts only if it is in the same pass as the
    first, no checkpoint or barrier parts them, and neither's use waits for the other's.
    """
    alike, flow = defaultdict(list), Dataflow(through_barriers=False)
    for p in analysis.distinct_payloads:
        if p.kind == "all-gather" and p.operand and p.result:
            sent = p.operand.instruction.shape.partition("[")[0], p.size, p.groups
            alike[behind_casts(p.operand, flow), _callers(p), bool(p.blamed.backward), sent].append(p)
    found: dict[Payload, tuple[Payload, ...]] = {}
    for first, *others in (payloads[:_MOST_COPIES] for payloads in alike.values() if len(payloads) > 1):
        if early := _readers(first):
            again = [p for p in others if (late := _readers(p)) and not _waits(late, early) and not _waits(early, late)]
            found |= dict.fromkeys(again, (first, *again))
    return found


def _callers(payload: Payload) -> tuple[Instruction, ...]:
    return tuple(caller for caller in payload.transfer.site.callers if caller.opcode not in _WRAPPERS)


def _readers(payload: Payload) -> set[Instruction]:
    """The instructions of the gather's own computation that first compute with its result."""
    depth, uses = len(_callers(payload)), uses_beyond_casts(payload.result, payload.flow)
    return {used.calls[depth] if len(used.calls) > depth else user for user, _, used, _ in uses if user}


def _waits(late: set[Instruction], early: set[Instruction]) -> bool:
    """Whether one of `late` needs the result of one of `early`. What is scheduled before them all cannot."""
    first = min(instruction.line for instruction in early)
    operands = (operand for instruction in late for operand in instruction.operands)
    return not early.isdisjoint(reachable(operands, lambda each: each.operands if each.line > first else ()))
