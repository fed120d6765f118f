"""Change the graph of a scheduled module, and print it as text that XLA reads back."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import count

from shardlens.model.hlo.graph import Computation, Instruction
from shardlens.model.hlo.shapes import leaves, parse_shape
from shardlens.model.topology import Topology
from shardlens.readers.hlo import read_hlo

Replaced = dict[Instruction, Instruction]

CALLS = ("while", "conditional", "call")
HOST = "S(5)"
"""In a layout, the host's memory."""

_BODIES = re.compile(r"^(?:%|ENTRY )", re.MULTILINE)
_ORDERING = re.compile(r", control-predecessors=\{[^}]*\}")
_METADATA = re.compile(r', metadata=\{(?:[^}"]|"(?:[^"\\]|\\.)*")*\}')


class Module:
    """A graph that is being rewritten for a machine. A new instruction is scheduled just before its first user."""

    def __init__(self, text: str, topology: Topology, devices: int) -> None:
        start = _BODIES.search(text)
        self._head = text[: start.start() if start else 0]
        self._numbers = count(1 + max(map(int, re.findall(r"\.s(\d+) ", text)), default=0))
        self.topology = topology
        self.graph = graph = read_hlo(text, stated=devices)
        self._opened: set[Computation] = set()
        self._inner: dict[Computation, list[Computation]] = defaultdict(list)
        """The new computations that each old one calls."""
        self.bodies = [c for c in graph.computations if c is graph.entry or any(i.opcode in CALLS for i in c.callers)]
        """The entry, and what its loops, conditionals and calls run. A callee comes before its caller."""
        self._reductions = {c.name: c.root.opcode for c in graph.computations if c.root}
        for body in self.bodies:
            for instruction in body.instructions:
                instruction.attributes = _ORDERING.sub("", instruction.attributes)

    def reduction(self, collective: Instruction) -> str:
        """What it combines values with, such as "add" or "maximum"."""
        return self._reductions[collective.word("to_apply") or ""]

    def _name(self, stem: str) -> str:
        return f"{stem}.s{next(self._numbers)}"

    def new(
        self, parent: Computation, opcode: str, shape: str, operands: Sequence[Instruction], attributes: str = ""
    ) -> Instruction:
        made = Instruction(self._name(opcode), shape, opcode, "", attributes, 0, parent)
        made.operands = list(operands)
        return made

    def clone(self, old: Instruction, operands: Sequence[Instruction], shape: str | None = None) -> Instruction:
        """The same operation on other operands."""
        made = self.new(old.parent, old.opcode, shape or old.shape, operands, old.attributes)
        made.arguments, made.callees = old.arguments, old.callees
        if old in self.graph.groups:
            self.graph.groups[made] = self.graph.groups[old]
        return made

    def inline(self, old: Instruction, operands: Sequence[Instruction], parent: Computation) -> Instruction:
        """Add a clone of `old` to `parent`, and return it. A fusion is opened up, and its root's clone returned."""
        if old.opcode != "fusion":
            parent.instructions.append(made := self.clone(old, operands))
            made.parent = parent
            return made
        (inside,) = old.callees
        self._opened.add(inside)
        clones = {each: operands[each.index or 0] for each in inside.instructions if each.opcode == "parameter"}
        for each in inside.instructions:
            if each not in clones:
                clones[each] = self.inline(each, [clones[operand] for operand in each.operands], parent)
        return clones[inside.root or inside.instructions[-1]]

    def element(self, whole: Instruction, index: int, shape: str, attributes: str = "") -> Instruction:
        return self.new(whole.parent, "get-tuple-element", shape, [whole], f", index={index}{attributes}")

    def tuple_of(self, elements: Sequence[Instruction]) -> Instruction:
        return self.new(elements[0].parent, "tuple", tuple_shape([each.shape for each in elements]), elements)

    def merge(self, run: Sequence[Instruction], merged: Instruction) -> Replaced:
        """Put `merged`, whose result is a tuple of theirs, where the last of `run` is. Gives what replaces each."""
        body, gone = merged.parent, set(run[:-1])
        body.instructions = [each for each in body.instructions if each not in gone]
        return {each: self.element(merged, index, each.shape, metadata(each)) for index, each in enumerate(run)}

    def converted(self, array: Instruction, element: str) -> Instruction:
        if element == element_of(array):
            return array
        return self.new(array.parent, "convert", shaped(element, dims_of(array)), [array], metadata(array))

    def computation(self, caller: Computation, arguments: Sequence[Instruction]) -> Computation:
        """A new computation for a fusion, so far with only a parameter for each argument."""
        made = Computation(self._name("fused_computation"), 0)
        self._inner[caller].append(made)
        for number, argument in enumerate(arguments):
            made.instructions.append(self.new(made, "parameter", argument.shape, []))
            made.instructions[-1].arguments = str(number)
        return made

    def text(self) -> str:
        computations = (each for outer in self.graph.computations for each in (*self._inner[outer], outer))
        kept = (each for each in computations if each not in self._opened)
        return self._head + "\n".join(_printed(each, "ENTRY " if each is self.graph.entry else "") for each in kept)


