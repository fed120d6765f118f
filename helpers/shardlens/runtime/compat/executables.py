"""MLIR modules, and XLA's executables of them."""

import contextlib
import copy
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from shardlens.model.errors import ShardlensError
from shardlens.runtime.compat.versions import private_api

with private_api:
    from jax._src.interpreters import mlir
    from jax._src.lib.mlir import ir

STAND_IN_MARK = "shardlens-stand-in"
_FRONTEND_ATTRIBUTES = "mhlo.frontend_attributes"


def operations_in(operation: Any, *kinds: str) -> list[Any]:
    """The operations of these kinds, at every depth."""
    found = []

    def note(inner: Any) -> Any:
        if inner.name in kinds:
            found.append(inner)
        return ir.WalkResult.ADVANCE

    operation.walk(note)
    return found


def add_frontend_attribute(operation: Any, name: str, value: str) -> None:
    """Give an operation or a module an attribute that XLA carries along to the compiled text."""
    attributes = operation.attributes
    others = attributes[_FRONTEND_ATTRIBUTES] if _FRONTEND_ATTRIBUTES in attributes else ()  # noqa: SIM401
    named = {each.name: each.attr for each in others} | {name: ir.StringAttr.get(value)}
    attributes[_FRONTEND_ATTRIBUTES] = ir.DictAttr.get(named)


class ParsedModule:
    """MLIR as jaxlib holds it, from text or bytecode. It is parsed afresh, so it may be rewritten."""

    @private_api
    def __init__(self, source: str | bytes) -> None:
        self.context = mlir.make_ir_context()
        try:
            self._module: Any = ir.Module.parse(source, self.context)
        except ir.MLIRError as error:
            raise ShardlensError(
                f"JAX's MLIR parser refuses this module, so it cannot be compiled. Fix it, or use sl.read, "
                f"which compiles nothing.\n{error}"
            ) from None
        self.operation = self._module.operation
        body: list[Any] = list(self._module.body.operations)
        self.functions = {op.sym_name.value: op for op in body if op.operation.name == "func.func"}
        if "main" not in self.functions:
            raise ShardlensError("The module has no function @main. Give the function to be compiled that name.")
        self._main = self.functions["main"]

    def argument_types(self) -> list[tuple[tuple[int, ...], str]]:
        """The shape and MLIR element type of each argument."""
        return [(tuple(t.shape), str(t.element_type)) for t in self._main.type.inputs]

    def result_shapes(self) -> list[tuple[int, ...]]:
        return [tuple(t.shape) for t in self._main.type.results]

    def _annotations(self, side: str, count: int, *names: str) -> list[str]:
        """For each argument ("arg_attrs") or result ("res_attrs"), the text of its attributes of these names."""
        if side not in self._main.attributes:
            return [""] * count
        return [
            "".join(str(each.attr) for each in entry if each.name in names) for entry in self._main.attributes[side]
        ]

    @private_api
    def leave_open_shardings(self, options: Any) -> None:
        """Let the compiler choose for the arguments and results that have no sharding, as `jax.jit` does."""

        def are_open(side: str, count: int) -> list[bool]:
            return [not text or "?" in text for text in self._annotations(side, count, "sdy.sharding", "mhlo.sharding")]

        build, signature = options.executable_build_options, self._main.type
        build.allow_spmd_sharding_propagation_to_parameters = are_open("arg_attrs", len(signature.inputs))
        build.allow_spmd_sharding_propagation_to_output = are_open("res_attrs", len(signature.results))

    @private_api
    def host_arguments(self) -> frozenset[int]:
        """The numbers of the arguments that lie in the host's memory."""
        kinds = self._annotations("arg_attrs", len(self._main.type.inputs), "mhlo.memory_kind")
        return frozenset(number for number, kind in enumerate(kinds) if "host" in kind)

    @private_api
    def prepare_for_stand_in(self) -> None:
        """Mark the module, and write each move between memories as chips' compilers do, so that the CPU's allows it.

        The mark is in the header, which even a program with no operation, and so no tag, has.
        """
        with self.context:
            add_frontend_attribute(self.operation, "compiler", STAND_IN_MARK)
            for attributes in (call.attributes for call in operations_in(self.operation, "stablehlo.custom_call")):
                if "annotate_device_placement" in attributes["call_target_name"].value:
                    to_host = "host" in str(attributes[_FRONTEND_ATTRIBUTES])
                    attributes["call_target_name"] = ir.StringAttr.get("MoveToHost" if to_host else "MoveToDevice")
                    attributes["has_side_effect"] = ir.BoolAttr.get(False)

    @private_api
    def prefix_custom_calls(self, targets: tuple[str, ...], prefix: str) -> None:
        """Put `prefix` before the name of each custom call that starts with one of `targets`."""
        for call in operations_in(self.operation, "stablehlo.custom_call"):
            if (name := call.attributes["call_target_name"].value).startswith(targets):
                call.attributes["call_target_name"] = ir.StringAttr.get(prefix + name, self.context)

    @private_api
    def compile(self, options: Any, devices: Sequence[Any], overrides: dict[str, Any]) -> Any:
        """An executable, straight from XLA: JAX's caches would answer with another module's locations."""
        from jax._src.lib import _jax

        options = copy.copy(options)
        ids = np.array([device.id for device in devices]).reshape(options.num_replicas, -1)
        options.device_assignment = _jax.DeviceAssignment.create(ids)
        options.env_option_overrides = list((dict(options.env_option_overrides) | overrides).items())
        client = devices[0].client
        compile_ = client.compile if isinstance(client, _jax.CompileOnlyPyClient) else client.compile_and_load
        with self.context:
            return compile_(self._module, _jax.DeviceList(tuple(devices)), options)


