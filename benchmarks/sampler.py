"""The sampler's value plus both gradients, beside PyTorch and JAX's autodiff."""

import functools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # to run as a script too

from benchmarks import harness
from benchmarks.gathers import plain_sample
from chainrax import interp

SHAPES = [
    (1000, 28, 28, 1),
    (16, 224, 224, 3),
    (16, 64, 64, 32),
    (1, 1024, 1024, 3),
    (2, 64, 64, 64, 1),
]
TORCH_MODES = {1: "bilinear", 3: "bicubic"}


def make_inputs(shape: tuple[int, ...], out: tuple[int, ...] = ()) -> list[np.ndarray]:
    """Images, a mild random affine warp as a grid and as indices, and a cotangent."""
    rng, spatial = np.random.default_rng(0), shape[1:-1]
    rank = len(spatial)
    theta = np.eye(rank, rank + 1) + 0.1 * rng.standard_normal(
        (shape[0], rank, rank + 1)
    )
    grid = np.array(interp.affine_grid(theta, out or spatial))
    coords = np.float32((grid[..., ::-1] + 1) * np.array(spatial) / 2 - 0.5)
    images = rng.standard_normal(shape, np.float32)
    return [
        images,
        grid,
        coords,
        rng.standard_normal((*grid.shape[:-1], shape[-1]), np.float32),
    ]


def with_gradients(function: Callable[..., Any], *args: Any) -> harness.Contender:
    """The value, and both gradients for the cotangent that comes last."""

    def run(images: Any, points: Any, cotangent: Any) -> Any:
        y, pullback = jax.vjp(function, images, points)
        return y, *pullback(cotangent)

    return harness.compiled(run, *args)


def torch_contender(
    torch: Any, device: str, mode: str, last: bool, *arrays: Any
) -> harness.Contender:
    """PyTorch's sampler, with channels `last` in memory or first."""
    images, grid, cotangent = (torch.tensor(x, device=device) for x in arrays)
    images, cotangent = images.movedim(-1, 1), cotangent.movedim(-1, 1).contiguous()
    inputs = (
        (images if last else images.contiguous()).requires_grad_(),
        grid.requires_grad_(),
    )

    def run() -> Any:
        y = torch.nn.functional.grid_sample(*inputs, mode=mode, align_corners=False)
        d_images, d_grid = torch.autograd.grad(y, inputs, cotangent)
        if device == "cuda":
            torch.cuda.synchronize()
        return y.detach().movedim(1, -1), d_images.movedim(1, -1), d_grid

    return harness.Contender(run)


def contenders_for(
    shape: tuple[int, ...], degree: int, torch: Any, device: str
) -> dict[str, harness.Contender]:
    """Every contender for one row, with its result confirmed."""
    images, grid, coords, cotangent = make_inputs(shape)
    # A point within rounding of a knot has either of two slopes.
    confirm = functools.partial(harness.confirm, rtol=2e-2 if degree == 1 else 1e-3)
    ours = functools.partial(interp.sample, degree=degree, prefilter=False)
    plain = functools.partial(plain_sample, degree=degree)
    functions = {
        "sample": ours,
        "sample, XLA only": functools.partial(ours, backend="xla"),
        "autodiff of gathers": plain,
    }
    if degree == 3:
        functions["sample with prefilter"] = functools.partial(ours, prefilter=True)
    found = {
        name: with_gradients(f, images, coords, cotangent)
        for name, f in functions.items()
    }
    confirm("XLA only", found["sample, XLA only"].run(), found["sample"].run())
    in_double = {"autodiff of gathers": plain}
    if degree == 3:
        in_double["sample with prefilter"] = functools.partial(
            ours, prefilter=True, backend="xla"
        )
    for name, function in in_double.items():
        with jax.enable_x64(True):
            wide = with_gradients(
                function, *map(np.float64, (images, coords, cotangent))
            ).run()
        confirm(name, found[name].run(), wide)

    if (mode := TORCH_MODES.get(degree)) and (degree == 1 or len(shape) == 4):
        function = functools.partial(interp.grid_sample, mode=mode)
        found["grid_sample"] = with_gradients(function, images, grid, cotangent)
        for name in ["PyTorch", "PyTorch, channels last"] if torch else []:
            found[name] = torch_contender(
                torch, device, mode, "last" in name, images, grid, cotangent
            )
            confirm(name, found[name].run(), found["grid_sample"].run())
    return found


def summarise(rows: list[dict[str, Any]]) -> dict[str, str]:
    """The least and the geometric mean of each speed-up."""
    cases: dict[str, dict[str, float]] = {}
    for row in rows:
        times = cases.setdefault(row["case"], {})
        name = row["contender"].removesuffix(", channels last")
        times[name] = min(row["ms"], times.get(name, np.inf))
    summary = {}
    for ours, peer in [
        ("sample", "PyTorch"),
        ("grid_sample", "PyTorch"),
        ("sample with prefilter", "PyTorch"),
        ("sample", "autodiff of gathers"),
        ("sample, XLA only", "autodiff of gathers"),
    ]:
        if gains := [
            t[peer] / t[ours] for t in cases.values() if ours in t and peer in t
        ]:
            summary[f"{ours} over {peer}"] = (
                f"least {min(gains):.2f}, "
                f"geometric mean {statistics.geometric_mean(gains):.2f}"
            )
    return summary


def main() -> None:
    options = harness.parse(__doc__)
    torch, device = harness.load_torch(options.device)
    rows, shares = [], [0.0]
    for shape in SHAPES:
        for degree in (1, 2, 3):
            if options.k in (case := f"{'x'.join(map(str, shape))}, degree {degree}"):
                found = contenders_for(shape, degree, torch, device)
                rows += harness.measure(case, found, options.repeats)
                size = 4e-6 * np.prod(shape[:-1]) * (shape[-1] + len(shape) - 2)
                native = [n for n in found if "sample" in n and "XLA" not in n]
                shares += [(found[n].scratch_mb or 0) / size for n in native]
    if options.k in (case := "16x224x224x3, degree 2, more points"):
        scaling = {}
        for width in (224, 2240):
            images, _, coords, cotangent = make_inputs(SHAPES[1], (224, width))
            scaling[f"224x{width} points"] = with_gradients(
                interp.sample, images, coords, cotangent
            )
        rows += harness.measure(case, scaling, options.repeats)
    summary = {
        **summarise(rows),
        "most scratch, over images and coordinates": max(shares),
    }
    harness.report("sampler", options, rows, summary)


if __name__ == "__main__":
    main()
