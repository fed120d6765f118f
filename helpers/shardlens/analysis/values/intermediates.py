"""The arrays of the propagated module and what each is made from, with tuples, calls and loops seen through."""

import math
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, count
from typing import Any, NamedTuple

from shardlens.analysis.graph.calls import times
from shardlens.analysis.graph.dataflow import Dataflow
from shardlens.analysis.graph.trip_counts import trip_count
from shardlens.analysis.values.axes import MeshAxes
from shardlens.model.dtypes import array_bytes, jax_name
from shardlens.model.hlo.graph import Computation, Graph, Instruction, integer, word
from shardlens.model.hlo.origin import Origin
from shardlens.model.hlo.shapes import Array, Shape, parse_shape
from shardlens.model.hlo.sharding import Sharding
from shardlens.model.mesh import Mesh
from shardlens.model.report.values import Axes, type_text

ENTER, LEAVE = "SPMDFullToShardShape", "SPMDShardToFullShape"
"""The custom calls at the borders of a shard_map, which stand for their opcodes here."""
CARRY, BRANCHES = "carry", "branches"
"""The opcodes of what goes round a loop, and of what comes out of a conditional."""
_WHOLE = Sharding()
_PART_OF_AXIS = re.compile(r"(.*):\(\d+\)(\d+)")


class ManualRegion(NamedTuple):
    """A shard_map."""

    origin: Origin
    axes: frozenset[str]


