"""The pieces of one operation's text: lists, attributes, strings, dense integers, types and signatures."""

import re
import struct
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from shardlens.model.dtypes import hlo_name_of
from shardlens.model.errors import ShardlensError
from shardlens.model.hlo.shapes import Array
from shardlens.model.limits import MAX_NESTING
from shardlens.model.mesh import Groups
from shardlens.model.units import plural
from shardlens.readers.groups import device_count
from shardlens.readers.mlir.syntax import NUMBER, SYMBOL, Op, Span
from shardlens.readers.text.lines import STRING

_MARK = re.compile(rf"{STRING}|->|[(\[{{<>}}\]),:]")
_ALIAS = re.compile(rf"{STRING}|[#!][\w$.\-]++")
_TENSOR = re.compile(rf"tensor<\s*+((?:(?:{NUMBER}|\?)\s*+x\s*+){{0,64}}+)(\*x)?(complex<\w++>|[\w!.]++)(?=\s*+[,<>])")
_BOUNDS = re.compile(r"\s*,\s*#\w+\.(?:bounds<|type_extensions<bounds\s*=\s*\[)([^>\]]*)")
_DENSE = re.compile(rf"dense<([^>]*+)>\s*+:\s*+tensor<({NUMBER})(?:x({NUMBER}))?xi64>")
_MOST_EXPANDED = 1 << 24


def marks(text: str, start: int = 0) -> Iterator[tuple[int, str]]:
    """The commas, colons, arrows and brackets from `start` that no bracket encloses, up to one that closes unopened."""
    depth = 0
    for match in _MARK.finditer(text, start):
        mark = match[0]
        closes = mark in ")]}>"
        depth -= closes
        if depth <= 0 and mark[0] != '"':
            yield match.start(), mark
        if depth < 0:
            return
        depth += mark in "([{<"


def next_mark(text: str, wanted: str, start: int = 0) -> int:
    """The offset of the first of `marks` that is in `wanted`, or else the end of the text."""
    return next((offset for offset, mark in marks(text, start) if mark in wanted), len(text))


def closing(text: str, opening: int) -> int:
    """The offset of the bracket that closes the one at `opening`."""
    if (offset := next_mark(text, ")]}>", opening)) == len(text):
        raise ShardlensError(f"{text[opening : opening + 20]!r} is not closed")
    return offset


def item_spans(text: str, opening: int) -> list[Span]:
    """The comma-separated items inside the bracket at `opening`."""
    stop = closing(text, opening)
    cuts = [opening, *(offset for offset, mark in marks(text, opening + 1) if mark == ","), stop]
    return [(left + 1, right) for left, right in pairwise(cuts) if text[left + 1 : right].strip()]


def items(text: str, opening: int = 0) -> list[str]:
    return [text[start:stop].strip() for start, stop in item_spans(text, opening)]


def entries(text: str) -> list[str]:
    """Each `name = value` in an operation's dictionaries of attributes."""
    return [entry for offset, mark in marks(text) if mark == "{" for entry in items(text, offset)]


def find_attribute(text: str, name: str) -> Span | None:
    """Where `name =` stands, outside any string."""
    if name not in text:
        return None
    escaped = re.escape(name)
    found = re.finditer(rf'((?:(?<![\w.]){escaped}|"{escaped}")\s*+=\s*+)|{STRING}', text)
    return next((match.span() for match in found if match[1]), None)


def attribute(text: str, name: str) -> str | None:
    """The value of `name = value`, up to the next comma or closing bracket."""
    found = find_attribute(text, name)
    if found is None:
        return None
    depth = 0
    for offset, mark in marks(text, found[1]):
        depth += (mark in "([{<") - (mark in ")]}>")
        if mark == "," or depth < 0:
            return text[found[1] : offset].strip()
    return text[found[1] :].strip()


def bracketed(text: str, name: str) -> str:
    """The first bracket after `name =`, for the pretty forms, in which no comma ends a value."""
    found = find_attribute(text, name)
    opening = re.compile(r"[\[<{]").search(text, found[1]) if found else None
    return text[opening.start() : closing(text, opening.start()) + 1] if opening else ""


def integer(text: str, name: str) -> int | None:
    match = re.match(NUMBER, attribute(text, name) or "")
    return int(match[0]) if match else None


def unquote(literal: str) -> str:
    """The text of a string or the name of a symbol. MLIR escapes bytes as two hex digits."""
    body = literal.removeprefix("@").removeprefix('"').removesuffix('"').encode(errors="replace")
    named = {b"n": b"\n", b"t": b"\t"}
    plain = re.sub(
        rb"\\([0-9A-Fa-f]{2})|\\(.)", lambda m: bytes([int(m[1], 16)]) if m[1] else named.get(m[2], m[2]), body
    )
    return plain.decode(errors="replace")


def symbols(text: str) -> list[str]:
    return [unquote(name) for name in re.findall(rf"{STRING}|({SYMBOL})", text) if name]


def declared_name(text: str, key: str = "sym_name") -> str | None:
    """The name of a module, function or mesh; with another `key`, of a custom call's target."""
    pretty = re.match(rf"\s*+(?:(?:public|private|nested)\s++)?({SYMBOL})", text)
    name = pretty[1] if pretty else attribute(text, key)
    return name and unquote(name)


def call_target(op: Op) -> str | None:
    """What a custom call calls; None for any other operation."""
    return declared_name(op.text, "call_target_name") if op.kind == "custom_call" else None


