"""GSPMD's shardings, as they stand in `mhlo.sharding` strings."""

import difflib
import re
from dataclasses import dataclass

from shardlens.model.errors import ShardlensError
from shardlens.model.hlo.graph import integers
from shardlens.model.units import plural
from shardlens.readers.groups import device_count, iota
from shardlens.readers.text.lines import STRING

_LIST = r"\d{1,9}(?:,\d{1,9})*+"
_TILED = re.compile(
    rf"devices=\[(?P<tiles>{_LIST})\](?:<=\[(?P<shape>{_LIST})\](?:T\((?P<order>{_LIST})\))?|(?P<ids>{_LIST}))"
    r"(?:(?P<one>last_tile_dim_replicate)|last_tile_dims=\{(?P<many>[a-z_,]*+)\})?"
)
_UNTILED = re.compile(r"|replicated|manual|unknown|unreduced(?:=\w+)?|maximaldevice=(?P<device>\d{1,9})")
_GROUP = re.compile(r"shard_(?:as|like)\d+")
_METADATA = re.compile(rf'metadata=\{{(?:[^{{}}"]++|{STRING}|\{{(?:[^{{}}"]++|{STRING})*+\}})*+\}}')
_SUBGROUPS = {"replicated", "manual", "unreduced"}
_WORDS = ("devices", "last_tile_dim_replicate", "last_tile_dims", *sorted(_SUBGROUPS))
_NO_TILING = "it is neither {replicated} nor a tile assignment such as {devices=[2,2]<=[4]}"
_OTHER_KINDS = {
    "manual": "it is manual, which Shardy writes as an sdy.manual_computation around the whole region",
    "maximal": "it puts the array on one device, which takes a mesh of its own",
    "unreduced": "it is unreduced",
    "unknown": "it is left to the compiler; leave the annotation out instead",
    "shard_as": "it belongs to a shard_as group",
    "shard_like": "it belongs to a shard_like group",
}


@dataclass(frozen=True)
class Tiling:
    """`devices` fills a grid of `tiles`, last dimension fastest, with every copy of a tile side by side."""

    tiles: tuple[int, ...]
    devices: tuple[int, ...]

    def check_rank(self, rank: int | None) -> None:
        if rank not in (None, len(self.tiles)):
            raise ShardlensError(f"it tiles {plural(len(self.tiles), 'dimension')}, and its array has {rank}")


def _body(text: str) -> str:
    """What stands between the outer braces, without spaces, comments and metadata."""
    body = re.sub(r"\s+|/\*[^*]*+\*/", "", _METADATA.sub("", text))
    if body.startswith("{") and body.count("{") > body.count("}"):
        raise ShardlensError("it lacks a closing }")
    if not (body.startswith("{") and body.endswith("}")):
        raise ShardlensError("it is not in the text form {devices=...}")
    return body[1:-1]


def parse_tiling(text: str) -> Tiling | None:
    """Parse a GSPMD sharding. None for `{replicated}`. Raises for what is neither that nor tiled."""
    body = _body(text)
    if body == "replicated":
        return None
    if body.startswith("{"):
        raise ShardlensError("it is the sharding of a tuple")
    for word, reason in _OTHER_KINDS.items():
        if word in body:
            raise ShardlensError(reason)
    return _tiling(body)


def _typo(body: str) -> str:
    """Why this is no sharding."""
    for word in re.findall(r"[a-z_]{4,40}", body[:1000]):
        if word not in _WORDS and (near := difflib.get_close_matches(word, _WORDS, 1, 0.8)):
            return f"it has {word} where XLA expects {near[0]}"
    if re.fullmatch(rf"devices=\[{_LIST}\](?:last_tile.*)?", body):
        return "its grid is not followed by an order of devices, such as <=[4] or 0,1,2,3"
    return _NO_TILING


def _tiling(body: str) -> Tiling:
    match = _TILED.fullmatch(body)
    if not match:
        raise ShardlensError(_typo(body))
    subgroups = (match["many"] or "replicated").split(",") if match["many"] or match["one"] else []
    if not _SUBGROUPS.issuperset(subgroups):
        raise ShardlensError(_typo(body))
    grid = integers(match["tiles"])
    count = device_count(grid)
    if match["ids"]:
        devices = integers(match["ids"])
    else:
        devices = iota(integers(match["shape"]), integers(match["order"]) if match["order"] else None)
    if len(devices) != count:
        raise ShardlensError(
            f"its grid makes {plural(count, 'tile')}, but its order lists {plural(len(devices), 'device')}, "
            "and the two must be equal"
        )
    if sorted(devices) != list(range(count)):
        raise ShardlensError(f"its tiles are not given to the devices 0 to {count - 1}, one each")
    if len(subgroups) > len(grid):
        raise ShardlensError("it has more replicated dimensions than dimensions")
    return Tiling(tuple(grid[: len(grid) - len(subgroups)]), tuple(devices))


def check_sharding(text: str, devices: int, rank: int | None) -> None:
    """Raises unless it is a sharding of any kind that XLA knows, for that many devices and an array of that rank."""
    whole, partitions = _GROUP.sub("", _body(text)), f"the module has {plural(devices, 'partition')}"
    if "mesh[" in whole:  # Those that name a mesh are left to XLA.
        return
    for body in whole[1:-1].split("},{") if whole.startswith("{") and whole.endswith("}") else [whole]:
        if untiled := _UNTILED.fullmatch(body):
            if int(untiled["device"] or 0) >= devices:
                raise ShardlensError(f"it names device {untiled['device']}, and {partitions}")
            continue
        tiling = _tiling(body)
        if len(tiling.devices) != devices:
            raise ShardlensError(f"it names {plural(len(tiling.devices), 'device')}, and {partitions}")
        tiling.check_rank(rank)
