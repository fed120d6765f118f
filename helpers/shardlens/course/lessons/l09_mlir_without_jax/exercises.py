"""Exercises of lesson 9: MLIR without JAX."""

import re
import warnings

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardlens as sl
from shardlens.course import Custom, Mistake, Prediction, Wrong, require_values
from shardlens.course.checks.placements import layout_difference
from shardlens.readers.mlir.gspmd import parse_tiling
from shardlens.readers.mlir.shardy import parse_mesh, shardings
from shardlens.runtime.compat.executables import ParsedModule

SHAPE = (4, 4)
GRID = '<["dp"=2, "tp"=2]>'
TO_CONVERT = (
    "{devices=[2,2]<=[2,2]T(1,0)}",
    "{devices=[1,4]0,2,1,3}",
    "{devices=[1,2,2]<=[4] last_tile_dim_replicate}",
)
BUDGET = 192
FUNCTION_SYNTAX = r"(?m)^\s*(?:func\.func|func\.return|return)\b"
"""A region's own `sdy.return` or `stablehlo.return` is allowed in a body."""


def on_grid(spec):
    """Devices in their plain order, as a module numbers them."""
    return NamedSharding(Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("dp", "tp")), spec)


def from_tiles(text):
    try:
        tiling = parse_tiling(text)
    except sl.ShardlensError as error:
        copies = " If a tile has copies, a third number counts them." * ("its order lists" in str(error))
        raise Mistake(f"That sharding cannot be used: {error}.{copies}") from None
    if tiling is None:
        return on_grid(P())
    if len(tiling.devices) != 4:
        raise Mistake(f"Your grid of tiles takes {len(tiling.devices)} devices, and there are 4.")
    if len(tiling.tiles) != len(SHAPE):
        raise Mistake(
            f"Your sharding tiles {len(tiling.tiles)} dimensions, and the array has 2. A further number counts copies, "
            "and then needs `last_tile_dim_replicate`."
        )
    grid = np.reshape([jax.devices()[i] for i in tiling.devices], (*tiling.tiles, -1))
    return NamedSharding(Mesh(grid, ("rows", "columns", "copies")), P("rows", "columns"))


def require_same_place(yours, target, subject):
    def picture():
        values = np.arange(16).reshape(SHAPE)
        unnamed = [sl.show(jax.device_put(values, each))._layout.without_spec() for each in (yours, target)]
        return sl.show(yours=unnamed[0], target=unnamed[1])

    if difference := layout_difference(yours, target, SHAPE):
        raise Mistake(f"{subject} places a 4×4 array differently. {difference}", picture)


def worked_holders():
    """`arange(8).reshape(2, 2, 2).transpose(2, 0, 1)` lists the devices as 0, 2, 4, 6, 1, 3, 5, 7.

    They fill a grid of 2 × 2 tiles with 2 copies each, so they go in pairs: 0 and 2 hold the top left tile, 4 and 6 the
    top right, 1 and 3 the bottom left, and 5 and 7 the bottom right.
    """
    holders = {1, 3}
    return holders


def true_holders():
    tiling = parse_tiling("{devices=[2,2,2]<=[2,2,2]T(2,0,1) last_tile_dim_replicate}")
    return set(np.reshape(tiling.devices, (*tiling.tiles, -1))[1, 0].tolist())


HOLDERS = Prediction(
    "09-who-holds-the-tile",
    "Who holds the tile?",
    worked=worked_holders,
    hints=(
        "First list the devices in order: what follows `<=` is a reshape and a transpose of 0 to 7.",
        "Reshape that list to `(2, 2, 2)`: row of tiles, column of tiles, copy. You want entry `[1, 0]`.",
    ),
    wrong=(
        Wrong({4, 5}, "That is the answer without the transpose, `T(2,0,1)`."),
        Wrong({4, 6}, "Those hold the top right tile. The first number of the grid is about the rows."),
        Wrong({2, 6}, "That transposes the other way round. `T(2,0,1)` is NumPy's `transpose(2, 0, 1)`."),
    ),
    truth=true_holders,
    nudge="The grid's last dimension counts the copies, so two devices hold each tile.",
)


def worked_assignment():
    """The rows stay whole and the columns are cut in two, which leaves two copies of each tile: `[1,2,2]`.

    The left half is on the devices whose `tp` is 0, which are 0 and 2, and the right half on 1 and 3. The order
    0, 2, 1, 3 can also be written `<=[2,2]T(1,0)`.
    """
    assignment = "{devices=[1,2,2]0,2,1,3 last_tile_dim_replicate}"
    return assignment


