"""`assert_same` passes what only rounds differently, and names what is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import shardlens as sl

MESH = jax.make_mesh((4, 2), ("x", "y"))
RANDOM = np.random.default_rng(0)


def placed(values, *spec, dtype=None):
    return jax.device_put(jnp.asarray(values, dtype), jax.NamedSharding(MESH, P(*spec)))


def mapped(body, out=P(), **options):  # noqa: B008
    return jax.jit(jax.shard_map(body, mesh=MESH, in_specs=P("x"), out_specs=out, **options))


def failure(*args, **options):
    with pytest.raises(AssertionError) as caught:
        sl.assert_same(*args, **options)
    return str(caught.value)


total = mapped(lambda block: jax.lax.psum(block.sum(0), "x"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64", "int32"])
def test_another_order_of_summing_passes_and_a_factor_is_named(dtype):
    x = placed(10 * RANDOM.normal(size=(64, 16)), "x", dtype=dtype)
    sl.assert_same(total, lambda x: x.sum(0), x)
    assert "4 times too large, the size of x" in failure(lambda x: 4 * total(x), lambda x: x.sum(0), x)


def test_the_leaf_of_a_gradient_is_named():
    def loss(params, x):
        return jnp.mean(jnp.tanh(x @ params["w"]) + params["b"] ** 2)

    gradient = jax.jit(jax.grad(loss))

    def wrong(params, x):
        grads = gradient(params, x)
        return grads | {"w": grads["w"] / 8}

    params = {"w": placed(RANDOM.normal(size=(4, 4))), "b": placed(np.ones(4))}
    with jax.set_mesh(MESH):
        sl.assert_same(gradient, gradient, params, x := placed(RANDOM.normal(size=(8, 4)), "x"))
        message = failure(wrong, gradient, params, x)
    assert "['w']" in message and "['b']" not in message and "8 times too small, the size of x times y" in message


def test_the_devices_are_named():
    spoilt = mapped(lambda block: block + (jax.lax.axis_index("x") == 2), P("x"))
    assert "devices 4, 5." in failure(spoilt, lambda x: x, placed(np.arange(8.0), "x"))


def test_copies_that_differ():
    x = placed(np.arange(8.0), "x")
    assert "psum over x would" in failure(mapped(jnp.sum, check_vma=False), jnp.sum, x)
    first_is_right = failure(mapped(jnp.min, check_vma=False), jnp.min, x)
    assert "copies" in first_is_right and "devices 2, 3, 4, 5, 6, 7." in first_is_right


def test_tolerances_fit_the_dtype():
    def off(x):
        return x * 1.01

    x = RANDOM.normal(size=8)
    sl.assert_same(off, lambda x: x, placed(x, "x", dtype="bfloat16"))
    assert "rtol" in failure(off, lambda x: x, placed(x, "x"))
    sl.assert_same(off, lambda x: x, placed(x, "x"), rtol=0.02)
    assert failure(lambda x: 2 * x, lambda x: x, placed(1e-20 * x, "x"))
    assert failure(lambda x: x + 1, lambda x: x, placed([2**30] * 8, "x"))
    assert failure(lambda x: x + 1, lambda x: x, placed([-1e9] * 5 + [1, 2, 3], "x"))


def test_a_sum_that_cancels():
    x = RANDOM.normal(size=(256, 4))
    x = placed(x - x.mean(0), "x")
    sl.assert_same(total, lambda x: x.sum(0), x)
    assert failure(lambda x: total(x) + 0.01, lambda x: x.sum(0), x)


def test_nans():
    x = placed([-1.0, 0, 1, 2], "x")
    sl.assert_same(jnp.log, jnp.log, x)
    assert "NaN" in failure(jnp.log, jnp.abs, x) and "nan is right" in failure(jnp.abs, jnp.log, x)
    assert "2 times too large, the size of y" in failure(lambda x: 2 * jnp.log(x), jnp.log, x)


def test_keys():
    keys = placed(jax.random.split(jax.random.key(0), 4), "x")
    fold = jax.jit(jax.vmap(jax.random.fold_in, (0, None)))
    with jax.set_mesh(MESH):
        sl.assert_same(fold, fold, keys, 1)
        assert "all 8 devices" in failure(lambda keys: fold(keys, 1), lambda keys: fold(keys, 2), keys)


def test_unreduced_results_and_arguments():
    product = jax.jit(lambda a, b: jnp.dot(a, b, out_sharding=P("x", unreduced={"y"})))
    a, b = placed(RANDOM.normal(size=(8, 4)), "x", "y"), placed(RANDOM.normal(size=(4, 4)), "y")
    with jax.set_mesh(MESH):
        sl.assert_same(product, jnp.dot, a, b)
        assert "2 times too small" in failure(product, lambda a, b: 2 * a @ b, a, b)
        sl.assert_same(jax.jit(lambda u: jax.reshard(u, P())), lambda u: u, product(a, b))


def test_donated_arguments_live_on_and_the_reference_has_one_device():
    seen, x = [], placed(np.arange(8.0), "x")
    double = jax.jit(lambda x: jax.reshard(2 * x, P("x")), donate_argnums=0)

    def reference(x):
        seen.append(len(x.sharding.device_set))
        return double(x)

    with jax.set_mesh(MESH):
        sl.assert_same(double, reference, x)
    assert seen == [1] and np.asarray(x)[7] == 7


def test_structure_and_shape():
    x = placed(np.arange(8.0), "x")
    sl.assert_same(lambda x: (x, 3, "a"), lambda x: [np.asarray(x), 3, "a"], x)
    assert "(array, array)" in failure(lambda x: (x, x), lambda x: x, x)
    assert "shape (8, 1)" in failure(lambda x: x[:, None], lambda x: x, x)


def test_bad_input():
    x = placed(np.arange(8.0), "x")
    for args, options, cause in [
        ((x, x), {}, "two functions"),
        ((abs, abs, jax.ShapeDtypeStruct((8,), "float32")), {}, "real arrays"),
        ((abs, abs, x), {"rtol": -1}, "rtol"),
        ((lambda: None, lambda: None), {}, "nothing to compare"),
    ]:
        with pytest.raises(sl.ShardlensError, match=cause):
            sl.assert_same(*args, **options)
    with pytest.warns(sl.ShardlensWarning, match="several devices"):
        sl.assert_same(lambda: x, lambda: x)


def test_a_function_whose_loop_carries_an_argument_can_be_its_own_reference():
    def deep(x, w):
        return jax.lax.scan(lambda x, _: (jnp.dot(x, w, out_sharding=P("dp")), None), x, length=2)[0]

    with jax.set_mesh(jax.make_mesh((2, 2), ("dp", "tp"), devices=jax.devices()[:4])):
        x, w = jax.device_put(np.ones((4, 4), np.float32), P("dp")), jax.device_put(np.eye(4, dtype=np.float32), P())
        sl.assert_same(deep, deep, x, w)
        with pytest.raises(AssertionError, match="2 times too large"):
            sl.assert_same(lambda x, w: 2 * deep(x, w), deep, x, w)


def normal(shape, *spec, dtype="float32", seed=0):
    return placed(np.random.default_rng(seed).normal(size=shape).astype(jnp.dtype(dtype)), *spec)


def test_a_wrong_update_is_told_as_an_update():
    def step(rate):
        return jax.jit(lambda w, x: w - rate * x.astype("float32").mean(0))

    w, x = normal(16), normal((64, 16), "x", dtype="bfloat16", seed=1)
    for options in ({}, {"rtol": 0.05}):
        assert "still the old value of `args[0]`" in failure(step(0), step(1e-3), w, x, **options)
    assert "updates (new value minus `args[0]`), all 4 times too large" in failure(step(4e-3), step(1e-3), w, x)
    assert failure(step(1.02e-3), step(1e-3), w + 0, x)


def test_an_update_of_one_bit_counts():
    w = jnp.full(64, 1.5, "bfloat16")
    assert "still the old value" in failure(lambda w: w, lambda w: w + 2**-7, w)


@pytest.mark.parametrize("mask", [-1e9, -1e4, -np.inf])
def test_a_mask_hides_nothing(mask):
    def scores(factor):
        return lambda q, bias: (factor * q @ q.T).astype("float32") + bias

    q, bias = np.asarray(normal((32, 16), dtype="bfloat16")), np.where(np.tri(32, k=-20), 0, mask).astype("float32")
    assert failure(scores(0.125), scores(1), jnp.asarray(q), bias)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("out", ["float32", "bfloat16", None])
def test_fp8_passes_another_order_and_no_zeros(dtype, out):
    def matmul(a, b):
        return jnp.dot(a.astype("float32"), b).astype(out or dtype)

    def in_halves(a, b):
        return matmul(a[:, :32], b[:32]) + matmul(a[:, 32:], b[32:])

    a, b = np.asarray(normal((8, 64), dtype=dtype)), np.asarray(normal((64, 8), seed=1))
    sl.assert_same(in_halves, matmul, a, b)
    for factor in (0, 2):
        assert failure(lambda a, b, factor=factor: matmul(a, factor * b), matmul, a, b)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_ids_must_be_equal_also_as_floats(dtype):
    ids = placed(np.arange(64) + 3_000_000, "x", dtype=dtype)
    sl.assert_same(lambda i: i.astype("float32"), lambda i: i, ids)
    assert "3000001" in failure(lambda i: (i + 1).astype("float32"), lambda i: i, ids)


def test_labels_in_floats_do_not_widen_the_tolerance():
    def pick(shift):
        return lambda table, labels: table[labels.astype(int) - shift]

    assert failure(pick(1), pick(0), jnp.asarray(RANDOM.normal(size=16)), jnp.arange(1.0, 16))


def test_a_reference_that_moves_by_itself_does_not_widen_the_tolerance():
    assert failure(lambda x: 0 * x, lambda x: x * RANDOM.normal(size=8), np.linspace(1, 2, 8))


def test_nothing_but_nan_is_no_pass():
    x = placed(-np.arange(1.0, 9), "x")
    assert "only NaN" in failure(lambda x: 8 * jnp.log(x), jnp.log, x)
    with pytest.warns(sl.ShardlensWarning, match=r"result\[1\]"):
        sl.assert_same(lambda x: (x, jnp.log(x)), lambda x: (x, jnp.log(x)), x)


def test_refs_are_copied_and_compared():
    def add(factor):
        @jax.jit
        def step(total, x):
            total[...] += factor * x

        return step

    x = normal(8, "x")
    with jax.set_mesh(MESH):
        total = jax.new_ref(placed(np.zeros(8), "x"))
        sl.assert_same(add(1), add(1), total, x)
        assert "`args[0]` after the call has wrong values, all 4 times" in failure(add(4), add(1), total, x)
        assert not np.asarray(total[...]).any()


def test_numpy_arrays_are_copied_and_compared():
    def double(x):
        x *= 2
        return x

    x = np.arange(4.0)
    sl.assert_same(double, double, x)
    sl.assert_same(lambda x: 2 * x, double, x)
    assert "`args[0]` after" in failure(lambda x: double(double(x))[0], lambda x: double(x)[0], x)
    assert x.tolist() == [0, 1, 2, 3]


def test_the_state_of_an_nnx_step_is_compared():
    nnx, optax = (pytest.importorskip(name, exc_type=ImportError) for name in ("flax.nnx", "optax"))

    def step(factor):
        @nnx.jit
        def train(model, optimizer, x):
            assert model.tied is model.kernel
            loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
            optimizer.update(model, jax.tree.map(lambda g: factor * g, grads))
            return loss

        return train

    model = nnx.Linear(4, 4, dtype="bfloat16", rngs=nnx.Rngs(0))
    model.tied = model.kernel
    optimizer, before = nnx.Optimizer(model, optax.sgd(1e-3), wrt=nnx.Param), np.array(model.kernel[...])
    auto = jax.make_mesh((8,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    x, right = jax.device_put(RANDOM.normal(size=(16, 4)), jax.NamedSharding(auto, P("x"))), step(1)
    sl.assert_same(right, right, model, optimizer, x)
    message = failure(step(8), right, model, optimizer, x)
    assert "`args[0].kernel` after the call has wrong updates" in message and "8 times too large" in message
    assert (model.kernel[...] == before).all() and optimizer.step[...] == 0


def test_a_sum_of_all_blocks_is_named_and_its_fix_works():
    def per_example(w, xs):
        return jax.vmap(jax.grad(lambda w, x: jnp.tanh(w @ x)), (None, 0))(w, xs)

    def sharded(body):
        return jax.jit(jax.shard_map(body, mesh=MESH, in_specs=(P(), P("x")), out_specs=P("x")))

    args = normal(6), normal((16, 6), "x", seed=1)
    message = failure(sharded(per_example), per_example, *args)
    assert "sum of all the right blocks along x" in message and "jax.lax.pcast(w, 'x', to='varying')" in message
    sl.assert_same(sharded(lambda w, xs: per_example(jax.lax.pcast(w, "x", to="varying"), xs)), per_example, *args)


def test_a_plain_function_is_judged_as_it_is_now():
    now = {"dtype": "bfloat16"}

    def reference(x):
        return jnp.sin(x.astype(now["dtype"])).astype("float32")

    def off(x):
        return 1.005 * reference(x)

    sl.assert_same(off, reference, x := normal(8, "x"))
    now["dtype"] = "float32"
    assert failure(off, reference, x)


def test_a_loop_body_is_traced_afresh_and_jitted_functions_are_not_compiled_again(caplog):
    factor, x = 2, jnp.arange(4.0)

    def body(x, _):
        return factor * x, None

    def looped(x):
        return jax.lax.scan(body, x, length=1)[0]

    double = jax.jit(lambda x: 2 * x)
    sl.assert_same(looped, double, x)
    sl.assert_same(double, double, x)
    with jax.log_compiles():
        sl.assert_same(lambda x: double(x), lambda x: double(x), x)
    assert "Compiling" not in caplog.text
    factor = 3
    assert "1.5 times too large" in failure(looped, double, x)


def test_the_update_of_weights_that_are_no_argument_counts_too():
    w = np.float32(RANDOM.normal(size=32))

    def step(rate, parts):
        return jax.jit(lambda x: w - rate * sum(part.sum(0) for part in jnp.split(x * x, parts)).astype("float32"))

    x = jnp.asarray(RANDOM.normal(size=(64, 32)), "bfloat16")
    sl.assert_same(step(1e-5, 8), step(1e-5, 1), x)
    assert failure(step(2e-5, 8), step(1e-5, 1), x) and failure(step(0, 8), step(1e-5, 1), x)


def test_leaves_with_the_same_key_stay_apart():
    class Pair:
        def __init__(self, *both):
            self.both = both

    def with_keys(pair):
        return [(jax.tree_util.GetAttrKey("x"), each) for each in pair.both], None

    jax.tree_util.register_pytree_with_keys(Pair, with_keys, lambda _, both: Pair(*both))
    pair = Pair(jnp.ones(2), jnp.zeros(2))
    sl.assert_same(lambda p: p.both[0] - p.both[1], lambda p: jnp.ones(2) + p.both[1], pair)
    with pytest.raises(AssertionError):
        sl.assert_same(lambda p: p.both[0], lambda p: p.both[1], pair)
