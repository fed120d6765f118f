"""Compiler text, however it was saved, to the model."""

import os
from pathlib import Path

from shardlens.model.program import Program


def load_module(source: str | bytes | os.PathLike) -> tuple[str, str]:
    """The language ("hlo" or "mlir") and the text of the module in `source`."""
    if isinstance(source, bytes):
        text = source.decode()
    elif isinstance(source, os.PathLike) or ("\n" not in source and os.path.isfile(source)):
        text = Path(source).read_text()
    else:
        text = source
    return "hlo" if "HloModule" in text or "tensor<" not in text else "mlir", text


def read_program(source: str | bytes | os.PathLike) -> Program:
    """The program in `source`."""
    language, text = load_module(source)
    if language == "hlo":
        from shardlens.readers.hlo import read_hlo

        return read_hlo(text)
    from shardlens.readers.mlir import read_mlir

    return read_mlir(text)
