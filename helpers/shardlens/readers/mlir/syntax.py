"""MLIR text to a tree of operations, without knowing each operation's own syntax.

An operation runs from its results or its name to the start of the next one, and a brace opens a region if an operation
follows it. That holds for the pretty and the generic form of every dialect version, however the lines are broken.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from shardlens.model.errors import ShardlensError
from shardlens.model.limits import MAX_NESTING
from shardlens.readers.text.lines import STRING

NUMBER = r"\d{1,18}(?!\d)"
VALUE = r"%[\w$.\-]++"
SYMBOL = rf"@(?:[\w$.\-]++|{STRING})"

_RESULTS = rf"{VALUE}(?::\d++)?(?:\s*+,\s*+{VALUE}(?::\d++)?){{0,9999}}+\s*+=\s*+"
_NAME = (
    r'"[A-Za-z_]\w*+\.[\w.\-]++"(?=\s*+\()|[A-Za-z_]\w*+\.[\w.]++(?!\s*+[=,}])'
    r"|(?:return|call|func|module|constant)(?![\w$.\-]|\s*+[=,])"
)
_WORD = r"[%#!@^]?[\w$.\-]++"
_PLAIN = rf'(?:[^(){{}}\[\]"]++|{STRING})*+'
_FLAT = rf"\({_PLAIN}\)|\[{_PLAIN}\]"
_HEAD = re.compile(rf"(?P<results>{_RESULTS})?(?P<name>{_NAME}|\^[\w$.\-]++|[#!][\w$.\-]++(?=\s*+=))")
_STARTS = rf"{_RESULTS}|{_NAME}|\^\w|[#!][\w$.\-]++\s*+="
# Each passes over what cannot change the tree: the first outside brackets, where an operation may start.
_OUTSIDE = re.compile(
    rf'(?:[^\w$.\-%#!@^"(){{}}\[\]]++|{_FLAT}|applies\s++{_WORD}|@{STRING}'
    rf"|(?!{_STARTS})(?:{VALUE}(?:\s*+,\s*+{VALUE})*+|{_WORD}|{STRING}|[%#!@^]))*+"
)
_INSIDE = re.compile(rf'(?:[^"(){{}}\[\]]++|{STRING}|{_FLAT})*+')
_NO_BRACKET = re.compile(rf'(?:[^"(){{}}\[\]]++|{STRING})*+')
_REGION = re.compile(rf"\{{\s*+(?:{_RESULTS}|{_NAME}|\^\w|\Z)")
_COMMENT = re.compile(rf"{STRING}|(//[^\n]*|\{{-#(?s:.*?)(?:#-\}}|\Z))")
_ARGUMENT = re.compile(rf"{STRING}|[(,]\s*+({VALUE})\s*+[:=]")
_USE = re.compile(rf"{STRING}|({VALUE})(?:#(\d{{1,9}}))?")
_LAST_LINE = re.compile(r"[^\n]*+\s*+\Z")
_CLOSER = {"(": ")", "[": "]", "{": "}"}
_MOST_REGIONS = 2 * MAX_NESTING + 2
"""Wrapping modules and loops may each nest to the limit, with a function between them and a combiner inside."""

Span = tuple[int, int]
Use = tuple[str, int]
"""A value's name, and which of the results under that name is meant."""


@dataclass(slots=True, eq=False)
class Region:
    arguments: list[str] = field(default_factory=list)
    ops: list["Op"] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Op:
    name: str
    """Without quotes. Empty for what is left of an operation whose start is cut off."""
    results: str
    start: int
    source: str = field(repr=False)
    spans: list[Span] = field(default_factory=list)
    """The parts of `source` that follow the name and lie outside the regions."""
    regions: list[Region] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.source[start:stop] for start, stop in self.spans)

    @property
    def stop(self) -> int:
        """Where the next operation starts, or the region ends."""
        return self.spans[-1][1] if len(self.spans) > len(self.regions) else len(self.source)

    @property
    def kind(self) -> str:
        """The name without its dialect, the same for StableHLO and MHLO."""
        return self.name.rpartition(".")[2].replace("-", "_")

    @property
    def children(self) -> list["Op"]:
        return [child for region in self.regions for child in region.ops]

    @property
    def uses(self) -> list[Use]:
        """The values that it names, in order."""
        found = [(name, int(index or 0)) for name, index in _USE.findall(self.text) if name]
        declared = {name for region in self.regions for name in region.arguments}
        return [use for use in found if use[0] not in declared]

    def result_names(self) -> Iterator[tuple[str, int]]:
        """Each name that it defines, with the index of the first result under that name."""
        index = 0
        for name, count in re.findall(rf"({VALUE})(?::(\d{{1,9}}))?", self.results):
            yield name, index
            index += int(count or 1)


