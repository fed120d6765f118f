"""`inspect`: a report from a function, a JAX stage or an MLIR module."""

import dataclasses
import os
from typing import TYPE_CHECKING, Any

from shardlens.api.report import Report, Stages
from shardlens.model.chips import Slice
from shardlens.model.errors import ShardlensError
from shardlens.model.source import map_sources
from shardlens.readers import load_module, read_program

if TYPE_CHECKING:
    from shardlens.runtime.build import Build


def inspect(fn: Any, /, *args: Any, target: str | None = None, **kwargs: Any) -> Report:
    """Lower and compile `fn(*args, **kwargs)`, and report its collectives. Nothing is run.

    `fn` may be a plain, jitted, shard_mapped or pmapped function, a `Lowered` or `Compiled`, or MLIR as text or a
    path. Arguments may be `jax.ShapeDtypeStruct`s. `target` is a TPU slice such as "v5e:2x4", to compile for in
    place of the attached devices.
    """
    if target is not None and not isinstance(target, str):
        raise ShardlensError(
            f'target= takes a TPU slice such as "v5e:2x4", not {type(target).__name__}. If it is meant for your '
            "function, pass it by position or with functools.partial."
        )
    if target is not None:
        Slice.parse(target, devices=1)  # Refuse a misspelt target before the wait for lowering.
    if isinstance(fn, str | bytes | os.PathLike):
        build = _compile_text(fn, args, target)
    else:
        from shardlens.runtime.compiling import compile_function

        build = compile_function(fn, args, kwargs, target)
    return _report(build, target)


def _compile_text(source: str | bytes | os.PathLike, args: tuple, target: str | None) -> "Build":
    language, text = load_module(source)
    if language != "mlir":
        raise ShardlensError("This is HLO, and only MLIR can be compiled. Use sl.read, which reports HLO as it is.")
    module = read_program(text)
    from shardlens.runtime.foreign import compile_module

    return dataclasses.replace(compile_module(text, module.meshes, module.devices, target, args), name=module.name)


def _report(build: "Build", target: str | None) -> Report:
    from shardlens.readers.hlo import read_hlo

    program = read_hlo(build.hlo)
    if build.relocate:
        program = map_sources(program, build.relocate)
    devices = program.devices or 1
    program = dataclasses.replace(
        program,
        name=build.name or program.name.removeprefix("jit_"),
        devices=devices,
        meshes=tuple(mesh for mesh in build.meshes if mesh.size == devices) or program.meshes,
        platform=build.platform,
        partitioned=True,
        notes=program.notes + build.notes,
    )
    stages = Stages(build.stages | {"optimized": lambda: build.hlo}, build.why_no_stage)
    return Report(program, build.compiler, stages, build, target and str(Slice.parse(target, devices)))
