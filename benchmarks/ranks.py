"""Signals and tables of every rank, beside SciPy's `map_coordinates`.

Each row is the value with its prefilter, in float32, at uniformly random points.
"""

import functools
import statistics
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.ndimage

sys.path.insert(0, str(Path(__file__).parents[1]))  # to run as a script too

from benchmarks import harness
from benchmarks.sampler import with_gradients
from chainrax import interp

Contenders = dict[str, harness.Contender]

# Each table's shape, and its number of points.
TABLES = {
    (100_000,): 1_000_000,
    (4_000_000,): 1_000_000,
    (1024, 1024): 500_000,
    (96, 96, 96): 200_000,
    (32, 32, 32, 32): 100_000,
    (14, 14, 14, 14, 14): 40_000,
}
MIXED_DEGREES = [(3, 1), (1, 3, 3), (1, 3, 3, 3), (0, 1, 3, 2), (3, 1, 1, 3, 3)]
LENGTHS = [10**6, 10**7, 10**8]
OPTIONS: dict[str, Any] = {
    "boundary": "reflect",
    "grid": "on_grid",
    "extrapolate": "fill",
}


def make_inputs(shape: tuple[int, ...], count: int) -> tuple[np.ndarray, np.ndarray]:
    """A table, and points inside it as `(count, rank)`."""
    rng = np.random.default_rng(0)
    points = rng.random((count, len(shape)), np.float32) * (np.float32(shape) - 1)
    return rng.standard_normal(shape, np.float32), points


def beside_scipy(shape: tuple[int, ...], count: int, degree: int) -> Contenders:
    """The same call of `map_coordinates` in both libraries."""
    table, points = make_inputs(shape, count)
    args = table, np.ascontiguousarray(points.T)
    ours = functools.partial(interp.map_coordinates, order=degree)
    theirs = functools.partial(scipy.ndimage.map_coordinates, *args, order=degree)
    found = {
        "chainrax": harness.compiled(ours, *args),
        "XLA only": harness.compiled(functools.partial(ours, backend="xla"), *args),
    }
    expected = theirs()
    for name, contender in found.items():
        harness.confirm(name, contender.run(), expected)
    if len(shape) in (1, 4):
        found["with both gradients"] = with_gradients(ours, *args, expected)
    return found | {"SciPy": harness.Contender(theirs, wait=id)}


def mixed(degrees: tuple[int, ...]) -> Contenders:
    """Degrees up to 3, beside cubics along every axis."""
    shape, count = next(x for x in TABLES.items() if len(x[0]) == len(degrees))
    table, points = make_inputs(shape, count)

    def at(degree: int | tuple[int, ...], backend: str) -> harness.Contender:
        f = functools.partial(interp.sample, degree=degree, backend=backend, **OPTIONS)
        return harness.compiled(f, table[None, ..., None], points[None])

    found = {"all cubic": at(3, "auto"), "mixed": at(degrees, "auto")}
    found["mixed, XLA only"] = at(degrees, "xla")
    harness.confirm("mixed", found["mixed"].run(), found["mixed, XLA only"].run())
    return found


def long_signal(length: int) -> Contenders:
    """A cubic at so few points that the prefilter is all of the work."""
    period, points = make_inputs((1000,), 1000)
    signal = jax.block_until_ready(jnp.tile(period, length // len(period)))
    # Whole numbers, which float32 holds exactly, and where the spline is the signal.
    indices = np.int32(points.T) * 64 * (length // 64_000)
    found = {}
    for name, backend in [("chainrax", "auto"), ("XLA only", "xla")]:
        ours = functools.partial(interp.map_coordinates, backend=backend)
        found[name] = harness.compiled(ours, signal, indices)
        harness.confirm(name, found[name].run(), period[indices[0] % len(period)])
    if length < LENGTHS[-1]:
        args = np.asarray(signal), indices
        theirs = functools.partial(scipy.ndimage.map_coordinates, *args)
        found["SciPy"] = harness.Contender(theirs, wait=id)
    return found


def summarise(rows: list[dict[str, Any]]) -> dict[str, str]:
    """The speed-ups over SciPy, and the prefilter's cost for each sample."""
    times = {(row["case"], row["contender"]): row["ms"] for row in rows}
    summary = {}
    for ours in ("chainrax", "XLA only"):
        for kind in ("degree", "prefilter"):
            gains = [
                ms / times[case, ours]
                for (case, name), ms in times.items()
                if name == "SciPy" and kind in case
            ]
            if gains:
                label = "long signals" if kind == "prefilter" else "tables"
                summary[f"{ours} over SciPy, {label}"] = (
                    f"least {min(gains):.1f}, "
                    f"geometric mean {statistics.geometric_mean(gains):.1f}"
                )
        costs = [
            f"{1e6 * times[key] / n:.2f} ns of {n:.0e}"
            for n in LENGTHS
            if (key := (f"{n:.0e} samples, prefilter", ours)) in times
        ]
        if costs:
            summary[f"{ours}, for each sample"] = ", ".join(costs)
    return summary


def main() -> None:
    options = harness.parse(__doc__)
    part = functools.partial
    cases = {
        **{
            f"{'x'.join(map(str, shape))}, {count} points, degree {n}": part(
                beside_scipy, shape, count, n
            )
            for shape, count in TABLES.items()
            for n in (1, 3)
        },
        **{f"mixed {degrees}": part(mixed, degrees) for degrees in MIXED_DEGREES},
        **{f"{n:.0e} samples, prefilter": part(long_signal, n) for n in LENGTHS},
    }
    rows = [
        row
        for case, make in cases.items()
        if options.k in case
        for row in harness.measure(case, make(), options.repeats)
    ]
    harness.report("ranks", options, rows, summarise(rows))


if __name__ == "__main__":
    main()
