"""`assert_same`: a sharded function against a reference on one device."""

import math
import numbers
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import combinations
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from shardlens.analysis.values.array_differences import differ, difference, largest, wrong_places
from shardlens.analysis.values.tolerance import (
    BFLOAT16,
    NOISE_MARGIN,
    Tolerance,
    default_rtol,
    is_whole,
    nudge_size,
    typical,
    updated_from,
)
from shardlens.model.errors import ShardlensError, ShardlensWarning
from shardlens.model.units import first_few, plural, printable
from shardlens.runtime.compat.backends import ambient_mesh
from shardlens.runtime.compat.jaxpr_precision import epsilon
from shardlens.runtime.compat.retracing import retraced_once
from shardlens.runtime.observe import host_values, stateful_call
from shardlens.runtime.observe.stateful_call import CallOutcome

if TYPE_CHECKING:
    from shardlens.api.watching import WatchedRun

_COLLECTIVES: dict[str, Callable] = {"psum": np.sum, "pmean": np.mean, "pmax": np.max, "pmin": np.min}
_MOST_FAULTS = 6
_OFFER = "To step through it on these arguments, run `sl.watch()`, or `error.watch()` if you have caught this error."
_WORTH_WATCHING = 1 << 20
"""Bytes of arguments."""
_FEWEST_NUDGES, _MOST_NUDGES = 12, 48


class NotSameError(ShardlensError, AssertionError):
    """The sharded function does not compute what its reference does."""

    _call: tuple[Callable, tuple, Any] | None = None
    """The sharded function, its arguments and the ambient mesh."""

    def watch(self, *, timeout: float = 30) -> "WatchedRun":
        """Step through the sharded function on the arguments that it failed on, as `sl.watch` does."""
        from shardlens.api.watching import watch

        if self._call is None:
            raise ShardlensError("This error does not hold the call that failed. Write sl.watch(sharded, x).")
        with jax.set_mesh(self._call[2]):
            return watch(self._call[0], *self._call[1], timeout=timeout)

    def __reduce__(self) -> tuple[Any, ...]:
        return NotSameError, self.args


def assert_same(
    sharded: Callable, reference: Callable, /, *args: Any, rtol: float | None = None, atol: float = 0.0
) -> None:
    """Raise an AssertionError unless `sharded(*args)` equals `reference(*args)`, run on one device.

    Every leaf of the result is compared, on every device that holds a copy, and so is the state that the functions
    leave in their arguments. Integers and PRNG keys must be equal. Other values may differ by `atol`, plus what
    rounding explains, which is measured for each element; `rtol` replaces that measurement. Where a result is an
    argument's new value, the update is compared. Both functions get copies, so they may donate or change them.
    """
    __tracebackhide__ = True
    for function in (sharded, reference):
        if not callable(function):
            raise ShardlensError(
                f"assert_same takes two functions and then their arguments, not {type(function).__name__}. "
                "Write sl.assert_same(sharded, reference, x)."
            )
    if not all(isinstance(each, numbers.Real) and 0 <= each < math.inf for each in (0 if rtol is None else rtol, atol)):
        raise ShardlensError(f"rtol and atol are finite numbers, not below 0. Got rtol={rtol!r}, atol={atol!r}.")
    stateful_call.check_has_values(args)
    call = sharded, args, ambient_mesh()
    sharded, reference = map(retraced_once, (sharded, reference))  # A helper or a global may have changed.
    run_reference = partial(stateful_call.on_one_device, partial(stateful_call.call, reference), args)
    found = stateful_call.call(sharded, stateful_call.placed_copies(args))
    try:
        right = run_reference()
    except Exception as error:
        error.add_note("The reference raised this. It runs on one device, so it may use no other mesh or placed array.")
        raise
    if any(isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1 for leaf in jax.tree.leaves(right)):
        message = "The reference ran on several devices, through a mesh or an array of its own. It may share the fault."
        warnings.warn(message, ShardlensWarning, stacklevel=2)
    if host_values.outline(found.result) != host_values.outline(right.result):
        raise NotSameError(
            f"The sharded function returns {host_values.outline(found.result):.400}, and the reference "
            f"{host_values.outline(right.result):.400}."
        )
    given = stateful_call.arrays_in(args)
    with np.errstate(all="ignore"):
        leaves = _leaves(found, right, given, rtol, atol)
        if rtol is None and (unsure := [leaf for leaf in leaves if leaf.tolerance and leaf.is_wrong()]):
            _find_precisions(unsure, sharded, reference, args, given)
            _measure_rounding(unsure, run_reference, given)
        meshes = _meshes([*jax.tree.leaves(found), *given.values()])
        faults = [printable(leaf.fault(meshes)) for leaf in leaves if leaf.is_wrong()]
    if faults:
        lines = [f"- {fault}" for fault in faults[:_MOST_FAULTS]]
        if len(faults) > _MOST_FAULTS:
            lines.append(f"- and {len(faults) - _MOST_FAULTS:,} more")
        start = f"The sharded function differs from the reference in {len(faults):,} of {plural(len(leaves), 'array')}:"
        small = sum(array.nbytes for array in given.values()) <= _WORTH_WATCHING
        failure = NotSameError("\n".join([start, *lines, *[_OFFER] * small]))
        failure._call = call
        raise failure
    _require_evidence(leaves)


