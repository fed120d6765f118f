# %% [markdown]
# # 4. `shard_map`: you write what each device does
#
# **I know which bytes ought to move. How do I write a program that moves those and no others?**
#
# With `jax.shard_map` you write the code of one device, and call the collectives yourself. This lesson is meant for two
# sittings.
#
# - **Part 1, the rules.** You will be able to tell the shape and type of every value in a `shard_map`, avoid its three
#   common mistakes, and port code from `pmap`.
# - **Part 2, the patterns.** You will write four things that real programs are made of: a sharded matrix product, a
#   ring, a halo exchange, and the routing of tokens to experts.
#
# *About 120 minutes. Builds on [lesson 3](03_pmap.ipynb).*

# %%
try:
    import shardlens as sl
except ModuleNotFoundError:
    raise SystemExit("shardlens is missing: run `make lab` in the workbook, or see docs/setup.md.") from None

sl.setup(devices=4)

# %% [markdown]
# We arrange the four devices in two ways, as a `line` and as a `grid`. We give their axes the type `Auto`, which lets
# the compiler move data wherever you have not taken charge. [Lesson 5](05_jit_and_named_sharding.ipynb) is about that.

# %%
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

line = jax.make_mesh((4,), ("x",), axis_types=(AxisType.Auto,))
grid = jax.make_mesh((2, 2), ("x", "y"), axis_types=(AxisType.Auto,) * 2)


def put(values, mesh, spec):
    return jax.device_put(values, NamedSharding(mesh, spec))


v = put(np.arange(1, 9, dtype=np.float32), line, P("x"))

# %% [markdown]
# ## Part 1: the rules
#
# `shard_map` does three things.
#
# 1. It **cuts** each argument into blocks, as `in_specs` says. A **block** is the part that one device sees.
# 2. It **runs** your function, the **body**, on every device, with that device's blocks.
# 3. It **joins** the blocks that the body returns into one array, as `out_specs` says.
#
# `v` holds the numbers 1 to 8, two on each device. `jnp.cumsum` gives running totals: of `[1, 2, 3]`, `[1, 3, 6]`.
#
# **Predict.** What shape does the body see? And is the last number of the result 36?


# %%
def running(block):
    print("the body sees", block.shape)
    return jnp.cumsum(block)


local_totals = jax.jit(jax.shard_map(running, mesh=line, in_specs=P("x"), out_specs=P("x")))(v)
assert local_totals.tolist() == [1, 3, 3, 7, 5, 11, 7, 15]
sl.show(v=v, result=local_totals)

# %% [markdown]
# It is 15, which is 7 + 8. The total starts afresh on every device, because **the body knows only its block**. Its
# shapes are local shapes, and `sum`, `mean` and `cumsum` are local too. Nothing crosses between devices until you call
# a collective.
#
# Where `pmap` dropped the mapped dimension, `shard_map` only shortens it: `(8,)` became `(2,)`. So the array can have
# any length that the number of devices divides.
#
# Two habits. We wrap `shard_map` in `jax.jit`, since without it the body runs one operation at a time, which is good
# for debugging and slow. (`sl.inspect` does that for us.) And we pass `mesh=`, which you can leave out inside
# `with jax.set_mesh(mesh):`.
#
# ## `out_specs` says how to join the blocks
#
# For each dimension, naming a mesh axis in `in_specs` **divides** its length by the size of that axis. Naming one in
# `out_specs` **multiplies** it. Below, each device of the grid adds up its 2×2 block of a 4×4 matrix, and returns a
# block of shape `(1, 1)`.
#
# **Predict.** We join those four sums in two ways, with `P("x", "y")` and with `P("y", "x")`. How do the results
# differ? Does either need a collective?

# %%
matrix = put(np.arange(16, dtype=np.float32).reshape(4, 4), grid, P("x", "y"))


@jax.shard_map(mesh=grid, in_specs=P("x", "y"), out_specs=(P("x", "y"), P("y", "x")))
def block_sums(block):
    total = block.sum(keepdims=True)
    return total, total


joining = sl.inspect(block_sums, matrix)
xy, yx = joining.run()
assert not joining.collectives and np.array_equal(yx, np.transpose(xy))
sl.show(matrix=matrix, xy=xy, yx=yx)

# %% [markdown]
# One result is the transpose of the other, and nothing was sent. Device 1 holds 18 in both. **`out_specs` moves no
# data.** It only says which part of the result each device's block is.
#
# `in_specs` is different. It says what the body needs, and the argument may not be sharded like that.
#
# **Predict.** `v` is split over four devices. This body asks for all of it, with `P()`, and calls no collective. What
# does the report list?


