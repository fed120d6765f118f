# %% [markdown]
# # 6. Explicit sharding
#
# **How can I know how an array is split at line 40 of my model, without compiling it and reading HLO?**
#
# Put the sharding in the array's type. Afterwards you will be able to work out the type of every value in a sharded
# program, answer JAX when it asks you to choose, mix this style with the other two, and pick the right one for a job.
#
# *About 40 minutes. Builds on [lesson 5](05_jit_and_named_sharding.ipynb).*

# %%
try:
    import shardlens as sl
except ModuleNotFoundError:
    raise SystemExit("shardlens is missing: run `make lab` in the workbook, or see docs/setup.md.") from None

sl.setup(devices=4)

# %% [markdown]
# The mesh is that of lesson 5, but its axes are **Explicit**, which is what `jax.make_mesh` gives by default.

# %%
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, auto_axes
from jax.sharding import PartitionSpec as P

mesh = jax.make_mesh((2, 2), ("dp", "tp"), devices=jax.devices()[:4])
on_cpu = jax.default_backend() == "cpu"  # Some checks below are about the CPU compiler's own choices.


def counting(shape, spec, mesh=mesh):
    """The numbers 0, 1, 2, ... in this shape, placed by this spec."""
    return jax.device_put(np.arange(np.prod(shape), dtype=np.float32).reshape(shape), NamedSharding(mesh, spec))


# %% [markdown]
# ## The sharding is in the type
#
# An array's type has always held its dtype and shape. On Explicit axes it holds its sharding too, and `jax.typeof`
# shows it.

# %%
x = counting((4, 4), P("dp", None))

print(jax.typeof(x))
sl.show(x)

# %% [markdown]
# Read `float32[4@dp,4]` as "4 rows, split over `dp`, by 4 columns". The sizes are those of the whole array. A mesh axis
# that the type does not name, here `tp`, holds copies.
#
# Types are known while JAX traces your function, before anything is compiled or run. So you can print them *inside*
# `jit`, as you would print a shape.
#
# **Predict.** What are the types of `hidden` and of `per_row`? And what could be printed on Auto axes?


# %%
def traced_layer(x, w):
    hidden = jnp.tanh(x @ w)
    per_row = hidden.sum(axis=1)
    print("  ", jax.typeof(x), "@", jax.typeof(w), "->", jax.typeof(hidden), "->", jax.typeof(per_row))
    return per_row


auto_mesh = jax.make_mesh((2, 2), ("dp", "tp"), axis_types=(AxisType.Auto,) * 2, devices=jax.devices()[:4])

for name, each in [("Explicit", mesh), ("Auto", auto_mesh)]:
    print(name)
    with jax.set_mesh(each):  # A new lambda is traced anew, so it prints on every run of this cell.
        jax.jit(lambda x, w: traced_layer(x, w))(counting((4, 4), P("dp"), each), counting((4, 6), P(None, "tp"), each))

# %% [markdown]
# On Auto axes there is nothing to print, because the compiler has not chosen yet, and its choice may depend on code far
# away. On Explicit axes **the type of a result follows from the types of the operands alone**. The rules are short.
#
# 1. A dimension of the result is split like the dimension that it came from.
# 2. Where two dimensions are matched up, as in `a + b`, they must be split alike, or one of them not at all.
# 3. A dimension that is summed away takes its mesh axis with it.
# 4. A new array, such as `jnp.zeros(shape)`, is replicated.
#
# If that gives no answer, or one that uses a mesh axis twice, JAX raises an error instead of guessing.
#
# **Predict.** `x` is `float32[4@dp,4]` and `tiles` is `float32[4@dp,4@tp]`. Give the type of each line below. Which one
# has to communicate?

# %%
tiles = counting((4, 4), P("dp", "tp"))
OPERATIONS = {
    "x.T": lambda x, tiles: x.T,
    "x + tiles": lambda x, tiles: x + tiles,
    "x.reshape(16)": lambda x, tiles: x.reshape(16),
    "tiles.sum(axis=0)": lambda x, tiles: tiles.sum(axis=0),
    "jnp.zeros((4, 4))": lambda x, tiles: jnp.zeros((4, 4)),
    "jnp.zeros_like(x)": lambda x, tiles: jnp.zeros_like(x),
}

