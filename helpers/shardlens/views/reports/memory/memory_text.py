"""A device's memory in words and tables: the compiler's count, the arrays at the peak, and why a program is refused."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from shardlens.model.report.memory_log import MemoryLog
from shardlens.model.report.memory_use import MemoryUse
from shardlens.model.report.occupancy import Kind, LiveArray, Occupancy
from shardlens.model.report.sites import Site, any_layer
from shardlens.model.report.values import Advice
from shardlens.model.source import Source
from shardlens.model.units import first_few, format_bytes, plural
from shardlens.views.drawing.document import Block, Paragraph, Row, Table, to_text
from shardlens.views.reports.wording import context

FEW_ROWS = 4
MOST_ROWS = 40
OFFLOADED_ON_CPU = (
    "This program offloads arrays to the host. A CPU device has no other memory than the host's, so these figures "
    "include them. Give target= to see what stays on a chip."
)
UNREAD_AT_LEAST = (
    "Some arguments are never read, and a Lowered or a Compiled does not keep their shardings. They are counted as "
    "split over every device, so the total may be too low. Inspect the function to be sure."
)
_WORTH_TELLING = 0.05
"""Of the total."""
_LONGEST_NAME = 36


def kind_names(occupancy: Occupancy) -> dict[Kind, str]:
    """Name each kind of memory for a legend or a table. The compiler counts saved arrays among its temporaries."""
    others = "other temporaries" if occupancy.bytes_of("saved") else "temporaries"
    return {"argument": "arguments", "output": "outputs", "saved": "saved for the backward pass", "temporary": others}


def folded(peak: Sequence[LiveArray]) -> list[list[LiveArray]]:
    """Like arrays together, such as those of an unrolled program's layers. The heaviest group is first."""
    groups: dict[tuple, list[LiveArray]] = defaultdict(list)
    for array in peak:
        made = array.kind != "argument" and (array.source, array.callers, any_layer(array.scope), bool(array.argument))
        groups[array.type, array.bytes, array.kind, array.donated, array.unread, made].append(array)
    return sorted(groups.values(), key=lambda group: -len(group) * group[0].bytes)


def amount(group: Sequence[LiveArray]) -> str:
    return f"{len(group):,} × {group[0].type}" if group[1:] else group[0].type


def shortened(name: str) -> str:
    """The end of a long scope or argument, from where one of its parts begins."""
    if len(name) <= _LONGEST_NAME:
        return name
    end = name[1 - _LONGEST_NAME :]
    return "…" + end[min((end.index(mark) for mark in "/.[" if mark in end), default=0) :]


def made_by(group: Sequence[LiveArray]) -> str:
    """Such as "train.py:12, tanh, in mlp"."""

    def some(names: list[str]) -> str:
        short = [shortened(name) for name in names if name]
        return first_few(list(dict.fromkeys(short)), 1 if len("".join(short[:2])) > _LONGEST_NAME else 2)

    array, arguments, scopes = group[0], some([a.argument for a in group]), some([a.scope for a in group])
    if array.kind == "argument":
        return arguments or "unknown"
    made = sorted({a.operation for a in group} - {""})
    operations = plural(len(made), "operation") if made[2:] else " and ".join(made)
    what = f"{operations or 'copy'} of {arguments}" if arguments else operations
    use = context(Site(array.source, array.callers, scopes))
    return ", ".join(filter(None, [str(array.source or ""), what, use])) or "unknown"


def peak_table(peak: Sequence[LiveArray], code: Callable[[Source], str], most: int) -> Table:
    groups, rows, quoted = folded(peak), [], set()
    shown = groups if len(groups) <= most + 1 else groups[:most]
    for group in shown:
        array, remarks = group[0], []
        if 4 * array.padding > array.bytes and array.padding >= 1 << 20:
            remarks.append(f"{format_bytes(len(group) * array.padding)} of this is padding, to fill the chip's tiles.")
        kind = "donated argument" if array.donated else "unread argument" if array.unread else array.kind
        line = code(array.source) if array.source and array.source not in quoted else ""
        quoted.add(array.source)
        rows.append(Row([format_bytes(len(group) * array.bytes), amount(group), kind, made_by(group)], line, remarks))
    if rest := [array for group in groups[len(shown) :] for array in group]:
        rows.append(Row([format_bytes(sum(a.bytes for a in rest)), plural(len(rest), "other array"), "", ""]))
    return Table(["size", "at the peak", "kind", "from"], rows)


