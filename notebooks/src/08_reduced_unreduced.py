# %% [markdown]
# # 8. Reduced and unreduced
#
# **My training step is full of all-reduces that I never wrote. Can I decide where they happen, and how often?**
#
# You can. Every all-reduce finishes a sum, and JAX has a type for a sum that is not finished yet. Afterwards you will
# be able to hold such a sum open, in the forward pass or the backward pass, add more to it, and pay for it once. You
# will also be able to tell a sum that was saved from one that was only put off.
#
# *About 60 minutes. Builds on [lesson 6](06_explicit_sharding.ipynb) and [lesson 7](07_gradients.ipynb).*

# %%
try:
    import shardlens as sl
except ModuleNotFoundError:
    raise SystemExit("shardlens is missing: run `make lab` in the workbook, or see docs/setup.md.") from None

sl.setup(devices=4)

# %% [markdown]
# The ideas need only `pair`: two devices on one axis, `i`. The real layer, later, runs on the 2×2 `mesh`. Both have
# Explicit axes, because all that follows is about types.

# %%
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

pair = jax.make_mesh((2,), ("i",), devices=jax.devices()[:2])
mesh = jax.make_mesh((2, 2), ("dp", "tp"), devices=jax.devices()[:4])
on_cpu = jax.default_backend() == "cpu"  # Some checks below are about the CPU compiler's own choices.

# %% [markdown]
# ## Unreduced: a sum not yet taken
#
# Here is a matrix product whose contracted dimension is split. Device 0 has the first column of `a` and the first row
# of `b`. Device 1 has the second of each.

# %%
with jax.set_mesh(pair):
    a = jax.device_put(np.float32([[1, 2], [3, 4]]), P(None, "i"))
    b = jax.device_put(np.float32([[1, 2], [10, 20]]), P("i", None))

sl.show(a=a, b=b)

# %% [markdown]
# **Predict.** Each device multiplies its column by its row. What shape does it get, and which numbers? How far is
# that from `a @ b`?
#
# In lesson 6 you gave such a product an `out_sharding`, and the compiler added an all-reduce. This time we ask it to
# stop just before that, with the keyword `unreduced` of a spec.

# %%
UNREDUCED = P(unreduced={"i"})

with jax.set_mesh(pair):
    u = jnp.dot(a, b, out_sharding=UNREDUCED)

sl.show(u)

# %% [markdown]
# Each device holds a whole 2×2 matrix, and neither holds the answer. They hold **partial sums**: the top left entry of
# `a @ b` is 1 + 20 = 21. The type says so. Read `float32[2,2]{U:i}` as "a 2×2 array, **unreduced** over `i`": its value
# is *the sum of what the devices along `i` hold*.
#
# The mark stands outside the brackets because it belongs to no dimension of the array. It is a third thing that a mesh
# axis can do:
#
# | Along `i` the array is | Type | To get its value from the devices' pieces |
# |---|---|---|
# | sharded | `float32[2@i,2]` | join them |
# | replicated | `float32[2,2]` | take any one |
# | unreduced | `float32[2,2]{U:i}` | add them |
#
# `np.asarray(u)` raises, since the value is nowhere yet, but `u.addressable_data(0)` gives the first device's term. To
# take the sum, reshard to a spec without the mark.
#
# **Predict.** What does each of the two lines of `product` send?


# %%
def product(a, b):
    partial = jnp.dot(a, b, out_sharding=UNREDUCED)
    return jax.reshard(partial, P())


with jax.set_mesh(pair):
    product_report = sl.inspect(product, a, b)
    assert product(a, b).tolist() == [[21, 42], [43, 86]]
    sl.assert_traffic(sl.inspect(lambda a, b: jnp.dot(a, b, out_sharding=UNREDUCED), a, b), {})

sl.assert_traffic(product_report, {"all-reduce@i": 1})
sl.show(product_report.collectives[0])

# %% [markdown]
# The product alone sends nothing. The all-reduce is the `reshard`, a line of your own, which you are free to move.
#
# ## What you may do with a partial sum
#
# Moving it later means working on `u` in the meantime, each device on its own term. That is right only if the results
# still add up: `f(1) + f(20)` must be `f(21)`. In other words, `f` must be **linear**.
#
# **Predict.** Try each line below on the terms 1 and 20. Which ones keep the sum right?


