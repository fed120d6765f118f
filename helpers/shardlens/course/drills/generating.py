"""What the generators share. A question's code is run as it is shown, so the two cannot disagree."""

import importlib
import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from shardlens.course.drills.kinds import DrillKind, Problem
from shardlens.model.units import listed
from shardlens.runtime.compat.state import restart_with_cpu_devices
from shardlens.runtime.devices import prepare_compilers

if TYPE_CHECKING:
    from shardlens.views.drawing.picture import Picture

DEVICES = 8
NAMES = (("dp", "tp"), ("x", "y"), ("data", "model"))
GRIDS = ((2, 2), (2, 4), (4, 2), (2, 3), (3, 2))
CUBE = (2, 2, 2)
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "int8": 1}

Axes = tuple[str, ...]
Split = tuple[Axes, ...]
"""The mesh axes on each dimension of an array."""
_Answer = TypeVar("_Answer", str, int)


@dataclass(frozen=True)
class Drawn:
    """A problem that was drawn at random, and the way to its picture."""

    problem: Problem
    draw: "Callable[[], Picture]"


class Redraw(Exception):
    """The numbers that were drawn make a poor question, as when two choices coincide."""


def generate(kind: DrillKind, seed: int) -> Drawn:
    """The same kind and seed give the same problem. This is for a worker, whose devices it may replace."""
    prepare_compilers()
    if len(jax.devices("cpu")) < DEVICES:
        restart_with_cpu_devices(DEVICES)
    module, _, function = kind.generator.partition(".")
    generator = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    rng = random.Random(f"{kind.name} {seed}")
    while True:
        try:
            return generator(rng)
        except Redraw:
            continue


@dataclass(frozen=True)
class DeviceGrid:
    """A question's mesh: devices 0, 1, 2, ... in order, on Explicit axes."""

    axes: Axes
    sizes: tuple[int, ...]

    @classmethod
    def sample(cls, rng: random.Random, shapes: Sequence[tuple[int, ...]] = GRIDS) -> "DeviceGrid":
        sizes = rng.choice(shapes)
        return cls(rng.choice(NAMES) if len(sizes) == 2 else ("x", "y", "z")[: len(sizes)], sizes)

    @cached_property
    def mesh(self) -> Mesh:
        devices = np.array(jax.devices("cpu")[: math.prod(self.sizes)]).reshape(self.sizes)
        return Mesh(devices, self.axes, axis_types=(AxisType.Explicit,) * len(self.axes))

    def size(self, axes: Iterable[str]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def subsets(self) -> list[Axes]:
        """Every set of its axes, the empty one first."""
        return [each for count in range(len(self.axes) + 1) for each in combinations(self.axes, count)]

    def sharding(self, split: Split, **kinds: Any) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*(axes or None for axes in split), **kinds))

    def put(self, values: np.ndarray, split: Split) -> jax.Array:
        return jax.device_put(values, self.sharding(split))

    def text(self, *, numbered: bool = False) -> str:
        """The sentence that opens a question."""
        axes = listed([f"`{axis}` = {size}" for axis, size in zip(self.axes, self.sizes, strict=True)])
        devices = f" Its devices are `{self.mesh.device_ids.tolist()}`." if numbered else ""
        return f"A mesh has the {'axes' if self.axes[1:] else 'axis'} {axes}.{devices}"

    def position(self, device: int) -> str:
        along = zip(self.axes, np.unravel_index(device, self.sizes), strict=True)
        return f"Device {device} is at {listed([f'`{axis}` = {at}' for axis, at in along])}."


def function_of(parameters: str, expression: str) -> Callable[..., Any]:
    """An expression of a question, as a function."""
    return eval(f"lambda {parameters}: {expression}", {"jnp": jnp, "lax": jax.lax})


def random_split(rng: random.Random, grid: DeviceGrid, rank: int) -> Split:
    """Each axis goes to some dimension or, one time in four, to none."""
    places = {axis: rng.randrange(rank) for axis in rng.sample(grid.axes, len(grid.axes)) if rng.random() < 0.75}
    return tuple(tuple(axis for axis, place in places.items() if place == dim) for dim in range(rank))


def counting(shape: Sequence[int], dtype: Any = np.float32) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape).astype(dtype)


def others(right: _Answer, mistakes: Iterable[tuple[_Answer, str]]) -> dict[_Answer, str]:
    """The mistakes that lead to a wrong answer. Where two lead to the same one, the first explains it."""
    found: dict[_Answer, str] = {}
    for answer, mistake in mistakes:
        if answer != right:
            found.setdefault(answer, mistake)
    return found


def three_others(right: str, mistakes: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The first three wrong answers. Raises `Redraw` if there are fewer."""
    found = others(right, mistakes)
    if len(found) < 3:
        raise Redraw
    return dict(list(found.items())[:3])


def named(axes: Iterable[str]) -> str:
    return listed([f"`{axis}`" for axis in axes])
