"""Pallas's interpret mode."""

from contextlib import ExitStack
from functools import partial
from inspect import unwrap
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import jax
import numpy as np

from shardlens.model.errors import ShardlensError
from shardlens.model.kernel_launch import UNKNOWN_LINE, BufferRegion, KernelStep
from shardlens.model.source import Source, is_library
from shardlens.runtime.compat.versions import private_api

_NEEDS_ID = "A barrier needs `compiler_params=pltpu.CompilerParams(collective_id=0)`."


@private_api
def reset_interpreter() -> None:
    from jax.experimental.pallas import tpu

    tpu.reset_tpu_interpret_mode_state()


@private_api
def interpreting(recorder: Any) -> Any:
    """A context in which every Pallas TPU kernel is interpreted, and tells `recorder` (a Recorder) of each step."""
    from jax._src import callback, source_info_util
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter
    from jax._src.pallas.pallas_call import pallas_call_p
    from jax.experimental.pallas import tpu

    class Params(tpu.InterpretParams):
        """Equal to no other, so that JAX reuses no trace that was made for another recorder, or for none."""

    params, bind, walk, invoke = Params(), pallas_call_p.bind, interpreter._interpret_jaxpr, callback.io_callback_impl
    in_kernel: list[Any] = []

    class Relay(partial):  # Marks the callbacks that are ours.
        pass

    def line() -> Source:
        """A step inside one of JAX's helpers may have no line of its own, and takes that of the call around it."""
        frames = source_info_util.user_frames(source_info_util.current().traceback)
        lines = [Source(f.file_name, f.start_line) for f in frames if not is_library(f.file_name)]
        return [*lines, *in_kernel[-1:], UNKNOWN_LINE][0]

    def io_callback(function: Any, shapes: Any, *args: Any, **options: Any) -> Any:
        source = line() if in_kernel else None

        def relay(*values: Any) -> Any:
            blank = partial(jax.tree.map, lambda shape: np.zeros(shape.shape, shape.dtype), shapes)
            return recorder.guard(lambda: _interpret_step(recorder, function, values, source), blank, source)

        return callback.io_callback(Relay(relay), shapes, *args, **options)

    def walk_with_names(jaxpr: Any, *args: Any, token: Any, **context: Any) -> Any:
        def name(label: str, is_semaphore: bool, token: Any, ids: Any) -> Any:
            recorder.name(label, ids, is_semaphore=is_semaphore)
            return token

        labels = jaxpr.debug_info.arg_names or ()
        for label, var, ids in zip(labels, jaxpr.invars, args[len(jaxpr.constvars) :], strict=False):
            if label and hasattr(var.aval, "inner_aval") and isinstance(ids, jax.Array):
                is_semaphore = getattr(var.aval, "memory_space", None) is tpu.SEMAPHORE
                token = io_callback(partial(name, label, is_semaphore), interpreter.TOKEN_SHAPE_DTYPE, token, ids)
        in_kernel.append(line())
        try:
            return walk(jaxpr, *args, token=token, **context)
        except ValueError as error:  # From JAX 0.12.2 on, such a barrier is refused before the kernel runs.
            if "collective_id has to be specified" in str(error):
                raise ShardlensError(_NEEDS_ID) from None
            raise
        finally:
            in_kernel.pop()

    def invoke_directly(*args: Any, callback: Any, **rest: Any) -> Any:
        """JAX first copies the arguments to a device, and a large copy needs a thread when all may be waiting."""
        if isinstance(callback.callback_func, Relay):
            return [np.asarray(each) for each in callback(*args)]
        return invoke(*args, callback=callback, **rest)

    with ExitStack() as stack:
        stack.enter_context(tpu.force_tpu_interpret_mode(params))  # It misses a `pallas_call` made earlier.
        stack.enter_context(patch.object(pallas_call_p, "bind", lambda *a, **p: bind(*a, **p | {"interpret": params})))
        stack.enter_context(patch.object(interpreter, "callback", SimpleNamespace(io_callback=io_callback)))
        stack.enter_context(patch.object(interpreter, "_interpret_jaxpr", walk_with_names))
        stack.enter_context(patch.object(callback, "io_callback_impl", invoke_directly))
        return stack.pop_all()


def _interpret_step(recorder: Any, function: Any, values: tuple, source: Any) -> Any:
    """Run one of the interpreter's callbacks, without its own handling of errors, and tell `recorder` of it."""
    from jax._src.pallas.mosaic.interpret.utils import to_range

    bare, token = unwrap(getattr(function, "func", function)), values[0]

    def call() -> Any:
        return bare(*getattr(function, "args", ()), *values, **getattr(function, "keywords", {}))

    def region(device: int, buffer: int, transforms: Any) -> BufferRegion:
        parts = to_range(jax.tree.map(int, transforms))
        index = (range(p.start, p.stop, p.step or 1) if isinstance(p, slice) else p for p in parts)
        return recorder.region(device, buffer, index)

    match bare.__name__, [v.item() if getattr(v, "shape", None) == () else v for v in values[1:]]:
        case "_initialize_shared_memory", [device, devices, cores]:
            recorder.enter(device, devices, cores)
        case "_barrier", [device]:
            recorder.meet(device)
            return token
        case "_validate", _:
            return token
        case "_clean_up_shared_memory", [device]:
            recorder.leave(device)
            return token
        case "_allocate_buffer", [device, *_]:
            token, buffer = call()
            recorder.allocate(device, int(buffer), values[4])
            return token, buffer
        case "get_barrier_semaphore", [_, semaphore] if semaphore is not None:
            recorder.barrier(semaphore)
        case "get_barrier_semaphore", _:
            raise ShardlensError(_NEEDS_ID)
        case ("get" | "store" | "swap") as name, [device, _, _, buffer, at, *_]:
            recorder.take(device, KernelStep("read" if name == "get" else "write", source, region(device, buffer, at)))
        case ("semaphore_wait" | "dma_wait") as name, [device, _, semaphore, amount]:
            step = KernelStep("wait", source, semaphore=semaphore, amount=amount)
            recorder.take(device, step, in_bytes=name == "dma_wait")
        case "semaphore_signal", [device, _, semaphore, amount, peer, _]:
            peer, token = recorder.peer(device, peer), call()
            recorder.take(device, KernelStep("signal", source, peer=peer, semaphore=semaphore, amount=amount))
            return token
        case "dma_start", [device, _, _, origin, origin_at, _, goal, goal_at, receive, send, peer, *_]:
            peer, token = recorder.peer(device, peer), call()
            ends = region(device, origin, origin_at), region(device, goal, goal_at)
            size = recorder.copied_bytes(device, *ends)
            recorder.take(device, KernelStep("copy", source, *ends, peer, receive, send, size), in_bytes=True)
            return token
    return call()
