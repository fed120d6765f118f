"""Races and deadlocks, held against a search of every interleaving."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from shardlens.analysis.semaphores import analyse
from shardlens.model.kernel_launch import BufferRegion, KernelStep, Launch, StepPlace
from shardlens.model.source import Source

HERE = Source("kernel.py", 1)
SEND = 9


def launch_of(*steps):
    return Launch(steps, tuple(range(len(steps))))


def wait(semaphore, amount=1):
    return KernelStep("wait", HERE, semaphore=semaphore, amount=amount)


def signal(peer, semaphore):
    return KernelStep("signal", HERE, peer=peer, semaphore=semaphore, amount=1)


def copy(peer, origin, goal, semaphore):
    return KernelStep("copy", HERE, BufferRegion(origin), BufferRegion(goal), peer, semaphore, SEND, 1)


def use(kind, buffer):
    return KernelStep(kind, HERE, BufferRegion(buffer))


def search(launch):
    """Whether some state has two clashing uses of memory under way at once, and where the devices end up."""
    raced, ends, seen = False, set(), set()
    states = [((0,) * len(launch.steps), frozenset(), frozenset())]
    while states:
        state = states.pop()
        if state in seen:
            continue
        seen.add(state)
        taken, reading, writing = state
        counts, uses, after = Counter(), [], []
        for device, steps in enumerate(launch.steps):
            for number, step in enumerate(steps[: taken[device]]):
                place = device, number
                if step.kind == "wait":
                    counts[device, step.semaphore] -= step.amount
                elif step.kind in ("signal", "copy") and place not in writing:
                    counts[step.peer, step.semaphore] += 1
                if step.kind == "copy" and place not in reading:
                    counts[device, SEND] += 1
                if place in reading:
                    uses.append((device, step.region, False))
                    after.append((taken, reading - {place}, writing))
                if place in writing:
                    uses.append((step.peer, step.destination, True))
                    after += [(taken, reading, writing - {place})] * (place not in reading)
        for device, steps in enumerate(launch.steps):
            for step in steps[taken[device] :][:1]:
                if step.kind in ("read", "write"):
                    uses.append((device, step.region, step.kind == "write"))
                if step.kind != "wait" or counts[device, step.semaphore] >= step.amount:
                    new = {(device, taken[device])} if step.kind == "copy" else set()
                    moved = tuple(count + (each == device) for each, count in enumerate(taken))
                    after.append((moved, reading | new, writing | new))
        raced |= any(a[:2] == b[:2] and (a[2] or b[2]) for i, a in enumerate(uses) for b in uses[:i])
        ends |= set() if after else {taken}
        states += after
    return raced, ends


@st.composite
def launches(draw):
    """Copies and signals with their waits, and local uses of memory, each put at a random place."""
    steps = [[] for _ in range(draw(st.integers(2, 3)))]
    devices, few = st.integers(0, len(steps) - 1), st.integers(0, 1)
    for kind in draw(st.lists(st.sampled_from(["copy", "copy", "signal", "read", "write"]), min_size=2, max_size=5)):
        device, peer, semaphore = draw(devices), draw(devices), draw(few)
        if kind == "copy":
            new = [(device, copy(peer, draw(few), draw(few), semaphore)), (peer, wait(semaphore)), (device, wait(SEND))]
        elif kind == "signal":
            new = [(device, signal(peer, 2)), (peer, wait(2))]
        else:
            new = [(device, use(kind, draw(few)))]
        for owner, step in new:
            steps[owner].insert(max(0, len(steps[owner]) - draw(st.sampled_from([0, 0, 0, 1, 2]))), step)
    return launch_of(*steps)


@settings(max_examples=200)
@given(launches())
def test_agrees_with_every_interleaving(launch):
    raced, (end,) = search(launch)
    # A real record stops at the wait that never ends.
    faults = analyse(launch_of(*(steps[: taken + 1] for steps, taken in zip(launch.steps, end, strict=True))))
    assert bool(faults.conflicts) == raced
    assert set(faults.stuck) == {(d, taken) for d, taken in enumerate(end) if taken < len(launch.steps[d])}


def test_a_wait_for_half_of_a_copy_orders_nothing():
    whole = KernelStep("copy", HERE, BufferRegion(0), BufferRegion(1), 1, 0, SEND, 8)
    halves = analyse(launch_of([whole, wait(SEND, 8)], [wait(0, 4), use("read", 1), wait(0, 4)]))
    assert [(one.place, other.place) for one, other in halves.conflicts] == [((0, 0), (1, 1))]
    assert not analyse(launch_of([whole, wait(SEND, 8)], [wait(0, 4), wait(0, 4), use("read", 1)])).conflicts


def test_regions_overlap_only_where_every_dimension_does():
    assert BufferRegion(0, (1,)).overlaps(BufferRegion(0))
    assert BufferRegion(0, (range(4), 2)).overlaps(BufferRegion(0, (3,)))
    assert not BufferRegion(0, (range(4), 2)).overlaps(BufferRegion(0, (3, range(2))))
    assert not BufferRegion(0, (range(0, 8, 2),)).overlaps(BufferRegion(0, (range(1, 8, 2),)))
    assert not BufferRegion(0).overlaps(BufferRegion(1))


def test_a_wait_lies_below_every_signal_that_it_uses():
    launch = launch_of([wait(0, 2)], [signal(0, 0)], [use("read", 0), use("read", 0), signal(0, 0), signal(0, 0)])
    found = analyse(launch)
    assert found.row_of[StepPlace(0, 0)] == 3
    assert found.deliveries == [((1, 0), (0, 0)), ((2, 2), (0, 0))]
    assert found.leftovers == {(0, 0): 1}
