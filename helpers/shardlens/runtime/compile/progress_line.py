"""Show that a long step is still working."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

QUIET = ContextVar("quiet", default=False)
"""Set where a bar already shows the progress of a larger task."""


class ProgressLine:
    """A status on stderr, with the seconds so far.

    A terminal or a notebook redraws one line. A pipe or a file cannot, so it gets a new line for each new status.
    """

    def __init__(self) -> None:
        self.status = self._line = ""
        self._start = time.monotonic()
        self._redraws = type(sys.stderr).__module__.startswith("ipykernel")
        with suppress(AttributeError, ValueError):  # A logger in its place may only write, and it may be closed.
            self._redraws |= sys.stderr.isatty()

    def show(self, status: str, end: str = "") -> None:
        """The last call gives an `end` that closes the line."""
        line = f"{status} {time.monotonic() - self._start:.0f} s{end}"
        if self._redraws and line != self._line:
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        elif status != self.status:
            print(line.rstrip(), file=sys.stderr, flush=True)
        self.status, self._line = status, line


@contextmanager
def progress(label: str, every: float) -> Iterator[None]:
    """Show `label` and the time so far while the block runs. A block that is quick prints nothing."""
    done, line, quiet = threading.Event(), ProgressLine(), QUIET.get()

    def tick() -> None:
        while not quiet and not done.wait(every):
            line.show(f"{label}:")
        if line.status:
            line.show(f"{label} took", ".\n")

    thread = threading.Thread(target=tick, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
