"""The exercises of lesson 6: explicit sharding."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jax.sharding import auto_axes

from shardlens.course import Custom, Input, Mistake, Prediction, Program, Wrong, make_mesh
from shardlens.course.checks.inputs import normal
from shardlens.course.checks.kinds.broken_program import BrokenProgram
from shardlens.runtime.compat.stages import auto_axes_are_jaxs_own

SQUARE = {"dp": 2, "tp": 2}


def traced_types(function, *inputs):
    """The types of a function's results on the lesson's mesh. Nothing is run."""
    mesh = make_mesh(SQUARE, "explicit")
    with jax.set_mesh(mesh):
        return [str(aval) for aval in jax.make_jaxpr(function)(*(each.abstract(mesh) for each in inputs)).out_avals]


def worked_types():
    """`a @ b` takes its rows from `a` and its columns from `b`, so it is `float32[8@dp,6@tp]`. Transposing carries each
    axis along with its dimension. The mean removes the rows, and `dp` with them. Broadcasting keeps the split of each
    dimension. Cutting `6@tp` into 2×3 leaves the split on the leading part, as each device's 3 columns are one row of
    it.
    """
    types = [
        "float32[6@tp,8@dp]",
        "float32[6@tp]",
        "float32[8@dp,4,6@tp]",
        "float32[8@dp,2@tp,3]",
    ]
    return types


def true_types():
    return traced_types(
        lambda a, b: [(a @ b).T, (a @ b).mean(axis=0), a[:, :, None] * b, (a @ b).reshape(8, 2, 3)],
        Input((8, 4), P("dp", None)),
        Input((4, 6), P(None, "tp")),
    )


TYPES = Prediction(
    "06-work-out-types",
    "Work out the types",
    worked=worked_types,
    hints=(
        "Work out the shape first. Then ask which dimension of an operand each dimension came from.",
        "`a @ b` is `float32[8@dp,6@tp]`. For the reshape, where in the 2×3 do a device's 3 columns go?",
    ),
    wrong=(
        Wrong(
            ["float32[3@tp,4@dp]", "float32[3@tp]", "float32[4@dp,4,3@tp]", "float32[4@dp,1@tp,3]"],
            "A type gives the sizes of the whole array, not of a shard.",
        ),
        Wrong(
            ["float32[6@tp,8@dp]", "float32[6@tp]", "float32[8@dp,4,6@tp]", "float32[8@dp,2,3@tp]"],
            "Two devices cannot share 3 entries. A device's columns are neighbours.",
        ),
    ),
    mesh=SQUARE,
    mode="explicit",
    truth=true_types,
    nudge="Each dimension of a result is split like the dimension that it came from. Entries count from 0.",
)


def worked_refused():
    """B matches rows that are split over `dp` with rows that are split over `tp`. C would be `float32[8@dp,8@dp]`,
    which uses an axis twice. D contracts a dimension that is split in both operands, so it needs an `out_sharding`. A
    is fine, since each dimension is split in one operand only. So is E, though it costs an all-reduce.
    """
    refused = ["B", "C", "D"]
    return refused


# Each expression, and the rule that a learner who misjudges it has missed. No rule names its letter.
EXPRESSIONS = {
    "A": (lambda p, q: p + q, "A dimension that is split can be matched with one that is whole."),
    "B": (
        lambda p, q: p + q.T,
        "Two dimensions that are matched up cannot be split over different axes. A transpose moves the split too.",
    ),
    "C": (
        lambda p, q: p @ p.T,
        "A result cannot use one mesh axis for two of its dimensions. Write out the type of each matmul.",
    ),
    "D": (
        lambda p, q: p.T @ p,
        "Where a contracted dimension is split in both operands, there is no rule, and JAX wants an `out_sharding`.",
    ),
    "E": (
        lambda p, q: q.max(axis=1),
        "A reduction along a split dimension has to communicate, but the type of its result is not in doubt.",
    ),
}


def is_refused(expression):
    try:
        traced_types(expression, Input((8, 8), P("dp", None)), Input((8, 8), P(None, "tp")))
    except Exception as error:
        if type(error).__name__ != "ShardingTypeError":  # JAX does not export the class.
            raise
        return True
    return False


def judge_refused(answer):
    items = re.findall(r"\w", answer) if isinstance(answer, str) else answer
    is_list = isinstance(items, list | tuple | set | frozenset)
    if not is_list or not (listed := {str(item).strip().upper() for item in items}) <= EXPRESSIONS.keys():
        raise Mistake('The answer should be a list of letters from "A" to "E".')
    for letter, (expression, rule) in EXPRESSIONS.items():
        if is_refused(expression) != (letter in listed):
            slip = "You list one that JAX accepts." if letter in listed else "You leave out one that JAX refuses."
            raise Mistake(f"{slip}\n{rule}")
    return "Those are the ones that JAX refuses."


REFUSED = Custom(
    "06-which-raise",
    "Which ones raise?",
    worked=worked_refused,
    hints=(
        "Write down the type of each operand, transposes included, and then try to write the result's.",
        "Look for matched dimensions that are split differently, an axis used twice, and a split contraction.",
    ),
    wrong=(
        Wrong(["C", "D"], "split over different axes"),
        Wrong(["B", "D"], "two of its dimensions"),
        Wrong(["B", "C"], "split in both operands"),
        Wrong(["B", "C", "D", "E"], "not in doubt"),
        Wrong(["A", "B", "C", "D", "E"], "one that is whole"),
    ),
    mesh=SQUARE,
    mode="explicit",
    judge=judge_refused,
)


def require_explicit_axes(flow):
    """An answer that hands its work to another style never meets the question that the exercise is about.

    Only matmuls and sorts are looked at. JAX itself runs an `einsum` of three arrays under `auto_axes`.
    """
    for operation in (each for each in flow.work if each.name in ("dot_general", "sort")):
        mesh = operation.equation.outvars[0].aval.sharding.mesh
        # The outermost call on Auto axes, since what is inside it may have been traced for an earlier caller.
        calls = [each.equation for each in (*operation.inside, operation)]
        auto = [call for call in calls if any(result.aval.sharding.mesh.auto_axes for result in call.outvars)]
        by_hand = bool(auto) and not auto_axes_are_jaxs_own(auto[0])
        if by_hand or mesh.manual_axes:
            style = "`auto_axes`" if by_hand else "`shard_map`"
            raise Mistake(
                f"The result is right, but it is computed under {style}. Stay on Explicit axes, and say where the "
                "values go with `out_sharding` or `jax.reshard`."
            )


def left_to_the_compiler(function, spec):
    return lambda *arrays: auto_axes(function, out_sharding=spec)(*arrays)


def worked_residual():
    """The first matmul needs no help: it is `float32[8@dp,32@tp]`. The second contracts `32@tp` in both operands, so
    JAX asks, and we answer with the type that the task wants. Adding `x` is then free, since each device slices its
    copy.
    """

    def residual_block(x, w1, w2):
        return x + jnp.dot(jax.nn.relu(x @ w1), w2, out_sharding=P("dp", "tp"))

    return residual_block


RESIDUAL = Program(
    "06-residual-block",
    "Answer the question",
    worked=worked_residual,
    hints=(
        "Write it as for one device, and read the error. Which of the two matmuls is it about?",
        "Spell that matmul as `jnp.dot(..., out_sharding=...)`.",
    ),
    wrong=(
        Wrong(lambda x, w1, w2: x + jax.nn.relu(x @ w1) @ w2, "ambiguous"),
        Wrong(lambda x, w1, w2: x + jnp.dot(jax.nn.relu(x @ w1), w2, out_sharding=P("dp")), "wrong sharding"),
        Wrong(lambda x, w1, w2: x + jax.nn.relu(x @ jax.reshard(w1, P())) @ jax.reshard(w2, P(None, "tp")), "budget"),
        Wrong(left_to_the_compiler(lambda x, w1, w2: x + jax.nn.relu(x @ w1) @ w2, P("dp", "tp")), "under `auto_axes`"),
        Wrong(
            left_to_the_compiler(
                lambda x, w1, w2: x + jnp.einsum("bf,fd,d->bd", jax.nn.relu(x @ w1), w2, jnp.ones(16)), P("dp", "tp")
            ),
            "under `auto_axes`",
        ),
    ),
    mesh=SQUARE,
    mode="explicit",
    inputs=(Input((8, 16), P("dp", None)), Input((16, 32), P(None, "tp")), Input((32, 16), P("tp", None))),
    reference=lambda x, w1, w2: x + np.maximum(x @ w1, 0) @ w2,
    output=P("dp", "tp"),
    budget=256,
    structure=require_explicit_axes,
)


def worked_embed():
    """The lookup has the dimensions (sentence, word, feature), and the sentences stay split as in `ids`. The table does
    not move: each device looks up the rows that it has and puts zeros for the others, and an all-reduce over `tp` adds
    the two. So the traffic grows with the number of words, and not with the size of the table.
    """

    def embed(table, ids):
        return table.at[ids].get(out_sharding=P("dp", None, None)).sum(axis=1)

    return embed


EMBED = Program(
    "06-embed",
    "A table split by rows",
    worked=worked_embed,
    hints=(
        "Leave the table as it is, and tell the lookup what type to give.",
        "`table.at[ids].get(out_sharding=...)` has three dimensions. Which of them comes from the split one of `ids`?",
    ),
    wrong=(
        Wrong(lambda table, ids: table[ids].sum(axis=1), "out_sharding"),
        Wrong(lambda table, ids: jax.reshard(table, P()).at[ids].get(out_sharding=P("dp")).sum(axis=1), "sends 4 KiB"),
    ),
    mesh=SQUARE,
    mode="explicit",
    inputs=(
        Input((256, 8), P("tp", None)),
        Input((8, 4), P("dp", None), np.int32, draw=lambda rng, shape: rng.integers(0, 256, shape)),
    ),
    reference=lambda table, ids: table[ids].sum(axis=1),
    output=P("dp", None),
    budget=512,
)


def worked_sort():
    """Sorting needs whole columns, but no device needs *every* column. Move the split from the rows to the columns,
    sort, and move it back. Each all-to-all sends three quarters of a 256-byte shard, where an all-gather sends three
    shards.
    """

    def sort_columns(x):
        whole_columns = jax.reshard(x, P(None, ("dp", "tp")))
        return jax.reshard(jnp.sort(whole_columns, axis=0), P(("dp", "tp"), None))

    return sort_columns


SORT = Program(
    "06-sort-columns",
    "Sort along the split",
    worked=worked_sort,
    hints=(
        "The dimension that you sort along must be whole. The other need not be.",
        "Reshard so that the columns are split over both axes, sort, and reshard back.",
    ),
    wrong=(
        Wrong(lambda x: jax.reshard(jnp.sort(jax.reshard(x, P()), axis=0), P(("dp", "tp"))), "sends 768 B"),
        Wrong(lambda x: jnp.sort(jax.reshard(x, P(None, ("dp", "tp"))), axis=0), "wrong sharding"),
        Wrong(left_to_the_compiler(lambda x: jnp.sort(x, axis=0), P(("dp", "tp"))), "under `auto_axes`"),
    ),
    mesh=SQUARE,
    mode="explicit",
    inputs=(Input((16, 16), P(("dp", "tp"), None)),),
    reference=lambda x: np.sort(x, axis=0),
    output=P(("dp", "tp"), None),
    budget=384,
    structure=require_explicit_axes,
)


def worked_style():
    """Only the last row of each shard has to cross to the next device. The compiler knows how to do that for a roll, so
    `auto_axes` is enough, and the report shows one permute. A `shard_map` over both axes that sends the row with
    `ppermute` passes too, and does not depend on the compiler finding it.
    """

    def differences(x):
        roll = auto_axes(lambda x: jnp.roll(x, 1, axis=0), out_sharding=P("dp", "tp"))
        return x - roll(x)

    return differences


def roll_each_block(x):
    return x - jax.shard_map(lambda block: jnp.roll(block, 1, axis=0), out_specs=P("dp", "tp"))(x)


def roll_whole_columns(x):
    return x - jnp.roll(jax.reshard(x, P(None, "tp")), 1, axis=0)


STYLE = Program(
    "06-change-style",
    "Change style for one step",
    worked=worked_style,
    hints=(
        "Either of the other two styles can roll a split dimension.",
        "Wrap the roll in `auto_axes`, with the type of `x` as its `out_sharding`.",
    ),
    wrong=(
        Wrong(
            roll_each_block,
            "wrong values",
            "Each device rolls only its own block. Its first row needs the last row of the device before it.",
        ),
        Wrong(roll_whole_columns, "over the budget"),
    ),
    mesh=SQUARE,
    mode="explicit",
    inputs=(Input((16, 16), P("dp", "tp")),),
    reference=lambda x: x - np.roll(x, 1, axis=0),
    output=P("dp", "tp"),
    budget=32,
)


def worked_broken():
    """Print `jax.typeof(h)` inside the model: there is no `@dp` in it. Both `out_sharding`s date from the mesh that had
    no `dp`. A spec states the whole type, so `P()` and `P(None, None, None)` both ask for the whole batch on every
    device. The two halves of the mesh then repeat each other's work. The result still had the right type, because the
    mask brought the split back on the last line. Name `dp` in both specs.
    """

    def fixed_encode(params, tokens, mask):
        def layer(h, w):
            wide = jax.nn.relu(jnp.einsum("btd,df->btf", h, w["up"]))
            out = jnp.einsum("btf,fd->btd", wide, w["down"], out_sharding=P("dp"))
            return h + out, None

        h = params["embed"].at[tokens].get(out_sharding=P("dp"))
        h, _ = jax.lax.scan(layer, h, {"up": params["up"], "down": params["down"]})
        return jnp.sum(h * mask[:, :, None], axis=1)

    return fixed_encode


def encoding(looked_up, narrowed, prepare=lambda params: params):
    """The task's model, with these `out_sharding`s."""

    def encode(params, tokens, mask):
        def layer(h, w):
            return h + jnp.matmul(jax.nn.relu(h @ w["up"]), w["down"], out_sharding=narrowed), None

        params = prepare(params)
        h = params["embed"].at[tokens].get(out_sharding=looked_up)
        h, _ = jax.lax.scan(layer, h, {"up": params["up"], "down": params["down"]})
        return jnp.sum(h * mask[:, :, None], axis=1)

    return encode


