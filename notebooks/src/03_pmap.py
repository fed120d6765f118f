# %% [markdown]
# # 3. `pmap`: one item to a device
#
# **I have inherited a training loop full of `jax.pmap`. What does it do, and why has part of it stopped working?**
#
# `pmap` is JAX's oldest way to use several devices. JAX now recommends `shard_map` for new code, but a great deal of
# published code uses `pmap`, and it is the simplest place to learn data parallelism. Afterwards you will be able to
# tell what each device sees and sends in a pmapped function, write a data-parallel training step, understand `pmap`'s
# three most puzzling errors, and rewrite a nested `pmap`.
#
# *About 45 minutes. Builds on [lesson 2](02_collectives.ipynb).*

# %%
try:
    import shardlens as sl
except ModuleNotFoundError:
    raise SystemExit("shardlens is missing: run `make lab` in the workbook, or see docs/setup.md.") from None

sl.setup(devices=4)

# %%
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

# %% [markdown]
# ## The leading axis is the devices
#
# `jax.pmap(f)(x)` computes the same as `np.stack([f(item) for item in x])`, but each turn of that loop runs on a device
# of its own, all at once. You write `f` for **one item**. There is no mesh to make and no spec to give: the length of
# the first dimension of `x`, which JAX's documentation calls its **leading axis**, is the number of devices used.
#
# **Predict.** `x` has shape `(4, 2)`. What shape does `with_total` see, and what is the shape of the result?

# %%
x = np.array([[1, 2], [3, 4], [5, 6], [7, 8]], np.float32)


def with_total(row):
    print("inside: ", jax.typeof(row))
    return jnp.append(row, row.sum())


extended = jax.pmap(with_total, axis_name="i")(x)
print("outside:", jax.typeof(extended))
sl.show(extended)

# %% [markdown]
# `jax.typeof` gives an array's element type and shape. (On `pmap`'s mesh it leaves out the `@i` that the picture has.)
# Inside, the leading axis is **gone**: a row has shape `(2,)`, not `(1, 2)`. On the way out, `pmap` stacks the four
# results along a new leading axis and leaves each where it was computed. The result is an ordinary sharded array, like
# those of [lesson 1](01_meshes_and_shards.ipynb), on a mesh of one axis. `axis_name` is the name of that axis.
#
# "inside" was printed once, not four times. JAX **traces** the function: it runs your Python once, on a stand-in that
# has a shape and no values, and records one program. Every device then runs that same program on its own data.
#
# ## `in_axes`: which arguments are dealt out
#
# `in_axes` has an entry for each argument. A number is the dimension to deal out to the devices, 0 by default. `None`
# gives every device the whole argument, which is what you want for a model's weights.
#
# **Predict.** Each device takes the dot product of its row with the whole of `[10, 1]`. Which number does device 2 get?

# %%
dots = jax.pmap(jnp.dot, axis_name="i", in_axes=(0, None))(x, np.array([10, 1], np.float32))
assert dots[2] == 56
sl.show(dots)

# %% [markdown]
# It gets 5 × 10 + 6 × 1 = 56. `out_axes` is the mirror image of `in_axes`. A number is the dimension along which the
# results are stacked, 0 by default. `None` means "every device has the same result, so do not stack them".
#
# ## `psum` and `pmean`: the devices talk
#
# So far no device has needed another's data. When one does, you call a collective and give it the axis name.
# `jax.lax.psum(v, "i")` is the all-reduce of lesson 2: it adds up the `v` of every device along `"i"`, element by
# element, and gives the sum to them all. `pmean` divides that sum by the number of devices. `pmax` and `pmin` keep the
# largest and the smallest.
#
# **Predict.** `row.sum()` and `psum(row, "i")` are both sums. Work out each of them for device 0.


# %%
def three_ways(row):
    return row.sum(), jax.lax.psum(row, "i"), jax.lax.pmean(row, "i")


