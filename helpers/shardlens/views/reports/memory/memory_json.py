"""A device's memory as plain data."""

from collections.abc import Sequence
from typing import Any

from shardlens.model.report.memory_use import MemoryUse
from shardlens.model.report.occupancy import LiveArray
from shardlens.model.report.values import Advice
from shardlens.views.reports.report_json import plain


def memory_dict(
    memory: MemoryUse, peak: Sequence[LiveArray], notes: Sequence[str], advice: Sequence[Advice] = ()
) -> dict[str, Any]:
    arrays = {"peak": list(map(plain, peak)), "notes": list(notes), "advice": list(map(plain, advice))}
    return plain(memory) | {"total": memory.total} | arrays
