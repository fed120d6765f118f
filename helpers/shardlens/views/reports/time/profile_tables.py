"""Measured times, as a table and as plain data."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from shardlens.model.report.profile import CollectiveTime, MeasuredTimes
from shardlens.model.source import Source
from shardlens.model.units import format_bytes, format_seconds, plural, three_digits
from shardlens.views.drawing.document import Block, Paragraph, Row, Table
from shardlens.views.reports.report_json import plain
from shardlens.views.reports.time.cost_tables import MOST_ROWS, percent
from shardlens.views.reports.wording import axes_text


def summary(profile: MeasuredTimes) -> str:
    spent = format_seconds(profile.communication)
    within = f"a device spends {spent} of it in collectives" if profile.collectives else "has no collectives"
    return (
        f"A call takes {format_seconds(profile.seconds)}, and {within}. "
        f"That is the mean of {plural(profile.calls, 'call')} on {plural(profile.devices, 'device')}."
    )


def profile_blocks(profile: MeasuredTimes, code: Callable[[Source], str]) -> list[Block]:
    alike: dict[tuple, list[CollectiveTime]] = defaultdict(list)
    for item in profile.collectives:
        c = item.collective
        alike[c.kind, c.axes, c.sent_bytes, c.source].append(item)
    timed = []
    for (kind, axes, sent, source), items in alike.items():
        count, spent = sum(item.count for item in items), sum(item.total_seconds or 0 for item in items)
        cells = [kind, axes_text(axes), format_bytes(sent)]
        if count:
            share = percent(spent / profile.seconds if profile.seconds else None)
            cells += [format_seconds(spent / count), three_digits(count), format_seconds(spent), share]
        else:
            cells += ["unknown", "0", "not in the trace", "-"]
        timed.append((spent, Row([*cells, str(source or "unknown")], code(source) if source else "")))
    rows = [row for _, row in sorted(timed, key=lambda pair: -pair[0])]
    blocks: list[Block] = [Paragraph(summary(profile), f"{profile.name}, measured.")]
    if rows:
        header = ["collective", "axes", "sends", "time", "count", "total", "of the call", "source"]
        blocks.append(Table(header, rows[:MOST_ROWS]))
        blocks.append(Paragraph("A collective's time includes waiting for the other devices to reach it."))
    if len(rows) > MOST_ROWS:
        blocks.append(Paragraph(f"{len(rows) - MOST_ROWS:,} faster rows are left out; .collectives has all."))
    return blocks + [Paragraph(note, "Note:") for note in profile.notes]


def profile_dict(profile: MeasuredTimes) -> dict[str, Any]:
    return {
        **{name: getattr(profile, name) for name in ("name", "seconds", "communication", "calls", "devices")},
        "collectives": [
            {"name": c.collective.name, "seconds": c.seconds, "count": c.count, "total_seconds": c.total_seconds}
            for c in profile.collectives
        ],
        "lines": [{"source": plain(source), "seconds": seconds} for source, seconds in profile.lines.items()],
        "notes": list(profile.notes),
    }
