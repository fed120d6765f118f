"""The one way to XLA: a module, options and devices go in, and text and figures come out."""

import pickle
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import jax

from shardlens.model.errors import ShardlensError
from shardlens.model.hlo.origin import Tag, untagged
from shardlens.model.limits import MAX_CPU_DEVICES_COMPILED
from shardlens.model.report.memory_use import MemoryUse, OutOfMemory
from shardlens.model.topology import Topology
from shardlens.runtime.compat import backends, codegen, executables, gpu_libraries, tagging
from shardlens.runtime.compile.xla_dumps import DumpError, Dumps, temporary_folder
from shardlens.runtime.process.worker import ASSIGNED, Worker, WorkerLost, start_flags
from shardlens.runtime.targets import stand_in_setup

_PLAIN_MACHINE_CODE = {"xla_backend_optimization_level": 0}
"""Where the CPU's compiler cannot be stopped early. Leaves the HLO and memory as they are, in less time."""
_SMALL_MODULE = 100_000
_ROOM_FOR_A_TRIAL = 1 << 20
_PARTITIONS_IN_PYTHON, _INSPECTS_IN_PYTHON = b"CustomSPMDPartitioning", b"InspectSharding"
"""Custom calls that hold the address of a Python function, which the partitioner calls."""
_HBM_IS_FULL = re.compile(r"RESOURCE_EXHAUSTED.*(?:on HBM|memory space hbm|space=hbm)")
UNREGISTERED = re.compile(r"No FFI handler registered|No registered implementation|[Cc]ustom call target .* not found")
_cpu_client_devices = lru_cache(maxsize=1)(backends.new_cpu_devices)


class CompileDevices(NamedTuple):
    """What to compile for."""

    find: Callable[[], Sequence[Any]]
    """Gives JAX's devices in the order of the partitions, in the process that compiles."""
    held: bool = False
    """Whether only the user's process can reach them. Otherwise `find` can be pickled."""


def check_cpu_count(count: int) -> None:
    if count > MAX_CPU_DEVICES_COMPILED:
        raise ShardlensError(
            f"The program needs {count:,} devices, and the CPU's compiler is limited to {MAX_CPU_DEVICES_COMPILED:,}. "
            "Take a smaller mesh, or name a TPU slice with target=."
        )


class CpuDevices(NamedTuple):
    """Devices of a client of their own, however many JAX has started with."""

    number: int

    def find(self) -> Sequence[Any]:
        return _cpu_client_devices(max(self.number, 8))[: self.number]


def on_cpu(count: int) -> CompileDevices:
    check_cpu_count(count)
    return CompileDevices(CpuDevices(count).find)


def like(devices: Sequence[Any]) -> CompileDevices:
    """Describe these devices for a compile job.

    One CPU device is as good as another, so the worker's own stand in for the user's.
    """
    return on_cpu(len(devices)) if devices[0].platform == "cpu" else CompileDevices(lambda: devices, held=True)


@dataclass(frozen=True)
class CompileJob:
    module: str | bytes
    """MLIR: another front end's text, or the bytecode of what JAX has lowered here."""
    options: Any
    devices: CompileDevices
    stands_in_for: Topology | None = None
    """The machine whose compiler the CPU's is to imitate."""
    partitioners: dict[bytes, Any] = field(default_factory=dict)
    """The callbacks that partition cuDNN's attention, for the worker."""

    def parse(self) -> executables.ParsedModule:
        module = executables.ParsedModule(self.module)
        if isinstance(self.module, str):
            module.leave_open_shardings(self.options)
        return module


@dataclass(frozen=True)
class Compilation:
    platform: str
    hlo: str
    memory: MemoryUse | None
    stages: dict[str, str]
    """The module as "propagated" and as "partitioned"."""
    tags: tuple[Tag, ...]
    """What the tags in all three texts stand for."""
    buffers: str = ""
    """XLA's buffer assignment, and then its live ranges."""
    out_of_memory: OutOfMemory | None = None
    """If set, the program was refused: `hlo` and `buffers` are as far as the compiler got, and `memory` is None."""
    device_ids: tuple[int, ...] = ()
    """In the order of the partitions."""


