"""cuDNN's attention with no cuDNN. These run with the GPU's compiler if it is installed, and else with the stand-in."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardlens as sl
from shardlens.model.chips import CHIPS
from shardlens.runtime.compat import backends
from shardlens.runtime.compile import xla

AXES = (4, 2), ("dp", "tp"), (AxisType.Auto,) * 2
MESH = jax.make_mesh(*AXES)
SPEC = P("dp", None, "tp")
flash = partial(jax.nn.dot_product_attention, implementation="cudnn")


def qkv(queries=256, keys=256, width=64, mesh=MESH, spec=SPEC):
    """Each device has two sequences, four heads of queries, and one head of keys and values."""
    shapes = (8, queries, 8, width), (8, keys, 2, width), (8, keys, 2, width)
    return [jax.ShapeDtypeStruct(shape, "bfloat16", sharding=NamedSharding(mesh, spec)) for shape in shapes]


def matmuls(report, pairs):
    """Its FLOPs, in matmuls over so many pairs of a query and a key."""
    return report.cost("h100:8").compute * CHIPS["h100"].flops / (2 * 2 * 4 * pairs * 64)


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "left"),
    [
        (256, 128, False, None),
        (256, 256, True, None),
        (384, 128, True, None),
        (256, 256, True, 31),
        (384, 128, True, 63),
    ],
)
def test_flops_follow_the_mask_the_window_and_the_heads(queries, keys, causal, left):
    behind = np.arange(queries)[:, None] - np.arange(keys)
    seen = ((behind >= 0) | (not causal)) & (behind <= (left or queries))
    attend = partial(flash, is_causal=causal, local_window_size=left and (left, 0))
    report = sl.inspect(attend, *qkv(queries, keys), target="h100:8")
    assert matmuls(report, seen.sum()) == pytest.approx(2) and not report.collectives


def test_gradient_under_checkpoint_and_scan_and_its_dump(tmp_path):
    def loss(q, k, v):
        layer = jax.checkpoint(lambda q, _: (flash(q, k, v), None))
        return (jax.lax.scan(layer, q, length=3)[0].astype("float32") ** 2).sum()

    report = sl.inspect(jax.grad(loss, (0, 1, 2)), *qkv(8192, 8192), target="h100:8")
    assert matmuls(report, 8192**2) == pytest.approx(3 * (2 + 2 + 5))
    cost = report.cost()
    assert cost.recomputed / cost.compute == pytest.approx((2 + 1) / 9), "the forward pass, and the scores once more"
    assert cost.operations[0].operation == "dot_product_attention"
    assert report.memory.total < 2 * 4 * 8192**2 * 2 / 4, "a quarter of one matrix of scores"
    assert 'custom_call_target="__cudnn$fmhaSoftmaxBackward"' in report.stages["optimized"]
    (tmp_path / "step.hlo").write_text(report.stages["optimized"])
    assert matmuls(sl.read(tmp_path / "step.hlo"), 8192**2) == pytest.approx(27)


def test_under_shard_map():
    report = sl.inspect(
        jax.shard_map(flash, mesh=MESH, in_specs=SPEC, out_specs=SPEC, check_vma=False), *qkv(), target="h100:8"
    )
    assert matmuls(report, 256**2) == pytest.approx(2)


def test_over_an_abstract_mesh_and_in_the_worker(monkeypatch):
    monkeypatch.setattr(xla, "_compile_parsed", None)
    report = sl.inspect(flash, *qkv(mesh=AbstractMesh(*AXES)), target="h100:8")
    assert matmuls(report, 256**2) == pytest.approx(2)


def test_jax_judges_the_call_for_the_target():
    assert sl.inspect(flash, *qkv(width=256), target="h100:8").memory.fits
    with pytest.raises(NotImplementedError, match="head dim must be <= 128"):
        sl.inspect(flash, *qkv(width=256), target="a100:8")
    with pytest.raises(sl.ShardlensError, match="Sharding on sequence dim is not allowed"):
        sl.inspect(flash, *qkv(spec=P("dp", "tp")), target="h100:8")


@pytest.mark.skipif(backends.gpu_may_be_attached(), reason="cuDNN may be installed")
@pytest.mark.parametrize("target", [None, "v5e:2x4"])
def test_without_a_gpu_the_error_names_one(target):
    with pytest.raises(sl.ShardlensError, match='target="h100:8"'):
        sl.inspect(flash, *qkv(), target=target)
