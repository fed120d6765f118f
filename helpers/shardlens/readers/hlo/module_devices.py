"""Which devices a collective joins, and the meshes that a module names."""

import math
import re

from shardlens.model.errors import ShardlensError
from shardlens.model.hlo.graph import Graph, Instruction, integer, integers, word
from shardlens.model.hlo.operations import PAIRWISE
from shardlens.model.mesh import Groups, Mesh
from shardlens.model.units import plural
from shardlens.readers import groups as forms
from shardlens.readers.hlo.scanner import is_balanced

_NUMBERS = r"(?:\s*+\d{1,19}\s*+,?)*+\s*+"
_IOTA = rf"\[({_NUMBERS})\]\s*+(?:T\(({_NUMBERS})\))?"
_LISTED = re.compile(rf"\{{((?:\s*+\{{{_NUMBERS}\}}\s*+,?)*+)\s*+\}}")
_CUT = re.compile(rf"\[({_NUMBERS})\]\s*+<=\s*+{_IOTA}(?=\s*+(?:,|//|$))")
_AXIS_NAME = r"""(?:'([^']*+)'|"([^"]*+)"|(\w++))"""
_AXIS = re.compile(rf"{_AXIS_NAME}\s*+=\s*+(\d{{1,19}})")
_SPAN = re.compile(rf"{_AXIS_NAME}(?:\s*+:\s*+\((\d{{1,9}})\)(\d{{1,9}}))?")
_AXES = r"""((?:'[^']*+'|[^\]'])*+)"""
MESH = rf"@?mesh[\[<]((?:'[^']*+'|[^\]>'])*+)[\]>]\s*+(?:,?\s*+device_ids=\((?:{_IOTA}|({_NUMBERS}))\))?"
_MESH = re.compile(MESH + r"\s*+\{((?:'[^']*+'|[^}'])*+)\}")
_MAXIMAL = re.compile(r"maximal_mesh\[device_id=(\d{1,9})\]")
_SHARDING_MESH = re.compile(rf"\{{mesh\[{_AXES}\](?!,\s*+device_ids)")
_SHARDING_TILES = re.compile(r"sharding=\{devices=\[([\d,]{1,200})\]")
_SHARDY_MESH = re.compile(r"#sdy\.mesh<\[([^\]]*+)\]>")
_SEND_PAIRS = re.compile(r'_xla_send_recv_source_target_pairs\s*+=\s*+"?')
_CHANNEL = re.compile(r"channel_id=\d++")
_MADE_UP = re.compile(r"_?axis_\d+")


def _mesh(text: str, device_ids: list[int] | None = None) -> Mesh:
    """The mesh of the axes in `'a'=2,'b'=4`."""
    axes = _AXIS.findall(text)
    names = tuple(single or double or bare for single, double, bare, _ in axes)
    return Mesh(names, tuple(int(axis[3]) for axis in axes), None if device_ids is None else tuple(device_ids))


def _order(text: str | None) -> list[int] | None:
    return None if text is None else integers(text)


def mesh_groups(mesh: re.Match[str], axes: str) -> Groups:
    """The groups over `axes` of a mesh that `MESH` has matched."""
    ids = _order(mesh[4]) if mesh[2] is None else forms.iota(integers(mesh[2]), _order(mesh[3]))
    spans: list[forms.AxisRef] = [
        (single or double or bare, int(before), int(size)) if size else single or double or bare
        for single, double, bare, before, size in _SPAN.findall(axes)
    ]
    return forms.groups_over(_mesh(mesh[1], ids), spans)


def header_counts(module: Graph) -> tuple[int | None, int | None]:
    """The replicas and the partitions that the header states."""
    return integer(word(module.header or "", "replica_count")), integer(word(module.header or "", "num_partitions"))


def tiled_devices(parameter: Instruction) -> int | None:
    """How many devices its tile assignment names, if it has one."""
    tiles = _SHARDING_TILES.search(parameter.attributes)
    return math.prod(integers(tiles[1])) if tiles else None


