"""A kernel's launch: its steps and faults in words, and a picture of them. Devices are named by their ids."""

import linecache
import textwrap
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from shardlens.model.kernel_launch import UNKNOWN_LINE, Access, BufferRegion, Launch, LaunchAnalysis, Race, StepPlace
from shardlens.model.source import Source
from shardlens.model.units import format_bytes, listed, plural, printable
from shardlens.views.drawing import palette
from shardlens.views.drawing.canvas import WIDTH, Box, Canvas, column, words
from shardlens.views.drawing.fonts import wrap
from shardlens.views.drawing.picture import Picture

_MAX_DEVICES = 8
_MAX_ROWS = 32
_MAX_FAULTS = 4
_MAX_NAMED = 8
_WIDEST_BOX = 250.0
_OUTER_LANE = 14
_SIZE = 11.0
_PITCH = 14
_BARRIER = "Put a barrier first, in which each device signals every device that will write to it."
_SOUND = "No race, no deadlock, and every semaphore ends at zero."
_KEY = (
    "Time runs downwards, and only the order within a column is fixed. An arrow goes from a signal (dashed) or a "
    "copy (solid) to the wait that uses it up."
)


def _describe(launch: Launch, place: StepPlace) -> str:
    """A few words, such as "copy x_ref to inbox on device 3"."""
    step = launch.step(place)
    there = "" if step.peer in (None, place.device) else f" on device {launch.device_ids[step.peer or 0]}"
    if step.kind == "wait":
        return f"wait for {_amount(launch, step.semaphore, step.amount)} on {_semaphore(launch, step.semaphore)}"
    if step.kind == "signal":
        amount = "" if step.amount == 1 else f", by {step.amount}"
        return f"signal {_semaphore(launch, step.semaphore)}{there}{amount}"
    if step.kind == "copy" and there and step.region == step.destination:
        return f"copy {_region(launch, step.region)} to{there.removeprefix(' on')}"
    if step.kind == "copy":
        return f"copy {_region(launch, step.region)} to {_region(launch, step.destination)}{there}"
    return f"{step.kind} {_region(launch, step.region)}"


def races(found: LaunchAnalysis) -> list[Race]:
    """Describe a launch's races. Conflicts between the same two lines are one race."""
    launch, owners = found.launch, defaultdict(set)
    for copy, other in found.conflicts:
        buffer = _region(launch, BufferRegion(copy.region.buffer))
        if launch.step(other.place).kind == "allocate":
            told = f"{_use(launch, copy)} can come before the device has set that memory aside. {_BARRIER}"
        else:
            first, second = (_use(launch, each) for each in ((copy, other) if copy.writes else (other, copy)))
            second = "another from the same line" if first == second else second
            told = f"{first} and {second} can happen in either order."
        owners[buffer, told].add(launch.device_ids[copy.owner])
    for step in map(launch.step, found.early):
        told = f"the signal{_code(step.source, ' at ')} can come before the device has entered the kernel. {_BARRIER}"
        owners[_semaphore(launch, step.semaphore), told].add(launch.device_ids[step.peer or 0])
    return [
        Race(buffer, tuple(sorted(ids)), f"Race for {buffer} on {_devices(ids)}: {told}")
        for (buffer, told), ids in owners.items()
    ]


def deadlock(found: LaunchAnalysis) -> str | None:
    if not found.stuck:
        return None
    launch, waiters = found.launch, defaultdict(list)
    for place, held in found.stuck.items():
        step, wanted = launch.step(place), _describe(launch, place).removeprefix("wait ")
        what = f"{wanted}, which holds {_amount(launch, step.semaphore, held)}{_code(step.source, ', at ')}"
        waiters[what].append(launch.device_ids[place.device])
    sentences = [f"{_subject(ids, 'waits', 'wait')} {what}." for what, ids in waiters.items()]
    if finished := set(launch.device_ids).difference(*waiters.values()):
        sentences.append(f"{_subject(finished, 'has', 'have')} finished.")
    return f"Deadlock. {' '.join(sentences)} Nothing more will arrive."


