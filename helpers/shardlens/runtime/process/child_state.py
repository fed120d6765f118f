"""What a child process of shardlens knows: the way back to its parent, and when its current call must end."""

import ctypes
import faulthandler
import io
import math
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

MAX_PRINTED = 100_000
"""Characters of one call's prints that are passed on, for each stream."""
IDLE = "I0000 The worker is waiting, and uses no processor time."

LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_PR_SET_PDEATHSIG = 1

parent: "Parent | None" = None
"""Set in a process that shardlens has started. Such a process may die, so it needs no worker of its own."""
deadline = math.inf
"""When the current call will be stopped, by `time.monotonic`."""


class Parent:
    """The way back to the process that started this one. Making it takes over the standard streams."""

    def __init__(self) -> None:
        global parent
        parent = self
        if LIBC:  # Works even while native code keeps Python's threads from running.
            LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            with suppress(OSError):  # If memory runs out, this process is the one to end.
                Path("/proc/self/oom_score_adj").write_text("1000")
        if sys.platform != "win32":
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        self._incoming, self._outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        self._lock = threading.Lock()
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)  # Native libraries log to both.
        faulthandler.enable(2, all_threads=False)

    def send(self, kind: str, value: Any) -> None:
        message = pickle.dumps((kind, value))
        with self._lock:
            self._outgoing.write(message)
            self._outgoing.flush()

    def receive(self) -> Any:
        return pickle.load(self._incoming)

    def listen(self, hear: Callable[[Any], None]) -> None:
        """Give each message from the parent to `hear`, on a thread. This process ends when the parent has gone."""

        def read() -> None:
            try:
                while True:
                    hear(self.receive())
            finally:
                os._exit(1)

        threading.Thread(target=read, daemon=True).start()


class PrintRelay(io.TextIOBase):
    """Stands in for `sys.stdout` or `sys.stderr`, and sends up to `room` characters as messages of this kind."""

    def __init__(self, kind: str, room: int = MAX_PRINTED) -> None:
        self._kind, self._room = kind, room

    def write(self, text: str) -> int:
        if parent and self._room >= 0:
            cut = "\n[The rest is left out.]\n" if len(text) > self._room else ""
            parent.send(self._kind, text[: self._room] + cut)
            self._room -= len(text)
        return len(text)


@contextmanager
def prints_relayed() -> Iterator[None]:
    """What Python code prints in this block appears in the caller's process, as it is printed."""
    with redirect_stdout(PrintRelay("stdout")), redirect_stderr(PrintRelay("stderr")):  # type: ignore[type-var]
        yield
