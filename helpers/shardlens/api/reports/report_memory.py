"""`report.memory`: what a program takes on one device, and the error for one that does not fit."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from shardlens.analysis.memory.liveness import occupancy, totals
from shardlens.analysis.memory.memory_advice import MemoryAdviser, recomputed_by_compiler
from shardlens.analysis.traffic.program_summary import Analysis
from shardlens.api.reports.report_values import AdviceList
from shardlens.model.errors import ShardlensError
from shardlens.model.report.memory_use import MemoryUse
from shardlens.model.report.occupancy import LiveArray, Occupancy
from shardlens.model.report.values import Advice
from shardlens.model.source import Source
from shardlens.model.topology import Topology
from shardlens.readers.hlo.buffer_assignment import read_assignment
from shardlens.views.drawing.document import Block, Displayed, Table
from shardlens.views.reports.memory import memory_text
from shardlens.views.reports.report_json import plain

if TYPE_CHECKING:
    from shardlens.runtime.compile.build import Build
    from shardlens.views.drawing.picture import Picture


class Peak(Displayed, tuple[LiveArray, ...]):
    """The arrays that are live at the peak, largest first. Shown with like arrays folded."""

    _code: Mapping[Source, str]

    def _blocks(self) -> Sequence[Block]:
        return [self._table(memory_text.MOST_ROWS)]

    def _table(self, rows: int = memory_text.FEW_ROWS) -> Table:
        return memory_text.peak_table(self, lambda source: self._code.get(source, ""), rows)


class MemoryDetails(NamedTuple):
    """What a `Memory` has beside the compiler's figures."""

    occupancy: Occupancy
    notes: tuple[str, ...] = ()
    code: Mapping[Source, str] = {}
    """The lines of the user's code that may be quoted."""
    name: str = ""


class Memory(Displayed, MemoryUse):
    """Bytes on one device, as the compiler counts them, and the arrays that they hold."""

    _find: Callable[[], MemoryDetails] | None = None
    _advise: Callable[[], AdviceList] | None = None
    _refused = False

    @cached_property
    def _details(self) -> MemoryDetails:
        return self._find() if self._find else MemoryDetails(Occupancy(()))

    @property
    def fits(self) -> bool | None:
        """The compiler keeps a little for itself, so it may refuse a total just under the capacity."""
        return False if self._refused else super().fits

    @cached_property
    def peak(self) -> Peak:
        """The arrays that are live when most memory is in use, largest first."""
        peak = Peak(self._details.occupancy.peak)
        peak._code = self._details.code
        return peak

    @cached_property
    def advice(self) -> AdviceList:
        """What to do about a step that does not fit, or only just. Empty if it has room."""
        return self._advise() if self._advise else AdviceList(())

    @property
    def notes(self) -> tuple[str, ...]:
        """What the total and the peak leave out."""
        return self._details.notes

    def timeline(self) -> "Picture":
        """Draw the memory in use over one call, with the chip's capacity."""
        from shardlens.views.reports.memory.memory_picture import draw_memory

        found, notes, _, name = self._details
        if not found.moments:
            raise ShardlensError(
                "This report does not say when each array is live: a ready Compiled, a saved report, a log and an "
                "older dump do not hold that. Inspect the function or the Lowered."
            )
        return draw_memory(name, self, found, notes)

    def to_dict(self) -> dict[str, Any]:
        """As in `Report.to_dict`."""
        arrays = {"peak": plain(self.peak), "notes": list(self.notes), "advice": list(map(plain, self.advice))}
        return plain(self) | {"total": self.total} | arrays

    def _blocks(self) -> Sequence[Block]:
        return memory_text.memory_blocks(self, self.peak._table(), self.notes, self.advice)

    def __getstate__(self) -> dict[str, Any]:
        """An error carries it out of the worker, where the graph stays behind."""
        state = {"_details": self._details, "advice": self.advice} | vars(self)
        return {name: value for name, value in state.items() if name not in ("_find", "_advise")}


def memory_of(
    build: "Build",
    analysis: Analysis,
    name: str,
    code: Callable[[Source], str],
    sharded: Callable[[], tuple[Mapping[str, int], Sequence[Advice]]] = lambda: ({}, ()),
) -> Memory | None:
    """Make `report.memory` from a build.

    Only the compiler's figures are at hand at once. The arrays are found when they are first asked for. `sharded` gives
    each argument's copies and the advice on waste, which only a step that is short of memory asks for.
    """

    def find() -> MemoryDetails:
        assert counted
        found = occupancy(analysis.graph, analysis.calls.flow, read_assignment(buffers), platform)
        peak = sorted(found.peak + build.unread.arrays, key=lambda array: -array.bytes)
        found = dataclasses.replace(found, peak=tuple(peak))
        lines = {source: code(source) for source in {array.source for array in peak} if source}
        notes = memory_text.memory_notes(counted, found, platform)
        if platform == "cpu" and (":S(5)" in (analysis.graph.header or "") or build.frontend.offloads):
            notes = (memory_text.OFFLOADED_ON_CPU, *notes)
        if not build.unread.is_exact:
            notes = (memory_text.UNREAD_AT_LEAST, *notes)
        return MemoryDetails(found, notes, lines, name)

    def advise() -> AdviceList:
        if not (memory.is_tight or full or (memory.capacity and recomputed_by_compiler(analysis.graph))):
            return AdviceList(())
        communicates = bool(analysis.program.collectives)
        adviser = MemoryAdviser(memory, memory.peak, analysis.graph, build.pool, communicates, *sharded())
        return AdviceList(adviser.advice(), code)

    platform, counted, full = build.compilation.platform, build.compilation.memory, build.compilation.out_of_memory
    buffers = build.compilation.buffers
    if (full or platform == "tpu") and not build.approximate and (placed := read_assignment(buffers)):
        allocated = totals(placed, platform, full.capacity if full else None)
        # A TPU's temp_size_in_bytes can be far above the allocation, by which its compiler decides what fits.
        counted = dataclasses.replace(counted, temporaries=allocated.temporaries) if counted and not full else allocated
    if counted is None:
        return None
    counted = dataclasses.replace(counted, arguments=counted.arguments + sum(a.bytes for a in build.unread.arrays))
    if build.pool:
        counted = dataclasses.replace(counted, capacity=build.pool.bytes, device_bytes=build.pool.device_bytes)
    memory = _shown(counted, build.topology)
    memory._find, memory._advise, memory._refused = find, advise, full is not None
    return memory


def _shown(counted: MemoryUse, topology: Topology | None) -> Memory:
    memory = Memory(**dataclasses.asdict(counted))
    if topology:
        memory.device_word = topology.device_word
    return memory


def saved_memory(
    counted: MemoryUse,
    peak: tuple[LiveArray, ...],
    notes: tuple[str, ...],
    topology: Topology | None,
    advice: Sequence[Advice] = (),
) -> Memory:
    memory = _shown(counted, topology)
    memory.advice = AdviceList(advice)
    memory._details = MemoryDetails(Occupancy(peak), notes)
    return memory


def out_of_memory(memory: Memory | None, where: str, said: str) -> ShardlensError:
    if memory is None:
        return ShardlensError(f"On {where} the program does not fit in memory. The compiler says: {said}")
    error = ShardlensError(memory_text.refusal_text(memory, memory.peak._table(), memory.advice, where, said))
    error.memory = memory
    return error
