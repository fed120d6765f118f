# %% [markdown]
# # 0. A tour
#
# **JAX has four ways to spread a program over many devices. How do they differ, and what really runs?**
#
# This tour writes one matrix product in all four, on eight devices. Each time you will see where the numbers are, and
# what the compiler makes the devices say to each other. Do not try to remember the code: every part of it gets a lesson
# of its own. Run each cell with Shift+Enter.
#
# *About 10 minutes. You need NumPy, and to have met `jax.jit` and `jax.grad`.*

# %%
try:
    import shardlens as sl
except ModuleNotFoundError:
    raise SystemExit("shardlens is missing: run `make lab` in the workbook, or see docs/setup.md.") from None

sl.setup(devices=8)

# %% [markdown]
# A **device** is a processor with its own memory, such as a TPU chip or a GPU. If you do not have eight, `sl.setup` has
# JAX treat your CPU as eight. `sl` is shardlens, this workbook's helper. It only looks at programs: everything that
# computes is plain JAX.
#
# ## The problem
#
# Here is the product, in NumPy.

# %%
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

x = np.array([[1, 2, 3, 4, 5, 6, 7, 8], [1, 1, 1, 1, 1, 1, 1, 1]], dtype=np.float32)
w = np.array([[1, 0], [1, 1], [1, 0], [1, 1], [1, 0], [1, 1], [1, 0], [1, 1]], dtype=np.float32)

expected = x @ w
print(expected)

# %% [markdown]
# Now pretend that `x` and `w` are too large for one device. Line up eight devices, and give each one column of `x` and
# the matching row of `w`. The line of devices is a **mesh**, and we name its one axis `"i"`. `P(None, "i")` says "leave
# the rows whole, and split the columns along `i`". The piece that a device gets is its **shard**.

# %%
devices = jax.devices()[:8]
mesh = jax.make_mesh((8,), ("i",), axis_types=(AxisType.Auto,), devices=devices)

x_split = jax.device_put(x, NamedSharding(mesh, P(None, "i")))
w_split = jax.device_put(w, NamedSharding(mesh, P("i", None)))

sl.show(x=x_split, w=w_split)

# %% [markdown]
# Each device has its own number and colour, in every picture of the workbook.
#
# **Predict.** The top left number of the answer is 36 = 1 + 2 + … + 8. Which device can work it out alone?
#
# None can. A device can multiply its column by its row, and that gives one *term* of each sum. To finish, the devices
# must add up their terms, which means sending them to each other. A step in which devices exchange data is a
# **collective**, and this one, "add up and tell everyone", is an **all-reduce**. The four styles differ in who asks for
# it: you, or the compiler.
#
# ## 1. `pmap`: one slice for each device
#
# The oldest style is like a loop over the first dimension, with each turn on a device of its own. You write what one
# device does, and you call the all-reduce yourself, as `psum`.


# %%
def one_term(column, row):
    return jax.lax.psum(jnp.outer(column, row), "i")


with_pmap = jax.pmap(one_term, axis_name="i")
y_pmap = with_pmap(x.T, w)  # x is transposed, as pmap deals out the first dimension.

assert all(np.array_equal(copy, expected) for copy in np.asarray(y_pmap))
sl.show(y_pmap)

# %% [markdown]
# Every device has the answer, but `pmap` stacks the eight results in one array of shape `(8, 2, 2)`. It does not know
# that they are equal, so to JAX that is one copy of a larger array.
#
# What did the devices do? `sl.inspect` compiles a function without running it, and reports the collectives in the
# compiled program.

# %%
pmap_report = sl.inspect(with_pmap, x.T, w)
pmap_report

# %% [markdown]
# One all-reduce, among all eight devices, of a 2 × 2 array, with the line of code that caused it. The heading names the
# compiler, XLA.
#
# ## 2. `shard_map`: your code sees one shard
#
# `shard_map` is the successor of `pmap`. Your function still sees one device's part and calls `psum` itself. But
# outside it, arrays keep their true shapes: `in_specs` says how the inputs are cut, and `out_specs` how the results fit
# together. Here `P()` says that all devices hold the same result.


# %%
@jax.shard_map(mesh=mesh, in_specs=(P(None, "i"), P("i", None)), out_specs=P())
def with_shard_map(x_shard, w_shard):
    return jax.lax.psum(x_shard @ w_shard, "i")  # A (2, 1) shard times a (1, 2) shard.


y_shard_map = with_shard_map(x_split, w_split)

assert np.array_equal(y_shard_map, expected)
sl.show(y_shard_map)

# %%
shard_map_report = sl.inspect(with_shard_map, x_split, w_split)
shard_map_report

# %% [markdown]
# The result is now one 2 × 2 array, of which each device has a copy. It is **replicated**.
#
# ## 3. `jit` with `NamedSharding`: the compiler decides
#
# Now write nothing about devices at all. The function below is the one that you would write for a single device. Its
# arguments are already split, and `jax.jit` takes that as its instructions.
#
# **Predict.** There is no `psum` in this code. Will the compiled program hold a collective?


# %%
@jax.jit
def with_jit(x, w):
    return x @ w


y_jit = with_jit(x_split, w_split)

assert np.array_equal(y_jit, expected)
sl.show(y_jit)

# %%
jit_report = sl.inspect(with_jit, x_split, w_split)
jit_report

