"""Show that a long step is still working."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def progress(label: str, every: float = 5.0) -> Iterator[None]:
    """Keep one line on stderr up to date while the block runs. A block that is quick prints nothing."""
    done = threading.Event()
    start = time.monotonic()

    def tick() -> None:
        line = ""
        while not done.wait(every):
            line = f"{label}: {time.monotonic() - start:.0f} s"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        if line:
            print(f"\r{label} took {time.monotonic() - start:.0f} s.", file=sys.stderr, flush=True)

    thread = threading.Thread(target=tick, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
