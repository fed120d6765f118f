"""Read what XLA prints when a GPU or a TPU runs out of memory: its totals, and its list of the largest arrays."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from shardlens.model.errors import ShardlensError, ShardlensWarning
from shardlens.model.hlo.shapes import Array, leaves, parse_shape
from shardlens.model.report.memory_log import MemoryLog
from shardlens.model.report.occupancy import LiveArray
from shardlens.model.units import format_bytes, plural
from shardlens.readers.hlo.metadata import origin_in
from shardlens.readers.text.escaped import decode
from shardlens.readers.text.lines import LONGEST_PREFIX, has_code
from shardlens.readers.text.modules import has_header
from shardlens.readers.text.pasted import LOG_START, plain_characters
from shardlens.readers.text.prefixes import find_writer, template, without_prefix

_SIGNS = ("ut of memory", "RESOURCE_EXHAUSTED", "XLA Label", "XLA label", "Parameter Subshape", "BufferAssignment OOM")
_SIZE = r"(\d{1,18}+(?:\.\d{1,9}+)?) ?([KMGT]i?B?|B|bytes)\b"
_ROUNDING = 0.006
"""A size has two decimals."""

_FIRST_FIELD = re.compile(r"Buffer 1:|(?<![\d.])1\. Size:")
_FIELD = re.compile(
    r"Buffer \d++:|(?<!\d)\d++\. Size:|Size:|Operator:|XLA [Ll]abel:|Entry Parameter Subshape:|Shape:|Unpadded size:|"
    r"Extra memory due|Allocation type:|(?<!=)={26}"
)
_ESCAPED_FIELD = re.compile(rf"\\n(?:\\++t| )*+(?:{_FIELD.pattern})")
_LOGGED = re.compile(LOG_START)
_NARROWEST_TERMINAL = 40
_SAMPLE = 2000

_ENTRY = re.compile(r"Buffer (\d{1,9}): |(?<![\d.])(\d{1,9})\. (?=Size:)")
_OWN_SIZE = re.compile(rf"Size: {_SIZE}")
_SHAPE = re.compile(r"(Subshape|Shape): (\w++\[[^\]]*+\](?:\{[^{} ]*+\})?|\((?:[^()]|\([^()]*+\))*+\))")
_OPERATOR = re.compile(r"Operator:(.*?)(?:XLA Label:|Shape:|Entry Parameter)")
_OPCODE = re.compile(r"XLA Label: ([a-z\-]++)|XLA label: \S++ = .{0,2000}?(?<![\w\-])([a-z][a-z\-]++)\(")
_LONGEST_ENTRY = 1 << 15

_TPU = re.compile(r"Ran out of memory (?:in memory space|on) (\w++)|Largest program allocations in (\w++)")
_REFUSED = re.compile(r"RESOURCE_EXHAUSTED.{0,300}?(?:memory|allocat)|Ran out of memory|_bfc\) ran out of memory")
_FIGURES = {
    "arguments": rf"(?:parameter allocation:|program (?:unknown size|\S++) arguments) {_SIZE}",
    "outputs": rf"(?:maybe_live_out allocation:|Output size) {_SIZE}",
    "temporaries": rf"(?:temp allocation:|reserved \S++ program|HLO temporaries) \(?{_SIZE}",
    "reused": rf"; shares {_SIZE} with arguments",
    "total": rf"(?:total allocation:|Used(?= \S++ of \S++ hbm)) {_SIZE}",
    "capacity": rf"(?:Used \S++ of(?= \S++ hbm)|available HBM) \(?{_SIZE}",
}
_CONSTANTS = rf"constant allocation: {_SIZE}"
_REQUEST = rf"(?:to (?:allocate|reserve)(?: request for)?|memory allocating) {_SIZE}"
_MODULE = re.compile(r"(?:HLO module: |executable_name=')([\w\-]++)")
_GET_THE_LIST = (
    "To see the arrays, run the program again with XLA_FLAGS=--xla_dump_to=/tmp/dump and read that folder, or ask "
    "sl.inspect(step, *args, target=...).memory, which needs no chip."
)
_ON_CHIP = (
    "It is {}, a small memory beside the TPU's cores, that is full, and not HBM. If the arrays are a Pallas kernel's, "
    "give it smaller blocks."
)


class _Entry(NamedTuple):
    number: int
    start: int
    arrays: tuple[LiveArray, ...] | None
    """None if the entry is damaged. Empty for a tuple's table of pointers."""


