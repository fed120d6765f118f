"""Send a notebook's functions and values to the worker, so that they behave there as they would here."""

import builtins
import dis
import importlib
import io
import linecache
import marshal
import os
import pickle
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import jax
import numpy as np

from shardlens.model.source import is_library
from shardlens.runtime.compat import backends, executables, state
from shardlens.runtime.process.child_state import prints_relayed
from shardlens.runtime.process.worker import WORKER, child_environment

_OWN_SETTINGS = ("jax_platform", "jax_num_cpu_devices", "jax_dump_ir", "jax_compilation_cache")
_WORKER_SETTINGS = {"jax_enable_compilation_cache": False, "jax_disable_most_optimizations": True}
"""Programs here are small and run once, so the time goes into compiling them."""
_FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__")

_registering = threading.Lock()
"""cloudpickle has one list of the modules to send whole."""


class CannotShip(Exception):
    """A value holds something that only its own process can use, such as a lock, an open file or a TPU array."""


class CodePickler(cloudpickle.Pickler):
    """Keeps the file of each function, which cloudpickle drops and a traceback needs."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.files: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self.files.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        if callable(value) and (parts := state.jit_parts(value)):
            return _by_name(value) or (state.jit_from_parts, parts)
        if type(value) is jax.custom_vjp:  # Its `__new__` needs an argument that pickle does not give.
            return object.__new__, (type(value),), vars(value)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, FunctionType) and (module := _library_of(value)):
            return _reduce_library_function(value, module)
        return reduced


def _by_name(function: Any) -> Any:
    """Such as `jnp.sum`, which the other process has too."""
    home, name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    module = sys.modules.get(home)
    return (getattr, (module, name)) if _is_librarys(home) and getattr(module, name, None) is function else None


def _library_of(function: FunctionType) -> ModuleType | None:
    name = function.__globals__.get("__name__", "__main__")
    module = sys.modules.get(name)
    return module if _is_librarys(name) and vars(module) is function.__globals__ else None


def _reduce_library_function(function: FunctionType, module: ModuleType) -> Any:
    """A wrapper that a library has made, as `jit` and `shard_map` do, gets the library's globals and not copies."""
    names = {id(value): name for name, value in vars(module).items()}
    values, by_name = {}, {}
    for index, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # It is empty.
            held = cell.cell_contents
            if id(held) in names and type(held).__module__ != "builtins":  # It may be compared by identity.
                by_name[index] = names[id(held)]
            else:
                values[index] = held
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    return _blank_function, (function.__code__, module), (values, by_name, attributes), None, None, _fill_function


def _blank_function(code: CodeType, module: ModuleType) -> FunctionType:
    return FunctionType(code, vars(module), closure=tuple(CellType() for _ in code.co_freevars))


def _fill_function(function: Any, state: tuple[dict[int, Any], dict[int, str], dict[str, Any]]) -> None:
    values, by_name, attributes = state
    for index, value in (values | {index: function.__globals__[name] for index, name in by_name.items()}).items():
        function.__closure__[index].cell_contents = value
    for name, value in attributes.items():
        setattr(function, name, value)


class Packer(CodePickler):
    """Also keeps CPU devices, and so meshes and shardings, and leaves each array placed as it is."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.pytree_rules: dict[type, Any] = {}
        self.modules: dict[str, ModuleType] = {}
        """The user's modules that the pickled code holds or imports."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, jax.Device):
            return cpu_device, (jax.devices("cpu").index(value),)
        if isinstance(value, jax.core.Tracer) or state.is_primitive(value):
            raise TypeError(f"{type(value).__name__} objects mean nothing to another process")
        if isinstance(value, jax.Ref):
            with jax.set_mesh(None):
                return jax.new_ref, (value[...],)
        if isinstance(value, jax.Array) and (shards := state.array_parts(value)):
            parts = [(np.asarray(shard), self.home_of(shard.device, value.sharding)) for shard in shards]
            return _array, (jax.typeof(value), value.sharding, parts, value.committed)
        if isinstance(value, type) and (rule := state.pytree_rule(value)):
            self.pytree_rules[value] = rule
        if isinstance(value, FunctionType) and not is_library(value.__code__.co_filename):
            self.modules |= _modules_imported_by(value)
        if isinstance(value, ModuleType) and value.__name__ != "__main__" and _is_users(value.__name__):
            self.modules.setdefault(value.__name__, value)
            # Made empty and then filled, since modules may hold each other.
            return ModuleType, (value.__name__,), {k: v for k, v in vars(value).items() if k != "__builtins__"}
        return super().reducer_override(value)

    def home_of(self, device: Any, sharding: jax.sharding.Sharding) -> Any:
        """Where the shard goes that lies on `device`."""
        return device


