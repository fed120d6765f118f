"""`watch_kernel`: what a Pallas TPU kernel does on each device, and what can go wrong."""

import functools
from collections.abc import Callable
from typing import Any

from shardlens.analysis.semaphores import analyse
from shardlens.api.arguments import require_function, require_timeout
from shardlens.model.kernel_launch import Launch, Race
from shardlens.runtime.observe.kernel_recorder import record_kernels
from shardlens.views.drawing.picture import Picture
from shardlens.views.reports.kernel_views import deadlock, draw_kernel, leftovers, races


class KernelRun:
    """One run of a kernel. It displays itself as a picture of each device's steps."""

    result: Any
    """What the function returned; None after a deadlock."""
    races: tuple[Race, ...]
    """Each with `.buffer`, `.devices` and `.message`."""
    deadlock: str | None
    """Who waits for what."""
    leftovers: tuple[str, ...]
    """A sentence for each semaphore that does not end at zero."""

    def __init__(self, result: Any, launches: list[Launch]) -> None:
        self.result, self._analyses = result, [analyse(launch) for launch in launches]
        self.races = tuple(dict.fromkeys(race for each in self._analyses for race in races(each)))
        self.deadlock = deadlock(self._analyses[-1])
        self.leftovers = tuple(dict.fromkeys(line for each in self._analyses for line in leftovers(each)))

    @property
    def faults(self) -> tuple[str, ...]:
        """The deadlock, the races and the leftovers, as sentences. A sound kernel has none."""
        return (*filter(None, [self.deadlock]), *(race.message for race in self.races), *self.leftovers)

    @property
    def copies(self) -> list[tuple[int, int, int]]:
        """Each copy to another device: the sender's position in the mesh, the receiver's, and the bytes."""
        return [
            (device, step.peer, step.amount)
            for each in self._analyses
            for device, steps in enumerate(each.launch.steps)
            for step in steps
            if step.kind == "copy" and step.peer is not None and step.peer != device
        ]

    @functools.cached_property
    def picture(self) -> Picture:
        count = len(self._analyses)
        faulty = (i for i, each in enumerate(self._analyses) if each.marks or each.leftovers)
        shown = count - 1 if self.deadlock else next(faulty, 0)
        note = f"This is launch {shown + 1} of {count}." if count > 1 else ""
        return draw_kernel(self._analyses[shown], self.faults, note)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> Any:
        return self.picture._repr_mimebundle_(include, exclude)

    def __repr__(self) -> str:
        return self.picture.text


def watch_kernel(fn: Callable[..., Any], /, *args: Any, timeout: float = 300) -> KernelRun:
    """Run `fn(*args)` on CPU devices, with its Pallas TPU kernels in interpret mode, and record their steps.

    The kernels need no `interpret=`. A race is reported if any timing of the recorded steps allows it. A deadlock
    ends the run as soon as no device can go on, however slow the machine; `timeout` seconds end an endless loop.
    """
    require_function(fn, "sl.watch_kernel")
    require_timeout(timeout)
    return KernelRun(*record_kernels(fn, args, timeout))
