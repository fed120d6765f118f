# %% [markdown]
# # 11. What it costs: from bytes to seconds
#
# **The report says that each device sends 24 MiB. Is that a lot? Will my step run faster on more chips, or will they
# just wait for each other?**
#
# Afterwards you will be able to estimate a collective's time on a TPU slice with one line of arithmetic, find the batch
# size below which more chips stop helping, and write a matrix product that computes while its data are on the way.
#
# *About 50 minutes. Builds on [lesson 4](04_shard_map.ipynb) and [lesson 7](07_gradients.ipynb).*

# %%
try:
    import shardlens as sl
except ModuleNotFoundError:
    raise SystemExit("shardlens is missing: run `make lab` in the workbook, or see docs/setup.md.") from None

sl.setup(devices=4)

# %%
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices()[:4])
by_rows = NamedSharding(mesh, P("x", None))
KiB, MiB = 2**10, 2**20

# %% [markdown]
# ## Links, lines, rings and tori
#
# The chips that you rent together are a **slice**, written `v5e:4x4`: the kind of chip, then the shape. They are not
# wired all to all. Each chip has a **link** to each of its neighbours, and data for any other chip are passed along.
# Crossing one link is a **hop**.
#
# **Predict.** In a slice of 4 × 4 chips, how many hops is it from one corner to the opposite one?

# %%
sl.show("v5e:4x4")

# %% [markdown]
# Six: three across and three down. Each row and each column is a **line** of four chips.
#
# One more link, a **wraparound**, joins the two ends of a line and makes it a **ring**. A slice that is made of rings
# in every direction is a **torus**. A v5p chip has six links, so its slices have three dimensions.
#
# **Predict.** This slice has four times as many chips. Are its farthest two further apart?

# %%
sl.show("v5p:4x4x4")

# %% [markdown]
# No, it is six hops again. On a ring of four, no chip is more than two hops away, and there are three directions.
#
# Only large slices have wraparounds. The figures in this lesson are those of the book
# [How to Scale Your Model](https://jax-ml.github.io/scaling-book/), chapters 2 and 3. A GB is 10⁹ bytes.
#
# | Chip | bfloat16 operations a second, at peak | One link, each way | Dimensions | Has rings |
# |---|---|---|---|---|
# | v4 | 275 × 10¹² | 45 GB/s | 3 | if every side is a multiple of 4 |
# | v5e | 197 × 10¹² | 45 GB/s | 2 | along a side of 16 |
# | v5p | 459 × 10¹² | 90 GB/s | 3 | if every side is a multiple of 4 |
# | v6e | 920 × 10¹² | 90 GB/s | 2 | along a side of 16 |
#
# A *mesh* is your own grid of names, and a *slice* is the wiring. `jax.make_mesh` lays the one on the other, trying to
# keep each mesh axis on neighbouring chips. So the cost of a collective depends on the lines or rings under its axes.
#
# ## Latency against bandwidth
#
# Two numbers describe a link. Its **bandwidth** is the bytes that it carries in a second. Its **latency** is the time
# that a hop takes however little it carries, about 1 µs. We will say that a hop takes the larger of the two times.
#
# In an all-gather every shard must reach every chip. All the links work at once, and in both directions, each carrying
# one shard a hop. So the time is that of the longest journey. On a line of *n* chips that is *n* − 1 hops, from end to
# end. On a ring a shard goes both ways round, and is everywhere after *n*/2. (The ring of lesson 2 ran one way only.)

# %%
LATENCY, LINK, PEAK = 1e-6, 45e9, 197e12  # Seconds a hop; bytes a second; operations a second. All for a v5e.


def gather_seconds(whole_bytes, chips, ring):
    hops = chips / 2 if ring else chips - 1
    return hops * max(LATENCY, whole_bytes / chips / LINK)


# %% [markdown]
# **Predict.** On a line of four, how much longer does it take to gather 32 KiB than 1 KiB? And does gathering 32 MiB
# take twice as long on a line of eight as on a line of four?

# %%
wirings = {"line of 4": (4, False), "line of 8": (8, False), "ring of 16": (16, True)}

print(f"{'':8}", *(f"{name:>12}" for name in wirings))
for label, size in {"1 KiB": KiB, "32 KiB": 32 * KiB, "1 MiB": MiB, "32 MiB": 32 * MiB}.items():
    print(f"{label:>8}", *(f"{gather_seconds(size, *wiring) * 1e6:9.0f} µs" for wiring in wirings.values()))
