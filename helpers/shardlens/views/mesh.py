"""A mesh as a grid of cards, one for each device. A long axis shows its first devices and its last."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from shardlens.model.mesh import Mesh
from shardlens.model.units import plural
from shardlens.views import palette
from shardlens.views.canvas import WIDTH, Box, Canvas, badge_width, column, row, words
from shardlens.views.fonts import text_width
from shardlens.views.picture import Picture
from shardlens.views.placement_text import elided, mesh_text
from shardlens.views.tiles import SMALL, dots, note

_PAD = 6
_HEAD = 26
_DOTS = 16
_ALL_SHOWN = 16
"""A mesh of up to this many devices is drawn in full."""


class Card(NamedTuple):
    """What to draw for one device."""

    body: Canvas
    caption: str = ""
    """Beside the device's number."""
    faint: bool = False
    corner: Canvas = Canvas()
    """A small drawing opposite the number."""


class _Grid:
    """The last axis runs across, the one before it down, and any others make panels."""

    def __init__(
        self, mesh: Mesh, card: Callable[[int], Card], joined: Collection[str], sign: str, most_columns: int
    ) -> None:
        self.mesh, self.joined, self.sign = mesh, joined, sign
        dims = list(range(len(mesh.axes)))
        self.dims = dims if len(dims) <= 2 else [dim for dim in dims if mesh.sizes[dim] > 1]
        panels, rows, columns = (
            math.prod(mesh.sizes[dim] for dim in part) for part in (self.dims[:-2], self.dims[-2:-1], self.dims[-1:])
        )
        small = mesh.size <= _ALL_SHOWN
        self.panels = elided(panels, _ALL_SHOWN if small else 2)
        self.rows = elided(rows, _ALL_SHOWN if small else 4 if panels == 1 else 2)
        self.columns = elided(columns, most_columns)
        self.strides = rows * columns, columns
        self.cards = {
            position: card(position)
            for panel in self.panels
            for down in self.rows
            for across in self.columns
            if (position := self.position(panel, down, across)) is not None
        }
        self.width = 2 * _PAD + max(self._card_width(position) for position in self.cards)
        body = max(card.body.bounds.height for card in self.cards.values())
        self.head = max(_HEAD, *(card.corner.bounds.height + 2 * _PAD for card in self.cards.values()))
        self.height = math.ceil(self.head + (body + _PAD if body else 2))

    def position(self, panel: int | None, down: int | None, across: int | None) -> int | None:
        if panel is None or down is None or across is None:
            return None
        return panel * self.strides[0] + down * self.strides[1] + across

    def _card_width(self, position: int) -> float:
        card = self.cards[position]
        head = badge_width(self.mesh.device_id(position)) + 5 + text_width(card.caption, SMALL, mono=True)
        head += card.corner.bounds.width
        label = min(text_width(self._label(position, self.dims[-1:]), SMALL), 110) - _PAD
        return math.ceil(max(card.body.bounds.width, head, label))

    def _label(self, position: int, dims: Sequence[int]) -> str:
        axes, at = self.mesh.axes, self.mesh.coordinates[position]
        return ", ".join(
            f"{axes[dim][:11] + '…' if axes[dim][12:] else axes[dim]}={at[dim]}" for dim in dims if axes[dim]
        )

    def _joins(self, dims: Sequence[int]) -> bool:
        return bool(dims) and all(self.mesh.axes[dim] in self.joined for dim in dims)

    def _draw_card(self, canvas: Canvas, position: int, x: float, y: float) -> None:
        card, device = self.cards[position], self.mesh.device_id(position)
        stroke = palette.FAINT if card.faint else palette.device_colour(device)
        box = Box(x, y, self.width, self.height)
        canvas.box(box, fill=palette.PAPER, stroke=stroke, line=1.5, radius=7, dashed=card.faint)
        badge = canvas.badge(x + _PAD, y + 14, device, align="left")
        canvas.text(badge.right + 5, y + 14, card.caption, size=SMALL, colour=palette.MUTED, mono=True, within=box)
        canvas.place(card.corner, box.right - _PAD - card.corner.bounds.width, y + _PAD)
        size = card.body.bounds
        if size.height:
            canvas.place(
                card.body, box.centre[0] - size.width / 2, y + (self.head + self.height - _PAD - size.height) / 2
            )

    def _gap(self, dims: Sequence[int]) -> float:
        return text_width(self.sign, self._sign_size, bold=True) + 10 if self._joins(dims) else 8

    @property
    def _sign_size(self) -> float:
        return 16 if len(self.sign) == 1 else SMALL

    def _draw_sign(self, canvas: Canvas, x: float, y: float) -> None:
        canvas.text(x, y, self.sign, size=self._sign_size, bold=True, align="centre")

    def line(
        self, panel: int, down: int, columns: Sequence[int | None], *, labelled: bool, canvas: Canvas, y: float
    ) -> None:
        """One row of cards whose top is at `y`."""
        x, gap = 0.0, self._gap(self.dims[-1:])
        for across in columns:
            if across != 0 and self._joins(self.dims[-1:]):
                self._draw_sign(canvas, x - gap / 2, y + self.height / 2)
            position = self.position(panel, down, across)
            if position is None:
                dots(canvas, x + _DOTS / 2, y + self.height / 2)
            else:
                self._draw_card(canvas, position, x, y)
                label = self._label(position, self.dims[-1:]) if labelled else ""
                canvas.text(x + self.width / 2, y - 10, label, size=SMALL, colour=palette.MUTED, align="centre")
            x += gap + (_DOTS if position is None else self.width)

    def wrapped(self, width: float) -> Canvas:
        """A mesh of one axis, folded into equal rows that fit."""
        count, gap = len(self.columns), self._gap(self.dims)
        room = width + gap if count * (self.width + gap) <= width + gap else width + 8 * (not self._joins(self.dims))
        lines = math.ceil(count / max(1, int(room // (self.width + gap))))
        each = math.ceil(count / next(n for n in range(lines, count + 1) if count % n == 0 or count % 2))
        canvas = Canvas()
        for i, start in enumerate(range(0, count, each)):
            self.line(0, 0, self.columns[start : start + each], labelled=True, canvas=canvas, y=i * (self.height + 26))
        return canvas

    def panel(self, panel: int) -> Canvas:
        canvas, y, gap = Canvas(), 0.0, 22 if self._joins(self.dims[-2:-1]) else 8
        steps = [self._gap(self.dims[-1:]) + (_DOTS if across is None else self.width) for across in self.columns]
        middles = [sum(steps[:i]) + self.width / 2 for i, across in enumerate(self.columns) if across is not None]
        for down in self.rows:
            for x in middles:
                if down != 0 and self._joins(self.dims[-2:-1]):
                    self._draw_sign(canvas, x, y - gap / 2)
                if down is None:
                    dots(canvas, x, y + _DOTS / 2, down=True)
            if down is not None:
                self.line(panel, down, self.columns, labelled=down == 0, canvas=canvas, y=y)
                label = self._label(panel * self.strides[0] + down * self.strides[1], self.dims[-2:-1])
                canvas.text(-7, y + self.height / 2, label, size=SMALL, colour=palette.MUTED, align="right")
            y += gap + (_DOTS if down is None else self.height)
        if len(self.dims) <= 2:
            return canvas
        title = words(
            self._label(panel * self.strides[0], self.dims[:-2]), size=SMALL, bold=True, width=canvas.bounds.width
        )
        return on_panel(column([title, canvas], 6))

    def draw(self, width: float) -> Canvas:
        if len(self.dims) <= 1:
            return self.wrapped(width)
        parts: list[Canvas] = []
        for panel in self.panels:
            if parts and self._joins(self.dims[:-2]):
                parts.append(note(self.sign, colour=palette.INK, size=self._sign_size, bold=True))
            parts.append(note("…", size=16) if panel is None else self.panel(panel))
        across = row(parts, 8, "centre")
        return across if across.bounds.width <= width else column(parts, 8, "centre")


def on_panel(content: Canvas, pad: float = 8) -> Canvas:
    """On a pale ground that sets it apart."""
    canvas = Canvas()
    canvas.box(content.bounds.grown(pad), fill=palette.PANEL, radius=8)
    canvas.place(content, content.bounds.x, content.bounds.y)
    return canvas


def mesh_grid(
    mesh: Mesh,
    card: Callable[[int], Card],
    width: float = WIDTH,
    *,
    joined: Collection[str] = (),
    sign: str = "+",
    squeeze: bool = True,
) -> Canvas:
    """`card(position)` for each device drawn, with `sign` between neighbours along the `joined` axes.

    With `squeeze`, columns are left out until the grid fits `width`. Without, it may be wider.
    """
    limits = (_ALL_SHOWN, 8, 4, 3, 2) if mesh.size <= _ALL_SHOWN else (4, 3, 2)
    for most_columns in limits:
        canvas = _Grid(mesh, card, joined, sign, most_columns).draw(width)
        if not squeeze or canvas.bounds.width <= width:
            break
    return canvas


def draw_mesh(mesh: Mesh, hosts: tuple[int, ...] | None = None, kinds: Sequence[str] = ()) -> Picture:
    """`kinds` tells how JAX treats each axis: "Explicit", "Auto" or "Manual"."""

    def card(position: int) -> Card:
        body, at = Canvas(), ", ".join(map(str, mesh.coordinates[position]))
        box = Box(0, 0, max(text_width(at, 11.5) + 26, 52), 26)
        body.box(box, fill=palette.device_tint(mesh.device_id(position)), radius=3)
        body.label(box, f"({at})" if len(mesh.axes) > 1 else at, size=11.5)
        return Card(body, f"host {hosts[position]}" if hosts else "")

    said = plural(mesh.size, "device") + (f" on {plural(len(set(hosts)), 'host')}." if hosts else ".")
    if len(set(kinds)) == 1:
        said += f" {kinds[0]} {'axes' if kinds[1:] else 'axis'}."
    elif kinds:
        said += " " + ", ".join(f"{axis} is {kind}" for axis, kind in zip(mesh.axes, kinds, strict=True)) + "."
    key = (
        "Each card is a device: its " + ("id" if mesh.device_ids else "position") + ", and its coordinates in the mesh."
    )
    heading = column([words(f"mesh {mesh}", size=14, bold=True, mono=True), words(said, colour=palette.MUTED)], 7)
    canvas = column([heading, mesh_grid(mesh, card), words(key, size=SMALL, colour=palette.MUTED)], 14)
    return Picture(canvas, "\n".join([f"mesh {mesh}", said, *mesh_text(mesh, hosts)]))
