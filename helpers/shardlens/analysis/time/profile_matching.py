"""Join a trace's events to a program's collectives."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from shardlens.analysis.graph.calls import CallGraph
from shardlens.analysis.time.schedule import awaiter, issuer
from shardlens.analysis.traffic.program_summary import Analysis
from shardlens.analysis.traffic.transfers import done_of
from shardlens.model.hlo.graph import Instruction
from shardlens.model.hlo.shapes import leaves, parse_shape
from shardlens.model.report.profile import CollectiveTime, MeasuredTimes, Recorded, TracedKernel
from shardlens.model.report.program import ProgramSummary
from shardlens.model.units import plural

_BY_NAME_ALONE = (
    "The trace does not hold the program itself, so only names were compared. A trace of the same function with other "
    "shapes would pass too."
)
_CUT = (
    "The trace begins or ends in the middle of a call, so the times for a whole call are too low. Use "
    "jax.block_until_ready just before the trace, and as the last thing in it."
)
_ON_CPU = "CPU devices share one processor and have no links, so these times say nothing about a chip's."
_ON_GPU = "On a GPU a collective's time is that of its kernel, also where other work runs beside it."
_IN_GRAPHS = (
    "Some kernels ran in CUDA graphs, which hide their instructions from the trace. To time them, run with "
    "XLA_FLAGS=--xla_gpu_enable_command_buffer= (an empty value)."
)
_GRAPH = "command_buffer"


def _instructions(analysis: Analysis) -> dict[Instruction, Instruction]:
    """All that run, in the schedule's order, each with the entry's instruction that holds it."""
    found: dict[Instruction, Instruction] = {}
    for step in (step for root in analysis.calls.roots for step in root.instructions):
        pending = [step]
        while pending:
            if (instruction := pending.pop()) not in found:
                found[instruction] = step
                pending += (inner for callee in instruction.callees for inner in callee.instructions)
    return found


def _fingerprint(analysis: Analysis) -> tuple:
    """What a program does, whatever its instructions are called."""
    arrays = Counter(
        (i.opcode, *(leaf and (leaf.element, leaf.dims) for leaf in leaves(parse_shape(i.shape))))
        for i in _instructions(analysis)
    )
    return arrays, [(c.kind, c.groups, c.operand_bytes, c.count) for c in analysis.program.collectives]


def is_same(own: Analysis, traced: Analysis) -> bool:
    return _fingerprint(own) == _fingerprint(traced)


def has_the_names(own: Analysis, recorded: Recorded) -> bool:
    """Whether the events are all of this program's instructions, and include each collective that must run."""
    ran = {name for name in recorded.events if not name.startswith(_GRAPH)}
    due = [{issuer(t).name, t.site.instruction.name} for t in own.transfers if t.site.count and not t.site.branch]
    all_ran = len(ran) < len(recorded.events) or all(names & ran for names in due)
    return all_ran and ran <= {instruction.name for instruction in _instructions(own)}


def join(program: ProgramSummary, traced: Analysis, recorded: Recorded) -> MeasuredTimes:
    """Give each of the program's collectives its measured time.

    `traced` is the same program under the names that it has in the trace, where their numbers may differ.
    """
    steps: dict[str, Instruction] = {}
    for inner, step in _instructions(traced).items() if recorded.kernels else ():
        steps.setdefault(inner.name, step)
    for device, kernels in recorded.kernels.items():
        for number, call in enumerate(_gpu_calls(kernels, steps, traced.calls)):
            recorded.extend_call(device, number, min(k.start for k in call), max(k.end for k in call))
    samples = len(recorded.calls)
    runs: Counter[Instruction] = Counter()  # Several calls may lead to one instruction.
    for transfer in traced.transfers:
        runs[issuer(transfer)] += transfer.site.count or 1
    times = []
    for collective, transfer in zip(program.collectives, traced.transfers, strict=True):
        start = issuer(transfer)
        end = done_of(start, traced.calls.flow) if start.opcode.endswith("-start") else awaiter(transfer)
        share = (transfer.site.count or 1) / runs[start] / samples
        if recorded.kernels and transfer.site.instruction.name in recorded.events:
            start = transfer.site.instruction  # A GPU may name the collective, and not the operation that wraps it.
        seconds = sum(recorded.seconds.get(part.name, 0) for part in (start, end) if part)
        events = recorded.events[start.name]
        times.append(CollectiveTime(collective, seconds * share if events else None, events * share))
    notes = []
    if any(t.count < 0.999 * (t.collective.count or 0) for t in times if not t.collective.branch):
        notes.append(_IN_GRAPHS if any(name.startswith(_GRAPH) for name in recorded.events) else _CUT)
    if recorded.kernels and times:
        notes.append(_ON_GPU)
    if recorded.on_cpu:
        notes.append(_ON_CPU)
    if recorded.hlo is None:
        notes.append(_BY_NAME_ALONE)
    devices = len({device for device, _ in recorded.calls})
    if devices < (program.devices or 0):
        notes.append(
            f"The program runs on {plural(program.devices or 0, 'device')}, and the trace has events of {devices:,}."
        )
    seconds = sum(end - start for start, end in recorded.calls.values()) / samples
    return MeasuredTimes(program.name, seconds, tuple(times), round(samples / devices), devices, tuple(notes))


def _gpu_calls(
    kernels: Sequence[TracedKernel], steps: dict[str, Instruction], calls: CallGraph
) -> Iterator[list[TracedKernel]]:
    """Divide one GPU's kernels into calls. `steps` has the entry's instruction that holds each name.

    The trace does not say where a call ends. But kernels are launched in the order of the schedule, so the next call
    begins where that order starts again.
    """
    kernels = sorted(kernels, key=lambda kernel: (kernel.launch or 0, kernel.start))
    names = dict.fromkeys(kernel.instruction for kernel in kernels)
    held_by = {name: steps[name].name if name in steps else name for name in names}
    # A CUDA graph may have a name that is in no schedule. Then the order is that of the first call.
    schedule = [step.name for step in steps.values()] if names.keys() <= steps.keys() else list(held_by.values())
    places = {name: place for place, name in enumerate(dict.fromkeys(schedule))}
    if len(set(held_by.values())) == 1:  # The program is one instruction or one loop, so count how often it repeats.
        repeats = math.gcd(*Counter((kernel.instruction, kernel.name) for kernel in kernels).values())
        step = steps.get(kernels[0].instruction)
        each = (calls.trips(step) or repeats) if step and step.opcode == "while" else 1
        length = len(kernels) // max(repeats // each, 1)
        yield from (kernels[start : start + length] for start in range(0, len(kernels), length))
        return
    call: list[TracedKernel] = []
    on_stream: dict[str, int] = {}
    busy_until = 0.0
    for kernel in kernels:
        place = places[held_by[kernel.instruction]]
        # Streams run side by side, so a kernel is held to another stream's order only after all have ended.
        reached = max(on_stream.values(), default=0) if kernel.start >= busy_until else on_stream.get(kernel.stream, 0)
        if place < reached and (kernel.launch is None or kernel.launch != call[-1].launch):
            yield call
            call, on_stream = [], {}
        call.append(kernel)
        on_stream[kernel.stream], busy_until = place, max(busy_until, kernel.end)
    yield call
