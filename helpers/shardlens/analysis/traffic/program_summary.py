"""From the graph to the program that a report shows."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

from shardlens.analysis.graph.calls import CallGraph
from shardlens.analysis.graph.flops import flops
from shardlens.analysis.graph.kernel_work import kernel_name
from shardlens.analysis.traffic.attribution.blame import Blame, LoweredSteps
from shardlens.analysis.traffic.attribution.neighbours import blame_by_neighbours, written_call
from shardlens.analysis.traffic.attribution.tags import Tags
from shardlens.analysis.traffic.flat_buffers import pieces_of
from shardlens.analysis.traffic.payload import Payload, payloads
from shardlens.analysis.traffic.slice_levels import join_levels
from shardlens.analysis.traffic.transfers import Transfer, total_bytes, transfers
from shardlens.model.errors import ShardlensError, ShardlensWarning
from shardlens.model.hlo.graph import Graph, Graphs, Instruction
from shardlens.model.hlo.shapes import Array, leaves, parse_shape
from shardlens.model.report.cause import Cause
from shardlens.model.report.program import Collective, Operand, ProgramSummary, summary_of

_MOST_PROBLEMS = 3
_Carried = Sequence[tuple[Array | None, Payload]]


class Analysis:
    """A compiled program, and what has been worked out about it. Warns of whatever may make its list short."""

    def __init__(self, graphs: Graphs) -> None:
        self._graphs = graphs
        self.graph = graph = graphs.optimized
        self.calls = CallGraph(graph)
        self.transfers = list(transfers(self.calls))
        """One for each of the program's collectives."""
        if graph.cut_off and not self.transfers:
            raise ShardlensError(f"{graph.problems[0]} No collective comes before that. Give the whole module.")
        firsts: dict[tuple, Transfer] = {}
        for transfer in self.transfers:
            firsts.setdefault(_key(transfer), transfer)
        carried = {key: self._carried(transfer) for key, transfer in firsts.items()}
        self.payloads = [[payload for _, payload in carried[_key(transfer)]] for transfer in self.transfers]
        """The arrays of each of the program's collectives."""
        self.distinct_payloads = list(dict.fromkeys(chain.from_iterable(self.payloads)))
        if graph.domains:
            join_levels(self.distinct_payloads, self._is_one)
        described: dict[tuple, Collective] = {}
        collectives = []
        for transfer in self.transfers:
            site, key = transfer.site, _key(transfer)
            if key in described:
                described[key] = replace(described[key], count=site.count, loops=site.loops, branch=site.branch)
            else:
                described[key] = self._collective(transfer, carried[key])
            collectives.append(described[key])
        problems = [*graph.problems, *chain.from_iterable(map(Transfer.problems, firsts.values()))]
        notes = [*_warn(problems), *dict.fromkeys(chain.from_iterable(map(Transfer.notes, firsts.values())))]
        if not graph.entry and not graph.cut_off:
            notes.append("This is a fragment: counts are for one run of it, and the rest of the program may send more.")
        if graph.assumes_order:
            notes.append(
                "The text does not say how the mesh lies on its TPU slices. Here, positions count through the first "
                "slice's devices in the order of their ids, then through the second's, and so on."
            )
        if not graph.partitioned:
            notes.append("This module is not partitioned yet: the compiler will add the collectives that it needs.")
        if kernels := _kernels(graph):
            notes.append(kernel_note(kernels))
        self.program = ProgramSummary(
            graph.name or "fragment",
            "hlo",
            tuple(collectives),
            devices=graph.devices,
            meshes=graph.meshes,
            partitioned=graph.partitioned,
            incomplete=bool(problems),
            platform=graph.platform,
            input_bytes=_input_bytes(graph),
            kernels=kernels,
            notes=tuple(notes),
            domains=graph.domains,
        )

    @property
    def is_whole(self) -> bool:
        """Whether it is all of what one device runs."""
        return bool(self.graph.entry and self.graph.partitioned and not self.program.incomplete)

    @cached_property
    def flops(self) -> int | None:
        """Of matmuls and convolutions, on one device over one call, loop iterations multiplied in."""
        return flops(self.calls) if self.is_whole else None

    @cached_property
    def propagated(self) -> Graph | None:
        return self._graphs.propagated() if self._graphs.propagated else None

    @cached_property
    def partitioned(self) -> Graph | None:
        return self._graphs.partitioned() if self._graphs.partitioned else None

    @cached_property
    def _tags(self) -> Tags | None:
        return Tags(self.partitioned, self.propagated) if self.partitioned and self.propagated else None

    @cached_property
    def _lowered_steps(self) -> LoweredSteps:
        return LoweredSteps(self.propagated or self.graph)

    def as_partitioned(self, payload: Payload) -> Instruction | None:
        """The collective that the partitioner made for an array. It takes tags to tell."""
        step = self._tags.steps.find(payload) if self._tags else None
        return step.instruction if step else None

    def _is_one(self, levels: Sequence[Payload]) -> bool:
        """Whether the partitioner made one collective for them all."""
        if self._tags:
            return self._tags.steps.find_whole(levels) is not None
        # A small sum keeps its name when it is split, but it is an all-reduce at both levels.
        return not any(map(written_call, levels)) or [level.kind for level in levels] == ["all-reduce"] * 2

    def _carried(self, transfer: Transfer) -> _Carried:
        plain = zip(transfer.input_shapes, payloads(self.calls, transfer), strict=True)
        return pieces_of(self.calls, transfer) or list(plain)

    def _collective(self, transfer: Transfer, carried: _Carried) -> Collective:
        site, operands = transfer.site, tuple(self._operand(shape, payload) for shape, payload in carried)
        main, backward = summary_of(operands)
        return Collective(
            transfer.kind,
            transfer.groups,
            total_bytes(transfer.input_shapes),
            total_bytes(transfer.output_shapes),
            site.count,
            source=main.source if main else None,
            backward=backward,
            operands=operands,
            result_types=tuple(shape.type if shape else "unknown" for shape in transfer.output_shapes),
            loops=site.loops,
            branch=site.branch,
            name=site.instruction.name,
            text_line=site.instruction.line,
            scope=main.scope if main else "",
            stack=main.stack if main else (),
        )

    def _operand(self, shape: Array | None, sent: Payload) -> Operand:
        # Of one that is split between slices, a sum is known by what made its terms, and a gather by what needs it.
        levels = sent.levels or (sent,)
        payload = levels[0] if levels[0].sums else levels[-1]
        tagged = self._tags.blame(payload) if self._tags else None
        blame = Blame("surplus", summed) if (summed := payload.evens_out) else tagged or blame_by_neighbours(payload)
        kind, origin, exact, primitive, recut = blame
        sent.blamed = origin
        # The compiler may have widened it since it was partitioned.
        element = (self.as_partitioned(payload) or payload.instruction).shape.lstrip("(").partition("[")[0]
        kind = self._lowered_steps.kind_of(payload, blame, element) or kind
        if primitive is None:
            primitive = origin.function if kind in ("along", "totals") else origin.primitive
        if recut is None:
            # Only these reasons depend on it, and to follow an array takes time.
            asks = (kind == "reshard" and payload.gathers) or (origin.gradient and payload.sums)
            recut = asks and _ends_cut(payload)
        if sent.gathers and payload.sums:
            kind = "shared out"
        cause = Cause(kind, primitive, origin.gradient, exact, tagged is not None, recut)
        backward = False if origin.backward is None and self.graph.forward_only else origin.backward
        type_, size = (shape.type, shape.bytes) if shape else ("unknown", None)
        return Operand(type_, size, origin.source, backward, origin.scope, origin.stack, cause)


