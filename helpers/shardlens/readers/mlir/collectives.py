"""One collective operation, of StableHLO, MHLO or Shardy, to its groups and its types on one device."""

import json
import operator
import re
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from shardlens.model.errors import ShardlensError
from shardlens.model.hlo.operations import COLLECTIVES, PAIRWISE
from shardlens.model.hlo.shapes import Array
from shardlens.model.mesh import Groups, Mesh
from shardlens.model.units import plural
from shardlens.readers.groups import AxisRef, groups_over, resolve_groups
from shardlens.readers.mlir.attributes import attribute, call_target, dense_rows, integer, items, signature, unquote
from shardlens.readers.mlir.known_values import Scope
from shardlens.readers.mlir.module import MlirModule
from shardlens.readers.mlir.shardy import ShardySharding, axis_name, axis_refs, local, named_mesh
from shardlens.readers.mlir.syntax import NUMBER, Op
from shardlens.readers.text.lines import STRING

_KINDS = {kind.replace("-", "_"): kind for kind in COLLECTIVES} | {"cross_replica_sum": "all-reduce"}
_CUSTOM_CALLS = {"ragged_all_to_all": "ragged-all-to-all"} | {f"{kind}-start": kind for kind in COLLECTIVES}
_ASYNC_CONFIG = "async_collective_config"
"""The JSON in which JAX gives the attributes of an asynchronous collective, which it writes as a custom call."""
_SHARDY_KEYS = ("gathering_axes", "reduction_axes", "reduce_scatter_axes", "params")
_AXIS_REF = re.compile(
    rf"axis_ref<\s*name\s*=\s*({STRING})(?:\s*,\s*sub_axis_info\s*=\s*[^(>]{{0,40}}\(({NUMBER})\)({NUMBER}))?"
)
_MESH_AXIS = re.compile(rf"name\s*=\s*({STRING})\s*,\s*size\s*=\s*({NUMBER})")
_MOVE = re.compile(rf"(\{{.*\}})\s*:?\s*({NUMBER})\s*->\s*({NUMBER})", re.DOTALL)
_GLOBAL_IDS = re.compile(r"\buse_global_device_ids\b(?!\s*=\s*false)")
_PAIRS = "_xla_send_recv_source_target_pairs"
_UNKNOWN = Array("", (), None, None, False, "unknown")


class Exchange(NamedTuple):
    groups: Groups | None
    operands: list[Array]
    results: list[Array]
    mesh: Mesh | None = None
    axes: tuple[str, ...] | None = None
    """Where the operation names them."""
    doubt: str = ""
    """Why something about it is unknown."""
    contradiction: str = ""
    """What does not fit its groups."""


def kind_of(op: Op) -> str | None:
    """The kind as HLO spells it, or None if `op` moves nothing between devices."""
    if op.name.partition(".")[0] not in ("stablehlo", "mhlo", "sdy"):
        return None
    if target := call_target(op):
        return _CUSTOM_CALLS.get(target) if target == "ragged_all_to_all" or _ASYNC_CONFIG in op.text else None
    if op.kind not in _KINDS or attribute(op.text, "is_host_transfer") == "true":
        return None
    return _KINDS[op.kind]


def channel(text: str) -> int | None:
    return integer(attribute(text, "channel_handle") or "", "handle") or integer(text, "channel_id")


def read_exchange(op: Op, kind: str, scope: Scope, manual: tuple[str, ...]) -> Exchange:
    """Read one collective's groups and types. Along the axes `manual`, the types around `op` are local already."""
    if op.name.startswith("sdy."):
        return _shardy(op, kind, scope, manual)
    module = scope.module
    text = module.text(op)
    operands, results = signature(text)
    if kind == "send":
        results = operands
    elif kind == "recv":
        operands = results
    elif kind == "ragged-all-to-all":
        operands = operands[:1]
    elif kind in ("collective-broadcast", "collective-reduce"):
        operands = operands[: len(results)]  # One more names the root.
    if not (operands and results):
        raise ShardlensError("its type does not name both its operands and its results")
    mesh, axes = None, None
    if _ASYNC_CONFIG in text:
        ids, has_channel, global_ids = _from_json(kind, text)
    else:
        ids, mesh, axes = _written_groups(module, kind, text)
        has_channel, global_ids = bool(channel(text)), bool(_GLOBAL_IDS.search(re.sub(STRING, "", text)))
    groups = None if ids is None else _resolved(module, kind, ids, has_channel, global_ids)
    contradiction = _contradiction(module, kind, groups, operands, results, text) if groups else ""
    if len(operands) == len(results) == 1 and (after := module.result_sharding(op)) and any(after.dims):
        pieces = after.without(manual).pieces()
        operands, results = [local(operands[0], pieces)], [local(results[0], pieces)]
    if ids is None:
        doubt = "its mesh or its pairs are not in the text"
    else:
        doubt = "the text does not say how many devices there are, so give a mesh" if groups is None else ""
    return Exchange(groups, operands, results, mesh, axes, doubt, contradiction)


