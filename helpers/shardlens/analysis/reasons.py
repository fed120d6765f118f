"""One sentence on why a collective is there."""

from collections import defaultdict
from collections.abc import Iterable

from shardlens.model.flow import Flow
from shardlens.model.program import Collective
from shardlens.model.source import Source

_SUMS = ("all-reduce", "reduce-scatter")
_MOST_LINES = 4

# The start of a primitive's name -> the function that users call, what it does, and what it is the transpose of.
_WRITTEN = {
    "psum_scatter": ("psum_scatter", "sums over {} and leaves each device one shard of the sum", "all_gather"),
    "reduce_scatter": ("psum_scatter", "sums over {} and leaves each device one shard of the sum", "all_gather"),
    "psum": ("psum", "sums over {}", None),
    "pmean": ("pmean", "averages over {}", None),
    "pmax": ("pmax", "takes the maximum over {}", None),
    "pmin": ("pmin", "takes the minimum over {}", None),
    "all_gather": ("all_gather", "gathers the shards over {}", "psum_scatter"),
    "all_to_all": ("all_to_all", "exchanges pieces over {}", "all_to_all"),
    "ragged_all_to_all": ("ragged_all_to_all", "exchanges pieces of varying size over {}", None),
    "ppermute": ("ppermute", "passes blocks between devices over {}", "ppermute"),
    "pbroadcast": ("pbroadcast", "copies one device's block over {}", None),
    "psend": ("psend", "sends a block over {}", None),
    "precv": ("precv", "receives a block over {}", None),
}
_OPERATIONS = {
    "concatenate": "concatenation",
    "conv_general_dilated": "convolution",
    "dot_general": "product",
    "dynamic_slice": "slice",
    "dynamic_update_slice": "update",
    "cholesky": "Cholesky factorisation",
    "fft": "FFT",
    "gather": "indexing",
    "lu": "LU factorisation",
    "pad": "padding",
    "reduce_window": "windowed reduction",
    "rev": "reversal",
    "scatter": "update",
    "select_and_scatter": "windowed reduction",
    "sharding_constraint": "sharding constraint",
}
_ALONG = ("concatenate", "cum", "dynamic_", "pad", "reduce_window", "rev", "roll", "scatter", "slice", "sort", "split")
"""The compiler splits these along every dimension but those that they work along."""
_REDUCTIONS = {"reduce_sum": "sum", "reduce_max": "maximum", "reduce_min": "minimum", "reduce_prod": "product"}
_JOBS = {
    "gradient": (
        "a value used{on} is replicated over {axes}, so its gradient is summed",
        "values used{on} are replicated over {axes}, so their gradients are summed",
    ),
    "contraction": (
        "the product{on} contracts a dimension split over {axes}",
        "the products{on} contract dimensions split over {axes}",
    ),
    "reduction": (
        "the reduction{on} runs along a dimension split over {axes}",
        "the reductions{on} run along dimensions split over {axes}",
    ),
    "scatter": (
        "the indexed update{on} has its updates split over {axes}",
        "the indexed updates{on} have their updates split over {axes}",
    ),
    "lookup": ("the indexing{on} reads from an array split over {axes}",) * 2,
    "product": (
        "the product{on} needs all of an operand split over {axes}",
        "the products{on} need all of their operands split over {axes}",
    ),
    "unreduced": (
        "the reshard{on} sums an array unreduced over {axes}",
        "the reshards{on} sum arrays unreduced over {axes}",
    ),
    "operand": (
        "the operation{on} uses all of an array split over {axes}",
        "the operations{on} use the whole of arrays split over {axes}",
    ),
    "reshard": ("the code{on} asks for another sharding",) * 2,
    "other": ("it carries further arrays for the code{on}",) * 2,
}


