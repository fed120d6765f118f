"""Boxes, lines and measured labels, in CSS pixels with y downwards. A canvas is as large as what is on it."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from shardlens.views.drawing import palette
from shardlens.views.drawing.fonts import SIZE, drawable, shorten, text_width, wrap

WIDTH = 828.0
"""The widest drawing that a notebook shows at full size."""

Point = tuple[float, float]
Align = Literal["left", "centre", "right"]
_SHARE = {"left": 0.0, "top": 0.0, "centre": 0.5, "right": 1.0, "bottom": 1.0}


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float

    @property
    def right(self) -> float:
        return self.x + self.width

    @property
    def bottom(self) -> float:
        return self.y + self.height

    @property
    def centre(self) -> Point:
        return self.x + self.width / 2, self.y + self.height / 2

    def moved(self, dx: float, dy: float) -> "Box":
        return Box(self.x + dx, self.y + dy, self.width, self.height)

    def grown(self, by: float) -> "Box":
        return Box(self.x - by, self.y - by, self.width + 2 * by, self.height + 2 * by)

    def overlaps(self, other: "Box") -> bool:
        across = min(self.right, other.right) - max(self.x, other.x)
        return across > 0.01 and min(self.bottom, other.bottom) - max(self.y, other.y) > 0.01

    def holds(self, other: "Box") -> bool:
        outer = self.grown(0.01)
        return outer.x <= other.x and outer.y <= other.y and other.right <= outer.right and other.bottom <= outer.bottom


class Shape(NamedTuple):
    """A line through `points`, or the polygon that they enclose."""

    points: tuple[Point, ...]
    closed: bool
    fill: str | None
    stroke: str | None
    line: float
    dashed: bool


class Label(NamedTuple):
    text: str
    box: Box
    """As wide as the text and as high as its size."""
    colour: str
    bold: bool
    mono: bool
    within: Box | None
    """What the label must not stick out of."""


class Canvas:
    """Later marks cover earlier ones. Coordinates may be negative. Colours are "#rrggbb"."""

    def __init__(self) -> None:
        self.marks: list[Shape | Label] = []
        self._extent = (math.inf, math.inf, -math.inf, -math.inf)

    @property
    def bounds(self) -> Box:
        left, top, right, bottom = self._extent
        return Box(left, top, right - left, bottom - top) if left <= right else Box(0, 0, 0, 0)

    def reserve(self, box: Box) -> Box:
        """Count `box` as part of the drawing, so that the frames of an animation keep one size."""
        left, top, right, bottom = self._extent
        self._extent = (min(left, box.x), min(top, box.y), max(right, box.right), max(bottom, box.bottom))
        return box

    def box(
        self,
        box: Box,
        *,
        fill: str | None = None,
        stroke: str | None = None,
        line: float = 1,
        radius: float = 0,
        dashed: bool = False,
    ) -> Box:
        self.marks.append(Shape(outline(box, radius), True, fill, stroke, line, dashed))
        return self.reserve(box)

    def polygon(self, points: Sequence[Point], *, fill: str) -> None:
        self._add(Shape(tuple(points), True, fill, None, 1, False))

    def line(
        self, points: Sequence[Point], *, colour: str = palette.MUTED, line: float = 1, dashed: bool = False
    ) -> None:
        self._add(Shape(tuple(points), False, None, colour, line, dashed))

    def arrow(
        self,
        start: Point,
        end: Point,
        *,
        colour: str = palette.MUTED,
        line: float = 1.5,
        bend: float = 0,
        dashed: bool = False,
    ) -> None:
        """With `bend`, the middle swings that many pixels to the left of the direction of travel."""
        (x0, y0), (x1, y1) = start, end
        length = math.dist(start, end)
        if not length:
            return
        cx, cy = (x0 + x1) / 2 + 2 * bend * (y1 - y0) / length, (y0 + y1) / 2 - 2 * bend * (x1 - x0) / length
        head = min(4 + 2 * line, length)
        reach = math.dist((cx, cy), end)
        dx, dy = (x1 - cx) / reach * head, (y1 - cy) / reach * head
        bx, by = x1 - dx, y1 - dy
        steps = [step / 16 for step in range(17)] if bend else [0.0, 1.0]
        weights = [((1 - t) ** 2, 2 * t * (1 - t), t * t) for t in steps]
        shaft = [(a * x0 + b * cx + c * bx, a * y0 + b * cy + c * by) for a, b, c in weights]
        self.line(shaft, colour=colour, line=line, dashed=dashed)
        self.polygon([end, (bx - dy / 2, by + dx / 2), (bx + dy / 2, by - dx / 2)], fill=colour)

    def text(
        self,
        x: float,
        y: float,
        text: str,
        *,
        size: float = SIZE,
        colour: str = palette.INK,
        align: Align = "left",
        bold: bool = False,
        mono: bool = False,
        width: float | None = None,
        within: Box | None = None,
    ) -> Box:
        """One line, centred on the height `y`, shown as typed, and cut with an ellipsis past `width`."""
        text = drawable(text) if width is None else shorten(text, width, size, bold=bold, mono=mono)
        length = text_width(text, size, bold=bold, mono=mono)
        box = Box(x - length * _SHARE[align], y - size / 2, length, size)
        if text.strip():
            self.marks.append(Label(text, box, colour, bold, mono, within))
            self.reserve(box)
        return box

    def label(
        self,
        box: Box,
        text: str,
        *,
        size: float = SIZE,
        colour: str = palette.INK,
        bold: bool = False,
        mono: bool = False,
    ) -> Box:
        """Text in the middle of `box`. `Picture.faults` tells if it does not fit."""
        return self.text(*box.centre, text, size=size, colour=colour, align="centre", bold=bold, mono=mono, within=box)

    def paragraph(
        self, x: float, y: float, text: str, width: float = WIDTH, *, size: float = SIZE, colour: str = palette.MUTED
    ) -> Box:
        """Wrapped text whose top left corner is at `x`, `y`."""
        lines, pitch = wrap(text, width, size), round(size * 1.4)
        boxes = [self.text(x, y + pitch * (i + 0.5), line, size=size, colour=colour) for i, line in enumerate(lines)]
        return Box(x, y, max(box.width for box in boxes), pitch * len(lines))

    def badge(self, x: float, y: float, device_id: int, *, align: Align = "centre") -> Box:
        """A device's number on its colour, centred on the height `y`."""
        width, colour = badge_width(device_id), palette.device_colour(device_id)
        box = self.box(Box(x - width * _SHARE[align], y - 8, width, 16), fill=colour, radius=8)
        self.label(box, str(device_id), size=10.5, colour=palette.ink_on(colour), bold=True)
        return box

    def place(self, other: "Canvas", x: float, y: float) -> Box:
        """Copy `other` here, with the top left corner of its bounds at `x`, `y`."""
        bounds = other.bounds
        if not (bounds.width or bounds.height):
            return Box(x, y, 0, 0)
        dx, dy = x - bounds.x, y - bounds.y
        for mark in other.marks:
            if isinstance(mark, Label):
                within = mark.within and mark.within.moved(dx, dy)
                self.marks.append(Label(mark.text, mark.box.moved(dx, dy), mark.colour, mark.bold, mark.mono, within))
            else:
                self.marks.append(Shape(tuple([(px + dx, py + dy) for px, py in mark.points]), *mark[1:]))
        return self.reserve(bounds.moved(dx, dy))

    def _add(self, shape: Shape) -> None:
        if shape.points:
            xs, ys = zip(*shape.points, strict=True)
            self.marks.append(shape)
            self.reserve(Box(min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)))


