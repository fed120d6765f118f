"""Compile and run an MLIR module that another front end wrote."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardlens.model.dtypes import hlo_name_of, jax_name
from shardlens.model.errors import ShardlensError
from shardlens.model.limits import MAX_DEVICES
from shardlens.model.mesh import Mesh
from shardlens.model.topology import Target
from shardlens.model.units import plural
from shardlens.runtime import devices
from shardlens.runtime.compat.backends import jax_has_started
from shardlens.runtime.compat.executables import (
    ParsedModule,
    default_options,
    executable_shardings,
    execute,
    hlo_to_mlir,
)
from shardlens.runtime.compat.versions import require_supported_jax
from shardlens.runtime.compile.build import Build, local_compiler, why_no_stage
from shardlens.runtime.compile.frontend import StoredFrontend
from shardlens.runtime.compile.progress_line import progress
from shardlens.runtime.compile.xla import CompileError, CompileJob, check_cpu_count, compile_job, like
from shardlens.runtime.process.worker import WORKER, WorkerLost
from shardlens.runtime.targets import target_compilers


def compile_module(text: str, meshes: tuple[Mesh, ...], count: int | None, target: Target | None, args: tuple) -> Build:
    """Compile an MLIR module, for the attached devices or for a target.

    `count` is the number of devices that the module's shardings name, in case its header does not.
    """
    require_supported_jax()
    replicas, partitions = _declared(text, "replicas") or 1, _declared(text, "partitions")
    count = replicas * partitions if partitions else count or replicas
    if not partitions and "sharding" not in text and "channel_handle" not in text:
        replicas = count  # As old pmap wrote it: the groups name replicas, and no header counts them.
    options = default_options(replicas, count // replicas, shardy="sdy." in text or "{mesh[" in text)
    if target is not None:
        build = target_compilers.compile_for(target, text, options, meshes)
    else:
        if not jax_has_started() or jax.default_backend() == "cpu":
            check_cpu_count(count)
        devices.require(count)
        build = _compile_locally(CompileJob(text, options, like(jax.devices()[:count])), meshes, args)
    why = why_no_stage(build.compilation, "a module from another front end has no jaxpr")
    return dataclasses.replace(build, frontend=StoredFrontend({"stablehlo": text}), why_no_stage=why)


def mlir_of_hlo(text: str, count: int | None) -> str:
    """HLO that is not yet partitioned, as the MLIR that the compiler takes. `count` is the user's, of devices."""
    require_supported_jax()
    header = text.lstrip().partition("\n")[0]
    names = {"num_partitions": "mhlo.num_partitions", "replica_count": "mhlo.num_replicas"}
    counts = {names[name]: int(count) for name, count in re.findall(rf"\b({'|'.join(names)})=(\d{{1,9}})", header)}
    if "mhlo.num_partitions" not in counts and "sharding=" in text:  # PyTorch/XLA counts them nowhere else.
        grids = set(re.findall(r"devices=\[(\d{1,9}(?:,\d{1,9})*)\]", text))
        tiles = [math.prod(map(int, grid.split(","))) for grid in grids]
        counts["mhlo.num_partitions"] = max(tiles, default=count or 1)
    if math.prod(counts.values()) > MAX_DEVICES:
        raise ShardlensError(f"This HLO names more devices than the limit of {MAX_DEVICES:,}. Check its shardings.")
    try:
        mlir = WORKER.call(hlo_to_mlir, text, counts)
    except WorkerLost as lost:
        raise ShardlensError(
            f"XLA crashed as it read this HLO. Check its shardings, or use sl.read, which compiles nothing. {lost}"
        ) from None
    # A name beside a line loses the line on its way back to HLO. A name around one keeps it.
    aliases = dict(re.findall(r'^(#loc\d*) = loc\(("[^"]*")(?:\(#loc\d*\))?\)$', mlir, re.MULTILINE))
    return re.sub(
        r"loc\(fused\[(#loc\d*), (#loc\d*)\]\)",
        lambda pair: f'loc({aliases[pair[1]]}("<module>"({pair[2]})))' if pair[1] in aliases else pair[0],
        mlir,
    )


