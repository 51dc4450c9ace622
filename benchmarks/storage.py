"""The peak memory of `layers.save` and `layers.load`, beside Flax's serialization.

Each case runs in a process of its own, on Linux. A peak is in multiples of the model's
size, and counts the model itself.
"""

import concurrent.futures
import multiprocessing
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from benchmarks import harness
from chainrax import layers

# How many float32 leaves, of how many numbers.
MODELS = {"one leaf": (1, 2**26), "64 leaves": (64, 2**20)}
LARGE = {"one leaf above 2 GB": (1, 600_000_000)}


def flax_save(path, model):
    path.write_bytes(serialization.to_bytes(model))


def flax_load(path, like):
    return jax.device_put(serialization.from_bytes(like, path.read_bytes()))


WAYS = {"chainrax": (layers.save, layers.load), "Flax": (flax_save, flax_load)}


def peak_bytes():
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def run(way, step, path, count, size):
    """The peak and the seconds of one step."""
    save, load = WAYS[way]
    jax.config.update("jax_platforms", "cpu")
    make = jax.jit(lambda k: (jnp.arange(size) % 1009 + k).astype(jnp.float32))
    make = make.lower(0).compile()
    before = peak_bytes()
    if step == "save":
        model = jax.block_until_ready([make(k) for k in range(count)])
    start = time.perf_counter()
    if step == "save":
        save(path, model)
    else:
        like = [jax.ShapeDtypeStruct((size,), jnp.float32)] * count
        model = jax.block_until_ready(load(path, like))
    seconds, peak = time.perf_counter() - start, peak_bytes() - before
    if not all(np.array_equal(leaf, make(k)) for k, leaf in enumerate(model)):
        raise SystemExit(f"{way}: other numbers came back.")
    return {"peak": peak / (4 * count * size), "seconds": seconds}


def main():
    options = harness.parse(__doc__, ("--large", "one leaf of 2.4 GB; needs 10 GB"))
    models = LARGE if options.large else MODELS
    spawn, rows = multiprocessing.get_context("spawn"), []
    with (
        tempfile.TemporaryDirectory() as folder,
        concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        file = Path(folder, "model")
        for case in (name for name in models if options.k in name):
            for way in WAYS:
                for step in "save", "load":
                    job = pool.submit(run, way, step, file, *models[case])
                    rows.append({"case": case, "by": way, "step": step, **job.result()})
    if not rows:
        raise SystemExit(f"No case has {options.k!r} in its name.")
    harness.show("Peak memory, in multiples of the model's size", rows)


if __name__ == "__main__":
    main()
