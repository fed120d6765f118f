"""Follow calls, loops and branches from the entry, and list the collectives in program order."""

import re
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import NamedTuple

from shardlens.model.errors import ShardlensError
from shardlens.model.hlo.operations import PAIRWISE, of_primitive
from shardlens.model.limits import MAX_NESTING
from shardlens.model.mesh import Groups, Mesh
from shardlens.model.report.cause import Cause
from shardlens.model.report.program import Collective, EnclosingLoop, Operand
from shardlens.model.report.traffic import total
from shardlens.model.source import Source, is_library
from shardlens.readers.mlir.attributes import bracketed, split_location, unquote
from shardlens.readers.mlir.collectives import Exchange, channel, kind_of, read_exchange
from shardlens.readers.mlir.known_values import Scope, count_iterations, enter_loop
from shardlens.readers.mlir.module import MlirModule
from shardlens.readers.mlir.shardy import axis_name, axis_refs
from shardlens.readers.mlir.syntax import Op, Region, descend
from shardlens.readers.text.lines import STRING

MAX_COLLECTIVES = 1 << 17
"""Each call site lists its callee's collectives again, so a short text can stand for very many."""

_RUN_ONCE = ("manual_computation", "named_computation", "async_start", "fusion")
_CONTROL = ("while", "case", "if", "call", "composite", *_RUN_ONCE)
_TOO_DEEP = f"loops, branches and calls are nested more than {MAX_NESTING} deep there, which is the limit"
_ENTRY_NAMES = ("jit(", "pjit(", "pmap(")
_LOCATION_PART = re.compile(rf"({STRING})(?::(\d{{1,9}}))?|(#[\w$.\-]++)")


class Context(NamedTuple):
    """What the operations around a collective tell about it."""

    runs: int | None = 1
    loops: tuple[EnclosingLoop, ...] = ()
    branch: str | None = None
    manual: tuple[str, ...] = ()
    mesh: Mesh | None = None
    source: Source | None = None
    backward: bool | None = None
    gradient: bool = False
    """Whether it is transposed, and not a forward step that the backward pass computes again."""
    primitive: str = ""
    """JAX's name for the innermost operation."""

    def times(self, factor: int | None) -> "Context":
        return self._replace(runs=None if factor is None or self.runs is None else self.runs * factor)


