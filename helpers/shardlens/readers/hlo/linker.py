"""Join each instruction to its operands and to the computations that it runs, and notice what is missing."""

import re
from collections.abc import Sequence

from shardlens.model.hlo.graph import NAME, UNDEFINED, Computation, Graph, Instruction
from shardlens.model.hlo.operations import ELEMENTWISE, REARRANGING
from shardlens.model.hlo.shapes import element, parse_shape

_CALLEE_KEYS = {
    "while": ("condition", "body"),
    "conditional": ("branch_computations", "true_computation", "false_computation"),
    "call": ("to_apply",),
    "call-start": ("to_apply",),
    "scan": ("to_apply",),
    "fusion": ("calls",),
    "fusion-start": ("calls",),
    "async-start": ("calls",),
    "custom-call": ("called_computations",),
    "custom-call-start": ("called_computations",),
}
_PLAIN = ELEMENTWISE | REARRANGING | {"broadcast", "get-tuple-element"}
_CALLS = re.compile(rf", kind=\w++, calls=%({NAME})")
_MAY_COMMUNICATE = re.compile("_groups|_pairs")
_COMMENT = re.compile(r"/\*[^*]*+\*/")
_MARK = re.compile(r"[,(){}\[\]]")
_OPERAND = re.compile(rf"%?({NAME})((?:#\d{{1,9}})*+)")


def link(module: Graph) -> None:
    by_name = {computation.name: computation for computation in module.computations}
    if len(by_name) < len(module.computations):
        _report_twins([computation for computation in module.computations if computation.name], module)
    for computation in module.computations:
        named = {instruction.name: instruction for instruction in computation.instructions}
        if len(named) < len(computation.instructions):
            _report_twins(computation.instructions, module)
        find, written = named.__getitem__, len(named)
        for instruction in computation.instructions:
            opcode = instruction.opcode
            if opcode == "parameter" or opcode == "constant":
                continue
            if arguments := instruction.arguments:
                try:
                    instruction.operands = [*map(find, arguments.removeprefix("%").split(", %"))]
                except KeyError:
                    instruction.operands = _operands(instruction, named, module)
            if opcode not in _PLAIN:
                computation.steps.append(instruction)
                if opcode in _CALLEE_KEYS:
                    _link_callees(instruction, by_name, module)
                if not instruction.callees and _MAY_COMMUNICATE.search(instruction.attributes):
                    _check_opcode(instruction, module)
        if module.printed and computation.closed and not computation.marked_root:
            module.problems.append(f"The computation that starts on line {computation.line} has lost its ROOT line.")
        if len(named) > written:  # Each element that `#` took goes before its first user.
            computation.marked_root = computation.marked_root or computation.root
            elements = list(named.values())[written:]
            computation.instructions = sorted([*elements, *computation.instructions], key=lambda each: each.line)
        if module.entry and module.header is not None and not computation.name:
            module.problems.append(f"The instruction on line {computation.line} belongs to no computation.")


def _report_twins(parts: Sequence[Instruction | Computation], module: Graph) -> None:
    first: dict[str, int] = {}
    for part in parts:
        if part.name in first:
            lines = f"line {first[part.name]} and again on line {part.line}"
            module.problems.append(f"{part.name:.80} is defined on {lines}, and may be counted twice.")
        first.setdefault(part.name, part.line)


def _check_opcode(instruction: Instruction, module: Graph) -> None:
    """Only collectives have groups, so one under another name is misspelt, or newer than this reader."""
    known = instruction.kind or instruction.opcode.endswith(("-update", "-done"))
    if instruction.opcode == "custom-call" and "async_collective_config" in instruction.attributes:
        module.problems.append(f"The custom call on line {instruction.line} stands for a collective, and is left out.")
    elif not known and (instruction.attribute("replica_groups") or instruction.attribute("source_target_pairs")):
        module.problems.append(
            f"Line {instruction.line} has groups of devices, but {instruction.opcode:.40} is no known collective, "
            "and is left out."
        )


def _link_callees(instruction: Instruction, by_name: dict[str, Computation], module: Graph) -> None:
    plain = _CALLS.match(instruction.attributes) if instruction.opcode == "fusion" else None
    if plain and (callee := by_name.get(plain[1])):
        instruction.callees = (callee,)
        callee.callers.append(instruction)
        return
    names = [name for key in _CALLEE_KEYS[instruction.opcode] for name in instruction.words(key)]
    missing = [name for name in names if name not in by_name]
    too_few = len(names) != 2 if instruction.opcode == "while" else not names and "custom" not in instruction.opcode
    if not missing and not too_few:
        instruction.callees = tuple(by_name[name] for name in names)
        for callee in instruction.callees:
            callee.callers.append(instruction)
    elif module.header is not None or instruction.word("kind") not in ("kLoop", "kInput"):
        what = f"{missing[0]:.80}, which is not in the text" if missing else "a computation that it does not name"
        module.problems.append(f"The {instruction.opcode} on line {instruction.line} runs {what}.")


def _split(arguments: str) -> list[str]:
    parts, depth, start = [], 0, 0
    for mark in _MARK.finditer(arguments):
        if mark[0] != ",":
            depth += 1 if mark[0] in "({[" else -1
        elif not depth:
            parts.append(arguments[start : mark.start()])
            start = mark.end()
    return [part.strip() for part in (*parts, arguments[start:]) if part.strip()]


def _operands(user: Instruction, named: dict[str, Instruction], module: Graph) -> list[Instruction]:
    """Operands with shapes, comments or `#1`, and those that the text does not define."""
    operands = []
    for part in _split(_COMMENT.sub("", user.arguments)):
        shape, _, last = part.rpartition(" ")
        match = _OPERAND.fullmatch(last)
        operand = named.get(match[1]) if match else None
        if operand is None:
            operand = Instruction(last, shape, UNDEFINED, "", "", user.line, user.parent)
            if user.parent.name and (match or module.printed):
                module.problems.append(f"Line {user.line} uses {last[:80]!r}, whose own line is missing.")
        elif match:
            for index in match[2].split("#")[1:]:
                key = f"{operand.name}#{index}"
                if key not in named:
                    shape, taken = str(element(parse_shape(operand.shape), int(index)) or ""), f", index={int(index)}"
                    named[key] = Instruction(key, shape, "get-tuple-element", "", taken, user.line, user.parent)
                    named[key].operands = [operand]
                operand = named[key]
        operands.append(operand)
    return operands
