"""What the shapes and shardings of the propagated module say of an operation that a collective serves."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

from shardlens.analysis.graph.dataflow import Dataflow, reachable
from shardlens.analysis.traffic.attribution.blame import why_moved
from shardlens.analysis.traffic.attribution.partitioned import PartitionedCollective
from shardlens.analysis.traffic.slice_levels import joins_padded
from shardlens.model.hlo.graph import Graph, Instruction
from shardlens.model.hlo.operations import of_opcode
from shardlens.model.hlo.shapes import array, leaves, parse_shape
from shardlens.model.hlo.sharding import Sharding

LONGEST_REWRITE = 64
_INDEXED = ("gather", "scatter", "dynamic-slice", "dynamic-update-slice")
"""Only their first operand is the array that they work on."""


class Shardings:
    def __init__(self, propagated: Graph, flow: Dataflow) -> None:
        self._graph, self._flow = propagated, flow

    def onward(self, start: Sequence[Instruction]) -> Iterator[Instruction]:
        """Their users, nearest first, and the users of those."""

        def users(each: Instruction) -> list[Instruction]:
            return self._flow.users(each) + (each.parent.callers if each is each.parent.root else [])

        return islice(reachable(start, users), len(set(start)), None)

    def sharding(self, instruction: Instruction) -> Sharding:
        sharding = self._graph.sharding(instruction, 0)
        if sharding is None and instruction.opcode == "get-tuple-element" and instruction.operands:
            sharding = self._graph.sharding(instruction.operands[0], instruction.index or 0)
        return sharding or Sharding()

    def split(self, instruction: Instruction, step: PartitionedCollective) -> list[int]:
        """Its dimensions that are split among the devices that talk in `step`."""
        return self.sharding(instruction).split_dims(_talkers(step))

    def is_uneven(self, instruction: Instruction, step: PartitionedCollective) -> bool:
        """Whether one of those dimensions does not divide among them."""
        shape, tiles = array(instruction.shape), self.sharding(instruction).tiles
        return shape is not None and any((shape.dims[dim] or 0) % tiles[dim] for dim in self.split(instruction, step))

    def leaves_split(self, operation: Sequence[Instruction], step: PartitionedCollective) -> bool:
        """Whether an operation leaves any result split among those devices. A loop or a shard_map may have several."""
        results = [each for each in operation if each.word("custom_call_target") == "SPMDShardToFullShape"]
        last = operation[-1]
        elements = (self._graph.sharding(last, n) for n in range(len(leaves(parse_shape(last.shape)))))
        shardings = (*map(self.sharding, results if last in results else [last]), *filter(None, elements))
        return any(sharding.split_dims(_talkers(step)) for sharding in shardings)

    def runs_whole(self, convolution: Instruction, step: PartitionedCollective) -> bool:
        """Whether every device computes all of a convolution whose result is to be split, as of a grouped one."""
        whole, split = array(convolution.shape), self.split(convolution, step)
        parts = [array(reader.shape) for reader in step.readers if reader.opcode == "convolution"]
        if not (whole and split and "group_count" in convolution.attributes):
            return False
        return any(part and all(part.dims[dim] == whole.dims[dim] for dim in split) for part in parts)

    def gathers_candidates(self, picks: Sequence[Instruction], step: PartitionedCollective) -> bool:
        """Whether a top_k or a sort, made of `picks`, chooses among entries of which no device could drop any more."""
        shard = array(step.instruction.operands[0].shape) if step.instruction.operands else None
        if not shard or not shard.dims:
            return False
        along, last = step.instruction.numbers("dimensions"), len(shard.dims) - 1
        if any(maker.primitive in ("top_k", "approx_top_k") for maker in step.makers):
            # The indices that a router picks are sorted to be routed, and a split batch needs no gathering.
            return shard.element.startswith(("f", "bf")) and (along != [0] or not last)
        best = leaves(parse_shape(picks[-1].shape))[0]
        k = best.dims[-1] if best and best.dims and self._graph.origin(picks[-1]).primitive == "top_k" else 0
        return along == [last] and (shard.dims[last] or 0) <= (k or 0)

    def _joins(self, instruction: Instruction) -> bool:
        rewritten = joins_padded(instruction) and self._graph.origin(instruction).primitive != "max"
        return rewritten or instruction.opcode in ("pad", "concatenate")

    def is_halo(self, grown: Instruction, step: PartitionedCollective) -> bool:
        """Whether it adds less than a shard to a split dimension, out of constants or of the array's own rows."""
        if not self._joins(grown):
            return False
        pending, sources = [grown], set()
        for part in islice(pending, LONGEST_REWRITE):
            if self._joins(part) or part.opcode in ("slice", "reverse", "broadcast", "constant"):
                pending += part.operands[:1] if part.opcode == "pad" else part.operands
            else:
                sources.add(part)
        before, after = array(sources.pop().shape) if len(sources) == 1 else None, array(grown.shape)
        if not before or not after or len(before.dims) != len(after.dims):
            return False
        tiles, moved = self.sharding(grown).tiles, array(step.instruction.shape)
        for dim in self.split(grown, step):
            length = before.dims[dim] or 0
            added, shard = (after.dims[dim] or 0) - length, length // tiles[dim]
            # Padding up to a length that divides is no halo, and a halo's own rows have to move in any case.
            beyond = not moved or len(moved.dims) != len(after.dims) or (moved.dims[dim] or 0) > added
            if 0 < added < shard and length % tiles[dim] == 0 and beyond:
                return any(user.opcode == "slice" for user in islice(self.onward([grown]), 8))
        return False

    def works_along(self, instruction: Instruction, step: PartitionedCollective) -> bool:
        """Whether a dimension that it works along is split, and the array that is moved is the one that it works on."""
        opcode, operands = instruction.opcode, instruction.operands
        if not operands or not why_moved(of_opcode(opcode)):
            return opcode in ("custom-call", "while", "call")
        if opcode in _INDEXED:
            first, *others = (self._graph.origin(operand) for operand in operands)
            if step.makers[0] != first and step.makers[0] in others and step.makers[0].identity:
                return False
            operands = operands[:1]
        split = {dim for operand in operands for dim in self.split(operand, step)}
        before, after = array(operands[0].shape), array(instruction.shape)
        if opcode == "reshape" and split and before and after:
            tiles = self.sharding(operands[0]).tiles
            return any(_loses_split(before.dims, after.dims, dim, tiles[dim]) for dim in split)
        if opcode not in ("gather", "scatter"):
            split |= set(self.split(instruction, step))
        if opcode in ("slice", "dynamic-slice", "concatenate") and before and after:
            return any(before.dims[dim] != after.dims[dim] for dim in split)
        return bool(split)


def _talkers(step: PartitionedCollective) -> tuple[int, ...]:
    return max(step.groups, key=lambda group: len(set(group)), default=())


def _loses_split(old: Sequence[int | None], new: Sequence[int | None], dim: int, pieces: int) -> bool:
    """Whether a reshape's new shape cannot keep a split of dimension `dim` of the old one."""
    lengths = [length or 0 for length in new]
    ahead = math.prod(length or 0 for length in old[:dim])
    start = next((d for d in range(len(new)) if math.prod(lengths[:d]) == ahead), len(new))
    for length in lengths[start:]:
        if not length or (length % pieces and pieces % length):
            return True
        pieces //= math.gcd(pieces, length)
    return pieces > 1
