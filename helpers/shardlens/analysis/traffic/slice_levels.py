"""Find the collectives that the TPU compiler has split into a part within the slices and a part between them.

A sum becomes a sum within each slice and then one between slices. If the first is a reduce-scatter, an all-gather
follows. A gather runs between slices first, and then within them.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from shardlens.analysis.graph.dataflow import HloValue, loop_of
from shardlens.analysis.traffic.payload import Payload
from shardlens.model.hlo.graph import Instruction
from shardlens.model.hlo.operations import REARRANGING

_MOVES = REARRANGING | {"pad", "slice", "dynamic-slice", "dynamic-update-slice", "concatenate"}
_MOST_HOPS = 32


def join_levels(payloads: Sequence[Payload], is_one: Callable[[Sequence[Payload]], bool]) -> None:
    """Set `earlier` and `levels` of each. A user may write the same steps, so `is_one` has the last word."""
    delivered = {p.flow.maker(p.result)._replace(calls=()): p for p in payloads if p.result}
    for payload in payloads:
        found = (delivered.get(value._replace(calls=())) for value in sources(payload))
        payload.earlier = next((earlier for earlier in found if earlier and earlier is not payload), None)
    pairs = [(p.earlier, p) for p in payloads if p.earlier and _is_second(p.earlier, p)]
    chains: dict[Payload | None, tuple[Payload, ...]] = {pair[1]: pair for pair in pairs if is_one(pair)}
    triples = [(*chains[p.earlier], p) for p in payloads if p.earlier in chains and _is_third(chains[p.earlier], p)]
    # Where the compiler has peeled an iteration off a loop, a part has several copies, and belongs to several chains.
    for chain in (*chains.values(), *filter(is_one, triples)):
        for payload in chain:
            payload.levels = chain


def sources(payload: Payload) -> Iterator[HloValue]:
    """What made its operand, nearest first, back through the padding and joining that comes before a transfer.

    The compiler may put a part off until the next iteration of a loop, or until after the last.
    """
    flow, pending = payload.flow, [payload.operand] if payload.operand else []
    for value in map(flow.maker, islice(pending, _MOST_HOPS)):
        yield value
        instruction, target = value.instruction, value.instruction.word("custom_call_target")
        loop = loop_of(instruction.parent) if instruction.opcode == "parameter" else instruction
        if loop and loop.opcode == "while" and loop.operands:
            pending += filter(None, [flow.next_iteration(loop, value.path), HloValue(loop.operands[0], value.path)])
        elif instruction.opcode in _MOVES or joins_padded(instruction) or target == "ZeroCrop":
            pending += value.operands()[: 2 if instruction.opcode.startswith("dynamic") else _MOST_HOPS]


def joins_padded(instruction: Instruction) -> bool:
    """Whether it is a concatenation as the TPU compiler writes one: the maximum of its padded parts."""
    return instruction.opcode == "maximum" and any(operand.opcode == "pad" for operand in instruction.operands)


def _is_second(first: Payload, second: Payload) -> bool:
    if second.is_between_slices:
        return first.sums and second.sums and not first.is_between_slices
    return first.gathers and second.gathers and first.is_between_slices


def _is_third(pair: Sequence[Payload], third: Payload) -> bool:
    first, second = pair
    return second.kind == "all-reduce" and second.sums and third.gathers and third.groups == first.groups