# %%
def attempt(operations):
    """Print the type of each operation's result, or that JAX refuses it."""
    for name, operation in operations.items():
        try:
            with jax.set_mesh(pair):
                print(f"{name:16}{jax.typeof(operation())}")
        except Exception:  # The class of the error differs between versions of JAX.
            print(f"{name:16}refused")


attempt(
    {
        "u + u": lambda: u + u,
        "u.T": lambda: u.T,
        "u.sum(axis=0)": lambda: u.sum(axis=0),
        "u + 1": lambda: u + 1,
        "u * u": lambda: u * u,
        "tanh(u)": lambda: jnp.tanh(u),
        "2 * u": lambda: 2 * u,
    }
)

# %% [markdown]
# Adding two unreduced arrays, transposing and summing are linear, and the result is still unreduced. `u + 1` is not:
# each device would add its own 1, giving 23 for 22. Nor is `u * u`, since 1 + 400 is not 441, nor `tanh`. So **a sum
# must be finished before the next nonlinear operation**, and JAX refuses rather than communicate behind your back.
#
# The surprise is `2 * u`, which is linear. JAX wants the other factor to have a type that we meet next. Being linear is
# necessary but not enough, since each operation also needs a rule in JAX: `-u` works on 0.12 and not on 0.10, and a
# matrix product takes no unreduced operand on either. Addition is the one that matters: add up many partial results,
# then pay for one all-reduce. Add them with `+`: before 0.12, `jnp.stack` accepts unreduced arrays and gives wrong
# numbers, twice too large on `pair`.
#
# ## Reduced: asking for an unreduced gradient
#
# Most sums in training are in the backward pass, where there is no line of yours to give an `out_sharding`. Recall the
# case from lesson 7: the batch is split and the weights are replicated, so each device finds the gradient of its own
# rows, and these must be added.


# %%
def total(w, batch):
    return jnp.sum(batch @ w)  # Its gradient in w is the sum of the rows of batch.


with jax.set_mesh(pair):
    batch = jax.device_put(np.float32([[1, 2], [3, 4], [10, 20], [30, 40]]), P("i", None))
    w = jax.device_put(np.float32([1, 1]), P())
    gradient = jax.grad(total)(w, batch)
    sl.assert_traffic(sl.inspect(jax.grad(total), w, batch), {"all-reduce@i": 1})

sl.show(batch=batch, gradient=gradient)

# %% [markdown]
# The gradient of a replicated array is replicated, so JAX had to run that all-reduce at once. It chooses a gradient's
# type from the type of the array alone. To get a gradient of another type, then, we need *weights* of another type.
#
# That type is **reduced**, written `{R:i}`. A reduced array holds just what a replicated one does, a full copy on every
# device. The mark is a note to `jax.grad`: *leave my gradient unreduced*.
#
# **Predict.** What will each device hold of the gradient now? Which collectives will run?

# %%
REDUCED = P(reduced={"i"})

with jax.set_mesh(pair):
    r = jax.reshard(w, REDUCED)
    open_gradient = jax.grad(total)(r, batch)
    sl.assert_traffic(sl.inspect(jax.grad(total), r, batch), {})

assert [open_gradient.addressable_data(k).tolist() for k in (0, 1)] == [[4, 6], [40, 60]]
sl.show(r=r, gradient=open_gradient)

# %% [markdown]
# Each device keeps the gradient of its own rows, `[4, 6]` and `[40, 60]`, and nothing is sent. Here is the whole rule,
# asked of JAX: the type of an array, and the type of its gradient (in lesson 7's word, its cotangent).


# %%
def finished_sum(v):
    return jax.reshard(v, P()).sum()


with jax.set_mesh(pair):
    for spec in (P("i"), P(), REDUCED, UNREDUCED):
        v = jax.reshard(w, spec)
        print(f"{jax.typeof(v)!s:16} has a gradient of type  {jax.typeof(jax.jit(jax.grad(finished_sum))(v))}")

# %% [markdown]
# Sharded and replicated keep their types. **Reduced and unreduced swap**: each is the other's *dual*. This is lesson
# 7's rule once more, that a copy becomes a sum and a sum becomes a copy. If many devices use copies of one value, each
# has a term of its gradient. If many devices hold terms of one sum, each needs a copy of the sum's gradient.
#
# The backward pass of `reshard` from type A to type B is a `reshard` from B's gradient type to A's. So:
#
# | Forward | Backward |
# |---|---|
# | replicated to reduced: free | unreduced to replicated: **all-reduce** |
# | unreduced to reduced: **all-reduce** | unreduced to reduced: **all-reduce** |
# | unreduced to replicated: **all-reduce** | replicated to reduced: free |
#
# The first row is the one to remember. **The line that marks an array as reduced is where its gradient is summed.** It
# costs nothing going forward, and you choose where to put it.
#
# A reduced array is a finished value, so nonlinear functions are fine. What JAX restricts is mixing it, element by
# element, with an array whose gradient has another type.