class Walk:
    """The collectives of one module. Making it counts them, so that too many can be refused before `run` lists them."""

    def __init__(self, module: MlirModule, loop_numbers: Iterator[int]) -> None:
        self.module = module
        self.collectives: list[Collective] = []
        self.doubts: list[str] = []
        """Reasons why the list may be short or wrong."""
        self.notes: list[str] = []
        self._held: dict[Op, int] = {}
        self._open: set[Op] = set()
        self._levels: dict[Op, int] = {}
        """How deep loops, branches and calls nest in an operation, itself included."""
        self._loop_numbers = loop_numbers
        self._exchanges: dict[tuple[Op, tuple[str, ...]], Exchange] = {}
        """Each is read once, however often its function is called."""
        self._axes_of = cache(_axes_of)
        self._location = cache(partial(_read_location, module.tree.aliases))
        self.entries = _entries(module)
        self.size = sum(self._count(op, 0) for op in (*module.loose, *self.entries))
        self._sent = {channel(op.text) for op in self._held if kind_of(op) == "send"}
        """The channels of all sends. A send and its recv are one transfer."""

    def run(self) -> None:
        self._visit(Scope(self.module, Region([], self.module.loose)), Context())
        for entry in self.entries:
            shardings = partial(self.module.argument_sharding, entry)
            for region in entry.regions:  # In damaged text, a function may have several.
                self._visit(Scope(self.module, region, argument_sharding=shardings), Context())

    def unreached(self) -> list[str]:
        """The functions that hold a collective, and that no entry calls."""
        left = {name: op for name, op in self.module.functions.items() if op not in self._held}
        return [name for name, op in left.items() if any(map(kind_of, descend([op])))]

    def _count(self, op: Op, depth: int) -> int:
        """How many collectives `op` holds, calls written out. `depth` operations, functions aside, lie around it."""
        if op in self._held:
            return self._held[op]
        step = 0 if op.kind == "func" else 1
        with self.module.reading(op):
            inner = op.children + self._called(op)
            if op in self._open:
                raise ShardlensError("it calls itself")
            if depth > MAX_NESTING + 1 or len(self._open) > 3 * MAX_NESTING:
                raise ShardlensError(_TOO_DEEP)
            self._open.add(op)
            held = levels = 0
            for child in filter(_may_hold, inner):
                held += self._count(child, depth + step)
                levels = max(levels, self._levels[child])
            self._open.discard(op)
            if held or levels or op.kind in _CONTROL:  # A mere combiner is no level.
                levels += step
            if levels > MAX_NESTING:
                raise ShardlensError(_TOO_DEEP)
        self._levels[op] = levels
        self._held[op] = min(held + 1 if kind_of(op) else held, MAX_COLLECTIVES + 1)
        return self._held[op]

    def _called(self, op: Op) -> list[Op]:
        found = []
        for name in self.module.callees(op):
            if (function := self.module.functions.get(name)) and function.regions:
                found.append(function)
            else:
                call = f"Line {self.module.line(op)} calls @{name[:60]}"
                self.doubts.append(f"{call}, whose body is not in the text and may hold collectives.")
        return found

    def _visit(self, scope: Scope, context: Context) -> None:
        for op in scope.region.ops:
            if not self._held.get(op):
                continue
            with self.module.reading(op):
                here = self._located(op, context)
                if kind := kind_of(op):
                    self._add(op, kind, scope, here)
                for inner, inside in self._entered(op, scope, here):
                    self._visit(inner, inside)

    def _located(self, op: Op, context: Context) -> Context:
        if self.module.is_cut(op):
            return context
        source, name = self._location(split_location(op.text)[1])
        if "transpose(jvp" in name:
            context = context._replace(backward=True, gradient=True)
        elif context.backward is None and name.startswith(_ENTRY_NAMES):
            context = context._replace(backward=False)
        gradient = context.gradient and "rematted_computation" not in name
        primitive = name.partition("[")[0].rpartition("/")[2]
        return context._replace(source=source or context.source, gradient=gradient, primitive=primitive)

    def _entered(self, op: Op, scope: Scope, context: Context) -> Iterator[tuple[Scope, Context]]:
        """The regions and the functions that `op` runs."""
        module = self.module
        if op.kind == "while" and len(op.regions) == 2:
            condition, body = enter_loop(op, scope)
            count = count_iterations(op, scope, body)
            loop = EnclosingLoop(f"while.{next(self._loop_numbers)}", count)
            context = context._replace(loops=(*context.loops, loop))
            yield condition, context.times(None if count is None else count + 1)
            yield body, context.times(count)
        elif op.kind in ("case", "if"):
            # As in lax.switch, the branch for False is number 0.
            numbers = (1, 0) if op.kind == "if" else range(len(op.regions))
            name = f"{op.kind}.{module.line(op)}" + (f", in {context.branch}" if context.branch else "")
            for number, region in zip(numbers, op.regions, strict=False):
                yield Scope(module, region, scope), context._replace(branch=f"branch {number} of {name}")
        elif op.kind in _RUN_ONCE and op.regions:
            text = module.text(op)
            ins = bracketed(text, "in_shardings")
            first = module.sharding(ins + bracketed(text, "out_shardings"))
            manual = (*context.manual, *map(axis_name, axis_refs(bracketed(text, "manual_axes"))))
            inner = Scope(module, op.regions[0], scope, scope.passed(op), partial(module.sharding, ins))
            yield inner, context._replace(manual=manual, mesh=first.mesh if first else context.mesh)
        else:
            # A combiner, a comparator or a custom call's helper runs as often as the operation sees fit.
            for region in op.regions:
                yield Scope(module, region, scope), context.times(None)
            for callee in self._called(op):
                yield scope.enter(op, callee), context.times(None) if op.kind == "custom_call" else context

    def _add(self, op: Op, kind: str, scope: Scope, context: Context) -> None:
        line = self.module.line(op)
        if kind == "recv" and channel(op.text) in self._sent:
            return
        try:
            if op in self.module.tree.unclosed:
                raise ShardlensError("the text ends inside it")
            key = op, context.manual
            exchange = self._exchanges[key] = self._exchanges.get(key) or read_exchange(op, kind, scope, context.manual)
        except ShardlensError:
            if not self.module.is_cut(op):
                raise
            self.doubts.append(f"The {kind} on line {line} is cut off, and is left out.")
            return
        if why := exchange.contradiction:
            self.doubts.append(f"The {kind} on line {line} contradicts itself, so its bytes may be wrong: {why}.")
        if exchange.doubt:
            self.notes.append(f"The groups of the {kind} on text line {line} are unknown: {exchange.doubt}.")
        self.notes += _upper_bounds(op, kind, context)
        mesh = exchange.mesh or context.mesh or next((m for m in self.module.meshes.values() if m.axes), None)
        axes = exchange.axes
        if axes is None and mesh and exchange.groups is not None:
            axes = self._axes_of(mesh, exchange.groups, kind in PAIRWISE)
        from_jax = of_primitive(context.primitive).role == "collective" and not op.name.startswith("sdy.")
        cause = Cause("written", context.primitive, context.gradient) if from_jax else None
        operands = tuple(
            Operand(str(t), t.bytes, context.source, context.backward, cause=cause) for t in exchange.operands
        )
        self.collectives.append(
            Collective(
                kind,
                exchange.groups,
                total(operand.bytes for operand in operands),
                total(result.bytes for result in exchange.results),
                count=context.runs,
                axes=axes,
                source=context.source,
                backward=context.backward,
                operands=operands,
                reason=f"The module itself asks for it, with {op.name}.",
                result_types=tuple(map(str, exchange.results)),
                loops=context.loops,
                branch=context.branch,
                name=next((name for name, _ in op.result_names()), op.name).removeprefix("%"),
                text_line=line,
                mesh=mesh if mesh and mesh.device_ids is None else None,
            )
        )


