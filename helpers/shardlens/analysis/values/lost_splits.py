"""Follow an array that several devices hold alike back to the operation that lost its split."""

import re
from collections.abc import Container
from typing import NamedTuple

from shardlens.analysis.values.axes import UNNAMED
from shardlens.analysis.values.intermediates import CARRY, ENTER, LEAVE, Node
from shardlens.model.hlo.operations import ELEMENTWISE, MATMULS, REARRANGING, of_opcode, of_primitive

_WEIGHTS = re.compile(r"\bw\w?\d*(?:\b|_)|weight|param|kernel|model|table|embed", re.IGNORECASE)
_PASSES_ON = ELEMENTWISE | REARRANGING | {CARRY, ENTER, "slice", "dynamic-slice", "all-gather"}
_STACKS = ("concatenate", "pad", "dynamic-update-slice")
_FARTHEST = 40


class Trail(NamedTuple):
    """Where an array's elements come from."""

    end: Node
    """The operation that loses the split; or else the argument, or other first array, that never had one."""
    split: Node | None = None
    """The array as it was before that operation. None if it never was split."""
    size: int = 0
    """Of the smallest array on the way. A mean that is subtracted says little about the difference."""


def contracted_axes(matmul: Node, side: int, operand: Node | None = None) -> set[str]:
    """The axes that split the contracted dimensions of its left (0) or right (1) operand, or of one in its place."""
    dims = matmul.instruction.numbers("rhs_contracting_dims" if side else "lhs_contracting_dims")
    spec = (operand or matmul.inputs[side]).spec
    return {axis for dim in dims if dim < len(spec) for axis in spec[dim]}


def gathers(matmul: Node) -> bool:
    """Whether an operand is split along a dimension that the result keeps, and the result is not."""
    return matmul.opcode == "dot" and any(
        operand.split_over - matmul.split_over - contracted_axes(matmul, side)
        for side, operand in enumerate(matmul.inputs[:2])
    )


def is_constraint(node: Node) -> bool:
    """Whether it is how the user asks for a sharding."""
    primitive = node.origin.primitive
    if primitive == "shard_map":  # What the compiler adds inside one borrows its name.
        return node.opcode == "copy" and not node.region and any(user.opcode == ENTER for user in node.users)
    return of_primitive(primitive).role == "reshard" or primitive.startswith("all_gather")


def stored(node: Node) -> Node | None:
    """The argument of which it is a cast, a slice, a gathered copy or the like."""
    for _ in range(_FARTHEST):
        if node.opcode not in _PASSES_ON or not node.inputs:
            break
        node = max(node.inputs, key=lambda each: each.size)
    return node if node.opcode == "parameter" else None


class Trails(dict[Node, Trail]):
    """The trail of every array, for the mesh axes in `idle`. `repeated` are the matmuls that those do not divide."""

    def __init__(self, nodes: list[Node], idle: frozenset[str], repeated: Container[Node]) -> None:
        self.idle, self._repeated = idle, repeated
        # The second round brings what one iteration of a loop loses to the next.
        for _ in range(2 if any(node.opcode == CARRY for node in nodes) else 1):
            for node in nodes:
                self[node] = self._follow(node)

    def through(self, node: Node, operand: Node) -> Trail:
        """The trail that leads back through one operand."""
        if self._loses(node, operand):
            return Trail(node, operand, min(node.size, operand.size)) if node.size > 1 else Trail(node)
        trail = self.get(operand) or Trail(operand)
        return trail._replace(size=min(trail.size, node.size))

    def _loses(self, node: Node, operand: Node) -> bool:
        before, after = operand.pieces, node.pieces
        if node.opcode == LEAVE:
            return False
        if UNNAMED in before or UNNAMED in after:
            return (operand.copies or 1) < (node.copies or 1)
        return any(count > after.get(axis, 1) for axis, count in before.items() if axis in self.idle)

    def is_sum(self, trail: Trail) -> bool:
        """Whether the split is lost by summing over it. Nothing is wasted yet: each device does its own part."""
        end, split = trail.end, trail.split
        if split is None:
            return False
        if end.opcode in MATMULS:
            return end not in self._repeated and not gathers(end)
        return end.opcode == "all-reduce" or of_opcode(end.opcode).role == "reduction" or split.sharding.unreduced

    def _follow(self, node: Node) -> Trail:
        if not node.inputs:
            return Trail(node, None, node.size)
        if node.opcode in MATMULS:
            side = max(range(len(node.inputs[:2])), key=lambda side: self._rank(node, side))
            return self.through(node, node.inputs[side])._replace(size=node.size)
        trails = [self.through(node, operand) for operand in node.inputs]
        if node.opcode == "gather":  # A lookup has the batch of its indices.
            return next((trail for trail in trails[::-1] if trail.split), trails[-1])._replace(size=node.size)
        if node.opcode in _STACKS:  # One layer's gradient stands for the stack of them all.
            parts = zip(trails, node.inputs, strict=True)
            trails = [t._replace(size=node.size) if t.split and t.size >= part.size else t for t, part in parts]
        return max(trails, key=lambda t: (t.size >= node.size, bool(t.split), not self.is_sum(t), t.size))

    def _rank(self, matmul: Node, side: int) -> tuple[int, ...]:
        """How well an operand explains it. FSDP gathers weights by design, and leaves the dividing to the batch."""
        operand = matmul.inputs[side]
        trail = self.through(matmul, operand)
        here = trail.end is matmul
        matters = (here and matmul not in self._repeated) or not self._is_weights(matmul, side, trail)
        return matters, bool(trail.split), not here, not self.is_sum(trail), operand.size

    def _is_weights(self, matmul: Node, side: int, trail: Trail) -> bool:
        """By its name, or as the right operand of `x @ w` with its rows split."""
        argument = stored(matmul.inputs[side])
        if argument is None:
            return False
        return bool(_WEIGHTS.search(argument.name)) or (side == 1 and self.would_sum(matmul, 1, trail))

    def would_sum(self, matmul: Node, side: int, trail: Trail) -> bool:
        """Whether the split that an operand lost lay along a dimension that the matmul contracts."""
        if not trail.split or trail.split.array.dims != matmul.inputs[side].array.dims:
            return False
        return not self.idle.isdisjoint(contracted_axes(matmul, side, trail.split))
