"""Where a module's GSPMD annotations stand, and what they say."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from shardlens.model.errors import ShardlensError
from shardlens.readers.mlir.attributes import (
    attribute,
    call_target,
    entries,
    expand,
    find_attribute,
    marks,
    ports,
    split_location,
    tensors,
    unquote,
)
from shardlens.readers.mlir.gspmd import Tiling, parse_tiling
from shardlens.readers.mlir.module import MlirModule
from shardlens.readers.mlir.syntax import VALUE, Op, Span, descend
from shardlens.readers.text.lines import STRING

_KEY = "mhlo.sharding"
_ANY_KEY = re.compile(
    rf'((?<![\w.])"?mhlo\.(?:sharding|spmd_parameters_shardings?|spmd_output_sharding)"?\s*=)|{STRING}'
)
_VALUE = re.compile(rf"{STRING}|#[\w$.\-]+")
_MANUAL = ("SPMDFullToShardShape", "SPMDShardToFullShape")


class Annotation(NamedTuple):
    span: Span
    """Of `mhlo.sharding = "..."`, or of a `@Sharding` call from its name to its type."""
    line: int
    written: str
    rank: int
    tiling: Tiling | None
    """None if replicated."""
    open_dims: tuple[int, ...] = ()
    """Those left to the compiler."""
    before: str = "sdy.sharding = #sdy.sharding"
    after: str = ""
    """In Shardy, the span becomes `before`, the sharding and `after`."""


def refusal(what: str, line: int, cause: str) -> ShardlensError:
    return ShardlensError(f"Cannot convert {what} on line {line}: {cause}. Write that part in Shardy by hand.")


def annotations(module: MlirModule) -> list[Annotation]:
    """List the annotations of arguments, results and `@Sharding` calls, in the order of the text. Refuse others."""
    found: list[Annotation] = []
    functions = set(module.functions.values())
    for op in (*module.headers, *descend(module.ops)):
        target = call_target(op)
        if target in _MANUAL:
            cause = "it marks a manual region, which Shardy writes as one sdy.manual_computation"
            raise refusal(f"@{target}", module.line(op), cause)
        keys = [m.start() for span in op.spans for m in _ANY_KEY.finditer(module.tree.text, *span) if m[1]]
        if op in functions:
            own = list(_of_function(module, op))
        else:
            own = [_of_call(module, op)] if target == "Sharding" else []
        if len(keys) > len(own):
            key = next((k for k in keys if not any(a.span[0] <= k < a.span[1] for a in own)), keys[0])
            name = module.tree.text[key : key + 40].partition("=")[0].strip('" ')
            cause = "only arguments, results and @Sharding calls are converted"
            owner = f"@{target[:60]}" if target else op.name[:60]
            raise refusal(f"the {name} of {owner}", module.tree.line(key), cause)
        found += own
    return sorted(found, key=lambda annotation: annotation.span)


def _read(module: MlirModule, text: str, offset: int, type_: str) -> Annotation | None:
    """The annotation in `text`, which starts at `offset`."""
    key = find_attribute(text, _KEY)
    if key is None:
        return None
    value = _VALUE.match(text, key[1])
    line = module.tree.line(offset + key[0])
    if value is None:
        raise ShardlensError(f'The {_KEY} on line {line} is wrong: it is no string. Write one, as in "{{replicated}}".')
    written = unquote(expand(value[0], module.tree.aliases))
    try:
        # The empty string is the binary form of {replicated}.
        tiling = parse_tiling(written) if written else None
        type_ = expand(type_, module.tree.aliases)
        arrays = tensors(type_)
        if "tuple<" in type_ or "*x" in type_ or (len(arrays) != 1 and "token" not in type_):
            raise ShardlensError("its type is not one array of known rank")
        rank = len(arrays[0].dims) if arrays else 0
        if tiling:
            tiling.check_rank(rank)
    except ShardlensError as error:
        raise refusal(f"the sharding {written[:80]!r}", line, str(error)) from None
    return Annotation((offset + key[0], offset + value.end()), line, written, rank, tiling)


def _of_function(module: MlirModule, op: Op) -> Iterator[Annotation]:
    start, stop = op.spans[0]
    with module.reading(op):
        arguments, results = ports(module.tree.text[start:stop])
    for port in (*arguments, *results):
        if found := _read(module, port.attributes, start + port.offset, port.type):
            yield found


def _of_call(module: MlirModule, op: Op) -> Annotation:
    start = op.spans[0][0]
    with module.reading(op):
        text = split_location(op.text)[0].rstrip()
        # An attribute with a dialect's prefix is not the call's own, and may stand on any operation.
        kept = [entry for entry in entries(text) if re.match(r'"?\w+\.', entry) and not find_attribute(entry, _KEY)]
    arrow = max((offset for offset, mark in marks(text) if mark == "->"), default=None)
    operands = re.findall(rf"{VALUE}(?:#\d+)?", re.sub(STRING, "", text))
    type_ = text[arrow + 2 :].strip() if arrow else ""
    type_ = type_[1:-1].strip() if type_.startswith("(") else type_
    found = _read(module, text, start, type_) if type_ and len(operands) == 1 and not op.regions else None
    if found is None:
        cause = f"it should have one operand, one result and an {_KEY}"
        raise ShardlensError(f"The @Sharding on line {module.line(op)} is wrong: {cause}. Fix it.")
    unspecified = re.search(r"unspecified_dims=\[([\d, ]*)\]", attribute(text, "backend_config") or "")
    open_dims = tuple(map(int, re.findall(r"\d{1,9}", unspecified[1]))) if unspecified else ()
    span = op.start + len(op.results), start + len(text)
    after = f" {{{', '.join(kept)}}} : {type_}" if kept else f" : {type_}"
    return found._replace(span=span, open_dims=open_dims, before=f"sdy.sharding_constraint {operands[0]} ", after=after)