def _entries(module: MlirModule) -> list[Op]:
    """`@main`, or else every function that no other calls."""
    functions = module.functions
    if "main" in functions:
        return [functions["main"]]
    called = {name for op in descend([*module.loose, *functions.values()]) for name in module.callees(op)}
    return [op for name, op in functions.items() if name not in called] or [*functions.values()][:1]


def _upper_bounds(op: Op, kind: str, context: Context) -> Iterator[str]:
    """Notes on why a collective may send less than its types say."""
    if kind == "ragged-all-to-all":
        yield "A ragged all-to-all's sizes are only known at run time; its bytes are upper bounds."
    if context.mesh and not op.name.startswith("sdy.") and "sdy.sharding" not in op.text:
        sizes = zip(context.mesh.axes, context.mesh.sizes, strict=True)
        if free := [axis for axis, size in sizes if size > 1 and axis not in context.manual]:
            yield f"Where {', '.join(free)} is not manual, sizes are upper bounds: arrays may be split further."


def _axes_of(mesh: Mesh, groups: Groups, pairs: bool) -> tuple[str, ...] | None:
    places = {mesh.device_id(position): position for position in range(mesh.size)}
    return mesh.axes_of(tuple(tuple(places.get(device, -1) for device in group) for group in groups), pairs=pairs)


def _read_location(aliases: Mapping[str, str], location: str) -> tuple[Source | None, str]:
    """The innermost frame outside libraries in a `loc(...)`, and a name such as "jit(step)/transpose(jvp())/psum"."""
    name, seen = "", set()
    stack = _LOCATION_PART.findall(location)[::-1]  # A callee is written before its caller.
    while stack:
        string, line, alias = stack.pop()
        text = unquote(string)
        if alias and alias not in seen:
            seen.add(alias)
            stack += _LOCATION_PART.findall(aliases.get(alias, ""))[::-1]
        elif line and int(line) and not is_library(text):
            return Source(text, int(line)), name
        elif not line and not text.endswith(":"):  # "psum:" only gives the operation's type.
            name = name or text
    return None, name


def _may_hold(op: Op) -> bool:
    return bool(op.regions) or op.kind in ("call", "custom_call", "composite", "async_start") or bool(kind_of(op))
