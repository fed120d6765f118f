"""The user's source, with a bar for what one device holds of each line's arrays."""

from collections.abc import Callable, Sequence

from shardlens.model.report.values import Value
from shardlens.model.source import Source
from shardlens.model.units import format_bytes, plural
from shardlens.views.arrays.tiles import SMALL
from shardlens.views.drawing import palette
from shardlens.views.drawing.canvas import WIDTH, Box, Canvas
from shardlens.views.drawing.document import to_text
from shardlens.views.drawing.fonts import text_width
from shardlens.views.drawing.picture import Picture
from shardlens.views.reports.bars import titled
from shardlens.views.reports.values_tables import by_line, made_by, value_blocks

_MOST_ROWS = 24
_ROW = 18
_BAR = 150
_REPEATED = "#e69f00"


def draw_values(values: Sequence[Value], code: Callable[[Source], str]) -> Picture:
    lines, left_out = by_line(values, _MOST_ROWS)
    shown = [group[0] for groups in lines.values() for group in groups]
    scale = _BAR / max([1, *(value.bytes or 0 for value in shown)])
    bar_x = min(max([0.0, *(text_width(value.type, 11, mono=True) for value in shown)]), 250) + 34
    canvas, y = Canvas(), 0.0
    for line, groups in lines.items():
        canvas.box(Box(0, y, WIDTH, _ROW), fill=palette.PANEL, radius=3)
        label = min(text_width(str(line), SMALL), 180)
        canvas.text(6, y + _ROW / 2, str(line), size=SMALL, colour=palette.MUTED, width=label + 1)
        if isinstance(line, Source):
            canvas.text(label + 18, y + _ROW / 2, code(line), size=11, mono=True, width=WIDTH - label - 24)
        y += _ROW + 2
        for group in groups:
            value, middle = group[0], y + _ROW / 2
            canvas.text(24, middle, value.type, size=11, mono=True, width=bar_x - 32)
            length = max(1, (value.bytes or 0) * scale)
            canvas.box(Box(bar_x, y + 4, length, _ROW - 8), fill=palette.MUTED if value.copies is None else _REPEATED)
            if value.copies:
                canvas.box(Box(bar_x, y + 4, max(1, length / value.copies), _ROW - 8), fill=palette.INK)
            x = bar_x + _BAR + 56
            canvas.text(x, middle, format_bytes(value.bytes), size=11, bold=True, align="right")
            copies = {None: "copies unknown", 1: "1 copy"}.get(value.copies, f"{value.copies} copies")
            canvas.text(x + 10, middle, f"{copies}; {made_by(group)}", size=SMALL, width=WIDTH - x - 10)
            y += _ROW
        y += 4
    notes = ["A bar is what one device holds. Its orange part would go if the copies were split among their devices."]
    if left_out:
        notes.append(f"Left out: {plural(left_out, 'smaller row')}.")
    whole = titled("Values", "as sharding propagation leaves them", [canvas] if lines else [], notes)
    return Picture(whole, to_text(value_blocks(values, code)))
