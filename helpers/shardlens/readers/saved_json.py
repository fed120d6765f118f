"""Read a report that was saved as JSON back into the model.

Files get cut and edited, so every field is checked against the type hint that the model gives it.
"""

import ast
import dataclasses
import json
import math
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import islice, permutations
from types import GenericAlias, UnionType
from typing import Any, NoReturn, TypeVar, get_args

from shardlens.model.domains import LINKS, Domains
from shardlens.model.errors import ShardlensError
from shardlens.model.hlo.operations import COLLECTIVES, PAIRWISE
from shardlens.model.limits import MAX_DEVICES
from shardlens.model.mesh import Groups, Mesh
from shardlens.model.report.cost import CollectiveCost, CostEstimate, Schedule, Work
from shardlens.model.report.memory_use import MemoryUse
from shardlens.model.report.occupancy import Kind, LiveArray
from shardlens.model.report.program import REPORT_FORMAT, Collective, Finding, Operand, ProgramSummary
from shardlens.model.report.values import Rule, Value
from shardlens.model.source import Source
from shardlens.model.topology import Topology
from shardlens.model.units import plural

T = TypeVar("T")

_KEY = re.compile(r"""["'](?:format|collectives|partitioned|operand_bytes)\\?["']\s*:""")
_OPENING = re.compile(r"""\{\s*["']|"\{(?:\\[nrt]|\s)*\\\"""")
_COMPILER_TEXT = re.compile(r"HloModule |replica_groups ?=|source_target_pairs ?=|func\.func|tensor<|\] ?[\w-]+\(")
_OLD_DOUBT = re.compile(r"The report may be incomplete|^Line \d|truncated|left out")
"""Before there was a field for it, only the notes told that the text was damaged."""
_OWN_KEYS = {"format", "compiler", "partitioned", "collectives"}
_LAST_BRACE = re.compile(r"\}[ \t\r]*$", re.MULTILINE)
"""Where Python breaks a line of a dictionary, it ends in a comma or a string."""
_MOST_OBJECTS = 100
_HEAD = 1 << 16
_LARGEST = 1 << 300
"""A product of three such numbers is still a float."""
_MOST_ORDERS = 720
_MOST_VALUES = 1 << 24
_FIX = "Save it again, with json.dump(report.to_dict(), file) or shardlens FILE --json."
_ONLY_AT_PEAK = "This report was saved with times at peak rates only. Inspect the program again for the time to expect."
_NAMES = {str: "text", int: "a whole number, 0 or more", float: "a number", bool: "true or false", list: "a list"}
_REQUIRED: Any = object()
_ADDED_LATER: dict[type, tuple[str, ...]] = {
    Collective: ("scope", "stack", "result_types", "link"),
    Operand: ("scope", "stack"),
    Finding: ("story",),
    MemoryUse: ("approximate", "device_bytes"),
    LiveArray: ("callers", "unread"),
    CostEstimate: ("unknown_kernels", "operations", "host"),
    CollectiveCost: ("link",),
    Work: ("callers",),
}
"""The fields that older reports lack, and that then take the model's default."""
_OLDER_TIMES = {"ideal": "seconds", "expected": "seconds", "waiting": "exposed"}
"""Older reports have times at peak rates only, so one field stands for both kinds."""


class Record:
    """One JSON object of a report. A field that is missing or of the wrong type is refused by its path."""

    def __init__(self, data: object, what: str, path: str = "", shared: dict[Any, Any] | None = None) -> None:
        self.what, self._path, self._shared = what, path, {} if shared is None else shared
        if not isinstance(data, dict):
            self.refuse("", f"is {data!r:.40}, not an object")
        self.data: dict[str, Any] = data

    def refuse(self, key: str, fault: str) -> NoReturn:
        field = f"{self._path}.{key}".strip(".") or "it"
        raise ShardlensError(f"{self.what} is a damaged report: {field} {fault}. {_FIX}")

    def get(self, key: str, hint: Any, default: Any = _REQUIRED) -> Any:
        """Convert a field to the type `hint`. A `default` is for a field that older reports lack."""
        if key in self.data:
            return self._convert(key, self.data[key], hint)
        if default is _REQUIRED:
            self.refuse(key, "is missing")
        return default

    def build(self, model: type[T], **given: Any) -> T:
        """Make one of the model's dataclasses. The fields that are not `given` are read by their names and hints."""
        for name, field in model.__dataclass_fields__.items():  # type: ignore[attr-defined]
            if name in given:
                continue
            if name in self.data:
                given[name] = self._convert(name, self.data[name], field.type)
            elif name not in _ADDED_LATER.get(model, ()):
                given[name] = self.get(_OLDER_TIMES.get(name, name), field.type)
        return model(**given)

    def share(self, value: T) -> T:
        """Give one object for equal values, as a reader of compiler text does. Reports group them by identity."""
        return self._shared.setdefault(value, value)

    def _convert(self, key: str, value: Any, hint: Any) -> Any:
        if isinstance(hint, UnionType):  # X | None
            if value is None:
                return None
            hint = hint.__args__[0]
        if isinstance(hint, GenericAlias):  # tuple[X, ...]
            item_hint, listed = hint.__args__[0], self._convert(key, value, list)
            items = tuple(self._convert(f"{key}[{i}]", item, item_hint) for i, item in enumerate(listed))
            return self.share(items) if item_hint is Source else items
        if hint in _NAMES:
            fits = type(value) is hint or (hint is float and type(value) is int)
            if not fits or (hint in (int, float) and not 0 <= value < _LARGEST):
                shown = "too large" if type(value) is int and abs(value) >= _LARGEST else f"{value!r:.40}"
                self.refuse(key, f"is {shown}, not {_NAMES[hint]}")
            return value
        if hint is Kind or hint is Rule:  # A later version may have more rules, but no more kinds of array.
            if self._convert(key, value, str) not in get_args(hint) and hint is Kind:
                self.refuse(key, f"is none of {', '.join(get_args(hint))}")
            return value
        record = Record(value, self.what, f"{self._path}.{key}", self._shared)
        if hint is Record:
            return record
        return self.share(record.build(hint)) if hint is Source else record.build(hint)


