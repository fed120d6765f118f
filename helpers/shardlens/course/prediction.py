"""An exercise that asks what will happen, and then finds out."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

import shardlens as sl
from shardlens.course.base import Exercise
from shardlens.course.layouts import spell_spec
from shardlens.course.results import Exhibit, Mistake
from shardlens.course.spelling import KINDS, kind_named, squash
from shardlens.model.units import plural

Named = tuple[str, frozenset[str] | None]
"""A kind of collective, and its axes if they are given."""


@dataclass(eq=False, repr=False, kw_only=True)
class Prediction(Exercise):
    """The answer is a value or a list of collectives. A learner who gives one of `wrong` is told its `says`."""

    truth: Callable[[], Any]
    """Computes the value with JAX. If it returns a Report, the answer lists that report's collectives."""
    nudge: str = ""
    """Told after any wrong answer that is not in `wrong`."""
    show: Exhibit | None = None
    """Shown after any wrong answer."""
    tolerance: float = 1e-6
    """Relative, for numbers."""

    def _judge(self, answer: Any) -> str:
        truth = self.truth()
        if not hasattr(truth, "collectives"):
            difference = _value_difference(answer, truth, self.tolerance)
            known = (each for each in self.wrong if not _value_difference(answer, each.answer, self.tolerance))
            right = "That is what JAX gives."
        else:
            named = _named(answer)
            ran = [(each.kind, frozenset(each.axes or ())) for each in truth.collectives]
            difference = _collectives_difference(named, ran)
            known = (each for each in self.wrong if not _collectives_difference(named, _named(each.answer)))
            right = f"The compiled program holds {_listed(ran)}."
            on_chips = jax.default_backend() != "cpu"
            if difference and on_chips and not _collectives_difference(named, _named(self.solution)):
                return f"That is what the CPU compiler chooses. The compiler for your chips chose {_listed(ran)}."
        if difference is None:
            return right
        advice = next((each.says for each in known), self.nudge)
        raise Mistake(f"{difference}\n{advice}".strip(), self.show)


def _named(answer: Any) -> list[Named]:
    """Reads ["all-reduce@x", "psum"], or the same in one string."""
    if isinstance(answer, str):
        nothing = squash(answer) in ("", "none", "nothing")
        answer = [] if nothing else [answer] if answer.count("@") == 1 else re.split(r",|\band\b|\bthen\b|\+", answer)
    if not isinstance(answer, list | tuple | set):
        raise Mistake('The answer should be a list of collectives, such as `["all-to-all"]`, or `[]` for none.')
    named = []
    for item in answer:
        name, _, axes = str(getattr(item, "__name__", item)).partition("@")
        kind = kind_named(name)
        if kind is None:
            raise Mistake(f"`{name.strip()[:40]}` is not a collective. Choose from {', '.join(KINDS)}.")
        named.append((kind, frozenset(re.findall(r"\w+", axes)) or None))
    return named


def _listed(named: list[Named]) -> str:
    each = [kind + (f" over {', '.join(sorted(axes))}" if axes else "") for kind, axes in named]
    return "; ".join(each) or "no collective"


def _collectives_difference(yours: list[Named], truth: list[Named]) -> str | None:
    """Order is the compiler's choice, so it does not count. Axes count where both sides give them."""
    said, ran = Counter(kind for kind, _ in yours), Counter(kind for kind, _ in truth)
    for kind in said:
        if kind not in ran:
            return f"The compiled program holds no {kind}."
    if said != ran:
        if len(yours) == len(truth):
            return "The kinds are right, but not how many there are of each."
        more = "more" if len(truth) > len(yours) else "fewer"
        return f"You list {plural(len(yours), 'collective')}, and the compiled program holds {more}."
    for kind, axes in Counter(each for each in yours if each[1]) - Counter(truth):
        if (kind, None) not in truth:
            return f"The kinds are right, but not the axes of {_listed([(kind, axes)])}."
    return None


def _plain(value: Any) -> Any:
    """Arrays and tuples as lists, and names in one spelling."""
    if isinstance(value, PartitionSpec):
        value = re.sub(r"(, None)+(?=\)|, \w*reduced)|(?<=\()None(, None)*(?=\))", "", spell_spec(value))
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return _plain(np.asarray(value).tolist())
    if isinstance(value, list | tuple | range):
        return [_plain(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted((_plain(each) for each in value), key=repr)
    if isinstance(value, dict):
        return {_plain(key) if isinstance(key, str) else key: _plain(each) for key, each in value.items()}
    if isinstance(value, str):
        return kind_named(value) or squash(value).replace("'", '"').replace("float32", "f32")
    return value


def _value_difference(answer: Any, truth: Any, tolerance: float, where: str = "") -> str | None:
    """Says where the answer is wrong, and never what is right there."""
    subject = f"Entry `{where}`" if where else "Your answer"
    if isinstance(truth, set | frozenset) and isinstance(answer, list | tuple):
        # Neither the order of a set's members nor the order within one counts.
        yours, wanted = (sorted(map(_unordered, _plain(each)), key=repr) for each in (answer, truth))
        return None if yours == wanted else f"{subject} does not have the right members."
    yours, wanted = _plain(answer), _plain(truth)
    if _sort_of(yours) != _sort_of(wanted):
        return f"{subject} should be {'a `P(...)`' if isinstance(truth, PartitionSpec) else _sort_of(wanted)}."
    if isinstance(wanted, dict):
        if yours.keys() != wanted.keys():
            return f"{subject} should have the keys {', '.join(map(repr, truth))}."
        parts = [(yours[key], wanted[key], f"{where}[{name!r}]") for name, key in zip(truth, wanted, strict=True)]
    elif isinstance(wanted, list):
        if len(yours) != len(wanted):
            return f"{subject} has too {'many' if len(yours) > len(wanted) else 'few'} entries."
        parts = [(a, b, f"{where}[{i}]") for i, (a, b) in enumerate(zip(yours, wanted, strict=True))]
    elif _sort_of(wanted) == "a number":
        if abs(yours - wanted) <= tolerance * abs(wanted):
            return None
        return f"{subject} is too {'high' if yours > wanted else 'low'}."
    else:
        return None if yours == wanted else f"{subject} is not what JAX gives."
    return next(filter(None, (_value_difference(a, b, tolerance, at) for a, b, at in parts)), None)


def _unordered(member: Any) -> Any:
    return sorted(member, key=repr) if isinstance(member, list) else member


def _sort_of(value: Any) -> str:
    sorts = ((bool, "True or False"), (Real, "a number"), (str, "a string"), (list, "a list or a tuple"))
    return next((name for sort, name in sorts if isinstance(value, sort)), f"a {type(value).__name__}")
