# %% [markdown]
# # 7. Gradients: the collectives that you did not write
#
# **My model calls no all-reduce, yet my training step runs one. And since I ported it, the gradient has been exactly
# four times too large. What is `jax.grad` doing?**
#
# Afterwards you will be able to read a sharded function and list the collectives that its gradient will run. You will
# also be able to spot, explain and cure the mistakes that multiply a gradient by the number of devices, with no error.
#
# *About 60 minutes. Builds on [lesson 4](04_shard_map.ipynb) and [lesson 6](06_explicit_sharding.ipynb).*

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
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

mesh = jax.make_mesh((4,), ("x",))


def put(values, spec):
    return jax.device_put(np.asarray(values, np.float32), NamedSharding(mesh, spec))


# %% [markdown]
# ## Why a replicated weight's gradient needs a sum
#
# Take the smallest model there is. It has one weight, `w`, and each of four devices has one example. The loss is the
# mean of `w * example`:
#
# `loss = (4 w + 8 w + 12 w + 16 w) / 4`
#
# First suppose that each device had a weight of its own, four separate numbers that happen to be equal.
#
# **Predict.** What is the gradient for each of the four? Does computing it take any traffic?

# %%
examples = put([4, 8, 12, 16], P("x"))
four_weights = put([1, 1, 1, 1], P("x"))


def loss(w, examples):
    return jnp.mean(w * examples)


with jax.set_mesh(mesh):
    separate = sl.inspect(jax.grad(loss), four_weights, examples)
assert not separate.collectives and separate.run().tolist() == [1, 2, 3, 4]
sl.show(examples=examples, gradient=separate.run())

# %% [markdown]
# Each weight touches one example, so its gradient is that example over 4, and its device can work that out alone. (The
# loss itself would need a sum across devices, but `jax.grad` does not return it, so the compiler drops that.)
#
# Now make it **one** weight, replicated. The devices hold the very same numbers as before.
#
# **Predict.** What is the gradient now, and what is sent?

# %%
w = put(1, P())

with jax.set_mesh(mesh):
    shared = sl.inspect(jax.grad(loss), w, examples)
assert [(c.kind, c.backward) for c in shared.collectives] == [("all-reduce", True)] and shared.run() == 10
print("gradient:", shared.run())
shared

# %% [markdown]
# Nudge the one weight and all four copies move, so all four effects add up: 1 + 2 + 3 + 4 = 10. Those terms are on four
# devices, and adding them is an all-reduce.
#
# This is just the chain rule: a value used in several places gets the sum of the gradients from each. **To replicate a
# value is to use it in several places.** It costs nothing in the **forward pass**, which computes the loss. The bill
# comes in the **backward pass**, which computes the gradient.
#
# ## Running a collective backwards
#
# The backward pass visits the operations in reverse order. For each value it computes a **cotangent**: the gradient of
# the loss with respect to that value. A cotangent has the same shape as its value. On Explicit axes, and inside
# `shard_map`, it is also sharded, replicated or varying just as its value is. (Lesson 8 adds two more types, which
# swap.)
#
# The collectives of lesson 2 only move, copy and add numbers. Such an operation is linear, a multiplication by some
# matrix, and its backward step multiplies by that matrix's transpose. So we call that step the **transpose** of the
# operation. You need no matrices to find it. Reverse every arrow:
#
# | Forward | Backward |
# |---|---|
# | move a number from A to B | move the cotangent from B to A |
# | **copy** a number to many places | **add** their cotangents |
# | **add** many numbers | **copy** the cotangent to each |
#
# `jax.vjp(f, v)` lets us run a backward step by itself. It returns `f(v)`, and a function that takes a cotangent of the
# output to the cotangent of the input. This helper gives a report on each direction.


# %%
def both_ways(body, v, cotangent):
    f = jax.shard_map(body, in_specs=v.sharding.spec, out_specs=cotangent.sharding.spec)

    def backward(v, cotangent):
        _, transposed = jax.vjp(f, v)
        return transposed(cotangent)[0]

    with jax.set_mesh(mesh):
        return sl.inspect(f, v), sl.inspect(backward, v, cotangent)


v = put([1, 2, 3, 4], P("x"))
tens = put([10, 20, 30, 40], P("x"))