def find_report(text: str, what: str) -> Record | None:
    """The report that `text` is, or that stands among a script's other output. None for compiler text."""
    if not _KEY.search(text, 0, _HEAD):
        return None
    cause, other, end = "", None, 0
    for _ in range(_MOST_OBJECTS):
        opening = _OPENING.search(text, end, _HEAD)
        if opening is None:
            break
        try:
            data, end = _parse(text, opening.start())
        except (ValueError, RecursionError) as error:
            told = f"{error.msg} on line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            cause, end = cause or told or "too long or too deep", opening.end()
            continue
        if isinstance(data, dict) and data.keys() >= _OWN_KEYS:
            around = text[: opening.start()] + text[end:]
            if _COMPILER_TEXT.search(around):
                return None
            if _KEY.search(text, end):
                raise ShardlensError(f"{what} holds more than one report. Give each a file of its own.")
            return Record(data, what)
        other = other or data
    if _COMPILER_TEXT.search(text):
        return None
    if other and not cause:
        return Record(other, what)
    raise ShardlensError(
        f"{what} is a damaged report: its JSON is cut short or broken ({cause or 'it has no start'}). {_FIX}"
    )


def _parse(text: str, start: int) -> tuple[Any, int]:
    """JSON, JSON that was made a JSON string, or the dictionary as Python prints it; and where it ends."""
    if text.startswith("{'", start):
        closing = _LAST_BRACE.search(text, start)
        end = closing.end() if closing else len(text)
        try:
            return json.loads(json.dumps(ast.literal_eval(text[start:end]))), end
        except (SyntaxError, TypeError, MemoryError) as error:
            raise json.JSONDecodeError("Python's syntax is broken", text, start) from error
    data, end = json.JSONDecoder().raw_decode(text, start)
    return json.loads(data) if isinstance(data, str) else data, end


def read_program(report: Record) -> ProgramSummary:
    """Read a saved report's collectives, and the devices that they run on."""
    version = report.get("format", int)
    if version > REPORT_FORMAT:
        raise ShardlensError(
            f"{report.what} is a report of format {version}, from a newer shardlens. This one reads format "
            f"{REPORT_FORMAT}: upgrade shardlens, or save the report again with this one."
        )
    if version < 1:
        report.refuse("format", "is 0, and formats start at 1")
    devices = report.get("devices", int | None)
    if devices is not None and devices > MAX_DEVICES:
        report.refuse("devices", f"is past the limit of {MAX_DEVICES:,}")
    domains = _domains(report)
    collectives = [_collective(each, domains) for each in report.get("collectives", tuple[Record, ...])]
    placed = {_placing(c): c for c in collectives if c.groups and c.axes is not None}
    if mesh := _mesh(report, placed.values()):
        on_mesh = {key for key, c in placed.items() if _lies_on(mesh, c)}
        collectives = [dataclasses.replace(c, mesh=mesh) if _placing(c) in on_mesh else c for c in collectives]
    compiler, notes = report.get("compiler", str), report.get("notes", tuple[str, ...])
    named = re.search(r"for (CPU|GPU|TPU)|lib(tpu)", compiler)
    return ProgramSummary(
        report.get("name", str),
        "mlir" if compiler.startswith("MLIR") else "hlo",
        tuple(collectives),
        devices=devices,
        meshes=(mesh,) if mesh else (),
        partitioned=report.get("partitioned", bool),
        incomplete=report.get("incomplete", bool, any(map(_OLD_DOUBT.search, notes))),
        platform=report.get("platform", str | None, named and (named[1] or named[2]).lower()),
        kernels=report.get("kernels", tuple[str, ...], ()),
        notes=notes,
        domains=domains,
        approximate=report.get("approximate", bool, False),
    )