def kernel_note(kernels: Sequence[str]) -> str:
    return f"A custom kernel ({', '.join(kernels)}) moves data on its own, which this report cannot count."


def _key(transfer: Transfer) -> tuple:
    """The same for the calls of one collective that differ only in how often they run."""
    return transfer.site.instruction, transfer.site.callers[-1:], len(transfer.site.loops)


def _ends_cut(payload: Payload) -> bool:
    """Whether each device is left with only a shard."""
    if payload.levels and payload.levels[-1].gathers:
        return payload.levels[-1].usage.cut == "shard"
    if payload.kind == "reduce-scatter":
        return True
    return (payload.gathers or payload.may_be_cut) and payload.usage.cut == "shard"


def _input_bytes(graph: Graph) -> int | None:
    if not graph.entry or not graph.entry.closed:
        return None
    return total_bytes([leaf for i in graph.parameters for leaf in leaves(parse_shape(i.shape))])


def _kernels(graph: Graph) -> tuple[str, ...]:
    """The custom calls that may move data between devices."""

    def communicates(call: Instruction) -> bool:
        target = call.word("custom_call_target") or ""
        if target == "tpu_custom_call":
            return bool(re.search(r'has_communication\\?":\s*true', call.attributes))
        if "uses_xla_collective_metadata = false" in call.attributes:  # Mosaic GPU has this way, and NVSHMEM.
            return "nvshmem" in call.attributes
        return bool(re.search("mosaic_gpu|nvshmem|nccl|mpi_", target))

    calls = (i for computation in graph.computations for i in computation.steps if i.opcode == "custom-call")
    return tuple(dict.fromkeys(kernel_name(call) for call in calls if communicates(call)))


def _warn(problems: list[str]) -> list[str]:
    if not problems:
        return []
    told = list(dict.fromkeys(problems))
    if len(told) > _MOST_PROBLEMS:
        told[_MOST_PROBLEMS:] = [f"There are {len(told) - _MOST_PROBLEMS:,} more such faults."]
    message = " ".join([*told, "The report may be incomplete; read the text as XLA wrote it."])
    warnings.warn(message, ShardlensWarning, stacklevel=5)
    return [message]
