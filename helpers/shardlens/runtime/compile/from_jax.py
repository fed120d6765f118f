"""Compile a JAX function or stage, for the attached devices or for a target."""

import re
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from shardlens.model.errors import ShardlensError
from shardlens.model.topology import Target
from shardlens.model.units import printable
from shardlens.runtime.compat import backends, stages, versions
from shardlens.runtime.compile.build import Build, local_compiler, why_no_stage
from shardlens.runtime.compile.frontend import JaxFrontend
from shardlens.runtime.compile.lowering import Lowering, describe_meshes, jax_stage, lower, lower_call, runner
from shardlens.runtime.compile.progress_line import progress
from shardlens.runtime.compile.xla import Compilation, CompileError, CompileJob, compile_job, like, memory_of, on_cpu
from shardlens.runtime.devices import prepare_compilers
from shardlens.runtime.targets import target_compilers

_EXPORTED = "call_exported"
"""Names the call of a `jax.export.Exported`, which brings the locations of a module from elsewhere with it."""
_MAYBE_CACHED = (
    "If this Compiled came from JAX's persistent cache, its lines are those of the file as it was when it was cached. "
    "Inspect the function or the Lowered to be sure of them."
)
_NEEDS_CUDNN = (
    'Attention with implementation="cudnn" is only for NVIDIA GPUs. Name one, as in target="h100:8", or use '
    'implementation="xla", which holds the whole matrix of scores and so takes more memory.'
)
_NEEDS_A_MESH = re.compile(r"mesh cannot be empty|non-empty mesh|(not under|into) a mesh context|Please set a mesh")
"""JAX's ways of saying that a bare PartitionSpec, or a shard_map without `mesh=`, has found no mesh."""
_ARGUMENTS_MESH = (
    "No mesh is set, so this was traced under that of its arguments. To call it, write `with jax.set_mesh(mesh):`."
)
_NOTHING_READ = (
    "The function reads none of its sharded arguments, so JAX would run it on one device unless a mesh is set. This "
    "report is of a call on the arguments' mesh."
)
_TRACED_ALREADY = (
    "This was traced already, so code that asks for its backend has not taken the target's branch. "
    "Inspect the function itself to follow that."
)


def compile_function(fn: Any, args: tuple, kwargs: dict[str, Any], target: Target | None) -> Build:
    """Compile a function with its arguments, a `Traced` or a `Lowered`. A `Compiled` is taken as it is."""
    versions.require_supported_jax()
    if not backends.jax_has_started():
        prepare_compilers()
    if compiled := jax_stage(fn, jax.stages.Compiled):
        if target is not None:
            raise ShardlensError(
                f"A Compiled cannot be retargeted to {target}: it holds only the finished program. "
                "Pass the function and its arguments, or the Lowered."
            )
        return _from_compiled(compiled, runner(lambda: fn, compiled, args, kwargs))
    if traced := jax_stage(fn, jax.stages.Traced):
        lowered = _lower_posing(traced, target)
        run = runner(lambda: fn.lower().compile(), lowered, args, kwargs)
        return _compile(Lowering(lowered, traced, run, notes=(_TRACED_ALREADY,) if target else ()), target)
    if lowered := jax_stage(fn, jax.stages.Lowered):
        return _compile(Lowering(lowered, None, runner(fn.compile, lowered, args, kwargs)), target)
    if not callable(fn):
        raise ShardlensError(
            f"sl.inspect takes a function, a Lowered, a Compiled or MLIR text, not {type(fn).__name__}. "
            "Write sl.inspect(f, x), not sl.inspect(f(x)); to draw an array, use sl.show."
        )
    return _compile(_lower_on_a_mesh(fn, args, kwargs, target), target)


def lower_for(target: Target, fn: Any, args: tuple) -> Callable[[], Build]:
    """Trace and lower now, and return what compiles the result, which any thread may call."""
    return partial(_compile, _lower_on_a_mesh(fn, args, {}, target), target)


def _lower_posing(traced: jax.stages.Traced, target: Target | None) -> jax.stages.Lowered:
    with target_compilers.posing_as(target.chip) if target else nullcontext():
        return lower(traced, target)


def _lower_on_a_mesh(fn: Any, args: tuple, kwargs: dict[str, Any], target: Target | None) -> Lowering:
    """Trace and lower. Where no mesh is set, a function that needs one or has none gets its arguments'."""
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves((args, kwargs)))
    meshes = {each.mesh for each in shardings if isinstance(each, jax.NamedSharding) and not each.mesh.empty}
    try:
        made = _lower_branch(fn, args, kwargs, target)
    except Exception as error:
        if not jax.sharding.get_abstract_mesh().empty or not _NEEDS_A_MESH.search(str(error)):
            raise
    else:
        if [mesh.size > 1 for mesh in meshes] == [True] and made.traced and _has_lost_its_mesh(made):
            with suppress(ValueError):  # Another argument may be bound to one device.
                lowered = _lower_posing(stages.with_results_on(made.traced, *meshes), target)
                return replace(made, lowered=lowered, notes=(*made.notes, _NOTHING_READ))
        return made
    if len(meshes) != 1:
        raise ShardlensError(
            f"This function needs a mesh. None is set, and its arguments lie on {len(meshes) or 'no'} meshes. "
            "Inspect it under `with jax.set_mesh(mesh):`."
        )
    (mesh,) = meshes
    with jax.set_mesh(mesh) if isinstance(mesh, jax.sharding.Mesh) else jax.sharding.use_abstract_mesh(mesh):
        made = _lower_branch(fn, args, kwargs, target)
    return replace(made, notes=(*made.notes, _ARGUMENTS_MESH))


