"""Trace a jaxpr again, through its calls, loops, branches and shard_maps, and show each operation to a subclass."""

import math
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, partialmethod, wraps
from types import FunctionType
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np

from shardlens.model.source import Source, is_library
from shardlens.runtime.compat.stages import _equations
from shardlens.runtime.compat.versions import private_api

LOOP = -1
"""Stands in a path where a loop's iteration belongs."""
SCOPE = "watched_"
"""Each operation is traced in a named scope of this, followed by its path."""

_CALLS = ("jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call")
_PRINTS = ("debug_print", "debug_callback", "inspect_sharding")
_OF_PMAP = ("squeeze", "broadcast_in_dim")
_FOREVER = np.iinfo(np.int32).max


@dataclass(frozen=True)
class ReplayPoint:
    """Where a replay is."""

    path: tuple[int, ...] = ()
    """Tells each operation from all others. With the iterations filled in, paths sort in the order of the run."""
    counters: tuple[Any, ...] = ()
    """The iteration of each loop around it, as a tracer."""
    lengths: tuple[int | None, ...] = ()
    """Of those loops. That of a `while_loop` is None."""
    source: Source | None = None
    backward: bool = False
    unused: bool = False
    checks_vma: bool = True
    shown: bool = True
    seen: ChainMap[int, Any] = field(default_factory=ChainMap)
    """For the subclass's notes on tracers, by id. A note lasts to the end of the body that it was made in."""

    @property
    def scope(self) -> str:
        return SCOPE + "_".join(str(part) for part in self.path if part != LOOP)

    def times_shown(self, keep: int) -> int:
        """At most, with `keep` iterations at each end of every loop, and a while's last test."""
        return math.prod(2 * keep + 1 if length is None else min(length, 2 * keep) for length in self.lengths)

    def inside(self, *parts: int, **changes: Any) -> "ReplayPoint":
        return replace(self, path=(*self.path, *parts), seen=self.seen.new_child(), **changes)