# %% [markdown]
# ### A move goes back the way it came
#
# **Predict.** `shift` passes each number to the next device round the ring. The output's cotangent is
# `[10, 20, 30, 40]`. What is the cotangent of the number that started on device 0?


# %%
def shift(block):
    return jax.lax.ppermute(block, "x", [(0, 1), (1, 2), (2, 3), (3, 0)])


shifted, unshifted = both_ways(shift, v, tens)
assert unshifted.run().tolist() == [20, 30, 40, 10]
print("forward:", v, "->", shifted.run())
sl.show(output_cotangent=tens, v_cotangent=unshifted.run())

# %% [markdown]
# It is 20. That number was used on device 1, so device 1 knows its gradient, and sends it back. The transpose of a
# `ppermute` is a `ppermute` with each pair reversed. An `all_to_all` only moves numbers too, so its transpose is the
# `all_to_all` that undoes it, with `split_axis` and `concat_axis` swapped.
#
# ### A gather comes back as a reduce-scatter
#
# After an `all_gather`, each device has a copy of every number, and may use it in its own way. So each has its own
# cotangent for the whole array: one row of `rows`, below.
#
# **Predict.** The first number of `v` was copied to all four devices. What is its cotangent, and which device needs it?


# %%
def gather(block):
    return jax.lax.all_gather(block, "x", tiled=True)[None]


rows = put([[1, 0, 0, 5], [1, 2, 0, 5], [1, 2, 3, 5], [1, 2, 6, 5]], P("x", None))
gathered, scattered = both_ways(gather, v, rows)
assert scattered.run().tolist() == [4, 6, 9, 20]
print("forward:", v, "->", np.asarray(gathered.run())[0], "on every device")
sl.show(output_cotangent=rows, v_cotangent=scattered.run())

# %% [markdown]
# It is the sum of the first column, 4, and only device 0 needs it. Add across devices, and give each one a piece: that
# is a reduce-scatter. It works the other way round as well. The transpose of a reduce-scatter is an all-gather.
#
# ### A sum comes back for free
#
# **Predict.** `psum` adds the four numbers into one invariant total. Say that its cotangent is 7. What does each device
# get back, and what must be sent?


# %%
def add_up(block):
    return jax.lax.psum(block, "x")


seven = put([7], P())
added, copied = both_ways(add_up, v, seven)
assert copied.run().tolist() == [7, 7, 7, 7] and not copied.collectives
print("forward:", v, "->", added.run())
sl.show(output_cotangent=seven, v_cotangent=copied.run())

# %% [markdown]
# Each gets 7, and **nothing** is sent. The total was invariant, so its cotangent is too, and every device has it
# already. All that is left to do is to call it varying, and that is `pcast`.
#
# So the transpose of `psum` is `pcast`. Reversing the arrows twice changes nothing, so
# **the transpose of `pcast` is `psum`**. That is the rule of the first section again. In lesson 4, JAX inserted a free
# `pcast` wherever an invariant value met a varying one. Each of those that lies on the path of a gradient becomes an
# all-reduce.
#
# ### The whole table
#
# **Predict.** Fill in the backward column before you run the cell. The last row is a `psum` whose result is then
# multiplied by a varying value.

# %%
square, whole = put(np.ones((4, 4)), P("x", None)), put(np.ones((1, 4)), P())
cases = {  # For each: a body, an argument, and a cotangent for the output.
    "ppermute": (shift, v, v),
    "all_to_all": (lambda b: jax.lax.all_to_all(b, "x", 1, 1, tiled=True), square, square),
    "all_gather": (gather, v, square),
    "psum_scatter": (lambda b: jax.lax.psum_scatter(b[0], "x", tiled=True), square, v),
    "psum": (add_up, square, whole),
    "pcast": (lambda b: jax.lax.pcast(b, "x", to="varying"), whole, square),
    "psum * varying": (lambda b: add_up(b) * jax.lax.axis_index("x"), square, square),
}

print(f"{'':16}{'forward':20}backward")
for name, case in cases.items():
    forward, backward = (", ".join(c.kind for c in report.collectives) or "nothing" for report in both_ways(*case))
    print(f"{name:16}{forward:20}{backward}")

