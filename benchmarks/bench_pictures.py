"""The time from `sl.show` to a finished PNG, on 8 devices and on 1,024: `python benchmarks/bench_pictures.py`.

Every round draws an array of a new shape. Times are the process's CPU time.
"""

import math
import statistics
import sys
import time

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardlens as sl

GOAL = 5
ROUNDS = 7
CASES = {
    "one axis": ((8,), (1024,), P("a")),
    "two axes": ((2, 4), (32, 32), P("a", "b")),
    "two axes, with copies": ((2, 4), (32, 32), P("a")),
    "three axes": ((2, 2, 2), (8, 8, 16), P(("a", "b"), "c")),
}


def measure(sizes: tuple[int, ...], spec: P) -> tuple[float, int]:
    """The median seconds, and the bytes of the PNG."""
    mesh = jax.make_mesh(sizes, tuple("abc"[: len(sizes)]), devices=jax.devices()[: math.prod(sizes)])
    times = []
    for round_ in range(1, ROUNDS + 1):
        x = jax.device_put(np.zeros((1024, 32 * round_), np.int8), NamedSharding(mesh, spec)).block_until_ready()
        start = time.process_time()
        png = sl.show(x).png()
        times.append(time.process_time() - start)
    return statistics.median(times), len(png)


def main() -> int:
    sl.setup(devices=1024)
    ratios = []
    for name, (small, large, spec) in CASES.items():
        (few, _), (many, size) = measure(small, spec), measure(large, spec)
        ratios.append(many / few)
        print(
            f"{name:22} 8 devices {few * 1e3:3.0f} ms, 1,024 devices {many * 1e3:3.0f} ms ({size / 1e3:.0f} kB): "
            f"{many / few:.1f} times (goal: at most {GOAL})"
        )
    return int(max(ratios) > GOAL)


if __name__ == "__main__":
    sys.exit(main())
