"""Where the CPU's compiler sends more than a TPU's would. Only what was seen with both compilers is said."""

from shardlens.analysis.traffic.payload import Payload
from shardlens.analysis.traffic.program_summary import Analysis
from shardlens.model.hlo.shapes import array, leaves, parse_shape
from shardlens.model.report.program import ProgramSummary
from shardlens.model.units import first_few, format_bytes, plural

GATHERED_ONLY_ON_CPU = ("cumsum", "cumprod", "top_k")
_LONG_SHARD = 128
_SMALL_K = 64


def cpu_notes(program: ProgramSummary, analysis: Analysis) -> tuple[str, ...]:
    if not (program.platform == "cpu" or program.approximate) or not program.collectives:
        return ()
    widening = None if program.approximate else _widening_note(program, analysis)
    return tuple(filter(None, [widening, _gather_note(program, analysis)]))


def _widening_note(program: ProgramSummary, analysis: Analysis) -> str | None:
    if not any("bf16" in i.shape for computation in analysis.graph.computations for i in computation.instructions):
        return None
    extra: list[float | None] = []
    for c, arrays in zip(program.collectives, analysis.payloads, strict=True):
        wide = [
            operand.bytes or 0
            for operand, payload in zip(c.operands, arrays, strict=True)
            if operand.type.startswith("float32") and _is_widened(payload, analysis)
        ]
        if wide and c.operand_bytes:
            sent = c.total_sent_bytes
            extra.append(None if sent is None else sent * sum(wide) / c.operand_bytes / 2)
    if not extra:
        return None
    amount = "" if None in extra else f" That adds {format_bytes(sum(filter(None, extra)))} per call."
    return (
        f"The CPU's compiler has widened bfloat16 to float32 in {plural(len(extra), 'collective')}, which doubles "
        f"those arrays.{amount} A TPU's compiler sends bfloat16."
    )


def _is_widened(payload: Payload, analysis: Analysis) -> bool:
    if early := analysis.as_partitioned(payload):
        return early.shape.lstrip("(").startswith("bf16")
    if payload.sums:  # The compiler renames the combiner of a sum that it widens.
        users = (use.user for use in payload.flow.uses(payload.result)) if payload.result else ()
        promoted = "promoted" in (payload.instruction.word("to_apply") or "")
        return promoted and any(user and user.opcode == "convert" and user.shape.startswith("bf16") for user in users)
    maker = payload.flow.first_maker(payload.operand).instruction if payload.operand else None
    if not (maker and maker.opcode == "convert" and any(each.shape.startswith("bf16") for each in maker.operands)):
        return False
    return payload.graph.has_metadata and payload.graph.origin(maker).primitive != "convert_element_type"


def _gather_note(program: ProgramSummary, analysis: Analysis) -> str | None:
    places = []
    for c, arrays in zip(program.collectives, analysis.payloads, strict=True):
        for o, payload in zip(c.operands, arrays, strict=True):
            primitive = o.cause.primitive if o.cause and o.cause.kind == "along" else ""
            if c.kind == "all-gather" and _chip_would_not_gather(primitive, payload):
                places.append(f"{primitive} ({o.source})" if o.source else primitive)
    if not places:
        return None
    compiler, check = ("stand-in", "") if program.approximate else ("CPU's compiler", ": check with target=")
    return (
        f"The {compiler} gathers the whole array for {first_few(list(dict.fromkeys(places)), 3)}. At such sizes "
        f"a TPU's compiler was seen to send only partial results{check}."
    )


def _chip_would_not_gather(primitive: str, payload: Payload) -> bool:
    """libtpu too moves much of the array for a short running total, and for top_k of a large k or of no matrix."""
    if primitive not in GATHERED_ONLY_ON_CPU or not (payload.operand and payload.result):
        return False
    shard = array(payload.operand.instruction.shape)
    split = payload.instruction.numbers("dimensions")
    if shard is None or len(split) != 1 or not 0 <= split[0] < len(shard.dims):
        return False
    length = shard.dims[split[0]] or 0
    if primitive != "top_k":
        return length >= _LONG_SHARD
    users = (use.user for use in payload.flow.uses(payload.result) if use.user)
    results = (leaves(parse_shape(user.shape))[:1] for user in users if user.word("custom_call_target") == "TopK")
    k = next((top.dims[1] for found in results for top in found if top and len(top.dims) == 2), None)
    return k is not None and k <= min(_SMALL_K, length // 10)
