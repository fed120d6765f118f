"""A report that was read back from its JSON."""

import copy
import dataclasses
import warnings
from typing import Any

from shardlens.analysis.traffic.explanations import with_axes_and_reasons
from shardlens.api.reports.report import Report, Stages
from shardlens.api.reports.report_cost import Cost
from shardlens.api.reports.report_memory import saved_memory
from shardlens.api.reports.report_values import AdviceList, Values
from shardlens.model.errors import ShardlensWarning
from shardlens.model.report.memory_use import MemoryUse
from shardlens.model.report.occupancy import LiveArray
from shardlens.model.report.program import Finding, ProgramSummary
from shardlens.model.report.values import Advice
from shardlens.model.topology import Topology
from shardlens.model.units import format_bytes
from shardlens.readers.saved_json import Record, read_cost, read_topology, read_values
from shardlens.views.reports.report_json import mesh_fields, plain

_NO_PEAK = "The arrays at the peak were not saved with this report."


class SavedReport(Report):
    """It has what was saved, and works nothing out anew. Like any text from elsewhere, it quotes no local file."""

    _why_no_run = "A saved report does not hold the program, so it cannot run. Use sl.inspect on that."

    def __init__(self, record: Record, program: ProgramSummary, findings: tuple[Finding, ...]) -> None:
        stages = Stages({}, "a saved report holds none of the compiler's text")
        topology = read_topology(record, program)
        super().__init__(program, record.get("compiler", str), stages, topology=topology)
        self.findings, self._data = findings, record.data
        self._versions = record.get("versions", str | None)
        self.approximate = program.approximate
        if (values := record.get("values", tuple[Record, ...] | None, None)) is not None:
            self.values = Values(read_values(values))
        self.advice = AdviceList(record.get("advice", tuple[Advice, ...] | None, None))
        cost = record.get("cost", Record | None, None)
        self._cost = read_cost(cost, program.collectives, topology) if cost and topology else None
        if memory := record.get("memory", Record | None):
            peak = memory.get("peak", tuple[LiveArray, ...], ())
            notes = memory.get("notes", tuple[str, ...], () if "peak" in memory.data else (_NO_PEAK,))
            advice = memory.get("advice", tuple[Advice, ...] | None, None) or ()
            self.memory = saved_memory(memory.build(MemoryUse), peak, notes, topology, advice)
        stated = record.get("sent_bytes", int | None)
        if stated != self.sent_bytes:
            doubt = (
                f"The saved report gives a total of {format_bytes(stated)}, and its collectives add up to "
                f"{format_bytes(self.sent_bytes)}, which is what counts here. It was edited, or an older shardlens "
                "counted otherwise: save it again."
            )
            warnings.warn(doubt, ShardlensWarning, stacklevel=4)
            self.program = dataclasses.replace(self.program, notes=(*self.program.notes, doubt))

    def name_axes(self, on_mesh: ProgramSummary) -> None:
        """Take the axes from the mesh of `on_mesh`. Reasons and findings stay as they were written."""
        pairs = zip(self.collectives, with_axes_and_reasons(on_mesh).collectives, strict=True)
        renamed = {id(old): dataclasses.replace(new, reason=old.reason) for old, new in pairs}
        self.program = dataclasses.replace(on_mesh, collectives=tuple(renamed.values()))
        self.findings = tuple(dataclasses.replace(f, collective=renamed[id(f.collective)]) for f in self.findings)
        self._data = self.to_dict() | mesh_fields(self.mesh)
        for data, collective in zip(self._data["collectives"], self.collectives, strict=True):
            data["axes"] = plain(collective.axes)

    def cost(self, target: str | None = None) -> Cost:
        """The estimate that was saved. For another machine, only communication can be estimated."""
        if self._cost and (target is None or Topology.parse(target, self.program.devices) == self._cost.topology):
            return Cost(**vars(self._cost))
        return super().cost(target)

    def to_dict(self) -> dict[str, Any]:
        """What was saved, with any fields that a later version has added."""
        return copy.deepcopy(self._data)