# %% [markdown]
# (These are the CPU compiler's choices. A TPU's may swap a collective this small for another.)
#
# The last row is a `psum` followed by a hidden `pcast`. Reversed, that is a `psum` followed by a `pcast` again. People
# often say that "the transpose of an all-reduce is an all-reduce", and this is the case in which it is true.
#
# `pmax` and `pmin` are not in the table. They are not linear, and JAX has no derivative for them. Where the gradient
# should not flow through one, as with the shift that keeps a softmax stable, wrap its argument in
# `jax.lax.stop_gradient`.
#
# ## Reading off a whole step
#
# You can now predict a step's traffic from its forward pass:
#
# 1. List the collectives, and also each place where an invariant value meets a varying one.
# 2. Keep those that lie between the loss and something that you differentiate with respect to.
# 3. Reverse the list, and transpose each. That is the backward pass.
#
# The forward collectives run as well, except any whose result is neither returned nor needed by the backward pass.
#
# Here is an FSDP layer, case 2 of lesson 4. The batch and the weights are both split by rows.
#
# **Predict.** `jax.value_and_grad` returns the loss and the gradient of the weights. Which three collectives run?

# %%
batch = put(np.ones((8, 16)), P("x", None))
weight_rows = put(np.ones((16, 16)), P("x", None))


def fsdp_step(gather_to):
    @jax.shard_map(in_specs=P("x", None), out_specs=P())
    def fsdp_loss(weights, batch):
        weights = jax.lax.all_gather(weights, "x", tiled=True, to=gather_to)
        return jax.lax.pmean(jnp.mean((batch @ weights) ** 2), "x")

    with jax.set_mesh(mesh):
        return sl.inspect(jax.value_and_grad(fsdp_loss), weight_rows, batch)


fsdp = fsdp_step("varying")  # The default.
if jax.default_backend() == "cpu":  # The TPU compiler turns a reduce-scatter this small into an all-reduce.
    assert [(c.kind, c.sent_bytes) for c in fsdp.collectives if c.backward] == [("reduce-scatter", 768)]
sl.show(fsdp)

# %% [markdown]
# Forward, an all-gather of the weights and a tiny all-reduce of the loss. Backward, that all-reduce is free, and the
# all-gather becomes a reduce-scatter, of 768 bytes. Each device ends up with the gradient of just the rows that it
# stores.
#
# Lesson 4 left a puzzle: why does `all_gather` give a **varying** result, when every device has the same numbers?
#
# **Predict.** Gather to an invariant result instead. The weights then meet the varying batch. What does that add?

# %%
invariant = fsdp_step("invarying")
np.testing.assert_allclose(invariant.run()[1], fsdp.run()[1])
if jax.default_backend() == "cpu":
    assert invariant.sent_bytes - fsdp.sent_bytes == 768
sl.compare(varying=fsdp, invarying=invariant)

# %% [markdown]
# It adds a `pcast`, whose transpose is an all-reduce of the whole gradient. Each device then keeps only its own rows.
# The result is the same, for 768 bytes more. The varying type lets JAX add and split in one step.
#
# ### The same rule without `shard_map`
#
# Under `jit` you call no collectives, but the reasoning holds: **a gradient needs a sum over every mesh axis along
# which its value is replicated while the work that uses it is split**. Here is a tensor-parallel pair of layers. The
# batch is replicated, and the weights are split, first by columns and then by rows.
#
# **Predict.** We take the gradient of the two weights, and then of the batch as well, as an earlier layer would need.
# Which of the three gradients needs an all-reduce?


# %%
def two_layers(first, second, batch):
    hidden = jax.nn.relu(batch @ first)
    output = jnp.matmul(hidden, second, out_sharding=P())
    return jnp.sum(output**2)


layers = put(np.ones((4, 16)), P(None, "x")), put(np.ones((16, 4)), P("x", None)), put(np.ones((8, 4)), P())
with jax.set_mesh(mesh):
    of_weights = sl.inspect(jax.grad(two_layers, argnums=(0, 1)), *layers)
    of_all = sl.inspect(jax.grad(two_layers, argnums=(0, 1, 2)), *layers)
assert [c.backward for c in of_weights.collectives] == [False]
assert [c.backward for c in of_all.collectives] == [False, True]
of_all

