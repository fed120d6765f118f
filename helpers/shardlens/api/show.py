"""`sl.show`: a picture of an array, a mesh, a pytree, a report or a collective."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax

from shardlens.api.machine import show_machine
from shardlens.model.errors import ShardlensError
from shardlens.model.mesh import Mesh
from shardlens.model.placement import ArrayLayout
from shardlens.model.report.program import Collective, Finding, ProgramSummary
from shardlens.runtime.observe import shards
from shardlens.views.arrays.mesh_picture import draw_mesh
from shardlens.views.arrays.overview import draw_overview
from shardlens.views.arrays.placement_picture import draw_placements, placement_canvas
from shardlens.views.arrays.placement_text import placement_text
from shardlens.views.drawing.picture import Picture
from shardlens.views.reports.collective_picture import draw_collective

_MOST_NAMED = 6
"""More named arrays than this are drawn as an overview."""
_MESHES = (jax.sharding.Mesh, jax.sharding.AbstractMesh, Mesh)
_FORMS = "an array, a pytree of arrays, a mesh, a sharding with shape=, a report, one of its collectives or a target"


@dataclass(frozen=True, eq=False)
class Shard:
    """What one device holds."""

    device: Any
    """As in JAX's own shards; only a number if the placement has no real devices, or was pickled."""
    index: tuple[slice, ...]
    """Which part of the array, as in JAX's own shards."""
    _read: Callable[[], Any] = field(repr=False)

    @cached_property
    def value(self) -> Any:
        """A NumPy array, copied to the host when first asked for: the partial value, if the array is unreduced.

        None where there is only a shape, or the device belongs to another host.
        """
        return self._read()


class Placement(Picture):
    """Which device holds which part of one array. It shows as a picture in a notebook and as text in a terminal."""

    def __init__(self, layout: ArrayLayout, name: str = "", source: Any = None) -> None:
        super().__init__(placement_canvas(layout, name), placement_text(layout, name))
        self._layout, self._name, self._source = layout, name, source

    @cached_property
    def shards(self) -> tuple[Shard, ...]:
        """One for each device, in the order of the mesh."""
        layout, source = self._layout, self._source
        if not layout.on_device:
            return ()
        sharding = source if isinstance(source, jax.sharding.Sharding) else getattr(source, "sharding", None)
        devices = shards.devices_of(sharding)
        return tuple(
            Shard(devices[p] if devices else layout.mesh.device_id(p), layout.index(block), partial(self._value, p))
            for p, block in enumerate(layout.blocks)
        )

    @cached_property
    def _parts(self) -> dict[Any, jax.Array]:
        return shards.local_parts(self._source)

    def _value(self, position: int) -> Any:
        known = self._layout.values[position] if self._layout.values else None
        if not isinstance(self._source, jax.Array) or (known is not None and known.dtype.kind != "U"):
            return known
        shards.check_alive(self._source)
        part = self._parts.get(self.shards[position].device)
        return None if part is None else shards.to_host(part)

    def __reduce__(self) -> tuple[Any, ...]:
        return Placement, (self._layout, self._name)


