"""One record for each transfer, however many instructions the compiler spreads it over."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from shardlens.analysis.graph.calls import CallGraph, CollectiveCall
from shardlens.analysis.graph.dataflow import Dataflow, HloValue
from shardlens.model.dtypes import array_bytes
from shardlens.model.hlo.graph import Instruction, integers
from shardlens.model.hlo.shapes import Array, Shape, array, element, leaves, parse_shape
from shardlens.model.mesh import Groups
from shardlens.model.report.traffic import total
from shardlens.model.units import plural

_GROWTH = {"all-gather": 1, "reduce-scatter": -1, "all-reduce": 0, "all-to-all": 0}
"""The result is the operand times the group's size to this power."""


@dataclass
class Transfer:
    site: CollectiveCall
    kind: str
    groups: Groups | None
    inputs: Sequence[Instruction]
    input_shapes: list[Array | None]
    outputs: list[HloValue]
    """Where each result can first be used. Empty if the text does not say."""
    output_shapes: list[Array | None]

    @property
    def group_size(self) -> int:
        return max(map(len, self.groups or ()), default=0)

    def operand(self, number: int) -> HloValue | None:
        """One of `inputs`, as this site's callers reach it."""
        return HloValue(self.inputs[number], (), self.site.callers) if self.inputs else None

    def result(self, number: int) -> HloValue | None:
        """One of `outputs`, as this site's callers reach it."""
        result = self.outputs[number] if number < len(self.outputs) else None
        if result and result.instruction.parent is self.site.instruction.parent:
            return result._replace(calls=self.site.callers)
        return result

    def problems(self) -> Iterator[str]:
        """What its sizes show of damage to the text."""
        instruction, ends = self.site.instruction, (self.input_shapes, self.output_shapes)
        where, growth = f"The {self.kind} on line {instruction.line}", _GROWTH.get(self.kind)
        if growth is not None and instruction.kind == self.kind and (n := self.group_size):
            before, after = (total(shape.size if shape else None for shape in shapes) for shapes in ends)
            if before and after and before * n ** max(0, growth) != after * n ** max(0, -growth):
                yield f"{where} turns {plural(before, 'element')} into {after:,}, which groups of {n:,} cannot do."
        if total_bytes(self.output_shapes) is None:
            yield f"{where} has a result of unknown size: {instruction.shape[:60]!r}."

    def notes(self) -> Iterator[str]:
        """Where its size or its count is only a bound."""
        instruction = self.site.instruction
        if self.kind == "ragged-all-to-all":
            yield (
                "The size of a ragged-all-to-all is set at run time; the report gives its upper bound, the larger of "
                "its two buffers. A device can pass that only by sending the same rows to several others."
            )
        elif any(shape and shape.bounded for shape in self.output_shapes):
            yield f"The size of {instruction.name} is set at run time; the report gives its upper bound."
        if "_xla_send_recv_validation" in instruction.attributes:
            yield f"Some devices skip {instruction.name} on some iterations; its count is an upper bound."


def total_bytes(shapes: Sequence[Array | None]) -> int | None:
    return total(shape.bytes if shape else None for shape in shapes)


def transfers(calls: CallGraph) -> Iterator[Transfer]:
    """The program's transfers, in order."""
    sites = [(site, *_phase(site)) for site in calls.sites()]
    ends: dict[tuple, deque[Instruction]] = defaultdict(deque)
    for site, phase, fusion in sites:
        if phase == "done":
            ends[_chain(site)].append(fusion)
    started = {_chain(site) for site, phase, _ in sites if phase == "start"}
    sent = {_channel(site.instruction) for site, _, _ in sites if site.instruction.opcode == "send"}
    for site, phase, _ in sites:
        instruction = site.instruction
        if instruction.opcode in ("send", "recv") and instruction.word("is_host_transfer") == "true":
            continue
        if instruction.opcode == "recv" and _channel(instruction) in sent:
            continue
        if phase in ("step", "done"):
            if _chain(site) in started:
                continue
            started.add(_chain(site))
        transfer = _transfer(site, calls)
        if phase:
            end = ends[_chain(site)]
            transfer.outputs = _elements(end.popleft() if end else None, transfer.output_shapes)
        # A fragment, or text that a person wrote, may give the shapes of only one end.
        if (None in transfer.input_shapes or not transfer.input_shapes) and transfer.kind != "ragged-all-to-all":
            transfer.input_shapes = [_other_end(shape, transfer, backwards=True) for shape in transfer.output_shapes]
        elif not instruction.shape:
            transfer.output_shapes = [_other_end(shape, transfer, backwards=False) for shape in transfer.input_shapes]
        yield transfer


def _channel(instruction: Instruction) -> tuple[str | None, str]:
    return instruction.word("channel_id"), str(leaves(parse_shape(instruction.shape))[:1])