def reason_for(collective: Collective) -> str | None:
    """None where the text does not tell."""
    sources = [operand.source for operand in collective.operands] or [collective.source]
    parts = list(dict.fromkeys(zip(collective.flows, sources, strict=False)))
    sentences = {_sentence(collective, flow, source) for flow, source in parts}
    if len(sentences) <= 1:
        return next(iter(sentences), None)
    jobs: dict[tuple[str, str], list[Source | None]] = defaultdict(list)
    for flow, source in sorted(parts, key=lambda p: (p[0].gradient, p[1].line if p[1] else 0, p[0].cause or "")):
        jobs[_job(collective, flow)].append(source)
    if list(jobs) == [_JOBS["other"]]:
        return None
    told = []
    for (one, several), where in jobs.items():
        lines = _lines(where)
        told.append(
            (several if len(set(where)) > 1 else one).format(on=lines and f" on {lines}", axes=over(collective))
        )
    return f"Several in one: {'; '.join(told)}."


def over(collective: Collective) -> str:
    """What follows "over": the mesh axes, or else the number of devices."""
    if collective.axes:
        return listed(collective.axes)
    n = collective.group_size
    return f"{n} devices" if n and n > 1 and collective.kind in (*_SUMS, "all-gather", "all-to-all") else "the devices"


def listed(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} and {last}" if most else last


def operation(flow: Flow) -> str:
    """The operation behind a flow, in plain words."""
    known = (name for start, name in _OPERATIONS.items() if flow.primitive.startswith(start))
    return next(known, flow.primitive or "operation")


def obstacle(flow: Flow, on: str, axes: str) -> str:
    """Why the operation behind a flow could not be done shard by shard. `on` is such as " on line 3"."""
    placed = _placed(operation(flow), flow, on)
    if flow.primitive.startswith(_ALONG):
        return f"The {placed} works along a dimension split over {axes}"
    return f"The compiler cannot run the {placed} on shards split over {axes}"


def _placed(noun: str, flow: Flow, on: str) -> str:
    return f"{noun} in the backward pass{on.replace(' on', ' of', 1)}" if flow.gradient else f"{noun}{on}"


def _lines(sources: Iterable[Source | None]) -> str:
    numbers = [str(line) for line in sorted({source.line for source in sources if source})]
    if len(numbers) > _MOST_LINES:
        numbers[_MOST_LINES - 1 :] = [f"{len(numbers) - _MOST_LINES + 1} more"]
    return f"line{'s' * (len(numbers) > 1)} {listed(numbers)}" if numbers else ""


def _call(flow: Flow) -> tuple[str, str, str | None] | None:
    name = flow.primitive.removeprefix("unreduced_")
    call = next((call for start, call in _WRITTEN.items() if name.startswith(start)), None)
    if call and call[0] == "psum" and not flow.traced and not flow.gradient:
        return "psum or pmean", call[1], call[2]
    return call


def _sums_gradient(collective: Collective, flow: Flow) -> bool:
    """The transpose of using one value on many devices is a sum over them."""
    if not flow.gradient or collective.kind not in _SUMS:
        return False
    if flow.cause == "written":
        return flow.primitive in ("psum_invariant", "psum2", "unreduced_psum")
    return flow.cause in ("contraction", "scatter") or (flow.cause == "reduction" and flow.primitive == "reduce_sum")


def _job(collective: Collective, flow: Flow) -> tuple[str, str]:
    """A clause for one part of a merged collective, in the singular and the plural."""
    if _sums_gradient(collective, flow) or (flow.gradient and flow.cause == "unreduced"):
        return _JOBS["gradient"]
    if flow.cause == "written" and (call := _call(flow)):
        does = call[1].format("{axes}")
        if flow.exact and not flow.gradient:
            return f"the {call[0]}{{on}} {does}", f"the code{{on}} {does} ({call[0]})"
        clause = f"{'the backward pass' if flow.gradient else 'the program'} {does} ({call[0]}), for values{{on}}"
        return clause, clause
    return _JOBS.get(flow.cause or "", _JOBS["other"])


