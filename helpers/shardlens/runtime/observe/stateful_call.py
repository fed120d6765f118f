"""Calling a function on copies of its arguments, and reading the state that it leaves in them."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from shardlens.model.errors import ShardlensError
from shardlens.runtime.compat.backends import ambient_mesh
from shardlens.runtime.compat.jaxpr_precision import coarsest_roundings
from shardlens.runtime.observe.host_values import is_key, is_unreduced, numbers, whole
from shardlens.runtime.observe.shards import check_alive

_ARRAYS = (jax.Array, jax.Ref, np.ndarray)
Change = Callable[[np.ndarray, Any], np.ndarray]
"""Takes the values of a floating-point argument and its dtype, and gives the values to use in their place."""


class CallOutcome(NamedTuple):
    result: Any
    state: dict[str, Any]
    """The arguments' arrays after the call, by name. Those that were donated are left out."""


def _split(args: tuple) -> tuple[Any, Callable[[Any], tuple]]:
    """A pytree of the arguments, and the way back. Flax's objects are graphs: a pytree would untie shared weights."""
    nnx: Any = sys.modules.get("flax.nnx")

    def is_node(value: Any) -> bool:
        return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)

    paths, outline = jax.tree.flatten_with_path(args, is_leaf=is_node)
    named: dict[str, Any] = {}
    for place, (path, leaf) in enumerate(paths):
        name = f"args{jax.tree_util.keystr(path)}"
        named[f"{name} (leaf {place})" if name in named else name] = leaf  # A user's pytree may repeat a key.
    nodes = {name: leaf for name, leaf in named.items() if is_node(leaf)}
    others = {name: leaf for name, leaf in named.items() if name not in nodes}
    graph, state = nnx.split(nodes) if nodes else (None, {})

    def merge(tree: Any) -> tuple:
        leaves = tree[0] | (nnx.merge(graph, tree[1]) if nodes else {})
        return jax.tree.unflatten(outline, [leaves[name] for name in named])

    return (others, state), merge


def _read(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Ref):
        return leaf
    mesh = getattr(getattr(leaf, "sharding", None), "mesh", None)
    if isinstance(leaf, jax.core.Tracer) or mesh == ambient_mesh():
        return leaf[...]
    with jax.set_mesh(mesh):
        return leaf[...]


def arrays_in(args: tuple) -> dict[str, Any]:
    """Every array among the arguments, by a name such as "args[0].linear.kernel". A Ref gives its value."""
    found = {}
    for (_, first, *rest), leaf in jax.tree.leaves_with_path(_split(args)[0]):
        if isinstance(leaf, _ARRAYS):
            keys = [entry.key for entry in rest if hasattr(entry, "key")]
            found[first.key + "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)] = _read(leaf)
    return found


def check_has_values(args: tuple) -> None:
    for leaf in jax.tree.leaves(args):
        if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise ShardlensError(
                "An argument has only a shape, and no values to run on. Pass real arrays, outside jit."
            )
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.Ref):
            check_alive(leaf)
            if not leaf.is_fully_addressable:
                raise ShardlensError(
                    "An argument lies on other hosts too. Compare in one process, with sl.setup's devices."
                )


def _rebuilt(args: tuple, copy: Callable[[Any], Any]) -> tuple:
    """The arguments in new containers, with `copy` of each array. A mutable array that is given twice stays one."""
    mutable: dict[int, Any] = {}

    def replaced(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Ref | np.ndarray):
            return copy(leaf) if isinstance(leaf, jax.Array) else leaf
        if id(leaf) not in mutable:
            mutable[id(leaf)] = jax.new_ref(copy(_read(leaf))) if isinstance(leaf, jax.Ref) else copy(leaf)
        return mutable[id(leaf)]

    tree, merge = _split(args)
    return merge(jax.tree.map(replaced, tree))


