# %% [markdown]
# # 12. Under a collective: remote DMA
#
# **What does a chip actually do when my program says `psum`?**
#
# It copies memory to another chip, and it counts. In this lesson you build an all-reduce and an all-gather from those
# two parts, watch every step on every device, and break them on purpose. Afterwards you can write a kernel that talks
# to other chips, check it for races and deadlocks without a TPU, and read the kernels that libraries use to overlap
# communication with arithmetic.
#
# *About 50 minutes. Builds on [lesson 2](02_collectives.ipynb) and [lesson 4](04_shard_map.ipynb).*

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
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

cpus = jax.devices("cpu")[:4]
try:
    chips = jax.devices("tpu")
except RuntimeError:
    chips = []

# %% [markdown]
# ## One chip: a copy and a counter
#
# A **kernel** is a small program that runs on one chip and manages that chip's memory itself. **Pallas** is the part
# of JAX for writing one. It needs four ideas:
#
# | Term | What it is |
# |---|---|
# | **ref** | A piece of memory. A kernel takes refs and returns nothing: `ref[...]` reads, `ref[...] = value` writes. |
# | **HBM**, **VMEM** | The chip's large memory, where arrays live, and the small, fast one for arithmetic. |
# | **DMA** | Direct memory access: a copy made by separate hardware. You *start* it, and the kernel runs on at once. |
# | **semaphore** | A counter of bytes or signals. A *wait* blocks until it reaches some amount, then subtracts it. |
#
# This kernel fetches a block from HBM into VMEM and doubles it. The copy raises `sem` as its bytes arrive, and the wait
# is for all of them. Every block in this lesson is `float32[8,128]`, the shape of a TPU's vector register: 4 KiB.

# %%
BLOCK = jax.ShapeDtypeStruct((8, 128), jnp.float32)
BUFFER = pltpu.VMEM(BLOCK.shape, BLOCK.dtype)
DMA = pltpu.SemaphoreType.DMA


def double_kernel(x_hbm, out_ref, buffer, sem):
    copy = pltpu.make_async_copy(x_hbm, buffer, sem)  # Only describes the copy.
    copy.start()
    copy.wait()
    out_ref[...] = 2 * buffer[...]


def double(x, interpret=False):
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(
        double_kernel, out_shape=BLOCK, in_specs=[in_hbm], scratch_shapes=[BUFFER, DMA], interpret=interpret
    )(x)


# %% [markdown]
# `pallas_call` turns the kernel into a function of arrays. The kernel gets a ref for each input, then for each output,
# then for each entry of `scratch_shapes`, its working memory and semaphores. Pallas itself moves inputs and outputs
# between HBM and VMEM, unless, as for `x_hbm` here, you tell it to leave one where it is.
#
# A CPU cannot run a TPU kernel, but JAX's **interpret mode** simulates the memories, copies and semaphores on CPU
# devices. `sl.watch_kernel` runs a function that way, and draws what it did.

# %%
ones = np.ones(BLOCK.shape, np.float32)
assert ones.nbytes == 4 * 1024

sl.watch_kernel(double, ones)

# %% [markdown]
# One chip is enough for this kernel, so if you have one, as on Colab, the next cell runs it there.

# %%
device = chips[0] if chips else cpus[0]
with jax.default_device(device):
    doubled = double(jax.device_put(ones, device), interpret=False if chips else pltpu.InterpretParams())

np.testing.assert_array_equal(doubled, 2 * ones)
print(f"Ran on a {device.device_kind} chip." if chips else "No TPU chip is attached, so this ran in interpret mode.")

# %% [markdown]
# ## Two chips: `psum` by hand
#
# A **remote DMA** is a copy whose destination is on another chip. A chip can only *push*: it may write to another's
# memory, and never read it. So to add up two blocks, each chip sends its own and adds the one that arrives.
#
# We take the last two of our four devices, to keep two kinds of number apart. A device's *id* (its physical id) is 2
# or 3. Its *position* in the mesh (its logical id) is 0 or 1. Kernels speak in positions: `axis_index` gives one, and
# the argument called `device_id` takes one.

# %%
pair = Mesh(cpus[-2:], ("x",))


def blocks(mesh, values):
    """One block for each device, filled with that device's value."""
    rows = np.concatenate([value * ones for value in values])
    return jax.device_put(rows, NamedSharding(mesh, P("x")))


x = blocks(pair, [1, 10])
sl.show(x)

