"""Rules about all-reduces."""

import math
from collections import defaultdict

from shardlens.analysis.findings.fixes import Fix
from shardlens.analysis.findings.parts import Part, Waste
from shardlens.analysis.graph.dataflow import HloValue
from shardlens.analysis.traffic.attribution.reasons import operation
from shardlens.analysis.traffic.program_summary import Analysis
from shardlens.model.hlo.graph import UNDEFINED
from shardlens.model.mesh import Groups, covers
from shardlens.model.report.program import ProgramSummary

_DIFFER = ("partition-id", "replica-id", "rng", "rng-get-and-update-state", "infeed", "recv-done", UNDEFINED)
_LEVELLING = ("all-reduce", "all-gather")
_OPAQUE = ("custom-call", "while", "conditional", "async-done")


def equal_copies(part: Part) -> Waste | None:
    cause, operand, groups = part.cause, part.payload.operand, part.collective.groups
    written_sum = part.collective.kind == "all-reduce" and part.payload.sums and cause.kind == "written"
    if not (written_sum and operand and groups and part.once(_Copies).are_equal(operand, groups)):
        return None
    if cause.gradient and cause.primitive == "psum":  # With the check, JAX would have used psum_invariant.
        story = f"The backward pass{part.on.replace(' on', ' of', 1)} sums $whole of equal copies over {part.axes}."
        return Waste(1, story, Fix.CHECK_VMA)
    story = f"The {operation(cause)}{part.on} combines $whole that is already the same on all devices over {part.axes}."
    return Waste(1, story, None if cause.gradient else Fix.MULTIPLY)


class _Copies:
    """Which arrays are sure to be the same on all devices of a group. Each is looked at once for each set of groups."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis, graph = analysis, analysis.propagated
        self._arguments = {i.index: graph.sharding(i, 0) for i in graph.parameters} if graph else {}
        self._known: dict[Groups, dict[HloValue, bool]] = defaultdict(dict)

    def are_equal(self, start: HloValue, groups: Groups) -> bool:
        if not self._analysis.propagated:  # A dump need not say how its arguments are sharded.
            return False
        known, first_maker = self._known[groups], self._analysis.calls.flow.first_maker
        path = [(start, iter([start]))]  # Each value with the operands still to look at. The first entry only opens it.
        while path:
            operand = next(path[-1][1], None)
            if operand is None:
                known[path.pop()[0]] = True
                continue
            maker = first_maker(operand)
            if maker not in known and (equal := self._by_itself(maker, groups)) is not None:
                known[maker] = equal
            if maker not in known:
                path.append((maker, iter(maker.operands())))
            elif not known[maker]:
                known.update((value, False) for value, _ in path)
                return False
        return True

    def _by_itself(self, value: HloValue, groups: Groups) -> bool | None:
        """Whether its copies are equal. None if that depends on its operands."""
        instruction, graph = value.instruction, self._analysis.graph
        if instruction.opcode == "parameter":
            held = self._arguments.get(instruction.index) if instruction.parent is graph.entry else None
            return bool(held and not (value.path or held.unreduced or held.manual or any(map(held.split_dims, groups))))
        if instruction.kind in _LEVELLING and (joined := graph.groups[instruction]) and covers(joined, groups):
            return True
        differs = instruction.opcode in (*_DIFFER, *_OPAQUE) or instruction.kind not in (None, "all-reduce")
        return False if differs else None


def then_sliced(part: Part) -> Waste | None:
    payload, cause, program = part.payload, part.cause, part.program
    if part.collective.kind != "all-reduce" or part.operand.backward or not payload.may_be_cut:
        return None
    usage = part.usage
    if usage.kept is None or usage.kept > 1 / 2 or _is_intended(part):
        return None
    story = f"The code{part.on} all-reduces $whole over {part.axes} and then keeps a slice of $kept."
    one_shard = usage.by_device and math.isclose(usage.kept * (part.collective.group_size or 1), 1)
    if usage.cut != "shard" and not one_shard:
        constant = usage.cut == "slice" and not usage.by_device
        return Waste(1 - usage.kept, story, Fix.SLICE_THEN_SUM) if constant else None
    fix: Fix | None = Fix.SCATTER_THE_SUM
    if not part.is_added_up:  # Only a sum can be scattered.
        fix = None if usage.by_device else Fix.SLICE_THEN_SUM
    elif usage.cut == "shard" and cause.kind != "written":
        story += f" That is {_whose_choice(program)}."
        if program.platform == "tpu" and not program.approximate:
            fix = None  # It does the same to a small psum_scatter.
    return Waste(1 / 2, story, fix)  # A reduce-scatter sends half of what an all-reduce does.


def _is_intended(part: Part) -> bool:
    """Whether there is good reason to keep only a slice of this sum."""
    payload, cause, usage = part.payload, part.cause, part.usage
    if any(made and made.origin.backward for made in (payload.maker, payload.summand)):
        return True  # It is a gradient, even if the collective was called after the backward pass.
    if payload.levels[:1] == (payload,):
        return True  # The compiler sends only a shard of it on to the other slices.
    if payload.is_between_slices and usage.cut == "slice" and not (usage.need and usage.need[1].primitive):
        return True  # The compiler cuts off its padding, or the arrays that it has joined to it.
    if cause.kind == "lookup":
        return usage.by_device  # The usual way to read from a split table: it sends only the rows that are asked for.
    return cause.kind == "written" and "scatter" in cause.primitive


def _whose_choice(program: ProgramSummary) -> str:
    if program.approximate:
        return "the stand-in's choice, and the chip's own compiler may differ"
    if program.platform == "cpu":
        return "the CPU compiler's choice; the TPU compiler uses a reduce-scatter for large arrays"
    return f"the {program.platform.upper()} compiler's choice" if program.platform else "this compiler's choice"
