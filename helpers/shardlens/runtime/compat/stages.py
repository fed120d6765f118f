"""What JAX's traced, lowered and compiled programs know and do not tell."""

import copy
import inspect
import math
import re
import traceback
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import numpy as np

from shardlens.model.hlo.origin import Place, Tag
from shardlens.model.report.occupancy import LiveArray, UnreadArguments
from shardlens.model.report.values import Declarations, Declared, Donations, type_text
from shardlens.model.source import Source, is_library
from shardlens.runtime.compat.versions import private_api

with private_api:
    from jax._src import source_info_util
    from jax._src.interpreters import mlir, pxla


@private_api
def lowering_facts(lowered: jax.stages.Lowered) -> tuple[list[Any], list[Any], tuple[str, ...]]:
    """The meshes that a lowered program names (arguments first), its devices in order, and its platforms."""
    lowering: Any = lowered._lowering
    known = lowering.compile_args
    shardings = [*known["in_shardings"], *(known["intermediate_shardings"] or ()), *known["out_shardings"]]
    meshes = [s.mesh for s in shardings if isinstance(s, jax.NamedSharding)] + [known["context_mesh"]]
    return [m for m in meshes if m is not None], list(lowering._device_list or ()), tuple(lowering._platforms)


@private_api
def device_count(lowered: jax.stages.Lowered) -> int:
    lowering: Any = lowered._lowering
    return lowering.compile_args["num_devices"]


@private_api
def compiler_input(lowered: jax.stages.Lowered) -> tuple[bytes, Any]:
    """What `lowered.compile()` would hand to XLA: the module, as bytecode, and the options, which can be pickled."""
    lowering: Any = lowered._lowering
    known, module = lowering.compile_args, lowering.stablehlo()
    if known["shape_poly_state"] is not None and known["shape_poly_state"].uses_dim_vars:
        module = mlir.refine_polymorphic_shapes(module)
    to_inputs, to_outputs = pxla.get_prop_to_input_output(
        known["in_shardings"], known["out_shardings"], len(known["ordered_effects"])
    )
    positions, chosen = np.arange(known["num_devices"]), dict(lowering._compiler_options_kvs)
    options = pxla.create_compile_options(
        module, known["tuple_args"], to_inputs, to_outputs, known["backend"], positions, chosen
    )
    return mlir.module_to_bytecode(module), options


@private_api
def donations(lowered: jax.stages.Lowered) -> Donations:
    """Find which arguments a lowered program donates.

    The module's arguments are the tokens of ordered effects, the constants, and then those that are read.
    """
    lowering: Any = lowered._lowering
    known, given = lowering.compile_args, jax.tree.leaves(lowered.args_info)
    places = (len(known["ordered_effects"]) + n for n, donated in enumerate(lowering._donated_invars) if donated)
    constants = len(lowering.const_args)
    names = known["all_args_info"].debug_info.safe_arg_names(constants + len(given))
    unread = (
        (names[n] or f"argument {n - constants}", type_text(str(each.dtype), each.shape, [()] * len(each.shape)))
        for n, each in enumerate(given, constants)
        if each.donated and n not in known["kept_var_idx"]
    )
    return Donations(frozenset(places), tuple(unread))