def _require_evidence(leaves: Sequence["_Leaf"]) -> None:
    """Results that are empty or NaN agree whatever the functions compute."""
    if not any(leaf.right.size for leaf in leaves):
        raise ShardlensError("Both functions return no values, so there is nothing to compare. Return their results.")
    blank = [leaf for leaf in leaves if not leaf.right.size or (leaf.tolerance and not np.isfinite(leaf.right).any())]
    advice = "so their agreeing shows nothing. Use arguments for which the reference gives finite values."
    if len(blank) == len(leaves):
        raise NotSameError(f"Both functions give only NaN or infinite values, {advice}")
    if names := [leaf.name for leaf in blank if np.isnan(leaf.right).any()]:
        message = f"Both functions give NaN and no finite value for {first_few(names, 4)}, {advice}"
        warnings.warn(printable(message), ShardlensWarning, stacklevel=3)


def _epsilon(array: Any) -> float:
    return epsilon(array.dtype if hasattr(array, "dtype") else np.asarray(array).dtype)


def _by_key(outcome: CallOutcome) -> dict[int | str, Any]:
    """The results by position, and the arguments by name."""
    return dict([*enumerate(jax.tree.leaves(outcome.result)), *outcome.state.items()])


def _leaves(
    found: CallOutcome, right: CallOutcome, given: dict[str, Any], rtol: float | None, atol: float
) -> list["_Leaf"]:
    """Each result, and each argument that a function has changed."""
    before = {name: host_values.whole(array) for name, array in given.items()}
    names: dict[int | str, str] = {i: name for i, (name, _) in enumerate(host_values.named_leaves(found.result))}
    returns = bool(names)
    if extra := sorted((found.state.keys() ^ right.state.keys()) - given.keys()):
        raise NotSameError(printable(f"Only one of the functions leaves `{extra[0]}` in its arguments."))
    for name in (name for name in found.state if name in right.state):
        changed = [
            name not in before or differ(host_values.whole(each.state[name]), before[name], 0)
            for each in (found, right)
        ]
        # NumPy code often works in place on its way to a result, where JAX code cannot.
        if all(changed) if returns and isinstance(given.get(name), np.ndarray) else any(changed):
            names[name] = f"`{name}` after the call"
    ours, theirs = _by_key(found), _by_key(right)
    return [_Leaf(key, name, ours[key], theirs[key], before, rtol, atol) for key, name in names.items()]


