"""Give collectives back the lines that the compiler dropped, by matching them with operations of the jaxpr."""

import dataclasses
import math
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence

from shardlens.model.flow import ANY_SIZE, Cause, Flow, Landmark
from shardlens.model.program import Collective, Operand, Program, summary_of

_RESHARDS = ("reshard", "sharding_constraint", "shard_map")
_SUMS = ("all-reduce", "reduce-scatter")


def with_landmarks(program: Program, find: Callable[[Collection[int]], Sequence[Landmark]]) -> Program:
    """`find` gives the landmarks that leave a device with one of the given numbers of elements."""
    sizes = {size for c in program.collectives for flow in c.flows for size in _sizes(c, flow)}
    by_size: dict[int, list[Landmark]] = defaultdict(list)
    for landmark in find(sizes) if sizes else ():
        by_size[landmark.size].append(landmark)
    if not by_size:
        return program
    used: Counter[int] = Counter()
    return dataclasses.replace(program, collectives=tuple(_match(c, by_size, used) for c in program.collectives))


def _sizes(collective: Collective, flow: Flow) -> list[int]:
    """The sizes at which a landmark could stand behind this array: as delivered, and as cut afterwards."""
    size, kept = flow.fate.size, flow.fate.kept
    if flow.cause == "totals":
        return [ANY_SIZE]
    settled = flow.cause == "written" and flow.exact and _family(flow.primitive) != "psum"  # It may be a pmean.
    if size is None or settled or collective.kind == "all-to-all":
        return []
    return [size, round(size * kept)] if kept and flow.fate.cut == "shard" else [size]


def _match(collective: Collective, by_size: dict[int, list[Landmark]], used: Counter[int]) -> Collective:
    operands, flows = list(collective.operands), list(collective.flows)
    for i, (operand, flow) in enumerate(zip(collective.operands, collective.flows, strict=False)):
        candidates = [
            (rank, used[id(landmark)], landmark, cause)
            for size in dict.fromkeys(_sizes(collective, flow))
            for landmark in by_size.get(size, ())
            if (cause := _cause(landmark, collective, flow)) and (rank := _rank(landmark, operand, flow)) is not None
            if landmark.primitive != "reshape" or _loses_split(landmark, collective, i)
        ]
        if not candidates or (flow.cause == "totals" and len({c[2].source for c in candidates}) > 1):
            continue
        _, _, landmark, cause = min(candidates, key=lambda c: (c[2].primitive in ("reshape", "shard_map"), c[0], c[1]))
        if cause == "reshard" and landmark.size != flow.fate.size:
            # If the user had it made whole on the way here, that is the cause, wherever the compiler put the gather.
            whole = (w for w in by_size.get(flow.fate.size or 0, ()) if w.source in landmark.made_at)
            asked = (w for w in whole if w.primitive != "shard_map" and _cause(w, collective, flow) == "reshard")
            landmark = next(asked, landmark)
        used[id(landmark)] += 1
        operands[i] = dataclasses.replace(operand, source=landmark.source or operand.source, backward=landmark.backward)
        gradient = landmark.backward and not landmark.recomputed
        flows[i] = dataclasses.replace(
            flow, cause=cause, primitive=landmark.primitive, gradient=gradient, exact=True, traced=True
        )
    if tuple(flows) == collective.flows and tuple(operands) == collective.operands:
        return collective
    source, backward = summary_of(operands)
    return dataclasses.replace(
        collective, source=source, backward=backward, operands=tuple(operands), flows=tuple(flows)
    )


