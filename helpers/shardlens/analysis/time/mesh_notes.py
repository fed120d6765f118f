"""What to know about a mesh on a machine: whether JAX would make it, and whether another order is faster."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from shardlens.analysis.time.arrangement import splits_a_dimension
from shardlens.analysis.time.communication import routed_costs
from shardlens.model.mesh import Mesh
from shardlens.model.report.program import ProgramSummary
from shardlens.model.topology import Topology
from shardlens.model.units import format_bytes, format_seconds

_WORTH_A_CHANGE = 0.8
"""Another order is named only if communication then takes under this share of its time."""


def mesh_notes(program: ProgramSummary, topology: Topology) -> tuple[str, ...]:
    mesh = program.meshes[0] if program.meshes else None
    if mesh is None or mesh.size != topology.size:
        return ()
    notes = [_slow_axis(program, mesh, topology)]
    if topology.split(mesh.sizes) is None or splits_a_dimension(mesh.sizes, topology):
        notes.append(how_to_make(mesh, topology))
    return tuple(filter(None, notes))


def how_to_make(mesh: Mesh, topology: Topology) -> str | None:
    """Say how to make this mesh on the machine. None if `jax.make_mesh` will do."""
    splits = mesh.size == topology.size and splits_a_dimension(mesh.sizes, topology)
    if topology.domains == 1:
        if not splits or topology.chip.name == "v5e":  # There jax.make_mesh allows it.
            return None
        return (
            f"jax.make_mesh refuses a {mesh.sizes} mesh on {topology}, since an axis would take part of a side of the "
            f"slice. Make it with mesh_utils.create_device_mesh({mesh.sizes}, allow_split_physical_axes=True)."
        )
    word, split = topology.domain_word, topology.split(mesh.sizes)
    if split is None:
        return (
            f"The axes of a {mesh.sizes} mesh do not line up with {word}s of {topology.domain_size} devices, so "
            f"mesh_utils.create_hybrid_device_mesh cannot lay it out like this. Let the last axes fill one {word}."
        )
    allow = ", allow_split_physical_axes=True" if splits else ""
    return (
        f"jax.make_mesh refuses a mesh over several {word}s. There, make this one with "
        f"mesh_utils.create_hybrid_device_mesh({split[0]}, {split[1]}{allow})."
    )


def _slow_axis(program: ProgramSummary, mesh: Mesh, topology: Topology) -> str | None:
    if topology.domains == 1 or len(mesh.axes) == 1:
        return None
    sent: Counter[str] = Counter()
    crossing: set[str] = set()
    for cost, route in routed_costs(program, topology):
        for axis in cost.collective.axes or ():
            sent[axis] += (cost.collective.sent_bytes or 0) * _runs(cost.collective.count)
            if route.between_domains:
                crossing.add(axis)
    busiest = max(mesh.axes, key=sent.__getitem__)
    if busiest not in crossing:
        return None
    others = [axis for axis in mesh.axes if axis != busiest]
    orders = [(first, *(axis for axis in others if axis != first), busiest) for first in others]
    now = _communication(program, topology)
    best, order = min((_communication(_reordered(program, mesh, order), topology), order) for order in orders)
    if best >= _WORTH_A_CHANGE * now:
        return None
    within, between = topology.levels
    return (
        f"The busiest axis, {busiest}, sends {format_bytes(sent[busiest])} from each device and crosses "
        f"{between.name}, the slow network between {topology.domain_word}s. Order the mesh's axes as "
        f"({', '.join(order)}), since the last ones get {within.name}: the same collectives would then take an "
        f"estimated {format_seconds(best)} in place of {format_seconds(now)}."
    )


def _runs(count: int | None) -> int:
    """A loop of unknown length counts as one iteration."""
    return 1 if count is None else count


def _communication(program: ProgramSummary, topology: Topology) -> float:
    return sum((cost.seconds or 0) * _runs(cost.collective.count) for cost, _ in routed_costs(program, topology))


def _reordered(program: ProgramSummary, mesh: Mesh, order: Sequence[str]) -> ProgramSummary:
    """The same collectives among the same coordinates, on a mesh whose axes are in another order."""
    moved = {old: new for new, old in enumerate(mesh.groups_over(order)[0])}
    groups = {
        old: old and tuple(tuple(moved.get(position, position) for position in group) for group in old)
        for old in {collective.groups for collective in program.collectives}
    }
    return dataclasses.replace(
        program,
        domains=None,
        collectives=tuple(dataclasses.replace(c, groups=groups[c.groups]) for c in program.collectives),
        meshes=(Mesh(tuple(order), tuple(mesh.sizes[mesh.axes.index(axis)] for axis in order)),),
    )