# %% [markdown]
# Only the batch's. The forward all-reduce adds up the partial sums of the second product, and the two weights'
# gradients need nothing more. It is data parallelism in a mirror. There the weights are replicated, and their gradient
# is summed. Here the batch is.
#
# | Strategy | Forward | Backward |
# |---|---|---|
# | data parallel | nothing | all-reduce of the weights' gradient |
# | FSDP | all-gather of the weights | reduce-scatter of the weights' gradient |
# | tensor parallel | all-reduce of the output | all-reduce of the input's gradient |
#
# (To save memory, FSDP programs often throw the gathered weights away, and gather them again in the backward pass.)
#
# ## A common mistake: `pmean` of `grad`, carried over from `pmap`
#
# Go back to the one weight, whose gradient is 10. A device's **local loss** is the loss on its own example, so the four
# local gradients are 4, 8, 12 and 16. Under `pmap` you average them, as in lesson 3.
#
# **Predict.** The two helpers below run a body on those numbers, and return every device's answer. What does the very
# same body give under `shard_map`?


# %%
def mean_of_grads(w, examples):
    return jax.lax.pmean(jax.grad(loss)(w, examples), "x")


def under_pmap(body):
    return jax.pmap(body, axis_name="x", in_axes=(None, 0))(1.0, np.asarray(examples))


def under_shard_map(body, **options):
    per_device = jax.shard_map(lambda *a: body(*a)[None], in_specs=(P(), P("x")), out_specs=P("x"), **options)
    with jax.set_mesh(mesh):
        return jax.jit(per_device)(w, examples)


was, now = under_pmap(mean_of_grads), under_shard_map(mean_of_grads)
assert was.tolist() == [10] * 4 and now.tolist() == [40] * 4
sl.show(pmap=was, shard_map=now)

# %% [markdown]
# 40: four times too large, with no error. On 256 devices it would be 256 times. The jaxpr of the gradient alone, before
# any `pmean`, shows why.

# %% tags=["nbval-ignore-output"]
with jax.set_mesh(mesh):
    just_grad = jax.shard_map(jax.grad(lambda w, example: w * example[0]), in_specs=(P(), P("x")), out_specs=P())
    jaxpr = jax.make_jaxpr(just_grad)(w, examples).pretty_print(use_color=False)
assert "pvary" in jaxpr and "psum" in jaxpr
print(jaxpr)

# %% [markdown]
# `w` is invariant and the example varies, so JAX inserted a `pcast`, which a jaxpr spells `pvary`. Its transpose is the
# `psum_invariant` at the end. **`jax.grad` has already added up the devices' gradients**: 4 + 8 + 12 + 16 = 40. Our
# `pmean` then averaged four copies of 40.
#
# There are two cures. The better one is to differentiate the loss that you really mean, the mean over devices, and let
# JAX place the sum. The other is for when you need each device's own gradient, say to clip it. Cast `w` to varying
# **before** you differentiate. It is then four separate weights, as at the start of the lesson, and the sum is yours to
# take.


# %%
def grad_of_mean(w, examples):
    return jax.grad(lambda w: jax.lax.pmean(loss(w, examples), "x"))(w)


def cast_first(w, examples):
    own_w = jax.lax.pcast(w, "x", to="varying")
    return jax.lax.pmean(jax.grad(loss)(own_w, examples), "x")


for cure in (grad_of_mean, cast_first):
    cured = under_shard_map(cure)
    assert cured.tolist() == [10] * 4
    print(f"{cure.__name__:13}", cured)

# %% [markdown]
# ## A common mistake: `grad` of a `psum` under `pmap`
#
# Having learnt to put the collective inside the loss, you take the habit back to some `pmap` code. This time the loss
# is the sum of the local losses, so its gradient should be 4 + 8 + 12 + 16 = 40.
#
# **Predict.** What does each device return?


# %%
def grad_of_sum(w, examples):
    return jax.grad(lambda w: jax.lax.psum(loss(w, examples), "x"))(w)


apart, together = under_pmap(grad_of_sum), under_shard_map(grad_of_sum)
assert apart.tolist() == [16, 32, 48, 64] and together.tolist() == [40] * 4
sl.show(pmap=apart, shard_map=together)