def find_memory_log(text: str, what: str) -> MemoryLog | None:
    """The out-of-memory error in `text`, if there is one. One with no figures is refused, unless code comes with it."""
    if not any(sign in text for sign in _SIGNS):
        return None
    comes_with_code = has_header(text) or has_code(text)
    text = _as_one_line(text)
    lists = _lists(text)
    chosen = max(lists, key=lambda entries: sum(entry.arrays is not None for entry in entries), default=[])
    own = {(entry.number, entry.arrays) for entry in chosen}
    notes = []
    if any(entry.arrays and (entry.number, entry.arrays) not in own for entries in lists for entry in entries):
        notes.append(
            f"The log has {len(lists):,} lists of arrays, which are not all alike. The first of the longest was read. "
            "To read another, give that error alone."
        )
        warnings.warn(notes[0], ShardlensWarning, stacklevel=2)
    # The totals stand before their list.
    head = text[: chosen[0].start] if chosen else text
    if notes and (place := lists.index(chosen)):
        head = head[lists[place - 1][-1].start :]
    space = "".join([("",), *_TPU.findall(head)][-1]).lower()
    on_chip = space not in ("", "hbm")
    figures = {name: None if on_chip else _last_size(pattern, head) for name, pattern in _FIGURES.items()}
    peak = sorted((array for entry in chosen for array in entry.arrays or ()), key=lambda array: -array.bytes)
    request = _last_size(_REQUEST, head)
    if not (peak or figures["total"] or figures["temporaries"]):
        if not comes_with_code and (chosen or _REFUSED.search(text)):
            raise _no_figures(what, bool(chosen), request, space if on_chip else "")
        return None
    platform = "gpu" if (text.startswith("Buffer", chosen[0].start) if chosen else not space) else "tpu"
    if platform == "gpu":
        figures["reused"] = _reused(figures, _last_size(_CONSTANTS, head))
    if on_chip:
        notes.append(_ON_CHIP.format(space.upper()))
    notes += _limits(chosen, peak, figures, platform)
    name = _MODULE.search(text)
    return MemoryLog(name[1] if name else "", platform, tuple(peak), tuple(notes), request, **figures)


def _as_one_line(text: str) -> str:
    """Undo what loggers, terminals and Python did to the message, and put one space between its words."""
    lines = plain_characters(text).split("\n")
    lines = _joined(lines) if _ESCAPED_FIELD.search(text) else _joined(lines, _FIELD, _prefix(lines))
    for _ in range(2):  # A repr inside JSON is escaped twice.
        lines = "\n".join(decode(line) if _ESCAPED_FIELD.search(line) else line for line in lines).split("\n")
    if prefix := _prefix(lines):
        fields = [match for match in map(prefix.match, lines) if match and _FIELD.search(match[2])]
        firsts = [match for match in fields if _FIRST_FIELD.search(match[2])]
        if writer := find_writer(fields, firsts):
            lines = [line for line in lines if not (match := prefix.match(line)) or writer(match) == writer(firsts[0])]
        # It may have been wrapped before it was quoted.
        lines = _joined([prefix.sub(without_prefix, line) for line in lines], _FIELD)
    return " ".join(" ".join(lines).split())


def _prefix(lines: list[str]) -> re.Pattern[str] | None:
    """Learn what stands before most fields. The pattern's groups are that, and the rest of the line."""
    found = [match for line in lines if (match := _FIELD.search(line, 0, LONGEST_PREFIX))][:_SAMPLE]
    befores = (re.sub(r"(?:\\t|\s)+$", "", match.string[: match.start()]) for match in found)
    commonest, count = (Counter(map(template, befores)).most_common(1) or [("", 0)])[0]
    return re.compile(rf"^[ \t]*+({commonest}) ?(.*)") if commonest and count > 1 else None


def _joined(lines: list[str], *starts: re.Pattern[str] | None) -> list[str]:
    """Join each line that reaches the terminal's right edge to the next, unless that starts anew."""
    width = max(map(len, lines))
    groups: list[list[str]] = []
    for line in lines:
        is_full = bool(groups) and len(groups[-1][-1]) == width >= _NARROWEST_TERMINAL
        if is_full and not (_LOGGED.match(line) or any(start and start.match(line.lstrip()) for start in starts)):
            groups[-1].append(line)
        else:
            groups.append([line])
    return ["".join(group) for group in groups]


