"""Work that several devices each do in full, and where the sharding that would have divided it was lost."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple

from shardlens.analysis.graph.dataflow import reachable
from shardlens.analysis.graph.flops import matmul_flops
from shardlens.analysis.values.intermediates import BRANCHES, CARRY, ENTER, LEAVE, Intermediates, Node
from shardlens.analysis.values.lost_splits import Trail, Trails, contracted_axes, gathers, is_constraint, stored
from shardlens.model.hlo.graph import Graph
from shardlens.model.hlo.operations import COLLECTIVES, MATMULS, REARRANGING, of_opcode
from shardlens.model.hlo.origin import Origin

LEAST_FLOPS = 1 << 28
LEAST_SHARE = 0.2
"""Of a device's FLOPs. Good layouts leave small matmuls, such as a router's, unsplit."""
LEAST_BYTES = 16 << 20

Cause = Literal["asked", "operation", "summed", "swollen", "never split"]

_NO_WORK = REARRANGING | COLLECTIVES | {"parameter", "constant", "broadcast", "iota", CARRY, BRANCHES, ENTER, LEAVE}


class _Blame(NamedTuple):
    trails: Trails
    cause: Cause
    at: Node | None
    squares: bool


class RepeatedWork:
    """The matmuls, or else the large arrays, that are repeated for one cause on one line."""

    def __init__(
        self, nodes: list[Node], blamed: dict[Node, _Blame], repeated: dict[Node, int], shares: dict[Node, float]
    ) -> None:
        matmuls = [node for node in nodes if node in shares]
        self.nodes = matmuls or nodes
        self.node = node = max(self.nodes, key=lambda each: (shares.get(each, 0), each.bytes or 0))
        """The heaviest."""
        trails, self.cause, at, squares = blamed[node]
        self.at = at or node
        """The constraint that asks for it, the operation that loses the split, or else `node`."""
        self.trail, self.copies = trails[node], repeated.get(node, node.axes.devices)
        self.idle = trails.idle
        """The mesh axes that do not divide the work."""
        self.share = sum(shares[each] for each in matmuls) or None
        """Of a device's FLOPs, what splitting would save. None if these are not matmuls."""
        ends = {trails[each].end for each in nodes}
        self.constraints = _constraints(trails, ends)
        """All that ask for it unsplit. Any one of them would undo a fix."""
        operands = [trails.through(matmuls[0], each) for each in matmuls[0].inputs[:2]] if matmuls else []
        self.would_sum = any(t.end in ends and trails.would_sum(matmuls[0], side, t) for side, t in enumerate(operands))
        """Whether the split that was lost lay along a dimension that the first of the matmuls contracts."""
        self.gathered = next(filter(None, (stored(each.split) for each in operands if each.split)), None)
        """The argument that was split, and is gathered for that matmul."""
        batch = node.array.dims[: len(node.instruction.numbers("lhs_batch_dims"))]
        self.stack = math.prod(dim or 1 for dim in batch) if squares else None
        """If the matmuls multiply the array by itself, how many matrices each takes at once."""


