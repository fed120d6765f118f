"""Follow one array back to what made it and on to what uses it, through tuples, fusions, calls and loops."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from shardlens.model.hlo.graph import Computation, Instruction
from shardlens.model.hlo.operations import PARTIAL_READS

_CALLS = ("fusion", "fusion-start", "call")
_ALIASES = ("copy", "copy-start", "copy-done", "fusion-done", "opt-barrier", "add-dependency", "domain")
FEW_USES = 32
"""How far an array is followed, unless it is a gathered one."""
_SHORT = 24
"""A computation with fewer instructions, as most fusions are, is quicker to search than to index."""
_LONGEST_PATH = 400
"""Bounds every walk, since damaged text may hold cycles."""
_T = TypeVar("_T")


class HloValue(NamedTuple):
    """An instruction's result, or the element of it that `path` leads to."""

    instruction: Instruction
    path: tuple[int, ...] = ()
    calls: tuple[Instruction, ...] = ()
    """The calls that a walk has entered, for it to leave by the same way."""

    def operand(self, number: int) -> "HloValue":
        return HloValue(self.instruction.operands[number], (), self.calls)

    def operands(self) -> list["HloValue"]:
        return [HloValue(operand, (), self.calls) for operand in self.instruction.operands]


class Use(NamedTuple):
    """`user` takes the array as operand `number`. A user of None means that it leaves the computation."""

    user: Instruction | None
    number: int
    value: HloValue
    loops: tuple[Instruction, ...] = ()
    """The loops that the array entered on its way."""


def reachable(starts: Iterable[_T], neighbours: Callable[[_T], Iterable[_T]]) -> Iterator[_T]:
    """Walk a graph breadth first, and yield each node once."""
    queue = list(dict.fromkeys(starts))
    seen = set(queue)
    for node in queue:
        yield node
        for each in neighbours(node):
            if each not in seen:
                seen.add(each)
                queue.append(each)


def loop_of(computation: Computation) -> Instruction | None:
    """The loop whose body or condition this is."""
    callers = computation.callers
    return callers[0] if len(callers) == 1 and callers[0].opcode == "while" else None


