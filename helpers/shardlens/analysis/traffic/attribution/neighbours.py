"""Attribution for a dump from elsewhere, from the metadata of a collective and of the instructions around it.

A collective's own metadata often does not say. Merged collectives keep that of one part, and since JAX 0.11 one
that only moves data carries the metadata of whatever made its operand.
"""

import re

from shardlens.analysis.graph.flops import is_matmul
from shardlens.analysis.traffic.attribution.blame import Blame, is_written, why_moved, why_summed
from shardlens.analysis.traffic.payload import Payload
from shardlens.model.hlo.operations import of_opcode, of_primitive
from shardlens.model.hlo.origin import Origin
from shardlens.model.report.cause import Kind

_REWRITTEN = re.compile(r"(?:reduce-window|reshape|slice)(?:\.\d+)?")
"""All that names the steps into which the TPU compiler breaks a long running sum."""
_PICKS = ("sort", "topk", "custom-call", "slice", "add")
"""The steps of a top_k that choose entries and number them."""


def blame_by_neighbours(payload: Payload) -> Blame:
    own = payload.own
    if payload.graph.domains and (written := _written_across_slices(payload)):
        return written
    if not payload.graph.has_metadata and not payload.gathers and not payload.sums:
        return Blame(None, own, exact=False)
    maker, made = payload.maker
    generated = "is_spmd_generated" in payload.instruction.attributes
    if not generated and is_written(own.primitive, payload.kind):
        known = made.is_operation and (made.source or made.primitive)
        return Blame("written", made if payload.merged and known else own, not payload.merged, own.primitive)
    if not own.source and _REWRITTEN.fullmatch(own.path) and not (payload.usage.need and payload.usage.need[1].source):
        return Blame("totals", own, exact=False)
    if payload.gathers and made.primitive == "top_k" and maker and maker.opcode in _PICKS:
        return Blame("reduction", made)  # Each device has picked the best of its own shard.
    blame = _gather(payload) if payload.gathers else _sum(payload) if payload.sums else _move(payload)
    if payload.graph.domains and blame.kind == "result" and not generated:
        blame = blame._replace(kind=None)  # With no metadata, an all_gather of the user's looks just the same.
    if blame.origin.source or blame.origin.path or not payload.graph.has_metadata:
        return blame
    nearest = made if payload.sums and made.source else payload.usage.first_user or made
    return blame._replace(origin=nearest, primitive="") if nearest.source else blame


def written_call(payload: Payload) -> str | None:
    """The function of `jax.lax` after which a transfer between slices is named. One that was split has lost that."""
    name = payload.graph.former_names.get(payload.instruction, "").partition(".")[0]
    return name if of_primitive(name).role == "collective" else None


def _written_across_slices(payload: Payload) -> Blame | None:
    """On several slices a collective has no metadata, but the step that unpacks its result may have kept it."""
    levels = payload.levels or (payload,)
    kinds = [level.kind for level in levels]
    for user in levels[-1].usage.users[:1]:
        if any(is_written(user.primitive, kind) for kind in kinds):
            return Blame("written", user)
    call, made = next(filter(None, map(written_call, levels)), None), levels[0].maker.origin
    return Blame("written", made if made.is_operation else payload.own, exact=False, primitive=call) if call else None


def _need(origin: Origin) -> Kind | None:
    """A sum or a maximum has partial results combined. Only a reduction to an index has them gathered."""
    operation = of_primitive(origin.primitive)
    return None if operation.role == "reduction" and operation.name != "reduction" else why_moved(operation)


def _gather(payload: Payload) -> Blame:
    own, made, usage = payload.own, payload.maker.origin, payload.usage
    need, user = usage.need, usage.first_user
    if own.source and not payload.inherits and not payload.merged:
        kind = _need(own)
        if need and need[1].source == own.source and kind is None:
            return Blame(*need)
        if kind in ("along", "lookup") and not need and own.primitive != "reshape":
            kind = "operand"  # It is the indices or the update that are gathered.
        return Blame(kind or ("operand" if own.primitive else need[0] if need else None), own)
    if need and need[1].backward and user and user.backward is False:
        need = None
    if need and (need[1].source or not user):
        return Blame(need[0], need[1] if need[1].source or not own.is_operation else own, exact=False)
    if own.source and (_need(own) == "reshard" or own.primitive == "reduce"):
        return Blame(_need(own), own, exact=False)
    if usage.trimmed and usage.returned:
        return Blame("uneven", made, exact=False)
    if user:
        kind = _need(user) if need or _need(user) == "reshard" or user.primitive == "reshape" else None
        return Blame(kind or ("matmul" if usage.multiplied else "operand"), user, exact=False)
    return Blame("result" if usage.returned else None, made if made.is_operation else own, exact=False)


def _sum(payload: Payload) -> Blame:
    origin, merged, (maker, made) = payload.own, payload.merged, payload.maker
    if payload.graph.has_metadata:
        maker, made = payload.summand or payload.maker
    reshards = _need(origin) == "reshard" and made.source and maker and is_matmul(maker)
    if made.is_operation and (made.source or made.primitive):
        if merged or reshards or not origin.source or not origin.is_operation:
            origin = made
    elif merged and (made.path or origin.path.endswith(")")):
        return Blame(None, Origin(), exact=False)
    kind = "lookup" if origin.primitive == "squeeze" else why_summed(of_primitive(origin.primitive))
    if kind is None and maker and maker.opcode in ("dot", "convolution", "reduce"):
        kind = why_summed(of_opcode(maker.opcode)) if origin == made or not origin.primitive else None
    # Compiled text does not say whether an array was unreduced.
    return Blame(None if kind == "unreduced" else kind, origin)


def _move(payload: Payload) -> Blame:
    own, kind, usage = payload.own, payload.kind, payload.usage
    borrowed = kind != "all-to-all" and own == payload.maker.origin and _need(own) not in ("along", "reshard")
    origin = own
    if usage.first_user and (borrowed or not own.source or not own.is_operation) and own not in usage.users:
        origin = usage.first_user
    if not origin.primitive or not origin.is_operation:
        return Blame(None, origin, exact=False)
    # It is a scatter's updates or indices that move, to suit the array that they go into.
    updates = of_primitive(origin.primitive).role == "scatter" and kind == "all-to-all"
    return Blame("operand" if updates else _need(origin) or "operand", origin, exact=origin is own)
