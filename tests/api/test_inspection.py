"""`sl.inspect` on the things that people hand it."""

import contextlib
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardlens as sl

AUTO = jax.make_mesh((4, 2), ("dp", "tp"), axis_types=(AxisType.Auto,) * 2)
EXPLICIT = jax.make_mesh((4, 2), ("dp", "tp"))
VALUES = np.arange(64, dtype=np.float32).reshape(8, 8)


def placed(spec, mesh=AUTO, values=VALUES):
    return jax.device_put(values, NamedSharding(mesh, spec))


def traffic(report):
    return [(c.kind, c.axes, c.result_bytes) for c in report.collectives]


def column_sums(x):
    return x.sum(axis=0)


SUMS_OVER_DP = [("all-reduce", ("dp",), 32)]
shard_mapped = jax.shard_map(lambda x: jax.lax.psum(x.sum(0), "dp"), mesh=AUTO, in_specs=P("dp"), out_specs=P())


def test_every_field_of_a_collective():
    (collective,) = sl.inspect(column_sums, placed(P("dp"))).collectives
    assert (collective.kind, collective.axes, collective.count) == ("all-reduce", ("dp",), 1)
    assert collective.groups == ((0, 2, 4, 6), (1, 3, 5, 7))
    assert (collective.operand_bytes, collective.result_bytes, collective.sent_bytes) == (32, 32, 48)
    assert (collective.source.file, collective.source.line) == (__file__, inspect.getsourcelines(column_sums)[1] + 1)
    assert collective.backward is False
    assert "dp" in collective.reason


@pytest.mark.parametrize("fn", [column_sums, jax.jit(column_sums), shard_mapped, jax.jit(shard_mapped)])
def test_plain_jitted_and_shard_mapped_functions(fn):
    report = sl.inspect(fn, placed(P("dp")))
    assert traffic(report) == SUMS_OVER_DP
    np.testing.assert_array_equal(report.run(), VALUES.sum(0))


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT])
@pytest.mark.parametrize("ambient", [False, True])
def test_the_ambient_mesh_is_remembered(mesh, ambient):
    with jax.set_mesh(mesh) if ambient else contextlib.nullcontext():
        report = sl.inspect(column_sums, placed(P("dp"), mesh))
    with jax.set_mesh(jax.make_mesh((2,), ("other",), devices=jax.devices()[:2])):
        result = report.run()
        assert list(report.stages) == ["jaxpr", "stablehlo", "propagated", "partitioned", "optimized"]
        assert "reduce_sum" in report.stages["jaxpr"]
        assert "all-reduce" in report.stages["partitioned"]
    assert traffic(report) == SUMS_OVER_DP
    np.testing.assert_array_equal(result, VALUES.sum(0))


def test_the_stages_differ_as_the_compiler_works():
    stages = sl.inspect(column_sums, placed(P("dp"))).stages
    assert "sdy.mesh" in stages["stablehlo"]
    assert "f32[8,8]" in stages["propagated"] and "all-reduce(" not in stages["propagated"]
    assert "f32[2,8]" in stages["partitioned"] and "all-reduce(" in stages["partitioned"]
    with pytest.raises(sl.ShardlensError, match=r"no stage 'hlo'.*jaxpr, stablehlo"):
        stages["hlo"]


@pytest.mark.parametrize("ambient", [None, EXPLICIT])
def test_pmap_under_any_ambient_mesh(ambient):
    total = jax.pmap(lambda x, power: jax.lax.psum(x**power, "i"), "i", static_broadcasted_argnums=1)
    with jax.set_mesh(ambient) if ambient else contextlib.nullcontext():
        report = sl.inspect(total, VALUES, 2)
        assert "psum" in report.stages["jaxpr"]
        result = report.run()
    assert traffic(report) == [("all-reduce", ("i",), 32)]
    np.testing.assert_array_equal(result[3], (VALUES**2).sum(0))


