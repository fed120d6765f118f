"""An exercise whose answer is a function, judged by its values, its output's sharding and its traffic."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import shardlens as sl
from shardlens.course import traffic
from shardlens.course.base import Exercise
from shardlens.course.inputs import Input, draw_arguments
from shardlens.course.layouts import layout_difference, spell_spec
from shardlens.course.meshes import make_mesh
from shardlens.course.primitives import operations_in
from shardlens.course.results import Mistake
from shardlens.course.values import named_leaves, require_values, to_host
from shardlens.model.units import format_bytes, plural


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
    """Operations that the answer must call, such as "shard_map" or "ppermute"."""
    bans: Sequence[str] = ()
    at_scale: Scale | None = None
    audit: Callable[[Any], None] | None = None
    """Takes the Report, and raises Mistake."""
    harness: Callable[[Any], Any] | None = None
    """Makes the function to check from an answer that is only a part of it, such as a body or its specs."""
    draws: int = 2
    tolerance: float = 1e-4

    def check_traffic(self, answer: Any, target: str | None = None) -> str:
        """Hold the answer to its budgets under the compiler for `target`, running nothing. Raises Mistake."""
        with self._own_mesh() as mesh:
            function = self._function(answer)
            arguments = draw_arguments(self.inputs, mesh, 0)[1]
            return self._traffic(function, arguments, jax.make_jaxpr(function)(*arguments), mesh, target)

    def _judge(self, answer: Any) -> str:
        with self._own_mesh() as mesh:
            function = self._function(answer)
            arguments = draw_arguments(self.inputs, mesh, 0)[1]
            jaxpr = jax.make_jaxpr(function)(*arguments)
            result = self._require_values(function, mesh)
            if mesh is not None and self.output is not None:
                self._require_output(result, mesh)
            self._require_operations(operations_in(jaxpr))
            sends = self._traffic(function, arguments, jaxpr, mesh, None)
        placed = "" if self.output is None else ", and so is the result's sharding"
        return f"The values are right on {plural(self.draws, 'random draw')}{placed}. {sends}".strip()

    @contextmanager
    def _own_mesh(self) -> Iterator[Mesh | None]:
        mesh = None if self.mode == "pmap" else make_mesh(self.mesh, self.mode)
        with jax.set_mesh(mesh):
            yield mesh

    def _function(self, answer: Any) -> Any:
        function = answer if self.harness is None else self.harness(answer)
        if not callable(function):
            raise Mistake(f"The answer should be a function, and yours is a {type(function).__name__}.")
        # A new wrapper, so that JAX traces afresh after the learner has edited something that the answer calls.
        return function if hasattr(function, "lower") else jax.jit(lambda *arguments: function(*arguments))

    def _require_values(self, function: Any, mesh: Mesh | None) -> Any:
        draws = [draw_arguments(self.inputs, mesh, seed) for seed in range(self.draws)]
        # One at a time: CPU devices that share few cores can starve each other if programs overlap.
        results = [jax.block_until_ready(function(*placed)) for _, placed in draws]
        try:
            for (values, _), result in zip(draws, results, strict=True):
                if self.reference is not None:
                    with jax.set_mesh(None):
                        expected = self.reference(*values)
                    require_values(result, expected, self.tolerance)
                if self.verify is not None:
                    with jax.set_mesh(None):
                        self.verify(result, *values)
        except Mistake as mistake:
            first, last = ([to_host(leaf) for leaf in jax.tree.leaves(each)] for each in (results[0], results[-1]))
            if len(results) > 1 and first and all(map(np.array_equal, first, last)):
                raise Mistake(f"{mistake}\nIt is the same on every draw, as if it ignores its inputs.") from None
            raise
        return results[0]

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
                )

    def _require_operations(self, called: set[str]) -> None:
        for name in self.uses:
            if name not in called:
                raise Mistake(f"The result is right, but this exercise asks you to use `{name}`.")
        for name in self.bans:
            if name in called:
                raise Mistake(f"The result is right, but this exercise asks you to do without `{name}`.")

    def _traffic(self, function: Any, arguments: Any, jaxpr: Any, mesh: Mesh | None, target: str | None) -> str:
        lenient = target is not None or jax.default_backend() != "cpu" or "bf16[" in str(jaxpr)
        rules = [] if self.budget is None else [traffic.within(self.budget)]
        rules += [] if self.kinds is None else [traffic.only(self.kinds)]
        rules += [traffic.no_more_than(self.at_most)] if self.at_most else []
        told = []
        if rules or self.audit:
            report = sl.inspect(function, *arguments, target=target)
            sent = traffic.sent_by(traffic.require_traffic(report, rules, lenient=lenient))
            if self.audit:
                self.audit(report)
            told.append(f"Each device sends {_against(sent, self.budget)}.")
        if self.at_scale:
            shapes = jax.tree.map(lambda each: each.abstract(mesh), self.at_scale.inputs)
            report = sl.inspect(function, *shapes, target=target)
            rule = traffic.within(self.at_scale.budget, "at full size ")
            sent = traffic.sent_by(traffic.require_traffic(report, [rule], lenient=lenient))
            told.append(f"Compiled at full size, each device sends {_against(sent, self.at_scale.budget)}.")
        return " ".join(told)


def _against(sent: int | None, budget: int | None) -> str:
    return format_bytes(sent) + (f", within the budget of {format_bytes(budget)}" if budget else "")


def _spec_of_each_leaf(output: Any, result: Any) -> list[PartitionSpec | None]:
    """A spec stands for every array below it."""
    if output is None or isinstance(output, PartitionSpec):
        return [output] * len(jax.tree.leaves(result))
    pairs = [(output[key], result[key]) for key in sorted(output)] if isinstance(output, dict) else zip(output, result, strict=True)
    return [spec for part, below in pairs for spec in _spec_of_each_leaf(part, below)]


def _beside_target(array: jax.Array, spec: PartitionSpec, mesh: Mesh) -> Callable[[], Any]:
    def show() -> Any:
        values = to_host(array).astype(array.dtype)
        with jax.set_mesh(None):
            return sl.show(yours=array, target=Input(array.shape, spec).place(values, mesh, np.random.default_rng(0)))

    return show
