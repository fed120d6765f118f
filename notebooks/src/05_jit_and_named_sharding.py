# %% [markdown]
# # 5. `jit` and `NamedSharding`
#
# **Can I keep my one-device code, shard the inputs, and let the compiler do the rest? How do I see what it did?**
#
# Yes, and most large JAX models are written that way. Afterwards you will be able to predict the collectives that the
# compiler adds, follow a program through its stages, read Shardy and HLO, and overrule a choice that you do not like.
#
# *About 45 minutes. Builds on [lesson 2](02_collectives.ipynb) and [lesson 4](04_shard_map.ipynb).*

# %%
try:
    import shardlens as sl
except ModuleNotFoundError:
    raise SystemExit("shardlens is missing: run `make lab` in the workbook, or see docs/setup.md.") from None

sl.setup(devices=4)

# %% [markdown]
# Each axis of a mesh has a type, which says who decides how arrays are split along it. On an **Auto** axis the compiler
# decides. You have to ask for that, since `jax.make_mesh` gives the Explicit axes of the next lesson by default.
#
# As before, `dp` splits the batch and `tp` the features.

# %%
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = jax.make_mesh((2, 2), ("dp", "tp"), axis_types=(AxisType.Auto,) * 2, devices=jax.devices()[:4])
on_cpu = jax.default_backend() == "cpu"  # Some checks below are about the CPU compiler's own choices.


def ones(shape, spec, mesh=mesh):
    return jax.device_put(np.ones(shape, np.float32), NamedSharding(mesh, spec))


# %% [markdown]
# ## Computation follows data
#
# A `shard_map` body sees one device's block. A jitted function sees the **whole array**, as it would on one device, and
# says nothing about devices. It runs wherever its arguments are.
#
# **Predict.** The rows of `x` are split over `dp` and its columns over `tp`. Where will the entries of `10 * x.T` be?
# Does anything have to be sent? (`sl.assert_traffic` raises unless a program runs exactly the collectives listed, so
# `{}` means none.)


# %%
@jax.jit
def scale_and_flip(x):
    return 10 * x.T


x = jax.device_put(np.arange(16, dtype=np.float32).reshape(4, 4), NamedSharding(mesh, P("dp", "tp")))

sl.assert_traffic(sl.inspect(scale_and_flip, x), {})
sl.show(x=x, result=scale_and_flip(x))

# %% [markdown]
# Nothing is sent. Each device scales and transposes the four numbers that it has, and the compiler gives the result
# the sharding that describes where they already are: `P("tp", "dp")`.
#
# **Predict.** Now add up each column. Which devices hold parts of column 0? Which collective is that, over which axis?


# %%
@jax.jit
def column_sums(x):
    return x.sum(axis=0)


sums_report = sl.inspect(column_sums, x)

sl.assert_traffic(sums_report, {"all-reduce@dp": 1}, max_bytes=8)
sums_report

# %%
sl.show(x=x, result=column_sums(x))

# %% [markdown]
# Device 0 has 0 + 4 of the first column, and device 2 has 8 + 12. Each adds up its own rows, and an all-reduce over
# `dp` makes 24. It is the `psum` that you would have written in lesson 4. The columns were not summed, so they stay
# split over `tp`.
#
# That gives a way to predict any operation. **Look at the dimensions along which it combines or moves entries, and ask
# whether they are split.**
#
# | The operation | Examples | If that dimension is split |
# |---|---|---|
# | works entry by entry | `tanh`, `+` of arrays split alike | nothing is sent |
# | reduces along it | `sum`, `mean`, `max` | an all-reduce of the *result* |
# | needs it whole, or shifts it | `sort`, `cumsum`, `roll`, slicing | the *data* moves, at worst in an all-gather |
#
# The last row is where programs go wrong, and [lesson 10](10_hidden_all_gather.ipynb) is about it.
#
# ## Matrix products
#
# A product `a @ b` sums over one dimension, the **contracted** one: the columns of `a` and the rows of `b`. You wrote
# its cases by hand in lesson 4. Now the compiler writes them.
#
# **Predict.** For each pair of specs below, which collective runs, and how is the result split?

# %%
CASES = [
    (P("dp", None), P(None, "tp")),  # Only the outer dimensions are split.
    (P("dp", None), P("tp", None)),  # The contracted dimension is split in b alone.
    (P("dp", "tp"), P("tp", None)),  # It is split alike in both.
]

