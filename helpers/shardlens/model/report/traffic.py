"""Collectives added up by kind and axes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from shardlens.model.hlo.operations import PAIRWISE
from shardlens.model.report.program import Collective

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Traffic:
    """Over one call, on the busiest device."""

    count: int | None
    sent_bytes: int | None


def total(values: Iterable[Number | None]) -> Number | None:
    """A sum that is unknown if any part is."""
    parts = list(values)
    return None if None in parts else sum(parts)  # type: ignore[arg-type]


def _sent_in_pairs(collectives: Iterable[Collective]) -> Counter[int]:
    """By position. A permute's pairs may leave a device out, and then it sends nothing."""
    sent: Counter[int] = Counter()
    for collective in collectives:
        if collective.kind in PAIRWISE:
            for source, target in collective.groups or ():
                sent[source] += (collective.total_sent_bytes or 0) * (source != target)
    return sent


def sent_by(collectives: Sequence[Collective]) -> int | None:
    """What the busiest device sends in one call."""
    if any(c.total_sent_bytes is None for c in collectives):
        return None
    by_all = sum(c.total_sent_bytes or 0 for c in collectives if c.kind not in PAIRWISE or c.groups is None)
    return by_all + max(_sent_in_pairs(collectives).values(), default=0)


def is_uneven(collectives: Sequence[Collective], devices: int | None) -> bool:
    """Whether some devices send less than others."""
    sent = _sent_in_pairs(collectives)
    named = (position for c in collectives if c.kind in PAIRWISE for pair in c.groups or () for position in pair)
    return bool(sent) and len({sent[position] for position in (range(devices) if devices else named)}) > 1


def traffic_of(collectives: Iterable[Collective]) -> dict[tuple[str, tuple[str, ...] | None], Traffic]:
    alike = defaultdict(list)
    for collective in collectives:
        alike[collective.kind, collective.axes].append(collective)
    return {key: Traffic(total(c.count for c in same), sent_by(same)) for key, same in alike.items()}


def with_shared_axes(programs: Sequence[Sequence[Collective]]) -> list[Sequence[Collective]]:
    """Name the axes of groups that have none, after another of the programs that has the same groups."""
    if all(c.axes is not None for collectives in programs for c in collectives):
        return list(programs)
    named = {c.groups: c.axes for collectives in programs for c in collectives if c.groups and c.axes}
    return [
        [replace(c, axes=named[c.groups]) if c.axes is None and c.groups in named else c for c in collectives]
        for collectives in programs
    ]