def expand(text: str, aliases: Mapping[str, str]) -> str:
    """Write out the aliases in `text`."""
    room = _MOST_EXPANDED

    def replace(match: re.Match[str]) -> str:
        nonlocal room
        value = aliases.get(match[0])
        if value is None:
            return match[0]
        room -= len(value)
        if room < 0:
            raise ShardlensError(f"its aliases come to more than {_MOST_EXPANDED:,} characters, which is the limit")
        return value

    for _ in range(MAX_NESTING):
        text, before = _ALIAS.sub(replace, text) if aliases else text, text
        if text == before:
            return text
    raise ShardlensError("its aliases refer to each other in a circle")


def dense_rows(value: str) -> Groups:
    """The rows of `dense<[[0, 1], [2, -1]]> : tensor<2x2xi64>`, without the padding."""
    match = _DENSE.fullmatch(value)
    if not match:
        raise ShardlensError(f"{value[:60]!r} is no list of groups")
    body, rows, width = match[1].strip(), int(match[2]), int(match[3] or 0)
    if match[3] is None:
        rows, width = 1, rows
    if not rows * width:
        return ()
    device_count([rows])
    device_count([width])
    if re.fullmatch(r'"0x(?:[0-9A-Fa-f]{16})++"', body):
        ids = [number for (number,) in struct.iter_unpack("<q", bytes.fromhex(body[3:-1]))]
    elif re.fullmatch(rf"(?:[\s\[\],]|-?{NUMBER})++", body):
        ids = [int(number) for number in re.findall(r"-?\d+", body)]
    else:
        raise ShardlensError(f"its groups are given as {body[:40]!r}, not as numbers")
    if len(ids) == 1 and not body.startswith("["):
        ids *= device_count((rows, width))
    if len(ids) != rows * width:
        raise ShardlensError(f"its groups list {plural(len(ids), 'id')}, but their type holds {rows * width}")
    return tuple(tuple(i for i in ids[start : start + width] if i != -1) for start in range(0, len(ids), width))


def tensors(text: str) -> list[Array]:
    """Every tensor type in `text`. A bounded dimension counts as its bound."""
    found = []
    for match in _TENSOR.finditer(text):
        sizes = ["?"] if match[2] else re.findall(r"\d+|\?", match[1])
        bounds = _BOUNDS.match(text, match.end())
        limits = re.findall(rf"-?{NUMBER}|\?", bounds[1]) if bounds else []
        if len(limits) == len(sizes):
            sizes = [limit if size == "?" else size for size, limit in zip(sizes, limits, strict=True)]
        found.append(Array.of(hlo_name_of(match[3]), tuple(int(size) if size.isdecimal() else None for size in sizes)))
    if len(found) != text.count("tensor<"):
        raise ShardlensError(f"the type {text.strip()[:60]!r} cannot be read")
    return found


def split_location(text: str) -> tuple[str, str]:
    """An operation's text up to the `loc(...)` at its end, and that location."""
    for offset, mark in marks(text) if "loc(" in text else ():
        if mark == "(" and text.endswith("loc", 0, offset):
            return text[: offset - 3], text[offset - 3 : closing(text, offset) + 1]
    return text, ""


def signature(text: str) -> tuple[list[Array], list[Array]]:
    """The operand and result types after an operation's last colon. One type alone is the result's."""
    text, _ = split_location(text)
    found = {mark: offset for offset, mark in marks(text)}
    if ":" not in found:
        raise ShardlensError("it has no type")
    if found.get("->", 0) < found[":"]:
        return [], tensors(text[found[":"] :])
    return tensors(text[found[":"] : found["->"]]), tensors(text[found["->"] :])


class Port(NamedTuple):
    """An argument or a result of a function."""

    type: str
    attributes: str
    """Text that holds its attributes, if it has any."""
    offset: int
    """Of `attributes`, in the function's text."""


def ports(text: str) -> tuple[list[Port], list[Port]]:
    """The arguments and the results of a function, in the pretty or the generic form."""
    generic = re.match(r"\s*\(\s*\)", text)
    if generic:
        found = find_attribute(text, "function_type") or find_attribute(text, "type")
        opening = found[1] if found else len(text)
    else:
        opening = next_mark(text, "(")
    if not text.startswith("(", opening):
        raise ShardlensError("the function has no list of arguments")
    arguments, results = item_spans(text, opening), []
    if arrow := re.compile(r"\s*->\s*").match(text, closing(text, opening) + 1):
        start = arrow.end()
        results = item_spans(text, start) if text.startswith("(", start) else [(start, next_mark(text, ",{}", start))]
    if generic:
        return _generic_ports(text, arguments, "arg_attrs"), _generic_ports(text, results, "res_attrs")
    return _pretty_ports(text, arguments), _pretty_ports(text, results)


def _pretty_ports(text: str, spans: list[Span]) -> list[Port]:
    written = ((text[start:stop], start) for start, stop in spans)
    return [Port(port[: next_mark(port, "{(")], port, start) for port, start in written]


def _generic_ports(text: str, types: list[Span], key: str) -> list[Port]:
    found = find_attribute(text, key)
    dictionaries = item_spans(text, found[1]) if found else [(0, 0)] * len(types)
    if len(dictionaries) != len(types):
        raise ShardlensError(f"{key} has {plural(len(dictionaries), 'entry')} for {plural(len(types), 'type')}")
    pairs = zip(types, dictionaries, strict=True)
    return [Port(text[slice(*type_)], text[start:stop], start) for type_, (start, stop) in pairs]
