"""What a kernel's semaphores put in order, and what they leave to chance.

Each counter has one device that waits on it, so taking a step never blocks another device. There is therefore one
furthest state that the devices can reach while something is held back, and A always precedes B exactly if B lies
beyond that state for A. The answer covers every timing of the recorded steps, not only the one that happened.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence

from shardlens.model.kernel_launch import Access, Launch, LaunchAnalysis, LaunchState, StepPlace


def _advance(state: LaunchState, held: StepPlace | None = None) -> tuple[int, ...]:
    """Go as far as is possible without taking the step `held`, and tell how many steps each device has then taken."""
    moved = True
    while moved:
        moved = False
        for device in range(len(state.taken)):
            while (device, state.taken[device]) != held and state.next_step(device):
                state.take(device)
                moved = True
    return tuple(state.taken)


def _reach_during_copy(state: LaunchState, device: int, short: Sequence[tuple[int, int]]) -> tuple[int, ...]:
    """How far all could get if the next step of `device`, a copy, left these counters one byte short."""
    fork = copy.copy(state)
    fork.taken, fork.counts = list(state.taken), +state.counts
    fork.take(device)
    fork.counts.subtract(short)
    return _advance(fork)


def _accesses(launch: Launch) -> Iterator[Access]:
    for device, steps in enumerate(launch.steps):
        state = LaunchState(launch)
        for number, step in enumerate(steps):
            if step.region is None:
                continue
            place, counters = StepPlace(device, number), step.raises(device)
            reach = _advance(state, held=place)
            if step.destination is None or step.peer is None:
                yield Access(place, device, step.region, step.kind != "read", reach)
            else:
                yield Access(place, device, step.region, False, _reach_during_copy(state, device, counters))
                yield Access(place, step.peer, step.destination, True, _reach_during_copy(state, device, counters[:1]))


def _conflicts(launch: Launch) -> Iterator[tuple[Access, Access]]:
    """Each copy is given at most one conflict for its read and one for its write."""
    copies: defaultdict[tuple[int, int], list[Access]] = defaultdict(list)
    others = copies.copy()
    for access in _accesses(launch):
        is_copy = launch.step(access.place).kind == "copy"
        (copies if is_copy else others)[access.owner, access.region.buffer].append(access)
    for buffer, moving in sorted(copies.items()):
        for i, a in enumerate(moving):
            for b in others[buffer] + moving[i + 1 :]:
                unordered = a.reach[b.place.device] > b.place.number and b.reach[a.place.device] > a.place.number
                if unordered and (a.writes or b.writes) and a.region.overlaps(b.region):
                    yield a, b
                    break


def _early_signals(launch: Launch) -> Iterator[StepPlace]:
    for absent in range(len(launch.steps)):
        for device, taken in enumerate(_advance(LaunchState(launch), held=StepPlace(absent, 0))):
            for number, step in enumerate(launch.steps[device][:taken]):
                if step.kind == "signal" and step.peer == absent and step.semaphore not in launch.barriers:
                    yield StepPlace(device, number)


def analyse(launch: Launch) -> LaunchAnalysis:
    """Find a launch's races, early signals, deadlock and leftover counts."""
    end = LaunchState(launch)
    _advance(end)
    stuck = {place: end.counts[place.device, launch.step(place).semaphore] for place in end.pending()}
    leftovers = {counter: amount for counter, amount in sorted(end.counts.items()) if amount and not stuck}
    conflicts, early, row_of = list(_conflicts(launch)), list(_early_signals(launch)), _rows(launch)
    return LaunchAnalysis(launch, conflicts, early, stuck, leftovers, row_of, _deliveries(launch, row_of))


def _rows(launch: Launch) -> dict[StepPlace, int]:
    """A row for each of the kernel's own steps, as if all took equally long: a wait lies below what ends it."""
    state, row = LaunchState(launch), 0
    found: dict[StepPlace, int] = {}
    while ready := [place for place in state.pending() if state.next_step(place.device)]:
        unseen = [place for place in ready if not launch.step(place).source]
        for place in unseen or ready:
            state.take(place.device)
        if not unseen:
            found |= dict.fromkeys(ready, row)
            row += 1
    return found | dict.fromkeys(state.pending(), row)


def _deliveries(launch: Launch, row_of: dict[StepPlace, int]) -> list[tuple[StepPlace, StepPlace]]:
    """Pair the signals and copies with their waits, as if all arrived in the order of their rows."""
    arrivals: defaultdict[tuple[int, int | None], list[tuple[StepPlace, int]]] = defaultdict(list)
    waits: defaultdict[tuple[int, int | None], list[tuple[StepPlace, int]]] = defaultdict(list)
    for place in sorted(row_of, key=lambda place: (row_of[place], place)):
        step = launch.step(place)
        for counter in step.raises(place.device):
            arrivals[counter].append((place, step.amount))
        if step.kind == "wait":
            waits[place.device, step.semaphore].append((place, step.amount))
    pairs = []
    for key, waiting in waits.items():
        spare, coming = 0, iter(arrivals[key])
        for wait, amount in waiting:
            while spare < amount and (arrival := next(coming, None)):
                spare += arrival[1]
                pairs.append((arrival[0], wait))
            spare -= amount
    return sorted(pair for pair in pairs if pair[0].device != pair[1].device)