def _no_figures(what: str, damaged: bool, request: int | None, space: str) -> ShardlensError:
    if damaged:
        return ShardlensError(
            f"{what} is an out-of-memory log in which no array has both its size and its shape. Copy the whole error "
            "again, from RESOURCE_EXHAUSTED on."
        )
    asked = f" when {format_bytes(request)} more were asked for" if request else ""
    fix = _ON_CHIP.format(space.upper()) if space else _GET_THE_LIST
    return ShardlensError(f"{what} says that memory ran out{asked}, but it lists no arrays. {fix}")


def _limits(
    entries: list[_Entry], peak: list[LiveArray], figures: dict[str, int | None], platform: str
) -> Iterator[str]:
    """Say what the log leaves out."""
    if not peak:
        yield f"The log lists no arrays. {_GET_THE_LIST}"
        return
    if lost := entries[-1].number - sum(entry.arrays is not None for entry in entries):
        yield f"The log is cut or damaged: {plural(lost, 'array')} of its first {entries[-1].number:,} cannot be read."
    yield "A log lists only the largest arrays, and does not tell outputs and saved arrays from other temporaries."
    if platform == "gpu":
        yield "The GPU also holds whatever other arrays were alive in Python, which the log does not count."
    elif figures["arguments"] == 0:
        yield "The log counts no arguments. If the program has any, they come on top of this total."
    if any(array.kind != "argument" and not array.source for array in peak):
        yield "For some arrays the log gives no line, or only a library's. A dump folder has the callers' lines too."


def _bytes(number: str, unit: str) -> int:
    return round(float(number) * 1024 ** ("KMGT".find(unit[0]) + 1))


def _last_size(pattern: str, text: str) -> int | None:
    found = re.findall(pattern, text)
    return _bytes(*found[-1]) if found else None


def _reused(figures: dict[str, int | None], constants: int | None) -> int | None:
    """A GPU's log counts a donated argument among the outputs too, but only once in its total."""
    arguments, outputs, temporaries, total = (figures[n] for n in ("arguments", "outputs", "temporaries", "total"))
    if arguments is None or outputs is None or temporaries is None or total is None:
        return None
    twice = min(arguments + outputs + temporaries + (constants or 0) - total, arguments, outputs)
    return twice if twice > 2 * _ROUNDING * total else 0


def _lists(text: str) -> list[list[_Entry]]:
    """Each device, and then the exception, may print the list again."""
    starts = list(_ENTRY.finditer(text))
    lists: list[list[_Entry]] = []
    for match, end in zip(starts, [*(match.start() for match in starts[1:]), len(text)], strict=False):
        body = text[match.end() : min(end, match.end() + _LONGEST_ENTRY)].partition("=" * 26)[0]
        entry = _Entry(int(match[1] or match[2]), match.start(), _arrays(body))
        if not lists or entry.number <= lists[-1][-1].number:
            lists.append([])
        lists[-1].append(entry)
    return lists


def _arrays(entry: str) -> tuple[LiveArray, ...] | None:
    sizes, shapes = _OWN_SIZE.findall(entry), _SHAPE.findall(entry)
    if len(sizes) != 1 or len(shapes) != 1:  # With two, lines are lost and the next entry has run into this one.
        return None
    size, (label, written) = _bytes(*sizes[0]), shapes[0]
    shape = parse_shape(written)
    parts = [part for part in leaves(shape) if part and part.bytes is not None]
    if len(parts) < len(leaves(shape)):
        return None
    exact = sum(part.bytes or 0 for part in parts)
    if isinstance(shape, tuple) and size < exact:
        return ()
    if abs(size - exact) <= _ROUNDING * size:
        size = exact
    elif size < exact and not re.match(r"[suf][124](?!\d)", written):  # Those may be packed.
        return None
    kind = shape.type if isinstance(shape, Array) else f"({', '.join(part.type for part in parts)})"
    operator, opcode = _OPERATOR.search(entry), _OPCODE.search(entry)
    origin = origin_in(operator[1] if operator else entry.partition("metadata={")[2])
    padding = max(size - exact, 0)
    if label == "Subshape":
        return (LiveArray(kind, size, "argument", argument=origin.path, padding=padding),)
    operation = origin.function or (opcode[1] or opcode[2] if opcode else "")
    return (LiveArray(kind, size, "temporary", origin.source, origin.scope, operation, padding=padding),)
