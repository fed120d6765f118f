"""Checks of the arguments of `watch_kernel` and `run_on_hosts`, which both run a function against a timeout."""

import numbers

from shardlens.model.errors import ShardlensError


def require_function(fn: object, caller: str) -> None:
    if not callable(fn):
        raise ShardlensError(
            f"{caller} takes a function, not {type(fn).__name__}. Write {caller}(f, x), not {caller}(f(x))."
        )


def require_timeout(timeout: object) -> None:
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not float(timeout) > 0:
        raise ShardlensError(f"timeout must be a number of seconds above 0, not {timeout!r}. Try timeout=300.")