class _Leaf:
    """One array of the sharded function's, beside the reference's."""

    def __init__(
        self,
        key: int | str,
        name: str,
        found: Any,
        right: Any,
        before: dict[str, np.ndarray],
        rtol: float | None,
        atol: float,
    ) -> None:
        self.key, self.name, self.array = key, name, found
        self.found, self.right = host_values.whole(found), host_values.whole(right)
        self.is_numeric = self.found.dtype.kind in "biufc" and self.right.dtype.kind in "biufc"
        self.parts = host_values.parts_of(found) if isinstance(found, jax.Array) else []
        self.tolerance: Tolerance | None = None
        self.updates: str | None = None
        """The name of the argument whose new value this is."""
        if self.is_numeric and _epsilon(right) and self.found.shape == self.right.shape:
            olds = {key: before[key]} if isinstance(key, str) and key in before else before
            if (number := updated_from(self.right, list(olds.values()))) is not None:
                self.updates = list(olds)[number]
            old = before[self.updates] if self.updates else None
            self.tolerance = Tolerance(self.right, old, max(_epsilon(found), _epsilon(right)), rtol, atol)

    def _slack(self) -> np.ndarray:
        return self.tolerance.slack(self.found) if self.tolerance else np.zeros(self.right.shape)

    def _wrong_devices(self, slack: np.ndarray) -> list[Any]:
        return [device for device, at, part in self.parts if differ(part, self.right[at], slack[at])]

    def is_wrong(self) -> bool:
        if not self.is_numeric or self.found.shape != self.right.shape:
            return not np.array_equal(self.found, self.right)
        slack = self._slack()
        return bool(self._wrong_devices(slack)) if self.parts else differ(self.found, self.right, slack)

    def is_nearly_right(self) -> bool:
        return bool(wrong_places(self.found, self.right, self._slack()).sum() <= 1 + self.right.size // 100)

    def fault(self, meshes: Sequence[Any]) -> str:
        found, right, slack = self.found, self.right, self._slack()
        if not self.is_numeric:
            return f"{self.name} is {found!s:.60}, and should be {right!s:.60}."
        overall = self._difference(slack, partial(_axes_of_size, meshes=meshes))
        if found.shape != right.shape or not self.parts:
            return f"{self.name} {overall}"
        where = f" Wrong on {_devices(self._wrong_devices(slack), len(self.parts))}."
        copies: dict[str, list[host_values.Part]] = defaultdict(list)
        for part in self.parts:
            copies[str(part[1])].append(part)
        for (first, index, values), *others in copies.values():
            if other := next((part for part in others if differ(part[2], values, slack[index])), None):
                held = {first: values} | {device: part for device, _, part in others}
                return (
                    f"{self.name} is marked as replicated, but its copies on devices {first.id} and {other[0].id} "
                    f"differ.{where}{self._missing(held, right[index], slack[index])}"
                )
        if overall is None:  # The first copies are just within the tolerance, and others just past it.
            return f"{self.name} has wrong values.{where}"
        return f"{self.name} {overall}{where}{self._combined_blocks(slack) or self._near()}"

    def _difference(self, slack: np.ndarray, axes_of: Callable[[float], str]) -> str | None:
        """In terms of the update, where that tells more."""
        if self.tolerance is None or (old := self.tolerance.old) is None:
            return difference(self.found, self.right, slack, axes_of)
        if not differ(self.found, old, 0):
            return f"is still the old value of `{self.updates}`, which the reference updates."
        plain = difference(self.found, self.right, slack, axes_of)
        scaled = plain and " times too " in plain and ", each " not in plain
        if plain is None or (scaled and largest(self.found - old) >= largest(old) / 2):
            return plain
        what = f"wrong updates (new value minus `{self.updates}`)"
        return difference(self.found - old, self.right - old, slack, axes_of, what)

    def _groups(self) -> Iterator[tuple[tuple, list[list[Any]]]]:
        """Each set of mesh axes, with the groups of devices that lie along it."""
        for mesh in _meshes([self.array]):
            for axes in _sets_of_axes(mesh) if set(mesh.devices.flat) == {part[0] for part in self.parts} else ():
                devices = np.moveaxis(mesh.devices, [mesh.axis_names.index(axis) for axis in axes], range(len(axes)))
                yield axes, devices.reshape(math.prod(devices.shape[: len(axes)]), -1).T.tolist()

    def _missing(self, copies: dict[Any, np.ndarray], right: np.ndarray, slack: np.ndarray) -> str:
        """The collective that would make the right value of these devices' copies."""
        for axes, groups in self._groups():
            group = next(group for group in groups if next(iter(copies)) in group)
            held = [copies[device] for device in group if device in copies]
            for collective, reduce in _COLLECTIVES.items():
                if differ(held[0], right, slack) and not differ(reduce(held, axis=0), right, slack):
                    return f" A {collective} over {' and '.join(map(str, axes))} would make it right."
        return " A shard_map with check_vma=False allows that."

    def _combined_blocks(self, slack: np.ndarray) -> str:
        """The cause, if each device holds the sum or the mean of blocks that should have stayed apart."""
        held = {device: values for device, _, values in self.parts}
        at = {device: index for device, index, _ in self.parts}

        def holds(group: list[Any], reduce: Callable) -> bool:
            right, allowed = (reduce([whole[at[device]] for device in group], axis=0) for whole in (self.right, slack))
            apart = len({str(at[device]) for device in group}) == len(group)
            return apart and not any(differ(held[device], right, allowed) for device in group)

        telling = self.found.any() and wrong_places(self.found, self.right, slack).mean() >= 0.25
        for axes, groups in self._groups() if telling else ():
            over = " and ".join(map(str, axes))
            if all(holds(group, np.sum) for group in groups):
                return (
                    f" Each device holds the sum of all the right blocks along {over}. Look for a psum too many. In "
                    "shard_map, jax.grad adds one for an input that is the same on every device. For each device's own "
                    f"gradient, first write w = jax.lax.pcast(w, {axes if axes[1:] else axes[0]!r}, to='varying')."
                )
            if all(holds(group, np.mean) for group in groups):
                return f" Each device holds the mean of all the right blocks along {over}. Look for a pmean too many."
        return ""

    def _near(self) -> str:
        if self.tolerance is None or self.tolerance.eps >= BFLOAT16:
            return ""
        old = self.tolerance.old
        error = largest(self.found - self.right) / (typical(self.right if old is None else self.right - old) or np.nan)
        if not default_rtol(self.tolerance.eps) / 10 < error < default_rtol(BFLOAT16):
            return ""
        return (
            f" The error is {error:.1e} of the largest {'value' if old is None else 'update'}. If the sharded "
            "function is meant to round to a coarser dtype than the reference, give a larger rtol."
        )


def _find_precisions(
    leaves: Sequence[_Leaf], sharded: Callable, reference: Callable, args: tuple, given: dict[str, Any]
) -> None:
    """Widen each tolerance to the coarsest dtype that its array is computed in.

    The sharded function earns nothing by rounding more coarsely than both the reference and the arguments. A dtype
    below bfloat16 only stores values: arithmetic on it runs in a wider one.
    """
    on_chip = any(device.platform != "cpu" for leaf in leaves for device, _, _ in leaf.parts)
    matmul = BFLOAT16 * on_chip  # A chip may multiply float32 matrices with the 8 significant bits of bfloat16.
    coarsest = max([matmul, *map(_epsilon, given.values())])
    ours, theirs = {}, {}
    with suppress(Exception):  # Not all that runs can be traced. Then the arguments' dtypes are the guide.
        ours = stateful_call.roundings(sharded, stateful_call.placed_copies(args), matmul)
    with suppress(Exception):
        theirs = stateful_call.on_one_device(partial(stateful_call.roundings, reference, matmul=matmul), args)
    for leaf in leaves:
        assert leaf.tolerance
        inside = max(theirs.get(leaf.key, coarsest), min(ours.get(leaf.key, coarsest), coarsest))
        leaf.tolerance.computed_in(min(inside, BFLOAT16))


def _nudged(values: np.ndarray, dtype: Any, *, run: int, sizes: dict[float, float], wholes: bool) -> np.ndarray:
    """Each value moved up or down by about the share that `sizes` gives its epsilon. Equal arrays stay equal."""
    size = sizes.get(epsilon(dtype), 0)
    if not size or (is_whole(values) and not wholes):
        return values
    random = np.random.default_rng([run, zlib.crc32(values.tobytes())])
    together = run == 1 and size <= BFLOAT16  # Nudges both ways cancel in a sum of terms of one sign.
    moved = values * (
        1 + size * random.choice([1] if together else [-1, 1], values.shape) * random.uniform(0.5, 1.5, values.shape)
    )
    return host_values.numbers(np.where(np.abs(moved) <= float(jnp.finfo(dtype).max), moved, values).astype(dtype))


def _measure_rounding(leaves: Sequence[_Leaf], run_reference: Callable, given: dict[str, Any]) -> None:
    """Widen each tolerance by how far the reference moves when its arguments change as by rounding.

    That shows where sums cancel, where errors grow, and where a value may flip, such as a ReLU's input near zero.
    """
    floats = {name: host_values.whole(array) for name, array in given.items() if _epsilon(array)}
    # Whole numbers may be labels or masks, which a nudge would break. They are nudged only if nothing else can be.
    wholes = all(map(is_whole, floats.values()))
    ceiling = max(map(typical, floats.values()), default=0) if wholes else np.inf

    def rerun(change: stateful_call.Change | None) -> Iterator[tuple[_Leaf, np.ndarray]]:
        again = {}
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # It may refuse changed arguments.
            again = _by_key(run_reference(change))
        for leaf in leaves:
            if leaf.key in again and np.shape(again[leaf.key]) == leaf.right.shape:
                yield leaf, host_values.whole(again[leaf.key])

    tolerances = {leaf: leaf.tolerance for leaf in leaves if leaf.tolerance}
    # A reference that draws random numbers, or keeps state of its own, moves for reasons other than rounding.
    unsure = [
        leaf
        for leaf, again in (rerun(None) if floats else ())
        if largest(again - leaf.right) <= 8 * tolerances[leaf].eps * typical(leaf.right)
    ]
    dtypes = {_epsilon(given[name]) for name in floats}
    for run in range(_MOST_NUDGES):
        # More runs may yet show that a few elements can flip, but not that many can.
        unsure = [leaf for leaf in unsure if leaf.is_wrong() and (run < _FEWEST_NUDGES or leaf.is_nearly_right())]
        # A rare flip takes a larger nudge to show. Weighted down, that nudge adds nothing where values move smoothly.
        boost = 1 if run < _FEWEST_NUDGES // 2 else 0.95 * NOISE_MARGIN
        for eps in {tolerances[leaf].eps for leaf in unsure}:
            size = nudge_size(eps)
            # An argument in a coarser dtype cannot move by so little. It moves by its last bit, and counts for less.
            for step in {max(size, each) for each in dtypes}:
                sizes = {each: boost * step for each in dtypes if max(size, each) == step}
                change = partial(_nudged, run=run, sizes=sizes, wholes=wholes)
                for leaf, moved in rerun(change):
                    if leaf in unsure and tolerances[leaf].eps == eps:
                        old = (
                            change(floats[leaf.updates], given[leaf.updates].dtype) if leaf.updates in floats else None
                        )
                        tolerances[leaf].observe(moved, old, size / step, boost, default_rtol(eps) * ceiling)
    for tolerance in tolerances.values():
        tolerance.finish()


def _meshes(arrays: Sequence[Any]) -> list[Any]:
    shardings = [array.sharding for array in arrays if isinstance(array, jax.Array)]
    meshes = [sharding.mesh for sharding in shardings if isinstance(sharding, jax.NamedSharding)]
    return [mesh for mesh in dict.fromkeys([*meshes, ambient_mesh()]) if mesh is not None]


def _sets_of_axes(mesh: Any) -> Iterator[tuple]:
    axes = [axis for axis, size in mesh.shape.items() if size > 1]
    for count in range(1, len(axes) + 1):
        yield from combinations(axes, count)


def _axes_of_size(size: float, meshes: Sequence[Any]) -> str:
    names = dict.fromkeys(
        " times ".join(map(str, axes))
        for mesh in meshes
        for axes in _sets_of_axes(mesh)
        if math.isclose(math.prod(mesh.shape[axis] for axis in axes), size)
    )
    return " or of ".join(names)


def _devices(wrong: Sequence[Any], total: int) -> str:
    ids = first_few([str(number) for number in sorted(device.id for device in wrong)], 8)
    if len(wrong) == total > 1:
        return f"all {total:,} devices ({ids})"
    return f"device {ids}" if len(wrong) == 1 else f"devices {ids}"