# %% [markdown]
# A remote copy has two ends, so it has two semaphores. The **send semaphore**, on the sender, says that the source has
# been read and may be changed. The **receive semaphore**, on the receiver, says that the data has landed.
#
# One more thing can go wrong. The other chip may still be busy with its previous operation, and using the very memory
# that we are about to write to. So the kernel starts with a **barrier**: each chip *signals* the other, which adds 1
# to a semaphore there, and waits for its own signal. That takes the **barrier semaphore**, which is safe to signal
# even before the other chip has entered the kernel.


# %%
def meet(writer):
    """Tell the device that will write to me that I am here, and wait to be told the same."""
    barrier = pltpu.get_barrier_semaphore()
    pl.semaphore_signal(barrier, device_id=writer)
    pl.semaphore_wait(barrier, 1)


def sum_kernel(x_ref, out_ref, inbox, send_sem, recv_sem):
    other = 1 - jax.lax.axis_index("x")
    meet(other)
    copy = pltpu.make_async_remote_copy(x_ref, inbox, send_sem, recv_sem, device_id=other)
    copy.start()  # From my x_ref to the other's inbox.
    copy.wait_recv()  # Until my own inbox is full.
    out_ref[...] = x_ref[...] + inbox[...]
    copy.wait_send()  # Until my x_ref has been read.


# %% [markdown]
# `shard_map` runs the kernel on every device of the mesh. It cannot see what a kernel does to its values, hence
# `check_vma=False`. The `collective_id` picks one of the chip's barrier semaphores; leave out both it and `meet`, and
# Pallas puts a barrier of its own before the kernel.


# %%
def on_mesh(mesh, kernel, scratch, out_shape=BLOCK, interpret=False):
    params = pltpu.CompilerParams(collective_id=0)
    call = pl.pallas_call(kernel, out_shape, scratch_shapes=scratch, compiler_params=params, interpret=interpret)
    return jax.jit(jax.shard_map(call, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False))


pair_sum = on_mesh(pair, sum_kernel, [BUFFER, DMA, DMA])

# %% [markdown]
# **Predict.** Device 2 calls `copy.start()` and then `copy.wait_recv()` on the same `copy`. Whose bytes end that wait?

# %%
run = sl.watch_kernel(pair_sum, x)
run

# %% [markdown]
# Device 3's. Follow the solid arrows: the copy that a device starts ends a wait on the *other* device. A wait knows
# nothing about any particular copy. It only watches a local counter, and `copy` tells it which counter and how many
# bytes.
#
# Both devices should now hold 1 + 10, as they do after `psum`.

# %%
psum = jax.jit(jax.shard_map(lambda block: jax.lax.psum(block, "x"), mesh=pair, in_specs=P("x"), out_specs=P("x")))

np.testing.assert_array_equal(run.result, psum(x))
for shard in run.result.addressable_shards:
    print(f"device {shard.device.id} holds {np.unique(shard.data)}")

# %% [markdown]
# ## From the simulation to a chip
#
# Interpret mode accepts some kernels that a chip does not, so ask the real compiler too, as in
# [lesson 10](10_hidden_all_gather.ipynb). It needs no chip.

# %% tags=["nbval-ignore-output"]
compiled_double = sl.inspect(double, ones, target="v5e:2x2")
compiled_sum = sl.inspect(pair_sum, x, target="v5e:2x2")

for report in (compiled_double, compiled_sum):
    assert "tpu_custom_call" in report.stages["optimized"] and not report.collectives
compiled_sum

# %% [markdown]
# Both kernels compile for a v5e. The report lists no collective, although 4 KiB cross the link each way: to XLA a
# kernel is one opaque `tpu_custom_call`. **A report cannot count what a kernel sends**, and that a kernel compiles
# says nothing about whether its waits are in the right places.
#
# With two chips or more, the next cell runs the same kernel on the last two.

# %%
native = len(chips) >= 2
last_two = Mesh(chips[-2:] if native else cpus[-2:], ("x",))
function = on_mesh(last_two, sum_kernel, [BUFFER, DMA, DMA], interpret=False if native else pltpu.InterpretParams())

np.testing.assert_array_equal(function(blocks(last_two, [1, 10])), 11)
print("Ran on two TPU chips." if native else "Fewer than two TPU chips are attached, so this ran in interpret mode.")

# %% [markdown]
# ## A common mistake: the wait in the wrong place
#
# Waiting looks like wasted time, and it is tempting to move both waits to the end.
#
# **Predict.** Every copy still has its waits, so the kernel will finish. What does it compute?


