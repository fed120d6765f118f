"""The answer that both ways of attribution give, and what the operation alone tells of it."""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from shardlens.analysis.traffic.payload import Payload
from shardlens.model.hlo.graph import Graph
from shardlens.model.hlo.operations import Operation, of_primitive
from shardlens.model.hlo.origin import Origin
from shardlens.model.report.cause import Kind

_FOR_MOVING: dict[str, Kind] = {
    "reshard": "reshard",
    "matmul": "matmul",
    "lookup": "lookup",
    "reduction": "reduction",
    "along": "along",
    "solver": "along",
    "scatter": "along",
    "callback": "along",
}
_FOR_SUMMING: dict[str, Kind] = _FOR_MOVING | {"matmul": "contraction", "scatter": "scatter", "reshard": "unreduced"}
_KEY_WORDS = 4
"""The size of an rbg key."""
_COUNTER_STEPS = {"iota", "split", "concatenate"}
"""Threefry that is not partitionable counts the elements, hashes each half with the other, and joins the two."""


class Blame(NamedTuple):
    kind: Kind | None
    origin: Origin
    exact: bool = True
    primitive: str | None = None
    """Where it is not that of `origin`."""
    recut: bool | None = None
    """Whether the operation's result is split among the devices that talk. None where only the array's uses tell."""


def why_moved(operation: Operation) -> Kind | None:
    """Why such an operation would make the compiler move its operand."""
    return "along" if operation.name == "reshape" else _FOR_MOVING.get(operation.role)


def why_summed(operation: Operation) -> Kind | None:
    return _FOR_SUMMING.get(operation.role)


def is_written(primitive: str, kind: str) -> bool:
    """Whether a collective of this kind is the one that the user's primitive asks for.

    The TPU compiler does small all-gathers and reduce-scatters as all-reduces.
    """
    asked = of_primitive(primitive).opcodes
    return kind in asked or (kind == "all-reduce" and asked in (("all-gather",), ("reduce-scatter",)))


class LoweredSteps:
    """Recognises the steps that JAX adds when it lowers a loop or a random draw.

    The user wrote none of them, so to name the operation itself, such as a concatenation, would explain nothing.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def kind_of(self, payload: Payload, blame: Blame, element: str) -> Kind | None:
        """The cause, if it is such a step. `element` is HLO's name for the type of what is sent."""
        origin, batched = blame.origin, "vmap(" in blame.origin.path
        if element == "pred" and batched and origin.primitive == "while" and payload.sums and payload.size == 1:
            return "exit test"
        expression = origin.place or origin.source  # A dump has no columns, so there it is the whole line.
        if not element.startswith("u") or not expression or blame.kind == "written" or origin.primitive == "sort":
            return None
        primitives = self._primitives[expression]
        if "rng_bit_generator" in primitives and batched and (payload.size or 0) <= _KEY_WORDS:
            return "first key"
        hashes = primitives >= _COUNTER_STEPS and primitives & {"xor", "threefry2x32"}
        return "threefry" if hashes and blame.kind not in ("reshard", "lookup", "scatter") else None

    @cached_property
    def _primitives(self) -> dict[object, set[str]]:
        """For each of the user's expressions, the operations on unsigned integers that it was lowered to."""
        found: dict[object, set[str]] = defaultdict(set)
        unsigned = (i for c in self._graph.computations for i in c.instructions if i.shape.lstrip("(").startswith("u"))
        for origin in map(self._graph.origin, unsigned):
            found[origin.place or origin.source].add(origin.primitive)
        return found
