"""Walk the compiler's schedule, and add up the buffers that are live at each operation."""

import dataclasses
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from shardlens.analysis.graph.dataflow import Dataflow, HloValue
from shardlens.analysis.memory.provenance import BufferProducer, Provenance
from shardlens.model.hlo.buffers import Allocation, Assignment, Buffer
from shardlens.model.hlo.graph import Computation, Graph, Instruction
from shardlens.model.hlo.origin import Origin
from shardlens.model.hlo.shapes import Array, leaves, parse_shape
from shardlens.model.report.memory_use import MemoryUse
from shardlens.model.report.occupancy import Kind, LiveArray, Moment, Occupancy
from shardlens.model.report.sites import callers_of

_HOST = 5
"""XLA's number for the host's memory space."""
_ALIAS = re.compile(r"\{(\d*)\}: \((\d+), \{")
NO_WORK = ("parameter", "constant", "get-tuple-element", "tuple", "bitcast")


def _on_chip(allocation: Allocation, platform: str) -> bool:
    """A TPU's other spaces are small memories beside its cores. A GPU's are parts of its HBM."""
    return platform == "tpu" and allocation.space not in (0, _HOST)


def _counted(assignment: Assignment, platform: str) -> list[Allocation]:
    return [a for a in assignment.allocations if not (a.constant or a.space == _HOST or _on_chip(a, platform))]


def totals(assignment: Assignment, platform: str, capacity: int | None) -> MemoryUse:
    """The figures that the compiler gives only for a program that fits."""
    counted = _counted(assignment, platform)
    return MemoryUse(
        arguments=sum(a.size for a in counted if a.parameter),
        outputs=sum(a.size for a in counted if a.output),
        temporaries=sum(a.size for a in counted if not (a.parameter or a.output)),
        reused=sum(a.size for a in counted if a.parameter and a.output),
        capacity=capacity,
    )


def occupancy(graph: Graph, flow: Dataflow, assignment: Assignment | None, platform: str) -> Occupancy:
    provenance = Provenance(graph, flow)
    if assignment is None:
        return Occupancy(_largest_first(list(_signature(graph, provenance))))
    named = {i.name: i for computation in graph.computations for i in computation.instructions}
    schedule = [named.get(name) for name in assignment.schedule]

    def value_in(buffer: Buffer) -> HloValue | None:
        # The text leaves out the inside of an asynchronous operation, whose buffer is live from its start.
        instruction = named.get(buffer.instruction) or schedule[min(buffer.start, len(schedule) - 1)]
        return HloValue(instruction, () if instruction.opcode == "copy-start" else buffer.path) if instruction else None

    def describe(buffer: Buffer, kind: Kind, donated: bool = False) -> LiveArray:
        value = value_in(buffer)
        maker = provenance.maker(value) if value else BufferProducer(Origin(), "", "")
        if value and kind == "temporary" and provenance.is_saved(value, maker.origin):
            kind = "saved"
        return _live(buffer.array, buffer.size, kind, maker, donated)

    def temporaries(buffers: list[Buffer]) -> Iterator[tuple[Buffer, LiveArray]]:
        """A blank array that becomes a loop's state is told as what the loop writes into it."""
        states: dict[tuple[int, int], LiveArray] = {}
        for buffer in reversed(_without_overlaps(buffers)):
            value, later = value_in(buffer), states.get((buffer.offset, buffer.end + 1))
            array = later if later and value and provenance.is_blank(value) else describe(buffer, "temporary")
            if value and value.instruction.opcode == "parameter":
                states[buffer.offset, buffer.start] = array
            yield buffer, array

    held: list[LiveArray] = []
    stays: list[tuple[Buffer, LiveArray]] = []
    for allocation in _counted(assignment, platform):
        if not allocation.buffers:
            continue
        if allocation.parameter:
            held.append(describe(min(allocation.buffers, key=lambda b: b.start), "argument", allocation.output))
        elif allocation.output:
            held.append(describe(max(allocation.buffers, key=lambda b: (b.end, b.start)), "output"))
        else:
            stays += temporaries(allocation.buffers)
    saved, temporary = (_levels(stays, kind, len(schedule)) for kind in ("saved", "temporary"))
    work = {t for t, instruction in enumerate(schedule) if instruction and instruction.opcode not in NO_WORK}
    peak = max(range(len(schedule)), key=lambda t: (saved[t] + temporary[t], t in work))
    loops = _outermost_loops(graph)

    def moment(time: int) -> Moment:
        if (instruction := schedule[time]) is None:
            return Moment(saved[time], temporary[time], None, None)
        # The zeros that gradients start from are made long before the backward pass.
        backward = None if provenance.is_blank(HloValue(instruction)) else graph.origin(instruction).backward
        return Moment(saved[time], temporary[time], backward, loops.get(instruction.parent))

    return Occupancy(
        _largest_first(held + [array for buffer, array in stays if buffer.start <= peak <= buffer.end]),
        complete=True,
        moments=tuple(map(moment, sorted(work | {peak}))),
        on_chip=sum(a.size for a in assignment.allocations if _on_chip(a, platform)),
        host=sum(a.size for a in assignment.allocations if a.space == _HOST),
        constants=sum(a.size for a in assignment.allocations if a.constant),
    )


