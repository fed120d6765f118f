"""`read`: a report from compiler text, a dump, an out-of-memory log, a trace or a saved report."""

import copy
import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from shardlens.analysis.time.profile_matching import join
from shardlens.analysis.traffic.explanations import with_axes_and_reasons
from shardlens.analysis.traffic.program_summary import Analysis
from shardlens.api.gc_pause import uncollected
from shardlens.api.reports.dump_report import DumpReport
from shardlens.api.reports.log_report import LoggedMemory, LogReport
from shardlens.api.reports.report import Report, Stages
from shardlens.api.reports.saved_report import SavedReport
from shardlens.model.errors import ShardlensError
from shardlens.model.hlo.graph import Graphs
from shardlens.model.limits import MAX_DEVICES
from shardlens.model.mesh import Mesh
from shardlens.model.report.memory_log import MemoryLog
from shardlens.model.report.program import ProgramSummary
from shardlens.model.units import plural
from shardlens.readers import load_module
from shardlens.readers.hlo import read_hlo
from shardlens.readers.memory_logs import find_memory_log
from shardlens.readers.protobufs import hlo_module_in, is_trace
from shardlens.readers.saved_json import Record, find_report, read_findings, read_program
from shardlens.readers.text.files import load
from shardlens.readers.text.modules import find_module, has_header


@uncollected()
def read(source: str | bytes | os.PathLike | dict, mesh: Any = None) -> Report:
    """Report the collectives in HLO or MLIR: text, a file, or an `xla_dump_to` folder. Compiles nothing.

    A dump folder and an out-of-memory log give `.memory`, and a profiler's trace gives `.profile()`. It also reads a
    report back from its JSON, or from what `to_dict` gave.

    `mesh` names the axes where the text does not: "dp=4,tp=2", a dict, or a `jax.sharding.Mesh`.
    """
    named = None if mesh is None else parse_mesh(mesh)
    if isinstance(source, dict):
        return _saved(Record(copy.deepcopy(source), "The dict"), named)
    what, content, notes, path = load(source)
    if isinstance(content, bytes):
        return _from_protobuf(content, what, notes, named)
    if record := find_report(content, what):
        return _saved(record, named)
    log = find_memory_log(content, what)
    if log and not has_header(content):
        return LogReport(log)
    try:
        report = _from_text(content, what, notes, named, lambda: load_module(source)[1])
    except ShardlensError:
        if log:  # It only mentions a module.
            return LogReport(log)
        raise
    if log:
        report.memory = LoggedMemory(log)
    elif path:
        report.add_memory_beside(path)
    return report


def _saved(record: Record, named: Mesh | None) -> Report:
    program = read_program(record)
    findings, memory = tuple(read_findings(record, program.collectives)), record.get("memory", Record | None)
    if memory and "request" in memory.data:
        return LogReport(memory.build(MemoryLog, name=program.name, platform=record.get("platform", str)))
    saved = SavedReport(record, program, findings)
    if named and str(named) != str(saved.mesh):
        saved.name_axes(with_mesh(saved.program, named))
    return saved


def _from_protobuf(data: bytes, what: str, notes: tuple[str, ...], named: Mesh | None) -> Report:
    """Read a trace or a serialized module. Only jaxlib can turn those into text, so this imports JAX."""
    from shardlens.api.reports.report_profile import Profile, longest_running
    from shardlens.runtime.compile.hlo_protos import hlo_text
    from shardlens.runtime.observe import traces

    if data and not is_trace(data):
        text = hlo_text(hlo_module_in(data, what), what)
        return _from_text(text, what, notes, named, lambda: text)
    recorded, notes = longest_running([data] if data else traces.load(what), what)
    text = recorded.hlo or ""
    report = _from_text(text, what, notes, named, lambda: text)
    assert report._analysis
    report.traced = Profile(**vars(join(report.program, report._analysis, recorded)))
    return report


def _from_text(
    text: str, what: str, notes: tuple[str, ...], named: Mesh | None, reload: Callable[[], str]
) -> DumpReport:
    """Read compiler text. `reload` gives the module's text again, so that the report need not keep it."""
    language, text, doubts = find_module(text, what)
    devices = named.size if named else None  # For groups that say only "all of them".
    if language == "hlo":
        analysis = Analysis(Graphs(read_hlo(text, stated=devices)))
        program = analysis.program
    else:
        from shardlens.readers.mlir import read_mlir

        analysis, program = None, read_mlir(text, devices)
    program = dataclasses.replace(program, notes=(*program.notes, *notes, *doubts))
    if named:
        program = with_mesh(program, named)
    if language == "mlir":
        stage, compiler = "stablehlo", "MLIR as read, not compiled"
    elif program.partitioned:
        stage = "optimized"
        compiler = f"XLA for {program.platform.upper() if program.platform else 'an unknown platform'}, as read"
    else:
        stage, compiler = "hlo", "HLO as read, not compiled"
    stages = Stages({stage: reload}, "sl.read has only the text that it was given")
    return DumpReport(with_axes_and_reasons(program), compiler, stages, analysis)


def as_report(given: object) -> Report | None:
    """A report, or the saved one that a path, JSON or a dict of `to_dict` stands for. None for anything else."""
    if isinstance(given, Report):
        return given
    if isinstance(given, str) and (given.lstrip().startswith("{") or ".json" in given[-8:] or os.path.exists(given)):
        return read(given)
    if isinstance(given, os.PathLike | bytes) or (isinstance(given, dict) and "format" in given):
        return read(given)
    return None


def parse_mesh(mesh: Any) -> Mesh:
    if isinstance(mesh, Mesh):
        return mesh
    if isinstance(mesh, str):
        pairs = [(name.strip(), size.strip()) for name, _, size in (part.partition("=") for part in mesh.split(","))]
    else:
        shape = getattr(mesh, "shape", mesh)
        pairs = [(str(name), str(size)) for name, size in shape.items()] if isinstance(shape, Mapping) else []
    names = tuple(name for name, _ in pairs)
    sizes = tuple(int(size) if size.isdecimal() and len(size) < 10 else 0 for _, size in pairs)
    if not (names and all(names) and all(sizes)) or len(set(names)) < len(names):
        raise ShardlensError(f'{mesh!r:.80} is no mesh. Give each axis its own name and a size, as in "dp=4,tp=2".')
    parsed = Mesh(names, sizes)
    if parsed.size > MAX_DEVICES:
        raise ShardlensError(f"The mesh {parsed} is past the limit of {MAX_DEVICES:,} devices. Check its sizes.")
    return parsed


def with_mesh(program: ProgramSummary, mesh: Mesh) -> ProgramSummary:
    highest = max((max(group, default=0) for c in program.collectives for group in c.groups or ()), default=0)
    if (program.devices or mesh.size) != mesh.size or highest >= mesh.size:
        raise ShardlensError(
            f"The mesh {mesh} has {plural(mesh.size, 'device')}, and the program has "
            f"{program.devices or highest + 1:,}. Give a mesh whose sizes multiply to that."
        )
    return dataclasses.replace(program, meshes=(mesh,))