for a_spec, b_spec in CASES:
    case = sl.inspect(jnp.matmul, ones((64, 8), a_spec), ones((8, 8), b_spec))
    sent = ", ".join(f"{each.kind} over {each.axes[0]} ({each.sent_bytes} B)" for each in case.collectives)
    print(f"{a_spec} @ {b_spec} -> {case.run().sharding.spec}: {sent or 'nothing sent'}")

# %% [markdown]
# 1. Each device has whole rows of `a` and whole columns of `b`, so it computes its block of the result alone.
# 2. The operands do not line up, so one has to change. The compiler could slice `a` to match, which is case 3. Here it
#    gathers `b`, which is much smaller than the result.
# 3. Each device has half of every dot product. An all-reduce adds the halves, and its size is that of the *result*.
#
# The first and the third follow from the shardings. The second is a *choice*, and it can change with the shapes, the
# compiler and its version. Reports in this lesson are the CPU compiler's unless they say otherwise. Try other cases
# here: what happens when both operands want `dp` for their outer dimension?

# %%
sl.widgets.matmul(x=P("dp", "tp"), w=P("tp", None))

# %% [markdown]
# ## Fixing the two ends: `in_shardings` and `out_shardings`
#
# So far the compiler chose the result's sharding. `out_shardings` chooses it for the compiler, which then adds whatever
# it takes to get there.
#
# **Predict.** Doubling `x` sends nothing. What if the result must have whole rows?

# %%
with jax.set_mesh(mesh):  # With a mesh set, a bare spec stands for a NamedSharding on it.
    double = jax.jit(lambda x: 2 * x, out_shardings=P("dp", None))
    double_report = sl.inspect(double, x)

sl.assert_traffic(double_report, {"all-gather@tp": 1})
double_report

# %% [markdown]
# Dropping `tp` from the spec costs an all-gather over `tp`.
#
# `out_shardings` is also how to create an array that is too large for one device, such as a model's weights. A function
# with no array arguments has no data to follow, but told where its result goes, each device computes just its own
# shard.

# %%
with jax.set_mesh(mesh):
    create = jax.jit(lambda: jnp.eye(4), out_shardings=P("dp", "tp"))
    sl.assert_traffic(sl.inspect(create), {})
    identity = create()

sl.show(identity)

# %% [markdown]
# `in_shardings` is the other end. It places an argument that has no place yet, such as a NumPy array. It does *not*
# move an array that you have already placed differently: that is an error, which makes it a useful guard.

# %%
with jax.set_mesh(mesh):
    by_rows = jax.jit(lambda x: 2 * x, in_shardings=P("dp", None))
    print("NumPy array:", by_rows(np.ones((4, 4), np.float32)).sharding.spec)
    try:
        by_rows(x)
    except ValueError as error:
        print("x:", str(error).split(". ")[0])

# %% [markdown]
# ## What the compiler does
#
# Between your function and the devices are five stages. Two steps among them do the sharding work.
#
# | Stage | What it is | Shapes | Collectives |
# |---|---|---|---|
# | `jaxpr` | your function, as JAX traced it | whole | none |
# | `stablehlo` | the same in the compiler's input language, with the shardings that you gave | whole | none |
# | `propagated` | after **propagation**, which gives *every* value a sharding | whole | none |
# | `partitioned` | after **partitioning**, which rewrites it as the program of one device | one shard | added |
# | `optimized` | after fusing and scheduling: what runs | one shard | final |
#
# (Collectives that you write yourself, in a `shard_map`, are there from the start.) Follow one small layer through.


# %%
def layer(x, w):
    return jnp.tanh(x @ w)


inputs, weight = ones((4, 8), P("dp", "tp")), ones((8, 6), P("tp", None))
layer_report = sl.inspect(layer, inputs, weight)

sl.widgets.stages(layer_report)

# %% [markdown]
# Step through the stages above. Then let us read three of them closely, because this text is what you will meet in a
# profiler or a bug report.
#
# ### Reading Shardy
#
# **Shardy** is the part of the compiler that propagates shardings, and `sdy` is its notation inside StableHLO. Plain
# JAX prints this stage with `.lower(...).as_text()`.

# %%
stablehlo = jax.jit(layer).lower(inputs, weight).as_text()