def judge_assignment(answer):
    if not isinstance(answer, str):
        raise Mistake('The answer should be a string, such as `"{devices=[4,1]<=[4]}"`.')
    require_same_place(from_tiles(answer), on_grid(P(None, "tp")), "That")
    return 'Every device holds the same slice as under `P(None, "tp")`.'


ASSIGNMENT = Custom(
    "09-write-the-tiles",
    "Write the tile assignment",
    worked=worked_assignment,
    hints=(
        "Two tiles on four devices means two copies of each, so the grid has three numbers.",
        "List the devices that hold the left half, then those that hold the right half.",
    ),
    wrong=(
        Wrong("{devices=[1,2,2]<=[4] last_tile_dim_replicate}", "wrong devices"),
        Wrong("{devices=[1,2,2]0,2,1,3}", "last_tile_dim_replicate"),
        Wrong("{devices=[1,2]<=[2]}", "takes 2 devices"),
        Wrong("{devices=[1,4]<=[4]}", "shard of shape (4, 1)"),
    ),
    mesh={"dp": 2, "tp": 2},
    judge=judge_assignment,
)


def worked_translations():
    """Device `2 * dp + tp` has the coordinates `(dp, tp)`, so the order 0, 1, 2, 3 has `dp` major, and the order
    0, 2, 1, 3 has `tp` major. Hand the axes to the grid's dimensions, the major one first.

    1. The order is `tp`, `dp`, and the grid 2 × 2: one axis for each dimension.
    2. The order is the same, but the grid is 1 × 4: the columns take both.
    3. The order is `dp`, `tp`: the columns take `dp`, and `tp` only counts the copies.
    """
    translations = ['[{"tp"}, {"dp"}]', '[{}, {"tp", "dp"}]', '[{}, {"dp"}]']
    return translations


def from_shardy(text, subject):
    attribute = f"sdy.sharding = #sdy.sharding<@mesh, {text}>"
    try:
        ParsedModule(f"sdy.mesh @mesh = {GRID}\nfunc.func @main(%x: tensor<4x4xf32> {{{attribute}}}) {{ return }}")
    except sl.ShardlensError as error:
        said = str(error).partition("error:")[2].partition(": ")[2].splitlines()[0]
        raise Mistake(f'{subject} should look like `[{{"dp"}}, {{}}]`, with double quotes. MLIR says: {said}') from None
    if "?" in text:
        raise Mistake(f"{subject} leaves a dimension open with `?`, and the original fixes every one.")
    (sharding,) = shardings(attribute, {"mesh": parse_mesh(GRID)})
    return on_grid(P(*(axes or None for axes in sharding.dims)))


def judge_translations(answer):
    if not isinstance(answer, list | tuple) or [type(entry) for entry in answer] != [str] * len(TO_CONVERT):
        raise Mistake("The answer should be a list of three strings.")
    for number, (text, original) in enumerate(zip(answer, TO_CONVERT, strict=True), 1):
        subject = f"Sharding {number}"
        require_same_place(from_shardy(text, subject), from_tiles(original), subject)
    return "All three leave every device the same slice as the original."


TRANSLATIONS = Custom(
    "09-translate-by-hand",
    "Translate by hand",
    worked=worked_translations,
    hints=(
        "For each, write out the order of the devices. Which axis is major, changing least often along it?",
        "The order 0, 2, 1, 3 has `tp` major. One dimension may take two axes, the major one first.",
    ),
    wrong=(
        Wrong(['[{"dp"}, {"tp"}]', '[{}, {"tp", "dp"}]', '[{}, {"dp"}]'], "Sharding 1 places"),
        Wrong(['[{"tp"}, {"dp"}]', '[{}, {"dp", "tp"}]', '[{}, {"dp"}]'], "Sharding 2 places"),
        Wrong(['[{"tp"}, {"dp"}]', '[{}, {"tp", "dp"}]', '[{}, {"dp"}, {"tp"}]'], "Sharding 3 should look like"),
        Wrong(['[{"tp"}, {"dp"}]', '[{}, {"tp", "dp"}]', '[{?}, {"dp"}]'], "leaves a dimension open"),
    ),
    mesh={"dp": 2, "tp": 2},
    judge=judge_translations,
)


def module_of(mesh, a, b, result, body):
    def typed(sharding):
        return f"tensor<8x8xf32> {{sdy.sharding = #sdy.sharding<@mesh, {sharding}>}}"

    # The body starts on line 1, so that MLIR's messages count lines as the learner does.
    return (
        f"module @answer attributes {{mhlo.num_partitions = 4 : i32}} {{ sdy.mesh @mesh = {mesh} "
        f"func.func @main(%a: {typed(a)}, %b: {typed(b)}) -> ({typed(result)}) {{ {body}\n"
        "return %result : tensor<8x8xf32> } }"
    )