class Dataflow:
    def __init__(self, *, through_copies: bool = True, through_barriers: bool = True) -> None:
        passes = {"copy": through_copies, "opt-barrier": through_barriers}
        self._aliases = tuple(alias for alias in _ALIASES if passes.get(alias, True))
        self._users: dict[Computation, dict[Instruction, list[tuple[Instruction, int]]]] = {}
        self._elements: dict[Instruction, dict[int | None, list[tuple[Instruction, int]]]] = {}
        self._parameters: dict[Computation, dict[int | None, Instruction]] = {}
        self._near_cuts: dict[Computation, set[Instruction]] = {}
        self._unchanged: dict[tuple[Instruction, tuple[int, ...]], bool] = {}

    def maker(self, value: HloValue) -> HloValue:
        """The operation that computed `value`, or else the parameter of the program or loop that brings it in."""
        instruction, path, calls = value
        for _ in range(_LONGEST_PATH):
            opcode, operands = instruction.opcode, instruction.operands
            if opcode == "parameter":
                callers = calls[-1:] or instruction.parent.callers
                index = instruction.index
                if len(callers) != 1 or index is None or callers[0].opcode == "while":
                    break
                if callers[0].opcode == "conditional":
                    index = callers[0].callees.index(instruction.parent) + 1
                if not 0 <= index < len(callers[0].operands):
                    break
                instruction, calls = callers[0].operands[index], calls[:-1]
            elif opcode in _CALLS and instruction.callees and (root := instruction.callees[0].root):
                instruction, calls = root, (*calls, instruction)
            elif not operands:
                break
            elif opcode == "get-tuple-element":
                instruction, path = operands[0], (instruction.index or 0, *path)
            elif opcode == "tuple" and path and 0 <= path[0] < len(operands):
                instruction, path = operands[path[0]], path[1:]
            elif opcode in self._aliases:
                instruction = operands[0]
            else:
                break
        return HloValue(instruction, path, calls)

    def next_iteration(self, loop: Instruction, path: tuple[int, ...]) -> HloValue | None:
        """What the body leaves in one element of the loop's state."""
        root = loop.callees[1].root if loop.callees else None
        return self.maker(HloValue(root, path)) if root else None

    def is_unchanged(self, loop: Instruction, path: tuple[int, ...]) -> bool:
        """Whether every iteration hands on this element of the loop's state as it got it."""
        key = loop, path
        if key not in self._unchanged:
            self._unchanged[key] = False
            value = self.next_iteration(loop, path)
            while value and (inner := value.instruction).opcode == "while" and inner.operands and inner is not loop:
                if inner.operands[0].line >= inner.line or not self.is_unchanged(inner, value.path):
                    break
                value = self.maker(HloValue(inner.operands[0], value.path, value.calls))
                if value.instruction.line >= inner.line:
                    break
            self._unchanged[key] = bool(value and is_state(value, loop) and value.path == path)
        return self._unchanged[key]

    def first_maker(self, value: HloValue) -> HloValue:
        """As `maker`, but on through loops that leave the value unchanged."""
        for _ in range(_LONGEST_PATH):
            value = self.maker(value)
            instruction = value.instruction
            loop = loop_of(instruction.parent) if instruction.opcode == "parameter" else instruction
            if not (loop and loop.opcode == "while" and loop.operands and self.is_unchanged(loop, value.path)):
                break
            value = HloValue(loop.operands[0], value.path)
        return value

    def parameter(self, computation: Computation, number: int) -> Instruction | None:
        if computation not in self._parameters:
            self._parameters[computation] = {i.index: i for i in computation.instructions if i.opcode == "parameter"}
        return self._parameters[computation].get(number)

    def nears_a_cut(self, instruction: Instruction) -> bool:
        """Whether a few steps on it may be sliced, or leave for a computation where it may be."""
        computation = instruction.parent
        if computation.callers:
            return True
        if computation not in self._near_cuts:
            edge = {step for step in computation.steps if step.callees or step.opcode in PARTIAL_READS}
            near = self._near_cuts[computation] = set(edge)
            for _ in range(FEW_USES):
                edge = {operand for step in edge for operand in step.operands} - near
                near |= edge
        return instruction in self._near_cuts[computation]

    def users(self, instruction: Instruction) -> list[Instruction]:
        """Those of its own computation that take it as an operand."""
        return [user for user, _ in self._direct_users(instruction, ())]

    def _direct_users(self, instruction: Instruction, path: tuple[int, ...]) -> list[tuple[Instruction, int]]:
        computation = instruction.parent
        if not path and len(computation.instructions) < _SHORT:
            return [
                (user, number)
                for user in computation.instructions
                if instruction in user.operands
                for number, operand in enumerate(user.operands)
                if operand is instruction
            ]
        if computation not in self._users:
            users = self._users[computation] = defaultdict(list)
            for user in computation.instructions:
                for number, operand in enumerate(user.operands):
                    users[operand].append((user, number))
        found = self._users[computation].get(instruction, [])
        if not path:
            return found
        if instruction not in self._elements:
            elements = self._elements[instruction] = defaultdict(list)
            for user, number in found:
                elements[user.index if user.opcode == "get-tuple-element" else None].append((user, number))
        return self._elements[instruction].get(path[0], []) + self._elements[instruction].get(None, [])

    def uses(self, start: HloValue, within: Computation | None = None) -> Iterator[Use]:
        """The operations that take `start`. It leaves at the program's root, or at that of `within`."""
        pending: list[tuple[HloValue, tuple[Instruction, ...]]] = [(start, ())]
        seen: set[HloValue] = set()
        while pending:
            value, loops = pending.pop()
            if value in seen:
                continue
            seen.add(value)
            instruction, path, calls = value
            if len(seen) > _LONGEST_PATH:
                yield Use(instruction, -1, value, loops)
                return
            computation = instruction.parent
            if instruction is computation.root:
                if computation is within or not computation.callers:
                    yield Use(None, 0, value, loops)
                for caller in () if computation is within else calls[-1:] or computation.callers[:_LONGEST_PATH]:
                    pending.append((HloValue(caller, path, calls[:-1]), tuple(x for x in loops if x is not caller)))
                    if caller.opcode == "while" and (state := self.parameter(computation, 0)):
                        pending.append((HloValue(state, path, calls), loops))
            for user, number in self._direct_users(instruction, path)[:_LONGEST_PATH]:
                opcode = user.opcode
                if opcode == "get-tuple-element":
                    pending.append((HloValue(user, path[1:], calls), loops))
                elif opcode == "tuple":
                    pending.append((HloValue(user, (number, *path), calls), loops))
                elif opcode in self._aliases:
                    pending.append((HloValue(user, path, calls), loops))
                elif user.callees and (opcode in _CALLS or opcode == "while" or (opcode == "conditional" and number)):
                    inside = (*loops, user) if opcode == "while" else loops
                    is_branch = opcode == "conditional"
                    for callee in user.callees[number - 1 : number] if is_branch else user.callees:
                        if parameter := self.parameter(callee, 0 if is_branch else number):
                            pending.append((HloValue(parameter, path, (*calls, user)), inside))
                else:
                    yield Use(user, number, value, loops)


def is_state(value: HloValue, loop: Instruction) -> bool:
    """Whether `value` is part of what an iteration of `loop` starts with."""
    return value.instruction.opcode == "parameter" and value.instruction.parent in loop.callees
