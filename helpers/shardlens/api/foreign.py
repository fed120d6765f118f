"""Compile MLIR that comes as text, and not from a JAX function."""

import dataclasses
import os
from typing import TYPE_CHECKING, Any

from shardlens.api.reading import parse_mesh, with_mesh
from shardlens.model.errors import ShardlensError
from shardlens.readers import load_module

if TYPE_CHECKING:
    from shardlens.runtime.build import Build


def compile_text(source: str | bytes | os.PathLike, args: tuple, target: str | None, mesh: Any = None) -> "Build":
    """`mesh` names the axes, as for `read`. Whatever the text itself shows to be wrong is refused before JAX loads."""
    from shardlens.readers.mlir import read_mlir
    from shardlens.readers.mlir.compilable import check_compilable

    language, text = load_module(source, prefer_mlir=True)
    if language != "mlir":
        raise ShardlensError(
            "This is HLO, and only MLIR can be compiled. Read it as it is: sl.read, or the command without --compile."
        )
    program = read_mlir(text)
    if mesh is not None:
        program = with_mesh(program, parse_mesh(mesh))
    check_compilable(text)
    from shardlens.runtime.foreign import compile_module

    return dataclasses.replace(compile_module(text, program.meshes, program.devices, target, args), name=program.name)
