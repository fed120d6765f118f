"""Backends, devices and meshes."""

import glob
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

from shardlens.runtime.compat.versions import private_api

with private_api:
    from jax._src import hardware_utils, xla_bridge


@private_api
def jax_has_started() -> bool:
    return xla_bridge.backends_are_initialized()


@private_api
def tpu_is_attached() -> bool:
    """Whether this host has TPU chips. Does not load libtpu."""
    chips, _ = hardware_utils.num_available_tpu_chips_and_device_id()
    return bool(chips or glob.glob("/dev/accel[0-9]*") or "JAX_FORCE_TPU_INIT" in os.environ)


@private_api
def gpu_may_be_attached() -> bool:
    return hardware_utils.has_visible_nvidia_gpu() or os.path.exists("/dev/kfd")


@private_api
def devices_by_backend() -> dict[str, list[Any]]:
    """The devices of each backend, by its name. Starts JAX."""
    return {name: backend.devices() for name, backend in xla_bridge.backends().items()}


@private_api
def backend_error(name: str) -> str | None:
    """Why a backend did not start, where JAX went on without it."""
    return xla_bridge._backend_errors.get(name)


@private_api
def make_default_backend(name: str) -> None:
    """Make `jax.devices()` answer with this backend's devices, while the others stay usable."""
    backend = xla_bridge.backends()[name]
    if xla_bridge.get_backend() is not backend:
        xla_bridge._default_backend = backend
        xla_bridge.get_backend.cache_clear()  # type: ignore[attr-defined]
        jax.clear_caches()


@private_api
def ambient_mesh() -> jax.sharding.Mesh | None:
    """The mesh that `jax.set_mesh` has set."""
    from jax._src import mesh

    concrete = mesh.get_concrete_mesh()
    return None if concrete is None or concrete.empty else concrete


def unreduced_kind(spec: jax.sharding.PartitionSpec) -> str:
    """How partial values combine. Before JAX 0.12 they always add up."""
    kind = getattr(spec, "unreduced_kind", None)
    return "sum" if kind is None else kind.name


@private_api
def new_cpu_devices(count: int) -> list[Any]:
    """Devices of a client of their own, however many JAX has started with."""
    from jax._src.lib import xla_client

    client: Any = xla_client.make_cpu_client(num_devices=count)
    return client.devices()


@private_api
def tpu_topology_devices(name: str, slices: int, host_bounds: tuple[int, ...] | None, megacore: bool) -> list[Any]:
    """Devices that can be compiled for but not run on. Loads libtpu."""
    from jax.experimental import topologies

    options: dict[str, Any] = {"chip_config_name": "megacore"} if megacore else {}
    if host_bounds:
        options["chips_per_host_bounds"] = host_bounds
    if slices > 1:
        options["num_slices"] = slices
    return topologies.get_topology_desc(name, "tpu", **options).devices


@private_api
def gpu_client_options() -> tuple[dict[str, Any], dict[str, Any]]:
    """What JAX would start its GPU client with: from the environment, and from its configuration, which wins."""
    from jaxlib import xla_client

    return dict(xla_client.generate_pjrt_gpu_plugin_options()), dict(xla_bridge._options_from_jax_configs("cuda"))


@private_api
def gpu_topology_devices(description: str, nodes: int, each: int) -> list[Any]:
    """GPU devices that can be compiled for but not run on.

    The public `get_topology_desc` would start a backend; this opens no GPU.
    """
    xla_bridge._discover_and_register_pjrt_plugins()
    # XLA counts NVLink domains, the hosts in one, and the GPUs in a host.
    topology: Any = xla_bridge._topology_factories["cuda"]("", target_config=description, topology=f"{nodes}x1x{each}")
    return topology._make_compile_only_devices()


@private_api
def arrange_devices(shape: Sequence[int], devices: Sequence[Any]) -> list[Any]:
    """The order in which `jax.make_mesh` would lay a mesh of this shape on these chips."""
    from jax.experimental import mesh_utils

    return list(mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True).flat)


@private_api
def keep_collectives_on(address: str) -> None:
    """Make the CPU's collectives listen on this address only.

    Left alone, gloo listens on whatever address the machine's name has. Call this before JAX starts.
    """
    from jax._src.lib import _jax

    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname=address)
