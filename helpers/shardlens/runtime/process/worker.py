"""A long-lived child process, for work that can abort, hang or crash without taking the user's Python with it."""

import atexit
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from shardlens.model.errors import ShardlensError
from shardlens.model.source import Source
from shardlens.model.units import printable
from shardlens.runtime.process import child_state

START_SECONDS = 180

_GRACE = 2.0
"""Seconds that a process past its time limit gets to log where it is."""
_READ_AT_START = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
_MAIN = "shardlens.runtime.process.worker_main"
_NOT_INHERITED = ("JAX_COORDINATOR", "JAX_LOCAL_DEVICE_IDS", "JAX_PLATFORM", "JAX_FORCE_TPU_INIT", "JAX_CROSS_HOST")
_DUMP_FLAG = re.compile(r"""--xla_dump_\w+(?:=(?:"[^"]*"|'[^']*'|\S*))?""")
_PYTHON_REPORT = re.compile(r"^(?:Fatal Python error|Windows fatal exception|Timeout \(\d)", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)
_LOG_PREFIX = re.compile(r"^(?:[IWEF]\d{4} |\d{4}-\d\d-\d\d )[\d:. ]+(?:[IWEF] )?(?:\S*/)?")
_NOISE = re.compile(r"\s*(?:@ |\*\*\* |PC: |$)|[IW]\d{4} |WARNING: |.*hugepage_text\.cc")
_LOG_LINES = 6

_Result = TypeVar("_Result")


class WorkerLost(ShardlensError):
    """The worker died during a call, or was stopped at the call's time limit. The next call gets another."""

    def __init__(self, code: int, log: str, *, overdue: bool = False) -> None:
        self.timed_out = overdue or "Timeout (" in log
        self.idle = child_state.IDLE in log
        """Whether it was waiting, and not computing, when its time ran out."""
        self.killed = code == -9 and not self.timed_out
        """From outside, as the system does when memory runs out."""
        self.how = describe_exit(code)
        native, *python = _PYTHON_REPORT.split(log, maxsplit=1)
        lines = [line for line in native.splitlines() if not _NOISE.match(line)]
        fatal = next((index for index, line in enumerate(lines) if re.match(r"F\d{4} ", line)), -_LOG_LINES)
        self.last_words = "\n".join(printable(_LOG_PREFIX.sub("", line))[:500] for line in lines[fatal:][:_LOG_LINES])
        self.stack = tuple(
            Source(file.encode().decode("unicode_escape") if os.sep == "/" else file, int(line))
            for file, line in _FRAME.findall("".join(python))
        )
        """Where its Python code was, innermost first."""
        super().__init__(f"The worker process {self.how}.\n{self.last_words}".strip())


def describe_exit(code: int) -> str:
    return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"


def child_environment() -> dict[str, str]:
    """The environment for a child process.

    It imports what this one would, and leaves the accelerators and the dump folder to this one.
    """
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    path = [*(entry for entry in sys.path if entry and isinstance(entry, str)), str(Path(__file__).parents[3])]
    return kept | {
        "JAX_PLATFORMS": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "TPU_SKIP_MDS_QUERY": "1",
        "XLA_FLAGS": _DUMP_FLAG.sub("", kept.get("XLA_FLAGS", "")).strip(),
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(path)),
    }


class ChildProcess:
    """A Python process that runs `module` and exchanges pickled messages with this one. It leads its own session.

    `hear` gets each message, a kind and a value, on a thread of its own. The last is of the kind "ended".
    """

    def __init__(self, module: str, environment: dict[str, str], hear: Callable[[tuple[str, Any]], None]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `end`)
        self._outcome: tuple[int, str] | None = None
        started: Future[subprocess.Popen] = Future()
        arguments = module, environment, hear, started
        threading.Thread(target=self._listen, args=arguments, name="shardlens worker", daemon=True).start()
        self.popen = started.result()

    def _listen(self, module: str, environment: dict[str, str], hear: Callable, started: Future) -> None:
        """Start it and read its messages. Linux ends a child with the thread that started it, so one does both."""
        try:
            popen = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the caller, who then ends the worker if it is busy.
            )
        except Exception as error:
            started.set_exception(ShardlensError(f"The worker process, {sys.executable!r}, cannot start: {error}"))
            return
        started.set_result(popen)
        assert popen.stdout
        with popen.stdout, suppress(Exception):  # Its last message may be cut off anywhere.
            while True:
                hear(pickle.load(popen.stdout))
        hear(("ended", None))

    def send(self, message: object) -> None:
        assert self.popen.stdin
        with suppress(OSError):  # It has died, and `hear` will be told.
            pickle.dump(message, self.popen.stdin)
            self.popen.stdin.flush()

    def end(self) -> tuple[int, str]:
        """Kill it, with whatever it has started. Returns its exit code, and the end of its log."""
        if self._outcome is None:
            if sys.platform != "win32":
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.popen.pid, signal.SIGKILL)
            self.popen.kill()
            code = self.popen.wait()
            assert self.popen.stdin
            with suppress(OSError):
                self.popen.stdin.close()
            with self._log:
                self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - (1 << 20)))
                self._outcome = code, self._log.read().decode(errors="replace")
        return self._outcome


