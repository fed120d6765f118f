"""How an array differs from the right one, and the pattern in what is wrong."""

from collections.abc import Callable

import numpy as np

Slack = float | np.ndarray
"""How far a value may be off: one amount for all, or one for each element."""


def largest(values: np.ndarray) -> float:
    """The largest finite magnitude."""
    return float(np.abs(values[np.isfinite(values)].astype(np.result_type(values, float))).max(initial=0))


def wrong_places(found: np.ndarray, right: np.ndarray, slack: Slack) -> np.ndarray:
    """Mark the elements that differ by more than `slack`.

    NaN equals NaN. Without any slack, integers are compared to their last digit.
    """
    unequal = (found != right) & ((found == found) | (right == right))
    if not np.any(slack):
        return np.asarray(unequal)
    with np.errstate(all="ignore"):
        return np.asarray(unequal & ~(np.abs(found - right) <= slack))


def differ(found: np.ndarray, right: np.ndarray, slack: Slack) -> bool:
    return found.shape != right.shape or bool(wrong_places(found, right, slack).any())


def difference(
    found: np.ndarray,
    right: np.ndarray,
    slack: Slack,
    axes_of: Callable[[float], str] = lambda size: "",
    what: str = "wrong values",
) -> str | None:
    """Words to follow the array's name; None if each element is within `slack` of its right value.

    `axes_of` names the mesh axes that have a given size, if any do.
    """
    if found.shape != right.shape:
        return f"has shape {found.shape}, and should have shape {right.shape}."
    wrong = wrong_places(found, right, slack)
    if not wrong.any():
        return None
    slack = np.broadcast_to(slack, right.shape)
    at = tuple(int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape))
    example = f"at {list(at)} it has" if at else "it is"
    example += f" {_number(found[at], right[at])} where {_number(right[at], found[at])} is right."
    if not np.isfinite(found[wrong]).all():
        return f"has {what}: some are NaN or infinite."
    count = f"{wrong.sum():,} of {wrong.size:,}"
    everywhere = _ratio(found, right, slack)
    # A mask leaves some values right, whatever happens to the others.
    if ratio := everywhere or (wrong.sum() > 3 and _ratio(found[wrong], right[wrong], slack[wrong])):
        factor = max(ratio, 1 / ratio)
        which = "" if right.size == 1 else "all " if everywhere else f"{count}, each "
        how = f"{which}{factor:.4g} times too {'large' if ratio > 1 else 'small'}"
        if axes := axes_of(factor):
            cause = "a sum of equal copies, or a sum in place of a mean" if ratio > 1 else "a mean in place of a sum"
            return f"has {what}, {how}, the size of {axes}: {example} Look for {cause}."
        if everywhere:
            return f"has {what}, {how}: {example}"
    order = np.argsort(right, axis=None)
    if wrong.sum() > 1 and not differ(np.sort(found, axis=None), right.flat[order], slack.flat[order]):
        return f"has {what}, the right numbers in the wrong places: {example}"
    return f"has {what}, {count}: {example}"


def _number(value: np.generic, other: np.generic) -> str:
    """With enough digits to tell it from `other`."""
    if not isinstance(value, np.inexact):
        return str(value)
    return next((f"{value:.{n}g}" for n in (6, 9) if f"{value:.{n}g}" != f"{other:.{n}g}"), str(value))


def _ratio(found: np.ndarray, right: np.ndarray, slack: np.ndarray) -> float | None:
    found, right = (each.astype(np.result_type(each, float)) for each in (found, right))
    finite = np.isfinite(right)
    with np.errstate(all="ignore"):
        ratio = float(np.vdot(right[finite], found[finite]).real / (np.vdot(right[finite], right[finite]).real or 1))
    if not 0 < ratio < np.inf or (factor := max(ratio, 1 / ratio)) < 1.01:
        return None
    # Any two single numbers have a ratio; it is a clue only if it is whole.
    whole = round(factor) if ratio > 1 else 1 / round(factor)
    for each in (whole, ratio) if right.size > 1 else (whole,):
        if not differ(found / each, right, slack + 1e-12 * np.abs(np.where(finite, right, 0))):
            return round(each, 12) if each > 1 else each
    return None
