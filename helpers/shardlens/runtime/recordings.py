"""What the TPU compiler made of the lessons' programs, for machines without libtpu.

A recording is filed under its JAX version and a hash of the slice and the lowered program, so a changed program finds
none. `make recordings` writes them, by running the lessons with SHARDLENS_RECORD set to a folder.
"""

import dataclasses
import hashlib
import json
import linecache
import lzma
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jax

from shardlens.model.resources import Memory
from shardlens.model.source import Source, is_library

FOLDER = Path(__file__).parent.parent / "recordings"
SUFFIX = ".json.xz"

_FILE_TABLE = re.compile(r"^FileNames\n(?:\d+ .*\n)+", re.MULTILINE)
_LOCATION = re.compile(r'loc\("([^"]+)":(\d+):')


@dataclass(frozen=True)
class Recording:
    target: str
    versions: str
    hlo: str
    memory: Memory | None
    files: dict[str, list[str]]
    """The lines of the user's files, under the names that `hlo` has for them."""

    def relocator(self, mlir: str) -> Callable[[Source], Source | None]:
        """Finds a recorded line among those that `mlir` names: the same program may sit in other cells and lines."""
        present = {Source(file, int(line)) for file, line in _LOCATION.findall(mlir) if not is_library(file)}

        def relocate(source: Source) -> Source | None:
            lines = self.files.get(source.file, [])
            code = "".join(lines[source.line - 1 : source.line]).strip()
            same = [s for s in present if code and linecache.getline(s.file, s.line).strip() == code]
            if len(same) > 1:
                same = [s for s in same if s.line == source.line and linecache.getlines(s.file) == lines]
            return same[0] if len(same) == 1 else None

        return relocate


def _path(folder: Path, target: str, identity: str) -> Path:
    digest = hashlib.sha256(f"{target}\n{identity}".encode()).hexdigest()[:24]
    return folder / f"jax-{jax.__version__}" / f"{digest}{SUFFIX}"


def read(path: Path) -> Recording:
    stored = json.loads(lzma.decompress(path.read_bytes()))
    return Recording(**stored | {"memory": stored["memory"] and Memory(**stored["memory"])})


def load(target: str, identity: str) -> Recording | None:
    """This JAX version's recording; failing that, one of the very same lowered text from another version."""
    own = _path(FOLDER, target, identity)
    paths = [own] if own.exists() else sorted(FOLDER.glob(f"*/{own.name}"))
    return read(paths[-1]) if paths else None


def keep_if_asked(target: str, identity: Callable[[], str], hlo: str, memory: Memory | None, versions: str) -> None:
    if not (folder := os.environ.get("SHARDLENS_RECORD")):
        return
    files: dict[str, list[str]] = {}

    def rename(match: re.Match[str]) -> str:
        """No path of the recording machine is kept."""
        if is_library(match[1]):
            return f'"site-packages/{Path(match[1]).name}"'
        name = f"<cell-{len(files)}>"
        files[name] = linecache.getlines(match[1])
        return f'"{name}"'

    hlo = _FILE_TABLE.sub(lambda table: re.sub(r'"(.*)"', rename, table[0]), hlo)
    hlo = re.sub(r'("(?:body|debug_locations)": ?")[\w+/=]+', r"\1", hlo)  # A kernel's bytecode holds paths too.
    path = _path(Path(folder), target, identity())
    path.parent.mkdir(parents=True, exist_ok=True)
    recording = Recording(target, versions, hlo, memory, files)
    path.write_bytes(lzma.compress(json.dumps(dataclasses.asdict(recording)).encode()))
