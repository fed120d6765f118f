"""What was added, what went and what grew between two programs, by line.

An edit moves the lines below it, and a checkout moves the files. So traffic is matched by what it is. Lines only
choose among equals, and count as moved by as much as the nearest traffic that stayed the same.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from shardlens.model.report.changes import Change
from shardlens.model.report.program import Collective, ProgramSummary
from shardlens.model.report.sites import Item, Sites, any_layer, items
from shardlens.model.report.traffic import total, with_shared_axes
from shardlens.model.source import Source

_Pairs = list[tuple[Item, Item]]
_TRAITS: dict[str, Callable[[Item], Hashable]] = {
    "pass": lambda item: item.direction,
    "scope": lambda item: any_layer(item.site.scope.replace("*", "0")),
    "types": lambda item: frozenset(item.types),
    "amount": lambda item: (item.group_size, item.count, item.carried_bytes, item.sent_bytes == 0),
}
# What two items must share, beside their kind and axes, to be matched. Each list goes from strict to loose.
_UNCHANGED = [("pass", "scope", "types", "amount"), ("pass", "amount"), ("amount",)]
_REGROUPED = [("pass",), ()]
_CHANGED = [("pass", "scope", "types"), ("pass", "scope"), ("pass",), ()]
_sent = attrgetter("sent_bytes", "count")
_NEAR = 16
"""How many like items on either side of a line are weighed as its match."""


def changes(before: ProgramSummary, after: ProgramSummary) -> tuple[Change, ...]:
    """List how the traffic differs between two programs, the largest change first.

    What merely moved to another line is no change.
    """
    old, new = (sorted(items(c, Sites(c, fold=True)), key=_lines) for c in _comparable(before, after))
    moves = _Moves(_take(old, new, _UNCHANGED, _one_to_one))
    _take(old, new, _UNCHANGED, moves.nearest)
    _take(old, new, _REGROUPED, _same_in_total)
    pairs = _take(old, new, _CHANGED, partial(moves.nearest, fits=moves.may_be))
    found = [Change(a, b) for a, b in pairs if a.sent_bytes is None or _sent(a) != _sent(b)]
    found += [Change(a, None) for a in old] + [Change(None, b) for b in new]
    return tuple(sorted(found, key=lambda c: (c.more_bytes is not None, -abs(c.more_bytes or 0))))


def _comparable(*programs: ProgramSummary) -> list[Sequence[Collective]]:
    """Without the detail that only one of them has: an older report has no stacks, and a bare dump has no lines."""
    sides = with_shared_axes([program.collectives for program in programs])
    blank: dict[str, Any] = {}
    if not all(any(c.stack for c in side) for side in sides if side):
        blank |= {"stack": (), "scope": ""}
    if not all(any(c.source for c in side) for side in sides if side):
        blank |= {"source": None, "backward": None}
    if not blank:
        return sides
    return [
        [replace(c, operands=tuple(replace(o, **blank) for o in c.operands), **blank) for c in side] for side in sides
    ]


def _lines(item: Item) -> list[int]:
    return [frame.line for frame in item.stack]


def _take(
    old: list[Item], new: list[Item], rounds: Iterable[Sequence[str]], pair: Callable[[list[Item], list[Item]], _Pairs]
) -> _Pairs:
    """Pair items that agree in each round's traits, and take them off their lists."""
    pairs: _Pairs = []
    for traits in rounds:
        alike: dict[Hashable, tuple[list[Item], list[Item]]] = defaultdict(lambda: ([], []))
        for number, side in enumerate((old, new)):
            for item in side:
                key = item.kind, item.axes and frozenset(item.axes), *(_TRAITS[trait](item) for trait in traits)
                alike[key][number].append(item)
        pairs += [found for sides in alike.values() if all(sides) for found in pair(*sides)]
        taken = {id(item) for found in pairs for item in found}
        for side in (old, new):
            side[:] = [item for item in side if id(item) not in taken]
    return pairs


def _has_both_passes(*some: Item) -> bool:
    """Forward traffic is never taken for backward traffic. That of an unknown pass may be either."""
    return {"forward", "backward"} <= {item.direction for item in some}


def _one_to_one(old: list[Item], new: list[Item]) -> _Pairs:
    pairs = list(zip(old, new, strict=False))
    return pairs if len(old) == len(new) and not any(_has_both_passes(*pair) for pair in pairs) else []


def _same_in_total(old: list[Item], new: list[Item]) -> _Pairs:
    """Pair all of them if only their number differs, as when a loop was written out or a helper made.

    Which goes with which means nothing: being in a pair only takes an item off its list.
    """
    if len(old) == len(new) or _sums(old) != _sums(new) or _has_both_passes(*old, *new):
        return []
    return [(item, new[0]) for item in old] + [(old[0], item) for item in new]


def _sums(side: Sequence[Item]) -> tuple:
    executions = total(c.count for c in {id(c): c for item in side for c in item.collectives}.values())
    return executions, total(item.carried_bytes for item in side), {item.group_size for item in side}


class _Moves:
    """Where the lines of the old program have gone, as far as the unchanged traffic tells."""

    def __init__(self, same: _Pairs) -> None:
        lines = {(a.file, a.line, b.line) for old, new in same for a, b in zip(old.stack, new.stack, strict=False)}
        self._known: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for file, was, now in sorted(lines):
            self._known[file].append((was, now))

    def _around(self, source: Source) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """The nearest known move above a line, and the nearest at or below it, if there are any."""
        known = self._known[source.file]
        at = bisect_left(known, (source.line, 0))
        return known[max(at - 1, 0) : at], known[at : at + 1]

    def _expected(self, source: Source) -> list[int]:
        """Where a line is now, if it moved as the one above it did or as the one below."""
        above, below = self._around(source)
        return [source.line + now - was for was, now in above + below] or [source.line]

    def _distance(self, old: Item, new: Item) -> list[int]:
        frames = zip(old.stack, new.stack, strict=False)
        return [min(abs(line - b.line) for line in self._expected(a)) for a, b in frames]

    def may_be(self, old: Item, new: Item) -> bool:
        """Whether `new` lies between the same unchanged lines as `old` did."""
        if not (old.stack and new.stack) or old.stack[0] == new.stack[0]:
            return True
        above, below = self._around(old.stack[0])
        line = new.stack[0].line
        return all(now <= line for _, now in above) and all(line <= now for _, now in below)

    def nearest(self, old: list[Item], new: list[Item], fits: Callable[..., bool] = lambda old, new: True) -> _Pairs:
        """Pair each old item with the new one that is nearest to where its line has gone."""

        def allowed(before: Item, after: Item) -> bool:
            return not _has_both_passes(before, after) and fits(before, after)

        if len(old) == len(new) and all(map(allowed, old, new)):
            return list(zip(old, new, strict=True))
        lines = [item.stack[0].line if item.stack else 0 for item in new]
        candidates = []
        for i, item in enumerate(old):
            at = bisect_left(lines, self._expected(item.stack[0])[0]) if item.stack else 0
            near = range(max(at - _NEAR, 0), min(at + _NEAR, len(new)))
            candidates += [(self._distance(item, new[j]), i, j) for j in near]
        pairs = []
        free_old, free_new = dict(enumerate(old)), dict(enumerate(new))
        for _, i, j in sorted(candidates):
            if i in free_old and j in free_new and allowed(old[i], new[j]):
                pairs.append((free_old.pop(i), free_new.pop(j)))
        return pairs + [pair for pair in zip(free_old.values(), free_new.values(), strict=False) if allowed(*pair)]
