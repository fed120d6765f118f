"""Every use of JAX's private or experimental API, and every difference between JAX versions.

Only private modules that have kept their place for years are imported at the top of a file. The others are imported in
the functions that need them, so that an old JAX gets as far as `require_supported_jax`, and a new one loses only what
has moved.
"""

from shardlens.runtime.compat.backends import ambient_mesh, jax_has_started, unreduced_kind
from shardlens.runtime.compat.executables import (
    ParsedModule,
    default_options,
    executable_shardings,
    execute,
    hlo_to_mlir,
    proto_text,
)
from shardlens.runtime.compat.jaxpr_precision import coarsest_roundings, epsilon
from shardlens.runtime.compat.pallas import interpreting, reset_interpreter
from shardlens.runtime.compat.retracing import retraced, retraced_once
from shardlens.runtime.compat.stages import auto_axes_are_jaxs_own, lowering_facts, primitives_in
from shardlens.runtime.compat.state import restart_with_cpu_devices
from shardlens.runtime.compat.versions import require_supported_jax

__all__ = [
    "ParsedModule",
    "ambient_mesh",
    "auto_axes_are_jaxs_own",
    "coarsest_roundings",
    "default_options",
    "epsilon",
    "executable_shardings",
    "execute",
    "hlo_to_mlir",
    "interpreting",
    "jax_has_started",
    "lowering_facts",
    "primitives_in",
    "proto_text",
    "require_supported_jax",
    "reset_interpreter",
    "restart_with_cpu_devices",
    "retraced",
    "retraced_once",
    "unreduced_kind",
]