def test_the_gradient_of_a_pmap_is_not_taken_for_the_pmap():
    total = jax.pmap(lambda x: jax.lax.all_gather(x, "i").prod(0), "i")
    report = sl.inspect(jax.grad(lambda x: total(x).sum()), np.ones((8, 2), np.float32))
    assert any(c.backward for c in report.collectives)


def test_pytrees_keywords_and_static_arguments():
    def step(tree, *, scale, how):
        return getattr(tree["a"][0], how)(axis=0) * scale

    for fn in (step, jax.jit(step, static_argnames="how"), functools.partial(jax.jit(step, static_argnames="how"))):
        report = sl.inspect(fn, {"a": [placed(P("dp"))], "unused": placed(P())}, scale=2.0, how="sum")
        assert traffic(report) == SUMS_OVER_DP
        np.testing.assert_array_equal(report.run(), 2 * VALUES.sum(0))


def test_a_partial_keeps_its_bound_arguments_when_run_on_others():
    scaled = functools.partial(jax.jit(lambda k, x: k * x.sum(0), static_argnums=0), 3)
    report = sl.inspect(scaled, placed(P("dp")))
    np.testing.assert_array_equal(report.run(placed(P("dp"), values=-VALUES)), -3 * VALUES.sum(0))


def test_a_number_that_the_function_needs_as_it_is():
    report = sl.inspect(lambda x, axis: x.sum(axis=axis), placed(P("dp")), 0)
    assert traffic(report) == SUMS_OVER_DP
    np.testing.assert_array_equal(report.run(), VALUES.sum(0))


def test_shapes_alone_allocate_nothing():
    terabyte = jax.ShapeDtypeStruct((1 << 20, 1 << 18), jnp.float32, sharding=NamedSharding(AUTO, P("dp")))
    report = sl.inspect(column_sums, terabyte)
    assert traffic(report) == [("all-reduce", ("dp",), 1 << 20)]
    assert report.memory.arguments == 1 << 38
    with pytest.raises(sl.ShardlensError, match="ShapeDtypeStruct has no values"):
        report.run()


def test_prng_keys():
    report = sl.inspect(lambda key, x: (x * jax.random.normal(key, x.shape)).sum(0), jax.random.key(0), placed(P("dp")))
    assert traffic(report) == SUMS_OVER_DP
    expected = (VALUES * jax.random.normal(jax.random.key(0), (8, 8))).sum(0)
    np.testing.assert_allclose(report.run(), expected, rtol=1e-4)


def test_nothing_is_run_and_nothing_donated_is_lost():
    calls = []

    @functools.partial(jax.jit, donate_argnums=0)
    def step(x):
        jax.debug.callback(lambda: calls.append(1))
        return x + x.sum(0)

    x = placed(P("dp"))
    report = sl.inspect(step, x)
    str(report), dict(report.stages), report.to_dict()
    jax.effects_barrier()
    assert not calls
    assert report.memory.reused == 64
    np.testing.assert_array_equal(report.run(), report.run())
    np.testing.assert_array_equal(x, VALUES)


def test_jax_stages():
    x = placed(P("dp"))
    traced = jax.jit(column_sums).trace(x)
    for stage in (traced, traced.lower(), traced.lower().compile()):
        report = sl.inspect(stage)
        assert traffic(report) == SUMS_OVER_DP
        np.testing.assert_array_equal(report.run(x), VALUES.sum(0))
        with pytest.raises(sl.ShardlensError, match="does not keep its arguments"):
            report.run()


def test_what_a_compiled_cannot_give_is_refused_by_name():
    compiled = jax.jit(column_sums).lower(placed(P("dp"))).compile()
    with pytest.raises(sl.ShardlensError, match="no stage 'jaxpr': a Compiled holds only"):
        sl.inspect(compiled).stages["jaxpr"]
    with pytest.raises(sl.ShardlensError, match="A Compiled cannot be retargeted"):
        sl.inspect(compiled, target="v5e:2x4")