# %%
attempt(
    {
        "tanh(r)": lambda: jnp.tanh(r),
        "2 * r": lambda: 2 * r,
        "batch @ r": lambda: batch @ r,
        "r * u.sum(0)": lambda: r * u.sum(axis=0),
        "r + w": lambda: r + w,
        "batch + r": lambda: batch + r,
    }
)

# %% [markdown]
# A matrix product takes a reduced operand, and that is its usual job. Reduced times unreduced is the scaling that was
# refused above. To double `u`, mark the 2 as reduced. For the last two, such as adding a bias, use an unmarked copy,
# `jax.reshard(r, P())`. That is free going forward, but the copy's gradient is summed at once, on every trip if it is
# in a loop.
#
# ## Every reshard, and its price
#
# Along one mesh axis a matrix can now be in five states: replicated, split by rows, split by columns, reduced or
# unreduced. That makes 25 reshards.
#
# **Predict.** Fill in the table on paper first. For each entry ask: *does each device already have what it needs?*
# Then let the compiler fill it in.

# %%
STATES = {"replicated": P(), "reduced": REDUCED, "rows": P("i"), "columns": P(None, "i"), "unreduced": UNREDUCED}


def inspect_reshard(source, to, size=4, target=None):
    matrix = jax.ShapeDtypeStruct((size, size), jnp.float32, sharding=NamedSharding(pair, STATES[source]))
    with jax.set_mesh(pair):
        return sl.inspect(lambda matrix: jax.reshard(matrix, STATES[to]), matrix, target=target)


print("from \\ to   " + "".join(f"{to:12}" for to in STATES))
for source in STATES:
    prices = ["+".join(each.kind for each in inspect_reshard(source, to).collectives) or "free" for to in STATES]
    print(f"{source:12}" + "".join(f"{price:12}" for price in prices))

# %% [markdown]
# Read it by rows.
#
# - **From replicated or reduced**, all is free. Every device has everything, and keeps what it needs.
# - **From sharded**, a full copy costs an all-gather, whether it is called replicated or reduced, and a different split
#   costs an all-to-all.
# - **From unreduced**, every way out has to take the sum.
#
# And the last column is free all the way down. How can `b`, split by rows, become a sum without a byte being sent?

# %%
with jax.set_mesh(pair):
    b_as_sum = jax.reshard(b, UNREDUCED)

sl.show(b=b, b_as_sum=b_as_sum)

# %% [markdown]
# Each device pads its shard with zeros. A replicated array becomes a sum in a like way: one device keeps it, and the
# others hold zeros. That is how to add an ordinary array to an unreduced one: reshard it to unreduced first.
#
# One entry depends on the compiler. From unreduced to sharded, each device needs only its own part of the sum, which
# is a reduce-scatter and half the bytes of an all-reduce. The table is the CPU compiler's, which all-reduces and then
# slices. Here is the TPU compiler on a 1024×1024 matrix.

# %% tags=["nbval-ignore-output"]
scatter_report = inspect_reshard("unreduced", "rows", size=1024, target="v5e:2x2")

sl.assert_traffic(scatter_report, {"reduce-scatter@i": 1})
scatter_report

# %% [markdown]
# On a mesh of several axes, read the table once for each axis. Avoid one combination: do not finish a sum over one
# axis and open a sum over another in the same `reshard`. JAX 0.12 refuses that, and 0.10 crashes the kernel.
#
# Try any pair below, this time on four devices, and watch what happens to the values on each device.

# %%
sl.widgets.reshard(source="unreduced", to="replicated")

# %% [markdown]
# ## A real layer: the gated MLP
#
# This is the feed-forward block of most language models. It widens each token from 16 numbers to 32 twice, uses one
# result to gate the other, and narrows the product back to 16. Here it is with no sharding at all, with random inputs.
# `x` has the dimensions (sequence, batch, hidden), and `dy` stands for the gradient that the layers above send back.


# %%
def reference_mlp(x, w_gate, w_up, w_down):
    return (jax.nn.silu(x @ w_gate) * (x @ w_up)) @ w_down