class Replay(ABC):
    """A jaxpr with its arguments, which can be traced again any number of times."""

    @private_api
    def __init__(self, jaxpr: Any, arrays: list[Any]) -> None:
        from jax._src.interpreters.partial_eval import dce_jaxpr

        # As arguments, the arrays that a plain function closes over keep their shardings, as they do when it is called.
        self._jaxpr, self.args = jaxpr, (list(jaxpr.consts), arrays)
        left, _ = dce_jaxpr(getattr(jaxpr, "jaxpr", jaxpr), [True] * len(jaxpr.out_avals))
        self._used = {variable for equation in _equations(left) for variable in equation.outvars}
        self.keep: int | None = None
        """Of each loop, the first `keep` iterations and the last `keep` are shown; with None, all of them."""

    def jitted(self, *, shown: bool = True) -> Any:
        """A new replay, as a jitted function of `self.args`."""

        def replay(constants: list[Any], arrays: list[Any]) -> list[Any]:
            return self.run(self._jaxpr, arrays, ReplayPoint(shown=shown), constants)

        return jax.jit(replay, keep_unused=True)

    @abstractmethod
    def look(self, at: ReplayPoint, value: Any, slot: int) -> Any:
        """Called where each operand and result is in scope. What it returns is passed to `visit`."""

    @abstractmethod
    def visit(self, at: ReplayPoint, name: str, params: dict[str, Any], operands: list, results: list) -> None:
        """Called after each operation."""

    @abstractmethod
    def counted(self, iterations: Any, repeatable: bool) -> None:
        """Called after a `while_loop`."""

    @private_api
    def run(self, jaxpr: Any, args: Sequence[Any], at: ReplayPoint, constants: Sequence[Any] = ()) -> list[Any]:
        """Trace `jaxpr` on these arguments. `constants` take the place of its own."""
        from jax._src.interpreters.partial_eval import has_effects
        from jax.extend import core

        body = getattr(jaxpr, "jaxpr", jaxpr)
        constants = constants or getattr(jaxpr, "consts", ())
        known = dict(zip((*body.constvars, *body.invars), (*constants, *args), strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, core.Literal) else known[atom] for atom in atoms]

        for number, equation in enumerate(body.eqns):
            source, of_pmap = _user_line(equation)
            backward = at.backward or "transpose(" in str(equation.source_info.name_stack)
            unused = at.unused or (self._used.isdisjoint(equation.outvars) and not has_effects(equation))
            here = replace(at, path=(*at.path, number), source=source or at.source, backward=backward, unused=unused)
            with equation.ctx.manager, jax.named_scope(here.scope):
                results = self._equation(equation, read(equation.invars), here, of_pmap)
            known.update(zip(equation.outvars, results, strict=True))
        return read(body.outvars)

    def _equation(self, equation: Any, args: list[Any], at: ReplayPoint, of_pmap: bool) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        if name in _PRINTS:  # The plain call prints.
            return []
        if name in _CALLS:
            return self._call(params, args, at)
        if name == "shard_map":
            return self._shard_map(params, args, at)
        if name == "scan":
            return self._scan(params, args, at)
        if name == "while":
            return self._while(params, args, at, repeatable=not any(isinstance(arg, jax.Ref) for arg in args))
        if name == "cond" and not params.get("branches_platforms"):
            branches = [partial(self.run, each, args[1:], at.inside(n)) for n, each in enumerate(params["branches"])]
            return jax.lax.switch(args[0], branches)
        bind = partial(equation.primitive.bind, **equation.primitive.get_bind_params(params))
        if of_pmap:
            at, name = replace(at, shown=at.shown and name == "squeeze"), "pmap"
        return self._step(at, name, params, bind, args)

    def _step(self, at: ReplayPoint, name: str, params: dict[str, Any], bind: Callable, args: list[Any]) -> list[Any]:
        made = bind(*args)
        made = list(made) if isinstance(made, list | tuple) else [made]
        if at.shown:
            looks = [self.look(at, value, slot) for slot, value in enumerate([*args, *made])]
            self.visit(at, name, params, looks[: len(args)], looks[len(args) :])
        return made

    def _call(self, params: dict[str, Any], args: list[Any], at: ReplayPoint) -> list[Any]:
        def placed(values: list[Any], shardings: Sequence[Any], side: int) -> list[Any]:
            for n, sharding in enumerate(shardings):
                if isinstance(sharding, jax.sharding.Sharding):
                    here, move = replace(at, path=(*at.path, side, n)), jax.jit(lambda x: x, out_shardings=sharding)
                    with jax.named_scope(here.scope):
                        (values[n],) = self._step(here, "jit", {}, move, [values[n]])
            return values

        if params.get("differentiated") and params.get("prevent_cse"):  # Or what is recomputed would be merged away.
            args = [arg if isinstance(arg, jax.Ref) else jax.lax.optimization_barrier(arg) for arg in args]
        args = placed(args, params.get("in_shardings", ()), 0)
        results = self.run(params.get("jaxpr") or params["call_jaxpr"], args, replace(at, path=(*at.path, 1)))
        return placed(results, params.get("out_shardings", ()), 2)

    def _shard_map(self, params: dict[str, Any], args: list[Any], at: ReplayPoint) -> Sequence[Any]:
        """Each argument's way in, and each result's way out, is a step. Under pmap, the way in is a squeeze."""
        name = "pmap" if any(_user_line(equation)[1] for equation in params["jaxpr"].eqns) else "shard_map"
        if (info := params["jaxpr"].debug_info).func_filename and info.func_name != "<lambda>" and not at.source:
            at = replace(
                at, source=None if is_library(info.func_filename) else Source(info.func_filename, info.func_lineno)
            )
        inner = at.inside(1, checks_vma=params["check_vma"])

        def looks(where: ReplayPoint, values: Sequence[Any], side: int) -> list[Any]:
            where = replace(where, path=(*at.path, side))
            return [self.look(where, value, slot) for slot, value in enumerate(values) if at.shown]

        def body(*blocks: Any) -> tuple[Any, ...]:
            crossings[0].append(looks(inner, blocks, 1))
            results = self.run(params["jaxpr"], blocks, inner)
            crossings[1].append(looks(inner, results, 2))
            return tuple(results)

        crossings: list[list[Any]] = [[looks(at, args, 0)], []]
        options = {key: params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
        results = jax.shard_map(body, axis_names=params["newly_manual_axes"], **options)(*args)
        crossings[1].append(looks(at, results, 3))
        for side, (operands, made) in list(enumerate(crossings))[name == "pmap" :]:
            for n, (operand, result) in enumerate(zip(operands, made, strict=True)):
                way = {} if side else {"entered": at.scope, "spec": params["in_specs"][n]}
                self.visit(replace(at, path=(*at.path, 2 * side, n)), name, way, [operand], [result])
        return results

    def _iteration(self, body: Callable[[ReplayPoint], Any], at: ReplayPoint, i: Any, count: Any) -> Any:
        length = count if isinstance(count, int) else None
        inner = at.inside(LOOP, counters=(*at.counters, i), lengths=(*at.lengths, length))
        if not at.shown or self.keep is None or (length is not None and length <= 2 * self.keep):
            return body(inner)
        kept = (i < self.keep) | (i >= count - self.keep)
        return jax.lax.cond(kept, lambda: body(inner), lambda: body(replace(inner, shown=False)))

    def _scan(self, params: dict[str, Any], args: list[Any], at: ReplayPoint) -> list[Any]:
        if "ft_in" in params:
            constants, first, xs = map(list, params["ft_in"].update(args).unpack())
        else:
            one, two = params["num_consts"], params["num_consts"] + params["num_carry"]
            constants, first, xs = args[:one], args[one:two], args[two:]

        def body(state: tuple[Any, list[Any]], x: list[Any]) -> tuple[tuple[Any, list[Any]], list[Any]]:
            i, carry = state
            once = partial(self.run, params["jaxpr"], [*constants, *carry, *x])
            made = self._iteration(once, at, i, int(params["length"]))
            return (i + 1, made[: len(carry)]), made[len(carry) :]

        (_, last), ys = jax.lax.scan(body, (np.int32(0), first), xs, length=params["length"], reverse=params["reverse"])
        return [*last, *ys]

    def _while(self, params: dict[str, Any], args: list[Any], at: ReplayPoint, *, repeatable: bool) -> list[Any]:
        """To know which iterations are the last, the loop first runs unseen. One that may write to a Ref cannot."""
        one, two = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def test(carry: list[Any], at: ReplayPoint) -> Any:
            return self.run(params["cond_jaxpr"], [*args[:one], *carry], at.inside(0))[0]

        def once(carry: list[Any], at: ReplayPoint) -> tuple[Any, list[Any]]:
            def advance() -> list[Any]:
                made = self.run(params["body_jaxpr"], [*args[one:two], *carry], at.inside(1))
                if not jnp.ndim(goes_on):
                    return made
                # Under vmap, the items that have finished keep their values.
                masks = (jnp.expand_dims(goes_on, range(goes_on.ndim, new.ndim)) for new in made)
                return list(map(jnp.where, masks, made, carry))

            goes_on = test(carry, at)
            return jnp.any(goes_on), jax.lax.cond(jnp.any(goes_on), advance, lambda: carry)

        def loop(at: ReplayPoint, count: Any) -> tuple[Any, Any, list[Any]]:
            def body(state: tuple[Any, Any, list[Any]]) -> tuple[Any, Any, list[Any]]:
                return state[0] + 1, *self._iteration(partial(once, state[2]), at, state[0], count)

            start = jnp.any(test(args[two:], replace(at, shown=False))) | True  # It has the test's type.
            return jax.lax.while_loop(lambda state: state[1], body, (np.int32(0), start, args[two:]))

        counts = at.shown and self.keep is not None and repeatable
        tests, _, last = loop(at, loop(replace(at, shown=False), None)[0] - 1 if counts else np.int32(_FOREVER))
        if at.shown:
            self.counted(tests - 1, repeatable)
        return last


def _user_line(equation: Any) -> tuple[Source | None, bool]:
    """The innermost line of the user's within the equation's function, and whether `pmap` itself made the equation."""
    from jax._src import source_info_util

    traceback, of_pmap = equation.source_info.traceback, False
    for code, lasti in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        if not is_library(code.co_filename):
            return Source(code.co_filename, source_info_util.raw_frame_to_frame(code, lasti).start_line), of_pmap
        of_pmap = of_pmap or (code.co_filename.endswith("pmap.py") and equation.primitive.name in _OF_PMAP)
    return None, of_pmap


@contextmanager
def lines_of_custom_rules() -> Iterator[None]:
    """In this block, what a user's derivative rule traces has the rule's lines. JAX would give it that of the call."""
    from jax._src import source_info_util

    def with_own_lines(rule: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(rule)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            state = source_info_util._source_info_context
            with patch.object(state, "context", source_info_util.SourceInfo(None, state.context.name_stack)):
                return rule(*args, **kwargs)

        return wrapper

    def is_users(rule: Any) -> bool:
        return isinstance(rule, FunctionType) and not is_library(rule.__code__.co_filename)

    def call_twin(function: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        twin = object.__new__(type(function))
        for name, rule in vars(function).items():
            vars(twin)[name] = with_own_lines(rule) if name in ("fwd", "bwd", "jvp") and is_users(rule) else rule
        return call(twin, *args, **kwargs)

    with ExitStack() as patches:
        for kind in (jax.custom_jvp, jax.custom_vjp):
            patches.enter_context(patch.object(kind, "__call__", partialmethod(call_twin, kind.__call__)))
        yield


@private_api
def permutes_in_mesh_order() -> bool:
    """Whether a `ppermute` over several axes numbers the devices in the mesh's order, and not in that of its names."""
    return "jax_raise_on_ppermute_sort_diff" not in jax.config.values
