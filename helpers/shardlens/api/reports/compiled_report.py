"""`CompiledReport`: the report of a program that shardlens had compiled."""

import dataclasses
from functools import cached_property, partial
from typing import TYPE_CHECKING

from shardlens.analysis.time.mesh_notes import mesh_notes
from shardlens.analysis.traffic.explanations import with_axes_and_reasons
from shardlens.analysis.traffic.program_summary import Analysis, kernel_note
from shardlens.analysis.values.advice import advise
from shardlens.analysis.values.intermediates import Intermediates, intermediates
from shardlens.analysis.values.user_values import list_values
from shardlens.api.gc_pause import uncollected
from shardlens.api.reports.report import Report, Stages
from shardlens.api.reports.report_memory import Memory, memory_of, out_of_memory
from shardlens.api.reports.report_values import AdviceList, Values
from shardlens.model.domains import Domains
from shardlens.model.hlo.graph import Graphs
from shardlens.model.hlo.origin import untagged
from shardlens.model.report.program import ProgramSummary
from shardlens.model.report.values import Advice
from shardlens.runtime.compile.function_names import name_of_module

if TYPE_CHECKING:
    from shardlens.runtime.compile.build import Build


class CompiledReport(Report):
    """Adds what only compiling tells: values, advice, memory and the user's code. The program need not fit."""

    _analysis: Analysis

    @uncollected()
    def __init__(self, build: "Build") -> None:
        program, analysis = _read(build)
        super().__init__(with_axes_and_reasons(program), build.compiler, _stages(build), analysis, build.topology)
        self.approximate = build.approximate
        self._build, self._versions, self._run, self._why_no_run = build, build.versions, build.run, build.why_no_run

    @cached_property
    def values(self) -> Values | None:
        if not self._intermediates:
            return None
        return Values(list_values(self._intermediates, self._build.frontend.declared), self._code)

    @cached_property
    def advice(self) -> AdviceList:
        on_memory = self.memory.advice if self.memory else ()
        if not (self._intermediates or on_memory):
            return AdviceList(None)
        return AdviceList(dict.fromkeys([*on_memory, *self._waste]), self._code)

    @cached_property
    def _waste(self) -> list[Advice]:
        if not self._intermediates:
            return []
        return advise(self._intermediates, self._analysis, self._build.donations, self._build.frontend.source)

    def _copies_and_waste(self) -> tuple[dict[str, int], list[Advice]]:
        return {value.name: value.copies or 1 for value in self.values or () if value.argument}, self._waste

    @cached_property
    def _intermediates(self) -> Intermediates | None:
        return intermediates(self._analysis.propagated, self.program.meshes, self.program.devices or 1)

    @cached_property
    def notes(self) -> tuple[str, ...]:
        return super().notes + (mesh_notes(self.program, self._topology) if self._topology else ())

    @cached_property
    def memory(self) -> Memory | None:
        return memory_of(self._build, self._analysis, self.program.name, self._code, self._copies_and_waste)

    def _lines(self, file: str) -> list[str]:
        return self._build.frontend.lines(file)


def report_if_it_fits(build: "Build") -> Report:
    """Make the report, or raise the compiler's refusal of a program that does not fit in memory."""
    report = CompiledReport(build)
    if full := build.compilation.out_of_memory:
        raise out_of_memory(report.memory, report.target or "these devices", full.message)
    return report


def _stages(build: "Build") -> Stages:
    early = {name: partial(build.frontend.text, name) for name in build.frontend.stages}
    tagged = build.compilation.stages | {"optimized": build.compilation.hlo}
    return Stages(early | {name: partial(untagged, text) for name, text in tagged.items()}, build.why_no_stage)


def _read(build: "Build") -> tuple[ProgramSummary, Analysis]:
    """Read what the compiler wrote, and add what its text does not say."""
    from shardlens.readers.hlo import read_hlo

    compilation, topology, tags = build.compilation, build.topology, build.compilation.tags
    graphs = {name: partial(read_hlo, text, tags) for name, text in compilation.stages.items()} if tags else {}
    graph = read_hlo(compilation.hlo, tags, device_ids=compilation.device_ids)
    devices, domains = graph.devices or 1, None
    if topology and topology.domains > 1:
        domains = Domains.in_order(topology.domain_word, topology.domains, topology.domain_size)
    if build.approximate and compilation.platform == "tpu":  # The stand-in's text does not name the slices.
        graph.domains = domains
    analysis = Analysis(Graphs(graph, **graphs))
    program = analysis.program
    if not program.kernels and (kernels := build.frontend.kernels):
        program = dataclasses.replace(program, kernels=kernels, notes=(*program.notes, kernel_note(kernels)))
    program = dataclasses.replace(
        program,
        name=build.name or name_of_module(program.name),
        devices=devices,
        domains=program.domains or domains,
        meshes=tuple(mesh for mesh in build.meshes if mesh.size == devices) or program.meshes,
        platform=compilation.platform,
        approximate=build.approximate,
        partitioned=True,
        notes=program.notes + build.notes,
    )
    return program, analysis
