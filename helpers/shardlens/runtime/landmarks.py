"""Operations of a jaxpr that cause traffic, but whose lines the compiler may drop."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import jax

from shardlens.model.flow import ANY_SIZE, Landmark
from shardlens.model.source import Source, is_library

_RESHARDS = ("reshard", "sharding_constraint")
_COLLECTIVES = ("psum", "pmax", "pmin", "all_gather", "reduce_scatter", "unreduced_psum", "unreduced_reduce_scatter")
_SAME_SHAPE = ("dot_general", "conv_general", "sort", "cum", "fft", "rev", "scatter", "dynamic_update", *_COLLECTIVES)
"""Their result may have their operand's shape, although they do not work element by element."""
_CALLS = ("jit", "shard_map", "checkpoint", "remat", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call")
_MOST_LINES = 8


class _Step(NamedTuple):
    """An equation, with what is known of the variables around it."""

    equation: Any
    caller: "_Step | None"
    made: "dict[Any, _Step | str]"
    """The step that makes each variable, or the name of the argument that it is."""
    following: Sequence[Any] = ()
    """The next few equations."""

    @property
    def source(self) -> Source | None:
        traceback = self.equation.source_info.traceback
        for frame in traceback.frames if traceback else ():
            if not is_library(frame.file_name):
                return Source(frame.file_name, frame.line_num)
        return self.caller.source if self.caller else None

    def is_part_of(self, function: str) -> bool:
        """Whether the user called a library function of this name, which led to the equation."""
        traceback = self.equation.source_info.traceback
        frames = takewhile(lambda frame: is_library(frame.file_name), traceback.frames if traceback else ())
        return any(frame.function_name == function for frame in frames)

    @property
    def path(self) -> str:
        return f"{self.caller.path if self.caller else ''}/{self.equation.source_info.name_stack}"

    def maker(self, variable: Any) -> "_Step | str | None":
        return None if hasattr(variable, "val") else self.made.get(variable)


def find_landmarks(jaxpr: Any, sizes: Collection[int]) -> tuple[Landmark, ...]:
    """Those whose result has one of `sizes` elements on a device, in program order."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    arguments: dict[Any, _Step | str] = dict(zip(jaxpr.invars, jaxpr.debug_info.arg_names or (), strict=False))
    return tuple(landmark for step in _steps(jaxpr, None, arguments) for landmark in _landmarks(step, sizes))


def _steps(jaxpr: Any, caller: _Step | None, made: dict[Any, _Step | str]) -> Iterator[_Step]:
    equations = jaxpr.eqns
    for after, equation in enumerate(equations, 1):
        step = _Step(equation, caller, made, equations[after : after + _MOST_LINES])
        yield step
        made.update(dict.fromkeys(equation.outvars, step))
        for value in equation.params.values() if equation.primitive.name != "pallas_call" else ():
            for inner in value if equation.primitive.name == "cond" and isinstance(value, tuple) else (value,):
                if not hasattr(inner, "eqns"):
                    continue
                body: Any = getattr(inner, "jaxpr", inner)
                calls = equation.primitive.name in _CALLS
                given = zip(body.invars, map(step.maker, equation.invars), strict=False) if calls else ()
                inside = {variable: maker for variable, maker in given if maker}
                yield from _steps(body, step, inside)
                returned = _Step(equation, caller, inside).maker
                results = zip(equation.outvars, map(returned, body.outvars), strict=False) if calls else ()
                made.update((variable, maker) for variable, maker in results if maker)


def _entries(spec: Any) -> list[tuple]:
    """The mesh axes on each dimension."""
    parts = getattr(spec, "partitions", None) or getattr(spec, "_partitions", ())
    return [part if isinstance(part, tuple) else () if part is None else (part,) for part in parts]


def _landmarks(step: _Step, sizes: Collection[int]) -> Iterator[Landmark]:
    equation = step.equation
    name = equation.primitive.name
    if name == "shard_map":
        yield from _entrances(step, sizes)
    if name.startswith("cum") and ANY_SIZE in sizes:
        yield Landmark(name, step.source, "transpose(" in step.path, ANY_SIZE)
    if name == "reshape":
        yield from _reshapes(step, sizes)
    if name not in _RESHARDS and not name.startswith(_COLLECTIVES):
        return
    for operand, result in zip(equation.invars, equation.outvars, strict=False):
        before, after = operand.aval, result.aval
        sharding = equation.params["sharding"] if name == "sharding_constraint" else getattr(after, "sharding", None)
        if not isinstance(sharding, jax.NamedSharding):
            continue
        entries = _entries(sharding.spec)
        pieces = [math.prod(sharding.mesh.shape.get(axis, 1) for axis in entry) for entry in entries]
        split = [n for n, length in zip(pieces, after.shape, strict=False) if length % n == 0]
        size = math.prod(after.shape) // math.prod(split)
        if size not in sizes:
            continue
        axes, summed = None, frozenset[str]()
        if name == "reshard":
            summed = before.sharding.spec.unreduced - sharding.spec.unreduced
            old = _entries(before.sharding.spec)
            moved = [axis for was, now in zip(old, entries, strict=False) if was != now[: len(was)] for axis in was]
            # jax.sharding.auto_axes reshards too, but only to hand the array over as it is.
            axes = tuple(str(axis) for axis in (*moved, *summed) if axis in sharding.mesh.explicit_axes)
        made_at, argument = _history(step, operand)
        path = step.path
        yield Landmark(
            "pmean" if step.is_part_of("pmean") and "transpose(" not in path else name,
            step.source,
            "transpose(" in path,
            size,
            made_at,
            argument,
            axes,
            unreduced=bool(summed),
            uneven=len(split) < len(pieces),
            recomputed="rematted_computation" in path,
            split_over=tuple(str(axis) for entry in entries for axis in entry if axis in sharding.mesh.shape),
        )


def _reshapes(step: _Step, sizes: Collection[int]) -> Iterator[Landmark]:
    """A reshape that merges or splits dimensions may be left with any part of its array."""
    operand, result = step.equation.invars[0], step.equation.outvars[0]
    if [n for n in operand.aval.shape if n > 1] == [n for n in result.aval.shape if n > 1]:
        return
    if parts := [size for size in sizes if size > 0 and result.aval.size % size == 0]:
        whole = Landmark("reshape", step.source, "transpose(" in step.path, 0, *_history(step, operand))
        shapes, used_at = (operand.aval.shape, result.aval.shape), tuple(_future(step, result))
        yield from (dataclasses.replace(whole, size=size, shapes=shapes, used_at=used_at) for size in parts)


def _future(step: _Step, variable: Any) -> Iterator[Source]:
    for equation in step.following:
        if any(operand is variable for operand in equation.invars) and len(equation.outvars) == 1:
            shape, variable = variable.aval.shape, equation.outvars[0]
            if getattr(variable.aval, "shape", None) != shape or equation.primitive.name.startswith(_SAME_SHAPE):
                return
            yield from filter(None, [step._replace(equation=equation).source])


def _entrances(step: _Step, sizes: Collection[int]) -> Iterator[Landmark]:
    """A shard_map reshards its arguments to fit its `in_specs`. The first line of its body stands for it."""
    body = step.equation.params["jaxpr"]
    for operand, block in zip(step.equation.invars, body.invars, strict=False):
        size = getattr(block.aval, "size", None)
        if size is not None and size in sizes:
            first = _Step(body.eqns[0], step, {}) if body.eqns else step
            yield Landmark("shard_map", first.source, "transpose(" in step.path, size, *_history(step, operand))


def _history(step: _Step, variable: Any) -> tuple[tuple[Source, ...], str | None]:
    lines: list[Source] = []
    for _ in range(_MOST_LINES):
        maker = step.maker(variable)
        if not isinstance(maker, _Step):
            return tuple(lines), maker
        step, equation = maker, maker.equation
        lines += filter(None, [step.source])
        size = getattr(variable.aval, "size", None)
        alike = [v for v in equation.invars if getattr(v.aval, "size", None) == size]
        if not alike or equation.primitive.name.startswith(_SAME_SHAPE):
            break
        variable = alike[0]
    return tuple(lines), None
