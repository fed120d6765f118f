"""A program's collectives from top to bottom in program order, each with a bar as long as the bytes that it sends."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from shardlens.model.domains import LINKS
from shardlens.model.report.program import Collective, EnclosingLoop, Finding, ProgramSummary
from shardlens.model.report.sites import Site, Sites, direction, shares
from shardlens.model.report.traffic import total
from shardlens.model.source import Source
from shardlens.model.units import format_bytes, plural
from shardlens.views.arrays.tiles import SMALL
from shardlens.views.drawing import palette
from shardlens.views.drawing.canvas import WIDTH, Box, Canvas
from shardlens.views.drawing.document import aligned
from shardlens.views.drawing.fonts import text_width
from shardlens.views.drawing.picture import Picture
from shardlens.views.reports.bars import PASS_NAMES, PASSES, bar, largest, over, traffic_picture

MOST_STEPS = 32
_LONGEST_PATTERN = 64
_ROW = 22
_INDENT = 12
_DEEPEST = 6
_LEFT = 104
"""Room for the name of the pass."""


@dataclass(frozen=True)
class RepeatedSteps:
    """A run of collectives that the program spells out several times in a row, as it does for unrolled layers."""

    start: int
    times: int


@dataclass(frozen=True)
class TimelineStep:
    """Collectives of one kind, over the same axes and in the same pass."""

    numbers: tuple[int, ...]
    """Their places in the program."""
    collectives: tuple[Collective, ...]
    around: tuple[EnclosingLoop | RepeatedSteps, ...]
    """Outermost first."""

    @property
    def first(self) -> Collective:
        return self.collectives[0]

    @property
    def count(self) -> int | None:
        return total(collective.count for collective in self.collectives)

    @property
    def sent_bytes(self) -> int | None:
        return total(collective.total_sent_bytes for collective in self.collectives)

    @property
    def known_bytes(self) -> int:
        """For ranking and scale: a loop of unknown length counts as one iteration, an unknown size as nothing."""
        return sum((c.sent_bytes or 0) * (1 if c.count is None else c.count) for c in self.collectives)


def steps(collectives: Sequence[Collective], most: int) -> tuple[list[TimelineStep], bool]:
    """The finest steps that number at most `most`, or else the coarsest; and whether they keep the program's order."""
    found = [TimelineStep((i,), (collective,), collective.loops) for i, collective in enumerate(collectives)]
    if len(found) > most // 2:
        found = _fold_repeats(found, Sites(collectives, fold=True))
    if len(found) <= most:
        return found, True
    found = _merge(found, keep_loops=True)
    if len(found) > most:
        found = _merge(found, keep_loops=False)
    return found, False


def _family(collective: Collective) -> Hashable:
    return collective.kind, collective.axes, collective.link, direction(collective), bool(collective.branch)


def _join(same: Sequence[TimelineStep], around: tuple[EnclosingLoop | RepeatedSteps, ...]) -> TimelineStep:
    numbers = tuple(sorted(number for step in same for number in step.numbers))
    return TimelineStep(numbers, tuple(collective for step in same for collective in step.collectives), around)


def _merge(found: list[TimelineStep], *, keep_loops: bool) -> list[TimelineStep]:
    alike = defaultdict(list)
    for step in found:
        alike[step.first.loops if keep_loops else (), _family(step.first)].append(step)
    return [_join(same, around) for (around, _), same in alike.items()]


