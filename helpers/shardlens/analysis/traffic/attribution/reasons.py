"""One sentence on why a collective is there."""

import re
from collections import defaultdict
from collections.abc import Iterable

from shardlens.model.hlo.operations import SUMS, of_primitive
from shardlens.model.report.cause import Cause
from shardlens.model.report.program import Collective
from shardlens.model.source import Source
from shardlens.model.units import listed

_MOST_LINES = 4

# What each collective that users call does.
_WRITTEN = {
    "psum": "sums over {}",
    "pmean": "averages over {}",
    "pmax": "takes the maximum over {}",
    "pmin": "takes the minimum over {}",
    "psum_scatter": "sums over {} and leaves each device one shard of the sum",
    "all_gather": "gathers the shards over {}",
    "all_to_all": "exchanges pieces over {}",
    "ragged_all_to_all": "exchanges pieces of varying size over {}",
    "ppermute": "passes blocks between devices over {}",
    "pbroadcast": "copies one device's block over {}",
    "psend": "sends a block over {}",
    "precv": "receives a block over {}",
}
_TRANSPOSES = {"psum_scatter": "all_gather", "all_gather": "psum_scatter"}
# A clause for each part of a merged collective, with [singular|plural] forms.
_CLAUSES = {
    "gradient": "[a value|values] used{on} [is|are] replicated over {axes}, so [its gradient is|their gradients are] "
    "summed",
    "shared gradient": "devices over {axes} all use [a value|values]{on}, so [its gradient is|their gradients are] "
    "summed",
    "contraction": "the [matmul|matmuls]{on} [contracts a dimension|contract dimensions] split over {axes}",
    "reduction": "the [reduction|reductions]{on} [runs along a dimension|run along dimensions] split over {axes}",
    "scatter": "the indexed [update|updates]{on} [has its|have their] updates split over {axes}",
    "lookup": "the indexing{on} reads from an array split over {axes}",
    "matmul": "the [matmul|matmuls]{on} [needs all of an operand|need all of their operands] split over {axes}",
    "unreduced": "the [reshard|reshards]{on} [sums an array|sum arrays] unreduced over {axes}",
    "operand": "the [operation|operations]{on} [uses all of an array|use the whole of arrays] split over {axes}",
    "along": "the [operation|operations]{on} cannot work on shards split over {axes}",
    "threefry": "the random bits{on} are drawn with jax_threefry_partitionable off",
    "first key": "under vmap, rbg{on} uses only the first key",
    "reshard": "the code{on} asks for another sharding",
}
_OTHER_CLAUSE = "it carries further arrays for the code{on}"
_FORMS = re.compile(r"\[(.*?)\|(.*?)\]")


def gathered_for(collectives: Iterable[Collective]) -> set[Source | None]:
    """The lines for whose matmuls an operand is put together. It is not replicated, though its copy is."""
    moves = (operand for c in collectives if c.kind not in SUMS for operand in c.operands)
    return {operand.source for operand in moves if operand.cause and operand.cause.kind in ("matmul", "lookup")}


def reason_for(collective: Collective, mesh_axes: tuple[str, ...] | None, gathered: set[Source | None]) -> str | None:
    """Say in one sentence why a collective is there. None if the compiler's output does not show the cause."""
    parts = list(dict.fromkeys((operand.cause, operand.source) for operand in collective.operands if operand.cause))
    if not parts:
        return collective.reason
    axes = over(collective, mesh_axes)
    sentences = {_sentence(collective, cause, source, axes, source in gathered) for cause, source in parts}
    if len(sentences) == 1:
        return sentences.pop()
    clauses = defaultdict(list)
    for cause, source in sorted(parts, key=lambda p: (p[0].gradient, p[1].line if p[1] else 0, p[0].kind or "")):
        clauses[_clause(collective, cause, source in gathered)].append(source)
    if list(clauses) == [_OTHER_CLAUSE]:
        return None
    told = []
    for clause, where in clauses.items():
        lines, form = lines_of(where), r"\2" if len(set(where)) > 1 else r"\1"
        told.append(_FORMS.sub(form, clause).format(on=lines and f" on {lines}", axes=axes))
    return f"Several in one: {'; '.join(told)}."


