"""`Report`: a program's communication, whether it was compiled here or read from a dump."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from shardlens.analysis.findings import find
from shardlens.analysis.time.step_time import estimate
from shardlens.analysis.traffic.cpu_differences import cpu_notes
from shardlens.analysis.traffic.program_summary import Analysis
from shardlens.api.reports.report_cost import Cost
from shardlens.api.reports.report_memory import Memory
from shardlens.api.reports.report_values import AdviceList, Values
from shardlens.model.chips import CHIPS, Chip
from shardlens.model.errors import ShardlensError
from shardlens.model.mesh import Mesh
from shardlens.model.report.program import Collective, Finding, ProgramSummary
from shardlens.model.report.traffic import sent_by
from shardlens.model.source import Source
from shardlens.model.topology import Topology
from shardlens.model.units import plural
from shardlens.views.drawing.document import Block, Displayed, Paragraph
from shardlens.views.reports.report_json import plain, report_dict, values_data
from shardlens.views.reports.report_tables import SMALL_REPORT, ReportText, memory_line, other_lines

if TYPE_CHECKING:
    from shardlens.api.reports.report_profile import Profile
    from shardlens.views.drawing.picture import Picture

STAGES = ("jaxpr", "stablehlo", "propagated", "partitioned", "optimized")


class _NoSuchStage(ShardlensError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class Stages(Mapping[str, str]):
    """The program's text at each stage, computed when first asked for."""

    def __init__(self, makers: Mapping[str, Callable[[], str]], why_missing: str) -> None:
        self._makers, self._why_missing = makers, why_missing
        self._texts: dict[str, str] = {}

    def __getitem__(self, name: str) -> str:
        if name not in self._makers:
            why = f": {self._why_missing}" if name in STAGES else ""
            raise _NoSuchStage(f"This report has no stage {name!r}{why}. Its stages are {', '.join(self) or 'none'}.")
        if name not in self._texts:
            self._texts[name] = self._makers[name]()
        return self._texts[name]

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)

    def __repr__(self) -> str:
        return f"Stages({', '.join(self)})"


