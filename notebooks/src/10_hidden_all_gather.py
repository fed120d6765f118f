# %% [markdown]
# # 10. The hidden all-gather
#
# **I take a 2 MiB slice of a sharded array, and the step is slow and runs out of memory. Where does the traffic come
# from?**
#
# By the end you will be able to find traffic that nobody asked for, in the compiler's text and in a report, to say why
# it is there, to cure it, and to write a test that keeps it away.
#
# *About 50 minutes. Builds on [lesson 4](04_shard_map.ipynb) and [lesson 5](05_jit_and_named_sharding.ipynb).*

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

mesh = jax.make_mesh((4,), ("x",), axis_types=(AxisType.Auto,), devices=jax.devices()[:4])
KiB, MiB = 2**10, 2**20


def place(values, spec):
    return jax.device_put(values, NamedSharding(mesh, spec))


# %% [markdown]
# ## The case
#
# A program copies a large sharded table out in small pieces. For each piece it flattens the table, cuts a **window** of
# `size` numbers that starts at `offset`, and asks for that window on every device. The offset is an ordinary argument,
# so one compiled program serves all the pieces.
#
# Here it is on 24 numbers, with a window of 4 that starts at 10.


# %%
@jax.jit(static_argnames="size")
def read_window(table, offset, size):
    flat = table.ravel()
    window = jax.lax.dynamic_slice_in_dim(flat, offset, size)
    return jax.lax.with_sharding_constraint(window, NamedSharding(mesh, P()))


toy = place(np.arange(24, dtype=np.float32).reshape(4, 6), P("x"))

sl.show(table=toy, window=read_window(toy, 10, size=4))

# %% [markdown]
# The answer is right. This window happens to cross a shard's edge: 10 and 11 come from one device, 12 and 13 from the
# next.
#
# The real table has the shape `(1024, 512, 256)`, which is 512 MiB of `float32`, and the real window is 2 MiB. We need
# not allocate either. A `ShapeDtypeStruct` is an array's shape, dtype and sharding with no numbers, and that is all
# that a compiler looks at.


# %%
def shaped(shape, spec, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))


table = shaped((1024, 512, 256), P("x"))
offset = shaped((), P(), jnp.int32)
SIZE = 512 * 1024

assert (4 * table.size, 4 * SIZE) == (512 * MiB, 2 * MiB)
sl.show(table)

# %% [markdown]
# ## Find it in the HLO
#
# **Predict.** Each device holds 128 MiB of the table and must end up with a 2 MiB window. About how much does it have
# to receive?
#
# The case was first seen on TPUs, so ask the TPU compiler: `target="v5e:2x2"` compiles for four v5e chips, and needs
# none. If that compiler is not installed, you get a recording of what it made of this very program. Then do what people
# do without tools, and search the optimized HLO for the names of collectives.

# %% tags=["nbval-ignore-output"]
before = sl.inspect(read_window, table, offset, size=SIZE, target="v5e:2x2")
hlo = before.stages["optimized"].splitlines()

suspects = [line.strip() for line in hlo if "all-gather" in line or "all-reduce" in line]
for line in suspects:
    print(line[:110], "...")

assert "f32[134217728]" in suspects[0] and " all-gather(" in suspects[0]
assert "f32[524288]" in suspects[-1] and " dynamic-slice(%all-gather" in suspects[-1]

# %% [markdown]
# Read each line as *name = type operation(operands)*, and skip the braces after the type, which give the layout in
# memory. The first line makes 134,217,728 floats on every device: the whole table. The second takes 524,288 of them.
# Nothing else uses the rest.
#
# That search worked because this program is tiny. A training step has tens of thousands of lines, and most of its
# collectives belong there.
#
# ## Find it in the report
#
# A report does the search, converts the sizes, and follows each result to see what becomes of it. Traffic that looks
# wasted is a **finding**.