def _modules_imported_by(function: FunctionType) -> dict[str, ModuleType]:
    """The loaded modules of each of the user's packages that the function's body imports from."""
    own = function.__globals__.get("__package__") or ""
    packages = {name.partition(".")[0] for name in _imports(function.__code__, own)} - {"__main__"}
    loaded = list(sys.modules.items()) if packages else []
    return {name: module for name, module in loaded if name.partition(".")[0] in packages and _is_users(name)}


def _imports(code: CodeType, package: str) -> Iterator[str]:
    """What the code and its inner functions import. A relative import counts as one of `package`."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            yield package if steps[index - 2].argval else step.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _imports(constant, package)
        elif isinstance(constant, str) and {"import_module", "__import__"}.intersection(code.co_names):
            yield constant


def cpu_devices() -> list[Any]:
    """This process's CPU devices. There are none if JAX was started with chips alone, as by `JAX_PLATFORMS=tpu`."""
    return backends.devices_by_backend().get("cpu", [])


def cpu_device(index: int) -> Any:
    return jax.devices("cpu")[index]


def _array(aval: Any, sharding: Any, parts: list[tuple[np.ndarray, Any]], committed: bool) -> jax.Array:
    with jax.set_mesh(None), jax.enable_x64(True), jax.transfer_guard("allow"):
        return state.array_from_parts(aval, sharding, [jax.device_put(*part) for part in parts], committed)


@dataclass(frozen=True)
class Pickled:
    """A pickled value, and the lines of the cells and files that its functions were typed in."""

    data: bytes
    lines: dict[str, list[str]]

    @classmethod
    def of(cls, value: Any, packer: type[Packer] = Packer) -> "Pickled":
        data = io.BytesIO()
        pickler = packer(data)
        try:
            with _users_modules_by_value(), jax.transfer_guard("allow"):
                pickler.dump(value)
                sent = None
                while sent != (pickler.modules, pickler.pytree_rules):  # Each may lead to more of both.
                    sent = dict(pickler.modules), dict(pickler.pytree_rules)
                    pickler.dump(sent)
        except Exception as error:
            raise CannotShip(f"{error!s:.300}") from error
        files = [file for file in pickler.files if not is_library(file)]
        for file in files:
            linecache.checkcache(file)
        return cls(data.getvalue(), {file: linecache.getlines(file) for file in files})

    def open(self, *, with_modules: bool = False) -> Any:
        """The value. `with_modules` makes the modules that came with it the ones that `import` finds."""
        data = io.BytesIO(self.data)
        unpickler = pickle.Unpickler(data)
        try:
            value = unpickler.load()
            modules, rules = unpickler.load()
            while data.tell() < len(self.data):
                modules, rules = unpickler.load()
            if with_modules:
                _install_modules(modules)
            for kind, rule in rules.items():
                if not state.pytree_rule(kind):
                    jax.tree_util.register_pytree_node(kind, *rule)
        except Exception as error:
            raise CannotShip(f"{error!s:.300}") from error
        return value


def _install_modules(modules: dict[str, ModuleType]) -> None:
    sys.modules.update(modules)
    for name, module in modules.items():
        if module.__name__ == name:  # If the work starts hosts, they get this copy too.
            cloudpickle.register_pickle_by_value(module)
        parent, _, child = name.rpartition(".")
        if parent and not hasattr(importlib.import_module(parent), child):  # A folder with no `__init__.py`.
            setattr(sys.modules[parent], child, module)


