"""`sweep`: one program compiled for every mesh that fills a target, and for every choice of options."""

import inspect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import jax
from jax.sharding import AxisType

from shardlens.api.reports.compiled_report import report_if_it_fits
from shardlens.api.reports.report import Report
from shardlens.model.errors import ShardlensError
from shardlens.model.report import sweep_layouts
from shardlens.model.topology import Target, Topology
from shardlens.runtime.compat.backends import jax_has_started
from shardlens.runtime.compat.versions import require_supported_jax
from shardlens.runtime.compile.build import Build
from shardlens.runtime.compile.from_jax import lower_for
from shardlens.runtime.compile.pool import room_for_workers, run_jobs, scratch_mesh
from shardlens.runtime.devices import prepare_compilers
from shardlens.views.drawing.document import Block, Displayed
from shardlens.views.reports.time.layout_tables import cause_of, layout_blocks, layouts_dict, verdict

if TYPE_CHECKING:
    from shardlens.views.drawing.picture import Picture

_RETURN = "build(mesh) must return a function and a tuple of its arguments: `return step, (weights, x)`."
_EXAMPLE = 'options={"batch": [8, 16], "remat": [False, True]}'
_LONGEST_LABEL = 40

Choices = dict[str, dict[str, Any]]
"""For each option, its values by their labels."""


@dataclass(frozen=True, repr=False)
class Layout(Displayed, sweep_layouts.LayoutEstimate):
    """One mesh of a sweep, with one value of each option. If it cannot be used, `cause` says why."""

    report: Report | None = None
    error: Exception | None = field(default=None, compare=False)

    def _blocks(self) -> Sequence[Block]:
        return layout_blocks([self], self.cost.topology if self.cost else None, ())


class Layouts(Displayed, Sequence[Layout]):
    """What `sl.sweep` returns: the layouts, best first."""

    def __init__(self, found: Sequence[Layout], topology: Topology, unfinished: Sequence[Layout]) -> None:
        self._layouts, self._topology = sorted(found, key=lambda layout: layout.rank), topology
        self._left_out = unfinished
        self.unfinished = tuple({tuple(layout.mesh.values()): layout.mesh for layout in unfinished}.values())
        """The meshes that an interrupt left out, with some or all of the options."""

    def __getitem__(self, index: Any) -> Any:
        return self._layouts[index]

    def __len__(self) -> int:
        return len(self._layouts)

    @property
    def best(self) -> Layout:
        """The fastest layout that can be used. If there is none, this raises and says why."""
        if not self._layouts or self._layouts[0].cause:
            raise ShardlensError(verdict(self._layouts))
        return self._layouts[0]

    def plot(self) -> "Picture":
        """Draw each layout's time against its memory."""
        from shardlens.views.reports.time.layout_plot import draw_layouts

        return draw_layouts(self._layouts, self._topology)

    def to_dict(self) -> dict[str, Any]:
        """The ranking as plain data, ready for `json.dumps`."""
        return layouts_dict(self._layouts, self._topology, self.unfinished)

    def _blocks(self) -> Sequence[Block]:
        return layout_blocks(self._layouts, self._topology, self._left_out)


def sweep(
    build: Callable[..., tuple[Any, Sequence[Any]] | None],
    axes: Sequence[str],
    target: str,
    *,
    axis_types: AxisType | Sequence[AxisType] = AxisType.Explicit,
    options: Mapping[str, Iterable[Any]] | None = None,
    per: str | Sequence[str] | None = None,
    workers: int | None = None,
) -> Layouts:
    """Compile `fn, args = build(mesh, **one_of_each_option)` for every mesh of `axes` that fills `target`.

    `build` returns None to leave a layout out. `axis_types` is one type for all axes, or one for each. `options` lists
    the values to try for each keyword, such as `{"batch": [8, 16]}`, and `per` names those that count a step's work.

    Returns the layouts, fastest first by `cost().seconds` for each unit of `per`. Ctrl-C returns those that are done.
    `workers` is how many to compile at once, by default as many as there are cores and memory for.
    """
    names = (axes,) if isinstance(axes, str) else tuple(axes) if isinstance(axes, Sequence) else ()
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ShardlensError(f'axes= takes the mesh\'s names, each once, such as ("dp", "tp"), not {axes!r:.60}.')
    if not callable(build):
        raise ShardlensError(f"sl.sweep takes a function from a mesh to (fn, args), not {type(build).__name__}.")
    if workers is not None and (type(workers) is not int or workers < 1):
        raise ShardlensError(f"workers= takes a whole number from 1 up, not {workers!r:.60}.")
    types = tuple(axis_types) if isinstance(axis_types, Sequence) else (axis_types,) * len(names)
    if len(types) != len(names) or any(each not in (AxisType.Auto, AxisType.Explicit) for each in types):
        raise ShardlensError(
            "axis_types= takes jax.sharding.AxisType.Auto or .Explicit, or a tuple with one for each axis, "
            f"not {axis_types!r:.80}."
        )
    choices = _option_choices(build, options)
    units = _work_units(per, choices)
    parsed = Target.parse(target, needs_size=True)
    topology = parsed.topology(1)
    require_supported_jax()
    if not jax_has_started():
        prepare_compilers()
    planned = []
    for sizes in sweep_layouts.mesh_sizes(topology.size, len(names)):
        for picked in itertools.product(*choices.values()):
            labels = dict(zip(choices, picked, strict=True))
            values = {name: choices[name][label] for name, label in labels.items()}
            planned.append(Layout(dict(zip(names, sizes, strict=True)), options=values, labels=labels, per=units))
    makers = [partial(_job, build, parsed, types, layout) for layout in planned]
    done = run_jobs(makers, workers or room_for_workers(), topology)
    found = [layout for _, layout in sorted(done.items()) if layout]
    if not found and len(done) == len(planned):
        raise ShardlensError(
            f"build(mesh) returned None for every mesh of {topology}, which leaves them all out. {_RETURN}"
        )
    _raise_if_no_mesh_is_to_blame(found)
    return Layouts(found, topology, [layout for number, layout in enumerate(planned) if number not in done])


