"""A placement in words: the sentences that its picture carries, and its plain-text form."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from shardlens.model.mesh import Mesh
from shardlens.model.placement import ArrayLayout, Block
from shardlens.model.units import format_bytes, listed, plural
from shardlens.views.drawing.document import aligned

T = TypeVar("T")


def abridged(items: Sequence[T], limit: int, kept: int | None = None) -> list[T | None]:
    """All of `items` up to `limit`. Of more, only `kept` (by default `limit`): the first few, None, and the last."""
    return list(items) if len(items) <= limit else [*items[: (kept or limit) - 1], None, items[-1]]


def elided(count: int, limit: int, kept: int | None = None) -> list[int | None]:
    """The numbers below `count`, abridged."""
    return abridged(range(count), limit, kept)


def present(items: Iterable[T | None]) -> list[T]:
    """The items that are not None."""
    return [item for item in items if item is not None]


def number(value: Any) -> str:
    """Short numbers exactly, others to three digits. A rounded number keeps its zeros, so 1.0001 is "1.00"."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str):
        return value if len(value) <= 5 else "…" + value[-4:]
    if isinstance(value, complex):
        imaginary = number(value.imag)
        return f"{number(value.real)}{'' if imaginary.startswith('-') else '+'}{imaginary}j"
    if not isinstance(value, float) or not math.isfinite(value):
        return str(value)
    if value.is_integer() and abs(value) < 1e7:
        return str(int(value))
    short = f"{value:.4g}"
    if not math.isclose(float(short), value, rel_tol=2e-7):
        short = f"{value:.1f}" if 99.95 <= abs(value) < 1e5 else f"{value:#.3g}"
    return short.replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def values_text(value: np.ndarray) -> str:
    """Write an array's values on one line, bracketed as NumPy does."""
    if not value.ndim:
        return number(value[()])
    return "[" + " ".join(values_text(value[i, ...]) for i in range(len(value))) + "]"


def range_text(part: slice) -> str:
    return ":" if part.start is None else f"{part.start}:{part.stop}"


def index_text(layout: ArrayLayout, block: Block) -> str:
    return f"[{', '.join(map(range_text, layout.index(block)))}]" if block else ""


def where_text(layout: ArrayLayout) -> str:
    mesh = layout.mesh
    if not layout.on_device:
        return "on no device"
    if not mesh.axes:
        return f"on device {mesh.device_id(0)}"
    return f"on mesh {mesh}" if any(mesh.axes) else f"on {plural(mesh.size, 'device')}"


def summary(layout: ArrayLayout) -> str:
    """The shard's shape and size, and the number of copies."""
    if not layout.on_device:
        return f"{format_bytes(layout.bytes)}, not placed yet: jax.device_put puts an array on devices."
    if layout.mesh.size == 1:
        return f"One device holds all {_amount(layout.size, layout.bytes)}."
    shard = f"{layout.dtype}[{','.join(map(str, layout.shard_shape))}]"
    amount = _amount(math.prod(layout.shard_shape), layout.shard_bytes)
    over = f", along {listed(layout.copied_over)}" if layout.copied_over else ""
    return f"Each device holds {shard} ({amount}). {plural(layout.copies, 'copy')}{over}."


def remarks(layout: ArrayLayout) -> list[str]:
    """What else a reader must know to read the picture rightly."""

    def over(axes: tuple[str, ...]) -> str:
        return "" if layout.spec is None else f" over {listed(axes)}"

    found = []
    if layout.unreduced:
        parts = plural(layout.terms, "partial value")
        found.append(f"Unreduced{over(layout.unreduced)}: the array is the {layout.reduction} of {parts}.")
    if layout.reduced:
        found.append(f"Reduced{over(layout.reduced)}: held as copies, and its gradient will be unreduced.")
    if layout.hosts:
        mine = layout.hosts.count(layout.viewer)
        devices = plural(layout.mesh.size, "device")
        found.append(f"Seen from host {layout.viewer}, which can address {mine:,} of the {devices}.")
    if layout.values and layout.dtype.startswith("key<"):
        found.append("A key is shown by its last four hexadecimal digits.")
    return found


def warning(layout: ArrayLayout) -> str:
    return "The copies differ, although the sharding says that they are equal." if layout.copies_differ else ""


def placement_text(layout: ArrayLayout, name: str = "") -> str:
    """Describe a placement in plain text. Notebooks store this, so it depends on nothing but the layout."""

    def held(position: int) -> list[str]:
        value = layout.values[position] if layout.values else None
        index, text = index_text(layout, layout.blocks[position]), "" if value is None else values_text(value)
        return [index, text if layout.addressable(position) else "not addressable"]

    heading = f"{name + ': ' if name else ''}{layout.type} {where_text(layout)}"
    lines = [heading, summary(layout), *remarks(layout), warning(layout)]
    rows = device_rows(layout.mesh, layout.hosts, held) if layout.on_device else [held(0)[1:]]
    for block in sorted(layout.holders) if layout.unreduced and layout.values else ():
        if (total := layout.value_of(block)) is not None:
            rows.append([layout.reduction, "", "", index_text(layout, block), values_text(total)])
    return "\n".join([*filter(None, lines), *aligned(rows)])


def device_rows(mesh: Mesh, hosts: tuple[int, ...] | None, more: Callable[[int], list[str]]) -> list[list[str]]:
    """For each device its number, coordinates and host, and then `more(position)`. A large mesh is abridged."""

    def cells(position: int) -> list[str]:
        at = " ".join(f"{axis}={i}" for axis, i in zip(mesh.axes, mesh.coordinates[position], strict=True) if axis)
        return [f"device {mesh.device_id(position)}", at, f"host {hosts[position]}" if hosts else "", *more(position)]

    return [["..."] if position is None else cells(position) for position in elided(mesh.size, 16, 4)]


def _amount(elements: int, size: int | None) -> str:
    return plural(elements, "element") if size is None else format_bytes(size)
