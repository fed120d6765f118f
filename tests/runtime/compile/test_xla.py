"""The worker's compile gives what JAX's own would, and whatever XLA does, this process lives on."""

import gc
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.layout import Format, Layout
from jax.extend.mlir import ir
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardlens as sl
from shardlens.readers.hlo.buffer_assignment import read_assignment
from shardlens.runtime.compat import codegen, executables, stages, tagging, versions
from shardlens.runtime.compile import xla
from shardlens.runtime.process.worker import WORKER

MESH = jax.make_mesh((4, 2), ("dp", "tp"), (AxisType.Auto,) * 2)
VALUES = np.arange(64, dtype=np.float32).reshape(8, 8)


def on(*spec):
    return NamedSharding(MESH, P(*spec))


X = jax.device_put(VALUES, on("dp", "tp"))


def kinds(report):
    return [c.kind for c in report.collectives]


def essence(hlo):
    """The header and the instructions, less their names and the metadata that names lines."""
    kept = [line for line in hlo.splitlines() if line.startswith("HloModule") or " = " in line]
    bare = [re.sub(r', metadata=\{(?:"[^"]*"|[^}"])*\}|%[\w.\-]+', "", line) for line in kept]
    parts = [line.partition("backend_config={") for line in bare]
    return [(start, sorted(re.split("[{},]", config))) for start, _, config in parts]  # Its keys come in any order.


def mixed(x, y):
    return jnp.tanh(x @ y) + x.sum(0)


@pytest.mark.parametrize(
    ("step", "y"),
    [
        (jax.jit(mixed), VALUES),
        (jax.jit(mixed, donate_argnums=0, out_shardings=on("dp", "tp")), X),
        (jax.jit(lambda x, y: jax.lax.with_sharding_constraint(x @ y, on(P.UNCONSTRAINED, None))), X),
        (jax.jit(mixed, out_shardings=Format(Layout((1, 0)), on("dp"))), X),
        (jax.jit(mixed, compiler_options={"xla_disable_hlo_passes": "fusion"}), X),
        (jax.jit(lambda x, y: (jax.debug.print("{}", y[0, 0]), jnp.linalg.cholesky(x @ y))[1]), X),
    ],
    ids=["open shardings", "donation", "unconstrained", "layout", "compiler_options", "callback and LAPACK"],
)
@pytest.mark.optimized
def test_the_result_is_what_jax_compiles(step, y, monkeypatch, capfd):
    monkeypatch.setattr(xla, "_compile_parsed", None)  # Not in this process.
    lowered = step.lower(X, y)
    before = lowered.as_text(debug_info=True)
    ours = sl.inspect(lowered)
    assert capfd.readouterr().err == "" and lowered.as_text(debug_info=True) == before
    jaxs = sl.inspect(lowered.compile())
    assert essence(ours.stages["optimized"]) == essence(jaxs.stages["optimized"])
    assert ours.memory == jaxs.memory


def looped(x, y):
    return jax.lax.scan(lambda carry, row: (jnp.tanh(carry @ y) + row, carry.sum()), x, y)


@pytest.mark.parametrize(
    "step",
    [
        mixed,
        jax.grad(lambda x, y: looped(x, y)[1].sum(), (0, 1)),
        lambda x, y: (x, y, x + 1),
        lambda x, y: jax.lax.cond(y[0, 0] > 0, lambda: jnp.sort(x, axis=0) + VALUES, lambda: x.T),
    ],
    ids=["product", "loops", "no temporaries", "branches and constants"],
)
def test_stopping_before_machine_code_changes_no_text_and_no_buffer(step, tmp_path, monkeypatch):
    job = xla.CompileJob(*stages.compiler_input(jax.jit(step).lower(X, X)), xla.CompileDevices(jax.devices, held=True))
    stopped = xla._compile_here(job, tmp_path / "stopped")
    monkeypatch.setattr(codegen.Stop, "transform", lambda self, proto: None)
    whole = xla._compile_here(job, tmp_path / "whole")
    assert not list(tmp_path.glob("stopped/*.o")) and list(tmp_path.glob("whole/*.o"))
    assert essence(stopped.hlo) == essence(whole.hlo) and stopped.memory == whole.memory
    assert re.findall(r"%\S+ =", stopped.hlo) == re.findall(r"%\S+ =", whole.hlo)
    ours, theirs = (read_assignment(each.buffers) for each in (stopped, whole))
    assert ours.schedule == theirs.schedule
    assert {b for a in ours.allocations for b in a.buffers} == {b for a in theirs.allocations for b in a.buffers}