def _fold_repeats(found: list[TimelineStep], sites: Sites) -> list[TimelineStep]:
    """Fold each run of steps that repeats into one copy of it."""
    names: dict[Hashable, int] = {}
    firsts = (step.first for step in found)
    keys = [names.setdefault((_family(c), c.sent_bytes, c.count, sites.of(c), c.loops), len(names)) for c in firsts]
    folded, start = [], 0
    while start < len(found):
        length, times = 1, 1
        for period in range(1, min(_LONGEST_PATTERN, (len(found) - start) // 2) + 1):
            end = start + period
            if keys[end] != keys[start] or found[end - 1].around != found[start].around:
                continue
            while keys[end : end + period] == keys[start : start + period]:
                end += period
            if end - start > max(length * times, period):
                length, times = period, (end - start) // period
        depth = len(found[start].around)
        for i in range(start, start + length):
            loops = found[i].around
            around = (*loops[:depth], RepeatedSteps(start, times), *loops[depth:]) if length > 1 else loops
            folded.append(_join(found[i : start + length * times : length], around))
        start += length * times
    return folded


def _number(step: TimelineStep) -> str:
    first = f"#{step.numbers[0]}"
    return f"{first},…" if step.numbers[1:] else first


def _name(collective: Collective) -> str:
    name = over(collective.kind, collective.axes)
    return f"{name} ({collective.link})" if collective.link else name


def _amount(step: TimelineStep) -> str:
    each = {collective.sent_bytes for collective in step.collectives}
    size = format_bytes(each.pop()) if len(each) == 1 else None
    if step.count == 1:
        text = format_bytes(step.sent_bytes)
    elif step.count is None:
        text = f"{size} × unknown" if size and size != "unknown" else "unknown"
    elif size and step.sent_bytes is not None:
        text = f"{format_bytes(step.sent_bytes)} = {step.count:,} × {size}"
    else:
        text = f"{format_bytes(step.sent_bytes)} over {step.count:,} runs"
    return f"{text} if taken" if step.first.branch else text


def _places(collectives: Sequence[Collective], files: Mapping[str, Sequence[str]]) -> dict[Source, str]:
    """Every cell counts its lines from 1, so where there are several a line is named by the `def` above it."""
    places = {part.source: str(part.source) for c in collectives for part, _ in shares(c) if part.source}
    if len({source.file for source in places if source.in_cell}) > 1:
        for source in places:
            functions = re.findall(r"(?m)^def (\w+)", "\n".join(files.get(source.file, ())[: source.line]))
            if source.in_cell and functions:
                places[source] = f"{source}, in {functions[-1]}"
    return places


def _use(site: Site) -> str:
    """Short, and with what tells it from the other uses of its line first."""
    scope = "/".join(site.scope.split("/")[-2:])
    return ", ".join(filter(None, [f"from {site.callers[0]}" if site.callers else "", scope]))


def _source(step: TimelineStep, places: Mapping[Source, str], sites: Sites) -> str:
    found = list({sites.of(part) for c in step.collectives for part, _ in shares(c) if part.source})
    sources = {site.source for site in found if site.source}
    if len(sources) != 1:
        return plural(len(sources), "line") if sources else ""
    source = sources.pop()
    if len(found) > 1:
        return f"{places[source]}, {len(found):,} uses"
    return (sites.is_shared(source) and _use(found[0])) or places[source]


def _bracket(around: EnclosingLoop | RepeatedSteps) -> str:
    if isinstance(around, RepeatedSteps):
        return f"written out {around.times:,} times"
    return "loop of unknown length" if around.trips is None else f"loop of {plural(around.trips, 'iteration')}"


def _opened(shown: Sequence[TimelineStep], i: int) -> range:
    """The depths of the brackets that open at step `i`."""
    around, before = shown[i].around[:_DEEPEST], shown[i - 1].around if i else ()
    kept = next((d for d in range(len(around)) if around[: d + 1] != before[: d + 1]), len(around))
    return range(kept, len(around))


def _rows(shown: Sequence[TimelineStep], findings: Sequence[Finding], sources: Sequence[str]) -> Canvas:
    canvas = Canvas()
    rules = {id(finding.collective): finding.rule for finding in findings}
    passes = [direction(step.first) for step in shown]
    number_x = _LEFT + _INDENT * min(max(len(step.around) for step in shown), _DEEPEST)
    name_x = number_x + max(text_width(_number(step), SMALL) for step in shown) + 8
    name_room = min(max(text_width(_name(step.first), bold=step.first.is_between_domains) for step in shown), 270)
    source_room = min(170, 390 - name_room)
    source_x = name_x + name_room + 12
    bar_x = source_x + min(max(text_width(source, SMALL) for source in sources), source_room) + 12
    room = min(WIDTH - bar_x - max(text_width(_amount(step), 11) for step in shown) - 8, 280)
    scale = max(room, 60) / max(1, *(step.known_bytes for step in shown))
    y, tops, bottoms = 0.0, [], []
    opened: list[tuple[int, int, float]] = []
    for i, step in enumerate(shown):
        if i and (passes[i] != passes[i - 1] or step.around != shown[i - 1].around):
            y += 8
        tops.append(y)
        for depth in _opened(shown, i):
            canvas.text(_LEFT + depth * _INDENT + 9, y + 9, _bracket(step.around[depth]), size=SMALL, bold=True)
            opened.append((i, depth, y + 9))
            y += 18
        middle = y + _ROW / 2
        flags = ", ".join(sorted({rules[id(c)] for c in step.collectives if id(c) in rules}))
        canvas.text(number_x, middle, _number(step), size=SMALL, colour=palette.MUTED)
        canvas.text(name_x, middle, _name(step.first), width=270, bold=step.first.is_between_domains)
        canvas.text(source_x, middle, sources[i], size=SMALL, colour=palette.MUTED, width=source_room)
        length = step.known_bytes * scale if step.known_bytes or step.sent_bytes == 0 else None
        even = len({collective.sent_bytes for collective in step.collectives}) == 1
        parts = None if step.sent_bytes is None else step.count if even else 1
        drawn = bar(canvas, bar_x, middle, length, palette.ALERT if flags else PASSES[passes[i]], parts)
        canvas.text(drawn.right + 6, middle, _amount(step), size=11, width=WIDTH - drawn.right - 6)
        y += _ROW
        if flags:
            canvas.text(name_x, y + 5, f"Finding: {flags}", size=SMALL, colour=palette.ALERT, bold=True, width=400)
            y += 14
        bottoms.append(y)
    for start, depth, top in opened:
        around = shown[start].around[: depth + 1]
        end = next((i for i in range(start, len(shown)) if shown[i].around[: depth + 1] != around), len(shown))
        x, bottom = _LEFT + depth * _INDENT, bottoms[end - 1] - 1
        bracket = [(x + 5, top), (x, top), (x, bottom), (x + 5, bottom)]
        canvas.line(bracket, colour=palette.INK, line=1.25, dashed=isinstance(around[-1], RepeatedSteps))
    for name, run in groupby(range(len(shown)), passes.__getitem__):
        rows = list(run)
        top, bottom = tops[rows[0]], bottoms[rows[-1]]
        canvas.box(Box(_LEFT - 14, top + 2, 3, bottom - top - 3), fill=PASSES[name])
        canvas.text(_LEFT - 20, top + 10, PASS_NAMES[name], size=SMALL, colour=PASSES[name], bold=True, align="right")
    return canvas


def _skyline(collectives: Sequence[Collective], width: float) -> Canvas:
    """Every collective from left to right. Where they crowd, a bar stands for the largest of its neighbours."""
    canvas, height = Canvas(), 44
    bars = min(len(collectives), int(width // 2))
    edges = [len(collectives) * i // bars for i in range(bars + 1)]
    tallest = [max(collectives[a:b], key=lambda c: c.total_sent_bytes or 0) for a, b in pairwise(edges)]
    scale, pitch = height / max(1, *(c.total_sent_bytes or 0 for c in tallest)), width / bars
    for i, collective in enumerate(tallest):
        tall = max((collective.total_sent_bytes or 0) * scale, 1.5)
        canvas.box(Box(i * pitch, -tall, pitch * (0.75 if pitch > 3 else 1), tall), fill=PASSES[direction(collective)])
    canvas.line([(0, 1), (width, 1)], colour=palette.RULE)
    canvas.text(0, 11, "#0", size=SMALL, colour=palette.MUTED)
    canvas.text(width / 2, 11, "program order →", size=SMALL, colour=palette.MUTED, align="centre")
    canvas.text(width, 11, f"#{len(collectives) - 1}", size=SMALL, colour=palette.MUTED, align="right")
    return canvas


def _text(shown: Sequence[TimelineStep], sites: Sites) -> list[str]:
    rows = []
    for i, step in enumerate(shown):
        rows += [["", "| " * depth + _bracket(step.around[depth])] for depth in _opened(shown, i)]
        name = "| " * min(len(step.around), _DEEPEST) + _name(step.first)
        uses = {sites.of(part) for c in step.collectives for part, _ in shares(c)}
        use = _use(uses.pop()) if len(uses) == 1 and sites.is_shared(step.first.source) else ""
        rows.append([PASS_NAMES[direction(step.first)], name, _amount(step), use])
    return aligned(rows)


def draw_timeline(
    program: ProgramSummary, findings: Sequence[Finding] = (), files: Mapping[str, Sequence[str]] | None = None
) -> Picture:
    """Draw a program's collectives in order.

    Collectives that have a finding are marked in the picture. `files` has the lines of the source files.
    """
    if not program.collectives:
        return traffic_picture(program, [], [], [], [])
    shown, ordered = steps(program.collectives, MOST_STEPS)
    notes = [] if ordered else ["Collectives of one kind are added up, and listed where the first of them comes."]
    shown, smaller = largest(shown, MOST_STEPS, lambda step: (step.sent_bytes is None, step.known_bytes))
    if smaller:
        notes.append(f"Left out: {plural(sum(len(step.numbers) for step in smaller), 'smaller collective')}.")
    places, sites = _places(program.collectives, files or {}), Sites(program.collectives, fold=True)
    body = [_rows(shown, findings, [_source(step, places, sites) for step in shown])]
    if len(shown) < len(program.collectives):
        body.insert(0, _skyline(program.collectives, body[0].bounds.width))
    keys = ["Program order runs downwards. A bar is the bytes that one device sends in one call, not a time."]
    if program.domains:
        word, (fast, slow) = program.domains.word, LINKS[program.domains.word]
        keys.append(f"{fast} joins the devices of one {word}. {slow}, in bold, is the slower link between {word}s.")
    return traffic_picture(program, body, _text(shown, sites), keys, notes)
