"""The stand-in for a chip's compiler: rules that rewrite what XLA's CPU compiler has partitioned and scheduled.

XLA hands over the module with nothing fused, and afterwards assigns its buffers. Each rule stands for a pass of the
TPU's or the GPU's compiler that the CPU's lacks, and is named after it. Nothing here needs JAX.
"""

from collections.abc import Collection

from shardlens.model.topology import Topology
from shardlens.stand_in import collective_rewrites, combiner, fusion, memory_spaces, scheduling
from shardlens.stand_in.editing import Module


def rewrite(text: str, topology: Topology, devices: int, host_arguments: Collection[int] = ()) -> str:
    """The scheduled module roughly as the compiler of `topology` would have it. `host_arguments` lie on the host."""
    module = Module(text, topology, devices)
    fusion.defuser(module)
    fusion.layout_normalization(module)
    collective_rewrites.simplify(module)
    memory_spaces.host_offloader(module, host_arguments)
    fusion.fuse(module)
    scheduling.list_memory_scheduler(module)
    combiner.all_reduce_combiner(module)
    memory_spaces.memory_space_assignment(module)
    module = Module(module.text(), topology, devices)  # Timing needs all that the reader works out.
    scheduling.latency_hiding_scheduler(module)
    return module.text()
