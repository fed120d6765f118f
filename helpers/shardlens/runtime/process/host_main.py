"""One host of `run_on_hosts`: `python -m shardlens.runtime.process.host_main`.

It reads a `HostJob` from standard input and writes pickled messages, each a kind and a value, to standard output.
It lives for as long as its standard input is open, since the other hosts may need it after its own function returns.
"""

import io
import os
import pickle
import sys
import threading
import traceback
from dataclasses import dataclass
from typing import Any

import cloudpickle

from shardlens.runtime.process.child_state import Parent

LOOPBACK = "127.0.0.1"
START_SECONDS = 180

Frames = list[tuple[str, int | None, str]]
"""A file, a line and a function for each. The parent looks up the text, since only it has the notebook's cells."""


@dataclass(frozen=True)
class HostJob:
    host: int
    hosts: int
    port: int
    path: list[str]
    call: bytes
    """The pickled function and arguments, which may hold arrays and so must wait until JAX has started."""


class _Channel(io.TextIOBase):
    """The way back to the parent, which also stands in for `sys.stdout` and `sys.stderr`."""

    def __init__(self, parent: Parent) -> None:
        self.incoming, self.send = parent.incoming, parent.send

    def write(self, text: str) -> int:
        self.send("printed", text)
        return len(text)


def _frames(stack: traceback.StackSummary) -> Frames:
    return [(frame.filename, frame.lineno, frame.name) for frame in stack if frame.name != "_work"]


def _serve_parent(channel: _Channel) -> None:
    """Each message asks where the function has got to. The end of the input means that the parent has gone."""
    try:
        while pickle.load(channel.incoming):
            frame = sys._current_frames()[threading.main_thread().ident or 0]
            channel.send("at", _frames(traceback.extract_stack(frame)))
    finally:
        os._exit(1)


def _pack(result: Any) -> bytes:
    """JAX arrays travel as NumPy arrays, since their devices stay behind."""
    import jax
    import numpy as np

    class HostPacker(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if not isinstance(value, jax.Array):
                return super().reducer_override(value)
            if not (value.is_fully_addressable or value.is_fully_replicated):
                raise TypeError(
                    "it holds an array with shards on other hosts. Return sl.show(x), the data of "
                    "x.addressable_shards, or a replicated array"
                )
            is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            return np.asarray, (np.asarray(jax.random.key_data(value) if is_key else value),)

    packed = io.BytesIO()
    try:
        HostPacker(packed).dump(result)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"The function's result cannot be sent back: {error}.") from None
    return packed.getvalue()


def _work(job: HostJob, channel: _Channel) -> None:
    try:
        import jax

        from shardlens.runtime.compat import backends

        backends.keep_collectives_on(LOOPBACK)
        address = f"{LOOPBACK}:{job.port}"
        jax.distributed.initialize(
            coordinator_address=address,
            coordinator_bind_address=address,
            num_processes=job.hosts,
            process_id=job.host,
            cluster_detection_method="deactivate",  # Detection may ask a cloud metadata address.
            initialization_timeout=2 * START_SECONDS,
        )
        jax.devices()  # Every host must take part in this, whatever the function does.
        sys.stdin, sys.stdout, sys.stderr = io.StringIO(), channel, channel
        channel.send("started", None)
        fn, args = pickle.loads(job.call)
        result = fn(*args)
        jax.effects_barrier()
        channel.send("returned", _pack(result))
    except BaseException as error:
        told = "".join(traceback.format_exception_only(error)).strip()
        channel.send("raised", (_frames(traceback.extract_tb(error.__traceback__)), told))


def main() -> None:
    channel = _Channel(Parent())
    job = HostJob(**pickle.load(channel.incoming))
    sys.path[:] = job.path
    guard = threading.Thread(target=_serve_parent, args=(channel,))
    guard.start()
    _work(job, channel)
    guard.join()


if __name__ == "__main__":
    main()