def show(*things: Any, shape: Any = None, **named: Any) -> Any:
    """Draw where data lies, or how it moves. The picture displays itself, and has `.save("name.png")`.

    - `show(x)`: which device holds which part of an array or a ShapeDtypeStruct, as a `Placement`
    - `show(x=x, w=w)`: several arrays, named
    - `show(sharding, shape=(8, 4))`: what a sharding would do to an array of that shape, as a `Placement`
    - `show(params)`: an overview of a pytree, with bytes on each device
    - `show(mesh)`: the devices of a mesh
    - `show(report)`: a report's collectives, as a timeline
    - `show(report.collectives[0])`: one collective: its groups, and each device's data before and after
    - `show("h100:2x8")`: the chips or GPUs of a target, and their links
    - `show(mesh, target="h100:2x8")`: where each axis of a mesh lies on them, and which links it uses
    """
    if len(things) == 1 and list(named) == ["target"] and isinstance(things[0], _MESHES) and shape is None:
        return show_machine(named["target"], _mesh_of(things[0]))
    if len(things) + bool(named) != 1:
        raise ShardlensError("sl.show takes one thing, as in sl.show(x), or several by name, as in sl.show(x=x, w=w).")
    given = things or tuple(named.values())
    if shape is not None and not any(isinstance(thing, jax.sharding.Sharding | jax.P) for thing in given):
        raise ShardlensError("shape= goes only with a sharding, as in sl.show(sharding, shape=(8, 4)). Leave it out.")
    if len(given) == 1:
        return _show_one(given[0], "".join(named), shape)
    for name, thing in named.items():
        if not any(map(_is_placeable, jax.tree.leaves(thing, is_leaf=_is_placeable))):
            raise ShardlensError(
                f"Only arrays, shardings and pytrees of arrays can be drawn together, and {name}= is a "
                f"{type(thing).__name__}. Leave it out, or give it a call of its own."
            )
    if len(given) > _MOST_NAMED or not all(map(_is_placeable, given)):
        return _overview(named, shape)
    return draw_placements({name: _layout(thing, shape) for name, thing in named.items()})


def _show_one(thing: Any, name: str, shape: Any) -> Picture:
    if isinstance(thing, Placement):
        return Placement(thing._layout, name or thing._name, thing._source)
    if _is_placeable(thing):
        return Placement(_layout(thing, shape), name, thing)
    if isinstance(thing, jax.sharding.Mesh | jax.sharding.AbstractMesh):
        mesh = _mesh_of(thing)
        hosts = shards.hosts_of(list(thing.devices.flat) if isinstance(thing, jax.sharding.Mesh) else None)
        return draw_mesh(mesh, hosts, [kind.name for kind in thing.axis_types])
    if isinstance(thing, Mesh):
        return draw_mesh(thing)
    if isinstance(thing, Collective | Finding):
        return draw_collective(thing.collective if isinstance(thing, Finding) else thing)
    if isinstance(getattr(thing, "program", None), ProgramSummary):
        return thing.timeline()
    if isinstance(thing, str):
        return show_machine(thing)
    return _overview({name: thing} if name else thing, shape)


def _mesh_of(thing: Any) -> Mesh:
    if isinstance(thing, Mesh):
        return thing
    if thing.empty:
        raise ShardlensError("This mesh is empty. Make one with jax.make_mesh, and pass that.")
    return shards.mesh_of(thing)


def _is_placeable(thing: Any) -> bool:
    return shards.is_array(thing) or isinstance(thing, Placement | ArrayLayout | jax.sharding.Sharding | jax.P)


def _layout(thing: Any, shape: Any, *, values: bool = True) -> ArrayLayout:
    if isinstance(thing, Placement | ArrayLayout):
        return thing if isinstance(thing, ArrayLayout) else thing._layout
    if isinstance(thing, jax.P):
        raise ShardlensError(
            "A PartitionSpec names axes but no mesh. Write sl.show(jax.NamedSharding(mesh, spec), shape=(8, 4))."
        )
    if not isinstance(thing, jax.sharding.Sharding):
        return shards.layout_of(thing, values=values)
    if shape is None:
        raise ShardlensError("A sharding has no shape of its own. Give one: sl.show(sharding, shape=(8, 4)).")
    return shards.layout_of_sharding(thing, shape)


def _overview(tree: Any, shape: Any) -> Picture:
    leaves = jax.tree.leaves_with_path(tree, is_leaf=_is_placeable)
    arrays = [(jax.tree_util.keystr(path, simple=True, separator="."), x) for path, x in leaves if _is_placeable(x)]
    if not arrays:
        fix = " To see a function's collectives, write sl.show(sl.inspect(fn, *args))." if callable(tree) else ""
        raise ShardlensError(f"sl.show draws {_FORMS}. It found no array in this {type(tree).__name__}.{fix}")
    layouts = []
    for path, leaf in arrays:
        try:
            layouts.append((path, _layout(leaf, shape, values=False)))
        except ShardlensError as error:
            raise ShardlensError(f"At {path}: {error}") from None
    return draw_overview(layouts, others=len(leaves) - len(arrays))
