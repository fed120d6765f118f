"""An array that a loop, a cond or a shard_map hands on is gathered for the operation that needs it."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import shardlens as sl
from shardlens.model.report.sites import callers_of
from shardlens.model.source import Source
from tests.analysis.programs import LINE, code_of, on, shaped

COLUMNS = on(LINE, None, "x")
ARGUMENTS = shaped(LINE, (), dtype=jnp.int32), shaped(LINE, (16, 256), None, "x"), shaped(LINE, (256, 256), None, "x")
COMPILERS = [None, "h100:8"]


def layer(h, w):
    inside = h @ w
    return lax.with_sharding_constraint(jnp.tanh(inside), COLUMNS)


def repeated(h, w):
    return lax.scan(lambda h, _: (layer(h, w), None), h, length=3)[0]


SPECS = (jax.P(), COLUMNS.spec)
CARRIERS = {
    "scan": lambda n, h, w: (n, repeated(h, w)),
    "nested": lambda n, h, w: (n, lax.fori_loop(0, 2, lambda _, h: repeated(h, w), h)),
    "while": lambda n, h, w: lax.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, layer(c[1], w)), (0, h)),
    "cond": lambda n, h, w: lax.cond(n > 0, lambda: (n + 1, layer(h, w)), lambda: (n, h)),
    "barrier": lambda n, h, w: lax.optimization_barrier((n, layer(h, w))),
    "shard_map": lambda n, h, w: jax.shard_map(lambda n, h: (n + 1, h * 2), mesh=LINE, in_specs=SPECS, out_specs=SPECS)(
        n, layer(h, w)
    ),
}


def blamed(report):
    """The first word of the line, and the cause, of each array that is sent."""
    return [(code_of(operand).split()[0], operand.cause.kind) for c in report.collectives for operand in c.operands]


@pytest.mark.parametrize("target", COMPILERS)
@pytest.mark.parametrize("carrier", CARRIERS)
def test_the_matmuls_inside_and_after_are_blamed(carrier, target):
    def step(n, h, w):
        n, h = CARRIERS[carrier](n, h, w)
        after = h @ w
        return n, lax.with_sharding_constraint(after, COLUMNS)

    assert blamed(sl.inspect(step, *ARGUMENTS, target=target)) == [("inside", "matmul"), ("after", "matmul")]


@pytest.mark.parametrize("target", COMPILERS)
def test_two_results_of_a_loop_keep_their_own_users(target):
    def step(n, h, w):
        a, b = lax.fori_loop(0, n, lambda _, c: (jnp.sin(c[0]), jnp.cos(c[1])), (h, h * 2))
        multiplied = lax.with_sharding_constraint(a @ w, COLUMNS)
        whole = lax.with_sharding_constraint(b, on(LINE))
        return multiplied, whole

    assert sorted(blamed(sl.inspect(step, *ARGUMENTS, target=target))) == [
        ("multiplied", "matmul"),
        ("whole", "reshard"),
    ]


def test_a_loop_s_result_that_is_returned_whole_is_not_blamed_for_the_gather_inside():
    report = sl.inspect(jax.jit(repeated, out_shardings=on(LINE)), *ARGUMENTS[1:])
    assert blamed(report) == [("inside", "matmul"), ("return", "result")]


def test_a_scan_is_not_its_own_caller():
    def loss(h, w):
        return repeated(h, w).sum()

    report = sl.inspect(jax.grad(loss, 1), *ARGUMENTS[1:], target="h100:8")
    assert all(len(set(c.stack)) == len(c.stack) > 1 for c in report.collectives)
    on_the_scan = [work for work in report.cost().operations if work.source and "lax.scan" in code_of(work)]
    assert on_the_scan and not any(work.callers for work in on_the_scan)


def test_frames_that_a_dump_repeats_count_once():
    scan, first, second = (Source("m.py", line) for line in (7, 11, 12))
    stacks = [(scan, scan, first), (scan, first, scan, first), (scan, second)]
    assert callers_of(stacks) == [(first,), (first,), (second,)]