# %%
@jax.shard_map(mesh=line, in_specs=P(), out_specs=P())
def doubled(whole):
    return 2 * whole


fetching = sl.inspect(doubled, v)
if jax.default_backend() == "cpu":  # The TPU compiler does a gather this small with an all-reduce.
    assert [c.kind for c in fetching.collectives] == ["all-gather"]
fetching

# %% [markdown]
# An all-gather, which the compiler added before the body to give it what it asked for. So **the traffic of a
# `shard_map` is the collectives in its body, plus whatever makes its arguments match `in_specs`**. (On the `Explicit`
# axes that `jax.make_mesh` gives by default, a mismatch is an error instead: see
# [lesson 6](06_explicit_sharding.ipynb).)
#
# ## Varying and invariant
#
# What if a spec leaves a mesh axis out? In `in_specs`, the devices along that axis all get the same block. In
# `out_specs`, it is a **promise** that they all return the same block, so that the result can be called replicated.
#
# To hold you to that promise, JAX keeps track of every value in the body. Along each mesh axis a value is either
# **varying**, meaning that it may differ from device to device, or **invariant**, meaning that it is certainly the
# same. This is part of its type: `float32[2,2]{V:x}` varies over `x`, and is invariant over any other axis.
#
# **Predict.** Over which axes does each of these six values vary?


# %%
@jax.shard_map(mesh=grid, in_specs=(P("x", "y"), P()), out_specs=None)
def print_types(block, scale):
    print("block                  ", jax.typeof(block))
    print("scale                  ", jax.typeof(scale))
    print("block * scale          ", jax.typeof(block * scale))
    print("block.sum()            ", jax.typeof(block.sum()))
    print("psum(block, 'y')       ", jax.typeof(jax.lax.psum(block, "y")))
    print("psum(block, ('x', 'y'))", jax.typeof(jax.lax.psum(block, ("x", "y"))))


jax.eval_shape(print_types, matrix, np.float32(10))  # Traces the function, and runs nothing.

# %% [markdown]
# Three rules cover it.
#
# 1. An argument varies over the axes that its spec names.
# 2. The result of an ordinary operation varies over every axis that any of its operands does.
# 3. An all-reduce (`psum`, `pmean`, `pmax`, `pmin`) makes its result invariant over its axes. The other four
#    collectives give results that vary.
#
# JAX calls the axes in `{V:...}` a value's *varying manual axes*, or VMA. A **manual** axis is one that `shard_map` has
# handed over to you.
#
# ## A common mistake: silencing the check
#
# We want the sum of `v`, which is 36, as one replicated number.


# %%
def total(block):
    return block.sum()


try:
    jax.jit(jax.shard_map(total, mesh=line, in_specs=P("x"), out_specs=P()))(v)
except ValueError as error:
    print(error)

# %% [markdown]
# `out_specs=P()` promises a value that is invariant over `x`, and `block.sum()` varies. The message ends by mentioning
# `check_vma=False`, and that does make the error go away.
#
# **Predict.** What number comes out?

# %%
silenced = jax.jit(jax.shard_map(total, mesh=line, in_specs=P("x"), out_specs=P(), check_vma=False))(v)
assert [float(shard.data) for shard in silenced.addressable_shards] == [3, 7, 11, 15]
print("the result:", silenced)
sl.show(silenced)

# %% [markdown]
# 3, not 36. The array claims to be replicated, so JAX reads it from one device. The other three hold other numbers, and
# any later computation will use those. The error was right: a collective was missing.


# %%
@jax.jit
@jax.shard_map(mesh=line, in_specs=P("x"), out_specs=P())
def true_total(block):
    return jax.lax.psum(block.sum(), "x")


assert true_total(v) == 36
print(true_total(v))

# %% [markdown]
# When you meet this error, ask whether the devices **should** agree. If so, add the collective that makes them. If
# not, name the axis in `out_specs`.
#
# One case does look like a false alarm. After an `all_gather` every device has the same array, yet JAX types it as
# varying, because that gives the better gradient ([lesson 7](07_gradients.ipynb) shows why). You still need not turn
# the check off. Ask for an invariant result, with `to="invarying"`.


# %%
@jax.shard_map(mesh=line, in_specs=P("x"), out_specs=P())
def gathered(block):
    usual = jax.lax.all_gather(block, "x", tiled=True)
    invariant = jax.lax.all_gather(block, "x", tiled=True, to="invarying")
    print(jax.typeof(usual), "against", jax.typeof(invariant))
    return invariant


print(jax.jit(gathered)(v))

