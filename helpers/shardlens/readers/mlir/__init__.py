"""Read StableHLO or MHLO, with Shardy's or GSPMD's annotations, in the pretty or the generic form."""

import itertools
import re
import warnings
from collections.abc import Iterator

from shardlens.model.errors import ShardlensError, ShardlensWarning
from shardlens.model.hlo.operations import PAIRWISE
from shardlens.model.report.program import Collective, ProgramSummary
from shardlens.model.report.traffic import total
from shardlens.model.units import first_few
from shardlens.readers.mlir.attributes import attribute, call_target, declared_name, tensors, unquote
from shardlens.readers.mlir.doubts import MOST_NAMED, gaps, module_doubts
from shardlens.readers.mlir.gspmd import parse_tiling
from shardlens.readers.mlir.module import MlirModule, modules_in
from shardlens.readers.mlir.shardy import local
from shardlens.readers.mlir.syntax import Op, descend
from shardlens.readers.mlir.walk import MAX_COLLECTIVES, Walk

_NOT_PARTITIONED = (
    "This module is not partitioned yet: the compiler will add any further collectives that its shardings need. "
    "To see those too, compile it with sl.inspect or shardlens --compile."
)
_KERNELS = ("tpu_custom_call", "mosaic_gpu", "mosaic_gpu_v2")


def read_mlir(text: str, devices: int | None = None) -> ProgramSummary:
    """The collectives that are written in `text`, one module or a part of one, with nothing else around it.

    `devices` is for groups that rest on a count which the text does not give.
    """
    modules = modules_in(text)
    tree = modules[0].tree
    every = list(descend(tree.ops))
    if not any(op.name for op in every):
        raise ShardlensError("The text holds no MLIR operation. Give what lowered.as_text() returns.")
    if versioned := next((op for op in every if op.name.startswith("vhlo.")), None):
        raise ShardlensError(
            f"Line {tree.line(versioned.start)} is VHLO, the form in which StableHLO is stored. Turn it back first: "
            "jax.export.deserialize(data).mlir_module(), or stablehlo-translate --deserialize."
        )
    walks = _walk(modules, devices)
    collectives = [collective for walk in walks for collective in walk.collectives]
    doubts = _few([*gaps(tree), *_doubts(walks)])
    if tree.unclosed and not collectives:
        raise ShardlensError(f"{doubts[0]} No whole collective comes before that.")
    for doubt in doubts:
        warnings.warn(doubt, ShardlensWarning, stacklevel=2)
    notes = [*doubts, *_few(list(dict.fromkeys(note for walk in walks for note in walk.notes)))]
    notes += _few([note for walk in walks for note in _notes_on_entries(walk)])
    if len(modules) > 1:
        notes.append(f"The text holds {len(modules):,} modules within one, and each is counted once.")
    if "last_tile_dims={manual" in text:
        notes.append("Where only some axes are manual, sizes are upper bounds: the compiler may split them further.")
    partitioned = all(map(_is_partitioned, modules))
    main = max(walks, key=lambda walk: (walk.module.devices or 0, len(walk.collectives)))
    module, entries = main.module, main.entries
    meshes = [mesh for each in (module, *modules) for mesh in each.meshes.values()]
    return ProgramSummary(
        module.name if module.headers or len(entries) != 1 else declared_name(entries[0].text) or module.name,
        "mlir",
        tuple(collectives),
        devices=module.devices or _devices_in_groups(collectives),
        meshes=tuple(dict.fromkeys(mesh for mesh in meshes if mesh.axes and mesh.device_ids is None)),
        partitioned=partitioned,
        incomplete=bool(doubts),
        input_bytes=_input_bytes(module, entries[0]) if len(entries) == len(modules) == 1 else None,
        kernels=tuple(dict.fromkeys(filter(None, map(_communicating_kernel, every)))),
        notes=tuple(notes if partitioned else [*notes, _NOT_PARTITIONED]),
    )


def _walk(modules: list[MlirModule], devices: int | None) -> list[Walk]:
    loop_numbers = itertools.count(1)
    walks = [Walk(module, loop_numbers) for module in modules]
    if sum(walk.size for walk in walks) > MAX_COLLECTIVES:
        raise ShardlensError(
            f"With its calls written out, this module has more than {MAX_COLLECTIVES:,} collectives, which is the "
            "limit. Put repeated layers in a loop, such as jax.lax.scan."
        )
    for walk in walks:
        walk.module.given_devices = devices
        walk.run()
    return walks


def _doubts(walks: list[Walk]) -> list[str]:
    doubts = [doubt for walk in walks for doubt in (*module_doubts(walk.module), *walk.doubts)]
    counts = sorted({walk.module.devices for walk in walks if walk.collectives and walk.module.devices})
    if len(counts) > 1:
        doubts.append(
            f"The modules in the text are for {counts[0]:,} and for {counts[-1]:,} devices, so their traffic may not "
            "add up. Give each alone."
        )
    return list(dict.fromkeys(doubts))


def _notes_on_entries(walk: Walk) -> Iterator[str]:
    if not walk.module.headers and (walk.module.loose or walk.module.tree.starts_inside):
        yield "This is a fragment: counts are for one run of it, and the rest of the program may send more."
    if unreached := walk.unreached():
        names = first_few([f"@{name[:60]}" for name in unreached], MOST_NAMED)
        yield f"The program never calls {names}, so the collectives there are not counted."
    if len(walk.entries) > 1:
        yield f"There is no @main, so each of the {len(walk.entries):,} functions that nothing calls is counted once."


def _is_partitioned(module: MlirModule) -> bool:
    if module.partitions is None:
        return bool(module.headers) and not any(module.search(re.compile("sharding")))
    return module.partitions == 1 and not module.contradiction


def _few(remarks: list[str]) -> list[str]:
    more = len(remarks) - MOST_NAMED
    return remarks if more <= 1 else [*remarks[:MOST_NAMED], f"The like holds for {more:,} more lines."]


def _devices_in_groups(collectives: list[Collective]) -> int | None:
    """Groups, unlike pairs, take in every device."""
    covering = [c.groups for c in collectives if c.groups and c.kind not in (*PAIRWISE, "collective-broadcast")]
    return max((max(map(max, groups)) + 1 for groups in covering), default=None)


def _input_bytes(module: MlirModule, entry: Op) -> int | None:
    sizes = []
    try:
        for index, port in enumerate(module.arguments(entry)):
            sharding, old = module.argument_sharding(entry, index), attribute(port.attributes, "mhlo.sharding")
            tiling = parse_tiling(unquote(old)) if old else None
            pieces = sharding.pieces() if sharding else tiling.tiles if tiling else None
            sizes += [(local(tensor, pieces) if pieces else tensor).bytes for tensor in tensors(port.type)]
    except ShardlensError:  # No collective rests on it, and the compiler will name what is wrong.
        return None
    return total(sizes)


def _communicating_kernel(op: Op) -> str | None:
    target = call_target(op)
    if not target or target not in _KERNELS or (target == "tpu_custom_call" and "has_communication" not in op.text):
        return None
    if "uses_xla_collective_metadata = false" in op.text and "nvshmem" not in op.text:
        return None
    return unquote(attribute(op.text, "kernel_name") or target)
