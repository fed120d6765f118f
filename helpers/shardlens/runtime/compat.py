"""Every use of JAX's private or experimental API, and every difference between JAX versions.

Private modules are imported inside the functions that need them, so that an unsupported JAX still gets as far as
`require_supported_jax`.
"""

import contextlib
import glob
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from shardlens.model.errors import ShardlensError

OLDEST_JAX = (0, 10, 2)


def require_supported_jax() -> None:
    if tuple(map(int, re.findall(r"\d+", jax.__version__)[:3])) < OLDEST_JAX:
        oldest = ".".join(map(str, OLDEST_JAX))
        raise ShardlensError(
            f"shardlens needs JAX {oldest} or newer, and this is JAX {jax.__version__}. Run "
            f'`{sys.executable} -m pip install --upgrade "jax>={oldest}"` (with a TPU: "jax[tpu]>={oldest}"), '
            "then restart Python or the kernel. On Colab, choose the latest runtime version instead."
        )


# Backends


def jax_has_started() -> bool:
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def tpu_is_attached() -> bool:
    """Tells without loading libtpu."""
    from jax._src import hardware_utils

    chips, _ = hardware_utils.num_available_tpu_chips_and_device_id()
    return bool(chips or glob.glob("/dev/accel[0-9]*") or "JAX_FORCE_TPU_INIT" in os.environ)


def gpu_may_be_attached() -> bool:
    from jax._src import hardware_utils

    return hardware_utils.has_visible_nvidia_gpu() or os.path.exists("/dev/kfd")


def devices_by_backend() -> dict[str, list[Any]]:
    """Starts JAX."""
    from jax._src import xla_bridge

    return {name: backend.devices() for name, backend in xla_bridge.backends().items()}


def make_default_backend(name: str) -> None:
    """Make `jax.devices()` answer with this backend's devices, while the others stay usable."""
    from jax._src import xla_bridge

    backend = xla_bridge.backends()[name]
    if xla_bridge.get_backend() is not backend:
        xla_bridge._default_backend = backend
        xla_bridge.get_backend.cache_clear()  # type: ignore[attr-defined]
        jax.clear_caches()


def ambient_mesh() -> jax.sharding.Mesh | None:
    """The mesh that `jax.set_mesh` has set."""
    from jax._src import mesh

    concrete = mesh.get_concrete_mesh()
    return None if concrete is None or concrete.empty else concrete


def unreduced_kind(spec: jax.sharding.PartitionSpec) -> str:
    """How partial values combine. Before JAX 0.12 they always add up."""
    kind = getattr(spec, "unreduced_kind", None)
    return "sum" if kind is None else kind.name


# Lowered and compiled programs


def lowering_facts(lowered: jax.stages.Lowered) -> tuple[list[Any], list[Any], tuple[str, ...]]:
    """The meshes that a lowered program names (arguments first), its devices in order, and its platforms."""
    lowering: Any = lowered._lowering
    known = lowering.compile_args
    shardings = [*known["in_shardings"], *(known["intermediate_shardings"] or ()), *known["out_shardings"]]
    meshes = [s.mesh for s in shardings if isinstance(s, jax.NamedSharding)] + [known["context_mesh"]]
    return [m for m in meshes if m is not None], list(lowering._device_list or ()), tuple(lowering._platforms)


def tpu_topology_devices(name: str, host_bounds: tuple[int, ...] | None, megacore: bool) -> list[Any]:
    """Devices that can be compiled for but not run on. Loads libtpu."""
    from jax.experimental import topologies

    options: dict[str, Any] = {"chip_config_name": "megacore"} if megacore else {}
    if host_bounds:
        options["chips_per_host_bounds"] = host_bounds
    return topologies.get_topology_desc(name, "tpu", **options).devices


def arrange_devices(shape: Sequence[int], devices: Sequence[Any]) -> list[Any]:
    """The order in which `jax.make_mesh` would lay a mesh of this shape on these chips."""
    from jax.experimental import mesh_utils

    return list(mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True).flat)


# Modules as text


