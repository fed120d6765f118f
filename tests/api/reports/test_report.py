"""A report's tables and JSON, `sl.compare` and `sl.assert_traffic`."""

import json

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardlens as sl
from tests.facts import assert_facts, facts

MESH = jax.make_mesh((4, 2), ("dp", "tp"))


def manual(body, mesh=MESH):
    spec = P(mesh.axis_names)
    x = jax.device_put(np.ones((64, 8), np.float32), NamedSharding(mesh, spec))
    return sl.inspect(jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False), x)


@pytest.fixture(scope="module")
def looped():
    """Three all-reduces of 256 B over dp, then an all-gather of 512 B over tp."""

    def body(x):
        x = jax.lax.fori_loop(0, 3, lambda _, x: jax.lax.psum(x * x, "dp"), x)
        return jax.lax.all_gather(x, "tp", tiled=True)

    return manual(body)


@pytest.fixture(scope="module")
def unbounded():
    return manual(lambda x: jax.lax.while_loop(lambda x: x.sum() < 1e6, lambda x: jax.lax.psum(x, "dp"), x))


def test_the_table_as_text_and_html(looped):
    for shown in (str(looped), looped._repr_html_()):
        assert_facts(shown, "dp=4, tp=2", "XLA for CPU")
        assert_facts(shown, "2 collectives", "Each device", "1.38 KiB", "per call")
        assert "{0,2,4,6} {1,3,5,7}" in shown
        assert "return jax.lax.all_gather(x, " in shown
    assert "<" not in str(looped)
    assert "<table" in looped._repr_html_()


def test_an_unknown_count_is_shown_as_unknown(unbounded):
    assert unbounded.sent_bytes is None
    assert_facts(unbounded, "Each device", "unknown amount")
    assert unbounded.cost("v5e:2x4").communication is None
    assert unbounded.to_dict()["collectives"][0]["count"] is None


def test_users_text_stays_text():
    def body(x):
        return jax.lax.psum(x, "<b>$a&$")

    body.__name__ = "<script>\x1b[2J"
    report = manual(body, jax.make_mesh((8,), ("<b>$a&$",)))
    assert report.collectives[0].axes == ("<b>$a&$",)
    for shown in (report, sl.compare(**{"<script>": report, "b": report}), report.cost("v5e:2x4")):
        assert "<b>$a&$" in str(shown) and "\x1b" not in str(shown)
        html = shown._repr_html_()
        assert "&lt;b&gt;<span>$</span>a&amp;" in html and "<script>" not in html


def test_json(looped):
    data = json.loads(json.dumps(looped.to_dict()))
    assert data == looped.to_dict()
    assert (data["format"], data["mesh"], data["sent_bytes"]) == (1, {"dp": 4, "tp": 2}, 3 * 384 + 256)
    assert [(c["kind"], c["axes"], c["count"]) for c in data["collectives"]] == [
        ("all-reduce", ["dp"], 3),
        ("all-gather", ["tp"], 1),
    ]


def test_reading_the_compiled_text_gives_the_same_traffic(looped):
    read = sl.read(looped.stages["optimized"], mesh="dp=4,tp=2")
    sl.assert_traffic(read, {"all-reduce@dp": 3, "all-gather@tp": 1})
    assert read.memory is None
    with pytest.raises(sl.ShardlensError, match="compiles nothing"):
        read.run()
    with pytest.raises(sl.ShardlensError, match=facts("4 devices", "program", "8")):
        sl.read(looped.stages["optimized"], mesh={"dp": 4})


@pytest.mark.parametrize("mesh", ["", "dp", "dp=0", "dp=4,dp=2", "dp=-8", "dp=four", "dp=99999,tp=99999", 8])
def test_a_bad_mesh_is_refused(looped, mesh):
    with pytest.raises(sl.ShardlensError, match=r"is no mesh|past the limit"):
        sl.read(looped.stages["optimized"], mesh=mesh)


def test_cost_needs_a_slice_that_fits(looped):
    assert_facts(looped.cost("v5e"), "Estimate", "v5e:2x4", "not a measurement")
    with pytest.raises(sl.ShardlensError, match=r'report\.cost\("v5e:2x4"\)'):
        looped.cost()
    with pytest.raises(sl.ShardlensError, match="has 16 chips"):
        looped.cost("v5e:4x4")


