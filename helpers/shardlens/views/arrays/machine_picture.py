"""A machine: its chips or GPUs and their links, and where the axes of a mesh lie on them."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

from shardlens.model.mesh import Mesh
from shardlens.model.topology import Topology
from shardlens.model.units import plural
from shardlens.views.drawing import palette
from shardlens.views.drawing.canvas import WIDTH, Box, Canvas, column, flow, row, words
from shardlens.views.drawing.fonts import text_width
from shardlens.views.drawing.picture import Picture

MOST_DRAWN = 1024
"""Chips. Of a larger slice, only some layers are drawn, or none."""
_MOST_AXES = 6
_SLOW = palette.device_colour(1)
_GAP = 8
_KEY = "Squares are {}s, and thick lines are links."

Marks = Mapping[tuple[int, ...], int]
"""For each place in a slice or node that is to stand out, the number to write on it."""


class Axis(NamedTuple):
    """One axis of a mesh, by the group that holds the mesh's first device."""

    name: str
    places: Sequence[tuple[int, tuple[int, ...]]]
    """The slice or node of each of its devices, and the place in that."""
    links: Sequence[str]
    """The kinds of link that its groups use, the slowest last."""


def _rate(bandwidth: float) -> str:
    return f"{round(bandwidth / 1e9, 3):,g} GB a second"


