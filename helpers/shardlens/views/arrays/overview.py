"""A pytree of arrays as one table, with the bytes that each puts on a device."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shardlens.model.mesh import Mesh
from shardlens.model.placement import ArrayLayout
from shardlens.model.report.sites import any_layer, common_scope
from shardlens.model.report.traffic import total
from shardlens.model.units import format_bytes, plural
from shardlens.views.arrays.placement_text import abridged, where_text
from shardlens.views.arrays.tiles import SMALL, locator, note
from shardlens.views.drawing import palette
from shardlens.views.drawing.canvas import WIDTH, Box, Canvas, flow
from shardlens.views.drawing.document import aligned
from shardlens.views.drawing.fonts import drawable, text_width
from shardlens.views.drawing.picture import Picture
from shardlens.views.reports.bars import bar, largest, titled

MOST_ROWS = 24
_ROW = 26
_BAR = 110


class _Row(NamedTuple):
    """Leaves that are placed alike, and whose paths differ only in their numbers."""

    path: str
    layout: ArrayLayout
    leaves: int

    @property
    def name(self) -> str:
        return self.path + (f" ×{self.leaves:,}" if self.leaves > 1 else "")

    @property
    def held(self) -> int | None:
        each = self.layout.shard_bytes
        return None if each is None else each * self.leaves


def _rows(leaves: Sequence[tuple[str, ArrayLayout]]) -> list[_Row]:
    alike = defaultdict(list)
    for i, (path, layout) in enumerate(leaves):
        family = any_layer(path) if len(leaves) > MOST_ROWS // 2 else i
        alike[family, layout.type, layout.cuts, layout.mesh, layout.on_device].append((path, layout))
    return [_Row(common_scope([path for path, _ in same]), same[0][1], len(same)) for same in alike.values()]


def _bytes_by_device(rows: Sequence[_Row]) -> dict[int, int]:
    by_mesh: Counter[Mesh] = Counter()
    for each in rows:
        if each.layout.on_device:
            by_mesh[each.layout.mesh] += each.held or 0
    held: Counter[int] = Counter()
    for mesh, size in by_mesh.items():
        held.update(dict.fromkeys(map(mesh.device_id, range(mesh.size)), size))
    return dict(sorted(held.items()))


def _summary(rows: Sequence[_Row], held: dict[int, int]) -> str:
    whole = total(None if r.layout.bytes is None else r.layout.bytes * r.leaves for r in rows)
    if whole is None:
        return "Sizes are unknown without element types."
    if not held:
        return f"{format_bytes(whole)} in all, on no device."
    least, most = format_bytes(min(held.values())), format_bytes(max(held.values()))
    amount = most if least == most else f"from {least} to {most}"
    who = f"Each of {len(held):,} devices" if len(held) > 1 else "One device"
    aside = ", copies aside" if any(r.layout.copies > 1 for r in rows) else ""
    return f"{format_bytes(whole)} in all{aside}. {who} holds {amount}."


def _copies(layout: ArrayLayout, usual: str) -> str:
    where, copies = where_text(layout), plural(layout.copies, "copy")
    return copies if where == usual else where if layout.copies == 1 else f"{copies} {where}"


def _tail(text: str, width: float) -> str:
    """Cut at the front, since the end of a path says most."""
    text, letters = drawable(text), int(width / text_width("m", 11, mono=True) + 1e-6)
    return text if len(text) <= letters else "…" + text[1 - letters :]


def _table(rows: Sequence[_Row], usual: str) -> Canvas:
    kind = min(max(text_width(r.layout.type, 11, mono=True) for r in rows), 270)
    copies = min(max(text_width(_copies(r.layout, usual), 11) for r in rows), 140)
    name = min(max(30, *(text_width(r.name, 11, mono=True) for r in rows)), WIDTH - kind - copies - _BAR - 166)
    kind_x = name + 20
    map_x = kind_x + kind + 14
    copies_x = map_x + 46
    bar_x = copies_x + copies + 14
    right = bar_x + _BAR + 68
    scale = _BAR / max(1, *(r.held or 0 for r in rows))
    canvas = Canvas()
    for x, text in ((6, "array"), (kind_x, "type"), (map_x, "shard"), (bar_x, "on one device")):
        canvas.text(x, -10, text, size=SMALL, colour=palette.MUTED, bold=True)
    for i, each in enumerate(rows):
        layout, y = each.layout, _ROW * (i + 0.5)
        canvas.line([(0, i * _ROW), (right, i * _ROW)], colour=palette.RULE, line=0.5)
        canvas.text(6, y, _tail(each.name, name), size=11, mono=True, width=name)
        canvas.text(kind_x, y, layout.type, size=11, mono=True, width=kind)
        canvas.text(copies_x, y, _copies(layout, usual), size=11, colour=palette.MUTED, width=copies)
        if not layout.on_device:
            continue
        shard = locator(layout, layout.blocks[0], palette.device_colour(layout.mesh.device_id(0)), 18)
        if shard.bounds.height < _ROW:
            canvas.place(shard, map_x + 16 - shard.bounds.width / 2, y - shard.bounds.height / 2)
        box = bar(canvas, bar_x, y, None if each.held is None else each.held * scale, palette.FAINT)
        if each.held:
            canvas.box(Box(box.x, box.y, box.width / layout.copies, box.height), fill=palette.FORWARD)
        canvas.text(box.right + 6, y, format_bytes(each.held), size=11)
    return canvas


def _devices(held: dict[int, int]) -> Canvas:
    """What each device holds in all; the fullest first if they are too many to list."""
    devices = list(held) if len(held) <= 8 else sorted(held, key=lambda device: -held[device])
    parts = []
    for device in abridged(devices, 8, 5):
        if device is None:
            part = note("…")
            part.reserve(Box(0, -8, 1, 16))  # As high as a badge.
        else:
            part = Canvas()
            badge = part.badge(0, 0, device, align="left")
            part.text(badge.right + 4, 0, format_bytes(held[device]), size=SMALL)
        parts.append(part)
    return flow(parts, 14)


def draw_overview(leaves: Sequence[tuple[str, ArrayLayout]], others: int = 0) -> Picture:
    """Draw a pytree as a table. `leaves` are its arrays, each with its path; `others` counts the other leaves."""
    rows = _rows(leaves)
    held = _bytes_by_device(rows)
    usual = Counter(where_text(layout) for _, layout in leaves).most_common(1)[0][0]
    everywhere = all(where_text(each.layout) == usual for each in rows)
    title = plural(len(leaves), "array") + (f" {usual}" if everywhere else f" {usual} unless noted")
    summary = _summary(rows, held)
    shown, rest = largest(rows, MOST_ROWS, lambda each: each.held or 0)
    notes = []
    if rest:
        size = format_bytes(total(each.held for each in rest))
        notes.append(f"Not listed: {plural(sum(each.leaves for each in rest), 'smaller array')}, {size} on one device.")
    if others:
        what = "leaf that is not an array" if others == 1 else "leaves that are not arrays"
        notes.append(f"Left out: {others:,} {what}.")
    keys = []
    if any(each.layout.copies > 1 for each in shown):
        keys.append("The pale part of a bar is spent on copies.")
    if any(len(each.layout.shape) > 2 and each.layout.on_device for each in shown):
        keys.append("Past two dimensions, a shard is drawn as one strip for each dimension.")
    sized = all(each.held is not None for each in rows)
    canvas = titled(title, summary, [_devices(held if sized else {}), _table(shown, usual)], [*keys, *notes])
    table = []
    for each in shown:
        size = f"{format_bytes(each.held)} per device" if each.layout.on_device else ""
        table.append([each.name, each.layout.type, _copies(each.layout, usual), size])
    return Picture(canvas, "\n".join([title, summary, *aligned(table), *notes]))