def test_compare_matches_groups_that_have_no_axis_names(looped):
    bare = sl.read("%s = f32[8] all-reduce(f32[8] %x), replica_groups={{0,2,4,6},{1,3,5,7}}, to_apply=%add")
    assert bare.collectives[0].axes is None
    rows = str(sl.compare(named=looped, bare=bare)).splitlines()
    assert [row.split("  ")[0] for row in rows if row.startswith("all-")] == [
        "all-gather over tp",
        "all-reduce over dp",
    ]


def test_only_a_slice_that_exists_is_suggested():
    six = jax.make_mesh((6,), ("x",), devices=jax.devices()[:6])
    with pytest.raises(sl.ShardlensError, match=facts("6 devices", "mesh of 8")):
        sl.inspect(lambda x: x, jax.device_put(np.ones(6), NamedSharding(six, P("x"))), target="v5e:2x4")


@pytest.mark.parametrize(
    ("rounds", "blocks", "who"),
    [
        ([[(0, 3), (3, 0)], [(1, 2), (2, 1)]], 1, "Each device"),
        ([[(0, 1), (1, 2), (2, 3)], [(1, 0), (2, 1), (3, 2)]], 2, "The busiest device"),
        ([[(0, 1), (2, 2)], [(2, 0)]], 1, "The busiest device"),
    ],
)
def test_a_device_that_a_permute_leaves_out_sends_nothing(rounds, blocks, who):
    report = manual(lambda x: sum(jax.lax.ppermute(x, "dp", pairs) for pairs in rounds))
    sent = blocks * report.collectives[0].operand_bytes
    assert report.sent_bytes == report.to_dict()["sent_bytes"] == sent
    for shown in (report, report.timeline()):
        assert_facts(next(line for line in str(shown).splitlines() if who in line), f"{sent} B", "per call")
    assert ("no device sends all" in str(report)) == (blocks < len(rounds))


def test_compare(looped):
    once = manual(lambda x: jax.lax.psum(x, "dp"))
    lines = [" ".join(line.split()) for line in str(sl.compare(before=looped, after=once)).splitlines()]
    assert "each device sends 1.38 KiB 384 B (0.273 × the first)" in lines
    assert str(sl.compare(looped, once, looped)).count("XLA for CPU") == 3
    with pytest.raises(sl.ShardlensError, match="two or more"):
        sl.compare(looped)
    with pytest.raises(sl.ShardlensError, match=facts("reports", "not str")):
        sl.compare(a=looped, b="text")


@pytest.mark.parametrize(
    ("expected", "max_bytes", "fault"),
    [
        ({"all-reduce@dp": 3, "all-gather@tp": 1}, 1408, None),
        ({"all-reduce": 3, "all-gather": 1, "all-to-all": 0}, None, None),
        ({"all-reduce@dp": 1, "all-gather": 1}, None, "all-reduce@dp: expected 1, found 3"),
        ({"all-reduce@tp": 3, "all-gather": 1}, None, "all-reduce@dp: expected 0, found 3"),
        ({}, None, "all-gather@tp: expected 0, found 1"),
        (None, 1407, "sends 1,408 B"),
    ],
)
def test_assert_traffic(looped, expected, max_bytes, fault):
    if fault is None:
        assert sl.assert_traffic(looped, expected, max_bytes=max_bytes) is None
    else:
        with pytest.raises(AssertionError, match=fault):
            sl.assert_traffic(looped, expected, max_bytes=max_bytes)


def test_assert_traffic_passes_nothing_that_it_cannot_know(unbounded):
    with pytest.raises(AssertionError, match="unknown amount"):
        sl.assert_traffic(unbounded, max_bytes=1e12)
    x = jax.device_put(np.ones(8), NamedSharding(MESH, P("dp")))
    with pytest.raises(AssertionError, match="not partitioned yet"):
        sl.assert_traffic(sl.read(jax.jit(lambda x: x.sum()).lower(x).as_text()), {})
    with pytest.raises(sl.ShardlensError, match="names no collective"):
        sl.assert_traffic(unbounded, {"allreduce": 1})


def test_each_call_of_a_shared_computation_has_a_collective_of_its_own():
    """Tables and findings tell equal collectives apart by identity."""
    report = sl.read("""HloModule m, num_partitions=2
    inner {
      a = f32[4] parameter(0)
      ROOT b = f32[8] all-gather(a), replica_groups={{0,1}}, dimensions={0}
    }
    outer {
      c = f32[4] parameter(0)
      ROOT d = f32[8] call(c), to_apply=inner
    }
    ENTRY main {
      x = f32[4] parameter(0)
      y = f32[8] call(x), to_apply=outer
      ROOT z = f32[8] call(x), to_apply=outer
    }""")
    first, second = report.collectives
    assert first == second and first is not second