@dataclass(eq=False, repr=False)
class Node:
    """One array, and the operation that makes it."""

    instruction: Instruction
    opcode: str
    origin: Origin
    array: Array
    sharding: Sharding
    axes: MeshAxes
    inputs: list["Node"]
    region: ManualRegion | None
    """The shard_map that it is in."""
    runs: int | None
    """How often it is made in one call."""
    name: str = ""
    """Only an argument has one."""
    differs: frozenset[str] = frozenset()
    """The manual axes along which devices may hold different blocks."""
    varying: frozenset[str] = frozenset()
    """Those that JAX's type names. An all_gather leaves its axis among them."""
    users: list["Node"] = field(default_factory=list, init=False)

    @property
    def size(self) -> int:
        return self.array.size or 0

    @property
    def bytes(self) -> int | None:
        """On one device. A dimension that does not divide is padded."""
        tiles = self.sharding.tiles
        if len(tiles) != len(self.array.dims) or not tiles:
            return self.array.bytes
        return array_bytes(self.array.element, [d and -(-d // n) for d, n in zip(self.array.dims, tiles, strict=True)])

    @property
    def dtype(self) -> str:
        return jax_name(self.array.element)

    @property
    def spec(self) -> tuple[Axes, ...]:
        spec = self.axes.of(self.sharding).spec
        return spec if len(spec) == len(self.array.dims) else ((),) * len(self.array.dims)

    @property
    def split_over(self) -> set[str]:
        return {axis for axes in self.spec for axis in axes}

    @property
    def unreduced(self) -> Axes:
        return self.axes.of(self.sharding).unreduced

    @property
    def type(self) -> str:
        """In JAX's notation."""
        return type_text(self.dtype, self.array.dims, self.spec, V=self.axes.ordered(self.varying), U=self.unreduced)

    @property
    def copies(self) -> int | None:
        """How many devices hold the same part of it."""
        sharding, sizes = self.sharding, self.axes.sizes
        parts = math.prod(sharding.tiles)
        if sharding.unreduced:
            parts *= max(sharding.term_of) + 1 if sharding.term_of else self.axes.devices
        if self.region:
            if not sizes or not sizes.keys() >= self.region.axes:
                return None
            parts *= math.prod(sizes.get(axis, 1) for axis in self.differs)
        return max(1, self.axes.devices // parts)

    @cached_property
    def pieces(self) -> dict[str, int]:
        """Into how many different parts each mesh axis cuts it."""
        found: dict[str, int] = {}
        for name in chain(*self.spec, self.differs, self.unreduced):
            part = _PART_OF_AXIS.fullmatch(name)
            axis, parts = (part[1], int(part[2])) if part else (name, self.axes.sizes.get(name, 2))
            found[axis] = found.get(axis, 1) * parts
        return found


class _Frame(NamedTuple):
    """How a computation is reached."""

    region: ManualRegion | None = None
    runs: int | None = 1
    call: Origin | None = None
    """The TPU compiler has not yet inlined the functions that are called more than once."""


class Intermediates:
    def __init__(self, graph: Graph, axes: MeshAxes) -> None:
        self.graph, self.axes, self._flow = graph, axes, Dataflow()
        self.nodes: list[Node] = []
        """In program order."""
        entry = graph.entry
        assert entry and entry.root
        parameters = sorted(graph.parameters, key=lambda i: i.index or 0)
        given = [self._make(parameter, "parameter", [], _Frame()) for parameter in parameters]
        self.arguments = _flat(given)
        for number, node in enumerate(self.arguments):
            # Thousands of arguments come as one tuple, with one name.
            name = node.instruction.shape[0] != "(" and graph.argument_name(node.instruction)
            node.name = name or f"argument {number}"
        self.results = _flat(self._walk(entry, given, _Frame()))
        self._restore_constraints()
        for node in self.nodes:
            for each in node.inputs:
                each.users.append(node)
        if any(node.sharding.manual for node in self.nodes):
            self._find_varying()
        self.returned = [
            replace(node, sharding=graph.sharding(entry.root, number) or node.sharding)
            for number, node in enumerate(self.results)
        ]
        """The results again, with the shardings that the caller gets them in."""

    def _origin(self, made: Instruction, frame: _Frame) -> Origin:
        origin = self.graph.origin(made)
        return self.graph.within(origin, frame.call) if frame.call else origin

    def _region(self, made: Instruction, sharding: Sharding) -> ManualRegion:
        return ManualRegion(self.graph.origin(made), frozenset(self.axes.of(sharding).manual))

    def _make(self, made: Instruction, opcode: str, inputs: list[Node], frame: _Frame) -> Any:
        """Add a node for the instruction's result; for a tuple, nested lists of them."""
        elements, origin = count(), self._origin(made, frame)

        def build(shape: Shape) -> Any:
            if isinstance(shape, tuple):
                return [build(each) for each in shape]
            sharding, region = self.graph.sharding(made, next(elements)) or _WHOLE, frame.region
            if shape is None:
                return None
            if sharding.manual and not region:  # At a shard_map's borders; with GSPMD, all through it.
                region = self._region(made, sharding)
            self.nodes.append(Node(made, opcode, origin, shape, sharding, self.axes, list(inputs), region, frame.runs))
            return self.nodes[-1]

        return build(parse_shape(made.shape))

    def _walk(self, computation: Computation, given: list[Any], frame: _Frame) -> Any:
        """Add the nodes of a computation that is called with `given`, and return those of its root."""
        held: dict[Instruction, Any] = {}

        def of(instruction: Instruction) -> Any:
            if instruction not in held and instruction.opcode == "get-tuple-element":  # It may be written `%tuple#1`.
                whole, index = of(instruction.operands[0]), instruction.index or 0
                held[instruction] = whole[index] if isinstance(whole, list) and index < len(whole) else None
            return held.get(instruction)

        for made in computation.instructions:
            opcode = made.opcode
            if opcode == "get-tuple-element":
                continue
            operands = [of(operand) for operand in made.operands]
            if opcode == "parameter":
                held[made] = given[made.index or 0] if (made.index or 0) < len(given) else None
            elif opcode == "tuple":
                held[made] = operands
            elif opcode == "opt-barrier":
                held[made] = operands[0]
            elif opcode == "call" and made.callees:
                region = frame.region
                if "manual_computation" in made.callees[0].name:
                    region = self._region(made, self.graph.sharding(made, 0) or Sharding(manual=True))
                inside = _Frame(region, frame.runs, self._origin(made, frame))
                held[made] = self._walk(made.callees[0], operands, inside)
            elif opcode == "while":
                held[made] = carried = self._make(made, CARRY, [], frame)
                condition, body = made.callees
                inside = frame._replace(runs=times(frame.runs, trip_count(made, self._flow)))
                self._walk(condition, [carried], inside)
                _join(carried, operands[0])
                _join(carried, self._walk(body, [carried], inside))
            elif opcode == "conditional":
                ends = [self._walk(c, [o], frame) for c, o in zip(made.callees, operands[1:], strict=False)]
                held[made] = self._make(made, BRANCHES, _flat(operands[0]), frame)
                for end in ends:
                    _join(held[made], end)
            else:
                if opcode == "custom-call" and (target := made.word("custom_call_target")) in (ENTER, LEAVE):
                    opcode = target
                held[made] = self._make(made, opcode, _flat(operands), frame)
        return of(computation.root) if computation.root else None

    def _restore_constraints(self) -> None:
        """From JAX 0.12.2 on, the module lacks a constraint once propagation has given its operand that sharding."""
        nodes, self.nodes = self.nodes, []
        present = {node.origin.tags for node in nodes}
        copies: dict[tuple[Node, tuple[int, ...]], Node] = {}

        def constrained(node: Node, constraint: Origin) -> Node:
            if (node, constraint.tags) not in copies:
                copies[node, constraint.tags] = replace(node, opcode="copy", origin=constraint, inputs=[node], name="")
                self.nodes.append(copies[node, constraint.tags])
            return copies[node, constraint.tags]

        for node in nodes:
            written = [] if node.opcode in (CARRY, BRANCHES, ENTER, LEAVE) else self.graph.constraints(node.origin)
            for position, constraint in written:
                if position is not None and position < len(node.inputs) and constraint.tags not in present:
                    node.inputs[position] = constrained(node.inputs[position], constraint)
            self.nodes.append(node)
            # Of like constraints on one array only one is left, and the array need not have its sharding.
            own = [constraint for position, constraint in written if position is None]
            if node.instruction.shape[0] != "(" and not any(each.tags in present for each in own):
                for constraint in own:
                    constrained(node, constraint)

    def _find_varying(self) -> None:
        """As JAX's check_vma does, but from the module, so that it is also right where that check is off."""
        pending = [node for node in reversed(self.nodes) if node.region]
        while pending:
            node = pending.pop()
            differs, varying = self._varying(node)
            if not (differs <= node.differs and varying <= node.varying):
                node.differs, node.varying = node.differs | differs, node.varying | varying
                pending += [user for user in node.users if user.region]

    def _varying(self, node: Node) -> tuple[frozenset[str], frozenset[str]]:
        differs = frozenset[str]().union(*(each.differs for each in node.inputs))
        varying = frozenset[str]().union(*(each.varying for each in node.inputs))
        manual = node.region.axes if node.region else frozenset()
        made, added = node.instruction, frozenset[str]()
        if node.opcode == ENTER and node.inputs:
            outer = node.inputs[0]
            split = outer.split_over & set(self.axes.of(node.sharding).manual)
            return differs | split | set(outer.unreduced), varying | split
        if node.opcode == LEAVE:
            return differs & manual, varying & manual
        if made.kind:
            groups = self.graph.groups.get(made)
            pairs = made.kind == "collective-permute"
            spans = (mesh.axes_of(groups, pairs=pairs) for mesh in self.axes.meshes if groups)
            axes = next((frozenset(axes) for axes in spans if axes is not None and manual >= set(axes)), None)
            if axes and made.kind == "all-reduce":
                return differs - axes, varying - axes
            if axes and made.kind == "all-gather":
                return differs - axes, varying | axes if node.origin.primitive == "all_gather" else varying - axes
            added = manual if axes is None else axes
        elif node.opcode in ("remainder", "and") and (axis := self._index(node)):
            return frozenset([axis]), frozenset([axis])
        elif node.opcode in ("partition-id", "replica-id") or (
            node.opcode == "custom-call" and made.word("custom_call_has_side_effect") == "true"
        ):
            added = manual
        return differs | added, varying | added

    def _index(self, remainder: Node) -> str | None:
        """The axis whose index is `partition_id / stride % size`. The TPU compiler shifts and masks where it can."""

        def constant(node: Node) -> int:
            return integer(node.inputs[1].instruction.arguments) or 0

        if remainder.origin.primitive != "axis_index":
            return None
        divided, stride = remainder.inputs[0], 1
        size = constant(remainder) + 1 if remainder.opcode == "and" else constant(remainder)
        if divided.opcode == "divide":
            stride = constant(divided)
        elif divided.opcode == "shift-right-logical":
            stride = 2 ** constant(divided)
        for mesh in self.axes.meshes:
            for number, axis in enumerate(mesh.axes):
                if (mesh.sizes[number], math.prod(mesh.sizes[number + 1 :])) == (size, stride):
                    return axis
        return None


def _flat(held: Any) -> list[Node]:
    if isinstance(held, list):
        return [node for part in held for node in _flat(part)]
    return [held] if held else []


def _join(into: Any, more: Any) -> None:
    if isinstance(into, list) and isinstance(more, list):
        for pair in zip(into, more, strict=False):
            _join(*pair)
    elif isinstance(into, Node) and isinstance(more, Node) and more is not into:
        into.inputs.append(more)


def intermediates(graph: Graph | None, meshes: tuple[Mesh, ...], devices: int) -> Intermediates | None:
    """Collect the arrays of a propagated module.

    None for a module of several replicas, whose shardings do not tell what differs among those.
    """
    if graph is None or (integer(word(graph.header or "", "replica_count")) or 1) > 1:
        return None
    return Intermediates(graph, MeshAxes(meshes, devices))
