"""What XLA would ignore, or end the process over, is refused by line before it gets there."""

import pytest

import shardlens as sl
from shardlens.readers.mlir.compilable import compilable
from tests.readers.sample_modules import GSPMD

SHARDY = sl.to_shardy(GSPMD)


def refusal(call, text):
    with pytest.raises(sl.ShardlensError) as caught:
        call(text)
    return str(caught.value)


@pytest.mark.parametrize("call", [sl.to_shardy, sl.inspect])
@pytest.mark.parametrize(
    ("text", "right", "wrong", "line"),
    [
        *(
            (GSPMD, "mhlo.sharding", wrong, 2)
            for wrong in ("mhlo.shardng", "mlho.sharding", "mhlo.Sharding", "mhlo_sharding", "stablehlo.sharding")
        ),
        *((GSPMD, "@Sharding", wrong, 4) for wrong in ("@Shardng", "@sharding", "@Shardings")),
        *((SHARDY, "sdy.sharding", wrong, 3) for wrong in ("sdy.shardng", "sdy.shardings", "syd.sharding")),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_near_miss_is_named_with_its_line_and_its_cure(call, text, right, wrong, line):
    said = refusal(call, text.replace(right, wrong, 1))
    assert all(fact in said for fact in (wrong, f"line {line}", right))


@pytest.mark.parametrize(
    "entry",
    ["sdy.sharding_origins = {}", 'xla.sdy.sharding = ""', 'a.note = ", mhlo.shardng = 1"', "mhlo.is_same_data = 1"],
)
def test_other_attributes_are_no_near_misses(entry):
    text = GSPMD.replace("%x, %x", f"%x, %x {{{entry}}}")
    assert compilable(text) == text
    assert entry in sl.to_shardy(text)


@pytest.mark.parametrize("call", [sl.to_shardy, sl.inspect])
@pytest.mark.parametrize(
    "sharding",
    [
        "{devices=[1,3]<=[4]}",
        "{devices=[1,4]<=[3]}",
        "{devices=[0,4]<=[4]}",
        "{devices=[4]<=[4]}",
        "{devices=[1,4]0,1,2}",
        "{devices=[1,4]0,1,2,4}",
        "{devices=[2,2]<=[2,2]T(1,1)}",
        "{devices=[2,2]<=[4]",
        "{devices=[2,2]<[4]}",
        "{devices=[2,1,2]<=[4]}",
        "{devices=[2,1,2]<=[4] last_tile_dim_replicat}",
        "{devices=[2,1,2]<=[4] last_tile_dims={copies}}",
        "{devices=[2,2]<=[4] last_tile_dim_replicate}",
        "{maximal device=4}",
        "{replicated extra}",
    ],
)
def test_a_malformed_sharding(call, sharding):
    text = GSPMD.replace('(%0) {mhlo.sharding = "{devices=[4,1]<=[4]}', '(%0) {mhlo.sharding = "' + sharding)
    assert "line 4" in refusal(call, text)


@pytest.mark.parametrize(
    "sharding",
    [
        "{manual}",
        "{maximal device=3}",
        "{unknown shard_as 1}",
        "{devices=[2, 2]0,2,1,3 metadata={op_name=\\22a}\\22}}",
        "{devices=[2,1,2]<=[2,2]T(1,0) last_tile_dims={manual}}",
        "{{replicated}, {devices=[2,1,2]<=[4] last_tile_dims={manual}}, {manual}}",
        "{{manual}, {manual}, {manual}, {manual}, {manual}, /*index=5*/{devices=[4]<=[4]}}",
        "\\08\\03\\1A",
        "",
    ],
)
def test_every_kind_of_sharding_is_left_to_the_compiler(sharding):
    text = GSPMD.replace("{replicated}", sharding)
    assert compilable(text) == text
