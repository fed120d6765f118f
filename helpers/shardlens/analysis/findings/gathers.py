"""Rules about arrays that are put together, or moved, for less than that is worth."""

from itertools import islice

from shardlens.analysis.findings.fixes import Fix
from shardlens.analysis.findings.parts import Part, Waste
from shardlens.analysis.graph.dataflow import Dataflow, HloValue
from shardlens.analysis.traffic.attribution.reasons import obstacle, operation
from shardlens.analysis.traffic.payload import Payload
from shardlens.analysis.traffic.usage import starts_by_device
from shardlens.model.hlo.graph import Instruction
from shardlens.model.hlo.operations import ELEMENTWISE, REARRANGING, of_primitive
from shardlens.model.hlo.shapes import array, leaves, parse_shape, size

_MOST_USES = 128
_MOST_HOPS = 16
_OPAQUE = ("ffi_call", "pallas_call", "buffer_callback")
"""The compiler cannot see into them, so every device runs them on all of their operands."""
_ALONG_FIXES = {
    "callback": Fix.CALLBACK_PER_SHARD,
    "convolution": Fix.EACH_SHARD,
    "reshape": Fix.SHARD_LEADING,
    "roll": Fix.CONSTANT_SHIFT,
    "sort": Fix.SORT_SHARDS,
    "top_k": Fix.TOP_K_OF_SHARDS,
    "update": Fix.UPDATE_BY_WHERE,
    "windowed reduction": Fix.EXCHANGE_TOTALS,
}


def _is_last_gather(part: Part) -> bool:
    """Of a chain of all-gathers only the last is judged."""
    gathers = part.collective.kind == "all-gather" and part.cause.kind != "shared out"
    return gathers and part.usage.kept is not None and not part.usage.regathered


def _steps_along(part: Part) -> bool:
    """Whether a loop takes it slice by slice, wherever the compiler has put the gather."""
    return part.cause.primitive == "dynamic_slice" and bool(part.collective.loops or part.usage.sliced_in_loop)


def then_sliced(part: Part) -> Waste | None:
    if not _is_last_gather(part) or part.usage.cut not in ("slice", "lookup"):
        return None
    kept, n = part.usage.kept or 0, part.collective.group_size or 1
    if part.usage.cut == "lookup":
        # The other way is to send the rows that all n devices look up, in an all-reduce.
        share = 1 - 2 * n * kept if 4 * n * kept <= 1 else 0
    else:
        share = 1 - kept if kept <= (1 / 4 if part.usage.multiplied else 1 / 2) else 0
    story = f"The code{part.on} gathers $whole to keep $kept."
    if part.cause.kind in ("written", "reshard"):
        return Waste(share, story, Fix.SLICE_FIRST)
    if part.cause.primitive == "roll":
        return Waste(share, story, Fix.CONSTANT_SHIFT)
    return Waste(share, story, Fix.LOOP_PER_SHARD if _steps_along(part) else Fix.TAKE_OWN_PART)


def then_reduced(part: Part) -> Waste | None:
    if part.cause.kind not in ("written", "reshard") or not _is_last_gather(part):
        return None
    written = part.cause.kind == "written"
    left = _reduced_share(part.payload, alone=written)
    if left is None or left > 1 / 4:
        return None
    story = f"The code{part.on} gathers $whole, only to reduce it to $kept."
    # An all-reduce sends twice its size.
    return Waste(1 - 2 * left, story, Fix.REDUCE_FIRST if written else Fix.REDUCE_SHARDS, left)


def _reduced_share(payload: Payload, *, alone: bool) -> float | None:
    """The size of all that a gathered array is reduced to, against its own. None if anything else needs it whole.

    With `alone`, it must not meet another array on the way: in a shard_map, that may differ from device to device.
    """
    flow, whole, left = payload.flow, 0, 0
    pending = [payload.result] if payload.result else []
    seen, met = {value.instruction for value in pending}, list[HloValue]()
    for value in pending:
        for user, number, used, _ in flow.uses(value):
            if user is None or number < 0 or len(seen) > _MOST_USES:
                return None
            if user in seen:
                continue
            seen.add(user)
            result, whole = HloValue(user, (), used.calls), whole or size(user.operands[number].shape) or 0
            does = of_primitive(payload.graph.origin(user).primitive)
            if user.opcode in ELEMENTWISE or user.opcode in REARRANGING:
                pending.append(result)
                met += result.operands()
            elif user.opcode == "reduce-window" and "stride=" in user.attributes and does.role != "along":
                pending.append(result)  # The CPU compiler starts a long reduction with windows that do not overlap.
            elif alone and (user.opcode != "reduce" or does.name not in ("sum", "maximum", "minimum")):
                return None  # No collective combines the shards' results.
            elif user.opcode == "reduce" or (user.opcode == "gather" and number == 0):
                left += sum(leaf.size or 0 for leaf in leaves(parse_shape(user.shape)) if leaf)
            elif user.opcode != "dynamic-slice" or not starts_by_device(result, flow):
                return None
    if not left or not whole or (alone and not all(_comes_from(value, seen, flow) for value in met)):
        return None
    return left / whole


