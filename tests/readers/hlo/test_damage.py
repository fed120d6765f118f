"""Damaged HLO gets an error or a warning with its line, and never a list that is short in silence."""

import re
import warnings
from functools import cache

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardlens as sl
from tests.readers.hlo.modules import SUM, module, read, traffic


@cache
def compiled():
    """With a loop, a conditional, fusions, a product and four kinds of collective."""
    mesh = jax.make_mesh((2, 4), ("a", "b"), (AxisType.Auto,) * 2)

    @jax.shard_map(mesh=mesh, in_specs=P("a", "b"), out_specs=P("a", "b"), check_vma=False)
    def program(x):
        x = jax.lax.fori_loop(0, 3, lambda i, x: jnp.sin(jax.lax.psum(x @ x, "a")), x)
        x = jax.lax.cond(x[0, 0] > 0, lambda x: jax.lax.ppermute(x, "b", [(0, 1)]), jnp.cos, x)
        return jax.lax.psum_scatter(jax.lax.all_gather(x, "b") * 2, "b")

    return jax.jit(program).lower(jnp.zeros((8, 16))).compile().as_text()


def outcome(text):
    """The report if there is one, and everything that was said about the text."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            report = sl.read(text)
        except sl.ShardlensError as error:
            return None, str(error)
        str(report), report.to_dict()
    return report, " ".join(str(warning.message) for warning in said)


def test_the_sample_is_read_in_silence():
    assert [(kind, count) for kind, _, _, count in traffic(read(compiled()))] == [
        ("all-reduce", 3),
        ("collective-permute", 1),
        ("all-gather", 1),
        ("reduce-scatter", 1),
    ]


@settings(max_examples=150)
@given(st.data())
def test_a_truncated_module_is_never_taken_for_whole(data):
    text = compiled().rstrip()
    _, said = outcome(text[: data.draw(st.integers(text.index("\n"), len(text) - 1))])
    assert re.search(r"[Ll]ine \d", said)


def test_no_line_can_be_lost_with_a_collective_in_silence():
    lines, whole = compiled().split("\n"), traffic(read(compiled()))
    for lost in range(1, len(lines)):
        report, said = outcome("\n".join(lines[:lost] + lines[lost + 1 :]))
        assert re.search(r"[Ll]ine \d", said) or traffic(report) == whole, lines[lost]


@settings(max_examples=300)
@given(st.data())
def test_any_damage_raises_only_our_error(data):
    text, random = compiled(), data.draw(st.randoms(use_true_random=True))
    for _ in range(random.randint(1, 4)):
        at, other = random.randrange(len(text)), random.randrange(len(text))
        names = re.findall(r"%[\w.\-]+", text)
        text = random.choice(
            [
                text[:at] + text[at + random.randint(1, 200) :],
                text[:at] + random.choice([*'{}()[]",=%\n\\-?²', "9" * 5000, "/*", "ROOT ", "ENTRY "]) + text[at:],
                text[:at] + text[other : other + 300] + text[at:],
                text[:at] + re.sub(r"%[\w.\-]+", random.choice(names), text[at:], count=1),
                text[:at] + re.sub(r"\d+", random.choice(["0", "-1", "77", "9" * 19]), text[at:], count=1),
            ]
        )
    report, said = outcome(text)
    assert said or len(report.collectives) >= 4


@pytest.mark.parametrize(
    "filler", ["(", "{", "[", '"', "\\", "%x, ", "f32[", "/*", " ", "a=", "%y = \n", "%f (\n", "{{0,1},", "mesh['"]
)
@pytest.mark.parametrize("place", ["%c = ", "all-reduce(", "replica_groups="])
def test_long_runs_of_one_thing_end(filler, place):
    text = module(f"%c = f32[6,4] all-reduce(%x), {SUM}").replace(place, place + filler * (30_000 // len(filler)))
    report, said = outcome(text)
    assert said or len(report.collectives) == 1


def test_a_collective_of_an_unknown_kind_is_not_passed_over():
    with pytest.warns(UserWarning, match="Line 11 has groups of devices, but all-shuffle is no known collective"):
        sl.read(module(f"%c = f32[6,4] all-shuffle(%x), {SUM}"))


def test_instructions_that_feed_each_other_end():
    lines = "%a = f32[6,4] copy(%b)", "%b = f32[6,4] add(%a, %c)", f"%c = f32[6,4] all-reduce(%a), {SUM}"
    assert traffic(read(module(*lines))) == [("all-reduce", 96, 96, 1)]
