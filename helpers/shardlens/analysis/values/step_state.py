"""A step's state: the arguments that it returns updated for its next call, and what comes of donating them."""

import re
from collections import Counter, defaultdict
from typing import Literal, NamedTuple

from shardlens.analysis.graph.dataflow import reachable
from shardlens.analysis.values.intermediates import BRANCHES, CARRY, ENTER, LEAVE, Intermediates, Node
from shardlens.model.hlo.graph import Graph
from shardlens.model.hlo.operations import ELEMENTWISE, REARRANGING, SUMS, UPDATES, of_opcode
from shardlens.model.report.values import Donations

_KEEPS_ELEMENTS = ELEMENTWISE | REARRANGING | {CARRY, BRANCHES, ENTER, LEAVE, *SUMS, "all-gather", "dynamic-slice"}
_STEP = re.compile(r"step|update|train", re.IGNORECASE)
_STATE = re.compile(r"(?<!hidden_)state|cache|carry|param|weight", re.IGNORECASE)
_GRADIENT = re.compile(r"(?:g|grads?|gradients?|updates?)\b")
_DONOR = re.compile(r"(?:\{(\d*)\}: )?\((\d+), \{(\d*)\}")
"""A header has `buffer_donor={ (0, {}) }`, or with the result `input_output_alias={ {1}: (0, {}, may-alias) }`."""
_FARTHEST = 400
"""An optimizer's update of one array has a few dozen steps. The limit keeps the search linear."""


class State(NamedTuple):
    argument: Node
    result: Node
    returned: Node
    """The result, as the caller gets it."""
    reads: tuple[Node, ...]
    """The other arguments that go into it element by element."""
    donated: bool
    placed: bool
    """Whether the caller chose the argument's sharding, and not the compiler."""
    pinned: bool
    """The same for the result's."""

    @property
    def changes_sharding(self) -> bool:
        return self.returned.sharding != self.argument.sharding


class UnusedDonation(NamedTuple):
    argument: Node
    cause: Literal["dtype", "shape", "sharding", "no result"]
    result: int | None = None
    """The number of the result that is its new value."""


def find_state(arrays: Intermediates, donated: set[int]) -> list[State]:
    """Find the arguments that the step returns updated.

    A residual block also returns its argument plus something, so it takes another sign to call that state.
    """
    types = {node.array.type for node in arrays.arguments}
    steps, candidates = {}, {}
    for number, result in enumerate(arrays.results):
        if (type_ := result.array.type) in types and not _is_gradient(result):
            steps[number] = _made_from(result)
            candidates[number] = [n for n in steps[number] if n.opcode == "parameter" and n.array.type == type_]
    uses = Counter(argument for arguments in candidates.values() for argument in arguments)
    places = {argument: place for place, argument in enumerate(arrays.arguments)}
    open_in = _flags(arrays.graph, "propagation_to_parameters", len(arrays.arguments))
    open_out = _flags(arrays.graph, "propagation_to_output", len(arrays.results))
    is_step = bool(_STEP.search(arrays.graph.name))
    sure, likely, taken = [], [], set()
    for number, arguments in sorted(candidates.items(), key=lambda item: len(item[1])):
        distances, free = steps[number], [each for each in arguments if each not in taken]
        if not free:
            continue
        argument = min(free, key=lambda n: (bool(_GRADIENT.match(n.name)), uses[n], distances[n], places[n]))
        taken.add(argument)
        place, reads = places[argument], tuple(each for each in arguments if each is not argument)
        result, returned = arrays.results[number], arrays.returned[number]
        state = State(argument, result, returned, reads, place in donated, not open_in[place], not open_out[number])
        changed = any(step.opcode not in ("copy", "parameter") for step in distances)
        signs = (step.opcode in UPDATES or step.origin.backward for step in distances)
        named = _STATE.search(argument.name) or any(_GRADIENT.match(each.name) for each in reads)
        if changed and (is_step or state.donated or named or any(signs)):
            sure.append(state)
        else:
            likely.append(state)
    # What is returned unchanged, or with no sign of its own, is state if it is a part of the same argument as state.
    roots = {root_of(state.argument.name) for state in sure}
    found = sure + [state for state in likely if root_of(state.argument.name) in roots]
    return sorted(found, key=lambda state: places[state.argument])


def root_of(name: str) -> str:
    """The function's parameter that holds this leaf: "params" for "params['w']"."""
    match = re.match(r"(?:flat_)?args\[\d+\]|argument \d+|\w+", name)
    return match[0] if match else name