own, summed, averaged = jax.pmap(three_ways, axis_name="i")(x)
assert own[0] == 3 and summed[0].tolist() == [16, 20] and averaged[0].tolist() == [4, 5]
sl.show(row_sum=own, psum=summed, pmean=averaged)

# %% [markdown]
# As in lesson 2, `row.sum()` adds within a device, to 3, and `psum` across devices, to `[16, 20]`.
#
# All four devices hold the same `psum`, and `pmap` has stacked the four results regardless. That is why you see
# `loss[0]` all over old training loops. It is not free: JAX does not know that they are equal, so it sends device
# 0's to all the others. With `out_axes=None` you get one replicated array, and nothing more is sent.
#
# ## A data-parallel step
#
# In **data parallelism** every device holds the whole model and a different part of the batch. Here is a model with
# two weights, and a batch of eight examples that the weights `[1, 2]` fit exactly. To deal the batch out, reshape it to
# `(devices, examples on each, ...)`.

# %%
inputs = np.array([[1, 0], [0, 1], [1, 1], [2, 0], [0, 2], [1, 1], [1, 0], [0, 2]], np.float32)
targets = inputs @ np.array([1, 2], np.float32)
dealt = inputs.reshape(4, 2, 2), targets.reshape(4, 2)
start = np.zeros(2, np.float32)


def loss(w, inputs, targets):
    return jnp.mean((inputs @ w - targets) ** 2)


local_grads = jax.pmap(jax.grad(loss), axis_name="i", in_axes=(None, 0, 0))(start, *dealt)
sl.show(local_grads)

# %% [markdown]
# Each device has seen two examples, so each has its own opinion of the gradient. If each followed its own, we would
# have four different models after one step.
#
# The loss of the whole batch is the mean of the four local losses, because the four parts are the same size. The
# gradient of a mean is the mean of the gradients. So one `pmean` gives every device the gradient of the whole batch.
#
# **Predict.** Average the four rows above to get that gradient. Then say which collectives the step below runs, and
# how many bytes a device sends.


# %%
def update(w, inputs, targets):
    grad = jax.grad(loss)(w, inputs, targets)
    grad = jax.lax.pmean(grad, "i")
    return w - 0.25 * grad


step = jax.pmap(update, axis_name="i", in_axes=(None, 0, 0), out_axes=None)

whole_batch = jax.grad(loss)(start, inputs, targets)  # On one device, for comparison.
np.testing.assert_allclose(step(start, *dealt), start - 0.25 * whole_batch)
assert whole_batch.tolist() == [-3, -6]
print("gradient of the whole batch:", whole_batch)

report = sl.inspect(step, start, *dealt)
assert [c.kind for c in report.collectives] == ["all-reduce"] and report.sent_bytes == 12
report

# %% [markdown]
# The four rows average to `[-3, -6]`. The step runs one all-reduce, of the gradient. The gradient takes 8 bytes, and an
# all-reduce over four devices sends 2 × 3/4 of that, 12 bytes. The examples never leave their devices, so **the traffic
# of data parallelism depends on the size of the model and not on the size of the batch**.
#
# (The report says `forward` because you called the `pmean` yourself. It keeps `backward` for the collectives that
# `jax.grad` adds, which you will meet in [lesson 7](07_gradients.ipynb).)
#
# Every device applies the same update to the same weights, so the copies stay equal, and we can feed the result back
# in.

# %%
fitted = start
for _ in range(20):
    fitted = step(fitted, *dealt).block_until_ready()
np.testing.assert_allclose(fitted, [1, 2], atol=0.02)
print(np.round(np.asarray(fitted), 2))

# %% [markdown]
# Older code often does without `None`. It stacks four copies of the weights along a leading axis (look for a function
# called `replicate`) and maps over them like the batch. The devices hold the same numbers either way.
#
# ## What `pmap` is today
#
# `pmap` once had machinery of its own. In the versions of JAX that this workbook supports, it is a thin wrapper round
# two other functions. You can see them in the **jaxpr**, the program that tracing records.

