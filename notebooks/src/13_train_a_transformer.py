# %% [markdown]
# # 13. Train a transformer
#
# **I have a real model and a training loop. How do I shard them, how do I know that it is right, and will the large
# version fit on the chips that I can get?**
#
# You will train one small transformer in five ways, from one piece of code, and predict each way's memory and traffic
# to the byte. Then you will plan a step of the same model with 8 billion parameters on 64 chips, without having one.
#
# *About 60 minutes. Builds on [lesson 8](08_reduced_unreduced.ipynb) and [lesson 11](11_what_it_costs.ipynb).*

# %%
try:
    import shardlens as sl
except ModuleNotFoundError:
    raise SystemExit("shardlens is missing: run `make lab` in the workbook, or see docs/setup.md.") from None

sl.setup(devices=4)

# %%
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

on_cpu = jax.default_backend() == "cpu"  # Some checks below are about the CPU compiler's own choices.

# %% [markdown]
# ## The task and the weights
#
# The model learns to continue a count. A sequence starts anywhere and goes up in steps of 1, 2 or 3, wrapping round
# from 15 to 0. The next number depends on the last *two*, so the model has to use its attention.
#
# One training step takes 2 microbatches of 16 sequences. The model reads the first 8 tokens of a sequence, and after
# each it predicts the next.

# %%
rng = np.random.default_rng(0)
starts, strides = rng.integers(0, 16, (30, 2, 16, 1)), rng.integers(1, 4, (30, 2, 16, 1))
data = ((starts + strides * np.arange(9)) % 16).astype(np.int32)  # (step, microbatch, sequence, token)

print(data[0, 0, :3])

# %% [markdown]
# Each layer has four weights: two for attention, and two for an MLP. They are stacked along a first dimension, so that
# `jax.lax.scan` can loop over the layers. At the two ends, `embed` turns a token into a vector of `width` numbers, and
# `unembed` turns a vector into a score for each token.