@private_api
def unread_arguments(stage: jax.stages.Lowered | jax.stages.Compiled, traced: Any, devices: int) -> UnreadArguments:
    """The arguments that JAX leaves out of the module, as one device holds them.

    Only a `Traced` knows where each lies. The later stages know what its type says, which leaves out Auto axes.
    """
    if isinstance(stage, jax.stages.Lowered):
        known = stage._lowering.compile_args  # type: ignore[attr-defined]
        info, kept = known["all_args_info"], known["kept_var_idx"]
    else:
        executable: Any = stage._executable
        info, kept = executable._all_args_info, executable._kept_var_idx
    count = len(info.in_avals) if info else 0
    names = info.debug_info.safe_arg_names(count) if info else ()
    arrays, is_exact = [], True
    for n in sorted(set(range(count)) - set(kept)):
        aval = getattr(info.in_avals[n], "inner_aval", info.in_avals[n])
        if not isinstance(aval, jax.core.ShapedArray) or aval.memory_space == jax.memory.Space.Host:
            continue
        sharding: Any = aval.sharding
        pieces = 1
        if traced is not None:  # Constants come first, so count from the end.
            given, asked = traced.lojax._meta_tys_flat[n - count], traced.lojax._params["in_shardings"][n - count]
            if given.is_np_array or (given.sharding is None and aval.weak_type):
                continue  # It is on the host, and JAX does not send it.
            sharding = next(
                (each for each in (given.sharding, asked) if isinstance(each, jax.sharding.Sharding)), sharding
            )
        elif aval.shape and devices > 1 and (sharding.mesh.empty or sharding.mesh.auto_axes):
            mesh, is_exact = sharding.mesh, False
            pieces = devices if mesh.empty else math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
        if sharding.memory_kind == "pinned_host":
            continue
        is_whole = isinstance(sharding, jax.NamedSharding) and sharding.mesh.empty
        shape = aval.shape if is_whole else sharding.shard_shape(aval.shape)
        if size := math.prod(shape) * aval.dtype.itemsize // pieces:
            type_ = type_text(str(aval.dtype), shape, [()] * len(shape))
            arrays.append(LiveArray(type_, size, "argument", argument=names[n] or f"argument {n}", unread=True))
    return UnreadArguments(tuple(arrays), is_exact)


@private_api
def with_results_on(traced: jax.stages.Traced, mesh: Any) -> jax.stages.Traced:
    """The same trace, with those results replicated over `mesh` that have no sharding yet."""
    whole, params = jax.NamedSharding(mesh, jax.P()), traced._params
    shardings = tuple(each if isinstance(each, jax.sharding.Sharding) else whole for each in params["out_shardings"])
    placed = copy.copy(traced)
    placed._params, placed._lojax = params | {"out_shardings": shardings}, None
    return placed


@private_api
def compiled_shardings(compiled: jax.stages.Compiled) -> list[Any]:
    """The shardings of a compiled program's arguments, then of its results.

    The public `output_shardings` raises for a program that updates a Ref.
    """
    executable: Any = compiled._executable
    return [*executable._in_shardings, *executable._out_shardings]


def _equations(jaxpr: Any) -> Iterator[Any]:
    """At every depth, each body once."""
    from jax.extend import core

    pending, seen = [jaxpr], set()
    while pending:
        for equation in pending.pop().eqns:
            yield equation
            for body in core.jaxprs_in_params(equation.params):
                if id(body) not in seen:
                    seen.add(id(body))
                    pending.append(body)


def _place(equation: Any) -> Place | None:
    """The user's expression that an equation was traced from."""
    frame = source_info_util.user_frame(equation.source_info.traceback)
    return frame and Place(frame.file_name, frame.start_line, frame.start_column, frame.end_column)


@private_api
def primitives_in(jaxpr: Any) -> set[str]:
    """The names of the primitives in a jaxpr, at every depth."""
    return {equation.primitive.name for equation in _equations(jaxpr)}


@private_api
def uses_host_memory(jaxpr: Any) -> bool:
    """Whether any operation's result is offloaded. Lowering for the CPU leaves no trace of that."""
    results = (variable.aval for equation in _equations(jaxpr) for variable in equation.outvars)
    return any(getattr(aval, "memory_space", None) == jax.memory.Space.Host for aval in results)


@private_api
def traced_files(jaxpr: Any) -> set[str]:
    """The files of the Python code that ran while a jaxpr was traced."""
    distinct = {equation.source_info.traceback for equation in _equations(jaxpr)} - {None}
    return {code.co_filename for traceback in distinct for code in traceback.raw_frames()[0]}


