"""How long the command takes on a small dump, beside `import jax`. Each is a fresh process."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardlens as sl

ROUNDS = 7


def dumps() -> dict[str, str]:
    mesh = jax.make_mesh((4, 2), ("dp", "tp"), (AxisType.Auto,) * 2, devices=jax.devices()[:8])

    @jax.shard_map(mesh=mesh, in_specs=(P(None, "tp"), P("dp")), out_specs=P())
    def loss(w: jax.Array, x: jax.Array) -> jax.Array:
        return jax.lax.psum(jnp.tanh(x @ w).sum(), ("dp", "tp"))

    shapes = [
        jax.ShapeDtypeStruct((64, 64), jnp.float32, sharding=NamedSharding(mesh, s)) for s in (P(None, "tp"), P("dp"))
    ]
    lowered = jax.jit(jax.value_and_grad(loss)).lower(*shapes)
    return {"step.hlo": lowered.compile().as_text(), "step.mlir": lowered.as_text(debug_info=True)}


def seconds(*arguments: str) -> float:
    # An installed package has its bytecode cached, as JAX has.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL, env=environment)
    return time.perf_counter() - start


def main() -> None:
    sl.setup(devices=8)
    with tempfile.TemporaryDirectory() as folder:
        for name, text in dumps().items():
            path = Path(folder, name)
            path.write_text(text, "utf-8")
            assert sl.read(path).collectives
            times = [(seconds("-m", "shardlens", str(path)), seconds("-c", "import jax")) for _ in range(ROUNDS)]
            ours, theirs = map(statistics.median, zip(*times, strict=True))
            print(
                f"shardlens {name} ({len(text):,} characters) takes {ours:.2f} s, {ours / theirs:.2f} times "
                "`import jax` (goal: at most 0.5)"
            )


if __name__ == "__main__":
    main()
