"""Compiling for TPU slices."""

import os
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardlens as sl
from shardlens.runtime.compile import progress_line

MESH = jax.make_mesh((4, 2), ("dp", "tp"))
SLICE = "v5e:2x4"


def shape(spec, dtype="float32", rows=1024):
    return jax.ShapeDtypeStruct((rows, 1024), dtype, sharding=NamedSharding(MESH, spec))


def gather(x):
    return jax.sharding.reshard(x, NamedSharding(MESH, P()))


def traffic(report):
    return [(c.kind, c.axes, c.result_bytes) for c in report.collectives]


@pytest.mark.tpu
@pytest.mark.parametrize(
    ("target", "gigabytes"), [("v4:2x2x2", 32), ("v5e:2x4", 16), ("v5p:2x2x2", 96), ("v6e:2x4", 32)]
)
def test_every_chip(target, gigabytes):
    report = sl.inspect(gather, shape(P("dp"), "bfloat16"), target=target)
    assert traffic(report) == [("all-gather", ("dp",), 2 << 20)]
    assert report.compiler == f"libtpu for {target}"
    assert report.memory.capacity == pytest.approx(gigabytes * 10**9, rel=0.08)
    assert report.memory.fits
    assert report.cost().communication > 0


@pytest.mark.tpu
def test_unreduced_to_sharded_is_a_reduce_scatter_only_on_tpu():
    def scatter(x):
        return jax.sharding.reshard(x, P("tp"))

    with jax.set_mesh(MESH):
        on_cpu, on_tpu = (sl.inspect(scatter, shape(P(unreduced={"tp"})), target=t) for t in (None, SLICE))
    assert [c.kind for c in (*on_cpu.collectives, *on_tpu.collectives)] == ["all-reduce", "reduce-scatter"]
    assert "f32[512,1024]" in on_tpu.stages["partitioned"]
    with pytest.raises(sl.ShardlensError, match="without target="):
        on_tpu.run()


@pytest.mark.tpu
def test_pmap_and_lowered_are_retargeted():
    total = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")
    assert traffic(sl.inspect(total, np.ones((8, 128), "f"), target=SLICE)) == [("all-reduce", ("i",), 512)]
    lowered = jax.jit(gather).lower(shape(P("tp")))
    assert traffic(sl.inspect(lowered, target=SLICE)) == [("all-gather", ("tp",), 4 << 20)]


@pytest.mark.tpu
def test_a_program_too_large_for_the_chip_is_said_not_to_fit():
    with pytest.raises(sl.ShardlensError, match=r"(?s)On v5e:2x4 the program does not fit.*exceeds available HBM"):
        sl.inspect(gather, shape(P("dp"), rows=1 << 23), target=SLICE)


@pytest.mark.tpu
def test_two_processes_compile_at_once_and_quietly():
    code = """
import sys, jax, shardlens as sl
print(sl.inspect(jax.numpy.sin, 1.0, target="v5e:2x2").compiler, flush=True)
sys.stdin.read()
"""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("TPU_", "ALLOW_MULTIPLE", "JAX_PLATFORMS"))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = kept | {"TPU_SKIP_MDS_QUERY": "1"}
    both = [subprocess.Popen([sys.executable, "-c", code], env=environment, **pipes) for _ in range(2)]
    said = [process.stdout.readline() for process in both]
    logged = "".join(process.communicate()[1] for process in both).splitlines()
    assert [line for line in logged if line and not line.startswith("Compiling for")] == []  # Progress may show.
    assert said == ["libtpu for v5e:2x2\n"] * 2


def test_only_a_long_step_shows_progress(capsys, monkeypatch):
    with progress_line.progress("Quick", every=60):
        pass
    assert capsys.readouterr().err == ""
    shown, ticked = [], threading.Event()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress_line, "print", lambda line, **_: (shown.append(line), ticked.set()), raising=False)
    with progress_line.progress("Compiling", every=0.01):
        ticked.wait(60)
    assert shown[0].startswith("\rCompiling: ") and shown[-1].startswith("\rCompiling took ")
