# %% [markdown]
# # 9. MLIR without JAX
#
# **My own front end writes StableHLO with `mhlo.sharding` annotations. How do I get it through Shardy, and see what
# Shardy does with it?**
#
# The compiler never sees Python. It sees a module of text, and any program may write one. Afterwards you will be able
# to read the older annotations, rewrite them for Shardy, run Shardy's passes one at a time with nothing to build, and
# compile and run the result.
#
# *About 45 minutes. Builds on [lesson 5](05_jit_and_named_sharding.ipynb).*

# %%
try:
    import shardlens as sl
except ModuleNotFoundError:
    raise SystemExit("shardlens is missing: run `make lab` in the workbook, or see docs/setup.md.") from None

sl.setup(devices=4)

# %%
import re

import jax
import numpy as np
from jax.extend.backend import get_compile_options
from jax.interpreters.mlir import ir, make_ir_context
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib.mlir.passmanager import PassManager
from jaxlib.xla_client import HloSharding

devices = jax.devices()[:4]
on_cpu = jax.default_backend() == "cpu"  # Some checks below are about the CPU compiler's own choices.

# %% [markdown]
# ## A module from somewhere else
#
# A **front end** is whatever turns a model into the compiler's input. JAX is one, and there are others in Python, Zig,
# Julia and Elixir. What they write is **MLIR**, a format for programs whose operations come in families called
# *dialects*. `stablehlo` is the dialect for arithmetic on arrays.
#
# This module computes `abs(a @ b)` for two 8×8 matrices on four devices. No JAX function stands behind it.

# %%
GSPMD = """
module @product attributes {mhlo.num_partitions = 4 : i32} {
  func.func @main(
      %a: tensor<8x8xf32> {mhlo.sharding = "{devices=[4,1]<=[4]}"},
      %b: tensor<8x8xf32> {mhlo.sharding = "{devices=[4,1]<=[4]}"}
  ) -> (tensor<8x8xf32> {mhlo.sharding = "{devices=[4,1]<=[4]}"}) {
    %moved = stablehlo.custom_call @Sharding(%a) {mhlo.sharding = "{devices=[1,4]<=[4]}"}
        : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %product = stablehlo.dot_general %moved, %b, contracting_dims = [1] x [0]
        : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    %result = stablehlo.abs %product : tensor<8x8xf32>
    return %result : tensor<8x8xf32>
  }
}
"""

# %% [markdown]
# Each `%name` is a value, and its type follows the colon. `dot_general` is the matrix product: it contracts dimension 1
# of its first operand with dimension 0 of its second. `mhlo.num_partitions` is the number of devices.
#
# The shardings are in the notation of **GSPMD**, which propagated shardings in XLA before Shardy did, and which XLA now
# calls deprecated. They stand in the three places that you know from lesson 5:
#
# | In the module | In JAX |
# |---|---|
# | `mhlo.sharding` on an argument | `in_shardings` |
# | `mhlo.sharding` on a result | `out_shardings` |
# | a call of `@Sharding` | `with_sharding_constraint` |
#
# ## Reading a tile assignment
#
# GSPMD has no mesh and no axis names. Each sharding is a **tile assignment**, which says everything anew:
#
# 1. `devices=[4,1]` is the **grid**: the rows are cut into 4 pieces and the columns into 1. Each piece is a *tile*.
# 2. What follows is the **order** in which the devices fill that grid, row by row. It is a plain list such as
#    `0,2,1,3`, or a short form for one. `<=[4]` is `np.arange(4)`, and `<=[2,2]T(1,0)` is
#    `np.arange(4).reshape(2, 2).transpose(1, 0).ravel()`.
# 3. If it ends in `last_tile_dim_replicate`, the grid has one more number, which counts the **copies** of each tile.
#
# XLA's own parser can tell us the grid and the order. To draw them, we use the filled grid as a mesh, and call its axes
# `row`, `col` and `copy`.
#
# **Predict.** The module has two different assignments. Under each, which entries does device 1 hold?