# %%
def hasty_kernel(x_ref, out_ref, inbox, send_sem, recv_sem):
    other = 1 - jax.lax.axis_index("x")
    meet(other)
    copy = pltpu.make_async_remote_copy(x_ref, inbox, send_sem, recv_sem, device_id=other)
    copy.start()
    out_ref[...] = x_ref[...] + inbox[...]
    copy.wait_recv()
    copy.wait_send()


hasty = sl.watch_kernel(on_mesh(pair, hasty_kernel, [BUFFER, DMA, DMA]), x)
hasty

# %%
assert [race.buffer for race in hasty.races] == ["inbox"]
print("the result holds", np.unique(hasty.result))

# %% [markdown]
# This is a **race**: two uses of the same memory, at least one of them a write, with nothing to fix their order. The
# arrow now ends *below* the read of `inbox`.
#
# Interpret mode fills new memory with NaN and delays each copy until someone waits for it, so the mistake shows. A
# chip gives no such help: you get the right sum when the copy happens to win, and stale numbers when it does not. That
# is why `watch_kernel` does not judge by values. It reports a race if *any* timing of the steps allows one. (Without
# shardlens, `pltpu.InterpretParams(detect_races=True)` turns on JAX's own detector.)
#
# Now the opposite mistake: wait too early.


# %%
def polite_kernel(x_ref, out_ref, inbox, send_sem, recv_sem):
    other = 1 - jax.lax.axis_index("x")
    meet(other)
    copy = pltpu.make_async_remote_copy(x_ref, inbox, send_sem, recv_sem, device_id=other)
    copy.wait_recv()  # After you.
    copy.start()
    out_ref[...] = x_ref[...] + inbox[...]
    copy.wait_send()


polite = sl.watch_kernel(on_mesh(pair, polite_kernel, [BUFFER, DMA, DMA]), x)
assert polite.deadlock and polite.result is None
polite

# %% [markdown]
# This is a **deadlock**: each device waits for a copy that the other would start next. On chips the program hangs, and
# so does plain interpret mode. `watch_kernel` sees that no device can go on and ends the run, so try new kernels
# there first.
#
# The third way to fail is a **leftover**: a semaphore that is above zero when the kernel ends, because a wait is
# missing. On a chip that crashes the program.
#
# ## Four chips: a ring all-gather
#
# [Lesson 2](02_collectives.ipynb) drew an all-gather as three hops round a ring. Here is that ring. Each device puts
# its own block in its slot of the output. At each hop it passes to its right the block that it got last.
# `ref.at[i]` is a ref to a part of `ref`, and `copy.wait()` waits for both ends.

# %%
ring = Mesh(cpus, ("x",))
GATHERED = jax.ShapeDtypeStruct((4, *BLOCK.shape), BLOCK.dtype)


def gather_kernel(x_ref, out_ref, send_sem, recv_sems):
    me = jax.lax.axis_index("x")
    left, right = (me - 1) % 4, (me + 1) % 4
    meet(left)
    out_ref[me] = x_ref[...]
    for hop in range(3):
        slot = out_ref.at[(me - hop) % 4]
        copy = pltpu.make_async_remote_copy(slot, slot, send_sem, recv_sems.at[hop], device_id=right)
        copy.start()
        copy.wait()


ring_gather = on_mesh(ring, gather_kernel, [DMA, DMA((3,))], GATHERED)
y = blocks(ring, [1, 2, 3, 4])

# %% [markdown]
# **Predict.** Which three slots does device 0 send, in order? And why does the barrier signal go *left*, when the data
# goes right?

# %%
gather = sl.watch_kernel(ring_gather, y)
gather

# %% [markdown]
# Device 0 sends slot 0, its own, then 3, then 2: each is the one that has just come from device 3. The signal goes
# left because it is a permission, and the device that needs my permission is the one that writes to me.
#
# Each device sends three blocks, which is the (n − 1)/n of the whole that lesson 2 promised.

# %%
for shard in gather.result.addressable_shards:
    np.testing.assert_array_equal(shard.data.reshape(y.shape), y)
sent = sum(size for sender, receiver, size in gather.copies if sender == 0)

assert sent == 3 / 4 * y.nbytes and not gather.faults
assert "tpu_custom_call" in sl.inspect(ring_gather, y, target="v5e:2x2").stages["optimized"]
print(f"Every device has all four blocks. Device 0 sent {sent // 1024} KiB.")

# %% [markdown]
# **Predict.** The kernel uses one send semaphore, but a receive semaphore for each hop. Every hop writes to a
# different slot, so would one receive semaphore do?


