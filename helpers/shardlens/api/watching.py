"""`watch`: run a function, and record what each device holds at every step."""

import linecache
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import jax

from shardlens.analysis.traffic.attribution.partitioned import Steps
from shardlens.api.arguments import require_function, require_timeout, whole_number
from shardlens.model.errors import ShardlensError
from shardlens.model.hlo.shapes import array
from shardlens.model.source import is_library
from shardlens.model.units import printable
from shardlens.model.watched_steps import StepLog, WatchedStep
from shardlens.readers.hlo import read_hlo
from shardlens.runtime.compat.backends import ambient_mesh
from shardlens.runtime.compat.retracing import retraced_once
from shardlens.runtime.compat.versions import require_supported_jax
from shardlens.runtime.compile.from_jax import compile_function
from shardlens.runtime.compile.function_names import name_of
from shardlens.runtime.observe import stateful_call
from shardlens.runtime.observe.step_collectives import ScopedCollective
from shardlens.runtime.observe.step_recorder import StepRecorder, require_small, trace_call
from shardlens.runtime.process.cpu_devices import StandInPacker
from shardlens.runtime.process.shipping import CannotShip, Pickled, run_in_worker
from shardlens.runtime.process.worker import WorkerLost
from shardlens.views.arrays.step_frames import FramedRun
from shardlens.views.arrays.step_picture import draw_frame_at, draw_strip
from shardlens.views.arrays.step_table import step_blocks
from shardlens.views.drawing.document import Block, Displayed
from shardlens.views.drawing.live_or_still import WIDGET_VIEW, LiveOrStill
from shardlens.views.drawing.picture import Picture

_OPTIMIZATIONS = "jax_disable_most_optimizations"


class WatchedRun(LiveOrStill, Displayed):
    """One run of a function, step by step. It is a player in a notebook, and a table in a terminal."""

    result: Any
    """What a plain call returns."""
    steps: tuple[WatchedStep, ...]
    """In the order that they ran."""
    notes: tuple[str, ...]
    """What is left out, such as the middle of a long loop."""

    def __init__(self, result: Any, log: StepLog) -> None:
        self.result, self.steps, self.notes, self._log = result, log.steps, log.notes, log

    def _blocks(self) -> Sequence[Block]:
        return step_blocks(self._log)

    @cached_property
    def _framed(self) -> FramedRun:
        return FramedRun(self._log)

    def picture(self, step: int | None = None) -> Picture:
        """What the player shows for the line of `steps[step]`. With no step, a strip of the run's main moments."""
        if not self.steps:
            raise ShardlensError("This run has no step to draw. Watch a function that computes with its arguments.")
        if step is None:
            return draw_strip(self._framed)
        step = whole_number("step", step, -len(self.steps), len(self.steps) - 1) % len(self.steps)
        return draw_frame_at(self._framed, sum(frame.first <= step for frame in self._framed.frames) - 1)

    def _ipython_display_(self) -> None:
        from IPython import get_ipython

        if hasattr(get_ipython(), "kernel"):
            super()._ipython_display_()
        else:
            print(self)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        if not self.steps:
            return {"text/plain": repr(self), "text/html": self._repr_html_()}, {}
        try:
            from shardlens.views.arrays.step_player import step_player
        except ImportError:
            return self.picture()._repr_mimebundle_()
        invitation = "▶ These are pictures from a player. Run the cell to step through every line."
        data, metadata = draw_strip(self._framed, invitation)._repr_mimebundle_()
        view = {"version_major": 2, "version_minor": 0, "model_id": step_player(self._framed).model_id}
        return data | {WIDGET_VIEW: view}, metadata


