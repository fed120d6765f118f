"""What the pictures of traffic share: bars, the colours of the two passes, and their wording."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from shardlens.model.report.program import ProgramSummary
from shardlens.views.drawing import palette
from shardlens.views.drawing.canvas import Box, Canvas, column, words
from shardlens.views.drawing.picture import Picture
from shardlens.views.reports.traffic_text import traffic_summary, uneven_note

T = TypeVar("T")

PASSES = {"forward": palette.FORWARD, "backward": palette.BACKWARD, "both": palette.MUTED, "unknown": palette.MUTED}
PASS_NAMES = {"forward": "forward", "backward": "backward", "both": "both passes", "unknown": "pass unknown"}


def over(kind: str, axes: tuple[str, ...] | None) -> str:
    """A kind with its axes, where they are known: "all-reduce over dp"."""
    return f"{kind} over {', '.join(axes)}" if axes else kind


def bar(canvas: Canvas, x: float, y: float, length: float | None, colour: str, parts: int | None = 1) -> Box:
    """Draw a bar centred on the height `y`, ruled into `parts` if there is room. An unknown amount is an outline."""
    box = Box(x, y - 6, 24 if length is None else max(length, 1.5), 12)
    if length is None or parts is None:
        return canvas.box(box._replace(width=max(box.width, 12)), stroke=colour, dashed=True)
    canvas.box(box, fill=colour)
    for i in range(1, parts if parts * 5 <= length else 0):
        at = x + length * i / parts
        canvas.line([(at, box.y), (at, box.bottom)], colour=palette.PAPER)
    return box


def largest(items: Sequence[T], most: int, size: Callable[[T], Any]) -> tuple[list[T], list[T]]:
    """The `most` largest of `items`, in their own order, and the others."""
    ranked = sorted(range(len(items)), key=lambda i: size(items[i]), reverse=True)
    return [items[i] for i in sorted(ranked[:most])], [items[i] for i in ranked[most:]]


def titled(title: str, sentence: str, body: Iterable[Canvas], keys: Iterable[str] = ()) -> Canvas:
    """A heading, the drawings, and small print."""
    heading = column([words(title, size=14, bold=True, mono=True), words(sentence, colour=palette.MUTED)], 6)
    parts = [heading, *body]
    width = max(420, *(part.bounds.width for part in parts))
    return column([*parts, column([words(key, size=10.5, colour=palette.MUTED, width=width) for key in keys], 5)], 16)


def traffic_picture(
    program: ProgramSummary, body: list[Canvas], text: list[str], keys: list[str], notes: list[str]
) -> Picture:
    """Put a program's heading above `body` and its plain `text`. `notes` go under both, and `keys` under `body`."""
    if not program.partitioned:
        notes = [*notes, "The program is not partitioned yet, so the compiler may add collectives."]
    notes = [*notes, *uneven_note(program)]
    if program.kernels:
        notes.append("Traffic inside custom kernels is not shown.")
    title = f"{program.name} on mesh {program.meshes[0]}" if program.meshes else program.name
    summary = traffic_summary(program)
    canvas = titled(title + " (approximate)" * program.approximate, summary, body, [*keys, *notes])
    return Picture(canvas, "\n".join([summary, *text, *notes]))
