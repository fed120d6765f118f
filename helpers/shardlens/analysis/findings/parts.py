"""What a rule judges, and what it answers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from shardlens.analysis.findings.fixes import Fix
from shardlens.analysis.traffic.attribution.reasons import over
from shardlens.analysis.traffic.payload import Payload
from shardlens.analysis.traffic.program_summary import Analysis
from shardlens.analysis.traffic.usage import Usage
from shardlens.model.report.cause import Cause
from shardlens.model.report.program import Collective, Operand, ProgramSummary


class Part(NamedTuple):
    """One array of a collective."""

    program: ProgramSummary
    collective: Collective
    operand: Operand
    cause: Cause
    payload: Payload
    once: Callable[[Callable[[Analysis], Any]], Any]
    """Answers a question about the whole program, and keeps the answer for the other parts."""

    def portion(self, size: int | None) -> float:
        """This array's share of one of the collective's sizes."""
        return (size or 0) * (self.operand.bytes or 0) / (self.collective.operand_bytes or 1)

    @property
    def result_bytes(self) -> float:
        return self.portion(self.collective.result_bytes)

    @property
    def usage(self) -> Usage:
        return self.payload.usage

    @property
    def is_added_up(self) -> bool:
        """Whether the collective adds, and takes no maximum or minimum."""
        return self.payload.sums and "max" not in self.cause.primitive and "min" not in self.cause.primitive

    @property
    def axes(self) -> str:
        return over(self.collective, self.collective.axes)

    @property
    def on(self) -> str:
        """Such as " on line 3 of model.py"."""
        source = self.operand.source
        if source is None:
            return ""
        return f" on line {source.line}" + ("" if source.in_cell else f" of {str(source).rpartition(':')[0]}")


class Waste(NamedTuple):
    share: float
    """Of what the part sends."""
    story: str
    """What happens. $whole stands for the bytes that arrive, and $kept for those of them that are used."""
    fix: Fix | None
    kept: float | None = None
    """The share that is used, where that is not the share that is read."""
