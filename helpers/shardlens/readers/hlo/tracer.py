"""Which of the user's operations each array of a collective is there for.

A collective's own metadata often does not say. Merged collectives keep that of one part, and since JAX 0.11 one
that only moves data carries the metadata of whatever made its operand. So the neighbours are asked too.
"""

import re
from collections import deque
from typing import NamedTuple

from shardlens.model.flow import Cause, Fate, Flow
from shardlens.model.source import Source
from shardlens.readers.hlo.dataflow import Dataflow, Value
from shardlens.readers.hlo.fates import Survey, Surveyor
from shardlens.readers.hlo.metadata import Metadata, Origin
from shardlens.readers.hlo.opcodes import ALONG_PRIMITIVES, PRODUCT_PRIMITIVES, REARRANGING, SOLVERS, WRITTEN
from shardlens.readers.hlo.repeats import steady_loops, summed_loops
from shardlens.readers.hlo.schedule import Schedule
from shardlens.readers.hlo.shapes import size
from shardlens.readers.hlo.syntax import Instruction
from shardlens.readers.hlo.transfers import Transfer
from shardlens.readers.hlo.work import is_product

_SUMS = ("all-reduce", "reduce-scatter")
_RESHARDS = ("reshard", "sharding_constraint")
_REWRITTEN = re.compile(r"(?:reduce-window|reshape|slice)(?:\.\d+)?")
"""All that names the steps into which the TPU compiler breaks a long running sum."""
_PICKS = ("sort", "topk", "custom-call", "slice", "add")
"""The steps of a top_k that choose entries and number them."""
_MOST_HOPS = 8


class Traced(NamedTuple):
    source: Source | None
    backward: bool | None
    flow: Flow


class _Blame(NamedTuple):
    cause: Cause | None
    origin: Origin
    exact: bool = True