def test_another_threads_compile_is_not_stopped():
    with codegen.Stop().installed() as stop, ThreadPoolExecutor() as pool:
        assert pool.submit(jax.jit(lambda x: x.sum() + 7), X).result() == VALUES.sum() + 7
    assert stop.hlo is None


def test_a_compiler_crash_is_an_error_and_the_next_call_works(capfd):
    job = xla.CompileJob(*stages.compiler_input(jax.jit(jnp.sum).lower(X)), xla.CompileDevices(os.abort))
    with pytest.raises(sl.ShardlensError, match=r"compiler crashed.*signal 6"):
        xla.compile_job(job)
    assert kinds(sl.inspect(jnp.sum, X)) and capfd.readouterr().err == ""


def test_the_same_small_program_is_compiled_once(monkeypatch):
    lowered = jax.jit(mixed).lower(X, X)
    first = sl.inspect(lowered)
    monkeypatch.setattr(WORKER, "call", lambda *_: pytest.fail("compiled again"))
    assert sl.inspect(lowered).collectives == first.collectives


def test_a_partitioning_rule_in_python_is_called():
    @custom_partitioning
    def total(x):
        return x.sum()

    def partition(mesh, arguments, result):
        return mesh, lambda block: jax.lax.pmax(block.sum(), "dp"), on(), (on("dp"),)

    total.def_partition(partition, sharding_rule="i j ->")
    report = sl.inspect(total, jax.device_put(VALUES, on("dp")))
    assert kinds(report) == ["all-reduce"] and "maximum" in report.stages["partitioned"]
    assert report.run() == VALUES[6:].sum()