def _without_overlaps(buffers: list[Buffer]) -> list[Buffer]:
    """An operation that works in place, and a loop's state, have several buffers for the same bytes at one time."""
    kept: list[Buffer] = []
    latest: list[int] = []
    """Of `kept`, the last to have held each stretch of the allocation, by offset."""
    for buffer in sorted((b for b in buffers if b.size), key=lambda b: (b.start, b.end)):
        first = bisect_left(latest, buffer.offset + 1, key=lambda n: kept[n].offset + kept[n].size)
        last = bisect_left(latest, buffer.offset + buffer.size, key=lambda n: kept[n].offset)
        before = latest[first:last]
        if any(kept[n].end > buffer.end and kept[n].size >= buffer.size for n in before):
            continue
        for n in before:
            if kept[n].end >= buffer.start:
                kept[n] = kept[n]._replace(end=buffer.start - 1)
        latest[first:last] = [len(kept)]
        kept.append(buffer)
    return [buffer for buffer in kept if buffer.start <= buffer.end]


def _levels(stays: list[tuple[Buffer, LiveArray]], kind: str, length: int) -> list[int]:
    """The bytes of one kind that are live at each place in the schedule."""
    changes: Counter[int] = Counter()
    for buffer, array in stays:
        if array.kind == kind:
            changes[buffer.start] += buffer.size
            changes[buffer.end + 1] -= buffer.size
    return list(accumulate(changes[time] for time in range(length)))


def _outermost_loops(graph: Graph) -> dict[Computation, int]:
    """Numbers, for the computations that run inside a loop. A callee stands before its callers in the text."""
    numbers: dict[Instruction, int] = {}
    found: dict[Computation, int] = {}
    for computation in reversed(graph.computations):
        for caller in computation.callers[:1]:
            if caller.parent in found:
                found[computation] = found[caller.parent]
            elif caller.opcode == "while":
                found[computation] = numbers.setdefault(caller, len(numbers))
    return found


def _signature(graph: Graph, provenance: Provenance) -> Iterator[LiveArray]:
    """The arguments and outputs, which the text alone shows."""
    if not (graph.entry and (root := graph.entry.root)):
        return
    aliases = {int(output or 0): int(argument) for output, argument in _ALIAS.findall(graph.header or "")}
    donated = set(aliases.values())

    def arrays(instruction: Instruction, kind: Kind, is_donated: bool = False) -> Iterator[LiveArray]:
        shape = parse_shape(instruction.shape)
        for number, leaf in enumerate(leaves(shape)):
            if leaf and f"S({_HOST})" not in leaf.text and not (kind == "output" and number in aliases):
                maker = provenance.maker(HloValue(instruction, (number,) if isinstance(shape, tuple) else ()))
                yield _live(leaf, leaf.bytes or 0, kind, maker, is_donated)

    for parameter in graph.parameters:
        yield from arrays(parameter, "argument", parameter.index in donated)
    yield from arrays(root, "output")


def _live(array: Array, size: int, kind: Kind, maker: BufferProducer, donated: bool) -> LiveArray:
    padding = max(size - (array.bytes or size), 0)
    origin = maker.reader or maker.origin
    source, scope = origin.source, origin.scope if origin.source else ""
    return LiveArray(
        array.type, size, kind, source, scope, maker.operation, maker.argument, donated, padding, callers=origin.stack
    )


def _largest_first(arrays: list[LiveArray]) -> tuple[LiveArray, ...]:
    """XLA lists its allocations in no fixed order, so ties are settled here.

    Each array comes with its whole stack, and keeps the frames that tell it from others of its line.
    """
    frames = callers_of(array.callers for array in arrays)
    arrays = [dataclasses.replace(array, callers=own) for array, own in zip(arrays, frames, strict=True)]
    return tuple(sorted((a for a in arrays if a.bytes), key=lambda a: (-a.bytes, a.kind, a.argument, repr(a))))
