"""What a program takes of memory, as the compiler counts it."""

import math
from dataclasses import dataclass

from shardlens.model.memory_pool import LARGEST_SHARE
from shardlens.model.units import format_bytes

STAND_IN_ERROR = 1.15
"""The factor by which the stand-in's total may be too high or too low; docs/targets.md has the measurements."""
_NEARLY_FULL = 0.9


@dataclass(frozen=True)
class MemoryUse:
    """Bytes on one device."""

    arguments: int
    outputs: int
    temporaries: int
    reused: int = 0
    """Of the outputs, what lives in the buffers of donated arguments."""
    capacity: int | None = None
    approximate: bool = False
    """Whether the stand-in counted them."""
    device_bytes: int | None = None
    """The size of the whole GPU, where `capacity` is JAX's pool on it."""
    device_word = "chip"
    """What to call the device that has this capacity."""

    @property
    def total(self) -> int:
        return self.arguments + self.outputs + self.temporaries - self.reused

    @property
    def fits(self) -> bool | None:
        """None if there is no capacity, or if an approximate total is too near it to tell."""
        if self.capacity is None:
            return None
        error = STAND_IN_ERROR if self.approximate else 1
        if max(self.total / error, self.total - self.temporaries) > self.capacity:  # Only temporaries are in doubt.
            return False
        return True if self.total * error <= self.capacity else None

    @property
    def is_tight(self) -> bool:
        """Whether it does not fit, may not, or only just does."""
        return self.capacity is not None and (not self.fits or self.total > _NEARLY_FULL * self.capacity)

    @property
    def share_that_fits(self) -> float | None:
        """A larger share of the GPU for JAX's pool that would hold it, with a tenth to spare if it can be had."""
        if not (self.capacity and self.device_bytes and self.is_tight):
            return None
        needed = self.total / self.device_bytes
        margin = STAND_IN_ERROR if self.approximate else 1 / _NEARLY_FULL
        share = min(math.ceil(20 * needed * margin) / 20, LARGEST_SHARE)
        return share if needed <= share and int(share * self.device_bytes) > self.capacity else None

    @property
    def capacity_text(self) -> str:
        """Such as "the chip's 15.7 GiB"."""
        if self.device_bytes in (None, self.capacity):
            return f"the {self.device_word}'s {format_bytes(self.capacity)}"
        return f"JAX's pool of {format_bytes(self.capacity)} on a GPU of {format_bytes(self.device_bytes)}"


@dataclass(frozen=True)
class OutOfMemory:
    """The compiler has placed a program's arrays, and found that they need more than a chip has."""

    message: str
    """The compiler's own words. The stand-in has none."""
    capacity: int | None
