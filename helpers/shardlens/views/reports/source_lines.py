"""The user's source, with each line's traffic beside it."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardlens.model.report.program import ProgramSummary
from shardlens.model.report.sites import Item, Site, Sites, items
from shardlens.model.source import Source
from shardlens.model.units import format_bytes, plural
from shardlens.views.arrays.tiles import SMALL
from shardlens.views.drawing import palette
from shardlens.views.drawing.canvas import WIDTH, Box, Canvas
from shardlens.views.drawing.document import aligned
from shardlens.views.drawing.fonts import text_width
from shardlens.views.drawing.picture import Picture
from shardlens.views.reports.bars import PASS_NAMES, PASSES, bar, largest, over, traffic_picture
from shardlens.views.reports.wording import context

MOST_LINES = 20
_MOST_SHARES = 6
_ORDER = ("forward", "both", "backward", "unknown")
_ROW = 18
_BAR = 64
_CODE_SIZE = 11
_LOOK_BACK = 8
"""How far above a line its function's `def` is looked for."""


class _Line(NamedTuple):
    number: str
    code: str
    shares: Sequence[Item] = ()
    heading: bool = False
    helper: bool = False
    """Whether its traffic is on the lines below, by caller."""


def _context(busy: list[int], code: Sequence[str]) -> list[int]:
    """The lines with traffic, and enough of their neighbours to recognise the place."""
    shown = set(busy)
    for line in busy if len(busy) <= 10 else ():
        if 1 <= line <= len(code):
            above = range(line, max(line - _LOOK_BACK, 0), -1)
            start = next((n for n in above if code[n - 1].lstrip().startswith("def ")), max(line - 1, 1))
            shown.update(n for n in range(start, min(line + 1, len(code)) + 1) if code[n - 1].strip())
    gaps = {n + 1 for n in shown if n + 2 in shown and 0 <= n < len(code)}
    return sorted(shown | gaps)


def _with_uses(
    line: _Line, uses: Mapping[Site, list[Item]], files: Mapping[str, Sequence[str]], shared: bool
) -> list[_Line]:
    """A line with its traffic. That of a helper stands beside each of its callers, which are listed under it."""
    if not shared:
        return [line._replace(shares=[share for shares in uses.values() for share in shares])]
    lines = [line._replace(helper=True)]
    indent = " " * (len(line.code) - len(line.code.lstrip()) + 2)
    for site in sorted(uses, key=lambda site: ([caller.line for caller in site.callers], site.scope)):
        text = context(site) or "elsewhere"
        for caller in site.callers[:1]:
            call = "".join(files.get(caller.file, ())[caller.line - 1 : caller.line]).strip()
            text += f": {call}" if call else ""
        lines.append(_Line("", indent + text, uses[site]))
    return lines


def _listing(by_site: Mapping[Site, list[Item]], files: Mapping[str, Sequence[str]], sites: Sites) -> list[_Line]:
    lines: list[_Line] = []
    traffic: dict[Source | None, dict[Site, list[Item]]] = defaultdict(dict)
    for site, shares in by_site.items():
        traffic[site.source][site] = shares
    sources = [source for source in traffic if source]
    cells = list(dict.fromkeys(source.file for source in sources if source.in_cell))
    for file in dict.fromkeys(source.file for source in sources):
        code = files.get(file, ())
        numbers = _context(sorted(source.line for source in sources if source.file == file), code)
        texts = [code[n - 1].expandtabs(4).rstrip() if 1 <= n <= len(code) else "" for n in numbers]
        margin = min((len(text) - len(text.lstrip()) for text in texts if text), default=0)
        name = file.replace("\\", "/").rpartition("/")[2]
        if file in cells:
            name = "another notebook cell" if cells.index(file) else "notebook cell"
        lines.append(_Line("", name + ("" if code else " (source not available)"), heading=True))
        for i, (number, text) in enumerate(zip(numbers, texts, strict=True)):
            if i and code and number > numbers[i - 1] + 1:
                lines.append(_Line("⋮", ""))
            source = Source(file, number)
            shared = source in traffic and sites.is_shared(source)
            lines += _with_uses(_Line(str(number), text[margin:]), traffic.get(source, {}), files, shared)
    if None in traffic:
        lines.append(_Line("", "line unknown", heading=True))
        lines += _with_uses(_Line("?", ""), traffic[None], files, sites.is_shared(None))
    return lines


