"""What compiling gives, whichever compiler and route it took."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import jax

from shardlens.model.errors import ShardlensError
from shardlens.model.mesh import Mesh
from shardlens.model.resources import Memory
from shardlens.model.source import Source


@dataclass
class Build:
    name: str | None
    platform: str
    compiler: str
    """The same on every JAX version."""
    versions: str
    hlo: str
    meshes: tuple[Mesh, ...]
    memory: Callable[[], Memory | None]
    run: Callable[..., Any]
    stages: dict[str, Callable[[], str]] = field(default_factory=dict)
    """The stages before the optimized HLO, each computed when asked for."""
    why_no_stage: str = ""
    notes: tuple[str, ...] = ()
    relocate: Callable[[Source], Source | None] | None = None
    """Where a line that `hlo` names is now."""
    jaxpr: Any = None
    """Where it is at hand without tracing again."""


def local_compiler(platform: str) -> tuple[str, str]:
    """The name and version of the compiler behind the attached devices."""
    return f"XLA for {platform.upper()}", f"JAX {jax.__version__}"


def memory_of(stats: Any, capacity: int | None) -> Memory | None:
    if stats is None:
        return None
    sizes = (getattr(stats, f"{part}_size_in_bytes") for part in ("argument", "output", "temp", "alias"))
    arguments, outputs, temporaries, reused = sizes
    return Memory(arguments, outputs, temporaries, reused, capacity)


def capacity_of(device: Any) -> int | None:
    if device.platform == "cpu" or device not in jax.local_devices(backend=device.client):
        return None
    return (device.memory_stats() or {}).get("bytes_limit")


def refusal(message: str) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise ShardlensError(message)

    return refuse


def middle_stages(*compilers: Callable[[dict[str, str]], Any]) -> dict[str, Callable[[], str]]:
    """The module after propagation and after partitioning, from a second compile that dumps them.

    Each of `compilers` takes compiler options. The next is tried if one dumps nothing, as when a persistent
    compilation cache answers.
    """

    @cache
    def dumps() -> dict[str, str]:
        for compile_ in compilers:
            with tempfile.TemporaryDirectory() as folder:
                compile_({"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning|shardy"})
                # One device needs no partitioner, and then both stages are the module as it came in.
                start = sorted(Path(folder).glob("*.before_optimizations.txt"))
                before = sorted(Path(folder).glob("*.before_*spmd-partitioning.txt")) or start
                after = sorted(Path(folder).glob("*.after_*spmd-partitioning.*.txt")) or start
                if before and after:
                    return {"propagated": before[0].read_text("utf-8"), "partitioned": after[-1].read_text("utf-8")}
        raise ShardlensError('The compiler wrote no dump of its passes. Read stages["optimized"] instead.')

    return {"propagated": lambda: dumps()["propagated"], "partitioned": lambda: dumps()["partitioned"]}