class CompileError(ShardlensError):
    """XLA has refused the module, in these words."""


def _compile_here(job: CompileJob, folder: Path) -> Compilation:
    """Compile in this process, with the dumps in `folder`. Every report but that of a `Compiled` comes from here."""
    gpu_libraries.register_partitioners(job.partitioners)
    module, devices = job.parse(), job.devices.find()
    if devices[0].platform != "gpu" or job.devices.held:
        return _compile_parsed(job, module, devices, Dumps(folder))
    with gpu_libraries.library_calls_mocked(module):
        made = _compile_parsed(job, module, devices, Dumps(folder))
    texts = {name: text.replace(gpu_libraries.MOCKED, "") for name, text in made.stages.items()}
    return replace(made, hlo=made.hlo.replace(gpu_libraries.MOCKED, ""), stages=texts)


def _compile_parsed(
    job: CompileJob, module: executables.ParsedModule, devices: Sequence[Any], dumps: Dumps
) -> Compilation:
    platform = devices[0].platform
    overrides = dumps.options | (_PLAIN_MACHINE_CODE if platform == "cpu" else {})
    tags, ids = tagging.tag_operations(module), tuple(device.id for device in devices)
    trusted, rewrite = platform == "cpu" and stopping_is_sound(), None
    if job.stands_in_for:
        rewrite, ids = stand_in_setup.prepare(module, job.stands_in_for, len(devices)), ()
        overrides |= stand_in_setup.options(job.stands_in_for)
    stop = codegen.Stop(rewrite)
    try:
        with stop.installed() if trusted or rewrite else nullcontext():
            executable = module.compile(job.options, devices, overrides)
    except jax.errors.JaxRuntimeError as error:
        said = untagged(str(error))[:2000]
        if not (_HBM_IS_FULL.search(said) and (buffers := dumps.buffers())):
            raise CompileError(said) from None
        full = OutOfMemory(said.partition("\n")[0], _capacity(devices[0]))
        return Compilation(platform, dumps.optimized(), None, {}, tags, buffers, full, ids)
    memory: MemoryUse | None
    if stop.hlo and trusted:
        if not ((dumped := dumps.optimized()) and (buffers := dumps.buffers())):
            raise DumpError()
        hlo, memory, buffers = stop.finish(dumped, buffers)
    elif stop.hlo:
        hlo, memory, buffers = stop.hlo.replace("\n", f", num_partitions={job.options.num_partitions}\n", 1), None, ""
    elif rewrite:
        raise CompileError(f"The compiler of JAX {jax.__version__} did not hand its module to the stand-in's rules.")
    else:
        memory = memory_of(executable.get_compiled_memory_stats(), devices[0])
        hlo, buffers = executables.executable_text(executable), dumps.buffers() if trusted or platform != "cpu" else ""
    return Compilation(platform, hlo, memory, dumps.stages(), tags, buffers, device_ids=ids)