assert round(LATENCY * LINK) == 45_000 and gather_seconds(KiB, 4, False) == gather_seconds(32 * KiB, 4, False)

# %% [markdown]
# No longer at all, and no. There are two regimes, and they meet at a shard of 45 kB, which a link carries in 1 µs.
#
# - **Small collectives are bound by latency.** Only the hops count. Sending fewer bytes gains nothing, and sending
#   fewer *times* does, which is why the compiler merges small all-reduces into one.
# - **Large ones are bound by bandwidth.** More chips mean more hops, but smaller shards, and the two nearly cancel. The
#   time is about **the whole array over the link's bandwidth**, and half of that on a ring.
#
# The other collectives follow. A reduce-scatter is an all-gather run backwards, and takes as long. An all-reduce is one
# of each, and takes twice as long. And a collective that spans several dimensions of the slice can use the links of all
# of them at once, so their bandwidths add: three rings carry a large array three times as fast as one.
#
# ## The estimate beside a measurement
#
# `report.cost(slice)` does this arithmetic for every collective of a report. Here is a gather of 32 MiB along one line
# of four chips, which we write `v5e:1x4`. We give `sl.inspect` only a shape, so nothing is allocated.


# %%
def gather_report(shape, dtype="float32"):
    gather = jax.jit(lambda array: array, out_shardings=NamedSharding(mesh, P()))
    return sl.inspect(gather, jax.ShapeDtypeStruct(shape, dtype, sharding=by_rows))


large_gather, small_gather = gather_report((1024, 8192)), gather_report((128, 256))
assert large_gather.sent_bytes == 24 * MiB
assert np.isclose(large_gather.cost("v5e:1x4").communication, gather_seconds(32 * MiB, 4, ring=False))
large_gather.cost("v5e:1x4")

# %% [markdown]
# So those 24 MiB that each device sends cost about half a millisecond. How far can you trust that? The book's chapter 3
# reports profiles of two gathers along a line of four real v5e chips: one of 32 MiB, like ours, and one of 128 KiB.
#
# **Predict.** Will the estimates be too high or too low? Which one is further off?

# %%
published = {"32 MiB": (large_gather, 680e-6), "128 KiB": (small_gather, 8e-6)}

for label, (report, measured) in published.items():
    estimated = report.cost("v5e:1x4").communication
    assert estimated < measured
    print(f"{label:>8}: estimated {estimated * 1e6:3.0f} µs, measured {measured * 1e6:3.0f} µs,", end=" ")
    print(f"{measured / estimated:.1f} times as long")

# %% [markdown]
# Both are too low, since the model knows only the hardware's limits. The large one is close. The small one is out by
# more than a factor of two, so treat an estimate that is set by latency as rough. Use the model to choose between
# designs before you rent the chips, and a profile to tune the design once you have them.
#
# ## When communication overtakes compute
#
# A time means little until you set it beside the time for the arithmetic. Links and arithmetic units are separate
# hardware, and can work at the same moment. So at best, a step takes **the longer of the two**. While compute is the
# longer, traffic can be hidden behind it. Once communication is, chips wait.
#
# Take one FSDP product, on a ring of 16. A chip gathers a `width × width` weight, of two bytes a number. Then it
# multiplies its own rows of the batch by it. We call a row a **token**, as in a language model. Each token costs one
# multiplication and one addition for each number in the weight.
#
# **Predict.** With 512 tokens on each chip, the gather takes longer. Does a wider model cure that? Does a larger batch?


# %%
def fsdp_seconds(tokens_per_chip, width):
    return 2 * tokens_per_chip * width**2 / PEAK, gather_seconds(2 * width**2, 16, ring=True)


for tokens, width in [(512, 4096), (512, 16384), (8192, 4096), (8192, 16384)]:
    compute, communication = fsdp_seconds(tokens, width)
    print(f"{tokens:5} tokens, width {width:5}: compute {compute * 1e6:6,.0f} µs,", end=" ")
    print(f"gather {communication * 1e6:5,.0f} µs, ratio {compute / communication:.2f}")
assert round(PEAK / (2 * LINK), -2) == 2200 and np.isclose(*fsdp_seconds(PEAK / (2 * LINK), 4096))

