"""What another process needs to take over JAX's arrays, configuration and registered types."""

import dataclasses
import gc
from functools import partial
from itertools import pairwise, takewhile
from typing import Any

import jax

from shardlens.runtime.compat.versions import private_api

with private_api:
    from jax._src import dispatch, pjit, tree_util
    from jax._src.array import ArrayImpl


@private_api
def is_primitive(value: Any) -> bool:
    from jax.extend import core

    return isinstance(value, core.Primitive)


@private_api
def array_parts(value: Any) -> list[jax.Array] | None:
    """Each device's own part of a plain array. Keys, and unreduced arrays from JAX 0.12 on, wrap such an array."""
    return list(value._arrays) if type(value) is ArrayImpl else None


@private_api
def array_from_parts(aval: Any, sharding: jax.sharding.Sharding, parts: list[Any], committed: bool) -> jax.Array:
    """Put an array together from each device's part.

    The public `make_array_from_single_device_arrays` commits the array, and loses a weak type.
    """
    # From JAX 0.12.2 on a type has a layout, and a pickled one no longer equals the default.
    aval = jax.core.ShapedArray(
        aval.shape, aval.dtype, aval.weak_type, sharding=aval.sharding, memory_space=aval.memory_space
    )
    return ArrayImpl(aval, sharding, parts, committed=committed)


@private_api
def jit_parts(value: Any) -> tuple[Any, Any] | None:
    """The function under a `jax.jit` and its settings. JAX's own pickle of one loses `.lower` and `.trace`."""
    from jax._src.lib import _jax

    return (value._fun, value._jit_info) if isinstance(value, _jax.PjitFunction) else None  # type: ignore[attr-defined]


@private_api
def jit_from_parts(function: Any, settings: Any) -> Any:
    return pjit._cpp_pjit(function, settings)


@private_api
def pytree_rule(kind: type) -> tuple[Any, Any] | None:
    """The functions that flatten and unflatten a type, if it is registered as a pytree node."""
    if isinstance(table := getattr(tree_util, "_registry", None), dict):
        entry = table.get(kind)
        return entry and (entry.to_iter, entry.from_iter)
    if not tree_util.default_registry.is_node(kind):
        return None
    # From JAX 0.12.2 on only jaxlib keeps the rules. It shows the garbage collector each type twice, and then its two
    # functions, or the names of a dataclass's fields.
    held: list[Any] = [*gc.get_referents(tree_util.default_registry), None]
    start = next((at + 2 for at, (one, other) in enumerate(pairwise(held)) if one is kind is other), None)
    if start is None:  # A named tuple needs no rule.
        return None
    rule = [one for one, _ in takewhile(lambda pair: not _is_entry(*pair), pairwise(held[start:]))]
    if rule and all(map(callable, rule)):
        return rule[0], rule[1]
    if not rule and not dataclasses.is_dataclass(kind):  # Nor does a built-in container.
        return None
    blank: Any = object.__new__(kind)
    for name in rule:
        object.__setattr__(blank, name, name)
    data, meta = map(tuple, tree_util.default_registry.flatten_one_level(blank))
    return partial(_flatten_fields, data, meta), partial(_unflatten_fields, kind, data + meta)


def _is_entry(one: Any, other: Any) -> bool:
    return one is other and isinstance(one, type)


def _flatten_fields(data: tuple[str, ...], meta: tuple[str, ...], node: Any) -> tuple[tuple, tuple]:
    return tuple(getattr(node, name) for name in data), tuple(getattr(node, name) for name in meta)


def _unflatten_fields(kind: type, names: tuple[str, ...], meta: tuple, data: Any) -> Any:
    return kind(**dict(zip(names, (*data, *meta), strict=True)))


class _PytreeTypes:
    def __contains__(self, kind: type) -> bool:
        return jax.tree_util.default_registry.is_node(kind)


@private_api
def keep_flax_importable() -> None:
    """Put back the table of pytree types that JAX 0.12.2 has dropped, and that Flax up to 0.12.12 imports."""
    vars(tree_util).setdefault("_registry", _PytreeTypes())


@private_api
def restart_with_cpu_devices(count: int) -> None:
    from jax.extend import backend

    backend.clear_backends()
    jax.config.update("jax_num_cpu_devices", count)


@private_api
def finish_effects() -> None:
    """Wait for `jax.debug.print` and other callbacks. One that failed would fail every later wait too."""
    try:
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError:
        dispatch.runtime_tokens.clear()
