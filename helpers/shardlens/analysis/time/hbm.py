"""The bytes that an instruction of the schedule reads from HBM and writes to it."""

import re
from collections import defaultdict

from shardlens.analysis.graph.flops import is_matmul
from shardlens.analysis.graph.kernel_work import is_ragged_kernel, stated_cost
from shardlens.model.hlo.graph import Computation, Instruction
from shardlens.model.hlo.operations import ALIASING, ELEMENTWISE, PARTIAL_READS, REARRANGING, UPDATES
from shardlens.model.hlo.shapes import Shape, element, leaves, parse_shape, size

_ELSEWHERE = re.compile(r"S\([1-9]")
"""A layout that names another memory, such as S(1) for the TPU's VMEM."""
_ON_THE_HOST = re.compile(r"S\(5\)")
"""A GPU's other memories are parts of its HBM."""
_NO_TRAFFIC = re.compile(r'custom_call_target="(?:AllocateBuffer|ConcatBitcast|AsyncCollective|Assume)')
_SCRATCH_LAST = re.compile(r", (?:/\*index=\d+\*/)?[su]8\[\d+\](?:\{0\})?\)$")
"""cuBLAS and cuDNN are lent a workspace as their last result, and need not touch it."""
_CONTROL = ("while", "conditional", "call")
_ONE_FOR_ONE = ELEMENTWISE | REARRANGING


class Hbm:
    """What collectives themselves read and write is left out: the links are several times slower."""

    def __init__(self, gpu: bool = False) -> None:
        self._elsewhere = _ON_THE_HOST if gpu else _ELSEWHERE
        self.unknown = False
        """Whether it has met an array whose size the text does not say."""
        self._reads: dict[tuple[Computation, float, bool], dict[int | None, float]] = {}

    def traffic(self, instruction: Instruction) -> float:
        opcode, operands = instruction.opcode, instruction.operands
        if _moves_nothing(instruction) or opcode.endswith(("-done", "-update")):
            return 0
        if (stated := stated_cost(instruction)) and stated.bytes_accessed and not is_ragged_kernel(instruction):
            return stated.bytes_accessed
        shape = parse_shape(instruction.shape)
        if opcode.endswith("-start"):  # Its shape holds the operands too.
            shape = element(shape, 0 if opcode == "copy-start" else 1)
        elif opcode == "custom-call" and _SCRATCH_LAST.search(instruction.shape) and is_matmul(instruction):
            shape = tuple(leaves(shape))[:-1]
        shares = self._shares(instruction, shape, 1, in_place=True)
        read = sum(share * self._bytes(parse_shape(o.shape)) for o, share in zip(operands, shares, strict=True))
        return read + self._written(instruction, shape)

    def _bytes(self, shape: Shape) -> int:
        arrays = [leaf for leaf in leaves(shape) if leaf is None or not self._elsewhere.search(leaf.text)]
        self.unknown |= any(leaf is None or leaf.bytes is None for leaf in arrays)
        return sum(leaf.bytes or 0 for leaf in arrays if leaf)

    def _shares(self, user: Instruction, shape: Shape, needed: float, *, in_place: bool) -> list[float]:
        """The share of each operand that is read, for the `needed` share of the result."""
        opcode, operands = user.opcode.removesuffix("-start"), user.operands
        if opcode == "fusion" and user.callees:
            inside = self._parameters_read(user.callees[0], needed, in_place)
            return [inside.get(number, 0) for number in range(len(operands))]
        if user.kind or (opcode == "custom-call" and _moves_nothing(user)):
            return [0] * len(operands)
        shares = [needed if opcode in _ONE_FOR_ONE else 1] * len(operands)
        if operands and opcode in PARTIAL_READS:
            taken = sum(leaf.size or 0 for leaf in leaves(shape) if leaf)
            shares[0] = min(1, needed * taken / (size(operands[0].shape) or 1))
        elif operands and opcode in UPDATES and in_place:
            shares[0] = _updated(user) if opcode == "scatter" else 0
        return shares

    def _parameters_read(self, body: Computation, wanted: float, in_place: bool) -> dict[int | None, float]:
        """Backwards from the `wanted` share of a fusion's results. `in_place` says that those are written to memory."""
        if (body, wanted, in_place) not in self._reads:
            needed: dict[Instruction | None, float] = defaultdict(float, {body.root: wanted})
            stored = {body.root} if in_place else set()
            reads = self._reads[body, wanted, in_place] = {}
            for user in reversed(body.instructions):
                share = min(1, needed[user])
                if user.opcode == "parameter":
                    reads[user.index] = share
                elif share:
                    shares = self._shares(user, parse_shape(user.shape), share, in_place=user in stored)
                    for number, (operand, part) in enumerate(zip(user.operands, shares, strict=True)):
                        if user in stored and (user.opcode in ALIASING or (user.opcode in UPDATES and not number)):
                            stored.add(operand)
                            if user.opcode in UPDATES and operand.opcode != "parameter":
                                part = 1  # It is computed here, from whatever it needs.
                            elif user.opcode == "tuple" and operand.opcode == "parameter":
                                part = 0  # It is only handed on.
                        needed[operand] += part
        return self._reads[body, wanted, in_place]

    def _written(self, instruction: Instruction, shape: Shape) -> float:
        fused = instruction.opcode.removesuffix("-start") == "fusion" and instruction.callees
        root = instruction.callees[0].root if fused else None
        if root and root.opcode == "tuple":
            return sum(_made(part) * self._bytes(element(shape, i)) for i, part in enumerate(root.operands))
        return (_made(root) if root else _updated(instruction)) * self._bytes(shape)


