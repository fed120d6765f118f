"""One value for each result of the user's operations, without the steps that lowering and the compiler add."""

import math

from shardlens.analysis.values.intermediates import ENTER, LEAVE, Intermediates, Node
from shardlens.model.hlo.origin import Origin
from shardlens.model.report.values import Declarations, Declared, Value, type_text

_PREPARES = ("broadcast", "constant", "convert", "iota", "reshape", "partition-id", "divide")


def list_values(arrays: Intermediates, declared: Declarations) -> list[Value]:
    """List the program's values: the arguments, then the rest in program order."""
    hidden = {node for node in arrays.nodes if _is_plumbing(node, declared)}
    for node in arrays.nodes:
        for each in node.inputs if node not in hidden else ():
            # On Explicit axes, a copy follows each operation and states its sharding.
            prepares = node.opcode == "copy" or (each.opcode in _PREPARES and each.opcode != node.opcode)
            if prepares and (each.origin.place, each.origin.path) == (node.origin.place, node.origin.path):
                hidden.add(each)
    return [_value(node, declared) for node in arrays.nodes if node not in hidden]


def _is_plumbing(node: Node, declared: Declarations) -> bool:
    """Whether lowering or the compiler added it, so that the user would not know it."""
    origin = node.origin
    if node.opcode == "parameter" or node.array.element == "token":
        return node.array.element == "token"
    if not origin.tags or node.opcode == "constant" or (node.region and _is_made_up(node.region.origin, declared)):
        return True
    if node.opcode == "copy" and node.users and all(user.opcode in (ENTER, LEAVE) for user in node.users):
        return origin.primitive == "shard_map" or origin.tags == node.inputs[0].origin.tags
    return node.opcode == LEAVE and origin.primitive != "shard_map"


def _is_made_up(shard_map: Origin, declared: Declarations) -> bool:
    """JAX or Shardy, by version, wraps operations on unreduced arrays in shard_maps that the user did not write."""
    written = {each.primitive for each in declared.get(shard_map.place, ())}
    return shard_map.primitive != "shard_map" or bool(shard_map.place and written and "shard_map" not in written)


def _value(node: Node, declared: Declarations) -> Value:
    """Describe a node as `jax.typeof` would, with what JAX declared and the module does not say."""
    origin, argument = node.origin, node.opcode == "parameter"
    name, type_, dims, spec = node.name or origin.primitive, node.type, node.array.dims, node.spec
    here = declared.get(origin.place, ())
    own = [each for each in here if each.primitive == name and each.dims == dims]
    stacked = None if own else next((each for each in here if _is_stacked(node, each)), None)
    if stacked:
        own, dims, spec, name = [stacked], dims[1:], spec[1:], node.name or stacked.primitive
    if len({(each.unreduced, each.reduced) for each in own}) == 1:
        ordered, unreduced, reduced = node.axes.ordered, own[0].unreduced, own[0].reduced
        # Elsewhere the module states it, and Shardy may have summed the terms sooner than JAX's type says.
        terms = ordered(unreduced) if stacked or (node.region and unreduced) else node.unreduced
        varying = ordered(node.varying - unreduced - reduced)
        type_ = type_text(node.dtype, dims, spec, V=varying, U=terms, R=ordered(reduced))
    return Value(type_, node.bytes, node.copies, origin.source, name, origin.scope, origin.backward, argument)


def _is_stacked(node: Node, declared: Declared) -> bool:
    """Since 0.12 JAX lowers an unreduced array as its terms, stacked along a new first dimension."""
    sizes = {axis: node.axes.sizes.get(axis, 1) for axis in declared.unreduced}
    is_stack = bool(sizes) and node.array.dims == (math.prod(sizes.values()), *declared.dims)
    return is_stack and set(node.spec[0]) == {axis for axis, size in sizes.items() if size > 1}
