# %% [markdown]
# # 1. Meshes and shards
#
# **My array is too big for one device. How do I spread it over several, and what does each one then hold?**
#
# By the end you will be able to place an array on a group of devices in any layout, to read a layout from one short
# line of code, and to work out its bytes on each device before you allocate anything. Every later lesson uses these
# words and these pictures.
#
# *About 35 minutes. Builds on [lesson 0](00_tour.ipynb).*

# %%
try:
    import shardlens as sl
except ModuleNotFoundError:
    raise SystemExit("shardlens is missing: run `make lab` in the workbook, or see docs/setup.md.") from None

sl.setup(devices=4)

# %%
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

# %% [markdown]
# ## Devices
#
# A **device** is a processor with its own memory, such as a TPU chip or a GPU. It can compute only on what is in that
# memory. Where there are not enough chips, `sl.setup` asks JAX to treat your CPU as four devices. They are no faster
# than one, but arrays are laid out on them by the same rules as on chips.
#
# Having four devices does not make JAX use them. A new array lands on the first, whole.

# %%
devices = jax.devices()[:4]

print("devices:        ", [device.id for device in devices])
print("a new array is on", [device.id for device in jnp.arange(8).devices()])

# %% [markdown]
# ## A mesh, a spec and a sharding
#
# To spread an array out you say two things: how the devices are arranged, and how the array lies on that arrangement.
#
# The arrangement is a **mesh**: a grid of devices whose **axes** have names. The simplest is a line, with one axis. The
# name is yours to choose. (In this workbook a mesh has *axes* and an array has *dimensions*, so that the two are never
# mixed up.)

# %%
line = jax.make_mesh((4,), ("x",), devices=devices)

sl.show(line)

# %% [markdown]
# Each device keeps its number and its colour in every picture. ("Explicit" is the axis's *type*. It matters once you
# compute, in [lesson 6](06_explicit_sharding.ipynb), and makes no difference to where an array is placed.)
#
# How the array lies on the mesh is a **partition spec**, or *spec*, written `P(...)`. It has **one entry for each
# dimension of the array**. An axis name means "cut this dimension into equal parts, one for each device along that
# axis". `None` means "leave this dimension whole".
#
# A mesh and a spec together make a **sharding**, and `jax.device_put` copies an array onto the devices as a sharding
# says. Here it cuts the 8 rows along `x`, and leaves the 4 columns whole.

# %%
numbers = np.arange(32, dtype=np.float32).reshape(8, 4)

by_rows = jax.device_put(numbers, NamedSharding(line, P("x", None)))

sl.show(by_rows)

# %% [markdown]
# The piece that one device holds is its **shard**. The picture shows the whole array with its cuts, and beside it the
# mesh with each device's shard. JAX will tell you the same itself: `addressable_shards` lists the shards that this
# Python process can reach, which on one machine is all of them.

# %%
for shard in by_rows.addressable_shards:
    rows = shard.index[0]
    print(f"device {shard.device.id} holds rows {rows.start}:{rows.stop}, an array of shape {shard.data.shape}")

# %% [markdown]
# To your code, `by_rows` is still one array. Its shape is that of the whole, the **global shape**, and arithmetic on it
# gives what it would give on one device. A sharding says where the numbers are. It does not change what they are.
#
# (A few operations, such as `by_rows[0]`, raise a `ShardingTypeError` to ask where their result should go.
# [Lesson 6](06_explicit_sharding.ipynb) answers that. To look at values until then, use `np.asarray(by_rows)`.)

# %%
assert np.array_equal(2 * by_rows, 2 * numbers)

print("shape:", by_rows.shape)
print("sum:  ", by_rows.sum())
print("type: ", jax.typeof(by_rows))

# %% [markdown]
# The last line is JAX's notation for a sharded array, and the heading of our pictures. Read `float32[8@x,4]` as
# "8 rows split over `x`, and 4 whole columns". The sizes in it are always the global ones.
#
# **Predict.** Swap the two entries, to `P(None, "x")`. What shape is a shard now, and which numbers does device 1 hold?

# %%
by_columns = jax.device_put(numbers, NamedSharding(line, P(None, "x")))

assert by_columns.addressable_shards[1].data.shape == (8, 1)
sl.show(by_columns)