# %% tags=["nbval-ignore-output"]
(gather,) = before.collectives
assert (gather.kind, gather.result_bytes, gather.sent_bytes) == ("all-gather", 512 * MiB, 384 * MiB)
assert [finding.rule for finding in before.findings] == ["gather-then-slice"]
assert before.memory.temporaries >= 512 * MiB

before

# %% [markdown]
# Each device receives 384 MiB, the three quarters of the table that it lacks, to keep 2 MiB. It also needs room for the
# whole table, which is just what sharding was meant to avoid.

# %%
sl.show(gather)

# %% [markdown]
# ## Why the compiler does it
#
# The compiler writes **one program for all devices, before it knows the offset**. It splits that program up one
# operation at a time, with a rule for each. Flattening is easy: each device flattens its own rows. But a slice at an
# unknown offset might need numbers from any device. The compiler has no better rule for that, so it falls back on the
# one thing that always works: gather the operand, and do the operation as if on one device.
#
# > **When the compiler has no rule for an operation along a sharded dimension, it gathers that dimension. The answer is
# > right, so nothing tells you.**
#
# ## A common mistake: one more constraint
#
# The usual first attempt is to pin the flat table to its sharding, so that the compiler "cannot" gather it.
#
# **Predict.** Does that help? (This and the next reports are the CPU compiler's, which has the same fallback.)


# %%
def read_pinned(table, offset):
    flat = jax.lax.with_sharding_constraint(table.ravel(), NamedSharding(mesh, P("x")))
    return jax.lax.dynamic_slice_in_dim(flat, offset, SIZE)


pinned = sl.inspect(read_pinned, table, offset)

assert pinned.sent_bytes == 384 * MiB
sl.compare(plain=sl.inspect(read_window, table, offset, size=SIZE), pinned=pinned)

# %% [markdown]
# Not at all. A constraint says how a value is laid out *at one point*. The compiler obeys, and gathers a copy straight
# afterwards. What is missing is an algorithm, and no annotation supplies that.
#
# ## The cure
#
# Write the algorithm yourself, in `shard_map`. Every number of the window lives on exactly one device. So let each
# device make a window that has its own numbers in the right places and **zeros everywhere else**. Those windows add up
# to the answer, and adding up is a `psum` of 2 MiB.
#
# A device can make its part with no branches: put `size` zeros on both sides of its shard, and slice that. A window
# that misses the shard falls wholly on the zeros, because `dynamic_slice` moves a start that is too large back inside
# the array.


# %%
def my_part(shard, offset, size):
    mine = shard.ravel()
    start = offset - jax.lax.axis_index("x") * mine.size  # Where the window starts, counted from my first number.
    return jax.lax.dynamic_slice_in_dim(jnp.pad(mine, size), jnp.maximum(start + size, 0), size)


@jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"))
def parts_at_ten(shard):
    return my_part(shard, 10, 4)[None]


sl.show(parts=parts_at_ten(toy))

# %% [markdown]
# Each row is one device's part of the toy window. Down the columns they add up to 10, 11, 12, 13, and the shard's edge
# needed no special care.
#
# The whole cure adds the `psum`. It also treats a wild offset as `dynamic_slice` does: a negative one counts from the
# end, and the window is kept inside the table.


# %%
@jax.jit(static_argnames="size")
def read_window_cured(table, offset, size):
    offset = jnp.clip(jnp.where(offset < 0, offset + table.size, offset), 0, table.size - size)

    @jax.shard_map(mesh=mesh, in_specs=(P("x"), P()), out_specs=P())
    def add_up(shard, offset):
        return jax.lax.psum(my_part(shard, offset, size), "x")

    return add_up(table, offset)


for width in (4, 15):  # A window of 15 is longer than two shards.
    for start in range(-30, 30):
        assert np.array_equal(read_window_cured(toy, start, size=width), read_window(toy, start, size=width))
print("The two agree at every offset.")

# %% [markdown]
# **Predict.** An all-reduce over four devices sends 2 × ¾ of its operand. What does each device send now, at the real
# size?

# %% tags=["nbval-ignore-output"]
after = sl.inspect(read_window_cured, table, offset, size=SIZE, target="v5e:2x2")