def badge_width(device_id: int) -> float:
    return max(16, math.ceil(text_width(str(device_id), 10.5, bold=True)) + 7)


_ARC = [(math.cos(step * math.pi / 10), math.sin(step * math.pi / 10)) for step in range(6)]


def outline(box: Box, radius: float = 0) -> tuple[Point, ...]:
    """The corners of `box`, clockwise, rounded by `radius`."""
    r = min(radius, box.width / 2, box.height / 2)
    left, top, right, bottom = box.x + r, box.y + r, box.right - r, box.bottom - r
    if r <= 0:
        return (left, top), (right, top), (right, bottom), (left, bottom)
    return (
        *[(left - r * c, top - r * s) for c, s in _ARC],
        *[(right + r * s, top - r * c) for c, s in _ARC],
        *[(right + r * c, bottom + r * s) for c, s in _ARC],
        *[(left - r * s, bottom + r * c) for c, s in _ARC],
    )


def row(parts: Iterable[Canvas], gap: float = 16, align: Literal["top", "centre", "bottom"] = "top") -> Canvas:
    """Put drawings side by side. Empty parts take no room."""
    drawn = [part for part in parts if part.bounds.width or part.bounds.height]
    canvas, x = Canvas(), 0.0
    for part in drawn:
        x = canvas.place(part, x, -part.bounds.height * _SHARE[align]).right + gap
    return canvas


def column(parts: Iterable[Canvas], gap: float = 12, align: Align = "left") -> Canvas:
    """Put drawings one under the other. Empty parts take no room."""
    drawn = [part for part in parts if part.bounds.width or part.bounds.height]
    canvas, y = Canvas(), 0.0
    for part in drawn:
        y = canvas.place(part, -part.bounds.width * _SHARE[align], y).bottom + gap
    return canvas


def flow(parts: Iterable[Canvas], gap: float = 16, width: float = WIDTH) -> Canvas:
    """Put drawings side by side, going on to a new row past `width`."""
    rows: list[list[Canvas]] = [[]]
    for part in parts:
        if rows[-1] and sum(other.bounds.width + gap for other in rows[-1]) + part.bounds.width > width:
            rows.append([])
        rows[-1].append(part)
    return column([row(members, gap) for members in rows], gap)


def words(
    text: str,
    *,
    size: float = SIZE,
    colour: str = palette.INK,
    bold: bool = False,
    mono: bool = False,
    width: float = WIDTH,
) -> Canvas:
    """A canvas of wrapped text, to go in a row or a column."""
    canvas = Canvas()
    for i, line in enumerate(wrap(text, width, size, bold=bold, mono=mono)):
        canvas.text(0, i * round(size * 1.4), line, size=size, colour=colour, bold=bold, mono=mono)
    return canvas
