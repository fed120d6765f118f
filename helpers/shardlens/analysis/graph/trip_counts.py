"""How often a loop runs: as the compiler states it, or from its counter's start, step and bound."""

import operator
import re

from shardlens.analysis.graph.dataflow import Dataflow, HloValue, is_state
from shardlens.model.dtypes import element_bits
from shardlens.model.hlo.graph import Instruction, integer
from shardlens.model.hlo.loops import MIRRORED, fits_integer, iterations
from shardlens.model.hlo.shapes import array

_STATED = re.compile(r'known_trip_count\\?"\s*:\s*\{\s*(?:\\?"n\\?"\s*:\s*\\?"?(\d{1,18})\b|\})')
_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_DEEPEST_SUM = 4


def trip_count(loop: Instruction, flow: Dataflow) -> int | None:
    if stated := _STATED.search(loop.attribute("backend_config") or ""):
        return int(stated[1] or 0)
    root = loop.callees[0].root if loop.callees and loop.operands else None
    if root is None:
        return None
    test = flow.maker(HloValue(root))
    direction = test.instruction.word("direction") or ""
    if test.instruction.opcode != "compare" or len(test.instruction.operands) != 2 or direction not in MIRRORED:
        return None
    counter, limit = map(flow.maker, test.operands())
    if _constant(limit, flow) is None:
        counter, limit, direction = limit, counter, MIRRORED[direction]
    if not is_state(counter, loop):
        return None
    start = _constant(HloValue(loop.operands[0], counter.path), flow)
    step, bound = _step(loop, counter.path, flow), _constant(limit, flow)
    if start is None or step is None or bound is None:
        return None
    trips = iterations(direction, bound - start, step)
    return trips if trips is not None and _fits(start + trips * step, test.instruction.operands[0]) else None


def _fits(number: int, like: Instruction) -> bool:
    """Whether an integer of the type of `like` holds `number` without wrapping round."""
    shape = array(like.shape)
    bits = shape and element_bits(shape.element)
    if not shape or not bits or shape.element[0] not in "su":
        return False
    return fits_integer(number, bits, unsigned=shape.element[0] == "u")


def _step(loop: Instruction, path: tuple[int, ...], flow: Dataflow) -> int | None:
    update = flow.next_iteration(loop, path)
    if not update or update.instruction.opcode not in ("add", "subtract") or len(update.instruction.operands) != 2:
        return None
    left, right = map(flow.maker, update.operands())
    adds = update.instruction.opcode == "add"
    for counter, other in ((left, right), (right, left))[: 1 + adds]:
        if is_state(counter, loop) and counter.path == path and (step := _constant(other, flow)) is not None:
            return step if adds else -step
    return None


def _constant(value: HloValue, flow: Dataflow, depth: int = 0) -> int | None:
    value = flow.first_maker(value)
    instruction = value.instruction
    if instruction.opcode == "constant":
        return integer(instruction.arguments.strip("{} "))
    if depth == _DEEPEST_SUM or len(instruction.operands) > 2:
        return None
    parts = [part for operand in value.operands() if (part := _constant(operand, flow, depth + 1)) is not None]
    if len(parts) == len(instruction.operands) == 1 and instruction.opcode in ("convert", "reshape", "bitcast"):
        number = parts[0]
    elif len(parts) == 2 and instruction.opcode in _ARITHMETIC:
        number = _ARITHMETIC[instruction.opcode](*parts)
    else:
        return None
    return number if _fits(number, instruction) else None
