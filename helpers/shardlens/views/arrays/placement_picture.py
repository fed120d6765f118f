"""A placement: the whole array cut into its shards and, where it tells more, the mesh with what each device holds."""

import math
import re
import textwrap
from collections.abc import Mapping
from functools import partial
from itertools import product

import numpy as np

from shardlens.model.placement import ArrayLayout, Block
from shardlens.views.arrays import placement_text as say
from shardlens.views.arrays.mesh_picture import Card, mesh_grid
from shardlens.views.arrays.placement_text import abridged, elided, present
from shardlens.views.arrays.tiles import (
    SIGNS,
    SMALL,
    Cell,
    badges,
    cell_for,
    dots,
    locator,
    note,
    proportions,
    ruled,
    value_grid,
)
from shardlens.views.drawing import palette
from shardlens.views.drawing.canvas import WIDTH, Box, Canvas, column, flow, row, words
from shardlens.views.drawing.fonts import text_width, wrap
from shardlens.views.drawing.picture import Picture

_GAP = 36
_DOTS = 16
_SHEET = 3
"""How far each copy peeks out from behind the one before."""
_TALLEST = 640
"""Values are left out of a mesh that they would make taller than this."""


def _title(text: str, width: float) -> Canvas:
    """A type has no spaces, so one that is too wide is broken after its commas."""
    lines = [""]
    for piece in re.split(r"(?<=,)|(?<=: )|(?=\{)", text):
        fits = text_width(lines[-1] + piece, 14, bold=True, mono=True) <= width
        lines[-1:] = [lines[-1] + piece] if fits else [lines[-1], piece]
    return column([words(line, size=14, bold=True, mono=True, width=width) for line in lines], 4)


def heading(layout: ArrayLayout, name: str = "", width: float = WIDTH) -> Canvas:
    """The name, the type, and the sentences that go with them."""
    summary = say.summary(layout)
    sentences = [summary] if text_width(summary) <= width else re.split(r"(?<=\.) ", summary)
    lines = [
        _title(f"{name + ': ' if name else ''}{layout.type}", width),
        *(words(text, colour=palette.MUTED, width=width) for text in sentences),
        *(words(text, width=width) for text in say.remarks(layout)),
        words(say.warning(layout), colour=palette.ALERT, bold=True, width=width),
    ]
    return column(lines, 6)