def whole_beside_split(arrays: Intermediates, states: list[State]) -> dict[State, Node]:
    """Optimizer state, each with the weights that it updates, where those are split into more pieces than it is."""
    by_argument = {state.argument: state for state in states}
    pairs: dict[State, Node] = {}
    for weights in states:
        for each in weights.reads:
            if each in by_argument and (each.bytes or 0) > (weights.argument.bytes or 0):
                pairs.setdefault(by_argument[each], weights.argument)
    # Whole weights beside split optimizer state are ZeRO's design, so tell them apart: the model reads weights.
    model = (node for node in arrays.nodes if of_opcode(node.opcode).role in ("matmul", "lookup"))
    read = set(reachable(model, lambda node: node.inputs)) if pairs else ()
    return {state: weights for state, weights in pairs.items() if state.argument not in read}


def whole_in_split_model(states: list[State]) -> list[State]:
    """State that is less split than the rest, and larger than any shard of that; the weights before their moments.

    Good layouts leave small weights whole, such as a norm's, or the dense layers beside split experts.
    """
    copies = {state.argument: state.argument.copies or 1 for state in states}
    fewest = min(copies.values(), default=1)
    largest = max((argument.bytes or 0 for argument in copies if copies[argument] == fewest), default=0)
    whole = [
        state
        for state in states
        if state.placed
        and copies[state.argument] > fewest
        and (state.argument.bytes or 0) > largest
        and all(copies.get(each) != fewest for each in state.reads)  # Split moments are ZeRO's design.
    ]
    return sorted(whole, key=lambda state: (-(state.argument.bytes or 0), -len(state.reads)))


def donated_places(graph: Graph) -> set[int]:
    return {int(element or number) for _, number, element in _DONOR.findall(graph.header or "")}


def unused_donations(arrays: Intermediates, compiled: Graph, donated: set[int]) -> list[UnusedDonation]:
    """Find the donated arguments whose memory no result takes, and why."""
    unused = [arrays.arguments[place] for place in sorted(donated - _aliases(compiled).keys())]
    new_values: dict[Node, list[tuple[bool, int, int]]] = defaultdict(list)
    for number, result in enumerate(arrays.results if unused else ()):
        for node, distance in _made_from(result, also_through=("concatenate", "pad", "slice")).items():
            if node.opcode == "parameter" and len(node.array.dims) == len(result.array.dims):
                new_values[node].append((node.array.dims != result.array.dims, distance, number))

    def why(argument: Node) -> UnusedDonation:
        of_its_type = (n for n, result in enumerate(arrays.results) if result.array.type == argument.array.type)
        for number in [min(new_values[argument])[-1]] if new_values[argument] else of_its_type:
            returned = arrays.returned[number]
            if returned.array.dims != argument.array.dims:
                return UnusedDonation(argument, "shape", number)
            if returned.array.element != argument.array.element:
                return UnusedDonation(argument, "dtype", number)
            if returned.sharding != argument.sharding:
                return UnusedDonation(argument, "sharding", number)
        return UnusedDonation(argument, "no result")

    return [why(argument) for argument in unused]


def unread_donations(arrays: Intermediates, compiled: Graph, donations: Donations) -> list[tuple[str, Node]]:
    """Name the donated arguments that JAX left out, each with a result that could have taken its place."""
    taken, free = set(_aliases(compiled).values()), defaultdict(list)
    for number, result in enumerate(arrays.results):
        if number not in taken:
            free[result.array.type].append(result)
    return [(name, free[type_].pop(0)) for name, type_ in donations.unread if free[type_]]


def _aliases(compiled: Graph) -> dict[int, int]:
    """For each argument whose place a result takes, that result."""
    matches = _DONOR.finditer(compiled.header or "")
    return {int(match[3] or match[2]): int(match[1] or 0) for match in matches if match[1] is not None}


def _flags(graph: Graph, key: str, count: int) -> list[bool]:
    """A list in the module's header, in which one entry may stand for all."""
    words = (graph.header or "").partition(f"{key}={{")[2].partition("}")[0].split(",")
    return ["true" in each for each in (words if len(words) == count else words[:1] * count)]


def _is_gradient(result: Node) -> bool:
    while result.opcode in ("copy", LEAVE) and not result.origin.backward:
        result = result.inputs[0]
    return bool(result.origin.backward)


def _made_from(result: Node, also_through: tuple[str, ...] = ()) -> dict[Node, int]:
    """The arrays that go into it element by element, each with the number of operations between."""
    distances, steps = {result: 0}, [result]
    for node in steps:
        if len(steps) > _FARTHEST:
            break
        if node.opcode in UPDATES:
            inputs = node.inputs[:1]
        elif node.opcode in _KEEPS_ELEMENTS or node.opcode in also_through:
            inputs = node.inputs
        else:
            continue
        for each in inputs:
            if each not in distances and (each.array.dims or not node.array.dims):
                distances[each] = distances[node] + 1
                steps.append(each)
    return distances
