"""Small parts that pictures share: a grid of values, a map of where a shard lies, a row of device numbers."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from shardlens.model.mesh import Groups, Mesh
from shardlens.model.placement import ArrayLayout, Block
from shardlens.views.arrays.placement_text import abridged, number
from shardlens.views.drawing import palette
from shardlens.views.drawing.canvas import Box, Canvas, column, row
from shardlens.views.drawing.fonts import text_width

SMALL = 10.5
"""The smallest text in any picture."""
SIGNS = {"sum": "+", "max": "max", "min": "min"}


def note(
    text: str, *, colour: str = palette.MUTED, size: float = SMALL, bold: bool = False, mono: bool = False
) -> Canvas:
    """One short line."""
    canvas = Canvas()
    canvas.text(0, 0, text, size=size, colour=colour, bold=bold, mono=mono, width=200)
    return canvas


def dots(canvas: Canvas, x: float, y: float, *, down: bool = False) -> None:
    """Three dots that stand for what is left out."""
    for step in (-5, 0, 5):
        dot = Box(x - 1.2, y - 1.2, 2.4, 2.4).moved(0 if down else step, step if down else 0)
        canvas.box(dot, fill=palette.MUTED, radius=1.2)


class Cell(NamedTuple):
    width: float
    height: float
    text_size: float


def cell_for(values: Iterable[np.ndarray | None], *, tight: bool = False) -> Cell:
    """Size a cell of a grid so that any of these values fits."""
    height, size, pad = (18, SMALL, 5) if tight else (22, 11.5, 8)
    texts = {number(item) for value in values if value is not None for item in value.flat}
    return Cell(max([height, *(math.ceil(text_width(text, size)) + pad for text in texts)]), height, size)


def ruled(canvas: Canvas, box: Box, rows: int, columns: int, fill: str) -> None:
    """A filled box, ruled into cells."""
    canvas.box(box, fill=fill, radius=3)
    colour, line = (palette.RULE, 0.5) if fill == palette.PAPER else (palette.PAPER, 1)
    for x in (box.x + box.width * i / columns for i in range(1, columns)):
        canvas.line([(x, box.y), (x, box.bottom)], colour=colour, line=line)
    for y in (box.y + box.height * i / rows for i in range(1, rows)):
        canvas.line([(box.x, y), (box.right, y)], colour=colour, line=line)


def value_grid(value: np.ndarray, fill: str, cell: Cell) -> Canvas:
    """The last two dimensions as a matrix. Matrices of a third go down, and those of a fourth across."""
    if value.ndim > 2:
        parts = [value_grid(part, fill, cell) for part in value]
        return column(parts, 5) if value.ndim % 2 else row(parts, 7)
    canvas, matrix, (width, height, size) = Canvas(), np.atleast_2d(value), cell
    rows, columns = matrix.shape
    ruled(canvas, Box(0, 0, width * columns, height * rows), rows, columns, fill)
    for (i, j), item in np.ndenumerate(matrix):
        canvas.label(Box(j * width, i * height, width, height), number(item), size=size)
    return canvas


def proportions(shape: Sequence[int], longest: float) -> tuple[float, float]:
    """A width and a height that hint at a matrix's shape without ever becoming a sliver."""
    if len(shape) < 2:
        return (longest if shape else longest / 5), longest / 5
    ratio = min(max(math.sqrt(max(shape[-2], 1) / max(shape[-1], 1)), 0.5), 2)
    return (longest, longest * ratio) if ratio <= 1 else (longest / ratio, longest)


def locator(layout: ArrayLayout, block: Block, colour: str, size: float) -> Canvas:
    """The whole array in small, with `block` filled. Past two dimensions, one bar for each dimension."""
    canvas = Canvas()

    def draw(frame: Box, down: tuple[int, int], across: tuple[int, int]) -> None:
        width, height = max(frame.width / across[1], 3), max(frame.height / down[1], 3)
        x = frame.x + (frame.width - width) * across[0] / max(across[1] - 1, 1)
        y = frame.y + (frame.height - height) * down[0] / max(down[1] - 1, 1)
        canvas.box(frame, fill=palette.PANEL, stroke=palette.RULE)
        canvas.box(Box(x, y, width, height), fill=colour)

    pieces = list(zip(block, layout.cuts, strict=True))
    if len(pieces) > 2:
        for dim, piece in enumerate(pieces):
            draw(Box(0, dim * round(size / 4), 1.5 * size, round(size / 4) - 2), (0, 1), piece)
    else:
        down, across = [(0, 1), (0, 1), *pieces][-2:]
        draw(Box(0, 0, *proportions(layout.shape, size if len(pieces) == 2 else 1.5 * size)), down, across)
    return canvas


def badges(mesh: Mesh, copies: Groups, sign: str = "+", limit: int = 8) -> Canvas:
    """The devices that hold a block. Those whose partial values make up one copy are joined by `sign`."""
    canvas, x = Canvas(), 0.0
    terms = len(copies[0])
    if terms * len(copies) > limit:
        limit = 3 if limit > 4 else 2
        copies = copies[:1] if terms > 1 else copies

    def word(text: str) -> float:
        return canvas.text(x + 1, 0, text, size=SMALL, bold=text != "or").right + 3

    for i, copy in enumerate(abridged(copies, limit)):
        x = word("or") if i and terms > 1 else x
        for j, position in enumerate(abridged(copy, limit) if copy else [None]):
            x = word(sign) if j else x
            x = word("…") if position is None else canvas.badge(x, 0, mesh.device_id(position), align="left").right + 2
    return canvas
