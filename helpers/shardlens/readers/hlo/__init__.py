"""Read HLO, the text in which XLA prints a program, into the graph."""

import re
from collections.abc import Sequence

from shardlens.model.errors import ShardlensError
from shardlens.model.hlo.graph import Graph, word
from shardlens.model.hlo.origin import Tag
from shardlens.readers.hlo.linker import link
from shardlens.readers.hlo.metadata import Metadata
from shardlens.readers.hlo.module_devices import ModuleDevices
from shardlens.readers.hlo.scanner import scan
from shardlens.readers.hlo.shardings import sharding_of
from shardlens.readers.hlo.slices import Slices

_SAMPLE = 1 << 18
_PLATFORM_SIGNS = {
    "tpu": (":T(", '"tpu_custom_call"', '"scoped_memory_configs"'),
    "gpu": ('"operation_queue_id"', '"collective_backend_config"', '"__cublas', '"__cudnn', '"__triton', "kind=kInput"),
    "cpu": ('"outer_dimension_partitions"', '"__ynn_fusion"', '"__xnn_fusion"', '"__onednn', '"lapack_', "xla_cpu"),
}
_TRANSPOSED = re.compile(r"transpose\((?<=\Stranspose\()")
_UNPARTITIONED = re.compile(r'sharding=\{(?:devices|mesh|manual)|xla\.sdy\.|custom_call_target="(?:Sharding|SPMD)')


def read_hlo(text: str, tags: Sequence[Tag] = (), stated: int | None = None, device_ids: Sequence[int] = ()) -> Graph:
    """Read one module, or a fragment of one.

    `tags` are those that it was compiled with. `stated` counts the devices, for groups that say only "all".
    `device_ids` has one for each position of the mesh; a module for several TPU slices names devices by them.
    """
    graph, tables = scan(text)
    if not any(computation.instructions for computation in graph.computations):
        cause = f" {graph.problems[0]}" if graph.problems else ""
        raise ShardlensError(f"This text holds no HLO instruction.{cause} Give all of `compiled.as_text()`.")
    link(graph)
    graph.platform = _platform(text)
    slices = Slices(graph, stated, device_ids)
    ModuleDevices(graph, stated).read()
    slices.join()
    from_jax = graph.name.startswith(("jit_", "pjit_", "pmap_"))
    graph.partitioned = _is_partitioned(graph, text)
    graph.marks_generated = any("is_spmd_generated" in instruction.attributes for instruction in graph.groups)
    graph.has_metadata = "metadata" in text
    graph.forward_only = from_jax and 'op_name="' in text and not _TRANSPOSED.search(text)
    metadata = Metadata(tables, tags, from_jax=from_jax)
    graph.origin, graph.within, graph.inputs = metadata.of, metadata.within, metadata.inputs
    graph.constraints, graph.sharding = metadata.constraints, sharding_of
    return graph


def _platform(text: str) -> str | None:
    """A compiler leaves its signs all over a module, so the two ends of a long one are enough."""
    ends = text if len(text) <= 2 * _SAMPLE else text[:_SAMPLE] + text[-_SAMPLE:]
    return next((name for name, signs in _PLATFORM_SIGNS.items() if any(sign in ends for sign in signs)), None)


def _is_partitioned(graph: Graph, text: str) -> bool:
    if word(graph.header or "", "is_scheduled") == "true" or (graph.entry and "_spmd" in graph.entry.name):
        return True
    if graph.header is None:  # A compiled program's parameters keep their shardings, so those prove nothing.
        return 'custom_call_target="Sharding"' not in text and 'custom_call_target="xla.sdy.' not in text
    return not _UNPARTITIONED.search(text)