# %% [markdown]
# Under `pmap` each device gets four times its **local** gradient, and no two agree.
#
# `pmap` runs with `check_vma=False`, so nothing is known to be invariant, and two things follow. The total counts as
# four separate losses, one on each device, each with a cotangent of 1. The transpose of `psum` must add those up, which
# gives the factor of 4. And `w` counts as four separate weights, so there is no `pcast`, and nobody adds their
# gradients.
#
# Under `pmap`, then, keep the collective **outside** `grad`: `psum(grad(...))` or `pmean(grad(...))`. The same goes for
# a `shard_map` with its check turned off, which means that **`check_vma` changes the gradients taken in a body**. Here
# are both recipes in all three settings. The right answer is 10 on every device.

# %%
assert under_pmap(grad_of_mean).tolist() == [4, 8, 12, 16]
for recipe in (mean_of_grads, grad_of_mean):
    print(recipe.__name__)
    print("  pmap                      ", under_pmap(recipe))
    print("  shard_map, check_vma=False", under_shard_map(recipe, check_vma=False))
    print("  shard_map                 ", under_shard_map(recipe))

# %% [markdown]
# Each recipe is right exactly where the other is wrong. The rows of 4, 8, 12 and 16 are the same mistake with `pmean`:
# its division hides the factor of 4, and each device is left with its own local gradient, never averaged.
#
# ## How to be sure
#
# Do not count on the loss curve to tell you. With plain gradient descent, a gradient that is too large looks like a
# learning rate that is too high. Adam divides the gradient by its own typical size, and so hides the factor almost
# entirely, until it upsets gradient clipping or a logged norm.
#
# Two habits are enough. Where you can, call `jax.grad` **outside** the `shard_map`, on a function that returns the one
# true loss. Then it is the gradient of an ordinary function, and there is no recipe to remember. And keep a test that
# compares it with the gradient on one device, on data that differ from device to device.


# %%
@jax.shard_map(in_specs=(P(), P("x")), out_specs=P())
def sharded_loss(w, examples):
    return jax.lax.pmean(loss(w, examples), "x")


with jax.set_mesh(mesh):
    on_four = jax.jit(jax.grad(sharded_loss))(w, examples)
on_one = jax.grad(loss)(np.asarray(w), np.asarray(examples))
np.testing.assert_allclose(on_four, on_one, rtol=1e-5)
print(on_four, "on four devices, and", on_one, "on one")

# %% [markdown]
# ## Exercises
#
# Replace each `...` and run the cell. If you are stuck, `sl.exercise("07-follow-the-cotangent").hint()` gives one hint
# at a time, and `.explain()` the worked solution. All of them use `mesh`, with its four devices along `x`.
#
# ### Exercise 7.1: Follow the cotangent
# `v` is `[1, 2, 3, 4]` and `c` is `[10, 20, 30, 40]`, both sharded `P("x")`. Without running it, give
# `jax.grad(f)(v, c)` as a list. Note that these pairs do not make a ring.
#
# ```python
# @jax.shard_map(in_specs=P("x"), out_specs=P())
# def f(v, c):
#     moved = jax.lax.ppermute(v, "x", [(0, 2), (1, 3), (2, 1)])
#     return jax.lax.psum(jnp.sum(moved * c), "x")
# ```

# %% tags=["exercise"]
gradient = ...

sl.exercise("07-follow-the-cotangent").check(gradient)

# %% [markdown]
# ### Exercise 7.2: List the backward pass
# List the collectives in the **backward** pass of `f`, when we want the cotangents of both `bias` and `v`. Give a list
# of names, such as `["collective-permute", "reduce-scatter"]`.
#
# ```python
# @jax.shard_map(in_specs=(P(), P("x", None)), out_specs=P("x", None))
# def f(bias, v):
#     v = jax.lax.all_to_all(v, "x", split_axis=1, concat_axis=0, tiled=True)
#     return jax.lax.psum_scatter(v + bias, "x", tiled=True)
# ```

# %% tags=["exercise"]
backward_pass = ...

sl.exercise("07-backward-pass").check(backward_pass)

# %% [markdown]
# ### Exercise 7.3: How many times too large?
# `w` is replicated, `local(w)` is a device's local loss, and we want the gradient of the **mean** of the four local
# losses. How many times the right gradient does each of these bodies return? Answer 1 if it is right.
#
# | | Under | The body returns |
# |---|---|---|
# | a | `shard_map` | `psum(grad(local)(w), "x")` |
# | b | `shard_map` | `grad(lambda w: local(w) / 4)(w)` |
# | c | `pmap` | `pmean(grad(lambda w: psum(local(w), "x"))(w), "x")` |