# %%
def place(assignment):
    """A 4×4 array, placed as a tile assignment says."""
    parsed = HloSharding.from_string(assignment)
    rows, columns = parsed.tile_assignment_dimensions()[:2]
    sizes = {"row": rows, "col": columns, "copy": 4 // (rows * columns)}
    axes = {name: size for name, size in sizes.items() if size > 1}
    grid = np.reshape([devices[i] for i in parsed.tile_assignment_devices()], list(axes.values()))
    spec = P("row" if rows > 1 else None, "col" if columns > 1 else None)
    return jax.device_put(np.arange(16).reshape(4, 4), NamedSharding(Mesh(grid, tuple(axes)), spec))


sl.show(place("{devices=[4,1]<=[4]}"))

# %%
sl.show(place("{devices=[1,4]<=[4]}"))

# %% [markdown]
# Device 1 holds row 1 under the first, and column 1 under the second. So both arguments and the result are split by
# rows, and the `@Sharding` call asks for `a` split by columns.
#
# **Predict.** These two have the same grid and different orders. Which devices swap tiles?

# %%
plain, transposed = place("{devices=[2,2]<=[4]}"), place("{devices=[2,2]<=[2,2]T(1,0)}")

assert transposed.sharding.devices_indices_map((4, 4))[devices[2]] == (slice(0, 2), slice(2, 4))
sl.show(plain=plain, transposed=transposed)

# %% [markdown]
# The transposed order is 0, 2, 1, 3, so devices 1 and 2 swap: the top right tile is now on device 2.
#
# **Predict.** `[2,1,2]` has three numbers for an array of two dimensions. How many different tiles are there, and who
# shares one?

# %%
sl.show(place("{devices=[2,1,2]<=[4] last_tile_dim_replicate}"))

# %% [markdown]
# Two tiles, each in two copies. The copies are the grid's last dimension, so devices that are neighbours in the order
# share a tile. An array that is whole on every device is written `{replicated}`.
#
# ## The same module in Shardy
#
# Shardy's dialect is `sdy`. It declares a mesh once, and each sharding names axes of that mesh, as a spec does.
#
# Take the mesh `["dp"=2, "tp"=2]`, with devices 0, 1 in its first row and 2, 3 in its second. Along the order
# 0, 1, 2, 3, `tp` changes at every step and `dp` only once: `dp` is the **slowest** axis. Along 0, 2, 1, 3, `tp` is the
# slowest. To translate a tile assignment, list the axes from slowest to fastest along its order, and deal them out to
# the grid's numbers from left to right. A 2 takes one of these axes, a 4 takes both, and a 1 takes none.
#
# | GSPMD | Order of axes | Shardy |
# |---|---|---|
# | `{devices=[2,2]<=[4]}` | `dp`, `tp` | `[{"dp"}, {"tp"}]` |
# | `{devices=[4,1]<=[2,2]T(1,0)}` | `tp`, `dp` | `[{"tp", "dp"}, {}]` |
# | `{devices=[2,1,2]<=[4] last_tile_dim_replicate}` | `dp`, `tp` | `[{"dp"}, {}]`: `tp` is left for the copies |
# | `{replicated}` | | `[{}, {}]` |
#
# Our module always cuts one dimension in four, in the plain order, so one axis of 4 will do. The rewrite has three
# steps: declare the mesh, turn each `mhlo.sharding` into an `sdy.sharding`, and turn the `@Sharding` call into an
# `sdy.sharding_constraint`.

# %%
SHARDY = """
module @product attributes {mhlo.num_partitions = 4 : i32} {
  sdy.mesh @mesh = <["x"=4]>
  func.func @main(
      %a: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>},
      %b: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}
  ) -> (tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}) {
    %moved = sdy.sharding_constraint %a <@mesh, [{}, {"x"}]> : tensor<8x8xf32>
    %product = stablehlo.dot_general %moved, %b, contracting_dims = [1] x [0]
        : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    %result = stablehlo.abs %product : tensor<8x8xf32>
    return %result : tensor<8x8xf32>
  }
}
"""

# %% [markdown]
# If the front end is yours, change it to write this: it knows its own mesh and the names of its axes. For a module that
# you only receive, `sl.to_shardy` works out a mesh and makes the same three changes, as does
# `shardlens FILE --to-shardy` in a terminal.

# %%
assert sl.to_shardy(GSPMD).strip() == SHARDY.strip()

# %% [markdown]
# **Predict.** Let the `@Sharding` call ask for `{devices=[2,2]<=[2,2]T(1,0)}` instead. A mesh with one axis of 4 has
# no axis that cuts a dimension in two. What mesh is needed, and what becomes of `[4,1]<=[4]` on it?

# %%
two_axes = sl.to_shardy(GSPMD.replace("[1,4]<=[4]", "[2,2]<=[2,2]T(1,0)"))

print(*(line.strip() for line in two_axes.splitlines() if "sdy." in line), sep="\n")

# %% [markdown]
# Two axes of 2, for the whole module. A cut in four now takes both, as in the spec `P(("x", "y"), None)`, and the
# transposed order has `y` slowest.
#
# A few of GSPMD's annotations are no tile assignments, and take more than a change of notation. `sl.to_shardy` does not
# guess at those. `{manual}`, for one, is how GSPMD marks the inside of a `shard_map`.

# %%
try:
    sl.to_shardy(GSPMD.replace("{devices=[1,4]<=[4]}", "{manual}"))
except sl.ShardlensError as error:
    print(error)

# %% [markdown]
# ## Shardy's passes, one at a time
#
# A **pass** rewrites a module into another module. Shardy's repository has a tool, `sdy_opt`, that runs passes by name,
# but you would have to build it. There is no need: jaxlib holds the same passes, and MLIR's `PassManager` runs them.
# (These are jaxlib's inner workings, so a later version may rename them.)


# %%
def run_pass(text, name):
    with make_ir_context():  # A context in which the stablehlo and sdy dialects are known.
        module = ir.Module.parse(text)
        PassManager.parse(f"builtin.module({name})").run(module.operation)
        return str(module)


def print_body(text):
    """The operations of @main, without their types, and with their shardings shortened."""
    for line in re.findall(r"^ *(%\d+ = .*?) : [(t]", text, re.MULTILINE):
        print(re.sub(r"\{sdy.sharding = #sdy.sharding_per_value<\[(.*)\]>\}", r"  gives \1", line))


print_body(run_pass(SHARDY, ""))

# %% [markdown]
# That was no pass at all: MLIR has only renamed the values. The arguments are now `%arg0` and `%arg1`.
#
# ### Propagation
#
# **Predict.** The product and the `abs` have no sharding yet. The product's operands are split only along the
# contracted dimension, which the product does not have. Where could a sharding for it come from?

# %%
propagated = run_pass(SHARDY, "sdy-propagation-pipeline")

print_body(propagated)

# %% [markdown]
# From behind. The function's result is split by rows, so the `abs` is, and so the product is: shardings flow backwards
# as well as forwards. The constraint has become an `sdy.reshard`, a plain order to move the array.
#
# ### Explicit reshards
#
# Every value has a sharding now, but they do not yet fit together. The product uses `x` for its contracted dimension,
# and also for the rows of its result. It cannot do both.
#
# **Predict.** What does each device hold after it multiplies its columns of `a` by its rows of `b`? What must follow?

# %%
explicit = run_pass(propagated, "func.func(sdy-insert-explicit-reshards{enable-full-version=true})")

assert "all_reduce" not in run_pass(propagated, "func.func(sdy-insert-explicit-reshards)")
print_body(explicit)

# %% [markdown]
# Each device holds a partial sum of the *whole* product. The pass adds the all-reduce that completes it, and a reshard
# back to rows. Now every operation works on what a device has, and all communication is written out.
#
# `func.func(...)` says that the pass runs on each function, and not on the module. The braces hold its options: without
# this one, the pass leaves our product as it is.
#
# ### Reshards to collectives
#
# **Predict.** Two reshards are left: from rows to columns, and from whole to rows. What does each become?

# %%
lowered = run_pass(explicit, "func.func(sdy-reshard-to-collectives)")

print_body(lowered)

# %% [markdown]
# Moving `x` from dimension 0 to dimension 1 is an all-to-all. `sdy.all_slice` sends nothing: each device keeps its own
# rows. The types in this module are still those of whole arrays, and `sl.read`, which compiles nothing, works out what
# one device sends.

# %%
plan = sl.read(lowered)

assert [(each.kind, each.sent_bytes) for each in plan.collectives] == [("all-to-all", 48), ("all-reduce", 384)]
plan

# %% [markdown]
# The all-to-all sends three quarters of a 64-byte shard, 48 bytes. The all-reduce sends twice three quarters of the
# whole 256-byte product, 384 bytes. The note is there because a plan is not yet a compiled program.

# %%
sl.show(plan.collectives[0])

# %% [markdown]
# ## Compile and run both
#
# Those passes showed Shardy's own plan. To compile, give XLA the module from *before* them: it runs the propagation
# itself, and its partitioner then chooses the collectives. `sl.inspect` takes a module's text in place of a function.
#
# **Predict.** Will the two notations compile to the same traffic? Will it be the plan's?

# %%
with_gspmd, with_shardy = sl.inspect(GSPMD), sl.inspect(SHARDY)
a, b = np.random.default_rng(0).integers(-4, 5, (2, 8, 8)).astype(np.float32)

assert np.array_equal(with_gspmd.run(a, b), abs(a @ b))
assert np.array_equal(with_shardy.run(a, b), abs(a @ b))
if on_cpu:
    for report in (with_gspmd, with_shardy):
        sl.assert_traffic(report, {"all-to-all": 1, "all-reduce": 1})
        assert report.sent_bytes == plan.sent_bytes == 432
sl.compare(gspmd=with_gspmd, shardy=with_shardy)

# %% [markdown]
# Both give NumPy's result, and both run the plan's two collectives, which send 432 bytes. (The name `x` is the Shardy
# module's: GSPMD has only the groups.) Results are always equal, rounding aside. Traffic need not be: the two
# propagate by different rules, so compare them like this when you move a real model.
#
# You do not need `sl.inspect` to run a module. A front end hands its text and a few options to the compiler, and gets
# an executable that takes one shard from each device. Here are those steps with jaxlib as the go-between.

# %%
options = get_compile_options(num_replicas=1, num_partitions=4, device_assignment=np.array([[d.id for d in devices]]))
options.executable_build_options.use_spmd_partitioning = True
options.executable_build_options.use_shardy_partitioner = True
executable = devices[0].client.compile_and_load(SHARDY, devices, options)

by_rows = NamedSharding(Mesh(devices, ("x",)), P("x"))
outputs = executable.execute_sharded([jax.device_put(a, by_rows), jax.device_put(b, by_rows)])
(shards,) = outputs.disassemble_into_single_device_arrays()
result = jax.make_array_from_single_device_arrays((8, 8), by_rows, shards)

assert np.array_equal(result, abs(a @ b))
sl.show(result)

# %% [markdown]
# ## A common mistake: giving Shardy's passes a GSPMD module
#
# Both notations are StableHLO with some attributes, so it is tempting to skip the rewrite.
#
# **Predict.** What do the three passes make of the original module?

# %%
PASSES = (
    "sdy-propagation-pipeline,"
    "func.func(sdy-insert-explicit-reshards{enable-full-version=true}, sdy-reshard-to-collectives)"
)
untouched = run_pass(GSPMD, PASSES)

assert "sdy." not in untouched
print_body(untouched)
print("Collectives:", len(sl.read(untouched).collectives))

# %% [markdown]
# Nothing, and there is no error. To Shardy, `mhlo.sharding` is an attribute of no meaning and `@Sharding` a call to
# someone else's function. It sees a program with no shardings, which needs no collectives. You might conclude that the
# program sends nothing, when it sends 432 bytes.
#
# So check that a module has an `sdy.mesh` before you trust what the passes say, and convert it if it has none.

# %%
converted = run_pass(sl.to_shardy(GSPMD), PASSES)

assert sl.read(converted).sent_bytes == 432
print("Collectives:", len(sl.read(converted).collectives))

# %% [markdown]
# ## Exercises
#
# If you are stuck, `sl.exercise("09-who-holds-the-tile").hint()` gives a hint, and `.explain()` the worked solution.
#
# ### Exercise 9.1: Who holds the tile?
#
# A matrix on eight devices has the sharding `{devices=[2,2,2]<=[2,2,2]T(2,0,1) last_tile_dim_replicate}`. Which devices
# hold its bottom left tile? Give a set, such as `{0, 7}`.

# %% tags=["exercise"]
holders = ...

sl.exercise("09-who-holds-the-tile").check(holders)

# %% [markdown]
# ### Exercise 9.2: Write the tile assignment
#
# You are the front end. The mesh is `["dp"=2, "tp"=2]`, with devices 0, 1 in its first row and 2, 3 in its second.
# Write the GSPMD sharding, as a string, that places a matrix as `P(None, "tp")` does.

# %% tags=["exercise"]
assignment = ...

sl.exercise("09-write-the-tiles").check(assignment)

# %% [markdown]
# ### Exercise 9.3: Translate by hand
#
# Write these shardings of a matrix for Shardy, on the same mesh. Each answer is a string such as `'[{"dp"}, {}]'`.
#
# 1. `{devices=[2,2]<=[2,2]T(1,0)}`
# 2. `{devices=[1,4]0,2,1,3}`
# 3. `{devices=[1,2,2]<=[4] last_tile_dim_replicate}`

# %% tags=["exercise"]
translations = [..., ..., ...]

sl.exercise("09-translate-by-hand").check(translations)

# %% [markdown]
# ### Exercise 9.4: Be the passes
#
# On the same mesh, a module returns the product of two 8×8 matrices, with no constraint. `%a` is `[{"dp"}, {"tp"}]`,
# `%b` is `[{"tp"}, {}]`, and the result is `[{}, {}]`. List the collectives that it needs, with their axes, as in
# `["all-to-all@dp"]`. Afterwards, write the module and see whether `run_pass(text, PASSES)` agrees.

# %% tags=["exercise"]
collectives = ...

sl.exercise("09-be-the-passes").check(collectives)

# %% [markdown]
# ### Exercise 9.5: The same result for fewer bytes
#
# Write a new body for `@main` in `SHARDY`: a string with the operations between the signature and the `return`. It gets
# `%a` and `%b`, split by rows over `x` as before, and must define `%result` as `abs(a @ b)`, which is returned split by
# rows. The present body sends 432 bytes. Your budget is 192.

# %% tags=["exercise"]
body = ...

sl.exercise("09-fewer-bytes").check(body)

# %%
sl.tally("09")

# %% [markdown]
# ## Recap
#
# - The compiler's input is a module of text. JAX is one of many front ends that can write it.
# - A GSPMD tile assignment is a grid of tiles, an order of devices, and perhaps a last dimension of copies.
# - For Shardy, declare one `sdy.mesh`, and write `sdy.sharding` and `sdy.sharding_constraint` on it. `sl.to_shardy`
#   does so for a module that you cannot write anew.
# - Propagation gives every value a sharding, explicit reshards make the shardings fit, and the last pass turns each
#   reshard into collectives. jaxlib runs all three.
# - Shardy's passes ignore GSPMD's annotations without a word.
#
# In JAX's documentation: [Shardy JAX migration](https://docs.jax.dev/en/latest/shardy_jax_migration.html). In Shardy's:
# [the sharding representation](https://github.com/openxla/shardy/blob/main/docs/sharding_representation.md) and [the
# export passes](https://github.com/openxla/shardy/blob/main/docs/sdy_export_passes.md).
#
# Next, [lesson 10](10_hidden_all_gather.ipynb) reads the other end of the compiler, to find a collective that nobody
# asked for.
