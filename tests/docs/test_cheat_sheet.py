"""The cheat sheet's tables say what JAX and its compiler do."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardlens as sl
from tools.lessons import ROOT

LINE = jax.make_mesh((4,), ("i",), devices=jax.devices()[:4])
STATES = {
    "replicated": P(),
    "reduced": P(reduced={"i"}),
    "rows": P("i"),
    "columns": P(None, "i"),
    "unreduced": P(unreduced={"i"}),
}
CALLS = {
    "all_gather": lambda x: jax.lax.all_gather(x, "i", tiled=True),
    "psum_scatter": lambda x: jax.lax.psum_scatter(x, "i", tiled=True),
    "psum": lambda x: jax.lax.psum(x, "i"),
    "pcast": lambda x: jax.lax.pcast(x, "i", to="varying"),
    "all_to_all": lambda x: jax.lax.all_to_all(x, "i", 1, 0, tiled=True),
    "ppermute": lambda x: jax.lax.ppermute(x, "i", [(0, 1), (1, 2), (2, 3), (3, 0)]),
}


def table(title):
    section = (ROOT / "docs/cheat-sheet.md").read_text("utf-8").partition(f"## {title}\n")[2].partition("\n## ")[0]
    header, _, *rows = [
        [cell.strip(" `*¹") for cell in line.split("|")[1:-1]] for line in section.splitlines() if line.startswith("|")
    ]
    return header, rows


def matrix(spec, mesh=LINE, shape=(16, 16)):
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, spec))


def kinds(report):
    return "+".join(collective.kind for collective in report.collectives)


@pytest.mark.parametrize("row", table("Placing an array")[1], ids=lambda row: row[0])
def test_placements(row):
    spec, type_, shard, _ = row
    array = matrix(eval(spec), jax.make_mesh((4, 2), ("dp", "tp")), (8, 16))
    assert (str(jax.typeof(array)), str(array.sharding.shard_shape(array.shape))) == (type_, shard)


@pytest.mark.parametrize("row", table("Collectives")[1], ids=lambda row: row[0])
def test_collectives(row):
    name, kind, _, sends, transpose = row
    given, result = (P() if name == invariant else P("i") for invariant in ("pcast", "psum"))
    function = jax.shard_map(CALLS[name], in_specs=given, out_specs=result)
    with jax.set_mesh(LINE):
        forward = sl.inspect(function, matrix(given))
        cotangent = matrix(result, shape=jax.eval_shape(function, matrix(given)).shape)
        backward = sl.inspect(lambda x, dy: jax.vjp(function, x)[1](dy), matrix(given), cotangent)
    sizes = {"n": 4, "B": 256, "V": 1024 if name == "all_gather" else 256}
    assert (kinds(forward) or "none") == kind
    assert forward.sent_bytes == eval(sends.replace("×", "*").replace("−", "-"), sizes)
    assert (kinds(backward) or "none") == {row[0]: row[1] for row in table("Collectives")[1]}[transpose]


def test_reshards():
    header, rows = table("Reshards")

    def price(source, to):
        with jax.set_mesh(LINE):
            return kinds(sl.inspect(lambda x: jax.reshard(x, STATES[to]), matrix(STATES[source]))) or "free"

    assert rows == [[source, *(price(source, to) for to in header[1:])] for source in STATES]