rng = np.random.default_rng(0)
host_x, host_dy = rng.standard_normal((2, 4, 8, 16), np.float32)
host_weights = [rng.standard_normal(shape, np.float32) / 4 for shape in [(16, 32), (16, 32), (32, 16)]]

reference_y, reference_backward = jax.vjp(reference_mlp, host_x, *host_weights)
reference_grads = reference_backward(host_dy)

# %% [markdown]
# We split it two ways at once. Over `dp` (data parallelism) goes the batch. Over `tp` (tensor parallelism) goes the
# wide dimension of 32: the columns of `w_gate` and `w_up`, and the rows of `w_down`.

# %%
TOKENS = P(None, "dp", None)

with jax.set_mesh(mesh):
    x = jax.device_put(host_x, TOKENS)
    weights = jax.device_put(host_weights, [P(None, "tp"), P(None, "tp"), P("tp", None)])

sl.show(x=x, w_gate=weights[0], w_down=weights[2])

# %% [markdown]
# To find the sums, look for copies and for split contractions.
#
# - The weights are copied along `dp`, so their gradients are sums over `dp`.
# - `x` is copied along `tp`, so its gradient is a sum over `tp`.
# - The last product contracts the dimension that is split over `tp`, so the output is a sum over `tp`.
#
# Now say each of those in the types: mark every copy as reduced, and leave the output unreduced.


# %%
def marked_mlp(x, w_gate, w_up, w_down):
    x = jax.reshard(x, P(None, "dp", None, reduced={"tp"}))
    w_gate = jax.reshard(w_gate, P(None, "tp", reduced={"dp"}))
    w_up = jax.reshard(w_up, P(None, "tp", reduced={"dp"}))
    w_down = jax.reshard(w_down, P("tp", None, reduced={"dp"}))
    wide = jax.nn.silu(x @ w_gate) * (x @ w_up)
    return jnp.dot(wide, w_down, out_sharding=P(None, "dp", None, unreduced={"tp"}))


with jax.set_mesh(mesh):
    y = jax.jit(marked_mlp)(x, *weights)
    sl.assert_traffic(sl.inspect(marked_mlp, x, *weights), {})

sl.show(y)

# %% [markdown]
# The forward pass sends nothing. The type `float32[4,8@dp,16]{U:tp}` uses both axes: join along `dp`, add along `tp`.
# The first two devices hold the same tokens, so their terms should add up to the reference. Look at one entry.

# %%
terms = [float(y.addressable_data(k)[0, 0, 0]) for k in (0, 1)]
print(f"partial sums {terms[0]:.3f} and {terms[1]:.3f}, together {sum(terms):.3f}")
print(f"unsharded    {reference_y[0, 0, 0]:.3f}")

# %% [markdown]
# ### Backward
#
# `jax.vjp` returns the output, and a function that takes the output's gradient to the inputs' gradients. The output is
# unreduced over `tp`, so by the rule its gradient `dy` must be *reduced* over `tp`.
#
# **Predict.** This step returns the output and the three weights' gradients. Which sums does it have to take, and over
# which axes? How many bytes of gradient does one device hold?


# %%
def weight_step(x, weights, dy):
    y, backward = jax.vjp(marked_mlp, x, *weights)
    return y, backward(dy)[1:]


with jax.set_mesh(mesh):
    dy = jax.device_put(host_dy, P(None, "dp", None, reduced={"tp"}))
    weight_report = sl.inspect(weight_step, x, weights, dy)

if on_cpu:
    (only,) = weight_report.collectives
    assert (only.kind, only.axes, only.operand_bytes, only.backward) == ("all-reduce", ("dp",), 3072, True)
weight_report

# %% [markdown]
# Exactly one all-reduce, of 3,072 bytes, over `dp`, in the backward pass. It is the transpose of the three lines that
# marked the weights. Each device has a 16×16 shard of each gradient, 1,024 bytes, and the compiler merged the three
# sums into one collective. In a group of two, a device sends as many bytes as it holds, so that is the traffic too.

# %%
sl.show(weight_report.collectives[0])

# %% [markdown]
# What did the compiler get from us? Here are the Shardy annotations ([lesson 5](05_jit_and_named_sharding.ipynb)) of
# the open sums. JAX has two ways to write one. Up to 0.11 it adds `unreduced={"tp"}` to the sharding. JAX 0.12 instead
# stacks the two terms along a new first dimension, split over that axis, so that finishing the sum is a plain `sum`.

