"""A report of an out-of-memory log, which has memory and no program."""

from collections.abc import Sequence
from typing import Any, NoReturn

from shardlens.api.reports.report import Report, Stages, WholeTable
from shardlens.api.reports.report_memory import Memory, MemoryDetails
from shardlens.api.reports.report_values import AdviceList
from shardlens.model.errors import ShardlensError
from shardlens.model.report.memory_log import MemoryLog
from shardlens.model.report.occupancy import Occupancy
from shardlens.model.report.program import ProgramSummary
from shardlens.views.drawing.document import Block
from shardlens.views.reports.memory.memory_text import log_blocks

_NO_PROGRAM = "An out-of-memory log does not hold the program, so only its memory is known."


class LoggedMemory(Memory):
    """Bytes on one device, as an out-of-memory log gives them. A figure that it does not give is None."""

    _refused = True

    def __init__(self, log: MemoryLog) -> None:
        figures = ("arguments", "outputs", "temporaries", "reused", "capacity")
        super().__init__(**{name: getattr(log, name) for name in figures})
        self._log, self.advice = log, AdviceList(None)
        self._details = MemoryDetails(Occupancy(log.peak), log.notes)

    @property
    def total(self) -> Any:
        """As the log states it. Its parts are rounded, and may be missing."""
        return self._log.total

    def to_dict(self) -> dict[str, Any]:
        """As in `Report.to_dict`, and `request`, the size of the allocation that failed."""
        return super().to_dict() | {"request": self._log.request}

    def _blocks(self) -> Sequence[Block]:
        return log_blocks(self._log)


class LogReport(Report):
    """Its `memory` is the log's. It lists no collectives, and is `incomplete`."""

    _why_no_run = _NO_PROGRAM

    def __init__(self, log: MemoryLog) -> None:
        program = ProgramSummary(log.name, "hlo", (), incomplete=True, platform=log.platform, notes=(_NO_PROGRAM,))
        stages = Stages({}, "a log holds none of the compiler's text")
        super().__init__(program, f"XLA for {log.platform.upper()}, from its log", stages)
        self.memory, self._log = LoggedMemory(log), log

    @property
    def sent_bytes(self) -> None:
        """Unknown."""
        return None

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, ready for `json.dumps`; docs/interface.md describes the format."""
        return super().to_dict() | {"sent_bytes": None}

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ShardlensError(f"{_NO_PROGRAM} See report.memory, or give sl.read a dump or sl.inspect the function.")

    cost = profile = timeline = by_line = _refuse

    def table(self) -> WholeTable:
        """All that the log lists."""
        return WholeTable(log_blocks(self._log))