def verdict(memory: MemoryUse) -> Paragraph | None:
    if not memory.capacity:
        return None
    share = memory.total / memory.capacity
    text = f"{'under 1%' if share < 0.01 else f'{share:,.0%}'} of {memory.capacity_text}."
    if memory.fits is None:
        text += " The total is approximate, and too near the limit to tell."
    lead = {True: "Fits:", None: "May not fit:", False: "Does not fit:"}[memory.fits]
    return Paragraph(text, lead, flagged=not memory.fits)


def memory_notes(memory: MemoryUse, occupancy: Occupancy, platform: str) -> tuple[str, ...]:
    """What the list of arrays cannot show."""
    notes, least = [], _WORTH_TELLING * memory.total
    gaps = memory.total - sum(array.bytes for array in occupancy.peak)
    if not occupancy.complete:
        notes.append(
            "The temporaries are not listed: a ready Compiled does not say where they lie. Inspect the function or the "
            "Lowered."
        )
    elif gaps > least:
        notes.append(f"{format_bytes(gaps)} of the total is gaps that the compiler leaves between arrays.")
    if platform == "cpu":
        notes.append("The CPU's compiler does not count arrays inside its library calls. For a chip, give target=.")
    if occupancy.constants > least:
        notes.append(
            f"Constants take {format_bytes(occupancy.constants)} more, as part of the code. An array that the "
            "function closes over becomes one."
        )
    if occupancy.on_chip > least:
        notes.append(f"Arrays in the chip's fast memory (VMEM) take {format_bytes(occupancy.on_chip)} more.")
    if occupancy.host:
        notes.append(f"Arrays in the host's memory take {format_bytes(occupancy.host)} more.")
    return tuple(notes)


def _totals_table(memory: MemoryUse | MemoryLog, heading: str) -> Table:
    sizes = {"arguments": memory.arguments, "outputs": memory.outputs, "temporaries": memory.temporaries}
    rows = [Row([name, format_bytes(size)]) for name, size in sizes.items()]
    if memory.reused:
        rows.append(Row(["reused by donation", f"-{format_bytes(memory.reused)}"]))
    return Table([heading, "per device"], [*rows, Row(["total", format_bytes(memory.total)])])


def log_blocks(log: MemoryLog) -> list[Block]:
    """Tell what an out-of-memory log says."""
    sentences = []
    if needed := log.total or log.temporaries:
        has = f", and the device has {format_bytes(log.capacity)}" if log.capacity else ""
        sentences.append(f"It needs {format_bytes(needed)}{'' if log.total else ' for its temporaries'}{has}.")
    if log.request:
        sentences.append(f"A request for {format_bytes(log.request)} failed.")
    title = f"{log.name or 'The program'} ran out of memory on a {log.platform.upper()}, by its log."
    blocks: list[Block] = [Paragraph(" ".join(sentences), title, flagged=True)]
    if log.total and log.temporaries is not None:
        blocks.append(_totals_table(log, "memory"))
    if log.peak:
        blocks.append(peak_table(log.peak, lambda source: "", MOST_ROWS))
    return blocks + [Paragraph(note, "Note:") for note in log.notes]


def memory_blocks(memory: MemoryUse, peak: Table, notes: Sequence[str], advice: Sequence[Advice]) -> list[Block]:
    blocks: list[Block] = [_totals_table(memory, "memory (approximate)" if memory.approximate else "memory")]
    if fits := verdict(memory):
        blocks.append(fits)
    if peak.rows:
        blocks.append(peak)
    return blocks + _advice_blocks(advice) + [Paragraph(note, "Note:") for note in notes]


def _advice_blocks(advice: Sequence[Advice]) -> list[Block]:
    return [Paragraph(f"{each.message} {each.cure}".strip(), "Advice:") for each in advice]


def refusal_text(memory: MemoryUse, peak: Table, advice: Sequence[Advice], where: str, said: str) -> str:
    needs = f"a {memory.device_word} needs {'approximately ' * memory.approximate}{format_bytes(memory.total)}"
    has = f", and has {format_bytes(memory.capacity)}" if memory.capacity else ""
    blocks: list[Block] = [Paragraph(f"On {where} the program does not fit in memory: {needs}{has}."), peak]
    blocks += _advice_blocks([each for each in advice if each.rule != "memory-limit" or each.cure])
    blocks.append(Paragraph("Catch this error for the whole list, error.memory.peak, and error.memory.timeline()."))
    return to_text(blocks) + (f"\nThe compiler says: {said}" if said else "")
