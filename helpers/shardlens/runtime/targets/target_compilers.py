"""Compile for the machine that a `target=` names, with its own compiler or else with the stand-in."""

import copy
import importlib.metadata
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

import jax

from shardlens.model.chips import Chip
from shardlens.model.errors import ShardlensError
from shardlens.model.mesh import Mesh
from shardlens.model.report.memory_use import OutOfMemory
from shardlens.model.topology import Target, Topology
from shardlens.model.units import first_few
from shardlens.runtime.compat import executables, posing
from shardlens.runtime.compile.build import Build
from shardlens.runtime.compile.progress_line import progress
from shardlens.runtime.compile.xla import Compilation, CompileDevices, CompileError, CompileJob, CpuDevices, compile_job
from shardlens.runtime.requirements import old_libtpu
from shardlens.runtime.targets import gpu, tpu
from shardlens.runtime.targets.gpu_pool import capacity_of, pool_of

_TOO_LARGE = (
    "does not fit in memory. Shard it further or take more devices; without target=, the report shows what is "
    "gathered and how much memory each device needs"
)


def compiler_of(chip: Chip) -> ModuleType:
    """The module that drives this chip's compiler: `gpu` or `tpu`, which define the same names."""
    return gpu if chip.platform == "cuda" else tpu


def compiler_name(topology: Topology) -> str:
    """As a report's heading names the compiler that answers for this machine."""
    compiler = compiler_of(topology.chip)
    return f"{compiler.NAME} for {topology}" if compiler.is_installed() else f"approximate, for {topology}"


def how_to_install(topology: Topology) -> str:
    """How to get the machine's own compiler."""
    compiler = compiler_of(topology.chip)
    extra, terms, packages = compiler.EXTRA
    return (
        f"{compiler.TITLE} comes with the {extra} extra "
        f"({terms}): `make {extra}` in the workbook, or anywhere with this (in a cell, %pip):\n"
        f"  pip install {packages.format(version=jax.__version__)}\n"
        "Then restart Python or the kernel."
    )


def posing_as(chip: Chip) -> AbstractContextManager[set[str]]:
    """In this block, code that asks what it runs on is told of this chip. Gives the set of what it has asked."""
    return posing.devices_posing(compiler_of(chip).device_facts(chip))


def compile_for(target: Target, module: str | bytes, options: Any, meshes: tuple[Mesh, ...]) -> Build:
    """Compile a module with the target's own compiler if that is installed, and otherwise with the stand-in."""
    count = options.num_replicas * options.num_partitions
    topology = target.topology(count)
    topology.check_fits(count)
    compiler, pool = compiler_of(topology.chip), pool_of(topology.chip)
    own, given, versions = copy.copy(options), dict(options.env_option_overrides), f"JAX {jax.__version__}"
    if approximate := not compiler.is_installed():
        own.env_option_overrides = []  # They are meant for another compiler.
        job = CompileJob(module, own, CompileDevices(partial(_stand_in_devices, count)), topology)
        compilation = _as_the_chips(_compile(job, topology), topology)
        notes = _stand_in_notes(compilation, given)
    else:
        own.env_option_overrides = list((compiler.SHORTCUTS | given).items())
        if pool:  # The compiler schedules and recomputes to stay within it.
            own = executables.with_device_memory(own, pool.bytes)
        mesh = next((mesh for mesh in meshes if mesh.size == count), None)
        devices = CompileDevices(partial(_own_devices, topology, count, mesh), compiler.is_held())
        compilation = _compile(CompileJob(module, own, devices), topology)
        versions, notes = f"{versions} and {_version(compiler.PACKAGES)}", compiler.NOTES
    if "__cudnn$fmha" in compilation.hlo:
        notes += ("The memory leaves out the workspace of cuDNN's attention, whose size only cuDNN can tell.",)
    why_no_run = (
        f"This report was compiled for {topology}, not for the attached devices, so it cannot run. "
        "Inspect the function without target= to run it."
    )
    name = compiler_name(topology)
    return Build(
        compilation, name, versions, meshes, topology, approximate, notes=notes, why_no_run=why_no_run, pool=pool
    )


def _stand_in_devices(count: int) -> list[Any]:
    """Nothing will run, so one CPU device may take any number of places."""
    return list(CpuDevices(1).find()) * count


@lru_cache(maxsize=4)
def _own_devices(topology: Topology, count: int, mesh: Mesh | None) -> list[Any]:
    return compiler_of(topology.chip).devices(topology, count, mesh)


def _compile(job: CompileJob, topology: Topology) -> Compilation:
    try:
        with progress(f"Compiling for {topology}", every=10):  # The first also waits for the compiler to load.
            compilation = compile_job(job)
    except CompileError as error:
        if job.stands_in_for:
            raise ShardlensError(
                f"The stand-in for the compiler of {topology} cannot compile this program. XLA says:\n{error}\n"
                f"If the program is right, ask the real compiler. {how_to_install(topology)}"
            ) from None
        too_large = "RESOURCE_EXHAUSTED" in str(error) and not topology.is_gpu
        cause = _TOO_LARGE if too_large else "does not compile"
        conflict = None if too_large or topology.is_gpu else old_libtpu()
        said = f"{error}\n{conflict}" if conflict else error
        raise ShardlensError(f"On {topology} the program {cause}. The compiler says:\n{said}") from None
    if compilation.memory and not compilation.memory.capacity:  # Only the TPU's compiler sets itself a limit.
        memory = replace(compilation.memory, capacity=capacity_of(topology.chip))
        compilation = replace(compilation, memory=memory)
    return compilation


def _as_the_chips(compilation: Compilation, topology: Topology) -> Compilation:
    """The stand-in's result in the chip's terms. The TPU's compiler refuses a program that does not fit."""
    memory = compilation.memory and replace(compilation.memory, approximate=True)
    full = OutOfMemory("", memory.capacity) if memory and memory.fits is False and not topology.is_gpu else None
    platform = "gpu" if topology.is_gpu else "tpu"
    return replace(compilation, platform=platform, memory=memory, out_of_memory=full)


def _stand_in_notes(compilation: Compilation, options: dict[str, Any]) -> tuple[str, ...]:
    notes = []
    if options:
        notes.append(
            f"Only the real compiler takes compiler_options, so these were ignored: {first_few([*options], 3)}."
        )
    if compilation.memory is None:
        notes.append(
            f"Memory is unknown: the dumps of JAX {jax.__version__} do not give the figures that JAX itself reports. "
            "Update shardlens, or take a JAX that it is tested with."
        )
    return tuple(notes)


def load_compiler(topology: Topology) -> None:
    """Load the target's compiler now, before anyone waits for it."""
    if compiler_of(topology.chip).is_installed():
        _own_devices(topology, topology.size, None)


def _version(packages: tuple[str, ...]) -> str:
    for package in packages:
        with suppress(importlib.metadata.PackageNotFoundError):
            return f"{package} {importlib.metadata.version(package)}"
    return f"{packages[0]} of unknown version"
