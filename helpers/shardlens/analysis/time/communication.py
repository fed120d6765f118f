"""The time of a collective on a machine's links, after "How to Scale Your Model", chapters 3 and 12."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from shardlens.analysis.time.links import Route, Run, route_of
from shardlens.model.chips import Chip, Reached
from shardlens.model.hlo.operations import PAIRWISE
from shardlens.model.mesh import Groups
from shardlens.model.report.cost import CollectiveCost
from shardlens.model.report.program import Collective, ProgramSummary
from shardlens.model.topology import HOP_SECONDS, Level, Topology


class _Leg(NamedTuple):
    """Seconds on one level of links, or on all that a collective uses."""

    latency: float
    transfer: float

    def at_peak(self) -> tuple[float, str]:
        return max(self), "latency" if self.latency > self.transfer else "bandwidth"

    def expected(self, reached: Reached) -> float:
        """Measured times are close to a sum: a fixed start, the hops, and the bytes at a share of the links' peak."""
        return reached.collective_start + self.latency + self.transfer / reached.links if any(self) else 0.0


def collective_seconds(kind: str, whole_bytes: float, runs: Sequence[Run], chip: Chip) -> tuple[float, str]:
    """The time of one collective within a slice or node, and whether "latency" or "bandwidth" sets it.

    `whole_bytes` is the gathered size of the array within one group. For a permute it is what one device sends, and
    `runs` is its longest path, or empty for a neighbour.
    """
    return _together(kind, [_within(kind, whole_bytes, runs, chip)]).at_peak()


def route_seconds(kind: str, whole_bytes: float, route: Route, topology: Topology) -> tuple[float, str]:
    """The time of one collective over groups that lie anywhere, and what bounds it."""
    return _on_route(kind, whole_bytes, route, topology).at_peak()


def _on_route(kind: str, whole_bytes: float, route: Route, topology: Topology) -> _Leg:
    legs = []
    if route.between_chips:
        # Of an all-to-all, only the pieces that both start and end in this slice or node count here.
        share = (route.most / route.devices) ** 2 if kind.endswith("all-to-all") else 1
        legs.append(_within(kind, whole_bytes * share, route.runs, topology.chip))
    if route.on_chip and (level := topology.on_chip):
        parts = 1 if kind in PAIRWISE else route.devices**2 if kind.endswith("all-to-all") else 2
        legs.append(_Leg(level.latency, whole_bytes / parts / level.bandwidth))
    if route.between_domains:
        legs.append(_between(kind, whole_bytes, route, topology.levels[-1], topology.domain_size))
    return _together(kind, legs)


def _together(kind: str, legs: Sequence[_Leg]) -> _Leg:
    """The levels work at once, so the slowest sets the pace."""
    passes = 2 if kind == "all-reduce" else 1
    return _Leg(passes * sum(leg.latency for leg in legs), passes * max((leg.transfer for leg in legs), default=0.0))


def _within(kind: str, whole_bytes: float, runs: Sequence[Run], chip: Chip) -> _Leg:
    devices = math.prod(run.size for run in runs)
    hops = sum(run.size / 2 if run.wraps else run.size - 1 for run in runs)
    speeds = [(run, chip.link / run.sharing) for run in runs]
    if kind in PAIRWISE:
        hops, transfer = hops if runs else 1, whole_bytes / (speeds[0][1] if runs else chip.link)
    elif devices == 1:
        transfer = 0.0
    elif kind.endswith("all-to-all") and chip.platform == "cuda":  # Each piece goes straight through the switch.
        hops, transfer = 1, whole_bytes * (devices - 1) / (devices**2 * chip.link)
    elif kind.endswith("all-to-all"):
        # A quarter of the data crosses the middle of the slice each way, and a ring has two links there.
        transfer = max(whole_bytes * run.size / (4 * devices * link * (1 + run.wraps)) for run, link in speeds)
    else:
        # A chip's own shard need not travel. The book allows for that on lines, but not where there is a ring.
        sent = whole_bytes if any(run.wraps for run in runs) else whole_bytes * (devices - 1) / devices
        transfer = sent / sum(link * (1 + run.wraps) for run, link in speeds)
    return _Leg(hops * HOP_SECONDS, transfer)


def _between(kind: str, whole_bytes: float, route: Route, level: Level, domain_size: int) -> _Leg:
    """Every device has an equal share of the network, and those of a group that lie together pool theirs."""
    share = level.bandwidth / domain_size
    if kind in PAIRWISE:
        return _Leg(level.latency, whole_bytes / share)
    elsewhere = whole_bytes * (1 - route.fewest / route.devices)
    if kind.endswith("all-to-all"):
        return _Leg(level.latency, elsewhere / route.devices / share)
    return _Leg(math.ceil(math.log2(route.domains)) * level.latency, elsewhere / (route.fewest * share))


def routed_costs(program: ProgramSummary, topology: Topology) -> Iterator[tuple[CollectiveCost, Route]]:
    """The time of each of the program's collectives, and the links that it uses."""
    # A mesh of real devices need not count through one slice after another. `places` renumbers it so that it does.
    members = program.domains.members if program.domains else ()
    order = [position for domain in members for position in domain] if len(members) == topology.domains else []
    places = {position: place for place, position in enumerate(order)} if order != sorted(order) else None

    @cache
    def cached_route(groups: Groups | None, pairs: bool, sizes: tuple[int, ...] | None) -> Route:
        if places and groups:
            groups, sizes = tuple(tuple(places.get(position, -1) for position in group) for group in groups), None
        return route_of(groups, pairs, sizes, topology)

    for collective in program.collectives:
        mesh = program.meshes[0] if program.meshes else collective.mesh
        route = cached_route(collective.groups, collective.kind in PAIRWISE, mesh.sizes if mesh else None)
        yield _cost(collective, route, topology), route


def _cost(collective: Collective, route: Route, topology: Topology) -> CollectiveCost:
    kind, devices, sent = collective.kind, collective.group_size, collective.sent_bytes
    link = route.link(topology)
    if sent is None or (devices is None and kind not in PAIRWISE) or (topology.domains > 1 and not route.known):
        return CollectiveCost(collective, None, None, link=link)
    if kind in PAIRWISE or not devices:
        whole = sent
    elif kind == "ragged-all-to-all":  # The larger buffer is room for the worst case.
        whole = devices * min(collective.operand_bytes or sent, collective.result_bytes or sent)
    else:
        whole = (collective.result_bytes if kind == "all-gather" else collective.operand_bytes) or 0
        whole *= devices if kind == "all-to-all" else 1
    time = _on_route(kind, whole, route, topology)
    return CollectiveCost(collective, *time.at_peak(), link=link, expected=time.expected(topology.chip.reached))
