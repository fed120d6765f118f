"""`assert_traffic`: pin a step's communication in a test."""

import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

from shardlens.analysis.traffic.traffic_diff import changes
from shardlens.api.reading import as_report
from shardlens.api.reports.report import Report
from shardlens.model.errors import ShardlensError
from shardlens.model.hlo.operations import COLLECTIVES
from shardlens.model.report.program import Collective
from shardlens.model.report.sites import Sites, items
from shardlens.model.report.traffic import total
from shardlens.model.units import format_bytes, printable
from shardlens.views.drawing.document import to_text
from shardlens.views.reports.report_comparison import change_blocks, compiler_note, lines_of
from shardlens.views.reports.traffic_text import doubts, sender


class TrafficError(ShardlensError, AssertionError):
    """The communication is not as pinned."""


def assert_traffic(
    report: Report | str | os.PathLike,
    expected: Mapping[str, Any] | Report | str | os.PathLike | None = None,
    *,
    max_bytes: float | None = None,
    allow_findings: bool = False,
) -> None:
    """Raise an AssertionError, with the report in it, unless the program communicates as stated.

    `expected` gives the executions in one call of every collective there is: {"all-reduce@dp": 1, "all-gather": 2}.
    Axes follow "@", joined by ","; a key without them takes the rest of its kind. `{}` means no communication.
    It may also be a report, or the path of a saved one: the traffic must then be the same, though lines may move.
    `max_bytes` limits what one device sends in one call. Findings fail unless they are allowed. So does whatever is
    unknown, such as what a kernel sends by remote DMA, since it cannot be shown to hold.
    """
    __tracebackhide__ = True
    found = as_report(report)
    if found is None:
        raise ShardlensError(f"assert_traffic takes a report, not {type(report).__name__}. Make one with sl.inspect.")
    if max_bytes is not None and not _is_amount(max_bytes):
        raise ShardlensError(f"max_bytes is a finite number, not below 0, or None for no limit. Got {max_bytes!r:.60}.")
    if allow_findings not in (True, False):
        raise ShardlensError(f"allow_findings is True or False. Got {allow_findings!r:.60}.")
    faults = []
    if pinned := as_report(expected):
        faults += _change_faults(found, pinned)
    elif expected is not None:
        faults += _count_faults(found, expected)
    sent = found.sent_bytes
    if max_bytes is not None and sent is not None and sent > max_bytes:
        amount = f"{sent:,} B ({format_bytes(sent)})"
        faults.append(f"{sender(found.program)} sends {amount}, and the limit is {max_bytes:,.0f} B")
    if found.findings and not allow_findings:
        faults.append(f"there are findings: {', '.join(dict.fromkeys(f.rule for f in found.findings))}")
    faults += [f"the program {doubt}" for doubt in doubts(found.program)]
    if faults:
        lines = ["The communication is not as pinned:", *(f"- {fault}" for fault in faults)]
        if pinned and (note := compiler_note({"the expected report": _origin(pinned), "this one": _origin(found)})):
            lines.append(note)
        if found.approximate:
            lines.append("This report is approximate: a stand-in made it, and the real compiler's traffic may differ.")
        lines.append(str(found))
        raise TrafficError("\n".join(map(printable, "\n".join(lines).split("\n"))))


def _origin(report: Report) -> tuple[str, bool]:
    return report.compiler, report.approximate


def _is_amount(value: Any) -> bool:
    """Whether it is a number, as Python's or an array's scalar, that is finite and not negative."""
    number: Any = value.item() if getattr(value, "shape", None) == () else value
    is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
    return is_number and 0 <= number < math.inf


def _change_faults(report: Report, pinned: Report) -> list[str]:
    faults = [f"the expected report {doubt}" for doubt in doubts(pinned.program)]
    if changed := changes(pinned.program, report.program):
        told = to_text(change_blocks(changed, ("expected", "found"), (pinned._code, report._code)))
        faults.append(told.replace("\n", "\n  "))
    return faults


def _parse(key: object) -> tuple[str, frozenset[str] | None]:
    kind, at, axes = str(key).partition("@")
    if kind.strip() not in COLLECTIVES:
        raise ShardlensError(
            f'{key!r} names no collective. Write "all-reduce@dp"; the kinds are {", ".join(sorted(COLLECTIVES))}.'
        )
    return kind.strip(), frozenset(axis.strip() for axis in axes.split(",")) if at else None


def _count_faults(report: Report, expected: object) -> list[str]:
    if not isinstance(expected, Mapping):
        raise ShardlensError(
            f'The expected traffic is a dict such as {{"all-reduce@dp": 1}} or a saved report, not {expected!r:.60}.'
        )
    keys: dict[tuple, str] = {}
    for key, count in expected.items():
        if not (_is_amount(count) and count == int(count)):
            raise ShardlensError(f"The count for {key!r} is a whole number of executions, not {count!r:.60}.")
        if (first := keys.setdefault(_parse(key), key)) != key:
            raise ShardlensError(f"{first!r} and {key!r} name the same collectives. Keep one of them.")
    known = {axis for mesh in report.program.meshes for axis in mesh.axes}
    for (_, axes), key in keys.items():
        if axes and expected[key] == 0 and known and not axes <= known:
            raise ShardlensError(f"{key!r} names an axis that the mesh lacks. Its axes are {', '.join(sorted(known))}.")
    found: dict[str, list[Collective]] = {key: [] for key in expected}
    for c in report.collectives:
        own = f"{c.kind}@{','.join(c.axes)}" if c.axes else c.kind
        found.setdefault(keys.get((c.kind, frozenset(c.axes or ()))) or keys.get((c.kind, None), own), []).append(c)
    faults = []
    for key, collectives in found.items():
        count, wanted = total(c.count for c in collectives), expected.get(key, 0)
        if count != wanted:
            lines = lines_of(items(collectives, Sites(report.collectives, fold=True)))
            fault = f"{key}: expected {wanted}, found {'an unknown number' if count is None else count}"
            faults.append("\n    ".join([fault, *lines]))
    return faults