class Module:
    """A parsed MLIR module."""

    def __init__(self, text: str) -> None:
        from jax._src.interpreters import mlir
        from jax._src.lib.mlir import ir

        self._context = mlir.make_ir_context()
        try:
            self._module: Any = ir.Module.parse(text, self._context)
        except ir.MLIRError as error:
            raise ShardlensError(
                f"JAX's MLIR parser refuses this module, so it cannot be compiled. Mend it, or use sl.read, "
                f"which compiles nothing.\n{error}"
            ) from None
        functions: list[Any] = [op for op in self._module.body.operations if op.operation.name == "func.func"]
        main = [op for op in functions if op.sym_name.value == "main"]
        if not main:
            raise ShardlensError("The module has no function @main. Give the function to be compiled that name.")
        self._main = main[0]
        self.uses_shardy = "sdy." in text
        # XLA logs that GSPMD is deprecated, and once a sharding that JAX itself lists no devices.
        self._draws_remarks = not self.uses_shardy or "device_ids=" in text

    def count(self, name: str) -> int | None:
        """An integer attribute of the module, such as "mhlo.num_partitions"."""
        attributes = self._module.operation.attributes
        return int(attributes[name].value) if name in attributes else None

    def argument_types(self) -> list[tuple[tuple[int, ...], str]]:
        """The shape and MLIR element type of each argument."""
        return [(tuple(t.shape), str(t.element_type)) for t in self._main.type.inputs]

    def result_shapes(self) -> list[tuple[int, ...]]:
        return [tuple(t.shape) for t in self._main.type.results]

    def _left_to_compiler(self, attribute: str, count: int) -> list[bool]:
        if attribute not in self._main.attributes:
            return [True] * count
        shardings = [
            "".join(str(named.attr) for named in entry if named.name in ("sdy.sharding", "mhlo.sharding"))
            for entry in self._main.attributes[attribute]
        ]
        return [not sharding or "?" in sharding for sharding in shardings]

    def compile(self, devices: Sequence[Any], replicas: int, options: dict[str, Any], *, load: bool = False) -> Any:
        """Compile as `jax.jit` would. With `load`, the result can also be run."""
        from jax._src.lib import _jax
        from jax.extend import backend

        settings = backend.get_compile_options(
            num_replicas=replicas,
            num_partitions=len(devices) // replicas,
            device_assignment=np.array([d.id for d in devices]).reshape(replicas, -1),
            env_options_overrides=options,
        )
        build = settings.executable_build_options
        build.use_spmd_partitioning = True
        build.use_shardy_partitioner = self.uses_shardy
        signature = self._main.type
        build.allow_spmd_sharding_propagation_to_parameters = self._left_to_compiler("arg_attrs", len(signature.inputs))
        build.allow_spmd_sharding_propagation_to_output = self._left_to_compiler("res_attrs", len(signature.results))
        client = devices[0].client
        with self._context, _only_errors_logged() if self._draws_remarks else contextlib.nullcontext():
            compile_ = client.compile_and_load if load else client.compile
            return compile_(self._module, _jax.DeviceList(tuple(devices)), settings)


@contextlib.contextmanager
def _only_errors_logged() -> Iterator[None]:
    """XLA's level cannot be read, so it is worked out again as JAX set it."""
    from jaxlib import utils

    levels = {"DEBUG": 0, "INFO": 0, "WARNING": 1, "ERROR": 2, "CRITICAL": 3}
    started_with = os.environ.get("TF_CPP_MIN_LOG_LEVEL", "")
    level = levels.get(jax.config.values["jax_logging_level"], int(started_with) if started_with.isdecimal() else 1)
    utils.absl_set_min_log_level(max(level, levels["ERROR"]))
    try:
        yield
    finally:
        utils.absl_set_min_log_level(level)


def executable_text(executable: Any) -> str:
    return "\n\n".join(module.to_string() for module in executable.hlo_modules())


def executable_shardings(executable: Any, devices: Sequence[Any], inputs: int, outputs: int) -> tuple[list, list]:
    """How a loaded executable wants its arguments placed, and how it places its results."""
    from jax._src.sharding_impls import GSPMDSharding

    def convert(protos: Any, count: int) -> list[Any]:
        if not protos:
            return [GSPMDSharding.get_replicated(tuple(devices))] * count
        return [GSPMDSharding(tuple(devices), proto) for proto in protos]

    return convert(executable.get_parameter_shardings(), inputs), convert(executable.get_output_shardings(), outputs)


def execute(executable: Any, arguments: Sequence[jax.Array]) -> list[list[jax.Array]]:
    """For each result, each device's part."""
    return executable.execute_sharded(list(arguments)).disassemble_into_single_device_arrays()


# Pallas interpret mode


def reset_interpreter() -> None:
    from jax.experimental.pallas import tpu

    tpu.reset_tpu_interpret_mode_state()