# %% [markdown]
# ## A common mistake: a loop whose carry starts to vary
#
# `jax.lax.scan(step, start, xs)` is JAX's compiled loop. It calls `step(carry, x)` for each `x`, and `step` returns the
# next **carry** and an output. The loop is compiled once, so the carry must keep one type throughout. Here are the
# running totals again, as a loop that works perfectly well outside `shard_map`.


# %%
def add(so_far, number):
    return so_far + number, so_far + number


@jax.shard_map(mesh=line, in_specs=P("x"), out_specs=P("x"))
def looped(block):
    return jax.lax.scan(add, jnp.zeros(()), block)[1]


try:
    jax.jit(looped)(v)
except TypeError as error:
    print(*str(error).splitlines()[:3], sep="\n")

# %% [markdown]
# The carry goes in as zero, the same on every device: `float32[]`. It comes out with a device's own number added:
# `float32[]{V:x}`.
#
# The cure is to declare from the start that it may vary. `jax.lax.pcast(value, "x", to="varying")` does that. It
# changes the type, leaves the numbers alone, and sends nothing.


# %%
@jax.shard_map(mesh=line, in_specs=P("x"), out_specs=P("x"))
def looped_with_cast(block):
    zero = jax.lax.pcast(jnp.zeros(()), "x", to="varying")
    return jax.lax.scan(add, zero, block)[1]


casting = sl.inspect(looped_with_cast, v)
assert not casting.collectives
print(casting.run())

# %% [markdown]
# You seldom write `pcast`, because JAX inserts it whenever an invariant value meets a varying one, as in
# `block * scale` above. The cast goes one way only. To get from varying to invariant, the devices have to talk.
#
# ## `axis_index`: which device am I?
#
# Every device runs the same program. For them to do different things, that program needs to know where it is.
# `jax.lax.axis_index("x")` is the device's position along `x`, and varies over `x`. It has no value while the body is
# traced, so use it in arithmetic, as an index or in `jnp.where`. It cannot steer a Python `if`, or be the bound of a
# slice, since shapes are fixed: use a mask there. `jax.lax.axis_size("x")` is the number of devices along `x`, and is a
# plain Python integer.
#
# **Predict.** Each device of the grid returns `10 * x + y` for its own position. Which device holds 10?


# %%
@jax.jit
@jax.shard_map(mesh=grid, in_specs=(), out_specs=P("x", "y"))
def position():
    return jnp.full((1, 1), 10 * jax.lax.axis_index("x") + jax.lax.axis_index("y"))


assert position().tolist() == [[0, 1], [10, 11]]
sl.show(position())

# %% [markdown]
# Device 2, the first of the second row. The next mistake shows what this is most often needed for.
#
# ## A common mistake: the same random numbers on every device
#
# JAX's random numbers are a pure function of a **key**: the same key gives the same numbers.
#
# **Predict.** Each device rolls six dice. What do the four rows look like?


# %%
def roll(key):
    return jax.random.randint(key, (1, 6), 1, 7)


key = jax.random.key(0)
same_dice = jax.jit(jax.shard_map(roll, mesh=line, in_specs=P(), out_specs=P("x")))(key)
assert len(np.unique(same_dice, axis=0)) == 1
sl.show(same_dice)

# %% [markdown]
# All the same, and no error, since it is perfectly legal to join four equal blocks. In training this gives every
# device the same dropout mask or the same noise. The model still learns, with less randomness than you meant, and
# nobody notices.
#
# The key was invariant, so everything drawn from it was too. `jax.random.fold_in(key, n)` makes a new key from a key
# and an integer. Fold in the device's position.


# %%
@jax.jit
@jax.shard_map(mesh=line, in_specs=P(), out_specs=P("x"))
def roll_apart(key):
    return roll(jax.random.fold_in(key, jax.lax.axis_index("x")))


own_dice = roll_apart(key)
assert len(np.unique(own_dice, axis=0)) == 4
print(own_dice)

# %% [markdown]
# Fold in just the axes over which the numbers should differ. Devices that hold copies of the same data need the same
# dropout mask, or they stop being copies.
#
# ## Manual over some axes only
#
# `axis_names` lists the mesh axes that you take charge of. The others stay with the compiler, and along them the body
# sees whole arrays, as ordinary JAX code does. The specs then name only the manual axes.
#
# **Predict.** `matrix` is 4×4 and split over both `x` and `y`. With only `x` manual, what shape does the body see? And
# who adds up each row, which lies on two devices?


