"""The checker's peak memory, as a multiple of its float32 input. It needs glibc.

Each case runs in a process of its own, after the same check on a small input, so that
starting JAX and its compiler is not counted.
"""

import ctypes
import multiprocessing
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # to run as a script too

import chainrax as cr
from benchmarks import harness

FUNCTIONS = {
    "tanh": jnp.tanh,
    "sum of squares": lambda x: jnp.sum(x**2),
    "softmax": jax.nn.softmax,
}
WIDTH = 1000


def resident_bytes(field: str) -> int:
    (size,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(size)


def measure(name: str, megabytes: int) -> dict[str, Any]:
    rng, rows = np.random.default_rng(0), megabytes * 10**6 // (4 * WIDTH)
    small, x = (jnp.asarray(rng.standard_normal((n, WIDTH), "f4")) for n in (2, rows))
    cr.test_rrule(FUNCTIONS[name], small)
    ctypes.CDLL(None).malloc_trim(0)  # Else the check could reuse memory uncounted.
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    cr.test_rrule(FUNCTIONS[name], x)
    return {
        "function": name,
        "input, MB": megabytes,
        "extra memory, times the input": (resident_bytes("VmHWM") - before) / x.nbytes,
        "seconds": time.perf_counter() - start,
    }


def main() -> None:
    options = harness.parse(__doc__)
    cases = [(name, size) for size in (4, 40) for name in FUNCTIONS]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        rows = [
            pool.submit(measure, name, size).result()
            for name, size in cases
            if options.k in f"{name} {size} MB"
        ]
    harness.report("checker_memory", options, [], memory=rows)


if __name__ == "__main__":
    main()
