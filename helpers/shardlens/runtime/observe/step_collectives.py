"""The collectives of a watched program's operations: those that are written, and those that the compiler adds."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from shardlens.model.hlo.operations import PAIRWISE, SUMS, of_primitive
from shardlens.model.mesh import Groups
from shardlens.model.watched_steps import NO_SENDER, StepCollective, WatchedArray
from shardlens.runtime.compat.replay import SCOPE, permutes_in_mesh_order
from shardlens.runtime.observe.shards import axis_name
from shardlens.runtime.observe.step_arrays import WatchedOperation, axes_by_dimension

_SCOPE = re.compile(rf"{SCOPE}[\d_]+")
_RESHARDS = ("reshard", "sharding_constraint", "device_put", "jit")


class ScopedCollective(NamedTuple):
    """A collective of the partitioned module, and the named scopes beside it."""

    kind: str
    groups: Groups
    scope: str
    """That of its operation, or, if it reshards an operand, that of the operand's maker."""
    readers: list[tuple[str, bool]]
    """The scope of each instruction that reads it, and whether that is in the same loop and branch."""
    arrives_as: set[tuple[int | None, ...]]
    """The shapes in which those get arrays of its scope."""


def added_collectives(
    sent: Sequence[ScopedCollective], operations: Collection[WatchedOperation]
) -> dict[str | None, list[StepCollective]]:
    """The collectives that nobody wrote, by the scope of their operation. Under None are those between operations."""
    by_scope = {each.at.scope: each for each in operations}
    entries = defaultdict(list)
    for each in operations:
        if "entered" in each.params and each.operands and _must_move(each):
            entries[each.params["entered"]].append(each)
    found: dict[str | None, list[StepCollective]] = defaultdict(list)
    for kind, groups, scope, readers, arrives_as in sent:
        around = _SCOPE.findall(scope)
        owner = maker = by_scope.get(around[-1]) if around else None
        written = maker and written_by(maker)
        if written and (written.kind, set(map(frozenset, written.groups or ()))) == (kind, set(map(frozenset, groups))):
            continue
        if kind in SUMS and maker:
            summed = set(maker.results[0].mesh.axes_of(groups) or ())
            if summed & set(maker.results[0].unreduced):  # It is the first operation to finish that sum.
                users = (each for each in operations if maker.results[0] in each.operands)
                owner = next((each for each in users if not summed & set(each.results[0].unreduced)), None)
        elif readers and not (maker and kind not in PAIRWISE and arrives_as == {maker.results[0].layout.shard_shape}):
            scopes, beside = min((_SCOPE.findall(name), beside) for name, beside in readers)
            user = by_scope.get(scopes[-1]) if scopes and beside else None
            if ways_in := next((entries[name] for name in scopes if name in entries and name not in around[:-1]), None):
                user = next((each for each in ways_in if maker and each.operands[0] in maker.results), None)
                user = user or min(ways_in, key=lambda each: len(found.get(each.at.scope, ())))
            owner = maker if maker and _needs_no_reshard(maker, user) else user
        axes = owner.results[0].mesh.axes_of(groups, pairs=kind in PAIRWISE) if owner else None
        found[owner.at.scope if owner else None].append(StepCollective(kind, groups, axes, by_compiler=True))
    return found


def _needs_no_reshard(maker: WatchedOperation, user: WatchedOperation | None) -> bool:
    """Whether the user can take the maker's result as it lies. A collective between them is then the maker's own."""
    made = maker.results[0]
    in_place = user and (user.name in _RESHARDS or of_primitive(user.name).role == "elementwise")
    return max(made.layout.cuts, default=1) == 1 or bool(
        user and in_place and user.results[0].layout.blocks == made.layout.blocks
    )


def _must_move(entry: WatchedOperation) -> bool:
    """Whether some device lacks part of the block that a shard_map's `in_specs` give it."""
    if (spec := entry.operands[0].layout.spec) is None:
        return True
    wanted = [*axes_by_dimension(entry.params["spec"]), *[()] * len(spec)]
    return any(axes != target[: len(axes)] for axes, target in zip(spec, wanted, strict=False))


def written_by(operation: WatchedOperation) -> StepCollective | None:
    """The collective that an operation's primitive stands for, if it does."""
    known, params = of_primitive(operation.name), operation.params
    if known.role != "collective":
        return None
    named = params.get("axes", params.get("axis_name"))
    axes = tuple(axis_name(a) for a in (named if isinstance(named, tuple) else [named]) if not isinstance(a, int))
    if not axes:  # vmap has made it a sum along a dimension.
        return None
    groups = operation.results[0].mesh.groups_over(axes)
    if parts := params.get("axis_index_groups"):
        groups = tuple(tuple(group[n] for n in part) for group in groups for part in parts)
    if "perm" in params:
        rings = map(sorted, groups) if permutes_in_mesh_order() else groups
        groups = tuple((ring[a % len(ring)], ring[b % len(ring)]) for ring in rings for a, b in params["perm"])
    if "source" in params:  # A broadcast's sender comes first.
        groups = tuple((group[(n := params["source"])], *group[:n], *group[n + 1 :]) for group in groups)
    return StepCollective(known.opcodes[0], groups, axes)


def senders_of(
    operation: WatchedOperation,
    collectives: Sequence[StepCollective],
    operands: Sequence[WatchedArray],
    result: WatchedArray,
) -> tuple[np.ndarray, ...] | None:
    """For each device and each of its elements, the device that sent it. None unless values only move."""
    if not collectives or any(each.kind in SUMS or each.groups is None for each in collectives):
        return None
    last, shapes = collectives[-1], [getattr(shard.value, "shape", ()) for shard in result.shards]
    groups = last.groups or ()
    peers = {b: (a,) for a, b in groups} if last.kind in PAIRWISE else {p: group for group in groups for p in group}
    if last.by_compiler:
        if operation.name not in _RESHARDS or len(operands) != 1 or not (before := operands[0].layout):
            return None
        found = []
        for position, shard in enumerate(result.shards):
            holder = np.empty(before.shape, np.int16)
            for other in (*range(len(shapes)), *peers.get(position, ()), position):  # The nearest holder counts.
                holder[operands[0].shards[other].index] = other
            found.append(holder[shard.index].copy())
        return tuple(found)
    dim = operation.params.get("all_gather_dimension", operation.params.get("concat_axis"))
    if dim is None and last.kind not in ("collective-permute", "collective-broadcast"):
        return None
    found = []
    for position, shape in enumerate(shapes):
        senders = np.array(peers.get(position, [NO_SENDER]), np.int16)
        if dim is not None and shape:
            senders = senders.repeat(shape[dim] // len(senders)).reshape(-1, *[1] * (len(shape) - dim - 1))
        found.append(np.broadcast_to(senders if dim is not None and shape else senders[0], shape))
    return tuple(found)
