"""Measures and outlines text in the fonts that ship with matplotlib, whatever the user's settings are."""

import contextlib
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import ft2font

from shardlens.model.units import printable

SIZE = 12.0
"""The default size of text, in CSS pixels."""
CAP_HEIGHT = 0.73
_EM = 100
_NO_HINTING: Any = ft2font.LoadFlags.NO_HINTING if hasattr(ft2font, "LoadFlags") else 2


class Glyph(NamedTuple):
    """One character at size 1, y upwards from the baseline."""

    advance: float
    vertices: np.ndarray
    codes: np.ndarray


@cache
def _open(file: str) -> ft2font.FT2Font:
    font = ft2font.FT2Font(file)
    font.set_size(_EM, 72)
    return font


@cache
def _font(bold: bool, mono: bool) -> ft2font.FT2Font:
    name = f"DejaVuSans{'Mono' if mono else ''}{'-Bold' if bold else ''}.ttf"
    return _open(str(Path(matplotlib.get_data_path(), "fonts", "ttf", name)))


@cache
def _installed_font(character: str) -> ft2font.FT2Font | None:
    """One of this machine's fonts that has a character which ours lack, such as a Chinese one."""
    from matplotlib import font_manager

    for file in sorted({entry.fname for entry in font_manager.fontManager.ttflist}):
        # Besides DejaVu, matplotlib ships only maths fonts, and one with a placeholder for every character.
        if file.startswith(matplotlib.get_data_path()) or "lastresort" in file.lower():
            continue
        with contextlib.suppress(OSError, RuntimeError):
            font = font_manager.get_font(file)
            if font.scalable and font.get_char_index(ord(character)):
                return _open(file)
    return None


def _font_with(character: str, bold: bool, mono: bool) -> ft2font.FT2Font | None:
    for font in (_font(bold, mono), _font(bold, False), _font(False, False)):
        if font.get_char_index(ord(character)):
            return font
    return _installed_font(character)


@cache
def glyph(character: str, bold: bool, mono: bool) -> Glyph:
    font = _font_with(character, bold, mono) or _font(bold, mono)
    advance = font.load_char(ord(character), flags=_NO_HINTING).linearHoriAdvance / 65536
    vertices, codes = font.get_path()
    return Glyph(advance / _EM, np.reshape(vertices, (-1, 2)) / _EM, np.asarray(codes, np.uint8))


def drawable(text: str) -> str:
    """Spell out control characters and those that no font on this machine has."""
    text = printable(text)
    if text.isascii():
        return text
    return "".join(c if _font_with(c, False, False) else ascii(c)[1:-1] for c in text)


@lru_cache(maxsize=8192)
def _advance(text: str, bold: bool, mono: bool) -> float:
    return sum(glyph(character, bold, mono).advance for character in drawable(text))


def text_width(text: str, size: float = SIZE, *, bold: bool = False, mono: bool = False) -> float:
    """Measure a text's width in CSS pixels."""
    return size * _advance(text, bold, mono)


def shorten(text: str, width: float, size: float = SIZE, *, bold: bool = False, mono: bool = False) -> str:
    """`text`, cut with an ellipsis if it is wider than `width`."""
    text = drawable(text[:1000])
    room = width / size + 1e-6
    if _advance(text, bold, mono) <= room:
        return text
    room -= glyph("…", bold, mono).advance
    for end, character in enumerate(text):
        room -= glyph(character, bold, mono).advance
        if room < 0:
            return text[:end].rstrip() + "…"
    return text


def wrap(text: str, width: float, size: float = SIZE, *, bold: bool = False, mono: bool = False) -> list[str]:
    """Break at spaces into lines no wider than `width`. A word that is wider is cut."""
    lines: list[str] = []
    for word in text.split(" "):
        if lines and text_width(f"{lines[-1]} {word}", size, bold=bold, mono=mono) <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(shorten(word, width, size, bold=bold, mono=mono))
    return lines
