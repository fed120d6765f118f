"""The time that a program takes on a machine, as estimated."""

from dataclasses import dataclass, field

from shardlens.model.report.program import Collective
from shardlens.model.source import Source
from shardlens.model.topology import Topology


@dataclass(frozen=True)
class TimeSpan:
    """Seconds from the start of its schedule."""

    kind: str
    """What the chip is held up by: "compute", "memory", "host" or "wait". Or else "link", or "call"."""
    start: float
    end: float
    collective: int | None = None
    """For a link, the index of the collective that it carries."""
    inner: "Schedule | None" = None
    """For a call, what it runs."""


@dataclass(frozen=True)
class Schedule:
    """One run of the program, or of a loop's body."""

    seconds: float
    spans: tuple[TimeSpan, ...]
    iterations: int = 1


@dataclass(frozen=True)
class CollectiveCost:
    collective: Collective
    seconds: float | None
    """For one execution at peak rates, with the links to itself."""
    limit: str | None
    """What sets the time: "latency" or "bandwidth"."""
    exposed: float | None = None
    """How long the chip waits for it over one call, at peak rates."""
    link: str | None = None
    """The slowest kind of link that it crosses: "DCN", "ICI" or "D2D" on TPUs, "InfiniBand" or "NVLink" on GPUs."""
    expected: float | None = None
    """As `seconds`, at the latency and bandwidth that were measured on such links."""
    waiting: float | None = None
    """As `exposed`, in the step to expect."""

    @property
    def total_seconds(self) -> float | None:
        count = self.collective.count
        return None if self.seconds is None or count is None else self.seconds * count


@dataclass(frozen=True)
class Work:
    """What the chip spends on like operations of one line, over one call. A fusion counts as one of its operations."""

    seconds: float
    """In the step to expect."""
    bound: str
    """What sets the time: "compute", "memory" or "host"."""
    operation: str
    source: Source | None
    scope: str
    argument: str
    """If these only copy arguments, the name of the first."""
    ideal: float
    """In the step at peak rates."""
    callers: tuple[Source, ...] = ()
    """The frames that tell this use of the line from others, innermost first."""


@dataclass(frozen=True)
class CostEstimate:
    """Estimated seconds for one call: the time to expect, and the step and its parts at peak rates."""

    topology: Topology
    collectives: tuple[CollectiveCost, ...]
    compute: float | None
    """Of the matmuls, each at the chip's peak for its dtype and precision."""
    notes: tuple[str, ...] = ()
    memory: float | None = None
    """Of reading and writing HBM, at its peak."""
    exposed: float | None = None
    """Of waiting for collectives, at peak rates."""
    links: float | None = None
    """During which a link is busy. Collectives that run side by side count once."""
    recomputed: float = 0
    """The part of `compute` that is repeated to save memory, by `jax.checkpoint` or by the compiler."""
    unknown_kernels: tuple[str, ...] = ()
    """The kernels that state no cost. Each is timed as if it only read its operands and wrote its results."""
    operations: tuple[Work, ...] = field(default=(), repr=False)
    """The longest first. With `waiting` they add up to `seconds`."""
    schedule: Schedule | None = field(default=None, repr=False, compare=False)
    """Of the step to expect."""
    ideal: float | None = None
    """The whole step at peak rates."""
    waiting: float | None = None
    """Of waiting for collectives, in the step to expect."""
    host: float = 0
    """Of transfers to the host's memory or from it, whichever is more, at that link's peak."""

    @property
    def seconds(self) -> float | None:
        """The time to expect for the whole step, at the rates that such chips were measured to reach."""
        return self.schedule.seconds if self.schedule else None

    @property
    def mfu(self) -> float | None:
        """The share of `seconds` that the matmuls would take at their peak, those that are recomputed left out."""
        return (self.compute - self.recomputed) / self.seconds if self.compute is not None and self.seconds else None

    @property
    def communication(self) -> float | None:
        """Of all collectives, one after another."""
        times = [c.total_seconds for c in self.collectives]
        return None if None in times else sum(t for t in times if t)

    @property
    def bound(self) -> str | None:
        """What is busy for longest at peak rates: "compute", "memory", "communication" or "host"."""
        links = self.communication if self.links is None else self.links
        if self.compute is None or links is None:
            return None
        times = {"compute": self.compute, "memory": self.memory or 0, "communication": links, "host": self.host}
        return max(times, key=times.__getitem__)