print(re.search(r"sdy\.mesh @mesh = <.*?>", stablehlo)[0])
print(*re.findall(r"%arg\d: tensor<\w+> \{sdy.*?>\}", stablehlo), sep="\n")
print(*re.findall(r"%\d = stablehlo.*", stablehlo), sep="\n")

# %% [markdown]
# `tensor<4x8xf32>` is `float32[4,8]`, the whole array. A sharding is a spec with braces, one pair for each dimension:
#
# | Shardy | JAX |
# |---|---|
# | `[{"dp"}, {"tp"}]` | `P("dp", "tp")` |
# | `[{"tp"}, {}]` | `P("tp", None)` |
# | `[{"dp", "tp"}, {}]` | `P(("dp", "tp"), None)` |
# | `[{"dp"}, {?}]` | `P("dp", P.UNCONSTRAINED)`: the `?` leaves a dimension open for the compiler |
#
# Only the arguments have shardings. The product and the `tanh` have none yet.
#
# ### Reading HLO
#
# The later stages are in **HLO**, the language of the XLA compiler. A line reads `%name = type operation(operands),
# attributes`. The `{1,0}` after a type is its order in memory, which you can skip. The main function is marked `ENTRY`,
# and its result `ROOT`.
#
# **Predict.** Propagation passes shardings from each operation to its neighbours, forwards and backwards. What will it
# give the product? What shape will the product have after partitioning?

# %% tags=["nbval-ignore-output"]
for stage in ("propagated", "partitioned"):
    entry = layer_report.stages[stage].partition("ENTRY")[2].partition("\n}")[0]
    print(f"{stage}:", re.sub(r", (metadata|frontend_attributes)=.*", "", entry), "", sep="\n")

assert "all-reduce(" not in layer_report.stages["propagated"]
assert re.search(r"f32\[2,6\]\S* all-reduce\(", layer_report.stages["partitioned"])

# %% [markdown]
# After propagation the `dot` is still `f32[4,6]`, and has a `sharding`. Its rows took `dp` from the rows of `x`. `tp`
# was on the contracted dimension, so the result is replicated over it. JAX 0.10 writes that as
# `devices=[2,1,2]<=[4] last_tile_dim_replicate`: rows cut in 2, columns in 1, and 2 copies.
# ([Lesson 9](09_mlir_without_jax.ipynb) reads this form in full.) Later versions write `[{'dp'}, {}]`.
#
# After partitioning every shape is one device's: `f32[2,4]` times `f32[4,6]` gives `f32[2,6]`. That is only half of
# each dot product, so an `all-reduce` follows, before the `tanh`. It is the `shard_map` body that you would have
# written.
#
# The `replica_groups` of a collective say who takes part, as positions in the flattened mesh. They come in three
# spellings. On our mesh, each of these means "over `tp`":
#
# | Spelling | How to read it |
# |---|---|
# | `{{0,1},{2,3}}` | the groups, written out |
# | `[2,2]<=[4]` | `arange(4).reshape(2, 2)`, with a group in each row |
# | `mesh['dp'=2,'tp'=2] {'tp'}` | along this axis, which the compiler may have renamed `axis_1` |
#
# A report is this reading done for you, on the last stage, which plain JAX prints with
# `.lower(...).compile().as_text()`.

# %%
sl.assert_traffic(layer_report, {"all-reduce@tp": 1})
sl.show(layer_report.collectives[0])

# %% [markdown]
# ## Steering the middle: constraints
#
# Propagation follows rules of thumb. It does not search for the cheapest program. Here is a case where that matters, on
# a line of four devices. A batch of just 4 rows meets a 64×64 weight, and both are split by rows.
#
# **Predict.** The operands do not line up. Which one would *you* move?

# %%
line = jax.make_mesh((4,), ("dp",), axis_types=(AxisType.Auto,), devices=jax.devices()[:4])
eighths = np.random.default_rng(0).integers(-4, 5, (68, 64)).astype(np.float32) / 8

with jax.set_mesh(line):
    few_rows, big_weight = jax.device_put((eighths[:4], eighths[4:]), P("dp", None))
    free_report = sl.inspect(jax.jit(layer, out_shardings=P("dp", None)), few_rows, big_weight)

if on_cpu:
    assert [(each.kind, each.sent_bytes) for each in free_report.collectives] == [("all-gather", 12 * 1024)]