assert after.sent_bytes == 3 * MiB == before.sent_bytes / 128
assert after.memory.temporaries < before.memory.temporaries / 4
sl.compare(before=before, after=after)

# %% [markdown]
# 3 MiB in place of 384, whatever the offset.
#
# Now that you know the algorithm, you can ask whether the compiler has it under another name. It does. Indexing with an
# *array* of positions is a different operation from `dynamic_slice`, and its rule is this very one.


# %% tags=["nbval-ignore-output"]
def read_by_index(table, offset):
    window = table.ravel()[offset + jnp.arange(SIZE)]  # For a window that lies inside the table.
    return jax.lax.with_sharding_constraint(window, NamedSharding(mesh, P()))


by_index = sl.inspect(read_by_index, table, offset, target="v5e:2x2")

sl.assert_traffic(by_index, {"all-reduce@x": 1}, max_bytes=3 * MiB)
sl.compare(shard_map=after, by_index=by_index)

# %% [markdown]
# The same traffic from one line, though it looks up each number on its own, where a slice copies one stretch. So **try
# another spelling first**, and keep `shard_map` for when there is none.
#
# ## Three more cases
#
# The method is always the same. Compile at the real size. Find the line that sends the most. Ask what the *least* is
# that this line's result needs from other devices. If the gap is large, change the program.
#
# ### The result that is one row short
#
# Readings from 256 sensors are sharded along time. This function scales them, takes the change from each moment to the
# next, and limits it.
#
# **Predict.** Which line sends the most? All that a device needs from elsewhere is one row from its neighbour, and one
# row of totals.


# %%
def changes(readings):
    scaled = readings / jnp.abs(readings).max(axis=0)
    steps = scaled[1:] - scaled[:-1]
    limited = jnp.clip(steps, -0.1, 0.1)
    return jax.lax.with_sharding_constraint(limited, NamedSharding(mesh, P("x")))


readings = shaped((4096, 256), P("x"))
short = sl.inspect(changes, readings)

assert max(c.result_bytes for c in short.collectives) == 4 * MiB
short.by_line()

# %% [markdown]
# The maximum and the neighbour's row are as cheap as they should be. But the result has 4,095 rows, which four devices
# cannot share equally. So the sharding that we asked for is dropped, without a word, and every device gets all 4 MiB.
#
# The cure is to keep shapes that divide. `jnp.roll` keeps all 4,096 rows. The last row then compares the end with the
# beginning, so set it to zero.


# %%
def changes_cured(readings):
    scaled = readings / jnp.abs(readings).max(axis=0)
    steps = jnp.roll(scaled, -1, axis=0) - scaled
    is_real = jnp.arange(len(readings))[:, None] < len(readings) - 1
    return jnp.where(is_real, jnp.clip(steps, -0.1, 0.1), 0)


sample = place(np.random.default_rng(0).normal(100, 5, size=(8, 3)).astype(np.float32), P("x"))
assert np.allclose(np.asarray(jax.jit(changes_cured)(sample))[:-1], jax.jit(changes)(sample), atol=1e-6)

sl.compare(before=short, after=sl.inspect(changes_cured, readings))

# %% [markdown]
# ### The split that is not free
#
# A gated layer multiplies by two matrices, `gate` and `up`, and then multiplies the two results number by number. To
# save a matrix product, people store the two side by side as one matrix, shard its columns, and split the result.
#
# **Predict.** Every device has all of `x` and whole columns of the matrix, so the product needs no communication. Does
# the split?


# %%
def gated(x, gate_and_up):
    gate, up = jnp.split(x @ gate_and_up, 2, axis=1)
    return jax.nn.silu(gate) * up


activations = shaped((512, 256), P())
side_by_side = sl.inspect(gated, activations, shaped((256, 2048), P(None, "x")))

assert side_by_side.sent_bytes >= MiB
sl.show(side_by_side)