with jax.set_mesh(mesh):
    for text, operation in OPERATIONS.items():
        sent = [f"{each.kind}@{each.axes[0]}" for each in sl.inspect(operation, x, tiles).collectives]
        print(f"{text:20}{jax.typeof(operation(x, tiles))!s:22}{', '.join(sent)}")

# %% [markdown]
# Only the sum, where `@dp` vanishes from the type. You still write no collectives: the compiler partitions the program
# as in lesson 5. What has changed is that it no longer chooses the shardings of your values.
#
# ## Changing a type: `reshard`
#
# `jax.reshard(x, spec)` returns the same values with another sharding, inside `jit` or outside.

# %%
with jax.set_mesh(mesh):
    by_columns = jax.reshard(x, P(None, "dp"))

sl.show(x=x, by_columns=by_columns)

# %% [markdown]
# **Predict.** Device 0 had rows 0 and 1, and now has columns 0 and 1. Which collective did that? And what do the other
# three reshards below cost? Follow what happens to each `@`.

# %%
with jax.set_mesh(mesh):
    for spec in (P(None, "dp"), P("dp", "tp"), P(None, None), P("tp", None)):
        moved = sl.inspect(lambda x, spec=spec: jax.reshard(x, spec), x)
        kinds = ", ".join(each.kind for each in moved.collectives) or "free"
        print(f"{jax.typeof(x)} -> {jax.typeof(moved.run())!s:22}{kinds}")

# %% [markdown]
# So you can read a reshard's traffic off its two types.
#
# | A mesh axis | Cost | Why |
# |---|---|---|
# | moves to another dimension | all-to-all | each device trades a part of its shard with the others |
# | appears | free | each device keeps a slice of its copy |
# | vanishes | all-gather | each device needs the shards of the others |
# | replaces one of the same size | permute | the same shards belong on other devices |
#
# ## When JAX asks: `out_sharding`
#
# **Predict.** `tiles` is `float32[4@dp,4@tp]` and `w` is `float32[4@tp,4]`, so `tiles @ w` contracts a dimension that
# is split in both operands. Each device will hold a partial sum. What should the result's type be?


# %%
def show_error(function, *arguments):
    """Call the function on `mesh`, and print the error that it raises."""
    try:
        with jax.set_mesh(mesh):
            function(*arguments)
    except Exception as error:
        print(f"{type(error).__name__}: {error}")


w = counting((4, 4), P("tp", None))
show_error(jnp.dot, tiles, w)

# %% [markdown]
# There is more than one good answer, so JAX wants yours. Its errors of this kind have three parts: what it could not
# decide, the argument that settles it, and, after "Got", the shardings that it saw. Read the last part first. If those
# are not what you expected, the fault is further up.
#
# Here they are as expected, so we choose. The `@` operator takes no arguments, but `jnp.dot`, `jnp.matmul` and
# `jnp.einsum` take `out_sharding`.

# %%
with jax.set_mesh(mesh):
    copied = jnp.dot(tiles, w, out_sharding=P("dp", None))
    scattered = jnp.dot(tiles, w, out_sharding=P("dp", "tp"))

assert np.array_equal(copied, scattered)
sl.show(copied=copied, scattered=scattered)

# %% [markdown]
# The first gives both devices along `tp` the whole sum, which is an all-reduce. The second gives each only half of it,
# for which a reduce-scatter is enough, at half the bytes. (A third answer, not to add at all yet, is
# [lesson 8](08_reduced_unreduced.ipynb).)
#
# The type fixes where the result ends up. The route is still the compiler's: the CPU's compiler serves both with an
# all-reduce, and slices afterwards. Here it is beside the TPU's, on matrices large enough for that one to care.
#
# `target="v5e:2x2"` compiles for four TPU chips of the kind v5e, and needs none. It uses the TPU compiler, libtpu,
# which `make tpu` installs. Without it you get a recording of this very program, so you cannot change the shapes.

