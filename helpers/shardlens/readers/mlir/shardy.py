"""Shardy's meshes and shardings."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from shardlens.model.errors import ShardlensError
from shardlens.model.hlo.shapes import Array
from shardlens.model.mesh import Mesh
from shardlens.model.units import plural
from shardlens.readers.groups import AxisRef, device_count
from shardlens.readers.mlir.attributes import attribute, items, unquote
from shardlens.readers.mlir.syntax import NUMBER
from shardlens.readers.text.lines import STRING

_AXIS = re.compile(rf"({STRING})(?:\s*:\s*\(({NUMBER})\)\s*({NUMBER}))?")
_SHARDING = re.compile(rf"{STRING}|(<\s*+(?:@|mesh\s*+<))")


def axis_refs(text: str, pattern: re.Pattern[str] = _AXIS) -> tuple[AxisRef, ...]:
    """The axes in `{"a", "b":(1)2, ?}`, or in another form whose `pattern` has the same three groups."""
    return tuple((unquote(n), int(m), int(k)) if m else unquote(n) for n, m, k in pattern.findall(text))


def axis_name(axis: AxisRef) -> str:
    return axis if isinstance(axis, str) else axis[0]


def parse_mesh(text: str) -> Mesh:
    """The first `<["a"=2, "b"=2], device_ids=[3, 2, 1, 0]>` in `text`.

    `device_ids` are then places in the device assignment, as are the ids in a collective's groups.
    """
    opening = re.search(r"<\s*(?=[\[\"]|>)", text)
    if not opening:
        raise ShardlensError("the mesh has no list of axes")
    parts = items(text, opening.start())
    listed = [part for part in parts if not part.startswith("device_ids")]
    entries = items(listed[0]) if listed and listed[0].startswith("[") else listed
    axes = [re.fullmatch(rf"({STRING})\s*=\s*({NUMBER})", entry) for entry in entries]
    if not all(axes):
        raise ShardlensError('the axes of a mesh are written ["x"=4, "y"=2]')
    names, sizes = tuple(unquote(axis[1]) for axis in axes if axis), tuple(int(axis[2]) for axis in axes if axis)
    ids = tuple(map(int, re.findall(NUMBER, attribute(",".join(parts), "device_ids") or "")))
    count = device_count(sizes)
    if len(set(names)) < len(names):
        raise ShardlensError("a mesh names one axis twice")
    if names and ids and sorted(ids) != list(range(count)):
        raise ShardlensError(f"the mesh's device_ids are no order of its {plural(count, 'device')}")
    return Mesh(names, sizes, ids if names and ids and list(ids) != sorted(ids) else None)


def named_mesh(reference: str, meshes: Mapping[str, Mesh]) -> Mesh | None:
    """The mesh `@name` or `mesh<[...]>`; None if the text does not declare it."""
    return meshes.get(unquote(reference)) if reference.startswith("@") else parse_mesh(reference)


@dataclass(frozen=True)
class ShardySharding:
    mesh: Mesh
    dims: tuple[tuple[AxisRef, ...], ...]
    """The axes that split each dimension, major to minor."""

    def size(self, axes: Iterable[AxisRef]) -> int:
        sizes = dict(zip(self.mesh.axes, self.mesh.sizes, strict=True))
        parts = [(axis_name(axis), sizes.get(axis, 0) if isinstance(axis, str) else axis[2]) for axis in axes]
        for name, size in parts:
            if not size or name not in sizes:
                raise ShardlensError(f"the mesh has no axis {name!r}")
        return device_count(size for _, size in parts)

    def without(self, manual: Sequence[str]) -> "ShardySharding":
        """As it looks where the axes `manual` are manual."""
        return ShardySharding(self.mesh, tuple(tuple(axis for axis in dim if axis not in manual) for dim in self.dims))

    def pieces(self) -> list[int]:
        """Into how many pieces each dimension is cut."""
        return [self.size(dim) for dim in self.dims]


def local(tensor: Array, pieces: Sequence[int]) -> Array:
    """One device's part, padded as the compiler pads a dimension that does not divide."""
    if len(pieces) != len(tensor.dims):
        raise ShardlensError(f"a sharding of {plural(len(pieces), 'dimension')} does not fit {tensor}")
    return Array.of(tensor.element, tuple(n and -(-n // k) for n, k in zip(tensor.dims, pieces, strict=True)))


def shardings(text: str, meshes: Mapping[str, Mesh]) -> list[ShardySharding | None]:
    """Every `<@mesh, [{"a"}, {}]>` in `text`. None stands for one whose mesh is not declared."""
    found: list[ShardySharding | None] = []
    for match in _SHARDING.finditer(text):
        if match[1]:
            parts = items(text, match.start())
            if len(parts) < 2 or not parts[1].startswith("["):
                raise ShardlensError('a sharding is written <@mesh, [{"x"}, {}]>')
            mesh = named_mesh(parts[0], meshes)
            found.append(ShardySharding(mesh, tuple(map(axis_refs, items(parts[1])))) if mesh else None)
    return found