# %% tags=["nbval-ignore-output"]
shardy = weight_report.stages["stablehlo"]
annotations = set(re.findall(r"sharding_constraint \S+ (<@mesh.*?> : tensor<\w+>)", shardy))
open_sums = sorted(each for each in annotations if "unreduced" in each or "tensor<2x" in each)
print(*open_sums, sep="\n")

assert any("4x8x16xf32" in each for each in open_sums) and any("16x32xf32" in each for each in open_sums)
assert not re.search(r"\breduced=", shardy)

# %% [markdown]
# The 4×8×16 one is the output, a sum over `tp`. The others are the weights' gradients, sums over `dp`. We never asked
# for those: `jax.vjp` did, as the dual of our marks. And `reduced` is nowhere. It has done its work once the backward
# pass is written, and to the compiler such an array is simply replicated.
#
# Nothing was summed over `tp`, because the output is still unreduced and we dropped the gradient of `x`. A layer in the
# middle of a model has to pass that gradient on.
#
# **Predict.** What does returning it add?


# %%
def full_step(mlp):
    def step(x, weights, dy):
        y, backward = jax.vjp(mlp, x, *weights)
        return y, backward(dy)

    return step


with jax.set_mesh(mesh):
    marked_report = sl.inspect(full_step(marked_mlp), x, weights, dy)

if on_cpu:
    sl.assert_traffic(marked_report, {"all-reduce@dp": 1, "all-reduce@tp": 1})
    assert {each.axes: each.operand_bytes for each in marked_report.collectives} == {("dp",): 3072, ("tp",): 1024}
marked_report.by_line()

# %% [markdown]
# One all-reduce over `tp`, of a device's 4×4×16 share of that gradient: 1,024 bytes. It is the transpose of the line
# that marked `x`. None of this may change the numbers, so check them all against the unsharded function.


# %%
def assert_equals_reference(report):
    y, grads = report.run()
    with jax.set_mesh(mesh):
        y = jax.reshard(y, TOKENS)
    for ours, theirs in zip([y, *grads], [reference_y, *reference_grads], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 if on_cpu else 0.2)  # Chips multiply in bfloat16.


assert_equals_reference(marked_report)
print("The output and all four gradients equal the unsharded ones.")

# %% [markdown]
# ## What did the marks save?
#
# Here is the same layer without marks. It is tempting to set it beside `marked_mlp` and claim the difference, but the
# two do not do the same job: one returns a finished output, and the other a sum that somebody still has to take. For a
# fair race, `finished_mlp` takes that sum, so that its inputs and outputs have just the types of the plain one.
#
# **Predict.** How many sums over `tp` does the plain layer need? Count the places where `x` is used.


# %%
def plain_mlp(x, w_gate, w_up, w_down):
    wide = jax.nn.silu(x @ w_gate) * (x @ w_up)
    return jnp.dot(wide, w_down, out_sharding=TOKENS)


def finished_mlp(x, *weights):
    return jax.reshard(marked_mlp(x, *weights), TOKENS)


with jax.set_mesh(mesh):
    plain_dy = jax.device_put(host_dy, TOKENS)
    plain_report = sl.inspect(full_step(plain_mlp), x, weights, plain_dy)
    finished_report = sl.inspect(full_step(finished_mlp), x, weights, plain_dy)

assert_equals_reference(plain_report)
assert_equals_reference(finished_report)
if on_cpu:
    assert [each.sent_bytes for each in (plain_report, finished_report, marked_report)] == [6144, 5120, 4096]
sl.compare(plain=plain_report, finished=finished_report, unfinished=marked_report)

# %% [markdown]
# Over `dp` the marks change nothing: each weight's gradient is summed once either way. Over `tp` the plain layer sends
# 3 KiB and the unfinished one 1 KiB, but only half of that gap is a saving.
#
# - **Put off: 1 KiB.** The output's sum. It comes back as soon as anything nonlinear needs the output.
# - **Saved: 1 KiB.** `x` is used twice, so its gradient has two parts. The plain layer all-reduces each part and then
#   adds them. The marked layer adds them while they are unreduced, and all-reduces once.
#
# Could a compiler not see that for itself? The CPU's did not. Ask the TPU's.

# %% tags=["nbval-ignore-output"]
with jax.set_mesh(mesh):
    plain_tpu = sl.inspect(full_step(plain_mlp), x, weights, plain_dy, target="v5e:2x2")
    finished_tpu = sl.inspect(full_step(finished_mlp), x, weights, plain_dy, target="v5e:2x2")