def _option_choices(build: Callable[..., Any], options: Mapping[str, Iterable[Any]] | None) -> Choices:
    """Label each option's values, and refuse options that `build` does not take."""
    options = {} if options is None else options
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise ShardlensError(f"options= takes a dict of lists, as in {_EXAMPLE}, not {options!r:.60}.")
    choices = {}
    for name, given in options.items():
        try:
            values = [] if isinstance(given, str | bytes | Mapping) else list(given)
        except TypeError:
            values = []
        if not values:
            raise ShardlensError(
                f"The option {name!r} takes a list of the values to try, as in {_EXAMPLE}, not {given!r:.60}."
            )
        choices[name] = dict(zip(_labels(values), values, strict=True))
    try:
        inspect.signature(build, follow_wrapped=False).bind(None, **choices)
    except ValueError:  # It has no signature, so calling it will tell.
        pass
    except TypeError as error:
        raise ShardlensError(
            f"sl.sweep calls build({', '.join(['mesh', *(f'{name}=...' for name in choices)])}), which fails: {error}. "
            "Give build one parameter for the mesh, and one for each name in options=."
        ) from None
    return choices


def _labels(values: Sequence[Any]) -> list[str]:
    """Name functions, dtypes and remat policies. Values that would read alike are numbered by their place."""
    policies = {
        id(getattr(jax.checkpoint_policies, n)): n for n in dir(jax.checkpoint_policies) if n.endswith("saveable")
    }
    texts = [policies.get(id(value)) or str(getattr(value, "__name__", value)) for value in values]
    texts = [type(value).__name__ if " at 0x" in text else text for value, text in zip(values, texts, strict=True)]
    texts = [text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…" for text in texts]
    counts = Counter(texts)
    return [f"{text}[{place}]" if counts[text] > 1 else text for place, text in enumerate(texts)]


def _work_units(per: str | Sequence[str] | None, choices: Choices) -> tuple[str, ...]:
    """The options that `per` names. Their values must be amounts."""
    names = () if per is None else tuple(per) if isinstance(per, tuple | list) else (per,)
    for name in names:
        if not isinstance(name, str) or name not in choices:
            raise ShardlensError(
                f'per= names the option that counts a step\'s work, as in {_EXAMPLE}, per="batch". '
                f"{name!r:.60} is not among the options ({', '.join(choices) or 'there are none'})."
            )
        for label, value in choices[name].items():
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
                raise ShardlensError(
                    f"per={name!r} divides the time by that option, so its values must be numbers above 0, not {label}."
                )
    return tuple(map(str, names))


def _job(build: Callable, target: Target, types: tuple[AxisType, ...], layout: Layout) -> Callable[[], Layout | None]:
    """Build and lower one layout. The job that this returns compiles it, or gives None if `build` left it out."""
    try:
        with scratch_mesh(layout.mesh, types) as mesh:
            match build(mesh, **layout.options):
                case (fn, tuple() | list() as args) if callable(fn):
                    return partial(_compiled, layout, lower_for(target, fn, tuple(args)))
                case None:
                    return lambda: None
    except Exception as error:
        return partial(_failed, layout, error)
    raise ShardlensError(_RETURN)  # No other mesh would do better.


def _compiled(layout: Layout, compile_: Callable[[], Build]) -> Layout:
    try:
        report = report_if_it_fits(compile_())
        memory, cause = report.memory, cause_of(None, report.memory)
        return replace(
            layout, cost=report.cost(), memory=memory, cause=cause, report=report, approximate=report.approximate
        )
    except Exception as error:
        return _failed(layout, error)


def _failed(layout: Layout, error: Exception) -> Layout:
    memory = error.memory if isinstance(error, ShardlensError) else None
    approximate = bool(memory and memory.approximate)
    return replace(layout, memory=memory, cause=cause_of(error, memory), error=error, approximate=approximate)


def _raise_if_no_mesh_is_to_blame(found: Sequence[Layout]) -> None:
    """Raise a fault that every mesh has, such as a misspelt name, so that it is shown once and with its traceback."""
    error = found[0].error if len(found) > 1 else None
    same = all(repr(layout.error) == repr(error) and layout.memory is None for layout in found)
    if error and same and isinstance(error, NameError | AttributeError | ImportError | TypeError | ShardlensError):
        raise error
