"""A sweep's layouts, as a table and as plain data."""

import math
from collections.abc import Iterator, Sequence
from numbers import Integral, Real
from typing import Any

from shardlens.model.report.memory_use import MemoryUse
from shardlens.model.report.sweep_layouts import LayoutEstimate, mesh_name
from shardlens.model.report.traffic import total
from shardlens.model.topology import Topology
from shardlens.model.units import first_few, format_bytes, format_seconds, plural
from shardlens.views.drawing.document import Block, Paragraph, Row, Table
from shardlens.views.reports.time.cost_tables import cost_dict, left_out, percent

CLOSE = 1.1
"""The estimate is too rough to choose between layouts within this factor."""
_AUTO = "If the code leaves shardings to the compiler, sweep with axis_types=jax.sharding.AxisType.Auto."


def _need(memory: MemoryUse) -> str:
    about = "about " if memory.approximate else ""
    if memory.device_bytes:
        return f"{about}{format_bytes(memory.total)} of {memory.capacity_text}"
    return f"{about}{format_bytes(memory.total)} on a {memory.device_word} of {format_bytes(memory.capacity)}"


def _doubt(layout: LayoutEstimate) -> str:
    if layout.memory is None:
        return "It may not fit: its memory is unknown."
    return f"It may not fit: it needs {_need(layout.memory)}, which is too near to tell."


def _kinds(layouts: Sequence[LayoutEstimate]) -> set[bool]:
    """Whether each layout that has figures is approximate."""
    return {layout.approximate for layout in layouts if layout.cost or layout.memory}


def sweep_title(layouts: Sequence[LayoutEstimate], topology: Topology) -> str:
    kinds = _kinds(layouts)
    approximate = "Partly approximate estimate" if False in kinds else "Approximate estimate"
    return f"{approximate if True in kinds else 'Estimate'} for {topology}, not a measurement"


def layout_label(layout: LayoutEstimate, layouts: Sequence[LayoutEstimate]) -> str:
    """Name a point of the plot by what sets it apart from the other layouts."""
    varied = {name: text for name, text in layout.labels.items() if any(text != o.labels[name] for o in layouts)}
    mesh = layout.mesh if not varied or any(layout.mesh != other.mesh for other in layouts) else {}
    return "; ".join(filter(None, (mesh_name(mesh), mesh_name(varied)))) + _mark(layout, layouts)


def _mark(layout: LayoutEstimate, layouts: Sequence[LayoutEstimate]) -> str:
    return " (approximate)" if layout.approximate and len(_kinds(layouts)) > 1 else ""


def unit_of(layout: LayoutEstimate) -> str:
    """Such as "unit of batch × length"."""
    return f"unit of {' × '.join(layout.per)}"


def _time(layout: LayoutEstimate) -> str:
    step = format_seconds(layout.seconds)
    return f"{format_seconds(layout.seconds_per_unit)} per {unit_of(layout)} ({step} a step)" if layout.per else step


def cause_of(error: Exception | None, memory: MemoryUse | None) -> str | None:
    """Why a layout cannot be used."""
    if memory and memory.fits is False:
        share = memory.share_that_fits
        larger = f" A pool of {share:.0%} {'may' if memory.approximate else 'would'} hold it." if share else ""
        return f"It does not fit: it needs {_need(memory)}.{larger}"
    if error is None:
        return None
    said = " ".join(str(error).split())
    if "divisible" in said or "divide" in said:
        text = f"It does not divide. {said.partition(' and sharding NamedSharding(')[0]}"
    else:
        text = f"{type(error).__name__}: {said}"
    text = text if len(text) <= 500 else f"{text[:499]}…"
    needs_auto = type(error).__name__ == "ShardingTypeError" or "of type Explicit" in said or "to Auto axes" in said
    return f"{text.removesuffix('.')}. {_AUTO}" if needs_auto else text


def verdict(layouts: Sequence[LayoutEstimate]) -> str:
    """Say which of the ranked layouts to take, or why there is none."""
    if not layouts:
        return "No layout is done."
    if layouts[0].cause:
        nearest = layouts[0].memory
        if nearest is None:
            return f"No layout can be used. With {layouts[0].name}: {layouts[0].cause}"
        return (
            f"No layout can be used. The nearest to fitting is {layouts[0].name}, which needs "
            f"{_need(nearest)}. Take more devices, or a smaller model or batch."
        )
    timed = [(each, time) for each in layouts if not each.cause and (time := each.seconds_per_unit) is not None]
    if not timed:
        return "No layout's time is known."
    best, least = timed[0]
    text = f"The fastest is {best.name}, at {_time(best)}."
    if close := sum(seconds <= CLOSE * least for _, seconds in timed[1:]):
        text += f" The estimate is too rough to rule out {plural(close, 'other layout')} within a tenth of that."
    if best.cost and best.cost.unknown_kernels:
        text += f" {left_out(best.cost)}"
    if best.may_not_fit:
        safe = [f"{each.name}, at {_time(each)}" for each, _ in timed if not each.may_not_fit]
        doubt = f"{best.name} may not fit. The fastest that does is {safe[0]}." if safe else "No layout is sure to fit."
        return f"{text} {doubt}"
    return text


