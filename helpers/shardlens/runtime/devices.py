"""Choose and start the devices that programs run on."""

import importlib.util
import os
import re
import warnings

import jax
import numpy as np

from shardlens.model.errors import ShardlensError, ShardlensWarning
from shardlens.model.limits import MAX_CPU_DEVICES
from shardlens.model.units import plural
from shardlens.runtime.compat import backends, state, versions
from shardlens.runtime.process import child_state
from shardlens.runtime.requirements import old_libtpu

# Without these, libtpu on a machine with no chip asks a cloud metadata address, prints alarming errors, and takes a
# lock that stops a second kernel from loading it.
_WITHOUT_A_CHIP = {
    "TPU_SKIP_MDS_QUERY": "1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
_BUSY = re.compile(
    r"TPU is already in use|libtpu multi-process lockfile|/dev/(?:vfio|accel)\S* Device or resource busy"
)
_HOLDER = re.compile(r"with pid (\d+)")


def has_libtpu() -> bool:
    return importlib.util.find_spec("libtpu") is not None or os.path.isfile(os.environ.get("TPU_LIBRARY_PATH", ""))


def chips_in_use(error: str) -> str | None:
    """What to say if libtpu's error means that another process has the chips."""
    if not _BUSY.search(error):
        return None
    holder = f"process {match[1]}" if (match := _HOLDER.search(error)) else "another process"
    return (
        f"The TPU chips are in use by {holder}, most likely another notebook's kernel, and only one process can open "
        "them. To use them here, shut that one down and restart this one."
    )


def prepare_libtpu() -> None:
    """With no chip, and in a worker, keep libtpu a compiler only. Must run before JAX starts, which would load it."""
    if has_libtpu() and (child_state.parent is not None or not backends.tpu_is_attached()):
        for name, value in _WITHOUT_A_CHIP.items():
            os.environ.setdefault(name, value)
        if not (backends.jax_has_started() or jax.config.values["jax_platforms"] or backends.gpu_may_be_attached()):
            jax.config.update("jax_platforms", "cpu")


def has_cuda_plugin() -> bool:
    """Whether JAX's CUDA plugin is installed, by the gpu extra or to run on GPUs."""
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def prepare_compilers() -> None:
    """Set up libtpu and the CUDA plugin to compile without chips.

    Call it before JAX starts. With no GPU, the plugin would log a traceback for want of what only running needs.
    """
    prepare_libtpu()
    if has_cuda_plugin() and not backends.gpu_may_be_attached():
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")


def _named(count: int, backend: str) -> str:
    return plural(count, {"cpu": "CPU device", "tpu": "TPU chip"}.get(backend, "GPU"))


def choose(wanted: int, counts: dict[str, int]) -> tuple[str, str]:
    """The backend to run on, and a sentence that says so: accelerators if there are enough, else CPU devices.

    `counts` has each backend's number of devices.
    """
    cpus = counts.get("cpu", 0)
    backend = max((name for name in counts if name != "cpu"), key=counts.__getitem__, default=None)
    if backend and counts[backend] >= wanted:
        return backend, f"Running on {_named(counts[backend], backend)}."
    if cpus < wanted:
        have = " and ".join(_named(count, name) for name, count in counts.items())
        raise ShardlensError(
            f"{plural(wanted, 'device')} are needed, but JAX has already started with {have}, and cannot add more. "
            "Restart Python (in a notebook: Kernel > Restart Kernel; on Colab: Runtime > Restart session) and call "
            f"sl.setup(devices={wanted}) before anything else uses JAX."
        )
    running = f"Running on {_named(cpus, 'cpu')}"
    if backend:
        chips = _named(counts[backend], backend)
        running += f', as this machine has only {chips} (still there as jax.devices("{backend}"))'
    return "cpu", f"{running}."


def _start_backends(wanted: int) -> str | None:
    """Returns the error if an accelerator is there but could not be started."""
    if wanted > MAX_CPU_DEVICES:
        raise ShardlensError(f"{wanted:,} devices are past the limit of {MAX_CPU_DEVICES:,}. Ask for fewer.")
    jax.config.update("jax_num_cpu_devices", wanted)
    prepare_compilers()
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")
    try:
        backends.devices_by_backend()
    except RuntimeError as error:
        jax.config.update("jax_platforms", "cpu")
        return str(error)
    return None


def _remark(error: str | None) -> str:
    """With JAX_PLATFORMS empty, JAX goes on without the chips and raises nothing."""
    error = error or (backends.backend_error("tpu") if backends.tpu_is_attached() else None)
    if not error:
        return ""
    return " " + (chips_in_use(error) or f"The accelerator did not start: {error.splitlines()[0]}")


def start(wanted: int) -> str:
    """Start JAX with `wanted` devices if it has not started, and say what runs where."""
    versions.require_supported_jax()
    state.keep_flax_importable()
    if child_state.parent is None and (conflict := old_libtpu()):
        warnings.warn(str(conflict), ShardlensWarning, stacklevel=3)
    error = None if backends.jax_has_started() else _start_backends(wanted)
    backend, sentence = choose(wanted, {name: len(found) for name, found in backends.devices_by_backend().items()})
    backends.make_default_backend(backend)
    return sentence + _remark(error)


def require(count: int) -> None:
    """Make sure of `count` devices without a word, leaving a backend that has them as it is."""
    if not backends.jax_has_started():
        start(max(count, 8))
    elif jax.device_count() < count:
        start(count)


def warm_up_jit() -> None:
    """Pay for the first trace and run of a process before anyone waits, on as many devices as the lessons have."""
    require(8)
    line = jax.make_mesh((8,), ("x",))
    with jax.set_mesh(line):
        jax.jit(jax.numpy.sum)(jax.device_put(np.ones(8, np.float32), jax.P("x"))).block_until_ready()
