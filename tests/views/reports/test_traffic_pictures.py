"""Pictures of a collective, of a program's timeline, and of its traffic by line."""

import random
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

from shardlens.model.mesh import Mesh
from shardlens.model.report.program import Collective, EnclosingLoop, Finding, Operand, ProgramSummary
from shardlens.model.report.sites import Sites, items
from shardlens.model.source import Source
from shardlens.views.drawing import palette
from shardlens.views.drawing.canvas import Shape
from shardlens.views.reports.collective_picture import draw_collective, exchange
from shardlens.views.reports.source_lines import draw_source_lines
from shardlens.views.reports.timeline import draw_timeline, steps
from tests.facts import assert_facts

MESH = Mesh(("dp", "tp"), (2, 4))
KINDS = ["all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute", "collective-broadcast"]


def collective(kind="all-reduce", axes=("dp",), size=1024, line=1, mesh=MESH, **fields):
    groups = mesh.groups_over(axes)
    if kind in ("collective-permute", "send"):
        groups = tuple((group[i - 1], group[i]) for group in groups for i in range(len(group)))
    known = {"axes": axes, "mesh": mesh, "source": Source("/home/me/model.py", line), "backward": False}
    return Collective(kind, groups, size, size, **(known | fields))


def program(*collectives):
    return ProgramSummary("step", "hlo", collectives, meshes=(MESH,))


def labels(picture):
    return [label.text for label in picture.labels]


@st.composite
def collectives(draw):
    sizes = draw(st.sampled_from([(2,), (3,), (8,), (64,), (2, 4), (4, 8), (2, 2, 2), (1, 8), (32, 32), (4, 16, 16)]))
    mesh = Mesh(("data_parallel_replicas", "fsdp", "tp")[-len(sizes) :], sizes)
    axes = tuple(draw(st.lists(st.sampled_from(mesh.axes), min_size=1, unique=True)))
    made = collective(
        draw(st.sampled_from([*KINDS, "send", "ragged-all-to-all"])),
        axes,
        draw(st.sampled_from([None, 0, 4, 123456789012])),
        draw(st.integers(1, 40)),
        mesh,
        count=draw(st.sampled_from([None, 0, 1, 12, 10**6])),
        backward=draw(st.sampled_from([None, False, True])),
        loops=tuple(draw(st.lists(st.sampled_from([EnclosingLoop("a", 3), EnclosingLoop("b", None)]), max_size=3))),
        branch=draw(st.sampled_from([None, "branch 1"])),
        operands=(Operand("bfloat16[128,4096,32,128]", 8),) * draw(st.integers(0, 2)),
    )
    return replace(made, **dict.fromkeys(draw(st.sampled_from([(), (), ("mesh", "axes"), ("groups",), ("source",)]))))


@pytest.mark.parametrize(
    ("kind", "run"),
    [
        ("all-gather", lambda x: jax.lax.all_gather(x, "i", tiled=True)),
        ("all-reduce", lambda x: jax.lax.psum(x, "i")),
        ("reduce-scatter", lambda x: jax.lax.psum_scatter(x, "i", tiled=True)),
        ("all-to-all", lambda x: jax.lax.all_to_all(x, "i", 0, 0, tiled=True)),
    ],
)
def test_before_and_after_are_what_jax_computes(kind, run):
    before, after = zip(*(exchange(kind, [7, 2, 5, 0], member) for member in range(4)), strict=True)
    values = {piece.name: 2**i for i, piece in enumerate(piece for held in before for piece in held)}
    with jax.set_mesh(jax.make_mesh((4,), ("i",), devices=jax.devices()[:4])):
        x = jax.device_put(np.int32(list(values.values())), P("i"))
        result = jax.jit(jax.shard_map(run, out_specs=P("i")))(x)
    drawn = [sum(values[term] for term in piece.name.split("+")) for held in after for piece in held]
    assert drawn == result.tolist()


def test_groups_are_drawn_with_device_ids():
    picture = draw_collective(collective("all-gather", ("a",), mesh=Mesh(("a", "b"), (2, 2), (0, 1, 3, 2))))
    assert picture.text.splitlines()[3:] == [
        "Group A",
        "  device 0  x0  ->  x0 x3",
        "  device 3  x3  ->  x0 x3",
        "Group B",
        "  device 1  x1  ->  x1 x2",
        "  device 2  x2  ->  x1 x2",
    ]


def test_a_permute_leaves_zeros_where_nothing_arrives():
    picture = draw_collective(Collective("collective-permute", ((0, 1), (1, 2)), 4, 4))
    assert [line.split()[-1] for line in picture.text.splitlines()[3:]] == ["zeros", "x0", "x1"]


def test_unknown_groups_are_said_to_be_unknown():
    picture = draw_collective(replace(collective(), groups=None))
    assert "groups are unknown" in picture.text
    assert "0" not in labels(picture)


@given(collectives())
def test_any_collective_is_readable(one):
    assert draw_collective(one).faults() == []


