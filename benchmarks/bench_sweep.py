"""A sweep against its compiles made one by one, and the estimate of time against the compile that it describes."""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import shardlens as sl
from shardlens.runtime.compile.pool import room_for_workers

TARGET, AXES, SHAPES = "v5e:2x2", ("dp", "tp"), ((4, 1), (2, 2), (1, 4))
ROUNDS = 3
FACTORS = itertools.count(2)
"""Each program gets another, so that no cache helps."""


def build(mesh: Any, layers: int = 2) -> tuple[Callable, tuple]:
    factor = next(FACTORS)

    def loss(weights: list, x: Any) -> Any:
        for up, down in weights:
            x = jnp.dot(jnp.tanh(x @ up), down, out_sharding=jax.P("dp"))
        return factor * x.sum()

    def shaped(shape: tuple[int, ...], *spec: str | None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, "bfloat16", sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    weights = [(shaped((256, 1024), None, "tp"), shaped((1024, 256), "tp"))] * layers
    return jax.grad(loss), (weights, shaped((512, 256), "dp"))


def inspect(shape: tuple[int, ...], layers: int = 2, target: str | None = TARGET) -> sl.Report:
    mesh = jax.make_mesh(shape, AXES)
    with jax.set_mesh(mesh):
        fn, args = build(mesh, layers)
        return sl.inspect(fn, *args, target=target)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def sweep_against_one_by_one(workers: int) -> None:
    ratios = []
    for _ in range(ROUNDS):
        one_by_one, _ = timed(lambda: [inspect(shape) for shape in SHAPES])
        swept, _ = timed(lambda: sl.sweep(build, AXES, TARGET, workers=workers))
        ratios.append(swept / one_by_one)
    print(f"sweep, workers={workers}: {statistics.median(ratios):.2f} times its compiles one by one (goal: 1.1)")


if __name__ == "__main__":
    sl.setup(devices=4)
    for layers in (32, 128):
        compiling, report = timed(partial(inspect, (2, 2), layers, None))
        estimating, _ = timed(partial(report.cost, TARGET))
        print(
            f"cost() of {layers} layers: {1000 * estimating:.0f} ms, {estimating / compiling:.3f} of the CPU's compile"
        )
    print(f"The sweep's compiler: {inspect(SHAPES[0]).compiler}")
    for workers in (1, max(2, room_for_workers())):
        sweep_against_one_by_one(workers)