# %% [markdown]
# It does, though nothing is gathered, so a search for "all-gather" would have come back empty. A toy shows why. Number
# the columns of `gate` 1 to 4, and those of `up` −1 to −4. Column 1 must meet column −1.

# %%
columns = np.array([[1, 2, 3, 4], [-1, -2, -3, -4]], dtype=np.float32)

sl.show(side_by_side=place(columns.reshape(1, 8), P(None, "x")), stacked=place(columns, P(None, "x")))

# %% [markdown]
# Side by side, half the devices hold only `gate` and the others only `up`, so no column is with its partner. *Stacked*
# along a dimension of their own, which is left whole, every pair shares a device. The cure is to store the weights that
# way. It is still one matrix product.


# %%
def gated_cured(x, gate_and_up):
    gate, up = jnp.einsum("bd,dkf->kbf", x, gate_and_up)
    return jax.nn.silu(gate) * up


stacked_weights = shaped((256, 2, 1024), P(None, None, "x"))
stacked = sl.inspect(gated_cured, activations, stacked_weights)

assert not stacked.collectives
sl.compare(side_by_side=side_by_side, stacked=stacked)

# %% [markdown]
# ### The suspect with an alibi
#
# A running total along the sharded dimension needs little from elsewhere: the totals of the devices before it.
#
# **Predict.** Does the compiler have a rule for that, or does it gather?


# %% tags=["nbval-ignore-output"]
def running_total(readings):
    return jnp.cumsum(readings, axis=0)


here = sl.inspect(running_total, readings)
on_tpu = sl.inspect(running_total, readings, target="v5e:2x2")

assert here.sent_bytes == 3 * MiB or jax.default_backend() != "cpu"
assert on_tpu.sent_bytes < 32 * KiB
sl.compare(here=here, on_tpu=on_tpu)

# %% [markdown]
# It depends on which compiler you ask. For CPU devices the whole array is gathered, and for a TPU less than a hundredth
# of that moves. So **before you rewrite anything, compile for the hardware that you will run on**. Rules also come and
# go between versions of JAX, which is one more reason for the next step.
#
# ## Keep it cured
#
# None of these faults changes a single number, so no test of values will notice when one comes back. Test the traffic.
# `sl.assert_traffic` takes a report, and what you expect: the count of each kind of collective, the most bytes that a
# device may send, or both. It also fails on any finding. These tests allocate nothing, so they can use the real sizes.


# %%
def test_a_window_moves_little(function=read_window_cured):
    report = sl.inspect(function, table, offset, size=SIZE)
    sl.assert_traffic(report, {"all-reduce@x": 1}, max_bytes=4 * MiB)


def test_changes_move_a_few_rows(function=changes_cured):
    sl.assert_traffic(sl.inspect(function, readings), max_bytes=4 * KiB)


def test_the_gate_moves_nothing(function=gated_cured, weights=stacked_weights):
    sl.assert_traffic(sl.inspect(function, activations, weights), {})


for test in (test_a_window_moves_little, test_changes_move_a_few_rows, test_the_gate_moves_nothing):
    test()
    print(test.__name__, "passed")

# %% [markdown]
# To keep them, put them in a file `test_traffic.py` that calls `sl.setup(devices=4)` before it makes the mesh, and run
# `pytest`. They need no accelerator.
#
# A test that cannot fail is worth nothing, so give each one the old code.

# %%
relapses = {
    "window": lambda: test_a_window_moves_little(read_window),
    "changes": lambda: test_changes_move_a_few_rows(changes),
    "gate": lambda: test_the_gate_moves_nothing(gated, shaped((256, 2048), P(None, "x"))),
}
for name, relapse in relapses.items():
    try:
        relapse()
    except AssertionError as error:
        print(f"{name:8} caught", str(error).splitlines()[1])
    else:
        raise AssertionError(f"The test let the old {name} through.")

