"""What an instruction's metadata says: the JAX operation that it came from, its line and its pass."""

import re
from dataclasses import dataclass
from functools import cached_property

from shardlens.model.source import Source, is_library
from shardlens.readers.hlo.syntax import Instruction, Module

_TEXT = r'"((?:[^"\\]++|\\.)*+)"'
_METADATA = re.compile(r'\{(?:[^"{}]++|"(?:[^"\\]++|\\.)*+"|\{[^{}]*+\})*+')
_FIELD = re.compile(rf"(\w++)\s*+=\s*+(?:{_TEXT}|(\d{{1,9}})\b)")
_FILE = re.compile(rf"(\d{{1,9}})\s++{_TEXT}")
_LOCATION = re.compile(r"(\d{1,9})\s++\{file_name_id=(\d{1,9}) [^}]*?\bline=(\d{1,9})\b")
_FRAME = re.compile(r"(\d{1,9})\s++\{file_location_id=(\d{1,9}) parent_frame_id=(\d{1,9})\b")
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|.)")
_CONTAINERS = ("shard_map", "while", "body", "cond", "closed_call", "checkpoint")
_FUNCTION = re.compile(r"jit\(_?(cumsum|cumprod|roll)(?:_static|_dynamic)?\)+/[^/]*$")
_ESCAPED = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


@dataclass(frozen=True)
class Origin:
    path: str = ""
    """Such as "jit(loss)/transpose(jvp())/dot_general". For an argument, its name."""
    source: Source | None = None

    @cached_property
    def primitive(self) -> str:
        """Such as "dot_general"; empty if there is none."""
        _, slash, last = (self.path.partition("[")[0] if self.path.endswith("]") else self.path).rpartition("/")
        # A merged collective is named like "jit(f)/(psum:transpose(jvp())/psum)".
        return last.rpartition(":")[2].removeprefix("jit(").strip("()") if slash else ""

    @cached_property
    def function(self) -> str:
        """The primitive, or the function of jax.numpy that it is part of where users know only that."""
        match = _FUNCTION.search(self.path)
        return match[1] if match else self.primitive

    @cached_property
    def is_operation(self) -> bool:
        """False for an argument, and for what only borrows the name of the loop or the shard_map around it."""
        primitive = self.primitive
        return primitive not in _CONTAINERS and "." not in primitive and (bool(primitive) or not self.path)

    @cached_property
    def gradient(self) -> bool:
        return "transpose(" in self.path and "rematted_computation" not in self.path

    @cached_property
    def backward(self) -> bool | None:
        return "transpose(" in self.path if "/" in self.path else None


def _unescape(text: str) -> str:
    """XLA writes what is not ASCII as the octal codes of its UTF-8 bytes."""
    if "\\" not in text:
        return text

    def plain(match: re.Match[bytes]) -> bytes:
        return bytes([int(match[1], 8)]) if len(match[1]) == 3 else _ESCAPED.get(match[1], match[1])

    return _ESCAPE.sub(plain, text.encode(errors="replace")).decode(errors="replace")


class Metadata:
    def __init__(self, module: Module) -> None:
        def rows(table: str, pattern: re.Pattern[str]) -> list[tuple[str, ...]]:
            return [match.groups() for row in module.tables.get(table, ()) if (match := pattern.match(row))]

        files = {key: _unescape(name) for key, name in rows("FileNames", _FILE)}
        own = {key: name for key, name in files.items() if not is_library(name)}
        places = {
            key: Source(own[file], int(line))
            for key, file, line in rows("FileLocations", _LOCATION)
            if file in own and int(line)
        }
        frames = rows("StackFrames", _FRAME)
        # XLA prints a parent's id plus one, which shows in the first frame: it has no parent, yet names 1.
        shift = 0 if frames and frames[0][2] == "0" else 1
        self._frames: dict[int, Source | None] = {}
        for key, place, parent in frames:
            self._frames[int(key)] = places.get(place) or self._frames.get(int(parent) - shift)
        self._known: dict[str, Origin] = {}

    def of(self, instruction: Instruction) -> Origin:
        attributes = instruction.attributes
        if (origin := self._known.get(attributes)) is None:
            value = instruction.attribute("metadata") or ""
            # Many instructions differ only in what comes before their metadata.
            key = f", metadata={value}"
            origin = self._known[attributes] = self._known[key] = self._known.get(key) or self._read(value)
        return origin

    def _read(self, value: str) -> Origin:
        match = _METADATA.match(value)
        if not match:
            return Origin()
        fields = {key: text or number for key, text, number in _FIELD.findall(match[0])}
        frame, file, line = (fields.get(key, "") for key in ("stack_frame_id", "source_file", "source_line"))
        source = self._frames.get(int(frame)) if frame.isdecimal() and len(frame) < 10 else None
        if not source and file and line.isdecimal() and len(line) < 10 and int(line):
            file = _unescape(file)
            source = None if is_library(file) else Source(file, int(line))
        # Where XLA merges instructions, it joins their names with semicolons.
        return Origin(_unescape(fields.get("op_name", "").partition(";")[0]), source)