def test_a_donated_argument_that_a_partial_holds_is_not_lost():
    step = jax.jit(lambda x, y, z: (x + y, z + y), donate_argnames=("x", "z"))
    x, y, z = (placed(P("dp")) for _ in range(3))
    report = sl.inspect(functools.partial(step, x, z=z), y)
    for given in ((), (y,)):
        np.testing.assert_array_equal(report.run(*given), [2 * VALUES] * 2)
        assert not x.is_deleted() and not z.is_deleted()


@pytest.mark.parametrize("donate", [(), (0, 1)])
def test_a_flax_step_keeps_its_gradient_traffic_and_its_state(donate):
    @functools.partial(nnx.jit, donate_argnums=donate)
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda m: (m(x) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    with jax.set_mesh(AUTO):
        model = nnx.Linear(8, 16, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
        before = np.array(model.kernel[...])
        report = sl.inspect(step, model, optimizer, placed(P("dp")))
        np.testing.assert_array_equal(model.kernel[...], before)
        lowered = step.lower(model, optimizer, placed(P("dp")))
        assert traffic(sl.inspect(lowered)) == traffic(sl.inspect(lowered.compile())) == traffic(report)
        assert np.isfinite(report.run())
        assert np.isfinite(model.kernel[...]).all()
    operands = [operand for c in report.collectives for operand in c.operands]
    assert sorted((o.bytes, o.backward) for o in operands) == [(4, False), (64, True), (512, True)]
    assert {o.source.file for o in operands} == {__file__}


def test_one_device_needs_no_collectives():
    report = sl.inspect(column_sums, VALUES)
    assert (report.collectives, report.sent_bytes) == ((), 0)
    assert "reduce" in report.stages["partitioned"]


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: sl.inspect(placed(P())), r"not sl\.inspect\(f\(x\)\)"),
        (lambda: sl.inspect(None), "not NoneType"),
        (lambda: sl.inspect(column_sums, VALUES, target=VALUES), "pass it by position"),
        (lambda: sl.inspect(column_sums, VALUES, target="h900"), "v4, v5e, v5p, v6e, tpu7x; the GPUs are a100"),
        (lambda: sl.inspect(column_sums, placed(P("dp")), target="v5e:2x2"), 'Use target="v5e:2x4"'),
        (lambda: sl.inspect(column_sums, placed(P("dp")), target="v5p:2x4"), 'Try "v5p:2x2x2"'),
    ],
)
def test_bad_input_names_its_cure(call, says):
    with pytest.raises(sl.ShardlensError, match=says):
        call()


NEEDING_A_MESH = [
    jax.shard_map(lambda x: jax.lax.all_gather(x, "dp", to="invarying"), in_specs=P("dp"), out_specs=P()),
    lambda x: jax.reshard(x, P()),
    lambda x: jax.device_put(x, P()),
    jax.jit(lambda x: x, out_shardings=P()),
]


@pytest.mark.parametrize("fn", NEEDING_A_MESH)
def test_a_function_that_needs_a_mesh_gets_that_of_its_arguments(fn):
    report = sl.inspect(fn, placed(P("dp"), EXPLICIT))
    assert traffic(report) == [("all-gather", ("dp",), 256)] and "No mesh is set" in report.notes[-1]
    assert np.array_equal(np.reshape(report.run(), (8, 8)), VALUES)


def test_with_no_mesh_anywhere_one_sentence_says_so():
    with pytest.raises(sl.ShardlensError, match=r"lie on no meshes. Inspect it under `with jax.set_mesh\(mesh\):`"):
        sl.inspect(NEEDING_A_MESH[1], VALUES)


def test_the_arguments_mesh_may_be_abstract():
    x = jax.ShapeDtypeStruct((8, 8), "float32", sharding=NamedSharding(EXPLICIT.abstract_mesh, P("dp")))
    assert traffic(sl.inspect(NEEDING_A_MESH[1], x)) == [("all-gather", ("dp",), 256)]