# %% [markdown]
# Each device has one column, of shape `(8, 1)`. The *position* of an entry picks the dimension, and its *name* picks
# the axis.
#
# You may leave out any `None`s at the end of a spec: `P("x")` places an array just as `P("x", None)` does.
#
# ## Two axes, and copies
#
# The same four devices can be arranged as a 2 × 2 grid. Its axes have the names that you will meet in training code:
# `dp` for *data parallel*, which by custom splits the batch, and `tp` for *tensor parallel*, which splits the weights.
# To JAX they are only names.
#
# With two axes, you can cut two dimensions.

# %%
grid = jax.make_mesh((2, 2), ("dp", "tp"), devices=devices)

tiled = jax.device_put(numbers, NamedSharding(grid, P("dp", "tp")))

sl.show(tiled)

# %% [markdown]
# A device's place along `dp` picks its rows, and its place along `tp` picks its columns.
#
# **Predict.** `P("dp", None)` cuts the array into only two pieces, and there are four devices. Do two of them hold
# nothing?

# %%
halves = jax.device_put(numbers, NamedSharding(grid, P("dp", None)))

assert [shard.data.shape for shard in halves.addressable_shards] == [(4, 4)] * 4
sl.show(halves)

# %% [markdown]
# Every device of the mesh always holds a shard. The spec does not mention `tp`, so a device's place along `tp` makes no
# difference to what it gets, and both devices in a row of the mesh hold the same half. The array is **sharded** over
# `dp` and **replicated** over `tp`.
#
# That is the whole rule:
#
# > **An axis that the spec names splits the array. An axis that it does not name copies it.**
#
# So the empty spec, `P()`, puts a complete copy on every device. Such an array is *fully replicated*. Copies cost
# memory, but a device that has a copy need not ask another for it.
#
# ## Several axes on one dimension
#
# How do you cut the rows in four on `grid`, where no axis has four devices? Give that one dimension a *tuple* of axes.
# Mind the brackets: `P(("dp", "tp"))` has one entry, and `P("dp", "tp")` has two.
#
# **Predict.** The order in the tuple matters. Device 1 is at `dp` = 0, `tp` = 1. Which quarter of the numbers 0 to 7
# does it get from `("dp", "tp")`, and which from `("tp", "dp")`?

# %%
eight = np.arange(8, dtype=np.float32)

dp_first = jax.device_put(eight, NamedSharding(grid, P(("dp", "tp"))))
tp_first = jax.device_put(eight, NamedSharding(grid, P(("tp", "dp"))))

assert dp_first.addressable_data(1).tolist() == [2, 3]
assert tp_first.addressable_data(1).tolist() == [4, 5]
sl.show(dp_first=dp_first, tp_first=tp_first)

# %% [markdown]
# The first axis in the tuple makes the coarse cut, and the next one cuts each piece again. With `dp` first, device 1
# gets the first half (`dp` = 0), and of that the second half (`tp` = 1): the numbers 2 and 3. With `tp` first it gets
# the second half, and of that the first half: 4 and 5.
#
# A dimension can have several axes, but an axis can be named only once in a spec.
#
# Now try it yourself. Choose axes for each dimension below, and say what you expect before you look. Can you give
# devices 0 and 1 the same half of the columns? What happens if you give `dp` to both dimensions?

# %%
sl.widgets.sharding(mesh={"dp": 2, "tp": 2}, spec=P(None, "tp"), shape=(4, 8))

# %% [markdown]
# ## Device order
#
# A spec gives each *place* in the mesh a shard. Which *device* stands in that place is up to the mesh. Underneath, a
# mesh is a NumPy array of devices with a name for each axis, and `Mesh` builds one from exactly the array that you give
# it.
#
# **Predict.** Here is a line with the devices in reverse order, and the same spec as before. Who holds the number 0?

# %%
backwards = Mesh(np.array(devices[::-1]), ("x",))

usual = jax.device_put(eight, NamedSharding(line, P("x")))
turned = jax.device_put(eight, NamedSharding(backwards, P("x")))

assert [shard.device for shard in turned.addressable_shards if 0 in shard.data] == [devices[3]]
assert np.array_equal(usual, turned)
sl.show(usual=usual, turned=turned)

