"""A report of a module that was read, with the memory or the measured times that came with it."""

import dataclasses
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardlens.analysis.traffic.program_summary import Analysis
from shardlens.api.reports.report import Report, WholeTable
from shardlens.api.reports.report_memory import Memory, MemoryDetails
from shardlens.model.errors import ShardlensError, ShardlensWarning
from shardlens.model.hlo.buffers import Assignment
from shardlens.readers.hlo.buffer_assignment import read_dumped_assignment
from shardlens.readers.text import files
from shardlens.views.drawing.document import Block, Paragraph
from shardlens.views.reports.memory.memory_text import memory_notes
from shardlens.views.reports.report_tables import SMALL_REPORT

if TYPE_CHECKING:
    from shardlens.api.reports.report_profile import Profile

_MEMORY_FILES = ("buffer-assignment", "live-range")
_PLATFORM = re.compile(r"(cpu|gpu)_after_optimizations")
_UNTIMED = (
    "This dump does not say when each array is live. So these are the largest arrays that take turns in each part of "
    "the memory, and they may not all be live at once."
)


class DumpReport(Report):
    """It shows its memory and its times under its collectives."""

    traced: "Profile | None" = None
    """The times in the trace that it was read from, if it was."""

    def add_memory_beside(self, module: Path) -> None:
        """Take `memory` from the buffer assignment that XLA dumped beside the module's file, if it did."""
        buffers, ranges = (module.with_name(f"{module.stem}-{name}.txt") for name in _MEMORY_FILES)
        if not (os.path.isfile(buffers) and self._analysis):
            return
        if assignment := read_dumped_assignment(_text(buffers), _text(ranges), self._analysis.graph):
            named = _PLATFORM.search(module.name)
            self.memory = _memory(assignment, self._analysis, named[1] if named else self.program.platform or "")
            return
        doubt = f"{buffers.name} is cut short or is another module's, so the memory is unknown. Dump the program again."
        warnings.warn(doubt, ShardlensWarning, stacklevel=4)
        self.program = dataclasses.replace(self.program, notes=(*self.program.notes, doubt))

    def profile(self, path: "str | os.PathLike | None" = None) -> "Profile":
        """Measured times beside the collectives: from the trace at `path`, or else the one that this was read from."""
        return self.traced if self.traced and path is None else super().profile(path)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, ready for `json.dumps`; docs/interface.md describes the format."""
        return super().to_dict() | ({"profile": self.traced.to_dict()} if self.traced else {})

    def table(self) -> WholeTable:
        """The whole list, of which a large report shows only the heaviest items."""
        return WholeTable([*super().table()._blocks(), *self._extras()])

    def _extras(self) -> list[Block]:
        return [block for extra in (self.memory, self.traced) if extra for block in extra._blocks()]

    def _verdicts(self) -> list[Paragraph]:
        return []

    def _blocks(self) -> Sequence[Block]:
        return [*super()._blocks(), *(self._extras() if len(self.collectives) > SMALL_REPORT else ())]


def _text(path: Path) -> str:
    try:
        text = files.read_file(path)
    except ShardlensError:
        return ""
    return text.replace("\r\n", "\n") if isinstance(text, str) else ""


def _memory(assignment: Assignment, analysis: Analysis, platform: str) -> Memory:
    from shardlens.analysis.memory.liveness import occupancy, totals

    def find() -> MemoryDetails:
        is_timed = bool(assignment.schedule)
        steps = assignment if is_timed else dataclasses.replace(assignment, schedule=[""])
        found = occupancy(analysis.graph, analysis.calls.flow, steps, platform)
        notes = memory_notes(memory, found, platform)
        if not is_timed:
            found, notes = dataclasses.replace(found, moments=()), (_UNTIMED, *notes)
        return MemoryDetails(found, notes, name=analysis.program.name)

    memory = Memory(**dataclasses.asdict(totals(assignment, platform, None)))
    memory._find = find
    return memory