# %% tags=["nbval-ignore-output"]
big = [jax.ShapeDtypeStruct((2048, 2048), jnp.float32, sharding=each.sharding) for each in (tiles, w)]

with jax.set_mesh(mesh):
    copied_tpu = sl.inspect(lambda a, b: jnp.dot(a, b, out_sharding=P("dp", None)), *big, target="v5e:2x2")
    scattered_tpu = sl.inspect(lambda a, b: jnp.dot(a, b, out_sharding=P("dp", "tp")), *big, target="v5e:2x2")
    scattered_here = sl.inspect(lambda a, b: jnp.dot(a, b, out_sharding=P("dp", "tp")), *big)

if on_cpu:
    assert [each.kind for each in scattered_here.collectives] == ["all-reduce"]
assert copied_tpu.sent_bytes == 2 * scattered_tpu.sent_bytes
sl.compare(copied=copied_tpu, scattered=scattered_tpu, scattered_here=scattered_here)

# %% [markdown]
# Functions that create arrays take `out_sharding` as well, as in `jnp.zeros(shape, out_sharding=P("dp"))`, so a large
# array need never be whole on one device.
#
# ## Reading three more errors
#
# ### Shardings that clash
#
# **Predict.** By rule 1, what would the type of `x + x.T` be?

# %%
show_error(lambda: x + x.T)

# %% [markdown]
# The rows bring `dp` from one operand, and the columns bring it from the other. One mesh axis cannot split two
# dimensions, so one operand has to move. On Auto axes the compiler would have picked one and said nothing. Here you
# pick, with `x + jax.reshard(x.T, P("dp", None))`, and the all-to-all has a line of its own.
#
# ### A reshape that scatters a shard
#
# `x.reshape(16)` was fine, because a device's two rows are eight neighbours in the flat array.
#
# **Predict.** Where are the entries of a device's two *columns* in the flat array?

# %%
show_error(lambda: by_columns.reshape(16))

# %% [markdown]
# At 0, 1, 4, 5, 8, 9, 12 and 13, and no spec describes that. You can give `reshape` an `out_sharding`, and leave the
# route to the compiler. Or reshard first, so that the split is on the leading one of the dimensions that you merge, and
# the reshape itself is free.

# %%
with jax.set_mesh(mesh):
    flat = jax.reshard(by_columns, P("dp", None)).reshape(16)

sl.show(by_columns=by_columns, flat=flat)

# %% [markdown]
# ### Indexing with an array
#
# Looking up rows by number, as an embedding layer does, is called a **gather** (no relation of all-gather). Which rows
# a device will need depends on the *values* of the indices, and a type cannot know those.

# %%
table = counting((6, 4), P(None, "tp"))
ids = jax.device_put(np.int32([5, 0, 2, 2]), NamedSharding(mesh, P("dp")))

show_error(lambda: table[ids])

# %% [markdown]
# Square brackets take no keyword either, so the message gives the long spelling.
#
# **Predict.** The rows of the result come from `ids`, and its columns from `table`. Which `out_sharding` sends nothing?


# %%
def look_up(table, ids):
    return table.at[ids].get(out_sharding=P("dp", "tp"))


with jax.set_mesh(mesh):
    lookup_report = sl.inspect(look_up, table, ids)

sl.assert_traffic(lookup_report, {})
sl.show(table=table, ids=ids, rows=lookup_report.run())

# %% [markdown]
# ## A common mistake: a constraint on an Explicit mesh
#
# Code from lesson 5 moves arrays with `with_sharding_constraint`.
#
# **Predict.** This function asks for a replicated result. Does it get one?


# %%
@jax.jit
def replicate(x):
    return jax.lax.with_sharding_constraint(2 * x, NamedSharding(mesh, P()))


show_error(replicate, x)

# %% [markdown]
# On Explicit axes a constraint moves nothing. It *checks* that the type is already so, which makes it a handy
# assertion. That is the loud case. Now call the same function with no mesh set.

