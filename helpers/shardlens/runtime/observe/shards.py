"""JAX's arrays, shardings and meshes, as the model's `ArrayLayout` and `Mesh`. Nothing is compiled or sent."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding

from shardlens.model.errors import ShardlensError
from shardlens.model.limits import MAX_DEVICES
from shardlens.model.mesh import Mesh
from shardlens.model.placement import FEW_VALUES, ArrayLayout
from shardlens.runtime.compat.backends import unreduced_kind

_FEW_DEVICES = 64
"""On more devices than this, values are not fetched."""


def is_array(thing: Any) -> bool:
    return isinstance(thing, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic)


def mesh_of(mesh: jax.sharding.Mesh | AbstractMesh) -> Mesh:
    """Describe a JAX mesh as the model's `Mesh`. An abstract mesh has no device ids."""
    if mesh.size > MAX_DEVICES:
        raise ShardlensError(f"The mesh has {mesh.size:,} devices. Draw one of at most {MAX_DEVICES:,}.")
    ids = None if isinstance(mesh, AbstractMesh) or mesh.empty else _numbers(list(mesh.devices.flat))
    return Mesh(tuple(map(axis_name, mesh.axis_names)), tuple(mesh.axis_sizes), ids)


def hosts_of(devices: Sequence[Any] | None) -> tuple[int, ...] | None:
    """The process of each device, unless they all share one."""
    hosts = tuple(device.process_index for device in devices or ())
    return hosts if len(set(hosts)) > 1 or any(hosts) else None


def devices_of(sharding: Sharding | None) -> list[Any] | None:
    """A sharding's devices, by position in the layout's mesh; None where there are no real devices."""
    if isinstance(sharding, NamedSharding):
        return None if isinstance(sharding.mesh, AbstractMesh) else list(sharding.mesh.devices.flat)
    return None if sharding is None else sorted(sharding.device_set, key=lambda device: device.id)


def layout_of(array: Any, *, values: bool = True) -> ArrayLayout:
    """Describe where a JAX array, a NumPy array or a ShapeDtypeStruct lies.

    Only a small array's values are copied to the host.
    """
    if isinstance(array, jax.core.Tracer):
        raise ShardlensError(
            "This value is being traced (inside jit, grad, vmap or shard_map), so no device holds it yet. "
            "Return it and call sl.show on the result, or print jax.typeof(x) here."
        )
    sharding = getattr(array, "sharding", None)
    if sharding is None:
        rank = len(array.shape)
        layout = ArrayLayout(array.shape, Mesh((), ()), (1,) * rank, ((0,) * rank,), on_device=False)
    else:
        layout = layout_of_sharding(sharding, array.shape)
    layout = dataclasses.replace(layout, dtype=str(array.dtype), itemsize=array.dtype.itemsize)
    if isinstance(array, jax.Array):
        check_alive(array)
    few = 0 < layout.size <= FEW_VALUES and layout.mesh.size <= _FEW_DEVICES
    if not values or not few or isinstance(array, jax.ShapeDtypeStruct):
        return layout
    if sharding is None:
        return dataclasses.replace(layout, values=(np.array(array),))
    parts = local_parts(array)
    held = [parts.get(device) for device in devices_of(sharding) or ()]
    return dataclasses.replace(layout, values=tuple(None if part is None else _drawable(part) for part in held))


def layout_of_sharding(sharding: Sharding, shape: Any) -> ArrayLayout:
    """Describe where this sharding puts an array of this shape, whatever its element type."""
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        sizes = None
    if sizes is None or any(size < 0 for size in sizes):
        raise ShardlensError(f"A shape is a tuple of whole numbers, none negative, such as (8, 4). Got {shape!r}.")
    layout = _named_layout(sharding, sizes) if isinstance(sharding, NamedSharding) else _other_layout(sharding, sizes)
    hosts = hosts_of(devices_of(sharding))
    return dataclasses.replace(layout, hosts=hosts, viewer=jax.process_index()) if hosts else layout


