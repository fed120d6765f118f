"""The choice of devices. No chip is at hand, so a CPU client registered under another name stands in for one."""

import os
import subprocess
import sys

import jax
import pytest

import shardlens as sl
from shardlens.runtime import compat, devices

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
    choice = devices.choose(wanted, {"cpu": wanted, **attached})
    assert choice.backend == backend
    assert sentence in choice.sentence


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


def test_a_chip_that_is_busy_leaves_the_cpu():
    busy = STAND_IN.format(body="raise RuntimeError('in use by process 7')")
    done = run(busy + "sl.setup(devices=4)\nassert jax.device_count() == 4", JAX_PLATFORMS="standin")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("Running on 4 CPU devices. The accelerator did not start")
    assert "in use by process 7" in done.stdout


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
    monkeypatch.setattr(compat, "jax_has_started", lambda: False)
    with pytest.raises(sl.ShardlensError, match="past the limit of 4,096"):
        sl.setup(devices=10**6)


def test_an_old_jax_is_told_how_to_upgrade(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.7.2")
    with pytest.raises(sl.ShardlensError, match=r"this is JAX 0\.7\.2.*pip install --upgrade.*restart"):
        sl.setup()


@pytest.mark.parametrize("attached", [False, True])
def test_libtpu_is_told_to_stay_at_home_only_without_a_chip(monkeypatch, attached):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(devices, "has_libtpu", lambda: True)
    monkeypatch.setattr(compat, "tpu_is_attached", lambda: attached)
    devices.prepare_libtpu()
    assert os.environ.get("TPU_SKIP_MDS_QUERY") == (None if attached else "1")
    assert bool(os.environ) != attached
