"""One collective: the mesh with its groups, and each device's data before and after.

A report holds no values, so pieces of data go by name: "b2" is the second piece of what device 2 began with.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from string import ascii_lowercase, ascii_uppercase
from typing import NamedTuple

from shardlens.model.domains import Domains
from shardlens.model.hlo.operations import PAIRWISE
from shardlens.model.mesh import Groups, Mesh
from shardlens.model.report.program import Collective
from shardlens.model.report.sites import direction
from shardlens.model.units import format_bytes, plural
from shardlens.views.arrays.placement_text import abridged, elided, present
from shardlens.views.arrays.tiles import SMALL, dots
from shardlens.views.drawing import palette
from shardlens.views.drawing.canvas import Box, Canvas, Point, badge_width, column, flow, words
from shardlens.views.drawing.document import aligned
from shardlens.views.drawing.fonts import shorten, text_width
from shardlens.views.drawing.picture import Picture
from shardlens.views.reports.bars import over, titled

_ROW = 27
_GAP = 54
_DOMAIN_GAP = 20
"""Between slices or nodes."""
_MEANINGS = {
    "all-gather": "Every device ends with all its group's pieces, in order.",
    "all-reduce": "Every device ends with the same reduction of its group's arrays.",
    "reduce-scatter": "Each device ends with one piece of the reduction of its group's arrays.",
    "all-to-all": "Each device cuts its array into pieces, and sends one to each device of its group.",
    "collective-permute": "Each source sends its array to its target. A device that is no target ends with zeros.",
    "collective-broadcast": "Every device ends with the array of its group's first device.",
}


class DrawnPiece(NamedTuple):
    name: str
    origins: tuple[int | None, ...] = (None,)
    """For each term of the name, the id of the device that it came from."""


Holding = list[DrawnPiece]
_MORE, _ZEROS = DrawnPiece("…"), DrawnPiece("zeros")


def _piece(letter: str, device: int | None) -> DrawnPiece:
    return _MORE if device is None else DrawnPiece(f"{letter}{device}", (device,))


def exchange(kind: str, ids: Sequence[int], member: int) -> tuple[Holding, Holding]:
    """What the device at place `member` of a group holds before and after. A large group's middle is left out."""
    places, devices = elided(len(ids), 8, 4), abridged(ids, 8, 4)
    letters = dict(zip(places, "abc…z" if None in places else ascii_lowercase, strict=False))
    cut = [_MORE if place is None else _piece(letter, ids[member]) for place, letter in letters.items()]
    whole = [_piece("x", ids[member])]

    def reduced(letter: str) -> DrawnPiece:
        terms = abridged(ids, 4, 3)
        return DrawnPiece("+".join(_piece(letter, device).name for device in terms), tuple(terms))

    return {
        "all-gather": (whole, [_piece("x", device) for device in devices]),
        "all-reduce": (whole, [reduced("x")]),
        "reduce-scatter": (cut, [reduced(letters[member])]),
        "all-to-all": (cut, [_piece(letters[member], device) for device in devices]),
        "collective-broadcast": (whole, [_piece("x", ids[0])]),
    }[kind]


class _Table(NamedTuple):
    group: str
    """Its name; empty if there is no other."""
    rows: list[tuple[int, tuple[Holding, Holding]] | None]
    """A device's id with what it holds before and after; None where devices are left out."""
    arrows: Sequence[tuple[int, int]] | None = None
    """From row to row, for a permute."""