def interpreting(recorder: Any) -> Any:
    """A context in which every Pallas TPU kernel is interpreted, and tells `recorder` (a Recorder) of each step."""
    from contextlib import ExitStack
    from functools import partial
    from types import SimpleNamespace
    from unittest.mock import patch

    from jax._src import callback, source_info_util
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter
    from jax._src.pallas.pallas_call import pallas_call_p
    from jax.experimental.pallas import tpu

    from shardlens.model.kernel import UNKNOWN_LINE
    from shardlens.model.source import Source, is_library

    class Params(tpu.InterpretParams):
        """Equal to no other, so that JAX reuses no trace that was made for another recorder, or for none."""

    params, bind, walk, invoke = Params(), pallas_call_p.bind, interpreter._interpret_jaxpr, callback.io_callback_impl
    in_kernel: list[Any] = []

    class Relay(partial):  # Marks the callbacks that are ours.
        pass

    def line() -> Source:
        """A step inside one of JAX's helpers may have no line of its own, and takes that of the call around it."""
        frames = source_info_util.user_frames(source_info_util.current().traceback)
        lines = [Source(f.file_name, f.start_line) for f in frames if not is_library(f.file_name)]
        return [*lines, *in_kernel[-1:], UNKNOWN_LINE][0]

    def io_callback(function: Any, shapes: Any, *args: Any, **options: Any) -> Any:
        source = line() if in_kernel else None

        def relay(*values: Any) -> Any:
            blank = partial(jax.tree.map, lambda shape: np.zeros(shape.shape, shape.dtype), shapes)
            return recorder.guard(lambda: _interpret_step(recorder, function, values, source), blank, source)

        return callback.io_callback(Relay(relay), shapes, *args, **options)

    def walk_with_names(jaxpr: Any, *args: Any, token: Any, **context: Any) -> Any:
        def name(label: str, is_semaphore: bool, token: Any, ids: Any) -> Any:
            recorder.name(label, ids, is_semaphore=is_semaphore)
            return token

        labels = jaxpr.debug_info.arg_names or ()
        for label, var, ids in zip(labels, jaxpr.invars, args[len(jaxpr.constvars) :], strict=False):
            if label and hasattr(var.aval, "inner_aval") and isinstance(ids, jax.Array):
                is_semaphore = getattr(var.aval, "memory_space", None) is tpu.SEMAPHORE
                token = io_callback(partial(name, label, is_semaphore), interpreter.TOKEN_SHAPE_DTYPE, token, ids)
        in_kernel.append(line())
        try:
            return walk(jaxpr, *args, token=token, **context)
        finally:
            in_kernel.pop()

    def invoke_directly(*args: Any, callback: Any, **rest: Any) -> Any:
        """JAX first copies the arguments to a device, and a large copy needs a thread when all may be waiting."""
        if isinstance(callback.callback_func, Relay):
            return [np.asarray(each) for each in callback(*args)]
        return invoke(*args, callback=callback, **rest)

    with ExitStack() as stack:
        stack.enter_context(tpu.force_tpu_interpret_mode(params))  # It misses a `pallas_call` made earlier.
        stack.enter_context(patch.object(pallas_call_p, "bind", lambda *a, **p: bind(*a, **p | {"interpret": params})))
        stack.enter_context(patch.object(interpreter, "callback", SimpleNamespace(io_callback=io_callback)))
        stack.enter_context(patch.object(interpreter, "_interpret_jaxpr", walk_with_names))
        stack.enter_context(patch.object(callback, "io_callback_impl", invoke_directly))
        return stack.pop_all()


def _interpret_step(recorder: Any, function: Any, values: tuple, source: Any) -> Any:
    """Run one of the interpreter's callbacks, without its own handling of errors, and tell `recorder` of it."""
    from inspect import unwrap

    from jax._src.pallas.mosaic.interpret.utils import to_range

    bare, token = unwrap(getattr(function, "func", function)), values[0]

    def call() -> Any:
        return bare(*getattr(function, "args", ()), *values, **getattr(function, "keywords", {}))

    def index(transforms: Any) -> tuple:
        parts = to_range(jax.tree.map(int, transforms))
        return tuple(range(p.start, p.stop, p.step or 1) if isinstance(p, slice) else p for p in parts)

    match bare.__name__, [v.item() if getattr(v, "shape", None) == () else v for v in values[1:]]:
        case "_initialize_shared_memory", [device, devices, cores]:
            recorder.enter(device, devices, cores)
        case "_barrier", [device]:
            recorder.meet(device)
            return token
        case "_validate", _:
            return token
        case "_clean_up_shared_memory", [device]:
            recorder.leave(device)
            return token
        case "_allocate_buffer", [device, *_]:
            token, buffer = call()
            recorder.allocate(device, int(buffer), values[4])
            return token, buffer
        case "get_barrier_semaphore", [_, semaphore] if semaphore is not None:
            recorder.barrier(semaphore)
        case "get_barrier_semaphore", _:
            raise ShardlensError("A barrier needs `compiler_params=pltpu.CompilerParams(collective_id=0)`.")
        case ("get" | "store" | "swap") as name, [device, _, _, buffer, at, *_]:
            recorder.access(device, buffer, index(at), source, writes=name != "get")
        case ("semaphore_wait" | "dma_wait") as name, [device, _, semaphore, amount]:
            recorder.wait(device, semaphore, amount, source, in_bytes=name == "dma_wait")
        case "semaphore_signal", [device, _, semaphore, amount, peer, _]:
            peer, token = recorder.peer(device, peer), call()
            recorder.signal(device, peer, semaphore, amount, source)
            return token
        case "dma_start", [device, _, _, origin, origin_at, _, goal, goal_at, receive, send, peer, *_]:
            peer, token = recorder.peer(device, peer), call()
            recorder.copy(device, peer, ((origin, index(origin_at)), (goal, index(goal_at))), (send, receive), source)
            return token
    return call()


# Several processes


def keep_collectives_on(address: str) -> None:
    """Left alone, gloo listens on whatever address the machine's name has. Call this before JAX starts."""
    from functools import partial

    from jax._src.lib import _jax

    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname=address)