# %% [markdown]
# Width makes no difference to the ratio, since both times grow with the size of the weight. Only the batch helps. Set
# the two times equal, and the weight cancels:
#
# > tokens on each chip = operations a second ÷ bytes a second
#
# For a v5e on one ring that is 197 × 10¹² ÷ (2 × 45 × 10⁹), or about **2,200 tokens a chip**. It is a property of the
# hardware, not of your model. The backward pass does not change it: it adds two products, and two transfers, namely the
# weight gathered again and its gradient reduce-scattered.
#
# The explorer works this out for a whole training step of a layer with two weights.
#
# **Predict.** A `v5e:16x16` has two rings through each chip. At what total batch do its 256 chips start to wait?

# %%
fsdp_explorer = sl.widgets.cost("v5e:16x16", strategy="fsdp", batch=131_072)
assert round(256 * PEAK / (4 * LINK), -3) == 280_000 and "below a batch of 280,000" in repr(fsdp_explorer)
fsdp_explorer

# %% [markdown]
# Two rings halve the 2,200, and 256 chips make that 280,000 tokens. Now slide the *mesh* from 2×2 up to 8×8. The
# compute falls at every step, and the communication does not. So with a fixed batch there comes a point at which more
# chips buy nothing.
#
# Tensor parallelism sends activations and not weights.
#
# **Predict.** Which helps now, a larger batch or a wider model?

# %%
sl.widgets.cost("v5e:4x4", strategy="tensor", batch=65_536, width=2048)

# %% [markdown]
# The width. Activations grow with the batch just as compute does, so the batch cancels. But they grow with the width
# only once, and compute grows with its square.
#
# | Strategy | Sends | Its traffic can be hidden when |
# |---|---|---|
# | data parallel, FSDP | weights and their gradients | each chip has enough **tokens** |
# | tensor parallel | activations | each chip has enough **width** |
#
# That is why large models use both, each along its own mesh axis. Go back to the 256 chips that waited, and give one
# side of the slice to tensor parallelism. A chip then gathers only a sixteenth of each weight.

# %%
mixed_explorer = sl.widgets.cost("v5e:16x16", strategy="fsdp+tensor", batch=131_072)
assert "below a batch of 122,000" in repr(mixed_explorer)
mixed_explorer

# %% [markdown]
# The crossover falls from 280,000 tokens to 122,000, and the same batch is now just enough. (The explorer adds the two
# axes' times, as if they took turns.)
#
# ## Computing while the data travel
#
# "The longer of the two" assumes that there is work to do while the data travel. But in `rows @ all_gather(weights)`
# the product needs the gather's result, so the one waits for the other, and the times **add**.
#
# The cure is to cut both into pieces. A device starts with one block of the weight's rows, and can already multiply the
# matching columns of its batch by it. Meanwhile it passes that block on, and receives the next. This is the ring gather
# of lesson 4 with a product at each stop, and it is called a **collective matmul**.


# %%
def ring_matmul(mesh, hops=3):
    @jax.shard_map(mesh=mesh, in_specs=P("x", None), out_specs=P("x", None))
    def product(rows, block):
        n, me = jax.lax.axis_size("x"), jax.lax.axis_index("x")
        to_next = [(i, (i + 1) % n) for i in range(n)]
        columns = rows.reshape(len(rows), n, -1)  # columns[:, k] are those that meet device k's block.
        total = columns[:, me] @ block
        for hop in range(1, hops + 1):
            block = jax.lax.ppermute(block, "x", to_next)  # Needs the last block, but not the last product.
            total += columns[:, (me - hop) % n] @ block
        return total

    return jax.jit(product)


# %% [markdown]
# To watch it, we take a batch of ones, and give the devices' blocks the values 1, 2, 4 and 8, so that a total tells
# which blocks are in it.
#
# **Predict.** What does device 0 have before any hop, after one, and after all three?

# %%
ones = jax.device_put(np.ones((4, 4), np.float32), by_rows)
powers = jax.device_put(np.array([[1], [2], [4], [8]], np.float32), by_rows)

no_hop, one_hop, three_hops = (ring_matmul(mesh, hops)(ones, powers) for hops in (0, 1, 3))
assert [float(total[0, 0]) for total in (no_hop, one_hop, three_hops)] == [1, 9, 15]
sl.show(no_hop=no_hop, one_hop=one_hop, three_hops=three_hops)

