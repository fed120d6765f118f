"""The choice of devices. No chip is at hand, so a CPU client registered under another name stands in for one."""

import os
import subprocess
import sys

import jax
import pytest

import shardlens as sl
from shardlens.model.topology import Topology
from shardlens.runtime import devices
from shardlens.runtime.compat import backends
from shardlens.runtime.process import child_state
from shardlens.runtime.targets import tpu
from tests.facts import assert_facts, facts

STAND_IN = """
from jax._src import xla_bridge
from jax._src.lib import xla_client

def client():
    {body}

xla_bridge.register_backend_factory("standin", client, priority=1000, fail_quietly=False)
"""


def run(code, **environment):
    clean = {name: value for name, value in os.environ.items() if name not in ("JAX_PLATFORMS", "XLA_FLAGS")}
    code = f"import jax\nimport shardlens as sl\n{code}"
    return subprocess.run([sys.executable, "-c", code], env=clean | environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("wanted", "attached", "backend", "sentence"),
    [
        (8, {}, "cpu", "Running on 8 CPU devices."),
        (8, {"tpu": 1}, "cpu", "8 CPU devices, as this machine has only 1 TPU chip"),
        (1, {"tpu": 1}, "tpu", "Running on 1 TPU chip."),
        (8, {"tpu": 4}, "cpu", "8 CPU devices, as this machine has only 4 TPU chips"),
        (4, {"tpu": 4}, "tpu", "Running on 4 TPU chips."),
        (4, {"tpu": 8}, "tpu", "Running on 8 TPU chips."),
        (8, {"tpu": 8}, "tpu", "Running on 8 TPU chips."),
        (4, {"cuda": 1}, "cpu", 'only 1 GPU (still there as jax.devices("cuda"))'),
        (4, {"cuda": 4}, "cuda", "Running on 4 GPUs."),
    ],
)
def test_accelerators_are_used_when_there_are_enough(wanted, attached, backend, sentence):
    chosen, said = devices.choose(wanted, {"cpu": wanted, **attached})
    assert chosen == backend
    assert sentence in said


@pytest.mark.parametrize(("chips", "default"), [(1, "cpu"), (4, "standin")])
def test_jax_devices_follow_the_choice_and_the_chips_stay_usable(chips, default):
    done = run(
        STAND_IN.format(body=f"return xla_client.make_cpu_client(num_devices={chips})")
        + f"""
sl.setup(devices=4)
assert jax.devices() == jax.devices({default!r}) and len(jax.devices()) == 4
assert set(jax.make_mesh((4,), ("x",)).devices.flat) == set(jax.devices({default!r}))
assert jax.numpy.ones(3).device in jax.devices({default!r})
chip = jax.devices("standin")[0]
assert jax.jit(lambda x: x + 1)(jax.device_put(1.0, chip)).device == chip
""",
        JAX_PLATFORMS="standin",
    )
    assert (done.returncode, done.stderr) == (0, "")


IN_USE = "ABORTED: The TPU is already in use by process with pid 7. Not attempting to load libtpu.so in this process."
SECOND_KERNEL = f"""
from jax._src import xla_bridge
from shardlens.runtime.compat import backends; from shardlens.runtime.targets import tpu

def refuse(*args, **kwargs):
    raise RuntimeError({IN_USE!r})

xla_bridge.register_backend_factory("tpu", refuse, priority=300, fail_quietly=True)
backends.tpu_is_attached, backends.tpu_topology_devices = lambda: True, refuse
sl.setup(devices=4)
assert jax.device_count() == 4 and not tpu.is_held()
"""


@pytest.mark.parametrize("platforms", ["tpu,cpu", ""])
def test_a_second_kernel_is_told_who_has_the_chips_and_goes_on(platforms):
    done = run(SECOND_KERNEL, JAX_PLATFORMS=platforms)
    assert done.returncode == 0, done.stderr
    assert_facts(done.stdout, "Running on 4 CPU devices", "in use by process 7", "shut that one down")


@pytest.mark.tpu
def test_a_second_kernel_still_compiles_for_a_target():
    done = run(SECOND_KERNEL + 'print(sl.inspect(lambda: 1, target="v5e:2x2").compiler)', JAX_PLATFORMS="tpu,cpu")
    assert "libtpu for v5e:2x2" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("error", "says"),
    [
        (IN_USE, "in use by process 7"),
        ("ABORTED: The TPU is already in use by another process probably owned by another user.", "another process"),
        ("TPU initialization failed: open(/dev/vfio/0): Device or resource busy: Couldn't open", "another process"),
        ("INTERNAL: no such driver\nat some line", "did not start: INTERNAL: no such driver"),
    ],
)
def test_only_busy_chips_are_called_busy(error, says):
    assert says in devices._remark(error)


def test_a_compile_that_must_stay_here_blames_the_other_kernel_and_not_the_slice(monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError(IN_USE)

    monkeypatch.setattr(backends, "tpu_topology_devices", refuse)
    with pytest.raises(sl.ShardlensError, match=facts("compiled here", "in use by process 7")):
        tpu.devices(Topology.parse("v5e:2x2"), 4, None)


def test_setup_says_one_line_and_can_be_called_again(capsys):
    before = jax.devices()
    sl.setup(devices=8)
    sl.setup(devices=2)
    assert capsys.readouterr().out == "Running on 8 CPU devices.\n" * 2
    assert jax.devices() == before


def test_too_late_for_more_devices():
    with pytest.raises(sl.ShardlensError, match=r"started with 8 CPU devices.*Restart.*sl\.setup\(devices=16\)"):
        sl.setup(devices=16)


def test_a_device_count_in_xla_flags_does_not_get_in_the_way():
    done = run("sl.setup(devices=4)", XLA_FLAGS="--xla_force_host_platform_device_count=2", JAX_PLATFORMS="cpu")
    assert (done.stdout, done.stderr) == ("Running on 4 CPU devices.\n", "")


@pytest.mark.parametrize("count", [0, -1, 2.0, "8", True, None])
def test_a_count_must_be_a_positive_whole_number(count):
    with pytest.raises(sl.ShardlensError, match="whole number"):
        sl.setup(devices=count)


def test_a_count_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(backends, "jax_has_started", lambda: False)
    with pytest.raises(sl.ShardlensError, match="past the limit of 4,096"):
        sl.setup(devices=10**6)


def test_an_old_jax_is_told_how_to_upgrade(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.7.2")
    with pytest.raises(sl.ShardlensError, match=r"this is JAX 0\.7\.2.*pip install.*0\.10\.2.*restart"):
        sl.setup()


@pytest.mark.parametrize("attached", [False, True])
def test_libtpu_is_told_to_stay_at_home_only_without_a_chip(monkeypatch, attached):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(devices, "has_libtpu", lambda: True)
    monkeypatch.setattr(backends, "tpu_is_attached", lambda: attached)
    devices.prepare_libtpu()
    assert os.environ.get("TPU_SKIP_MDS_QUERY") == (None if attached else "1")
    assert bool(os.environ) != attached


def test_a_worker_on_a_host_with_chips_loads_libtpu_without_its_lock(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(devices, "has_libtpu", lambda: True)
    monkeypatch.setattr(backends, "tpu_is_attached", lambda: True)
    monkeypatch.setattr(child_state, "parent", object())
    devices.prepare_libtpu()
    assert os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] == "1" and not tpu.is_held()
