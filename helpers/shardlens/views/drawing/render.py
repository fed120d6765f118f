"""Turns marks into a PNG, straight on matplotlib's Agg renderer, or into an SVG. No figure and no global state."""

import io
import math
from collections.abc import Sequence
from functools import lru_cache
from html import escape

import numpy as np
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.colors import to_rgba
from matplotlib.path import Path
from matplotlib.transforms import Affine2D
from PIL import Image, PngImagePlugin

from shardlens.views.drawing import palette
from shardlens.views.drawing.canvas import Box, Label, Shape
from shardlens.views.drawing.fonts import CAP_HEIGHT, SIZE, glyph

SCALE = 2
"""Image pixels to a CSS pixel."""
_COLOURS = 128
_DASHES = (3.0, 2.5)


def _path(vertices: np.ndarray, codes: np.ndarray | None = None) -> Path:
    path = Path(vertices, codes)
    path.should_simplify = False
    return path


@lru_cache(maxsize=4096)
def _text_path(text: str, bold: bool, mono: bool) -> Path:
    glyphs = [glyph(character, bold, mono) for character in text]
    starts = np.cumsum([0.0] + [one.advance for one in glyphs[:-1]])
    vertices = np.concatenate([one.vertices + np.array([x, 0]) for one, x in zip(glyphs, starts, strict=True)])
    return _path(vertices, np.concatenate([one.codes for one in glyphs]))


def _baseline(label: Label) -> float:
    return label.box.y + label.box.height * (1 + CAP_HEIGHT) / 2


def to_png(marks: Sequence[Shape | Label], page: Box) -> bytes:
    width, height = math.ceil(page.width * SCALE), math.ceil(page.height * SCALE)
    renderer = RendererAgg(width, height, 72 * SCALE)
    pen = renderer.new_gc()
    pen.set_snap(False)
    pen.set_joinstyle("round")
    origin = np.array([page.x, page.y])
    flip = Affine2D().scale(1, -1).translate(0, height)
    for mark in marks:
        if isinstance(mark, Label):
            size = mark.box.height * SCALE
            x, y = round((mark.box.x - page.x) * SCALE), height - round((_baseline(mark) - page.y) * SCALE)
            pen.set_linewidth(0)
            where = Affine2D(np.array([[size, 0, x], [0, size, y], [0, 0, 1.0]]))
            renderer.draw_path(pen, _text_path(mark.text, mark.bold, mark.mono), where, to_rgba(mark.colour))
            continue
        points = (np.array(mark.points + mark.points[:1] * mark.closed) - origin) * SCALE
        # Straight edges go on whole pixels, which keeps them sharp and the file small.
        if len(points) <= 5:
            points = points.round()
        else:
            corner = points.min(axis=0)
            points += corner.round() - corner
        codes = np.full(len(points), Path.LINETO)
        codes[0], codes[-1] = Path.MOVETO, Path.CLOSEPOLY if mark.closed else Path.LINETO
        pen.set_linewidth(mark.line if mark.stroke else 0)
        pen.set_foreground(mark.stroke or palette.INK)
        pen.set_dashes(0, _DASHES if mark.dashed else None)
        renderer.draw_path(pen, _path(points, codes), flip, to_rgba(mark.fill) if mark.fill else None)
    image = Image.frombuffer("RGBA", (width, height), renderer.buffer_rgba(), "raw", "RGBA", 0, 1).convert("RGB")
    # By this note a page knows which images to recolour in a dark theme, and how far it may shrink one.
    file, note = io.BytesIO(), PngImagePlugin.PngInfo()
    smallest = min((mark.box.height for mark in marks if isinstance(mark, Label)), default=SIZE)
    note.add_text("shardlens", f"smallest label: {smallest:g} px")
    _with_few_colours(image).save(file, "png", dpi=(96 * SCALE, 96 * SCALE), pnginfo=note)
    return file.getvalue()


def _with_few_colours(image: Image.Image) -> Image.Image:
    """A third of the bytes. Colours are picked where they remove most error, so flat areas stay exact."""
    found = image.getcolors(1 << 16) or image.quantize().convert("RGB").getcolors() or []
    counts, colours = (np.array(part) for part in zip(*sorted(found, reverse=True)[:4096], strict=True))
    chosen, error = [colours[0]], np.full(len(counts), 1 << 20)
    while len(chosen) < _COLOURS:
        error = np.minimum(error, ((colours - chosen[-1]) ** 2).sum(axis=1))
        # Pillow matches colours to six bits, and would confuse two that are closer than this.
        gain = np.where(error > 100, error * counts, 0)
        if not gain.any():
            break
        chosen.append(colours[gain.argmax()])
    table = Image.new("P", (1, 1))
    table.putpalette(np.array(chosen, np.uint8).tobytes())
    return image.quantize(palette=table, dither=Image.Dither.NONE)


def to_svg(marks: Sequence[Shape | Label], page: Box, description: str) -> str:
    """Write the marks as an SVG. Text stays text, held to its measured width in whichever font the viewer has."""
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{page.width:g}" height="{page.height:g}" '
        f'viewBox="{page.x:g} {page.y:g} {page.width:g} {page.height:g}" role="img" xml:space="preserve" '
        'font-family="DejaVu Sans, Verdana, sans-serif" stroke-linejoin="round">',
        f"<desc>{escape(description)}</desc>",
    ]
    for mark in marks:
        if isinstance(mark, Label):
            font = ' font-weight="bold"' if mark.bold else ""
            if mark.mono:
                font += ' font-family="DejaVu Sans Mono, Menlo, monospace"'
            lines.append(
                f'<text x="{mark.box.x:.1f}" y="{_baseline(mark):.1f}" font-size="{mark.box.height:g}"{font} '
                f'textLength="{mark.box.width:.1f}" lengthAdjust="spacingAndGlyphs" fill="{mark.colour}">'
                f"{escape(mark.text)}</text>"
            )
            continue
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in mark.points)
        stroke = f' stroke="{mark.stroke}" stroke-width="{mark.line:g}"' if mark.stroke else ""
        dashes = f' stroke-dasharray="{_DASHES[0]:g} {_DASHES[1]:g}"' if mark.dashed else ""
        tag = "polygon" if mark.closed else "polyline"
        lines.append(f'<{tag} points="{points}" fill="{mark.fill or "none"}"{stroke}{dashes}/>')
    return "\n".join([*lines, "</svg>\n"])
