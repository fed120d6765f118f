"""A mesh as a grid of cards, one for each device. A long axis shows its first devices and its last."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from shardlens.model.mesh import Mesh
from shardlens.model.units import plural
from shardlens.views.arrays.placement_text import abridged, device_rows, elided, present
from shardlens.views.arrays.tiles import SMALL, dots, note
from shardlens.views.drawing import palette
from shardlens.views.drawing.canvas import WIDTH, Box, Canvas, badge_width, column, row, words
from shardlens.views.drawing.document import aligned
from shardlens.views.drawing.fonts import shorten, text_width
from shardlens.views.drawing.picture import Picture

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

    def __init__(self, mesh: Mesh, card: Callable[[int], Card], signs: Mapping[str, str], most_columns: int) -> None:
        self.mesh, self.signs = mesh, signs
        dims = [dim for dim, size in enumerate(mesh.sizes) if size > 1 or len(mesh.axes) <= 2]
        self.outer, self.down, self.across = dims[:-2], dims[-2:-1], dims[-1:]
        rows, columns = (math.prod(mesh.sizes[dim] for dim in part) for part in (self.down, self.across))
        small = mesh.size <= _ALL_SHOWN
        # Each is an offset in the mesh: a device's position is the sum of its panel, its row and its column.
        self.panels = abridged(range(0, mesh.size, rows * columns), _ALL_SHOWN if small else 2)
        self.rows = abridged(range(0, rows * columns, columns), _ALL_SHOWN if small else 2 if self.outer else 4)
        self.columns = elided(columns, most_columns)
        drawn = product(present(self.panels), present(self.rows), present(self.columns))
        self.cards = {sum(offsets): card(sum(offsets)) for offsets in drawn}
        self.width = 2 * _PAD + max(map(self._card_width, self.cards))
        body = max(card.body.bounds.height for card in self.cards.values())
        self.head = max(_HEAD, *(card.corner.bounds.height + 2 * _PAD for card in self.cards.values()))
        self.height = math.ceil(self.head + (body + _PAD if body else 2))
        self.gap = 8 + math.ceil(self._sign(self.across).bounds.width)

    def _card_width(self, position: int) -> float:
        card = self.cards[position]
        head = badge_width(self.mesh.device_id(position)) + 5 + text_width(card.caption, SMALL, mono=True)
        head += card.corner.bounds.width
        label = text_width(self._label(position, self.across), SMALL) - 2 * _PAD
        return math.ceil(max(card.body.bounds.width, head, label))

    def _label(self, position: int, dims: Sequence[int]) -> str:
        axes, at = self.mesh.axes, self.mesh.coordinates[position]
        return ", ".join(f"{shorten(axes[dim], 100, SMALL)}={at[dim]}" for dim in dims if axes[dim])

    def _sign(self, dims: Sequence[int]) -> Canvas:
        """What stands between neighbours along these axes. It may be empty."""
        signs = {self.signs.get(self.mesh.axes[dim], "") for dim in dims}
        sign = signs.pop() if len(signs) == 1 else ""
        return note(sign, colour=palette.INK, size=16 if len(sign) == 1 else SMALL, bold=True)

    def _draw_card(self, canvas: Canvas, position: int, x: float, y: float) -> None:
        card, device = self.cards[position], self.mesh.device_id(position)
        stroke = palette.FAINT if card.faint else palette.device_colour(device)
        box = Box(x, y, self.width, self.height)
        canvas.box(box, fill=palette.PAPER, stroke=stroke, line=1.5, radius=7, dashed=card.faint)
        badge = canvas.badge(x + _PAD, y + 14, device, align="left")
        canvas.text(badge.right + 5, y + 14, card.caption, size=SMALL, colour=palette.MUTED, mono=True, within=box)
        canvas.place(card.corner, box.right - _PAD - card.corner.bounds.width, y + _PAD)
        size = card.body.bounds
        top = y + (self.head + self.height - _PAD - size.height) / 2
        canvas.place(card.body, box.centre[0] - size.width / 2, top)

    def _draw_row(self, canvas: Canvas, y: float, positions: Sequence[int | None], *, labelled: bool) -> list[float]:
        """Cards whose top is at `y`. Returns where their middles are."""
        x, middles = 0.0, []
        for position in positions:
            if x or (position != 0 and not self.down):
                _centre(canvas, self._sign(self.across), x - self.gap / 2, y + self.height / 2)
            if position is None:
                dots(canvas, x + _DOTS / 2, y + self.height / 2)
            else:
                self._draw_card(canvas, position, x, y)
                middles.append(x + self.width / 2)
                label = self._label(position, self.across) if labelled else ""
                canvas.text(middles[-1], y - 10, label, size=SMALL, colour=palette.MUTED, align="centre")
            x += self.gap + (_DOTS if position is None else self.width)
        return middles

    def _folded(self, width: float) -> Canvas:
        """A mesh of one axis, folded to fit. Four devices go in a row or a column, never in a square like two axes."""
        count, canvas = len(self.columns), Canvas()
        fitting = max(1, int(min((width + 8) / (self.width + self.gap), count)))
        each = max(n for n in range(1, fitting + 1) if n in (1, count) or (count > 4 and (count % n == 0 or count % 2)))
        for i, start in enumerate(range(0, count, each)):
            self._draw_row(canvas, i * (self.height + 26), self.columns[start : start + each], labelled=True)
        return canvas

    def _panel(self, panel: int) -> Canvas:
        canvas, y, sign = Canvas(), 0.0, self._sign(self.down)
        gap = 22 if sign.marks else 8
        middles: list[float] = []
        for down in self.rows:
            for x in middles:
                _centre(canvas, sign, x, y - gap / 2)
                if down is None:
                    dots(canvas, x, y + _DOTS / 2, down=True)
            if down is not None:
                positions = [None if across is None else panel + down + across for across in self.columns]
                middles = self._draw_row(canvas, y, positions, labelled=down == 0)
                label = self._label(panel + down, self.down)
                canvas.text(-7, y + self.height / 2, label, size=SMALL, colour=palette.MUTED, align="right")
            y += gap + (_DOTS if down is None else self.height)
        if not self.outer:
            return canvas
        title = words(self._label(panel, self.outer), size=SMALL, bold=True, width=max(canvas.bounds.width, 130))
        content, framed = column([title, canvas], 6), Canvas()
        framed.box(content.bounds.grown(8), fill=palette.PANEL, radius=8)
        framed.place(content, content.bounds.x, content.bounds.y)
        return framed

    def draw(self, width: float) -> Canvas:
        if not self.down:
            return self._folded(width)
        parts = [note("…", size=16) if panel is None else self._panel(panel) for panel in self.panels]
        parts = [each for part in parts for each in (self._sign(self.outer), part)][1:]
        across = row(parts, 8, "centre")
        return across if across.bounds.width <= width else column(parts, 8, "centre")


def _centre(canvas: Canvas, part: Canvas, x: float, y: float) -> None:
    canvas.place(part, x - part.bounds.width / 2, y - part.bounds.height / 2)


def mesh_grid(
    mesh: Mesh, card: Callable[[int], Card], signs: Mapping[str, str], width: float = WIDTH, *, squeeze: bool = True
) -> Canvas:
    """`card(position)` for each device drawn, with `signs[axis]` between neighbours along that axis.

    With `squeeze`, columns are left out until the grid fits `width`. Without, it may be wider.
    """
    limits = (_ALL_SHOWN, 8, 4, 3, 2) if mesh.size <= _ALL_SHOWN else (4, 3, 2)
    for most_columns in limits:
        canvas = _Grid(mesh, card, signs, most_columns).draw(width)
        if not squeeze or canvas.bounds.width <= width:
            break
    return canvas


def draw_mesh(mesh: Mesh, hosts: tuple[int, ...] | None = None, kinds: Sequence[str] = ()) -> Picture:
    """Draw a mesh as a grid of devices. `kinds` tells how JAX treats each axis: "Explicit", "Auto" or "Manual"."""

    def card(position: int) -> Card:
        body, at = Canvas(), ", ".join(map(str, mesh.coordinates[position]))
        box = Box(0, 0, max(text_width(at, 11.5) + 40, 52), 20)
        body.reserve(box)
        body.label(box, f"at ({at})" if len(mesh.axes) > 1 else f"at {at}", size=11.5)
        return Card(body, f"host {hosts[position]}" if hosts else "")

    said = plural(mesh.size, "device") + (f" on {plural(len(set(hosts)), 'host')}." if hosts else ".")
    if len(set(kinds)) == 1:
        said += f" {kinds[0]} {'axes' if kinds[1:] else 'axis'}."
    elif kinds:
        said += " " + ", ".join(f"{axis} is {kind}" for axis, kind in zip(mesh.axes, kinds, strict=True)) + "."
    key = f"Each card is a device, with its {'id' if mesh.device_ids else 'position'} and its coordinates in the mesh."
    heading = column([words(f"mesh {mesh}", size=14, bold=True, mono=True), words(said, colour=palette.MUTED)], 7)
    canvas = column([heading, mesh_grid(mesh, card, {}), words(key, size=SMALL, colour=palette.MUTED)], 14)
    return Picture(canvas, "\n".join([f"mesh {mesh}", said, *aligned(device_rows(mesh, hosts, lambda position: []))]))