class _Whole:
    """The last two dimensions make a grid of tiles. Cuts in earlier dimensions make one grid each."""

    def __init__(self, layout: ArrayLayout, most_columns: int, *, values: bool = False, tight: bool = False) -> None:
        self.layout, self.values, self.rank = layout, values, len(layout.shape)
        down, across = (1, 1, *layout.cuts)[-2:]
        leading = layout.cuts[:-2]
        few = math.prod(layout.cuts) <= 16
        self.panels = abridged(list(product(*map(range, leading))), 8 if few else 2)
        self.rows = elided(down, 16 if few else 4 if math.prod(leading) == 1 else 2)
        self.columns = elided(across, most_columns if few else min(most_columns, 4))
        self.beside = across == 1 and down > 1
        self.sheets = 0 if layout.unreduced else min(layout.copies, 4) - 1
        # Whether the elements are few enough to be ruled.
        self.countable = self.rank <= 2 and layout.size > 0 and max(layout.shape, default=1) <= 16
        self.shard_text = "×".join(map(str, layout.shard_shape))
        self.tags = {}
        for at in product(present(self.panels), present(self.rows), present(self.columns)):
            block = self._block(*at)
            tag = badges(layout.mesh, layout.holders[block], SIGNS[layout.reduction], 8 if across <= 2 else 4)
            self.tags[block] = tag if layout.on_device else Canvas()
        least = 0.0
        if across > 1:
            last_range = text_width(say.range_text(layout.index(max(self.tags))[-1]), SMALL, mono=True)
            least = max(last_range, *(tag.bounds.width for tag in self.tags.values()))
        cell = cell_for(map(layout.value_of, self.tags) if values else (), tight=tight)
        self.cell = cell._replace(width=max(cell.width, math.ceil(least / max((1, *layout.shard_shape)[-1], 1))))
        self.width, self.height = self._tile_size(least)

    def _block(self, panel: tuple[int, ...], down: int, across: int) -> Block:
        return (*panel, down, across)[max(0, 2 - self.rank) :]

    def _tile_size(self, least: float) -> tuple[float, float]:
        """A tile's width, which is at least `least`, and its height."""
        layout = self.layout
        if self.values:
            size = value_grid(np.zeros(layout.shard_shape), palette.PAPER, self.cell).bounds
            return size.width, size.height
        if self.countable:
            rows, columns = (1, 1, *layout.shard_shape)[-2:]
            cell = 18 if max(layout.shape, default=1) <= 8 else 13
            return max(cell * columns, least), cell * rows
        width, height = proportions(layout.shape, 200 if len(self.panels) == 1 else 110)
        least = max(least, text_width(self.shard_text, SMALL) + 10)
        return round(max(width / len(self.columns), least)), round(max(height / len(self.rows), 22))

    def _draw_tile(self, canvas: Canvas, block: Block, box: Box) -> None:
        layout = self.layout
        devices = [layout.mesh.device_id(copy[0]) for copy in layout.holders[block][: self.sheets + 1]]
        for depth, device in reversed(list(enumerate(devices))[1:]):
            sheet = box.moved(depth * _SHEET, depth * _SHEET)
            canvas.box(sheet, fill=palette.device_tint(device), stroke=palette.device_colour(device), radius=3)
        fill, stroke = palette.device_tint(devices[0]), palette.device_colour(devices[0])
        if layout.unreduced or not layout.on_device:
            fill, stroke = palette.PAPER if layout.unreduced else palette.PANEL, palette.MUTED
        value = layout.value_of(block) if self.values else None
        if value is not None:
            canvas.box(box, fill=palette.PAPER, radius=3)
            canvas.place(value_grid(value, fill, self.cell), box.x, box.y)
        elif self.countable or self.values:
            rows, columns = (1, 1, *layout.shard_shape)[-2:]
            ruled(canvas, box, rows, columns, fill)
        else:
            canvas.label(canvas.box(box, fill=fill, radius=3), self.shard_text, size=SMALL)
        canvas.box(box, stroke=stroke, radius=3, dashed=bool(layout.unreduced))
        if self.beside:
            canvas.place(self.tags[block], box.right + self.sheets * _SHEET + 6, box.centre[1] - 8)
        else:
            canvas.place(self.tags[block], box.x, box.y - 19)

    def _split(self, dim: int) -> str:
        """How a dimension is split, in words."""
        axes = self.layout.spec[dim] if self.layout.spec else ()
        nouns = {1: [""], 2: ["rows ", "columns "]}
        noun = nouns[self.rank][dim] if self.rank in nouns else f"dim {dim} "
        return f"{noun}split over {', then '.join(axes)}" if axes else ""

    def _panel(self, panel: tuple[int, ...]) -> Canvas:
        layout, canvas = self.layout, Canvas()
        write_range = partial(canvas.text, size=SMALL, colour=palette.MUTED, mono=True)
        extra = self.sheets * _SHEET
        above = 0 if self.beside or not layout.on_device else 20
        xs = np.cumsum([0, *((_DOTS if j is None else self.width + extra) + 6 for j in self.columns)]).tolist()
        ys = np.cumsum([0, *((_DOTS if i is None else self.height + extra + above) + 6 for i in self.rows)]).tolist()
        for (down, y), (across, x) in product(zip(self.rows, ys, strict=False), zip(self.columns, xs, strict=False)):
            box = Box(x, y + above, self.width, self.height)
            if down is not None and across is not None:
                block = self._block(panel, down, across)
                self._draw_tile(canvas, block, box)
                if down == self.rows[-1] and len(self.columns) > 1:
                    write_range(box.centre[0], ys[-1] + 4, say.range_text(layout.index(block)[-1]), align="centre")
                if across == 0 and len(self.rows) > 1:
                    write_range(-6, box.centre[1], say.range_text(layout.index(block)[-2]), align="right")
            elif down is not None:
                dots(canvas, x + _DOTS / 2, box.centre[1])
            elif across is not None:
                dots(canvas, box.centre[0], y + _DOTS / 2, down=True)
        if len(self.panels) > 1:
            ranges = ", ".join(map(say.range_text, layout.index((*panel, 0, 0))[:-2]))
            canvas.text(0, -10, f"[{ranges}, :, :]", size=SMALL, mono=True, bold=True)
        elif self.rank <= 2:
            self._draw_braces(canvas, xs[-1] - 6, above, ys[-1] - 6)
        return canvas

    def _draw_braces(self, canvas: Canvas, right: float, top: float, bottom: float) -> None:
        bounds = canvas.bounds
        if self.rank and (text := self._split(self.rank - 1)):
            y = bounds.bottom + 7
            canvas.line([(0, y - 4), (0, y), (right, y), (right, y - 4)], colour=palette.FAINT)
            for i, line in enumerate(wrap(text, max(right, 150), SMALL)):
                canvas.text(right / 2, y + 10 + 14 * i, line, size=SMALL, align="centre")
        if self.rank == 2 and (text := self._split(0)):
            x = bounds.x - 7
            canvas.line([(x + 4, top), (x, top), (x, bottom), (x + 4, bottom)], colour=palette.FAINT)
            longest = max(text_width(word, SMALL) for word in text.split(" "))
            lines = wrap(text, min(max(longest, 44), 90), SMALL)
            for i, line in enumerate(lines):
                canvas.text(x - 5, (top + bottom) / 2 + 14 * i - 7 * (len(lines) - 1), line, size=SMALL, align="right")

    def _legend(self) -> list[str]:
        """Past two dimensions, what the braces would have said, and how the matrices in a tile are ordered."""
        stacked = [dim for dim in range(self.rank - 2) if self.values and self.layout.shard_shape[dim] > 1]
        ways = [f"dim {dim} runs {'down' if (self.rank - dim) % 2 else 'across'} within a shard" for dim in stacked]
        return [*filter(None, map(self._split, range(self.rank))), *ways] if self.rank > 2 else []

    def draw(self, fold: float) -> Canvas:
        """The panels, in rows no wider than `fold`, above the legend."""
        panels = [note("…", size=16) if panel is None else self._panel(panel) for panel in self.panels]
        pitch = max(panel.bounds.width for panel in panels) + 14
        rows = math.ceil(len(panels) / max(1, (fold + 14) // pitch))
        # Rows of equal length: a lone panel under three would look like a second cut.
        grids = flow(panels, 14, fold if None in self.panels else math.ceil(len(panels) / rows) * pitch - 13)
        legend = [words(text, size=SMALL, width=max(grids.bounds.width, 180)) for text in self._legend()]
        return column([grids, *legend], 7)


def _whole_array(layout: ArrayLayout) -> tuple[Canvas, bool]:
    """Draw the whole array, cut into its shards, and tell whether a drawing of the mesh would add anything.

    It has its values if they fit. Failing that it has none, and then fewer columns.
    """
    # Along one axis, the whole array's tiles are already the devices.
    needs_mesh = any([len(layout.mesh.axes) > 1, layout.unreduced, layout.reduced, layout.hosts, layout.copies_differ])
    for tight in (False, True) if layout.values else ():
        canvas = _Whole(layout, 16, values=True, tight=tight).draw(WIDTH)
        if canvas.bounds.width <= WIDTH and canvas.bounds.height <= 560:
            return canvas, layout.on_device and needs_mesh
    for most_columns in (16, 4, 2):
        canvas = _Whole(layout, most_columns).draw(520)
        if canvas.bounds.width <= WIDTH:
            break
    return canvas, layout.on_device and (needs_mesh or bool(layout.values))


def _card(layout: ArrayLayout, cell: Cell | None, position: int) -> Card:
    """With `cell`, the device's values; without, where its shard lies."""
    device, block, mine = layout.mesh.device_id(position), layout.blocks[position], layout.addressable(position)
    index, longest = say.index_text(layout, block), len(say.index_text(layout, tuple(n - 1 for n in layout.cuts)))
    colour = palette.device_colour(device) if mine else palette.FAINT
    if cell and layout.values and (value := layout.values[position]) is not None:
        held = value_grid(value, palette.device_tint(device), cell)
    elif layout.hosts or longest <= 12:
        held = locator(layout, block, colour, 40) if mine else note("not addressable")
    else:
        lines = textwrap.wrap(index, 11, break_long_words=False)
        body = column([note(line, mono=True, colour=palette.INK) for line in lines], 4)
        return Card(body, corner=locator(layout, block, colour, 26))
    if not layout.hosts and longest <= max(16, held.bounds.width / 6.4 - 3):
        return Card(held, index)
    body = column([held, words(index, size=SMALL, colour=palette.MUTED, mono=True, width=132)], 5, "centre")
    return Card(body, f"host {layout.hosts[position]}" if layout.hosts else "", faint=not mine)


def _mesh(layout: ArrayLayout, width: float = math.inf, *, tight: bool = False, squeeze: bool = False) -> Canvas:
    """Draw the mesh with what each device holds. With no `width`, one axis is a single row, however long.

    To `squeeze` is to leave out the values, and as many devices as it takes to fit.
    """
    cell = cell_for(layout.values, tight=tight) if layout.values and not squeeze else None
    signs = dict.fromkeys(layout.unreduced, SIGNS[layout.reduction]) | dict.fromkeys(layout.reduced, "=")
    grid = mesh_grid(layout.mesh, partial(_card, layout, cell), signs, width, squeeze=squeeze)
    if cell or len(layout.shape) <= 2:
        return grid
    key = "One bar for each dimension, filled where the device holds it."
    return column([grid, words(key, size=SMALL, colour=palette.MUTED, width=max(grid.bounds.width, 120))], 8)


def on_devices(layout: ArrayLayout) -> Canvas:
    """The mesh with what each device holds: its values if they fit the page, else where its shard lies."""
    if not layout.on_device:
        return Canvas()
    for room, tight in product((math.inf, WIDTH), (False, True)) if layout.values else ():
        canvas = _mesh(layout, room, tight=tight)
        if canvas.bounds.width <= WIDTH and canvas.bounds.height <= _TALLEST:
            return canvas
    return _mesh(layout, WIDTH, squeeze=True)


def _titled(title: str, content: Canvas, width: float = WIDTH) -> Canvas:
    room = min(max(content.bounds.width, 240), width)
    return column([words(title, size=11, colour=palette.MUTED, bold=True, width=room), content], 10)


def _whole_title(layout: ArrayLayout, with_mesh: bool = True) -> str:
    title = f"The {layout.reduction}, which no device holds" if layout.terms > 1 else "The whole array"
    return f"{title}, {say.where_text(layout)}" if layout.on_device and not with_mesh else title


def _mesh_title(layout: ArrayLayout) -> str:
    what = "Partial values on" if layout.terms > 1 else "Reduced copies on" if layout.reduced else "On"
    return what + say.where_text(layout).removeprefix("on")


def _body(layout: ArrayLayout, indent: float) -> Canvas:
    """The whole array and the mesh. If there is room the mesh is beside it, from `indent` on."""
    whole, with_mesh = _whole_array(layout)
    whole = _titled(_whole_title(layout, with_mesh), whole)
    if not with_mesh:
        return whole
    mesh, title = _mesh(layout), _mesh_title(layout)
    for left in (max(indent, whole.bounds.width), whole.bounds.width):
        if mesh.bounds.width <= (room := WIDTH - left - _GAP):
            return row([whole, _titled(title, mesh, room)], WIDTH - room - whole.bounds.width)
    mesh = on_devices(layout)
    if mesh.bounds.width <= room:
        return row([whole, _titled(title, mesh, room)], _GAP)
    return column([whole, _titled(title, mesh)], 20)


def placement_canvas(layout: ArrayLayout, name: str = "", indent: float = 0) -> Canvas:
    """Heading and body, to be composed with other drawings. The mesh starts at `indent`, if there is room."""
    return column([heading(layout, name), _body(layout, indent)], 18)


def _in_columns(layouts: Mapping[str, ArrayLayout]) -> Canvas | None:
    """Each array above its mesh, all side by side; None if they do not fit without losing something."""
    least = min((WIDTH - 28 * (len(layouts) - 1)) / len(layouts), 300) - 30
    columns = []
    for name, layout in layouts.items():
        whole, with_mesh = _whole_array(layout)
        whole = _titled(_whole_title(layout, with_mesh), whole)
        mesh = _mesh(layout) if with_mesh else Canvas()
        width = max(least, whole.bounds.width, mesh.bounds.width, text_width(layout.type, 14, bold=True, mono=True))
        mesh = _titled(_mesh_title(layout), mesh, width) if with_mesh else mesh
        columns.append([heading(layout, name, width), whole, mesh])
    widths = [max(part.bounds.width for part in parts) for parts in columns]
    if sum(widths) + 28 * (len(widths) - 1) > WIDTH:
        return None
    tallest = [max(part.bounds.height for part in parts) for parts in zip(*columns, strict=True)]
    heights = [height + 18 for height in tallest if height]
    canvas, x = Canvas(), 0.0
    for parts, width in zip(columns, widths, strict=True):
        if x:
            canvas.line([(x - 14, 0), (x - 14, sum(heights) - 18)], colour=palette.RULE)
        for i, part in enumerate(parts):
            canvas.place(part, x, sum(heights[:i]))
        x += width + 28
    return canvas


def _in_rows(layouts: Mapping[str, ArrayLayout]) -> Canvas:
    indent = max(_titled(_whole_title(layout), _whole_array(layout)[0]).bounds.width for layout in layouts.values())
    parts = [placement_canvas(layout, name, indent) for name, layout in layouts.items()]
    rule = Canvas()
    rule.line([(0, 0), (max(part.bounds.width for part in parts), 0)], colour=palette.RULE)
    return column([each for part in parts for each in (rule, part)][1:], 14)


def draw_placements(layouts: Mapping[str, ArrayLayout]) -> Picture:
    """Several named arrays, side by side if they fit and else one under the other."""
    canvas = _in_columns(layouts) if 1 < len(layouts) <= 4 else None
    text = "\n\n".join(say.placement_text(layout, name) for name, layout in layouts.items())
    return Picture(canvas or _in_rows(layouts), text)