@given(st.lists(collectives(), max_size=8))
def test_any_program_is_readable(several):
    findings = [Finding("gather-then-slice", "", one) for one in several[:1]]
    assert draw_timeline(program(*several), findings).faults() == []
    code = [" " * (n % 5 * 20) + "y = x @ w  # <$&> " * n for n in range(30)]
    assert draw_source_lines(program(*several), {"/home/me/model.py": code}).faults() == []


def test_timeline_brackets_loops_and_names_passes():
    outer, inner = EnclosingLoop("while.1", 4), EnclosingLoop("while.2", None)
    picture = draw_timeline(
        program(
            collective(loops=(outer,), count=4),
            collective(loops=(outer, inner), count=None),
            collective(size=2048, backward=True, branch="branch 0"),
        )
    )
    summary, *table = picture.text.splitlines()
    assert_facts(summary, "3 collectives", "Each device", "6 KiB", "unknown", "1")
    assert table == [
        "            loop of 4 iterations",
        "  forward   | all-reduce over dp      4 KiB = 4 × 1 KiB",
        "            | loop of unknown length",
        "  forward   | | all-reduce over dp    1 KiB × unknown",
        "  backward  all-reduce over dp        2 KiB if taken",
    ]


def test_bars_are_in_proportion_to_bytes():
    picture = draw_timeline(program(collective(size=100, count=3), collective(size=1200)))
    bars = [m.points for m in picture.canvas.marks if isinstance(m, Shape) and m.fill == palette.FORWARD]
    short, long = (points[1][0] - points[0][0] for points in bars[:2])
    assert long / short == pytest.approx(4)


def test_unrolled_layers_fold_into_one():
    layer = [collective("all-gather", line=3), collective(line=4), collective(line=4)]
    picture = draw_timeline(program(*layer * 166, collective(backward=True), collective(size=8, backward=True)))
    assert picture.text.splitlines()[1:3] == [
        "            written out 166 times",
        "  forward   | all-gather over dp   83 KiB = 166 × 512 B",
    ]
    assert len(picture.text.splitlines()) == 7


@pytest.mark.parametrize("variety", [1, 3, 1000])
def test_500_collectives_are_grouped_and_none_is_lost(variety):
    rng = random.Random(variety)
    loops = [(), (EnclosingLoop("a", 2),), (EnclosingLoop("a", 2), EnclosingLoop("b", 3))]
    many = [
        collective(rng.choice(KINDS[:variety]), size=rng.randrange(variety) + 8, loops=rng.choice(loops[:variety]))
        for _ in range(500)
    ]
    found, _ = steps(many, 32)
    assert sorted(number for step in found for number in step.numbers) == list(range(500))
    assert sum(step.sent_bytes for step in found) == sum(one.total_sent_bytes for one in many)
    picture = draw_timeline(program(*many))
    assert picture.faults() == []
    assert picture.height < 1200


def test_a_merged_collective_is_shared_among_its_lines():
    first, second = Source("f.py", 1), Source("f.py", 2)
    operands = (Operand("", 1, first, False), Operand("", 2, second, True), Operand("", 4))
    merged = [collective(axes=("tp",), size=7, count=5, operands=operands)]
    shares = {item.site.source: (item.direction, item.sent_bytes) for item in items(merged, Sites(merged, fold=True))}
    assert shares == {first: ("forward", 7), second: ("backward", 14), None: ("unknown", 29)}


def test_traffic_stands_beside_its_line():
    code = ["def f(x):", "    y = x @ w", "    return y  # <$&>"]
    picture = draw_source_lines(program(collective(line=2), collective(line=2)), {"/home/me/model.py": code})
    heights = {label.text: label.box.centre[1] for label in picture.labels}
    assert heights["    y = x @ w"] == heights["2 KiB"] != heights[code[2]]
    assert picture.text.splitlines()[1:] == [
        "model.py",
        "    2  y = x @ w",
        "         2 KiB  all-reduce over dp  forward",
    ]


def test_plain_text_holds_no_name_that_changes_between_runs():
    one = collective(
        source=Source("/tmp/ipykernel_77/88.py", 1), name="all-reduce.99", loops=(EnclosingLoop("while.99", 2),)
    )
    for picture in (draw_collective(one), draw_timeline(program(one)), draw_source_lines(program(one), {})):
        assert not any(name in picture.text for name in ("77", "88", "99"))


def test_a_program_that_is_not_partitioned_says_so():
    early = replace(program(), partitioned=False)
    assert "may add collectives" in draw_timeline(early).text
    assert "may add collectives" in draw_source_lines(early, {}).text


def test_lines_of_different_cells_are_told_apart():
    files = {"<cell-0>": ["def layer(x):", "    return x"], "<cell-1>": ["def loss(x):", "    return x"]}
    both = [collective(kind, source=Source(file, 2)) for kind, file in zip(KINDS, files, strict=False)]
    assert {"line 2, in layer", "line 2, in loss"} <= set(labels(draw_timeline(program(*both), files=files)))
    assert "line 2" in labels(draw_timeline(program(both[0]), files=files))
