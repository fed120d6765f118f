"""The notations for groups of devices, and what their ids stand for."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardlens as sl
from tests.readers.hlo.modules import module, only, read

GLOBAL = "channel_id=1, use_global_device_ids=true"
EVERY = ((0, 1, 2, 3, 4, 5, 6, 7),)
FOUR_APART = ((0, 4), (1, 5), (2, 6), (3, 7))


def summed(groups, devices=8):
    line = f"%c = f32[6,4] all-reduce(%x), replica_groups={groups}, {GLOBAL}, to_apply=%add"
    return module(line, header=f"num_partitions={devices}")


@pytest.mark.parametrize(
    ("written", "groups"),
    [
        ("{{7,0,2},{3,1,4,5,6}}", ((7, 0, 2), (3, 1, 4, 5, 6))),
        ("{}", EVERY),
        ("[1,8]<=[8]", EVERY),
        ("[4,2]<=[2,4]T(1,0)", FOUR_APART),
        ("mesh['a'=2,'b'=4] {'a'}", FOUR_APART),
        ("mesh[a=2,b=4] {a}", FOUR_APART),
        ("mesh['a'=2,'b'=4] {'b','a'}", ((0, 4, 1, 5, 2, 6, 3, 7),)),
        ("mesh['a'=8] {'a':(1)2}", FOUR_APART),
        ("mesh['a'=8] {'a':(2)2}", ((0, 2), (1, 3), (4, 6), (5, 7))),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'b'}", FOUR_APART),
        ("mesh['a'=2,'b'=4], device_ids=(7,6,5,4,3,2,1,0) {'b'}", ((7, 6, 5, 4), (3, 2, 1, 0))),
        ("maximal_mesh[device_id=3] {}", ((3,),)),
    ],
)
def test_notations(written, groups):
    assert only(summed(written)).groups == groups


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_the_short_forms_agree_with_numpy(sizes, data):
    order = data.draw(st.permutations(range(len(sizes))))
    spanned = order[data.draw(st.integers(0, len(sizes) - 1)) :]
    order = [*sorted(set(order) - set(spanned)), *spanned]
    devices, size = math.prod(sizes), math.prod(sizes[d] for d in spanned)
    expected = tuple(map(tuple, np.arange(devices).reshape(sizes).transpose(order).reshape(-1, size).tolist()))
    iota = f"[{devices // size},{size}]<={sizes}T({','.join(map(str, order))})"
    axes, over = ",".join(f"'m{d}'={n}" for d, n in enumerate(sizes)), ",".join(f"'m{d}'" for d in spanned)
    named = only(summed(f"mesh[{axes}] {{{over}}}", devices))
    assert only(summed(iota, devices)).groups == named.groups == expected
    assert named.axes == tuple(f"m{d}" for d in sorted(spanned) if sizes[d] > 1)


@pytest.mark.parametrize(
    ("operation", "groups"),
    [
        ("all-reduce(%x), replica_groups={{0,1}}", {(0, 3), (1, 4), (2, 5)}),
        ("all-reduce(%x)", {(0, 3), (1, 4), (2, 5)}),
        ("all-reduce(%x), channel_id=1, replica_groups={{0},{1}}", {(0, 1, 2), (3, 4, 5)}),
        (f"all-reduce(%x), {GLOBAL}, replica_groups={{{{0,5}}}}", {(0, 5)}),
        ("all-to-all(%x), channel_id=1, replica_groups={{2,1,0}}", {(2, 1, 0), (5, 4, 3)}),
        ("collective-permute(%x), channel_id=1, source_target_pairs={{0,2}}", {(0, 2), (3, 5)}),
        ("collective-permute(%x), source_target_pairs={}", set()),
    ],
)
def test_ids_are_replicas_partitions_or_devices(operation, groups):
    assert set(only(module(f"%c = f32[6,4] {operation}", header="replica_count=2, num_partitions=3")).groups) == groups


def test_all_devices_of_a_fragment_are_unknown():
    collective = only(f"%c = f32[4] all-reduce(%x), replica_groups={{}}, {GLOBAL}")
    assert (collective.groups, collective.sent_bytes) == (None, None)


def test_axis_names_that_the_compiler_made_up_are_not_shown():
    text = summed("mesh['axis_0'=2,'axis_1'=4] {'axis_0'}")
    assert only(text).axes is None
    assert read(text, mesh="dp=2,tp=4").collectives[0].axes == ("dp",)


@pytest.mark.parametrize(
    ("written", "says"),
    [
        ("{{0,8}}", "name id 8"),
        ("{{0,1},{1,2}}", "one device twice"),
        ("[3,2]<=[8]", "cannot be cut"),
        ("[4,2]<=[2,4]T(1,1)", "no order"),
        ("mesh['a'=8] {'b'}", "no axis 'b'"),
        ("mesh['a'=8] {'a':(3)2}", "no part of the axis"),
        ("mesh['a'=8] {'a','a':(2)2}", "overlap"),
        ("torus<8>", "no known form"),
    ],
)
def test_groups_that_make_no_sense_are_unknown_with_a_warning(written, says):
    with pytest.warns(UserWarning, match=f"all-reduce on line 11 cannot be understood: .*{says}"):
        (collective,) = sl.read(summed(written)).collectives
    assert collective.groups is None


@pytest.mark.parametrize("text", [summed("[1,4000000000]<=[4000000000]"), summed("{}", devices=65_537)])
def test_too_many_devices_are_refused(text):
    with pytest.raises(sl.ShardlensError, match="more than 65,536 devices"):
        sl.read(text)
