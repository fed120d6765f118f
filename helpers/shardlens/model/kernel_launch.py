"""What each device did in one launch of a Pallas kernel, and what can be wrong with it.

Devices are counted by their position in the flattened mesh, as the kernel counts them.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from shardlens.model.source import Source

UNKNOWN_LINE = Source("", 0)
"""Of a step in the kernel that no line of the user's code can be found for."""


@dataclass(frozen=True)
class BufferRegion:
    """A part of a buffer. Dimensions past the end of `index` are whole."""

    buffer: int
    index: tuple[int | range, ...] = ()

    def overlaps(self, other: "BufferRegion") -> bool:
        return self.buffer == other.buffer and all(map(_meet, self.index, other.index))


def _meet(first: int | range, second: int | range) -> bool:
    a, b = (range(each, each + 1) if isinstance(each, int) else each for each in (first, second))
    if a.step == b.step == 1:
        return max(a.start, b.start) < min(a.stop, b.stop)
    return any(each in b for each in a)


@dataclass(frozen=True)
class KernelStep:
    """One thing that a device does. A copy only starts here: its data moves while the device goes on."""

    kind: Literal["allocate", "read", "write", "signal", "copy", "wait"]
    source: Source | None = None
    """None for what Pallas does around the kernel's own code."""
    region: BufferRegion | None = None
    """The device's own memory: what a copy reads."""
    destination: BufferRegion | None = None
    peer: int | None = None
    """The device that a signal or a copy goes to, which may be this one."""
    semaphore: int | None = None
    """What a wait lowers, or what a signal or a copy raises on `peer`."""
    send_semaphore: int | None = None
    """What a remote copy raises on its own device."""
    amount: int = 0

    def raises(self, device: int) -> list[tuple[int, int]]:
        """The counters, each a device and a semaphore, that go up by `amount` when `device` takes this step."""
        if self.peer is None or self.semaphore is None:
            return []
        sent = [] if self.send_semaphore is None else [(device, self.send_semaphore)]
        return [(self.peer, self.semaphore), *sent]


class StepPlace(NamedTuple):
    """A step of a launch."""

    device: int
    number: int


@dataclass(frozen=True)
class Launch:
    steps: Sequence[list[KernelStep]]
    """For each device, in its own order. The last may be a wait that never ended."""
    device_ids: tuple[int, ...]
    buffers: dict[int | None, str] = field(default_factory=dict)
    semaphores: dict[int | None, str] = field(default_factory=dict)
    byte_semaphores: set[int | None] = field(default_factory=set)
    """Those of copies, which count bytes."""
    barriers: set[int] = field(default_factory=set)
    """The only semaphores that may be signalled before their device has entered the kernel."""

    def step(self, place: StepPlace) -> KernelStep:
        return self.steps[place.device][place.number]


class LaunchState:
    """How many steps each device has taken, and what the semaphores then hold."""

    def __init__(self, launch: Launch) -> None:
        self.launch, self.taken = launch, [0] * len(launch.steps)
        self.counts: Counter[tuple[int, int | None]] = Counter()

    def pending(self) -> list[StepPlace]:
        """The next step of each device that has one."""
        places = (StepPlace(device, taken) for device, taken in enumerate(self.taken))
        return [place for place in places if place.number < len(self.launch.steps[place.device])]

    def next_step(self, device: int) -> KernelStep | None:
        """None if the device has no more steps, or is blocked."""
        if self.taken[device] == len(self.launch.steps[device]):
            return None
        step = self.launch.steps[device][self.taken[device]]
        return None if step.kind == "wait" and self.counts[device, step.semaphore] < step.amount else step

    def take(self, device: int) -> None:
        step = self.launch.steps[device][self.taken[device]]
        self.taken[device] += 1
        if step.kind == "wait":
            self.counts[device, step.semaphore] -= step.amount
        for counter in step.raises(device):
            self.counts[counter] += step.amount


class Access(NamedTuple):
    """A step's use of memory, which for a copy's write is on its peer."""

    place: StepPlace
    owner: int
    region: BufferRegion
    writes: bool
    reach: tuple[int, ...]
    """How many steps each device can take before this use is over."""


@dataclass(frozen=True)
class LaunchAnalysis:
    """What can go wrong in a launch, and an order in which to draw its steps."""

    launch: Launch
    conflicts: Sequence[tuple[Access, Access]]
    """A copy's use of memory and another, at least one a write, that can happen in either order."""
    early: Sequence[StepPlace]
    """Signals that can reach a device before it has entered the kernel, when their semaphore does not exist yet."""
    stuck: Mapping[StepPlace, int]
    """The waits that never end, and what each one's semaphore holds."""
    leftovers: Mapping[tuple[int, int | None], int]
    """By device and semaphore, the counts that are not back at zero when every device has finished."""
    row_of: Mapping[StepPlace, int]
    deliveries: Sequence[tuple[StepPlace, StepPlace]]
    """Each signal or copy to another device, and the wait that uses it up."""

    @cached_property
    def marks(self) -> dict[StepPlace, str]:
        """The steps that take part in a "race", or are "stuck"."""
        racing = [*(access.place for conflict in self.conflicts for access in conflict), *self.early]
        return dict.fromkeys(racing, "race") | dict.fromkeys(self.stuck, "stuck")


@dataclass(frozen=True, repr=False)
class Race:
    """A conflict between two lines of the kernel, on every device where it occurs."""

    buffer: str
    """The kernel's name for the memory, or for the semaphore."""
    devices: tuple[int, ...]
    """Ids of the devices that own the memory."""
    message: str

    def __repr__(self) -> str:
        return self.message
