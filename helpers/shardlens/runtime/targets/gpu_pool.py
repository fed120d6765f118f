"""Work out the memory pool that JAX would reserve on a GPU, from this process's settings."""

import math
import os
import re
from contextlib import suppress

from shardlens.model.chips import Chip
from shardlens.model.errors import ShardlensError
from shardlens.model.memory_pool import DEFAULT_SHARE, SHARE_VARIABLE, MemoryPool, visible_bytes
from shardlens.runtime.compat import backends
from shardlens.runtime.targets import tpu

_OLD_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_POLICY_FLAG = "--xla_gpu_memory_fraction_policy"
_POLICY = re.compile(r"(.*?)(\+|(?<![eE])-.+)?")
"""XLA's "0.75" is fixed. "0.75+" and "0.75-0.9" start there and may grow."""
_WITHOUT_A_POOL = ("platform", "address")


def capacity_of(chip: Chip) -> int:
    """What a program may use of one device: JAX's pool on a GPU, and the compiler's limit on a TPU."""
    return pool.bytes if (pool := pool_of(chip)) else tpu.capacity(chip)


def pool_of(chip: Chip) -> MemoryPool | None:
    """The pool that a process started with these settings would get. None for a TPU."""
    if chip.platform != "cuda":
        return None
    try:
        from_environment, configured = backends.gpu_client_options()
    except ValueError as error:
        names = [name for name in os.environ if re.fullmatch(r"XLA_(PYTHON_)?CLIENT_\w+", name)]
        settings = ", ".join(f"{name}={os.environ[name]!r:.40}" for name in sorted(names))
        raise ShardlensError(
            f"JAX would not start on a GPU with {settings}. It says: {error}\n"
            f"To size its memory pool, set only {SHARE_VARIABLE}, to a number such as 0.9."
        ) from None
    options, size = from_environment | configured, visible_bytes(chip)
    if options.get("allocator") in _WITHOUT_A_POOL:
        return MemoryPool(size, 1, "XLA_PYTHON_CLIENT_ALLOCATOR")
    key = "memory_fraction_policy" if "memory_fraction_policy" in options else "memory_fraction"
    setting = next((name for name in (SHARE_VARIABLE, _OLD_VARIABLE) if os.environ.get(name)), "")
    policy = str(options.get(key, DEFAULT_SHARE))
    if key in configured:
        setting = f"{key} in jax_pjrt_client_create_options"
    if flags := re.findall(rf"{_POLICY_FLAG}=(\S+)", os.environ.get("XLA_FLAGS", "")):
        setting, policy = _POLICY_FLAG, flags[-1]
    share, grows = _parse(policy, setting)
    if os.environ.get("TF_FORCE_UNIFIED_MEMORY", "").lower() in ("1", "true"):  # The rest lies on the host.
        return MemoryPool(size, max(share, 1), setting or "TF_FORCE_UNIFIED_MEMORY")
    is_reserved = options.get("preallocate", True) and options.get("allocator", "default") in ("default", "bfc")
    return MemoryPool(size, min(share, 1), setting, may_grow=bool(grows and is_reserved))


def _parse(policy: str, setting: str) -> tuple[float, bool]:
    """The share that a policy starts with, and whether it may grow."""
    if match := _POLICY.fullmatch(policy):
        with suppress(ValueError):
            if 0 < (share := float(match[1])) < math.inf:
                return share, bool(match[2])
    raise ShardlensError(f"{setting} is {policy!r:.40}, which is no share of a GPU. Give a number such as 0.9.")