def _declared(text: str, what: str) -> int | None:
    """From the module's header. jaxlib's parser can crash, so only the worker may use it."""
    if f"mhlo.num_{what}" not in text:
        return None
    found = re.search(rf'^(?:(?!//).)*?mhlo\.num_{what}"?\s*=\s*(\d+)', text, re.MULTILINE)
    return int(found[1]) if found else None


def _compile_locally(job: CompileJob, meshes: tuple[Mesh, ...], args: tuple) -> Build:
    try:
        with progress("Compiling", every=30):
            compilation = compile_job(job)
    except CompileError as error:
        fix = "Fix it, or use sl.read, which compiles nothing"
        if re.search(r"'sdy\.(?:all_|collective_|reduce_scatter)", str(error)):
            fix = (
                "Shardy's collectives are the output of its passes: compile the module from before them, or sl.read it"
            )
        raise ShardlensError(f"XLA cannot compile this module. {fix}. XLA says: {error}") from None

    def run(*given: Any) -> Any:
        if job.options.num_replicas > 1:
            raise ShardlensError("Only a module with one replica can be run. Set mhlo.num_replicas = 1.")
        arrays = [np.asarray(argument) for argument in given or args]
        try:
            results = _run(job, arrays) if job.devices.held else WORKER.call(_run, job, arrays)
        except WorkerLost as lost:
            raise ShardlensError(
                "The module crashed as it ran. Every device must reach each collective, also in a loop or a branch. "
                f"Your Python is unharmed. {lost}"
            ) from None
        return results[0] if len(results) == 1 else tuple(results)

    return Build(compilation, *local_compiler(compilation.platform), meshes, run=run)


def _cast(index: int, array: np.ndarray, element: str) -> np.ndarray:
    """Cast an argument to MLIR's type `element`. A float may be rounded; any other change of value is refused."""
    dtype = jnp.dtype(jax_name(hlo_name_of(element)))
    if array.dtype.kind in "OSU" or (array.dtype.kind == "c" and dtype.kind != "c"):
        fits = False
    else:
        fits = jnp.issubdtype(dtype, jnp.inexact) or np.array_equal(array.astype(dtype), array)
    if not fits:
        raise ShardlensError(f"Argument {index} of @main is {dtype}, which cannot hold these {array.dtype} values.")
    return array.astype(dtype)


def _run(job: CompileJob, args: Sequence[np.ndarray]) -> list[np.ndarray]:
    """With an ordinary executable: that of the report has no machine code to speak of."""
    module, on = job.parse(), job.devices.find()
    try:
        with jax.set_mesh(None), jax.enable_x64(True):
            return _execute(module, module.compile(job.options, on, {}), on, args)
    except (jax.errors.JaxRuntimeError, AssertionError, AttributeError, ValueError) as error:
        raise ShardlensError(
            "This module cannot be run here. @main must take and return plain arrays, each replicated or cut into "
            f"equal tiles. JAX says: {error!r:.500}"
        ) from error


def _execute(module: ParsedModule, executable: Any, on: Sequence[Any], args: Sequence[Any]) -> list[np.ndarray]:
    types, shapes = module.argument_types(), module.result_shapes()
    if [np.shape(argument) for argument in args] != [shape for shape, _ in types]:
        raise ShardlensError(
            f"@main takes {plural(len(types), 'array')} of shapes {[shape for shape, _ in types]}, and got "
            f"{[np.shape(argument) for argument in args]}. Pass whole arrays: report.run(*arrays)."
        )
    ins, outs = executable_shardings(executable, on, len(types), len(shapes))
    arrays = [_cast(index, args[index], element) for index, (_, element) in enumerate(types)]
    placed = [jax.device_put(array, sharding) for array, sharding in zip(arrays, ins, strict=True)]
    return [
        np.asarray(jax.make_array_from_single_device_arrays(shape, sharding, parts))
        for shape, sharding, parts in zip(shapes, outs, execute(executable, placed), strict=True)
    ]
