"""A placement: the whole array cut into its shards, beside the mesh with what each device holds."""

from collections.abc import Mapping

from shardlens.model.placement import Layout
from shardlens.views import palette
from shardlens.views import placement_text as say
from shardlens.views.canvas import WIDTH, Canvas, column, row, words
from shardlens.views.fonts import text_width
from shardlens.views.mesh import Card, mesh_grid
from shardlens.views.picture import Picture
from shardlens.views.tiles import SIGNS, SMALL, cell_width, locator, note, value_grid
from shardlens.views.whole import whole_array

_GAP = 36
_TALLEST = 640
"""Values are left out of a mesh that they would make taller than this."""


def heading(layout: Layout, name: str = "", width: float = WIDTH) -> Canvas:
    """The name, the type, and the sentences that go with them."""
    title = f"{name + ': ' if name else ''}{layout.type}"
    if text_width(title, 14, bold=True, mono=True) > width:
        title = title.replace(",", ", ").replace(",  ", ", ").replace("{", " {")
    lines = [
        words(title, size=14, bold=True, mono=True, width=width),
        words(say.summary(layout), colour=palette.MUTED, width=width),
        *(words(text, width=width) for text in say.remarks(layout)),
        words(say.warning(layout), colour=palette.ALERT, bold=True, width=width),
    ]
    return column(lines, 6)


def _mesh(layout: Layout, width: float, values: bool, squeeze: bool) -> Canvas:
    cell = cell_width(layout.values or ()) if values else 0
    longest = say.index_text(layout, tuple(cut - 1 for cut in layout.cuts))

    def card(position: int) -> Card:
        device, block = layout.mesh.device_id(position), layout.blocks[position]
        value = layout.values[position] if values and layout.values else None
        caption, mine = say.index_text(layout, block), layout.addressable(position)
        colour = palette.device_colour(device) if mine else palette.FAINT
        if value is None and not layout.hosts and len(longest) > 12:
            lines = [
                note(" " * bool(i) + part, mono=True, colour=palette.INK) for i, part in enumerate(caption.split())
            ]
            return Card(column(lines, 4), corner=locator(layout, block, colour, 26))
        parts = [
            locator(layout, block, colour, 40)
            if value is None
            else value_grid(value, palette.device_tint(device), cell)
        ]
        if layout.hosts or len(longest) > max(16, parts[0].bounds.width / 6.4 - 3):
            parts.append(words(caption, size=SMALL, colour=palette.MUTED, mono=True, width=132))
            caption = f"host {layout.hosts[position]}" if layout.hosts else ""
        if not mine:
            parts.append(note("not addressable"))
        return Card(column(parts, 5, "centre"), caption, faint=not mine)

    sign = SIGNS[layout.reduction]
    return mesh_grid(layout.mesh, card, width, joined=layout.unreduced, sign=sign, squeeze=squeeze)


def on_devices(layout: Layout, width: float = WIDTH) -> Canvas:
    """The mesh with what each device holds: its values if they fit `width`, else where its shard lies."""
    if not layout.on_device:
        return Canvas()
    if layout.values:
        canvas = _mesh(layout, width, values=True, squeeze=False)
        if canvas.bounds.width <= width and canvas.bounds.height <= _TALLEST:
            return canvas
    return _mesh(layout, width, values=False, squeeze=True)


def _titled(title: str, content: Canvas, width: float = WIDTH) -> Canvas:
    room = min(max(content.bounds.width, 240), width)
    return column([words(title, size=11, colour=palette.MUTED, bold=True, width=room), content], 10)


def _whole(layout: Layout, width: float, values: bool = True) -> Canvas:
    title = f"The {layout.reduction}, which no device holds" if layout.terms > 1 else "The whole array"
    return _titled(title, whole_array(layout, width, values=values), width)


def _devices_title(layout: Layout) -> str:
    where = say.where_text(layout)
    return f"Partial values {where}" if layout.terms > 1 else where[0].upper() + where[1:]


def placement_body(layout: Layout, width: float = WIDTH) -> Canvas:
    """The whole array and the mesh, side by side if they fit, with no heading."""
    whole = _whole(layout, width if layout.values or len(layout.shape) <= 2 else min(width, 340))
    if not layout.on_device:
        return whole
    room = width - whole.bounds.width - _GAP
    beside = _mesh(layout, room, values=layout.values is not None, squeeze=False)
    if beside.bounds.width <= room and beside.bounds.height <= max(whole.bounds.height + 60, 400):
        return row([whole, _titled(_devices_title(layout), beside, room)], _GAP)
    return column([whole, _titled(_devices_title(layout), on_devices(layout, width), width)], 20)


def placement_canvas(layout: Layout, name: str = "", width: float = WIDTH) -> Canvas:
    """Heading and body, to be composed with other drawings."""
    body = placement_body(layout, width)
    return column([heading(layout, name, width), body], 18)


def draw_placement(layout: Layout, name: str = "") -> Picture:
    text = say.placement_text(layout, name)
    return Picture(placement_canvas(layout, name), text)


def _in_columns(layouts: Mapping[str, Layout]) -> Canvas | None:
    """Each array above its mesh, all side by side; None if they do not fit without losing something."""
    share = (WIDTH - 28 * (len(layouts) - 1)) / len(layouts)
    columns = []
    for name, layout in layouts.items():
        whole = _whole(layout, WIDTH if layout.values or len(layout.shape) <= 2 else share)
        mesh = _mesh(layout, share, values=layout.values is not None, squeeze=False) if layout.on_device else Canvas()
        if mesh.bounds.height > 400:
            return None
        width = max(whole.bounds.width, mesh.bounds.width, min(share, 300) - 30)
        mesh = _titled(_devices_title(layout), mesh, width) if layout.on_device else mesh
        columns.append([heading(layout, name, width), whole, mesh])
    widths = [max(part.bounds.width for part in parts) for parts in columns]
    if sum(widths) + 28 * (len(widths) - 1) > WIDTH:
        return None
    heights = [max(part.bounds.height for part in parts) + 18 for parts in zip(*columns, strict=True)]
    canvas, x = Canvas(), 0.0
    for parts, width in zip(columns, widths, strict=True):
        if x:
            canvas.line([(x - 14, 0), (x - 14, sum(heights) - 18)], colour=palette.RULE)
        for i, part in enumerate(parts):
            canvas.place(part, x, sum(heights[:i]))
        x += width + 28
    return canvas


def _in_rows(layouts: Mapping[str, Layout]) -> Canvas:
    parts = [placement_canvas(layout, name) for name, layout in layouts.items()]
    rule = Canvas()
    rule.line([(0, 0), (max(part.bounds.width for part in parts), 0)], colour=palette.RULE)
    return column([each for part in parts for each in (rule, part)][1:], 14)


def draw_placements(layouts: Mapping[str, Layout]) -> Picture:
    """Several named arrays, side by side if they fit and else one under the other."""
    canvas = _in_columns(layouts) if 1 < len(layouts) <= 4 else None
    text = "\n\n".join(say.placement_text(layout, name) for name, layout in layouts.items())
    return Picture(canvas or _in_rows(layouts), text)
