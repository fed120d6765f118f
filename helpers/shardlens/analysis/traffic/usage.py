"""What becomes of the array that a collective delivers: a short walk along its uses."""

import math
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Literal

from shardlens.analysis.graph.calls import CallGraph
from shardlens.analysis.graph.dataflow import FEW_USES, Dataflow, HloValue, Use
from shardlens.analysis.graph.flops import is_matmul
from shardlens.analysis.traffic.transfers import done_of
from shardlens.model.hlo.graph import Instruction
from shardlens.model.hlo.operations import ELEMENTWISE, PARTIAL_READS, REARRANGING, of_primitive
from shardlens.model.hlo.origin import Origin
from shardlens.model.hlo.shapes import size
from shardlens.model.report.cause import Kind

_MOST_USES = 96
_MOST_CASTS = 4
_EXTENDING = ("pad", "concatenate", "reverse", "dynamic-update-slice")
_WHOLE = ("sort", "fft", "cholesky", "triangular-solve", "topk", "select-and-scatter", "scatter", "custom-call")
_MARKERS = ("ConcatBitcast", "AssumeGatherIndicesInBound")
_PREFETCH = ("slice-start", "slice-done")


@dataclass
class Usage:
    kept: float | None = 0.0
    """The fraction that is ever read; None if its uses were too many to follow."""
    cut: Literal["shard", "slice", "lookup"] | None = None
    """How part of it is taken: by the compiler, as the device's own shard, or by the user's slice or indices."""
    by_device: bool = False
    """Whether each device takes a part of its own."""
    multiplied: bool = False
    """Whether it reaches a matmul or a kernel."""
    sliced_in_loop: bool = False
    """Whether a loop that it enters takes slices of it."""
    regathered: bool = False
    """Whether it only passes on to another all-gather."""
    trimmed: bool = False
    """Whether the compiler cuts padding off it."""
    returned: bool = False
    meets_gathered: bool = False
    """Whether it is combined, element by element, with another gathered array."""
    need: tuple[Kind, Origin] | None = None
    """The first operation that could not have worked on a shard."""
    users: list[Origin] = field(default_factory=list)
    """Of the operations met, nearest first, those with a line."""

    @property
    def first_user(self) -> Origin | None:
        return min(self.users, key=lambda user: bool(user.backward), default=None)


def follow(calls: CallGraph, start: HloValue, inherited: Origin | None, *, thorough: bool) -> Usage:
    """Follow an array along its uses, and say how much of it is read.

    Unless `thorough`, stop early, or once all of it is known to be read. `inherited` names no real user.
    """
    walk = _Walk(calls, inherited, untouched=thorough)
    # The runs are those of the loops entered. Past a slice, or any other use that has been counted, they are 0.
    pending: deque[tuple[HloValue, float]] = deque([(start, 1.0)])
    seen: set[tuple[Instruction | None, int, bool]] = set()
    while pending:
        value, runs = pending.popleft()
        for use in calls.flow.uses(value):
            if (key := (use.user, use.number, bool(runs))) in seen:
                continue
            seen.add(key)
            if len(seen) > (_MOST_USES if thorough else FEW_USES) or use.number < 0:
                return replace(walk.found, kept=None)
            counts = (math.inf if count is None else max(1, count) for count in map(calls.trips, use.loops))
            if onward := walk.visit(use, runs and runs * math.prod(counts)):
                pending.append(onward)
            if not thorough and walk.kept >= 1:
                return replace(walk.found, kept=1.0)
    return replace(walk.found, kept=min(1.0, walk.kept) or None)


