"""Name the mesh axes of a sharding. Compilers print some shardings as lists of devices, and rename axes in others."""

import math
from collections.abc import Container, Sequence
from functools import lru_cache
from typing import NamedTuple

from shardlens.model.hlo.sharding import Sharding
from shardlens.model.mesh import Mesh
from shardlens.model.report.values import Axes

UNNAMED = "?"


class Named(NamedTuple):
    spec: tuple[Axes, ...]
    """For each dimension, the slowest axis first. Empty if the array is whole."""
    unreduced: Axes
    manual: Axes


class MeshAxes:
    """The named axes of all the meshes that a program runs on."""

    def __init__(self, meshes: tuple[Mesh, ...], devices: int) -> None:
        self.meshes, self.devices = meshes, devices
        self.sizes: dict[str, int] = {}
        """Of every axis, in the mesh's order."""
        for mesh in meshes:
            self.sizes |= {axis: n for axis, n in zip(mesh.axes, mesh.sizes, strict=True) if axis not in self.sizes}
        self._named: dict[int, tuple[Named, Sharding]] = {}
        """By `id`, since a sharding over many devices is slow to hash. Holding the sharding keeps that valid."""

    def of(self, sharding: Sharding) -> Named:
        if id(sharding) not in self._named:
            self._named[id(sharding)] = named(sharding, sharding.block_of, sharding.term_of, self.meshes), sharding
        return self._named[id(sharding)][0]

    def ordered(self, axes: Container[str]) -> Axes:
        return tuple(axis for axis in self.sizes if axis in axes)


@lru_cache(maxsize=1024)
def named(sharding: Sharding, block_of: tuple[int, ...], term_of: tuple[int, ...], meshes: tuple[Mesh, ...]) -> Named:
    """Write a sharding with the axes of the first mesh that has axes for all of it.

    The subgroups are given apart, since `==` ignores them.
    """
    positions = range(len(sharding.tile_of))
    dims = [[sharding.index(position, dim) for position in positions] for dim in range(len(sharding.tiles))]

    def over(mesh: Mesh | None, index_of: Sequence[int], marked: bool) -> Axes:
        if not marked:
            return ()
        axes = _axes(index_of or range(mesh.size if mesh else 2), mesh)
        return tuple(sorted(axes, key=lambda axis: mesh.axes.index(axis) if mesh and axis in mesh.axes else 0))

    found = []
    for mesh in meshes or (None,):
        spec = tuple(_axes(index_of, mesh) for index_of in dims)
        found.append(Named(spec, over(mesh, term_of, sharding.unreduced), over(mesh, block_of, sharding.manual)))
    # Whole axes are a better name than parts of another mesh's axes.
    return min(found, key=lambda names: (UNNAMED in str(names), ":(" in str(names)))


def _axes(index_of: Sequence[int], mesh: Mesh | None) -> Axes:
    """The axes whose coordinates count up as `index_of` does. Part of an axis is written as Shardy does: "x:(1)2"."""
    pieces = max(index_of) + 1
    if pieces == 1:
        return ()
    if mesh is None or len(index_of) != mesh.size:
        return (UNNAMED,)
    strides = [math.prod(mesh.sizes[axis + 1 :]) for axis in range(len(mesh.sizes))]
    names, rebuilt, unit = list[str](), [0] * mesh.size, 1
    while unit < pieces:
        stride = index_of.index(unit) if unit in index_of else 0
        axis = next((a for a, low in enumerate(strides) if low <= stride < low * mesh.sizes[a]), None)
        if axis is None:
            return (UNNAMED,)
        end, size = strides[axis] * mesh.sizes[axis], 2
        while size * stride < end and index_of[size * stride] == size * unit:
            size += 1
        name = mesh.axes[axis]
        names.insert(0, name if size == mesh.sizes[axis] else f"{name}:({end // (stride * size)}){size}")
        rebuilt = [index + position // stride % size * unit for position, index in enumerate(rebuilt)]
        unit *= size
    return tuple(names) if rebuilt == list(index_of) else (UNNAMED,)
