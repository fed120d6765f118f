"""Run a function's Pallas TPU kernels in interpret mode, and record what each simulated device does.

Interpret mode runs each device on a thread of its own. The recorder keeps its own count of every semaphore, so it
knows a deadlock without a clock: every device is blocked or finished, and no count is enough.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any

import jax
import numpy as np

from shardlens.model.chips import CHIPS
from shardlens.model.errors import ShardlensError
from shardlens.model.kernel_launch import BufferRegion, KernelStep, Launch, LaunchState
from shardlens.model.source import Source
from shardlens.model.units import plural
from shardlens.runtime.compat.backends import ambient_mesh
from shardlens.runtime.compat.pallas import interpreting, reset_interpreter
from shardlens.runtime.compat.retracing import retraced
from shardlens.runtime.compat.stages import lowering_facts
from shardlens.runtime.observe.stateful_call import split_arrays
from shardlens.runtime.targets import target_compilers

_CHIP = CHIPS["v5e"]
"""What a kernel is told that it runs on."""
_MAX_STEPS = 10_000
"""Of all devices together, in one call."""
_WIND_DOWN = 30.0
"""Seconds that stopped devices get to reach the end of the program."""
_ENTRY = -1
"""Stands for the barrier that Pallas puts before a kernel with no `collective_id`."""

_one_at_a_time = threading.Lock()
"""JAX keeps one interpreter for the whole process."""


def record_kernels(fn: Callable[..., Any], args: tuple, timeout: float) -> tuple[Any, list[Launch]]:
    """The result, which is None after a deadlock, and each launch of a kernel."""
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(args)):
        raise ShardlensError("A ShapeDtypeStruct has no values to run on. Pass real arrays, or use sl.inspect.")
    arrays, refill = split_arrays(args)
    recorder = Recorder()
    with _one_at_a_time, interpreting(recorder):
        with jax.default_device(jax.devices("cpu")[0]), target_compilers.posing_as(_CHIP):
            lowered = jax.jit(retraced(lambda *traced: fn(*refill(traced)))).lower(*arrays)
        devices = lowering_facts(lowered)[1]
        if any(device.platform != "cpu" for device in devices):
            raise ShardlensError(
                f"Kernels are watched on CPU devices, and this one is placed on {devices[0].device_kind}. Build its "
                'mesh from jax.devices("cpu"), and put the arguments on that mesh.'
            )
        recorder.device_ids = tuple(device.id for device in devices)
        result = _run(lowered.compile(), arrays, recorder, timeout)
    if not recorder.launches:
        raise ShardlensError(
            "The function ran no Pallas kernel, so there is nothing to watch. Pass one that returns the result of a "
            "`pl.pallas_call`; for JAX's own collectives, use sl.inspect."
        )
    return result, recorder.launches


def _run(compiled: jax.stages.Compiled, arrays: list[Any], recorder: "Recorder", timeout: float) -> Any:
    """Run the program on a thread of its own, because a thread that waits in XLA does not notice an interrupt."""
    outcome: futures.Future[Any] = futures.Future()

    def work(mesh: jax.sharding.Mesh | None) -> None:
        try:
            with jax.set_mesh(mesh):
                result = compiled(*arrays)
            jax.effects_barrier()
            outcome.set_result(jax.block_until_ready(result))
        except BaseException as error:
            outcome.set_exception(error)

    reset_interpreter()
    threading.Thread(target=work, args=[ambient_mesh()], daemon=True).start()
    try:
        deadline = time.monotonic() + timeout
        while not outcome.done() and time.monotonic() < deadline:
            futures.wait([outcome], 0.1)  # Not every interrupt wakes a long wait.
    finally:
        if not outcome.done():
            recorder.stop(
                f"The kernel was stopped after {timeout:g} s, with no deadlock among its semaphores. Look for a "
                "loop that never ends or a device that never calls it; if it is only slow, pass a larger timeout=."
            )
            futures.wait([outcome], _WIND_DOWN)
        reset_interpreter()
    if not outcome.done():
        raise ShardlensError(
            "The function is in a loop that cannot be stopped, and still holds its devices. Restart Python or the "
            "notebook's kernel, and fix the loop's condition."
        )
    if recorder.error:
        raise ShardlensError(recorder.error)
    return None if recorder.stopped else outcome.result()


class Stopped(Exception):
    """Unwinds a device's callback once the run is over."""