def watch(fn: Callable[..., Any] | None = None, /, *args: Any, timeout: float = 30) -> WatchedRun:
    """Run `fn(*args)`, and record each operation: its line, its type, each device's values, and its collective.

    `fn` may be a plain, jitted, shard_mapped or pmapped function, or a gradient of one. It runs in another process, on
    copies of the arguments, for at most `timeout` seconds. Of a long loop, the first and last iterations are kept.
    With no function, it watches the call on which `assert_same` has just failed.
    """
    if fn is None and not args:
        failed = getattr(sys, "last_value", None)
        if not isinstance(failed, ShardlensError) or not hasattr(failed, "watch"):
            raise ShardlensError(
                "The last error did not come from sl.assert_same, so there is no call to watch. Write sl.watch(f, x)."
            )
        return failed.watch(timeout=timeout)
    require_function(fn, "sl.watch")
    assert fn is not None
    require_timeout(timeout)
    require_supported_jax()
    stateful_call.check_has_values(args)
    require_small(sum(each.nbytes for each in stateful_call.arrays_in(args).values()))
    mesh = ambient_mesh()
    placed = [leaf.sharding for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array)]
    devices: list[Any] = [jax.devices()[0], *(device for sharding in placed for device in sharding.device_set)]
    on_cpu = all(device.platform == "cpu" for device in devices + (list(mesh.devices.flat) if mesh else []))
    work = partial(_watch_here, fn, args, mesh, on_cpu, jax.config.values[_OPTIMIZATIONS])
    try:
        log, result = run_in_worker(work, min(timeout, 1e6), StandInPacker)
    except CannotShip as error:
        raise ShardlensError(
            f"sl.watch runs the function in another process, and cannot send it there ({error}). Let it use nothing "
            "that only this process has, such as a lock, an open file or a primitive of your own."
        ) from None
    except WorkerLost as lost:
        raise ShardlensError(_why_lost(lost, timeout)) from None
    except ShardlensError:
        raise
    except Exception as error:
        raised = error
    else:
        with suppress(CannotShip):
            if result is not None:
                return WatchedRun(result.open(), log.open())
        return WatchedRun(_plain_call(fn, args), log.open())  # It is known to end by now.
    trace_call(fn, args)  # Raised here, the error has the user's lines in its traceback.
    raise raised


def _plain_call(fn: Callable[..., Any], args: tuple) -> Any:
    return stateful_call.call(retraced_once(fn), stateful_call.placed_copies(args)).result


def _watch_here(
    fn: Callable[..., Any], args: tuple, mesh: Any, on_cpu: bool, unoptimized: bool
) -> tuple[Pickled, Pickled | None]:
    """The steps, and the result if it can be sent back."""
    with jax.set_mesh(mesh):
        try:
            traced = trace_call(fn, args)
        except Exception as error:
            _plain_call(fn, args)
            said = str(error).strip().partition("\n")[0]
            raise ShardlensError(
                f"sl.watch traces the function as jax.jit does, and this one runs only eagerly ({said:.200}). "
                "Watch the part of it that can be jitted, with no jax.set_mesh and no `if` on an array's value."
            ) from None
        log = StepRecorder(*traced).record(name_of(fn), _partition, on_cpu=on_cpu)
        if not on_cpu:
            return Pickled.of(log), None
        usual = jax.config.values[_OPTIMIZATIONS]
        jax.config.update(_OPTIMIZATIONS, unoptimized)  # They can change a result's last bits.
        try:
            result = _plain_call(fn, args)
        finally:
            jax.config.update(_OPTIMIZATIONS, usual)
    with suppress(CannotShip):
        return Pickled.of(log), Pickled.of(result)
    return Pickled.of(log), None


def _partition(lowered: jax.stages.Lowered) -> list[ScopedCollective]:
    """Compile, and list the collectives as the partitioner made them: none is merged or moved yet."""
    compiled = compile_function(lowered, (), {}, None).compilation
    graph, found = read_hlo(compiled.stages["partitioned"], compiled.tags), []
    for each in Steps(graph).all():
        sent, own = each.instruction, graph.origin(each.instruction).identity
        readers = [(user.scope, at.parent is sent.parent) for user, at in zip(each.users, each.readers, strict=True)]
        given = [operand for at in each.readers for operand in at.operands if graph.origin(operand).identity == own]
        shapes = {held.dims for operand in given if (held := array(operand.shape))}
        found.append(ScopedCollective(sent.kind or "", each.groups, each.own.scope, readers, shapes))
    return found


def _why_lost(lost: WorkerLost, timeout: float) -> str:
    own = next((source for source in lost.stack if not is_library(source.file)), None)
    where = f" It had reached {own}: {printable(linecache.getline(own.file, own.line).strip())}" if own else ""
    if not lost.timed_out:
        return f"The process that ran the function {lost.how}. This one is unharmed.{where}\n{lost.last_words}".strip()
    cause = "a collective that only some devices reach" if lost.idle else "a loop that never ends"
    return (
        f"The function did not finish in {timeout:g} s, so sl.watch stopped it. Look for {cause}. If it is only slow, "
        f"give timeout={10 * timeout:g}.{where}"
    )
