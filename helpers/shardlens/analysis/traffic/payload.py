"""One array that a collective carries, and what can be asked of it in the compiled graph."""

from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from shardlens.analysis.graph.calls import CallGraph
from shardlens.analysis.graph.dataflow import Dataflow, HloValue, Use
from shardlens.analysis.graph.flops import is_matmul
from shardlens.analysis.traffic.transfers import Transfer
from shardlens.analysis.traffic.usage import Usage, follow
from shardlens.model.hlo.graph import Instruction
from shardlens.model.hlo.operations import REARRANGING, SUMS
from shardlens.model.hlo.origin import Origin
from shardlens.model.hlo.shapes import size

_MOST_HOPS = 8
_LINEAR = REARRANGING | {"add", "subtract", "negate", "multiply"}


class Producer(NamedTuple):
    instruction: Instruction | None
    origin: Origin


class Payload:
    """`operand` is the array as it goes in, and `result` as it comes out. Each is None if the text does not say."""

    def __init__(
        self, calls: CallGraph, transfer: Transfer, operand: HloValue | None, result: HloValue | None, merged: bool
    ) -> None:
        self.calls, self.graph, self.flow = calls, calls.graph, calls.flow
        self.transfer, self.kind, self.groups = transfer, transfer.kind, transfer.groups
        self.instruction, self.operand, self.result = transfer.site.instruction, operand, result
        self.own, self.merged = self.graph.origin(self.instruction), merged
        """The collective's own metadata. While it is `merged`, that is of one part, or of all."""
        for caller in reversed(transfer.site.callers[-2:]):
            if not self.own.path and not self.own.source and caller.opcode in ("fusion", "async-start"):
                self.own = self.graph.origin(caller)
        self.gathers = self.kind == "all-gather" or (self.kind == "all-reduce" and self._assembles())
        self.sums = self.kind in SUMS and not self.gathers
        self.earlier: Payload | None = None
        """On several TPU slices, the array of another collective that it is made from, with no arithmetic between."""
        self.levels: tuple[Payload, ...] = ()
        """If the compiler has split one collective into parts within and between slices, all of them, in order."""
        self.blamed = self.own
        """The operation that it is sent for, once attribution has found that."""
        if self.kind == "reduce-scatter" and operand and operand.instruction.opcode == "pad" and operand.operands():
            self.operand = operand.operand(0)  # The TPU compiler pads an array for a reduce-scatter.

    @property
    def size(self) -> int | None:
        """The number of elements that a device hands in."""
        return size(self.operand.instruction.shape) if self.operand else None

    @property
    def is_between_slices(self) -> bool:
        if self.graph.domains and not self.graph.former_names:  # The stand-in writes those as ordinary collectives.
            return self.graph.domains.are_crossed_by(self.groups or ())
        return self.instruction in self.graph.former_names

    @cached_property
    def usage(self) -> Usage:
        """What a device does with it."""
        if self.result is None:
            return Usage(None)
        return follow(self.calls, self.result, self.own if self.inherits else None, thorough=self.gathers)

    @property
    def may_be_cut(self) -> bool:
        """False if no slice is within reach of it. That is quick to tell, where following it is not."""
        return self.result is not None and self.flow.nears_a_cut(self.result.instruction)

    @property
    def inherits(self) -> bool:
        """Whether `own` may name the operand's maker, and not the operation that the array is sent for."""
        own = self.own
        return self.graph.marks_generated or not own.is_operation or bool(own.source and own == self.maker.origin)

    @cached_property
    def maker(self) -> Producer:
        """The operation that made it, looking through the compiler's own casts and changes of layout."""
        if self.operand is None:
            return Producer(None, Origin())
        value, nearest = self.flow.first_maker(self.operand), None
        for _ in range(_MOST_HOPS):
            instruction, origin = value.instruction, self.graph.origin(value.instruction)
            if nearest is None and origin.source and origin.is_operation:
                nearest = origin
            moves = instruction.opcode in REARRANGING or instruction.opcode == "all-gather"
            if not instruction.operands or not moves or (instruction.kind and len(instruction.operands) > 1):
                break
            value = self.flow.first_maker(value.operand(0))
        if value.instruction.opcode in ("dot", "convolution", "reduce") and origin.source:
            return Producer(value.instruction, origin)
        if nearest is None and not origin.path and value.calls and value.calls[-1].opcode == "fusion":
            origin = self.graph.origin(value.calls[-1])
        return Producer(value.instruction, nearest or origin)

    def terms(self) -> Iterator[HloValue]:
        """What made it, nearest first, back through whatever the compiler may do to partial sums."""
        pending = [self.operand] if self.operand else []
        for value in map(self.flow.first_maker, islice(pending, 3 * _MOST_HOPS)):
            if value.instruction.opcode == "all-reduce" and value.path and len(value.instruction.operands) > 1:
                pending += value.operands()[value.path[0] :][:1]  # A merged sum is named after one of its arrays only.
                continue
            yield value
            if value.instruction.opcode in _LINEAR:
                pending += dict.fromkeys(value.operands()[:2])
            elif value.instruction.opcode == "while":  # The compiler has moved the sum out of the loop.
                pending += filter(None, [self.flow.next_iteration(value.instruction, value.path)])

    @cached_property
    def summand(self) -> Producer | None:
        """The matmul or reduction whose partial results these are."""
        for instruction, _, _ in self.terms():
            if instruction.opcode in ("reduce", "scatter") or is_matmul(instruction):
                origin = self.graph.origin(instruction)
                return Producer(instruction, origin) if origin.primitive and origin.is_operation else None
        return None

    @property
    def evens_out(self) -> Origin | None:
        """The padded reduce-scatter of the TPU compiler whose surplus rows this permute passes on."""
        rows = self.operand.instruction if self.operand and self.kind == "collective-permute" else None
        if self.own.path or not (rows and rows.opcode == "slice" and rows.operands and rows.operands[0].callees):
            return None
        made = rows.operands[0]
        return self.graph.origin(made) if made.callees[0].name.startswith("all-reduce-scatter") else None

    def _assembles(self) -> bool:
        """Whether each device has put its piece into zeros, so that their sum is an all-gather."""
        update = self.flow.maker(self.operand) if self.operand else None
        if update is None or update.instruction.opcode != "dynamic-update-slice" or not update.instruction.operands:
            return False
        return self.flow.maker(update.operand(0)).instruction.opcode in ("broadcast", "constant")