def encoded(params, tokens, mask):
    h = params["embed"][tokens]
    for up, down in zip(params["up"], params["down"], strict=True):
        h = h + np.maximum(h @ up, 0) @ down
    return np.sum(h * mask[:, :, None], axis=1)


def encoder_inputs(layers, batch, length):
    params = {
        "embed": normal((32, 8), P()),
        "up": normal((layers, 8, 32), P(None, None, "tp"), 0.25),
        "down": normal((layers, 32, 8), P(None, "tp", None), 0.25),
    }
    tokens = Input((batch, length), P("dp"), np.int32, draw=lambda rng, shape: rng.integers(0, 32, shape))
    return params, tokens, Input((batch, length), P("dp"), np.bool_, draw=lambda rng, shape: rng.random(shape) < 0.8)


BROKEN = BrokenProgram(
    "06-broken",
    "Twice the devices, and no faster",
    worked=worked_broken,
    hints=(
        "Inspect it on the 2×2 mesh, and print `jax.typeof` of the values inside the model.",
        "Which values should have `@dp` in their types, and do not?",
        "An `out_sharding` states the whole type. Read each one, and ask what it does to the batch.",
    ),
    wrong=(
        Wrong(encoding(P(), P()), "over the budget"),
        Wrong(encoding(P("dp"), P()), "over the budget"),
        Wrong(encoding(P(), P("dp")), "carry"),
        Wrong(encoding(P("dp"), P("dp"), lambda params: jax.reshard(params, P())), "over the budget"),
        Wrong(left_to_the_compiler(encoding(P(), P()), P("dp")), "under `auto_axes`"),
    ),
    mesh=SQUARE,
    mode="explicit",
    inputs=encoder_inputs(2, 8, 4),
    reference=encoded,
    output=P("dp"),
    budget=1024,
    structure=require_explicit_axes,
    other_cases=({"mesh": {"dp": 4, "tp": 1}, "inputs": encoder_inputs(3, 12, 5), "budget": 0},),
)

EXERCISES = (TYPES, REFUSED, RESIDUAL, EMBED, SORT, STYLE, BROKEN)
