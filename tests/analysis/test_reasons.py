"""Each collective is put down to the right operation, line and pass."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardlens as sl
from tests.analysis.programs import EXPLICIT, GRID, LINE, code_of, on, per_shard, shaped
from tests.readers.hlo.modules import SUM, module, only

ROWS = shaped(LINE, (64, 16), "x")
COMPILERS = [None, pytest.param("v5e:2x4", marks=pytest.mark.tpu)]


def said(collective):
    return collective.reason.replace(f"line {collective.source.line}", "line N")


REASONS = {
    "The psum on line N sums over x.": (per_shard(lambda x: lax.psum(x, "x")), ROWS),
    "The pmean on line N averages over x.": (per_shard(lambda x: lax.pmean(x, "x")), ROWS),
    "The pmax on line N takes the maximum over x.": (per_shard(lambda x: lax.pmax(x, "x")), ROWS),
    "The all_gather on line N gathers the shards over x.": (per_shard(lambda x: lax.all_gather(x, "x")), ROWS),
    "The all_to_all on line N exchanges pieces over x.": (per_shard(lambda x: lax.all_to_all(x, "x", 0, 0)), ROWS),
    "The ppermute on line N passes blocks between devices over x.": (
        per_shard(lambda x: lax.ppermute(x, "x", [(0, 1)])),
        ROWS,
    ),
    "The product on line N contracts a dimension split over x, so each device holds a partial sum.": (
        lambda x: x.T @ x,
        ROWS,
    ),
    "The maximum on line N runs along a dimension split over x, so each device holds a partial maximum.": (
        lambda x: x.max(0),
        ROWS,
    ),
    "The product on line N needs all of an operand that is split over x, so it is gathered first.": (
        lambda x, w: x @ w,
        shaped(LINE, (512, 64), "x"),
        ROWS,
    ),
    "The sort on line N works along a dimension split over x, so the array is gathered first.": (
        lambda x: jnp.sort(x),
        shaped(LINE, (256,), "x"),
    ),
    "The roll on line N works along a dimension split over x, so elements must change devices.": (
        lambda x: jnp.roll(x, 1, 0),
        ROWS,
    ),
    "The indexing on line N reads along a dimension split over x, so each device finds only some entries.": (
        lambda x, rows: x[rows],
        ROWS,
        shaped(LINE, (4,), dtype=jnp.int32),
    ),
    "The indexed update on line N has its updates split over x, so each device holds a partial result.": (
        lambda x, ids: jax.ops.segment_sum(x, ids, 4),
        ROWS,
        shaped(LINE, (64,), "x", dtype=jnp.int32),
    ),
    "The sharding constraint on line N asks for another split over x, so pieces of the array change devices.": (
        lambda x: lax.with_sharding_constraint(x, on(LINE, None, "x")),
        ROWS,
    ),
    "The reshard on line N asks for an array that is no longer split over dp, so its shards are gathered.": (
        lambda x: jax.reshard(x, on(EXPLICIT)),
        shaped(EXPLICIT, (64, 16), "dp"),
    ),
    "The reshard on line N asks for the value of an array unreduced over tp, so its partial sums are added.": (
        lambda x: jax.reshard(x, on(EXPLICIT)),
        shaped(EXPLICIT, (64, 16), unreduced={"tp"}),
    ),
    "The result of line N is split over x but is returned whole, so it is gathered.": (
        jax.jit(lambda x: jnp.exp(x), out_shardings=on(LINE)),
        ROWS,
    ),
    "A value used on line N is replicated over x, so its gradient is the sum of every device's part.": (
        jax.grad(lambda w, x: jnp.tanh(x @ w).sum()),
        shaped(LINE, (16, 4)),
        ROWS,
    ),
}


@pytest.mark.parametrize("reason", REASONS)
def test_reasons(reason):
    collectives = sl.inspect(*REASONS[reason]).collectives
    assert {said(c) for c in collectives} == {reason}
    assert all("lambda" in code_of(c) and c.backward is ("gradient" in reason) for c in collectives)


def test_the_transpose_of_a_collective_is_named():
    gathers = per_shard(lambda x: jnp.sin(lax.all_gather(x, "x")) * x)
    forward, backward = sl.inspect(jax.grad(lambda x: gathers(x).sum()), ROWS).collectives
    assert (forward.backward, backward.backward, backward.source) == (False, True, forward.source)
    assert backward.reason.endswith("(psum_scatter is the transpose of all_gather).")


def test_a_merged_loss_and_gradient_belong_to_neither_pass():
    def loss(w, x):
        y = x @ w
        return jnp.sum(y**2)

    (merged,) = sl.inspect(jax.value_and_grad(loss), shaped(LINE, (16, 4)), ROWS).collectives
    assert merged.backward is None
    assert sorted((o.bytes, o.backward, code_of(o)) for o in merged.operands) == [
        (4, False, "return jnp.sum(y**2)"),
        (256, True, "y = x @ w"),
    ]
    assert merged.reason.startswith("Several in one: the reduction on line")


@pytest.mark.parametrize("target", COMPILERS)
def test_a_constraint_that_keeps_a_split_is_not_blamed_for_gathering_a_weight_of_its_size(target):
    def layer(x, w):
        y = jnp.tanh(x @ w.astype(x.dtype))
        return lax.with_sharding_constraint(y, on(LINE, "x"))

    x, w = shaped(LINE, (1024, 128), "x", dtype=jnp.bfloat16), shaped(LINE, (128, 128), "x")
    (gather,) = sl.inspect(layer, x, w, target=target).collectives
    assert "x @ w" in code_of(gather)
    assert said(gather).startswith("The product on line N needs all of an operand")


@pytest.mark.parametrize("target", COMPILERS)
def test_a_reshape_is_blamed_rather_than_its_neighbours(target):
    def flatten(x):
        y = jnp.exp(x)
        y = y.reshape(-1)
        return y * 2

    step = jax.jit(flatten, out_shardings=on(LINE, "x"))
    (gather,) = sl.inspect(step, shaped(LINE, (6, 1024), None, "x"), target=target).collectives
    assert code_of(gather) == "y = y.reshape(-1)"


@pytest.mark.parametrize("target", COMPILERS)
@pytest.mark.parametrize("late", [False, True])
def test_a_reshape_that_keeps_its_split_is_not_blamed(target, late):
    def heads(x):
        y = jnp.exp(x)
        y = y.reshape(64, 4, 128)
        return jnp.tanh(y) if late else y

    report = sl.inspect(jax.jit(heads, out_shardings=on(LINE)), shaped(LINE, (64, 512), "x"), target=target)
    assert "is returned whole" in report.collectives[0].reason
    assert not report.findings


def test_a_shard_map_reshards_its_arguments():
    doubles = jax.shard_map(lambda x: x * 2, mesh=GRID, in_specs=P(), out_specs=P())
    (gather,) = sl.inspect(doubles, shaped(GRID, (64, 16), "tp")).collectives
    assert "over tp differently from its in_specs" in gather.reason


@pytest.mark.tpu
def test_gathering_the_best_of_each_shard_is_not_gathering_the_array():
    report = sl.inspect(lambda x: lax.top_k(x, 4)[0], shaped(GRID, (16, 4096), "dp", "tp"), target="v5e:2x4")
    assert {said(c).partition(", so ")[2] for c in report.collectives} == {"each device holds a partial result."}


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        ("", None),
        (', metadata={op_name="jit(f)/reshard"}', None),
        (', metadata={op_name="jit(f)/psum"}', "The psum or pmean sums over 2 devices."),
    ],
)
def test_a_dump_says_no_more_than_its_text_tells(metadata, reason):
    assert only(module(f"%c = f32[6,4] all-reduce(%x), {SUM}{metadata}")).reason == reason