def _cells(layout: LayoutEstimate, between: str | None) -> list[str]:
    """A layout's figures. `between` names the links between slices or nodes, if there are several."""
    cost, memory = layout.cost, format_bytes(layout.memory.total) if layout.memory else "-"
    if layout.cause or cost is None:
        return [*"-" * (6 + bool(between) + bool(layout.per)), memory]
    times = [format_seconds(layout.seconds_per_unit)] if layout.per else []
    times += [format_seconds(cost.seconds), percent(cost.mfu), format_seconds(cost.ideal), cost.bound or "unknown"]
    times.append(format_seconds(cost.communication))
    if between:
        times.append(format_seconds(total(item.total_seconds for item in cost.collectives if item.link == between)))
    return [*times, format_seconds(cost.exposed), memory]


def _rows(layouts: Sequence[LayoutEstimate], common: Sequence[str], between: str | None) -> Iterator[Row]:
    """Under each row stand the notes that are not `common`. A cause is written out only the first time."""
    first_with: dict[str | None, int] = {}
    for number, layout in enumerate(layouts):
        if layout.cause or layout.cost is None:
            first = first_with.setdefault(layout.cause, number)
            remarks = [layout.cause or ""] if first == number else [f"It has the same problem as #{first}."]
        else:
            remarks = [_doubt(layout)] if layout.may_not_fit else []
            remarks += [note for note in layout.cost.notes if note not in common]
        names = [str(number), mesh_name(layout.mesh) + _mark(layout, layouts), *layout.labels.values()]
        yield Row([*names, *_cells(layout, between)], remarks=remarks)


def layout_blocks(
    layouts: Sequence[LayoutEstimate], topology: Topology | None, unfinished: Sequence[LayoutEstimate]
) -> list[Block]:
    blocks: list[Block] = []
    if topology:
        blocks.append(Paragraph(verdict(layouts) if len(layouts) != 1 else "", f"{sweep_title(layouts, topology)}."))
    costs = [layout.cost for layout in layouts if layout.cost]
    common = [note for cost in costs[:1] for note in cost.notes if all(note in other.notes for other in costs)]
    if layouts:
        between = topology.levels[-1].name if topology and topology.domains > 1 else None
        header = ["#", "mesh", *layouts[0].labels, *([f"per {unit_of(layouts[0])}"] if layouts[0].per else [])]
        header += ["expected", "MFU", "at peak", "bound by", "communication"]
        if between:
            header.append(f"over {between}")
        header += ["exposed", f"memory a {topology.device_word if topology else 'device'}"]
        blocks.append(Table(header, list(_rows(layouts, common, between))))
    if unfinished:
        names = first_few([f"({layout.name})" for layout in unfinished], 6)
        blocks.append(Paragraph(f"{plural(len(unfinished), 'layout')} not compiled: {names}.", "Interrupted.", True))
    return blocks + [Paragraph(note, "Note:") for note in common]


def _plain(value: object, label: str) -> object:
    """An option's value if JSON can hold it, and else its label."""
    if isinstance(value, bool | str | None):
        return value
    if isinstance(value, Integral):
        return int(value)
    return float(value) if isinstance(value, Real) and math.isfinite(value) else label


def layouts_dict(
    layouts: Sequence[LayoutEstimate], topology: Topology, unfinished: Sequence[dict[str, int]]
) -> dict[str, Any]:
    return {
        "target": str(topology),
        "per": list(layouts[0].per) if layouts else [],
        "layouts": [
            {
                "mesh": layout.mesh,
                "options": {name: _plain(value, layout.labels[name]) for name, value in layout.options.items()},
                "seconds_per_unit": layout.seconds_per_unit,
                "cost": layout.cost and cost_dict(layout.cost),
                "memory_bytes": layout.memory and layout.memory.total,
                "fits": layout.memory and layout.memory.fits,
                "approximate": layout.approximate,
                "cause": layout.cause,
            }
            for layout in layouts
        ],
        "unfinished": list(unfinished),
    }
