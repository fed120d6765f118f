"""A report reads back from its JSON, however it was saved. Damage gets an error that names it."""

import copy
import gzip
import json
import pprint
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardlens as sl
from tests.facts import assert_facts, facts
from tests.readers.sample_modules import HLO, MLIR

RELEASED = Path(__file__).with_name("report-0.1.0.json")
"""As the first release wrote it."""
OLD = json.loads(RELEASED.read_text("utf-8"))


@pytest.fixture(scope="module")
def report():
    mesh = jax.make_mesh((4, 2), ("rows", "columns"), axis_types=(AxisType.Auto,) * 2)

    def step(x):
        with jax.named_scope("rank"):
            return jnp.sort(x.sum(1)) * 2, x + 1

    return sl.inspect(step, jax.ShapeDtypeStruct((4096, 64), "float32", sharding=NamedSharding(mesh, P(*mesh.shape))))


WAYS = {
    "dict": lambda data: data,
    "text": json.dumps,
    "sorted": lambda data: json.dumps(data, indent=2, sort_keys=True),
    "PowerShell": lambda data: json.dumps(data, indent=2).replace("\n", "\r\n").encode("utf-16"),
    "with a byte-order mark": lambda data: json.dumps(data).encode("utf-8-sig"),
    "gzipped": lambda data: gzip.compress(json.dumps(data).encode()),
    "among other output": lambda data: f"Running on 8 CPU devices.\n{{'loss': 2}}\n{json.dumps(data)}\nDone {{ok}}\n",
    "fenced": lambda data: f"```json\n{json.dumps(data, indent=1)}\n```",
    "dumped twice": lambda data: json.dumps(json.dumps(data, indent=1)),
    "printed": str,
    "pretty-printed": pprint.pformat,
}


@pytest.mark.parametrize("way", WAYS)
def test_it_reads_back_whole(report, way):
    saved = sl.read(WAYS[way](report.to_dict()))
    assert saved.to_dict() == report.to_dict()
    assert report.findings and saved.findings == report.findings
    assert (saved.collectives, saved.mesh, saved.notes) == (report.collectives, report.mesh, report.notes)
    assert (saved.memory.total, saved.memory.peak) == (report.memory.total, report.memory.peak)
    assert (set(saved.values), len(saved.values), saved.advice) == (
        set(report.values),
        len(report.values),
        report.advice,
    )
    assert sl.read(WAYS[way](OLD)).to_dict() == OLD


def shown(report):
    things = [report, report.table(), report.memory, report.values, report.advice, sl.compare(report, report)]
    return "\n".join(map(str, things)) + report._repr_html_()


def test_it_is_shown_and_quotes_no_local_file(report):
    saved = sl.read(report.to_dict())
    assert "x.sum(1)" in shown(report)
    assert "x.sum(1)" not in shown(saved) + saved.by_line().text + sl.show(saved).text
    assert sl.show(saved.collectives[0]).text == sl.show(report.collectives[0]).text
    assert saved.cost("v5e:2x4").communication == report.cost("v5e:2x4").communication
    for impossible in (saved.run, lambda: saved.stages["optimized"], lambda: sl.inspect(RELEASED)):
        with pytest.raises(sl.ShardlensError, match="saved report"):
            impossible()


def test_a_report_of_the_first_release():
    saved = sl.read(str(RELEASED))
    assert (saved.sent_bytes, saved.memory.total) == (OLD["sent_bytes"], OLD["memory"]["total"])
    assert saved.values is None and not saved.advice.known and not saved.incomplete
    assert_facts(shown(saved), "dp=4, tp=2", "train.py")
    assert sl.read(OLD | {"mesh": {"tp": 2, "dp": 4}}).mesh == saved.mesh
    assert sl.read(OLD | {"notes": ["The report may be incomplete; read the text as XLA wrote it."]}).incomplete
    assert sl.read(OLD | {"later": [1]}).to_dict()["later"] == [1]


@pytest.mark.parametrize("approximate", [False, True])
def test_its_picture_still_says_whether_it_is_approximate(report, approximate):
    picture = sl.read(report.to_dict() | {"approximate": approximate}).timeline()
    assert any("(approximate)" in label.text for label in picture.labels) == approximate


def test_a_mesh_names_the_axes_of_a_saved_report():
    named = sl.read(sl.read(HLO).to_dict(), mesh="a=2,b=2")
    assert [c.axes for c in named.collectives] == [c.axes for c in sl.read(named.to_dict()).collectives]
    assert [c.axes for c in named.collectives] == [("b",), ("a",)]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('{"format": 2, "traffic": []}', ("format 2", "newer", "upgrade")),
        (json.dumps(OLD)[:900], ("damaged", "cut short", "Save it again")),
        (str(OLD)[:900], ("damaged", "cut short")),
        ('{"format": 1, "collectives": ' + "[" * 100_000, ("damaged", "too deep")),
        (json.dumps(OLD | {"collectives": [{"kind": "all-reduce"}]}), ("collectives[0].groups", "missing")),
        (json.dumps(OLD | {"devices": "8"}), ("devices", "'8'", "whole number")),
        (json.dumps(OLD) + "\n" + json.dumps(OLD), ("more than one report",)),
    ],
    ids=range(7),
)
def test_damage_is_named(text, says):
    with pytest.raises(sl.ShardlensError, match=facts(*says)):
        sl.read(text)


def test_a_total_that_was_edited_is_not_believed():
    with pytest.warns(sl.ShardlensWarning, match="add up"):
        assert sl.read(OLD | {"sent_bytes": 1}).sent_bytes == OLD["sent_bytes"]


def places(data, path=()):
    children = data.items() if isinstance(data, dict) else enumerate(data[:1]) if isinstance(data, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from places(child, (*path, key))


def test_no_wrong_field_gives_a_traceback(report):
    good = report.to_dict()
    good["values"], refused = good["values"][:1], 0
    for *path, last in places(good):
        for wrong in (None, -1, 0, 10**400, "", [], {}):
            data = holder = copy.deepcopy(good)
            for key in path:
                holder = holder[key]
            holder[last] = wrong
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", sl.ShardlensWarning)
                try:
                    shown(sl.read(data))
                except sl.ShardlensError:
                    refused += 1
    assert refused > 300


@pytest.mark.parametrize("text", [HLO, MLIR], ids=["hlo", "mlir"])
def test_json_that_only_holds_compiler_text_is_read_as_that(text):
    holder = json.dumps({"format": 1, "collectives": 2, "text": text}, indent=1)
    assert [c.kind for c in sl.read(holder).collectives] == [c.kind for c in sl.read(text).collectives] != []
