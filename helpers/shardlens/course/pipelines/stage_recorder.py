"""Run a pipeline and its gradient with a stage that notes every call.

A microbatch is two numbers: its own, counted from 1, and how many chunks it has been through. A chunk's weight is its
place in the model. So a call's arguments tell whether it advances a microbatch.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

from shardlens.course.pipelines.pipeline_schedule import Lanes, PipelineSchedule, StageWork
from shardlens.model.errors import ShardlensError
from shardlens.runtime.compat.retracing import retraced

Call = tuple[int, StageWork | None]
"""A stage, and the work that it was handed."""


def record(
    body: Callable[..., Any], stages: int, microbatches: int, chunks: int, axis: str
) -> tuple[PipelineSchedule, bool]:
    """The schedule that ran, and whether the last stage returned every microbatch, finished and in order."""
    forward: list[Call] = []
    backward: list[Call] = []
    stage = _noting_stage(stages, forward, backward)
    mesh = Mesh(np.array(jax.devices()[:stages]), (axis,), axis_types=(AxisType.Auto,))
    weights = np.arange(stages * chunks, dtype=np.float32).reshape(chunks, stages).T.ravel()
    batch = np.array([[number + 1, 0] for number in range(microbatches)], np.float32)

    @jax.shard_map(mesh=mesh, in_specs=(P(axis), P()), out_specs=P(axis))
    def results_by_stage(weights: jax.Array, batch: Any) -> jax.Array:
        results = body(stage, weights, batch)
        if getattr(results, "shape", None) != batch.shape:
            raise ShardlensError(
                f"The pipeline should return one result for each microbatch, in the batch's shape {batch.shape}, "
                f"and returns {getattr(results, 'shape', type(results).__name__)}. Leave out the ticks of the bubble."
            )
        return results[None]

    def loss(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        results = results_by_stage(weights, batch)[-1]
        return results.sum(), results

    with jax.set_mesh(mesh):
        _, results = jax.block_until_ready(jax.jit(retraced(jax.grad(loss, has_aux=True)))(weights))
    if not forward:
        raise ShardlensError("The pipeline's result does not come from `stage`. Call it as `stage(weights[i], x)`.")
    schedule = PipelineSchedule(microbatches, chunks, _lanes(forward, stages, -1), _lanes(backward, stages, 1))
    return schedule, np.array_equal(results, batch + np.array([0, stages * chunks]))


def _noting_stage(stages: int, forward: list[Call], backward: list[Call]) -> Callable[..., jax.Array]:
    """Each note is a callback that the data pass through, so a call is noted after the one that it waited for."""

    def noted(calls: list[Call], weight: jax.Array, x: jax.Array, passing: jax.Array) -> jax.Array:
        def note(weight: Any, x: Any, passing: Any) -> np.ndarray:
            chunk, (number, depth), passing = int(np.asarray(weight)), np.asarray(x), np.asarray(passing)
            advances = number > 0 and depth == chunk and passing.any()
            calls.append((chunk % stages, StageWork(int(number) - 1, chunk) if advances else None))
            return passing

        return jax.pure_callback(note, jax.ShapeDtypeStruct((2,), jnp.float32), weight, x, passing) + 0 * weight

    def advance(weight: jax.Array, x: jax.Array) -> jax.Array:
        return noted(forward, weight, x, jnp.where(x[1] == weight, x + jnp.array([0, 1]), 0))

    def pull_back(saved: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
        cotangent = noted(backward, *saved, cotangent)
        return cotangent.sum(), cotangent

    differentiable = jax.custom_vjp(advance)
    differentiable.defvjp(lambda weight, x: (advance(weight, x), (weight, x)), pull_back)

    def stage(weight: jax.Array, x: jax.Array) -> jax.Array:
        if (jnp.shape(weight), jnp.shape(x)) != ((), (2,)):
            raise ShardlensError("`stage` takes one chunk and one microbatch, as in `stage(weights[0], batch[0])`.")
        return differentiable(weight, x + 0 * weight)  # The sum varies over the axis, as its cotangent will.

    return stage


def _lanes(calls: list[Call], stages: int, towards_input: int) -> Lanes:
    """A call takes its stage's next tick, or the one after its input was made. Work done twice is wasted."""
    lanes: list[list[StageWork | None]] = [[] for _ in range(stages)]
    ends: dict[StageWork, int] = {}
    for stage, work in calls:
        lane = lanes[stage]
        if work is None or work in ends:
            lane.append(None)
            continue
        ready = ends.get(StageWork(work.microbatch, work.chunk + towards_input), 0)
        lane += [*[None] * (ready - len(lane)), work]
        ends[work] = len(lane)
    ticks = max(map(len, lanes))
    return tuple((*lane, *[None] * (ticks - len(lane))) for lane in lanes)