def host_traffic(instruction: Instruction) -> tuple[int, int]:
    """The bytes that it writes to the host's memory from the device, and those that it reads from there."""
    opcode, operands = instruction.opcode, instruction.operands
    if not ("S(5)" in instruction.shape or any("S(5)" in operand.shape for operand in operands)):
        return 0, 0
    if _moves_nothing(instruction) or opcode.endswith(("-done", "-update")) or opcode in _CONTROL:
        return 0, 0
    shape = parse_shape(instruction.shape)
    if opcode.endswith("-start"):
        shape = element(shape, 0 if opcode == "copy-start" else 1)
    results = [leaf for leaf in leaves(shape) if leaf]
    given = [leaf for operand in operands for leaf in leaves(parse_shape(operand.shape)) if leaf and leaf.dims]
    to_host = any(_ON_THE_HOST.search(leaf.text) for leaf in results)
    moved = sum(leaf.bytes or 0 for leaf in (given if to_host else results) if not _ON_THE_HOST.search(leaf.text))
    return (moved, 0) if to_host else (0, moved)


def _moves_nothing(instruction: Instruction) -> bool:
    if instruction.opcode == "custom-call":
        return bool(_NO_TRAFFIC.search(instruction.attributes))
    return instruction.opcode in ALIASING or bool(instruction.kind)


def _updated(instruction: Instruction) -> float:
    """The share of its result that an instruction writes."""
    opcode, operands = instruction.opcode.removesuffix("-start"), instruction.operands
    if opcode not in UPDATES or len(operands) < 2:
        return 1
    update = operands[-1 if opcode == "scatter" else 1]
    return min(1, (size(update.shape) or 0) / (size(operands[0].shape) or 1))


def _made(result: Instruction) -> float:
    """The share of a fusion's result that is new, and not left as it lay in an operand."""
    share = 0.0
    while result.opcode != "parameter" and not result.kind:
        if result.opcode == "fusion" and result.callees and (root := result.callees[0].root):
            result = root
        elif result.opcode == "custom-call" and _moves_nothing(result):
            break
        elif result.opcode in (*UPDATES, "bitcast") and result.operands and result.operands[0].line < result.line:
            share += _updated(result) if result.opcode in UPDATES else 0
            result = result.operands[0]
        else:
            return 1
    return min(1, share)