def test_an_ffi_target_of_the_users_is_found():
    def call(name):
        return lambda x: jax.ffi.ffi_call(name, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    from jaxlib import lapack

    handler = next(capsule for name, capsule, _ in lapack.registrations()["cpu"] if name == "lapack_spotrf_ffi")
    jax.ffi.register_ffi_target("registered_here", handler)
    assert "all-gather" in kinds(sl.inspect(call("registered_here"), X))
    with pytest.raises(sl.ShardlensError, match="registered_nowhere"):
        sl.inspect(call("registered_nowhere"), X)


def test_accelerators_compile_in_the_process_that_holds_them():
    module, options = stages.compiler_input(jax.jit(jnp.sum).lower(X))
    done = xla.compile_job(xla.CompileJob(module, options, xla.CompileDevices(jax.devices, held=True)))
    assert "all-reduce(" in done.stages["partitioned"]


def test_an_abstract_mesh_may_be_larger_than_the_machine():
    mesh = AbstractMesh((4, 4), ("a", "b"), (AxisType.Explicit,) * 2)
    x = jax.ShapeDtypeStruct((64, 64), "float32", sharding=NamedSharding(mesh, P("a", "b")))
    (total,) = sl.inspect(lambda x: x.sum(0), x).collectives
    assert (total.axes, total.groups[0]) == (("a",), (0, 4, 8, 12))


@pytest.mark.parametrize("stage", ["plain", "jitted", "lowered", "compiled"])
def test_a_step_that_updates_a_ref(stage):
    def step(w, x):
        w[...] -= x.sum(0)
        return x.max()

    w = jax.new_ref(jax.device_put(np.zeros(8, "f"), on()))
    lowered = jax.jit(step).lower(w, X)
    forms = {"plain": step, "jitted": jax.jit(step), "lowered": lowered, "compiled": lowered.compile()}
    report = sl.inspect(forms[stage], w, X)
    assert "all-reduce" in kinds(report) and not np.any(w[...])
    assert report.run() == 63
    np.testing.assert_array_equal(w[...], -VALUES.sum(0))


def test_only_the_users_own_traced_code_is_quoted(tmp_path):
    secret = tmp_path / "secret.txt"
    secret.write_text("top secret\n" * 9)
    names = {}
    exec(compile("total = lambda x: x.sum(0)", str(secret), "exec"), names)
    step = jax.jit(names["total"])
    exported = jax.export.export(step)(X)
    called = jax.jit(lambda x: exported.call(x)).lower(X)
    foreign = [step.lower(X).as_text(debug_info=True), exported.call, called, called.compile()]
    for report in (sl.inspect(each, X) for each in foreign):
        assert report.collectives
        shown = [str(report), report._repr_html_(), report.by_line().svg(), report.timeline().svg()]
        assert "top secret" not in "".join([*shown, report.by_line().text, json.dumps(report.to_dict())])
    assert "top secret" in str(sl.inspect(step, X))


def test_the_users_flags_apply_and_neither_dumps_nor_the_cache_get_in_the_way(tmp_path):
    code = """
import jax, shardlens as sl
sl.setup(devices=4)
x = jax.device_put(jax.numpy.ones((8, 8)), jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P("x")))
for line in (1, 5):
    exec(compile("\\n" * (line - 1) + "def total(x): return (2 * x + 1).sum(0)", "mine.py", "exec"))
    jax.jit(total)(x)
    report = sl.inspect(total, x)
    print(report.collectives[0].source.line, "all-reduce(" in report.stages["partitioned"])
print("kind=kLoop" in report.stages["optimized"] and "fused_computation" in report.stages["optimized"])
"""
    dumps = f"--xla_dump_to={tmp_path}/dump --xla_dump_hlo_as_proto --xla_dump_hlo_module_re=other"
    environment = os.environ | {
        "XLA_FLAGS": f"{dumps} --xla_disable_hlo_passes=fusion",
        "JAX_COMPILATION_CACHE_DIR": f"{tmp_path}/cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    run = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=300)
    assert run.stdout.splitlines()[1:] == ["1 True", "5 True", "False"], run.stderr
    assert "fused_computation" in sl.inspect(lambda x: (2 * x + 1).sum(0), X).stages["optimized"]


def test_a_compiled_that_may_be_from_the_persistent_cache_says_so(tmp_path, monkeypatch):
    compiled = jax.jit(jnp.sum).lower(X).compile()
    assert not sl.inspect(compiled).notes
    monkeypatch.setattr(type(jax.config), "jax_compilation_cache_dir", str(tmp_path))
    assert "persistent" in sl.inspect(compiled).notes[0]


def test_a_newer_jax_gets_one_warning(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.99.0.dev1")
    with pytest.warns(sl.ShardlensWarning, match=r"0\.99\.0.*0\.12\.1") as caught:
        assert sl.inspect(jnp.sum, X).collectives == sl.inspect(jnp.sum, X).collectives
    assert len(caught) == 1


def test_a_private_function_that_has_moved_names_the_versions_that_work(monkeypatch):
    monkeypatch.delattr("jax._src.interpreters.pxla.create_compile_options")
    with pytest.raises(sl.ShardlensError, match="create_compile_options") as caught:
        sl.inspect(jnp.sum, X)
    assert all(version in str(caught.value) for version in versions.TESTED_JAX)


def test_a_tagged_module_is_freed_without_waiting_for_the_garbage_collector():
    text = jax.jit(jnp.sin).lower(VALUES).as_text()
    gc.disable()
    try:
        contexts = ir.Context._get_live_count()
        # JAX 0.12 gives eleven modules one context, and keeps the latest.
        assert all(tagging.tag_operations(executables.ParsedModule(text)) for _ in range(50))
        assert ir.Context._get_live_count() <= contexts + 1
    finally:
        gc.enable()
