"""Put waste that sends nothing into sentences, each with its fix."""

import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import replace
from enum import StrEnum

from shardlens.analysis.graph.dataflow import reachable
from shardlens.analysis.traffic.program_summary import Analysis
from shardlens.analysis.values import step_state
from shardlens.analysis.values.axes import UNNAMED
from shardlens.analysis.values.intermediates import CARRY, Intermediates, Node
from shardlens.analysis.values.lost_splits import is_constraint
from shardlens.analysis.values.redundancy import RepeatedWork, find_repeats
from shardlens.analysis.values.step_state import State, UnusedDonation
from shardlens.model.hlo.graph import Graph
from shardlens.model.hlo.operations import MATMULS, of_primitive
from shardlens.model.report.values import Advice, Donations, Rule
from shardlens.model.source import Source
from shardlens.model.units import first_few, format_bytes, plural

LEAST_STATE = 1 << 20
"""Bytes of state, over all devices, below which donation is not worth a word."""
LEAST_OPTIMIZER_STATE = 64 << 10
LEAST_WEIGHTS = 16 << 20
LEAST_SHARE_OF_STATE = 0.25
_SQUARES = (
    "These matmuls multiply that matrix by itself, so splitting it would trade FLOPs for more traffic. Give each "
    "device whole matrices instead"
)


class AdviceFix(StrEnum):
    """Every fix that this advice can give. A test applies each one, and sees what it should save fall."""

    SPLIT_THE_BATCH = (
        "Split the batch, or another long dimension, over {axes}: place the argument with jax.device_put, or give an "
        "array that is made inside the function a sharding."
    )
    KEEP_THE_SPLIT = "Keep the array split on this line: {spec}."
    KEEP_THE_AXES = "Keep the array split over {axes} on this line."
    MOVE_THE_SPLIT = (
        "On this line, ask for the batch to be split over {axes}. The old split lay along the dimension that the "
        "matmul sums over, so keeping it would cost an all-reduce of the result."
    )
    SPLIT_AGAIN = (
        "Split its result again over {axes}, with jax.lax.with_sharding_constraint, or with jax.reshard on Explicit "
        "axes."
    )
    SPLIT_THE_SUM = (
        "Split this sum's batch over {axes}, with jax.lax.with_sharding_constraint, or with out_sharding on Explicit "
        "axes."
    )
    SCATTER_THE_SUM = "Sum and split the batch over {axes} in one step, with jax.lax.psum_scatter."
    SPLIT_BEFORE_THE_SUM = (
        "Split the batch over {axes}: place the argument so, and ask that of this result with "
        "jax.lax.with_sharding_constraint, or with out_sharding on Explicit axes."
    )
    STACK = (
        f"{_SQUARES}: stack the matrices of one shape, such as those of several layers, and run these lines under "
        "jax.vmap inside a jax.shard_map that splits the stack over {axes}. If there is only one matrix, leave it."
    )
    SPLIT_THE_STACK = (
        f"{_SQUARES}: they come in a stack of {{stack}}, so run these lines inside a jax.shard_map that splits only "
        "that dimension over {axes}."
    )
    SCATTER_THE_STACK = (
        f"{_SQUARES}: inside jax.shard_map, stack each device's own gradients of one shape, sum and split the stack "
        "over {axes} with jax.lax.psum_scatter, and gather the updates. Splitting them after an all-reduce would add "
        "that gather to it."
    )
    OTHER_LINES = "Change the sharding that is asked for at {lines} to match."
    PLACE_AS_THE_WEIGHTS = (
        "Place each array of the state as its weights are placed, here with {spec}: make it with jnp.zeros_like of "
        "the placed weights, or move it with jax.device_put."
    )
    SPLIT_THE_WEIGHTS = "Split these weights over {axes} too, with jax.device_put, and their optimizer state alike."
    RETURN_AS_IT_CAME = (
        "Return it as it came, here with {spec}: give jax.jit the arguments' shardings as out_shardings."
    )
    PLACE_AS_IT_RETURNS = (
        "Place it as it comes out, here with {spec}, before the first call. If it must stay as it came, ask for that "
        "with out_shardings, at the cost of a gather."
    )
    DONATE = "If the caller has no more use for the old values, donate them: {how}."
    KEEP_THE_DTYPE = "If it is state for the next call, cast the new value back: .astype('{dtype}')."
    KEEP_THE_SHAPE = (
        "Make it at its full size from the start, and write into it with jax.lax.dynamic_update_slice or .at[].set."
    )
    KEEP_UNUSED = "Give jax.jit keep_unused=True."