def _comes_from(value: HloValue, seen: set[Instruction], flow: Dataflow) -> bool:
    """Whether it is made of constants and of what has been `seen`, and nothing else."""
    pending = [value]
    for maker in map(flow.first_maker, islice(pending, _MOST_HOPS)):
        if maker.instruction not in seen and maker.instruction.opcode not in ("constant", "iota"):
            if not maker.instruction.operands:
                return False
            pending += maker.operands()
    return len(pending) < _MOST_HOPS


def for_opaque_call(part: Part) -> Waste | None:
    opaque = part.cause.kind == "along" and part.cause.primitive in _OPAQUE and part.collective.kind == "all-gather"
    if not opaque or part.usage.regathered:
        return None
    return Waste(1 - 1 / (part.collective.group_size or 1), *_why_whole(part))


def rebuilds_whole(part: Part) -> Waste | None:
    share = _needless_share(part)
    return Waste(share, *_why_whole(part)) if share else None


def _needless_share(part: Part) -> float:
    cause, n = part.cause, part.collective.group_size or 1
    if cause.kind == "one device":
        return 1 if part.usage.cut == "shard" else 0
    if not _is_last_gather(part):
        return 0
    usage, role, kept = part.usage, of_primitive(cause.primitive).role, part.usage.kept or 0
    if usage.cut == "shard" and kept <= (min(1 / 4, 1 / n) if usage.multiplied else 1 / 2):
        return 1 - kept
    # The gradient of a lookup in a gathered table is put together whole, as that of any gathered weight is.
    if cause.gradient and role == "scatter":
        return 0
    if cause.kind == "operand" and (role == "scatter" or (usage.meets_gathered and not usage.multiplied)):
        return 1 - 1 / n
    # A loop that steps along the split dimension needs one slice at a time, whatever it then does with it.
    feeds_a_matmul = usage.multiplied and cause.primitive != "dynamic_slice" and role != "matmul"
    if feeds_a_matmul or cause.kind not in ("along", "uneven"):
        return 0
    # An all-to-all, which is the costliest fix, sends 1/n of what the all-gather does.
    return 1 if cause.kind == "uneven" else 1 - 1 / n


def _why_whole(part: Part) -> tuple[str, Fix | None]:
    cause, on, updates = part.cause, part.on, of_primitive(part.cause.primitive).role == "scatter"
    noun = "it" if cause.kind == "uneven" else "the array"
    rebuilds = f"all $whole of {noun} is rebuilt on every device"
    if part.collective.group_size != part.program.devices:  # Other axes may still split it.
        rebuilds = f"every device gathers $whole of {noun}"
    match cause.kind:
        case "one device":
            story = f"The callback{on} runs on one device, and all $whole go to every other, to keep $kept."
            return story, Fix.CALLBACK_PER_SHARD
        case "uneven":
            return f"The array{on} does not divide evenly over {part.axes}, so {rebuilds}.", Fix.PAD_TO_DIVIDE
        case "along":
            return f"{obstacle(cause, on, part.axes)}, so {rebuilds}.", _fix_along(part)
        case "operand" if updates and cause.gradient:
            # JAX wrote this update, and a lookup's indices may well point anywhere, so no fix is known.
            return f"For the gradient of the lookup{on}, every device gathers $whole to keep $kept.", None
        case "operand" if updates:
            story = f"The indices of the update{on} may point into any shard, so every device gathers $whole."
            return story, Fix.LOCAL_INDICES
        case _ if part.usage.cut != "shard":
            story = f"The operation{on} gathers both of its operands, and this one is $whole on every device."
            return story, Fix.SAME_SHARDING
        case "written":
            return f"The code{on} gathers $whole, and each device keeps $kept.", Fix.SLICE_FIRST
    fix = Fix.STAY_SPLIT if cause.kind == "reshard" and not cause.recut else Fix.ONE_AXIS_AT_A_TIME
    return f"To change a sharding{on}, {rebuilds}, only to keep $kept.", fix


def _fix_along(part: Part) -> Fix | None:
    name, role, gather = operation(part.cause), of_primitive(part.cause.primitive).role, part.payload.instruction
    shape = array(gather.operands[0].shape) if gather.operands else None
    rank = sum(length != 1 for length in shape.dims) if shape else 0
    if _steps_along(part):
        return Fix.LOOP_PER_SHARD
    if name.startswith("cum"):
        return Fix.EXCHANGE_TOTALS
    if name == "top_k" and shape and gather.numbers("dimensions") != [len(shape.dims) - 1]:
        return Fix.EACH_SHARD  # It is the batch that is split.
    if name in _ALONG_FIXES:
        return _ALONG_FIXES[name]
    if name == "FFT":
        return Fix.MOVE_THE_SPLIT if rank > 1 else None
    if role == "solver":  # Nothing cheap helps one matrix that is split.
        return Fix.EACH_SHARD if rank > 2 else None
    if role == "along":
        return Fix.SHARD_ANOTHER if rank > 1 else None
    return Fix.EACH_SHARD


def padded_halo(part: Part) -> Waste | None:
    """What is sent to take the neighbours out again is not counted, as the fix sends some of that too."""
    if part.cause.kind != "halo":
        return None
    lengthens = f"The {operation(part.cause)}{part.on} lengthens a dimension split over {part.axes}"
    return Waste(1, f"{lengthens}, which moves the border of every shard.", Fix.ROLL_FOR_HALO)
