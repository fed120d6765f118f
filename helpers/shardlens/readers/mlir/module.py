"""The modules in a text, and what each declares: its name, devices, meshes and functions."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from shardlens.model.errors import ShardlensError
from shardlens.model.limits import MAX_NESTING
from shardlens.model.mesh import Mesh
from shardlens.model.units import plural
from shardlens.readers.groups import device_count
from shardlens.readers.mlir.attributes import attribute, bracketed, declared_name, expand, integer, ports, symbols
from shardlens.readers.mlir.shardy import ShardySharding, parse_mesh, shardings
from shardlens.readers.mlir.syntax import Op, Tree

_MODULES = ("module", "builtin.module")
_FUNCTIONS = ("func", "func.func", "builtin.func")
_CALLEE_KEYS = ("called_computations", "called_computation", "decomposition")
_TILES = re.compile(r"devices\s*+=\s*+\[([\d,\s]++)\](?=\s*+(?:<=|\d))")
_INLINE_MESH = re.compile(r"mesh<\s*+\[([^\[\]]++)\]")


class LocatedError(ShardlensError):
    """An error that names its line already."""


class DeviceCount(NamedTuple):
    """One place that says how many devices there are."""

    devices: int
    what: str
    line: int


def modules_in(text: str) -> "list[MlirModule]":
    """Each module that holds code of its own, however deep others wrap it; or else the innermost one."""
    tree = Tree(text)
    bodies = list(_bodies(tree, tree.ops, (), ()))
    with_code = [body for body in bodies if not all(map(_declares, body[1]))]
    return [MlirModule(tree, *body, alone=len(with_code) <= 1) for body in with_code or bodies[-1:]]


def _bodies(
    tree: Tree, ops: list[Op], headers: tuple[Op, ...], meshes: tuple[Op, ...]
) -> Iterator[tuple[tuple[Op, ...], list[Op], tuple[Op, ...]]]:
    """For `ops` and each module among them: the headers around it, its own operations and the meshes outside it."""
    if len(headers) > MAX_NESTING:
        raise tree.too_deep(headers[-1].start)
    inner = dict.fromkeys(filter(_is_module, ops))
    own = [op for op in ops if op not in inner]
    yield headers, own, meshes
    meshes += tuple(op for op in own if op.name == "sdy.mesh")
    for op in inner:
        yield from _bodies(tree, op.children, (*headers, op), meshes)


def _is_module(op: Op) -> bool:
    """A module, or an operation of any dialect that holds modules or functions as one does."""
    if op.name in _MODULES:
        return True
    if not op.name or op.name in _FUNCTIONS:
        return False
    return any(child.name in _FUNCTIONS or _is_module(child) for child in op.children)


def _declares(op: Op) -> bool:
    """Whether it only names something, as a mesh, a global or a description of a device does."""
    if op.name == "sdy.mesh":
        return True
    if op.results or op.regions or "." not in op.name or op.name in _FUNCTIONS or op.kind in ("call", "custom_call"):
        return False
    return bool(declared_name(op.text)) and not op.uses


class MlirModule:
    """`headers` are the modules around `ops`, outermost first, and `meshes` what those declare.

    `alone` says that the text has no other code.
    """

    def __init__(self, tree: Tree, headers: Sequence[Op], ops: list[Op], meshes: Sequence[Op], *, alone: bool) -> None:
        self.tree, self.headers, self.ops = tree, headers, ops
        self._aliases = {name: value for name, value in tree.aliases.items() if not value.startswith("loc(")}
        self._spans = [(0, len(tree.text))]
        if not alone:
            self._spans = [span for op in headers for span in op.spans] + [(op.start, op.stop) for op in ops]
        self.functions = self._by_name(_FUNCTIONS)
        self.mesh_ops = {declared_name(op.text) or "": op for op in meshes} | self._by_name(["sdy.mesh"])
        self.declarations = set(filter(_declares, ops))
        self.loose = [op for op in ops if op.name not in _FUNCTIONS and op not in self.declarations]
        """Operations outside any function, as in a fragment."""
        self.meshes: dict[str, Mesh] = {}
        for name, op in self.mesh_ops.items():
            if not self.is_cut(op):
                with self.reading(op):
                    self.meshes[name] = parse_mesh(self.text(op))
        self.arguments = cache(lambda function: ports(self.text(function))[0])
        """A function's arguments."""
        self.given_devices: int | None = None
        """The user's count, for what the text leaves open."""
        self.calls_left = 20_000
        """Bounds the search for loop bounds, since calls that each call twice multiply."""
        self.partitions: int | None = None
        self.replicas: int | None = None
        self._count_devices()

    def _by_name(self, kinds: Sequence[str]) -> dict[str, Op]:
        found: dict[str, Op] = {}
        for op in (op for op in self.ops if op.name in kinds):
            with self.reading(op):
                name = declared_name(op.text) or ""
                if found.setdefault(name, op) is not op:
                    raise ShardlensError(f"@{name[:60]} is defined twice")
        return found

    def _count_devices(self) -> None:
        """The innermost header's count of partitions holds; without one, the largest mesh's, or else sharding's."""
        stated: list[DeviceCount] = []
        for op in self.headers:
            with self.reading(op):
                if partitions := integer(op.text, "mhlo.num_partitions"):
                    self.partitions = partitions
                    stated.insert(0, DeviceCount(partitions, "mhlo.num_partitions", self.line(op)))
                self.replicas = integer(op.text, "mhlo.num_replicas") or self.replicas
                device_count((self.partitions or 1, self.replicas or 1))
        self.states_counts = bool(self.partitions or self.replicas)
        meshes = [
            DeviceCount(mesh.size, f"the mesh @{name[:60]}", self.line(self.mesh_ops[name]))
            for name, mesh in self.meshes.items()
            if mesh.axes
        ]
        inline = self._inline_counts()
        self._counts = (stated or sorted(meshes or inline)[-1:]) + meshes + inline
        self.partitions = self._counts[0].devices if self._counts else None
        self.devices = (self.partitions or 1) * (self.replicas or 1) if self.partitions or self.replicas else None

    def _inline_counts(self) -> list[DeviceCount]:
        """The first use of each tile assignment, and of each mesh that is written out in a sharding."""
        counts: dict[str, DeviceCount] = {}
        for pattern, size, what in ((_TILES, r"(\d+)", "the sharding"), (_INLINE_MESH, r"=\s*(\d+)", "the mesh")):
            for match in self.search(pattern):
                if match[0] not in counts and (sizes := re.findall(size, match[1])):
                    line = self.tree.line(match.start())
                    try:
                        counts[match[0]] = DeviceCount(device_count(int(digits[:18]) for digits in sizes), what, line)
                    except ShardlensError as error:
                        raise ShardlensError(f"{what.capitalize()} on line {line} is wrong: {error}. Fix it.") from None
        return list(counts.values())

    @cached_property
    def contradiction(self) -> str | None:
        """A sentence on two places that give different numbers of devices."""
        other = next((count for count in self._counts if count.devices not in (self.partitions, self.devices)), None)
        if other is None:
            return None
        first = self._counts[0]
        return (
            f"The module contradicts itself: {first.what} on line {first.line} gives "
            f"{plural(first.devices, 'device')}, and {other.what} on line {other.line} gives {other.devices:,}."
        )

    @property
    def is_wrapped(self) -> bool:
        return len(self.headers) > 1 or any(op.name not in _MODULES for op in self.headers)

    @property
    def name(self) -> str:
        names = (declared_name(op.text) for op in self.headers)
        return next(filter(None, names), "module" if self.headers else "fragment").removeprefix("jit_")

    def search(self, pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
        """The matches in this module's part of the text."""
        for span in self._spans:
            yield from pattern.finditer(self.tree.text, *span)

    def text(self, op: Op) -> str:
        """The operation's own text, with type and attribute aliases written out."""
        return expand(op.text, self._aliases)

    def line(self, op: Op) -> int:
        return self.tree.line(op.start)

    def is_cut(self, op: Op) -> bool:
        """Whether the text may end in the middle of `op`."""
        return op in self.tree.unclosed or (bool(self.tree.unclosed) and op.spans[-1][1] == len(self.tree.text))

    def callees(self, op: Op) -> list[str]:
        if op.kind == "call":
            return symbols(op.text)[:1]
        if op.kind in ("custom_call", "composite", "async_start"):
            return [name for key in _CALLEE_KEYS for name in symbols(attribute(op.text, key) or "")]
        return []

    def sharding(self, text: str, index: int = 0) -> ShardySharding | None:
        """One of the Shardy shardings that `text` lists."""
        listed = shardings(text, self.meshes)
        return listed[index] if index < len(listed) else None

    def result_sharding(self, op: Op, index: int = 0) -> ShardySharding | None:
        text = self.text(op)
        if op.name in ("sdy.sharding_constraint", "sdy.reshard"):
            return self.sharding(text)
        written = bracketed(text, "out_sharding") or bracketed(text, "out_shardings") or bracketed(text, "sdy.sharding")
        return self.sharding(written, index)

    def argument_sharding(self, function: Op, index: int) -> ShardySharding | None:
        written = "".join(port.attributes for port in self.arguments(function)[index : index + 1])
        return self.sharding(attribute(written, "sdy.sharding") or "")

    @contextlib.contextmanager
    def reading(self, op: Op) -> Iterator[None]:
        """Adds the operation and its line to an error's cause."""
        try:
            yield
        except LocatedError:
            raise
        except ShardlensError as error:
            raise LocatedError(
                f"The {op.name[:60] or 'operation'} on line {self.line(op)} cannot be understood: {error}. "
                "Check that line against what the compiler wrote."
            ) from None
