"""Record the steps of a call. The function is traced once, and its jaxpr is replayed twice.

The first replay has a probe on every array. Compiling it tells how each one lies, and which collectives the compiler
adds for which operation. The second has a tap on every array, and runs.
"""

import bisect
import linecache
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from shardlens.model.errors import ShardlensError
from shardlens.model.units import format_bytes, plural
from shardlens.model.watched_steps import MOST_BYTES, MOST_STEPS, StepCollective, StepLog, WatchedArray, WatchedStep
from shardlens.runtime.compat.replay import LOOP, Replay, ReplayPoint, lines_of_custom_rules
from shardlens.runtime.compat.retracing import retraced
from shardlens.runtime.compat.stages import lowering_facts
from shardlens.runtime.compat.taps import probe, tap
from shardlens.runtime.observe import stateful_call
from shardlens.runtime.observe.step_arrays import TappedValue, WatchedOperation
from shardlens.runtime.observe.step_collectives import ScopedCollective, added_collectives, senders_of, written_by

Path = tuple[int, ...]
_CASTS = ("pvary", "preduced", "convert_element_type", "reshard", "stage", "platform_index")


def trace_call(fn: Callable[..., Any], args: tuple) -> tuple[Any, list[Any]]:
    """The jaxpr of `fn(*args)`, traced afresh on copies, and the arrays that it takes."""
    flat, arrays, _ = stateful_call.as_function_of_arrays(retraced(fn), stateful_call.placed_copies(args))
    with lines_of_custom_rules():
        return jax.jit(flat).trace(*arrays).jaxpr, arrays


class StepRecorder(Replay):
    """Puts a probe on every array, or, once `keep` is known, a tap."""

    def __init__(self, jaxpr: Any, arrays: list[Any]) -> None:
        super().__init__(jaxpr, arrays)
        meshes, self._devices, _ = lowering_facts(self.jitted(shown=False).lower(*self.args))
        self._ids = tuple(device.id for device in self._devices)
        meshes = [mesh.abstract_mesh for mesh in meshes if mesh.size == len(self._ids) and not mesh.empty]
        self._mesh = next((mesh for mesh in meshes if not mesh.manual_axes), None) or jax.sharding.get_abstract_mesh()
        self._values: dict[Path, TappedValue] = {}
        self._operations: dict[Path, WatchedOperation] = {}
        self._constants: set[TappedValue] = set()
        """Scalars of the code, which have only been given a type."""
        self._counts: set[tuple[bool, int]] = set()
        """Whether the last iterations of each `while_loop` could be shown, and how many it took."""
        self._distinct: dict[tuple[Any, ...], np.ndarray] = {}

    def record(self, name: str, partition: Callable[[Any], Sequence[ScopedCollective]], *, on_cpu: bool) -> StepLog:
        """Run the program, unless it is too large. `partition` compiles a Lowered and lists its collectives.

        If the user's devices are not `on_cpu`, the shards name them by number.
        """
        probed = self.jitted().trace(*self.args)
        if self._most_steps(1) > MOST_STEPS:
            raise _too_many()
        require_small(self._most_bytes(1))
        self.keep = keep = bisect.bisect(range(1, MOST_STEPS), False, key=self._is_too_large)
        sent = partition(probed.lower()) if len(self._ids) > 1 else ()
        jax.block_until_ready(self.jitted()(*self.args))
        jax.effects_barrier()
        arrays = {value: value.arrays(self._devices if on_cpu else self._ids) for value in self._values.values()}
        added = added_collectives(sent, self._operations.values())
        ordered = dict(found for each in self._operations.values() for found in _steps(each, arrays, added))
        steps = tuple(ordered[key] for key in sorted(ordered))
        lines = {step.source.file: linecache.getlines(step.source.file) for step in steps if step.source}
        return StepLog(name, steps, lines, tuple(self._notes(keep, added.get(None, ()), on_cpu)))

    def look(self, at: ReplayPoint, value: Any, slot: int) -> TappedValue | None:
        aval, manual = jax.typeof(value), jax.sharding.get_abstract_mesh()
        if not isinstance(aval, jax.core.ShapedArray) or aval.dtype == jax.dtypes.float0:
            return None
        if not isinstance(value, jax.core.Tracer) and not aval.shape:
            return None
        if id(value) not in at.seen:
            own = aval.sharding.mesh
            on = manual if manual.manual_axes else self._mesh if own.empty or own.size != len(self._ids) else own
            found = self._values.setdefault((*at.path, slot), TappedValue(aval, at, on, self._ids))
            at.seen[id(value)] = value, found  # While it lives, no other has its id.
            if self.keep is not None:
                padded = _padded(value, found.tiles[0]) if found.tiles else value
                tap(padded, at.counters, on, found.spec, partial(self._hear, found))
            elif not on.are_all_axes_manual and self._ids[1:] and not found.unreduced:
                probe(value, lambda *tiles: setattr(found, "tiles", tiles))
        return at.seen[id(value)][1]

    def _hear(self, found: TappedValue, position: Any, part: np.ndarray, *counters: Any) -> None:
        data = part.tobytes()  # Copies share one array.
        kept = self._distinct.setdefault((data, part.dtype, part.shape), np.ndarray(part.shape, part.dtype, data))
        found.held.setdefault(tuple(map(int, counters)), {})[int(position)] = kept

    def visit(self, at: ReplayPoint, name: str, params: dict[str, Any], operands: list, results: list) -> None:
        operands = [each for each in operands if each and each not in self._constants]
        results = [each for each in results if each]
        if name in _CASTS and not operands:
            self._constants.update(results)
        elif results:
            self._operations[at.path] = WatchedOperation(at, name, params, operands, results)
        if len(self._operations) > MOST_STEPS:
            raise _too_many()

    def counted(self, iterations: Any, repeatable: bool) -> None:
        if self.keep is not None:
            manual = jax.sharding.get_abstract_mesh()
            on = manual if manual.manual_axes else self._mesh
            tap(iterations, (), on, jax.P(), lambda _, count: self._counts.add((repeatable, int(count))))

    def _most_steps(self, keep: int) -> int:
        return sum(len(each.results) * each.at.times_shown(keep) for each in self._operations.values())

    def _most_bytes(self, keep: int) -> int:
        return sum(value.nbytes * value.at.times_shown(keep) for value in self._values.values())

    def _is_too_large(self, keep: int) -> bool:
        return self._most_steps(keep) > MOST_STEPS or self._most_bytes(keep) > MOST_BYTES

    def _notes(self, keep: int, between_steps: Sequence[StepCollective], on_cpu: bool) -> Iterator[str]:
        scans = {length or 0 for each in self._operations.values() for length in each.at.lengths}
        limits = f"To stay within {MOST_STEPS:,} steps and {format_bytes(MOST_BYTES)}"
        if (longest := max([0, *scans, *(count for whole, count in self._counts if whole)])) > 2 * keep:
            yield (
                f"{limits}, only the first {keep:,} and the last {plural(keep, 'iteration')} of each loop are kept. "
                f"The longest ran {longest:,}."
            )
        if any(count >= keep for whole, count in self._counts if not whole):
            yield f"{limits}, a while_loop that takes a Ref keeps only its first {plural(keep, 'iteration')}."
        if kinds := ", ".join(sorted({each.kind for each in between_steps})):
            yield f"The compiler also sends data between steps ({kinds}). sl.inspect tells where and why."
        if not on_cpu:
            yield (
                "The steps ran on CPU devices that stand in for your chips, with the CPU's compiler. The result is the "
                "chips'."
            )


