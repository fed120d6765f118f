"""Turn whatever the user hands over into JAX's stages, without running anything."""

import contextlib
import functools
import inspect
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from shardlens.model.errors import ShardlensError
from shardlens.model.mesh import Mesh
from shardlens.model.topology import Target
from shardlens.runtime.compat import backends, patches, retracing
from shardlens.runtime.compile.function_names import name_of

_UNNAMED_PMAP_AXIS = "_internal_pmap_axis_name"


@dataclass(frozen=True)
class Lowering:
    """A lowered program, and what a `Lowered` does not keep of where it came from."""

    lowered: jax.stages.Lowered
    traced: jax.stages.Traced | None
    run: Callable[..., Any]
    name: str | None = None
    notes: tuple[str, ...] = ()


def jax_stage(stage: Any, kind: type) -> Any:
    """The JAX stage of this kind that `stage` is, or wraps as flax's stages do; else None."""
    inner = getattr(stage, kind.__name__.lower(), None)
    return next((candidate for candidate in (stage, inner) if isinstance(candidate, kind)), None)


def lower_call(fn: Any, args: tuple, kwargs: dict[str, Any], target: Target | None) -> Lowering:
    """Trace and lower `fn(*args, **kwargs)`, for the target's platform or else for the arguments' devices."""
    bound: tuple = ()
    while True:  # What is jitted already is never jitted again: that would lose its donated and static arguments.
        if isinstance(fn, functools.partial) and _own_lower(fn.func):
            fn, bound, kwargs = fn.func, (*fn.args, *bound), fn.keywords | kwargs
        elif inspect.ismethod(fn) and _own_lower(fn.__func__):
            fn, bound = fn.__func__, (fn.__self__, *bound)
        else:
            break
    name, positional = name_of(fn), (*bound, *args)
    mesh = None if _is_pmapped(fn) else backends.ambient_mesh()  # pmap makes its own mesh, and raises under another.

    def scope() -> contextlib.AbstractContextManager:
        return contextlib.nullcontext() if backends.ambient_mesh() == mesh else jax.set_mesh(mesh)

    def call(*given: Any, **named: Any) -> Any:
        with scope():
            return fn(*given, **named)

    with scope():
        if not _own_lower(fn):
            fn, traced = _jit_and_trace(fn, positional, kwargs)
        else:
            traced = _trace(fn, positional, kwargs)
        if target or hasattr(fn, "trace"):
            lowered = lower(traced, target)
        else:
            try:
                lowered = jax_stage(fn.lower(*positional, **kwargs), jax.stages.Lowered)
            except ValueError as error:
                if "AbstractMesh" not in str(error):
                    raise
                lowered = lower(traced, None)  # That needs a platform, which a wrapper's `.lower` does not take.
    return Lowering(lowered, traced, runner(lambda: call, lowered, args, kwargs, bound), name)


def _own_lower(fn: Any) -> bool:
    """`jax.grad` and `functools.wraps` copy a pmapped function's `.lower` to their wrapper, where it is wrong."""
    lower = getattr(fn, "lower", None)
    return callable(lower) and lower is not getattr(getattr(fn, "__wrapped__", None), "lower", None)


def _is_pmapped(fn: Any) -> bool:
    return _own_lower(fn) and not hasattr(fn, "trace") and getattr(fn.lower, "__module__", "").startswith("jax.")


def _jit(fn: Callable, args: tuple, kwargs: dict[str, Any], *, trace_numbers: bool) -> Any:
    """Jit `fn`, with those arguments static that hold nothing to trace, such as strings."""

    def static(argument: Any) -> bool:
        leaves = jax.tree.leaves(argument)
        if any(hasattr(leaf, "dtype") and not isinstance(leaf, type) for leaf in leaves):
            return False
        return bool(leaves) and not (trace_numbers and all(isinstance(leaf, numbers.Number) for leaf in leaves))

    return jax.jit(
        fn,
        static_argnums=[i for i, argument in enumerate(args) if static(argument)],
        static_argnames=[name for name, argument in kwargs.items() if static(argument)],
    )


