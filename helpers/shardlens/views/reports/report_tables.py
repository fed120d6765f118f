"""A report in words and tables: the whole list of its collectives, or a summary where that is long."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from shardlens.model.hlo.operations import PAIRWISE
from shardlens.model.report.cost import CostEstimate
from shardlens.model.report.memory_use import MemoryUse
from shardlens.model.report.program import Collective, Finding, ProgramSummary
from shardlens.model.report.sites import Item, Site, Sites, direction, items
from shardlens.model.report.traffic import sent_by, total
from shardlens.model.report.values import Advice
from shardlens.model.units import format_bytes, plural
from shardlens.views.drawing.document import Block, Details, Paragraph, Row, Table
from shardlens.views.reports.time.cost_tables import percent, verdict
from shardlens.views.reports.traffic_text import traffic_summary, uneven_note
from shardlens.views.reports.wording import CodeAt, axes_text, context, context_sentences, kind_text, types_text

SMALL_REPORT = 16
"""A report of more collectives than this leads with a summary."""
_MOST_FINDINGS = 3
_HEAVIEST = 6
_MOST_HIDDEN_ROWS = 300
"""A notebook stores what lies under a closed fold too."""


@dataclass(frozen=True)
class ReportText:
    """The two ways to tell of a report."""

    program: ProgramSummary
    findings: Sequence[Finding]
    compiler: str
    notes: Sequence[str]
    code: CodeAt

    def table(self) -> list[Block]:
        """Every collective and every finding, in program order."""
        return self._framed(Paragraph(traffic_summary(self.program), flagged=self.program.incomplete), *self._listed())

    def summary(self, verdicts: Sequence[Paragraph]) -> list[Block]:
        """What matters most in a large program. `verdicts` are the lines on what is not traffic."""
        program, sites = self.program, Sites(self.program.collectives, fold=True)
        # Shares are taken of this sum. Where permutes leave devices out, no one device sends all of it.
        whole = total(c.total_sent_bytes for c in program.collectives)
        blocks: list[Block] = [_traffic_line(program, whole), _waste_line(program, self.findings), *verdicts]
        blocks += _heaviest(items(program.collectives, sites), whole, self.code)
        blocks += _finding_paragraphs(self.findings, sites, _MOST_FINDINGS)
        label = f"All {len(program.collectives):,} collectives, in program order"
        instead = f"{label}: report.table(), or the command's --all."
        return [*self._framed(*blocks), Details(label, partial(self._listed, _MOST_HIDDEN_ROWS), instead)]

    def _listed(self, most: int | None = None) -> list[Block]:
        collectives = self.program.collectives
        blocks = _collective_table(collectives, self.code, most)
        if self.findings:
            blocks += _finding_paragraphs(self.findings, Sites(collectives, fold=len(collectives) > SMALL_REPORT), most)
        return blocks

    def _framed(self, *blocks: Block) -> list[Block]:
        """Between the title and the notes."""
        program, about = self.program, self.compiler
        if program.meshes:
            about = f"mesh {program.meshes[0]}; {about}"
        elif program.devices:
            about = f"{plural(program.devices, 'device')}; {about}"
        notes = [Paragraph(note, "Note:") for note in (*uneven_note(program), *self.notes)]
        return [Paragraph(f"({about})", program.name), *blocks, *notes]


def _percent(part: int | None, whole: int | None) -> str:
    return percent(part / whole if part is not None and whole else None)


def _count(count: int | None, collectives: Sequence[Collective]) -> str:
    return ("unknown" if count is None else f"{count:,}") + (" if taken" if any(c.branch for c in collectives) else "")


def _traffic_line(program: ProgramSummary, whole: int | None) -> Paragraph:
    text, kinds = traffic_summary(program), Counter[str]()
    for c in program.collectives:
        kinds[kind_text(c.kind, c.axes)] += c.total_sent_bytes or 0
    if whole:
        text += f" Of that: {', '.join(f'{kind} {_percent(sent, whole)}' for kind, sent in kinds.most_common(3))}."
    return Paragraph(text, "Traffic:", flagged=program.incomplete)


def _waste_line(program: ProgramSummary, findings: Sequence[Finding]) -> Paragraph:
    if program.language == "mlir":
        return Paragraph("unknown, since this module was not compiled.", "Waste:")
    if not findings:
        return Paragraph("no findings.", "Waste:")
    wasted = total(finding.wasted_bytes for finding in findings)
    rules = ", ".join(dict.fromkeys(finding.rule for finding in findings))
    amount = "an unknown amount" if wasted is None else f"{format_bytes(wasted)} per call"
    text = f"{plural(len(findings), 'finding')} ({rules}). Each device sends {amount} needlessly"
    if wasted is not None and (whole := sent_by(program.collectives)):
        text += f", {_percent(wasted, whole)} of its traffic"
    return Paragraph(f"{text}.", "Waste:", flagged=True)


def memory_line(memory: MemoryUse) -> Paragraph:
    text = f"{format_bytes(memory.total)} on each device"
    if memory.capacity:
        share = f"{_percent(memory.total, memory.capacity)} of {memory.capacity_text}"
        verdict = {True: "it fits", False: "it does not fit", None: "too near the limit to tell if it fits"}
        text += f", {share}: {verdict[memory.fits]}"
    return Paragraph(f"{text}. See report.memory.", "Memory:", flagged=memory.fits is False)


def other_lines(
    memory: MemoryUse | None, cost: CostEstimate | None, advice: Sequence[Advice] | None
) -> list[Paragraph]:
    """A line on each of these that is known."""
    lines = [memory_line(memory)] if memory else []
    if cost:
        lines.append(Paragraph(f"{verdict(cost)} See report.cost().", "Time, as estimated:"))
    if advice is not None:
        rules = ", ".join(dict.fromkeys(each.rule for each in advice))
        text = f"{plural(len(advice), 'piece')} ({rules}). See report.advice." if advice else "none."
        lines.append(Paragraph(text, "Advice:", flagged=bool(advice)))
    return lines


def _operand(item: Item) -> str:
    """What one execution carries."""
    each, uneven = divmod(len(item.types), len(item.collectives))
    if uneven or len(set(item.types)) > 1:
        return f"{item.types[0]}, …"
    return types_text(item.types[:each])


def _item_row(item: Item, whole: int | None, code: CodeAt, told: set[str]) -> Row:
    """`told` has the reasons and the code of the rows above, which are not repeated."""
    source = item.site.source
    cells = [format_bytes(item.sent_bytes), _percent(item.sent_bytes, whole), item.kind, axes_text(item.axes)]
    cells += [_operand(item), _count(item.count, item.collectives), item.direction, str(source or "unknown")]
    remarks = context_sentences(item.site, code)
    # The reason of a merged collective may be that of another line's array.
    reasons = {c.reason for c in item.collectives if all(o.source == source for o in c.operands)}
    if len(reasons) == 1 and (reason := reasons.pop()) and reason not in told:
        told.add(reason)
        remarks.append(reason)
    line = code(source) if source else ""
    if line in told and item.site.callers:
        line = ""
    told.add(line)
    return Row(cells, line, remarks)


def _heaviest(found: Sequence[Item], whole: int | None, code: CodeAt) -> list[Block]:
    ranked, told = sorted(found, key=lambda item: -item.weight), set[str]()
    shown = ranked if len(ranked) <= _HEAVIEST + 1 else ranked[:_HEAVIEST]
    rows = [_item_row(item, whole, code, told) for item in shown]
    if rest := ranked[len(shown) :]:
        sent = total(item.sent_bytes for item in rest)
        rows.append(Row([format_bytes(sent), _percent(sent, whole), plural(len(rest), "other"), "", "", "", "", ""]))
    return [
        Paragraph("with identical layers and repeats added up, over one call.", "Heaviest first,"),
        Table(["sends", "share", "collective", "axes", "operand", "count", "pass", "source"], rows),
    ]


def _groups(collective: Collective) -> str:
    if collective.groups is None:
        return "unknown"
    if collective.kind in PAIRWISE:
        parts, most = [f"{source}→{target}" for source, target in sorted(collective.groups)], 4
    else:
        short = [g if len(g) <= 8 else (*g[:2], "…", g[-1]) for g in sorted(collective.groups)]
        parts, most = ["{" + ",".join(map(str, group)) + "}" for group in short], 4 if len(short[0]) <= 2 else 2
    return " ".join(parts if len(parts) <= most else [*parts[:2], f"… ({len(parts):,})"])


def _merged(collective: Collective, sites: Sites) -> list[str]:
    """What a merged collective carries, by line and direction."""
    parts: dict[tuple[Site, str], list[str]] = defaultdict(list)
    for operand in collective.operands:
        parts[sites.of(operand), direction(operand)].append(operand.type)
    if len(parts) < 2:
        return []
    told = []
    for site, way in sorted(parts, key=lambda key: (not key[0].source, _lines(key[0]), key[0].scope, key[1] < "c")):
        where = f"{site.source or 'an unknown line'} {context(site) if sites.is_shared(site.source) else ''}"
        told.append(f"{types_text(parts[site, way])} from {where.strip()} ({way})")
    more = [f"{len(told) - 6} more"] if len(told) > 6 else []
    return [f"Merged by the compiler: {'; '.join(told[:6] + more)}."]


def _lines(site: Site) -> list[int]:
    return [frame.line for frame in (site.source, *site.callers) if frame]


def _numbers(indices: Sequence[int]) -> str:
    if len(indices) <= 2:
        return ",".join(map(str, indices))
    unbroken = indices[-1] - indices[0] == len(indices) - 1
    return f"{indices[0]}-{indices[-1]}" if unbroken else f"{indices[0]},{indices[1]},…"


def _collective_table(collectives: Sequence[Collective], code: CodeAt, most: int | None) -> list[Block]:
    """In program order, with one row for collectives that differ only in their place in it."""
    sites = Sites(collectives, fold=False)
    scopes_differ = len({c.scope for c in collectives}) > 1
    alike: dict[tuple, list[int]] = defaultdict(list)
    for i, c in enumerate(collectives):
        key = c.kind, c.groups, c.operands, c.result_bytes, c.count, sites.of(c), c.backward, c.branch, c.reason
        alike[key].append(i)
    linked = any(c.link for c in collectives)
    rows = []
    for same in islice(alike.values(), most):
        c = collectives[same[0]]
        cells = [_numbers(same), c.kind, axes_text(c.axes), *([c.link or "unknown"] if linked else []), _groups(c)]
        cells += [types_text([o.type for o in c.operands]), format_bytes(c.result_bytes), format_bytes(c.sent_bytes)]
        cells += [_count(None if c.count is None else c.count * len(same), [c]), direction(c)]
        site, merged = sites.of(c), _merged(c, sites)
        remarks = [] if merged else context_sentences(site if scopes_differ else site._replace(scope=""), code)
        remarks += filter(None, [c.reason, *merged, c.branch and f"Only in {c.branch}."])
        rows.append(Row([*cells, str(c.source or "unknown")], code(c.source) if c.source else "", remarks))
    header = ["#", "collective", "axes", "groups", "operand", "result", "sends", "count", "pass", "source"]
    if linked:
        header.insert(3, "link")
    blocks: list[Block] = [Table(header, rows)] if rows else []
    if len(alike) > len(rows):
        blocks.append(Paragraph(f"{len(alike) - len(rows):,} more rows are in report.table()."))
    return blocks


def _finding_paragraph(alike: Sequence[Finding], site: Site) -> Paragraph:
    first, wasted = alike[0], total(finding.wasted_bytes for finding in alike)
    lead = f"Finding {first.rule}:" if len(alike) == 1 else f"Finding {first.rule} ({len(alike):,} times):"
    parts = [first.message]
    if len(alike) > 1 and wasted is not None:
        together = f"For all {len(alike):,}, each device sends {format_bytes(wasted)} per call needlessly."
        parts = [first.story, together, first.cure] if first.story else [first.message.strip(), together]
    return Paragraph(" ".join(filter(None, [*context_sentences(site), *parts])).strip(), lead, flagged=True)


def _finding_paragraphs(findings: Sequence[Finding], sites: Sites, most: int | None) -> list[Block]:
    """One for like findings of one site. With a limit, those that waste most are told."""
    told: dict[tuple[str, str, Site], list[Finding]] = defaultdict(list)
    for finding in findings:
        c = finding.collective
        site = sites.of(c)
        # Of a merged collective, the finding may be about any one array.
        if not sites.is_shared(c.source) or any(sites.of(operand) != site for operand in c.operands):
            site = Site(c.source)
        words = f"{finding.story} {finding.cure}" if finding.story else finding.message
        told[finding.rule, words, site].append(finding)
    keys = list(told)
    if most is not None:
        keys.sort(key=lambda key: -sum(math.inf if f.wasted_bytes is None else f.wasted_bytes for f in told[key]))
    blocks: list[Block] = [_finding_paragraph(told[key], key[2]) for key in keys[:most]]
    if rest := sum(len(told[key]) for key in keys[len(blocks) :]):
        blocks.append(Paragraph(f"Left out: {plural(rest, 'finding')} with less waste."))
    return blocks