# %% tags=["nbval-ignore-output"]
column_sums = jax.pmap(lambda row: jax.lax.psum(row, "i"), axis_name="i")
jaxpr = jax.make_jaxpr(column_sums)(x).pretty_print(use_color=False)
assert all(word in jaxpr for word in ("jit[", "shard_map[", "check_vma=False", "squeeze", "broadcast_in_dim"))
print(jaxpr)

# %% [markdown]
# Read it from the outside in:
#
# 1. `jit` compiles the whole thing.
# 2. `shard_map`, which lesson 2 borrowed, runs a function on each device's shard, over a mesh that `pmap` made:
#    `Mesh('i': 4)`. Its `in_specs` and `out_specs`, both `P('i')`, say how the argument and the result are sharded.
#    [Lesson 4](04_shard_map.ipynb) is all about it.
# 3. A shard of `x` has shape `[1,2]`. `squeeze` drops the 1, your function runs, and `broadcast_in_dim` puts a 1 back.
# 4. `check_vma=False` turns off a check that the devices agree where you say that they do. So if you forget the `pmean`
#    in `update`, `out_axes=None` raises no error, and you read the weights of one device.
#
# That is all there is to it, so we can write it ourselves. (`Auto` is the type of mesh axis that `pmap` uses;
# [lesson 5](05_jit_and_named_sharding.ipynb) explains it.)

# %%
line = jax.make_mesh((4,), ("i",), axis_types=(AxisType.Auto,))


def my_pmap(f):
    def on_shard(shard):
        return f(shard.squeeze(0))[None]

    return jax.jit(jax.shard_map(on_shard, mesh=line, in_specs=P("i"), out_specs=P("i"), check_vma=False))


mine = my_pmap(lambda row: jax.lax.psum(row, "i"))(x)
np.testing.assert_array_equal(mine, column_sums(x))
print(mine)

# %% [markdown]
# Keep those few lines in mind. They explain each of the three errors below, whose messages all speak of things that
# you never wrote.
#
# ## A common mistake: more items than devices
#
# `jax.vmap` maps over a leading axis of any length, on one device. It is natural to expect `pmap` to cope too.

# %%
too_many = np.ones((2 * jax.device_count(), 3), np.float32)
try:
    jax.pmap(jnp.sum)(too_many)
except ValueError as error:
    print(error)

# %% [markdown]
# Who asked to squeeze anything? `pmap` did. With twice as many rows as devices, each shard has shape `(2, 3)`, and
# `squeeze` can only drop a dimension of length 1. (If the rows do not divide evenly among the devices, you get an
# `IndivisibleError` instead.)
#
# The cure is the reshape that we gave the batch. `pmap` takes the first dimension, and `vmap` the second.

# %%
eight_rows = np.arange(16, dtype=np.float32).reshape(8, 2)
row_sums = jax.pmap(jax.vmap(jnp.sum), axis_name="i")(eight_rows.reshape(4, 2, 2))
np.testing.assert_array_equal(np.reshape(row_sums, 8), eight_rows.sum(axis=1))
sl.show(row_sums)

# %% [markdown]
# ## A common mistake: `pmap` while a mesh is set
#
# Newer code often calls `jax.set_mesh(mesh)`, which makes `mesh` the **context mesh**: the one that JAX uses wherever
# you do not name one. Add that line to an old script, and a `pmap` far away from it breaks.

# %% tags=["nbval-ignore-output"]
data_mesh = jax.make_mesh((4,), ("data",))
message = ""
with jax.set_mesh(data_mesh):
    try:
        column_sums(x)
    except ValueError as error:
        message = str(error)
assert "should match the mesh passed to shard_map" in message
print(message)

# %% [markdown]
# `pmap` passed its own mesh, with the axis `'i'`, to `shard_map`, which refuses a mesh other than the context mesh.
# The cure is to set a mesh only in a `with` block, as here, and to call `pmap` outside the block. If other code has set
# one for good, `with jax.set_mesh(None):` puts it aside.

