"""The sampler and its derivatives, beside PyTorch, OpenCV, SciPy and JAX's autodiff."""

import functools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.ndimage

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
CUBIC = "cubic, value and gradients"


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


def confirm_in_float64(
    name: str, function: Any, reference: Any, *arrays: np.ndarray
) -> None:
    """Hold the value and gradients to those of `reference` in float64, on the CPU."""
    images, coords, cotangent = arrays
    # A point within float32's rounding of the edge is inside, but not so in float64.
    half = np.float32(images.shape[1:-1]) / 2
    coords = np.where(abs(abs(coords + 0.5 - half) - half) < 1e-3, half, coords)
    actual = with_gradients(function, images, coords, cotangent).run()
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        wide = map(np.float64, (images, coords, cotangent))
        harness.confirm(name, actual, with_gradients(reference, *wide).run())


def torch_contender(
    torch: Any,
    device: str,
    mode: str,
    last: bool,
    *arrays: Any,
    align_corners: bool = False,
    padding: str = "zeros",
) -> harness.Contender:
    """PyTorch's sampler, with channels `last` in memory or first."""
    images, grid, cotangent = (torch.tensor(x, device=device) for x in arrays)
    images, cotangent = images.movedim(-1, 1), cotangent.movedim(-1, 1).contiguous()
    inputs = (
        (images if last else images.contiguous()).requires_grad_(),
        grid.requires_grad_(),
    )

    def run() -> Any:
        y = torch.nn.functional.grid_sample(
            *inputs, mode=mode, padding_mode=padding, align_corners=align_corners
        )
        d_images, d_grid = torch.autograd.grad(y, inputs, cotangent)
        return y.detach().movedim(1, -1), d_images.movedim(1, -1), d_grid

    return harness.in_torch(torch, device, run)


def contenders_for(
    shape: tuple[int, ...], degree: int, torch: Any, device: str, brief: bool = False
) -> dict[str, harness.Contender]:
    """Every contender for one row, with its result confirmed.

    If `brief`, those in XLA operations are left out, since they take most of the time.
    """
    images, grid, coords, cotangent = make_inputs(shape)
    # A point within rounding of a knot has either of two slopes.
    confirm = functools.partial(harness.confirm, rtol=2e-2 if degree == 1 else 1e-3)
    ours = functools.partial(interp.sample, degree=degree, prefilter=False)
    plain = functools.partial(plain_sample, degree=degree)
    xla = functools.partial(ours, backend="xla")
    functions = {"sample": ours}
    if not brief:
        functions |= {"sample, XLA only": xla, "autodiff of gathers": plain}
    if degree == 3:
        functions["sample with prefilter"] = functools.partial(ours, prefilter=True)
    found = {
        name: with_gradients(f, images, coords, cotangent)
        for name, f in functions.items()
    }
    # It reads and writes the same arrays, and does next to nothing with them.
    found["memory floor"] = harness.compiled(
        lambda *arrays: [2 * x for x in arrays], images, coords, cotangent
    )
    if brief:
        few = images[:2], coords[:2, :8], cotangent[:2, :8]
        for name, f in functions.items():
            pair = (
                with_gradients(g, *few)
                for g in (f, functools.partial(f, backend="xla"))
            )
            confirm(name, *(contender.run() for contender in pair))
    else:
        confirm("XLA only", found["sample, XLA only"].run(), found["sample"].run())
        in_double = {"autodiff of gathers": plain}
        if degree == 3:
            in_double["sample with prefilter"] = functools.partial(xla, prefilter=True)
        for name, reference in in_double.items():
            confirm_in_float64(
                name, functions[name], reference, images, coords, cotangent
            )

    if (mode := TORCH_MODES.get(degree)) and (degree == 1 or len(shape) == 4):
        function = functools.partial(
            interp.grid_sample, mode=mode, channels_first=False
        )
        found["grid_sample"] = with_gradients(function, images, grid, cotangent)
        for name in ["PyTorch", "PyTorch, channels last"] if torch else []:
            found[name] = torch_contender(
                torch, device, mode, "last" in name, images, grid, cotangent
            )
            confirm(name, found[name].run(), found["grid_sample"].run())
    return found


def derivative_contenders(shape: tuple[int, ...]) -> dict[str, harness.Contender]:
    """Other derivatives and degrees, after the cubic's value and gradients."""
    images, _, coords, cotangent = make_inputs(shape)
    args = images, coords, cotangent
    changes = np.cos(images), np.cos(coords)

    def programs(backend: str) -> dict[str, Callable[..., Any]]:
        f = functools.partial(interp.sample, degree=3, prefilter=False, backend=backend)

        def loss(x: Any, c: Any, target: Any) -> Any:
            return ((f(x, c) - target) ** 2).sum()

        def transpose(c: Any, values: Any, like: Any) -> Any:
            return jax.linear_transpose(lambda x: f(x, c), like)(values)[0]

        return {
            "jvp": lambda x, c, y, dx, dc: jax.jvp(f, (x, c), (dx, dc)),
            "Hessian product, coordinates": lambda x, c, y, dx, dc: jax.jvp(
                lambda c: jax.grad(loss, 1)(x, c, y), (c,), (dc,)
            )[1],
            "Hessian product, data": lambda x, c, y, dx, dc: jax.jvp(
                lambda x: jax.grad(loss)(x, c, y), (x,), (dx,)
            )[1],
            "gradient of the transpose": lambda x, c, y, dx, dc: jax.grad(
                lambda c, y: (transpose(c, y, x) ** 2).sum(), (0, 1)
            )(c, y),
        }

    def at_degree(degree: int, backend: str = "auto") -> Callable[..., Any]:
        return functools.partial(
            interp.sample, degree=degree, prefilter=False, backend=backend
        )

    found = {CUBIC: with_gradients(at_degree(3), *args)}
    # XLA operations would take seconds and gigabytes, so they confirm a few points.
    few = (
        images[:2],
        coords[:2, :8],
        cotangent[:2, :8],
        changes[0][:2],
        changes[1][:2, :8],
    )
    for name, program in programs("auto").items():
        found[name] = harness.compiled(program, *args, *changes)
        harness.confirm(
            name, jax.jit(program)(*few), jax.jit(programs("xla")[name])(*few)
        )
    for degree in (0, 5):
        found[name := f"degree {degree}"] = with_gradients(at_degree(degree), *args)
        pair = (with_gradients(at_degree(degree, b), *few[:3]) for b in ("auto", "xla"))
        harness.confirm(name, *(contender.run() for contender in pair))
    return found


