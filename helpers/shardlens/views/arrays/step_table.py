"""A watched run as a table: a row for each step, with what each device held."""

from collections import defaultdict

import numpy as np

from shardlens.model.units import first_few, plural
from shardlens.model.watched_steps import StepLog, WatchedArray, WatchedStep
from shardlens.views.drawing.document import Block, Paragraph, Row, Table

_MOST_ROWS = 60
_MOST_VALUES = 8
_MOST_DEVICES = 8


def step_blocks(log: StepLog) -> list[Block]:
    """A long run loses its middle."""
    steps, sent = log.steps, sum(len(step.collectives) for step in log.steps)
    numbers = [n for n in range(len(steps)) if not _MOST_ROWS // 2 <= n < len(steps) - _MOST_ROWS // 2]
    rows = []
    for before, n in zip([-1, *numbers], numbers, strict=False):
        if n > before + 1:
            rows.append(Row(["…"], remarks=[f"{plural(n - before - 1, 'more step')}: see `.steps[{before + 1}:{n}]`."]))
        same_line = n and n == before + 1 and steps[before].source == steps[n].source
        rows.append(Row(_cells(n, steps[n]), "" if same_line else log.code(steps[n].source), [_held(steps[n].array)]))
    return [
        Paragraph(f"{plural(len(steps), 'step')}, {plural(sent, 'collective')}.", lead=f"{log.name}:"),
        *(Paragraph(note, flagged=True) for note in log.notes),
        *([Table(["Step", "Line", "Operation", "Type", "Holds", "Collective", "When"], rows)] if rows else []),
    ]


def _cells(number: int, step: WatchedStep) -> list[str]:
    sent = [each.kind + (f" over {' and '.join(each.axes)}" if each.axes else "") for each in step.collectives]
    when = ["backward"] * step.backward + [f"iteration {', '.join(map(str, step.iteration))}"] * bool(step.iteration)
    when += ["unused"] * step.unused
    label = step.array.label + (" that DIFFER" if step.array.differing else "")
    return [str(number), str(step.source or ""), step.operation, step.type, label, ", ".join(sent), ", ".join(when)]


def _held(array: WatchedArray) -> str:
    """Devices that hold the same are named together."""
    holders = defaultdict(list)
    for position, shard in enumerate(array.shards):
        if shard.value is not None:
            holders[shard.value.tobytes(), str(shard.index)].append(position)
    entries = []
    for positions in holders.values():
        ids = first_few([str(array.mesh.device_id(position)) for position in positions], _MOST_DEVICES)
        who = "all" if 1 < len(positions) == len(array.shards) else ids.replace(" ", "")
        entries.append(f"{who}: {_values(np.asarray(array.shards[positions[0]].value))}")
    return "  ".join(entries[:_MOST_DEVICES] + ["…"] * (len(entries) > _MOST_DEVICES))


def _values(value: np.ndarray) -> str:
    def text(number: np.generic) -> str:
        return str(number) if value.dtype.kind in "biu" else f"{number.item():.6g}"

    if value.size > _MOST_VALUES:
        return f"[{text(value.flat[0])} {text(value.flat[1])} … {text(value.flat[-1])}]"
    return f"[{' '.join(_values(np.asarray(row)) for row in value)}]" if value.ndim else text(value.flat[0])