# %%
not_replicated = replicate(x)

assert not not_replicated.sharding.is_fully_replicated
sl.show(not_replicated)

# %% [markdown]
# No error, and the rows are still split: the constraint was ignored. (One that names an Explicit axis raises a
# `ValueError` here.) Since `jax.make_mesh` gives Explicit axes by default, this is easy to meet with older code. The
# cure is `jax.reshard`, or a mesh with Auto axes.
#
# ## Mixing the styles
#
# The type of an axis can change for the length of one function.
#
# ### Auto inside Explicit
#
# Some operations have no rule for a split dimension and no `out_sharding` either, and a library may call them where you
# cannot edit it. `jnp.cumsum` along the rows of `x` is one.

# %%
show_error(lambda: jnp.cumsum(x, axis=0))

# %% [markdown]
# `auto_axes` turns the axes to Auto inside a function. The compiler chooses there, as in lesson 5, and you state the
# type of what comes out.


# %%
@auto_axes(out_sharding=P("dp", None))
def running_total(x):
    return jnp.cumsum(x, axis=0)


with jax.set_mesh(mesh):
    running_report = sl.inspect(running_total, x)

assert np.array_equal(running_report.run(), np.cumsum(np.asarray(x), axis=0))
if on_cpu:
    assert [each.kind for each in running_report.collectives] == ["all-gather"]
running_report

# %% [markdown]
# It works, by gathering the whole array. The error was pointing at a real cost, and `auto_axes` accepts that cost
# unseen, so read the report. [Lesson 10](10_hidden_all_gather.ipynb) finds cheaper routes.
# (`jax.sharding.explicit_axes` goes the other way, for an Explicit function in an Auto program.)
#
# ### Manual inside Explicit
#
# Inside `shard_map` the axes are of the third type, **Manual**. On an Explicit mesh it needs no `in_specs`, as the
# arguments' types say how they are split. If you do give them and they differ, that is an error, and not the silent
# gather of lesson 4. With `axis_names` it takes over only some axes, and the rest stay Explicit.
#
# **Predict.** `tiles` is `float32[4@dp,4@tp]`. What is its type in a body that is Manual over `dp` only?


# %%
@jax.shard_map(out_specs=P("dp"), axis_names={"dp"})
def swap_halves(block):
    print("inside: ", jax.typeof(block))
    return jax.lax.ppermute(block, "dp", [(0, 1), (1, 0)])


with jax.set_mesh(mesh):
    swapped = jax.jit(lambda tiles: swap_halves(tiles))(tiles)

print("outside:", jax.typeof(swapped))

# %% [markdown]
# One type shows both views. Along `dp` the body has a block of 2 rows, which varies between devices: `{V:dp}`. Along
# `tp` it still sees all 4 columns, split `@tp`. (Beware of JAX 0.10 here: it gathers those columns to run this body.
# Later versions do not.)
#
# A mesh can also mix axis types for good, with `axis_types=(AxisType.Explicit, AxisType.Auto)`. Types then show the
# Explicit axis only, and the compiler looks after the other.
#
# ## Which style, when?
#
# | | Auto | Explicit | Manual (`shard_map`) |
# |---|---|---|---|
# | Your code sees | the whole array | the whole array | one block |
# | Shardings are chosen by | the compiler | you, through types | you |
# | Collectives are chosen by | the compiler | the compiler | you |
# | A slip shows up as | a slow program | often an error, at its line | an error, or wrong numbers |
# | Good for | code that you cannot annotate | a model that you must keep fast | a route that you design |
#
# For new code, start with Explicit. Use `auto_axes` around a part whose sharding you do not care to spell out, and
# `shard_map` around a part where you know a better route than the compiler, such as a ring or a halo exchange. Keep
# `pmap` for code that already uses it.
#
# No error does not mean no traffic. A sum over a split dimension passes silently, as you saw. So does a product whose
# contracted dimension is split in only one operand, and so does `tiles.reshape(16)`, which takes an all-to-all. Types
# tell you where to look, and the report tells you the bytes.
#
# ## Exercises
#
# Stuck? `sl.exercise(id).hint()` gives one hint at a time, and `sl.exercise(id).explain()` the worked solution. Each
# check sets `mesh` and jits your function. Budgets are the bytes that one device sends in a call.
#
# ### Exercise 6.1: Work out the types
#
# `a` is `float32[8@dp,4]` and `b` is `float32[4,6@tp]`. Give each type as a string in that notation.

