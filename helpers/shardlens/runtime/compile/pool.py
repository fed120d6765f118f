"""Compile several programs at once, each in a worker of its own."""

import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import jax
import numpy as np
import psutil

from shardlens.model.errors import ShardlensError
from shardlens.model.limits import MAX_CPU_DEVICES_COMPILED
from shardlens.model.topology import Topology
from shardlens.runtime.compile.progress_line import QUIET, ProgressLine
from shardlens.runtime.compile.xla import CpuDevices
from shardlens.runtime.process.worker import ASSIGNED, WORKER, Worker
from shardlens.runtime.targets import target_compilers

CORES_EACH = 2
"""The compiler has threads of its own."""
BYTES_EACH = 4 << 30

_Result = TypeVar("_Result")


def room_for_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores // CORES_EACH, psutil.virtual_memory().available // BYTES_EACH))


@contextmanager
def scratch_mesh(sizes: dict[str, int], types: tuple[jax.sharding.AxisType, ...]) -> Iterator[Any]:
    """Set a mesh on CPU devices of its own, whatever devices this process has. One too large for that is abstract."""
    shape = tuple(sizes.values())
    count = int(np.prod(shape))
    if count > MAX_CPU_DEVICES_COMPILED:
        abstract = jax.sharding.AbstractMesh(shape, tuple(sizes), types)
        with jax.set_mesh(None), jax.sharding.use_abstract_mesh(abstract):
            yield abstract
    else:
        mesh = jax.sharding.Mesh(np.reshape(CpuDevices(count).find(), shape), tuple(sizes), types)
        with jax.set_mesh(mesh):
            yield mesh


@cache
def _extra_worker(number: int) -> Worker:
    return Worker()


def run_jobs(
    makers: Sequence[Callable[[], Callable[[], _Result]]], workers: int, topology: Topology
) -> dict[int, _Result]:
    """Run jobs side by side under a progress bar. Gives their results by number, and after Ctrl-C those that are done.

    Each of `makers` makes one job. It runs the user's code, so it is called in the user's thread, and only when a
    worker is free. The shared worker takes jobs at once, and the others when they have loaded the compiler.
    """
    compiler = target_compilers.compiler_of(topology.chip)
    workers = 1 if compiler.is_installed() and compiler.is_held() else min(workers, len(makers))
    free: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    threads: dict[Worker, threading.Thread] = {}
    results: dict[int, _Result] = {}
    errors: list[Exception] = []
    line = ProgressLine()

    def show(done: int, end: str = "") -> None:
        line.show(f"Compiling for {topology} [{'#' * (20 * done // len(makers)):.<20}] {done} of {len(makers)},", end)

    def start(task: Callable[..., None], worker: Worker, *args: Any) -> None:
        threads[worker] = threading.Thread(target=task, args=(worker, *args), name="shardlens sweep", daemon=True)
        threads[worker].start()

    def load(worker: Worker) -> None:
        with suppress(ShardlensError):  # The shared worker will meet the same fault, and tell of it.
            worker.call(target_compilers.load_compiler, topology)
            free.put(worker)

    def run(worker: Worker, number: int, job: Callable[[], _Result]) -> None:
        ASSIGNED.set(worker)
        QUIET.set(True)
        try:
            results[number] = job()
        except Exception as error:
            errors.append(error)
        free.put(worker)

    def next_free() -> Worker:
        while not errors:
            show(len(results))
            with suppress(queue.Empty):
                return free.get(timeout=0.2)
        raise errors[0]

    def hand_out() -> None:
        WORKER.start()
        free.put(WORKER)
        for number in range(1, workers):
            start(load, _extra_worker(number))
        for number, make in enumerate(makers):
            start(run, next_free(), number, make())
        while len(results) < len(makers):
            next_free()

    try:
        hand_out()  # Written out here, the loop lets an interrupt slip past the handlers on Python 3.13.
    except KeyboardInterrupt:
        pass
    finally:
        finished = dict(results)  # A compile that is stopped after this has not failed.
        with suppress(KeyboardInterrupt):
            _stop(threads, interrupted=len(finished) < len(makers))
        show(len(finished), "\n")
    return finished


def _stop(threads: dict[Worker, threading.Thread], *, interrupted: bool) -> None:
    """End the extra workers, and after an interrupt whatever is being compiled."""
    for worker, thread in threads.items():
        while thread.is_alive():
            if interrupted or worker is not WORKER:
                worker.stop()
            thread.join(0.1)
        if worker is not WORKER:
            worker.stop()
