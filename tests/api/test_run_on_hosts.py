"""`sl.run_on_hosts`, with real processes. Each start takes seconds, so a test asks several things of one."""

import os
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import psutil
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardlens as sl
from tests.facts import assert_facts, facts


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_gone(pid):
    deadline = time.monotonic() + 30
    while not is_gone(pid):
        assert time.monotonic() < deadline, f"process {pid} is still running"
        time.sleep(0.05)


def test_two_hosts_form_one_cluster_on_loopback(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "tpu,cpu")
    total = jax.jit(lambda x: x.sum())

    def work(scale):
        from jax.experimental import mesh_utils

        mesh = Mesh(mesh_utils.create_hybrid_device_mesh((1, 4), (2, 1), process_is_granule=True), ("dp", "tp"))
        rows = np.full((2, 4), scale * (jax.process_index() + 1), np.float32)
        x = jax.make_array_from_process_local_data(NamedSharding(mesh, P("dp")), rows)
        print("shape", x.shape, "\x1b[31m")
        print("on stderr", file=sys.stderr)
        summed, me = total(x).block_until_ready(), psutil.Process()
        return {
            "sum": summed,
            "devices": (jax.process_index(), jax.local_device_count(), jax.device_count()),
            "addresses": {each.laddr.ip.removeprefix("::ffff:") for each in me.net_connections()},
            "libtpu": sys.platform == "linux" and any("libtpu" in each.path for each in me.memory_maps()),
            "shards": sl.show(x),
            "pids": (me.pid, subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid),
        }

    run = sl.run_on_hosts(work, 10)
    for host, result in enumerate(run.results):
        assert isinstance(result["sum"], np.ndarray) and result["sum"] == 240
        assert result["devices"] == (host, 4, 8)
        assert result["addresses"] == {"127.0.0.1"} and not result["libtpu"]
        assert [shard.value is not None for shard in result["shards"].shards] == [i // 4 == host for i in range(8)]
        for pid in result["pids"]:
            assert_gone(pid)
    assert repr(run).splitlines()[2:] == [r"host 1 | shape (4, 4) \x1b[31m", "host 1 | on stderr"]


def test_an_error_is_reported_with_its_line_and_stops_the_other_host(tmp_path):
    def work():
        (tmp_path / str(os.getpid())).touch()
        if jax.process_index() == 1:
            print("about to fail")
            raise KeyError("no such shard")
        time.sleep(600)

    with pytest.raises(sl.ShardlensError) as caught:
        sl.run_on_hosts(work, devices=1)
    lines = str(caught.value).splitlines()
    assert_facts(lines[0], "Host 1 failed", "stopped")
    assert_facts(lines[1], "Host 1", "printed")
    assert lines[2] == "  about to fail"
    assert lines[-2:] == ['    raise KeyError("no such shard")', "KeyError: 'no such shard'"]
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert pids and all(map(is_gone, pids))


def test_a_crash_is_reported_with_its_signal_and_traceback():
    def crash():
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()

    with pytest.raises(sl.ShardlensError, match=r"(?s)Host 0 died.* signal 6 .*line \d+ in crash"):
        sl.run_on_hosts(crash, hosts=1)


def test_a_timeout_says_where_the_host_was():
    def dawdle():
        print(os.getpid())
        time.sleep(600)

    with pytest.raises(sl.ShardlensError, match=r"(?s)stopped after 1 s.*in dawdle\n +time.sleep\(600\)") as caught:
        sl.run_on_hosts(dawdle, hosts=1, timeout=1)
    assert is_gone(int(str(caught.value).splitlines()[2]))


def test_endless_prints_are_cut_off():
    (printed,) = sl.run_on_hosts(lambda: [print("x" * 1023) for _ in range(2000)], hosts=1, devices=1).printed
    assert printed.splitlines() == ["x" * 1023] * 1024 + ["", "[The rest is left out.]"]


CALLER = """
import os, pathlib, signal, sys, time
import shardlens as sl

def work(path, parent, number):
    pathlib.Path(path).write_text(str(os.getpid()))
    os.kill(parent, number)
    time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    sl.run_on_hosts(work, sys.argv[1], os.getpid(), int(sys.argv[2]), hosts=1)
except KeyboardInterrupt:
    import psutil
    print("children:", psutil.Process().children())
"""


@pytest.mark.parametrize(("number", "printed"), [(signal.SIGINT, "children: []\n"), (signal.SIGKILL, "")])
def test_no_worker_outlives_an_interrupted_or_killed_caller(tmp_path, number, printed):
    command = [sys.executable, "-c", CALLER, tmp_path / "pid", str(int(number))]
    assert subprocess.run(command, capture_output=True, text=True, timeout=300).stdout == printed
    assert_gone(int((tmp_path / "pid").read_text()))


def test_a_mesh_from_this_process_is_refused_before_any_start():
    mesh = Mesh(jax.devices(), ("x",))
    with pytest.raises(sl.ShardlensError, match="inside the function"):
        sl.run_on_hosts(lambda: mesh)


@pytest.mark.parametrize(
    ("fn", "options", "says"),
    [
        ("print(1)", {}, "takes a function"),
        (print, {"hosts": 0}, facts("hosts", "1 to 8")),
        (print, {"hosts": 500}, "hosts must be"),
        (print, {"devices": 2.5}, "devices must be"),
        (print, {"timeout": float("nan")}, "timeout must be"),
    ],
)
def test_bad_input(fn, options, says):
    with pytest.raises(sl.ShardlensError, match=says):
        sl.run_on_hosts(fn, **options)