def _printed(computation: Computation, prefix: str) -> str:
    lines, root = [f"{prefix}%{computation.name} {{"], computation.root
    for each in computation.instructions:
        inside = each.arguments if each.opcode in ("parameter", "constant") else ""
        inside = inside or ", ".join(f"%{operand.name}" for operand in each.operands)
        mark = "ROOT " if each is root else ""
        lines.append(f"  {mark}%{each.name} = {each.shape} {each.opcode}({inside}){each.attributes}")
    return "\n".join([*lines, "}\n"])


class Users(defaultdict[Instruction, list[Instruction]]):
    """For each instruction of some computations, those that take it as an operand."""

    def __init__(self, *bodies: Computation) -> None:
        super().__init__(list)
        for user in (user for body in bodies for user in body.instructions):
            for operand in dict.fromkeys(user.operands):
                self[operand].append(user)

    def only(self, instruction: Instruction) -> Instruction | None:
        """Its one user. None if it has several or none, or is its computation's result."""
        found = self[instruction]
        return found[0] if len(found) == 1 and instruction is not instruction.parent.root else None


def settle(body: Computation, replaced: Replaced) -> None:
    """Let the users of each replaced instruction take its replacement. Schedule what is new, and drop what is dead."""
    order: dict[Instruction, None] = {}

    def latest(instruction: Instruction) -> Instruction:
        while instruction in replaced:
            instruction = replaced[instruction]
        return instruction

    for start in body.instructions:
        pending = [latest(start)]
        while pending:
            instruction = pending[-1]
            instruction.operands = [*map(latest, instruction.operands)]
            if missing := [operand for operand in instruction.operands if operand not in order]:
                pending += reversed(missing)
            else:
                order.setdefault(pending.pop())
    assert body.root
    body.marked_root = latest(body.root)
    live = {body.marked_root}
    for instruction in reversed(order):
        if instruction in live or _has_effects(instruction):
            live.update((instruction, *instruction.operands))
    body.instructions = [instruction for instruction in order if instruction in live]


def _has_effects(instruction: Instruction) -> bool:
    if instruction.opcode == "custom-call":
        return "custom_call_has_side_effect=true" in instruction.attributes
    return instruction.opcode in ("parameter", *CALLS) or "token[]" in instruction.shape


def tuple_shape(shapes: Sequence[str]) -> str:
    return f"({', '.join(shapes)})"


def shaped(element: str, dims: Sequence[int | None]) -> str:
    """An array's shape in the default layout."""
    layout = f"{{{','.join(map(str, reversed(range(len(dims)))))}}}" if dims else ""
    return f"{element}[{','.join(map(str, dims))}]{layout}"


def dims_of(instruction: Instruction) -> list[int]:
    """The dimensions of an instruction's result, or of the first array of a tuple."""
    first = next(iter(leaves(parse_shape(instruction.shape))), None)
    return [dim or 0 for dim in first.dims] if first else []


def size_of(instruction: Instruction) -> int:
    return math.prod(dims_of(instruction))


def element_of(instruction: Instruction) -> str:
    return instruction.shape.partition("[")[0].lstrip("(")


def bytes_of(instruction: Instruction) -> int:
    return sum(leaf.bytes or 0 for leaf in leaves(parse_shape(instruction.shape)) if leaf)


def metadata(instruction: Instruction) -> str:
    found = _METADATA.search(instruction.attributes)
    return found[0] if found else ""