# %%
with jax.set_mesh(data_mesh), jax.set_mesh(None):  # The second puts the first aside.
    print(column_sums(x))

# %% [markdown]
# ## A common mistake: one `pmap` inside another
#
# A `pmap` has one axis, so people who wanted a grid of devices used to nest them. This case comes from a snippet
# published in 2022. The outer map takes a row of a 2×2 matrix. The inner map takes one number of that row, and also
# uses the whole row. And there is a `grad` between the two.
#
# We take the mapping function as a parameter, so that we can try more than one.

# %%
square = np.arange(4, dtype=np.float32).reshape(2, 2) / 3


def nested(mapper):
    def per_row(row):
        def per_number(number):
            return jnp.cos(number) * jnp.tan(jnp.sin(row).sum()) * jnp.tanh(row).sum()

        inner = mapper(per_number, axis_name="inner")
        return jax.grad(lambda numbers: inner(numbers).sum())(row)

    return mapper(per_row, axis_name="outer")


# %% tags=["nbval-ignore-output"]
message = ""
try:
    nested(jax.pmap)(square)
except ValueError as error:
    message = str(error)
assert "'outer': 2" in message and "should match the mesh passed to shard_map" in message
print(message)

# %% [markdown]
# It is the previous error again. The outer `pmap` made a mesh of two devices, knowing nothing of the inner one. While
# its function is traced, that mesh is the context mesh. Then the inner `pmap` brings a second mesh. Nobody ever made
# the 2×2 mesh that the program needs.
#
# ### The same numbers from `vmap`
#
# `vmap` means the same as `pmap`, takes an `axis_name`, understands `psum`, and nests freely. It only stays on one
# device. That makes it the quickest way to learn what old code computed. `in_old_jax` is what the nested `pmap`
# returned on JAX 0.7.2, which could still run it.

# %%
in_old_jax = np.array([[0, -0.03570326], [-7.4616175, -10.153688]])
from_vmap = jax.jit(nested(jax.vmap))(square)
np.testing.assert_allclose(from_vmap, in_old_jax, rtol=1e-3)
print(np.round(np.asarray(from_vmap), 3))

# %% [markdown]
# ### What its replica groups meant
#
# The snippet came with the program that JAX made of it in 2022, under `jit`. That program has no mesh and no axis
# names. It runs as four **replicas**, copies numbered 0 to 3, and holds six all-reduces, spelt `cross-replica-sum`:
#
# | How many | Of | `replica_groups` |
# |---|---|---|
# | five | `f32[2]` | `[[0, 1], [2, 3]]` |
# | one | `f32[2,2]` | `[[0, 2], [1, 3]]` |
#
# Replica groups are the device groups of lesson 2. Replica number `2 * outer + inner` handled `square[outer, inner]`,
# which is just how a 2×2 mesh numbers its positions.
#
# **Predict.** Which of the two groupings is the inner axis? And why would a function that calls no `psum` hold
# all-reduces at all?
#
# Here is what that program did with the result of each `pmap`, rebuilt on a mesh. `axis_index` is a device's position
# along an axis, and `a.at[i].set(b)` is a copy of `a` with `b` at index `i`. A report's `run()` runs the compiled
# program on the arguments that were inspected.

# %%
grid = jax.make_mesh((2, 2), ("outer", "inner"), axis_types=(AxisType.Auto,) * 2)


def stack_over(axis, mine):
    slots = jnp.zeros((2, *mine.shape)).at[jax.lax.axis_index(axis)].set(mine)
    return jax.lax.psum(slots, axis)


@jax.shard_map(mesh=grid, in_specs=P("outer", "inner"), out_specs=P())
def stack_twice(shard):
    row = stack_over("inner", shard[0, 0])
    return stack_over("outer", row)