# %% [markdown]
# ## Exercises
#
# Replace each `...` and run the cell. `sl.exercise("10-four-suspects").hint()` gives a hint for that exercise, and
# `.explain()` a worked solution. All use `mesh`, with `x` = 4.
#
# ### Exercise 10.1: Four suspects
#
# `a` has the shape `(4096, 256)` and the spec `P("x")`, and `k` is an integer argument of the jitted function. Which of
# these make the compiler gather all of `a`? Give the set of their letters, such as `{"A", "B"}`.
#
# | | Expression |
# |---|---|
# | A | `jax.lax.dynamic_slice_in_dim(a, k, 8, axis=1)` |
# | B | `jax.lax.dynamic_slice_in_dim(a, k, 8, axis=0)` |
# | C | `jax.nn.softmax(a, axis=0)` |
# | D | `a.T.ravel()` |

# %% tags=["exercise"]
guilty = ...

sl.exercise("10-four-suspects").check(guilty)

# %% [markdown]
# ### Exercise 10.2: Write three rows, send nothing
#
# A cache of shape `(16, 8)` has the spec `P("x")`. Three new `rows`, of shape `(3, 8)`, are written into it from
# `position` on, which is from 0 to 13. Both are replicated, and the rows may cross a shard's edge.
# `jax.lax.dynamic_update_slice_in_dim(cache, rows, position, 0)` gives the right result, but gathers the cache.
#
# Return the new cache, with the spec `P("x")`, and send nothing at all.


# %% tags=["exercise"]
def write_rows(cache, rows, position):
    return ...


sl.exercise("10-write-three-rows").check(write_rows)

# %% [markdown]
# ### Exercise 10.3: The three best scores
#
# `scores` has the shape `(2, 256)` and the spec `P(None, "x")`: two examples, with a score for each word of a
# vocabulary. Return the three largest scores of each example, largest first, as a replicated array of shape `(2, 3)`.
# For CPU devices, `jax.lax.top_k(scores, 3)[0]` gathers all the scores and sends 1,536 B. Your budget is 144 B.


# %% tags=["exercise"]
def best_three(scores):
    return ...


sl.exercise("10-three-best").check(best_three)

# %% [markdown]
# ### Exercise 10.4: Say what the compiler cannot know
#
# `values` has the shape `(64, 8)` and the spec `P("x")`. Return `jnp.roll(values, shift, axis=0)`, with the same spec.
# `shift` is an argument, so the compiler allows for any value, and sends more than the whole array. But you know that
# it is 0, 1, 2 or 3. Your budget is 96 B.


# %% tags=["exercise"]
def delayed(values, shift):
    return ...


sl.exercise("10-a-short-delay").check(delayed)

# %% [markdown]
# ### Exercise 10.5: Write the test
#
# A team's function `mean_row(a)` takes an `a` of shape `(4096, 256)` with the spec `P("x")`, and returns the mean of
# its rows, replicated. Write the body of their test. It gets the report of whatever version they have, and must raise
# an `AssertionError` if a device sends more than **twice** what one all-reduce of a row would. It must not mind which
# collectives are used. The check tries it on good versions and on bad ones.


# %% tags=["exercise"]
def guard(report): ...


sl.exercise("10-write-the-test").check(guard)

# %%
sl.tally("10")

# %% [markdown]
# ## Recap
#
# - Where the compiler has no rule for an operation along a sharded dimension, it gathers. The values stay right.
# - The usual suspects are `dynamic_slice` and `dynamic_update_slice` along a sharded dimension, a shape that stops
#   dividing, and a split or reshape that cuts across shards.
# - A `ShapeDtypeStruct` lets you compile at the real size, and `target=` for the real hardware.
# - A constraint does not supply a missing algorithm. Change the spelling, the shapes or the layout, or write it in
#   `shard_map`.
# - Pin the traffic in a test, and see that test fail once.
#
# In JAX's documentation: [`shard_map`](https://docs.jax.dev/en/latest/notebooks/shard_map.html) and
# [ahead-of-time lowering and compilation](https://docs.jax.dev/en/latest/aot.html).
#
# So far we have counted bytes. [Lesson 11](11_what_it_costs.ipynb) turns them into time.
