"""Loops and calls multiply, branches are marked, and an unknown trip count stays unknown."""

import operator
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardlens as sl
from tests.readers.hlo.modules import SUM, computation, loop, module, only, read

NEXT = f"%next = f32[6,4] all-reduce(%v), {SUM}"
SUMS = computation("f", "%v = f32[6,4] parameter(0)", NEXT)
TESTS = {name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "NE", "EQ")}


def looped(**how):
    before, lines = loop("w", NEXT, **how)
    return module(*lines, before=before)


@settings(max_examples=150)
@given(st.integers(-9, 9), st.sampled_from(sorted(TESTS)), st.integers(-9, 9), st.integers(-4, 4))
def test_trips_follow_from_start_step_and_bound(start, test, bound, step):
    trips = next((n for n in range(50) if not TESTS[test](start + n * step, bound)), None)
    found = only(looped(start=start, test=test, bound=bound, step=step)).count
    assert found == trips


@pytest.mark.parametrize(
    "config", ['{"known_trip_count":{"n":"7"}}', '"{\\"known_trip_count\\":{\\"n\\":\\"7\\"}}"'], ids=["json", "quoted"]
)
def test_a_stated_count_is_believed(config):
    assert only(looped(stated=f", backend_config={config}")).count == 7


@pytest.mark.parametrize(
    "text",
    [
        looped().replace("%start = s32[] constant(0)", "%start = s32[] parameter(1)"),
        looped().replace("add(%i, %step)", "multiply(%i, %step)"),
        looped(counter="s8", bound="127", step="2"),
    ],
    ids=["start is an argument", "no fixed step", "counter wraps round"],
)
def test_unknown_trips(text):
    report = read(text)
    assert (report.collectives[0].count, report.sent_bytes) == (None, None)


def test_a_condition_runs_once_more_than_its_body():
    in_test = f"%v = f32[6,4] get-tuple-element(%s), index=1\n  {NEXT}\n  %n = "
    assert [c.count for c in read(looped().replace("%n = ", in_test)).collectives] == [6, 5]


def test_nested_loops_multiply():
    inner, inner_lines = loop("inner", NEXT, bound="3")
    body = [line.replace("%x", "%v") for line in inner_lines]
    outer, lines = loop("outer", *body, "%next = f32[6,4] get-tuple-element(%inner), index=1", start="1")
    collective = only(module(*lines, before=[*inner, *outer]))
    assert (collective.count, [each.trips for each in collective.loops]) == (12, [4, 3])


@pytest.mark.parametrize(
    "call",
    [
        "call(%x), to_apply=%f",
        "fusion(%x), kind=kLoop, calls=%f",
        'custom-call(%x), custom_call_target="t", called_computations={%f}',
    ],
)
def test_each_call_counts(call):
    report = read(module(f"%a = f32[6,4] {call}", f"%b = f32[6,4] {call}", before=[SUMS]))
    assert [c.count for c in report.collectives] == [1, 1]


def test_what_is_never_called_never_runs():
    assert read(module("%a = f32[6,4] copy(%x)", before=[SUMS])).collectives == ()


@pytest.mark.parametrize(
    ("branches", "number"),
    [("branch_computations={%f, %g}", 0), ("true_computation=%f, false_computation=%g", 1)],
)
def test_a_branch_is_marked(branches, number):
    idle = computation("g", "%v = f32[6,4] parameter(0)")
    text = module("%k = pred[] parameter(1)", f"%c = f32[6,4] conditional(%k, %x, %x), {branches}", before=[SUMS, idle])
    assert only(text).branch == f"branch {number} of c"


def chain(depth, calls):
    names = ["f", *(f"f{level}" for level in range(depth))]
    before = [
        computation(
            name, "%v = f32[6,4] parameter(0)", *(f"%c{i} = f32[6,4] call(%v), to_apply=%{inner}" for i in calls)
        )
        for inner, name in pairwise(names)
    ]
    return module(f"%c = f32[6,4] call(%x), to_apply=%{names[-1]}", before=[SUMS, *before])


def test_deep_calls_within_the_limit():
    assert only(chain(95, range(1))).count == 1


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (chain(2000, range(1)), "nest more than 100 deep"),
        (chain(60, range(2)), "more than 100,000 times"),
        (chain(3, range(1)).replace("to_apply=%f\n", "to_apply=%f2\n"), "calls itself"),
    ],
    ids=["deep", "wide", "circular"],
)
def test_calls_past_the_limits_are_refused(text, says):
    with pytest.raises(sl.ShardlensError, match=says):
        sl.read(text)
