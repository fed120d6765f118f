"""What an instruction's metadata says: the JAX operation that it came from, its line and its pass."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from shardlens.model.hlo.graph import Instruction
from shardlens.model.hlo.origin import TAG, Origin, Tag
from shardlens.model.source import Source, is_library

_TEXT = r'"((?:[^"\\]++|\\.)*+)"'
_METADATA = re.compile(r'\{(?:[^"{}]++|"(?:[^"\\]++|\\.)*+"|\{[^{}]*+\})*+')
_FIELD = re.compile(rf"(\w++)\s*+=\s*+(?:{_TEXT}|(\d{{1,9}})\b)")
_FILE = re.compile(rf"(\d{{1,9}})\s++{_TEXT}")
_LOCATION = re.compile(r"(\d{1,9})\s++\{file_name_id=(\d{1,9}) [^}]*?\bline=(\d{1,9})\b")
_FRAME = re.compile(r"(\d{1,9})\s++\{file_location_id=(\d{1,9}) parent_frame_id=(\d{1,9})\b")
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|.)")
_ESCAPED = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}
_JAX_PATH = re.compile(r"(?:^|[/(])(?:p?jit|pmap|xla_pmap|jvp|shard_map)[(/]")
_DEEPEST_STACK = 64
_NOWHERE = Origin()


def _unescape(text: str) -> str:
    """XLA writes what is not ASCII as the octal codes of its UTF-8 bytes."""
    if "\\" not in text:
        return text

    def plain(match: re.Match[bytes]) -> bytes:
        return bytes([int(match[1], 8)]) if len(match[1]) == 3 else _ESCAPED.get(match[1], match[1])

    return _ESCAPE.sub(plain, text.encode(errors="replace")).decode(errors="replace")


def _read_stacks(tables: dict[str, list[str]]) -> dict[int, tuple[Source, ...]]:
    """The user's frames for each `stack_frame_id`, innermost first."""

    def rows(table: str, pattern: re.Pattern[str]) -> list[tuple[str, ...]]:
        return [match.groups() for row in tables.get(table, ()) if (match := pattern.match(row))]

    files = {key: name for key, name in rows("FileNames", _FILE)}
    places = {key: _own(files.get(file), line) for key, file, line in rows("FileLocations", _LOCATION)}
    frames = rows("StackFrames", _FRAME)
    # XLA prints a parent's id plus one, which shows in the first frame: it has no parent, yet names 1.
    shift = 0 if frames and frames[0][2] == "0" else 1
    stacks: dict[int, tuple[Source, ...]] = {}
    for key, place, parent in frames:
        stacks[int(key)] = (places.get(place, ()) + stacks.get(int(parent) - shift, ()))[:_DEEPEST_STACK]
    return stacks


def _own(file: str | None, line: str) -> tuple[Source, ...]:
    """A stack of this one frame, or an empty one if it is a library's or has no line."""
    if not (file and line.isdecimal() and len(line) < 10 and int(line)) or is_library(file := _unescape(file)):
        return ()
    return (Source(file, int(line)),)


class Metadata:
    def __init__(self, tables: dict[str, list[str]], tags: Sequence[Tag], *, from_jax: bool) -> None:
        self._stacks = _read_stacks(tables)
        self._tags, self._from_jax = tags, from_jax
        self._known: dict[str, Origin] = {}

    def of(self, instruction: Instruction) -> Origin:
        attributes = instruction.attributes
        if "metadata" not in attributes:
            return _NOWHERE
        if (origin := self._known.get(attributes)) is None:
            value = instruction.attribute("metadata") or ""
            # Many instructions differ only in what comes before their metadata.
            key = f", metadata={value}"
            origin = self._known[attributes] = self._known[key] = self._known.get(key) or self._read(value)
        if origin.tags and self._tags[origin.tags[-1]].callers and len(instruction.parent.callers) == 1:
            # Until it is inlined, the body of a shard_map does not name the calls that lead to it.
            return self.within(origin, self.of(instruction.parent.callers[0]))
        return origin

    def within(self, origin: Origin, call: Origin) -> Origin:
        if origin.tags and self._tags[origin.tags[-1]].callers:
            return self._tagged([*call.tags, *reversed(origin.tags)])
        return origin

    def inputs(self, origin: Origin) -> list[Origin]:
        operands = self._tags[origin.tags[0]].operands if origin.tags else ()
        return [self._tagged([*origin.tags[1:], number]) for number in operands]

    def constraints(self, origin: Origin) -> list[tuple[int | None, Origin]]:
        found = self._constraints.get(origin.tags[0], ()) if origin.tags else ()
        return [(position, self._tagged([*origin.tags[1:], number])) for position, number in found]

    @cached_property
    def _constraints(self) -> dict[int, list[tuple[int | None, int]]]:
        written = {n for n, tag in enumerate(self._tags) if tag.name.endswith(("sharding_constraint", "reshard"))}
        found: dict[int, list[tuple[int | None, int]]] = defaultdict(list)
        for number, tag in enumerate(self._tags):
            for position, operand in zip(tag.positions, tag.operands, strict=False):
                if operand in written:
                    found[number].append((position, operand))
                if number in written:
                    found[operand].append((None, number))
        return found

    def _read(self, value: str) -> Origin:
        match = _METADATA.match(value)
        if not match:
            return _NOWHERE
        fields = {key: text or number for key, text, number in _FIELD.findall(match[0])}
        # Where XLA merges instructions, it joins their names with semicolons.
        path = _unescape(fields.get("op_name", "").partition(";")[0])
        if numbers := [number for number in map(int, TAG.findall(path)) if number < len(self._tags)]:
            return self._tagged(numbers)
        frame, file, line = (fields.get(key, "") for key in ("stack_frame_id", "source_file", "source_line"))
        stack = self._stacks.get(int(frame), ()) if frame.isdecimal() and len(frame) < 10 else ()
        stack = stack or _own(file, line)
        # In a tagged module, what has no tag is the compiler's own.
        return Origin(path, () if self._tags else stack, self._from_jax or bool(_JAX_PATH.search(path)))

    def _tagged(self, numbers: list[int]) -> Origin:
        """The last of `numbers` is the operation's own. The others tell by which calls it was reached."""
        chain = [numbers[-1]]
        while callers := self._tags[chain[-1]].callers:
            caller = callers[0] if len(callers) == 1 else next((n for n in reversed(numbers) if n in callers), None)
            if caller is None or caller in chain:
                break
            chain.append(caller)
        tags = [self._tags[number] for number in chain]
        path = "/".join(tag.name for tag in reversed(tags) if tag.name)
        # A function that JAX makes of a loop's body repeats the frames of its call.
        stack = tuple(dict.fromkeys(source for tag in tags for source in tag.stack))
        return Origin(path, stack, self._from_jax or bool(_JAX_PATH.search(path)), tuple(chain), tags[0].place)


def origin_in(fields: str) -> Origin:
    """Read metadata that a log prints with no module around it, such as `op_name="..." source_line=3`."""
    return Metadata({}, (), from_jax=False)._read("{" + fields)
