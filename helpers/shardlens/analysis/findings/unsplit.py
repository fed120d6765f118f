"""Rules about work that the compiler does not keep on the shards, though each device could do its own part."""

from itertools import islice

from shardlens.analysis.findings.fixes import Fix
from shardlens.analysis.findings.parts import Part, Waste
from shardlens.analysis.graph.dataflow import Dataflow, HloValue, reachable
from shardlens.analysis.traffic.attribution.reasons import the_devices
from shardlens.analysis.traffic.program_summary import Analysis
from shardlens.model.hlo.graph import Instruction
from shardlens.model.hlo.operations import ELEMENTWISE, REARRANGING, SUMS, of_primitive
from shardlens.model.hlo.shapes import size

_MOST_STEPS = 512
_MOST_HOPS = 32
_KEEPS_INDICES = ELEMENTWISE | REARRANGING | {"broadcast", "slice", "dynamic-slice", "concatenate", "pad"}


def threefry_bits(part: Part) -> Waste | None:
    if part.cause.kind != "threefry":
        return None
    story = (
        f"The random bits{part.on} are drawn with jax_threefry_partitionable off, so the devices over {part.axes} "
        "cannot each make their own shard of them."
    )
    return Waste(1, story, Fix.PARTITIONABLE_THREEFRY)


def first_key(part: Part) -> Waste | None:
    if part.cause.kind != "first key":
        return None
    story = (
        f"Under vmap, the rbg generator{part.on} makes the bits of all examples in one draw, from the first key "
        f"alone. {the_devices(part.axes)} must all wait for that key."
    )
    return Waste(1, story, Fix.DRAW_PER_SHARD)


def exit_test(part: Part) -> Waste | None:
    """If the loop holds another collective, all devices must run the same iterations, and the test has to stay."""
    loops = part.collective.loops
    if part.cause.kind != "exit test" or not loops or sum(loops[-1] in c.loops for c in part.program.collectives) > 1:
        return None
    story = (
        f"Under vmap, the loop{part.on} runs until the last example is done, on whichever device. So the devices "
        f"over {part.axes} wait for one another in an all-reduce in every iteration."
    )
    return Waste(1, story, Fix.VMAP_PER_SHARD)


def global_sort(part: Part) -> Waste | None:
    kind, cause = part.collective.kind, part.cause
    indexes = cause.kind != "written" and of_primitive(cause.primitive).role in ("lookup", "scatter")
    if not (indexes and kind in (*SUMS, "all-gather") and part.payload.blamed.identity in part.once(_reorderings)):
        return None
    story = (
        f"The indices{part.on} come from a global argsort. Any row may belong on any device over {part.axes}, so "
        "every device gets all rows."
    )
    # An all-to-all sends 1/n of what an all-gather does, and an all-reduce sends twice as much.
    cheaper = (part.collective.group_size or 1) * (2 if kind == "all-reduce" else 1)
    return Waste(1 - 1 / cheaper, story, Fix.ROUTE_PER_SHARD)


def _reorderings(analysis: Analysis) -> set[object]:
    """The identities of the lookups and updates that put an array in the order of an argsort. It takes tags to tell."""
    graph, flow, found = analysis.propagated, Dataflow(), set[object]()
    if graph is None:
        return found
    for sort in (step for computation in graph.computations for step in computation.steps if step.opcode == "sort"):
        if "_shuffle" in graph.origin(sort).path:  # jax.random.permutation is meant to mix all shards.
            continue
        counts = [n for n, operand in enumerate(HloValue(sort).operands()) if n and _only_counts(operand, flow)]
        pending, seen = [HloValue(sort, (n,)) for n in counts], set[Instruction]()
        for indices in islice(pending, _MOST_STEPS):
            for user, number, used, _ in flow.uses(indices):
                if user is None or number < 0 or user in seen:
                    continue
                result, onward = HloValue(user, (), used.calls), user.opcode in _KEEPS_INDICES
                if user.opcode in ("gather", "scatter") and number == 1:
                    source, rows = (0, user) if user.opcode == "gather" else (-1, user.operands[-1])
                    # To pick a few of the best rows is no reordering.
                    if 4 * (size(rows.shape) or 0) >= (size(user.operands[0].shape) or 1):
                        found.add(graph.origin(user).identity)
                    # Row numbers that are looked up or scattered in that order are such indices again.
                    onward = _only_counts(result.operand(source), flow)
                if onward and user.shape.startswith(("s", "u")):
                    seen.add(user)
                    pending.append(result)
    return found - {""}


def _only_counts(value: HloValue, flow: Dataflow) -> bool:
    """Whether it is made of iotas and constants alone."""
    makers = reachable([flow.first_maker(value)], lambda maker: map(flow.first_maker, maker.operands()))
    counting = {*_KEEPS_INDICES, "iota", "constant"}
    return all(steps < _MOST_HOPS and maker.instruction.opcode in counting for steps, maker in enumerate(makers))
