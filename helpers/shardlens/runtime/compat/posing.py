"""Let the attached devices answer as those of another machine would, while a program is traced for it."""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from types import FrameType
from typing import Any
from unittest.mock import patch

import jax

from shardlens.runtime.compat.gpu_libraries import cudnn_posing
from shardlens.runtime.compat.patches import patched_in_this_thread
from shardlens.runtime.compat.versions import private_api

_NEED_THE_TRUTH = ("jax._src.", "jaxlib.", "shardlens.runtime.")
"""Modules that handle the real devices."""
_CHOOSE_BY_CHIP = ("tpu_info", "gpu_info", "pallas.mosaic.core")
"""Those among them that ask on behalf of a kernel."""
_one_at_a_time = threading.RLock()


@cache
def _pose() -> Any:
    """It holds for one thread, and is part of the key of JAX's caches: no trace is reused under another pose."""
    return jax.make_user_context(None)


def _is_told(frame: FrameType | None) -> bool:
    if frame and frame.f_code is jax.default_backend.__code__:
        frame = frame.f_back
    if frame is None or frame.f_code.co_name == "<module>":  # What an import works out outlasts the trace.
        return False
    module = frame.f_globals.get("__name__", "")
    return module.endswith(_CHOOSE_BY_CHIP) or not module.startswith(_NEED_THE_TRUTH)


def _attribute(kind: type, name: str, facts: dict[str, Any], asked: set[str]) -> property:
    real: Any = vars(kind).get(name)
    key = tuple(facts.items())

    def get(instance: Any) -> Any:
        if _pose().value == key and _is_told(sys._getframe(1)):
            asked.add(name)
            return facts[name]
        if real is None:
            raise AttributeError(name)
        return real.__get__(instance, kind)

    return property(get, real and real.__set__)


@private_api
def _asked_of() -> dict[type, set[str]]:
    from jax._src.lib import _jax

    return {
        _jax.Client: {"platform"},
        _jax.Device: {"platform", "device_kind", "num_cores", "core_count", "compute_capability"},
        jax.sharding.AbstractDevice: {"platform", "device_kind", "num_cores"},
    }


@private_api
def _callbacks_on_the_cpu() -> AbstractContextManager:
    """To lower `jax.debug.print` and its like, JAX wants the platform's backend, only to keep the function in it."""
    from jax._src.interpreters.mlir import ModuleContext
    from jax._src.xla_bridge import get_backend

    def backend(context: Any, optional: bool = False) -> Any:
        return real(context, optional) if optional else context.backend or get_backend()

    real = ModuleContext.get_backend
    return patched_in_this_thread(ModuleContext, "get_backend", backend)


@contextmanager
def devices_posing(facts: dict[str, Any]) -> Iterator[set[str]]:
    """In this block and thread, devices and backends have these attributes. Gives the names of those that were read."""
    asked: set[str] = set()
    with _one_at_a_time, _pose()(tuple(facts.items())), _callbacks_on_the_cpu(), ExitStack() as stack:
        for kind, names in _asked_of().items():
            for name in names & facts.keys():
                stack.enter_context(patch.object(kind, name, _attribute(kind, name, facts, asked), create=True))
        if "compute_capability" in facts:
            stack.enter_context(cudnn_posing(facts["compute_capability"]))
        yield asked