def descend(ops: list[Op]) -> Iterator[Op]:
    """`ops` and every operation in their regions, in the order of the text."""
    for op in ops:
        yield op
        if op.regions:
            yield from descend(op.children)


class Tree:
    """The operations of one text. Offsets into `text` are offsets into the original, whose comments it blanks."""

    def __init__(self, text: str) -> None:
        if "//" in text or "{-#" in text:
            text = _COMMENT.sub(lambda m: re.sub(r"[^\n]", " ", m[0]) if m[1] else m[0], text)
        self.text = text
        self.aliases: dict[str, str] = {}
        self.unclosed: list[Op] = []
        """The operations that the end of the text cuts off, innermost first."""
        self.starts_inside = False
        """Whether the text closes a bracket that it never opened."""
        top = Region()
        self._read_region(top, 0, depth=0)
        self.ops = top.ops

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    def line(self, offset: int) -> int:
        return bisect_right(self._line_starts, offset)

    def _read_region(self, region: Region, position: int, depth: int) -> int:
        """Returns the offset of the region's closing brace, or the length of the text."""
        if depth > _MOST_REGIONS:
            raise self.too_deep(position)
        text = self.text
        op = Op("", "", position, text)
        while True:
            position = self._read_rest(op, position, depth)
            if op.name.startswith("^"):
                region.arguments = region.arguments + _arguments(op.text) if region.ops else _arguments(op.text)
            elif op.name.startswith(("#", "!")):
                self.aliases[op.name] = op.text.strip().removeprefix("=").strip()
            elif op.name or op.regions or op.text.strip():
                region.ops.append(op)
            if position == len(text) or text[position] == "}":
                return position
            head = _HEAD.match(text, position)
            if head:
                op, position = Op(head["name"].strip('"'), head["results"] or "", position, text), head.end()
            else:  # Results, and then no name.
                op, position = Op("", "", position, text), text.index("=", position)

    def _read_rest(self, op: Op, position: int, depth: int) -> int:
        """Reads up to the next operation, or to the end of the region."""
        text, start = self.text, position
        opened: list[int] = []
        while True:
            passed = _OUTSIDE if not opened else _INSIDE if len(opened) < MAX_NESTING else _NO_BRACKET
            position = passed.match(text, position).end()  # type: ignore[union-attr]
            char = text[position : position + 1]
            if char == "{" and _REGION.match(text, position):
                op.spans.append((start, position + 1))
                inherited = op.regions[0].arguments if op.regions else []  # A pretty `while` declares them once.
                op.regions.append(Region(_arguments(text[start:position]) or inherited))
                start = position = self._read_region(op.regions[-1], position + 1, depth + 1)
                if position == len(text):
                    self.unclosed.append(op)
                    return position
            elif char in _CLOSER:
                opened.append(position)
                if len(opened) > MAX_NESTING:
                    raise self.too_deep(position)
            elif char == '"' and not _HEAD.match(text, position):
                if not _LAST_LINE.match(text, position):
                    raise self._damaged(position, "a string is not closed")
                opened.append(position)
                position = len(text) - 1
            elif char in (")", "]", "}") and opened:
                if _CLOSER[text[opened[-1]]] != char:
                    where = f"{text[opened[-1]]!r} from line {self.line(opened[-1])}"
                    raise self._damaged(position, f"{char!r} comes where {where} should close")
                opened.pop()
            elif char in (")", "]", "}") and depth == 0:
                self.starts_inside = True
            elif char in (")", "]"):
                raise self._damaged(position, f"{char!r} closes nothing")
            else:
                op.spans.append((start, position))
                if opened:
                    self.unclosed.append(op)
                return position
            position += 1

    def _damaged(self, position: int, cause: str) -> ShardlensError:
        return ShardlensError(f"The MLIR is damaged on line {self.line(position)}: {cause}. Save or paste it again.")

    def too_deep(self, position: int) -> ShardlensError:
        return ShardlensError(
            f"Line {self.line(position)} is nested more than {MAX_NESTING} deep, which is the limit. "
            "Check that the text is what a compiler wrote."
        )


def _arguments(header: str) -> list[str]:
    return list(dict.fromkeys(name for name in _ARGUMENT.findall(header) if name))
