"""Why an array is sent."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "written",  # The user called the collective.
    "contraction",  # A matmul contracts a split dimension.
    "reduction",  # A sum, a maximum or the like runs along a split dimension.
    "scatter",  # Updates that are split are added into one array.
    "lookup",  # An array is indexed along a split dimension.
    "matmul",  # A matmul needs more of an operand than a device holds.
    "along",  # An operation other than these works along a split dimension, or cannot be split at all.
    "operand",  # An operation wants an operand in another sharding than it has.
    "reshard",  # The user asked for another sharding.
    "unreduced",  # The user asked for the sum of an unreduced array.
    "halo",  # Padding lengthens a split dimension by a few rows.
    "uneven",  # An array's size does not divide among the devices.
    "surplus",  # The compiler has padded a reduce-scatter, and evens out the shards afterwards.
    "shared out",  # The last step of a sum across slices, of which each device has added up one shard.
    "totals",  # A running sum exchanges the totals of its shards.
    "one device",  # A callback runs on one device alone.
    "exit test",  # A loop under vmap asks whether any example goes on.
    "threefry",  # Random bits are drawn in the way that is not partitionable.
    "first key",  # Under vmap, the rbg generator uses only the first key.
    "result",  # The program returns the array whole.
]


@dataclass(frozen=True)
class Cause:
    kind: Kind | None = None
    """None where the text does not say."""
    primitive: str = ""
    """JAX's name for the operation behind it, such as "psum" or "sort"."""
    gradient: bool = False
    """Whether that operation is a transposed one. A forward step that the backward pass recomputes is not."""
    exact: bool = True
    """False where the array's line is only that of its maker or its user."""
    tagged: bool = False
    """Whether the very operation was found, by its tag. Without that, a psum cannot be told from a pmean."""
    recut: bool = False
    """Whether each device keeps only its own shard of what arrives. For a reshard: whether that was asked for."""
