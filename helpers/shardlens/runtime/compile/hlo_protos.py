"""Turn a serialized HLO module into text, in the worker, since XLA aborts on some damaged ones."""

import sys

import psutil

from shardlens.model.errors import ShardlensError
from shardlens.model.units import printable
from shardlens.runtime.compat.executables import proto_text
from shardlens.runtime.compat.versions import require_supported_jax
from shardlens.runtime.process.worker import WORKER, WorkerLost

_SECONDS = 60
_ROOM, _ROOM_A_BYTE = 1 << 30, 100
_BYTES_A_SECOND = 1 << 18


def _within_memory(module: bytes) -> str:
    """One wrong byte can make XLA ask for all of the machine's memory. On Linux it is refused that."""
    if sys.platform != "linux":
        return proto_text(module)
    process = psutil.Process()
    limits = process.rlimit(psutil.RLIMIT_AS)
    most = process.memory_info().vms + _ROOM + _ROOM_A_BYTE * len(module)
    process.rlimit(psutil.RLIMIT_AS, (min([most, *(limit for limit in limits if limit > 0)]), limits[1]))
    try:
        return proto_text(module)
    finally:
        process.rlimit(psutil.RLIMIT_AS, limits)


def hlo_text(module: bytes, what: str) -> str:
    """The text of a serialized HloModuleProto from elsewhere. `what` names it in an error."""
    require_supported_jax()
    try:
        return WORKER.call(_within_memory, module, limit=_SECONDS + len(module) / _BYTES_A_SECOND)
    except (WorkerLost, RuntimeError, ValueError, IndexError, MemoryError) as error:
        said = error.last_words or f"its process {error.how}" if isinstance(error, WorkerLost) else str(error)
        first = printable(said.partition("\n")[0][:200])
        raise ShardlensError(
            f"{what} is a damaged HLO module, or one that this jaxlib does not know ({first}). Copy it "
            "again, or dump the module as text with XLA_FLAGS=--xla_dump_to=FOLDER."
        ) from None
