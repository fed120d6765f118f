"""Put each collective in the user's terms: the mesh axes that it spans, and why it is there."""

import math
from collections.abc import Sequence
from dataclasses import replace

from shardlens.analysis.traffic.attribution.reasons import gathered_for, reason_for
from shardlens.model.hlo.operations import PAIRWISE
from shardlens.model.mesh import Groups, Mesh
from shardlens.model.report.program import ProgramSummary


def with_axes_and_reasons(program: ProgramSummary) -> ProgramSummary:
    """`program` with the `mesh`, `axes`, `link` and `reason` of every collective filled in."""
    domains, gathered = program.domains, gathered_for(program.collectives)
    # Collectives share their groups, which can be long, so each object is placed once.
    distinct = {(id(c.groups), c.kind in PAIRWISE): c.groups for c in program.collectives if c.groups is not None}
    placed = {key: _place(groups, program.meshes, pairs=key[1]) for key, groups in distinct.items()}
    links = {key: domains.link(groups) for key, groups in distinct.items() if domains and groups}
    collectives = []
    for c in program.collectives:
        key, mesh, axes = (id(c.groups), c.kind in PAIRWISE), c.mesh, c.axes
        if key in placed and (axes is None or (program.meshes and mesh not in program.meshes)):
            mesh, axes = placed[key]
        reason = reason_for(c, axes, gathered)
        if domains:
            c = replace(c, link=links.get(key), domains=domains)
        same = (mesh, axes, reason) == (c.mesh, c.axes, c.reason)
        collectives.append(c if same else replace(c, mesh=mesh, axes=axes, reason=reason))
    return replace(program, collectives=tuple(collectives))


def _place(groups: Groups, meshes: Sequence[Mesh], *, pairs: bool) -> tuple[Mesh | None, tuple[str, ...] | None]:
    """The first mesh of which the groups span whole axes, or else the first that they fit at all."""
    fits = [(mesh, axes) for mesh in meshes if (axes := mesh.axes_of(groups, pairs=pairs)) is not None]
    for mesh, axes in fits:
        if pairs or math.prod(mesh.sizes[mesh.axes.index(axis)] for axis in axes) == max(map(len, groups), default=1):
            return mesh, axes
    return fits[0] if fits else (None, None)
