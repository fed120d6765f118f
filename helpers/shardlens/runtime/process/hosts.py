"""Start processes that form one JAX cluster on loopback, hear from them, and always end them."""

import io
import pickle
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import jax

from shardlens.model.errors import ShardlensError
from shardlens.model.source import is_library
from shardlens.model.units import printable
from shardlens.runtime.process import child_state, host_main
from shardlens.runtime.process.host_main import LOOPBACK, Frames
from shardlens.runtime.process.shipping import CodePickler
from shardlens.runtime.process.worker import START_SECONDS, ChildProcess, child_environment, describe_exit

_GRACE = 2.0
"""Seconds for the other hosts to fail too, or to say where they are."""
_LOG_LINES = 25


class _Host(ChildProcess):
    """One host's process, and the latest that it has said."""

    def __init__(self, number: int, devices: int) -> None:
        self.number, self.printed = number, io.StringIO()
        self.said: dict[str, Any] = {}
        super().__init__(host_main.__name__, _environment(devices), self._hear)

    @property
    def failed(self) -> bool:
        return "raised" in self.said or ("ended" in self.said and "returned" not in self.said)

    def _hear(self, message: tuple[str, Any]) -> None:
        kind, value = message
        if kind == "printed":
            self.printed.write(value)
        else:
            self.said[kind] = value

    def account(self) -> str:
        """What has become of it, in words that follow its name."""
        if "raised" in self.said:
            frames, error = self.said["raised"]
            return f"raised an error:\n{_traceback(frames)}{error}"
        if "returned" in self.said:
            return "had returned."
        if "ended" in self.said:
            code, text = self.end()
            how, log = describe_exit(code), text.partition("\nExtension modules:")[0].strip().splitlines()
            return "\n".join([f"died: it {how}. Its log ends:" if log else f"died: it {how}.", *log[-_LOG_LINES:]])
        if self.said.get("at"):
            own = [frame for frame in self.said["at"] if not is_library(frame[0])]
            return f"was still running, at:\n{_traceback(own)}".rstrip()
        return "was still running." if "started" in self.said else "was still starting."


def _environment(devices: int) -> dict[str, str]:
    """CPU devices only, so that a chip stays with the notebook; and no proxy, which gRPC would use for loopback too."""
    kept = {name: value for name, value in child_environment().items() if not name.lower().endswith("_proxy")}
    kept["JAX_ENABLE_X64"] = str(jax.config.values["jax_enable_x64"])
    return kept | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_CPU_COLLECTIVES_IMPLEMENTATION": "gloo"}


def _traceback(frames: Frames) -> str:
    return "".join(traceback.format_list([traceback.FrameSummary(*frame) for frame in frames]))


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def _wait(until: Callable[[], bool], seconds: float) -> bool:
    """Whether the condition came true in time."""
    deadline = time.monotonic() + seconds
    while not until():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.02)
    return True


def _failure(headline: str, hosts: Sequence[_Host]) -> ShardlensError:
    """Hosts with the same story share it, and those that failed come last, where the eye lands."""
    stories: dict[str, list[str]] = {}
    for host in sorted(hosts, key=lambda host: host.failed):
        stories.setdefault(host.account(), []).append(str(host.number))
    parts = [headline]
    for host in hosts:
        if last := host.printed.getvalue().splitlines()[-_LOG_LINES:]:
            parts += [f"Host {host.number} printed:", *(f"  {line}" for line in last)]
    for story, numbers in stories.items():
        parts.append(f"{'Host' if len(numbers) == 1 else 'Each of hosts'} {', '.join(numbers)} {story}")
    return ShardlensError("\n".join(map(printable, "\n".join(parts).split("\n"))))


def run(fn: Callable[..., Any], args: tuple, count: int, devices: int, timeout: float) -> list[tuple[Any, str]]:
    """For each host, what `fn(*args)` returned and what it printed."""
    packed = io.BytesIO()
    try:
        CodePickler(packed).dump((fn, args))
    except Exception as error:
        raise ShardlensError(
            f"The function cannot be sent to other processes: {error}. It, or an argument, uses something that belongs "
            "to this process, such as a mesh, a sharding, a device or an open file. Make that inside the function."
        ) from None
    call, port, hosts = packed.getvalue(), _free_port(), []
    with ExitStack() as cleanup:
        for number in range(count):
            hosts.append(_Host(number, devices))
            cleanup.callback(hosts[-1].end)
        for host in hosts:
            host.send((host.number, count, port, list(sys.path), call))

        def all_over() -> bool:
            return all(host.failed or "returned" in host.said for host in hosts)

        def one_failed() -> bool:
            return any(host.failed for host in hosts)

        if not _wait(lambda: one_failed() or all("started" in each.said for each in hosts), START_SECONDS):
            raise _failure(
                f"The hosts did not find each other in {START_SECONDS} s. They need to connect to {LOOPBACK}; check "
                "that no firewall forbids it, and that the machine has memory to spare.",
                hosts,
            )
        # In a check, stop while there is still time to say where each host is.
        timeout = min(timeout, max(1.0, round(child_state.deadline - time.monotonic() - _GRACE, 0)))
        if not _wait(lambda: one_failed() or all_over(), timeout):
            for host in hosts:
                host.send("where")
            _wait(lambda: all("at" in each.said for each in hosts), _GRACE)
            raise _failure(
                f"The hosts were stopped after {timeout:g} s. Every host must run the same programs in the same "
                "order, or some wait for ever; if they are only slow, pass a larger timeout=.",
                hosts,
            )
        if first := next((host for host in hosts if host.failed), None):
            _wait(all_over, _GRACE)
            raise _failure(f"Host {first.number} failed, so every host was stopped.", hosts)
    return [(pickle.loads(host.said["returned"]), host.printed.getvalue()) for host in hosts]