def _steps(
    operation: WatchedOperation,
    arrays: dict[TappedValue, dict[Path, WatchedArray]],
    added: dict[str | None, list[StepCollective]],
) -> Iterator[tuple[Path, WatchedStep]]:
    """Each time that it ran, with a key that sorts in the order of the run."""
    at, name, _, operands, results = operation
    written = written_by(operation)
    for n, value in enumerate(results):
        collectives = (*added.get(at.scope, ()), *filter(None, [written])) if written or not n else ()
        for iteration, array in arrays[value].items():
            given = tuple(arrays[each][iteration[: len(each.at.lengths)]] for each in operands)
            if name == "jit" and not collectives and given and given[0].type == array.type:
                continue
            senders = senders_of(operation, collectives, given, array)
            step = WatchedStep(at.source, name, array, given, collectives, senders, at.backward, iteration, at.unused)
            counts = iter(iteration)
            yield (*(next(counts) if part == LOOP else part for part in at.path), n), step


def _padded(value: Any, cuts: Sequence[int]) -> Any:
    """XLA can fail to gather an array that it has cut unevenly. The padding lies outside every shard."""
    missing = [(0, -size % cut) for size, cut in zip(value.shape, cuts, strict=True)]
    return jax.numpy.pad(value, missing, "empty") if any(after for _, after in missing) else value


def _too_many() -> ShardlensError:
    return ShardlensError(
        f"This function takes more than {MOST_STEPS:,} steps, even with only the first and last iteration of each "
        "loop. Watch a part of it, such as one layer, or write a long Python loop as `jax.lax.scan`."
    )


def require_small(size: int) -> None:
    if size > MOST_BYTES:
        raise ShardlensError(
            f"sl.watch keeps every array of a run, up to {format_bytes(MOST_BYTES)}, and this needs at least "
            f"{format_bytes(size)}. Watch it on smaller arrays. sl.inspect tells what it sends at any size."
        )