def _slice_facts(topology: Topology) -> list[str]:
    chip, chips = topology.chip, math.prod(topology.shape)
    sides = [(size, wraps) for size, wraps in zip(topology.shape, topology.wraps, strict=True) if size > 1]
    if not sides:
        return ["1 chip", f"It has no neighbours{', and so no links' if topology.is_plain_slice else ''}."]
    rings = sum(wraps for _, wraps in sides)
    if len(sides) == 1:
        form = "a ring" if rings else "a line"
    else:
        form = "a torus" if rings == len(sides) else "a cylinder" if rings else "a grid"
    along = " and ".join(dict.fromkeys(f"{'rings' if wraps else 'lines'} of {size}" for size, wraps in sides))
    farthest = sum(size // 2 if wraps else size - 1 for size, wraps in sides)
    whose, link = ("Its", "A link") if topology.domains == 1 else ("A slice's", "A link within a slice (ICI)")
    return [
        f"{plural(chips, 'chip')} in {form}",
        f"{whose} sides are {along}. The farthest two chips are {plural(farthest, 'hop')} apart.",
        f"{link} carries {_rate(chip.link)} each way. "
        f"A chip does {chip.flops / 1e12:,.0f} trillion bfloat16 operations a second.",
    ]


def _node_facts(topology: Topology) -> list[str]:
    work = f"A GPU does {topology.flops / 1e12:,.0f} trillion bfloat16 operations a second."
    if topology.domain_size == 1:
        return ["1 GPU", work]
    return [
        f"{plural(topology.domain_size, 'GPU')} on a switch",
        f"A GPU sends {_rate(topology.chip.link)} over NVLink, to any others of its node. {work}",
    ]


def _facts(topology: Topology) -> list[str]:
    """The first is the title."""
    what, *facts = _node_facts(topology) if topology.is_gpu else _slice_facts(topology)
    if level := topology.on_chip:
        facts.append(
            f"Each chip is two devices, so JAX sees {topology.size:,}. They share the chip's links, and the link "
            f"between them ({level.name}) carries {_rate(level.bandwidth)}."
        )
    if topology.domains > 1:
        word, between = topology.domain_word, topology.levels[-1]
        what = f"{plural(topology.domains, word)}, each of {what}"
        facts.append(
            f"A {word} sends {_rate(between.bandwidth)} to other {word}s over {between.name}, which is "
            f"{_rate(between.bandwidth / topology.domain_size)} for each {topology.device_word}."
        )
    return [f"{topology}: {what}", *facts]


def _device(canvas: Canvas, box: Box, mark: int | None) -> None:
    canvas.box(box, fill=palette.RULE if mark is None else palette.FORWARD, stroke=palette.INK, radius=2)
    if mark is not None and box.height >= 12 and text_width(str(mark), 10.5) + 1 <= box.width:
        canvas.label(box, str(mark), size=10.5, colour=palette.PAPER)


def _layer(topology: Topology, layer: int, pitch: float, marks: Marks) -> Canvas:
    """The shorter side runs down the page."""
    (rows, wrap_rows, down), (columns, wrap_columns, _) = sorted(
        (topology.shape[dim], topology.wraps[dim], dim) for dim in (0, 1)
    )
    cores = topology.chip.devices
    canvas, side, out = Canvas(), round(pitch * 0.36), pitch * 0.3
    right, bottom = (columns - 1) * pitch, (rows - 1) * pitch
    xs, ys = [j * pitch for j in range(columns)], [i * pitch for i in range(rows)]
    loops = [Box(-1.5 * out, y - out, right + 3 * out, out) for y in ys if wrap_columns]
    loops += [Box(x - out, -1.5 * out, out, bottom + 3 * out) for x in xs if wrap_rows]
    for loop in loops:
        canvas.box(loop, stroke=palette.lighten(palette.BACKWARD, 0.2), radius=out / 2)
    for ends in [[(0, y), (right, y)] for y in ys] + [[(x, 0), (x, bottom)] for x in xs]:
        canvas.line(ends, colour=palette.INK, line=2)
    for (i, y), (j, x), core in product(enumerate(ys), enumerate(xs), range(cores)):
        chip = ((j, i, layer) if down else (i, j, layer))[: len(topology.shape)]
        mark = marks.get((*chip, core) if cores > 1 else chip)
        _device(canvas, Box(x + (core - cores / 2) * side, y - side / 2, side, side), mark)
    return canvas


def _slice(topology: Topology, marks: Marks, small: bool) -> tuple[Canvas, str]:
    """Draw as many of a slice's layers as there is room for, and give the key to them."""
    (rows, columns), layers = sorted(topology.shape[:2]), math.prod(topology.shape[2:])
    width = 760 if topology.domains == 1 else 350
    pitch = min(48, width / columns, 300 / rows if layers == 1 and not small else 180 / rows)
    drawn = min(layers, 8, MOST_DRAWN // (rows * columns)) if pitch >= 10 else 0
    if not drawn:
        return Canvas(), "It has too many chips to draw."
    if topology.domains > 1:
        pitch = max(min(pitch, width / (columns * drawn)), min(pitch, 18))
        drawn = min(drawn, max(1, int(width / (columns * pitch) + 1e-6)))
    parts = [_layer(topology, layer, pitch, marks) for layer in range(drawn)]
    key = _KEY.format(topology.device_word)
    if topology.on_chip:
        key += " Two squares that touch are one chip."
    if any(topology.wraps):
        key += " A thin line is a wraparound link, which joins the two ends of a line into a ring."
    if layers > 1:
        parts = [column([words(f"layer {i}", size=11), part], 6, "centre") for i, part in enumerate(parts)]
        closed = ", and the last layer to the first" if topology.wraps[2] else ""
        key += f" Not drawn: a link from each chip to its place in the next layer{closed}."
    if drawn < layers:
        key += f" {drawn} of the {layers} layers are shown."
    return flow(parts, 24) if topology.domains == 1 else row(parts, 12), key


def _node(topology: Topology, marks: Marks) -> tuple[Canvas, str]:
    """Draw a node's GPUs on their switch, and give the key to them."""
    canvas, gpus = Canvas(), topology.domain_size
    side, across = (17, 4) if topology.domains > 4 else (26, 4 if topology.domains > 3 else 8)
    if gpus > 8:  # A rack.
        side, across = 17, 12
    pitch, across = side + 3, min(across, gpus)
    width, above = max(across * pitch - 3, 50), math.ceil(gpus / across / 2)
    left, switch = (width - across * pitch + 3) / 2, Box(0, above * pitch + 4, width, 16)
    boxes = []
    for line, place in (divmod(gpu, across) for gpu in range(gpus)):
        top = line * pitch if line < above else switch.bottom + 7 + (line - above) * pitch
        boxes.append(Box(left + place * pitch, top, side, side))
    for box in boxes if gpus > 1 else ():
        canvas.line([box.centre, (box.centre[0], switch.centre[1])], colour=palette.INK, line=2)
    for gpu, box in enumerate(boxes):
        _device(canvas, box, marks.get((gpu,)))
    if gpus > 1:
        canvas.label(canvas.box(switch, fill=palette.PAPER, stroke=palette.INK, line=2), "NVLink", size=10.5)
    return canvas, _KEY.format("GPU")


def _machine(topology: Topology, axis: Axis | None = None) -> tuple[Canvas, str]:
    """Draw as many slices or nodes as there is room for, with the devices of `axis` marked, and give the key."""

    def domain(number: int) -> tuple[Canvas, str]:
        marks = {place: i for i, (at, place) in enumerate(axis.places) if at == number} if axis else {}
        return _node(topology, marks) if topology.is_gpu else _slice(topology, marks, small=axis is not None)

    if topology.domains == 1:
        return domain(0)
    canvas, frames = Canvas(), list[Box]()
    for number in range(topology.domains):
        drawing, key = domain(number)
        inside = column([words(f"{topology.domain_word} {number}", size=11), drawing], 8, "centre")
        left = frames[-1].right + _GAP if frames else 0
        frame = Box(left, 0, inside.bounds.width + 2 * _GAP, inside.bounds.height + 2 * _GAP)
        if frames and frame.right > WIDTH:
            break
        frames.append(canvas.box(frame, fill=palette.PANEL, stroke=palette.RULE, radius=4))
        canvas.place(inside, frame.x + _GAP, _GAP)
        canvas.line([(frame.centre[0], frame.bottom), (frame.centre[0], frame.bottom + 12)], colour=_SLOW, line=2)
    network = Box(0, frames[0].bottom + 12, frames[-1].right, 18)
    canvas.box(network, fill=palette.lighten(_SLOW, 0.85), stroke=_SLOW, radius=4)
    canvas.label(network, topology.levels[-1].name, size=10.5)
    if len(frames) < topology.domains and drawing.marks:  # Slices that are too large to draw are empty.
        key += f" {len(frames)} of the {topology.domains:,} {topology.domain_word}s are shown."
    return canvas, key


def _page(title: str, facts: Sequence[str], parts: Sequence[Canvas], key: str) -> Canvas:
    heading = column([words(title, size=14, bold=True), *map(words, facts)], 7)
    return column([heading, *parts, words(key, size=11, colour=palette.MUTED, width=680)], 16)


def draw_machine(topology: Topology) -> Picture:
    """Draw a machine's chips and links. Chips carry no numbers: which device is which chip depends on the mesh."""
    title, *facts = _facts(topology)
    drawing, key = _machine(topology)
    return Picture(_page(title, facts, [drawing], key), "\n".join([title, *facts]))


def _caption(axis: Axis, topology: Topology) -> str:
    word, domains = topology.domain_word, len({domain for domain, _ in axis.places})
    if domains > 1:
        where = f"across {plural(domains, word)}"
    else:
        where = "within a chip" if topology.on_chip and axis.links == [topology.on_chip.name] else f"within a {word}"
    return f"{axis.name}: groups of {len(axis.places):,} {where}, over {' and '.join(axis.links)}"


def draw_mesh_on(mesh: Mesh, axes: Sequence[Axis], topology: Topology, notes: Sequence[str]) -> Picture:
    machine, *facts = _facts(topology)
    title, captions = f"The mesh ({mesh}) on {machine}", [_caption(axis, topology) for axis in axes]
    drawn = [_machine(topology, axis) for axis in axes[:_MOST_AXES]] or [_machine(topology)]
    panels = [column([words(text, bold=True), part], 8) for text, (part, _) in zip(captions, drawn, strict=False)]
    key = "Dark squares are the group of the mesh's first device, numbered along the axis where there is room."
    key += f" {drawn[0][1]}"
    parts = [flow(panels, 28) if panels else drawn[0][0], *map(words, [*captions[_MOST_AXES:], *notes])]
    return Picture(_page(title, facts, parts, key), "\n".join([title, *facts, *captions, *notes]))