def advise(arrays: Intermediates, analysis: Analysis, donations: Donations, function: Source | None) -> list[Advice]:
    """Find the waste that sends nothing, the heaviest kinds first.

    `function` is blamed where no operation has a line.
    """
    repeats = find_repeats(arrays, lambda: analysis.partitioned)
    callers = _callers(arrays) if repeats else {}
    found = [_repeated(repeat, callers, function) for repeat in repeats]
    found += _on_state(arrays, analysis.graph, donations)
    return [replace(advice, source=advice.source or function) for advice in found]


def _source(node: Node) -> Source | None:
    """Its line, or that of the nearest operation before it that has one."""
    earlier = reachable([node], lambda each: each.inputs)
    return next((each.origin.source for each in earlier if each.origin.source), None)


def _axes(node: Node, axes: Container[str]) -> str:
    return " and ".join(map(repr, node.axes.ordered(axes))) or "the devices"


def _spec(node: Node) -> str:
    """What to write for its sharding."""
    if any(axis == UNNAMED or ":(" in axis for axis in node.split_over):
        return "a split"
    entries = [repr(axes[0] if len(axes) == 1 else axes or None) for axes in node.spec]
    while entries[-1:] == ["None"]:
        entries.pop()
    if node.unreduced:
        entries.append(f"unreduced={{{', '.join(map(repr, node.unreduced))}}}")
    return f"P({', '.join(entries)})"


def _and_more(name: str, count: int) -> str:
    return f"`{name}`" + (f" (and {plural(count - 1, 'more array')})" if count > 1 else "")


def _is_psum(node: Node) -> bool:
    return of_primitive(node.origin.primitive).role == "collective"


def _noun(matmul: Node) -> str:
    return "convolution" if matmul.opcode == "convolution" else "matmul"


def _callers(arrays: Intermediates) -> dict[Node, Source]:
    """Where a helper's constraint is called from several lines, the calling line of each operation that it makes."""
    nested = {node: node.origin.stack for node in arrays.nodes if node.origin.stack[1:]}
    callers = defaultdict(set)
    for node in filter(is_constraint, nested):
        callers[nested[node][0]].add(nested[node][1])
    return {node: stack[1] for node, stack in nested.items() if len(callers[stack[0]]) > 1}


def _repeated(repeat: RepeatedWork, callers: dict[Node, Source], function: Source | None) -> Advice:
    def line(node: Node) -> str:
        source = str(node.origin.source or "")
        return f"{source} (called from {callers[node]})" if node in callers else source

    node, copies, axes = repeat.node, repeat.copies, _axes(repeat.node, repeat.idle)
    who = f"All {copies} devices" if copies == node.axes.devices else f"Groups of {copies} devices"
    where = f" at {source}" if (source := _source(node) or function) else ""
    what = _noun(node) if repeat.share else "array"
    message = f"{who} compute the same {what}{where}: {node.type}, {format_bytes(node.bytes)} on each."
    if more := len(repeat.nodes) - 1:
        message += f" They repeat {plural(more, f'more {what}')} too."
    if repeat.share:
        message += f" Splitting would save {repeat.share:.0%} of a device's FLOPs."
    fix, own = _fix_for(repeat, axes), line(repeat.at) if repeat.trail.split else ""
    if others := [each for each in dict.fromkeys(map(line, repeat.constraints)) if each not in ("", own)]:
        fix += " " + AdviceFix.OTHER_LINES.format(lines=first_few(others, 4))
    wasted = None if repeat.share or node.bytes is None else node.bytes - node.bytes // copies
    rule: Rule = "repeated-product" if repeat.share else "repeated-array"
    return Advice(rule, f"{message} {_cause_of(repeat, axes, callers.get(repeat.at))}", fix, _source(repeat.at), wasted)


def _cause_of(repeat: RepeatedWork, axes: str, caller: Source | None) -> str:
    (end, split, _), at = repeat.trail, repeat.at
    if split is None:
        is_key = end.array.element == "u32" and end.array.dims in ((2,), (4,))
        if end.opcode == "parameter" and end.size > 1 and not is_key:
            cause = f"It is made from `{end.name}`, {end.type}, which is not split over {axes}."
        else:
            cause = f"It is made from an array that the function makes, with no split over {axes}."
        if repeat.gathered and repeat.cause == "never split":
            cause += f" `{repeat.gathered.name}` is split, but is gathered for it, which divides no work."
        return cause
    lost = f"The split of {split.type} is lost here"
    if repeat.cause == "asked":
        return f"{lost}, where {at.type} is asked for{f', in the call from {caller}' if caller else ''}."
    if at.opcode == CARRY:
        return f"{lost}, in the loop's carry."
    name = f"`{of_primitive(at.origin.primitive).name if _is_psum(at) else at.origin.function or at.opcode}`"
    if repeat.cause == "operation":
        return f"{lost}, in {name}."
    if at.opcode in MATMULS:
        name = f"the {_noun(at)}'s gradient" if at.origin.gradient else f"the {_noun(at)}"
    elif split.sharding.unreduced or (at.region and not _is_psum(at)) or is_constraint(at):
        return f"The split is lost here: every device gets the whole sum of an unreduced array, {at.type}."
    return f"{lost}: {name} sums over it, so every device gets the whole sum, {at.type}."


