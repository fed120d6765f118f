"""What an out-of-memory error says."""

from dataclasses import dataclass

from shardlens.model.report.occupancy import LiveArray


@dataclass(frozen=True)
class MemoryLog:
    """Bytes on one device, rounded as the log has them. A figure that it does not give is None."""

    name: str
    platform: str
    peak: tuple[LiveArray, ...]
    """Largest first."""
    notes: tuple[str, ...]
    request: int | None
    """The allocation that failed."""
    arguments: int | None
    outputs: int | None
    temporaries: int | None
    reused: int | None
    total: int | None
    capacity: int | None