free_report

# %% [markdown]
# The compiler keeps the batch where it is and gathers the weight, sending 12 KiB. That is the right plan for a large
# batch. But this whole batch is 1 KiB, so it is cheaper to bring the batch to the weight.
#
# `jax.lax.with_sharding_constraint(value, spec)` returns the same value, and tells the compiler how it must be split at
# that point. Propagation then works outwards from there. We split the *columns* of `x`, to match the rows of the
# weight.


# %%
def steered_layer(x, w):
    x = jax.lax.with_sharding_constraint(x, P(None, "dp"))
    return jnp.tanh(x @ w)


with jax.set_mesh(line):
    steered_report = sl.inspect(jax.jit(steered_layer, out_shardings=P("dp", None)), few_rows, big_weight)

np.testing.assert_allclose(steered_report.run(), free_report.run(), atol=1e-5)
if on_cpu:
    assert 7 * steered_report.sent_bytes < free_report.sent_bytes
sl.compare(free=free_report, steered=steered_report)

# %% [markdown]
# An all-to-all turns the batch from rows to columns, and an all-reduce finishes the product: the same result, in the
# same place, for under a seventh of the bytes. A constraint changes where the work is done, and, rounding aside, not
# its result. A report adds a **finding** where traffic looks wasted. This one says that even the steered program could
# be cheaper: each device keeps a quarter of the sum, so a reduce-scatter would do.
#
# Note that `None` in a constraint is an order too: "do not split this dimension". To leave a dimension to the compiler,
# write `P.UNCONSTRAINED`.
#
# **Predict.** `x` is split `P("dp", "tp")`. What does each of these two constraints send?

# %%
with jax.set_mesh(mesh):
    for name, spec in [("None", P("dp", None)), ("P.UNCONSTRAINED", P("dp", P.UNCONSTRAINED))]:
        pinned = sl.inspect(lambda x, spec=spec: jax.lax.with_sharding_constraint(2 * x, spec), x)
        print(f'P("dp", {name}):', [each.kind for each in pinned.collectives])

# %% [markdown]
# ## A common mistake: `psum` under plain `jit`
#
# Code that comes from `pmap` or `shard_map` adds up its own block and then calls `psum`. The mesh has an axis named
# `dp`, so this looks as if it should work.


# %%
@jax.jit
def ported_sums(x):
    return jax.lax.psum(x.sum(axis=0), "dp")


with jax.set_mesh(mesh):
    try:
        ported_sums(x)
    except NameError as error:
        print(f"NameError: {error}")

# %% [markdown]
# A collective combines the devices' blocks, and under `jit` there are no blocks: `x` is the whole array, and
# `x.sum(axis=0)` is *already* the sum over all devices. The cure is to delete the `psum`, which leaves `column_sums`.
# Follow the message's advice only if you really want to write per-device code.
#
# ## A common mistake: a constraint that does not divide
#
# `jax.device_put` refuses to split 5 rows over 4 devices.
#
# **Predict.** What does a constraint do with them?


# %%
@jax.jit
def split_rows(x):
    return jax.lax.with_sharding_constraint(2 * x, P("dp", None))


five_rows = ones((5, 2), P(), line)
with jax.set_mesh(line):
    uneven_report = sl.inspect(split_rows, five_rows)
    uneven = split_rows(five_rows)

assert uneven.sharding.is_fully_replicated
sl.show(uneven)

# %% [markdown]
# No error, and no split: every device holds all five rows. With a large array, the first you hear of it is that memory
# runs out. It was not even free.

# %%
if on_cpu:
    assert [(each.kind, each.result_types) for each in uneven_report.collectives] == [("all-gather", ("float32[8,2]",))]
uneven_report

# %% [markdown]
# Look at the size. Inside the program the compiler did split the rows, by padding 5 to 8. But an array that JAX hands
# back must have equal shards, so it gathered them again. The cure is to do the padding yourself, and keep it.

# %%
with jax.set_mesh(line):
    even = split_rows(jnp.pad(five_rows, ((0, 3), (0, 0))))

assert even.sharding.shard_shape(even.shape) == (2, 2)
sl.show(even)