def over(collective: Collective, axes: tuple[str, ...] | None) -> str:
    """What follows "over": the mesh axes, or else the number of devices."""
    if axes:
        return listed(axes)
    n = collective.group_size
    return f"{n} devices" if n and n > 1 and collective.kind in (*SUMS, "all-gather", "all-to-all") else "the devices"


def the_devices(axes: str) -> str:
    """The subject of a sentence, from what `over` gives: "The devices over dp", or "The 8 devices"."""
    return f"The {axes.removeprefix('the ')}" if axes.endswith(" devices") else f"The devices over {axes}"


def operation(cause: Cause) -> str:
    """The operation behind a cause, in plain words."""
    name = of_primitive(cause.primitive).name
    return cause.primitive or name if name == "operation" else name


def obstacle(cause: Cause, on: str, axes: str) -> str:
    """Why the operation behind a cause could not be done shard by shard. `on` is such as " on line 3"."""
    placed, does = operation(cause) + _in_pass(cause, on), of_primitive(cause.primitive)
    if does.role in ("along", "scatter") and does.name != "top_k":
        return f"The {placed} works along a dimension split over {axes}"
    return f"The compiler cannot run the {placed} on shards split over {axes}"


def _in_pass(cause: Cause, on: str) -> str:
    return f" in the backward pass{on.replace(' on', ' of', 1)}" if cause.gradient else on


def lines_of(sources: Iterable[Source | None]) -> str:
    """Such as "lines 3 and 5"."""
    numbers = [str(line) for line in sorted({source.line for source in sources if source})]
    return f"{'lines' if len(numbers) > 1 else 'line'} {listed(numbers, _MOST_LINES)}" if numbers else ""


def _call(cause: Cause, axes: str) -> tuple[str, str] | None:
    """The collective that the user called, and what it does."""
    name = of_primitive(cause.primitive).name
    if name not in _WRITTEN:
        return None
    unsure = name == "psum" and not cause.tagged and not cause.gradient
    return "psum or pmean" if unsure else name, _WRITTEN[name].format(axes)


def _sums_gradient(collective: Collective, cause: Cause) -> bool:
    """The transpose of using one value on many devices is a sum over them."""
    if not cause.gradient or collective.kind not in SUMS:
        return False
    if cause.kind == "written":
        return cause.primitive in ("psum_invariant", "psum2", "unreduced_psum")
    return cause.kind in ("contraction", "scatter") or (cause.kind == "reduction" and cause.primitive == "reduce_sum")


def _clause(collective: Collective, cause: Cause, gathered: bool) -> str:
    if _sums_gradient(collective, cause) or (cause.gradient and cause.kind == "unreduced"):
        return _CLAUSES["shared gradient" if cause.recut or gathered else "gradient"]
    if cause.kind != "written" or not (call := _call(cause, "{axes}")):
        return _CLAUSES.get(cause.kind or "", _OTHER_CLAUSE)
    name, does = call
    if cause.exact and not cause.gradient:
        return f"the [{name}|code]{{on}} {does}[| ({name})]"
    return f"the {'backward pass' if cause.gradient else 'program'} {does} ({name}), for values{{on}}"


