"""Set up XLA's CPU compiler to stand in for a chip's, whose own compiler is not installed."""

from collections.abc import Callable
from functools import partial
from typing import Any

from shardlens import stand_in
from shardlens.model.topology import Topology
from shardlens.runtime.compat import executables

_WIDEN_DTYPES = ("float-normalization-bf16", "all-reduce-promotion", "change-op-data-type", "operand_upcaster")
_SUIT_THE_CPUS_KERNELS = (
    "all_to_all_decomposer",
    "conv-canonicalization",
    "convolution-group-converter",
    "cpu-parallel-task-assigner",
    "dot-library-passes",
    "dot-library-rewriter",
    "dot_decomposer",
    "gemv-rewriter",
    "hlo normalization",
    "layout-assignment",
    "logistic-expander",
    "scatter_expander",
    "select_and_scatter_expander",
    "shape-canonicalizer",
    "simplification after layout assignment",
    "small-while-loop-hoisting",
    "tree_reduction_rewriter",
)
_IGNORE_MEMORY = ("while-loop-invariant-code-motion", "cse_barrier_expander")
"""One keeps a gathered array for a whole loop, and the other lets jax.checkpoint's work be done too early."""
_LEFT_TO_OUR_RULES = ("fusion", "fusion-wrapper", "cpu-all-reduce-combiner", "strip-memory-placement-annotations")


def options(topology: Topology) -> dict[str, Any]:
    """XLA's options that keep the program's dtypes, show every temporary and schedule for memory."""
    passes = [*_WIDEN_DTYPES, *_SUIT_THE_CPUS_KERNELS, *_IGNORE_MEMORY, *_LEFT_TO_OUR_RULES]
    if not topology.is_gpu:  # The GPU's compiler multiplies every row by every group's weights, as the CPU's does.
        passes.append("ragged_dot_rewriter")
    return {
        "xla_disable_hlo_passes": ",".join(passes),
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        "xla_cpu_copy_insertion_use_region_analysis": True,
    }


def prepare(module: executables.ParsedModule, topology: Topology, devices: int) -> Callable[[str], str]:
    """Make `module` ready for the CPU's compiler, and return what then rewrites its scheduled HLO."""
    module.prepare_for_stand_in()
    return partial(stand_in.rewrite, topology=topology, devices=devices, host_arguments=module.host_arguments())