stacking = sl.inspect(stack_twice, square)
np.testing.assert_array_equal(stacking.run(), square)
over_inner, over_outer = stacking.collectives
assert np.array_equal(over_inner.groups, [[0, 1], [2, 3]]) and over_inner.operands[0].type == "float32[2]"
assert np.array_equal(over_outer.groups, [[0, 2], [1, 3]]) and over_outer.operands[0].type == "float32[2,2]"
stacking

# %%
sl.show(over_inner)

# %% [markdown]
# The same shapes, and the same groups. A group holds the devices that differ **only** along the axis in question. So
# `[[0, 1], [2, 3]]` is the inner axis, two devices that share a row, and `[[0, 2], [1, 3]]` is the outer.
#
# And the sums were really gathers. Each replica wrote its own result into an array of zeros, and adding those up
# stacked the results: `[a, 0] + [0, b] = [a, b]`. The inner `pmap` did that five times: for its result, for three
# values that `grad` kept for later, and for the gradient. The outer one did it once.
#
# ### The same numbers from one `shard_map`
#
# To run it on four devices today, make the 2×2 mesh yourself and map over both axes at once. The inner function used
# two things, its own number and its whole row, so we pass the matrix twice, with a spec for each.
#
# **Predict.** How many of the six all-reduces are left?


# %%
@jax.shard_map(mesh=grid, in_specs=(P("outer", "inner"), P("outer", None)), out_specs=P("outer", "inner"))
def flat(number, row):  # Of shapes (1, 1) and (1, 2): shard_map drops no dimension.
    scale = jnp.tan(jnp.sin(row).sum()) * jnp.tanh(row).sum()
    return jax.grad(lambda number: (jnp.cos(number) * scale).sum())(number)


by_rows = jax.device_put(square, NamedSharding(grid, P("outer", None)))
flattened = sl.inspect(flat, by_rows, by_rows)
assert not flattened.collectives
from_shard_map = flattened.run()
np.testing.assert_allclose(from_shard_map, in_old_jax, rtol=1e-3)
sl.show(from_shard_map)

# %% [markdown]
# None. Each device starts with its row and keeps its own number of the result, so nothing has to be stacked. All six
# all-reduces were book-keeping, and the mathematics needed none of them.
#
# ## Exercises
#
# Replace each `...` and run the cell. If you are stuck, `sl.exercise("03-shapes").hint()` gives one hint at a time, and
# `.explain()` the worked solution.
#
# ### Exercise 3.1: Inside and outside
# `a` has shape `(3, 4)` and `b` has shape `(3, 5)`. We call
#
# ```python
# jax.pmap(lambda a, b: a @ b, in_axes=(1, None))(a, b)
# ```
#
# Without running it, give the shapes of `a` and `b` inside the function, and of the result outside.

# %% tags=["exercise"]
shapes = {"a inside": ..., "b inside": ..., "result": ...}

sl.exercise("03-shapes").check(shapes)

# %% [markdown]
# ### Exercise 3.2: Within and across
# Without running it, give the result of this call, as a list.
#
# ```python
# rows = np.array([[1, 5], [2, 0], [3, 1], [6, 2]])
# jax.pmap(lambda row: jax.lax.psum(row.max(), "i") - row[0], axis_name="i")(rows)
# ```

# %% tags=["exercise"]
result = ...

sl.exercise("03-within-and-across").check(result)

# %% [markdown]
# ### Exercise 3.3: Replica groups
# An old program nests a `pmap` over 2 items, `"inner"`, inside a `pmap` over 3 items, `"outer"`. It runs as replicas 0
# to 5. Give the replica groups of a `psum` over `"outer"`, as a list of lists.

# %% tags=["exercise"]
groups = ...

sl.exercise("03-replica-groups").check(groups)

# %% [markdown]
# ### Exercise 3.4: More rows than devices
# `table` has shape `(24, 2)`. Write `centre`, which subtracts from each column its mean over all 24 rows, and returns
# shape `(24, 2)`. Do the work in a `pmap` over four devices, with a `psum` or a `pmean`. A device may send 12 bytes.
# The check runs your function under `jax.jit`, so use `jnp` in it and not `np`.