def leftovers(found: LaunchAnalysis) -> list[str]:
    launch, holders = found.launch, defaultdict(list)
    for (device, semaphore), amount in found.leftovers.items():
        holders[_semaphore(launch, semaphore), _amount(launch, semaphore, amount)].append(launch.device_ids[device])
    return [
        f"Left over: {name} ends at {amount} on {_devices(ids)}. A semaphore must end at zero, so a wait is missing "
        "or too much was sent."
        for (name, amount), ids in holders.items()
    ]


def _use(launch: Launch, access: Access) -> str:
    step, verb = launch.step(access.place), "write" if access.writes else "read"
    if step.kind == "copy":
        return f"the {verb} by the copy{_code(step.source, ' started at ')}"
    if step.source is None:
        return f"Pallas's own {verb}, as it {'fetches an input' if access.writes else 'stores the result'},"
    return f"the {verb}{_code(step.source, ' at ')}"


def _code(source: Source | None, lead: str) -> str:
    if source is None or source == UNKNOWN_LINE:
        return ""
    code = linecache.getline(source.file, source.line).partition("  #")[0].strip()
    return f"{lead}{source}" + (f" (`{printable(code)}`)" if code else "")


def _devices(ids: Collection[int]) -> str:
    return f"{'device' if len(ids) == 1 else 'devices'} {listed(map(str, sorted(ids)), _MAX_NAMED)}"


def _subject(ids: Collection[int], verb: str, plural_verb: str) -> str:
    return f"{_devices(ids).capitalize()} {verb if len(ids) == 1 else plural_verb}"


def _semaphore(launch: Launch, semaphore: int | None) -> str:
    return launch.semaphores.get(semaphore, "a semaphore")


def _amount(launch: Launch, semaphore: int | None, amount: int) -> str:
    return format_bytes(amount) if semaphore in launch.byte_semaphores else str(amount)


def _region(launch: Launch, region: BufferRegion | None) -> str:
    def spelt(part: int | range) -> str:
        return str(part) if isinstance(part, int) else f"{part.start}:{part.stop}:{part.step}".removesuffix(":1")

    assert region
    index = ", ".join(map(spelt, region.index))
    return launch.buffers.get(region.buffer, "a buffer") + (f"[{index}]" if index else "")


def draw_kernel(found: LaunchAnalysis, sentences: Sequence[str], note: str) -> Picture:
    """A column for each device, with time running downwards, under the faults' `sentences`."""
    launch, marks = found.launch, found.marks
    devices, rows, cuts = _window(found)
    labels = {
        place: _describe(launch, place) + (f" ({marks[place]})" if place in marks else "")
        for place, row in sorted(found.row_of.items())
        if place.device in devices and row in rows
    }
    verdict = list(sentences[:_MAX_FAULTS]) or [_SOUND]
    if len(sentences) > _MAX_FAULTS:
        verdict.append(f"And {len(sentences) - _MAX_FAULTS:,} more, in .faults.")
    remarks = " ".join(filter(None, [note, *cuts]))

    chart = _chart(found, devices, labels)
    width = max(chart.bounds.width, 560)
    colour = palette.ALERT if sentences else palette.INK
    heading = column(
        [words(line.replace("`", ""), colour=colour, bold=not sentences, width=width) for line in verdict], 8
    )
    legend = _KEY if found.deliveries else "Time runs downwards."
    key = words(f"{legend} {remarks}", size=11, colour=palette.MUTED, width=width)

    lines = [textwrap.fill(line, 116, break_on_hyphens=False) for line in verdict]
    for device in devices:
        lines.append(f"device {launch.device_ids[device]}, at position {device}:")
        lines += [f"  {label}" for place, label in labels.items() if place.device == device]
    return Picture(column([heading, chart, key], 16), "\n".join([*lines, remarks]).strip())


