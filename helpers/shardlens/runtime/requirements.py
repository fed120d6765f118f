"""Whether the installed JAX and libtpu fit shardlens and each other. It loads neither, so both can be replaced."""

import importlib
import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from shardlens.model.errors import ShardlensError

TESTED_JAX = ("0.10.2", "0.11.2", "0.12.1", "0.12.2")

_PIN = re.compile(r"libtpu\s*==\s*([\d.]+\*?)")


class VersionConflict(NamedTuple):
    fault: str
    requirement: str
    """What pip must install to fix it."""

    def __str__(self) -> str:
        command = f'{sys.executable} -m pip install "{self.requirement}"'
        return f"{self.fault} Run `{command}`, then restart Python or the kernel."


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _libtpu_version() -> str | None:
    """None if there is no such package, or if JAX is told to load another library in its place."""
    try:
        package = importlib.metadata.distribution("libtpu")
    except importlib.metadata.PackageNotFoundError:
        return None
    chosen = os.environ.get("TPU_LIBRARY_PATH")
    is_another = chosen and not Path(chosen).is_relative_to(str(package.locate_file("libtpu")))
    return None if is_another else package.version


def old_jax(version: str) -> VersionConflict | None:
    oldest = TESTED_JAX[0]
    if numbers(version) >= numbers(oldest):
        return None
    requirement = f"jax[tpu]=={oldest}" if _libtpu_version() else f"jax>={oldest}"
    return VersionConflict(f"shardlens needs JAX {oldest} or newer, and this is JAX {version}.", requirement)


def old_libtpu() -> VersionConflict | None:
    """Report a libtpu that is older than the one that `jax[tpu]` pins.

    A newer one reads what JAX writes, and Colab ships one.
    """
    installed = _libtpu_version()
    if installed is None:
        return None
    try:
        jax = importlib.metadata.distribution("jax")
    except importlib.metadata.PackageNotFoundError:  # It runs from its source.
        return None
    pin = next((match[1] for line in jax.requires or () if (match := _PIN.match(line))), None)
    if pin is None or numbers(installed) >= numbers(pin):
        return None
    fault = f"libtpu {installed} is too old for JAX {jax.version}, so kernels and other TPU programs may not compile."
    return VersionConflict(fault, f"libtpu=={pin}")


def mend() -> None:
    """For the first cell of a stand-alone notebook: replace whichever of the two is too old on a host with libtpu.

    Learners' saved notebooks call it by this name.
    """
    conflict = _libtpu_version() and (old_jax(importlib.metadata.version("jax")) or old_libtpu())
    if not conflict:
        return
    print(f"{conflict.fault} Installing {conflict.requirement} ...", flush=True)
    pip = subprocess.run([sys.executable, "-m", "pip", "install", conflict.requirement], capture_output=True, text=True)
    if pip.returncode:
        raise ShardlensError(
            f"pip could not install {conflict.requirement}. On Kaggle, turn on Internet in the notebook's settings, "
            f"and run this cell again. pip says:\n{pip.stderr[-2000:]}"
        )
    importlib.invalidate_caches()
    if "jax" in sys.modules:
        raise ShardlensError(
            f"{conflict.requirement} is installed, but JAX was loaded before that. Restart the kernel."
        )
