"""A report as plain data. Within a format, fields are only ever added."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from shardlens.model.mesh import Mesh
from shardlens.model.report.changes import Change
from shardlens.model.report.program import REPORT_FORMAT, Collective, Finding, Operand, ProgramSummary
from shardlens.model.report.sites import Item
from shardlens.model.report.traffic import sent_by
from shardlens.model.report.values import Value

_ORIGIN = ("source", "backward", "scope", "stack")
_FIELDS: dict[type, tuple[str, ...]] = {
    Collective: (
        *("kind", "axes", "groups", "link", "operand_bytes", "result_bytes", "sent_bytes", "count"),
        *_ORIGIN,
        *("operands", "result_types", "reason", "loops", "branch", "name", "text_line"),
    ),
    Operand: ("type", "bytes", *_ORIGIN),
}
"""What is written of these, in order. Of any other dataclass it is every field."""


def plain(value: Any) -> Any:
    """Turn the model's dataclasses into dicts and its tuples into lists, at every depth."""
    if isinstance(value, tuple):
        is_flat = not value or isinstance(value[0], int | str)  # A group may have thousands of devices.
        return list(value if is_flat else map(plain, value))
    names = _FIELDS.get(type(value)) or getattr(value, "__dataclass_fields__", None)
    return {name: plain(getattr(value, name)) for name in names} if names else value


def mesh_fields(mesh: Mesh | None) -> dict[str, Any]:
    return {
        "mesh": dict(zip(mesh.axes, mesh.sizes, strict=True)) if mesh else None,
        "mesh_axes": list(mesh.axes) if mesh else None,
        "device_ids": list(mesh.device_ids) if mesh and mesh.device_ids else None,
    }


def report_dict(
    program: ProgramSummary,
    findings: Sequence[Finding],
    memory: dict[str, Any] | None,
    compiler: str,
    versions: str | None,
    target: str | None,
) -> dict[str, Any]:
    index = {id(collective): i for i, collective in enumerate(program.collectives)}
    domains = program.domains
    return {
        "format": REPORT_FORMAT,
        "name": program.name,
        "compiler": compiler,
        "versions": versions,
        "target": target,
        "devices": program.devices,
        "domains": {"kind": domains.word, "groups": plain(domains.members)} if domains else None,
        "platform": program.platform,
        **mesh_fields(program.meshes[0] if program.meshes else None),
        "partitioned": program.partitioned,
        "incomplete": program.incomplete,
        "kernels": list(program.kernels),
        "sent_bytes": sent_by(program.collectives),
        "collectives": plain(program.collectives),
        "findings": [vars(finding) | {"collective": index[id(finding.collective)]} for finding in findings],
        "memory": memory,
        "notes": list(program.notes),
    }


def values_data(values: Sequence[Value]) -> list[dict[str, Any]]:
    """List a program's values. Equal ones, as unrolled layers make them, stand once with their count."""
    return [plain(value) | {"count": count} for value, count in Counter(values).items()]


def _side(item: Item | None) -> dict[str, Any] | None:
    if item is None:
        return None
    place = {"source": plain(item.site.source), "scope": item.site.scope, "stack": plain(item.stack)}
    return {"count": item.count, "sent_bytes": item.sent_bytes, **place}


def change_dict(change: Change) -> dict[str, Any]:
    return {
        "what": change.what,
        "kind": change.item.kind,
        "axes": plain(change.item.axes),
        "more_bytes": change.more_bytes,
        "before": _side(change.before),
        "after": _side(change.after),
    }