def payloads(calls: CallGraph, transfer: Transfer) -> list[Payload]:
    """Make a `Payload` for each of the transfer's `input_shapes`."""
    arrays = len(transfer.input_shapes)
    # The operands of an all-to-all with no dimension are the pieces of one array.
    pieces = transfer.kind == "all-to-all" and transfer.site.instruction.attribute("dimensions") is None
    if arrays == 1 or pieces or len(transfer.inputs) != arrays:
        return [Payload(calls, transfer, transfer.operand(0), transfer.result(0), merged=False)] * arrays
    found = [Payload(calls, transfer, transfer.operand(n), transfer.result(n), merged=True) for n in range(arrays)]
    # Where XLA merges collectives, it may leave the metadata of each on the instruction that takes its result out.
    users = calls.flow.users(transfer.outputs[0].instruction) if transfer.outputs else []
    parts = {user.index: calls.graph.origin(user) for user in users if user.opcode == "get-tuple-element"}
    for n, payload in enumerate(found if len(set(parts.values())) > 1 else ()):
        if n in parts and parts[n].primitive:
            payload.own, payload.merged = parts[n], False
    return found


def behind_casts(value: HloValue, flow: Dataflow, steps: Collection[str] = REARRANGING) -> HloValue:
    """The array behind any casts and changes of layout, or behind these `steps`."""
    for _ in range(2 * _MOST_HOPS):
        value = flow.maker(value)
        if value.instruction.opcode not in steps or not value.instruction.operands:
            break
        value = value.operand(0)
    return value


def uses_beyond_casts(start: HloValue | None, flow: Dataflow) -> Iterator[Use]:
    """The first uses that do more than cast an array or change its layout."""
    pending = [start] if start else []
    for value in islice(pending, 2 * _MOST_HOPS):
        for use in flow.uses(value):
            if use.user and use.user.opcode in REARRANGING:
                pending.append(HloValue(use.user, (), use.value.calls))
            else:
                yield use
