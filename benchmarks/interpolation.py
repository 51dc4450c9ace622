"""`splat` beside PyTorch, and cubics on uneven points beside SciPy and interpax."""

import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy.interpolate import CubicSpline, PchipInterpolator

sys.path.insert(0, str(Path(__file__).parents[1]))  # to run as a script too

from benchmarks import harness
from benchmarks.sampler import SHAPES, make_inputs
from chainrax import interp

POINTS = 1_000_000
Contenders = dict[str, harness.Contender]


def splats(shape: tuple[int, ...], torch: Any, device: str) -> Contenders:
    """PyTorch splats by the image gradient of `grid_sample`. Only that is timed."""
    images, grid, coords, values = make_inputs(shape)
    splat = functools.partial(interp.splat, shape=shape[1:-1])
    contenders = {"chainrax": harness.compiled(splat, values, coords)}
    if torch is None:
        return contenders
    image, cotangent = (
        torch.tensor(x, device=device).movedim(-1, 1).contiguous()
        for x in (images, values)
    )
    sampled = torch.nn.functional.grid_sample(
        image.requires_grad_(), torch.tensor(grid, device=device), align_corners=False
    )

    def backward() -> Any:
        (gradient,) = torch.autograd.grad(sampled, image, cotangent, retain_graph=True)
        if device == "cuda":
            torch.cuda.synchronize()
        return gradient

    harness.confirm("splat", contenders["chainrax"].run(), backward().movedim(1, -1))
    return contenders | {"PyTorch": harness.Contender(backward)}


def tables(knots: int, is_sorted: bool, fits: bool) -> Contenders:
    """A not-a-knot cubic in float64, which is all that SciPy computes in."""
    rng = np.random.default_rng(0)
    x, data = np.cumsum(rng.uniform(0.1, 2, knots)), rng.standard_normal(knots)
    at = rng.uniform(x[0], x[-1], POINTS)
    at = np.sort(at) if is_sorted else at

    def contender(fit: Any) -> harness.Contender:
        if fits:
            return harness.compiled(lambda x, data, at: fit(x, data)(at), x, data, at)
        return harness.compiled(lambda spline, at: spline(at), fit(x, data), at)

    spec, fitted = interp.BSpline(3, boundary="free"), CubicSpline(x, data)
    contenders = {
        "chainrax": contender(lambda x, y: interp.interpolate(y, spec, points=(x,))),
        "SciPy": harness.Contender(
            lambda: (CubicSpline(x, data) if fits else fitted)(at)
        ),
    }
    if importlib.util.find_spec("interpax"):
        import interpax

        contenders["interpax"] = contender(
            functools.partial(interpax.Interpolator1D, method="cubic2")
        )
    for name, each in contenders.items():
        harness.confirm(name, each.run(), fitted(at), rtol=1e-9)
    return contenders


def other_tables(kind: str, knots: int, count: int) -> Contenders:
    """`count` lookups or integrals in a table that is already fitted, in float64."""
    rng = np.random.default_rng(0)
    x, data = np.cumsum(rng.uniform(0.1, 2, knots)), rng.standard_normal(knots)
    at = rng.uniform(x[0], x[-1], count)
    if kind == "monotone":
        spec, fitted = interp.BSpline(3, monotone=True), PchipInterpolator(x, data)
    else:
        spec, fitted = interp.BSpline(3, boundary="free"), CubicSpline(x, data)

    def ours(spline: interp.Interpolant, at: jax.Array) -> jax.Array:
        return spline.integral(x[0], at) if kind == "integral" else spline(at)

    def theirs() -> np.ndarray:
        return (fitted.antiderivative() if kind == "integral" else fitted)(at)

    mine = harness.compiled(ours, interp.interpolate(data, spec, points=(x,)), at)
    harness.confirm(kind, mine.run(), theirs(), rtol=1e-9)
    return {"chainrax": mine, "SciPy": harness.Contender(theirs)}


def main() -> None:
    options = harness.parse(__doc__)
    torch, device = harness.load_torch(options.device)
    rows = []
    for shape in SHAPES:
        if options.k in (case := f"splat {'x'.join(map(str, shape))}"):
            rows += harness.measure(case, splats(shape, torch, device), options.repeats)
    for knots, is_sorted, fits in [
        (50, False, False),
        (1000, False, False),
        (1000, True, False),
        (100_000, False, True),
    ]:
        order = "sorted" if is_sorted else "random"
        if options.k in (case := f"{knots} knots, {order}{', with the fit' * fits}"):
            with jax.enable_x64(True):
                contenders = tables(knots, is_sorted, fits)
                rows += harness.measure(case, contenders, options.repeats)
    for kind, knots, count in [
        ("monotone", 1000, POINTS),
        ("integral", 1000, POINTS),
        ("cubic", 1000, 100),
        ("cubic", POINTS, 100),
    ]:
        if options.k in (case := f"{kind}, {knots} knots, {count} points"):
            with jax.enable_x64(True):
                contenders = other_tables(kind, knots, count)
                rows += harness.measure(case, contenders, options.repeats)
    harness.report("interpolation", options, rows)


if __name__ == "__main__":
    main()
