"""How long one instruction keeps a chip's matmul units, its HBM and its link to the host busy."""

import re
from typing import NamedTuple

from shardlens.analysis.graph.calls import CallGraph
from shardlens.analysis.graph.flops import Known, flops, flops_of
from shardlens.analysis.graph.kernel_work import attention_flops, is_flash_attention, is_ragged_kernel
from shardlens.analysis.time.hbm import Hbm, host_traffic
from shardlens.model.chips import PEAK, Chip, Reached
from shardlens.model.hlo.graph import Instruction
from shardlens.model.hlo.operations import PARTIAL_READS, REARRANGING
from shardlens.model.hlo.shapes import array
from shardlens.model.topology import Topology

_LIBRARY_MATMUL = re.compile(r'custom_call_target="[^"]*?(?:gemm|matmul|conv(?:[A-Z"]|olution))')
_PRECISION = re.compile(r'operand_precision(?:=\{|\\?":\[)([^\]}]*+)', re.IGNORECASE)
_ALGORITHM = re.compile(r'algorithm(?:=|\\?":\\?"ALG_)dot_(?:any_)?([a-z]+\d+)\w*?(?:_x(\d))?\b', re.IGNORECASE)
_PARTS = {"c64": "f32", "c128": "f64"}
_KEEP_VALUES = REARRANGING | {*PARTIAL_READS, "convert", "all-gather", "all-gather-start", "all-gather-done"}
_FURTHEST = 24


class Busy(NamedTuple):
    """Seconds."""

    matmuls: float
    memory: float
    to_host: float = 0
    from_host: float = 0


class Timer:
    """Times each dtype at its own rate, and each part of the chip at the share of its peak that `reached` gives."""

    def __init__(
        self, calls: CallGraph, topology: Topology, reached: Reached = PEAK, like: "Timer | None" = None
    ) -> None:
        """`like` is a timer of the same program, whose counts of bytes are used again."""
        self.calls, self.topology, self.reached, self.hbm = calls, topology, reached, Hbm(topology.is_gpu)
        self._known: Known = {}
        self._bytes: dict[Instruction, tuple[float, int, int]] = like._bytes if like else {}

    def busy(self, instruction: Instruction) -> Busy:
        if instruction not in self._bytes:
            self._bytes[instruction] = self.hbm.traffic(instruction), *host_traffic(instruction)
        memory, to_host, from_host = self._bytes[instruction]
        topology, reached = self.topology, self.reached
        matmuls = (flops_of(instruction, self.calls, self._known, self._weight) or 0) / topology.flops
        host = topology.chip.host / topology.chip.devices * reached.host
        return Busy(matmuls, memory / (topology.hbm_bandwidth * reached.memory), to_host / host, from_host / host)

    def matmuls(self, *, only_repeated: bool = False) -> float | None:
        """The seconds of all the program's matmuls, or of those that are done for a second time."""
        repeats = _xla_repeats(self.calls) if only_repeated else set()

        def weight(matmul: Instruction) -> float:
            if not only_repeated or "rematted_computation" in matmul.attributes or matmul in repeats:
                return self._weight(matmul)
            attention = attention_flops(matmul) if is_flash_attention(matmul) else None
            return self._weight(matmul) * attention.repeated / attention.total if attention and attention.total else 0

        found = flops(self.calls, weight)
        return None if found is None else found / self.topology.flops

    def _weight(self, matmul: Instruction) -> float:
        """How many times as long it takes as a bfloat16 matmul of as many FLOPs at the peak."""
        if matmul.opcode != "custom-call" or _LIBRARY_MATMUL.search(matmul.attributes):
            return 1 / (_speed(matmul, self.topology.chip) * self.reached.matmul)
        return 1 / (self.reached.matmul if is_ragged_kernel(matmul) else self.reached.attention)


class RoughTimer(Timer):
    """Its `busy` takes every matmul for one in bfloat16, at peak rates. That is enough to choose a schedule."""

    def busy(self, instruction: Instruction) -> Busy:
        matmuls = (flops_of(instruction, self.calls, self._known) or 0) / self.topology.flops
        return Busy(matmuls, self.hbm.traffic(instruction) / self.topology.hbm_bandwidth)


def _speed(matmul: Instruction, chip: Chip) -> float:
    """Its peak rate as a multiple of bfloat16's. The slower of its operands' dtypes sets it."""
    if algorithm := _ALGORITHM.search(matmul.attributes):
        named, passes = algorithm[1].lower(), int(algorithm[2] or 1) or 1
        return (chip.speed("f32") if named == "tf32" else chip.speed(named, "highest")) / passes
    asked = (_PRECISION.search(matmul.attributes) or ["", ""])[1].lower()
    precision = "highest" if "highest" in asked else "high" if "high" in asked else "default"
    elements = [_element(operand) for operand in matmul.operands[:2]]
    # One complex multiplication is four real ones.
    return min((chip.speed(_PARTS.get(e, e), precision) / (4 if e in _PARTS else 1) for e in elements), default=1)


def _element(operand: Instruction) -> str:
    """Its dtype. The CPU's compiler, and so the stand-in, widens float8 to float16 where a chip would not."""
    own = getattr(array(operand.shape), "element", "bf16")
    for _ in range(_FURTHEST if own == "f16" else 0):
        if (element := getattr(array(operand.shape), "element", "")).startswith("f8"):
            return element
        callers, index = operand.parent.callers, operand.index or 0
        if operand.opcode == "parameter" and callers and callers[0].opcode == "fusion" and callers[0].operands[index:]:
            operand = callers[0].operands[index]
        elif operand.opcode == "fusion" and operand.callees and operand.callees[0].root:
            operand = operand.callees[0].root
        elif operand.opcode in _KEEP_VALUES and operand.operands:
            operand = operand.operands[0]
        else:
            break
    return own


def _xla_repeats(calls: CallGraph) -> set[Instruction]:
    """What XLA computes again to save memory, and all within such a fusion.

    It marks each copy's name, and may drop the original.
    """
    repeats: set[Instruction] = set()
    for computation in reversed(calls.graph.computations):  # Callers first.
        if any(caller.opcode == "fusion" and caller in repeats for caller in computation.callers[:1]):
            repeats.update(computation.steps)
        seen = set()
        for instruction in computation.steps:
            name, marked, _ = instruction.name.partition(".remat")
            if marked and name in seen:
                repeats.add(instruction)
            seen.add(name)
    return repeats