# %%
@jax.shard_map(mesh=grid, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
def row_sums(rows):
    print("the body sees", jax.typeof(rows))
    return rows.sum(axis=1)


partly_manual = sl.inspect(row_sums, matrix)
assert partly_manual.run().tolist() == [6, 22, 38, 54]
assert [(c.kind, c.axes) for c in partly_manual.collectives] == [("all-reduce", ("y",))]
partly_manual

# %% [markdown]
# It sees two whole rows, `(2, 4)`: cut along `x`, and not along `y`. Each row is really still on two devices, so the
# compiler added the all-reduce over `y` that you would otherwise have written. Use this to hand-write the traffic over
# one axis, and leave the rest of a large model as it is.
#
# ## Porting from `pmap`
#
# | With `pmap` | With `shard_map` |
# |---|---|
# | `axis_name="x"` | a mesh with an axis `"x"` |
# | `in_axes=0`, `1`, `None` | `in_specs=P("x")`, `P(None, "x")`, `P()` |
# | `out_axes=0`, `None` | `out_specs=P("x")`, `P()` |
# | reshape the batch to `(devices, examples, ...)` | leave the batch as it is |
# | the mapped dimension is dropped, then added back | it stays, so one number a device needs shape `(1,)` |
# | compiles by itself | wrap it in `jax.jit` |
# | no check of varying axes | checked, and **gradients follow the types** |
#
# The last row is the one that bites. In lesson 3 we took a local gradient and then its `pmean`. In `shard_map`, take
# the `pmean` of the **loss**, and differentiate that. Carrying the old order over gives a gradient that is too large,
# with no error; [lesson 7](07_gradients.ipynb) runs that mistake and explains it. Here is lesson 3's step, before and
# after.

# %%
inputs = np.array([[1, 0], [0, 1], [1, 1], [2, 0], [0, 2], [1, 1], [1, 0], [0, 2]], np.float32)
targets = inputs @ np.array([1, 2], np.float32)
start = np.zeros(2, np.float32)


def loss(w, inputs, targets):
    return jnp.mean((inputs @ w - targets) ** 2)


def old_update(w, inputs, targets):
    return w - 0.25 * jax.lax.pmean(jax.grad(loss)(w, inputs, targets), "x")


old_step = jax.pmap(old_update, axis_name="x", in_axes=(None, 0, 0), out_axes=None)
before = old_step(start, inputs.reshape(4, 2, 2), targets.reshape(4, 2))
print(before)


# %%
@jax.jit
@jax.shard_map(mesh=line, in_specs=(P(), P("x"), P("x")), out_specs=P())
def new_step(w, inputs, targets):
    def batch_loss(w):
        return jax.lax.pmean(loss(w, inputs, targets), "x")

    return w - 0.25 * jax.grad(batch_loss)(w)


after = new_step(start, put(inputs, line, P("x")), put(targets, line, P("x")))
np.testing.assert_allclose(after, before)
print(after)

# %% [markdown]
# ## Exercises for part 1
#
# Replace each `...` and run the cell. If you are stuck, `sl.exercise("04-shapes").hint()` gives one hint at a time, and
# `.explain()` the worked solution.
#
# ### Exercise 4.1: Cut, run, join
# `a` has shape `(8, 12)`. Without running it, give the shape of `block` and of the result.
#
# ```python
# @jax.shard_map(mesh=grid, in_specs=P(None, "y"), out_specs=P(("x", "y"), None))
# def f(block):
#     return block[:3]
# ```

# %% tags=["exercise"]
shapes = {"block": ..., "result": ...}

sl.exercise("04-shapes").check(shapes)

# %% [markdown]
# ### Exercise 4.2: What varies?
# In a body on `grid`, `p` has the spec `P("x")` and `q` has the spec `P("y")`. List the axes over which each of these
# varies, such as `["x"]`, or `[]` for none.
#
# ```python
# product = p * q
# summed = jax.lax.psum(product, "x")
# largest = jax.lax.pmax(p.max(), "x")
# shifted = largest + jax.lax.axis_index("x")
# ```

# %% tags=["exercise"]
varies = {"product": ..., "summed": ..., "largest": ..., "shifted": ...}

sl.exercise("04-what-varies").check(varies)

# %% [markdown]
# ### Exercise 4.3: Noise on a grid
# Write a body that returns an 8×8 block of `jax.random.normal` noise, different on each of the four devices of `grid`,
# and that sends nothing. The check wraps it in `jax.shard_map(..., mesh=grid, in_specs=P(), out_specs=P("x", "y"))`.


# %% tags=["exercise"]
def noise(key):
    return ...


sl.exercise("04-noise").check(noise)

# %% [markdown]
# ### Exercise 4.4: Port it
# Each of four devices boils a series of six readings down to one score, and compares it with the others'.
#
# ```python
# def old(series, decay):  # Of shapes (6,) and ().
#     score, _ = jax.lax.scan(lambda score, reading: (decay * score + reading, None), 0.0, series)
#     return score - jax.lax.pmean(score, "x")
#
# jax.pmap(old, axis_name="x", in_axes=(0, None))(readings, decay)  # (4, 6) and () give (4,).
# ```
#
# Write the body that gives the same result for the same arguments. The check wraps it in
# `jax.shard_map(..., mesh=line, in_specs=(P("x"), P()), out_specs=P("x"))`. A device may send 6 bytes.


# %% tags=["exercise"]
def ported(block, decay):
    return ...


sl.exercise("04-port").check(ported)

# %% [markdown]
# ### Exercise 4.5: A true running total
# Mend the first example of this lesson. The argument has 32 numbers, sharded `P("x")` on `line`. The result should be
# the running totals of the **whole** array, sharded in the same way. A device may send 24 bytes, so you cannot gather
# the array.


# %% tags=["exercise"]
@jax.shard_map(mesh=line, in_specs=P("x"), out_specs=P("x"))
def running_total(block):
    return ...


sl.exercise("04-running-total").check(running_total)

# %% [markdown]
# This is a good place to stop. When you come back, run the first two code cells of the lesson and carry on from here.
# (The tally at the end counts only the checks run since the kernel started.)
#
# ---
#
# ## Part 2: the patterns
#
# Each of the four patterns answers the same question: **what does this device need that it does not have, and who has
# it?**
#
# ## Matrix products by hand
#
# In `a @ b`, each number of the result pairs a row of `a` with a column of `b`, and sums along them. The dimension that
# is summed away, `a`'s second and `b`'s first, is the **contracted** dimension. Whether it is split decides nearly
# everything, and there are four cases.
#
# This helper shards two 4×4 matrices, of 64 bytes each, runs a body on them, checks the result, and returns the report.

# %%
a = np.array([[1, 0, 2, 1], [0, 1, 1, 0], [2, 1, 0, 1], [1, 1, 1, 2]], np.float32)
b = np.array([[1, 2, 0, 1], [0, 1, 1, 2], [1, 0, 2, 0], [2, 1, 0, 1]], np.float32)


def product_by(body, mesh, a_spec, b_spec, out_spec):
    mapped = jax.shard_map(body, mesh=mesh, in_specs=(a_spec, b_spec), out_specs=out_spec)
    report = sl.inspect(mapped, put(a, mesh, a_spec), put(b, mesh, b_spec))
    np.testing.assert_array_equal(report.run(), a @ b)
    return report


# %% [markdown]
# ### Case 1: the contracted dimension is whole
#
# **Predict.** The rows of `a` are split over `x`, and the columns of `b` over `y`. Which part of the result can device
# 1 compute from what it has?

# %%
neither = product_by(jnp.matmul, grid, P("x", None), P(None, "y"), P("x", "y"))
assert not neither.collectives
sl.show(a=put(a, grid, P("x", None)), b=put(b, grid, P(None, "y")), product=neither.run())

# %% [markdown]
# It has the top rows and the right-hand columns, all of them whole, so it computes the top right corner. Every device
# has a corner of its own, and **nothing is sent**.
#
# ### Case 2: it is split in one operand
#
# Now the rows of both are split over the `line`. A device has a whole row of `a`, four numbers long, but only one of
# the four rows of `b` that those numbers multiply. So it **gathers** `b` first.
#
# **Predict.** How many bytes does a device send?


# %%
def gather_b(a_rows, b_rows):
    return a_rows @ jax.lax.all_gather(b_rows, "x", axis=0, tiled=True)


one = product_by(gather_b, line, P("x", None), P("x", None), P("x", None))
assert one.sent_bytes == 48
one

# %% [markdown]
# 3/4 of `b`'s 64 bytes, which is 48. If `a` is a batch and `b` is a layer's weights, this is **fully sharded data
# parallelism (FSDP)**: each device stores a quarter of the weights, and gathers the rest just before it needs them.
#
# ### Case 3: it is split in both, over the same axis
#
# Device `k` has column `k` of `a` and row `k` of `b`. Those fit together, so it can multiply them.
#
# **Predict.** What shape is that local product, and how is it related to `a @ b`?

# %%
columns_of_a, rows_of_b = put(a, line, P(None, "x")), put(b, line, P("x", None))
side_by_side = jax.shard_map(jnp.matmul, mesh=line, in_specs=(P(None, "x"), P("x", None)), out_specs=P(None, "x"))
terms = jax.jit(side_by_side)(columns_of_a, rows_of_b)
np.testing.assert_array_equal(sum(np.split(np.asarray(terms), 4, axis=1)), a @ b)
sl.show(terms)

# %% [markdown]
# We have laid the four local products side by side. Each has the full shape, 4×4, and is one **term** of the answer, a
# partial sum. The top left number of `a @ b` is 1 + 0 + 2 + 2 = 5.
#
# So the devices must **add**. `psum` gives the whole sum to every device. If each needs only a part of it,
# `psum_scatter` gives it that part.


# %%
def add_all(a_columns, b_rows):
    return jax.lax.psum(a_columns @ b_rows, "x")


def add_and_split(a_columns, b_rows):
    return jax.lax.psum_scatter(a_columns @ b_rows, "x", scatter_dimension=0, tiled=True)


both_replicated = product_by(add_all, line, P(None, "x"), P("x", None), P())
both_sharded = product_by(add_and_split, line, P(None, "x"), P("x", None), P("x", None))
if jax.default_backend() == "cpu":  # The TPU compiler turns a reduce-scatter this small into an all-reduce.
    assert (both_replicated.sent_bytes, both_sharded.sent_bytes) == (96, 48)
sl.compare(psum=both_replicated, psum_scatter=both_sharded)

# %% [markdown]
# 96 bytes against 48: an all-reduce is a reduce-scatter and then an all-gather, and we have left out the second half.
# Splitting a layer's weights so that each device computes a part or a term of its output is **tensor parallelism**.
#
# ### Case 4: one axis splits both the rows and the columns
#
# This looks like case 1, but the rows of `a` and the columns of `b` are both split over `x`. Device `k` has row `k` and
# column `k`, so between them the devices can compute only the diagonal. One operand has to be **gathered**. Choose the
# smaller, or the one that leaves the result sharded as you want it.


# %%
def gather_columns(a_rows, b_columns):
    return a_rows @ jax.lax.all_gather(b_columns, "x", axis=1, tiled=True)


clash = product_by(gather_columns, line, P("x", None), P(None, "x"), P("x", None))
assert [c.kind for c in clash.collectives] == ["all-gather"]
clash

# %% [markdown]
# | Case | `a` | `b` | Collective | Result |
# |---|---|---|---|---|
# | 1 | `[m@x,k]` | `[k,n@y]` | none | `[m@x,n@y]` |
# | 2 | `[m@x,k]` | `[k@x,n]` | all-gather `b` before | `[m@x,n]` |
# | 3 | `[m,k@x]` | `[k@x,n]` | all-reduce after, or reduce-scatter | `[m,n]`, or `[m@x,n]` |
# | 4 | `[m@x,k]` | `[k,n@x]` | all-gather either before | `[m@x,n]` or `[m,n@x]` |
#
# Here `m@x` is a dimension of length `m`, split over `x`. On a mesh of several axes, apply the table to one axis at a
# time. The compiler faces the same four cases in [lesson 5](05_jit_and_named_sharding.ipynb).
#
# ## An all-gather from `ppermute`
#
# `jax.lax.ppermute(block, "x", pairs)` sends blocks from device to device. Each pair is `(source, target)`, as
# positions along the axis. With the pairs 0→1, 1→2, 2→3 and 3→0 the devices form a **ring**, and passing blocks round
# it is how the all-gather of lesson 2 worked. Now we can write that.
#
# Each device has a slot for every block. It files the block that it holds, passes it on, and receives another. After
# `hop` hops it holds the block that started `hop` places behind it.
#
# **Predict.** Which numbers of `v` does device 0 have after one hop? How many hops until it has them all?


# %%
def ring_gather(hops):
    @jax.shard_map(mesh=line, in_specs=P("x"), out_specs=P("x"))
    def body(block):
        n, me = jax.lax.axis_size("x"), jax.lax.axis_index("x")
        to_next = [(i, (i + 1) % n) for i in range(n)]
        slots = jnp.zeros((n, *block.shape)).at[me].set(block)
        for hop in range(1, hops + 1):
            block = jax.lax.ppermute(block, "x", to_next)
            slots = slots.at[(me - hop) % n].set(block)
        return slots.reshape(1, -1)  # One row for each device, so that we can look at them all.

    return sl.inspect(body, v)


one_hop, three_hops = ring_gather(1), ring_gather(3)
np.testing.assert_array_equal(three_hops.run(), np.tile(np.asarray(v), (4, 1)))
sl.show(after_one_hop=one_hop.run(), after_three_hops=three_hops.run())

# %%
assert three_hops.sent_bytes == 24
three_hops

# %% [markdown]
# After one hop device 0 has its own 1 and 2, and device 3's 7 and 8. After three it has everything. Three blocks of 8
# bytes make 24, which is 3/4 of the array's 32: exactly what `all_gather` sends.
#
# Why write it out, then? Because now you have each block in your hands as it arrives, and can compute with it while the
# next is on its way. [Lesson 11](11_what_it_costs.ipynb) uses that to hide the traffic of a matrix product.
#
# ## A halo exchange
#
# In a convolution or a simulation, each number of the result depends on its neighbours. Say that we add to each number
# of `v` the one on its left and the one on its right, with zeros beyond the ends. A device lacks just two numbers, one
# from each neighbouring device. That borrowed border is called a **halo**.
#
# These pairs do not wrap round. A device that no pair sends to gets zeros from `ppermute`, which is just what we want
# at the ends.
#
# **Predict.** Device 1 holds `[3, 4]`. What does it hold with its halo, and what is its result?


# %%
@jax.shard_map(mesh=line, in_specs=P("x"), out_specs=P("x"))
def sum_of_three(block):
    from_left = jax.lax.ppermute(block[-1:], "x", [(0, 1), (1, 2), (2, 3)])
    from_right = jax.lax.ppermute(block[:1], "x", [(1, 0), (2, 1), (3, 2)])
    padded = jnp.concatenate([from_left, block, from_right])
    return padded, padded[:-2] + padded[1:-1] + padded[2:]


halo = sl.inspect(sum_of_three, v)
with_halo, smoothed = halo.run()
np.testing.assert_array_equal(smoothed, np.convolve(np.asarray(v), [1, 1, 1], mode="same"))
sl.show(with_halo=with_halo, result=smoothed)

# %% [markdown]
# It holds `[2, 3, 4, 5]`, and returns `[9, 12]`. Mind the direction: what I need from the **left** is my left
# neighbour's **last** number, so everyone sends their last number to the right.
#
# **Predict.** That sent two numbers, 8 bytes. How much is sent for an array of a million numbers? A
# `jax.ShapeDtypeStruct` is a shape and a sharding with no data, so we can find out without making the array.

# %%
million = sl.inspect(sum_of_three, jax.ShapeDtypeStruct((1_000_000,), jnp.float32, sharding=v.sharding))
assert halo.sent_bytes == million.sent_bytes == 8
million

# %% [markdown]
# Still 8 bytes. The work grows with the block and the traffic only with its border, which is why such programs scale so
# well.
#
# ## Routing tokens to experts
#
# A **mixture of experts** is a layer made of several small networks, the experts. Each **token**, one item of the
# input, goes through just one of them, picked by a router. We put one expert on each device. A token is seldom on the
# same device as its expert, so it must travel there and back.
#
# Our tokens are the numbers 1 to 16, and expert `e` adds `100 * e`, so that you can see where each has been.

# %%
tokens = put(np.arange(1, 17, dtype=np.float32), line, P("x"))
choices = put(np.array([2, 0, 2, 1, 3, 3, 0, 1, 1, 2, 0, 0, 3, 1, 2, 3], np.int32), line, P("x"))
sl.show(tokens=tokens, choices=choices)

# %% [markdown]
# Every device has something different for every other, which is the job of `all_to_all`. But shapes are fixed when the
# program is compiled, and the number of tokens for each expert depends on the data. So each device packs an **outbox**
# with a row for each expert and a fixed number of seats in a row, the **capacity**. Empty seats hold zero. A token's
# seat is the number of earlier tokens on its device that chose the same expert.
#
# Two short forms appear below. A single spec in `in_specs` serves every argument. And without `tiled=True`,
# `all_to_all` wants exactly one row for each device, which the outbox has.
#
# **Predict.** With a capacity of 2, what is in device 0's outbox? After the `all_to_all`, which tokens has expert 0?


# %%
def seats(choices):
    chose = jax.nn.one_hot(choices, 4, dtype=jnp.int32)  # chose[t, e] is 1 if token t chose expert e.
    earlier = jnp.cumsum(chose, axis=0) - chose
    return (earlier * chose).sum(axis=1)


@jax.shard_map(mesh=line, in_specs=P("x"), out_specs=(P(None, "x"), P(None, "x"), P("x")))
def route(tokens, choices):
    seat = seats(choices)
    outbox = jnp.zeros((4, 2)).at[choices, seat].set(tokens)  # Row e is for device e.
    inbox = jax.lax.all_to_all(outbox, "x", split_axis=0, concat_axis=0)  # Row d is from device d.
    done = inbox + 100 * jax.lax.axis_index("x")  # This device's expert.
    returned = jax.lax.all_to_all(done, "x", split_axis=0, concat_axis=0)  # Laid out like the outbox.
    return outbox, inbox, returned[choices, seat]


routing = sl.inspect(route, tokens, choices)
outboxes, inboxes, routed = routing.run()
np.testing.assert_array_equal(routed, np.asarray(tokens) + 100 * np.asarray(choices))
sl.show(outboxes=outboxes, inboxes=inboxes, result=routed)

# %% [markdown]
# Device 0's outbox has token 2 in row 0, token 4 in row 1, and tokens 1 and 3 in row 2. Expert 0 receives row 0 of
# every outbox: tokens 2, 7, 11 and 12. The second `all_to_all` undoes the first, so each device finds its results in
# the very seats where it put its tokens. The choices never travel.

# %%
assert [c.kind for c in routing.collectives] == ["all-to-all"] * 2 and routing.sent_bytes == 48
routing

# %% [markdown]
# The compiler lists an outbox as its four rows. Each `all_to_all` sends three of them, 24 bytes, empty seats included.
# So the capacity is a trade. More seats cost more bytes, and with too few, some tokens get no seat. Our choices
# happened to fit. Exercise 4.9 deals with those that do not. There you need to know that an index out of range is no
# error in JAX: a write to it is dropped, and a read gives the last item.
#
# ## Exercises for part 2
#
# As before, `sl.exercise("04-matmul").hint()` gives a hint, and `.explain()` the worked solution.
#
# ### Exercise 4.6: A product on the grid
# On `grid`, `a` has shape `(8, 16)` and spec `P("x", "y")`, and `b` has shape `(16, 8)` and spec `P("y", "x")`. Compute
# `a @ b`, sharded `P("x", "y")`. A device may send 192 bytes.


# %% tags=["exercise"]
@jax.shard_map(mesh=grid, in_specs=(P("x", "y"), P("y", "x")), out_specs=P("x", "y"))
def grid_product(a_block, b_block):
    return ...


sl.exercise("04-matmul").check(grid_product)

# %% [markdown]
# ### Exercise 4.7: A halo in two dimensions
# A 16×16 image is sharded `P("x", "y")` on `grid`. Replace each number with the sum of its four neighbours: above,
# below, left and right, with zeros beyond the edges of the image. The result is sharded like the image. A device may
# send 144 bytes.


# %% tags=["exercise"]
@jax.shard_map(mesh=grid, in_specs=P("x", "y"), out_specs=P("x", "y"))
def neighbours(block):
    return ...


sl.exercise("04-halo").check(neighbours)

# %% [markdown]
# ### Exercise 4.8: A reduce-scatter from `ppermute`
# A `(4, 8)` matrix has one row on each device of `line`. Return the sum of its rows, of shape `(8,)`, sharded `P("x")`.
# That is a reduce-scatter, but the only collective that you may use is `ppermute`. A device may send 24 bytes, as it
# would in `psum_scatter`.


# %% tags=["exercise"]
@jax.shard_map(mesh=line, in_specs=P("x", None), out_specs=P("x"))
def ring_sum(row):
    return ...


sl.exercise("04-ring-sum").check(ring_sum)

# %% [markdown]
# ### Exercise 4.9: Real experts
# On `line`, and all sharded `P("x")`: `tokens` has shape `(32, 16)`, `choices` has shape `(32,)`, and `experts` has
# shape `(4, 16, 16)`. A token is now a vector, and expert `e` turns it into `token @ experts[e]`.
#
# The capacity is 3: of a device's tokens that chose the same expert, the first three get seats. The others stay at home
# and come out **unchanged**. Return shape `(32, 16)`, sharded `P("x")`. You may call `seats`. A device may send 1,152
# bytes.


# %% tags=["exercise"]
@jax.shard_map(mesh=line, in_specs=P("x"), out_specs=P("x"))
def expert_layer(tokens, choices, experts):
    return ...


sl.exercise("04-experts").check(expert_layer)

# %%
sl.tally("04")

# %% [markdown]
# ## Recap
#
# - `shard_map` cuts by `in_specs`, runs the body on local blocks, and joins by `out_specs`. Its traffic is the
#   collectives that you call, plus whatever makes the arguments match `in_specs`.
# - Every value is varying or invariant over each manual axis. `pcast` makes it varying for free, and making it
#   invariant takes a collective. Leave `check_vma` on.
# - `axis_index` tells devices apart. Fold it into a key for random numbers that differ.
# - In a matrix product, a contracted dimension split in one operand needs a gather, and split in both needs a sum.
# - `ppermute` makes rings and halos. `all_to_all` takes data to where it is needed, and back.
#
# In JAX's documentation:
# [manual parallelism with `shard_map`](https://docs.jax.dev/en/latest/notebooks/shard_map.html).
#
# Next: [lesson 5](05_jit_and_named_sharding.ipynb), where the compiler writes the collectives for you.