def _sentence(collective: Collective, cause: Cause, source: Source | None, axes: str, gathered: bool) -> str | None:
    if collective.group_size == 1 and cause.kind != "written":
        return None
    on = f" on line {source.line}" if source else ""
    if _sums_gradient(collective, cause):
        shared = f"{the_devices(axes)} all use a value{on}, each for its own part of the work"
        why = shared if cause.recut or gathered else f"A value used{on} is replicated over {axes}"
        return f"{why}, so its gradient is the sum of every device's part."
    kind, name, at = collective.kind, operation(cause), _in_pass(cause, on)
    gathers = kind in ("all-gather", "all-reduce")
    match cause.kind:
        case "written":
            return _written(cause, source, axes, kind)
        case "contraction":
            return f"The matmul{at} contracts a dimension split over {axes}, so each device holds a partial sum."
        case "reduction" if cause.primitive.startswith("reduce_") and name != "reduction":
            return f"The {name}{at} runs along a dimension split over {axes}, so each device holds a partial {name}."
        case "reduction":
            return f"The reduction{at} runs along a dimension split over {axes}, so each device holds a partial result."
        case "scatter":
            return f"The indexed update{at} has its updates split over {axes}, so each device holds a partial result."
        case "lookup" if kind in SUMS:
            return (
                f"The indexing{at} reads along a dimension split over {axes}, so each device finds only some entries."
            )
        case "lookup" if gathers:
            return f"The indexing{at} reads from an array split over {axes}, so the array is gathered first."
        case "matmul" if gathers:
            noun = name if name == "convolution" else "matmul"
            return f"The {noun}{at} needs all of an operand that is split over {axes}, so it is gathered first."
        case "matmul" if name == "convolution":
            return f"The {name}{at} needs data that other devices hold over {axes}, so it is passed between them."
        case "matmul" if kind == "collective-permute":
            return f"The matmul{at} needs blocks that other devices hold, so they are passed along over {axes}."
        case "operand" if gathers:
            return f"The operation{at} uses all of an array that is split over {axes}, so it is gathered first."
        case "operand" | "matmul" | "lookup":
            return f"An array{on} is split over {axes} in one way and needed in another, so its pieces change devices."
        case "halo":
            return f"The {name}{at} lengthens a dimension split over {axes}, so rows must change devices."
        case "along" if cause.primitive and kind == "all-gather":
            return f"{obstacle(cause, on, axes)}, so the array is gathered first."
        case "along" if cause.primitive:
            return f"The {name}{at} works along a dimension split over {axes}, so elements must change devices."
        case "reshard" if cause.primitive == "shard_map":
            argument = f"An argument of the shard_map{on}"
            return f"{argument} is sharded over {axes} differently from its in_specs, so it is resharded."
        case "reshard" if kind == "all-gather" and cause.recut:
            return f"The {name}{at} asks for another sharding, and the shards are gathered over {axes} on the way."
        case "reshard" if kind == "all-gather":
            return f"The {name}{at} asks for an array that is no longer split over {axes}, so its shards are gathered."
        case "reshard":
            return f"The {name}{at} asks for another split over {axes}, so pieces of the array change devices."
        case "unreduced" if cause.gradient:
            return f"The reshard{on} marks a value as reduced over {axes}, so its unreduced gradient is summed here."
        case "unreduced":
            return (
                f"The reshard{on} asks for the value of an array unreduced over {axes}, so its partial sums are added."
            )
        case "totals" if cause.tagged:
            return f"The {name}{at} works along a dimension split over {axes}, so the shards exchange their totals."
        case "surplus":
            return f"The compiler pads the reduce-scatter{on}, so the rows past each shard's end go to the next device."
        case "shared out":
            return (
                f"The {name if name in _WRITTEN else 'all-reduce'}{on} crosses slices, so each device has worked out "
                f"only a shard of its result, and the shards are now gathered over {axes}."
            )
        case "exit test":
            goes_on = f"Under vmap, the loop{on} goes on while any example does"
            return f"{goes_on}, so the devices over {axes} must agree in every iteration whether to stop."
        case "threefry":
            drawn = f"The random bits{on} are drawn with jax_threefry_partitionable off"
            return f"{drawn}, so the devices over {axes} exchange them."
        case "first key":
            return f"Under vmap, the rbg generator{on} uses only the first key, which one device over {axes} holds."
        case "one device":
            return f"The callback{at} runs on one device, so its result is sent to all the others."
        case "uneven":
            return f"The array{on} does not divide evenly over {axes}, so it is gathered and left whole."
        case "result" if not gathers:
            return f"The result{on.replace(' on', ' of')} is returned in another split over {axes} than it is made in."
        case "result":
            made = f"The result of line {source.line}" if source else "An array"
            return f"{made} is split over {axes} but is returned whole, so it is gathered."
    return None


def _written(cause: Cause, source: Source | None, axes: str, kind: str) -> str | None:
    if not (call := _call(cause, axes)):
        return None
    name, does = call
    if kind == "all-reduce" and name in _TRANSPOSES:
        does += ", which this compiler does with an all-reduce"
    if not cause.exact:
        return f"The program's {name} {does}" + (f", for a value from line {source.line}." if source else ".")
    if cause.gradient:
        why = f"{name} is the transpose of {_TRANSPOSES[name]}" if name in _TRANSPOSES else name
        return f"The backward pass{f' of line {source.line}' if source else ''} {does} ({why})."
    return f"The {name}{f' on line {source.line}' if source else ''} {does}."
