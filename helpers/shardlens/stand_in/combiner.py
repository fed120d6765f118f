"""The rule by which many small all-reduces pay their latency once."""

import heapq
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

from shardlens.analysis.graph.dataflow import reachable
from shardlens.model.hlo.graph import Computation, Instruction
from shardlens.stand_in.editing import Module, Replaced, bytes_of, element_of, settle, tuple_shape

_MOST_BYTES = 30 << 20
"""XLA's default for xla_gpu_all_reduce_combine_threshold_bytes."""


@dataclass(eq=False)
class _Batch:
    members: list[Instruction] = field(default_factory=list)
    after: set["_Batch"] = field(default_factory=set)
    """The batches that its operands come from."""


def all_reduce_combiner(module: Module) -> None:
    """AllReduceCombiner: all-reduces over the same devices, of which none needs another, are sent together."""
    for body in module.bodies:
        place, replaced = {each: number for number, each in enumerate(body.instructions)}, Replaced()
        for members in (batch.members for batch in _batches(module, body) if batch.members[1:]):
            shape = tuple_shape([each.shape for each in members])
            combined = module.clone(members[0], [each.operands[0] for each in members], shape)
            replaced |= module.merge(members, combined)
            place[combined] = place[members[-1]]
        if replaced:
            settle(body, replaced)
            _delay_users(body, place)


def _batches(module: Module, body: Computation) -> list[_Batch]:
    batches: list[_Batch] = []
    filling: dict[tuple, _Batch] = {}
    sources: dict[Instruction, set[_Batch]] = {}
    for each in body.instructions:
        sources[each] = set().union(*(sources[operand] for operand in each.operands))
        if each.opcode != "all-reduce" or each.shape.startswith("("):
            continue
        likeness = module.graph.groups[each], element_of(each), module.reduction(each)
        batch = filling.get(likeness)
        fits = batch and sum(map(bytes_of, (*batch.members, each))) <= _MOST_BYTES
        if not batch or not fits or batch in reachable(sources[each], lambda needed: needed.after):
            batches.append(batch := _Batch())
            if bytes_of(each) < _MOST_BYTES:
                filling[likeness] = batch
        batch.members.append(each)
        batch.after |= sources[each]
        sources[each] = {batch}
    return batches


def _delay_users(body: Computation, place: dict[Instruction, int]) -> None:
    """Schedule in the order of `place`, except that what needs a combined all-reduce waits for it."""
    number = {each: n for n, each in enumerate(body.instructions)}
    sorter = TopologicalSorter({each: each.operands for each in body.instructions})
    sorter.prepare()
    ready: list[tuple[int, int, Instruction]] = []
    body.instructions = []
    while sorter.is_active():
        for each in sorter.get_ready():
            heapq.heappush(ready, (place.get(each, -1), number[each], each))
        body.instructions.append(each := heapq.heappop(ready)[2])
        sorter.done(each)
