"""A step from left to right in time, with a lane for compute and one for each level of links."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardlens.model.report.cost import CostEstimate, Schedule, TimeSpan
from shardlens.model.units import format_seconds, plural
from shardlens.views.drawing import palette
from shardlens.views.drawing.canvas import Box, Canvas, column, flow, words
from shardlens.views.drawing.fonts import text_width
from shardlens.views.drawing.picture import Picture
from shardlens.views.reports.bars import over, titled
from shardlens.views.reports.time.cost_tables import parts, rates, verdict

_LEFT, _LENGTH, _HEIGHT, _LINK_HEIGHT = 64, 750, 28, 20
_MOST_LOOPS, _MOST_LINK_ROWS = 4, 4
_CHIP = {
    "compute": ("compute-bound", palette.device_tint(0)),
    "memory": ("memory-bound", palette.device_tint(2)),
    "wait": ("waiting for the links", palette.lighten(palette.ALERT, 0.6)),
    "host": ("waiting for the host", palette.device_tint(1)),
}
_LINKS = {False: ("collective", palette.FORWARD), True: ("collective of the backward pass", palette.BACKWARD)}


def _flat(schedule: Schedule, start: float = 0) -> Iterator[TimeSpan]:
    """Its spans, with whatever runs only once opened."""
    for span in schedule.spans:
        if span.inner and span.inner.iterations == 1:
            yield from _flat(span.inner, start + span.start)
        else:
            yield replace(span, start=start + span.start, end=start + span.end)


def _shares(schedule: Schedule) -> Counter[str]:
    """The chip's seconds in one iteration, by kind."""
    shares: Counter[str] = Counter()
    for span in schedule.spans:
        if span.inner:
            shares.update({kind: span.inner.iterations * seconds for kind, seconds in _shares(span.inner).items()})
        elif span.kind in _CHIP:
            shares.update({span.kind: span.end - span.start})
    return shares


def _loops(schedule: Schedule, runs: int = 1) -> Iterator[tuple[float, Schedule]]:
    """Each loop's body, with its time over the whole step."""
    for span in _flat(schedule):
        if span.inner:
            yield runs * (span.end - span.start), span.inner
            yield from _loops(span.inner, runs * span.inner.iterations)


def _label(canvas: Canvas, box: Box, colour: str, *choices: str) -> None:
    if text := next((text for text in choices if text_width(text, 10.5) + 6 <= box.width), None):
        canvas.label(box, text, size=10.5, colour=colour)


def _by_level(cost: CostEstimate, spans: Sequence[TimeSpan]) -> dict[str, list[TimeSpan]]:
    """A collective that crosses both levels is drawn on the slower."""
    carried = [span for span in spans if span.kind == "link"]
    if cost.topology.is_plain_slice:
        return {"links": carried}
    levels = [*filter(None, [cost.topology.on_chip]), *cost.topology.levels]
    return {
        level.name: [span for span in carried if cost.collectives[span.collective or 0].link == level.name]
        for level in levels
    }


def _in_rows(carried: Sequence[TimeSpan]) -> list[tuple[TimeSpan, int, bool]]:
    """Each with its row, and whether it has that to itself."""
    ends, placed = [0.0], []
    for span in sorted(carried, key=lambda span: span.start):
        free = next((i for i, end in enumerate(ends) if end <= span.start * (1 + 1e-9)), len(ends))
        row = min(free, _MOST_LINK_ROWS - 1)
        ends[row : row + 1] = [span.end]
        placed.append((span, row, free == row))
    return placed