assert plain_tpu.sent_bytes == finished_tpu.sent_bytes == 5120
sl.compare(plain=plain_tpu, finished=finished_tpu)

# %% [markdown]
# It does: on this layer, for a TPU, the marks save nothing at all. What they give you is a guarantee. The sums are
# where your types put them, whether or not a compiler spots the pattern.
#
# ## The same inside `shard_map`
#
# In [lesson 4](04_shard_map.ipynb) a value in the body was *varying* along an axis, `{V:dp}`, or the same on every
# device. The two new types exist there too, and `jax.lax.pcast` gives them. A cast never sends anything.
#
# | Outside | In the body | How to get it there |
# |---|---|---|
# | reduced | `{R:tp}` | `pcast(v, "tp", to="reduced")` of a value that is the same along `tp` |
# | unreduced | `{U:tp}` | `pcast(v, "tp", to="unreduced")` of a varying value: "these are the terms of a sum" |
#
# Both also pass through `in_specs` and `out_specs` unchanged, and `psum` finishes an unreduced value.
#
# **Predict.** This body holds no collective. What will its backward pass send?


# %%
@jax.shard_map(out_specs=P(None, "dp", None, unreduced={"tp"}))
def manual_mlp(x, w_gate, w_up, w_down):
    x = jax.lax.pcast(x, "tp", to="reduced")
    w_gate, w_up, w_down = jax.lax.pcast((w_gate, w_up, w_down), "dp", to="reduced")
    term = (jax.nn.silu(x @ w_gate) * (x @ w_up)) @ w_down
    return jax.lax.pcast(term, "tp", to="unreduced")


with jax.set_mesh(mesh):
    manual_report = sl.inspect(full_step(manual_mlp), x, weights, dy)

assert_equals_reference(manual_report)
assert manual_report.sent_bytes == marked_report.sent_bytes
sl.compare(reshard=marked_report, shard_map=manual_report)

# %% [markdown]
# Just the same: each cast to reduced transposes to a `psum`. There is one difference. In the body JAX takes your word
# that the devices' values are terms of a sum. Add a bias to `term` on every device, and it is counted twice with no
# error.
#
# ## Microbatches: one all-reduce a step
#
# Now the case that these types are made for. When a batch is too large for memory, a step cuts it into
# **microbatches**, loops over them, and adds up their gradients. The model is a loop as well, over its layers. Here are
# 8 microbatches, each split over `pair`, and 3 layers, each with a replicated 16×16 weight of 1 KiB.


# %%
def loss(layers, microbatch):
    out, _ = jax.lax.scan(lambda hidden, w: (jnp.tanh(hidden @ w), None), microbatch, layers)
    return jnp.sum(out**2)


with jax.set_mesh(pair):
    layers = jax.device_put(np.random.default_rng(1).standard_normal((3, 16, 16), np.float32) / 4, P())
    microbatches = jax.device_put(np.random.default_rng(2).standard_normal((8, 4, 16), np.float32), P(None, "i"))

# %% [markdown]
# **Predict.** How many all-reduces run in one call of `accumulate`?


# %%
def accumulate(layers, microbatches):
    def add_one(so_far, microbatch):
        return so_far + jax.grad(loss)(layers, microbatch), None

    return jax.lax.scan(add_one, jnp.zeros(layers.shape), microbatches)[0]


with jax.set_mesh(pair):
    replicated_report = sl.inspect(accumulate, layers, microbatches)

assert [(each.kind, each.count, each.sent_bytes) for each in replicated_report.collectives] == [
    ("all-reduce", 24, 1024)
]
replicated_report.timeline()

# %% [markdown]
# Twenty-four: one for each layer of each microbatch. Every gradient is summed across devices, only to be added to the
# others. We could as well add first, and sum across devices last. That takes three changes: mark the weights before the
# loop, start from unreduced zeros, and finish the sum after the loop.


# %%
def accumulate_unreduced(layers, microbatches):
    layers = jax.reshard(layers, REDUCED)

    def add_one(so_far, microbatch):
        return so_far + jax.grad(loss)(layers, microbatch), None

    partial, _ = jax.lax.scan(add_one, jnp.zeros(layers.shape, out_sharding=UNREDUCED), microbatches)
    return jax.reshard(partial, P())


with jax.set_mesh(pair):
    once_report = sl.inspect(accumulate_unreduced, layers, microbatches)