# %% [markdown]
# Its own 1; then 9, with device 3's block; then 15, with them all. Now a real test, beside the plain version.
#
# **Predict.** Does the ring send fewer bytes?


# %%
def gather_matmul(mesh):
    @jax.shard_map(mesh=mesh, in_specs=P("x", None), out_specs=P("x", None))
    def product(rows, block):
        return rows @ jax.lax.all_gather(block, "x", tiled=True)

    return jax.jit(product)


pair = np.random.default_rng(0).integers(-4, 5, (2, 16, 16)).astype(np.float32)
plain, ring = (sl.inspect(make(mesh), *jax.device_put(list(pair), by_rows)) for make in (gather_matmul, ring_matmul))
np.testing.assert_array_equal(ring.run(), pair[0] @ pair[1])
assert plain.sent_bytes == ring.sent_bytes
sl.compare(gather_first=plain, ring=ring)

# %% [markdown]
# Just the same. What has changed is **what waits for what**. No hop needs a product, so the compiler is free to run
# each hop beside the product before it. Each of the first three steps then takes the longer of a hop and a quarter of
# the compute.
#
# Here is that at a real size on a `v5e:2x2`, whose four chips make a square, and so a ring, with no wraparound. The
# weight is 4096 × 4096 in bfloat16.
#
# **Predict.** With 8,192 tokens a chip a quarter of the compute takes longer than a hop. What does the traffic cost?

# %%
hop_seconds = 2 * 4096**2 / 4 / LINK

print("tokens a chip   compute alone   hops, then compute   overlapped")
for tokens in (256, 8192):
    quarter = 2 * tokens * 4096**2 / PEAK / 4
    times = 4 * quarter, 3 * hop_seconds + 4 * quarter, 3 * max(hop_seconds, quarter) + quarter
    print("{:13,} {:12,.0f} µs {:17,.0f} µs {:9,.0f} µs".format(tokens, *np.multiply(times, 1e6)))
assert np.isclose(times[2], times[0])

# %% [markdown]
# In this model, nothing. With 256 tokens, though, there is hardly any compute to hide behind, and overlap gains little.
# There our ring would lose to a real all-gather, which uses the links in both directions.
#
# On real chips the gain is smaller than the model's, but it is there. The book's chapter 10 profiles a product on eight
# chips: 311 µs with the gather first, 244 µs as a collective matmul, and 224 µs when nothing has to be sent.
#
# ## The TPU compiler knows this one
#
# Now forget `shard_map`, and give the TPU compiler a plain `batch @ weights` at those two sizes. With `target=`, it
# compiles for a slice that you need not have, as in [lesson 10](10_hidden_all_gather.ipynb).
#
# **Predict.** Which collectives will it choose for each?


# %% tags=["nbval-ignore-output"]
def on_v5e(tokens_per_chip):
    batch = jax.ShapeDtypeStruct((4 * tokens_per_chip, 4096), jnp.bfloat16, sharding=by_rows)
    weights = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16, sharding=by_rows)
    return sl.inspect(jax.jit(jnp.matmul, out_shardings=by_rows), batch, weights, target="v5e:2x2")


few_tokens, many_tokens = on_v5e(256), on_v5e(8192)
assert [c.kind for c in few_tokens.collectives] == ["all-gather"]
assert [c.kind for c in many_tokens.collectives] == ["collective-permute"] * 3
assert few_tokens.sent_bytes == many_tokens.sent_bytes == 24 * MiB
sl.compare(few_tokens=few_tokens, many_tokens=many_tokens)

# %% [markdown]
# An all-gather for the small batch. For the large one, three permutes that you never wrote: the compiler has made a
# collective matmul by itself.
#
# The optimized HLO lists instructions in the order that they are issued. Each permute is there in two halves. Its
# `start` sets the data moving and returns at once, and its `done` waits for them. The products are inside the fusions
# marked `kOutput`. Let us pick those out, and count the hops that are under way.

# %% tags=["nbval-ignore-output"]
entry = many_tokens.stages["optimized"].partition("\nENTRY")[2]
events = re.findall(r" collective-permute-(start|done)\(|kind=kOutput", entry)

under_way = np.cumsum([{"start": 1, "done": -1, "": 0}[event] for event in events])
for event, count in zip(events, under_way, strict=True):
    print(f"{event or 'multiply':9}{count} under way")
assert any(count > 0 for event, count in zip(events, under_way, strict=True) if not event)

