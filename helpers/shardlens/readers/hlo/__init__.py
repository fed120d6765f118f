"""Read HLO, the text in which XLA prints a program.

The scanner and the linker turn text into instructions. The schedule says which collectives run and how often,
`transfers` counts each once, and the tracer finds out where their arrays come from and go.
"""

import gc
import re
import warnings

from shardlens.model.errors import ShardlensError, ShardlensWarning
from shardlens.model.program import Program
from shardlens.readers.hlo import work
from shardlens.readers.hlo.collectives import Describer
from shardlens.readers.hlo.dataflow import Dataflow
from shardlens.readers.hlo.devices import Devices
from shardlens.readers.hlo.linker import link
from shardlens.readers.hlo.metadata import Metadata
from shardlens.readers.hlo.scanner import scan
from shardlens.readers.hlo.schedule import Schedule
from shardlens.readers.hlo.syntax import Module, word
from shardlens.readers.hlo.tracer import Tracer
from shardlens.readers.hlo.transfers import transfers

__all__ = ["read_hlo"]

_MOST_PROBLEMS = 3
_SAMPLE = 1 << 18
_PLATFORM_SIGNS = {
    "tpu": (":T(", '"tpu_custom_call"', '"scoped_memory_configs"'),
    "gpu": ('"operation_queue_id"', '"collective_backend_config"', '"__cublas', '"__cudnn', '"__triton', "kind=kInput"),
    "cpu": ('"outer_dimension_partitions"', '"__ynn_fusion"', '"__xnn_fusion"', '"__onednn', '"lapack_', "xla_cpu"),
}
_TRANSPOSED = re.compile(r"transpose\((?<=\Stranspose\()")
_UNPARTITIONED = re.compile(r'sharding=\{(?:devices|mesh|manual)|xla\.sdy\.|custom_call_target="(?:Sharding|SPMD)')


def read_hlo(text: str) -> Program:
    """Read one module, or a fragment of one. Warns of whatever may make the list of collectives short."""
    # A large module is a million small objects, all in use to the end. Searching them for garbage doubles the time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        module = scan(text)
        program = _read(module, text)
        module.release()
        return program
    finally:
        if collecting:
            gc.enable()


def _read(module: Module, text: str) -> Program:
    if not any(computation.instructions for computation in module.computations):
        cause = f" {module.problems[0]}" if module.problems else ""
        raise ShardlensError(f"This text holds no HLO instruction.{cause} Give all of `compiled.as_text()`.")
    link(module)
    flow, devices = Dataflow(), Devices(module)
    schedule = Schedule(module, flow)
    # Without metadata nothing tells the passes apart; with it, JAX names every step of a backward pass.
    forward_only = module.name.startswith("jit_") and 'op_name="' in text and not _TRANSPOSED.search(text)
    tracer = Tracer(
        flow,
        schedule,
        Metadata(module),
        whole_module=bool(module.entry),
        forward_only=forward_only,
        inherits="is_spmd_generated" in text,
    )
    describer = Describer(devices, tracer, module.problems)
    collectives = tuple(map(describer.describe, transfers(list(schedule.sites()), flow)))
    if module.cut_off and not collectives:
        raise ShardlensError(f"{module.problems[0]} No collective comes before that. Give the whole module.")
    partitioned = _is_partitioned(module, text)
    kernels = work.kernels([i for c in module.computations for i in c.instructions if i.opcode == "custom-call"])
    notes = [*_warn(module.problems), *describer.notes]
    if not module.entry and not module.cut_off:
        notes.append("This is a fragment: counts are for one run of it, and the rest of the program may send more.")
    if not partitioned:
        notes.append("This module is not partitioned yet: the compiler will add the collectives that it needs.")
    if kernels:
        notes.append(f"A custom kernel ({', '.join(kernels)}) moves data on its own, which this report cannot count.")
    return Program(
        module.name or "fragment",
        "hlo",
        collectives,
        devices=devices.count,
        meshes=devices.meshes,
        partitioned=partitioned,
        platform=_platform(text),
        input_bytes=work.input_bytes(module),
        flops=work.flops(schedule) if module.entry and partitioned and not module.problems else None,
        kernels=kernels,
        notes=tuple(notes),
    )


def _platform(text: str) -> str | None:
    """A compiler leaves its signs all over a module, so the two ends of a long one are enough."""
    ends = text if len(text) <= 2 * _SAMPLE else text[:_SAMPLE] + text[-_SAMPLE:]
    return next((name for name, signs in _PLATFORM_SIGNS.items() if any(sign in ends for sign in signs)), None)


def _is_partitioned(module: Module, text: str) -> bool:
    if word(module.header or "", "is_scheduled") == "true" or (module.entry and "_spmd" in module.entry.name):
        return True
    if module.header is None:  # A compiled program's parameters keep their shardings, so those prove nothing.
        return 'custom_call_target="Sharding"' not in text and 'custom_call_target="xla.sdy.' not in text
    return not _UNPARTITIONED.search(text)


def _warn(problems: list[str]) -> list[str]:
    if not problems:
        return []
    distinct = list(dict.fromkeys(problems))
    more = [f"There are {len(distinct) - _MOST_PROBLEMS:,} more such faults."] * (len(distinct) > _MOST_PROBLEMS)
    message = " ".join(
        [*distinct[:_MOST_PROBLEMS], *more, "The report may be incomplete; read the text as XLA wrote it."]
    )
    warnings.warn(message, ShardlensWarning, stacklevel=4)
    return [message]