# %% [markdown]
# Both the gathered weight and this surprise were silent. That is the price of Auto axes, and the reason to read the
# report of any step that you care about.
#
# ## Exercises
#
# Stuck? `sl.exercise(id).hint()` gives one hint at a time, and `sl.exercise(id).explain()` the worked solution. Each
# check sets the mesh that its task names, and jits your function. Budgets are the bytes that one device sends in a
# call.
#
# ### Exercise 5.1: Be the partitioner
#
# On `mesh`, `a` is 8×8 with `P("dp", "tp")`, and `b` is 8×8 with `P("tp", None)`. List the collectives of
# `jax.nn.relu(a @ b).max(axis=0)`, each with its axis, in the form `["all-to-all@dp"]`.

# %% tags=["exercise"]
predicted = ...

sl.exercise("05-be-the-partitioner").check(predicted)

# %% [markdown]
# ### Exercise 5.2: Read Shardy
#
# Give the spec of this argument, on `mesh`.
#
# ```
# %arg0: tensor<2x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"tp", "dp"}]>}
# ```

# %% tags=["exercise"]
argument_spec = ...

sl.exercise("05-read-shardy").check(argument_spec)

# %% [markdown]
# ### Exercise 5.3: Read HLO
#
# This line is from a partitioned program on `mesh`; `dimensions` is the dimension that it gathers along. Over which
# mesh axis does it run? What is the shape of `%param`? How many bytes does each device send? Give a string, a tuple and
# a number.
#
# ```
# %all-gather = f32[8,6]{1,0} all-gather(%param), replica_groups={{0,2},{1,3}}, dimensions={0}
# ```

# %% tags=["exercise"]
reading = {"axis": ..., "shape": ..., "bytes": ...}

sl.exercise("05-read-hlo").check(reading)

# %% [markdown]
# ### Exercise 5.4: From blocks to the whole array
#
# This is the body of a `shard_map` on `mesh`, for a 16×8 array that goes in and comes out as `P("dp", "tp")`.
#
# ```python
# def body(block):
#     centred = block - jax.lax.pmean(block.mean(axis=0), "dp")
#     return centred / (1 + jax.lax.psum(jnp.abs(centred).sum(axis=1, keepdims=True), "tp"))
# ```
#
# Write the same for plain `jit`, with no `shard_map`. Your budget is what the body sends: 48 bytes.


# %% tags=["exercise"]
def normalise(x):
    return ...


sl.exercise("05-whole-array").check(normalise)

# %% [markdown]
# ### Exercise 5.5: Shard the weights
#
# On `mesh`, the check compiles `jax.nn.relu(x @ w1) @ w2` with your two specs as the weights' `in_shardings`. `x` is
# 8×16, and both it and the result are `P("dp", None)`. `w1` is 16×64, and `w2` is 64×16. No device may hold more than
# half of either weight, and your budget is 256 bytes.

# %% tags=["exercise"]
weight_specs = {"w1": ..., "w2": ...}

sl.exercise("05-shard-the-weights").check(weight_specs)

# %% [markdown]
# ### Exercise 5.6: Two layers, a quarter of the bytes
#
# On `line`, `x` is 4×64, and `w1` and `w2` are 64×64. All three are `P("dp", None)`. Return `jax.nn.relu(x @ w1) @ w2`,
# also as `P("dp", None)`. Left alone, the CPU compiler sends 24 KiB. Steer it with constraints, and no `shard_map`, to
# a quarter of that: 6 KiB.


# %% tags=["exercise"]
def two_layers(x, w1, w2):
    return ...


sl.exercise("05-steer-two-layers").check(two_layers)

# %%
sl.tally("05")

# %% [markdown]
# ## Recap
#
# - On Auto axes you write whole-array code, with no collectives, and computation follows the data.
# - Traffic appears where an operation combines or moves entries along a split dimension, or where two shardings
#   disagree.
# - `in_shardings` and `out_shardings` fix the ends, and `with_sharding_constraint` a point in the middle.
# - Propagation gives every value a sharding. Partitioning then writes one device's program, with its collectives.
# - The compiler's choices are silent and not always the cheapest, so read the report.
#
# In JAX's documentation: [Distributed arrays and automatic
# parallelization](https://docs.jax.dev/en/latest/parallel.html) and [Ahead-of-time lowering and
# compilation](https://docs.jax.dev/en/latest/aot.html).
#
# Next, [lesson 6](06_explicit_sharding.ipynb) moves those choices out of the compiler and into types that you can
# print.
