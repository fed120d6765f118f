"""`to_shardy` keeps every device's slice, as XLA itself works it out."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax._src import op_shardings
from jax._src.lib import xla_client
from jax.interpreters.mlir import ir, make_ir_context
from jaxlib.mlir.dialects import sdy

import shardlens as sl
from shardlens.runtime.compat.executables import ParsedModule
from tests.facts import assert_facts, facts
from tests.readers.sample_modules import GSPMD, HLO, MLIR

SIZE = 24
"""Of every dimension; each number of devices below divides it."""


def module_of(shardings, rank, devices):
    type_ = f"tensor<{f'{SIZE}x' * rank}f32>"
    arguments = ", ".join(f'%x{i}: {type_} {{mhlo.sharding = "{s}"}}' for i, s in enumerate(shardings))
    return f"""module attributes {{mhlo.num_partitions = {devices} : i32}} {{
  func.func @main({arguments}) -> ({type_} {{mhlo.sharding = "{shardings[0]}"}}) {{
    %y = stablehlo.custom_call @Sharding(%x0) {{mhlo.sharding = "{shardings[-1]}"}} : ({type_}) -> {type_}
    return %y : {type_}
  }}
}}"""


def slices_by_xla(sharding, rank, devices):
    indices = op_shardings.op_sharding_to_indices(xla_client.HloSharding.from_string(sharding), (SIZE,) * rank, devices)
    return [[part.indices(SIZE)[:2] for part in index] for index in indices]


def slices_by_shardy(attribute, mesh):
    """From the attributes as MLIR parsed them, by Shardy's rule: axes split a dimension from major to minor."""
    sizes = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, mesh.axes)}
    ids = list(mesh.device_ids) or range(math.prod(sizes.values()))
    found = {}
    for device, place in zip(ids, np.ndindex(*sizes.values()), strict=True):
        found[device] = []
        for dim in sdy.TensorShardingAttr(attribute).dimension_shardings:
            start, length = 0, SIZE
            for axis in map(sdy.AxisRefAttr, sdy.DimensionShardingAttr(dim).axes):
                length //= sizes[axis.name]
                start += place[list(sizes).index(axis.name)] * length
            found[device].append((start, start + length))
    return [found[device] for device in sorted(found)]


def assert_same_slices(shardings, rank, devices):
    with make_ir_context():
        module = ir.Module.parse(sl.to_shardy(module_of(shardings, rank, devices)))
        mesh_op, main = module.body.operations
        mesh = sdy.MeshAttr(mesh_op.attributes["mesh"])
        ports = [*main.attributes["arg_attrs"], *main.attributes["res_attrs"]]
        attributes = [port["sdy.sharding"] for port in ports] + [
            main.regions[0].blocks[0].operations[0].attributes["sharding"]
        ]
        for attribute, sharding in zip(attributes, [*shardings, shardings[0], shardings[-1]], strict=True):
            assert slices_by_shardy(attribute, mesh) == slices_by_xla(sharding, rank, devices)


def joined(numbers):
    return ",".join(map(str, numbers))


@st.composite
def tiling_on(draw, sizes, ids, rank):
    """A sharding over a mesh of `sizes`, filled with `ids`, or in plain order if those are None."""
    homes = [draw(st.integers(0, rank)) for _ in sizes]
    order = sorted(draw(st.permutations(range(len(sizes)))), key=homes.__getitem__)
    *tiles, copies = (
        math.prod(n for n, home in zip(sizes, homes, strict=True) if home == dim) for dim in range(rank + 1)
    )
    if math.prod(tiles) == 1:
        return "{replicated}"
    if ids is None and draw(st.booleans()):
        devices = f"<=[{joined(sizes)}]" + f"T({joined(order)})" * (len(sizes) > 1)
    else:
        grid = np.reshape(ids or range(math.prod(sizes)), sizes).transpose(order).reshape(-1, copies)
        devices = joined(device for row in grid.tolist() for device in draw(st.permutations(row)))
    if copies == 1:
        return f"{{devices=[{joined(tiles)}]{devices}}}"
    tail = draw(st.sampled_from(["last_tile_dim_replicate", "last_tile_dims={replicated}"]))
    return f"{{devices=[{joined(tiles)},{copies}]{devices} {tail}}}"


MESHES = st.sampled_from([(4,), (2, 2), (2, 4), (2, 2, 2), (2, 3), (3, 2, 2), (6, 2), (2, 6, 2), (4, 3, 2)])


@settings(max_examples=150)
@given(MESHES, st.integers(1, 3), st.data())
def test_shardings_of_any_one_mesh_are_converted(sizes, rank, data):
    devices = math.prod(sizes)
    ids = data.draw(st.none() | st.permutations(range(devices)))
    shardings = data.draw(st.lists(tiling_on(sizes, ids, rank), min_size=1, max_size=4))
    assert_same_slices(shardings, rank, devices)
    assert ids or "device_ids" not in sl.to_shardy(module_of(shardings, rank, devices))


@settings(max_examples=60)
@given(st.data())
def test_shardings_of_different_meshes_are_converted_rightly_or_refused(data):
    meshes = st.sampled_from([(12,), (2, 6), (3, 4), (4, 3), (2, 3, 2)])
    orders = st.none() | st.permutations(range(12))
    shardings = [data.draw(tiling_on(data.draw(meshes), data.draw(orders), 2)) for _ in range(2)]
    try:
        assert_same_slices(shardings, 2, 12)
    except sl.ShardlensError as error:
        assert f"{shardings[1][:60]}" in str(error)
        assert_facts(error, "line 2", "no one mesh")


