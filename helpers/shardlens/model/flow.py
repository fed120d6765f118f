"""What surrounds one array of a collective: the facts from which reasons and findings are drawn."""

from dataclasses import dataclass
from typing import Literal

from shardlens.model.source import Source

Cause = Literal[
    "written",  # The user called the collective.
    "contraction",  # A product contracts a split dimension.
    "reduction",  # A sum, a maximum or the like runs along a split dimension.
    "scatter",  # Updates that are split are added into one array.
    "lookup",  # An array is indexed along a split dimension.
    "product",  # A product needs more of an operand than a device holds.
    "along",  # An operation other than these works along a split dimension.
    "operand",  # An operation wants an operand in another sharding than it has.
    "reshard",  # The user asked for another sharding.
    "unreduced",  # The user asked for the sum of an unreduced array.
    "uneven",  # An array's size does not divide among the devices.
    "totals",  # A running sum exchanges the totals of its shards.
    "result",  # The program returns the array whole.
]

ANY_SIZE = -1
"""The size of a landmark that is not told by its size."""


@dataclass(frozen=True)
class Fate:
    """What a device does with the array that a collective hands it."""

    kept: float | None = None
    """The fraction that is ever read; None if its uses were too many to follow."""
    cut: Literal["shard", "slice", "lookup"] | None = None
    """How part of it is taken: by the compiler, as the device's own shard, or by the user's slice or indices."""
    by_device: bool = False
    """Whether each device takes a part of its own."""
    multiplied: bool = False
    """Whether it reaches a matrix product or a kernel."""
    regathered: bool = False
    """Whether it only passes on to another all-gather."""
    size: int | None = None
    """Its elements, after any further all-gather and without padding."""
    used_at: Source | None = None
    """The first line to use it."""
    meets_gathered: bool = False
    """Whether it is combined, element by element, with another gathered array."""


@dataclass(frozen=True)
class Flow:
    cause: Cause | None = None
    primitive: str = ""
    """JAX's name for the operation behind the cause, such as "psum" or "sort"."""
    gradient: bool = False
    """Whether that operation is a transposed one. A forward step that the backward pass recomputes is not."""
    fate: Fate = Fate()
    made_at: tuple[Source, ...] = ()
    """Lines that the compiler's text names for the array before it is sent."""
    argument: str | None = None
    """The name of the program's argument that it is, if it is one."""
    exact: bool = True
    """False where the operand's line is only that of its maker or its user."""
    traced: bool = False
    """Whether the jaxpr has confirmed the operation. Compiled text cannot tell a psum from a pmean."""
    of_gradient: bool = False
    """Whether the array comes out of a backward pass, even if the collective was called after it."""
    steady_loops: int = 0
    """In how many of the innermost loops around it every trip sends the same values."""
    summed_loops: int = 0
    """In how many of them its results are only added up, so that one sum at the end would do."""


@dataclass(frozen=True)
class Landmark:
    """An operation of the jaxpr that causes traffic, but of which the compiler may keep no trace."""

    primitive: str
    source: Source | None
    backward: bool
    size: int
    """The elements of its result on one device."""
    made_at: tuple[Source, ...] = ()
    """The line that makes its operand, then those before it as long as they work element by element."""
    argument: str | None = None
    """The argument that those lines start from, if they do."""
    axes: tuple[str, ...] | None = None
    """The mesh axes over which it must communicate; None where types do not tell."""
    unreduced: bool = False
    """Whether it sums an unreduced array."""
    uneven: bool = False
    """Whether it asks for a sharding that does not divide the array."""
    recomputed: bool = False
    split_over: tuple[str, ...] = ()
    """The mesh axes that split its result."""
    shapes: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
    """For a reshape, the whole array's shape before and after."""
    used_at: tuple[Source, ...] = ()
    """For a reshape, the lines that go on to work on its result element by element."""