def _groups(record: Record, kind: str) -> Groups | None:
    groups = record.get("groups", tuple[list, ...] | None)
    if groups == () and kind not in PAIRWISE:
        record.refuse("groups", "is empty")
    for group in groups or ():
        if not group or not all(type(position) is int and 0 <= position < MAX_DEVICES for position in group):
            record.refuse("groups", "holds a group that is no list of devices")
        if kind in PAIRWISE and len(group) != 2:
            record.refuse("groups", f"holds a group that is no pair, as those of a {kind} are")
    return None if groups is None else record.share(tuple(map(tuple, groups)))


def _domains(report: Record) -> Domains | None:
    record = report.get("domains", Record | None, None)
    if record is None:
        return None
    word, members = record.get("kind", str), _groups(record, "")
    if word not in LINKS:
        record.refuse("kind", f"is {word!r:.40}, not {' or '.join(LINKS)}")
    return Domains(word, members) if members else None


def _collective(record: Record, domains: Domains | None) -> Collective:
    kind = record.get("kind", str)
    if kind not in COLLECTIVES:
        record.refuse("kind", f"is {kind!r:.40}, which is no collective that this version of shardlens knows")
    groups = _groups(record, kind)
    operands = tuple(each.build(Operand, cause=None) for each in record.get("operands", tuple[Record, ...]))
    return record.build(Collective, groups=groups, operands=operands, mesh=None, domains=domains)


def _placing(c: Collective) -> tuple:
    return id(c.groups), c.axes, c.kind in PAIRWISE


def _lies_on(mesh: Mesh, c: Collective) -> bool:
    return mesh.axes_of(c.groups or (), pairs=c.kind in PAIRWISE) == c.axes


def _mesh(report: Record, placed: Collection[Collective]) -> Mesh | None:
    """Read the mesh. Tools that sort keys lose the order of its axes, which the groups tell if no list does."""
    shape = report.get("mesh", Record | None)
    if shape is None:
        return None
    sizes = {axis: shape.get(axis, int) for axis in shape.data}
    if not 0 < math.prod(sizes.values()) <= MAX_DEVICES:
        report.refuse("mesh", f"has no devices, or more than {MAX_DEVICES:,}")
    listed = report.get("mesh_axes", tuple[str, ...] | None, None)
    if listed is not None and sorted(listed) != sorted(sizes):
        report.refuse("mesh_axes", "does not name the axes of the mesh")
    ids = report.get("device_ids", tuple[int, ...] | None, None)
    if ids is not None and (len(ids) != math.prod(sizes.values()) or max(ids) >= 1 << 31):
        report.refuse("device_ids", "does not give one id for each device of the mesh")
    orders = [listed] if listed else islice(permutations(sizes), _MOST_ORDERS)
    meshes = [Mesh(order, tuple(sizes[axis] for axis in order), ids) for order in orders]
    return next((mesh for mesh in meshes if all(_lies_on(mesh, c) for c in placed)), meshes[0])


def read_findings(report: Record, collectives: Sequence[Collective]) -> Iterator[Finding]:
    for record in report.get("findings", tuple[Record, ...]):
        index = record.get("collective", int)
        if index >= len(collectives):
            record.refuse("collective", f"is {index}, and the report has only {plural(len(collectives), 'collective')}")
        yield record.build(Finding, collective=collectives[index])


def read_values(records: Sequence[Record]) -> list[Value]:
    """Read a saved report's values. Equal values were saved once, with their count, and so come back side by side."""
    values: list[Value] = []
    for record in records:
        value, count = record.build(Value), record.get("count", int)
        if len(values) + count > _MOST_VALUES:
            record.refuse("count", f"takes the values past the limit of {_MOST_VALUES:,}")
        values += [value] * count
    return values


def read_cost(record: Record, collectives: Sequence[Collective], topology: Topology) -> CostEstimate:
    timed = record.get("collectives", tuple[Record, ...])
    if len(timed) != len(collectives):
        record.refuse("collectives", f"has {plural(len(timed), 'entry')} for {plural(len(collectives), 'collective')}")
    seconds = record.get("seconds", float | None)
    older = () if "ideal" in record.data or seconds is None else (_ONLY_AT_PEAK,)
    return record.build(
        CostEstimate,
        topology=topology,
        collectives=tuple(each.build(CollectiveCost, collective=c) for each, c in zip(timed, collectives, strict=True)),
        notes=record.get("notes", tuple[str, ...]) + older,
        schedule=None if seconds is None else Schedule(seconds, ()),
    )


def read_topology(report: Record, program: ProgramSummary) -> Topology | None:
    target = report.get("target", str | None)
    if target is None:
        return None
    try:
        topology = Topology.parse(target, program.devices)
        topology.check_fits(program.devices or (program.meshes[0].size if program.meshes else 1))
    except ShardlensError:
        report.refuse("target", f"is {target!r:.40}, which this version of shardlens does not know for these devices")
    return topology