def _cause(landmark: Landmark, collective: Collective, flow: Flow) -> Cause | None:
    """What the landmark would be to this array, if it can be its cause at all."""
    primitive, kind = landmark.primitive, collective.kind
    # A permute that takes an array off one axis and onto another spans both.
    strays = kind != "collective-permute" and not set(collective.axes or ()) <= set(landmark.axes or ())
    if landmark.axes is not None and strays:
        return None
    if primitive.startswith("cum") or flow.cause == "totals":
        return "totals" if primitive.startswith("cum") and flow.cause == "totals" else None
    if primitive == "reshape":
        return "along" if kind == "all-gather" and flow.cause in ("operand", "result", "uneven") else None
    if primitive not in _RESHARDS:
        if flow.cause == "written":
            return "written" if _family(primitive) == _family(flow.primitive) else None
        # The TPU compiler turns a small reduce-scatter into a nameless all-reduce and a slice.
        return (
            "written" if "scatter" in primitive and kind in _SUMS and landmark.size <= (flow.fate.size or 0) else None
        )
    if flow.cause == "written" or landmark.axes == ():
        return None
    if landmark.unreduced:
        return "unreduced" if kind in _SUMS else None
    if landmark.uneven:
        return "uneven" if kind == "all-gather" else None
    # An array that is to stay split over these axes is gathered over them only on the way to being cut again.
    if (
        kind == "all-gather"
        and landmark.size == flow.fate.size
        and set(collective.axes or ()) & set(landmark.split_over)
    ):
        return None
    moves = kind == "collective-permute" and flow.cause in ("operand", "reshard", None)
    return "reshard" if kind == "all-gather" or moves else None


def _lengths(array_type: str) -> list[int]:
    return [int(length) for length in re.findall(r"\d+", array_type.partition("[")[2])]


def _loses_split(reshape: Landmark, collective: Collective, number: int) -> bool:
    """Whether the array is gathered in its old shape, along a dimension whose split the new shape cannot keep."""
    old, new = reshape.shapes
    shard = _lengths(collective.operands[number].type)
    gathered = _lengths("".join(collective.result_types[number : number + 1]))
    if not len(old) == len(shard) == len(gathered) or 0 in shard or any(map(operator.mod, old, shard)):
        return False
    dim = next((d for d in range(len(old)) if shard[d] != gathered[d]), None)
    if dim is None:
        return False
    pieces, ahead = gathered[dim] // shard[dim], math.prod(old[:dim])
    start = next((d for d in range(len(new)) if math.prod(new[:d]) == ahead), len(new))
    for length in new[start:]:
        if length % pieces and pieces % length:
            return True
        pieces //= math.gcd(pieces, length)
    return pieces > 1


def _family(primitive: str) -> str:
    """JAX may lower one kind of psum as another."""
    return "psum" if primitive == "pmean" or primitive.removeprefix("unreduced_").startswith("psum") else primitive


def _rank(landmark: Landmark, operand: Operand, flow: Flow) -> int | None:
    """How surely the two handle the same array; 0 is surest. None if nothing says that they do."""
    if flow.cause == "written" and flow.exact:
        return 0 if (landmark.source, landmark.backward) == (operand.source, operand.backward) else None
    if flow.cause == "totals":
        return 0
    if landmark.primitive == "reshape":
        direct = landmark.made_at[0] in flow.made_at if landmark.made_at else flow.argument == (landmark.argument or "")
        direct |= bool(set(landmark.used_at) & set(flow.made_at))  # The compiler may do the next steps first.
        return 1 if direct and not landmark.backward else None
    if landmark.source == operand.source and (flow.cause in ("reshard", "reduction") or landmark.unreduced):
        return 0 if landmark.unreduced or landmark.backward == flow.of_gradient else 1
    if flow.argument is not None and landmark.argument is not None:
        if flow.argument != landmark.argument:
            return None
        return 1 if not landmark.made_at else 3 if flow.fate.used_at in landmark.made_at or landmark.unreduced else None
    if landmark.made_at and landmark.made_at[0] in flow.made_at:
        return 1 if operand.backward in (None, landmark.backward) else 2
    if set(landmark.made_at) & set(flow.made_at):
        return 3
    # Where the array is an element of a loop's state, only its size and its mesh axes are left to go by.
    if not landmark.made_at and landmark.argument is None and flow.argument is None and landmark.axes:
        return 4 if operand.backward in (None, landmark.backward) else None
    return None