def _draw(lines: Sequence[_Line]) -> Canvas:
    by_line = [largest(line.shares, _MOST_SHARES, lambda share: share.weight) for line in lines]
    shares = [share for kept, _ in by_line for share in kept]
    code_x = max(text_width(line.number, SMALL, mono=True) for line in lines) + 16
    amount = max(text_width(format_bytes(share.sent_bytes), 11, bold=True) for share in shares)
    name = min(max(text_width(over(share.kind, share.axes), 11) for share in shares), 190)
    side = max(text_width(PASS_NAMES[share.direction], SMALL, bold=True) for share in shares)
    beside = amount + name + side + 32
    letter = text_width("m", _CODE_SIZE, mono=True)
    # Lines without traffic are cut short, rather than push the traffic away from its code.
    wanted = max(8, *(len(line.code) if line.shares else min(len(line.code), 48) for line in lines if not line.heading))
    letters = min(wanted, int((WIDTH - code_x - beside - _BAR - 14) / letter))
    bar_x = code_x + letters * letter + 14
    longest = min(2 * _BAR, WIDTH - bar_x - beside)
    right = longest + beside
    scale = longest / max(1, *(share.sent_bytes or 0 for share in shares))
    canvas, y = Canvas(), 0.0
    for line, (kept, smaller) in zip(lines, by_line, strict=True):
        if line.heading:
            y += 10
            canvas.text(0, y + 7, line.code, size=11, bold=True, colour=palette.MUTED, width=bar_x + right)
            y += _ROW + 2
            continue
        indent = " " * min(len(line.code) - len(line.code.lstrip()) + 4, letters // 2)
        folded = textwrap.wrap(line.code, letters, subsequent_indent=indent, max_lines=3, placeholder=" …")
        texts = folded if line.shares else [line.code]
        height = _ROW * max(1, len(texts), len(kept) + bool(smaller))
        if kept:
            canvas.box(Box(0, y, bar_x + right, height), fill=palette.PANEL, radius=3)
        canvas.text(code_x - 10, y + _ROW / 2, line.number, size=SMALL, colour=palette.MUTED, mono=True, align="right")
        ink, room = palette.INK if kept or line.helper else palette.MUTED, letters * letter
        for i, text in enumerate(texts):
            canvas.text(code_x, y + _ROW * (i + 0.5), text, size=_CODE_SIZE, colour=ink, mono=True, width=room)
        for i, share in enumerate(kept):
            middle, colour = y + _ROW * (i + 0.5), PASSES[share.direction]
            bar(canvas, bar_x, middle, None if share.sent_bytes is None else share.sent_bytes * scale, colour)
            x = bar_x + longest + 6 + amount
            canvas.text(x, middle, format_bytes(share.sent_bytes), size=11, bold=True, align="right")
            canvas.text(x + 10, middle, over(share.kind, share.axes), size=11, width=name)
            canvas.text(x + name + 20, middle, PASS_NAMES[share.direction], size=SMALL, colour=colour, bold=True)
        if smaller:
            canvas.text(bar_x, y + height - _ROW / 2, f"and {len(smaller)} smaller", size=SMALL, colour=palette.MUTED)
        y += height + 2
    return canvas


def _text(lines: Sequence[_Line]) -> list[str]:
    text = []
    for line in lines:
        if line.heading:
            text.append(line.code)
        elif line.shares or line.helper:
            rows = [[format_bytes(s.sent_bytes), over(s.kind, s.axes), PASS_NAMES[s.direction]] for s in line.shares]
            text += [f"{line.number:>5}  {line.code.strip()[:110]}", *("       " + row for row in aligned(rows))]
    return text


def draw_source_lines(program: ProgramSummary, files: Mapping[str, Sequence[str]]) -> Picture:
    """Draw the user's source with each line's traffic.

    `files` has the lines of each source file that can be trusted. Lines of other files go by number alone.
    """
    sites = Sites(program.collectives, fold=True)
    traffic = defaultdict(list)
    for item in items(program.collectives, sites):
        traffic[item.site].append(item)
    for shares in traffic.values():
        shares.sort(key=lambda item: (_ORDER.index(item.direction), item.kind, item.axes or ()))
    heaviest, left_out = largest(list(traffic), MOST_LINES, lambda site: sum(share.weight for share in traffic[site]))
    notes = [f"Left out: {plural(len(left_out), 'line')} with less traffic."] if left_out else []
    lines = _listing({site: traffic[site] for site in heaviest}, files, sites)
    keys = ["A bar is the bytes that one device sends in one call."] if lines else []
    if any(len({operand.source for operand in collective.operands}) > 1 for collective in program.collectives):
        keys.append("A collective that the compiler merged is shared out among its operands' lines.")
    return traffic_picture(program, [_draw(lines)] if lines else [], _text(lines), keys, notes)
