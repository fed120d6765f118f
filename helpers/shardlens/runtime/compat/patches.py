"""Change how JAX lowers a program, for the length of a block."""

import dataclasses
import json
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import jax

from shardlens.runtime.compat.executables import add_frontend_attribute
from shardlens.runtime.compat.versions import private_api

with private_api:
    from jax._src import dispatch
    from jax._src.interpreters import mlir
    from jax._src.lib.mlir import ir

_ONE_LOWERING = threading.RLock()


def patched_in_this_thread(owner: Any, name: str, replacement: Callable[..., Any]) -> AbstractContextManager:
    """Replace a function or a method in this block. Other threads still get the real one."""
    real, thread = getattr(owner, name), threading.get_ident()

    def either(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else real)(*args, **kwargs)

    return patch.object(owner, name, either)


@contextmanager
def _rules_wrapped(primitives: Collection[str], wrapper: Callable[..., Any]) -> Iterator[None]:
    """In this block, JAX lowers the primitives of these names by `wrapper(rule, ...)`, where `rule` is its own."""
    with _ONE_LOWERING:
        real = {primitive: entry for primitive, entry in list(mlir._lowerings.items()) if primitive.name in primitives}
        for primitive, entry in real.items():
            mlir._lowerings[primitive] = dataclasses.replace(entry, rule=partial(wrapper, entry.rule))
        try:
            yield
        finally:
            mlir._lowerings.update(real)


@contextmanager
def partitioning_without_devices() -> Iterator[None]:
    """Lower `custom_partitioning` over an AbstractMesh. JAX asks for devices there, and only counts them."""
    with (
        _rules_wrapped(["custom_partitioning"], _with_devices),
        patched_in_this_thread(dispatch, "jaxpr_has_prim_requiring_devices", lambda _: False),
    ):
        yield


def _with_devices(rule: Callable[..., Any], context: Any, *args: Any, **params: Any) -> Any:
    axes = context.module_context.axis_context
    if getattr(axes, "device_assignment", ()) is None:
        meshes = [aval.sharding.mesh for aval in context.avals_in] + [jax.sharding.get_abstract_mesh()]
        mesh = next((mesh for mesh in meshes if not mesh.empty), None)
        axes = type(axes)(axes.num_devices, (jax.devices()[0],) * axes.num_devices, mesh)
        context = context.replace(module_context=context.module_context.replace(axis_context=axes))
    return rule(context, *args, **params)


def kernel_costs_kept() -> AbstractContextManager:
    """Keep a Pallas kernel's `CostEstimate` in the module, as the frontend attribute `cost_estimate`.

    JAX drops it for Triton, and before 0.12 for Mosaic GPU.
    """
    has_kernels = "jax._src.pallas.pallas_call" in sys.modules
    return _rules_wrapped(("pallas_call", "mpmd_map"), _with_cost) if has_kernels else nullcontext()


def _with_cost(rule: Callable[..., Any], *args: Any, **params: Any) -> Any:
    if (cost := params.get("cost_estimate")) is None or params.get("interpret"):
        return rule(*args, **params)
    block = ir.InsertionPoint.current.block
    before = len(block.operations)
    results = rule(*args, **params)
    made: list[Any] = list(block.operations)[before:]
    for call in (each for each in made if each.operation.name == "stablehlo.custom_call"):
        if any(name in call.attributes["call_target_name"].value for name in ("triton", "mosaic_gpu")):
            stated = json.dumps({"flops": int(cost.flops), "bytes_accessed": int(cost.bytes_accessed)})
            add_frontend_attribute(call, "cost_estimate", stated)
    return results
