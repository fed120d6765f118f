# %% [markdown]
# # 14. Many hosts
#
# **My step runs on one machine's eight devices. What must I change to run it on several machines?**
#
# The step itself, nothing. What changes is how data gets in, how results get out, and which links your collectives
# cross. You will run two real JAX processes as one cluster, feed each its own part of a batch, and get the losses of
# the one-process run. Afterwards you can move a training loop to a TPU pod, and know its three usual failures.
#
# *About 40 minutes. Builds on [lesson 5](05_jit_and_named_sharding.ipynb) and
# [lesson 13](13_train_a_transformer.ipynb).*

# %%
try:
    import shardlens as sl
except ModuleNotFoundError:
    raise SystemExit("shardlens is missing: run `make lab` in the workbook, or see docs/setup.md.") from None

sl.setup(devices=8)

# %%
import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

# %% [markdown]
# ## One program, started twice
#
# A **host** is a computer with a few accelerators plugged into it. So far one Python process has driven every device.
# With several hosts, each runs its own process, **every process runs the same program**, and none is in charge. You
# start them yourself, and each begins with one call that finds the others, giving its own `process_id`:
#
# ```python
# jax.distributed.initialize(coordinator_address="127.0.0.1:1234", num_processes=2, process_id=0)
# ```
#
# `sl.run_on_hosts(f)` does that on this machine. It starts two processes with four CPU devices each, makes that call
# in both, and then calls `f` in both. It brings back what each printed and returned, and ends them. A start takes a
# few seconds. `f` may use this notebook's functions and NumPy arrays, but must make its own mesh.
#
# **Predict.** Each process has four devices. How many does `jax.devices()` list there?


# %%
def introduce():
    print(f"I am process {jax.process_index()} of {jax.process_count()}.")
    print(f"I see {len(jax.devices())} devices, and {len(jax.local_devices())} are mine.")


sl.run_on_hosts(introduce)

# %% [markdown]
# All eight. `jax.devices()` lists the **global** devices, the same on every host, and `jax.local_devices()` those of
# this process. A mesh is made of global devices, so both hosts build the same one. CPU devices are listed host by
# host, so in a 2 × 4 mesh each row is one host: `tp` stays inside a host, and `dp` crosses from one to the other.


# %%
def make_mesh(shape=(2, 4), names=("dp", "tp")):
    return jax.make_mesh(shape, names, axis_types=(AxisType.Auto,) * 2, devices=jax.devices()[:8])


# %% [markdown]
# ## A global array, half of it out of reach
#
# An array on that mesh is a **global array**: it has one shape and one sharding, which every host knows. But a process
# can touch only the shards on its own devices, the **addressable** shards.
#
# **Predict.** `x` is 4 × 4, with its rows split over `dp` and its columns over `tp`. What is `x.shape` on host 1, and
# which numbers can that host read?


# %%
def look():
    whole = np.arange(16, dtype=np.float32).reshape(4, 4)
    x = jax.device_put(whole, NamedSharding(make_mesh(), P("dp", "tp")))
    mine = sorted(int(value) for shard in x.addressable_shards for value in np.ravel(shard.data))
    print(f"shape {x.shape}, {len(x.addressable_shards)} of {len(x.global_shards)} shards addressable: {mine}")
    print(f"sum {x.sum()}")
    return sl.show(x)


views = sl.run_on_hosts(look)
views

# %% [markdown]
# Each host also returned a picture. (The pictures count the devices from 0 to 7. JAX's own ids for a second host's
# CPU devices start at a large number.)

# %%
views.results[0]

# %%
views.results[1]

# %% [markdown]
# One array, seen from two sides. Both hosts report the global shape, and both know where every shard is, but each has
# only its own two rows.
#
# Both printed the sum of *all* the numbers, though. Each process ran `x.sum()` on its four devices, and the all-reduce
# in that program joined the two. The sum is replicated, so each host has a copy to print.
#
# ## Feeding each host its part
#
# `device_put` worked above because every host passed the same whole array. A real batch is too large for every host
# to read all of it. Instead each reads its own rows, and `jax.make_array_from_process_local_data` declares them to be
# parts of one global array. No data moves between hosts.
#
# Here is a small MLP, data parallel over `dp` and tensor parallel over `tp`. Nothing in `step` mentions a host.

# %%
W1, W2, BATCH = P(None, "tp"), P("tp", None), P("dp", None)


def loss_of(params, x):
    w1, w2 = params
    return ((jax.nn.relu(x @ w1) @ w2 - x) ** 2).mean()


@jax.jit
def step(params, x):
    loss, grads = jax.value_and_grad(loss_of)(params, x)
    return jax.tree.map(lambda w, grad: w - 0.5 * grad, params, grads), loss


# %% [markdown]
# The loop around it is written once, for any number of processes. Every host makes the *same* weights, from the same
# seed, and takes *different* rows of the data.

# %%
data = np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)  # Stands for a file that all can read.


