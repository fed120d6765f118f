"""Give every operation of a module a tag, which XLA then carries in its instructions' names."""

import re
from collections import defaultdict
from typing import Any

from shardlens.model.hlo.origin import Place, Tag
from shardlens.model.source import Source, is_library
from shardlens.runtime.compat.executables import ParsedModule, operations_in
from shardlens.runtime.compat.versions import private_api

with private_api:
    from jax._src.lib.mlir import ir

_FRAME = re.compile(r'"((?:[^"\\]|\\.)*)":(\d+):(\d+)(?: to \d*:(\d+))?')
_ESCAPE = re.compile(rb"\\([0-9A-F]{2}|.)")
_UNTAGGED = ("builtin.module", "func.func", "func.return", "stablehlo.return", "sdy.return", "sdy.mesh")
_MOST_COPIES = 4096
"""Another front end's functions may call each other without end."""
_LOSES_ITS_CALLERS = "stablehlo.reduce_window"
"""The TPU compiler rewrites it, and keeps only the name in its combiner, to which no call's name is ever added."""


@private_api
def tag_operations(module: ParsedModule) -> tuple[Tag, ...]:
    """Number every operation, and return what each number stands for.

    Rewrites the locations, which changes nothing of what is compiled. The same program gets the same numbers.
    """
    with module.context, ir.Location.unknown():
        _copy_for_each_call(module)
        found: list[tuple[str, str, str | int, dict[int, int]]] = []
        callers: dict[str | int, list[int]] = defaultdict(list)
        made_by: dict[Any, int] = {}
        pending: list[tuple[Any, str | int]] = [(module.operation, "main")]
        while pending:
            operation, holder = pending.pop()
            kind, number = operation.name, len(found)
            if kind not in _UNTAGGED:
                operation.location, name, frames = _tagged(operation.location, number)
                operands = {n: made_by[value] for n, value in enumerate(operation.operands) if value in made_by}
                found.append((name, str(frames), holder, operands))
                made_by.update(dict.fromkeys(operation.results, number))
            if kind == "func.func":
                holder = operation.attributes["sym_name"].value
            elif kind == "func.call":
                callers[operation.attributes["callee"].value].append(number)
            elif kind == "sdy.manual_computation":
                holder = number
                callers[number].append(number)
            blocks = [block for region in operation.regions for block in region.blocks]
            pending += reversed([(inner.operation, holder) for block in blocks for inner in block.operations])
    places = {frames: _frames(frames) for frames in {frames for _, frames, _, _ in found}}
    calls = {holder: tuple(numbers) for holder, numbers in callers.items()}
    return tuple(
        Tag(name, *places[frames], calls.get(holder, ()), tuple(inputs.values()), tuple(inputs))
        for name, frames, holder, inputs in found
    )


def _tagged(location: Any, number: int) -> tuple[Any, str, Any]:
    """The location with its tag, the name that it had, and its frames."""
    if not isinstance(location, ir.NameLoc):
        return ir.Location.name(f"sl#{number}/", location), "", location
    name, inner = location.name_str, location.child_loc
    if name.endswith(":") and isinstance(inner, ir.NameLoc):  # As in "psum:", which only gives the operation's type.
        inner, own, frames = _tagged(inner, number)
        return ir.Location.name(name, inner), own, frames
    return ir.Location.name(f"sl#{number}/{name}", inner), name, inner


def _frames(location: str) -> tuple[tuple[Source, ...], Place | None]:
    """The user's lines, and the innermost expression."""

    def plain(escape: re.Match[bytes]) -> bytes:
        return bytes([int(escape[1], 16)]) if len(escape[1]) == 2 else escape[1]

    places = [
        Place(_ESCAPE.sub(plain, file.encode()).decode(errors="replace"), int(line), int(start), int(end or start))
        for file, line, start, end in _FRAME.findall(location)
    ]
    # An operation with no location of its own has its line in the text, which MLIR's parser calls "-".
    own = (place for place in places if place.line and not is_library(place.file))
    return tuple(Source("<module>" if p.file == "-" else p.file, p.line) for p in own), next(iter(places), None)


def _copy_for_each_call(module: ParsedModule) -> None:
    """Give each call its own copy of a function whose operation will lose its callers. XLA makes such copies too."""
    body = module.operation.regions[0].blocks[0]
    functions = {name: function.operation for name, function in module.functions.items()}

    def callee(call: Any) -> str:
        return call.attributes["callee"].value

    losing = {name for name, function in functions.items() if operations_in(function, _LOSES_ITS_CALLERS)}
    calls = {name: set(map(callee, operations_in(function, "func.call"))) for name, function in functions.items()}
    while more := {name for name in functions.keys() - losing if losing & calls[name]}:
        losing |= more
    originals = {name: functions[name].clone(False) for name in losing}
    pending, used, copies = [functions["main"]] if "main" in losing else [], set(), 0
    while pending and copies < _MOST_COPIES:
        for call in operations_in(pending.pop(), "func.call"):
            name = callee(call)
            if name in used:
                copies += 1
                copy = originals[name].operation.clone(ir.InsertionPoint(body))
                copy.attributes["sym_name"] = ir.StringAttr.get(f"{name}.copy{copies}")
                call.attributes["callee"] = ir.FlatSymbolRefAttr.get(f"{name}.copy{copies}")
                pending.append(copy.operation)
            elif name in losing:
                used.add(name)
                pending.append(functions[name])