def find_repeats(arrays: Intermediates, partitioned: Callable[[], Graph | None]) -> list[RepeatedWork]:
    """Find work that several devices each do in full: one entry for each line to blame, the heaviest first."""
    if arrays.axes.devices == 1:
        return []
    matmuls = {node: matmul_flops(node.instruction) or 0 for node in arrays.nodes if node.opcode in MATMULS}
    repeated, shares = _repeated_matmuls(matmuls, partitioned)
    divided = set(matmuls) - set(repeated)
    swollen = set(filter(_swells, divided))
    trails_of = cache(lambda idle: Trails(arrays.nodes, idle, repeated))
    by_end: dict[tuple[frozenset[str], Node], list[Node]] = defaultdict(list)
    for node in dict.fromkeys((*shares, *_repeated_arrays(arrays, divided, swollen))):
        idle = _idle(node, repeated.get(node))
        by_end[idle, trails_of(idle)[node].end].append(node)
    groups: dict[object, list[Node]] = defaultdict(list)
    blamed: dict[Node, _Blame] = {}
    for (idle, end), nodes in by_end.items():
        trails = trails_of(idle)
        cause, at = ("swollen", end) if end in swollen else _cause(trails, trails[nodes[0]])
        squares = _squares(trails, {node: shares[node] for node in nodes if node in shares})
        blamed |= dict.fromkeys(nodes, _Blame(trails, cause, at, squares))
        # An optimizer does the same to the gradient of every layer, and each of those is summed on its own line.
        groups[cause, squares or (at and at.origin.source)] += nodes
    found = [RepeatedWork(nodes, blamed, repeated, shares) for nodes in groups.values()]
    return sorted(found, key=lambda each: (-(each.share or 0), -(each.node.bytes or 0), each.trail.split is None))


def _idle(node: Node, copies: int | None) -> frozenset[str]:
    """The axes along which devices do the same work. `copies` is how many devices do, if it is a matmul."""
    sizes = node.axes.sizes
    idle = {axis for axis, size in sizes.items() if node.pieces.get(axis, 1) < size}
    if copies and copies < (node.copies or 1):  # The others each make a term of its sum.
        left, right = contracted_axes(node, 0), contracted_axes(node, 1)
        choices = (idle - summed for summed in (left & right, left, right, left | right))
        idle = next((axes for axes in choices if math.prod(sizes[axis] for axis in axes) == copies), idle)
    return frozenset(idle)


def _cause(trails: Trails, trail: Trail) -> tuple[Cause, Node | None]:
    """Say why a split is lost, and which operation is to blame."""
    loss = trail.end
    if trail.split is None:
        return "never split", None
    if trails.is_sum(trail):
        return "summed", loss
    if of_opcode(loss.opcode).role in ("along", "solver"):
        return "operation", loss

    def onward(node: Node) -> list[Node]:
        return [u for u in node.users if trails[u].end is loss and (u.opcode not in MATMULS or loss.opcode == CARRY)]

    # Propagation also runs backwards, so what asks for the whole array may come some steps after the loss.
    if constraint := next(filter(is_constraint, reachable([loss], onward)), None):
        return "asked", constraint
    # Left to itself, a matmul keeps the split of its operands' rows. So its out_sharding asks for this.
    return "asked" if loss.opcode == "dot" else "operation", loss


def _constraints(trails: Trails, ends: set[Node]) -> list[Node]:
    """Those that hold what comes from `ends` unsplit. The gradient of weights has no batch to split."""
    operands = (each for node in trails if node.opcode in MATMULS for each in node.inputs)
    weights = {each.array.dims for each in operands if trails[each].end not in ends and stored(each)}
    return [
        node
        for node in trails
        if node.size > 1
        and is_constraint(node)
        and any(trails[each].end in ends for each in (node, *node.users) if each.array.dims == node.array.dims)
        and (trails[node].end in ends or not stored(node))
        and not (node.array.dims in weights and any(each.origin.backward for each in (node, *node.inputs)))
        and trails.idle.isdisjoint(node.pieces)
    ]


def _squares(trails: Trails, shares: dict[Node, float]) -> bool:
    """Whether these matmuls mostly multiply an array by itself again and again, as Newton-Schulz iterations do.

    However that array is split, each of them would gather it. For a single `x @ x.T` that is no worse than now.
    """
    forward = {node: share for node, share in shares.items() if not node.origin.backward}
    own = [node for node in forward if len({trails.through(node, each).end for each in node.inputs}) == 1]
    again = sum(node.runs or 3 for node in own) > 2 or any(trails.is_sum(trails[node]) for node in own)
    return again and 3 * sum(forward[node] for node in own) > 2 * sum(forward.values())


