"""Compiler text, however it was saved or pasted, to the model. Imports neither JAX nor NumPy."""

from shardlens.model.errors import ShardlensError
from shardlens.readers.saved_json import find_report
from shardlens.readers.text.files import Readable, load
from shardlens.readers.text.modules import find_module


def load_module(source: Readable, *, prefer_mlir: bool = False) -> tuple[str, str]:
    """The language, "hlo" or "mlir", and the text of the module in `source`: text, bytes, a file or a dump folder.

    Whatever stood around the module is blanked, so that every line keeps its number. `prefer_mlir` is for a folder
    that holds both languages.
    """
    what, text, _, _ = load(source, prefer_mlir)
    if isinstance(text, bytes):
        raise ShardlensError(
            f"{what} is a trace or a serialized HLO module, and this needs text. Read it with sl.read, or with the "
            "command and no option; the report's stages have its text."
        )
    if find_report(text, what):
        raise ShardlensError(
            f"{what} is a saved report, which does not hold the program. Read it with sl.read, or with the command "
            "and no option."
        )
    language, text, _ = find_module(text, what)
    return language, text