# %% tags=["exercise"]
def centre(table):
    return ...


sl.exercise("03-centre").check(centre)

# %% [markdown]
# ### Exercise 3.5: The last batch
# The last batch of a data set is seldom full, so it is padded. Each of four devices has 8 `losses`, and a `mask` of 8
# numbers: 1 for a real example, 0 for padding. Devices have different numbers of real examples, and the last may have
# none. Write the function for one device that returns the mean loss over the real examples of **all** devices. The
# check wraps it in `jax.pmap(..., axis_name="i")`. A device may send 12 bytes.


# %% tags=["exercise"]
def mean_loss(losses, mask):
    return ...


sl.exercise("03-last-batch").check(mean_loss)

# %% [markdown]
# ### Exercise 3.6: The same step, a quarter of the bytes
# When a device's part of the batch is too large for its memory, it works through it in pieces, called
# **microbatches**. This step has four on each device. `jax.lax.map(f, xs)` is a compiled loop that applies `f` to each
# item of `xs` and stacks the results.


# %%
def chatty_update(w, inputs, targets):  # On one device: (8,), (4, 2, 8) and (4, 2).
    def one(microbatch):
        return jax.lax.pmean(jax.grad(loss)(w, *microbatch), "i")

    return w - 0.25 * jax.lax.map(one, (inputs, targets)).mean(axis=0)


chatty_step = jax.pmap(chatty_update, axis_name="i", in_axes=(None, 0, 0), out_axes=None)
chatty = sl.inspect(chatty_step, jnp.ones(8), jnp.ones((4, 4, 2, 8)), jnp.ones((4, 4, 2)))
assert chatty.sent_bytes == 192
chatty

# %% [markdown]
# A device sends 192 bytes. Write `quiet_step`, a pmapped function with the same arguments and the same result as
# `chatty_step`, in which a device sends at most 48. It must still take one microbatch at a time, with `jax.lax.map` or
# `jax.lax.scan`.


# %% tags=["exercise"]
def quiet_update(w, inputs, targets):
    return ...


quiet_step = ...

sl.exercise("03-quiet-step").check(quiet_step)

# %% [markdown]
# ### Exercise 3.7: Flatten a nested `pmap`
# This no longer runs:
#
# ```python
# def per_row(row):
#     def per_number(number):
#         return (number - row.max()) * jax.lax.psum(number, "outer")
#
#     return jax.pmap(per_number, axis_name="inner")(row)
#
# jax.pmap(per_row, axis_name="outer")(matrix)
# ```
#
# Write it as one `shard_map` on `grid`. This time the 2×2 matrix comes once, sharded `P("outer", "inner")`, so no
# device has a whole row. The result is sharded in the same way. A device may send 8 bytes.


# %% tags=["exercise"]
@jax.shard_map(mesh=grid, in_specs=P("outer", "inner"), out_specs=P("outer", "inner"))
def ported(number):
    return ...


sl.exercise("03-flatten").check(ported)

# %%
sl.tally("03")

# %% [markdown]
# ## Recap
#
# - `pmap` gives each device one item of the leading axis, drops that axis, and stacks the results. `None` in `in_axes`
#   gives every device the whole argument.
# - Devices talk where you call a collective with the axis name. `sum` adds within a device, `psum` across devices.
# - A data-parallel step is a local gradient and one `pmean`. Its traffic follows the size of the model.
# - `pmap` is `jit` of `shard_map`, on a one-axis mesh of its own, with a `squeeze`. So it fails with more items than
#   devices, under another mesh, and inside another `pmap`.
# - For a nested `pmap`, nested `vmap` gives the numbers, and one `shard_map` over two axes gives the parallelism.
#
# In JAX's documentation: [migrating to the new `jax.pmap`](https://docs.jax.dev/en/latest/migrate_pmap.html).
#
# Next: [lesson 4](04_shard_map.ipynb), on the function that `pmap` is made of.
