"""Which device holds which part of an array."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from shardlens.model.errors import ShardlensError
from shardlens.model.mesh import Groups, Mesh
from shardlens.model.report.values import type_text
from shardlens.model.units import plural

Block = tuple[int, ...]
"""One piece of an array that is cut evenly: which piece, from 0, along each dimension."""

FEW_VALUES = 128
"""An array with more elements than this is drawn without its values, and they stay on the devices."""

REDUCTIONS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True, eq=False)
class ArrayLayout:
    """Plain data, so it can be pickled. Tuples that speak of devices go by position in the mesh."""

    shape: tuple[int, ...]
    mesh: Mesh
    """Without axes for one device; with one axis called "" for devices that no named mesh arranges."""
    cuts: tuple[int, ...]
    """Into how many pieces each dimension is cut."""
    blocks: tuple[Block, ...]
    spec: tuple[tuple[str, ...], ...] | None = None
    """The mesh axes that split each dimension, the slowest first; None if that is unknown or kept secret."""
    dtype: str = ""
    itemsize: int | None = None
    unreduced: tuple[str, ...] = ()
    reduced: tuple[str, ...] = ()
    reduction: str = "sum"
    """How the partial values of an unreduced array combine: "sum", "max" or "min"."""
    values: tuple[np.ndarray | None, ...] | None = None
    """What each device holds, if the array is small. PRNG keys are given as text."""
    hosts: tuple[int, ...] | None = None
    """The process that each device belongs to, if there are several."""
    viewer: int = 0
    """The process that looked at the array."""
    on_device: bool = True
    """False for a NumPy array, which has one block and no device."""

    @classmethod
    def from_spec(
        cls,
        mesh: Mesh,
        spec: Iterable[str | Sequence[str] | None],
        shape: Sequence[int],
        *,
        dtype: str = "float32",
        itemsize: int | None = 4,
        unreduced: Collection[str] = (),
        reduced: Collection[str] = (),
    ) -> "ArrayLayout":
        """Place an array as a PartitionSpec with these entries would. It needs no devices."""
        entries = [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in spec]
        _check_spec(mesh, entries, shape, [*unreduced, *reduced])
        entries = (entries + [()] * len(shape))[: len(shape)]
        cuts, pieces = [], []
        for dim, axes in enumerate(entries):
            cut, piece = 1, np.zeros(mesh.size, int)
            for axis in map(mesh.axes.index, axes):
                along = np.arange(mesh.size) // math.prod(mesh.sizes[axis + 1 :]) % mesh.sizes[axis]
                cut, piece = cut * mesh.sizes[axis], piece * mesh.sizes[axis] + along
            if shape[dim] % cut:
                raise ShardlensError(
                    f"Dimension {dim} has size {shape[dim]}, which does not split evenly among the {cut} devices "
                    f"along {' and '.join(axes)}. Make it a multiple of {cut}, or split it over other axes."
                )
            cuts.append(cut)
            pieces.append(piece.tolist())
        blocks = tuple(zip(*pieces, strict=True)) if pieces else ((),) * mesh.size
        unreduced = tuple(axis for axis in mesh.axes if axis in unreduced)
        reduced = tuple(axis for axis in mesh.axes if axis in reduced)
        return cls(tuple(shape), mesh, tuple(cuts), blocks, tuple(entries), dtype, itemsize, unreduced, reduced)

    def filled(self, whole: np.ndarray | None = None) -> "ArrayLayout":
        """With each device's slice of `whole`, by default 0, 1, 2, ... A large or unreduced array stays empty."""
        if self.size > FEW_VALUES or self.unreduced:
            return self
        whole = np.arange(self.size).reshape(self.shape) if whole is None else whole
        return dataclasses.replace(self, values=tuple(np.asarray(whole[self.index(block)]) for block in self.blocks))

    def without_spec(self) -> "ArrayLayout":
        """The same placement with no word of the spec that gives it, to pose as a question."""
        return dataclasses.replace(self, spec=None)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def shard_shape(self) -> tuple[int, ...]:
        return tuple(size // cut for size, cut in zip(self.shape, self.cuts, strict=True))

    @property
    def bytes(self) -> int | None:
        """Of one copy of the whole array."""
        return None if self.itemsize is None else self.size * self.itemsize

    @property
    def shard_bytes(self) -> int | None:
        return None if self.itemsize is None else math.prod(self.shard_shape) * self.itemsize

    @property
    def terms(self) -> int:
        """How many partial values make up each element; 1 unless the array is unreduced."""
        return math.prod(self.mesh.sizes[self.mesh.axes.index(axis)] for axis in self.unreduced)

    @property
    def copies(self) -> int:
        """How many devices hold each shard, or each partial value."""
        return self.mesh.size // math.prod(self.cuts) // self.terms

    @property
    def copied_over(self) -> tuple[str, ...]:
        """The named axes along which devices hold the same."""
        if self.spec is None:
            return ()
        used = {*self.unreduced, *(axis for axes in self.spec for axis in axes)}
        return tuple(a for a, size in zip(self.mesh.axes, self.mesh.sizes, strict=True) if size > 1 and a not in used)

    @property
    def type(self) -> str:
        """In JAX's notation: "float32[8@dp,16]{U:tp}"."""
        if self.spec is None:
            return f"{self.dtype}[{','.join(map(str, self.shape))}]"
        return type_text(self.dtype, self.shape, self.spec, U=self.unreduced, R=self.reduced)

    def index(self, block: Block) -> tuple[slice, ...]:
        """Where `block` lies in the whole array, spelt as JAX spells a shard's index."""
        return tuple(
            slice(piece * size, (piece + 1) * size) if cut > 1 else slice(None)
            for piece, size, cut in zip(block, self.shard_shape, self.cuts, strict=True)
        )

    def addressable(self, position: int) -> bool:
        return self.hosts is None or self.hosts[position] == self.viewer

    @cached_property
    def holders(self) -> dict[Block, Groups]:
        """For each block, its copies. A copy is one device, or the devices whose partial values make it up."""
        found = defaultdict(list)
        for group in self.mesh.groups_over(self.unreduced):
            found[self.blocks[group[0]]].append(group)
        return {block: tuple(groups) for block, groups in found.items()}

    def value_of(self, block: Block) -> np.ndarray | None:
        """That part of the whole array, from the first copy that can be read."""
        for group in self.holders[block] if self.values else ():
            parts = [value for position in group if self.values and (value := self.values[position]) is not None]
            if len(parts) == len(group):
                with np.errstate(all="ignore"):
                    total = REDUCTIONS[self.reduction].reduce(parts, dtype=parts[0].dtype) if parts[1:] else parts[0]
                return np.asarray(total)
        return None

    @cached_property
    def copies_differ(self) -> bool:
        """Whether devices that should hold the same values do not, as `check_vma=False` allows."""
        if self.values is None or self.unreduced:
            return False
        for groups in self.holders.values():
            copies = [value for (position,) in groups if (value := self.values[position]) is not None]
            if any(((a != b) & ((a == a) | (b == b))).any() for a, b in pairwise(copies)):  # NaN is NaN
                return True
        return False


def _check_spec(mesh: Mesh, entries: list[tuple[str, ...]], shape: Sequence[int], marked: list[str]) -> None:
    if any(entries[len(shape) :]):
        raise ShardlensError(
            f"The spec has {plural(len(entries), 'entry')}, but the shape {tuple(shape)} has only {len(shape)}. "
            "Give one entry for each dimension of the array."
        )
    named = [axis for axes in entries for axis in axes] + marked
    for axis in named:
        if axis not in mesh.axes:
            raise ShardlensError(f"The mesh ({mesh}) has no axis {axis!r}. Name one of its axes.")
        if named.count(axis) > 1:
            raise ShardlensError(f"The spec names {axis!r} twice. A mesh axis can do only one job: drop one of them.")