def _chain(site: CollectiveCall) -> tuple:
    instruction = site.instruction
    types = tuple(leaf and leaf.type for leaf in leaves(parse_shape(instruction.shape)))
    return instruction.opcode, instruction.word("channel_id"), types


def _phase(site: CollectiveCall) -> tuple[str | None, Instruction]:
    """The TPU compiler prints an overlapped collective in a start fusion, in any number of steps and in a done."""
    for fusion in takewhile(lambda caller: caller.opcode == "fusion", reversed(site.callers)):
        body = fusion.callees[0]
        targets = {i.word("custom_call_target") for i in body.instructions if i.opcode == "custom-call"}
        if "AsyncCollectiveStart" in targets:
            return "start", fusion
        if "AsyncCollectiveDone" in targets:
            return "done", fusion
        if body.name.startswith("async_collective_fusion") or "chain_id=" in site.instruction.attributes:
            return "step", fusion
    return None, site.instruction


def _elements(done: Instruction | None, shapes: list[Array | None]) -> list[HloValue]:
    if done and done.shape.startswith("("):
        return [HloValue(done, (index,)) for index in range(len(shapes))]
    return [HloValue(done)] if done else []


def done_of(start: Instruction, flow: Dataflow) -> Instruction | None:
    """The instruction that ends an asynchronous one, after any updates."""
    for _ in range(100):
        users = (use.user for use in flow.uses(HloValue(start)) if use.user)
        following = next((user for user in users if user.opcode.endswith(("-done", "-update"))), None)
        if following is None or following.opcode.endswith("-done"):
            return following
        start = following
    return None


def _transfer(site: CollectiveCall, calls: CallGraph) -> Transfer:
    instruction, computation = site.instruction, site.instruction.parent
    kind, groups, operands = instruction.kind or "", calls.graph.groups[instruction], instruction.operands
    shape = parse_shape(instruction.shape)
    given: Shape = None
    if kind in ("send", "recv"):
        sent = leaves(element(shape, 0))
        return Transfer(site, kind, groups, operands[:1] if kind == "send" else [], sent, [], sent)
    done: Instruction | None = instruction
    if instruction.opcode.endswith("-start"):
        done = done_of(instruction, calls.flow)
        if kind != "all-reduce" or isinstance(element(shape, 0), tuple):
            given, shape = element(shape, 0), element(shape, 1)
        if shape == () and done:
            shape = parse_shape(done.shape)
    elif site.callers and site.callers[-1].opcode == "async-start" and instruction is computation.root:
        done = done_of(site.callers[-1], calls.flow)
    elif kind == "all-reduce" and computation.name.startswith("all-reduce-scatter") and computation.root:
        kind, done, shape = "reduce-scatter", computation.root, parse_shape(computation.root.shape)
    slices = instruction.attribute("slice_sizes") if kind == "collective-permute" else None
    if kind == "ragged-all-to-all" or slices:
        operands = operands[:1]
    elif instruction.word("has_dynamic_root") == "true":
        operands = operands[:-1]
    inputs, outputs = [leaf for operand in operands for leaf in leaves(parse_shape(operand.shape))], leaves(shape)
    if slices:  # Only these parts of the buffer move.
        moved = sum(math.prod(integers(one)[:64]) for one in slices.partition("}}")[0].split("}"))
        whole = max(1, sum(leaf.size or 0 for leaf in outputs if leaf))
        inputs = outputs = [s and replace(s, bytes=s.bytes and s.bytes * moved // whole) for s in outputs]
    elif None in inputs and given is not None:
        inputs = leaves(given)[: len(inputs)]
    plain = all(array(operand.shape) or not operand.shape for operand in operands)
    return Transfer(site, kind, groups, operands if plain else [], inputs, _elements(done, outputs), outputs)


def _other_end(shape: Array | None, transfer: Transfer, *, backwards: bool) -> Array | None:
    """The operand's shape from the result's, or the result's from the operand's."""
    if shape is None or transfer.kind not in ("all-gather", "reduce-scatter"):
        return shape
    dim, n = next(iter(transfer.site.instruction.numbers("dimensions")), -1), transfer.group_size
    length = shape.dims[dim] if 0 <= dim < len(shape.dims) else None
    shrinks = (transfer.kind == "all-gather") == backwards
    if not n or length is None or shape.size is None or (shrinks and length % n):
        return None
    dims = (*shape.dims[:dim], length // n if shrinks else length * n, *shape.dims[dim + 1 :])
    packed = shape.bytes * 8 // shape.size if shape.bytes and shape.size else None
    size = shape.size // n if shrinks else shape.size * n
    return replace(shape, dims=dims, size=size, bytes=array_bytes(shape.element, dims, packed))