def _jit_and_trace(fn: Callable, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, jax.stages.Traced]:
    """Python's numbers are traced as `jax.jit` would trace them, unless one is needed as an axis or a shape."""
    fn = retracing.retraced(fn)  # Its helpers and globals may have changed since it was last traced.
    jitted = _jit(fn, args, kwargs, trace_numbers=True)
    try:
        return jitted, jitted.trace(*args, **kwargs)
    except TypeError:
        if not any(type(leaf) in (int, bool, float) for leaf in jax.tree.leaves((args, kwargs))):
            raise
    jitted = _jit(fn, args, kwargs, trace_numbers=False)
    return jitted, jitted.trace(*args, **kwargs)


class _Traced(BaseException):
    """Carries a trace out of another library's code."""


def _trace(fn: Any, args: tuple, kwargs: dict[str, Any]) -> jax.stages.Traced:
    """Trace a function that has `.lower`. One with no `.trace`, such as equinox's, is stopped as it begins to lower."""

    def stop(traced: jax.stages.Traced, **_: Any) -> None:
        raise _Traced(traced)

    if hasattr(fn, "trace"):
        return jax_stage(fn.trace(*args, **kwargs), jax.stages.Traced)
    if not _is_pmapped(fn):
        try:
            with patches.patched_in_this_thread(jax.stages.Traced, "lower", stop):
                fn.lower(*args, **kwargs)
        except _Traced as stopped:
            return stopped.args[0]
    return _jit(fn, args, kwargs, trace_numbers=False).trace(*args, **kwargs)


def lower(traced: jax.stages.Traced, target: Target | None) -> jax.stages.Lowered:
    """Lower a traced function for the target's platform, or else for its own devices.

    Over an AbstractMesh it has none, and gets the CPU.
    """
    platforms = (target.chip.platform,) if target else None
    try:
        with patches.kernel_costs_kept():
            return traced.lower(lowering_platforms=platforms)
    except (RuntimeError, ValueError) as error:
        if target and "require devices to be present" in str(error):
            with patches.kernel_costs_kept(), patches.partitioning_without_devices():
                return traced.lower(lowering_platforms=platforms)
        if target or "AbstractMesh" not in str(error):
            raise
        return traced.lower(lowering_platforms=("cpu",))


def runner(
    function: Callable[[], Any], stage: Any, args: tuple, kwargs: dict[str, Any], bound: tuple = ()
) -> Callable[..., Any]:
    """Make `report.run`, which calls `function()` on the arguments that it is given, or else on these.

    `bound` are those that a partial or a method puts first. If `stage` donates arguments, it gets copies, so that the
    user's arrays live on.
    """

    def run(*given: Any, **named: Any) -> Any:
        if not (given or named):
            given, named = args, kwargs
        fn, leaves = function(), jax.tree.leaves((given, named))
        if not (given or named) and stage.in_tree.num_leaves and isinstance(fn, jax.stages.Compiled):
            raise ShardlensError("A Lowered or a Compiled does not keep its arguments. Pass them: report.run(*args).")
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
            raise ShardlensError("A ShapeDtypeStruct has no values to run on. Pass real arrays: report.run(*args).")
        given, named = (*bound, *given), kwargs | named
        if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in jax.tree.leaves((given, named))):
            raise ShardlensError("An argument has been donated or deleted since. Pass new arrays: report.run(*args).")
        if stage.donate_argnums:
            with jax.set_mesh(None):
                given, named = jax.tree.map(lambda x: x.copy() if isinstance(x, jax.Array) else x, (given, named))
        return fn(*given, **named)

    return run


def describe_meshes(meshes: Iterable[Any], devices: Sequence[Any] = ()) -> tuple[Mesh, ...]:
    """The distinct meshes in the model's terms. An abstract mesh lies on `devices`."""
    found: dict[Mesh, None] = {}
    for mesh in dict.fromkeys(meshes):
        if not mesh.empty:
            on = list(mesh.devices.flat) if isinstance(mesh, jax.sharding.Mesh) else devices
            names = tuple("pmap" if name == _UNNAMED_PMAP_AXIS else str(name) for name in mesh.axis_names)
            ids = tuple(device.id for device in on) if len(on) == mesh.size else None
            found[Mesh(names, tuple(mesh.axis_sizes), ids)] = None
    return tuple(found)