np.testing.assert_allclose(once_report.run(), replicated_report.run(), atol=1e-4 if on_cpu else 0.1)
sl.assert_traffic(once_report, {"all-reduce@i": 1}, max_bytes=3 * 1024)
once_report.timeline()

# %% [markdown]
# One all-reduce, outside both loops: 3 KiB in place of 24 (each picture has its own scale), for the same gradient with
# the same sharding. It is no longer even part of the backward pass, but a line that we wrote after it. `loss` did not
# change at all, since the mark travels with the weights. (Return each microbatch's loss as well, and an all-reduce of
# that one number appears in the loop.)
#
# **Predict.** The TPU compiler found the MLP's saving by itself. Will it find this one?

# %% tags=["nbval-ignore-output"]
with jax.set_mesh(pair):
    replicated_tpu = sl.inspect(accumulate, layers, microbatches, target="v5e:2x2")
    once_tpu = sl.inspect(accumulate_unreduced, layers, microbatches, target="v5e:2x2")
    one_layer_tpu = sl.inspect(accumulate, layers[:1], microbatches, target="v5e:2x2")

assert [each.collectives[0].count for each in (replicated_tpu, once_tpu, one_layer_tpu)] == [24, 1, 1]
sl.compare(replicated=replicated_tpu, unreduced=once_tpu, one_layer=one_layer_tpu)

# %% [markdown]
# No. With a single layer, in the last column, it does lift the all-reduce out of the loop. With a loop over layers
# inside, as real models have, it does not. Here the types make a true saving on both compilers, and it grows with the
# number of microbatches.
#
# ## A common mistake: marking inside the loss
#
# `marked_mlp` marked its own weights, so it is natural to do the same here, in the function that is differentiated.
#
# **Predict.** The weights are reduced when they are used. How many all-reduces run now?


# %%
def marking_loss(layers, microbatch):
    return loss(jax.reshard(layers, REDUCED), microbatch)


def accumulate_marking(layers, microbatches):
    def add_one(so_far, microbatch):
        return so_far + jax.grad(marking_loss)(layers, microbatch), None

    return jax.lax.scan(add_one, jnp.zeros(layers.shape), microbatches)[0]


with jax.set_mesh(pair):
    marking_report = sl.inspect(accumulate_marking, layers, microbatches)

if on_cpu:
    assert [(each.count, each.sent_bytes) for each in marking_report.collectives] == [(8, 3 * 1024)]
marking_report.timeline()

# %% [markdown]
# No error, and on the CPU all 24 KiB are back, in eight all-reduces. The line that marks an array is where its gradient
# is summed, and that line is outside the loop over layers but inside the loop over microbatches. `jax.grad` was handed
# replicated weights, so it owes a replicated gradient. The cure is to mark them *outside* `jax.grad`. To be sure, look
# at `jax.typeof` of the gradient: it must end in `{U:i}`.
#
# Do that but start from ordinary zeros, and you get the loud version of the mistake.

# %%
with jax.set_mesh(pair):
    try:
        jnp.zeros(2) + open_gradient
    except Exception as error:
        print(f"{type(error).__name__}: {error}")

# %% [markdown]
# Do not take the message's advice here: reducing the gradient would put the all-reduce back in the loop. Make the
# *other* operand unreduced, which is free.
#
# ## Exercises
#
# Stuck? `sl.exercise(id).hint()` gives one hint at a time, and `sl.exercise(id).explain()` the worked solution. Each
# check sets the mesh that its task names, and jits your function. Budgets are the bytes that one device sends in a
# call.
#
# ### Exercise 8.1: Terms of a sum
#
# On `pair`, `m = [[1, 2], [3, 4]]` has the spec `P(None, "i")`. The vectors `v = [10, 100]` and `c = [5, 7]` both have
# `P("i")`. Without running it, say what each device holds of
#
# ```python
# jnp.dot(m, v, out_sharding=UNREDUCED) + jax.reshard(c, UNREDUCED)
# ```

# %% tags=["exercise"]
held = [
    [..., ...],  # device 0
    [..., ...],  # device 1
]

sl.exercise("08-terms-of-a-sum").check(held)

# %% [markdown]
# ### Exercise 8.2: The type of a gradient
#
# A loss on `mesh` depends on three arrays, of the types below. Give the type of each one's gradient, as a string in the
# same notation.

