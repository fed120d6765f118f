"""Which of JAX's operations a function calls, read from its jaxpr."""

from typing import Any

from shardlens.model.hlo.operations import OPERATIONS
from shardlens.runtime.compat.stages import primitives_in

# One function of JAX binds different primitives, by version and by the type of its argument.
_FAMILIES = {row.name: set(row.primitives) for row in OPERATIONS if row.role == "collective"} | {
    "with_sharding_constraint": {"sharding_constraint"}
}


def operations_in(jaxpr: Any) -> set[str]:
    """The primitives at every depth, and the functions that bind them."""
    return with_functions(primitives_in(jaxpr))


def with_functions(names: set[str]) -> set[str]:
    """These primitives, and the functions that bind them."""
    return names | {function for function, family in _FAMILIES.items() if family & names}
