"""A program's values beside its source lines, and its advice: as text and HTML."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from shardlens.model.report.values import Advice, Value
from shardlens.model.source import Source
from shardlens.model.units import first_few, format_bytes, plural
from shardlens.views.drawing.document import Block, Paragraph, Row, Table

MOST_ROWS = 60
_LONGEST_CODE = 44


def by_line(values: Sequence[Value], most: int) -> tuple[dict[Source | str, list[list[Value]]], int]:
    """Group the values of one type that one line makes, or that the arguments hold.

    Returns the `most` largest groups by their line, in the order of the source, and how many others there are.
    """
    groups: dict[tuple, list[Value]] = defaultdict(list)
    for value in values:
        line = "argument" if value.argument else value.source or "unknown"
        groups[line, value.type, value.copies, bool(value.backward)].append(value)
    kept = set(sorted(groups, key=lambda key: -(groups[key][0].bytes or 0))[:most])
    lines: dict[Source | str, list[list[Value]]] = defaultdict(list)
    for key, group in groups.items():
        if key in kept:
            lines[key[0]].append(group)
    files = list(dict.fromkeys(line.file for line in lines if isinstance(line, Source)))

    def place(line: Source | str) -> tuple[int, int]:
        if isinstance(line, Source):
            return files.index(line.file), line.line
        return -1 if line == "argument" else len(files), 0

    return {line: lines[line] for line in sorted(lines, key=place)}, len(groups) - len(kept)


def made_by(group: Sequence[Value]) -> str:
    names = list(dict.fromkeys(value.name for value in group))
    if group[0].argument:
        return names[0] + (f" and {len(names) - 1:,} more" if names[1:] else "")
    return first_few(names, 2) + (" (backward)" if group[0].backward else "")


def value_blocks(values: Sequence[Value], code: Callable[[Source], str]) -> list[Block]:
    lines, left_out = by_line(values, MOST_ROWS)
    rows = []
    for line, groups in lines.items():
        text = code(line) if isinstance(line, Source) else ""
        start = [str(line), text if len(text) <= _LONGEST_CODE else text[: _LONGEST_CODE - 1] + "…"]
        for group in groups:
            value = group[0]
            copies = "unknown" if value.copies is None else f"{value.copies:,}"
            rows.append(Row([*start, value.type, format_bytes(value.bytes), copies, made_by(group)]))
            start = ["", ""]
    lead = f"{plural(len(values), 'value')},"
    blocks: list[Block] = [Paragraph("as sharding propagation leaves them. The compiler will fuse many away.", lead)]
    if rows:
        quoted = "code" if any(row.cells[1] for row in rows) else ""
        blocks.append(Table(["line", quoted, "type", "on a device", "copies", "from"], rows))
    if left_out:
        blocks.append(Paragraph(f"Left out: {plural(left_out, 'smaller row')}. Iterate over report.values for all."))
    return blocks


def advice_blocks(advice: Sequence[Advice], code: Callable[[Source], str]) -> list[Block]:
    if not advice:
        return [Paragraph("No advice: no large work is repeated, and no state is seen to be wasted.")]
    rows = []
    for each in advice:
        remarks = [sentence for sentence in (each.message, each.cure) if sentence]
        rows.append(Row([str(each.source or "unknown"), each.rule], code(each.source) if each.source else "", remarks))
    return [Table(["line", "advice"], rows)]