@private_api
def auto_axes_are_jaxs_own(equation: Any) -> bool:
    """Whether an equation was traced under `auto_axes` only because a function of `jax.numpy` uses that itself."""
    traceback = equation.source_info.traceback
    frames = [(Path(code.co_filename).as_posix(), code) for code in (traceback.raw_frames()[0] if traceback else ())]
    callers = [file for (_, code), (file, _) in pairwise(frames) if code.co_qualname.startswith("_auto_axes.")]
    return bool(callers) and all("/jax/_src/numpy/" in file for file in callers)


@private_api
def with_unreduced_reshards(tags: tuple[Tag, ...], jaxpr: Any) -> tuple[Tag, ...]:
    """Give the reshard of an unreduced array its own name back in the tags.

    Since 0.12 JAX lowers it as a reduction, and names it so.
    """
    reshards = (each for each in _equations(jaxpr) if each.primitive.name == "reshard")
    places = {_place(each) for each in reshards if each.invars[0].aval.sharding.spec.unreduced}
    return tuple(
        tag._replace(name=re.sub(r"reduce_(?:sum|max|min)$", "reshard", tag.name)) if tag.place in places else tag
        for tag in tags
    )


@private_api
def defined_at(jaxpr: Any) -> Source:
    """The first line of the function that was traced. For one with no code of its own, the line that asks."""
    info = jaxpr.debug_info
    if info.func_filename and info.func_lineno and not is_library(info.func_filename):
        return Source(info.func_filename, info.func_lineno)
    frames = [Source(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe())]
    return next((frame for frame in frames if not is_library(frame.file)), frames[-1])


@private_api
def declared_types(jaxpr: Any) -> Declarations:
    """The results of every expression that takes or makes an unreduced or a reduced array."""

    def marks(variable: Any) -> tuple[frozenset[str], frozenset[str]]:
        aval = variable.aval
        if not isinstance(aval, jax.core.ShapedArray):
            return frozenset(), frozenset()
        spec, manual = aval.sharding.spec, aval.manual_axis_type
        unreduced, reduced = spec.unreduced | manual.unreduced, spec.reduced | manual.reduced
        return frozenset(map(str, unreduced)), frozenset(map(str, reduced))

    def declared(name: str, variable: Any) -> Declared:
        return Declared(name, tuple(getattr(variable.aval, "shape", ())), *marks(variable))

    equations = list(_equations(jaxpr))
    marked = {_place(each) for each in equations if any(any(marks(v)) for v in (*each.invars, *each.outvars))} - {None}
    found: dict[Place | None, set[Declared]] = defaultdict(set)
    for name, variable in zip(jaxpr.debug_info.safe_arg_names(len(jaxpr.invars)), jaxpr.invars, strict=True):
        if any(marks(variable)):
            found[None].add(declared(name, variable))
    for equation in equations if marked else ():
        if (at := _place(equation)) in marked:
            found[at].update(declared(equation.primitive.name, variable) for variable in equation.outvars)
    return {at: sorted(each, key=str) for at, each in found.items()}


@private_api
def sending_kernels(jaxpr: Any) -> tuple[str, ...]:
    """The names of the Pallas kernels that reach other devices. Once interpreted, they leave no trace in the HLO."""
    from jax.extend import core

    def is_remote(equation: Any) -> bool:
        if equation.primitive.name == "dma_start":  # The last of its operands is the receiver, if there is one.
            return equation.params["tree"].unflatten(equation.invars)[-1] is not None
        return any(type(effect).__name__ == "CommsEffect" for effect in equation.effects)

    calls = [each for each in _equations(jaxpr) if each.primitive.name in ("pallas_call", "core_map", "mpmd_map")]
    kernels = [(call.params.get("name"), body) for call in calls for body in core.jaxprs_in_params(call.params)]
    names = (name or body.debug_info.func_name for name, body in kernels if any(map(is_remote, _equations(body))))
    return tuple(dict.fromkeys(names))
