"""Why a module's list of collectives may be short or wrong: missing parts, or operations that are not understood."""

import re
from collections.abc import Iterator
from functools import lru_cache

from shardlens.model.hlo.operations import COLLECTIVES
from shardlens.model.units import first_few
from shardlens.readers.mlir.attributes import attribute, call_target, unquote
from shardlens.readers.mlir.collectives import kind_of
from shardlens.readers.mlir.module import MlirModule
from shardlens.readers.mlir.syntax import SYMBOL, VALUE, Op, Region, Tree, descend
from shardlens.readers.text.lines import STRING

_VALUES = re.compile(rf"{STRING}|({VALUE})")
_GAP = re.compile(r"\n[ \t]*[\[(<]?(?:\.\.\.|…)")
_MESH_USE = re.compile(rf"<({SYMBOL}), \[")
_KNOWN_DIALECTS = re.compile(
    "stablehlo|mhlo|chlo|sdy|func|builtin|check|affine|arith|bufferization|cf|complex|index|linalg|math|memref|quant"
    "|scf|shape|sparse_tensor|tensor|tosa|vector"
)
"""None of these communicates, except by the collectives that are read."""
_COLLECTIVE_NAME = re.compile(
    r"all_?(?:reduce|gather|to_?all|2_?all)|reduce_?scatter|collective|cross_?replica|send_?recv|point_?to_?point"
    r"|(?<![a-z])(?:p(?:sum|mean|max|min|permute)|i?send|i?recv|p2p|halo|mpi|[a-z]{0,3}ccl|nvshmem|c10d)(?![a-z])"
)
_ANY_DEVICES_KEY = re.compile(
    "replica_groups|source_target_pairs|out_sharding|channel_handle|cluster_axis|(?:mesh|grid)_axes"
)
_DEVICES_KEY = re.compile(rf"{STRING}|(\b(?:{_ANY_DEVICES_KEY.pattern})\s*=)")
_LOCAL_NAME = re.compile(
    "abs|add|alloc|and|arange|cast|clamp|compare|concat|concatenate|constant|conv|conv2d|convert|convolution|cos"
    "|dealloc|deallocate|div|divide|dot|dot_general|embedding|empty|exp|full|gelu|iota|layer_norm|linear|log|matmul"
    "|maximum|minimum|mul|multiply|neg|negate|not|ones|or|pad|pow|relu|reshape|return|rms_norm|rsqrt|select|sigmoid"
    "|silu|sin|slice|softmax|sqrt|squeeze|sub|subtract|tanh|transpose|typecast|unsqueeze|where|yield|zeros"
)
"""What these do is plain in any dialect."""
_MOVES_NOTHING = ("sdy.all_slice", "sdy.sharded_to_unreduced", "sdy.replicated_to_unreduced")
_LATER_STEPS = {f"{kind}-{step}" for kind in COLLECTIVES for step in ("update", "done")}
MOST_NAMED = 5


def gaps(tree: Tree) -> Iterator[str]:
    """Sentences on the text as a whole, each naming a line."""
    if tree.unclosed:
        op, last = tree.unclosed[-1], tree.line(len(tree.text.rstrip()))
        yield (
            f"The text is truncated: it ends on line {last}, inside the {op.name[:60] or 'block'} that starts on line "
            f"{tree.line(op.start)}. Collectives after that are missing; save or paste all of it."
        )
    if gap := _GAP.search(tree.text):
        yield f"Line {tree.line(gap.end())} stands for lines that were left out, which may hold collectives."


def module_doubts(module: MlirModule) -> Iterator[str]:
    """Sentences on one module, each naming a line."""
    if module.headers and not module.tree.unclosed:
        if module.loose:
            yield f"Line {module.line(module.loose[0])} lies outside every function, so a brace may be out of place."
        elif not module.functions:
            yield f"The module on line {module.line(module.headers[0])} has no function, so it may be truncated."
        if use := next((use for use in module.search(_MESH_USE) if unquote(use[1]) not in module.meshes), None):
            line = module.tree.line(use.start())
            yield f"Line {line} names the mesh {use[1][:60]}, which the module does not declare."
    if module.contradiction:
        yield f"{module.contradiction} Groups and sizes may be wrong."
    yield from _repeated(module, Region([], module.loose))
    for function in module.functions.values():
        yield from _undefined(module, function)
        for region in (region for op in descend([function]) for region in op.regions):
            yield from _repeated(module, region)
    yield from _not_understood(module)


def _repeated(module: MlirModule, region: Region) -> Iterator[str]:
    seen = set(region.arguments)
    for op in region.ops:
        names = re.findall(VALUE, op.results)
        if not seen.isdisjoint(names):
            line = module.line(op)
            yield f"Line {line} defines {names[0][:60]} again: lines may be repeated, and collectives with them."
            return
        seen.update(names)


def _undefined(module: MlirModule, function: Op) -> Iterator[str]:
    if not function.regions or module.is_cut(function):
        return
    text = module.tree.text
    defined = {""}
    for op in descend([function]):
        defined.update(re.findall(VALUE, op.results), *(region.arguments for region in op.regions))
    span = function.spans[0][1], function.spans[-1][0]
    if not defined.issuperset(_VALUES.findall(text, *span)):
        use = next(match for match in _VALUES.finditer(text, *span) if (match[1] or "") not in defined)
        line = module.tree.line(use.start())
        yield f"Line {line} uses {use[1][:60]}, which nothing defines: lines may be missing, and collectives with them."


def _not_understood(module: MlirModule) -> Iterator[str]:
    """A sentence for each operation that looks like a collective, and one for all whose work is not known."""
    unknown: dict[str, Op] = {}
    for op in descend(module.ops):
        if (offset := _sign_of_collective(op)) is not None:
            name = f"@{target}" if (target := call_target(op)) else op.name or "an operation without a name"
            line = module.tree.line(offset)
            yield f"Line {line} looks like a collective ({name[:60]}), but cannot be understood and is left out."
        elif _is_unknown(op.name) and op not in module.declarations:
            unknown.setdefault(op.name, op)
    if unknown:
        names = first_few([f"{name[:60]} on line {module.line(op)}" for name, op in unknown.items()], MOST_NAMED)
        yield f"Some operations are of a dialect that is not known, and what they may send is left out: {names}."


def _sign_of_collective(op: Op) -> int | None:
    """Where an operation that is not read as a collective shows that it may be one."""
    text, target = op.text, call_target(op)
    named = _is_collective_name(target or op.name)
    if not (named or _ANY_DEVICES_KEY.search(text)):
        return None
    if kind_of(op) or op.name in _MOVES_NOTHING or op.kind == "func" or target in _LATER_STEPS:
        return None
    if attribute(text, "is_host_transfer") == "true":
        return None
    keys = (match.start() for span in op.spans for match in _DEVICES_KEY.finditer(op.source, *span) if match[1])
    return next(keys, op.start if named else None)


@lru_cache(maxsize=1024)
def _is_collective_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    return bool(_COLLECTIVE_NAME.search(words))


@lru_cache(maxsize=1024)
def _is_unknown(name: str) -> bool:
    dialect, _, rest = name.partition(".")
    return bool(rest) and not _KNOWN_DIALECTS.fullmatch(dialect) and not _LOCAL_NAME.fullmatch(rest.split(".")[-1])