def _fix_for(repeat: RepeatedWork, axes: str) -> str:
    at, split = repeat.at, repeat.trail.split
    if repeat.stack:
        if repeat.cause == "summed" and at.origin.gradient:
            return AdviceFix.SCATTER_THE_STACK.format(axes=axes)
        fix = AdviceFix.STACK if repeat.stack % repeat.copies else AdviceFix.SPLIT_THE_STACK
        return fix.format(axes=axes, stack=repeat.stack)
    if split is None:
        return AdviceFix.SPLIT_THE_BATCH.format(axes=axes)
    if repeat.cause == "asked" and not repeat.would_sum:
        if _spec(split) == "a split" or at.region or split.array.dims != at.array.dims:
            return AdviceFix.KEEP_THE_AXES.format(axes=_axes(split, repeat.idle & split.pieces.keys()))
        return AdviceFix.KEEP_THE_SPLIT.format(spec=_spec(split))
    fixes = {
        "asked": AdviceFix.MOVE_THE_SPLIT,
        "operation": AdviceFix.SPLIT_AGAIN,
        "summed": AdviceFix.SCATTER_THE_SUM if _is_psum(at) else AdviceFix.SPLIT_THE_SUM,
        "swollen": AdviceFix.SPLIT_BEFORE_THE_SUM,
    }
    return fixes[repeat.cause].format(axes=axes)


def _on_state(arrays: Intermediates, compiled: Graph, donations: Donations) -> Iterator[Advice]:
    donated = step_state.donated_places(arrays.graph) | donations.places
    unused = step_state.unused_donations(arrays, compiled, donated)
    # What replaces a donated argument of another type is no new value of the gradient that has its type.
    retyped = {arrays.results[e.result] for e in unused if e.result is not None and e.cause != "sharding"}
    states = [state for state in step_state.find_state(arrays, donated) if state.donated or state.result not in retyped]
    told: set[Node] = set()  # To return these whole would be the wrong fix.
    whole = step_state.whole_beside_split(arrays, states)
    if advice := _whole_optimizer_state(whole):
        told |= {state.argument for state in whole}
        yield advice
    large = [state for state in step_state.whole_in_split_model(states) if state.argument not in told]
    if large and (advice := _whole_weights(large, states)):
        told |= {state.argument for state in large}
        yield advice
    if changed := [state for state in states if state.placed and state.changes_sharding and state.argument not in told]:
        told |= {state.argument for state in changed}
        yield _sharding_changes(changed, {each.argument for each in unused})
    by_cause = defaultdict(list)
    for each in unused:
        if each.cause != "sharding" or each.argument not in told:
            by_cause[each.cause].append(each)
    for group in by_cause.values():
        if sum(each.argument.array.bytes or 0 for each in group) >= LEAST_STATE:
            yield _unused_donation(arrays, group)
    unread = step_state.unread_donations(arrays, compiled, donations)
    if sum(result.array.bytes or 0 for _, result in unread) >= LEAST_STATE:
        yield _unread_donation(unread)
    # It would be of no use to donate what out_shardings gives another sharding.
    kept = [state for state in states if not state.donated and not (state.pinned and state.changes_sharding)]
    if sum(state.argument.array.bytes or 0 for state in kept) >= LEAST_STATE:
        yield _not_donated(kept)


def _largest(states: Collection[State]) -> tuple[State, str]:
    """The largest, and words for them all."""
    largest = max(states, key=lambda state: state.argument.bytes or 0)
    return largest, _and_more(largest.argument.name, len(states))


def _whole_optimizer_state(weights_of: dict[State, Node]) -> Advice | None:
    """None if splitting it would save too little."""
    wasted = sum((state.argument.bytes or 0) - (weights.bytes or 0) for state, weights in weights_of.items())
    if wasted < LEAST_OPTIMIZER_STATE:
        return None
    state, names = _largest(weights_of)
    weights = weights_of[state]
    message = (
        f"The optimizer state {names} is {state.argument.type}, while the weights that it updates, "
        f"`{weights.name}`, are {weights.type}. That wastes {format_bytes(wasted)} on each device."
    )
    fix = AdviceFix.PLACE_AS_THE_WEIGHTS.format(spec=_spec(weights))
    return Advice("whole-optimizer-state", message, fix, _source(state.result), wasted)


