"""Device groups: the short forms that compilers print, and what the ids in them stand for.

Every function raises ShardlensError for groups that make no sense; the caller adds the line.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise

from shardlens.model.errors import ShardlensError
from shardlens.model.hlo.operations import PAIRWISE
from shardlens.model.limits import MAX_DEVICES
from shardlens.model.mesh import Groups, Mesh
from shardlens.model.units import plural

AxisRef = str | tuple[str, int, int]
"""A mesh axis by name, or the sub-axis `name:(m)k` as (name, m, k)."""

_MAX_RANK = 64
HAS_GLOBAL_FLAG = ("all-reduce", "all-gather", "reduce-scatter", "collective-reduce")


class TooManyDevices(ShardlensError):
    """Past the limit, which a reader refuses, where it only warns of other faults."""


def device_count(sizes: Iterable[int]) -> int:
    """The product of `sizes`, refused as soon as it passes the limit."""
    count = 1
    for size in sizes:
        count *= size
        if size < 1:
            raise ShardlensError(f"a grid of devices has an axis of size {size}")
        if count > MAX_DEVICES:
            raise TooManyDevices(f"it names more than {MAX_DEVICES:,} devices, which is the limit")
    return count


def iota(shape: Sequence[int], order: Sequence[int] | None = None) -> list[int]:
    """`arange(n).reshape(shape).transpose(order).ravel()`, which HLO writes `[2,4]T(1,0)`."""
    count = device_count(shape)
    if order is None:
        return list(range(count))
    if len(shape) > _MAX_RANK or sorted(order) != list(range(len(shape))):
        raise ShardlensError(
            f"T({','.join(map(str, order[:_MAX_RANK]))}) is no order of {plural(len(shape), 'dimension')}"
        )
    ids = [0]
    for dim in order:
        stride = math.prod(shape[dim + 1 :])
        steps = range(0, stride * shape[dim], stride)
        ids = [start + step for start in ids for step in steps]
    return ids


def _cut(ids: Sequence[int], size: int) -> Groups:
    return tuple(tuple(ids[start : start + size]) for start in range(0, len(ids), size))


def iota_groups(counts: Sequence[int], shape: Sequence[int], order: Sequence[int] | None = None) -> Groups:
    """The groups `[4,2]<=[2,4]T(1,0)`: `counts` is the number of groups and their size."""
    if len(counts) != 2 or device_count(counts) != device_count(shape):
        raise ShardlensError(
            f"groups of shape {list(counts[:8])} cannot be cut from {plural(device_count(shape), 'device')}"
        )
    return _cut(iota(shape, order), counts[1])


def groups_over(mesh: Mesh, axes: Sequence[AxisRef]) -> Groups:
    """The groups that span `axes` of `mesh`. The first of `axes` is slowest in a group."""
    count, sizes = device_count(mesh.sizes), dict(zip(mesh.axes, mesh.sizes, strict=True))
    if mesh.device_ids is not None and len(mesh.device_ids) != count:
        raise ShardlensError(f"a mesh of {plural(count, 'device')} lists {plural(len(mesh.device_ids), 'device id')}")
    if len(sizes) < len(mesh.axes):
        raise ShardlensError("a mesh names one axis twice")
    # An axis of size 8 is the range 1 to 8, and its sub-axis (m)k the range m to m * k.
    cuts = {name: {1, size} for name, size in sizes.items()}
    spans = []
    for axis in axes:
        name, before, size = (axis, 1, sizes.get(axis, 1)) if isinstance(axis, str) else axis
        if name not in sizes:
            raise ShardlensError(f"the mesh has no axis {name!r}")
        if before < 1 or size < 1 or sizes[name] % (before * size):
            raise ShardlensError(f"({before}){size} is no part of the axis {name!r}, of size {sizes[name]}")
        cuts[name] |= {before, before * size}
        spans.append((name, before, before * size))
    parts = [(name, low, high) for name in sizes for low, high in pairwise(sorted(cuts[name]))]
    inner = [
        dim
        for name, start, stop in spans
        for dim, (owner, low, high) in enumerate(parts)
        if owner == name and start <= low and high <= stop
    ]
    if len(set(inner)) < len(inner) or any(high % low for _, low, high in parts):
        raise ShardlensError("the groups' axes overlap")
    shape = [high // low for _, low, high in parts]
    ids = iota(shape, [dim for dim in range(len(parts)) if dim not in inner] + inner)
    return _cut([*map(mesh.device_id, ids)], math.prod(shape[dim] for dim in inner))


def resolve_groups(
    kind: str, written: Groups, *, has_channel: bool, global_ids: bool, replicas: int | None, partitions: int | None
) -> Groups | None:
    """Turn a collective's groups or pairs, as written, into positions: `replica * partitions + partition`.

    Empty groups stand for every id. A count of None is one that the text does not state: ids are then taken as they
    are written, and the result is None where it would rest on the count.
    """
    pairs = kind in PAIRWISE
    _check(written, pairs=pairs)
    n_replicas, n_partitions = replicas or 1, partitions or 1
    device_count((n_replicas, n_partitions))
    if global_ids:
        noun, limit = "devices", None if partitions is None else n_replicas * n_partitions
    elif has_channel and kind not in HAS_GLOBAL_FLAG:
        noun, limit = "partitions", partitions
    else:
        noun, limit = "replicas", replicas
    if not written and not pairs:
        if limit is None:
            return None
        written = (tuple(range(limit)),)
    highest = max(map(max, written), default=0)
    if limit is not None and highest >= limit:
        raise ShardlensError(f"its groups name id {highest}, but the module's count of {noun} is {limit}")
    if noun == "devices":
        return written
    if noun == "partitions":
        device_count((n_replicas, highest + 1))
        if n_replicas == 1:
            return written
        stride = partitions or highest + 1
        return tuple(tuple(r * stride + p for p in group) for r in range(n_replicas) for group in written)
    device_count((highest + 1, n_partitions))
    if not has_channel:
        return tuple(tuple(r * n_partitions + p for r in group) for group in written for p in range(n_partitions))
    if partitions is None:
        return None
    return tuple(tuple(r * partitions + p for p in range(partitions) for r in group) for group in written)


def _check(groups: Groups, *, pairs: bool) -> None:
    if not all(groups):
        raise ShardlensError("one of its groups is empty")
    ids = [member for group in groups for member in group]
    if min(ids, default=0) < 0:
        raise ShardlensError(f"its groups name id {min(ids)}")
    device_count([max(ids, default=0) + 1])
    if not pairs and len(set(ids)) < len(ids):
        raise ShardlensError("its groups name one device twice")
    if pairs and any(len(pair) != 2 for pair in groups):
        raise ShardlensError("its pairs are not all of one source and one target")
