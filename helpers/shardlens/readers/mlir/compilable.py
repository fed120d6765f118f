"""Make a module ready for XLA, and refuse by line what would end the whole process or silently drop a sharding."""

import difflib
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from shardlens.model.errors import ShardlensError
from shardlens.model.units import first_few
from shardlens.readers.mlir.attributes import attribute, call_target, entries, ports, signature, tensors, unquote
from shardlens.readers.mlir.collectives import kind_of
from shardlens.readers.mlir.gspmd import check_sharding
from shardlens.readers.mlir.module import MlirModule, modules_in
from shardlens.readers.mlir.syntax import descend
from shardlens.readers.text.lines import STRING

_SHARDING = re.compile(rf'(?<![\w.])"?mhlo\.(?:sharding|spmd_output_sharding)"?\s*=\s*({STRING}|#[\w$.\-]++)|{STRING}')
_KEY = re.compile(rf'[{{,]\s*+"?([A-Za-z_][\w$.\-]{{5,30}}+)"?\s*+=\s*+(?=(.?.?))|{STRING}')
_KEYS = ("mhlo.sharding", "sdy.sharding")
_OTHER_KEYS = ("xla.sdy.sharding", "sdy.sharding_rule")
_TARGETS = ("Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape")


def compilable(text: str) -> str:
    """The module to compile, taken out of any that wrap it. Every line keeps its number."""
    module = _program(modules_in(text))
    check_shardings(module)
    if contradiction := module.contradiction:
        raise ShardlensError(f"{contradiction} Make them agree.")
    if main := module.functions.get("main"):
        with module.reading(main):
            unsized = [t for port in module.arguments(main) for t in tensors(port.type) if None in t.dims]
        if unsized:
            raise ShardlensError(
                f"@main on line {module.line(main)} takes {unsized[0]}, and XLA compiles only for known sizes. "
                "Write the module for one size, or use sl.read, which compiles nothing."
            )
    return _unwrapped(module, text) if module.is_wrapped and not module.tree.unclosed else text


def _program(modules: list[MlirModule]) -> MlirModule:
    """Of modules side by side, the one that can communicate, or else the one with a @main."""
    if len(modules) == 1:
        return modules[0]
    talking = [m for m in modules if any(kind_of(op) or "sharding" in op.text for op in descend(m.ops))]
    candidates = talking or [module for module in modules if "main" in module.functions] or modules
    if len(candidates) > 1:
        lines = first_few([str(module.line((module.headers or module.ops)[-1])) for module in candidates], 8)
        raise ShardlensError(
            f"The text holds {len(candidates):,} programs side by side, on lines {lines}, and XLA compiles one. "
            "Give one alone, or use sl.read, which reads them all."
        )
    return candidates[0]


def _unwrapped(module: MlirModule, text: str) -> str:
    """The module's own operations under one header, which has what XLA reads of all the headers around them."""
    settings = {
        entry.partition("=")[0].strip('" '): " ".join(entry.split())
        for header in module.headers
        for entry in entries(header.text)
        if entry.lstrip('"').startswith(("mhlo.", "jax."))
    }
    name = re.sub(r"\W", "_", module.name, flags=re.ASCII)
    first, last = module.tree.ops[0], module.tree.ops[-1]
    parts = [text[: first.start], f'module @"{name}" attributes {{{", ".join(settings.values())}}} {{']
    done = first.start
    for op in sorted([*module.mesh_ops.values(), *module.functions.values()], key=lambda op: op.start):
        parts += [_breaks(text[done : op.start]), text[op.start : op.stop]]
        done = op.stop
    stop = max(done, len(module.tree.text[: last.stop].rstrip()))
    return "".join([*parts, _breaks(text[done:stop]), "}", text[stop:]])


def _breaks(text: str) -> str:
    return "\n" * text.count("\n")


def check_shardings(module: MlirModule) -> None:
    """Raise for a misspelt annotation, or a GSPMD sharding that XLA could not use, with its line and the fault."""
    if misspelt := next(_misspellings(module), None):
        written, meant, offset = misspelt
        raise ShardlensError(
            f"{written} on line {module.tree.line(offset)} means nothing to the compiler, so that sharding would be "
            f"lost. Did you mean {meant}?"
        )
    seen = set()
    for written, rank, offset in _shardings(module) if "sharding" in module.tree.text else ():
        is_binary = not written.lstrip().startswith("{") and not written.isprintable()  # XLA takes a protocol buffer.
        if written and not is_binary and (written, rank) not in seen:
            seen.add((written, rank))
            try:
                check_sharding(written, module.partitions or 1, rank)
            except ShardlensError as error:
                what = f"The sharding {written[:80]!r} on line {module.tree.line(offset)}"
                raise ShardlensError(f"{what} is wrong: {error}. Fix it.") from None


def _shardings(module: MlirModule) -> Iterator[tuple[str, int | None, int]]:
    """Every GSPMD sharding with its offset. Then, with the array's rank, those that tile an argument or a result."""
    for match in module.search(_SHARDING):
        if match[1]:
            yield unquote(module.tree.aliases.get(match[1], match[1])), None, match.start()
    for op in descend(module.ops):
        if "mhlo.sharding" not in (text := module.text(op)) or module.is_cut(op):
            continue
        with module.reading(op):
            if op.kind == "func":
                typed = [(port.attributes, tensors(port.type)) for side in ports(text) for port in side]
            else:
                typed = [(text, signature(text)[1])] if op.results else []
        plain = [(attributes, len(arrays[0].dims)) for attributes, arrays in typed if len(arrays) == 1]
        for value, rank in dict.fromkeys((attribute(attributes, "mhlo.sharding"), rank) for attributes, rank in plain):
            if re.match(r"\s*\{\s*devices", written := unquote(value or "")):
                yield written, rank, max(module.tree.text.find(written, op.start, op.stop), op.start)


def _misspellings(module: MlirModule) -> Iterator[tuple[str, str, int]]:
    """What is written, what is meant, and where. MLIR takes any name, and the compiler would drop it in silence."""
    for match in module.search(_KEY):
        key, value_start = match.groups()
        if key == "stablehlo.sharding" or (key == "sharding" and value_start == '"{'):
            yield key, "mhlo.sharding", match.start(1)
        elif key and key not in _OTHER_KEYS and (meant := _nearest(key, _KEYS, cutoff=0.85)):
            yield key, meant, match.start(1)
    for op in descend(module.ops):
        if (target := call_target(op)) and (meant := _nearest(target, _TARGETS, cutoff=0.8)):
            yield f"@{target}", f"@{meant}", op.start


@lru_cache(maxsize=1024)
def _nearest(name: str, known: Sequence[str], cutoff: float) -> str | None:
    """The one of `known` that `name` nearly is, but not quite."""
    by_lower = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[close[0]] if close and name not in known else None
