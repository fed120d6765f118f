"""Load text or a protocol buffer from a string, bytes, a file or a folder of dumps."""

import gzip
import io
import json
import lzma
import math
import os
import re
import warnings
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

from shardlens.model.errors import ShardlensError, ShardlensWarning
from shardlens.model.limits import MAX_TEXT_BYTES
from shardlens.model.units import first_few, format_bytes
from shardlens.readers.protobufs import is_protobuf
from shardlens.readers.text.lines import CODE

Readable = str | bytes | os.PathLike

_FILE_NAME = re.compile(r"[^\s=(){}]*[/\\][^=(){}]*|[^={}]*\.(?:hlo|mlir|txt|log|gz|pb|json)")
_BINARY = {
    b"ML\xefR": "is MLIR bytecode. Give its text: an Exported's .mlir_module(), or what stablehlo-opt FILE prints.",
    b"PK\x03\x04": "is a zip archive. Unpack it, and give the file or the folder.",
}
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19]")
_SAMPLE = 4096

_NUMBERED = re.compile(r"(?:.*\.)?module_\d+\.")
_STAGES = ("after_optimizations", "after_codegen", "after_spmd", "before_optimizations")
_HEADER = re.compile(rb'(?m)^\W{0,3}(?:HloModule |module |"builtin\.module"|#loc\d* = )')
_COLLECTIVE = re.compile(rb"replica_groups ?=|source_target_pairs ?=|out_sharding ?=|mhlo\.num_partitions = (?!1 )")
"""MLIR for several devices has none written yet, where the compiler is to add them."""
_PROTO = re.compile(r"\.hlo\.pb(?:\.gz|\.xz)?$")
_OPCODE = re.compile(rb"\x12[\x0a-\x20](?:all-|reduce-scatter|collective-|ragged-all-)")
"""A collective in a serialized module."""
_DIMENSIONS = re.compile(rb"(?:\d\[|tensor<)((?:\d{1,18}[,x\]]){1,64})")
_BESIDE_A_MODULE = re.compile(r"-(?:buffer-assignment(?:-values)?|live-range|memory-usage-report)\.txt$")


class Loaded(NamedTuple):
    what: str
    """What messages call it."""
    content: str | bytes
    """Text, or a protocol buffer. For a folder of traces, no bytes."""
    notes: tuple[str, ...] = ()
    """On how a folder's file was chosen."""
    path: Path | None = None


def load(source: Readable, prefer_mlir: bool = False) -> Loaded:
    """Get the content of text, bytes, a file, or the file that matters in a dump folder."""
    if path := _as_path(source):
        path, notes = _choose_dump(path, prefer_mlir) if os.path.isdir(path) else (path, ())
        module = path.parent / _BESIDE_A_MODULE.sub(".txt", path.name)
        if os.path.isfile(module):  # A dump's file on memory stands for the module that it is about.
            path = module
        return Loaded(str(path), b"" if os.path.isdir(path) else read_file(path), notes, path)
    if isinstance(source, str):
        _check_size(len(source), "The text")
        return Loaded("The text", source)
    if isinstance(source, bytes | bytearray):
        return Loaded("The input", _decode(bytes(source), "The input"))
    fix = "Pass its .as_text(), or use sl.inspect." if hasattr(source, "as_text") else "For a function, use sl.inspect."
    raise ShardlensError(f"Compiler text is read from a string, bytes or a path, not {type(source).__name__}. {fix}")


def _as_path(source: object) -> Path | None:
    """A string is a path if there is such a file, or if it looks like one and not like code."""
    if isinstance(source, os.PathLike):
        return Path(os.path.expanduser(os.fsdecode(source)))
    if not isinstance(source, str) or len(source) > 4096 or "\n" in source.strip():
        return None
    name = os.path.expanduser(source if os.path.exists(source) else source.strip())
    return Path(name) if os.path.exists(name) or (_FILE_NAME.fullmatch(name) and not CODE.search(name)) else None


def _check_size(size: int, what: str) -> None:
    if size > MAX_TEXT_BYTES:
        raise ShardlensError(
            f"{what} is larger than {format_bytes(MAX_TEXT_BYTES)}, which is the limit. Give one module alone, "
            "without large constants."
        )


def read_stream(stream: BinaryIO | io.BufferedIOBase, what: str) -> bytes:
    """Read a stream whose size is not known beforehand, and stop at the limit."""
    chunks: list[bytes] = []
    size = 0
    while chunk := stream.read(1 << 24):
        size += len(chunk)
        _check_size(size, what)
        if not chunks and not chunk[:_SAMPLE].strip(b"\0"):
            return chunk  # No text starts like this, and a device may never end.
        chunks.append(chunk)
    return b"".join(chunks)


def read_file(path: Path) -> str | bytes:
    try:
        _check_size(path.stat().st_size, str(path))
        with path.open("rb") as stream:
            data = read_stream(stream, str(path))
    except FileNotFoundError:
        raise ShardlensError(f"There is no file {path}. Check the path; the current folder is {os.getcwd()}.") from None
    except (OSError, ValueError) as error:
        raise ShardlensError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    return _decode(data, str(path))