def my_rows():
    return np.split(data, jax.process_count())[jax.process_index()]


def train():
    mesh, rng = make_mesh(), np.random.default_rng(1)
    w1, w2 = (0.25 * rng.normal(size=shape).astype(np.float32) for shape in [(8, 16), (16, 8)])
    params = jax.device_put((w1, w2), (NamedSharding(mesh, W1), NamedSharding(mesh, W2)))
    x = jax.make_array_from_process_local_data(NamedSharding(mesh, BATCH), my_rows())
    print(f"I read {my_rows().shape} of a batch of {x.shape}.")
    losses = []
    for _ in range(4):
        params, loss = step(params, x)
        losses.append(float(loss))
    print("losses:", *(f"{loss:.3f}" for loss in losses))
    return losses


one_process = train()

# %% [markdown]
# That ran here, in one process with eight devices.
#
# **Predict.** Now each of two hosts reads only half of the rows. Will they print the same losses as each other? The
# same as above?

# %%
two_hosts = sl.run_on_hosts(train)

assert two_hosts.results[0] == two_hosts.results[1]
np.testing.assert_allclose(two_hosts.results[0], one_process, rtol=1e-5 if jax.default_backend() == "cpu" else 5e-2)
two_hosts

# %% [markdown]
# The same, and the same. It is the same global batch, mesh and program, so it is the same computation, whoever owns
# the devices.
#
# ## Which axis should cross hosts?
#
# Links inside a group of accelerators are much faster than the network between such groups, and a ring moves at the
# pace of its slowest link. So give the slow links the axis that sends least. The report tells which that is, with no
# cluster: here is the same step at a serious width, from shapes alone.
#
# **Predict.** The batch grows from 1,024 rows to 65,536. What happens to the traffic over `dp`, and over `tp`?


# %%
def report_for(rows, width=1024, hidden=4096):
    def shaped(shape, spec):
        return jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(make_mesh(), spec))

    params = shaped((width, hidden), W1), shaped((hidden, width), W2)
    return sl.inspect(step, params, shaped((rows, width), BATCH))


def mib_over(axis, report):
    return round(sum(c.sent_bytes * c.count for c in report.collectives if axis in (c.axes or ())) / 2**20)


reports = {rows: report_for(rows) for rows in (1024, 65536)}
traffic = {rows: (mib_over("dp", report), mib_over("tp", report)) for rows, report in reports.items()}
for rows, (dp, tp) in traffic.items():
    print(f"{rows:6,} rows: a device sends {dp} MiB over dp and {tp} MiB over tp")

if jax.default_backend() == "cpu":
    assert traffic == {1024: (8, 3), 65536: (8, 192)}

# %% [markdown]
# `dp` carries gradients, which are as large as the weights whatever the batch. `tp` carries activations, which grow
# with it. At a batch large enough to train on, `tp` sends far more: 192 MiB against 8 MiB. It is also more urgent. The
# next operation needs that sum at once, whereas one layer's gradients can travel while another's are being computed.
#
# So **data parallelism crosses the slow links, and tensor parallelism stays on the fast ones**. Our mesh does that,
# because `tp` is its last axis and so joins neighbours in the list of devices.
#
# ## A common mistake: hosts that disagree about a copy
#
# Swap the two axes, so that `tp` crosses hosts and `dp` stays inside them, and keep the loader. That should only be
# slower.
#
# **Predict.** What shape does the batch have now?


# %%
def feed_swapped():
    mesh = make_mesh((4, 2), ("tp", "dp"))
    x = jax.make_array_from_process_local_data(NamedSharding(mesh, BATCH), my_rows())
    print(f"a batch of {x.shape}, with mean {x.mean():.3f}")
    return sl.show(mesh), x.shape, float(x.mean())


swapped = sl.run_on_hosts(feed_swapped)
(picture, shape, mean_0), (_, _, mean_1) = swapped.results

assert shape == (8, 8) and mean_0 != mean_1
swapped

# %%
picture

# %% [markdown]
# There is no error, half the batch is gone, and the hosts give different means for "the same" array.
#
# Each host now has devices with `dp=0` *and* devices with `dp=1`, so each needs *all* the rows. JAX therefore took a
# host's eight rows for the whole batch, and the other host's for a copy of it. It does not compare them. **The sharding
# decides which rows a host must load, and hosts that hold the same shard must load the same data.** As a guard, pass
# the global shape as a third argument, here `(16, 8)`: this mistake then raises an error. In exercise 14.2 you write a
# loader that asks the sharding.
#
# ## A common mistake: fetching a global array
#
# On one host you can print or save any array. Logging is usually left to process 0, so this looks natural:


# %% tags=["nbval-ignore-output"]
def log_batch():
    x = jax.make_array_from_process_local_data(NamedSharding(make_mesh(), BATCH), my_rows())
    if jax.process_index() == 0:
        print(np.asarray(x))


try:
    sl.run_on_hosts(log_batch)