def _lanes(cost: CostEstimate, schedule: Schedule, letters: dict[int, str]) -> Canvas:
    left = max(_LEFT, *(text_width(level.name, 12) + 10 for level in cost.topology.levels))
    length = _LEFT + _LENGTH - left
    canvas, scale = Canvas(), length / (schedule.seconds or 1)
    spans = list(_flat(schedule))

    def box_of(span: TimeSpan, y: float, height: float) -> Box:
        return Box(left + span.start * scale, y, (span.end - span.start) * scale, height)

    def track(name: str, y: float, height: float) -> float:
        canvas.text(0, y + height / 2, name)
        return canvas.box(Box(left, y, length, height), fill=palette.PANEL).bottom

    bottom = track("compute", 0, _HEIGHT)
    for name, carried in _by_level(cost, spans).items():
        top, placed = bottom + 6, _in_rows(carried)
        bottom = track(name, top, (1 + max((row for _, row, _ in placed), default=0)) * (_LINK_HEIGHT + 2) - 2)
        for span, row, alone in placed:
            collective = cost.collectives[span.collective or 0].collective
            box = box_of(span, top + row * (_LINK_HEIGHT + 2), _LINK_HEIGHT)
            width = box.width - 1 if box.width > 3 else max(box.width, 0.5)
            canvas.box(box._replace(width=width), fill=_LINKS[bool(collective.backward)][1])
            if alone:
                short = collective.kind.removeprefix("collective-")
                _label(canvas, box, palette.PAPER, over(short, collective.axes), short)
    for span in spans:
        box = box_of(span, 0, _HEIGHT)
        if span.kind in _CHIP and box.width > 0.02:
            canvas.box(box, fill=_CHIP[span.kind][1])
            _label(canvas, box, palette.INK, format_seconds(span.end - span.start))
        elif span.inner and box.width > 0.5:
            box = box._replace(height=bottom)
            canvas.box(box, fill=palette.PAPER, stroke=palette.MUTED)
            letter = letters.get(id(span.inner.spans), "")
            name = f"loop {letter}".strip()
            _label(canvas, box, palette.INK, f"{name}, {plural(span.inner.iterations, 'iteration')}", name, letter)
    for tick, align in enumerate(("left", "centre", "centre", "centre", "right")):
        x, y = left + length * tick / 4, bottom + 2
        canvas.line([(x, y), (x, y + 4)], colour=palette.FAINT)
        time = format_seconds(schedule.seconds * tick / 4)
        canvas.text(x, y + 13, time, size=10.5, colour=palette.MUTED, align=align)  # type: ignore[arg-type]
    return canvas


def _legend(keys: Sequence[tuple[str, str]]) -> Canvas:
    items = [Canvas() for _ in keys]
    for item, (name, colour) in zip(items, keys, strict=True):
        item.box(Box(0, -6, 12, 12), fill=colour)
        item.text(17, 0, name, size=11)
    return flow(items)


def _summary(title: str, schedule: Schedule) -> str:
    shares = _shares(schedule)
    least = schedule.seconds / 1000
    told = [f"{format_seconds(shares[kind])} {name}" for kind, (name, _) in _CHIP.items() if shares[kind] > least]
    return f"{title}, {format_seconds(schedule.seconds)}" + (f": {', '.join(told)}" if told else "")


def draw_lanes(cost: CostEstimate, schedule: Schedule) -> Picture:
    loops = [pair for pair in _loops(schedule) if pair[0] > schedule.seconds / 50]
    longest = {id(body) for _, body in sorted(loops, key=lambda pair: -pair[0])[:_MOST_LOOPS]}
    bodies = {id(body.spans): body for _, body in loops if id(body) in longest}
    letters = dict(zip(bodies, "ABCD", strict=False))
    panels = [("The step to expect", schedule)]
    panels += [(f"An iteration of loop {letters[key]}", body) for key, body in bodies.items()]
    captions = [_summary(*panel) for panel in panels]
    drawn = [
        column([words(caption, bold=True), _lanes(cost, body, letters)], 8)
        for caption, (_, body) in zip(captions, panels, strict=True)
    ]
    passes = sorted({bool(c.collective.backward) for c in cost.collectives})
    kinds = [key for kind, key in _CHIP.items() if kind != "host" or cost.host]
    legend = _legend([*kinds, *(_LINKS[backward] for backward in passes)])
    title = f"Estimate for {cost.topology}, not a measurement"
    key = f"Each operation is coloured by the longer of its matmuls and its HBM traffic. {rates(cost)}"
    if cost.topology.domains > 1:
        key += " A collective that crosses both kinds of link is drawn on the slower."
    canvas = titled(title, f"{verdict(cost)} {parts(cost)}", [*drawn, legend], [key, *cost.notes])
    text = "\n".join([f"{title}.", verdict(cost), parts(cost), *captions])
    return Picture(canvas, text, alt="The step over time, with a lane for compute and a lane for the links.")