# %% [markdown]
# It holds the same all-reduce. The compiler saw that it was needed and put it in. That is convenient, and it is also
# how a program comes to send gigabytes from a line that looks harmless.
#
# ## 4. Explicit sharding: the type says where the numbers are
#
# The newest style keeps the single-device code, but makes the placement part of each array's type. Where there is a
# choice to make, JAX asks you to make it. Here we choose *not to add up yet*: `unreduced={"i"}` leaves each device with
# its own term.

# %%
explicit = jax.make_mesh((8,), ("i",), axis_types=(AxisType.Explicit,), devices=devices)


def terms_of(x, w):
    return jnp.matmul(x, w, out_sharding=P(unreduced={"i"}))


with jax.set_mesh(explicit):
    x_typed = jax.device_put(x, P(None, "i"))
    w_typed = jax.device_put(w, P("i", None))
    terms = jax.jit(terms_of)(x_typed, w_typed)

sl.show(terms)

# %% [markdown]
# This is the moment that the other three styles went through unseen. The `{U:i}` in the type means **unreduced** over
# `i`: the array's value is the sum of what the devices hold. Add up the top left corners, and you get the 36.
#
# Nothing has been sent so far. The all-reduce comes when you ask for a replicated array, with `reshard`.


# %%
@jax.jit
def with_explicit(x, w):
    return jax.reshard(terms_of(x, w), P())


with jax.set_mesh(explicit):
    assert not sl.inspect(terms_of, x_typed, w_typed).collectives
    assert np.array_equal(with_explicit(x_typed, w_typed), expected)
    explicit_report = sl.inspect(with_explicit, x_typed, w_typed)

explicit_report

# %% [markdown]
# ## Four ways to write it, one thing that runs

# %%
reports = {"pmap": pmap_report, "shard_map": shard_map_report, "jit": jit_report, "explicit": explicit_report}
for report in reports.values():
    sl.assert_traffic(report, {"all-reduce@i": 1})

sl.compare(**reports)

# %% [markdown]
# None has a *finding*, which is traffic that looks wasted.
#
# | Style | Your code sees | Who asks for the collective |
# |---|---|---|
# | `pmap` | one slice | you, with `psum` |
# | `shard_map` | one shard | you, with `psum` |
# | `jit` with `NamedSharding` | whole arrays | the compiler |
# | explicit | whole arrays, with their placement in their types | you, by the type that you ask for |
#
# So there is only one subject to learn: where the numbers are, and what has to move. The styles are four ways of saying
# it. Here is how an all-reduce can move its numbers round a ring of four devices. Run the cell and press play.

# %%
sl.widgets.collective("all-reduce")

# %% [markdown]
# ## Your turn
#
# Every lesson ends with exercises, which JAX's own compiler checks. Here is a first one.
#
# ### Exercise 0.1: Split it another way
#
# Take `with_jit` again, but give it a taller `x`, with eight rows. Each device holds one whole *row* of `x`, and a copy
# of all of `w`. How many collectives does the compiled program hold? Replace the `...` with a number and run the cell.
# If you are stuck, run `sl.exercise("00-split-by-rows").hint()`.

# %% tags=["exercise"]
how_many = ...

sl.exercise("00-split-by-rows").check(how_many)

# %%
sl.tally("00")

# %% [markdown]
# ## The map
#
# The **core course** teaches you to predict the collectives of a sharded program, and to write it in each style. Take
# it in order.
#
# | Lesson | The question that it answers |
# |---|---|
# | [1. Meshes and shards](01_meshes_and_shards.ipynb) | What does each device hold? |
# | [2. Collectives](02_collectives.ipynb) | How do devices exchange data, and how many bytes does it take? |
# | [3. `pmap`](03_pmap.ipynb) | What does the `pmap` code that I inherited do? |
# | [4. `shard_map`](04_shard_map.ipynb) | How do I write each device's program myself? |
# | [5. `jit` and `NamedSharding`](05_jit_and_named_sharding.ipynb) | What does the compiler decide for me, and how do I steer it? |
# | [6. Explicit sharding](06_explicit_sharding.ipynb) | How do I see shardings in the types, and which style should I choose? |
# | [7. Gradients](07_gradients.ipynb) | What does the backward pass send, and why is my gradient N times too large? |
# | [8. Reduced and unreduced](08_reduced_unreduced.ipynb) | How do I choose when a sum over devices is taken? |
#
# The **advanced course** goes from toy arrays to real work. Take its lessons as you need them.
#
# | Lesson | The question that it answers |
# |---|---|
# | [9. MLIR without JAX](09_mlir_without_jax.ipynb) | Can I shard a program that JAX did not write? |
# | [10. The hidden all-gather](10_hidden_all_gather.ipynb) | Why does a small slice move a whole array? |
# | [11. What it costs](11_what_it_costs.ipynb) | How long does a collective take, and when does it matter? |
# | [12. Remote DMA](12_remote_dma.ipynb) | What is underneath a collective? |
# | [13. Train a transformer](13_train_a_transformer.ipynb) | How do I shard a real model, and will it fit? |
# | [14. Many hosts](14_many_hosts.ipynb) | What changes when the devices are on several machines? |
#
# JAX's own overview of the styles is
# [Distributed arrays and automatic parallelization](https://docs.jax.dev/en/latest/parallel.html).
#
# Go on to [lesson 1](01_meshes_and_shards.ipynb).