# %% tags=["exercise"]
gradient_types = [
    ...,  # of float32[8,4@tp]{R:dp}
    ...,  # of float32[8@dp,4]
    ...,  # of float32[8@dp,4]{U:tp}
]

sl.exercise("08-gradient-types").check(gradient_types)

# %% [markdown]
# ### Exercise 8.3: Price a reshard
#
# On `mesh`, an array of type `float32[8@dp,8]{U:tp}` is resharded to `float32[8,8]{R:tp}`. List the collectives, each
# with its axis, in the form `["all-to-all@dp"]`.

# %% tags=["exercise"]
reshard_price = ...

sl.exercise("08-price-a-reshard").check(reshard_price)

# %% [markdown]
# ### Exercise 8.4: Four products, a quarter of the bytes
#
# On `pair`, `lefts` is a list of four arrays of type `float32[8,32@i]`, and `rights` of four `float32[32@i,8]`. Return
# `relu(lefts[0] @ rights[0] + ... + lefts[3] @ rights[3])`, replicated. Finishing each product sends 1 KiB in all on
# the CPU. Your budget is 256 bytes.


# %% tags=["exercise"]
def four_products(lefts, rights):
    return ...


sl.exercise("08-four-products").check(four_products)

# %% [markdown]
# ### Exercise 8.5: A bias, counted once
#
# On `mesh`, `x` is `float32[8@dp,16@tp]`, `w` is `float32[16@tp,4]`, and `bias` is a replicated `float32[4]`. With
# `shard_map`, return `x @ w + bias` as a `float32[8@dp,4]{U:tp}`. Send nothing.


# %% tags=["exercise"]
@jax.shard_map(out_specs=P("dp", None, unreduced={"tp"}))
def biased(x, w, bias):
    return ...


sl.exercise("08-bias-once").check(biased)

# %% [markdown]
# ### Exercise 8.6: Three branches, one backward sum
#
# On `mesh`, `x` is `float32[8@dp,16]`. The weights `wq`, `wk` and `wv` are `float32[16,32@tp]`, and `wo` is
# `float32[32@tp,16]`. Return `x + ((x @ wq) * (x @ wk) + x @ wv) @ wo` as a `float32[8@dp,16]`.
#
# The check runs your block forward, and backward for the gradient of `x` only. Written plainly, that sends 1 KiB on the
# CPU. Your budget is 512 bytes.


# %% tags=["exercise"]
def block(x, wq, wk, wv, wo):
    return ...


sl.exercise("08-three-branches").check(block)

# %% [markdown]
# ### Exercise 8.7: A whole step, one sum
#
# On `mesh`, `params` is a dict of two weights: `"up"` is `float32[8,16@tp]` and `"down"` is `float32[16@tp,8]`.
# `microbatches` is `float32[4,8@dp,8]`. Loop over its first dimension with `jax.lax.scan`, and return the *mean* of the
# four gradients of `model_loss`, with the types of `params`.
#
# Each weight's gradient may be summed over `dp` only once, which is 512 bytes for both. The model's own sum over `tp`
# adds 128 bytes for each microbatch, so your budget is 1 KiB, in all-reduces only.


# %% tags=["exercise"]
def model_loss(params, microbatch):
    out = jnp.dot(jax.nn.relu(microbatch @ params["up"]), params["down"], out_sharding=P("dp", None))
    return jnp.sum(out**2)


def mean_gradient(params, microbatches):
    return ...


sl.exercise("08-one-sum-a-step").check(mean_gradient)

# %%
sl.tally("08")

# %% [markdown]
# ## Recap
#
# - **Unreduced**, `{U:i}`: the value is the sum of what the devices hold. It is free to make, allows only linear
#   operations, and costs an all-reduce or a reduce-scatter to finish.
# - **Reduced**, `{R:i}`: a replicated array whose gradient is unreduced. Under `grad` the two swap.
# - The line that marks an array as reduced is where its gradient is summed. Put it before every use, and outside both
#   the loop and `jax.grad` to sum once a step.
# - A sum that is put off is not saved. Compare programs at equal output shardings, and with the compiler that you will
#   use.
#
# In JAX's documentation: [Distributed arrays and automatic
# parallelization](https://docs.jax.dev/en/latest/parallel.html) and [Autodiff and
# sharding](https://docs.jax.dev/en/latest/new_docs/301/sharding-ad.html).
#
# That completes the core course. Next, [lesson 9](09_mlir_without_jax.ipynb) takes JAX away and talks to the compiler
# directly.
