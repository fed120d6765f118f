"""The many names that people give to each collective."""

import re

_NAMES = {
    "all-reduce": "allreduce psum pmean pmax pmin psuminvariant",
    "all-gather": "allgather",
    "reduce-scatter": "reducescatter psumscatter",
    "all-to-all": "alltoall all2all",
    "collective-permute": "collectivepermute ppermute permute",
}
KINDS = tuple(_NAMES)


def squash(text: str) -> str:
    """Without case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_]+|(?<=[a-z])-", "", text.lower())


def kind_named(text: str) -> str | None:
    """HLO's name for "psum", "jax.lax.all_gather", "ReduceScatter" and so on; None if it is no collective."""
    name = squash(text.rpartition(".")[2])
    return next((kind for kind, names in _NAMES.items() if name in names.split()), None)