def _decode(data: bytes, what: str) -> str | bytes:
    """Unpack gzip or xz, and decode UTF-8, UTF-16 or UTF-32. A trace or a serialized HLO module stays bytes."""
    _check_size(len(data), what)
    for start, name, opener in ((b"\x1f\x8b", "gzip", gzip.open), (b"\xfd7zXZ", "xz", lzma.open)):
        if data.startswith(start):
            try:
                data = read_stream(opener(io.BytesIO(data)), f"{what}, unpacked,")
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise ShardlensError(f"{what} is a damaged {name} file ({error}). Copy it again.") from None
    if is_protobuf(data):
        return data
    for start, cause in _BINARY.items():
        if data.startswith(start):
            raise ShardlensError(f"{what} {cause}")
    text = data.decode(json.detect_encoding(data), "replace")
    if len(_CONTROL.findall(text[:_SAMPLE].rstrip("\0") or text[:_SAMPLE])) > 2:
        raise ShardlensError(
            f"{what} is binary, and neither a trace nor an HLO module. Save the text form: compiled.as_text(), "
            "lowered.as_text(), or XLA_FLAGS=--xla_dump_hlo_as_text."
        )
    return text


def _choose_dump(folder: Path, prefer_mlir: bool) -> tuple[Path, tuple[str, ...]]:
    """Choose the last stage of the module that matters in an `xla_dump_to` or `jax_dump_ir_to` folder, with a note.

    A folder that has a profiler's trace and no module is handed back as it is.
    """
    try:
        found = sorted(path for path in folder.rglob("*") if path.is_file())
        files = [path for path in found if path.suffix in (".txt", ".hlo", ".mlir") and _has_header(path)]
        files = files or [path for path in found if _PROTO.search(path.name)]
        if not files and any(path.name.endswith(".xplane.pb") for path in found):
            return folder, ()
        if prefer_mlir:
            files = [path for path in files if path.suffix == ".mlir"] or files
        stages: dict[tuple[Path, str], list[Path]] = {}
        for path in files:
            stages.setdefault(_module_of(path, folder), []).append(path)
        latest = [min(paths, key=_stage) for paths in stages.values()]
        modules = sorted(latest, key=lambda path: (_stage(path)[0] == 0, path.stat().st_size), reverse=True)
        talking = [path for path in modules if _communicates(path)]
        if not talking and len(modules) > 1:
            modules.sort(key=lambda path: (_stage(path)[0] == 0, _largest_arrays(path)), reverse=True)
    except OSError as error:
        raise ShardlensError(f"{error.filename} cannot be read: {error.strerror}.") from None
    if not modules:
        raise ShardlensError(
            f"The folder {folder} holds no HLO or MLIR text. XLA fills one if XLA_FLAGS=--xla_dump_to=FOLDER is set "
            "before JAX starts, and the program is compiled and not taken from a cache."
        )
    chosen, *rest = (str(path.relative_to(folder)) for path in talking or modules)
    others = f"To read another, give its file: {first_few(rest, 5)}."
    if not rest:
        note = f"Read from {chosen}." + (" No other module there has collectives." if len(modules) > 1 else "")
    elif not talking:
        why = "No module there has collectives, so the one with the largest arrays was taken."
        note = f"Read from {chosen}. {why} {others}"
    else:
        note = f"{len(talking):,} modules in the folder may have collectives, and only {chosen} was read. {others}"
        warnings.warn(note, ShardlensWarning, stacklevel=2)
    return folder / chosen, (note,)


def _module_of(path: Path, folder: Path) -> tuple[Path, str]:
    """The same for every stage of one module. Its MLIR is in folders that are named as its files of HLO are."""
    if number := _NUMBERED.match(path.name):
        return path.parent, number[0]
    if path.parent != folder and (number := _NUMBERED.match(path.parent.name)):
        above = path.parent.parent
        return above.parent if above.name == "shardy" else above, number[0]
    return path.parent, path.name


def _stage(path: Path) -> tuple[int, int, list[int]]:
    """Sorts the finished module first. The dumps between passes are numbered in order."""
    rank = next(
        (i for i, stage in enumerate(_STAGES) if stage in path.name), 2 if path.suffix == ".txt" else len(_STAGES)
    )
    return rank, len(path.name) if rank < 2 else 0, [-int(number) for number in re.findall(r"\.(\d+)\.", path.name)]


def _has_header(path: Path) -> bool:
    with path.open("rb") as stream:
        return bool(_HEADER.search(stream.read(_SAMPLE).replace(b"\0", b"")))


def _largest_arrays(path: Path) -> list[int]:
    """How many elements its arrays have, largest first."""
    with path.open("rb") as stream:
        shapes = {shape for line in stream for shape in _DIMENSIONS.findall(line.replace(b"\0", b""))}
    return sorted((math.prod(map(int, re.findall(rb"\d+", shape))) for shape in shapes), reverse=True)


def _communicates(path: Path) -> bool:
    if _PROTO.search(path.name):
        data = read_file(path)
        return isinstance(data, bytes) and bool(_OPCODE.search(data))
    with path.open("rb") as stream:
        return any(_COLLECTIVE.search(line.replace(b"\0", b"")) for line in stream)