def _repeated_matmuls(
    matmuls: dict[Node, int], partitioned: Callable[[], Graph | None]
) -> tuple[dict[Node, int], dict[Node, float]]:
    """How many devices do each repeated matmul; and its share of a device's FLOPs, if together they matter."""
    suspects = [node for node, flops in matmuls.items() if flops and (node.copies or 1) > 1]
    if sum(matmuls[node] * (node.runs or 1) for node in suspects) < LEAST_FLOPS or not (graph := partitioned()):
        return {}, {}
    # A whole result may be summed or gathered from parts. Only the partitioner's own matmuls tell.
    local: dict[object, int] = defaultdict(int)
    for computation in graph.computations:
        for step in computation.steps:
            if step.opcode in MATMULS:
                identity = graph.origin(step).identity
                local[identity] = max(local[identity], matmul_flops(step) or 0)
    done = {node: min(flops, _local_flops(node.origin, local)) for node, flops in matmuls.items()}
    repeated = {}
    for node in suspects:
        copies = node.copies or 1
        if node.region:
            # Into how many parts it is cut, beyond those of its result.
            cuts = matmuls[node] * (node.bytes or 1) // max(1, done[node] * (node.array.bytes or 1))
            copies //= min(copies, max(1, cuts))
        else:
            copies = min(copies, done[node] * node.axes.devices // matmuls[node])
        if copies > 1:
            repeated[node] = copies
    wasted = {node: done[node] * (node.runs or 1) * (1 - 1 / copies) for node, copies in repeated.items()}
    total = sum(flops * (node.runs or 1) for node, flops in done.items())
    if sum(wasted.values()) < max(LEAST_FLOPS, LEAST_SHARE * total):
        return repeated, {}
    return repeated, {node: flops / total for node, flops in wasted.items()}


def _local_flops(origin: Origin, local: dict[object, int]) -> int:
    """In a function with several callers, the partitioned module names only the inner part of the way to it."""
    names = (origin.identity, *(origin.tags[:length] for length in range(len(origin.tags) - 1, 0, -1)))
    return next((local[name] for name in names if name in local), 0)


def _swells(matmul: Node) -> bool:
    """Whether every device gets the whole sum of a split matmul, though that is far larger than its operands.

    Tensor parallelism sums where the activations are narrowest, and a gradient is as large as its weights.
    """
    devices = matmul.axes.devices
    return (
        matmul.copies == devices
        and matmul.size > 2 * max((each.size for each in matmul.inputs), default=0)
        and any((each.copies or devices) < devices for each in matmul.inputs)
        and not (matmul.origin.gradient or gathers(matmul))
    )


def _repeated_arrays(arrays: Intermediates, divided: set[Node], swollen: set[Node]) -> list[Node]:
    """Large arrays that every device computes, but for those that a good layout has too."""
    devices = arrays.axes.devices
    whole = [node for node in arrays.nodes if (node.array.bytes or 0) >= LEAST_BYTES and node.copies == devices]
    if not whole:
        return []
    split = {node for node in arrays.nodes if node.size > 1 and node.copies != devices}
    # Data parallelism updates whole weights, FSDP gathers them, and tensor parallelism sums whole activations.
    intended: set[int] = set()
    for node in arrays.nodes:
        if node in divided and (node in split or not split.isdisjoint(node.inputs)):
            intended.update(each.size for each in (node, *node.inputs) if each not in split)
        elif node not in split and _sums(node) and not split.isdisjoint(node.inputs):
            intended.add(node.size)
    intended -= {node.size for node in swollen}
    if split:
        intended |= {node.size for node in arrays.arguments if node not in split}
    # A mask or a table of positions is no matter beside the activations that it is applied to.
    least = max((node.bytes or 0 for node in split), default=0)
    return [n for n in whole if n.opcode not in _NO_WORK and n.size not in intended and (n.bytes or 0) > least]


def _sums(node: Node) -> bool:
    return node.opcode == "all-reduce" or of_opcode(node.opcode).role in ("matmul", "reduction", "lookup", "scatter")
