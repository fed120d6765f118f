"""Let cuDNN's attention be traced and compiled where there is no cuDNN and no GPU.

JAX's own code checks the shapes, shards the call and writes it. Only its questions about the machine are answered here,
and the call is hidden from the passes of XLA that would load the library.
"""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import jax

from shardlens.runtime.compat.executables import ParsedModule
from shardlens.runtime.compat.patches import patched_in_this_thread
from shardlens.runtime.compat.versions import private_api
from shardlens.runtime.requirements import numbers

CUDNN_VERSION = 9, 10
MOCKED = "shardlens$"
"""Before the name of a custom call, it makes the GPU's compiler take the call for one that it knows nothing of."""
_NEED_A_GPU = ("__cudnn$fmha", "mosaic_gpu")
_ONE_COMPILE = threading.RLock()


@private_api
def _attention() -> Any:
    from jax._src.cudnn import fused_attention_stablehlo

    return fused_attention_stablehlo


@contextmanager
def cudnn_posing(compute_capability: str) -> Iterator[None]:
    """In this block and thread, JAX finds cuDNN and a GPU of this compute capability."""
    answers: dict[str, Callable[..., Any]] = {
        "check_cudnn_version": lambda: 10_000 * CUDNN_VERSION[0] + 100 * CUDNN_VERSION[1],
        "check_compute_capability": lambda least: numbers(compute_capability) >= numbers(least),
        "is_cuda_compute_capability_equal": lambda other: numbers(compute_capability) == numbers(other),
    }
    with ExitStack() as stack:
        for name in answers.keys() & vars(_attention()).keys():
            stack.enter_context(patched_in_this_thread(_attention(), name, answers[name]))
        yield


@contextmanager
def library_calls_mocked(module: ParsedModule) -> Iterator[None]:
    """Put MOCKED before the calls of `module` that need a GPU, and those that are written as it is partitioned."""
    thread = threading.get_ident()

    class Names(dict):
        def __getitem__(self, key: Any) -> str:
            return MOCKED * (threading.get_ident() == thread) + super().__getitem__(key)

    module.prefix_custom_calls(_NEED_A_GPU, MOCKED)
    with _ONE_COMPILE, patch.object(_attention(), "_custom_name_maps", Names(_attention()._custom_name_maps)):
        yield


@private_api
def portable_partitioners(module: bytes) -> dict[bytes, Any]:
    """The Python callbacks that partition `module`, in a form for another process. Empty unless all are cuDNN's."""
    from jax._src.custom_partitioning import _sharding_callbacks

    found = {key: copy.copy(info) for key, info in list(_sharding_callbacks.items()) if key in module}
    for info in found.values():
        is_cudnns = getattr(info.partition, "__module__", None) == _attention().__name__
        if not is_cudnns or info.mesh.empty or any(map(callable, info.static_args)):
            return {}
        info.mesh = jax.sharding.AbstractMesh(info.mesh.axis_sizes, info.mesh.axis_names)
        info.to_mesh_pspec_sharding = partial(_named_sharding, info.mesh)
        info.module_context = SimpleNamespace(platforms=info.module_context.platforms, backend=None)
    return found


@private_api
def register_partitioners(partitioners: dict[bytes, Any]) -> None:
    """Make the result of `portable_partitioners` known to JAX, for as long as the caller keeps it."""
    from jax._src.custom_partitioning import _sharding_callbacks

    _sharding_callbacks.update(partitioners)


def _named_sharding(mesh: jax.sharding.AbstractMesh, sharding: Any, rank: int) -> jax.NamedSharding | None:
    from jax._src import sharding_impls

    if sharding is None:
        return None
    spec = sharding_impls.parse_flatten_op_sharding(sharding, mesh)[0]
    return jax.NamedSharding(mesh, jax.P(*spec, *[None] * (rank - len(spec))))