def _forget_users_modules() -> None:
    """Drop the packages of the user's that earlier work in this process imported or installed."""
    own = _packages_at_start()
    packages = {name.partition(".")[0] for name in list(sys.modules) if _is_users(name)} - own
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]
    importlib.invalidate_caches()


@cache
def _packages_at_start() -> frozenset[str]:
    return frozenset(name.partition(".")[0] for name in sys.modules)


@contextmanager
def _users_modules_by_value() -> Iterator[None]:
    """Importing them in the worker would run them again, and would miss what has changed or been reloaded since."""
    with _registering, ExitStack() as undo:
        theirs = cloudpickle.list_registry_pickle_by_value()
        for name, module in list(sys.modules.items()):
            if _is_users(name) and name not in theirs and getattr(module, "__name__", None) == name:
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _is_librarys(name: str) -> bool:
    return name != "__main__" and hasattr(sys.modules.get(name), "__file__") and not _is_users(name)


def _is_users(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return isinstance(file, str) and _is_users_file(name, file)


@cache
def _is_users_file(name: str, file: str) -> bool:
    ours = name.partition(".")[0] in ("jax", "jaxlib", "shardlens", *sys.stdlib_module_names)
    return file.endswith(".py") and not (ours or is_library(file))


@dataclass(frozen=True)
class _Surroundings:
    """What code can notice of the process that it runs in."""

    cpu_devices: int
    settings: dict[str, Any]
    path: list[str]
    folder: str
    environment: dict[str, str]

    @classmethod
    def here(cls) -> "_Surroundings":
        settings = {
            name: value
            for name, value in jax.config.values.items()
            if not (name.startswith(_OWN_SETTINGS) or isinstance(value, jax.Device))
        }
        try:
            folder = os.getcwd()
        except FileNotFoundError:
            folder = os.curdir
        count = max(len(cpu_devices()), len(jax.devices()))  # Enough to stand in for the chips.
        return cls(count, settings | _WORKER_SETTINGS, list(sys.path), folder, child_environment())

    def adopt(self) -> None:
        sys.path[:] = self.path
        os.chdir(self.folder)
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment)
        vars(builtins).setdefault("display", print)  # A notebook has it without an import.
        known = jax.config.values
        for name, value in self.settings.items():
            if known.get(name, value) != value:
                jax.config.update(name, value)
        if len(jax.devices("cpu")) != self.cpu_devices:
            state.restart_with_cpu_devices(self.cpu_devices)


def run_in_worker(work: Callable[[], Any], limit: float | None, packer: type[Packer] = Packer) -> Any:
    """What `work()` returns, which plain pickle must be able to send. Its prints and warnings appear here.

    Raises `CannotShip` before anything has run, or `WorkerLost`.
    """
    result, warned = WORKER.call(_receive, Pickled.of(work, packer), _Surroundings.here(), limit=limit)
    for message, category, file, line in warned:
        warnings.warn_explicit(message, category, file, line)
    return result


def call_apart(work: Callable[[], Any]) -> Any:
    """`work()` in the worker, with no time limit; or here, if it needs attached chips. Arrays come back as placed."""
    try:
        return run_in_worker(lambda: Pickled.of(work()), None).open()
    except CannotShip:
        with executables.only_errors_logged():
            return work()


def _receive(parcel: Pickled, surroundings: _Surroundings) -> tuple[Any, list[tuple[str, type[Warning], str, int]]]:
    surroundings.adopt()
    linecache.clearcache()
    for file, lines in parcel.lines.items():  # With no time of change, an entry is never checked against a file.
        linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
    _forget_users_modules()
    work = parcel.open(with_modules=True)
    with prints_relayed(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        result = work()
        state.finish_effects()
    return result, [(str(each.message), _importable(each.category), each.filename, each.lineno) for each in caught]


def _importable(category: type[Warning]) -> Any:
    """The nearest base class that both processes have."""
    for base in category.__mro__:
        with suppress(pickle.PicklingError, AttributeError):
            pickle.dumps(base)
            return base
