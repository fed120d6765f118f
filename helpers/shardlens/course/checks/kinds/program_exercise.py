"""An exercise whose answer is a function, judged by its values, its output's sharding and its traffic."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardlens.api import inspection
from shardlens.api.show import show
from shardlens.api.watching import WatchedRun, watch
from shardlens.course.checks import traffic_budget
from shardlens.course.checks.collective_names import sort_of
from shardlens.course.checks.inputs import Input, draw_arguments
from shardlens.course.checks.jaxpr_graph import JaxprGraph
from shardlens.course.checks.kinds.exercise import Exercise
from shardlens.course.checks.meshes import make_mesh, no_mesh
from shardlens.course.checks.placements import layout_difference, spell_spec
from shardlens.course.checks.primitives import operations_in
from shardlens.course.checks.structure import Loop, require_by_hand, require_split, require_used
from shardlens.course.checks.value_comparison import require_values, to_host
from shardlens.course.checks.verdicts import Mistake
from shardlens.model.errors import ShardlensError
from shardlens.model.known_errors import recognise
from shardlens.model.report.program import Collective
from shardlens.model.units import plural
from shardlens.runtime.compat.retracing import retraced
from shardlens.runtime.observe.host_values import named_leaves


@dataclass(frozen=True)
class Scale:
    """A second budget, at a size that is compiled and never run."""

    inputs: tuple[Any, ...]
    budget: int


@dataclass(eq=False, repr=False, kw_only=True)
class Program(Exercise):
    """The check jits the answer, unless it is jitted or pmapped already, and runs it under its own mesh."""

    inputs: tuple[Any, ...]
    """For each argument, an `Input` or a pytree of them."""
    reference: Callable[..., Any] | None = None
    """The right result, from the arguments as NumPy arrays."""
    verify: Callable[..., None] | None = None
    """Where many results are right: takes the result and the NumPy arguments, and raises Mistake."""
    output: Any = None
    """The result's PartitionSpec, or a pytree of them. None accepts any."""
    budget: int | None = None
    """Bytes that one device may send in one call."""
    kinds: Sequence[str] | None = None
    """The only collectives allowed, each "kind" or "kind@axes"."""
    at_most: Mapping[str, int] = field(default_factory=dict)
    """Executions in one call of each "kind" or "kind@axes"."""
    uses: Sequence[str] = ()
    """Operations that the answer must call, such as "ppermute", on the way from its arguments to its result."""
    loop: Loop | None = None
    by_hand: bool = False
    """Whether all but elementwise work must be inside a `shard_map`."""
    bans: Sequence[str] = ()
    structure: Callable[[JaxprGraph], None] | None = None
    """Takes the graph of the jaxpr, and raises Mistake."""
    at_scale: Scale | None = None
    audit: Callable[[Any], None] | None = None
    """Takes the Report, and raises Mistake."""
    harness: Callable[[Any], Any] | None = None
    """Makes the function to check from an answer that is only a part of it, such as a body or its specs."""
    draws: int = 2
    tolerance: float = 1e-4

    def watch(self) -> WatchedRun:
        """Step through the answer that was last checked, as `sl.watch` does, on the inputs where it went wrong."""
        if self._checked is None:
            raise ShardlensError(f'There is no answer to watch yet. First run sl.exercise("{self.id}").check(answer).')
        answer, seed = self._checked
        with self._own_mesh() as mesh:
            function = answer if self.harness is None else self.harness(answer)
            if callable(function) and not hasattr(function, "lower"):
                function = jax.jit(function)
            return watch(function, *draw_arguments(self.inputs, mesh, seed)[1])

    def check_traffic(self, answer: Any, target: str | None = None) -> str:
        """Hold the answer to its budgets under the compiler for `target`, running nothing. Raises Mistake."""
        with self._own_mesh() as mesh:
            function = self._function(answer)
            arguments = draw_arguments(self.inputs, mesh, 0)[1]
            return self._traffic(function, arguments, mesh, target, lenient=target is not None)

    def _judge(self, answer: Any) -> str:
        with self._own_mesh() as mesh:
            function = self._function(answer)
            arguments = draw_arguments(self.inputs, mesh, 0)[1]
            jaxpr = jax.make_jaxpr(function)(*arguments)
            result = self._require_values(function, mesh)
            self._require_dtypes(result, arguments)
            if mesh is not None and self.output is not None:
                self._require_output(result, mesh)
            self._require_structure(jaxpr)
            widened = _has_bfloat16(jaxpr) and _has_bfloat16(self._solution_jaxpr(arguments))
            sends = self._traffic(function, arguments, mesh, None, lenient=widened)
        placed = "" if self.output is None else ", and so is the result's sharding"
        return f"The values are right on {plural(self.draws, 'random draw')}{placed}. {sends}".strip()

    def _advice(self, error: BaseException, answer: Any) -> str:
        if (known := recognise(error)) and known.advice:
            return ""
        if isinstance(error, jax.errors.JAXTypeError) or "set_mesh" in str(error):
            sets = "" if self.mode == "pmap" else "sets the mesh and "
            return f"The check {sets}runs your function under `jax.jit`, where arrays have no values yet."
        if self.mode != "pmap" and any(f"unbound axis name: {axis}." in str(error) for axis in self.mesh):
            if "shard_map" in self.bans:
                return (
                    "Under plain `jit` there are no blocks to combine. Your function sees the whole array, so a sum or "
                    "a mean in it already covers every device. Delete the collective."
                )
            return "A collective needs a `shard_map` around it. Under plain `jit` there are no blocks to combine."
        if self.mode == "pmap" and "unbound axis name" in str(error):
            return "A collective needs a `pmap` around it, whose `axis_name` is the name that the collective is given."
        if self.mode == "pmap" and re.search("squeeze out|inconsistent sizes|not evenly divisible", str(error)):
            return (
                "Each argument that `pmap` splits needs a leading axis with one item for each device. Reshape it, or "
                "give it `None` in `in_axes` if every device needs all of it."
            )
        if isinstance(error, TypeError) and "positional argument" in str(error) and self.harness is None:
            return f"The check calls your function with {plural(len(self.inputs), 'argument')}."
        # Some versions of JAX answer an unknown axis name with a bare AssertionError.
        if self.mode != "pmap" and (
            "axis name" in str(error) or (isinstance(error, AssertionError) and not error.args)
        ):
            axes = ", ".join(f"`{axis}`" for axis in self.mesh)
            return f"Are the axis names right? The check's mesh has only {axes}."
        return ""

    @contextmanager
    def _own_mesh(self) -> Iterator[Mesh | None]:
        mesh = None if self.mode == "pmap" else make_mesh(self.mesh, self.mode)
        with jax.set_mesh(mesh):
            yield mesh

    def _function(self, answer: Any) -> Any:
        if not callable(answer) and (self.harness is None or callable(self.solution)):
            raise Mistake(f"The answer should be a function, not {sort_of(answer)}. Pass it without calling it.")
        function = answer if self.harness is None else self.harness(answer)
        if hasattr(function, "lower"):
            return function

        def your_answer(*arguments: Any) -> Any:
            return function(*arguments)

        return jax.jit(retraced(your_answer))

    def _solution_jaxpr(self, arguments: Any) -> Any:
        return jax.make_jaxpr(self._function(self.solution))(*arguments)

    def _require_values(self, function: Any, mesh: Mesh | None) -> Any:
        draws = [draw_arguments(self.inputs, mesh, seed) for seed in range(self.draws)]
        # One at a time: CPU devices that share few cores can starve each other if programs overlap.
        results = [jax.block_until_ready(function(*placed)) for _, placed in draws]
        with no_mesh():
            for number, ((values, _), result) in enumerate(zip(draws, results, strict=True)):
                try:
                    if self.reference is not None:
                        require_values(result, self.reference(*values), self.tolerance, values)
                    if self.verify is not None:
                        self.verify(result, *values)
                except Mistake as mistake:
                    told = f"{mistake}\n{self._clue(draws, results, number)}".strip()
                    raise Mistake(told, mistake.show, draw=number) from None
        return results[0]

    def _clue(self, draws: list[Any], results: list[Any], failed: int) -> str:
        """What the draws tell together, when the one numbered `failed` is the first that is wrong."""
        for known in (wrong for wrong in self.wrong if wrong.advice):
            with self._own_mesh():
                theirs = jax.tree.map(to_host, self._function(known.answer)(*draws[failed][1]))
            with suppress(Mistake):
                require_values(results[failed], theirs, self.tolerance)
                return known.advice
        first, last = ([to_host(leaf) for leaf in jax.tree.leaves(each)] for each in (results[0], results[-1]))
        if len(results) > 1 and self.inputs and first and all(map(np.array_equal, first, last)):
            return "It is the same on every draw, as if it ignores its inputs."
        if failed and all(each.draw is None for each in jax.tree.leaves(self.inputs)):
            return "It was right on a draw of whole numbers. Does it round, or cast to a narrower dtype?"
        return ""

    def _require_dtypes(self, result: Any, arguments: Any) -> None:
        """Refuse a narrow or complex result unless the solution has one. Whole numbers may have any dtype."""
        leaves = named_leaves(result)
        odd = [jnp.issubdtype(leaf.dtype, jnp.inexact) and leaf.dtype != np.float32 for _, leaf in leaves]
        if any(odd):
            for (name, leaf), is_odd, wanted in zip(
                leaves, odd, self._solution_jaxpr(arguments).out_avals, strict=False
            ):
                if is_odd and leaf.dtype != wanted.dtype:
                    raise Mistake(f"{name} has dtype {leaf.dtype}, and should have dtype {wanted.dtype}.")

    def _require_output(self, result: Any, mesh: Mesh) -> None:
        specs = _spec_of_each_leaf(self.output, result)
        for (name, array), spec in zip(named_leaves(result), specs, strict=True):
            if spec is None:
                continue
            if difference := layout_difference(array.sharding, NamedSharding(mesh, spec), array.shape):
                raise Mistake(
                    f"{name} has the right values but the wrong sharding: the task asks for "
                    f"`{spell_spec(spec)}`. {difference}",
                    _beside_target(array, spec, mesh),
                    draw=0,
                )

    def _require_structure(self, jaxpr: Any) -> None:
        flow, called = JaxprGraph(jaxpr), operations_in(jaxpr)
        if self.loop is not None:
            self.loop.require(flow, self.inputs)
        if self.by_hand and self.mode == "pmap":
            require_by_hand(flow, "pmap")
            require_split(flow)
        elif self.by_hand:
            require_by_hand(flow)
        require_used(flow, called, self.uses)
        for name in self.bans:
            if name in called:
                raise Mistake(f"The result is right, but this exercise asks you to do without `{name}`.")
        if self.structure is not None:
            self.structure(flow)

    def _traffic(self, function: Any, arguments: Any, mesh: Mesh | None, target: str | None, *, lenient: bool) -> str:
        rules = [] if self.budget is None else [traffic_budget.within(self.budget)]
        rules += [] if self.kinds is None else [traffic_budget.only(self.kinds)]
        rules += [traffic_budget.no_more_than(self.at_most)] if self.at_most else []
        told = []
        if rules or self.audit:
            report = inspection.inspect(function, *arguments, target=target)
            kept = traffic_budget.require_traffic(report, rules, lenient=lenient)
            if self.audit:
                self.audit(report)
            told.append(_sends(kept, self.budget))
        if self.at_scale:
            shapes = jax.tree.map(lambda each: each.abstract(mesh), self.at_scale.inputs)
            report = inspection.inspect(function, *shapes, target=target)
            rule = traffic_budget.within(self.at_scale.budget, "at full size ")
            sends = _sends(traffic_budget.require_traffic(report, [rule], lenient=lenient), self.at_scale.budget)
            told.append(f"Compiled at full size, {sends[0].lower()}{sends[1:]}")
        return " ".join(told)


def _has_bfloat16(jaxpr: Any) -> bool:
    return "bf16[" in str(jaxpr)


def _sends(collectives: Sequence[Collective], budget: int | None) -> str:
    within = f", within the budget of {traffic_budget.spell_bytes(budget)}" if budget else ""
    said = traffic_budget.who_sends(collectives, budget)
    return f"{said[0].upper()}{said[1:]}{within}."


def _spec_of_each_leaf(output: Any, result: Any) -> list[PartitionSpec | None]:
    """A spec stands for every array below it."""
    if output is None or isinstance(output, PartitionSpec):
        return [output] * len(jax.tree.leaves(result))
    keys = sorted(output) if isinstance(output, dict) else range(len(output))
    return [spec for key in keys for spec in _spec_of_each_leaf(output[key], result[key])]


def _beside_target(array: jax.Array, spec: PartitionSpec, mesh: Mesh) -> Callable[[], Any]:
    def draw() -> Any:
        values = to_host(array).astype(array.dtype)
        with jax.set_mesh(None):
            return show(yours=array, target=Input(array.shape, spec).place(values, mesh, np.random.default_rng(0)))

    return draw