def _whole_weights(large: Sequence[State], states: Sequence[State]) -> Advice | None:
    """None if splitting them would save too little."""
    state, weights = large[0], large[0].argument
    model = min((each.argument for each in states), key=lambda node: (node.copies, -(node.bytes or 0)))
    tiles = math.prod(model.sharding.tiles)
    wasted = sum((each.argument.bytes or 0) - math.ceil((each.argument.array.bytes or 0) / tiles) for each in large)
    if wasted < max(LEAST_WEIGHTS, LEAST_SHARE_OF_STATE * sum(each.argument.bytes or 0 for each in states)):
        return None
    moments = [f"`{each.argument.name}`" for each in large if each.argument in state.reads]
    also = f" as is its optimizer state ({first_few(moments, 2)})," if moments else ""
    message = f"`{weights.name}` is {weights.type},{also} while `{model.name}` is {model.type}."
    if more := len(large) - len(moments) - 1:
        message += f" The same holds for {plural(more, 'more array')}."
    message += f" Split as finely, they would take {format_bytes(wasted)} less on each device."
    fix = AdviceFix.SPLIT_THE_WEIGHTS.format(axes=_axes(model, model.pieces.keys() - weights.pieces.keys()))
    return Advice("whole-weights", message, fix, _source(state.result), wasted)


def _sharding_changes(states: Sequence[State], unused: set[Node]) -> Advice:
    state, names = _largest(states)
    message = (
        f"{names} goes in as {state.argument.type} and comes out as {state.returned.type}. Given that result, the "
        "second call compiles again, or is refused if in_shardings is set."
    )
    if state.argument in unused:
        message += " It is donated, but the result cannot take its place."
    return Advice("sharding-changes", message, _one_sharding(state.argument, state.returned), _source(state.result))


def _one_sharding(argument: Node, returned: Node) -> str:
    """The fix for state whose sharding changes. The finer of the two is the one to keep."""
    if math.prod(returned.sharding.tiles) > math.prod(argument.sharding.tiles):
        return AdviceFix.PLACE_AS_IT_RETURNS.format(spec=_spec(returned))
    return AdviceFix.RETURN_AS_IT_CAME.format(spec=_spec(argument))


def _unused_donation(arrays: Intermediates, group: Sequence[UnusedDonation]) -> Advice:
    argument, cause, number = max(group, key=lambda each: each.argument.bytes or 0)
    names, wasted = _and_more(argument.name, len(group)), sum(each.argument.bytes or 0 for each in group)
    if number is None:
        message = (
            f"{names} is donated, but that saves nothing. Only a result of the same size on each device can take "
            f"an argument's place, and none is left for {argument.type}."
        )
        return Advice("unused-donation", message, "", None)
    returned = arrays.returned[number]
    message = (
        f"{names} is donated, but no result can take its place: it goes in as {argument.type} and comes out as "
        f"{returned.type}, with another {cause}. So each device holds the old, {format_bytes(wasted)}, beside the new."
    )
    fixes = {
        "dtype": AdviceFix.KEEP_THE_DTYPE.format(dtype=argument.dtype),
        "sharding": _one_sharding(argument, returned),
        "shape": AdviceFix.KEEP_THE_SHAPE.value if returned.size > argument.size else "",
    }
    return Advice("unused-donation", message, fixes[cause], _source(returned), wasted)


def _unread_donation(pairs: Sequence[tuple[str, Node]]) -> Advice:
    name, result = max(pairs, key=lambda pair: pair[1].bytes or 0)
    wasted = sum(result.bytes or 0 for _, result in pairs)
    message = (
        f"{_and_more(name, len(pairs))} is donated, but the function never reads it, so JAX leaves it out of the "
        f"call. It stays in memory, and the results take {format_bytes(wasted)} of their own on each device."
    )
    return Advice("unused-donation", message, AdviceFix.KEEP_UNUSED.value, _source(result), wasted)


def _not_donated(states: Sequence[State]) -> Advice:
    state, names = _largest(states)
    wasted = sum(each.argument.bytes or 0 for each in states)
    roots = list(dict.fromkeys(step_state.root_of(each.argument.name) for each in states))
    if all(root.isidentifier() for root in roots):
        how = f"donate_argnames={tuple(roots)!r}"
    else:
        how = f"donate_argnums for the arguments that hold {first_few(roots, 4)}"
    message = (
        f"{names} goes in and comes out updated, but is not donated. So each device holds the old and the new: "
        f"{format_bytes(wasted)} more than it needs."
    )
    return Advice("not-donated", message, AdviceFix.DONATE.format(how=how), _source(state.result), wasted)