def call(fn: Callable, args: tuple) -> CallOutcome:
    """Call `fn`, which may donate or change `args`, and read what it leaves in them."""
    # One at a time: CPU devices that share few cores can starve each other if programs overlap.
    result = jax.block_until_ready(jax.tree.map(_read, fn(*args)))
    state = arrays_in(args).items()
    return CallOutcome(result, {name: a for name, a in state if isinstance(a, np.ndarray) or not a.is_deleted()})


def placed_copies(args: tuple) -> tuple:
    """Copies of the arguments that lie where those do."""

    def copy(leaf: Any) -> Any:
        if is_unreduced(leaf) or isinstance(leaf, np.ndarray):
            return leaf.copy()
        return jax.device_put(leaf, may_alias=False)

    with jax.set_mesh(None):
        return _rebuilt(args, copy)


def on_one_device(run: Callable[[tuple], Any], args: tuple, change: Change | None = None) -> Any:
    """Give `run` copies of the whole arguments. An ambient mesh keeps its axes, of size 1, so specs stay valid."""

    def moved(leaf: Any) -> Any:
        if is_key(leaf):
            return jax.random.wrap_key_data(jax.numpy.asarray(numbers(leaf)), impl=jax.random.key_impl(leaf))
        values = whole(leaf)
        if change and values.dtype.kind in "fc":
            values = change(values, leaf.dtype)
        values = np.array(values, leaf.dtype)
        if isinstance(leaf, np.ndarray):
            return values
        return jax.numpy.asarray(values.item() if leaf.weak_type and not leaf.shape else values)

    def with_its_spec(leaf: Any) -> Any:
        sharding = getattr(leaf, "sharding", None)
        if isinstance(sharding, jax.NamedSharding) and sharding.mesh == ambient:
            return jax.reshard(moved(leaf), jax.typeof(leaf).sharding.spec.update(unreduced=frozenset()))
        return moved(leaf)

    mesh = ambient = ambient_mesh()
    if mesh is not None:
        one = np.array(mesh.devices.flat[:1]).reshape((1,) * mesh.devices.ndim)
        mesh = jax.sharding.Mesh(one, mesh.axis_names, axis_types=mesh.axis_types)
    with jax.set_mesh(mesh):
        try:
            return run(_rebuilt(args, moved))
        except Exception:
            if mesh is None or not mesh.explicit_axes:
                raise
        # Plain code needs arguments with no spec. Code for Explicit axes may need their specs, as for a loop's carry.
        return run(_rebuilt(args, with_its_spec))


def split_arrays(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The arrays in a pytree, and a function that gives the tree with others in their place."""
    leaves, outline = jax.tree.flatten(tree)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, _ARRAYS)}

    def refill(others: Sequence[Any]) -> Any:
        given = dict(enumerate(leaves)) | dict(zip(arrays, others, strict=True))
        return jax.tree.unflatten(outline, given.values())

    return list(arrays.values()), refill


def as_function_of_arrays(fn: Callable, args: tuple) -> tuple[Callable[..., list[Any]], list[Any], list[int | str]]:
    """`fn` as a function of just the arrays in `args`, those arrays, and the names of its results once it is traced.

    It returns the arrays of the result, named by position, and those that are left in the arguments.
    """
    tree, merge = _split(args)
    arrays, refill = split_arrays(tree)
    names: list[int | str] = []

    def outputs(*tracers: Any) -> list[Any]:
        copies = merge(refill(tracers))
        found: dict[Any, Any] = dict(enumerate(map(_read, jax.tree.leaves(fn(*copies)))))
        found = {name: leaf for name, leaf in (found | arrays_in(copies)).items() if isinstance(leaf, jax.Array)}
        names[:] = found
        return list(found.values())

    return outputs, arrays, names


def roundings(fn: Callable, args: tuple, matmul: float) -> dict[int | str, float]:
    """Trace `fn` afresh, for the coarsest epsilon behind each result (by position) and each argument (by name)."""
    outputs, arrays, names = as_function_of_arrays(fn, args)
    jaxpr = jax.make_jaxpr(outputs)(*arrays)
    return dict(zip(names, coarsest_roundings(jaxpr, matmul), strict=True))
