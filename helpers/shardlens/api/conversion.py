"""`to_shardy`: a module with GSPMD's annotations, rewritten with Shardy's."""

import os
from bisect import bisect_left
from collections.abc import Sequence
from itertools import count

from shardlens.analysis.common_mesh import CommonMesh, Cut, common_mesh, cuts_of
from shardlens.model.errors import ShardlensError
from shardlens.model.mesh import Mesh
from shardlens.readers import load_module
from shardlens.readers.mlir.annotations import Annotation, annotations, refusal
from shardlens.readers.mlir.compilable import check_shardings
from shardlens.readers.mlir.gspmd import Tiling
from shardlens.readers.mlir.module import MlirModule, modules_in
from shardlens.readers.mlir.syntax import Span


def to_shardy(text: str | bytes | os.PathLike) -> str:
    """Rewrite the `mhlo.sharding`s of arguments, results and `@Sharding` calls for Shardy, on one mesh.

    `text` is MLIR, or a file of it. Every device keeps the same slice of every array, and the rest of the module stays
    as it is written. What cannot be converted raises a `ShardlensError` with its name and line.
    """
    language, source = load_module(text, prefer_mlir=True)
    if language != "mlir":
        raise ShardlensError("This is HLO, and only MLIR can be converted. Give the module that your front end wrote.")
    parts, done = [], 0
    for (start, stop), written in sorted(edit for module in modules_in(source) for edit in _edits(module, source)):
        parts += [source[done:start], written]
        done = stop
    return "".join([*parts, source[done:]]).strip("\n") + "\n"


def _edits(module: MlirModule, source: str) -> list[tuple[Span, str]]:
    """The spans of `source` to replace, each with its new text."""
    if module.tree.unclosed or module.loose or not module.functions:
        line = module.line([*module.tree.unclosed, *module.loose, *module.tree.ops][0]) if module.tree.ops else 1
        raise ShardlensError(f"The module is truncated or a fragment (see line {line}). Convert all of it.")
    check_shardings(module)
    found = annotations(module)
    if not found:
        return []
    if module.meshes:
        raise refusal(f"the sharding {found[0].written[:80]!r}", found[0].line, "the module has an sdy.mesh already")
    tilings = dict.fromkeys(annotation.tiling for annotation in found if annotation.tiling)
    cuts = {tiling: cuts_of(tiling.tiles, tiling.devices) for tiling in tilings}
    common = _one_mesh(found, cuts, module.partitions or 1)
    name = next(name for i in count() if (name := f"mesh_{i}" if i else "mesh") not in module.functions)

    first = min(function.start for function in module.functions.values())
    before = source[source.rfind("\n", 0, first) + 1 : first]
    edits = [((first, first), _mesh(name, common.mesh) + (" " if before.strip() else f"\n{before}"))]
    for annotation in found:
        dims = [common.axes[cut] for cut in cuts[annotation.tiling]] if annotation.tiling else [()] * annotation.rank
        edits.append((annotation.span, _rewritten(annotation, name, dims)))
    return edits


def _one_mesh(found: list[Annotation], cuts: dict[Tiling, list[Cut]], devices: int) -> CommonMesh:
    tilings = list(cuts)

    def for_first(n: int) -> CommonMesh | None:
        return common_mesh([cut for tiling in tilings[:n] for cut in cuts[tiling]], devices)

    if common := for_first(len(tilings)):
        return common
    culprit = tilings[bisect_left(range(1, len(tilings)), True, key=lambda n: for_first(n) is None)]
    annotation = next(annotation for annotation in found if annotation.tiling == culprit)
    cause = "no one mesh was found for both its order of devices and that of the shardings before it"
    raise refusal(f"the sharding {annotation.written[:80]!r}", annotation.line, cause)


def _mesh(name: str, mesh: Mesh) -> str:
    axes = ", ".join(f'"{axis}"={size}' for axis, size in zip(mesh.axes, mesh.sizes, strict=True))
    order = f", device_ids={list(mesh.device_ids)}" if mesh.device_ids else ""
    return f"sdy.mesh @{name} = <[{axes}]{order}>"


def _rewritten(annotation: Annotation, mesh: str, dims: Sequence[tuple[str, ...]]) -> str:
    written = []
    for dim, axes in enumerate(dims):
        names = [f'"{axis}"' for axis in axes] + (["?"] if dim in annotation.open_dims else [])
        written.append(f"{{{', '.join(names)}}}")
    return f"{annotation.before}<@{mesh}, [{', '.join(written)}]>{annotation.after}"
