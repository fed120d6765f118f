"""The estimated time of a whole program: its collectives, its operations, and how they overlap."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from shardlens.analysis.graph import kernel_work
from shardlens.analysis.graph.dataflow import HloValue
from shardlens.analysis.memory.provenance import BufferProducer, Provenance
from shardlens.analysis.time.communication import routed_costs
from shardlens.analysis.time.links import Route
from shardlens.analysis.time.mesh_notes import mesh_notes
from shardlens.analysis.time.operation_time import Timer
from shardlens.analysis.time.schedule import Played, Player, Send
from shardlens.analysis.traffic.program_summary import Analysis
from shardlens.model.hlo.graph import Instruction
from shardlens.model.report.cost import CostEstimate, Schedule, Work
from shardlens.model.report.program import ProgramSummary
from shardlens.model.report.sites import any_layer, callers_of, common_scope
from shardlens.model.topology import Topology


def estimate(program: ProgramSummary, analysis: Analysis | None, topology: Topology) -> CostEstimate:
    """Estimate the time of one call. Without a whole graph in `analysis`, only the collectives have a time."""
    routed = list(routed_costs(program, topology))
    steps = [i for computation in analysis.graph.computations for i in computation.steps] if analysis else []
    notes = _notes(program, steps, topology) + mesh_notes(program, topology)
    kernels = tuple(dict.fromkeys(kernel_work.kernel_name(i) for i in steps if kernel_work.has_unknown_work(i)))
    cost = CostEstimate(topology, tuple(each for each, _ in routed), None, notes, unknown_kernels=kernels)
    return _scheduled(cost, analysis, [route for _, route in routed]) if analysis and analysis.is_whole else cost


def _scheduled(cost: CostEstimate, analysis: Analysis, routes: Sequence[Route]) -> CostEstimate:
    """`cost` with what only the schedule can tell. It is played twice: at peak rates, and at those that chips reach."""

    def play(timer: Timer, seconds: Iterable[float | None]) -> tuple[Played, bool]:
        timed = zip(analysis.transfers, seconds, routes, strict=True)
        player = Player(timer, [Send(i, each, time or 0, route.links) for i, (each, time, route) in enumerate(timed)])
        assert analysis.graph.entry
        return player.play(analysis.graph.entry), player.endless

    topology, at_peak = cost.topology, Timer(analysis.calls, cost.topology)
    cost = replace(cost, compute=at_peak.matmuls())
    ideal, endless = play(at_peak, (c.seconds for c in cost.collectives))
    if endless:
        return replace(cost, notes=(*cost.notes, "A loop's number of iterations is unknown until it runs."))
    if at_peak.hbm.unknown:
        return replace(cost, notes=(*cost.notes, "The size of an array is unknown."))
    cost = replace(cost, memory=ideal.memory, host=max(ideal.to_host, ideal.from_host))
    if cost.compute is None or cost.communication is None:
        return cost
    timer = Timer(analysis.calls, topology, topology.chip.reached, like=at_peak)
    expected, _ = play(timer, (c.expected for c in cost.collectives))
    exposed, waiting = _waits(ideal, analysis), _waits(expected, analysis)
    waits = zip(cost.collectives, exposed, waiting, strict=True)
    return replace(
        cost,
        collectives=tuple(replace(c, exposed=least, waiting=likely) for c, least, likely in waits),
        exposed=min(sum(exposed), cost.communication),
        waiting=sum(waiting),
        links=ideal.linked,
        recomputed=at_peak.matmuls(only_repeated=True) or 0,
        operations=_added_up(list(_work(expected, ideal, analysis))),
        ideal=ideal.seconds,
        schedule=Schedule(expected.seconds, tuple(expected.spans)),
    )


def _waits(played: Played, analysis: Analysis) -> list[float]:
    """How long the chip waits for each collective. Several calls may lead to one instruction, and share its wait."""
    sites = [transfer.site for transfer in analysis.transfers]
    runs: Counter[Instruction] = Counter()
    for site in sites:
        runs[site.instruction] += site.count or 0
    return [played.waits[s.instruction] * s.count / runs[s.instruction] if s.count else 0.0 for s in sites]


def _work(expected: Played, ideal: Played, analysis: Analysis) -> Iterator[Work]:
    """What each instruction takes, with its whole stack as `callers`.

    A copy that the compiler adds has the line that makes its array, or that reads it.
    """
    graph, provenance = analysis.graph, Provenance(analysis.graph, analysis.calls.flow)
    seconds, at_peak = ({i: time for (i, _), time in played.work.items()} for played in (expected, ideal))
    for instruction, bound in dict([*ideal.work, *expected.work]).items():
        origin = graph.origin(instruction)
        maker = BufferProducer(origin, origin.function, "")
        if not (origin.source and origin.is_operation) or instruction.opcode == "copy":
            maker = provenance.maker(HloValue(instruction))
        operation = maker.operation
        if instruction.opcode in ("copy", "copy-start", "slice-start") or (maker.argument and not operation):
            operation = "copy"
        elif kernel_work.is_flash_attention(instruction):  # JAX names it after the way that it is sharded.
            operation = "dot_product_attention"
        elif bound == "compute" and operation == "transpose":  # Folded into a matmul, which took its metadata.
            operation = "dot_general"
        place = maker.reader or maker.origin
        likely, least = seconds.get(instruction, 0.0), at_peak.get(instruction, 0.0)
        yield Work(likely, bound, operation, place.source, place.scope, maker.argument, least, place.stack)


def _added_up(work: Sequence[Work]) -> tuple[Work, ...]:
    """Like layers are added up, and the uses of one line are told apart by their callers and scopes."""
    alike: dict[tuple, list[Work]] = defaultdict(list)
    for each, callers in zip(work, callers_of(each.callers for each in work), strict=True):
        key = callers, each.bound, each.operation, each.source, any_layer(each.scope), any_layer(each.argument)
        alike[key].append(each)
    found = []
    for (callers, *_), items in alike.items():
        seconds, ideal = sum(each.seconds for each in items), sum(each.ideal for each in items)
        scope = common_scope({each.scope for each in items})
        found.append(replace(items[0], seconds=seconds, ideal=ideal, scope=scope, callers=callers))
    return tuple(sorted(found, key=lambda each: -each.seconds))


def _notes(program: ProgramSummary, steps: Sequence[Instruction], topology: Topology) -> tuple[str, ...]:
    notes = []
    platform = "gpu" if topology.is_gpu else "tpu"
    if program.platform != platform:
        compiler = f"{platform.upper()} compiler"
        notes.append(f"These collectives, and their overlap, were not chosen by the {compiler}, which may differ.")
    elif program.approximate:
        notes.append("The program is approximate too: the stand-in chose its collectives, fusions and overlap.")
    if not program.partitioned:
        notes.append("The module is not partitioned yet, so the compiler may add collectives.")
    if any(c.branch for c in program.collectives):
        notes.append("Communication counts every branch of a conditional, and the step only the slowest.")
    if any(c.kind == "ragged-all-to-all" for c in program.collectives):
        notes.append("A ragged all-to-all is timed with even loads that fill the smaller of its two buffers.")
    ragged_fusions = (i for i in steps if i.opcode == "fusion" and '"is_ragged_dot":true' in i.attributes)
    if any(map(kernel_work.is_ragged_kernel, steps)) or any(ragged_fusions):
        notes.append("A ragged matmul is taken to read the weights of every group, and to use each row once.")
    if any(kernel_work.is_flash_attention(i) and kernel_work.has_varying_lengths(i) for i in steps):
        notes.append("Attention over padded, packed or paged sequences is timed as if each were of the full length.")
    if program.kernels:
        notes.append("What custom kernels send is not counted.")
    return tuple(notes)