def _has_lost_its_mesh(made: Lowering) -> bool:
    """Whether JAX, which takes a program's devices from the arguments that it reads, has found only one."""
    return stages.device_count(made.lowered) == 1 and bool(stages.unread_arguments(made.lowered, made.traced, 1).arrays)


def _lower_branch(fn: Any, args: tuple, kwargs: dict[str, Any], target: Target | None) -> Lowering:
    """The target's branch of the code may need what only that machine has. Then the other is taken, with a note."""
    with target_compilers.posing_as(target.chip) if target else nullcontext() as asked:
        try:
            return _lower_call(fn, args, kwargs, target)
        except Exception as error:
            failure = error
    if asked:
        with suppress(Exception):
            said = printable(f"{type(failure).__name__}: {failure}".partition("\n")[0][:300])
            note = (
                f"The code asks for its backend or device, and this report is of its {jax.default_backend().upper()} "
                f"branch. The branch for {target} could not be traced here: {said}"
            )
            return replace(_lower_call(fn, args, kwargs, target), notes=(note,))
    raise failure


def _lower_call(fn: Any, args: tuple, kwargs: dict[str, Any], target: Target | None) -> Lowering:
    """`lower_call`, with advice in place of JAX's error if the function needs cuDNN."""
    try:
        return lower_call(fn, args, kwargs, target)
    except Exception as error:
        called = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
        if "check_cudnn_version" in called or "rule for primitive 'dot_product_attention" in str(error):
            raise ShardlensError(_NEEDS_CUDNN) from None
        raise


def _from_compiled(compiled: jax.stages.Compiled, run: Callable[..., Any]) -> Build:
    shardings = stages.compiled_shardings(compiled)
    executable: Any = compiled.runtime_executable()
    hlo = compiled.as_text()
    if not hlo:
        raise ShardlensError("This backend does not give the compiled program's text. Try the CPU, or a target=.")
    device = next(iter(shardings[0].device_set)) if shardings else executable.local_devices()[0]
    settings: Any = jax.config
    cached = settings.jax_enable_compilation_cache and settings.jax_compilation_cache_dir
    meshes = describe_meshes(s.mesh for s in shardings if isinstance(s, jax.NamedSharding))
    memory, ids = memory_of(compiled.memory_analysis(), device), meshes[0].device_ids if meshes else None
    return Build(
        Compilation(device.platform, hlo, memory, stages={}, tags=(), device_ids=ids or ()),
        *local_compiler(device.platform),
        meshes,
        notes=(_MAYBE_CACHED,) if cached else (),
        frontend=JaxFrontend(has_foreign_code=_EXPORTED in hlo),
        unread=stages.unread_arguments(compiled, None, len(shardings[0].device_set) if shardings else 1),
        run=run,
        why_no_stage="a Compiled holds only the finished program. Pass the function and its arguments instead",
    )


def _compile(made: Lowering, target: Target | None) -> Build:
    lowered, traced, notes = made.lowered, made.traced, made.notes
    jax_meshes, devices, platforms = stages.lowering_facts(lowered)
    meshes = describe_meshes(jax_meshes, devices)
    module, options = stages.compiler_input(lowered)
    if target is None:
        if devices and devices[0].platform != "cpu":
            where = like(devices)
        elif "cpu" in platforms:  # With no devices, it is over an AbstractMesh.
            where = on_cpu(options.num_partitions)
        else:
            raise ShardlensError(
                f"This was lowered for {platforms[0]}, and has no such devices. Name a machine with target=, or pass "
                "the function and its arguments."
            )
        try:
            with progress("Compiling", every=30):
                compilation = compile_job(CompileJob(module, options, where))
        except CompileError as error:
            raise ShardlensError(f"XLA cannot compile this program. It says:\n{error}") from None
        build = Build(compilation, *local_compiler(compilation.platform), meshes, run=made.run)
    else:
        build = target_compilers.compile_for(target, module, options, meshes)
        if target.chip.platform not in platforms:
            notes += (
                f"This was lowered for {platforms[0]}; from the function, a few operations may differ, and so may "
                "code that asks for its backend.",
            )
    compilation, jaxpr = build.compilation, traced and traced.jaxpr
    if jaxpr is not None:
        compilation = replace(compilation, tags=stages.with_unreduced_reshards(compilation.tags, jaxpr))
    return replace(
        build,
        compilation=compilation,
        name=made.name,
        notes=build.notes + notes,
        frontend=JaxFrontend(lowered, jaxpr, has_foreign_code=_EXPORTED.encode() in module),
        donations=stages.donations(lowered),
        unread=stages.unread_arguments(lowered, traced, options.num_partitions),
        why_no_stage=why_no_stage(compilation, "a Lowered keeps no jaxpr. Pass the function and its arguments instead"),
    )
