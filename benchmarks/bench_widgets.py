"""How long each widget takes from a change of a control to its new picture: `python benchmarks/bench_widgets.py`.

Every state is timed on its first visit, so nothing comes from a cache. Times are the process's CPU time, without the
browser's share.
"""

import statistics
import time
from collections.abc import Iterable
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding

import shardlens as sl

GOAL = 0.2
"""Seconds, where nothing is compiled."""

Changes = Iterable[tuple[str, Any]]


def answers(explorer: "sl.widgets.Explorer", changes: Changes) -> list[float]:
    explorer._repr_mimebundle_()
    times = []
    for name, value in changes:
        if explorer.controls[name].value != value:
            start = time.process_time()
            explorer.controls[name].value = value
            times.append(time.process_time() - start)
            assert "could not be shown" not in repr(explorer), repr(explorer)
    return times


def every(explorer: "sl.widgets.Explorer", *names: str) -> Changes:
    for name in names:
        yield from ((name, value) for _, value in explorer.controls[name].options)


def placements(explorer: "sl.widgets.Explorer") -> Changes:
    for mesh in every(explorer, "mesh"):
        yield mesh
        yield from every(explorer, "shape")


def frames(explorer: "sl.widgets.Explorer") -> Changes:
    for devices, kind in product((4, 8), every(explorer, "kind")):
        yield from [("devices", devices), kind]
        yield from (("hop", hop + 1) for hop in range(explorer.controls["hop"].max))


def deep_report() -> sl.Report:
    """The gradient of 24 sharded layers, with every stage already compiled."""
    mesh = jax.make_mesh((2, 2), ("dp", "tp"), (AxisType.Auto,) * 2, devices=jax.devices()[:4])
    array = jax.ShapeDtypeStruct((64, 64), "float32", sharding=NamedSharding(mesh, jax.P("dp", "tp")))

    def loss(weights: list[jax.Array], x: jax.Array) -> jax.Array:
        for weight in weights:
            x = jnp.tanh(x @ weight)
        return x.sum()

    report = sl.inspect(jax.grad(loss), [array] * 24, array)
    dict(report.stages)
    return report


def main() -> None:
    sl.setup(devices=4)
    widgets = sl.widgets
    sharding, player, cost, stages = (
        widgets.sharding(),
        widgets.collective(),
        widgets.cost(),
        widgets.stages(deep_report()),
    )
    reshard, matmul = widgets.reshard(), widgets.matmul()
    quick = {
        "sharding": answers(sharding, placements(sharding)),
        "collective": answers(player, frames(player)),
        "stages": answers(stages, every(stages, "stage", "show")),
        "cost": answers(cost, every(cost, "strategy", "chip", "width", "batch", "mesh")),
    }
    compiling = {
        "reshard": answers(reshard, every(reshard, "source", "to")),
        "matmul": answers(matmul, every(matmul, "x")),
    }
    print(f"{'widget':12}{'states':>7}{'median':>10}{'slowest':>10}  slowest / goal of {GOAL * 1000:.0f} ms")
    for name, times in (quick | compiling).items():
        verdict = f"{max(times) / GOAL:.2f}" if name in quick else "compiles, and shows that it is busy"
        print(f"{name:12}{len(times):7}{statistics.median(times) * 1000:7.0f} ms{max(times) * 1000:7.0f} ms  {verdict}")


if __name__ == "__main__":
    main()
