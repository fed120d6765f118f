"""What the milestones that port `loss_and_grads` share: the same values, the shardings, and the budgets."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from shardlens.analysis.values.array_differences import difference, largest
from shardlens.course.checks.collective_names import sort_of
from shardlens.course.checks.jaxpr_graph import JaxprGraph
from shardlens.course.checks.kinds.milestone import PortedCode, Score, Trial
from shardlens.course.checks.meshes import no_mesh
from shardlens.course.checks.placements import layout_difference, require_fit, spell_spec
from shardlens.course.checks.value_comparison import to_host
from shardlens.course.checks.verdicts import Mistake
from shardlens.course.project import one_device
from shardlens.course.project.budgets import Budgets, approximate_report, evaluate
from shardlens.course.project.one_device import Config, Params
from shardlens.runtime.compat.retracing import retraced

TOLERANCE = 1e-4
"""As a share of an array's largest value."""
ACTIVATIONS = "4 * batch * length * layers * (12 * width + 7 * hidden + 3 * heads * length)"
"""About the bytes that one device alone keeps from the forward pass for the backward pass."""
RESIDUAL = "4 * batch * length * width"
"""The bytes of `x`, which one layer hands to the next, for the whole batch."""
LARGE = dict(vocab=256, width=1024, hidden=4096, heads=8, layers=16)
"""The model whose step is held to the budgets."""
MACHINE = "h100:8"
"""A GPU sends float32 as it is, so its bytes are those of the formulas. A TPU first rounds a matmul's operands."""


def config_of(trial: Trial) -> Config:
    return Config(*(trial[name] for name in Config._fields))


def sizes_of(trial: Trial) -> dict[str, int]:
    """What a budget may name: the mesh's axes, the sizes, and the bytes of all `weights`, and the two formulas."""
    sizes = {**trial.mesh, **trial.sizes}
    weights = 4 * sum(map(math.prod, one_device.param_shapes(config_of(trial)).values()))
    return sizes | {
        "weights": weights,
        "activations": evaluate(ACTIVATIONS, sizes),
        "residual": evaluate(RESIDUAL, sizes),
    }


def abstract_params(config: Config, specs: Mapping[str, P] | None = None) -> Params:
    """With `specs`, on the mesh that is set."""
    mesh = jax.sharding.get_mesh()
    return {
        name: jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(mesh, specs[name]) if specs else None)
        for name, shape in one_device.param_shapes(config).items()
    }


def specs_from(param_specs: Callable[[Params], Any], trial: Trial) -> dict[str, P]:
    """What the learner's function gives for the trial's model. Raises Mistake unless it can place every weight."""
    params = abstract_params(config_of(trial))
    specs = param_specs(dict(params))
    if not isinstance(specs, dict) or specs.keys() != params.keys():
        got = f"one with the keys {', '.join(map(str, specs))}" if isinstance(specs, dict) else sort_of(specs)
        raise Mistake(f"`param_specs` should return a dict with the keys {', '.join(params)}, and returns {got}.")
    for name, spec in specs.items():
        if not isinstance(spec, P):
            raise Mistake(f"`param_specs` should give `{name}` a spec, `P(...)`, and gives it {sort_of(spec)}.")
        require_fit(spec, trial.mesh, params[name].shape, f"`{name}`")
        if spec.reduced or spec.unreduced:
            raise Mistake(f"`param_specs` gives `{name}` `{spell_spec(spec)}`. A stored weight has a plain spec.")
    return specs


def splits(spec: P, axis: str) -> bool:
    """Whether `spec` splits some dimension over `axis`."""
    return axis in jax.tree.leaves(spec.partitions)


def layers_split_over_tp(name: str, spec: P) -> str | None:
    in_layer = name in ("qkv", "out", "up", "down")
    return "Each of a layer's four weights must be split over `tp`." if in_layer and not splits(spec, "tp") else None


def require_axis_type(wanted: str) -> Callable[[JaxprGraph], None]:
    """A rule that every matmul runs where all the mesh's axes are of this type: "Auto" or "Explicit"."""

    def rule(graph: JaxprGraph) -> None:
        for matmul in (each for each in graph.work if each.name == "dot_general"):
            for found in matmul.equation.outvars[0].aval.sharding.mesh.axis_types:
                if found.name != wanted:
                    raise Mistake(
                        f"The result is right, but a matmul runs where a mesh axis is {found.name}. "
                        f"In this milestone every axis stays {wanted}."
                    )

    return rule