targets = [dict(c.groups)[0] for c in many_tokens.collectives]
assert set(targets) == {1, 3}
print("device 0 sends to", targets)

# %% [markdown]
# There are two products where we had four, because the compiler multiplies two blocks at a time. The first runs while
# two hops are under way. And device 0 sends to both of its neighbours, so the compiler uses the ring in both
# directions, as you will in exercise 11.4. (`report.cost` adds up collectives as if they ran one after another, so it
# overstates the time of hops that run side by side like these.)
#
# So look at the report before you write a ring by hand. The compiler does this for some shapes and not for others, and
# a ring of your own is for the cases that it misses.
#
# ## A common mistake: timing it on the CPU
#
# We have two versions of one product, and four devices. Why not just time them?
#
# Timing JAX takes some care. The first call compiles, so we leave it out. And a call returns before its work is done,
# so we wait with `block_until_ready`.


# %% tags=["nbval-ignore-output", "timing"]
def seconds(function, *arguments):
    times = []
    for _ in range(6):
        start = time.perf_counter()
        function(*arguments).block_until_ready()
        times.append(time.perf_counter() - start)
    return min(times[1:])


cpus = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])
square = jax.device_put(np.ones((1024, 1024), np.float32), NamedSharding(cpus, P("x", None)))
alone = jax.device_put(square, jax.devices("cpu")[0])

on_one = seconds(jax.jit(jnp.matmul), alone, alone)
print(f"one CPU device      {on_one * 1e3:5.1f} ms")
print(f"four, gather first  {seconds(gather_matmul(cpus), square, square) * 1e3:5.1f} ms")
print(f"four, ring          {seconds(ring_matmul(cpus), square, square) * 1e3:5.1f} ms")
print(f"a v5e chip's peak is {PEAK / (2 * 1024**3 / on_one):,.0f} times the speed of this CPU device")
assert 2 * 1024**3 / on_one < PEAK / 10

# %% [markdown]
# Your figures will differ from the stored ones, and it does not matter which version wins. None of it carries over.
#
# - **The four devices are one processor.** They share its cores, which one device could already use. Splitting the work
#   adds no arithmetic units.
# - **There are no links.** A collective is a copy from memory to memory, done by those same cores, so there is no
#   separate hardware to overlap with, and no line or ring.
# - **The balance is different.** A chip's arithmetic is faster by the factor on the last line, and its links are
#   only about as fast as an ordinary computer's memory. Traffic that is lost in the noise here can be most of a step
#   there.
# - **The compiler is different.** It chooses other collectives, and may not even send the same bytes.
#
# **Predict.** That last one can spoil an estimate too. We gather 32 MiB again, as bfloat16. What does a device send?

# %%
halves = gather_report((2048, 8192), jnp.bfloat16)
if jax.default_backend() == "cpu":
    assert halves.sent_bytes == 2 * large_gather.sent_bytes
halves.cost("v5e:1x4")

# %% [markdown]
# On CPU devices 48 MiB, not 24. The CPU compiler widens bfloat16 to float32 before it sends it, so this estimate is
# twice what it should be. The TPU compiler's gather of a 32 MiB bfloat16 weight, above, sent 24 MiB.
#
# CPU devices are for checking values and shardings. For bytes and estimates, compile with `target=`. For times, use a
# chip.
#
# ## On a real chip, if you have one
#
# All our estimates of compute assume the chip's peak. If a TPU is attached, even the single chip of a Colab runtime,
# this cell measures how near to that a product comes.

# %%
PEAKS = {"TPU v4": 275e12, "TPU v5 lite": 197e12, "TPU v5": 459e12, "TPU v6 lite": 920e12}  # v4, v5e, v5p and v6e.

try:
    chip = jax.devices("tpu")[0]
except RuntimeError:
    print("No TPU chip is attached, so nothing was measured.")
else:
    for side in (512, 2048, 8192):
        matrix = jax.device_put(np.ones((side, side), jnp.bfloat16), chip)
        speed = 2 * side**3 / seconds(jax.jit(jnp.matmul), matrix, matrix)
        share = f"{speed / PEAKS[chip.device_kind]:.0%} of its peak" if chip.device_kind in PEAKS else "peak unknown"
        print(f"{chip.device_kind}, {side} × {side}: {speed / 1e12:.1f} × 10¹² operations a second, {share}")

