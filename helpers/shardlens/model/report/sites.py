"""Traffic by where it arises: the line, and the callers and scope that tell one use of that line from another."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardlens.model.hlo.operations import PAIRWISE
from shardlens.model.report.program import Collective, Operand
from shardlens.model.report.traffic import sent_by, total
from shardlens.model.source import Source

Stack = tuple[Source, ...]
_NUMBER = re.compile(r"(\d+)")


class Site(NamedTuple):
    source: Source | None
    callers: Stack = ()
    """The frames at which the calls of this line part ways, innermost first. Empty if it is reached in one way."""
    scope: str = ""


class Sites:
    """The site of each of these collectives and of their operands. With `fold`, like layers share one."""

    def __init__(self, collectives: Iterable[Collective], *, fold: bool) -> None:
        parts = {_identity(part): part for c in collectives for part in c.parts}
        alike = defaultdict(list)
        for (key, part), callers in zip(parts.items(), callers_of(map(_stack, parts.values())), strict=True):
            alike[Site(part.source, callers, any_layer(part.scope) if fold else part.scope)].append(key)
        self._uses = Counter(site.source for site in alike)
        self._sites = {}
        for site, keys in alike.items():
            self._sites.update(dict.fromkeys(keys, site._replace(scope=common_scope({parts[k].scope for k in keys}))))

    def of(self, part: Collective | Operand) -> Site:
        return self._sites[_identity(part)]

    def is_shared(self, source: Source | None) -> bool:
        """Whether this line has traffic for more than one caller or scope."""
        return self._uses[source] > 1


def _identity(part: Collective | Operand) -> tuple[int, int, str]:
    """Stacks are shared objects, and slow to hash."""
    return id(part.source), id(part.stack), part.scope


def _stack(part: Collective | Operand) -> Stack:
    return part.stack or ((part.source,) if part.source else ())


def callers_of(stacks: Iterable[Stack]) -> list[Stack]:
    """For each stack, the frames at which it parts ways with the others that end in the same line."""
    listed = list(stacks)
    distinct = {id(stack): stack for stack in listed}  # They are shared objects, and slow to hash.
    # A transformation such as scan may repeat frames. Each counts once, so that none is its own caller.
    plain = {key: tuple(dict.fromkeys(stack)) for key, stack in distinct.items()}
    found: dict[Stack, Stack] = dict.fromkeys(plain.values(), ())
    pending = [(0, list(found))]
    while pending:
        depth, same = pending.pop()
        ways = defaultdict(list)
        for stack in same:
            if depth < len(stack):
                ways[stack[depth]].append(stack)
        for frame, way in ways.items():
            if depth and len(ways) > 1:
                found.update({stack: (*found[stack], frame) for stack in way})
            if len(way) > 1:
                pending.append((depth + 1, way))
    by_identity = {key: found[stack] for key, stack in plain.items()}
    return [by_identity[id(stack)] for stack in listed]


def any_layer(scope: str) -> str:
    """The same for "layers_0/attn" and "layers_1/attn"."""
    return _NUMBER.sub("0", scope)


def common_scope(scopes: Collection[str]) -> str:
    """Scopes that differ only in numbers, with a star for each number that differs: "layers_*/Dense_0"."""
    pieces = zip(*map(_NUMBER.split, scopes), strict=True)
    return "".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces)


def shares(collective: Collective) -> Iterator[tuple[Collective | Operand, int | None]]:
    """A merged collective's traffic, shared out among its operands in proportion to their bytes."""
    operands, sent = collective.operands, collective.total_sent_bytes
    whole = total(operand.bytes for operand in operands)
    if len(operands) < 2 or not whole or not any(operand.source for operand in operands):
        yield collective, sent
        return
    done = 0
    for operand in operands:
        before, done = done, done + (operand.bytes or 0)
        yield operand, None if sent is None else sent * done // whole - sent * before // whole


def direction(part: Collective | Operand) -> str:
    """Name its pass: "forward", "backward", "both" (the compiler merged the two) or "unknown"."""
    if isinstance(part, Collective) and {True, False} <= {operand.backward for operand in part.operands}:
        return "both"
    return {True: "backward", False: "forward", None: "unknown"}[part.backward]


@dataclass(frozen=True)
class Item:
    """The traffic of one kind that one site causes in one pass, on the busiest device over one call."""

    site: Site
    kind: str
    axes: tuple[str, ...] | None
    group_size: int | None
    direction: str
    count: int | None
    sent_bytes: int | None
    carried_bytes: int | None
    """Of its arrays, as they go in. A loop of unknown length counts as one iteration."""
    types: tuple[str, ...]
    """Of all the arrays that its collectives carry for it."""
    stack: Stack
    collectives: tuple[Collective, ...]

    @property
    def weight(self) -> float:
        """For ranking. What is unknown may be the heaviest."""
        return float("inf") if self.sent_bytes is None else self.sent_bytes


def items(collectives: Sequence[Collective], sites: Sites) -> list[Item]:
    """Group traffic by site, kind, axes, size and pass, in the order in which each group first comes."""
    alike = defaultdict(list)
    for c in collectives:
        size = c.group_size
        for part, sent in shares(c):
            alike[sites.of(part), c.kind, c.axes, size, direction(part)].append((c, part, sent))
    return [_item(key, same) for key, same in alike.items()]


def _item(key: tuple, same: Sequence[tuple[Collective, Collective | Operand, int | None]]) -> Item:
    site, kind, axes, group_size, way = key
    collectives = tuple({id(c): c for c, _, _ in same}.values())
    carried, types = [], []
    for c, part, _ in same:
        size = part.bytes if isinstance(part, Operand) else part.operand_bytes
        carried.append(None if size is None else size * (1 if c.count is None else c.count))
        types += [part.type] if isinstance(part, Operand) else [operand.type for operand in part.operands]
    sent = total(share for _, _, share in same)
    if kind in PAIRWISE and sent == total(c.total_sent_bytes for c in collectives):
        sent = sent_by(collectives)  # They are wholly this site's, and their pairs may name different senders.
    count, stack = total(c.count for c in collectives), _stack(same[0][1])
    return Item(site, kind, axes, group_size, way, count, sent, total(carried), tuple(types), stack, collectives)
