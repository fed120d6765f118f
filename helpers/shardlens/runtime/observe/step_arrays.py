"""Turn what the taps and probes of a watched program heard into the model's arrays."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from shardlens.model.mesh import Mesh
from shardlens.model.placement import FEW_VALUES, ArrayLayout
from shardlens.model.report.values import type_text
from shardlens.model.watched_steps import HeldShard, WatchedArray, same_values
from shardlens.runtime.compat.backends import unreduced_kind
from shardlens.runtime.compat.replay import ReplayPoint
from shardlens.runtime.observe.shards import axis_name


@dataclass(eq=False)
class TappedValue:
    """One array of the program, and what it held in each iteration of the loops around it."""

    aval: Any
    at: ReplayPoint
    on: jax.sharding.AbstractMesh
    device_ids: tuple[int, ...]
    tiles: tuple[tuple[int, ...], np.ndarray | None] | None = None
    """What its probe heard."""
    held: dict[tuple[int, ...], dict[int, np.ndarray]] = field(default_factory=dict)

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(tuple(map(axis_name, self.on.axis_names)), tuple(self.on.axis_sizes), self.device_ids)

    @property
    def nbytes(self) -> int:
        """Of one iteration. Copies count once."""
        blocks = math.prod(self.on.shape[axis] for axis in (*self.on.manual_axes, *self.spec.unreduced))
        return blocks * self.aval.size * self.aval.dtype.itemsize

    @property
    def unreduced(self) -> tuple[str, ...]:
        return self._named(self.aval.sharding.spec.unreduced | self.aval.manual_axis_type.unreduced)

    def _named(self, axes: Any) -> tuple[str, ...]:
        return tuple(axis for axis in self.mesh.axes if axis in map(axis_name, axes))

    @property
    def by_compiler(self) -> bool:
        """Whether its type leaves open how it lies. The tap then takes all of it, to be cut as the probe tells."""
        return bool(self.on.auto_axes or self.aval.sharding.mesh.empty) and not self.unreduced

    @property
    def spec(self) -> jax.P:
        return jax.P() if self.by_compiler else self.aval.sharding.spec

    def arrays(self, devices: Sequence[Any]) -> dict[tuple[int, ...], WatchedArray]:
        """By iteration."""
        aval, mesh = self.aval, self.mesh
        wide = [axis for axis, size in zip(mesh.axes, mesh.sizes, strict=True) if size > 1]

        manual, kinds = self._named(self.on.manual_axes), aval.manual_axis_type
        reduced = self._named(kinds.reduced | aval.sharding.spec.reduced)
        marks = {"V": self._named(kinds.varying), "U": self.unreduced, "R": reduced}
        layout = dataclasses.replace(self.layout, unreduced=marks["U"], reduced=marks["R"])
        text = type_text(layout.dtype, aval.shape, layout.spec or [()] * aval.ndim, **marks)
        sizes = [-(-size // cut) for size, cut in zip(aval.shape, layout.cuts, strict=True)]
        indices = [
            tuple(
                slice(min(piece * step, size), min((piece + 1) * step, size)) if cut > 1 else slice(None)
                for piece, step, size, cut in zip(block, sizes, aval.shape, layout.cuts, strict=True)
            )
            for block in layout.blocks
        ]
        rows = {axis: mesh.groups_over([axis]) for axis in wide}
        cut = {
            axis for axis in wide if any(layout.blocks[p] != layout.blocks[row[0]] for row in rows[axis] for p in row)
        }
        drawn = not manual and layout.shard_shape == tuple(sizes)
        found = {}
        for iteration, held in self.held.items():
            values = [held.get(position) for position in range(mesh.size)]
            if self.by_compiler and cut:
                values = [None if value is None else value[at] for value, at in zip(values, indices, strict=True)]
            # With check_vma=False, as under pmap, no type tells blocks from copies. Their values do.
            own = marks["V"] if self.at.checks_vma else [a for a in manual if not _alike(values, rows.get(a, ()))]
            split = tuple(axis for axis in wide if axis in cut or axis in own)
            few = drawn and 0 < layout.size <= FEW_VALUES and not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
            found[iteration] = WatchedArray(
                text,
                mesh,
                tuple(map(HeldShard, devices, indices, values)),
                split,
                tuple(axis for axis in wide if axis in marks["U"]),
                tuple(axis for axis in wide if axis not in split and axis not in marks["U"]),
                dataclasses.replace(layout, values=tuple(values) if few else None) if drawn else None,
            )
        return found

    @cached_property
    def layout(self) -> ArrayLayout:
        """Inside a shard_map, over the axes that are not manual."""
        aval, mesh, spec = self.aval, self.mesh, axes_by_dimension(self.spec)
        layout = ArrayLayout.from_spec(mesh, spec, aval.shape, dtype=str(aval.dtype), itemsize=aval.dtype.itemsize)
        layout = dataclasses.replace(layout, reduction=unreduced_kind(aval.sharding.spec))
        if not self.tiles or self.tiles[1] is None or not self.by_compiler:
            return layout
        cuts, blocks = self.tiles[0], tuple(map(tuple, self.tiles[1].tolist()))
        if len(blocks) < mesh.size:  # Within a shard_map the compiler may count only the axes that are left to it.
            rows = mesh.groups_over(map(axis_name, (a for a in self.on.axis_names if a not in self.on.manual_axes)))
            blocks = tuple(block for _, block in sorted(pair for row in rows for pair in zip(row, blocks, strict=True)))
        # The device one step along an axis tells which dimension that axis splits, and how coarsely.
        steps = {a: blocks[math.prod(mesh.sizes[n + 1 :])] for n, a in enumerate(mesh.axes) if mesh.sizes[n] > 1}
        order = sorted((axis for axis in steps if any(steps[axis])), key=lambda axis: -max(steps[axis]))
        spec = [tuple(axis for axis in order if np.argmax(steps[axis]) == dim) for dim in range(aval.ndim)]
        named = ArrayLayout.from_spec(mesh, spec, [mesh.size] * aval.ndim)
        return dataclasses.replace(
            layout, cuts=cuts, blocks=blocks, spec=named.spec if named.blocks == blocks else None
        )


class WatchedOperation(NamedTuple):
    """One operation of the program, however often it runs."""

    at: ReplayPoint
    name: str
    params: dict[str, Any]
    operands: list[TappedValue]
    results: list[TappedValue]


def axes_by_dimension(spec: jax.P) -> list[tuple[str, ...]]:
    return [tuple(map(axis_name, e if isinstance(e, tuple) else [e] if e else [])) for e in spec.partitions]


def _alike(values: Sequence[np.ndarray | None], groups: Sequence[Sequence[int]]) -> bool:
    held = ([values[position] for position in group] for group in groups)
    return all(a is b or (a is not None and b is not None and same_values(a, b)) for a, *rest in held for b in rest)