class Tracer:
    def __init__(
        self,
        flow: Dataflow,
        schedule: Schedule,
        metadata: Metadata,
        *,
        whole_module: bool,
        forward_only: bool,
        inherits: bool,
    ) -> None:
        self._flow, self._metadata, self._forward_only, self._inherits = flow, metadata, forward_only, inherits
        self._surveyor = Surveyor(flow, schedule, metadata, whole_module=whole_module)

    def trace(self, transfer: Transfer, operands: int) -> list[Traced]:
        """One answer for each of the transfer's arrays."""
        instruction = transfer.site.instruction
        own = self._metadata.of(instruction)
        for caller in reversed(transfer.site.callers[-2:]):
            if not own.path and not own.source and caller.opcode in ("fusion", "async-start"):
                own = self._metadata.of(caller)
        # The operands of an all-to-all with no dimension are the pieces of one array.
        pieces = transfer.kind == "all-to-all" and instruction.attribute("dimensions") is None
        if pieces or len(transfer.inputs) != operands:
            return [self._one(transfer, 0, own, merged=False)] * operands
        return [self._one(transfer, number, own, merged=operands > 1) for number in range(operands)]

    def _one(self, transfer: Transfer, number: int, own: Origin, *, merged: bool) -> Traced:
        site, kind = transfer.site, transfer.kind
        operand = Value(transfer.inputs[number].instruction, (), site.callers) if transfer.inputs else None
        result = transfer.outputs[number] if number < len(transfer.outputs) else None
        if result and result.instruction.parent is site.instruction.parent:
            result = result._replace(calls=site.callers)
        maker, made = self._maker(operand) if operand else (None, Origin())
        generated = "is_spmd_generated" in site.instruction.attributes
        inherited = own if self._inherits or (own == made and own.source) or not own.is_operation else None
        assembles = kind == "all-reduce" and bool(operand) and self._assembles(operand)  # type: ignore[arg-type]
        gathers = kind == "all-gather" or assembles
        shape = transfer.output_shapes[number] if number < len(transfer.output_shapes) else None
        survey = Survey(None, size=shape.size if shape else None)
        if result:
            survey = self._surveyor.survey(result, survey.size, inherited, thorough=gathers)
        if operand and shape and shape.size and (unpadded := self._unpadded(operand)):
            operand, survey.size = unpadded[0], round(shape.size * unpadded[1])
            maker, made = self._maker(operand)

        summer = self._summer(operand) if operand and kind in _SUMS else None
        if not generated and _is_written(own.primitive, kind):
            known = made.is_operation and (made.source or made.primitive)
            blame = _Blame("written", made if merged and known else own, exact=not merged)
            primitive = own.primitive
        elif not own.source and _REWRITTEN.fullmatch(own.path) and not (survey.need and survey.need[1].source):
            blame, primitive = _Blame("totals", own, exact=False), ""
        else:
            if gathers and made.primitive == "top_k" and maker and maker.opcode in _PICKS:
                blame = _Blame("reduction", made)  # Each device has picked the best of its own shard.
            elif gathers:
                blame = _blame_gather(own, inherited is not None or merged, survey, made)
            elif kind in _SUMS:
                blame = _blame_sum(own, merged, *(summer or (maker, made)))
            else:
                blame = _blame_move(own, kind, survey, made)
            primitive = blame.origin.function if blame.cause == "along" else blame.origin.primitive
        origin = blame.origin
        if (
            not origin.source
            and not origin.path
            and (nearest := [o for o in (survey.first_user, made) if o and o.source])
        ):
            origin = nearest[-1] if kind in _SUMS and not gathers else nearest[0]
        backward = origin.backward if origin.backward is not None or not self._forward_only else False
        adds = kind in _SUMS and not assembles and "max" not in primitive and "min" not in primitive
        flow = Flow(
            blame.cause,
            primitive,
            origin.gradient,
            survey.fate if result else Fate(size=survey.size),
            made_at=tuple(dict.fromkeys(o.source for o in (made, inherited) if o and o.source)),
            argument=made.path
            if maker and maker.opcode == "parameter" and not made.is_operation and not made.source
            else None,
            exact=blame.exact,
            of_gradient=bool(backward or made.backward or (summer and summer[1].backward)),
            steady_loops=steady_loops(operand, site.callers, self._flow) if operand and site.loops else 0,
            summed_loops=summed_loops(result, site.callers, self._flow) if result and site.loops and adds else 0,
        )
        return Traced(origin.source, backward, flow)

    def _maker(self, operand: Value) -> tuple[Instruction, Origin]:
        """The operation that made an array, looking through the compiler's own casts and changes of layout."""
        value = self._flow.first_maker(operand)
        nearest = None
        for _ in range(_MOST_HOPS):
            instruction = value.instruction
            origin = self._metadata.of(instruction)
            if nearest is None and origin.source and origin.is_operation:
                nearest = origin
            moves = instruction.opcode in REARRANGING or instruction.opcode == "all-gather"
            if not instruction.operands or not moves or (instruction.kind and len(instruction.operands) > 1):
                break
            value = self._flow.first_maker(value.operand(0))
        if value.instruction.opcode in ("dot", "convolution", "reduce") and origin.source:
            return value.instruction, origin
        if nearest is None and not origin.path and value.calls and value.calls[-1].opcode == "fusion":
            origin = self._metadata.of(value.calls[-1])
        return value.instruction, nearest or origin

    def _summer(self, operand: Value) -> tuple[Instruction, Origin] | None:
        """The product or reduction whose partial results these are, where the compiler has scaled or added them."""
        pending = deque([operand])
        for _ in range(3 * _MOST_HOPS):
            if not pending:
                break
            value = self._flow.first_maker(pending.popleft())
            instruction = value.instruction
            if instruction.opcode in ("reduce", "scatter") or is_product(instruction):
                origin = self._metadata.of(instruction)
                return (instruction, origin) if origin.primitive and origin.is_operation else None
            if instruction.opcode in REARRANGING or instruction.opcode in ("add", "subtract", "negate", "multiply"):
                pending += value.operands()[:2]
            elif instruction.opcode == "while":  # The compiler has moved the sum out of the loop.
                pending += filter(None, [self._flow.next_trip(instruction, value.path)])
        return None

    def _unpadded(self, operand: Value) -> tuple[Value, float] | None:
        """The array that the TPU compiler has padded for a reduce-scatter, and its share of the padded one."""
        pad = operand.instruction
        if pad.opcode != "pad" or not pad.operands or not pad.parent.name.startswith("all-reduce-scatter"):
            return None
        before, after = size(pad.operands[0].shape), size(pad.shape)
        return (operand.operand(0), before / after) if before and after else None

    def _assembles(self, operand: Value) -> bool:
        """Whether each device has put its piece into zeros, so that their sum is an all-gather."""
        update = self._flow.maker(operand)
        if update.instruction.opcode != "dynamic-update-slice" or not update.instruction.operands:
            return False
        base = self._flow.maker(update.operand(0)).instruction
        return base.opcode in ("broadcast", "constant")