def local_parts(array: jax.Array) -> dict[Any, jax.Array]:
    """What each device of this process holds, still on that device. For an unreduced array, its partial value."""
    check_alive(array)
    sharding = array.sharding
    # addressable_shards refuses an unreduced array, and addressable_data gives a replicated one's first copy only.
    if not (isinstance(sharding, NamedSharding) and sharding.spec.unreduced):
        return {shard.device: shard.data for shard in array.addressable_shards}
    parts = [array.addressable_data(i) for i in range(len(sharding.addressable_devices))]
    return {next(iter(part.sharding.device_set)): part for part in parts}


def to_host(part: jax.Array) -> Any:
    """A NumPy copy of one device's part. PRNG keys have no NumPy form, and are returned as they are."""
    return part if jax.dtypes.issubdtype(part.dtype, jax.dtypes.prng_key) else np.array(part)


def _drawable(part: jax.Array) -> np.ndarray:
    if not jax.dtypes.issubdtype(part.dtype, jax.dtypes.prng_key):
        return np.array(part)
    data = np.asarray(jax.random.key_data(part)).reshape(part.size, -1)
    return np.array(["".join(f"{word:08x}" for word in key) for key in data]).reshape(part.shape)


def _numbers(devices: Sequence[Any]) -> tuple[int, ...]:
    """The devices' ids. CPU devices of several hosts have ids thousands apart, so those are counted from 0."""
    ids = tuple(device.id for device in devices)
    if devices[0].platform != "cpu" or jax.process_count() == 1:
        return ids
    places = {id_: place for place, id_ in enumerate(sorted(device.id for device in jax.devices("cpu")))}
    return tuple(places[id_] for id_ in ids)


def axis_name(name: Any) -> str:
    return "pmap" if name == "_internal_pmap_axis_name" else str(name)


def _named_layout(sharding: NamedSharding, shape: tuple[int, ...]) -> ArrayLayout:
    spec = sharding.spec
    entries = spec.partitions
    if any(entry is PartitionSpec.UNCONSTRAINED for entry in entries):
        raise ShardlensError(
            "P.UNCONSTRAINED leaves a dimension to the compiler, so there is no placement to draw yet. "
            "Run the function and call sl.show on its result."
        )
    layout = ArrayLayout.from_spec(
        mesh_of(sharding.mesh),
        [e if e is None else [axis_name(axis) for axis in (e if isinstance(e, tuple) else (e,))] for e in entries],
        shape,
        dtype="",
        itemsize=None,
        unreduced=[axis_name(axis) for axis in spec.unreduced],
        reduced=[axis_name(axis) for axis in spec.reduced],
    )
    return dataclasses.replace(layout, reduction=unreduced_kind(spec), on_device=not sharding.mesh.empty)


def _other_layout(sharding: Sharding, shape: tuple[int, ...]) -> ArrayLayout:
    devices = devices_of(sharding) or []
    try:
        indices, shard = sharding.devices_indices_map(shape), sharding.shard_shape(shape)
    except (ValueError, IndexError, AssertionError) as error:
        raise ShardlensError(
            f"This sharding does not fit the shape {shape}. Give the shape it was made for."
        ) from error
    ids = _numbers(devices)
    mesh = Mesh(("",), (len(ids),), ids) if ids[1:] else Mesh((), (), ids)
    cuts = tuple(size // part if part else 1 for size, part in zip(shape, shard, strict=True))
    blocks = [tuple((s.start or 0) // (n or 1) for s, n in zip(indices[d], shard, strict=True)) for d in devices]
    return ArrayLayout(shape, mesh, cuts, tuple(blocks))


def check_alive(array: jax.Array) -> None:
    if array.is_deleted():
        raise ShardlensError(
            "This array has been deleted, most likely because it was donated to a jitted function. "
            "Use that function's result, or look at the array before the call."
        )
