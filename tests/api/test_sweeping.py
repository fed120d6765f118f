"""`sweep`, with the stand-in as the compiler."""

import dataclasses
import io
import json
import re
import signal
import sys
import threading
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardlens as sl
from shardlens.api import sweeping
from shardlens.model.topology import Topology
from shardlens.runtime.compile import pool
from shardlens.runtime.process.worker import ASSIGNED, WORKER
from shardlens.runtime.targets import gpu, tpu

AXES = ("dp", "tp")
AUTO = jax.sharding.AxisType.Auto


def build(mesh, batch=64, width=512):
    def shaped(shape, *spec):
        return jax.ShapeDtypeStruct(shape, "float32", sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    def layer(x, w):
        return jnp.dot(x, w, out_sharding=jax.P("dp"))

    return layer, (shaped((batch, width), "dp", "tp"), shaped((width, 256), "tp"))


@pytest.fixture(autouse=True)
def plain_install(request, monkeypatch):
    if not request.node.get_closest_marker("tpu"):
        for compiler in (gpu, tpu):
            monkeypatch.setattr(compiler, "is_installed", lambda: False)


def large(mesh, gibibytes=32):
    """A chip holds a share of the array only along dp."""
    x = jax.ShapeDtypeStruct((gibibytes * 2**12, 2**16), "float32", sharding=jax.NamedSharding(mesh, jax.P("dp")))
    return jnp.sum, (x,)


def test_every_mesh_is_ranked_and_what_does_not_divide_comes_last(capsys):
    with jax.set_mesh(jax.make_mesh((8,), ("x",))):  # The slice has twice as many.
        layouts = sl.sweep(lambda mesh: build(mesh, batch=8), axes=AXES, target="v5e:4x4")
    assert sorted(tuple(layout.mesh.values()) for layout in layouts) == [(1, 16), (2, 8), (4, 4), (8, 2), (16, 1)]
    *good, last = layouts
    assert [layout.cost.seconds for layout in good] == sorted(layout.report.cost().seconds for layout in good)
    assert (last.mesh, last.cost, last.report) == ({"dp": 16, "tp": 1}, None, None)
    assert "does not divide" in last.cause and "does not divide" in str(layouts) and "dp=16" in repr(last)
    assert "5 of 5" in capsys.readouterr().err
    picture = layouts.plot()
    assert not picture.faults() and "dp=2, tp=8" in {label.text for label in picture.labels}
    assert json.loads(json.dumps(layouts.to_dict()))["layouts"][0]["mesh"] == layouts[0].mesh


def plain(mesh, batch=64, remat=None, dtype=jnp.float32):
    """It names no sharding, so its second matmul is ambiguous under Explicit axes."""

    def shaped(shape, *spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    def loss(weights, x):
        return (jax.checkpoint(lambda x: jnp.tanh(x @ weights[0]) @ weights[1], policy=remat)(x) ** 2).sum()

    return jax.grad(loss), ((shaped((512, 2048), None, "tp"), shaped((2048, 512), "tp")), shaped((batch, 512), "dp"))


def only(tp, build):
    return lambda mesh, **options: build(mesh, **options) if mesh.shape["tp"] == tp else None


def test_auto_axes_are_what_the_refusal_of_plain_code_advises():
    (refused,) = sl.sweep(only(2, plain), AXES, "v5e:2x2")
    assert "axis_types=jax.sharding.AxisType.Auto" in refused.cause
    (layout,) = sl.sweep(only(2, plain), AXES, "v5e:2x2", axis_types=AUTO)
    assert {collective.axes for collective in layout.report.collectives} == {("dp",), ("tp",)}
    seen, mixed = [], (AUTO, jax.sharding.AxisType.Explicit)
    with pytest.raises(sl.ShardlensError, match="None for every mesh"):
        sl.sweep(lambda mesh: seen.append(mesh.axis_types), AXES, "v5e:2x2", axis_types=mixed)
    assert seen == [mixed] * 3


def test_an_error_that_several_layouts_share_is_written_under_the_first_row_only():
    layouts = sl.sweep(plain, AXES, "v5e:2x2", options={"batch": [3, 64]})
    table = " ".join(str(layouts).partition("\n#")[2].split())
    shared = [layout for layout in layouts if layout.cause == layouts[1].cause]
    assert len(shared) > 2 and table.count("same problem as #1.") == len(shared) - 1
    assert all(table.count(layout.cause) == 1 for layout in layouts)
    assert shared[-1].cause in " ".join(str(shared[-1]).split())


@pytest.mark.parametrize("place", ["pipe", "terminal", "notebook"])
def test_progress_is_redrawn_only_where_that_can_be_shown(monkeypatch, place):
    module = "ipykernel.iostream" if place == "notebook" else "io"
    stream = type("Stream", (io.StringIO,), {"__module__": module, "isatty": lambda self: place == "terminal"})()
    monkeypatch.setattr(sys, "stderr", stream)
    sl.sweep(build, AXES, "v5e:2x2", workers=1)
    shown = stream.getvalue()
    assert re.search(r"Compiling for v5e:2x2 \[#{20}\] 3 of 3, \d+ s\n\Z", shown)
    if place == "pipe":
        counts = re.findall(r"(\d) of 3", shown)
        assert "\r" not in shown and counts == sorted(set(counts)) and shown.count("\n") == len(counts)
    else:
        assert shown.startswith("\rCompiling for v5e:2x2 [....................] 0 of 3") and shown.count("\n") == 1


def test_options_are_ranked_by_time_for_each_unit_of_work():
    options = {"batch": np.array([64, 4096, 2**26]), "remat": [None, jax.checkpoint_policies.dots_saveable]}
    layouts = sl.sweep(
        only(1, plain), AXES, "v5e:2x2", axis_types=AUTO, options=options | {"dtype": [jnp.bfloat16]}, per="batch"
    )
    assert [layout.options["batch"] for layout in layouts] == [4096, 4096, 64, 64, 2**26, 2**26]
    assert layouts.best.seconds > layouts[2].seconds and all("does not fit" in each.cause for each in layouts[4:])
    times = [layout.report.cost().seconds / layout.options["batch"] for layout in layouts[:4]]
    assert [layout.seconds_per_unit for layout in layouts[:4]] == sorted(times)
    text = " ".join(str(layouts).split())
    assert "fastest is dp=4, tp=1 with batch=4096, remat=dots_saveable, dtype=bfloat16" in text
    assert "mesh batch remat dtype per unit of batch expected" in text
    data = json.loads(json.dumps(layouts.to_dict()))
    assert data["per"] == ["batch"] and data["layouts"][0]["seconds_per_unit"] == times[0]
    assert data["layouts"][0]["options"] == {"batch": 4096, "remat": "dots_saveable", "dtype": "bfloat16"}
    picture = layouts.plot()
    assert not picture.faults()
    assert {"Time per unit of batch", "batch=64, remat=None"} <= {label.text for label in picture.labels}


def test_an_interrupt_names_the_options_that_are_left_and_tells_like_values_apart():
    def interrupted(mesh, policy):
        raise KeyboardInterrupt

    layouts = sl.sweep(interrupted, "dp", "v5e:2x2", options={"policy": [lambda: 0, lambda: 1]})
    assert layouts.unfinished == ({"dp": 4},)
    assert "(dp=4 with policy=<lambda>[0]), (dp=4 with policy=<lambda>[1])" in " ".join(str(layouts).split())


def test_an_interrupt_while_tracing_keeps_what_is_done():
    def interrupted(mesh):
        if mesh.shape["dp"] == 1:
            raise KeyboardInterrupt
        return build(mesh)

    layouts = sl.sweep(interrupted, axes=AXES, target="v5e:2x2", workers=1)
    assert len(layouts) == 2 and layouts.unfinished == ({"dp": 1, "tp": 4},) and "Interrupted" in str(layouts)


def test_an_interrupt_ends_the_compile_that_is_under_way(monkeypatch):
    def endless():
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        ASSIGNED.get().call(time.sleep, 600)

    real, lowered = sweeping.lower_for, []

    def lower_for(*args):
        lowered.append(args)
        return endless if len(lowered) == 2 else real(*args)

    monkeypatch.setattr(sweeping, "lower_for", lower_for)
    layouts = sl.sweep(build, axes=AXES, target="v5e:2x2", workers=1)
    assert [layout.cause for layout in layouts] == [None] and len(layouts.unfinished) == 2
    assert not [thread for thread in threading.enumerate() if thread.name == "shardlens sweep"]


def test_a_mesh_for_which_build_returns_none_is_left_out():
    layouts = sl.sweep(lambda mesh: build(mesh) if mesh.shape["tp"] == 2 else None, axes=AXES, target="v5e:2x2")
    assert [layout.mesh for layout in layouts] == [layouts.best.mesh] == [{"dp": 2, "tp": 2}]
    assert not layouts.unfinished


def test_best_says_why_there_is_none():
    layouts = sl.sweep(lambda mesh: build(mesh, batch=3, width=3), axes=AXES, target="v5e:2x2")
    with pytest.raises(sl.ShardlensError, match=r"No layout can be used\. With dp=4, tp=1: It does not divide"):
        _ = layouts.best


def test_a_fault_of_the_users_own_is_raised():
    with pytest.raises(AttributeError, match="shpe"):
        sl.sweep(lambda mesh: mesh.shpe, axes=AXES, target="v5e:2x2")


@pytest.mark.parametrize(
    ("wrong", "told"),
    [
        ({"axes": ()}, "axes="),
        ({"axes": ("x", "x")}, "each once"),
        ({"target": "v5e"}, "needs a size"),
        ({"workers": 0}, "workers="),
        ({"axis_types": "Auto"}, "axis_types="),
        ({"axis_types": (AUTO,)}, "one for each axis"),
        ({"options": [1, 2]}, "dict of lists"),
        ({"options": {"batch": 8}}, "list of the values"),
        ({"options": {"batch": "full"}}, "list of the values"),
        ({"options": {"batch": []}}, "list of the values"),
        ({"options": {"bacth": [8]}}, "unexpected keyword argument 'bacth'"),
        ({"options": {"batch": [8]}, "per": "tokens"}, r"not among the options \(batch\)"),
        ({"options": {"batch": [8, 0]}, "per": "batch"}, "above 0, not 0"),
        ({"build": 3}, "not int"),
        ({"build": lambda mesh: None}, "None for every mesh"),
        ({"build": lambda mesh: jnp.sum}, "tuple of its arguments"),
    ],
)
def test_bad_arguments(wrong, told):
    with pytest.raises(sl.ShardlensError, match=told):
        sl.sweep(**{"build": build, "axes": AXES, "target": "v5e:2x2"} | wrong)


@pytest.mark.parametrize(("cores", "gibibytes", "workers"), [(1, 64, 1), (16, 64, 8), (16, 9, 2), (16, 1, 1)])
def test_workers_need_both_cores_and_memory(monkeypatch, cores, gibibytes, workers):
    memory = pool.psutil.virtual_memory()._replace(available=gibibytes << 30)
    monkeypatch.setattr(pool.os, "sched_getaffinity", lambda pid: range(cores), raising=False)
    monkeypatch.setattr(pool.psutil, "virtual_memory", lambda: memory)
    assert pool.room_for_workers() == workers


@pytest.mark.parametrize(("target", "gibibytes"), [("v5e:2x2", 30), ("h100:4", 112)])
def test_a_layout_near_the_limit_is_in_doubt_and_one_past_it_comes_last(target, gibibytes):
    layouts = sl.sweep(lambda mesh: large(mesh, gibibytes), axes=AXES, target=target)
    assert [(each.mesh["dp"], each.memory.fits, each.may_not_fit) for each in layouts] == [
        (4, True, False),
        (2, None, True),
        (1, False, False),
    ]
    assert layouts[1].cause is None and "does not fit: it needs about" in layouts[2].cause
    assert str(layouts).startswith(f"Approximate estimate for {target}") and str(layouts).count("may not fit") == 1
    assert "dp=2, tp=2 (may not fit)" in {label.text for label in layouts.plot().labels}
    rows = layouts.to_dict()["layouts"]
    assert [(row["approximate"], row["fits"]) for row in rows] == [(True, True), (True, None), (True, False)]

    def shown(*some):
        return " ".join(str(sweeping.Layouts(some, Topology.parse(target), ())).split())

    safe, doubtful, too_large = layouts
    slower = dataclasses.replace(safe, cost=doubtful.cost)
    assert "dp=2, tp=2 may not fit. The fastest that does is dp=4, tp=1" in shown(doubtful, slower)
    assert "No layout is sure to fit" in shown(doubtful, too_large)
    assert "No layout can be used. The nearest to fitting is dp=1, tp=4" in shown(too_large, too_large)
    mixed = shown(dataclasses.replace(safe, approximate=False), doubtful)
    assert mixed.startswith("Partly approximate") and "tp=2 (approximate)" in mixed and "tp=1 (approx" not in mixed


@pytest.mark.parametrize("compiler", ["stand-in", pytest.param("libtpu", marks=pytest.mark.tpu)])
def test_two_workers_compile_at_once_and_what_does_not_fit_comes_last(monkeypatch, compiler):
    real, workers, both = sweeping._compiled, [], threading.Barrier(2)

    def compiled(*args):
        workers.append(ASSIGNED.get())
        if len(workers) <= 2:
            both.wait(timeout=200)
        return real(*args)

    monkeypatch.setattr(sweeping, "_compiled", compiled)
    layouts = sl.sweep(large, axes=AXES, target="v5e:2x2", workers=2)
    assert [layout.mesh["dp"] for layout in layouts] == [4, 2, 1] and layouts[0].report.memory.fits
    assert "does not fit" in layouts[2].cause and layouts[2].memory.total >= 2**35
    assert [worker.pid for worker in set(workers) - {WORKER}] == [None]


def test_a_stderr_that_can_only_write_is_enough(monkeypatch):
    written = []
    monkeypatch.setattr(sys, "stderr", types.SimpleNamespace(write=written.append, flush=lambda: None))
    assert len(sl.sweep(build, AXES, "v5e:2x2", workers=1)) == 3
    assert "3 of 3" in "".join(written)


def test_an_error_that_cannot_be_put_into_words_ends_the_sweep():
    class Unspeakable(Exception):
        def __str__(self):
            raise RuntimeError("no words")

    def refuse(mesh):
        raise Unspeakable

    with pytest.raises(RuntimeError, match="no words"):
        sl.sweep(refuse, AXES, "v5e:2x2", workers=1)
