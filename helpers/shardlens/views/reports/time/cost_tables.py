"""An estimate of time, as a table and as plain data."""

from collections import defaultdict
from typing import Any

from shardlens.model.report.cost import CollectiveCost, CostEstimate
from shardlens.model.report.sites import Site
from shardlens.model.report.traffic import total
from shardlens.model.units import first_few, format_bytes, format_seconds, plural
from shardlens.views.drawing.document import Block, Paragraph, Row, Table
from shardlens.views.reports.memory.memory_text import shortened
from shardlens.views.reports.report_json import plain
from shardlens.views.reports.wording import axes_text, context

MOST_ROWS = 20
MOST_OPERATIONS = 10


def percent(share: float | None) -> str:
    return "unknown" if share is None else "under 1%" if 0 < share < 0.01 else f"{share:.0%}"


def left_out(cost: CostEstimate) -> str:
    """Warn that the time lacks the work of kernels that state none."""
    if not (kernels := cost.unknown_kernels):
        return ""
    named = f"{'a kernel' if len(kernels) == 1 else 'kernels'} ({first_few(kernels, 3)})"
    return f"The work of {named} is unknown and not counted, so the step may take much longer."


def verdict(cost: CostEstimate) -> str:
    """The step's time and what bounds it, in a sentence or two."""
    bound = f"is bound by {cost.bound}" if cost.bound else "what bounds it is unknown"
    if cost.seconds is None:
        return f"The step's time is unknown, and {'it ' if cost.bound else ''}{bound}. {left_out(cost)}".rstrip()
    mfu = f", at an MFU of {percent(cost.mfu)}" if cost.compute else ""
    expected, ideal = format_seconds(cost.seconds), format_seconds(cost.ideal)
    return f"Expect {expected}{mfu}. At peak rates the step takes {ideal}, and {bound}. {left_out(cost)}".rstrip()


def parts(cost: CostEstimate) -> str:
    text = (
        f"At peak rates: compute {format_seconds(cost.compute)}, memory {format_seconds(cost.memory)}, "
        f"communication {format_seconds(cost.communication)}"
    )
    if cost.communication and cost.exposed is not None:
        text += f", of which {format_seconds(cost.exposed)} is exposed"
    if cost.host:
        text += f", and transfers to or from the host {format_seconds(cost.host)}"
    return f"{text}.{_by_link(cost)}"


def _by_link(cost: CostEstimate) -> str:
    topology = cost.topology
    if topology.domains == 1 or not cost.communication:
        return ""
    between, word = topology.levels[-1].name, topology.domain_word
    across = sum(item.total_seconds or 0 for item in cost.collectives if item.link == between)
    inside = sum(item.total_seconds or 0 for item in cost.collectives if item.link != between)
    return (
        f" Collectives within a {word} take {format_seconds(inside)}, and those that cross {between} between "
        f"{word}s take {format_seconds(across)}."
    )


def _operations_table(cost: CostEstimate, step: float) -> Table:
    def row(seconds: float, ideal: float | None, *cells: str) -> Row:
        return Row([format_seconds(seconds), percent(seconds / step), format_seconds(ideal), *cells])

    rows = []
    for work in (work for work in cost.operations[:MOST_OPERATIONS] if work.seconds >= step / 100):
        what = work.operation + (f" of {shortened(work.argument)}" if work.argument else "")
        use = context(Site(work.source, work.callers, shortened(work.scope)))
        where = ", ".join(filter(None, [str(work.source or ""), use]))
        rows.append(row(work.seconds, work.ideal, work.bound, what or "unknown", where or "unknown"))
    if rest := cost.operations[len(rows) :]:
        rows.append(row(sum(w.seconds for w in rest), sum(w.ideal for w in rest), "", f"{len(rest):,} more", ""))
    if cost.waiting:
        rows.append(row(cost.waiting, cost.exposed, "links", "waiting for collectives", ""))
    return Table(["expected", "share", "at peak", "set by", "operation", "source"], rows)


def rates(cost: CostEstimate) -> str:
    """What the time to expect rests on."""
    if cost.seconds == cost.ideal:
        return "All is at peak rates."
    reached = cost.topology.chip.reached
    return (
        f"The time to expect takes matmuls at {reached.matmul:.0%} of their peak, HBM at {reached.memory:.0%} and "
        f"links at {reached.links:.0%}, as benchmarks of this chip or a similar one found, and adds start-up delays."
    )


def _collectives_table(cost: CostEstimate) -> Table:
    """Like collectives share a row. Those of unknown time come first, and then the longest waits."""
    alike: dict[tuple, list[CollectiveCost]] = defaultdict(list)
    for item in cost.collectives:
        c = item.collective
        alike[c.kind, c.axes, c.sent_bytes, item.seconds, item.limit, item.link, c.source].append(item)
    timed, names_links = [], not cost.topology.is_plain_slice
    for (kind, axes, sent, seconds, limit, link, source), items in alike.items():
        count, spent = total(item.collective.count for item in items), total(item.total_seconds for item in items)
        exposed, waiting = total(item.exposed for item in items), total(item.waiting for item in items)
        cells = [kind, axes_text(axes)]
        if names_links:
            cells.append(link or ("none" if sent == 0 else "unknown"))
        cells += [format_bytes(sent), format_seconds(seconds), limit or "unknown"]
        cells += ["unknown" if count is None else f"{count:,}", *map(format_seconds, (spent, exposed, waiting))]
        timed.append(((spent is not None, -(waiting or 0), -(spent or 0)), Row([*cells, str(source or "unknown")])))
    header = ["collective", "axes", "link"] if names_links else ["collective", "axes"]
    header += ["sends", "at peak", "set by", "count", "total", "exposed", "expected wait", "source"]
    return Table(header, [row for _, row in sorted(timed, key=lambda pair: pair[0])])


def cost_blocks(cost: CostEstimate) -> list[Block]:
    blocks: list[Block] = [Paragraph(verdict(cost), f"Estimate for {cost.topology}, not a measurement.")]
    blocks.append(Paragraph(parts(cost)))
    table = _collectives_table(cost)
    if rows := table.rows:
        blocks.append(Table(table.header, rows[:MOST_ROWS]))
    if len(rows) > MOST_ROWS:
        blocks.append(Paragraph(f"Left out: {plural(len(rows) - MOST_ROWS, 'cheaper row')}; .collectives has all."))
    if cost.seconds and any((w.source or w.operation) and w.seconds >= cost.seconds / 100 for w in cost.operations):
        blocks.append(_operations_table(cost, cost.seconds))
    if cost.seconds is not None:
        blocks.append(Paragraph(rates(cost)))
    return blocks + [Paragraph(note, "Note:") for note in cost.notes]


def cost_dict(cost: CostEstimate) -> dict[str, Any]:
    figures = ("seconds", "bound", "mfu", "compute", "recomputed", "memory", "communication", "links", "exposed")
    timings = ("seconds", "limit", "exposed", "link", "expected", "waiting")
    return {
        "target": str(cost.topology),
        **{name: getattr(cost, name) for name in (*figures, "ideal", "waiting", "host")},
        "collectives": [
            {"name": c.collective.name, **{name: getattr(c, name) for name in timings}} for c in cost.collectives
        ],
        "operations": plain(cost.operations),
        "notes": list(cost.notes),
        "unknown_kernels": list(cost.unknown_kernels),
    }
