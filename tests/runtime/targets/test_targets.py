"""A target's report is what that machine would compile."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import default_backend
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardlens as sl
from shardlens.model.chips import CHIPS
from shardlens.model.topology import Target, Topology
from shardlens.runtime.compat import stages
from shardlens.runtime.compile import from_jax
from shardlens.runtime.process.worker import WORKER
from shardlens.runtime.targets import target_compilers

MESH = jax.make_mesh((2, 4), ("outer", "inner"), (AxisType.Auto,) * 2)
X = jax.ShapeDtypeStruct((1024, 128), "float32", sharding=NamedSharding(MESH, P("outer")))
TPU, GPU = pytest.param("v5e:2x4", marks=pytest.mark.tpu), pytest.param("h100:8", marks=pytest.mark.gpu)


def lowered(fn, target, *args):
    """The text and notes that go to the compiler, which need not be installed."""
    made = from_jax._lower_on_a_mesh(fn, args or (X,), {}, target and Target.parse(target))
    return made.lowered.as_text(), made.notes


def summed(axis):
    return jax.shard_map(lambda x: jax.lax.psum(x, axis), mesh=MESH, in_specs=P(axis), out_specs=P())


@pytest.mark.tpu
@pytest.mark.parametrize(("target", "gigabytes"), [("2xv5e:2x2", 16), ("tpu7x:2x2x1", 96), ("2xv4:2x2x1", 32)])
def test_several_slices_and_two_cores_a_chip(target, gigabytes):
    report = sl.inspect(summed("outer"), X, target=target)
    assert [(c.kind, c.axes) for c in report.collectives] == [("all-reduce", ("outer",))]
    assert report.memory.capacity == pytest.approx(gigabytes * 10**9, rel=0.08)


@pytest.mark.tpu
def test_slices_of_one_chip_whose_header_counts_no_devices():
    pair = jax.sharding.AbstractMesh((2,), ("outer",))
    x = jax.ShapeDtypeStruct((16, 128), "float32", sharding=NamedSharding(pair, P("outer")))
    report = sl.inspect(lambda x: x.sum(0), x, target="2xv5e:1x1")
    assert [(c.kind, c.axes, c.link) for c in report.collectives] == [("all-reduce", ("outer",), "DCN")]
    assert report.cost().communication > 0
    assert sl.read(report.stages["optimized"]).program.devices == 2


@pytest.mark.tpu
@pytest.mark.gpu
@pytest.mark.parametrize("order", [("h100:8", "v5e:2x4"), ("v5e:2x4", "h100:8")])
def test_both_compilers_work_in_one_worker(order):
    WORKER.stop()
    workers = set()
    for target in order:
        assert sl.inspect(lambda x: x.sum(0) * len(order[0]), X, target=target).sent_bytes
        workers.add(WORKER.pid)
    assert len(workers) == 1 and None not in workers


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.gpu if c.platform == "cuda" else pytest.mark.tpu) for n, c in CHIPS.items()],
)
def test_code_is_told_what_the_compilers_own_devices_say(name):
    with target_compilers.posing_as(CHIPS[name]):
        device = jax.devices()[0]
        told = device.platform, device.device_kind, device.num_cores
    real = target_compilers.compiler_of(CHIPS[name]).devices(Topology.holding(CHIPS[name], 8), 8, None)[0]
    assert told == (real.platform, real.device_kind, getattr(real, "num_cores", None) or real.core_count)


@pytest.mark.parametrize("target", [TPU, GPU])
def test_compiler_options_reach_the_target(target):
    step = jax.jit(lambda x: x.sum(0), compiler_options={"xla_no_such_option": True})
    with pytest.raises(sl.ShardlensError, match="xla_no_such_option"):
        sl.inspect(step, X, target=target)


@pytest.mark.parametrize(
    "ask",
    [
        lambda: jax.default_backend(),
        default_backend,
        lambda: jax.devices()[0].platform,
        lambda: jax.local_devices()[0].client.platform,
        lambda: MESH.devices.flat[0].platform,
        lambda: MESH.abstract_mesh.abstract_device.platform,
    ],
)
def test_each_machine_gets_its_own_branch_in_any_order(ask):
    inner = jax.jit(lambda x: {"cpu": jnp.sin, "tpu": jnp.cos, "gpu": jnp.tanh}[ask()](x))
    step = jax.jit(lambda x: inner(x))
    for target, operation in [(None, "sine"), ("v5e:2x4", "cosine"), ("h100:8", "tanh"), (None, "sine")]:
        text, notes = lowered(step, target)
        assert f"stablehlo.{operation}" in text and not notes
    assert ask() == "cpu"


@pytest.mark.parametrize("target", [TPU, GPU])
def test_a_step_that_prints(target):
    report = sl.inspect(lambda x: jax.debug.print("{}", x.sum()), X, target=target)
    assert [(c.kind, c.axes) for c in report.collectives] == [("all-reduce", ("outer",))]


def test_another_thread_is_told_the_truth():
    seen = []
    with target_compilers.posing_as(CHIPS["v5e"]):
        thread = threading.Thread(target=lambda: seen.append(jax.default_backend()))
        thread.start()
        thread.join()
        seen.append(jax.default_backend())
    assert seen == ["cpu", "tpu"]


def test_a_branch_that_needs_the_real_machine_is_replaced_with_a_note():
    text, (note,) = lowered(lambda x: jnp.sin(x) * len(jax.devices(jax.default_backend())), "h100:8")
    assert "stablehlo.sine" in text and "backend" in note and "CPU branch" in note and "RuntimeError" in note


def test_a_fault_in_both_branches_is_that_of_the_target():
    with pytest.raises(KeyError, match="tpu"):
        lowered(lambda x: {}[jax.default_backend()], "v5e:2x4")


def doubled_in_a_pipeline(x):
    def body(block, out):
        out[...] = 2 * block[...]

    def kernel(x, out):
        rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
        pltpu.emit_pipeline(body, grid=(2,), in_specs=[rows], out_specs=[rows])(x, out)

    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), in_specs=[anywhere], out_specs=anywhere)(x)


def test_a_kernel_is_told_of_each_chip():
    generations = []

    @jax.jit
    def step(x):
        generations.append(pltpu.get_tpu_info().generation)
        return x

    for target in ("v5e:2x4", "v6e:2x4", "tpu7x:2x2x1"):
        lowered(step, target)
    assert generations == [5, 6, 7]


@pytest.mark.tpu
def test_emit_pipeline_compiles():
    report = sl.inspect(doubled_in_a_pipeline, np.ones((16, 128), "f"), target="v5e:2x2")
    assert "tpu_custom_call" in report.stages["optimized"] and not report.notes


def test_emit_pipeline_can_be_watched():
    x = np.arange(16 * 128, dtype="f").reshape(16, 128)
    np.testing.assert_array_equal(sl.watch_kernel(doubled_in_a_pipeline, x).result, 2 * x)


class FilteredJit:
    """As equinox's: it has `.lower` and no `.trace`, and takes arguments that `jax.jit` refuses."""

    def __call__(self, model):
        return model["activation"](model["x"])

    def lower(self, model):
        return jax.jit(model["activation"], donate_argnums=0).lower(model["x"])


