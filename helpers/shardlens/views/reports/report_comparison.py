"""Several reports side by side, and what changed from one to another."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

from shardlens.model.report.changes import Change
from shardlens.model.report.program import Finding, ProgramSummary
from shardlens.model.report.sites import Item
from shardlens.model.report.traffic import Traffic, sent_by, traffic_of, with_shared_axes
from shardlens.model.units import format_bytes, plural, three_digits
from shardlens.views.drawing.document import Block, Details, Paragraph, Row, Table
from shardlens.views.reports.traffic_text import sender
from shardlens.views.reports.wording import CodeAt, context, context_sentences, kind_text

MOST_CHANGES = 10


def _sent_and_count(traffic: Traffic | Item | None) -> str:
    if traffic is None:
        return "-"
    if traffic.count is None:
        return "unknown"
    if traffic.count == 1:
        return f"once, {format_bytes(traffic.sent_bytes)}"
    return f"{traffic.count:,} times, {format_bytes(traffic.sent_bytes)} in all"


def _against_first(sent: int | None, first: int | None) -> str:
    if not (sent and first):
        return ""
    if sent == first:
        return " (the same)"
    if first < 10 * sent:
        return f" ({three_digits(sent / first)} × the first)"
    return f" (1/{three_digits(first / sent)} of the first)"


def totals_table(columns: Mapping[str, tuple[ProgramSummary, Sequence[Finding], str]]) -> Table:
    programs, findings, compilers = zip(*columns.values(), strict=True)
    traffic = list(map(traffic_of, with_shared_axes([program.collectives for program in programs])))
    # A recording's long name, repeated, would crowd out the figures.
    others = ("the same" if name == compilers[0] and len(name) > 30 else name for name in compilers[1:])
    rows = [Row(["compiler", compilers[0], *others])]
    for kind, axes in sorted({key for one in traffic for key in one}, key=str):
        rows.append(Row([kind_text(kind, axes), *(_sent_and_count(one.get((kind, axes))) for one in traffic)]))
    totals = [sent_by(program.collectives) for program in programs]
    cells = [format_bytes(totals[0]), *(format_bytes(sent) + _against_first(sent, totals[0]) for sent in totals[1:])]
    for i, program in enumerate(programs):
        if program.incomplete and totals[i] is not None:
            cells[i] = f"{format_bytes(totals[i])}, perhaps more"
    rows.append(Row([f"{max(map(sender, programs), key=len)} sends", *cells]))
    rows.append(Row(["findings", *(", ".join(dict.fromkeys(f.rule for f in found)) or "none" for found in findings)]))
    return Table(["", *columns], rows)


def compiler_note(origins: Mapping[str, tuple[str, bool]]) -> str:
    """Say so if the reports do not share a compiler. An origin is a compiler's name, and whether it approximates."""
    rough = [name for name, (_, approximate) in origins.items() if approximate]
    exact = [name for name in origins if name not in rough]
    # A name goes on with the target, and then with the versions of a recording: "libtpu for v5e:2x2, recorded with".
    compilers = {name: compiler.split(", recorded")[0] for name, (compiler, _) in origins.items()}
    if rough and exact:
        are = ["is" if len(names) == 1 else "are" for names in (rough, exact)]
        fact = f"{' and '.join(rough)} {are[0]} approximate, and {' and '.join(exact)} {are[1]} not"
        return f"Of these, {fact}. A difference may come from the stand-in compiler, and not from the program."
    if len(set(compilers.values())) == 1:
        return ""
    listed = "; ".join(f"{name}: {compiler}" for name, compiler in compilers.items())
    return (
        f"The compilers or their targets differ ({listed}). A difference may come from that, and not from the program."
    )


def lines_of(found: Sequence[Item], most: int = 5) -> list[str]:
    """Where the heaviest of these come from, a line for each."""
    lines = []
    for item in sorted(found, key=lambda item: -item.weight)[:most]:
        where = f"{item.site.source or 'an unknown line'} {context(item.site)}".strip()
        lines.append(f"{where} ({item.direction}): {_sent_and_count(item)}")
    if len(found) > most:
        lines.append(f"and {len(found) - most:,} more")
    return lines


def _change_row(change: Change, code: tuple[CodeAt, CodeAt]) -> Row:
    item, quote = change.item, code[change.after is not None]
    source, was = item.site.source, change.before.site.source if change.before else None
    where = str(source or "unknown") + (f" (was {was})" if was and str(was) != str(source) else "")
    cells = [change.what, kind_text(item.kind, item.axes), item.direction]
    cells += [_sent_and_count(change.before), _sent_and_count(change.after), where]
    quoted = quote(source) if source and not item.site.callers else ""
    return Row(cells, quoted, context_sentences(item.site, quote))


def change_blocks(
    changes: Sequence[Change], names: tuple[str, str], code: tuple[CodeAt, CodeAt], most: int | None = MOST_CHANGES
) -> list[Block]:
    """`names` and `code` are those of the earlier report and of the later one."""
    lead = f"From {names[0]} to {names[1]}:"
    if not changes:
        return [Paragraph("the traffic that is listed is the same.", lead)]
    counts = Counter(change.what for change in changes)
    told = [f"{counts[what]:,} {what}" for what in ("added", "grew", "changed", "shrank", "gone") if what in counts]
    header = ["change", "collective", "pass", *names, "source"]

    def table(shown: Sequence[Change]) -> list[Block]:
        return [Table(header, [_change_row(change, code) for change in shown])]

    blocks = [Paragraph(f"{', '.join(told)}.", lead), *table(changes[:most])]
    if most is not None and len(changes) > most:
        rest = plural(len(changes) - most, "smaller change")
        hint = f"Left out: {rest}. The comparison's .changes has all, and so has shardlens diff --all."
        blocks.append(Details(rest, partial(table, changes[most:]), hint))
    return blocks