def _tables(kind: str, mesh: Mesh, groups: Groups) -> list[_Table]:
    """One for each of the first few groups, or one for a whole permute. Other kinds have no table."""
    if kind == "collective-permute":
        shown = elided(mesh.size, 8, 4)
        held = {p: [_piece("x", mesh.device_id(p))] for p in present(shown)}
        received = {target: [_piece("x", mesh.device_id(source))] for source, target in groups if target in shown}
        rows = [None if p is None else (mesh.device_id(p), (held[p], received.get(p, [_ZEROS]))) for p in shown]
        return [_Table("", rows, [(shown.index(s), shown.index(t)) for s, t in groups if s in shown and t in shown])]
    tables = []
    for i, group in enumerate(groups[: max(1, min(4, 8 // max(map(len, groups))))] if kind in _MEANINGS else ()):
        ids = [mesh.device_id(position) for position in group]
        rows = [None if m is None else (ids[m], exchange(kind, ids, m)) for m in elided(len(ids), 8, 4)]
        tables.append(_Table(_group_name(i) if groups[1:] else "", rows))
    return tables


def _piece_width(piece: DrawnPiece) -> float:
    terms = piece.name.split("+")
    return len(terms) * max(28, *(text_width(term, 11) + (16 if terms[1:] else 10) for term in terms))


def _draw_piece(canvas: Canvas, piece: DrawnPiece, box: Box) -> None:
    """A reduction is one box with a slanted band for each term, so that it does not look like pieces in a row."""
    terms = piece.name.split("+")
    band = box.width / len(terms)
    for i, (term, device) in enumerate(zip(terms, piece.origins, strict=True)):
        left, right = box.x + i * band, box.x + (i + 1) * band
        lean, next_lean = 5 if i > 0 else 0, 5 if i < len(terms) - 1 else 0
        top = [(left + lean, box.y), (right + next_lean, box.y)]
        bottom = [(right - next_lean, box.bottom), (left - lean, box.bottom)]
        canvas.polygon(top + bottom, fill=palette.PAPER if device is None else palette.device_tint(device))
        canvas.label(Box(left, box.y, band, box.height), term, size=11)
        if i > 0:
            canvas.text(left, box.centre[1], "+", size=11, align="centre")
    if piece != _MORE:
        device = None if terms[1:] else piece.origins[0]
        stroke = palette.MUTED if device is None else palette.device_colour(device)
        canvas.box(box, stroke=stroke, dashed=piece == _ZEROS)


def _draw_tables(tables: Sequence[_Table], kind: str, before: str, after: str) -> Canvas:
    rows = present(each for table in tables for each in table.rows)
    sides = list(zip(*(holdings for _, holdings in rows), strict=True))
    cells = [max(_piece_width(piece) for holding in side for piece in holding) for side in sides]
    if kind != "reduce-scatter":
        cells = [max(cells)] * 2
    counts = [max(map(len, side)) for side in sides]
    lead = max(badge_width(device) for device, _ in rows) + 6
    widths = [lead + count * (cell + 2) for count, cell in zip(counts, cells, strict=True)]
    starts = [0.0, max(widths[0] + _GAP, min(text_width(before, SMALL, mono=True), 190) + 16)]
    canvas, y = Canvas(), 0.0
    for x, title, text in zip(starts, ("Before", "After"), (before, after), strict=True):
        canvas.text(x, -31, title, size=11, colour=palette.MUTED, bold=True)
        canvas.text(x, -15, text, size=SMALL, mono=True, width=190)
    for table in tables:
        if len(tables) > 1:
            canvas.line([(-26, y - 2), (starts[1] + widths[1], y - 2)], colour=palette.RULE)
        middle = y + (len(table.rows) * _ROW) / 2
        canvas.text(-12, middle, table.group, size=12, bold=True, align="right")
        for i, each in enumerate(table.rows):
            at = y + (i + 0.5) * _ROW
            for side, x in enumerate(starts):
                if each is None:
                    dots(canvas, x + 8, at, down=True)
                    continue
                device, holdings = each
                canvas.badge(x, at, device, align="left")
                for j, piece in enumerate(holdings[side]):
                    _draw_piece(canvas, piece, Box(x + lead + j * (cells[side] + 2), at - 11, cells[side], 22))
        left, right = widths[0] + 6, starts[1] - 8
        if table.arrows is None:
            canvas.arrow(((left + right) / 2 - 16, middle), ((left + right) / 2 + 16, middle), line=2)
        for source, target in table.arrows or ():
            canvas.arrow((left, y + (source + 0.5) * _ROW), (right, y + (target + 0.5) * _ROW), line=1.25)
        y += len(table.rows) * _ROW + 6
    return canvas


def _table_text(table: _Table) -> list[str]:
    def cells(device: int, holdings: tuple[Holding, Holding]) -> list[str]:
        before, after = (" ".join(piece.name for piece in holding) for holding in holdings)
        return [f"device {device}", before, "->", after]

    lines = aligned([cells(*each) if each else ["..."] for each in table.rows])
    return [f"Group {table.group}", *lines] if table.group else lines


def _group_name(number: int) -> str:
    """A, B, ..., Z, AA, AB, ..."""
    return (_group_name(number // 26 - 1) if number >= 26 else "") + ascii_uppercase[number % 26]


def _offsets(shown: list[int | None], pitch: float, stride: int, domain_of: Mapping[int, int]) -> list[float]:
    """Of rows or of columns, with a gap wherever another slice or node starts."""
    offsets, gaps, last = [], 0, domain_of.get(0)
    for i, index in enumerate(shown):
        if index is not None and domain_of.get(index * stride) != last:
            gaps, last = gaps + 1, domain_of.get(index * stride)
        offsets.append(i * pitch + gaps * _DOMAIN_GAP)
    return offsets


def _nodes(canvas: Canvas, mesh: Mesh, domain_of: Mapping[int, int]) -> dict[int, Point]:
    """Label the rows and columns, and say where each device goes. The last axis runs across, the others down."""
    dims = [dim for dim, size in enumerate(mesh.sizes) if size > 1 and mesh.axes[dim]]
    across = mesh.sizes[dims[-1]] if dims else mesh.size

    def label(position: int, shown: list[int]) -> str:
        at = mesh.coordinates[position]
        return " ".join(f"{shorten(mesh.axes[dim], 60, SMALL)}={at[dim]}" for dim in shown)

    write = partial(canvas.text, size=SMALL, colour=palette.MUTED)
    limit = 8 if mesh.size <= 32 else 4
    rows, columns = elided(mesh.size // across, limit), elided(across, limit)
    pitch = max(44, text_width(label(across - 1, dims[-1:]), SMALL) + 8, badge_width(mesh.size) + 26)
    xs, ys = _offsets(columns, pitch, 1, domain_of), _offsets(rows, 48, across, domain_of)
    margin = 8 if domain_of else 0
    nodes = {}
    for (down, y), (along, x) in product(zip(rows, ys, strict=True), zip(columns, xs, strict=True)):
        if down is None or along is None:
            dots(canvas, x, y, down=down is None)
            continue
        position = down * across + along
        nodes[position] = x, y
        if down == 0:
            write(x, -32 - margin, label(position, dims[-1:]), align="centre")
        if along == 0:
            write(-pitch / 2 - 6 - margin, y, label(position, dims[:-1]), align="right", width=170)
    return nodes


def _band(points: list[Point], half_width: float, lettered: bool = True) -> Box:
    """A box around the devices at `points`, with room for their group's letter if they are `lettered`."""
    xs, ys = zip(*points, strict=True)
    width, height = max(xs) - min(xs) + 2 * half_width, max(ys) - min(ys) + (41 if lettered else 28)
    return Box(min(xs) - half_width, min(ys) - 17, width, height)


def _count_inside(box: Box, nodes: dict[int, Point]) -> int:
    return sum(box.holds(Box(*point, 0, 0)) for point in nodes.values())


def _draw_groups(canvas: Canvas, nodes: dict[int, Point], groups: Groups, half_width: float) -> None:
    """A band around each group, or around each device if a band would take in other groups' devices."""
    members = {i: points for i, group in enumerate(groups) if (points := [nodes[p] for p in group if p in nodes])}
    bands = [_band(points, half_width, len(groups) > 1) for points in members.values()]
    if [_count_inside(band, nodes) for band in bands] != [len(points) for points in members.values()]:
        bands = [_band([point], half_width) for points in members.values() for point in points]
    for band in bands:
        canvas.box(band, fill=palette.PANEL, stroke=palette.MUTED, radius=10)
    for i, points in members.items():
        for x, y in points if groups[1:] else ():
            canvas.text(x, y + 12, _group_name(i), size=SMALL, bold=True, align="centre")


def _draw_pairs(canvas: Canvas, nodes: dict[int, Point], pairs: Groups, clear: float) -> None:
    for source, target in pairs:
        if source == target or source not in nodes or target not in nodes:
            continue
        (x0, y0), (x1, y1) = nodes[source], nodes[target]
        length = math.dist((x0, y0), (x1, y1))
        dx, dy = (x1 - x0) / length, (y1 - y0) / length
        far = length > 2 * clear + 50
        along, aside = (clear * 0.6, 9) if far else (clear, 3)
        start = (x0 + dx * along + dy * aside, y0 - 3 + dy * along - dx * aside)
        end = (x1 - dx * along + dy * aside, y1 - 3 - dy * along - dx * aside)
        canvas.arrow(start, end, colour=palette.MUTED, line=1.25, bend=12 if far else 2)


def _draw_domains(canvas: Canvas, nodes: dict[int, Point], domains: Domains, half_width: float) -> None:
    """An outline around each slice or node, if each is a block of the grid."""
    members = defaultdict(list)
    for position, point in nodes.items():
        members[domains.of.get(position)].append(point)
    boxes = {number: _band(points, half_width).grown(6) for number, points in members.items()}
    if None in boxes or any(_count_inside(box, nodes) != len(members[number]) for number, box in boxes.items()):
        return
    right, bottom = max(box.right for box in boxes.values()), max(box.bottom for box in boxes.values())
    stacked = all(box.right == right for box in boxes.values())
    for number, box in boxes.items():
        name = f"{domains.word} {number}"
        canvas.box(box, stroke=palette.INK, dashed=True, radius=4)
        if stacked:
            canvas.text(right + 6, box.centre[1], name, size=SMALL, bold=True)
        elif box.bottom == bottom:
            canvas.text(box.centre[0], bottom + 10, name, size=SMALL, bold=True, align="centre")


def _mesh_with_groups(mesh: Mesh, groups: Groups, domains: Domains | None, *, pairs: bool) -> Canvas:
    """Draw the mesh with a band around each group, or an arrow for each pair of a permute."""
    labels, canvas = Canvas(), Canvas()
    nodes = _nodes(labels, mesh, domains.of if domains else {})
    half_width = max(badge_width(mesh.device_id(position)) for position in nodes) / 2
    if pairs:
        _draw_pairs(canvas, nodes, groups, half_width + 3)
    else:
        _draw_groups(canvas, nodes, groups, half_width + 9)
    if domains:
        _draw_domains(canvas, nodes, domains, half_width + 9)
    canvas.place(labels, labels.bounds.x, labels.bounds.y)
    for position, (x, y) in nodes.items():
        canvas.badge(x, y - 3, mesh.device_id(position))
    where = f"mesh {mesh}" if any(mesh.axes) else plural(mesh.size, "device")
    title, width = f"{'Pairs' if pairs else 'Groups'} on {where}", max(canvas.bounds.width, 200)
    return column([words(title, size=11, colour=palette.MUTED, bold=True, width=width), canvas], 12)


def _carried(types: Sequence[str], size: int | None) -> str:
    if len(set(types)) != 1:
        return f"{plural(len(types), 'array')}, {format_bytes(size)}" if types else format_bytes(size)
    return (f"{len(types)} × " if types[1:] else "") + f"{types[0]}, {format_bytes(size)}"


def _summary(collective: Collective) -> str:
    groups, count = collective.groups, collective.count
    if not groups:
        who = "Its groups are unknown: the text does not say." if groups is None else "No device takes part."
    elif collective.kind in PAIRWISE:
        who = plural(len(groups), "pair") + "."
    else:
        most = "" if len(set(map(len, groups))) == 1 else "up to "
        who = f"{plural(len(groups), 'group')} of {most}{plural(collective.group_size or 0, 'device')}."
    often = "an unknown number of times" if count is None else "once" if count == 1 else f"{count:,} times"
    sent = "an unknown amount" if collective.sent_bytes is None else format_bytes(collective.sent_bytes)
    sender = "source" if collective.kind in PAIRWISE else "device"
    condition = " if its branch is taken" if collective.branch else ""
    text = f"{who} Each {sender} sends {sent}, {often} per call{condition}."
    if not (collective.domains and collective.link):
        return text
    if collective.is_between_domains:
        return f"{text} It crosses {collective.link}, between {collective.domains.word}s."
    return f"{text} It stays on {collective.link}, within each {collective.domains.word}."


def _origin(collective: Collective) -> str:
    passes = {"forward": "In the forward pass.", "backward": "In the backward pass.", "both": "Serves both passes."}
    source = f"From {collective.source}." if collective.source else None
    return " ".join(filter(None, [source, passes.get(direction(collective)), collective.reason]))


def draw_collective(collective: Collective) -> Picture:
    kind, title, summary = collective.kind, over(collective.kind, collective.axes), _summary(collective)
    before = _carried([operand.type for operand in collective.operands], collective.operand_bytes)
    after = _carried(collective.result_types, collective.result_bytes)
    text = [title, summary, f"Before: {before}. After: {after}."]
    origin, meaning = _origin(collective), _MEANINGS.get(kind, "")
    groups = tuple(sorted(filter(None, collective.groups or ())))
    if not groups:
        return Picture(titled(title, summary, [words(f"{text[2]} {meaning}")], [origin]), "\n".join(text))

    needed = max(map(max, groups)) + 1
    mesh = collective.mesh if collective.mesh and collective.mesh.size >= needed else Mesh(("",), (needed,))
    tables = _tables(kind, mesh, groups)
    grid = _mesh_with_groups(mesh, groups, collective.domains, pairs=kind in PAIRWISE)
    data = _draw_tables(tables, kind, before, after) if tables else words(text[2], width=300)
    key = f"{meaning} A piece has the colour and number of the device that it came from."
    if "reduce" in kind:
        key += " The + stands for the reduction, which may also be a max or a min."
    keys = [key] if tables else []
    if tables and kind not in PAIRWISE and len(tables) < len(groups):
        keys.append("The other groups do the same among themselves.")
    if mesh.device_ids not in (None, tuple(range(mesh.size))):
        keys.append("Numbers here are device ids. The report's groups count positions in the mesh.")
    text += [line for table in tables for line in _table_text(table)]
    return Picture(titled(title, summary, [flow([grid, data], 40)], [*keys, origin]), "\n".join(text))
