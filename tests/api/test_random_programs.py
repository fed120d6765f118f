"""For random meshes and shard_map programs, whose traffic is known by construction, the report agrees."""

import math
from collections import Counter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardlens as sl

BLOCK = (24, 4)
BYTES = 4 * math.prod(BLOCK)
SHAPES = [(2,), (3,), (8,), (2, 2), (2, 3), (4, 2), (2, 4), (2, 2, 2)]
KINDS = ["all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute"]


class Step(NamedTuple):
    kind: str
    axes: tuple[str, ...]


class Loop(NamedTuple):
    style: str
    counter: range
    body: list


def counter(start, trips, stride):
    """It ends exactly on its bound: JAX 0.10.2 drops a trip from some loops whose last step overshoots."""
    return range(start, start + trips * stride, stride)


@st.composite
def programs(draw, kinds=KINDS):
    shape = draw(st.sampled_from(SHAPES))
    names = tuple(draw(st.permutations(["data", "model", "stage"]))[: len(shape)])
    devices = np.array(draw(st.permutations(jax.devices()))[: math.prod(shape)]).reshape(shape)
    axes = st.lists(st.sampled_from(names), min_size=1, unique=True).map(tuple)
    steps = st.builds(Step, st.sampled_from(kinds), axes)
    counters = st.builds(counter, st.integers(-2, 4), st.integers(1, 4), st.integers(1, 4))

    def loops(inner):
        return st.builds(
            Loop, st.sampled_from(["scan", "fori", "while"]), counters, st.lists(inner, min_size=1, max_size=2)
        )

    return Mesh(devices, names), draw(st.lists(steps | loops(steps | loops(steps)), min_size=1, max_size=3))


def send(step, x):
    """Every step needs the one before, so that the compiler can neither merge nor move it."""
    n = lax.axis_size(step.axes)
    match step.kind:
        case "all-reduce":
            return lax.psum(x, step.axes)
        case "all-gather":
            return jnp.sin(lax.all_gather(x, step.axes)).prod(0)
        case "reduce-scatter":
            return jnp.tile(lax.psum_scatter(x, step.axes, tiled=True), (n, 1))
        case "all-to-all":
            return lax.all_to_all(x, step.axes, 0, 0, tiled=True)
    in_order = tuple(axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in step.axes)
    return lax.ppermute(x, in_order, [(i, (i + 1) % n) for i in range(n)])


def run(items, x):
    for item in items:
        x = jnp.sin(x * send(item, x)) if isinstance(item, Step) else repeat(item, x)
    return x


def repeat(loop, x):
    start, stop, stride, trips = loop.counter.start, loop.counter.stop, loop.counter.step, len(loop.counter)
    if loop.style == "scan":
        return lax.scan(lambda x, _: (run(loop.body, x), None), x, length=trips)[0]
    if loop.style == "fori":
        return lax.fori_loop(start, start + trips, lambda _, x: run(loop.body, x), x)
    return lax.while_loop(lambda s: s[0] < stop, lambda s: (s[0] + stride, run(loop.body, s[1])), (start, x))[1]


def expected(items, mesh):
    """How often each (kind, axes, result bytes, sent bytes) runs."""
    runs = Counter()
    for item in items:
        if isinstance(item, Loop):
            runs.update({key: n * len(item.counter) for key, n in expected(item.body, mesh).items()})
            continue
        n = math.prod(mesh.shape[axis] for axis in item.axes)
        share = BYTES // n * (n - 1)
        sizes = (BYTES, 2 * share), (BYTES * n, share * n), (BYTES // n, share), (BYTES, share), (BYTES, BYTES)
        runs[item.kind, tuple(a for a in mesh.axis_names if a in item.axes), *sizes[KINDS.index(item.kind)]] += 1
    return runs


def reported(report):
    runs = Counter()
    for c in report.collectives:
        runs[c.kind, c.axes, c.result_bytes, c.sent_bytes] += c.count
    return runs


def call(mesh, items):
    spec = P(mesh.axis_names)
    fn = jax.shard_map(lambda x: run(items, x), mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return fn, jax.ShapeDtypeStruct((BLOCK[0] * mesh.size, BLOCK[1]), jnp.float32, sharding=NamedSharding(mesh, spec))


@settings(max_examples=20)
@given(programs())
def test_the_report_agrees_at_every_stage(program):
    mesh, items = program
    report = sl.inspect(*call(*program))
    assert reported(report) == expected(items, mesh)
    assert all(c.source.file == __file__ and c.reason and c.backward is False for c in report.collectives)
    assert report.findings == ()
    for stage in ("stablehlo", "optimized"):
        assert reported(sl.read(report.stages[stage], mesh=mesh)) == expected(items, mesh)


@pytest.mark.tpu
@settings(max_examples=8)
@given(programs(kinds=["all-reduce", "collective-permute"]).filter(lambda program: program[0].size in (4, 8)))
def test_the_tpu_compilers_loops_are_counted(program):
    """That compiler swaps the other kinds, at this size, for all-reduces."""
    mesh, items = program
    assert reported(sl.inspect(*call(*program), target=f"v5e:2x{mesh.size // 2}")) == expected(items, mesh)
