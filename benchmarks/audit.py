"""What an audit costs: recording the demo, and checking models of growing size."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp

import chainrax as cr

DEMO = "examples/spatial_transformer.py"
# No rule has this name, so the command records and then has nothing to check.
RECORD = ["-m", "chainrax", "audit", "-k", "nothing"]


def run(*words):
    """The seconds that `python` takes, and the peak memory of its processes in MB."""
    with tempfile.TemporaryDirectory() as folder:
        start, quiet = time.perf_counter(), subprocess.DEVNULL
        command = [sys.executable, *words, "--out", folder]
        process = subprocess.Popen(command, stdout=quiet, stderr=quiet)
        _, status, usage = os.wait4(process.pid, 0)
        if not os.listdir(folder):
            raise RuntimeError(f"{words} drew no picture; its wait status is {status}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def recording(repeats):
    pairs = [(run(DEMO), run(*RECORD, DEMO)) for _ in range(repeats)]
    alone, recorded = (
        statistics.mean(x[0] for x in side) for side in zip(*pairs, strict=True)
    )
    print(
        f"Demo: {alone:.1f} s, recorded {recorded:.1f} s ({recorded / alone - 1:+.0%})"
    )
    (_, plain), (_, long) = pairs[0]
    _, short = run(*RECORD, DEMO, "--steps", "300")
    print(f"Peak MB: {plain:.0f} alone, {long:.0f} recorded, {short:.0f} at 300 steps")


def network(width, depth):
    keys = jax.random.split(jax.random.key(0), depth + 1)
    weights = [jax.random.normal(key, (width, width)) / width**0.5 for key in keys[1:]]

    def loss(weights, x):
        for weight in weights:
            x = x + jax.nn.relu(x @ weight) / depth
        return jnp.mean(x**2)

    return jax.jit(jax.grad(loss)), weights, jax.random.normal(keys[0], (32, width))


def checking():
    cr.audit(*network(4, 1))  # for the imports
    for width, depth in [(180, 3), (570, 3), (1800, 3), (180, 30)]:
        start = time.perf_counter()
        status = cr.audit(*network(width, depth)).status
        size, seconds = depth * width**2, time.perf_counter() - start
        print(f"{size:>10,} parameters in {depth:>2} layers: {status}, {seconds:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("-k", default="", help="recording or checking")
    options = parser.parse_args()
    if options.k in "recording":
        recording(options.repeats)
    if options.k in "checking":
        checking()