def _resolved(module: MlirModule, kind: str, ids: Groups, has_channel: bool, global_ids: bool) -> Groups | None:
    # Where only the shardings count the devices, there are no replicas for ids above 0 to name.
    if module.partitions and not module.states_counts and any(map(any, ids)):
        global_ids = True
    replicas = module.replicas or (1 if module.headers and module.partitions else None)
    partitions = module.partitions or (1 if module.headers and module.replicas else None)
    resolve = partial(resolve_groups, kind, ids, has_channel=has_channel, global_ids=global_ids)
    groups = resolve(replicas=replicas, partitions=partitions)
    if groups is not None or not (given := module.given_devices):
        return groups
    if has_channel or global_ids:
        partitions = partitions or given // (replicas or sum(map(len, ids)) or 1)
    return resolve(replicas=replicas or given // (partitions or 1) or 1, partitions=partitions or 1)


def _contradiction(
    module: MlirModule, kind: str, groups: Groups, operands: list[Array], results: list[Array], text: str
) -> str:
    sizes = {1} if kind in PAIRWISE else set(map(len, groups))
    covered = sum(map(len, groups))
    if module.states_counts and kind not in (*PAIRWISE, "collective-broadcast") and covered != module.devices:
        return f"its groups take in {covered:,} of the module's {module.devices:,} devices"
    if kind == "ragged-all-to-all":
        return ""
    if len(operands) != len(results):
        return f"it has {plural(len(operands), 'operand')} and {plural(len(results), 'result')}"
    if kind == "all-to-all" and (pieces := integer(text, "split_count")) and sizes != {pieces}:
        return f"it splits its operand into {plural(pieces, 'piece')} for groups of {max(sizes):,}"
    for operand, result in zip(operands, results, strict=True):
        if operand.size is None or result.size is None:
            continue
        for n in sizes:
            gathered, scattered = (n if kind == "all-gather" else 1), (n if kind == "reduce-scatter" else 1)
            if operand.size * gathered != result.size * scattered:
                return f"{operand} cannot become {result}" + ("" if kind in PAIRWISE else f" in a group of {n:,}")
    return ""


def _from_json(kind: str, text: str) -> tuple[Groups | None, bool, bool]:
    """The groups or pairs as written, whether there is a channel, and whether the ids are global."""
    try:
        config = json.loads(unquote(attribute(text, _ASYNC_CONFIG) or ""))
        rows = config["permutation" if kind == "collective-permute" else "replica_groups"]
        ids = tuple(tuple(map(operator.index, row)) for row in rows)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ShardlensError(f"its {_ASYNC_CONFIG} lists no groups") from None
    return ids, bool(config.get("channel_id")), bool(config.get("use_global_device_ids"))


def _written_groups(
    module: MlirModule, kind: str, text: str
) -> tuple[Groups | None, Mesh | None, tuple[str, ...] | None]:
    if kind in ("send", "recv"):
        value = attribute(text, "source_target_pairs")
        quoted = re.findall(rf"\{{\s*({NUMBER})\s*,\s*({NUMBER})\s*\}}", attribute(text, _PAIRS) or "")
        return (value and dense_rows(value)) or tuple((int(a), int(b)) for a, b in quoted) or None, None, None
    key = "source_target_pairs" if kind == "collective-permute" else "replica_groups"
    value = attribute(text, key)
    if value is None:
        raise ShardlensError(f"it has no {key}")
    if "replica_group_mesh_axes" not in value:
        return dense_rows(value), None, None
    reference = attribute(value, "mesh") or ""
    if inline := _MESH_AXIS.findall(reference):
        listed = attribute(reference, "device_ids")
        ids = tuple(chain(*dense_rows(listed))) if listed else None
        mesh: Mesh | None = Mesh(tuple(unquote(n) for n, _ in inline), tuple(int(k) for _, k in inline), ids)
    else:
        mesh = named_mesh(reference, module.meshes)
    listed = attribute(value.replace(reference, "", 1), "axes")
    axes = axis_refs(value, _AXIS_REF)
    if listed is None or not listed.startswith("[") or len(items(listed)) != len(axes):
        raise ShardlensError("the axes of its groups cannot be read")
    return groups_over(mesh, axes) if mesh else None, mesh, _names(mesh, axes)


def _names(mesh: Mesh | None, axes: Sequence[AxisRef]) -> tuple[str, ...]:
    names = dict.fromkeys(map(axis_name, axes))
    if mesh is None:
        return tuple(names)
    return tuple(name for name, size in zip(mesh.axes, mesh.sizes, strict=True) if name in names and size > 1)


def _shardy_axes(text: str) -> list[str]:
    """What a Shardy collective lists: the axes of each dimension, its moves, or its one set of axes."""
    listed = next(filter(None, (attribute(text, key) for key in _SHARDY_KEYS)), text.partition("%")[0])
    opening = re.search(r"\[\s*[{\]]|\{", listed)
    if not opening:
        raise ShardlensError("it lists no axes")
    rest = listed[opening.start() :]
    return items(rest if rest.startswith("[") else f"[{rest.rstrip('> ')}]")


def _shardy(op: Op, kind: str, scope: Scope, manual: tuple[str, ...]) -> Exchange:
    """Its type is that of the whole array, so the sizes follow from the shardings."""
    text = scope.module.text(op)
    types, after = signature(text)[1], scope.module.result_sharding(op)
    if len(types) != 1 or not op.uses or "out_sharding" not in text:
        raise ShardlensError("it should have one operand, an out_sharding and one type")
    parts = [] if kind == "collective-permute" else _shardy_axes(text)
    axes = [axis for part in parts for axis in axis_refs(part)]
    if after is None:
        return Exchange(None, [_UNKNOWN], [_UNKNOWN], None, _names(None, axes) or None, "its mesh is not in the text")
    after = after.without(manual)
    result, before = local(types[0], after.pieces()), scope.sharding(op.uses[0])
    before = before and before.without(manual)
    if kind == "collective-permute":
        pairs = _permutation(before, after, manual) if before else None
        return Exchange(pairs, [result], [result], after.mesh, None, "" if pairs else "its operand has no sharding")
    operand = local(types[0], _pieces_before(kind, parts, after))
    held = local(types[0], before.pieces()) if before else operand
    conflict = "" if held == operand else f"it takes {operand} on a device, and its operand's sharding gives {held}"
    groups = groups_over(after.mesh, axes)
    return Exchange(groups, [operand], [result], after.mesh, _names(after.mesh, axes), contradiction=conflict)


def _pieces_before(kind: str, parts: list[str], after: ShardySharding) -> list[int]:
    """Into how many pieces each dimension of the operand is cut."""
    pieces = after.pieces()
    if kind == "all-reduce":
        return pieces
    if kind == "all-to-all":
        moves = [move for move in map(_MOVE.fullmatch, parts) if move and max(map(int, move.group(2, 3))) < len(pieces)]
        if len(moves) < len(parts):
            raise ShardlensError('its moves are not written [{"x"}: 0->1], with dimensions of its array')
        gathered, scattered = [(int(m[2]), m[1]) for m in moves], [(int(m[3]), m[1]) for m in moves]
    elif len(parts) != len(pieces):
        raise ShardlensError(f"it lists axes for {plural(len(parts), 'dimension')}, and its array has {len(pieces)}")
    else:
        gathered, scattered = ([*enumerate(parts)], []) if kind == "all-gather" else ([], [*enumerate(parts)])
    for dim, axes in gathered:
        pieces[dim] *= after.size(axis_refs(axes))
    for dim, axes in scattered:
        pieces[dim], left = divmod(pieces[dim], after.size(axis_refs(axes)))
        if left:
            raise ShardlensError(f"its out_sharding does not split dimension {dim} over {axes}")
    return pieces


def _permutation(before: ShardySharding, after: ShardySharding, manual: tuple[str, ...]) -> Groups:
    """Each copy of a tile goes to the device that holds the same copy of that tile afterwards."""
    if before.pieces() != after.pieces() or before.mesh.size != after.mesh.size:
        raise ShardlensError("its operand and its result are not cut into the same pieces")
    sources, targets = (chain(*groups_over(side.mesh, [*chain(manual, *side.dims)])) for side in (before, after))
    return tuple(sorted(zip(sources, targets, strict=True)))