@private_api
def hlo_to_mlir(text: str, counts: dict[str, int]) -> str:
    """StableHLO with the same shardings and source lines. `counts` are attributes such as "mhlo.num_partitions"."""
    from jax._src.lib import _jax

    with mlir.make_ir_context():
        try:
            module = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(hlo_proto(text)))
        except (RuntimeError, ValueError, ir.MLIRError) as error:
            raise ShardlensError(
                "XLA refuses this HLO, so it cannot be compiled. Give the whole module as XLA wrote it, or use "
                f"sl.read, which compiles nothing. XLA says: {error!s:.2000}"
            ) from None
        for name, count in counts.items():
            module.operation.attributes[name] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), count)
        return str(module.operation.get_asm(enable_debug_info=True))


@private_api
def default_options(replicas: int, partitions: int, *, shardy: bool) -> Any:
    """XLA's options as this process's JAX configuration and XLA_FLAGS make them. They can be pickled."""
    from jax.extend import backend

    options = backend.get_compile_options(num_replicas=replicas, num_partitions=partitions)
    options.executable_build_options.use_shardy_partitioner = shardy
    return options


@contextlib.contextmanager
def only_errors_logged() -> Iterator[None]:
    """Let XLA log only errors in this block. XLA's level cannot be read, so it is worked out again as JAX set it."""
    from jaxlib import utils

    levels = {"DEBUG": 0, "INFO": 0, "WARNING": 1, "ERROR": 2, "CRITICAL": 3}
    started_with = os.environ.get("TF_CPP_MIN_LOG_LEVEL", "")
    level = levels.get(jax.config.values["jax_logging_level"], int(started_with) if started_with.isdecimal() else 1)
    utils.absl_set_min_log_level(max(level, levels["ERROR"]))
    try:
        yield
    finally:
        utils.absl_set_min_log_level(level)


@private_api
def proto_text(proto: bytes, *, constants: bool = False) -> str:
    """The text of a serialized HloModuleProto. Constants of over ten elements are left out unless asked for."""
    from jax._src.lib import xla_client

    options = xla_client.hlo.HloPrintOptions()
    options.print_large_constants = constants
    return xla_client.hlo.HloModule.from_serialized_hlo_module_proto(proto).to_string(options)


@private_api
def hlo_proto(text: str) -> bytes:
    """The serialized HloModuleProto of a module's text."""
    from jax._src.lib import xla_client

    return xla_client.hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()


@private_api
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


@private_api
def with_device_memory(options: Any, size: int) -> Any:
    """Tell the compiler how much memory a device has, as jaxlib does of an attached one.

    Python has no setter for it. So it is appended to the options' protocol buffer, as field 15 of field 3.
    """
    digits = [size >> shift & 127 for shift in range(0, max(size.bit_length(), 1), 7)]
    field = bytes([15 << 3, *(digit | 128 for digit in digits[:-1]), digits[-1]])
    return type(options).ParseFromString(options.SerializeAsString() + bytes([3 << 3 | 2, len(field)]) + field)