class _Process(ChildProcess):
    """One life of a worker."""

    def __init__(self) -> None:
        self.flags = start_flags()
        self._messages: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        super().__init__(_MAIN, child_environment(), self._messages.put)

    def receive(self, deadline: float) -> tuple[str, Any]:
        while time.monotonic() < deadline:
            with suppress(queue.Empty):
                return self._messages.get(timeout=0.1)  # Not every interrupt wakes a long wait.
        return "overdue", None


def start_flags() -> tuple[str | None, ...]:
    """What a process reads only once, so that a change needs a new one."""
    return tuple(os.environ.get(name) for name in _READ_AT_START)


class Worker:
    """Runs one call at a time, for any thread. Its process starts when first needed, and again after it is lost."""

    def __init__(self) -> None:
        self._forget()
        atexit.register(self.stop)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._process: _Process | None = None
        self._turn = threading.Lock()

    @property
    def pid(self) -> int | None:
        return self._process.popen.pid if self._process else None

    def start(self) -> None:
        """Begin to start the process, and return at once."""
        if child_state.parent is None and self._turn.acquire(blocking=False):
            try:
                self._running()
            finally:
                self._turn.release()

    def stop(self) -> tuple[int, str]:
        """End the process. Returns its exit code, and the end of its log."""
        process, self._process = self._process, None
        return process.end() if process else (0, "")

    def call(self, function: Callable[..., _Result], *args: Any, limit: float | None = None) -> _Result:
        """`function(*args)` in the worker, for at most `limit` seconds. Raises what it raises, or `WorkerLost`.

        The function, its arguments and its result travel by pickle. In a worker, this is a plain call.
        """
        if child_state.parent is not None:
            return function(*args)
        call = pickle.dumps((function, args))
        while not self._turn.acquire(timeout=0.1):
            pass
        try:
            kind, value = self._exchange(call, limit)
        except BaseException:  # Such as Ctrl-C. Nothing short of this stops a compiler.
            self.stop()
            raise
        finally:
            self._turn.release()
        if kind == "lost":
            self.start()
            raise value
        if kind == "raised":
            raise pickle.loads(value)
        return pickle.loads(value)

    def _running(self) -> _Process:
        if self._process and (self._process.flags != start_flags() or self._process.popen.poll() is not None):
            self.stop()
        self._process = self._process or _Process()
        return self._process

    def _hand_over(self, call: bytes, limit: float | None) -> _Process:
        """A process that has died while it was idle is replaced without a word."""
        for _ in range(2):
            process = self._running()
            process.send((call, limit))
            deadline, kind = time.monotonic() + START_SECONDS, ""
            while kind not in ("began", "ended", "overdue"):
                kind, _ = process.receive(deadline)
            if kind == "began":
                return process
            lost = WorkerLost(*self.stop())
        raise ShardlensError(
            f"The worker process, in which shardlens compiles, did not start: it {lost.how}. Check that "
            f'`{sys.executable} -c "import jax, shardlens"` works, and check XLA_FLAGS.\n{lost.last_words}'.strip()
        )

    def _exchange(self, call: bytes, limit: float | None) -> tuple[str, Any]:
        process = self._hand_over(call, limit)
        deadline = time.monotonic() + (float("inf") if limit is None else limit + _GRACE)
        while True:
            kind, value = process.receive(deadline)
            if kind in ("stdout", "stderr"):
                getattr(sys, kind).write(value)
            elif kind in ("returned", "raised"):
                return kind, value
            else:
                return "lost", WorkerLost(*self.stop(), overdue=kind == "overdue")


WORKER = Worker()
"""The one that `inspect`, the widgets and the checks share."""
ASSIGNED = ContextVar("worker", default=WORKER)
"""The one that compiles for this thread. A sweep gives each of its threads another."""