# %% tags=["exercise"]
types = [
    ...,  # (a @ b).T
    ...,  # (a @ b).mean(axis=0)
    ...,  # a[:, :, None] * b
    ...,  # (a @ b).reshape(8, 2, 3)
]

sl.exercise("06-work-out-types").check(types)

# %% [markdown]
# ### Exercise 6.2: Which ones raise?
#
# `p` is `float32[8@dp,8]` and `q` is `float32[8,8@tp]`. List the letters of the expressions that JAX refuses.
#
# | A | B | C | D | E |
# |---|---|---|---|---|
# | `p + q` | `p + q.T` | `p @ p.T` | `p.T @ p` | `q.max(axis=1)` |

# %% tags=["exercise"]
refused = ...

sl.exercise("06-which-raise").check(refused)

# %% [markdown]
# ### Exercise 6.3: Answer the question
#
# `x` is `float32[8@dp,16]`, `w1` is `float32[16,32@tp]` and `w2` is `float32[32@tp,16]`. Return
# `x + jax.nn.relu(x @ w1) @ w2` as a `float32[8@dp,16@tp]`. Your budget is 256 bytes.


# %% tags=["exercise"]
def residual_block(x, w1, w2):
    return ...


sl.exercise("06-residual-block").check(residual_block)

# %% [markdown]
# ### Exercise 6.4: A table split by rows
#
# `table` is `float32[256@tp,8]`, and `ids` is `int32[8@dp,4]`: 8 sentences of 4 words. Return `table[ids].sum(axis=1)`
# as a `float32[8@dp,8]`. Gathering the table would send 4 KiB. Your budget is 512 bytes.


# %% tags=["exercise"]
def embed(table, ids):
    return ...


sl.exercise("06-embed").check(embed)

# %% [markdown]
# ### Exercise 6.5: Sort along the split
#
# `x` is `float32[16@(dp,tp),16]`, so each of the four devices has 4 rows. Return `jnp.sort(x, axis=0)` with the same
# type. Replicating `x` first sends 768 bytes. Do it in half of that: 384.


# %% tags=["exercise"]
def sort_columns(x):
    return ...


sl.exercise("06-sort-columns").check(sort_columns)

# %% [markdown]
# ### Exercise 6.6: Change style for one step
#
# `x` is `float32[16@dp,16@tp]`. Return `x - jnp.roll(x, 1, axis=0)` with the same type. Explicit axes refuse to roll a
# split dimension, and resharding costs too much: your budget is 32 bytes, one row of a shard. If you use `shard_map`,
# make both axes Manual.


# %% tags=["exercise"]
def differences(x):
    return ...


sl.exercise("06-change-style").check(differences)

# %%
sl.tally("06")

# %% [markdown]
# ## Recap
#
# - On Explicit axes the sharding is part of the type, and `jax.typeof` shows it anywhere, even inside `jit`.
# - A result's type follows from its operands' types. Where it does not, JAX raises, and you answer with `out_sharding`
#   or `jax.reshard`.
# - In a reshard, an `@axis` that appears is free. One that moves or vanishes is traffic.
# - `with_sharding_constraint` moves nothing on Explicit axes.
# - `auto_axes` hands one function to the compiler, and `shard_map` takes one over by hand.
#
# In JAX's documentation: [Distributed arrays and automatic
# parallelization](https://docs.jax.dev/en/latest/parallel.html).
#
# Next, [lesson 7](07_gradients.ipynb) differentiates these programs, and finds the collectives of the backward pass.