# %% [markdown]
# Device 3 does, because it now stands first. The two arrays are equal, and only their homes differ.
#
# Order matters on real hardware, where some pairs of chips have a direct link and others do not. Data mostly travels
# along the axes of the mesh, so neighbours in the mesh should be neighbours on the wires. `jax.make_mesh` knows how TPU
# chips are wired and orders them to suit, which is why a mesh of chips may not count 0, 1, 2, 3 as ours do. Prefer it,
# and keep `Mesh` for when you know better. (By default `Mesh` also gives its axes another type, "Auto", and
# `jax.typeof` leaves such axes out. That is the subject of [lesson 5](05_jit_and_named_sharding.ipynb).)
#
# ## Bytes on each device
#
# The rule tells you the memory too. Each named axis divides the array, and the others do nothing for you:
#
# > **bytes on one device = bytes of the whole array ÷ the product of the sizes of the named axes**
#
# You can check a plan without the array, and even without the devices. An `AbstractMesh` has only sizes and names, and
# a sharding's `shard_shape` does the division.
#
# **Predict.** A `float32` matrix of 16,384 × 65,536 takes 4 GiB. On 64 chips, with `dp` = 16 and `tp` = 4, how much
# does each chip hold under `P(None, "tp")`?

# %%
pod = AbstractMesh((16, 4), ("dp", "tp"))


def mebibytes_each(spec):
    shard_shape = NamedSharding(pod, spec).shard_shape((16_384, 65_536))
    return math.prod(shard_shape) * 4 // 2**20  # A float32 takes 4 bytes.


plans = {"P()": P(), 'P(None, "tp")': P(None, "tp"), 'P("dp", None)': P("dp", None), 'P("dp", "tp")': P("dp", "tp")}
for text, plan in plans.items():
    print(f"{text:14} {mebibytes_each(plan):5,} MiB on each chip")

assert [mebibytes_each(plan) for plan in plans.values()] == [4096, 1024, 256, 64]

# %% [markdown]
# It holds 1 GiB. Only the 4 of `tp` divides the matrix, and the 16 of `dp` makes sixteen copies. More chips do not mean
# less memory on each unless the spec names the axis that grew.
#
# One trap remains. `jax.device_put(jnp.zeros(shape), sharding)` first builds the whole array on one device, which is
# just what you were trying to avoid. Functions such as `jnp.zeros` and `jnp.ones` take the sharding as `device=`, and
# then nothing larger than a shard is ever built. Given several arrays in a dict, `sl.show` adds up their bytes.

# %%
layer = {
    "weights": jnp.ones((512, 1024), device=NamedSharding(grid, P("dp", "tp"))),
    "inputs": jnp.ones((256, 512), device=NamedSharding(grid, P("dp", None))),
    "bias": jnp.zeros(1024, device=NamedSharding(grid, P())),
}

sl.show(layer)

# %% [markdown]
# ## A common mistake: a shape that does not divide
#
# All the shards of an array have the same shape. So a dimension must be a multiple of the number of pieces that it is
# cut into. People meet this at the end of their first epoch, when the last batch comes up short: here, six losses for
# four devices.

# %% tags=["nbval-ignore-output"]
losses = np.array([1, 2, 3, 4, 5, 9], dtype=np.float32)
along_x = NamedSharding(line, P("x"))

try:
    jax.device_put(losses, along_x)
except ValueError as error:
    print(str(error).split(". ")[0])
    assert "partitioned 4 times" in str(error)
else:
    raise AssertionError("Six numbers do not divide among four devices.")

# %% [markdown]
# JAX will not pad the array for you. You can drop the odd rows, leave the dimension whole, or pad it yourself. If you
# pad, the error goes away and a quieter one takes its place.
#
# **Predict.** The mean of the six losses is 4. What is it after padding with two zeros?

# %%
padded_losses = jax.device_put(np.pad(losses, (0, 2)), along_x)
is_real = jax.device_put(np.arange(8) < 6, along_x)

print("mean with the padding:", padded_losses.mean())
print("mean of the real rows:", padded_losses.mean(where=is_real))

assert (padded_losses.mean(), padded_losses.mean(where=is_real), losses.mean()) == (3, 4, 4)
sl.show(padded_losses=padded_losses, is_real=is_real)

