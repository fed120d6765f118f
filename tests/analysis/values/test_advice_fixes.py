"""Every fix that advice can give is applied to a program that gets it. What it saves falls, and nothing else rises."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax

import shardlens as sl
from shardlens.analysis.values.advice import AdviceFix
from tests.analysis.programs import EXPLICIT, GRID, LINE, code_of, on, per_shard, shaped

ROWS, COLUMNS, WHOLE = ("x",), (None, "x"), ()
X, W = shaped(LINE, (8192, 1024), "x"), shaped(LINE, (1024, 4096))
HIDDEN, DOWN = shaped(LINE, (8192, 2048), None, "x"), shaped(LINE, (2048, 256), "x")
WIDE = shaped(LINE, (256, 65536), dtype="bfloat16")


def pin(x, *spec, mesh=LINE):
    return lax.with_sharding_constraint(x, on(mesh, *spec))


def pinned(*spec):
    return lambda x: pin(x, *spec)


def same(x):
    return x


def donating(fn, *args, **options):
    return jax.jit(fn, donate_argnums=0, **options), *args


def dense(before, x=X):
    def layer(x, w):
        x = before(x)
        return jnp.tanh(x @ w)

    return layer, x, W


def fsdp(first, second, batch=("dp", "tp")):
    def layer(w, x):
        x = pin(x, first, mesh=GRID)
        return (pin(jnp.tanh(x @ w), second, mesh=GRID) ** 2).sum()

    return jax.value_and_grad(layer), shaped(GRID, (1024, 2048), "tp"), shaped(GRID, (65536, 1024), batch)


def stated(*spec):
    def layer(x, w):
        return jnp.dot(x, w, out_sharding=on(EXPLICIT, *spec))

    return layer, shaped(EXPLICIT, (8192, 1024), ("dp", "tp")), shaped(EXPLICIT, (1024, 4096))


def flattened(again):
    def layer(x, w):
        rows = x.reshape(-1, 1024)
        return jnp.tanh(again(rows) @ w)

    return layer, shaped(LINE, (3, 4096, 1024), None, "x"), W


def projected(summed, wrap=same):
    def layer(hidden, down, w):
        x = summed(hidden @ down)
        return x.astype(w.dtype) @ w

    return wrap(layer), HIDDEN, DOWN, WIDE


def by_hand(summed, out):
    return projected(summed, partial(per_shard, in_specs=(P(None, "x"), P("x"), P()), out_specs=out))


def head(place, *batch):
    def loss(x, w):
        logits = x @ w
        return jax.nn.logsumexp(place(logits), axis=1)

    return loss, shaped(LINE, (4096, 64), *batch), shaped(LINE, (64, 8192), "x")


def newton_schulz(x):
    def iterate(_, x):
        gram = x @ x.mT
        return 1.875 * x + (0.375 * gram @ gram - 1.25 * gram) @ x

    return lax.fori_loop(0, 5, iterate, x / jnp.linalg.norm(x, axis=(-2, -1), keepdims=True))


def each(matrices):
    return [newton_schulz(matrix) for matrix in matrices]


def stacked(matrices):
    return list(pin(per_shard(jax.vmap(newton_schulz))(pin(jnp.stack(matrices), None, *COLUMNS)), None, *COLUMNS))


def gradients(weights, x, place=same):
    def loss(weights, x):
        for w in weights:
            x = place(jnp.tanh(x @ w))
        return (x**2).sum()

    return jax.grad(loss)(weights, x)


def muon(orthogonalise, weights):
    """Under FSDP, or with whole weights under data parallelism."""

    def step(weights, momentum, x):
        momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, gradients(weights, x, pinned("x")))
        return jax.tree.map(lambda w, u: w - 0.02 * u, weights, orthogonalise(momentum)), momentum

    placed = jax.tree.map(lambda w: w.sharding, weights)
    return jax.jit(step, donate_argnums=(0, 1), out_shardings=(placed, placed)), weights, weights, X


def muon_by_layer():
    def step(weights, momentum, x):
        own = gradients([lax.pcast(w, "x", to="varying") for w in weights], x)
        momentum = 0.9 * momentum + lax.psum_scatter(jnp.stack(own), "x", tiled=True)
        updates = lax.all_gather(newton_schulz(momentum), "x", tiled=True, to="invarying")
        return [w - 0.02 * u for w, u in zip(weights, updates, strict=True)], momentum

    step = per_shard(step, in_specs=(P(), P("x"), P("x")), out_specs=(P(), P("x")))
    return jax.jit(step, donate_argnums=(0, 1)), layers(WHOLE), shaped(LINE, (8, 1024, 1024), "x"), X


def layers(spec):
    return [shaped(LINE, (1024, 1024), *spec)] * 8


def one_stack(orthogonalise):
    matrices = shaped(LINE, (8, 1024, 1024), None, *COLUMNS)
    return jax.jit(orthogonalise, out_shardings=matrices.sharding), matrices


def embedding(table, moment):
    def step(params, mean, tokens):
        grads = jax.grad(lambda p: (jnp.tanh(p["table"][tokens] @ p["w"]) ** 2).mean())(params)
        mean = jax.tree.map(lambda m, g: 0.9 * m + g, mean, grads)
        return jax.tree.map(lambda p, m: p - 0.1 * m, params, mean), mean

    params, mean = (
        {"table": shaped(LINE, (32768, 512), *s), "w": shaped(LINE, (512, 512), "x")} for s in (table, moment)
    )
    return jax.jit(step, donate_argnums=(0, 1)), params, mean, shaped(LINE, (64, 128), "x", dtype="int32")


def update(w, gradient):
    return w - 0.1 * gradient


def grown(cache, new):
    return jnp.concatenate([cache, new], 1)


def written(cache, new):
    return cache.at[:, -8:].set(new)


def refill(buffer, x):
    return jnp.sin(x)


HALF, NEW = shaped(LINE, X.shape, "x", dtype="bfloat16"), shaped(LINE, (8192, 8), "x")
ALL = shaped(LINE, X.shape)
SCATTER = partial(lax.psum_scatter, axis_name="x", tiled=True)
CASES = [
    # The fix, what it saves, the code that is blamed, the program, and the program with the fix.
    (AdviceFix.SPLIT_THE_BATCH, "time", "x @ w", dense(same, ALL), dense(same)),
    (AdviceFix.KEEP_THE_SPLIT, "time", "with_sharding", dense(pinned()), dense(pinned("x"))),
    (AdviceFix.OTHER_LINES, "time", "with_sharding", fsdp("dp", "dp"), fsdp(("dp", "tp"), ("dp", "tp"))),
    (AdviceFix.KEEP_THE_AXES, "time", "jnp.dot", stated(), stated(("dp", "tp"))),
    (
        AdviceFix.MOVE_THE_SPLIT,
        "time",
        "with_sharding",
        *(dense(p, shaped(LINE, X.shape, *COLUMNS)) for p in (pinned(), pinned("x"))),
    ),
    (AdviceFix.SPLIT_AGAIN, "time", "reshape", flattened(same), flattened(pinned("x"))),
    (AdviceFix.SPLIT_THE_SUM, "time", "hidden @ down", projected(same), projected(pinned("x"))),
    (
        AdviceFix.SCATTER_THE_SUM,
        "time",
        "summed(",
        by_hand(partial(lax.psum, axis_name="x"), P()),
        by_hand(SCATTER, P("x")),
    ),
    (AdviceFix.SPLIT_BEFORE_THE_SUM, "bytes", "x @ w", head(same, *COLUMNS), head(pinned("x"), "x")),
    (AdviceFix.STACK, "time", "gram = ", muon(each, layers(COLUMNS)), muon(stacked, layers(COLUMNS))),
    (AdviceFix.SPLIT_THE_STACK, "time", "gram = ", one_stack(newton_schulz), one_stack(per_shard(newton_schulz))),
    (AdviceFix.SCATTER_THE_STACK, "time", "x @ w", muon(each, layers(WHOLE)), muon_by_layer()),
    (AdviceFix.PLACE_AS_THE_WEIGHTS, "memory", "0.9 * m", embedding(ROWS, WHOLE), embedding(ROWS, ROWS)),
    (AdviceFix.SPLIT_THE_WEIGHTS, "memory", "p - 0.1 * m", embedding(WHOLE, WHOLE), embedding(ROWS, ROWS)),
    (AdviceFix.SPLIT_THE_WEIGHTS, "memory", "p - 0.1 * m", embedding(WHOLE, WHOLE), embedding(COLUMNS, COLUMNS)),
    (
        AdviceFix.RETURN_AS_IT_CAME,
        "memory",
        "w - 0.1",
        donating(update, X, X, out_shardings=on(LINE)),
        donating(update, X, X, out_shardings=X.sharding),
    ),
    (AdviceFix.PLACE_AS_IT_RETURNS, "memory", "w - 0.1", donating(update, ALL, X), donating(update, X, X)),
    (AdviceFix.DONATE, "memory", "w - 0.1", (update, X, X), donating(update, X, X)),
    (
        AdviceFix.KEEP_THE_DTYPE,
        "memory",
        "w - 0.1",
        donating(update, HALF, X),
        donating(lambda w, g: update(w, g).astype("bfloat16"), HALF, X),
    ),
    (
        AdviceFix.KEEP_THE_SHAPE,
        "memory",
        "concatenate",
        donating(grown, X, NEW),
        donating(written, shaped(LINE, (8192, 1032), "x"), NEW),
    ),
    (AdviceFix.KEEP_UNUSED, "memory", "jnp.sin", donating(refill, X, X), donating(refill, X, X, keep_unused=True)),
]


def figures(report, program):
    """An argument that JAX leaves out of the call still takes its room."""
    arguments = jax.tree.leaves(program[1:])
    given = sum(
        jax.ShapeDtypeStruct(a.sharding.shard_shape(a.shape), a.dtype).size * a.dtype.itemsize for a in arguments
    )
    memory = report.memory.total - report.memory.arguments + given
    return {"bytes": report.sent_bytes, "memory": memory, "time": report.cost("v5p:2x2x2").ideal}


def says(text, fix):
    return re.search(".+".join(map(re.escape, re.split(r"\{\w+\}", fix))), text)


def test_every_fix_has_a_case():
    assert {fix for fix, *_ in CASES} == set(AdviceFix)


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].name)
def test_a_fix_saves_and_costs_little(case):
    fix, saved, blamed, wasteful, fixed = case
    bad, good = sl.inspect(*wasteful), sl.inspect(*fixed)
    (advice,) = bad.advice
    assert says(advice.cure, fix) and blamed in code_of(advice), bad.advice
    assert not good.advice, good.advice
    before, after = figures(bad, wasteful), figures(good, fixed)
    assert after[saved] <= 0.8 * before[saved], (before, after)
    assert all(after[name] <= 1.15 * before[name] for name in before), (before, after)
