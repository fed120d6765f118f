"""`compare`: reports side by side, and what changed between them."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from shardlens.analysis.traffic.traffic_diff import changes
from shardlens.api.reading import as_report
from shardlens.api.reports.report import Report
from shardlens.model.errors import ShardlensError
from shardlens.model.report.changes import Change
from shardlens.views.drawing.document import Block, Details, Displayed, Paragraph
from shardlens.views.reports.report_comparison import MOST_CHANGES, change_blocks, compiler_note, totals_table
from shardlens.views.reports.report_json import change_dict
from shardlens.views.reports.traffic_text import doubts


class Comparison(Displayed):
    """A table with a column for each report, and how each differs from the first, by line."""

    def __init__(self, reports: dict[str, Report], most: int | None = MOST_CHANGES) -> None:
        self.reports, self._most = reports, most

    @cached_property
    def _changes(self) -> dict[str, tuple[Change, ...]]:
        (_, first), *others = self.reports.items()
        return {name: changes(first.program, report.program) for name, report in others}

    @property
    def changes(self) -> tuple[Change, ...]:
        """From the first report to the last, the largest first."""
        return list(self._changes.values())[-1]

    @property
    def grew(self) -> bool | None:
        """Whether the last report has traffic that the first has not, or more of some. None if that is not known."""
        first, *_, last = self.reports.values()
        if any(change.what in ("added", "grew") for change in self.changes):
            return True
        return None if doubts(first.program) or doubts(last.program) else False

    def to_dict(self) -> dict[str, Any]:
        """`grew` and `changes` as plain data, ready for `json.dumps`."""
        return {"grew": self.grew, "changes": list(map(change_dict, self.changes))}

    def _blocks(self) -> Sequence[Block]:
        reports = self.reports
        blocks: list[Block] = [totals_table({name: (r.program, r.findings, r.compiler) for name, r in reports.items()})]
        if note := compiler_note({name: (r.compiler, r.approximate) for name, r in reports.items()}):
            blocks.append(Paragraph(note, "Note:"))
        first = next(iter(reports))
        for name, found in self._changes.items():
            told = partial(change_blocks, found, (first, name), (reports[first]._code, reports[name]._code), self._most)
            blocks += told() if len(reports) == 2 else [Details(f"From {first} to {name}, by line", told)]
        notes = [f"{name} {doubt}." for name, report in reports.items() for doubt in doubts(report.program)]
        return blocks + [Paragraph(note, "Note:") for note in notes]


def compare(*reports: Any, **named: Any) -> Comparison:
    """Put two or more reports side by side, and say what changed, by line: `sl.compare(before=a, after=b)`.

    The path of a saved report stands for that report.
    """
    numbered = enumerate(map(_report, reports), 1)
    columns = {f"{i}: {report.program.name}": report for i, report in numbered}
    columns |= {name: _report(report) for name, report in named.items()}
    if len(columns) < 2:
        raise ShardlensError("sl.compare needs two or more reports, as in sl.compare(before=a, after=b).")
    return Comparison(columns)


def _report(given: object) -> Report:
    report = as_report(given)
    if report is None:
        raise ShardlensError(
            f"sl.compare takes reports, not {type(given).__name__}. Make them with sl.inspect or sl.read."
        )
    return report
