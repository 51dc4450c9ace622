"""Seeded samplings of every kind, and how far a back end is from float64 on them."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from chainrax import interp

NOT_FINITE = [np.nan, np.inf, -np.inf]
HOSTILE = [*NOT_FINITE, 1e30, -1e30, 3e9, -(2.0**31), 2.0**24, -0.5, 0.0]
KINDS = ["sample", "sample", "splat", "sample", "torch", "mapped", "scipy"]
BOUNDARIES = ["flat", "line", "free", "periodic", "reflect"]
EXTRAPOLATIONS = ["fill", "blend", "flat", "line", "periodic", "reflect"]
SCIPY_MODES = ["constant", "grid-constant", "nearest", "mirror", "wrap", "grid-wrap"]
# Each way to divide channels among threads.
CHANNELS = [3, 1, 32, 2, 6, 4, 70, 12, 5, 260, 1]
# In units of epsilon times the largest element of a result.
TOLERANCE = 300


@dataclasses.dataclass
class Case:
    """`function(data, coords, backend=...)`, and its arguments."""

    title: str
    function: Callable[..., jax.Array]
    data: np.ndarray
    coords: np.ndarray
    has_nans: bool
    is_second_order: bool


def _spline_options(seed, rank, rng):
    """Neighbouring seeds and axes go through the options in turn."""
    turns = [seed + 2 * k + seed // 6 * k for k in range(rank)]
    degrees = [turn % (6 if rank < 5 else 4) for turn in turns]
    ends = [BOUNDARIES[(turn + seed // 30) % 5] for turn in turns]
    return {
        "degree": degrees,
        "boundary": [
            end if degree < 4 or end == "periodic" else "reflect"
            for degree, end in zip(degrees, ends, strict=True)
        ],
        "grid": rng.choice(["on_cell", "on_grid"], rank).tolist(),
        "extrapolate": rng.choice(EXTRAPOLATIONS, rank).tolist(),
        "prefilter": seed % 8 == 3,
    }


def _mapped(function, data, coords, backend):
    """Two batch axes, each of which one operand lacks."""
    one = functools.partial(function, backend=backend)
    over_points = jax.vmap(lambda x, c: one(x, c[:1]), (None, 0))
    return jax.vmap(over_points, (0, None))(
        jnp.stack([data, 2 * data]), jnp.stack([coords, coords[:, ::-1]])
    )


def random_case(seed):
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    dtype = np.float64 if seed % 3 == 2 else np.float32
    rank = 2 + seed % 2 if kind == "torch" else [2, 3, 1, 2, 4, 2, 1, 3, 5][seed % 9]
    options = _spline_options(seed, rank, rng)
    lengths = [1, 2, 3, 4, 5, 7, 19, 45, 300][: [9, 8, 7, 6, 5][rank - 1]]
    sizes = [
        int(max(rng.choice(lengths), 4 * (end == "free")))
        for end in options["boundary"]
    ]
    if rank > 3:  # The margins of a blend would fill the memory.
        options["extrapolate"] = [
            x.replace("blend", "fill") for x in options["extrapolate"]
        ]
    count, channels = 1 + seed % 3, CHANNELS[seed % len(CHANNELS)] if rank < 4 else 2
    points = [(rng.integers(30, 300),), (rng.integers(3, 12), rng.choice([8, 29, 33]))]
    points = points[seed // 2 % 2]
    data = rng.standard_normal((count, *sizes, channels))
    # Eighths hit knots, ties and ends exactly, in either precision.
    coords = rng.integers(-20, 8 * np.array(sizes) + 13, (count, *points, rank)) / 8
    coords = np.where(rng.random(coords.shape) < 0.2, coords, coords % sizes - 0.5)
    # A line through 1e30 would drown every other point's part of the gradient.
    hostile = NOT_FINITE if "line" in options["extrapolate"] else HOSTILE

    if kind == "splat":
        data = rng.standard_normal((count, *points, channels))
        function = functools.partial(interp.splat, shape=sizes, **options)
    elif kind == "torch":
        modes = ["bilinear", "nearest", "bicubic"][: 5 - rank]
        options = {
            "mode": modes[seed // 14 % len(modes)],
            "padding_mode": str(rng.choice(["zeros", "border", "reflection"])),
            "align_corners": bool(rng.integers(2)),
            "channels_first": False,
        }
        coords = rng.integers(-24, 25, (count, *[3] * (rank - 1), 30, rank)) / 16
        function, hostile = functools.partial(interp.grid_sample, **options), NOT_FINITE
    elif kind == "scipy":
        data, coords = data[0, ..., 0], np.moveaxis(coords[0], -1, 0)
        options = {
            "order": options["degree"][0],
            "mode": str(rng.choice(SCIPY_MODES[:: 1 if rank < 4 else 3])),
            "prefilter": options["prefilter"],
        }
        function = functools.partial(interp.map_coordinates, **options)
    else:
        options["fill"] = float(rng.choice([0, 2.5, np.nan]))
        function = functools.partial(interp.sample, **options)
        if kind == "mapped":
            function = functools.partial(_mapped, function)

    is_spoilt = rng.random(coords.shape) < 0.02
    coords[is_spoilt] = rng.choice(hostile, is_spoilt.sum())
    if has_nans := seed % 5 in (1, 3):
        count = min(3, data.size // 8)
        data.flat[rng.integers(data.size, size=count)] = rng.choice(NOT_FINITE, count)
    return Case(
        f"{kind}, {data.shape} {np.dtype(dtype)} at {coords.shape}, {options}",
        function,
        data.astype(dtype),
        coords.astype(np.float32).astype(np.float64 if seed % 4 == 1 else dtype),
        has_nans,
        is_second_order=seed % 4 == 2,
    )


def _wave(like):
    """Not smooth, so that a misplaced element shows, and the same in each precision."""
    return jnp.asarray((np.arange(like.size) * 7 % 23 - 11) / 8, like.dtype).reshape(
        like.shape
    )


def derivatives(case, backend):
    """The value and both gradients, and for some cases their jvp too."""

    def first(*args):
        y, pullback = jax.vjp(functools.partial(case.function, backend=backend), *args)
        cotangent = _wave(y)
        if case.has_nans:
            cotangent = cotangent.at[tuple(n // 2 for n in y.shape)].set(np.nan)
        return y, *pullback(cotangent)

    def second(*args):
        return jax.jvp(first, args, tuple(map(_wave, args)))

    return jax.jit(second if case.is_second_order else first)


def distance(found, expected, dtype):
    """In the units of `TOLERANCE`. It is infinite if they have NaNs in other places."""
    # Which of NaN and the infinities a sum gives depends on how it is grouped.
    found, expected = np.asarray(found), np.asarray(expected)
    is_finite = np.isfinite(expected)
    if not np.array_equal(np.isfinite(found), is_finite):
        return np.inf
    found, expected = found[is_finite], expected[is_finite]
    unit = np.abs(expected).max(initial=1) * np.finfo(dtype).eps
    return float(np.abs(found - expected).max(initial=0) / unit)


def error(case, backend, reference="auto"):
    """The `distance` of the worst result from that of the CPU in float64."""
    with jax.enable_x64(True):
        found = derivatives(case, backend)(case.data, case.coords)
        with jax.default_device(jax.devices("cpu")[0]):
            wide = np.float64(case.data), np.float64(case.coords)
            expected = derivatives(case, reference)(*wide)
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    return max(distance(*pair, case.data.dtype) for pair in pairs)