class WholeTable(Displayed):
    """Every collective and every finding of a report, in program order."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._shown = blocks

    def _blocks(self) -> Sequence[Block]:
        return self._shown


class Report(Displayed):
    """What `sl.inspect` and `sl.read` return. It shows as a table in a notebook and as plain text in a terminal.

    This class answers from a program's text alone. `CompiledReport` adds what only compiling tells, and `SavedReport`
    gives the answers that were saved.
    """

    approximate = False
    """Whether the stand-in made it, because the target's own compiler is not installed."""
    _versions: str | None = None
    _run: Callable[..., Any] | None = None
    _why_no_run = "sl.read compiles nothing, so this report cannot run. Use sl.inspect on MLIR text."

    def __init__(
        self,
        program: ProgramSummary,
        compiler: str,
        stages: Stages,
        analysis: Analysis | None = None,
        topology: Topology | None = None,
    ) -> None:
        self.program = program
        self.compiler = compiler
        """Which compiler chose these collectives."""
        self.stages = stages
        """The text of "jaxpr", "stablehlo", "propagated", "partitioned" and "optimized", each made on first use."""
        self.target = str(topology) if topology else None
        """The machine that it was compiled for, if it was."""
        self._analysis, self._topology = analysis, topology

    @property
    def collectives(self) -> tuple[Collective, ...]:
        """Each `Collective`, in program order."""
        return self.program.collectives

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """A `Finding` for each collective that looks wasted."""
        return find(self.program, self._analysis) if self._analysis else ()

    @cached_property
    def values(self) -> Values | None:
        """Every array with its propagated sharding. None for a dump or a Compiled, which no longer have them."""
        return None

    @cached_property
    def advice(self) -> AdviceList:
        """Waste that sends nothing."""
        return AdviceList(None)

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """What to know in order to read it rightly."""
        return self.program.notes + (cpu_notes(self.program, self._analysis) if self._analysis else ())

    @property
    def incomplete(self) -> bool:
        """Whether the text was damaged or not understood, so that collectives may be missing."""
        return self.program.incomplete

    @property
    def mesh(self) -> Mesh | None:
        """The mesh that names the collectives' axes."""
        return self.program.meshes[0] if self.program.meshes else None

    @property
    def sent_bytes(self) -> int | None:
        """What the busiest device sends in one call, in every branch of a conditional; None if any part is unknown."""
        return sent_by(self.collectives)

    @cached_property
    def memory(self) -> Memory | None:
        """Bytes on one device, as the compiler counts them. None for a module's text alone.

        It has `arguments`, `outputs`, `temporaries`, `reused` and `total`, and for a chip `capacity` and `fits`. Its
        `peak`, `timeline()` and `notes` tell which arrays take the room.
        """
        return None

    def cost(self, target: str | None = None) -> Cost:
        """Estimate the time on a machine such as "v5e:2x4" or "h100:8", by default the one that it was compiled for."""
        devices = self.program.devices or (self.mesh.size if self.mesh else None)
        topology = self._topology if target is None else Topology.parse(target, devices)
        if topology is None:
            example = _example(self.program, CHIPS["h100" if self.program.platform == "gpu" else "v5e"], devices or 8)
            raise ShardlensError(f'Cost is estimated for TPUs or GPUs. Name a target: report.cost("{example}").')
        if (slices := _slices(self.program)) not in (1, topology.domains):
            example = _example(self.program, topology.chip, devices or slices)
            raise ShardlensError(
                f"This program was compiled for {slices:,} TPU slices, and {topology} is "
                f"{plural(topology.domains, topology.domain_word)}. Its traffic between slices would be timed on the "
                f'wrong links. Name as many: report.cost("{example}").'
            )
        if devices:
            topology.check_fits(devices)
        return Cost(**vars(estimate(self.program, self._analysis, topology)))

    def profile(self, path: "str | os.PathLike | None" = None) -> "Profile":
        """Measured times beside the collectives: from a `jax.profiler` trace, or from running the program now."""
        from shardlens.api.reports.report_profile import profile

        return profile(self.program, self._analysis, path, self.run, self._code)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run the program, on the inspected arguments unless others are given.

        Donated arrays are copied first. A program that was compiled with `target=` cannot be run.
        """
        if self._run is None:
            raise ShardlensError(self._why_no_run)
        return self._run(*args, **kwargs)

    def table(self) -> WholeTable:
        """The whole list, of which a large report shows only the heaviest items."""
        return WholeTable(self._text().table())

    def timeline(self) -> "Picture":
        """Draw the collectives in program order, sized by bytes."""
        from shardlens.views.reports.timeline import draw_timeline

        return draw_timeline(self.program, self.findings, self._files())

    def by_line(self) -> "Picture":
        """Draw the user's source with each line's traffic beside it."""
        from shardlens.views.reports.source_lines import draw_source_lines

        return draw_source_lines(self.program, self._files())

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, ready for `json.dumps`; docs/interface.md describes the format."""
        program = dataclasses.replace(self.program, notes=self.notes)
        memory = self.memory.to_dict() if self.memory else None
        return report_dict(program, self.findings, memory, self.compiler, self._versions, self.target) | {
            "approximate": self.approximate,
            "values": None if self.values is None else values_data(self.values),
            "advice": list(map(plain, self.advice)) if self.advice.known else None,
            "cost": self.cost().to_dict() if self.target else None,
        }

    def _lines(self, file: str) -> list[str]:
        """The lines of a source file, if it may be quoted. Text from elsewhere may name any file, so it quotes none."""
        return []

    def _files(self) -> dict[str, list[str]]:
        sources = [source for c in self.collectives for part in c.parts for source in (part.source, *part.stack)]
        return {file: lines for file in {source.file for source in sources if source} if (lines := self._lines(file))}

    def _code(self, source: Source) -> str:
        code = "".join(self._lines(source.file)[source.line - 1 : source.line]).strip()
        return code if len(code) <= 110 else code[:109] + "…"

    def _blocks(self) -> Sequence[Block]:
        if len(self.collectives) <= SMALL_REPORT:
            too_large = [memory_line(self.memory)] if self.target and self.memory and self.memory.fits is False else []
            return [*self.table()._blocks(), *too_large]
        return self._text().summary(self._verdicts())

    def _text(self) -> ReportText:
        return ReportText(self.program, self.findings, self.compiler, self.notes, self._code)

    def _verdicts(self) -> list[Paragraph]:
        advice = self.advice if self.advice.known else None
        return other_lines(self.memory, self.cost() if self.target else None, advice)


def _slices(program: ProgramSummary) -> int:
    return len(program.domains.members) if program.domains and program.domains.word == "slice" else 1


def _example(program: ProgramSummary, chip: Chip, devices: int) -> Topology:
    """A target of that chip on which the program could be estimated."""
    slices = _slices(program)
    one = Topology.holding(chip, max(1, devices // slices))
    return dataclasses.replace(one, domains=one.domains * slices)
