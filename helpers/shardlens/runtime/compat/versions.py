"""Which versions of JAX work, and what is said of the others."""

import functools
import warnings
from contextlib import ContextDecorator

import jax

from shardlens.model.errors import ShardlensError, ShardlensWarning
from shardlens.model.units import listed
from shardlens.runtime.requirements import TESTED_JAX, numbers, old_jax

_WHAT_WORKS = (
    f"It works with JAX {listed(TESTED_JAX)}: update shardlens, or run "
    f'`pip install "jax=={TESTED_JAX[-1]}"` and restart Python or the kernel.'
)


def require_supported_jax() -> None:
    """Refuse a JAX that is too old, and warn once of one that is newer than any tested."""
    if conflict := old_jax(jax.__version__):
        raise ShardlensError(f"{conflict} On Colab, choose the latest runtime version instead.")
    if numbers(jax.__version__) > numbers(TESTED_JAX[-1]):
        _warn_untested(jax.__version__)


@functools.cache
def _warn_untested(version: str) -> None:
    message = f"JAX {version} is newer than any that shardlens was tested with, so reports may be incomplete."
    warnings.warn(f"{message} {_WHAT_WORKS}", ShardlensWarning, stacklevel=1)


class _PrivateApi(ContextDecorator):
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, ImportError | AttributeError | KeyError | TypeError):
            raise ShardlensError(
                f"shardlens uses a private part of JAX that is not as it expects in JAX {jax.__version__} "
                f"({type(error).__name__}: {error!s:.300}). {_WHAT_WORKS}"
            ) from error


private_api = _PrivateApi()
"""Marks a function or a block that uses JAX's internals. Where they have moved, its error says which versions work."""
