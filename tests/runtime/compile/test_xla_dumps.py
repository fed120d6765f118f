"""What is read from XLA's dumps is whole and agrees with JAX, or is not used."""

import dataclasses
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import shardlens as sl
from shardlens.runtime.compat import codegen, executables
from shardlens.runtime.compile import xla, xla_dumps
from shardlens.runtime.targets import gpu

MESH = jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,))
X = jax.ShapeDtypeStruct((64, 32), "float32", sharding=jax.NamedSharding(MESH, jax.P("x")))


def step(x):
    return jnp.tanh(x.T @ x) @ x.T


@pytest.fixture
def in_this_process(monkeypatch):
    """The worker would not see what a test patches."""
    monkeypatch.setattr(xla, "_for_the_worker", lambda job: None)
    monkeypatch.setattr(gpu, "is_installed", lambda: False)
    xla.stopping_is_sound.cache_clear()
    yield
    xla.stopping_is_sound.cache_clear()


def test_this_jax_can_be_stopped():
    assert xla.stopping_is_sound()


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize(
    "ending", ["-buffer-assignment.txt", "-live-range.txt", "after_optimizations.txt", "partitioning.txt"]
)
def test_a_dump_that_is_cut_short_is_refused_until_there_is_room(ending, share, monkeypatch):
    whole, compile_ = sl.inspect(step, X).memory, executables.ParsedModule.compile

    def on_a_full_disk(module, options, devices, overrides):
        try:
            return compile_(module, options, devices, overrides)
        finally:
            for path in Path(overrides["xla_dump_to"]).glob(f"*{ending}"):
                text = path.read_text().partition("  Live ranges at")[0]
                os.truncate(path, text.rfind("\n", 0, int(share * len(text))) + 1)

    with monkeypatch.context() as patch, pytest.raises(xla_dumps.DumpError, match=r"most likely full.*TMPDIR"):
        patch.setattr(executables.ParsedModule, "compile", on_a_full_disk)
        sl.inspect(step, X)
    assert sl.inspect(step, X).memory == whole and whole.temporaries


@pytest.mark.usefixtures("in_this_process")
def test_a_jax_whose_dumps_give_other_figures_is_not_trusted(monkeypatch):
    finish = codegen.Stop.finish

    def miscounted(*arguments):
        text, memory, buffers = finish(*arguments)
        return text, dataclasses.replace(memory, temporaries=0), buffers

    monkeypatch.setattr(codegen.Stop, "finish", miscounted)
    own = jax.jit(step).lower(X).compile().memory_analysis().temp_size_in_bytes
    assert sl.inspect(step, X).memory.temporaries == own > 0
    approximate = sl.inspect(step, X, target="h100:8")
    assert approximate.memory is None and any("Memory is unknown" in note for note in approximate.notes)
    assert approximate.collectives[0].axes == ("x",) and approximate.cost().seconds