def test_a_wrapper_of_jit_is_retargeted_with_its_donation():
    made = from_jax._lower_on_a_mesh(FilteredJit(), ({"activation": jnp.sin, "x": X},), {}, Target.parse("v5e:2x4"))
    assert made.lowered.donate_argnums == (0,) and " sin " in str(made.traced.jaxpr)
    assert stages.lowering_facts(made.lowered)[2] == ("tpu",)


def test_a_wrapper_of_jit_takes_the_abstract_mesh_of_its_arguments():
    mesh = jax.sharding.AbstractMesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))
    x = jax.ShapeDtypeStruct((8, 4), "float32", sharding=jax.NamedSharding(mesh, jax.P("x")))
    report = sl.inspect(FilteredJit(), {"activation": lambda x: jax.reshard(x, jax.P()), "x": x})
    assert [c.kind for c in report.collectives] == ["all-gather"]


@pytest.mark.parametrize("target", [None, TPU, GPU])
def test_an_equinox_step_under_a_mesh(target):
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(128, 8, 16, 1, key=jax.random.key(0))

    @eqx.filter_jit
    def step(model, x):
        x = jax.lax.with_sharding_constraint(x, P("inner"))
        return eqx.filter_grad(lambda model: jax.vmap(model)(x).sum())(model)

    with jax.set_mesh(MESH):
        report = sl.inspect(step, model, np.ones((64, 128), "f"), target=target)
    assert ("all-reduce", ("inner",)) in [(c.kind, c.axes) for c in report.collectives]