def _window(found: LaunchAnalysis) -> tuple[range, range, list[str]]:
    """The devices and rows to draw, which hold the first fault, and a sentence for each that is cut."""
    devices, rows = len(found.launch.steps), max(found.row_of.values(), default=-1) + 1
    marked = [
        (found.marks[place] == "race", row, place.device) for place, row in found.row_of.items() if place in found.marks
    ]
    _, row, device = min(marked, default=(False, 0, 0))
    left = max(0, min(device - _MAX_DEVICES // 2, devices - _MAX_DEVICES))
    top = max(0, min(row - _MAX_ROWS // 2, rows - _MAX_ROWS))
    across, down = range(devices)[left : left + _MAX_DEVICES], range(rows)[top : top + _MAX_ROWS]
    cuts = []
    if len(across) < devices:
        cuts.append(f"It shows {len(across)} of {plural(devices, 'device')}.")
    if len(down) < rows:
        cuts.append(f"It shows rows {top + 1} to {down.stop} of {rows:,}.")
    return across, down, cuts


def _chart(found: LaunchAnalysis, devices: range, labels: Mapping[StepPlace, str]) -> Canvas:
    launch, row_of, marks = found.launch, found.row_of, found.marks
    gap = {1: 0, 2: 110, 3: 40, 4: 24}.get(len(devices), 14)
    width = min(_WIDEST_BOX, (WIDTH - 2 * _OUTER_LANE - gap * (len(devices) - 1)) / len(devices))
    lefts = {device: i * (width + gap) for i, device in enumerate(devices)}
    lines = {place: wrap(label, width - 10, _SIZE) for place, label in labels.items()}
    drawn = [(start, end) for start, end in found.deliveries if start in labels and end in labels]
    crossed = {row_of[start] for start, _ in drawn}

    boxes: dict[StepPlace, Box] = {}
    y = 20.0
    for row in sorted({row_of[place] for place in labels}):
        places = [place for place in labels if row_of[place] == row]
        height = 8 + _PITCH * max(len(lines[place]) for place in places)
        boxes |= {place: Box(lefts[place.device], y, width, height) for place in places}
        y += height + (34 if row in crossed else 7)

    canvas = Canvas()
    for device, left in lefts.items():
        id_ = launch.device_ids[device]
        canvas.reserve(Box(left, 0, width, 1))
        canvas.line([(left + width / 2, 12), (left + width / 2, y)], colour=palette.RULE)
        badge = canvas.badge(left + width / 2 - 42, 0, id_, align="left")
        canvas.text(badge.right + 5, 0, f"position {device}", size=_SIZE, colour=palette.MUTED)
    for start, end in drawn:
        _arrow(canvas, launch, start, boxes[start], boxes[end], gap)
    for place, box in boxes.items():
        id_, kind = launch.device_ids[place.device], launch.step(place).kind
        fill = {"copy": palette.device_tint(id_), "wait": palette.PANEL}.get(kind, palette.PAPER)
        stroke = palette.device_colour(id_) if kind in ("copy", "signal") else palette.RULE
        stroke, ink, line = (palette.ALERT, palette.ALERT, 2) if place in marks else (stroke, palette.INK, 1)
        canvas.box(box, fill=palette.PAPER if place in marks else fill, stroke=stroke, line=line, radius=4)
        x, middle = box.centre
        for i, text in enumerate(lines[place]):
            baseline = middle + _PITCH * (i - (len(lines[place]) - 1) / 2)
            canvas.text(x, baseline, text, size=_SIZE, colour=ink, align="centre", within=box)
    return canvas


def _arrow(canvas: Canvas, launch: Launch, place: StepPlace, start: Box, end: Box, gap: float) -> None:
    """Through the gaps between rows and columns, so that it crosses no box."""
    colour = palette.device_colour(launch.device_ids[place.device])
    dashed = launch.step(place).kind == "signal"
    way = 1 if end.x > start.x else -1
    far = abs(end.x - start.x) > start.width + gap + 1
    x, level = start.centre[0] + way * start.width / 4, start.bottom + (26 if far else 9 if way > 0 else 17)
    # An arrow that wraps round a ring comes in from the outside, clear of those between neighbours.
    side = way if far else -way
    edge = end.right if side > 0 else end.x
    lane = edge + side * (_OUTER_LANE - 1 if far else gap * (0.35 if gap > 60 else 0.6))
    points = [(x, start.bottom), (x, level), (lane, level), (lane, end.centre[1])]
    canvas.line(points, colour=colour, line=1.5, dashed=dashed)
    canvas.arrow(points[-1], (edge, end.centre[1]), colour=colour)