def _sentence(collective: Collective, flow: Flow, source: Source | None) -> str | None:
    axes, kind, cause = over(collective), collective.kind, flow.cause
    on = f" on line {source.line}" if source else ""
    if collective.group_size == 1 and cause != "written":
        return None
    if _sums_gradient(collective, flow):
        return f"A value used{on} is replicated over {axes}, so its gradient is the sum of every device's part."
    if cause == "written":
        return _written(flow, source, axes, kind)
    if cause == "unreduced" and flow.gradient:
        return f"The reshard{on} marks a value as reduced over {axes}, so its unreduced gradient is summed here."

    def the(noun: str) -> str:
        return f"The {_placed(noun, flow, on)}"

    name = operation(flow)
    gathers = kind in ("all-gather", "all-reduce")
    match cause:
        case "contraction":
            return f"{the('product')} contracts a dimension split over {axes}, so each device holds a partial sum."
        case "reduction":
            noun = _REDUCTIONS.get(flow.primitive)
            return (
                f"{the(noun or 'reduction')} runs along a dimension split over {axes}, "
                f"so each device holds a partial {noun or 'result'}."
            )
        case "scatter":
            return f"{the('indexed update')} has its updates split over {axes}, so each device holds a partial result."
        case "lookup" if kind in _SUMS:
            return (
                f"{the('indexing')} reads along a dimension split over {axes}, so each device finds only some entries."
            )
        case "lookup" if gathers:
            return f"{the('indexing')} reads from an array split over {axes}, so the array is gathered first."
        case "product" if gathers:
            noun = name if name == "convolution" else "product"
            return f"{the(noun)} needs all of an operand that is split over {axes}, so it is gathered first."
        case "product" if name == "convolution":
            return f"{the(name)} needs data that other devices hold over {axes}, so it is passed between them."
        case "product" if kind == "collective-permute":
            return f"{the('product')} needs blocks that other devices hold, so they are passed along over {axes}."
        case "along" if not flow.primitive:
            return None
        case "along" if kind == "all-gather":
            return f"{obstacle(flow, on, axes)}, so the array is gathered first."
        case "along":
            return f"{the(name)} works along a dimension split over {axes}, so elements must change devices."
        case "operand" if gathers:
            return f"{the('operation')} uses all of an array that is split over {axes}, so it is gathered first."
        case "operand" | "product" | "lookup" if not gathers:
            return f"An array{on} is split over {axes} in one way and needed in another, so its pieces change devices."
        case "reshard" if flow.primitive == "shard_map":
            return f"An argument used{on} is sharded over {axes} differently from its in_specs, so it is resharded."
        case "reshard" if kind == "all-gather" and flow.fate.cut == "shard":
            return f"{the(name)} asks for another sharding, and the shards are gathered over {axes} on the way."
        case "reshard" if kind == "all-gather":
            return f"{the(name)} asks for an array that is no longer split over {axes}, so its shards are gathered."
        case "reshard":
            return f"{the(name)} asks for another split over {axes}, so pieces of the array change devices."
        case "unreduced":
            return (
                f"The reshard{on} asks for the value of an array unreduced over {axes}, so its partial sums are added."
            )
        case "totals" if flow.traced:
            return f"{the(name)} works along a dimension split over {axes}, so the shards exchange their totals."
        case "uneven":
            return f"The array{on} does not divide evenly over {axes}, so it is gathered and left whole."
        case "result":
            made = f"The result of line {source.line}" if source else "An array"
            return f"{made} is split over {axes} but is returned whole, so it is gathered."
    return None


def _written(flow: Flow, source: Source | None, axes: str, kind: str) -> str | None:
    call = _call(flow)
    if not call:
        return None
    name, does, transposes = call[0], call[1].format(axes), call[2]
    if kind == "all-reduce" and name in ("all_gather", "psum_scatter"):
        does += ", which this compiler does with an all-reduce"
    if not flow.exact:
        return f"The program's {name} {does}" + (f", for a value from line {source.line}." if source else ".")
    if flow.gradient:
        why = f"{name} is the transpose of {transposes}" if transposes not in (name, None) else name
        return f"The backward pass{f' of line {source.line}' if source else ''} {does} ({why})."
    return f"The {name}{f' on line {source.line}' if source else ''} {does}."
