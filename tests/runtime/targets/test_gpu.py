"""Compiling for GPUs, with no GPU."""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardlens as sl
from shardlens.model.chips import CHIPS
from shardlens.runtime import devices
from shardlens.runtime.compat import backends
from shardlens.runtime.process import worker
from shardlens.runtime.targets import gpu
from shardlens.runtime.targets.target_compilers import how_to_install

MESH = jax.make_mesh((8,), ("x",), (AxisType.Auto,))
NODE = "h100:8"


def shaped(shape, *spec, mesh=MESH, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


def traffic(report):
    return [(c.kind, c.axes, c.result_bytes, c.count) for c in report.collectives]


def product(a, b):
    return a @ b


def scattered(target=NODE, **options):
    step = jax.jit(product, out_shardings=NamedSharding(MESH, P("x")), compiler_options=options)
    return sl.inspect(step, shaped((1024, 4096), None, "x"), shaped((4096, 512), "x"), target=target)


def test_every_gpu_has_a_description():
    assert set(gpu.MODELS) == {name for name, chip in CHIPS.items() if chip.platform == "cuda"}


@pytest.mark.gpu
@pytest.mark.parametrize(("chip", "gigabytes"), [("a100", 63.8), ("h100", 63.7), ("h200", 113.5), ("b200", 143.6)])
def test_every_gpu(chip, gigabytes):
    report = scattered(f"{chip}:8")
    assert traffic(report) == [("reduce-scatter", ("x",), 128 * 512 * 2, 1)]
    assert report.collectives[0].source.line == product.__code__.co_firstlineno + 1
    assert report.compiler == f"XLA for {chip}:8"
    assert any("autotuned" in note for note in report.notes)
    assert (round(report.memory.capacity / 1e9, 1), report.memory.fits) == (gigabytes, True)
    assert "bfloat16[1024,512]" in [array.type for array in report.memory.peak]
    assert report.cost().compute == pytest.approx(2 * 1024 * 512 * 512 / CHIPS[chip].flops)


@pytest.mark.gpu
def test_a_product_in_cublas_has_its_flops():
    report = scattered(xla_gpu_enable_triton_gemm=False)
    assert "__cublas" in report.stages["optimized"]
    assert report.cost().compute == pytest.approx(2 * 1024 * 512 * 512 / CHIPS["h100"].flops)
    unsharded = jax.jit(product, compiler_options={"xla_gpu_enable_triton_gemm": False})
    cost = sl.inspect(unsharded, shaped((1024, 1024), "x"), shaped((1024, 512)), target=NODE).cost()
    assert cost.memory == pytest.approx(2 * (128 * 1024 + 1024 * 512 + 128 * 512) / CHIPS["h100"].bandwidth)


@pytest.mark.gpu
def test_a_convolution_in_cudnn_and_its_two_gradients_have_their_flops():
    step = jax.grad(lambda x, w: (jax.lax.conv(x, w, (2, 2), "VALID") ** 2).sum(), (0, 1))
    report = sl.inspect(step, shaped((8, 16, 33, 33), "x"), shaped((32, 16, 3, 3)), target=NODE)
    assert report.cost().compute == pytest.approx(3 * 2 * 32 * 16**2 * 16 * 3**2 / CHIPS["h100"].flops)


@pytest.mark.gpu
def test_what_is_too_large_compiles_quietly_and_does_not_fit(capfd):
    whole = jax.jit(lambda x: x, out_shardings=NamedSharding(MESH, P()))
    report = sl.inspect(whole, shaped((1 << 20, 1 << 16), "x"), target=NODE)
    assert report.memory.fits is False and report.memory.peak[0].bytes == 1 << 37
    assert [line for line in capfd.readouterr().err.splitlines() if line and not line.startswith("Compiling")] == []


@pytest.mark.gpu
def test_nodes_and_a_loop_of_written_collectives():
    pod = AbstractMesh((2, 8), ("nodes", "local"), (AxisType.Explicit,) * 2)

    def turn(x, _):
        x = jax.lax.ppermute(x, "nodes", [(0, 1), (1, 0)])
        return jnp.sin(jax.lax.all_to_all(x, "local", 0, 0, tiled=True)), None

    both = P(("nodes", "local"))
    loop = jax.shard_map(lambda x: jax.lax.scan(turn, x, length=5)[0], mesh=pod, in_specs=both, out_specs=both)
    report = sl.inspect(loop, shaped((1024, 256), *both, mesh=pod), target="h100:2x8")
    assert traffic(report) == [("collective-permute", ("nodes",), 32768, 5), ("all-to-all", ("local",), 32768, 5)]


ASYNC_FUSION = """HloModule step, is_scheduled=true

%stack (all: bf16[8,1024], one: f32[1,1024], at: s32[]) -> bf16[8,1024] {
  %all = bf16[8,1024]{1,0} parameter(0)
  %one = f32[1,1024]{1,0} parameter(1)
  %at = s32[] parameter(2)
  %narrow = bf16[1,1024]{1,0} convert(%one)
  ROOT %put = bf16[8,1024]{1,0} dynamic-update-slice(%all, %narrow, %at, %at)
}

ENTRY %main (a: bf16[8,1024], b: f32[1,1024], i: s32[]) -> bf16[8,1024] {
  %a = bf16[8,1024]{1,0} parameter(0)
  %b = f32[1,1024]{1,0} parameter(1)
  %i = s32[] parameter(2)
  %start = ((bf16[8,1024], f32[1,1024], s32[]), bf16[8,1024], u32[]) fusion-start(%a, %b, %i), kind=kLoop, calls=%stack
  ROOT %done = bf16[8,1024]{1,0} fusion-done(%start)
}
"""


def test_a_fusion_that_runs_beside_other_work_is_still_one_fusion():
    cost = sl.read(ASYNC_FUSION).cost("h100:1")
    assert cost.ideal == cost.memory == pytest.approx((4 * 1024 + 2 * 1024 + 4) / CHIPS["h100"].bandwidth, abs=0)


@pytest.mark.gpu
def test_what_a_loop_stacks_beside_other_work_keeps_its_line_and_is_saved():
    def layer(x, w):
        return jnp.sin(x * w[0]), None

    step = jax.grad(lambda w, x: jax.lax.scan(layer, x, w)[0].sum())
    report = sl.inspect(step, shaped((8, 1), dtype="float32"), shaped((8192, 4096), "x", dtype="float32"), target=NODE)
    stacked = [array for array in report.memory.peak if array.type == "float32[8,1024,4096]"]
    assert ("saved", layer.__code__.co_firstlineno + 1) in {(array.kind, array.source.line) for array in stacked}
    assert {array.kind for array in stacked} == {"saved"}


@pytest.mark.gpu
def test_the_time_of_a_weights_gradient_is_that_of_a_product():
    step = jax.grad(lambda w, x: (jnp.sin(x @ w)).sum())
    cost = sl.inspect(step, shaped((4096, 2048)), shaped((32768, 4096), "x"), target=NODE).cost()
    assert {work.operation for work in cost.operations if work.bound == "compute"} == {"dot_general"}


@pytest.mark.gpu
def test_mlir_text():
    whole = jax.jit(jnp.sin, out_shardings=NamedSharding(MESH, P()))
    report = sl.inspect(whole.lower(shaped((64, 128), "x")).as_text(), target="h100")
    assert (report.target, traffic(report)) == (NODE, [("all-gather", ("x",), 16384, 1)])


def test_a_missing_extra_gives_its_command_and_size(monkeypatch):
    monkeypatch.setattr(gpu, "is_installed", lambda: False)
    report = scattered()
    advice = how_to_install(report.cost().topology)
    assert report.approximate and re.search(r'(?s)\d00 MB.*make gpu.*pip install "jax\[cuda13-local\]==', advice)


@pytest.mark.gpu
@pytest.mark.skipif(backends.gpu_may_be_attached(), reason="a GPU is attached")
def test_jax_starts_quietly_on_cpu_devices():
    """As with the gpu extra alone: with libtpu, JAX is told to use the CPU, and that would hide the fault."""
    code = "import sys; sys.modules['libtpu'] = None; import shardlens as sl; sl.setup()"
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_PLATFORMS", "JAX_SKIP", "TPU_LIBRARY"))}
    done = subprocess.run([sys.executable, "-c", code], env=kept, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("Running on 8 CPU devices.\n", "")


@pytest.mark.parametrize("attached", [False, True])
def test_a_real_gpu_is_left_to_the_users_process(monkeypatch, attached):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": "0"})
    monkeypatch.setattr(devices, "has_libtpu", lambda: False)
    monkeypatch.setattr(devices, "has_cuda_plugin", lambda: True)
    monkeypatch.setattr(backends, "gpu_may_be_attached", lambda: attached)
    devices.prepare_compilers()
    assert ("JAX_SKIP_CUDA_CONSTRAINTS_CHECK" in os.environ) != attached
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0"
    child = worker.child_environment()
    assert (child["JAX_PLATFORMS"], child["CUDA_VISIBLE_DEVICES"]) == ("cpu", "")