# %%
def shapes_of(vocabulary, width, hidden, heads, layers):
    return {
        "embed": (vocabulary, width),
        "qkv": (layers, width, 3, heads, width // heads),  # Queries, keys and values, for each head.
        "out": (layers, heads, width // heads, width),
        "up": (layers, width, hidden),
        "down": (layers, hidden, width),
        "unembed": (width, vocabulary),
    }


SMALL = shapes_of(vocabulary=16, width=32, hidden=64, heads=4, layers=3)
initial = {name: np.random.default_rng(len(name)).normal(0, 0.1, SMALL[name]).astype(np.float32) for name in SMALL}

print(f"{sum(w.size for w in initial.values()):,} parameters")

# %% [markdown]
# ## Five plans
#
# A mesh with the axes `dp` and `tp` covers the usual ways to share out training.
#
# - **Data parallelism** splits the batch over `dp`. Every device has all the weights.
# - **FSDP**, fully sharded data parallelism, splits the weights over `dp` as well. A layer's weights are gathered just
#   before they are used, and dropped afterwards.
# - **Tensor parallelism** splits the work *inside* a layer over `tp`: each device has some of the attention heads, and
#   some of the MLP's hidden units. These weights are never gathered.
#
# An axis of size 1 splits nothing, so a plan is just two sizes and a switch.


# %%
class Plan(NamedTuple):
    dp: int
    tp: int
    fsdp: bool = False


PLANS = {
    "one device": Plan(1, 1),
    "data": Plan(4, 1),
    "FSDP": Plan(4, 1, fsdp=True),
    "tensor": Plan(1, 4),
    "both": Plan(2, 2, fsdp=True),
}


def mesh_of(plan):
    return jax.make_mesh((plan.dp, plan.tp), ("dp", "tp"), devices=jax.devices()[: plan.dp * plan.tp])


# %% [markdown]
# Here are the specs. `tp` goes on the heads and on the hidden units. Under FSDP, `dp` goes on the `width`.


# %%
def specs_of(fsdp, **marks):
    width = "dp" if fsdp else None
    return {
        "embed": P(None, width, **marks),
        "qkv": P(None, width, None, "tp", None, **marks),
        "out": P(None, "tp", None, width, **marks),
        "up": P(None, width, "tp", **marks),
        "down": P(None, "tp", width, **marks),
        "unembed": P(width, None, **marks),
    }


with jax.set_mesh(mesh_of(PLANS["both"])):
    placed = jax.device_put(initial, specs_of(fsdp=True))

sl.show(placed)

# %% [markdown]
# That is how the weights are *stored*. To be *used*, a weight must be whole along `dp`. We mark that copy as reduced,
# as in [lesson 8](08_reduced_unreduced.ipynb), so that the line that makes it is also where its gradient is summed.

# %%
IN_USE = specs_of(fsdp=False, reduced={"dp"})
ONE_LAYER = {name: P(*IN_USE[name].partitions[1:], reduced={"dp"}) for name in ("qkv", "out", "up", "down")}

with jax.set_mesh(mesh_of(PLANS["both"])):
    first_up = placed["up"][0]
    first_up_in_use = jax.reshard(first_up, ONE_LAYER["up"])

sl.show(stored=first_up, in_use=first_up_in_use)

# %% [markdown]
# ## The model
#
# It is single-device code but for three things: the `reshard` that makes the layer's weights ready, and two
# `out_sharding`s. Those are on the two products that contract a dimension split over `tp`, so each is an all-reduce
# when `tp` is more than 1.


# %%
def norm(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def layer(x, w):  # x is (sequence, token, width).
    w = jax.reshard(w, ONE_LAYER)
    q, k, v = jnp.einsum("std,dchk->cshtk", norm(x), w["qkv"])
    ago = jnp.arange(x.shape[1])[:, None] - jnp.arange(x.shape[1])
    scores = jnp.where(ago >= 0, q @ k.mT / math.sqrt(q.shape[-1]) - ago, -jnp.inf)  # Look back, nearest first.
    x = x + jnp.einsum("shtk,hkd->std", jax.nn.softmax(scores) @ v, w["out"], out_sharding=P("dp"))
    x = x + jnp.dot(jax.nn.gelu(norm(x) @ w["up"]), w["down"], out_sharding=P("dp"))
    return x, None


# %% [markdown]
# The loss is the usual cross-entropy of the next token. `jax.checkpoint` makes the backward pass **recompute** each
# layer from its input, in place of storing all that the layer made on the way. Large models cannot do without it, and
# it matters to the traffic too.


# %%
def loss(weights, tokens, recompute=True):
    hot = jax.nn.one_hot(tokens, len(weights["embed"]), dtype=weights["embed"].dtype)
    layers = {name: weights[name] for name in ONE_LAYER}
    x, _ = jax.lax.scan(jax.checkpoint(layer) if recompute else layer, hot[:, :-1] @ weights["embed"], layers)
    scores = (norm(x) @ weights["unembed"]).astype(jnp.float32)
    return -jnp.mean(jnp.sum(jax.nn.log_softmax(scores) * hot[:, 1:], axis=-1))


# %% [markdown]
# ## The step
#
# The gradient is added up over the microbatches. Whatever is made ready *before* that loop has an unreduced gradient,
# which is summed over `dp` once, at the end. Under FSDP the layers' weights are left as stored, for `layer` to gather
# one layer at a time. That one `if` is the whole difference between the two kinds of data parallelism.


# %%
def zero_gradient(w):
    spec = jax.typeof(w).sharding.spec
    return jnp.zeros(w.shape, out_sharding=P(*spec.partitions, unreduced=spec.reduced))


def loss_and_gradient(params, batch, fsdp, dtype, recompute=True):
    weights = {name: w if fsdp and name in ONE_LAYER else jax.reshard(w, IN_USE[name]) for name, w in params.items()}

    def share_of_loss(weights, tokens):
        return loss(jax.tree.map(lambda w: w.astype(dtype), weights), tokens, recompute) / len(batch)

    def add_microbatch(total, tokens):
        value, gradient = jax.value_and_grad(share_of_loss)(weights, tokens)
        return jax.tree.map(jnp.add, total, gradient), value

    total, values = jax.lax.scan(add_microbatch, jax.tree.map(zero_gradient, weights), batch)
    return values.sum(), jax.reshard(total, specs_of(fsdp))


# %% [markdown]
# optax needs to know nothing about devices. Adam keeps two running averages for each weight, which take their sharding
# from it, and works number by number, so each device updates just its own shards. **Donating** the old weights and
# averages lets the new ones reuse their memory.

# %%
adam = optax.adam(learning_rate=0.01)


@jax.jit(static_argnames=("fsdp", "dtype"), donate_argnames=("params", "state"))
def step(params, state, batch, fsdp, dtype=jnp.float32):
    value, gradient = loss_and_gradient(params, batch, fsdp, dtype)
    updates, state = adam.update(gradient, state)
    return optax.apply_updates(params, updates), state, value


def train(plan):
    with jax.set_mesh(mesh_of(plan)):
        params = jax.device_put(initial, specs_of(plan.fsdp))
        state = jax.jit(adam.init)(params)
        batches = [jax.device_put(batch, P(None, "dp")) for batch in data]
        report = sl.inspect(step, params, state, batches[0], fsdp=plan.fsdp)
        losses = []
        for batch in batches:
            params, state, value = step(params, state, batch, fsdp=plan.fsdp)
            losses.append(float(value))
    return losses, report


# %% [markdown]
# ## Train it five ways
#
# **Predict.** Guessing among 16 tokens gives a loss of ln 16 ≈ 2.77. Will the five plans learn at the same rate? (The
# cell compiles five programs, so give it a moment.)

# %%
losses, reports = {}, {}
for name, plan in PLANS.items():
    losses[name], reports[name] = train(plan)

print("loss at step" + "".join(f"{number:6}" for number in range(0, 30, 7)))
for name, curve in losses.items():
    print(f"{name:12}" + "".join(f"{value:6.1f}" for value in curve[::7]))
    np.testing.assert_allclose(curve, losses["one device"], atol=1e-3 if on_cpu else 0.2)
    assert curve[-1] < curve[0] / 4

# %% [markdown]
# They learn the very same thing, step for step, up to rounding. A plan changes where the work is done and never what is
# computed, so **the one-device run is your test**. If a sharded loss drifts from it in the first few steps, look for a
# bug, such as those of [lesson 7](07_gradients.ipynb).
#
# ## Predict the memory
#
# Between steps, a device holds three `float32` numbers for each parameter that it stores: the weight and Adam's two
# averages. The layers are split over `tp`, and under FSDP everything is split over `dp`.
#
# **Predict.** Which plan stores the least? Is it "both"?


# %%
def counts(shapes):
    """The parameters in the layers, and those at the two ends."""
    in_layers = sum(math.prod(shapes[name]) for name in ONE_LAYER)
    return in_layers, math.prod(shapes["embed"]) + math.prod(shapes["unembed"])


def stored_bytes(plan, shapes):
    in_layers, at_ends = counts(shapes)
    return 3 * 4 * (in_layers // plan.tp + at_ends) // (plan.dp if plan.fsdp else 1)


print(f"{'':12}{'predicted':>10}{'compiler':>10}")
for name, plan in PLANS.items():
    other_arguments = data[0].nbytes // plan.dp + 4  # The batch, and Adam's count of steps.
    counted = reports[name].memory.arguments - other_arguments
    print(f"{name:12}{stored_bytes(plan, SMALL):10,}{counted:10,}")
    assert counted == stored_bytes(plan, SMALL) or not on_cpu  # A TPU pads small arrays.

# %% [markdown]
# FSDP, by a little, because it splits the two ends as well. Plain data parallelism saves nothing: every device stores
# it all. During a step there are also **temporaries**, such as gradients and activations. They depend on the compiler's
# schedule, so do not predict them: read `report.memory`.
#
# ## Predict the traffic
#
# Among n devices, gathering an array sends (n − 1)/n of it, a reduce-scatter the same, and an all-reduce twice that. So
# count what happens to each array in one step.
#
# | Array | What happens | How often |
# |---|---|---|
# | weights, without FSDP | their gradient is all-reduced over `dp` | once |
# | the two ends, under FSDP | gathered; their gradient is reduce-scattered | once |
# | the layers' weights, under FSDP | gathered going forward, gathered again to recompute; their gradient is reduce-scattered | each microbatch |
# | a layer's activations | all-reduced over `tp`: twice forward, twice backward, and once to recompute the MLP's input | each layer of each microbatch |
#
# The CPU compiler does each of those reduce-scatters as an all-reduce and a slice, so there it costs 2 and not 1.


# %%
def traffic(plan, shapes, batch_shape, bytes_each=4, scatter=2):
    """The bytes that one device sends in a step, over dp and over tp."""
    microbatches, sequences, tokens = batch_shape
    layers, width = shapes["up"][:2]
    in_layers, at_ends = counts(shapes)
    if plan.fsdp:
        over_dp = (1 + scatter) * 4 * at_ends + microbatches * (2 + scatter) * bytes_each * in_layers / plan.tp
    else:
        over_dp = 2 * 4 * (at_ends + in_layers / plan.tp)
    over_dp += microbatches * 2 * 4  # Each microbatch's loss.
    activations = bytes_each * sequences / plan.dp * (tokens - 1) * width
    over_tp = microbatches * layers * 5 * 2 * activations
    return round(over_dp * (plan.dp - 1) / plan.dp), round(over_tp * (plan.tp - 1) / plan.tp)


def reported(report):
    return tuple(sum(c.sent_bytes * c.count for c in report.collectives if c.axes == (axis,)) for axis in ("dp", "tp"))


# %%
print(f"{'':12}{'predicted: dp':>14}{'tp':>9}{'reported: dp':>16}{'tp':>9}")
for name, plan in PLANS.items():
    ours, theirs = traffic(plan, SMALL, data[0].shape), reported(reports[name])
    print(f"{name:12}{ours[0]:14,}{ours[1]:9,}{theirs[0]:16,}{theirs[1]:9,}")
    assert ours == theirs or not on_cpu

# %% [markdown]
# To the byte. Notice what each kind of traffic grows with. Over `dp` go **weights**, however small the batch. Over `tp`
# go **activations**, which grow with the batch. Now see when it happens.
#
# **Predict.** Under data parallelism, what is sent inside the loop over microbatches? And under FSDP?

# %%
reports["data"].timeline()

# %% tags=["nbval-ignore-output"]
in_both_loops = [c for c in reports["FSDP"].collectives if [loop.trips for loop in c.loops] == [2, 3]]

assert {c.backward for c in in_both_loops if c.kind == "all-gather"} == {False, True} or not on_cpu
reports["FSDP"].timeline()

# %% [markdown]
# Data parallelism sends only each microbatch's loss inside the loop, and the whole gradient once, at the end. FSDP
# works inside both loops. That is the price of its memory, and it is paid again for every microbatch. (The first
# picture marks its last all-reduce `forward` because we asked for it ourselves, after `grad` was done.)
#
# ## A common mistake: FSDP that keeps every layer
#
# FSDP saves memory only if a gathered layer is dropped after use. Someone removes `jax.checkpoint` to avoid computing
# each layer twice. We need only shapes to see what happens, so take a larger model: 32 layers, 1.5 GiB of weights.
#
# **Predict.** The traffic goes down, since the second gather goes. What happens to the memory?


# %%
def shapes_only(shapes, batch_shape, mesh):
    """Weights as FSDP stores them, and a batch."""
    specs = specs_of(fsdp=True)
    params = {
        n: jax.ShapeDtypeStruct(s, jnp.float32, sharding=NamedSharding(mesh, specs[n])) for n, s in shapes.items()
    }
    return params, jax.ShapeDtypeStruct(batch_shape, jnp.int32, sharding=NamedSharding(mesh, P(None, "dp")))


MEDIUM = shapes_of(vocabulary=16, width=1024, hidden=4096, heads=4, layers=32)
with jax.set_mesh(mesh_of(PLANS["FSDP"])):
    medium = shapes_only(MEDIUM, (1, 4, 9), mesh_of(PLANS["FSDP"]))
    dropped = sl.inspect(lambda *a: loss_and_gradient(*a, True, jnp.float32), *medium)
    kept = sl.inspect(lambda *a: loss_and_gradient(*a, True, jnp.float32, recompute=False), *medium)

layers_gib = 4 * counts(MEDIUM)[0] / 2**30
extra_gib = (kept.memory.temporaries - dropped.memory.temporaries) / 2**30
assert layers_gib == 1.5 and kept.sent_bytes < dropped.sent_bytes
assert extra_gib > 0.9 * layers_gib or not on_cpu
print(f"Without recomputing, each device needs {extra_gib / layers_gib:.0f} more whole copy of the model.")

# %% [markdown]
# The backward pass of a layer needs the gathered weights. If they are not made again, they are kept, for all 32 layers.
# The specs still say FSDP and the loss is still right, but every device holds the whole model. The cure is what we had:
# **gather inside the function that is checkpointed**.
#
# ## Plan 8 billion parameters on 64 chips
#
# The same code, with larger shapes. The slice is `v5p:4x4x4`: 64 chips, each with 96 GiB, which is 103 GB. A step is 8
# microbatches of 64 sequences of 2,048 tokens, a million tokens in all. Products are in `bfloat16`, and the stored
# weights stay `float32`.
#
# **Predict.** Does plain data parallelism fit? Remember that a step also holds a gradient for each weight. And which
# plan spends least time on the links? On this slice an axis gets one ring for each factor of 4, and a ring carries 180
# GB a second ([lesson 11](11_what_it_costs.ipynb)).

# %%
LARGE = shapes_of(vocabulary=32_000, width=4096, hidden=21_504, heads=32, layers=32)
LARGE_BATCH = (8, 64, 2049)
parameters = sum(counts(LARGE))
print(f"{parameters / 1e9:.1f} billion parameters")
print(f"{'GB a chip':26}{'with gradient':>14}{'sent: dp':>10}{'tp':>6}{'seconds':>9}")

for plan in (Plan(64, 1), Plan(64, 1, fsdp=True), Plan(16, 4, fsdp=True), Plan(4, 16, fsdp=True)):
    held = stored_bytes(plan, LARGE) * 4 / 3
    over_dp, over_tp = traffic(plan, LARGE, LARGE_BATCH, bytes_each=2, scatter=1)
    axes = [(over_dp, plan.dp), (over_tp, plan.tp)]
    seconds = sum(sent * n / (n - 1) / (math.log(n, 4) * 180e9) for sent, n in axes if n > 1)
    label = f"dp={plan.dp}, tp={plan.tp}" + ", FSDP" * plan.fsdp
    print(f"{label:26}{held / 1e9:14.1f}{over_dp / 1e9:10.0f}{over_tp / 1e9:6.0f}{seconds:9.1f}")

# %% [markdown]
# It does not: 129 GB on a chip of 103, before a single activation. Any of the FSDP plans has room to spare. Among them,
# more `tp` means fewer weights to gather and more activations to sum. The bytes are fewest in the middle, yet pure FSDP
# is the quickest, because it spreads its traffic over all three rings, and `tp` = 4 has only one. At this batch it
# would be the first plan to try.
#
# We will compile `dp` = 16 and `tp` = 4, which tests both halves of our arithmetic, and which you would turn to with a
# smaller batch.
#
# We have no 64 devices, and need none. An `AbstractMesh` has only sizes and names, and `jax.eval_shape` works out the
# shapes of Adam's state. With the TPU compiler installed this takes about a minute; without it you get a recording.

# %% tags=["nbval-ignore-output"]
pod = AbstractMesh((16, 4), ("dp", "tp"), axis_types=(AxisType.Explicit,) * 2)
large_params, large_batch = shapes_only(LARGE, LARGE_BATCH, pod)

with jax.sharding.use_abstract_mesh(pod):
    large_state = jax.eval_shape(adam.init, large_params)
    large = sl.inspect(step, large_params, large_state, large_batch, fsdp=True, dtype=jnp.bfloat16, target="v5p:4x4x4")

predicted = traffic(Plan(16, 4, fsdp=True), LARGE, LARGE_BATCH, bytes_each=2, scatter=1)
print(large.compiler)
print(f"GB sent over dp and tp: predicted {predicted[0] / 1e9:.0f} and {predicted[1] / 1e9:.0f},", end=" ")
print(f"compiled {reported(large)[0] / 1e9:.0f} and {reported(large)[1] / 1e9:.0f}")

assert large.memory.fits and large.memory.total < large.memory.capacity / 4
assert math.isclose(large.memory.arguments, stored_bytes(Plan(16, 4, fsdp=True), LARGE), rel_tol=0.01)
large.memory

# %% [markdown]
# **It fits**, in under a quarter of a chip's memory.
#
# **Predict.** What bounds it? Training costs about 6 operations for each parameter and token, and 8 with recomputing. A
# v5p chip does at most 459 trillion a second.

# %% tags=["nbval-ignore-output"]
cost = large.cost()
by_hand = 8 * parameters * (8 * 64 * 2048) / (64 * 459e12)
print(f"compute, by hand: {by_hand:.1f} s")

assert math.isclose(cost.compute, by_hand, rel_tol=0.1)
assert cost.bound == "compute"
cost

# %% [markdown]
# **Compute bounds it**, which is what you want: the links have time to spare, so the traffic can hide behind the
# products if the compiler overlaps them. These times are estimates from peak rates, for a program that was compiled and
# never run. They tell you which plan to try first. Only a profile on real chips tells you how fast it is.
#
# ## Exercises
#
# Replace each `...` and run the cell. `sl.exercise("13-what-is-stored").hint()` gives a hint for that exercise, and
# `.explain()` a worked solution. Each check sets the mesh that its task names, with Explicit axes.
#
# ### Exercise 13.1: What is stored
#
# On a mesh with `dp` = 2 and `tp` = 2, a model has two `float32` weights: `table`, of shape `(100, 64)` with the spec
# `P(None, "dp")`, and `mlp`, of shape `(4, 64, 256)` with `P(None, "dp", "tp")`. How many bytes does one device hold of
# the weights and Adam's two averages together?

# %% tags=["exercise"]
bytes_stored = ...

sl.exercise("13-what-is-stored").check(bytes_stored)

# %% [markdown]
# ### Exercise 13.2: Smaller microbatches
#
# To save memory you cut the same batch into twice as many microbatches, each half the size. By what factor does the
# traffic of a step's *layers* change under each plan? Answer 1 for no change.

# %% tags=["exercise"]
factors = {"data": ..., "FSDP": ..., "tensor": ...}

sl.exercise("13-smaller-microbatches").check(factors)

# %% [markdown]
# ### Exercise 13.3: A loss over a split vocabulary
#
# Real vocabularies are large, so people split `unembed`, and with it the scores, over `tp`. On a mesh with `dp` = 2 and
# `tp` = 2, `scores` is `float32[8@dp,256@tp]` and `labels` is `int32[8@dp]`. Return each example's cross-entropy,
# `logsumexp(scores[i]) - scores[i, labels[i]]`, as a `float32[8@dp]`. The scores are around 100.
#
# Gathering the scores would send 2 KiB. Your budget is 64 bytes.


# %% tags=["exercise"]
def cross_entropy(scores, labels):
    return ...


sl.exercise("13-split-vocabulary").check(cross_entropy)

# %% [markdown]
# ### Exercise 13.4: Shard the optimizer for free
#
# Between data parallelism and FSDP lies a bargain: keep the weights replicated, but split the optimizer's state. On a
# mesh with `dp` = 4, `w` is a replicated `float32[16,8]`, and its `momentum` is `float32[16@dp,8]`. `terms` is
# `float32[4@dp,16,8]`, and holds each device's term of the gradient. Compute
#
# ```python
# momentum = 0.5 * momentum + terms.sum(axis=0)
# w = w - 0.25 * momentum
# ```
#
# and return `(w, momentum)`, each with the type that it had. Send no more than the gradient's all-reduce would have
# sent alone: 768 bytes. The CPU compiler never chooses a reduce-scatter by itself, so if you want one, call it.


# %% tags=["exercise"]
def update(w, momentum, terms):
    return ...


sl.exercise("13-shard-the-optimizer").check(update)

# %%
sl.tally("13")

# %% [markdown]
# ## Recap
#
# - One model serves every plan. A plan is the sizes of the mesh's axes, and the specs of the stored weights.
# - Every plan must give the losses of the one-device run.
# - With Adam, a stored parameter takes 12 bytes, and its gradient 4 more. FSDP and tensor parallelism divide that, and
#   data parallelism does not.
# - Over `dp` go weights: once a step, or under FSDP three times a microbatch. Over `tp` go activations, in every layer.
# - Gather FSDP's weights inside the checkpointed layer.
# - Shapes, an `AbstractMesh` and `target=` are enough to learn whether a step fits, and what bounds it.
#
# In JAX's documentation: [gradient checkpointing](https://docs.jax.dev/en/latest/gradient-checkpointing.html) and
# [buffer donation](https://docs.jax.dev/en/latest/buffer_donation.html).
#
# Sixty-four chips are attached to sixteen machines. [Lesson 14](14_many_hosts.ipynb) shows what that changes.