class _Walk:
    def __init__(self, calls: CallGraph, inherited: Origin | None, *, untouched: bool) -> None:
        self._graph, self._flow, self._inherited = calls.graph, calls.flow, inherited
        self.found, self.kept = Usage(), 0.0
        self._untouched = untouched
        """Whether it is a gathered array on which no arithmetic has been done yet."""
        self._cuts: set[tuple] = set()
        """The dynamic slices that have been counted."""

    def visit(self, use: Use, runs: float) -> tuple[HloValue, float] | None:
        """Note what one use does with the array, and say where to go on."""
        found, user = self.found, use.user
        if user is None:
            found.returned |= bool(runs and self._graph.entry)
            self.kept += bool(runs)
            return None
        opcode, result, origin = user.opcode, HloValue(user, (), use.value.calls), self._graph.origin(user)
        if not origin.source and is_matmul(user):
            origin = self._name_of_matmul(result) or origin
        if origin.is_operation and origin.source and (origin != self._inherited or opcode not in REARRANGING):
            found.users.append(origin)
        if opcode == "bitcast" and runs and (size(user.shape) or 0) < (size(user.operands[0].shape) or 0):
            found.trimmed = True
        if self._untouched and opcode in ELEMENTWISE and runs:
            gathers = {self._gather_behind(operand) for operand in result.operands()[:3]}
            found.meets_gathered, self._untouched = len(gathers - {None}) > 1, False
        if opcode in ELEMENTWISE or opcode in REARRANGING or _only_copies(user):
            return result, runs
        if user.kind == "all-gather":
            found.regathered = bool(runs)
            end = done_of(user, self._flow) if opcode.endswith("-start") else user
            if end and not (user.parent.callers and user.parent.callers[0].opcode == "fusion"):
                return HloValue(end, (use.number,) if end.shape.startswith("(") else ()), runs
            self.kept += 1
            return None
        if opcode in PARTIAL_READS and use.number == 0:
            found.sliced_in_loop |= bool(use.loops)
            return result, self._slice(result, origin, runs)
        self.kept += bool(runs)
        role = of_primitive(origin.primitive).role
        if is_matmul(user) or role == "matmul" or _is_kernel(user, origin):
            found.multiplied |= role != "solver"
            if runs or found.cut == "shard":
                self._needs("along" if role == "solver" else "matmul", origin)
            return None
        extends = opcode in _EXTENDING and not (runs and opcode == "dynamic-update-slice" and use.number)
        whole = opcode in _WHOLE and not (opcode == "scatter" and use.number)
        along = (extends or opcode == "reduce-window") and _works_along(origin)
        if runs and (whole or along or origin.primitive in ("sort", "top_k")):
            self._needs("along", origin)
        return (result, 0) if extends else None

    def _needs(self, cause: Kind, origin: Origin) -> None:
        # One gather may serve both passes, and the forward one comes first.
        if (need := self.found.need) is None or (need[1].backward and origin.backward is False):
            self.found.need = cause, origin

    def _gather_behind(self, value: HloValue) -> tuple[Instruction, tuple[int, ...]] | None:
        """The all-gather that delivers `value`, perhaps in another type or layout."""
        for _ in range(_MOST_CASTS):
            value = self._flow.maker(value)
            if value.instruction.opcode in ("all-gather", "all-gather-done"):
                return value.instruction, value.path
            if value.instruction.opcode not in REARRANGING or not value.instruction.operands:
                break
            value = value.operand(0)
        return None

    def _name_of_matmul(self, matmul: HloValue) -> Origin | None:
        """A matmul that the compiler has rewritten leaves its name on the reshape after it, or on its fusion."""
        after = [use.user for use in self._flow.uses(matmul) if use.user and use.user.opcode in REARRANGING]
        origins = map(self._graph.origin, [*after, *matmul.instruction.parent.callers[:1]])
        return next((origin for origin in origins if of_primitive(origin.primitive).role == "matmul"), None)

    def _slice(self, result: HloValue, origin: Origin, runs: float) -> float:
        """Count what a slice or a lookup reads, and return the runs to go on with."""
        found, user = self.found, result.instruction
        before, after = size(user.operands[0].shape), size(user.shape)
        by_device = user.opcode == "dynamic-slice" and starts_by_device(result, self._flow)
        if not runs:
            found.cut = found.cut or ("shard" if by_device else None)
            return 0
        if not before or after is None:
            self.kept += 1
            return 0
        if user.opcode == "slice" and not origin.path and 2 * after > before:
            found.trimmed = True
            return runs
        if after == before and user.opcode != "gather":
            return runs
        if user.opcode == "dynamic-slice":
            # The compiler may take one slice of several arrays that it has made from this one.
            starts = map(self._flow.maker, result.operands()[1:])
            cut = user.operands[0].shape, user.shape, tuple((start.instruction, start.path) for start in starts)
            if cut in self._cuts:
                return 0
            self._cuts.add(cut)
        self.kept += after / before * (1 if user.opcode == "slice" else runs) if after else 0
        found.by_device |= by_device
        if user.opcode == "gather":
            found.cut = found.cut or "lookup"
            self._needs("lookup", origin)
        elif by_device and origin.primitive not in ("slice", "dynamic_slice", "gather", "split", "squeeze"):
            found.cut = found.cut or "shard"
        else:
            found.cut = found.cut or "slice"
            if _works_along(origin):
                self._needs("along", origin)
        return 0


def starts_by_device(cut: HloValue, flow: Dataflow) -> bool:
    """Whether a dynamic-slice starts where the device's own number says."""
    pending = cut.operands()[1:]
    for _ in range(_MOST_USES):
        if not pending:
            break
        maker = flow.first_maker(pending.pop())
        if maker.instruction.opcode in ("partition-id", "replica-id"):
            return True
        pending += maker.operands()[:3]
    return False


def _works_along(origin: Origin) -> bool:
    """False for the compiler's own cutting and joining, in the name of some other operation."""
    return origin.primitive in ("", "reshape") or of_primitive(origin.primitive).role in ("along", "scatter", "solver")


def _only_copies(user: Instruction) -> bool:
    """The TPU compiler drops dimensions of size 1 by reducing them, and prefetches arrays slice by slice."""
    if user.opcode == "reduce":
        return size(user.shape) == size(user.operands[0].shape)
    return user.opcode in _PREFETCH or (user.opcode == "custom-call" and user.word("custom_call_target") in _MARKERS)


def _is_kernel(user: Instruction, origin: Origin) -> bool:
    is_pallas = origin.primitive == "pallas_call" or user.word("custom_call_target") == "tpu_custom_call"
    return user.opcode == "custom-call" and is_pallas
