"""One host of `run_on_hosts`: `python -m shardlens.runtime.process.host_main`.

Its parent first sends it the arguments of `_work`. Every later message asks where the function has got to.
It lives for as long as its standard input is open, since the other hosts may need it after its own function returns.
"""

import io
import pickle
import sys
import threading
import traceback
from typing import Any

import cloudpickle

from shardlens.runtime.process.child_state import Parent, PrintRelay
from shardlens.runtime.process.worker import START_SECONDS

LOOPBACK = "127.0.0.1"
MAX_PRINTED = 1 << 20
"""Characters that are kept of each host's prints."""

Frames = list[tuple[str, int | None, str]]
"""A file, a line and a function for each. The parent looks up the text, since only it has the notebook's cells."""


def _frames(stack: traceback.StackSummary) -> Frames:
    return [(frame.filename, frame.lineno, frame.name) for frame in stack if frame.name != "_work"]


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


def _work(parent: Parent, host: int, hosts: int, port: int, path: list[str], call: bytes) -> None:
    """`call` is the pickled function and arguments, which may hold arrays and so must wait until JAX has started."""
    sys.path[:] = path
    try:
        import jax

        from shardlens.runtime.compat import backends

        backends.keep_collectives_on(LOOPBACK)
        address = f"{LOOPBACK}:{port}"
        jax.distributed.initialize(
            coordinator_address=address,
            coordinator_bind_address=address,
            num_processes=hosts,
            process_id=host,
            cluster_detection_method="deactivate",  # Detection may ask a cloud metadata address.
            initialization_timeout=2 * START_SECONDS,
        )
        jax.devices()  # Every host must take part in this, whatever the function does.
        sys.stdin = io.StringIO()
        sys.stdout = sys.stderr = PrintRelay("printed", MAX_PRINTED)
        parent.send("started", None)
        fn, args = pickle.loads(call)
        result = fn(*args)
        jax.effects_barrier()
        parent.send("returned", _pack(result))
    except BaseException as error:
        told = "".join(traceback.format_exception_only(error)).strip()
        parent.send("raised", (_frames(traceback.extract_tb(error.__traceback__)), told))


def main() -> None:
    parent = Parent()
    job = parent.receive()

    def tell_where(_: object) -> None:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        parent.send("at", _frames(traceback.extract_stack(frame)))

    parent.listen(tell_where)
    _work(parent, *job)
    threading.Event().wait()


if __name__ == "__main__":
    main()
