"""The checker's peak memory, as a multiple of its input. It needs glibc.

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

wrong_tanh = jax.custom_jvp(jnp.tanh)
wrong_tanh.defjvps(lambda dx, y, x: 1.02 * dx * (1 - y * y))

# The function, its dtype, its verdict, and the sizes in MB.
CASES = {
    "tanh": (jnp.tanh, jnp.float32, "pass", (4, 40)),
    "sum of squares": (lambda x: jnp.sum(x**2), jnp.float32, "pass", (4, 40)),
    "softmax": (jax.nn.softmax, jnp.float32, "pass", (4, 40)),
    "tanh with a wrong rule": (wrong_tanh, jnp.float32, "fail", (4,)),
    "tanh in bfloat16": (jnp.tanh, jnp.bfloat16, "pass", (4,)),
}
WIDTH = 1000


def resident_bytes(field: str) -> int:
    (size,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(size)


def measure(name: str, megabytes: int) -> dict[str, Any]:
    function, dtype, verdict, _ = CASES[name]
    rng = np.random.default_rng(0)
    rows = megabytes * 10**6 // (np.dtype(dtype).itemsize * WIDTH)
    small, x = (jnp.asarray(rng.standard_normal((n, WIDTH)), dtype) for n in (2, rows))
    cr.check_rrule(function, small)
    ctypes.CDLL(None).malloc_trim(0)  # Else the check could reuse memory uncounted.
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    if (report := cr.check_rrule(function, x)).status != verdict:
        raise RuntimeError(f"The verdict should be {verdict!r}, but is: {report}")
    return {
        "function": name,
        "input, MB": megabytes,
        "extra memory, times the input": (resident_bytes("VmHWM") - before) / x.nbytes,
        "seconds": time.perf_counter() - start,
    }


def main() -> None:
    options = harness.parse(__doc__)
    cases = [(name, size) for name, case in CASES.items() for size in case[-1]]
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