def require_close(name: str, yours: Any, right: np.ndarray) -> None:
    if not isinstance(yours, jax.Array):
        raise Mistake(f"{name} should be an array, and is {sort_of(yours)}.")
    if found := difference(to_host(yours), to_host(right), TOLERANCE * (largest(right) or 1)):
        raise Mistake(f"Compared with the one-device code, {name[0].lower()}{name[1:]} {found}")


@cache
def _example(config: Config, shape: tuple[int, ...]) -> tuple[Params, np.ndarray, Any]:
    """Weights, tokens, and the one-device loss and gradients for all their sequences."""
    params = one_device.init(config, seed=1)
    tokens = np.random.default_rng(1).integers(config.vocab, size=shape, dtype=np.int32)
    with no_mesh():
        return params, tokens, jax.device_get(jax.jit(one_device.loss_and_grads)(params, tokens.reshape(-1, shape[-1])))


@dataclass(frozen=True)
class GradientsJudge:
    """Judges `param_specs` and `loss_and_grads`. With a size `microbatches`, that is the tokens' first dimension."""

    VERDICT = "The loss and the gradients are those of one device, and rightly sharded, on every mesh that was tried."

    budgets: Budgets
    stored: Callable[[str, P], str | None]
    """Takes a weight's name and spec, and says what is wrong with the spec."""
    structure: Callable[[JaxprGraph], None] | None = None
    """Raises Mistake."""

    def __call__(self, port: PortedCode, trial: Trial) -> Score | None:
        specs = specs_from(port.param_specs, trial)
        for name, spec in specs.items():
            if fault := self.stored(name, spec):
                raise Mistake(f"`param_specs` gives `{name}` the spec `{spell_spec(spec)}`. {fault}")
        outer = (trial["microbatches"],) if "microbatches" in trial.sizes else ()
        shape = (*outer, trial["batch"], trial["length"] + 1)
        sharding = NamedSharding(jax.sharding.get_mesh(), P(*[None] * len(outer), "dp"))

        def loss_and_grads(params: Params, tokens: jax.Array) -> Any:
            return port.loss_and_grads(params, tokens)

        function = jax.jit(retraced(loss_and_grads))
        if trial.target:
            shapes = abstract_params(config_of(trial), specs), jax.ShapeDtypeStruct(shape, np.int32, sharding=sharding)
            report = approximate_report(function, *shapes, target=trial.target)
            return self.budgets.require(report, sizes_of(trial))

        params, tokens, expected = _example(config_of(trial), shape)
        arguments = jax.device_put((params, tokens), (specs, sharding))
        traced = function.trace(*arguments)
        _require_result(jax.block_until_ready(traced.lower().compile()(*arguments)), expected, arguments[0])
        if self.structure:
            self.structure(JaxprGraph(traced.jaxpr))
        return None


def _require_result(result: Any, expected: Any, params: Params) -> None:
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
        raise Mistake("`loss_and_grads` should return two things: the loss, and then a dict of gradients.")
    value, grads = result
    if grads.keys() != params.keys():
        raise Mistake(f"The gradients should have the keys {', '.join(params)}, and have {', '.join(map(str, grads))}.")
    whole = NamedSharding(jax.sharding.get_mesh(), P())
    wanted = [("The loss", value, expected[0], whole, "be replicated")]
    wanted += [
        (f"The gradient of `{name}`", grads[name], expected[1][name], weight.sharding, "be sharded as that weight is")
        for name, weight in params.items()
    ]
    for name, yours, right, _, _ in wanted:
        require_close(name, yours, right)
    for name, yours, right, sharding, rule in wanted:
        require_placed(name, yours, right, sharding, rule, TOLERANCE * (largest(right) or 1))


def require_placed(name: str, yours: jax.Array, right: Any, sharding: NamedSharding, rule: str, slack: float) -> None:
    """For an array with the right values. `rule` says what `sharding` asks, in words to follow "should"."""
    if yours.dtype != right.dtype:
        raise Mistake(f"{name} has dtype {yours.dtype}, and should have dtype {right.dtype}.")
    if fault := layout_difference(yours.sharding, sharding, right.shape):
        raise Mistake(f"{name} has the right values, but should {rule}. {fault}")
    # With check_vma=False, JAX believes an out_spec that is false, and only the first device's copy is read.
    for shard in yours.addressable_shards:
        if difference(to_host(shard.data), to_host(right[shard.index]), slack):
            raise Mistake(f"{name} is right on the first device, but device {shard.device.id} holds other values.")