def _is_written(primitive: str, kind: str) -> bool:
    """The TPU compiler does small all-gathers and reduce-scatters as all-reduces, and may do the reverse."""
    kinds = ("all-reduce", "all-gather", "reduce-scatter") if kind == "all-reduce" else (kind,)
    return any(primitive in WRITTEN.get(one, ()) for one in kinds)


def _cause_of_need(primitive: str) -> Cause | None:
    """Why an operation of this name would make the compiler move its operand."""
    if primitive in _RESHARDS:
        return "reshard"
    if primitive in PRODUCT_PRIMITIVES:
        return "product"
    if primitive == "gather":
        return "lookup"
    if primitive in ALONG_PRIMITIVES or primitive in SOLVERS:
        return "along"
    return "reduction" if primitive in ("reduce", "argmax", "argmin") else None


def _blame_gather(own: Origin, inherited: bool, survey: Survey, made: Origin) -> _Blame:
    need = survey.need
    if not inherited and own.source:
        cause = _cause_of_need(own.primitive)
        if need and need[1].source == own.source and cause is None:
            return _Blame(need[0], need[1])
        if cause in ("along", "lookup") and not need and own.primitive != "reshape":
            cause = "operand"  # It is the indices or the update that are gathered.
        return _Blame(cause or (need[0] if need and not own.primitive else "operand" if own.primitive else None), own)
    user = survey.first_user
    if need and need[1].backward and user and user.backward is False:
        need = None
    if need and (need[1].source or not user):
        return _Blame(need[0], need[1] if need[1].source or not own.is_operation else own, exact=False)
    if own.primitive in (*_RESHARDS, "reduce") and own.source:
        return _Blame(_cause_of_need(own.primitive), own, exact=False)
    if survey.trimmed and survey.returned:
        return _Blame("uneven", made, exact=False)
    if user:
        cause = _cause_of_need(user.primitive) if need or user.primitive in (*_RESHARDS, "reshape") else None
        return _Blame(cause or ("product" if survey.multiplied else "operand"), user, exact=False)
    return _Blame("result" if survey.returned else None, made if made.is_operation else own, exact=False)


def _blame_sum(own: Origin, merged: bool, maker: Instruction | None, made: Origin) -> _Blame:
    if not merged and own.primitive in _RESHARDS and made.source and maker and is_product(maker):
        own = made
    origin = own
    if (merged or not own.source or not own.is_operation) and (made.source or made.primitive) and made.is_operation:
        origin = made
    elif merged and (made.path or own.path.endswith(")")):
        return _Blame(None, Origin(), exact=False)
    primitive = origin.primitive
    opcode = maker.opcode if maker and (origin == made or not primitive) else ""
    if primitive in SOLVERS or (primitive in ALONG_PRIMITIVES and not primitive.startswith("scatter")):
        return _Blame("along", origin)
    if primitive in PRODUCT_PRIMITIVES or opcode in ("dot", "convolution"):
        return _Blame("contraction", origin)
    if primitive.startswith(("reduce_", "arg")) or opcode == "reduce":
        return _Blame("reduction", origin)
    if primitive.startswith("scatter"):
        return _Blame("scatter", origin)
    if primitive in _RESHARDS:
        return _Blame(None, origin)  # A change of sharding alone adds nothing up.
    return _Blame("lookup" if primitive == "squeeze" else _cause_of_need(primitive), origin)


def _blame_move(own: Origin, kind: str, survey: Survey, made: Origin) -> _Blame:
    user = survey.first_user
    origin = own
    borrowed = kind != "all-to-all" and own == made and _cause_of_need(own.primitive) not in ("along", "reshard")
    if user and (borrowed or not own.source or not own.is_operation) and own not in survey.users:
        origin = user
    if not origin.primitive or not origin.is_operation:
        return _Blame(None, origin, exact=False)
    # It is a scatter's updates or indices that move, to suit the array that they go into.
    updates = origin.primitive.startswith("scatter") and kind == "all-to-all"
    cause = None if updates else _cause_of_need(origin.primitive)
    return _Blame(cause or "operand", origin, exact=origin is own)