except sl.ShardlensError as error:
    assert "non-addressable" in str(error)
    print(error)
else:
    raise AssertionError("host 0 should have failed")

# %% [markdown]
# Host 0 does not have the other rows. It can read its own through `x.addressable_shards`, or they can be gathered with
# `jax.experimental.multihost_utils.process_allgather(x, tiled=True)`.
#
# The tempting cure is the third failure, and the worst: to put that gather, or just `x.mean()`, *inside* the `if`.
# Then host 0 enters a collective that host 1 never joins, and waits until something times out. **Compute on every
# host, in the same order; put only the printing under the `if`.**
#
# When one process dies the others cannot go on, so `run_on_hosts` ended both. A real cluster does the same, and the
# job starts again from its last checkpoint.
#
# ## What changes on a TPU pod
#
# This section follows JAX's documentation; no cell here runs on a pod. A **slice** is a set of chips joined by the fast
# links of [lesson 11](11_what_it_costs.ipynb), called **ICI**. Between slices there is only the data-centre network,
# **DCN**.
#
# - **Starting.** You start the same script on every host, with `ssh`, Slurm or Kubernetes. It calls
#   `jax.distributed.initialize()`, with no arguments, before anything uses a device.
# - **The slow links lie between slices, not between hosts.** Within a slice, ICI joins the chips of different hosts
#   too, so any axis may cross hosts. It is the axis that crosses DCN that should send least.
# - **The mesh.** `jax.make_mesh` follows the wiring of one slice. For several slices,
#   `jax.experimental.mesh_utils.create_hybrid_device_mesh` takes one shape for ICI and one for DCN.
# - **A host's rows.** A mesh that follows the wiring need not follow the hosts, so two hosts may well need the same
#   rows. Ask the sharding.
# - **The step** is unchanged.
#
# ## Exercises
#
# If you are stuck, `sl.exercise(id).hint()` gives a hint and `sl.exercise(id).explain()` the worked solution.
#
# ### Exercise 14.1: Whose rows?
#
# An 8 × 8 array lies on `make_mesh()`, where host 1 has the four devices with `dp=1`. For each spec, list the rows of
# which host 1 holds any part.
#
# | A | B | C |
# |---|---|---|
# | `P("dp", "tp")` | `P("tp", "dp")` | `P(("tp", "dp"), None)` |

# %% tags=["exercise"]
host_rows = {"A": ..., "B": ..., "C": ...}

sl.exercise("14-whose-rows").check(host_rows)

# %% [markdown]
# ### Exercise 14.2: A loader for any sharding
#
# Return the rows that a host must load: a sorted list, with no repeats, of every row of which one of `local_devices`
# holds a part. `shape` is the global shape, of two dimensions. The check tries several meshes and specs, and plays
# each host in turn. `sharding.devices_indices_map(shape)` will help.


# %% tags=["exercise"]
def rows_to_load(sharding, shape, local_devices): ...


sl.exercise("14-rows-to-load").check(rows_to_load)

# %% [markdown]
# ### Exercise 14.3: Keep tp at home
#
# `devices` is a list of eight devices in no useful order, and `host_of(device)` gives a device's host, as
# `device.process_index` does in a cluster. Return a `Mesh` of all eight with the axes `dp` and `tp`, where `tp` has
# the size given and no collective over `tp` leaves a host. That size divides the number of devices on a host.


# %% tags=["exercise"]
def arrange(devices, host_of, tp):
    return Mesh(..., ("dp", "tp"))


sl.exercise("14-keep-tp-at-home").check(arrange)

# %% [markdown]
# ### Exercise 14.4: In, across and out
#
# This check starts two real hosts of four devices. Each calls `centre` with its own `rows`, a NumPy `float32[8,3]`.
# Return those same rows as a NumPy array, less the column means of *all 16* rows. Make your mesh inside the function.


# %% tags=["exercise"]
def centre(rows): ...


sl.exercise("14-centre-a-batch").check(centre)

# %%
sl.tally("14")

# %% [markdown]
# ## Recap
#
# - Every host runs the same program on one mesh of global devices. The step does not change.
# - An array's shape and sharding are global, but a host can read only its addressable shards.
# - Each host loads the rows that the sharding gives it, and `make_array_from_process_local_data` joins them. Copies
#   must be equal, and it does not check that they are.
# - Every host must run the same computations in the same order. Only side effects go under `if process_index() == 0`.
# - Put the axis that sends least, usually data parallelism, on the slowest links.
#
# JAX's documentation has more in
# [Introduction to multi-controller JAX](https://docs.jax.dev/en/latest/multi_process.html) and
# [Distributed data loading](https://docs.jax.dev/en/latest/distributed_data_loading.html).
#
# This is the last lesson. Next, take a step function of your own, predict its collectives, and hand it to
# `sl.inspect`. [Lesson 10](10_hidden_all_gather.ipynb) shows what to do when the report surprises you.