# %% [markdown]
# Expect the small product to fall far short, as the call's overhead outlasts its arithmetic. A chip that runs below its
# peak gives traffic longer to hide in, so the real crossover can lie on either side of our estimate.
#
# ## Exercises
#
# Replace each `...` and run the cell. If you are stuck, `sl.exercise("11-time-it").hint()` gives one hint at a time,
# and `.explain()` the worked solution.
#
# ### Exercise 11.1: Time it on paper
# Estimate each of these on **v6e** chips, in microseconds, to within 3%. The size is that of the whole array.
#
# | | Collective | Size | Along |
# |---|---|---|---|
# | a | all-gather | 48 MiB | a ring of 16 |
# | b | all-reduce | 48 MiB | a line of 4 |
# | c | all-reduce | 64 KiB | a line of 8 |

# %% tags=["exercise"]
microseconds = {"a": ..., "b": ..., "c": ...}

sl.exercise("11-time-it").check(microseconds)

# %% [markdown]
# ### Exercise 11.2: How many chips?
# Your batch is fixed at 1,000,000 tokens a step. You train in bfloat16 with FSDP over all the chips of a **v5p** torus.
# Up to how many chips does compute take longer than communication? Answer to within 3%.

# %% tags=["exercise"]
most_chips = ...

sl.exercise("11-how-many-chips").check(most_chips)

# %% [markdown]
# ### Exercise 11.3: A weight split by columns
# In this exercise and the next two, the only collective allowed is `ppermute`, between neighbours on the ring of four.
# And for each hop there must be a product that can run beside it, because neither needs the other's result.
#
# Write a collective matmul for a batch of shape `(8, 16)` with spec `P("x", None)`, and a weight of shape `(16, 12)`
# with spec `P(None, "x")`. The result has spec `P("x", None)`. A device may send 576 bytes, three blocks of the weight.


# %% tags=["exercise"]
@jax.shard_map(in_specs=(P("x", None), P(None, "x")), out_specs=P("x", None))
def column_matmul(rows, block):
    return ...


sl.exercise("11-by-columns").check(column_matmul)

# %% [markdown]
# ### Exercise 11.4: Both ways round
# `ring_matmul` pushes three blocks through each link one way, and leaves the other way idle. Compute the same product
# so that no link carries more than **two** blocks in one direction. The batch is `(8, 16)` and the weight `(16, 12)`.
# Both have spec `P("x", None)`, as has the result. A device may still send 576 bytes in all.


# %% tags=["exercise"]
@jax.shard_map(in_specs=P("x", None), out_specs=P("x", None))
def two_way_matmul(rows, block):
    return ...


sl.exercise("11-both-ways").check(two_way_matmul)

# %% [markdown]
# ### Exercise 11.5: Hide a reduce-scatter
# In the second product of a tensor-parallel layer, the traffic comes afterwards:
# `psum_scatter(columns @ block, "x", tiled=True)`. Overlap that. The batch is `(8, 16)` with spec `P(None, "x")`, the
# weight is `(16, 12)` with spec `P("x", None)`, and the result has spec `P("x", None)`. A device may send 288 bytes, as
# it would in `psum_scatter`.


# %% tags=["exercise"]
@jax.shard_map(in_specs=(P(None, "x"), P("x", None)), out_specs=P("x", None))
def scatter_matmul(columns, block):
    return ...


sl.exercise("11-hide-the-sum").check(scatter_matmul)

# %%
sl.tally("11")

# %% [markdown]
# ## Recap
#
# - Chips are linked only to their neighbours, in lines, or in rings on large slices.
# - A small collective costs about 1 µs a hop. A large all-gather costs about its whole size over the bandwidth of the
#   links that it can use, however many chips take part. An all-reduce costs twice that.
# - FSDP hides its traffic when each chip has enough tokens, and tensor parallelism when each has enough width.
# - A collective matmul sends the same bytes, but computes meanwhile. The TPU compiler may write one for you.
# - An estimate is a limit, not a measurement, and a CPU timing is neither.
#
# In JAX's documentation: [collective matmuls, with profiles](https://docs.jax.dev/en/latest/notebooks/shard_map.html),
# [benchmarking](https://docs.jax.dev/en/latest/benchmarking.html) and
# [profiling](https://docs.jax.dev/en/latest/profiling.html).
#
# Next: [lesson 12](12_remote_dma.ipynb), where you write what lies under a hop: the copy from one chip into another's
# memory.