def test_only_the_annotations_change():
    assert sl.to_shardy(f"My module:\n```\n{GSPMD}```") == (
        "module @other attributes {mhlo.num_partitions = 4 : i32} {\n"
        '  sdy.mesh @mesh = <["x"=4]>\n'
        '  func.func @main(%x: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}) '
        "-> (tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {}]>}) {\n"
        "    %0 = stablehlo.add %x, %x : tensor<8x8xf32>\n"
        '    %1 = sdy.sharding_constraint %0 <@mesh, [{"x"}, {}]> : tensor<8x8xf32>\n'
        "    return %1 : tensor<8x8xf32>\n"
        "  }\n"
        "}\n"
    )


def test_the_generic_form_converts_to_the_same_module():
    def printed(text, **options):
        with make_ir_context():
            return ir.Module.parse(text).operation.get_asm(**options)

    generic = printed(GSPMD, print_generic_op_form=True, enable_debug_info=True)
    assert printed(sl.to_shardy(generic)) == printed(sl.to_shardy(GSPMD))


def test_open_dimensions_locations_and_other_attributes_survive():
    more = 'backend_config = "unspecified_dims=[1]", mhlo.frontend_attributes = {a = "b"}, '
    text = GSPMD.replace("(%0) {", "(%0) {" + more).replace(
        "-> tensor<8x8xf32>\n", '-> tensor<8x8xf32> loc("f.zig":3:1)\n'
    )
    converted = sl.to_shardy(text)
    assert '[{"x"}, {?}]> {mhlo.frontend_attributes = {a = "b"}} : tensor<8x8xf32> loc("f.zig":3:1)' in converted
    assert ParsedModule(converted) and "sdy.mesh" in converted


def test_functions_without_a_module_and_a_taken_name():
    text = "\n".join(GSPMD.splitlines()[1:-1]) + "\nfunc.func private @mesh() { return }"
    assert sl.to_shardy(text).lstrip().startswith('sdy.mesh @mesh_1 = <["x"=4]>')
    assert ParsedModule(sl.to_shardy(text)) and "sdy.mesh" in sl.to_shardy(text)


def test_a_module_without_gspmd_annotations_is_left_alone():
    assert sl.to_shardy(MLIR) == MLIR


def test_both_modules_give_the_same_results_and_traffic():
    text = GSPMD.replace('(%0) {mhlo.sharding = "{devices=[4,1]<=[4]}"', '(%0) {mhlo.sharding = "{devices=[1,4]<=[4]}"')
    before, after = sl.inspect(text), sl.inspect(sl.to_shardy(text))
    x = np.arange(64).reshape(8, 8)
    assert np.array_equal(before.run(x), 2 * x)
    assert np.array_equal(after.run(x), 2 * x)
    assert before.sent_bytes == after.sent_bytes > 0


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ("{replicated}", "{manual}", ("{manual}", "line 2", "manual_computation")),
        ("{replicated}", "{maximal device=1}", ("{maximal device=1}", "line 2", "one device")),
        ("{replicated}", "{devices=[2,1,2]<=[4] last_tile_dims={manual}}", ("line 2", "manual_computation")),
        ("{replicated}", "{{replicated}, {replicated}}", ("line 2", "tuple")),
        ("{replicated}", "{devices=[4,1]3,2,1,0}", ("3,2,1,0", "line 2", "no one mesh")),
        ("{replicated}", "\\08\\03\\1A", ("line 2", "text form")),
        ("@Sharding", "@SPMDFullToShardShape", ("@SPMDFullToShardShape", "line 4")),
        ("@Sharding", "@TopK", ("mhlo.sharding", "@TopK", "line 4")),
        ("%x, %x", '%x, %x {mhlo.sharding = "{replicated}"}', ("mhlo.sharding", "stablehlo.add", "line 3")),
        ("(%0) {mhlo.", "(%0) {other.", ("@Sharding", "line 4")),
        ("  func.func", '  sdy.mesh @m = <["a"=4]>\n  func.func', ("line 3", "sdy.mesh")),
        ("  }\n}", "", ("truncated",)),
        (GSPMD, HLO, ("is HLO",)),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name_and_line(old, new, says):
    with pytest.raises(sl.ShardlensError, match=facts(*says)):
        sl.to_shardy(GSPMD.replace(old, new))


@pytest.mark.parametrize("function", [sl.to_shardy, sl.inspect])
@pytest.mark.parametrize(
    ("typo", "says"),
    [
        ("{devices=[4,2]<=[4]}", ("8 tiles", "4 devices")),
        ("{devices=[4,1]0,1,2}", ("4 tiles", "3 devices")),
        ("{devices=[4]<=[4]}", ("1 dimension", "2")),
        ("{devices=[2,1]<=[2]}", ("2 devices", "4")),
        ("{devices=[4,1]0,0,1,2}", ("devices 0 to 3", "one each")),
        ("{devices=[2,2]<=[2,2]T(0,0)}", ("T(0,0)", "no order")),
        ("{devices=[2,2]<=[4]", ("closing }",)),
        ("{devices=[2,2]}", ("order of devices",)),
        ("{device=[2,2]<=[4]}", ("has device ", "expects devices")),
        ("{replicate}", ("has replicate ", "expects replicated")),
        ("{devices=[2,1,2]<=[4] last_tile_dim_replicated}", ("expects last_tile_dim_replicate.",)),
        ("{devices=(2,2)<=[4]}", ("such as {devices=[2,2]<=[4]}",)),
    ],
)
def test_a_malformed_sharding_is_told_what_is_wrong_with_it(function, typo, says):
    with pytest.raises(sl.ShardlensError, match=facts("line 2", "is wrong", *says)) as caught:
        function(GSPMD.replace("{replicated}", typo))
    assert "by hand" not in str(caught.value)
