"""The worker's own side: `python -m shardlens.runtime.process.worker_main`.

It reads calls from standard input, and writes pickled messages, each a kind and a value, to standard output. Whatever
native code prints goes to standard error, which is a file that holds the log of the latest call.
"""

import faulthandler
import importlib
import math
import os
import pickle
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import shardlens
from shardlens.runtime.process import child_state
from shardlens.runtime.process.child_state import IDLE, LIBC, Parent

_PRELOADED_MODULES = ("shardlens.readers.hlo", "shardlens.runtime.compile.from_jax")
_PRELOADED_NAMES = ("inspect", "exercise")
"""The public names whose loading the first check would wait for."""


def _answer(call: bytes) -> tuple[str, bytes]:
    try:
        function, args = pickle.loads(call)
        return "returned", pickle.dumps(function(*args))
    except BaseException as error:
        try:
            packed = pickle.dumps(error)
            pickle.loads(packed)
        except Exception:
            packed = pickle.dumps(RuntimeError("".join(traceback.format_exception(error))))
        return "raised", packed


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Past it, the process logs where each thread has got to, and exits. That timer needs no GIL."""
    child_state.deadline, over = time.monotonic() + seconds, threading.Event()

    def note_if_idle() -> None:
        if not over.wait(0.8 * seconds):
            used = time.process_time()
            if not over.wait(0.15 * seconds) and time.process_time() - used < 0.005 * seconds:
                os.write(2, f"{IDLE}\n".encode())

    threading.Thread(target=note_if_idle, daemon=True).start()
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        over.set()
        child_state.deadline = math.inf


def _warm_up(is_wanted: Callable[[], bool]) -> None:
    """Pay for what is slow the first time, until a call comes."""
    from shardlens.runtime import devices
    from shardlens.runtime.compile import xla

    imports = [partial(importlib.import_module, name) for name in _PRELOADED_MODULES]
    imports += [partial(getattr, shardlens, name) for name in _PRELOADED_NAMES]
    steps: list[Callable[[], object]] = [xla.stopping_is_sound, *imports, devices.warm_up_jit]
    for step in steps:
        if is_wanted():
            return
        step()


def main() -> None:
    caller = Parent()
    calls: queue.SimpleQueue[tuple[bytes, float | None]] = queue.SimpleQueue()
    caller.listen(calls.put)
    with suppress(Exception):  # What fails here fails again in a call, where it can be told.
        _warm_up(lambda: not calls.empty())
    while True:
        call, limit = calls.get()
        os.ftruncate(2, 0)
        os.lseek(2, 0, os.SEEK_SET)
        caller.send("began", None)
        with _time_limit(limit) if limit else nullcontext():
            answer = _answer(call)
        caller.send(*answer)
        if LIBC and calls.empty():  # Or glibc keeps what the largest compile has used.
            LIBC.malloc_trim(0)


if __name__ == "__main__":
    main()
