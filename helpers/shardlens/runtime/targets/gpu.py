"""XLA's GPU compiler, with no GPU: it is told of one in a description."""

from typing import Any, NamedTuple

from shardlens.model.chips import Chip
from shardlens.model.memory_pool import visible_bytes
from shardlens.model.mesh import Mesh
from shardlens.model.topology import Topology
from shardlens.runtime.compat import backends, gpu_libraries
from shardlens.runtime.devices import has_cuda_plugin

NAME = "XLA"
PACKAGES = ("jax-cuda13-pjrt", "jax-cuda12-pjrt")
TITLE = "XLA's GPU compiler"
EXTRA = ("gpu", "about 700 MB; Linux only; no GPU is needed", '"jax[cuda13-local]=={version}" nvidia-cuda-nvcc')
SHORTCUTS = {
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
    "xla_gpu_mock_custom_calls": True,
}
"""They leave the machine code unoptimized and without its libraries, and the HLO and memory as they are."""
NOTES = ("No GPU was used, so nothing was autotuned: a real run may pick other kernels, with other temporaries.",)


class Model(NamedTuple):
    """What the compiler asks of a GPU beyond its memory. Of the SXM boards; docs/targets.md names the sources."""

    device_kind: str
    compute_capability: int
    multiprocessors: int
    lanes: int
    """float32 units in a multiprocessor."""
    gigahertz: float
    shared_kib: int
    """Shared memory in a multiprocessor. A block may have all but 1 KiB."""
    cache_mib: float
    nvlinks: int


MODELS = {
    "a100": Model("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 164, 40, 12),
    "h100": Model("NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 228, 50, 18),
    "h200": Model("NVIDIA H200", 9, 132, 128, 1.98, 228, 50, 18),
    "b200": Model("NVIDIA B200", 10, 148, 128, 1.965, 228, 126.5, 18),
    "gb200": Model("NVIDIA GB200", 10, 152, 128, 2.062, 228, 129.25, 18),
}
is_installed = has_cuda_plugin


def is_held() -> bool:
    """Whether only this process can use the compiler: never, since it opens no GPU."""
    return False


def device_facts(chip: Chip) -> dict[str, Any]:
    model = MODELS[chip.name]
    cores = model.multiprocessors
    return {
        "platform": "gpu",
        "device_kind": model.device_kind,
        "compute_capability": f"{model.compute_capability}.0",
        "core_count": cores,
        "num_cores": cores,
    }


def devices(topology: Topology, count: int, mesh: Mesh | None) -> list[Any]:
    """GPUs to compile for, in order, as `jax.make_mesh` takes them."""
    return backends.gpu_topology_devices(_description(topology.chip), topology.domains, topology.domain_size)


def _description(chip: Chip) -> str:
    """XLA's GpuTargetConfigProto, in text form."""
    model = MODELS[chip.name]
    extension = "feature_extension: ACCELERATED_FEATURES" if model.compute_capability >= 9 else ""
    return f"""
        platform_name: "CUDA"
        device_description_str: "{model.device_kind}"
        dnn_version_info {{ major: {gpu_libraries.CUDNN_VERSION[0]} minor: {gpu_libraries.CUDNN_VERSION[1]} }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {model.compute_capability} {extension} }}
          core_count: {model.multiprocessors} fpus_per_core: {model.lanes} clock_rate_ghz: {model.gigahertz}
          device_memory_size: {visible_bytes(chip)} memory_bandwidth: {int(chip.bandwidth)}
          l2_cache_size: {int(model.cache_mib * 2**20)}
          shared_memory_per_core: {model.shared_kib * 1024}
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {(model.shared_kib - 1) * 1024}
          device_interconnect_info {{ active_links: {model.nvlinks} }}
          driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
        }}"""
