"""Reading a large HLO dump: its time against jaxlib's own parser, how the time grows, and its memory."""

import re
import time
import tracemalloc
from collections.abc import Callable
from statistics import median

import jax
import jax.numpy as jnp
import jaxlib._hlo
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardlens as sl

MB = 10**6
ROUNDS = 11
LAYERS = 4


def training_step() -> str:
    """The compiled HLO of a transformer's step with Adam, under FSDP and tensor parallelism."""
    mesh = jax.make_mesh((4, 2), ("dp", "tp"), (AxisType.Auto,) * 2)

    def shape(sizes: tuple[int, ...], *spec: str | None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(sizes, jnp.float32, sharding=NamedSharding(mesh, P(*spec)))

    def loss(weights: list, x: jax.Array) -> jax.Array:
        for qkv, out, up, down in weights:
            q, k, v = jnp.einsum("bsd,dthk->tbshk", jax.nn.standardize(x), qkv)
            x = x + jnp.einsum("bshk,hkd->bsd", jax.nn.dot_product_attention(q, k, v, is_causal=True), out)
            x = x + jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
        return (x**2).mean()

    def step(weights: list, mean: list, variance: list, x: jax.Array) -> tuple:
        state = optax.ScaleByAdamState(jnp.int32(9), mean, variance)
        updates, state = optax.scale_by_adam().update(jax.grad(loss)(weights, x), state)
        return optax.apply_updates(weights, updates), state

    attention = shape((256, 3, 8, 32), "dp", None, "tp"), shape((8, 32, 256), "tp", None, "dp")
    weights = [(*attention, shape((256, 1024), "dp", "tp"), shape((1024, 256), "tp", "dp"))] * LAYERS
    return jax.jit(step).lower(weights, weights, weights, shape((32, 128, 256), "dp")).compile().as_text()


def grown(text: str, size: int) -> tuple[str, int]:
    """A module of about `size` bytes whose one entry holds many renamed copies of `text`'s, and their number."""
    start, entry = text.index("\n%"), text.index("\nENTRY")
    opening, _, body = text[entry + 1 :].rstrip().removesuffix("}").partition("\n")
    copies = round(size / len(text))

    def renamed(part: str, copy: int) -> str:
        return re.sub(r"%(?=\w)", f"%c{copy}.", part)

    # The copies after the first take the first's parameters, and only the last keeps its ROOT.
    lines = body.splitlines(keepends=True)
    parameters = "".join(line for line in lines if " parameter(" in line)
    names = "|".join(map(re.escape, re.findall(r"%(\S+) = ", parameters)))
    steps = "".join(line for line in lines if " parameter(" not in line)
    bodies = "".join(re.sub(rf"%c\d+\.({names})(?=[,)])", r"%\1", renamed(steps, copy)) for copy in range(copies))
    computations = "".join(renamed(text[start:entry], copy) for copy in range(copies))
    return f"{text[:start]}{computations}\n{opening}\n{parameters}{bodies.replace('ROOT ', '', copies - 1)}}}\n", copies


def read(text: str) -> sl.Report:
    report = sl.read(text)
    assert report.findings is not None
    return report


def seconds(work: Callable[[str], object], text: str) -> float:
    start = time.process_time()
    work(text)
    return time.process_time() - start


def main() -> None:
    sl.setup(devices=8)
    step = training_step()
    (text, copies), (longer, _) = grown(step, 10 * MB), grown(step, 40 * MB)
    found = len(read(text).collectives)
    assert found == copies * len(read(step).collectives) > 0

    ratio = median(seconds(read, text) / seconds(jaxlib._hlo.hlo_module_from_text, text) for _ in range(ROUNDS))
    print(
        f"{len(text) / MB:.1f} MB, {found:,} collectives: reading with findings takes {ratio:.2f} times "
        "jaxlib's parser (goal: at most 1)"
    )
    growth = median(seconds(read, longer) / seconds(read, text) for _ in range(5)) * len(text) / len(longer)
    print(f"{len(longer) / MB:.1f} MB: each byte takes {growth:.2f} times as long (goal: about 1)")

    tracemalloc.start()
    read(text)
    peak = tracemalloc.get_traced_memory()[1]
    print(f"Reading needs {peak / len(text):.1f} times the text's size in memory (goal: under 10)")


if __name__ == "__main__":
    main()