@cache
def stopping_is_sound() -> bool:
    """Whether this JAX's CPU compiler can be stopped early, and its dumps then give JAX's own figures.

    Neither is promised by XLA, so each process tries it on a small program before it relies on it.
    """
    donated = "{tf.aliasing_output = 1 : i32}" if codegen.KEEPS_DONATION else ""
    text = f"""func.func @main(%x: tensor<8x8xf32>, %y: tensor<32xf32> {donated})
        -> (tensor<8x4xf32>, tensor<32xf32>) {{
      %square = stablehlo.dot %x, %x : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
      %half = stablehlo.slice %square [0:8, 0:4] : (tensor<8x8xf32>) -> tensor<8x4xf32>
      %z = stablehlo.abs %y : tensor<32xf32>
      return %half, %z : tensor<8x4xf32>, tensor<32xf32>
    }}"""
    options, devices = executables.default_options(1, 1, shardy=True), CpuDevices(1).find()
    module = executables.ParsedModule(text)
    whole = executables.ParsedModule(text).compile(options, devices, _PLAIN_MACHINE_CODE)
    tagging.tag_operations(module)
    with temporary_folder() as folder:
        dumps = Dumps(Path(folder))
        try:
            with codegen.Stop().installed() as stop:
                module.compile(options, devices, _PLAIN_MACHINE_CODE | dumps.options)
            _, memory, buffers = stop.finish(dumps.optimized(), dumps.buffers()) if stop.hlo else ("", None, "")
        except DumpError:
            if shutil.disk_usage(folder).free < _ROOM_FOR_A_TRIAL:
                raise
            return False
        except jax.errors.JaxRuntimeError:
            return False
    return "BufferLiveRange" in buffers and memory == memory_of(whole.get_compiled_memory_stats(), devices[0])


def compile_job(job: CompileJob) -> Compilation:
    """Compile in the worker, unless the job needs something that only this process has. There is no time limit."""
    if not job.devices.held and (portable := _for_the_worker(job)):
        in_worker = _remembered if len(job.module) < _SMALL_MODULE else _in_worker
        try:
            return in_worker(pickle.dumps(portable), ASSIGNED.get(), start_flags())
        except WorkerLost as lost:
            raise ShardlensError(_describe_crash(lost)) from None
        except CompileError as error:
            if not UNREGISTERED.search(str(error)):  # Else it may be an FFI target that the user has registered.
                raise
    with temporary_folder() as folder, executables.only_errors_logged():
        return _compile_here(job, Path(folder))


def _in_worker(job: bytes, worker: Worker, _flags: object) -> Compilation:
    with temporary_folder() as folder:  # Made here, so that a crash leaves none behind.
        return worker.call(_compile_here, pickle.loads(job), Path(folder))


_remembered = lru_cache(maxsize=8)(_in_worker)
"""For a cell that is run again. The module's locations are part of the key, so no line goes stale."""


def _for_the_worker(job: CompileJob) -> CompileJob | None:
    """None if the compiler will call Python functions that only this process has."""
    if isinstance(job.module, str):  # An address in another front end's text means nothing here.
        return job
    if _INSPECTS_IN_PYTHON in job.module:
        return None
    if _PARTITIONS_IN_PYTHON not in job.module:
        return job
    partitioners = gpu_libraries.portable_partitioners(job.module)
    return replace(job, partitioners=partitioners) if partitioners else None


def _describe_crash(lost: WorkerLost) -> str:
    if lost.killed:
        cause = "Most likely the machine ran out of memory. Close other programs, or compile fewer layers."
    else:
        cause = (
            "That is a fault in XLA, most often set off by a sharding that is not valid where it stands, a shard_map "
            "over only some of the mesh's axes, or an enormous array. Try other shardings, dtypes or sizes, or the "
            "other compiler (with or without target=)."
        )
    said = f" Its last words:\n{lost.last_words}" if lost.last_words else ""
    return f"The compiler crashed on this program: its process {lost.how}. Your Python is unharmed. {cause}{said}"


def memory_of(stats: Any, device: Any) -> MemoryUse | None:
    if stats is None:
        return None
    sizes = stats.argument_size_in_bytes, stats.output_size_in_bytes, stats.temp_size_in_bytes
    return MemoryUse(*sizes, stats.alias_size_in_bytes, _capacity(device))


def _capacity(device: Any) -> int | None:
    """What the compiler allows itself, which is near a chip's published size but not equal to it."""
    if device.platform == "cpu":
        return None
    with suppress(jax.errors.JaxRuntimeError):  # Only a device of this host has statistics.
        if limit := (device.memory_stats() or {}).get("bytes_limit"):
            return limit
    return getattr(device, "device_memory_bytes_limit", None)
