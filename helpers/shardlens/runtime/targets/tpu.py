"""The TPU compiler, libtpu, with or without a chip."""

import math
from typing import Any

import jax

from shardlens.model.chips import Chip
from shardlens.model.errors import ShardlensError
from shardlens.model.mesh import Mesh
from shardlens.model.topology import Topology
from shardlens.runtime.compat import backends
from shardlens.runtime.devices import chips_in_use, has_libtpu, prepare_libtpu

NAME = "libtpu"
PACKAGES = ("libtpu",)
TITLE = "libtpu"
EXTRA = ("tpu", "about 500 MB; Linux x86-64 only; no chip is needed", '"jax[tpu]=={version}"')
SHORTCUTS: dict[str, Any] = {}
NOTES = ()

_KINDS = {
    "v4": ("TPU v4", 2),
    "v5e": ("TPU v5 lite", 1),
    "v5p": ("TPU v5", 2),
    "v6e": ("TPU v6 lite", 1),
    "tpu7x": ("TPU7x", 1),
}
"""What each chip's devices call themselves, and the cores in one device."""
_LIMITS = {"v5e": 16_909_334_528, "v5p": 102_803_406_848, "tpu7x": 101_700_000_000}
"""What libtpu was seen to allow itself. For other chips the published size stands in."""


is_installed = has_libtpu


def is_held() -> bool:
    """Whether only this process can use the compiler: it has opened the host's chips, or will when JAX starts."""
    if not backends.tpu_is_attached():
        return False
    if backends.jax_has_started():
        return "tpu" in backends.devices_by_backend()
    return "tpu" in (jax.config.values["jax_platforms"] or "tpu").split(",")


def capacity(chip: Chip) -> int:
    """Bytes that a program may use on one device."""
    return _LIMITS.get(chip.name, chip.memory // chip.devices)


def device_facts(chip: Chip) -> dict[str, Any]:
    kind, cores = _KINDS[chip.name]
    return {"platform": "tpu", "device_kind": kind, "num_cores": cores}


def devices(topology: Topology, count: int, mesh: Mesh | None) -> list[Any]:
    """One device of the slices for each position of the mesh."""
    prepare_libtpu()
    one = topology.domain
    host_bounds = (*one.shape, 1)[:3] if math.prod(one.shape) < 4 else None
    try:
        # A v4 chip's two cores work as one device, as they do on Cloud TPU.
        found = backends.tpu_topology_devices(str(one), topology.domains, host_bounds, megacore=one.chip.name == "v4")
    except RuntimeError as error:
        if in_use := chips_in_use(str(error)):  # A program that calls into Python cannot go to the worker.
            raise ShardlensError(f"This program has to be compiled here, where libtpu cannot load. {in_use}") from error
        raise ShardlensError(
            f"libtpu knows no slice {one}. Slices are built from hosts of 2x2 chips: try one such as "
            f"{Topology.holding(one.chip, 8)}. It says: {error}"
        ) from error
    if count < len(found):
        ids = mesh.device_ids if mesh else None
        return [found[i] for i in ids] if ids and max(ids) < len(found) else found[:count]
    sizes = topology.within_domain(mesh.sizes if mesh else (count,))
    slices = [found[start : start + one.size] for start in range(0, count, one.size)]
    return [device for each in slices for device in backends.arrange_devices(sizes, each)]