class Recorder:
    """Notes each device's steps, and holds it at its waits. The devices call it through `interpreting`."""

    def __init__(self) -> None:
        self.device_ids: tuple[int, ...] = ()
        self.launches: list[Launch] = []
        self.stopped, self.error = False, ""
        self._changed = threading.Condition()
        self._entered: Counter[int] = Counter()
        self._steps = self._skipped = 0

    def stop(self, error: str = "") -> None:
        with self._changed:
            if not self.stopped:
                self.stopped, self.error = True, error
            self._changed.notify_all()

    def guard(self, action: Callable[[], Any], blank: Callable[[], Any], source: Source | None) -> Any:
        """After a stop, every device runs on to the end on blanks: an exception could strand the others in XLA."""
        if not self.stopped:
            try:
                return action()
            except Exception as error:
                where = f" at {source}" if source and source.line else ""
                cause = error if isinstance(error, ShardlensError) else f"{type(error).__name__}: {error}"
                self.stop(f"The kernel failed{where}. {cause}")
        self._skipped += 1
        if self._skipped > _MAX_STEPS:  # It is in a loop that blanks do not end.
            raise Stopped
        return blank()

    def enter(self, device: int, devices: int, cores: int) -> None:
        """The first device to enter a kernel starts a new launch."""
        if cores > 1:
            raise ShardlensError(f"It runs on {cores} cores of each chip, and only one can be watched. Use one core.")
        with self._changed:
            self._entered[device] += 1
            if self._entered[device] > len(self.launches):
                self._launch = Launch([[] for _ in range(devices)], self.device_ids[:devices], barriers={_ENTRY})
                self._state, self._inside = LaunchState(self._launch), set(range(devices))
                self._layouts: dict[tuple[int, int], tuple[tuple[int, ...], int]] = {}
                """The shape and item size of each device's buffers."""
                self.launches.append(self._launch)

    def leave(self, device: int) -> None:
        """The interpreter's memory serves one launch at a time, so all leave together."""
        with self._changed:
            inside = self._inside
            inside.discard(device)
            if not inside:
                reset_interpreter()
            self._block(lambda: not inside)

    def name(self, name: str, ids: np.ndarray, *, is_semaphore: bool) -> None:
        names = self._launch.semaphores if is_semaphore else self._launch.buffers
        for index, id_ in np.ndenumerate(ids):
            names.setdefault(int(id_), f"{name}{list(index) or ''}")

    def barrier(self, semaphore: int) -> None:
        self._launch.semaphores[semaphore] = "barrier"
        self._launch.barriers.add(semaphore)

    def allocate(self, device: int, buffer: int, value: np.ndarray) -> None:
        self._layouts[device, buffer] = value.shape, value.itemsize
        self.take(device, KernelStep("allocate", region=BufferRegion(buffer)))

    def meet(self, device: int) -> None:
        """Pallas's own barrier."""
        devices = len(self._launch.steps)
        for peer in range(devices):
            self.take(device, KernelStep("signal", peer=peer, semaphore=_ENTRY, amount=1))
        self.take(device, KernelStep("wait", semaphore=_ENTRY, amount=devices))

    def take(self, device: int, step: KernelStep, *, in_bytes: bool = False) -> None:
        """Record a step, and hold the device until it can take it. With `in_bytes`, its semaphores count bytes."""
        with self._changed:
            self._steps += 1
            if self._steps > _MAX_STEPS:
                raise ShardlensError(
                    f"It takes more than {_MAX_STEPS:,} steps, which is the limit. Watch a smaller grid or fewer "
                    "devices, or look for a loop that never ends."
                )
            if in_bytes:
                self._launch.byte_semaphores.update({step.semaphore, step.send_semaphore} - {None})
            self._launch.steps[device].append(step)
            if step.kind == "wait":
                self._block(lambda: self._state.next_step(device))
            self._state.take(device)
            if step.raises(device):
                self._changed.notify_all()

    def _block(self, until: Callable[[], object]) -> None:
        blocked = {device for device, _ in self._state.pending() if not self._state.next_step(device)}
        if blocked and blocked == self._inside:
            self.stop()  # A deadlock.
        self._changed.notify_all()
        self._changed.wait_for(lambda: self.stopped or until())
        if self.stopped:
            raise Stopped

    def peer(self, device: int, peer: int | None) -> int:
        """The device that a signal or a copy goes to. None means its own."""
        devices = len(self._launch.steps)
        if peer is not None and not 0 <= peer < devices:
            raise ShardlensError(
                f"It sends to position {peer}, in a mesh of {plural(devices, 'device')}. `device_id` counts "
                "positions in the mesh from 0, not the ids of `jax.devices()`; wrap a neighbour's round with `%`."
            )
        return device if peer is None else peer

    def region(self, device: int, buffer: int, index: Iterable[int | range]) -> BufferRegion:
        """Whole dimensions at the end are dropped, so that a region has one spelling."""
        parts, shape = list(index), self._layouts[device, buffer][0]
        while parts and parts[-1] == range(shape[len(parts) - 1]):
            parts.pop()
        return BufferRegion(buffer, tuple(parts))

    def copied_bytes(self, device: int, *ends: BufferRegion) -> int:
        """The size of a copy, whose two ends must lie within their buffers and be equally large."""
        size, room = (self._size(device, region) for region in ends)
        if size != room:
            raise ShardlensError(
                f"It copies {plural(size, 'byte')} to a place for {room:,}. Give both ends the same shape."
            )
        return size

    def _size(self, device: int, region: BufferRegion) -> int:
        shape, item_size = self._layouts[device, region.buffer]
        parts = [range(each, each + 1) if isinstance(each, int) else each for each in region.index]
        for part, length in zip(parts, shape, strict=False):
            if part and (part[0] < 0 or part[-1] >= length):
                raise ShardlensError(
                    f"A copy uses index {part[0] if part[0] < 0 else part[-1]} of a dimension of {length} in "
                    f"`{self._launch.buffers.get(region.buffer, 'a buffer')}`. Keep indices from 0 to {length - 1}."
                )
        return math.prod(map(len, parts)) * math.prod(shape[len(parts) :]) * item_size