# %%
def thrifty_kernel(x_ref, out_ref, send_sem, recv_sem):
    me = jax.lax.axis_index("x")
    meet((me - 1) % 4)
    out_ref[me] = x_ref[...]
    for hop in range(3):
        slot = out_ref.at[(me - hop) % 4]
        copy = pltpu.make_async_remote_copy(slot, slot, send_sem, recv_sem, device_id=(me + 1) % 4)
        copy.start()
        copy.wait()


(race,) = sl.watch_kernel(on_mesh(ring, thrifty_kernel, [DMA, DMA], GATHERED), y).races
race

# %% [markdown]
# No. Nothing holds my left neighbour back, so it can start its second copy while its first is still on the way to me.
# Both raise the same counter. When that reaches 4 KiB, the bytes may be some of each, and I pass on a slot that is
# only half written. One *send* semaphore is enough, because a device waits for each of its sends before it starts the
# next.
#
# ## Exercises
#
# If you are stuck, `sl.exercise(id).hint()` gives a hint and `sl.exercise(id).explain()` the worked solution.
#
# In 12.2 to 12.4 you write only the kernel. The check runs it with `on_mesh` on `ring`, with a random `float32[8,128]`
# block in `x_ref` and an `out_ref` of the same shape. It wants the right values, and no race, deadlock or leftover.
#
# ### Exercise 12.1: Four orders
#
# After its barrier, `sum_kernel` does four things. Here they are in other orders, the same on both devices. Call each
# `"sound"`, `"race"`, `"deadlock"` or `"leftover"`.
#
# | Order | Steps |
# |---|---|
# | A | `start`, `wait_send`, `wait_recv`, add |
# | B | `start`, `wait_send`, add, `wait_recv` |
# | C | `wait_send`, `start`, `wait_recv`, add |
# | D | `start`, `wait_recv`, add |

# %% tags=["exercise"]
verdicts = {"A": ..., "B": ..., "C": ..., "D": ...}

sl.exercise("12-four-orders").check(verdicts)

# %% [markdown]
# ### Exercise 12.2: A ppermute of your own
#
# Shift the blocks one place to the *left*: position `i` ends with the block of position `(i + 1) % 4`. Each device may
# send 4 KiB, to its left neighbour only. The scratch is `[DMA, DMA]`.


# %% tags=["exercise"]
def shift_left(x_ref, out_ref, send_sem, recv_sem): ...


sl.exercise("12-shift-left").check(shift_left)

# %% [markdown]
# ### Exercise 12.3: An all-reduce round the ring
#
# Leave the sum of all four blocks in every device's `out_ref`. Each device may send 12 KiB, to its right neighbour
# only. The scratch is `[pltpu.VMEM((3, 8, 128), jnp.float32), DMA, DMA((3,))]`: three slots and three receive
# semaphores.


# %% tags=["exercise"]
def ring_sum(x_ref, out_ref, inbox, send_sem, recv_sems): ...


sl.exercise("12-ring-sum").check(ring_sum)

# %% [markdown]
# ### Exercise 12.4: Fewer bytes, one inbox
#
# The same sum, but each device may send only 8 KiB, to any device, and `inbox` holds a single block. The scratch is
# `[BUFFER, DMA, DMA, pltpu.SemaphoreType.REGULAR]`. The last, `ready`, is a plain semaphore for you to signal and wait
# on, like the barrier's, once you know that the other device has entered the kernel. If two devices will write to you,
# signal both in the barrier, and wait for 2.


# %% tags=["exercise"]
def fast_sum(x_ref, out_ref, inbox, send_sem, recv_sem, ready): ...


sl.exercise("12-fewer-bytes").check(fast_sum)

# %%
sl.tally("12")

# %% [markdown]
# ## Recap
#
# - A collective is made of remote copies and semaphores. A chip pushes data, and learns of an arrival only by waiting
#   on its own counter.
# - Start with a barrier. Wait for the receive before you read, and for the send before you overwrite or finish.
# - Copies that can be on their way to one device at the same time need their own memory and their own semaphores.
# - A wait too late is a race, a wait too early is a deadlock, and a missing one is a leftover. Right values do not
#   prove a kernel right.
# - Kernels name devices by position in the mesh, and a report cannot count their traffic.
#
# JAX's documentation goes on to double buffering and two-way rings in
# [Distributed computing in Pallas for TPUs](https://docs.jax.dev/en/latest/pallas/tpu/distributed.html).
#
# Next, [lesson 13](13_train_a_transformer.ipynb) hands the collectives back to the compiler and trains a transformer.