def opencv_contenders(
    shape: tuple[int, ...], degree: int
) -> dict[str, harness.Contender]:
    """The value alone, beside `cv2.remap`, which is bilinear or Keys' cubic."""
    images, grid, coords, _ = make_inputs(shape)
    ours = functools.partial(interp.sample, degree=degree, prefilter=False)
    like_opencv = functools.partial(
        interp.grid_sample, mode=TORCH_MODES[degree], channels_first=False
    )
    found = {
        "sample": harness.compiled(ours, images, coords),
        "grid_sample": harness.compiled(like_opencv, images, grid),
    }
    try:
        import cv2
    except ImportError:
        print("OpenCV is not installed, so it is left out. Install chainrax[bench].")
        return found
    # Its quick loops take up to four channels.
    groups = [np.array(images[..., c : c + 4]) for c in range(0, shape[-1], 4)]
    maps = np.ascontiguousarray(coords[..., ::-1])
    flag = cv2.INTER_LINEAR if degree == 1 else cv2.INTER_CUBIC

    def run() -> list[list[np.ndarray]]:
        return [
            [cv2.remap(x, xy, None, flag) for x, xy in zip(group, maps, strict=True)]
            for group in groups
        ]

    theirs = np.concatenate([np.reshape(y, (*shape[:-1], -1)) for y in run()], -1)
    # It may round coordinates to 1/32 of a pixel.
    harness.confirm("cv2.remap", theirs, found["grid_sample"].run(), rtol=5e-2)
    return found | {"cv2.remap": harness.Contender(run, wait=id)}


def scipy_contenders(
    shape: tuple[int, ...], degree: int
) -> dict[str, harness.Contender]:
    """The value alone with its prefilter, beside SciPy's `map_coordinates`."""
    images, _, coords, _ = make_inputs(shape)
    ours = functools.partial(
        interp.sample,
        degree=degree,
        boundary="reflect",
        grid="on_grid",
        extrapolate="reflect",
    )
    planes, indices = (
        np.array(np.moveaxis(x, -1, 1), order="C") for x in (images, coords)
    )

    def run() -> list[list[np.ndarray]]:
        return [
            [
                scipy.ndimage.map_coordinates(x, at, order=degree, mode="mirror")
                for x in image
            ]
            for image, at in zip(planes, indices, strict=True)
        ]

    sample = harness.compiled(ours, images, coords)
    harness.confirm("SciPy", np.moveaxis(run(), 1, -1), sample.run())
    return {"sample": sample, "SciPy": harness.Contender(run, wait=id)}


def summarise(rows: list[dict[str, Any]]) -> dict[str, str]:
    """The least and the geometric mean of each speed-up, and the most of each cost."""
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
        ("sample", "cv2.remap"),
        ("grid_sample", "cv2.remap"),
        ("sample", "SciPy"),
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
    derived = [times for times in cases.values() if CUBIC in times]
    for name in list(derived[0])[1:] if derived else []:
        most = max(times[name] / times[CUBIC] for times in derived)
        summary[f"{name} over the {CUBIC}"] = f"at most {most:.2f} times as long"
    return summary


def main() -> None:
    options = harness.parse(__doc__, ("--brief", "only the rows beside PyTorch"))
    torch, device = harness.load_torch(options.device)
    rows, shares = [], [0.0]
    for shape in SHAPES:
        part = functools.partial
        cases = {
            **{
                f"degree {n}": part(contenders_for, shape, n, torch, device)
                for n in (1, 2, 3)
            },
            "derivatives": part(derivative_contenders, shape),
            **{
                f"prefiltered value, degree {n}": part(scipy_contenders, shape, n)
                for n in (3, 5)
            },
        }
        if len(shape) == 4:
            cases |= {
                f"value, degree {n}": part(opencv_contenders, shape, n) for n in (1, 3)
            }
        if options.brief:
            cases = {
                f"degree {n}": part(contenders_for, shape, n, torch, device, brief=True)
                for n in ((1, 3) if len(shape) == 4 else (1,))
            }
        size = 4e-6 * np.prod(shape[:-1]) * (shape[-1] + len(shape) - 2)
        for title, make in cases.items():
            if options.k in (case := f"{'x'.join(map(str, shape))}, {title}"):
                found = make()
                # SciPy takes seconds, and is too far behind for noise to matter.
                repeats = 1 if "SciPy" in found else options.repeats
                rows += harness.measure(case, found, repeats)
                native = found.keys() - {"sample, XLA only", "autodiff of gathers"}
                shares += [(found[name].scratch_mb or 0) / size for name in native]
    case = "16x224x224x3, degree 2, more points"
    if options.k in case and not options.brief:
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