def product(left, right, name="%product"):
    types = "(tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>"
    return f"{name} = stablehlo.dot_general {left}, {right}, contracting_dims = [1] x [0] : {types}\n"


def worked_collectives():
    """The contracted dimension is split over `tp` in both operands, so each device holds a partial sum, and an
    all-reduce over `tp` adds them up.

    The rows of `%a @ %b` are then still split over `dp`, as those of `%a` were. The result must be whole, and that
    reshard becomes an all-gather over `dp`.
    """
    collectives = ["all-reduce@tp", "all-gather@dp"]
    return collectives


def compile_whole_product():
    return sl.inspect(module_of(GRID, '[{"dp"}, {"tp"}]', '[{"tp"}, {}]', "[{}, {}]", product("%a", "%b", "%result")))


COLLECTIVES = Prediction(
    "09-be-the-passes",
    "Be the passes",
    worked=worked_collectives,
    hints=(
        "Which dimension does the matmul contract, and over which axis is it split?",
        "After the sum, how are the rows of `%a @ %b` split? What turns that into `[{}, {}]`?",
    ),
    wrong=(
        Wrong(["all-reduce@tp"], "That completes the sums, but the rows are still split."),
        Wrong(["all-gather@dp"], "Each device has only half of every dot product."),
        Wrong(["all-reduce", "all-gather"], "which mesh axis"),
    ),
    mesh={"dp": 2, "tp": 2},
    truth=compile_whole_product,
    needs_axes=True,
)


def worked_body():
    """The constraint on `%a` was the cost: it forced an all-to-all, and then an all-reduce of the whole result.

    A device that keeps its two rows of `%a` and has all of `%b` computes its two rows of the result alone. Gathering
    `%b` sends three quarters of 256 bytes. With no constraint at all the CPU compiler finds the same plan.
    """
    body = """
    %whole = sdy.sharding_constraint %b <@mesh, [{}, {}]> : tensor<8x8xf32>
    %product = stablehlo.dot_general %a, %whole, contracting_dims = [1] x [0]
        : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    %result = stablehlo.abs %product : tensor<8x8xf32>
    """
    return body


def judge_body(answer):
    if not isinstance(answer, str) or "%result" not in answer or re.search(FUNCTION_SYNTAX, answer):
        raise Mistake(
            "The answer should be a string of operations that define `%result`, with no function or `return`."
        )
    rows = '[{"x"}, {}]'
    try:
        with warnings.catch_warnings(action="ignore", category=sl.ShardlensWarning):  # MLIR's own error says more.
            report = sl.inspect(module_of('<["x"=4]>', rows, rows, rows, answer))
    except sl.ShardlensError as error:
        said = str(error)
        if placed := re.search(r'"-":(\d+):\d+: (.*)', said):
            line = "".join(answer.splitlines()[int(placed[1]) - 1 : int(placed[1])]).strip()
            said = placed[2].replace("undeclared SSA value name", "a `%name` that nothing defines") + f"\n    {line}"
        raise Mistake(f"That does not compile.\n{said}".strip()) from None
    for a, b in np.random.default_rng(9).integers(-4, 5, (2, 2, 8, 8)):
        require_values(report.run(a, b), np.abs(a @ b))
    if report.sent_bytes is None or report.sent_bytes > BUDGET:
        sent = "an unknown amount" if report.sent_bytes is None else f"{report.sent_bytes} B"
        raise Mistake(
            f"The values are right, but each device sends {sent}, over the budget of {BUDGET} B.", lambda: report
        )
    return f"The values are right, and each device sends {report.sent_bytes} B."


def constrained(value, sharding):
    return f"%moved = sdy.sharding_constraint {value} <@mesh, {sharding}> : tensor<8x8xf32>\n"


ABS = "%result = stablehlo.abs %product : tensor<8x8xf32>"
CHEAPER = Custom(
    "09-fewer-bytes",
    "The same result for fewer bytes",
    worked=worked_body,
    hints=(
        "The result is split by rows, as `%a` is already. What does a device need to compute its rows alone?",
        "Leave `%a` as it is, and constrain `%b` to `[{}, {}]`.",
    ),
    wrong=(
        Wrong(constrained("%a", '[{}, {"x"}]') + product("%moved", "%b") + ABS, "over the budget"),
        Wrong(constrained("%a", "[{}, {}]") + product("%moved", "%b") + ABS, "over the budget"),
        Wrong(product("%a", "%b", "%result"), "wrong values"),
        Wrong(ABS, "that nothing defines\n    %result = stablehlo.abs"),
    ),
    mesh={"x": 4},
    judge=judge_body,
)

EXERCISES = (HOLDERS, ASSIGNMENT, TRANSLATIONS, COLLECTIVES, CHEAPER)