# %% [markdown]
# The zeros count as examples, and pull the mean down to 3. The cure is a **mask**: an array of flags that says which
# rows are real, sharded as the rows are, so that each device has the flags for its own rows.
#
# ## Exercises
#
# Replace each `...` and run the cell. If you are stuck, run `sl.exercise("01-predict-a-shard").hint()` with that
# exercise's id, once for each hint; `.explain()` gives a worked solution.
#
# All six use `grid`, with `dp` = 2 and `tp` = 2.
#
# ### Exercise 1.1: Predict a shard
#
# A `float32` array of shape `(6, 10, 4)` is placed on `grid` with `P(None, "tp")`. Without running it, give the shape
# of one shard, its size in bytes, and how many devices hold each shard.

# %% tags=["exercise"]
one_shard = {"shape": ..., "bytes": ..., "copies": ...}

sl.exercise("01-predict-a-shard").check(one_shard)

# %% [markdown]
# ### Exercise 1.2: Four tiles
#
# Give the spec that places this array of shape `(4, 6)` on `grid` as shown. Look closely at which device has which
# tile.

# %%
sl.exercise("01-four-tiles").target()

# %% tags=["exercise"]
tiles = ...

sl.exercise("01-four-tiles").check(tiles)

# %% [markdown]
# ### Exercise 1.3: Four stripes
#
# Now this array, of shape `(2, 8)`.

# %%
sl.exercise("01-four-stripes").target()

# %% tags=["exercise"]
stripes = ...

sl.exercise("01-four-stripes").check(stripes)

# %% [markdown]
# ### Exercise 1.4: Follow the wires
#
# In some machine, `devices[0]` has a fast link to `devices[2]`, and `devices[1]` has one to `devices[3]`. The other
# links are slow. Most of your traffic will run along `tp`.
#
# Write a function that takes such a list of four devices and returns a 2 × 2 `Mesh` with the axes `dp` and `tp`, in
# which two devices that differ only along `tp` always share a fast link. The check passes in lists of its own.


# %% tags=["exercise"]
def make_grid(devices):
    return ...


sl.exercise("01-follow-the-wires").check(make_grid)

# %% [markdown]
# ### Exercise 1.5: A batch of any size
#
# Write a function that takes a NumPy array of shape `(rows, columns)`, with any number of rows, and returns two arrays
# on `grid`:
#
# - `padded`: the batch, followed by the fewest rows of zeros that let its rows be split over **all four** devices, and
#   split in that way;
# - `real`: one flag for each row of `padded`, true for the rows of the batch, each on the same device as its row.


# %% tags=["exercise"]
def place_batch(batch):
    padded = ...
    real = ...
    return padded, real


sl.exercise("01-any-batch").check(place_batch)

# %% [markdown]
# ### Exercise 1.6: The same weights in a quarter of the memory
#
# A model's weights are fully replicated on `grid`, and no longer fit. Give a spec for each, so that every device holds
# exactly a quarter of it. You may not pad or reshape them.
#
# | Weight | Shape |
# |---|---|
# | `embedding` | `(50257, 768)` |
# | `filters` | `(3, 3, 6, 10)` |
# | `bias` | `(3072,)` |

# %% tags=["exercise"]
specs = {
    "embedding": ...,
    "filters": ...,
    "bias": ...,
}

sl.exercise("01-a-quarter-each").check(specs)

# %%
sl.tally("01")

# %% [markdown]
# ## Recap
#
# - A **mesh** is a grid of devices with named axes. A **spec** has one entry for each dimension of an array. Together
#   they are a **sharding**, and `jax.device_put` applies it.
# - An axis that the spec names **splits** the array, and one that it does not name **copies** it. So each device holds
#   the array's bytes divided by the sizes of the named axes.
# - A tuple puts several axes on one dimension, with the coarsest cut first.
# - The spec decides which place in the mesh gets a shard, and the mesh decides which device stands there.
# - A dimension must divide evenly. If you pad it, keep a mask.
#
# In JAX's documentation:
# [Distributed arrays and automatic parallelization](https://docs.jax.dev/en/latest/parallel.html) and
# [`jax.sharding`](https://docs.jax.dev/en/latest/jax.sharding.html).
#
# One thing went by without comment: `by_rows.sum()` added up numbers that lay on four different devices. They must have
# talked to each other. [Lesson 2](02_collectives.ipynb) shows how.
