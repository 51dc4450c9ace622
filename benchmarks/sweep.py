"""A search for the options and sizes at which the sampler loses to SciPy or PyTorch.

Beside SciPy it times the value with its prefilter, at random points. Beside PyTorch it
times the value and both gradients, under a warp. Each option's choices come equally
often, in seeded combinations.
"""

import functools
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.ndimage

sys.path.insert(0, str(Path(__file__).parents[1]))  # to run as a script too

from benchmarks import harness, sampler
from chainrax import interp

Case = tuple[str, Callable[[], dict[str, harness.Contender]]]

DTYPES = ["float32", "float64"]
# The samples in each channel, and the points.
SIZES = [(300, 100), (300, 20_000), (200_000, 100), (200_000, 20_000)]
BESIDE_SCIPY: dict[str, Sequence[Any]] = {
    "rank": range(1, 6),
    "degree": range(6),
    "boundary": ["flat", "line", "free", "periodic", "reflect"],
    "extrapolate": ["fill", "blend", "flat", "line", "periodic", "reflect"],
    "dtype": DTYPES,
    "channels": [1, 1, 2, 3, 6, 16],
    "size": SIZES,
}
BESIDE_PYTORCH: dict[str, Sequence[Any]] = {
    "shape": [
        (1, 8, 8),
        (300, 13, 13),
        (32, 32, 32),
        (2, 150, 333),
        (8, 1, 4000),
        (3, 20, 24, 28),
    ],
    "mode": ["nearest", "bilinear", "bicubic"],
    "padding": ["zeros", "border", "reflection"],
    "dtype": DTYPES,
    "channels": [1, 1, 2, 3, 6, 16],
}
# Where SciPy has no mode for an extrapolation, it gets the nearest in spirit.
SCIPY_MODES = {
    "fill": "constant",
    "blend": "grid-constant",
    "flat": "nearest",
    "line": "nearest",
    "periodic": "grid-wrap",
    "reflect": "reflect",
}
ON_SAMPLES = 20


def combinations(
    choices: Mapping[str, Sequence[Any]], count: int
) -> Iterator[dict[str, Any]]:
    """`count` sets of options. Each goes through its choices in its own order."""
    rng = np.random.default_rng(0)
    orders = {name: rng.permutation(count) % len(x) for name, x in choices.items()}
    for k in range(count):
        yield {name: x[orders[name][k]] for name, x in choices.items()}


def scipy_case(
    rank: int,
    degree: int,
    boundary: str,
    extrapolate: str,
    dtype: str,
    channels: int,
    size: tuple[int, int],
) -> Case:
    """One table, and points of which some lie outside it."""
    if degree > 3 and boundary != "periodic":
        boundary = "reflect"
    mode, side = SCIPY_MODES[extrapolate], max(round(size[0] ** (1 / rank)), 4)
    # SciPy takes seconds for large windows, and for the margins of two of its modes.
    count = max(100, min(size[1], 5_000_000 // ((degree + 1) ** rank * channels)))
    if rank > 3 and degree > 1:
        extrapolate = "fill" if extrapolate == "blend" else extrapolate
        mode = "constant" if mode in ("nearest", "grid-constant") else mode

    def make() -> dict[str, harness.Contender]:
        rng = np.random.default_rng(0)
        tables = rng.standard_normal((channels, *[side] * rank)).astype(dtype)
        points = (rng.uniform(-0.02, 1.02, (rank, count)) * side - 0.5).astype(dtype)
        # The two splines may differ near the ends, but both pass through the samples.
        indices = rng.integers(side, size=(rank, ON_SAMPLES))
        points[:, :ON_SAMPLES] = indices
        options = {"boundary": boundary, "extrapolate": extrapolate}
        ours = harness.compiled(
            lambda images, coords: interp.sample(images, coords, degree, **options),
            np.moveaxis(tables, 0, -1)[None],
            points.T[None],
        )
        harness.confirm(name, ours.run()[0, :ON_SAMPLES].T, tables[:, *indices])

        def theirs() -> list[np.ndarray]:
            return [
                scipy.ndimage.map_coordinates(x, points, order=degree, mode=mode)
                for x in tables
            ]

        return {"chainrax": ours, "SciPy": harness.Contender(theirs, wait=id)}

    name = (
        f"{side}^{rank}x{channels} {dtype}, {count} points, degree {degree}, "
        f"{boundary} boundary, {extrapolate} outside"
    )
    return name, make


def torch_case(
    torch: Any,
    shape: tuple[int, ...],
    mode: str,
    padding: str,
    dtype: str,
    channels: int,
) -> Case:
    """One batch of images or volumes."""
    if mode == "bicubic" and len(shape) > 3:
        mode = "bilinear"  # PyTorch has no tricubic.

    def make() -> dict[str, harness.Contender]:
        images, grid, _, cotangent = sampler.make_inputs((*shape, channels))
        arrays = [x.astype(dtype) for x in (images, grid, cotangent)]
        ours = functools.partial(
            interp.grid_sample, mode=mode, padding_mode=padding, channels_first=False
        )
        found = {"chainrax": sampler.with_gradients(ours, *arrays)}
        for peer in ("PyTorch", "PyTorch, channels last")[: min(channels, 2)]:
            found[peer] = sampler.torch_contender(
                torch, "cpu", mode, "last" in peer, *arrays, padding=padding
            )
            # A point within rounding of a knot has either of two values or slopes.
            harness.confirm(name, found[peer].run(), found["chainrax"].run(), rtol=5e-2)
        return found

    name = f"{'x'.join(map(str, shape))}x{channels} {dtype}, {mode}, {padding}"
    return name, make


def main() -> None:
    options = harness.parse(__doc__)
    torch, _ = harness.load_torch("cpu")
    cases = [scipy_case(**x) for x in combinations(BESIDE_SCIPY, 60)]
    if torch:
        cases += [torch_case(torch, **x) for x in combinations(BESIDE_PYTORCH, 36)]
    results: list[dict[str, Any]] = []
    for case, make in cases:
        if options.k not in case:
            continue
        with jax.enable_x64("float64" in case):
            ours, *peers = harness.measure(case, make(), options.repeats)
        best = min(peers, key=lambda row: row["ms"])
        peer = best["contender"].removesuffix(", channels last")
        results.append(
            {"case": case, "ms": ours["ms"], "peer": peer, "speed-up": best["ratio"]}
        )
    results.sort(key=lambda row: row["speed-up"], reverse=True)

    summary = {}
    for peer in dict.fromkeys(row["peer"] for row in results):
        gains = [row["speed-up"] for row in results if row["peer"] == peer]
        summary[f"over {peer}"] = (
            f"least {min(gains):.2f}, geometric mean "
            f"{statistics.geometric_mean(gains):.2f}, "
            f"slower in {sum(gain < 1 for gain in gains)} of {len(gains)} cases"
        )
    for row in results:
        if row["speed-up"] < 1:
            summary[f"SLOWER than {row['peer']}, {row['case']}"] = (
                f"{row['ms']:.3g} ms, {1 / row['speed-up']:.2f} times as long"
            )
    harness.report("sweep", options, [], summary, cases=results)


if __name__ == "__main__":
    main()
