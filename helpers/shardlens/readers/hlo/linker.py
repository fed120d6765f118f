"""Join each instruction to its operands and to the computations that it runs, and notice what is missing."""

import re

from shardlens.readers.hlo.opcodes import ELEMENTWISE, REARRANGING
from shardlens.readers.hlo.shapes import parse_shape
from shardlens.readers.hlo.syntax import NAME, Computation, Instruction, Module

UNDEFINED = "undefined"
"""The opcode of an operand whose own line is not in the text."""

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
_COMMENT = re.compile(r"/\*[^*]*+\*/")
_MARK = re.compile(r"[,(){}\[\]]")
_OPERAND = re.compile(rf"%?({NAME})((?:#\d{{1,9}})*+)")


def link(module: Module) -> None:
    by_name = {computation.name: computation for computation in module.computations}
    for computation in module.computations:
        named = {instruction.name: instruction for instruction in computation.instructions}
        find = named.__getitem__
        for instruction in computation.instructions:
            opcode = instruction.opcode
            if opcode == "parameter" or opcode == "constant":
                continue
            if arguments := instruction.arguments.replace("%", ""):
                try:
                    instruction.operands = (
                        [*map(find, arguments.split(", "))] if "," in arguments else [find(arguments)]
                    )
                except KeyError:
                    instruction.operands = _operands(instruction, named, module)
            if opcode in _CALLEE_KEYS:
                _link_callees(instruction, by_name, module)
            elif opcode not in _PLAIN:
                _check_opcode(instruction, module)
        if module.printed and computation.closed and not computation.marked_root:
            module.problems.append(f"The computation that starts on line {computation.line} has lost its ROOT line.")
        if module.entry and module.header is not None and not computation.name:
            module.problems.append(f"The instruction on line {computation.line} belongs to no computation.")


def _check_opcode(instruction: Instruction, module: Module) -> None:
    """Only collectives have groups, so one under another name is misspelt, or newer than this reader."""
    known = instruction.kind or instruction.opcode.endswith(("-update", "-done"))
    if not known and (instruction.attribute("replica_groups") or instruction.attribute("source_target_pairs")):
        module.problems.append(
            f"Line {instruction.line} has groups of devices, but {instruction.opcode:.40} is no known collective, "
            "and is left out."
        )


def _link_callees(instruction: Instruction, by_name: dict[str, Computation], module: Module) -> None:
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


def _operands(user: Instruction, named: dict[str, Instruction], module: Module) -> list[Instruction]:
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
                operand = _element(operand, int(index))
        operands.append(operand)
    return operands


def _element(whole: Instruction, index: int) -> Instruction:
    shape = parse_shape(whole.shape)
    text = str(shape[index]) if isinstance(shape, tuple) and index < len(shape) else ""
    element = Instruction(whole.name, text, "get-tuple-element", "", f", index={index}", whole.line, whole.parent)
    element.operands = [whole]
    return element
