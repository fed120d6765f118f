"""The arrays that the GPU's compiler has joined into one flat buffer, so that a single all-reduce sums them all.

XLA's AllReduceContiguous flattens each array, concatenates them, and slices the result apart again.
"""

from collections.abc import Iterator
from itertools import accumulate, islice, pairwise

from shardlens.analysis.graph.calls import CallGraph
from shardlens.analysis.graph.dataflow import HloValue
from shardlens.analysis.traffic.payload import Payload
from shardlens.analysis.traffic.transfers import Transfer
from shardlens.model.hlo.graph import Instruction, integers
from shardlens.model.hlo.shapes import Array, array

_MOST_LEVELS = 4
"""A concatenation of very many arrays is done in several steps."""
_RESHAPES = ("reshape", "broadcast_in_dim", "squeeze", "bitcast_convert_type")
"""The user's own, which the compiler may have merged into the step that ends the flattening."""


def pieces_of(calls: CallGraph, transfer: Transfer) -> list[tuple[Array, Payload]]:
    """The arrays in an all-reduce's buffer, in order, with their shapes outside it. Empty if it is no such buffer."""
    graph, buffer = calls.graph, next(iter(transfer.input_shapes), None)
    # Only the lack of a name tells the compiler's concatenation from the user's.
    if transfer.kind != "all-reduce" or graph.platform in ("cpu", "tpu") or not graph.has_metadata:
        return []
    if len(transfer.inputs) != 1 or not (flat := transfer.operand(0)) or not buffer or len(buffer.dims) != 1:
        return []
    operands = list(_joined(calls, flat, _MOST_LEVELS))
    shapes = [shape for operand in operands if (shape := _unflattened(calls, operand)) and shape.size]
    ends = list(accumulate((shape.size or 0 for shape in shapes), initial=0))
    if len(shapes) != len(operands) or ends[-1] != buffer.size:
        return []
    whole, merged = transfer.result(0), len(operands) > 1
    results = _slices(calls, whole, list(pairwise(ends))) if merged else [whole]
    return [
        _restored(shape, Payload(calls, transfer, operand, result, merged))
        for shape, operand, result in zip(shapes, operands, results, strict=True)
    ]


def _restored(shape: Array, piece: Payload) -> tuple[Array, Payload]:
    """Find a piece's shape outside the buffer, and set its own origin on it.

    The step that gives a result its shape back has taken the place, and the name, of the array's own all-reduce.
    """
    if piece.result is None:
        return shape, piece
    users = [use.user for use in islice(piece.flow.uses(piece.result), 2)]
    last = users[0] if len(users) == 1 and users[0] and users[0].opcode == "bitcast" else piece.result.instruction
    origin = piece.graph.origin(last)
    if origin.primitive in _RESHAPES:
        return shape, piece
    if piece.merged and origin.primitive:
        piece.own, piece.merged = origin, False
    return (_reshaped(shape, last) if last.opcode == "bitcast" else shape), piece


def _reshaped(shape: Array, other: Instruction) -> Array:
    """The other's shape, if it holds the same elements."""
    found = array(other.shape)
    return found if found and (found.element, found.size) == (shape.element, shape.size) else shape


def _joined(calls: CallGraph, flat: HloValue, levels: int) -> Iterator[HloValue]:
    maker = calls.flow.maker(flat)
    if levels and maker.instruction.opcode == "concatenate" and not calls.graph.origin(maker.instruction).path:
        for operand in maker.operands():
            yield from _joined(calls, operand, levels - 1)
    else:
        yield flat


def _unflattened(calls: CallGraph, operand: HloValue) -> Array | None:
    maker = calls.flow.maker(operand).instruction
    flat = array(operand.instruction.shape)
    if flat and maker.opcode == "bitcast" and maker.operands and not calls.graph.origin(maker).path:
        return _reshaped(flat, maker.operands[0])
    return flat


def _slices(calls: CallGraph, whole: HloValue | None, spans: list[tuple[int, int]]) -> list[HloValue | None]:
    """For each span of the buffer, the slice that takes it out again. None if there is not just one that reads it."""
    taken = []
    for user, _, used, _ in calls.flow.uses(whole) if whole else ():
        span = integers((user.attribute("slice") or "").partition("}")[0]) if user and user.opcode == "slice" else []
        if user is None or len(span) != 2:
            return [None] * len(spans)
        taken.append((span, HloValue(user, (), used.calls)))
    found = []
    for start, end in spans:
        readers = [(span, value) for span, value in taken if span[0] < end and start < span[1]]
        found.append(readers[0][1] if len(readers) == 1 and readers[0][0] == [start, end] else None)
    return found