# %% tags=["exercise"]
factors = {"a": ..., "b": ..., "c": ...}

sl.exercise("07-how-many-times").check(factors)

# %% [markdown]
# ### Exercise 7.4: A backward pass by hand
# The forward pass is case 3 of lesson 4, `psum_scatter(a_columns @ b_rows, "x", tiled=True)`. `a` is `(8, 16)` with
# spec `P(None, "x")`, `b` is `(16, 4)` with spec `P("x", None)`, and the result is `(8, 4)` with spec `P("x", None)`.
#
# Write its backward pass by hand, with no `grad` or `vjp`. Given the result's cotangent `d`, return the cotangents of
# `a` and `b`, each sharded like its value. On one device they would be `d @ b.T` and `a.T @ d`. A device may send 96
# bytes.


# %% tags=["exercise"]
@jax.shard_map(in_specs=(P(None, "x"), P("x", None), P("x", None)), out_specs=(P(None, "x"), P("x", None)))
def product_backward(a_columns, b_rows, d_rows):
    return ...


sl.exercise("07-by-hand").check(product_backward)

# %% [markdown]
# ### Exercise 7.5: Clip each device's gradient
# `w` has shape `(8,)` and is replicated. `inputs`, `(16, 8)`, and `targets`, `(16,)`, are sharded `P("x")`. A device's
# local loss is `jnp.mean((inputs @ w - targets) ** 2)` on its own blocks.
#
# So that no device's data can dominate a step, clip each device's **own** gradient with `jnp.clip(grad, -20, 20)`, and
# return the mean of the four, replicated. The check wraps your body in
# `jax.shard_map(..., in_specs=(P(), P("x"), P("x")), out_specs=P())`. A device may send 48 bytes.


# %% tags=["exercise"]
def clipped_gradient(w, inputs, targets):
    return ...


sl.exercise("07-clip").check(clipped_gradient)

# %% [markdown]
# ### Exercise 7.6: The same gradient, a quarter of the bytes
# This small recurrent network applies the same replicated weights four times, in a loop.


# %%
@jax.shard_map(in_specs=(P(), P("x")), out_specs=P())
def chatty_loss(weights, state):
    state, _ = jax.lax.scan(lambda state, _: (jnp.tanh(state @ weights), None), state, length=4)
    return jax.lax.pmean(jnp.mean(state**2), "x")


with jax.set_mesh(mesh):
    chatty = sl.inspect(jax.grad(chatty_loss), put(np.ones((4, 4)), P()), put(np.ones((32, 4)), P("x")))
if jax.default_backend() == "cpu":
    assert chatty.sent_bytes == 384
chatty

# %% [markdown]
# Its gradient sends 384 bytes. (The TPU compiler finds the saving by itself in a loop this simple. The CPU's does not,
# and your version will not depend on either.)
#
# Write `quiet_loss`, which computes the same loss, and whose gradient sends at most 96 bytes. The check runs
# `jax.grad(quiet_loss)` on weights of shape `(4, 4)` and a state of shape `(32, 4)`. Keep the `scan`.


# %% tags=["exercise"]
@jax.shard_map(in_specs=(P(), P("x")), out_specs=P())
def quiet_loss(weights, state):
    return ...


sl.exercise("07-out-of-the-loop").check(quiet_loss)

# %%
sl.tally("07")

# %% [markdown]
# ## Recap
#
# - The backward pass transposes each operation: a move is reversed, a copy becomes a sum, and a sum becomes a copy.
# - `all_gather` and `psum_scatter` are each other's transposes. So are `psum` and `pcast`.
# - A replicated value that meets split work costs nothing forward, and an all-reduce backward.
# - Inside `shard_map`, `grad` has already summed over devices, so differentiate the `pmean` of the loss. Under `pmap`,
#   or with `check_vma=False`, it has not, so take the `pmean` of the gradient.
# - Test a sharded gradient against the one on a single device.
#
# In JAX's documentation: [varying types and their transposes](https://docs.jax.dev/en/latest/notebooks/shard_map.html),
# and [why they were designed so](https://docs.jax.dev/en/latest/jep/17111-shmap-transpose.html).
#
# Next: [lesson 8](08_reduced_unreduced.ipynb), where a sum that is not yet taken gets a type of its own, so that you
# can choose when to pay for it, outside `shard_map` too.