class ModuleDevices:
    """The header counts the devices of one TPU slice, and so do the groups that this class reads."""

    def __init__(self, module: Graph, stated: int | None) -> None:
        """`stated` is the number of devices according to the user, for a text that does not tell.

        This sets `module.devices`, for which `Slices` must have set the module's domains already.
        """
        self._module, self._stated = module, stated
        self.replicas, self.partitions = header_counts(module)
        self.count: int | None = None
        slices = module.domains.members if module.domains else ()
        if counts := [n for n in (self.replicas, self.partitions) if n is not None]:
            try:
                self.count = forms.device_count(counts)
            except ShardlensError as error:
                raise ShardlensError(f"The module's header cannot be used: {error}.") from None
        elif module.header and slices and len(slices[0]) == 1:  # XLA leaves a count of one out.
            self.count = 1
        self._meshes: dict[Mesh, None] = {}
        self._known: dict[tuple, Groups | None] = {}
        self._sound: dict[tuple[str, str], Groups | None] = {}
        """By attributes, which often differ only in their channel."""
        module.devices = self.count and self.count * (len(slices) or 1)

    def read(self) -> None:
        """Give the module its meshes, and the groups of each collective."""
        module = self._module
        for axes in _SHARDY_MESH.findall(module.header or ""):
            self._name_mesh(axes.replace("\\", ""))
        for parameter in module.parameters:
            if found := _SHARDING_MESH.search(parameter.attributes):
                self._name_mesh(found[1])
            elif (devices := tiled_devices(parameter)) is not None:
                self._check_count(devices, f"the sharding on line {parameter.line}")
        for computation in module.computations:
            for instruction in computation.steps:
                if not instruction.callees and (kind := instruction.kind):
                    module.groups[instruction] = self._groups(instruction, kind)
        module.meshes = tuple(mesh for mesh in self._meshes if mesh.size == (module.devices or mesh.size))

    def _name_mesh(self, axes: str) -> None:
        """Keep a mesh, if its axes have the user's names."""
        mesh = _mesh(axes)
        named = mesh.axes and len(set(mesh.axes)) == len(mesh.axes) and not any(map(_MADE_UP.fullmatch, mesh.axes))
        if named and mesh not in self._meshes:
            self._check_count(forms.device_count(mesh.sizes), f"its mesh {mesh!s:.80}")
            self._meshes[mesh] = None

    def _check_count(self, devices: int, what: str) -> None:
        if self.partitions is not None and devices not in (1, self.partitions, self.count, self._module.devices):
            self._module.problems.append(
                f"The module's header says num_partitions={self.partitions}, but {what} has "
                f"{plural(devices, 'device')}."
            )

    def _groups(self, instruction: Instruction, kind: str) -> Groups | None:
        """None if they are unknown. Why they are is added to the module's problems, if it is damage."""
        attributes = instruction.attributes
        key = kind, _CHANNEL.sub("channel_id=1", attributes, count=1)
        if key in self._sound:
            return self._sound[key]
        where, problems = f"The {kind} on line {instruction.line}", len(self._module.problems)
        if not is_balanced(attributes) or attributes.rstrip().endswith((",", "=")):
            self._module.problems.append(f"{where} is cut short or damaged.")
            if "use_global_device_ids=true" not in attributes and "pairs" not in attributes:
                return None
        try:
            groups = self._parse(instruction, kind)
        except forms.TooManyDevices as error:
            raise ShardlensError(f"{where} is refused: {error}.") from None
        except ShardlensError as error:
            self._module.problems.append(f"{where} cannot be understood: {error}.")
            return None
        if len(self._module.problems) == problems:
            self._sound[key] = groups
        return groups

    def _parse(self, instruction: Instruction, kind: str) -> Groups | None:
        if kind in ("send", "recv"):
            start = _SEND_PAIRS.search(instruction.attributes)
            if not start:
                return None
            value: str | None = instruction.attributes[start.end() :]
        else:
            value = instruction.attribute("source_target_pairs" if kind in PAIRWISE else "replica_groups")
        if value is None and kind in PAIRWISE:
            raise ShardlensError("it has no source_target_pairs")
        value = "{}" if value is None else value
        if not (form := _LISTED.match(value) or _CUT.match(value) or _MESH.match(value) or _MAXIMAL.match(value)):
            raise ShardlensError(f"its groups are in no known form: {value[:40]!r}")
        has_channel = instruction.word("channel_id") is not None
        global_ids = instruction.word("use_global_device_ids") == "true"
        key = form[0], kind, has_channel, global_ids
        if key not in self._known:
            self._known[key] = self._resolve(kind, self._expand(form), has_channel, global_ids)
        return self._known[key]

    def _expand(self, form: re.Match[str]) -> Groups:
        if form.re is _LISTED:
            return tuple(tuple(integers(group)) for group in form[1].split("}")[:-1])
        if form.re is _CUT:
            return forms.iota_groups(integers(form[1]), integers(form[2]), _order(form[3]))
        if form.re is _MAXIMAL:
            return ((int(form[1]),),)
        groups = mesh_groups(form, form[5])
        if form[2] is None and form[4] is None:
            self._name_mesh(form[1])
        return groups

    def _resolve(self, kind: str, written: Groups, has_channel: bool, global_ids: bool) -> Groups | None:
        # A count of 1 is left out of the header, but so is any count in a fragment or a module not yet compiled.
        several, by_replica = any(map(any, written)), not global_ids and kind in forms.HAS_GLOBAL_FLAG
        replicas, partitions = self.replicas, self.partitions
        if partitions and (not several or (has_channel and not by_replica)):
            replicas = replicas or 1
        if by_replica and (several or self.replicas):
            partitions = partitions or 1
        groups = forms.resolve_groups(
            kind, written, has_channel=has_channel, global_ids=global_ids, replicas=replicas, partitions=partitions
        )
        if groups is None and not written and self._stated:
            return (tuple(range(self._stated)),)
        named = max(map(max, groups or ()), default=0) + 1
        if self.count and named > self.count and (has_channel or self._module.printed):
            raise ShardlensError(
                f"its groups come to {plural(named, 'device')}, and the module's header has {self.count:,}"
            )
        return groups
