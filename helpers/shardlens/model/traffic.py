"""Collectives added up by kind and axes."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from shardlens.model.program import Collective


@dataclass(frozen=True)
class Traffic:
    """Over one call, on one device."""

    count: int | None
    sent_bytes: int | None


def total(values: Iterable[int | None]) -> int | None:
    """A sum that is unknown if any part is."""
    parts = list(values)
    return None if None in parts else sum(part for part in parts if part)


def traffic_of(collectives: Iterable[Collective]) -> dict[tuple[str, tuple[str, ...] | None], Traffic]:
    alike = defaultdict(list)
    for collective in collectives:
        alike[collective.kind, collective.axes].append(collective)
    return {
        key: Traffic(total(c.count for c in same), total(c.total_sent_bytes for c in same))
        for key, same in alike.items()
    }
