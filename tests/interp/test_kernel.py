"""The kernel against XLA operations. `make sanitize` runs this file."""

import functools
import itertools
import os
import subprocess
import sys

import chex
import jax
import numpy as np
import pytest
from scipy import ndimage

from chainrax import interp
from chainrax.interp._bspline import make_axis
from chainrax.interp._core.plan import Plan
from chainrax.interp._core.prefilter import prefilter

pytestmark = pytest.mark.usefixtures("native")

HOSTILE = [np.nan, np.inf, -np.inf, 1e30, -1e30, 3e9, -(2.0**31), 2.0**24, -0.5, 0.0]
EXTRAPOLATIONS = ["fill", "blend", "flat", "line", "periodic", "reflect"]


def wave(like):
    return jax.numpy.cos(jax.numpy.arange(like.size, dtype=like.dtype)).reshape(
        like.shape
    )


def masked(cotangent):
    return jax.numpy.where(cotangent < -0.7, 0, cotangent)


def with_gradients(function, *args, spoil=0):
    """The value and the gradients, for a cotangent that `spoil` is added to."""

    @jax.jit
    def run(spoil, *args):
        y, pull = jax.vjp(function, *args)
        return y, *pull(masked(wave(y)) + spoil)

    return run(spoil, *args)


def with_second_derivatives(function, *args, spoil=0):
    def first(*args):
        return with_gradients(function, *args, spoil=spoil)

    return jax.jit(lambda *args: jax.jvp(first, args, tuple(map(wave, args)))[1])(*args)


def assert_backends_agree(function, *args, derive=with_gradients, spoil=0):
    ours, theirs = (
        derive(lambda *a, b=backend: function(*a, b), *args, spoil=spoil)
        for backend in ("native", "xla")
    )
    tolerance = 1e3 * np.finfo(args[0].dtype).eps
    for pair in zip(ours, theirs, strict=True):
        # Which of NaN and the infinities a sum gives depends on how it is grouped.
        a, b = (np.where(np.isfinite(x), x, np.nan) for x in pair)
        size = np.abs(np.nan_to_num(b)).max(initial=1)
        np.testing.assert_allclose(a, b, atol=tolerance * size, strict=True)


def random_case(rng, dtype, rank):
    """A function of images, coordinates and a back end, and arrays for it."""

    def pick(options):
        chosen = [options[k] for k in rng.integers(len(options), size=rank)]
        return chosen if rng.random() < 0.3 else chosen[:1] * rank

    degrees = pick(range(6 if rank < 4 else 4))
    pairs = zip(
        degrees, pick(["flat", "line", "free", "periodic", "reflect"]), strict=True
    )
    options = {
        "degree": degrees,
        "boundary": [b if d < 4 or b == "periodic" else "reflect" for d, b in pairs],
        "grid": pick(["on_cell", "on_grid"]),
        "extrapolate": pick(EXTRAPOLATIONS),
        "prefilter": rng.random() < 0.4,
        "fill": rng.choice([0.0, 2.5, np.nan]),
    }
    lengths = [1, 2, 3, 4, 7, 7, 19, 19] if rank < 4 else [1, 2, 3, 4, 5, 6]
    sizes = [max(rng.choice(lengths), 4 * (b == "free")) for b in options["boundary"]]
    if rank > 3 and "blend" in options["extrapolate"]:
        options["prefilter"] = False  # Its margins would take gigabytes.
    count, channels = (
        rng.integers(1, 4),
        rng.choice([1, 1, 2, 3, 4, 5, 31, 70][: 8 if rank < 4 else 6]),
    )
    images = rng.standard_normal((count, *sizes, channels)).astype(dtype)
    coords = rng.uniform(-0.3, 1.3, (count, rng.integers(1, 300), rank)) * [[sizes]]
    coords = np.round(coords * (steps := rng.choice([4, 64]))) / steps
    # A line through 1e30 would drown every other point's part of the gradient.
    hostile = HOSTILE[:3] if "line" in options["extrapolate"] else HOSTILE
    spoilt = rng.random(coords.shape) < 0.05
    coords[spoilt] = rng.choice(hostile, spoilt.sum())
    return (
        lambda x, c, backend: interp.sample(x, c, backend=backend, **options),
        images,
        coords.astype(rng.choice([dtype, dtype, np.float64])),
    )


def sprinkled(rng, array):
    """`array`, with a few numbers that are not finite."""
    count = min(3, array.size // 8)
    array.flat[rng.integers(array.size, size=count)] = rng.choice(HOSTILE[:3], count)
    return array


CASES = int(os.environ.get("CHAINRAX_CASES", 20))
RANKS = [2, 1, 3, 2, 4, 1, 2, 3, 1, 2, 5]  # An odd number, to meet both dtypes.


def seeded_case(rng, seed):
    dtype = [np.float32, np.float64][seed % 2]
    return random_case(rng, dtype, RANKS[seed % len(RANKS)])


@pytest.mark.parametrize("seed", range(CASES))
def test_random_options_and_hostile_numbers(seed, x64):
    rng = np.random.default_rng(seed)
    function, images, coords = seeded_case(rng, seed)
    spoil = np.zeros((*coords.shape[:-1], images.shape[-1]), images.dtype)
    if seed % 4 < 2:
        images, spoil = sprinkled(rng, images), sprinkled(rng, spoil)
    assert_backends_agree(function, images, coords, spoil=spoil)


@pytest.mark.parametrize("seed", range(CASES // 5))
def test_random_options_at_second_order(seed, x64):
    rng = np.random.default_rng([seed, 2])
    function, images, coords = seeded_case(rng, seed)
    images = sprinkled(rng, images) if seed % 4 < 2 else images
    assert_backends_agree(function, images, coords, derive=with_second_derivatives)


@pytest.mark.parametrize(
    ("shape", "degree", "mode", "dtype"),
    [
        ((70, 2, 3, 1), 5, "mirror", np.float32),
        ((3, 300, 37, 3), 2, "mirror", np.float32),
        ((2, 40_001, 1), 3, "mirror", np.float32),
        ((1, 17_000, 2), 5, "grid-wrap", np.float64),
        ((1, 530, 31), 5, "mirror", np.float64),
        ((1, 9_000, 3, 1), 2, "grid-wrap", np.float32),
        ((1, 3, 9_000, 2), 4, "mirror", np.float32),
    ],
)
def test_the_prefilter_on_short_and_long_axes(shape, degree, mode, dtype, backend, x64):
    data, weights = np.random.default_rng(0).standard_normal((2, *shape), dtype)
    boundary = "periodic" if mode == "grid-wrap" else "reflect"
    spline = interp.BSpline(degree, boundary=boundary, grid="on_grid")
    axes = tuple(make_axis("test", spline, size, "fill") for size in shape[1:-1])

    @jax.jit
    def run(data):
        found, transpose = jax.vjp(lambda x: prefilter(x, Plan(axes, backend)), data)
        return found, transpose(weights)[0]

    expected, tolerance = np.float64(data), 500 * float(np.finfo(dtype).eps)
    for axis in range(1, len(shape) - 1):
        expected = ndimage.spline_filter1d(expected, degree, axis, mode=mode)
    found, transposed = run(data)
    np.testing.assert_allclose(found, expected, atol=tolerance)
    assert np.vdot(np.float64(data), transposed) == pytest.approx(
        np.vdot(expected, weights), abs=tolerance * data.size**0.5
    )
    for place in (0, shape[1] // 2, -1):
        spoilt = data.copy()
        spoilt[0, place, ..., -1] = np.nan
        is_nan = np.isnan(run(spoilt)[0])
        assert is_nan[0, ..., -1].all()
        assert is_nan.sum() == np.prod(shape[1:-1])


@pytest.mark.parametrize(
    ("degrees", "channels", "boundary", "backend"),
    [
        ((3, 3, 3, 3), 1, "reflect", "native"),
        ((1, 3, 0, 5), 9, "periodic", "native"),
        ((2, 1, 4, 1, 3), 2, "periodic", "native"),
        ((1, 1, 2, 0, 1, 1, 1), 5, "reflect", "native"),
        ((2, 3, 1, 4), 2, "periodic", "xla"),
    ],
)
def test_a_table_is_a_product_of_signals(degrees, channels, boundary, backend, x64):
    """Enough points for threads to share the table, at every order up to the second."""
    rng, rank = np.random.default_rng(0), len(degrees)
    sizes = [17, *rng.integers(2, 10 - rank, rank - 1)]
    table = rng.standard_normal((1, *sizes, channels))
    coords = rng.uniform(-0.2, 1.2, (1, 6000 if rank == 4 else 300, rank)) * [[sizes]]
    options = {"boundary": boundary, "extrapolate": boundary, "prefilter": False}

    def product(table, coords):
        factors = [table[0], [*range(rank), rank]]
        for k, size in enumerate(sizes):
            impulses, x = np.eye(size)[None], coords[..., k : k + 1]
            weights = interp.sample(impulses, x, degrees[k], **options)
            factors += [weights[0], [rank + 1, k]]
        return jax.numpy.einsum(*factors, [rank + 1, rank])[None]

    def whole(table, coords):
        return interp.sample(table, coords, degrees, backend=backend, **options)

    # XLA's loops take long to compile at second order.
    derive = with_second_derivatives if backend == "native" else with_gradients
    results = [derive(f, table, coords) for f in (whole, product)]
    chex.assert_trees_all_close(*results, atol=1e-10)


@pytest.mark.parametrize(("channels", "degree"), [(1, 3), (2, 1), (9, 2)])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_threads_share_one_signal(channels, degree, is_sorted):
    rng = np.random.default_rng(0)
    signal = rng.standard_normal((1, 301, channels), np.float32)
    coords = np.float32(rng.uniform(-9, 310, (1, 40_000, 1)))
    assert_backends_agree(
        lambda x, c, backend: interp.sample(
            x, c, degree, prefilter=False, backend=backend
        ),
        signal,
        np.sort(coords, axis=1) if is_sorted else coords,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "channels", "boundary"),
    [((300, 270), 3, "line"), ((70, 9, 8), 9, "periodic")],
)
def test_threads_share_one_image_and_give_the_same_bits(shape, channels, boundary):
    rng = np.random.default_rng(0)
    images = rng.standard_normal((1, *shape, channels), np.float32)
    coords = np.float32(rng.uniform(-0.1, 1.1, (1, 40_000, len(shape))) * [[shape]])

    def function(x, c, backend="native"):
        return interp.sample(
            x, c, 3, boundary=boundary, extrapolate=boundary, backend=backend
        )

    assert_backends_agree(function, images, coords)
    first, second = (with_gradients(function, images, coords) for _ in range(2))
    assert all(map(np.array_equal, first, second))


@pytest.mark.parametrize("rank", [1, 2, 4])
def test_indexed_axes(rank):
    rng = np.random.default_rng(0)
    data = rng.standard_normal((3, *[5] * rank, 2), np.float32)
    spec = [
        interp.NoInterp(),
        *[interp.BSpline(2 if rank < 4 else 1)] * rank,
        interp.NoInterp(),
    ]
    first, last = rng.integers(-1, 4, (2, 200))

    def function(data, points, backend):
        return interp.interpolate(data, spec, fill=7.0, backend=backend)(
            first, *points, last
        )

    assert_backends_agree(function, data, np.float32(rng.uniform(-1, 5, (rank, 200))))


def run_python(code, **environment):
    command = [sys.executable, *code]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_the_baseline_instruction_set():
    arguments = ["-m", "pytest", "-qp", "no:cacheprovider", __file__, "-k", "random"]
    run_python(arguments, CHAINRAX_ISA="baseline", CHAINRAX_CASES="5")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "environment", "reason"),
    [
        ("", {"CHAINRAX_KERNEL": __file__}, "could not be loaded"),
        ("library._find = lambda: None", {}, "was not built"),
        ("library._running_ffi_version = lambda: (0, 0)", {}, "was built for"),
    ],
)
def test_an_unsuitable_kernel_falls_back_to_xla(setup, environment, reason):
    code = f"""
import numpy as np, pytest
from chainrax import interp
from chainrax.interp._backends import loader as library
{setup}
args = np.ones((1, 3, 3, 1)), np.ones((1, 1, 2))
assert abs(interp.sample(*args).item() - 1) < 1e-6
with pytest.raises(ValueError, match="{reason}"):
    interp.sample(*args, backend="native")
print(interp.backend_info().name)
"""
    assert run_python(["-c", code], **environment).strip() == "xla"


def test_a_malformed_call_raises():
    # Only this path formats text, in the kernel's own copy of the C++ library.
    call = jax.ffi.ffi_call("chainrax_prefilter", jax.ShapeDtypeStruct((3,), "float32"))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"number of .* but got 0"):
        call().block_until_ready()


USUAL = [
    *(
        functools.partial(
            interp.sample, prefilter=False, fill=2.5, extrapolate=mode, grid=grid
        )
        for mode in ["fill", "blend", "flat", "periodic", "reflect"]
        for grid in ["on_cell", "on_grid"]
    ),
    *(
        functools.partial(interp.grid_sample, padding_mode=mode, align_corners=align)
        for mode in ["zeros", "border", "reflection"]
        for align in [False, True]
    ),
]
TORCH_MODES = {0: "nearest", 1: "bilinear", 3: "bicubic"}
# kernel/fused.cc has a loop for each rank, degree and number of channels.
SHAPES = [
    *itertools.product([1, 2, 3], range(4), [1, 2, 3, 4, 13]),
    *itertools.product([1, 2, 3], [4, 5], [3, 13]),
    *[(1, 2, 6), (2, 3, 6), (3, 1, 6)],
]


def with_forward_mode(function, *args, spoil):
    def run(spoil, *args):
        moved = jax.jvp(function, args, tuple(map(wave, args)))[1]
        return *with_gradients(function, *args, spoil=spoil), moved

    return jax.jit(run)(spoil, *args)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=[pytest.mark.slow] * (seed % 6 != 0))
        for seed in range(max(len(SHAPES), CASES))
    ],
)
def test_the_fused_loops(seed, x64):
    """Float32 at one degree, with blocks of points inside, outside and not finite."""
    rng = np.random.default_rng([seed, 3])
    rank, degree, channels = SHAPES[seed % len(SHAPES)]
    has_mode = rank > 1 and degree in TORCH_MODES and (rank, degree) != (3, 3)
    sample = USUAL[rng.integers(len(USUAL) if has_mode else 10)]
    sizes = rng.choice([degree + 1, 9, 17], rank)
    images = rng.standard_normal((2, *sizes, channels), np.float32)
    # Eighths hit knots, ties and ends exactly.
    coords = np.float32(rng.integers(-24, 8 * sizes + 17, (2, 389, rank)) / 8)
    coords[:, :128] = np.clip(coords[:, :128], 0, sizes - 1)
    coords[0, 200, 0] = rng.choice(HOSTILE[:3])
    if sample.func is interp.grid_sample:
        options = {"mode": TORCH_MODES[degree], "channels_first": False}
        coords = coords.reshape(2, *[1] * (rank - 1), -1, rank) / 4 - 1
    else:
        ends = ["reflect"] if degree > 3 else ["reflect", "line", "flat"]
        options = {"degree": degree, "boundary": str(rng.choice(ends))}
    spoil = np.zeros((*coords.shape[:-1], channels), np.float32)
    sprinkled(rng, images[1]), sprinkled(rng, spoil[1])

    def function(images, coords, backend):
        if backend == "xla" and seed % 11:
            # These take the kernel's general loops, and compile far sooner.
            coords, backend = coords.astype(np.float64), "native"
        return sample(images, coords, backend=backend, **options)

    assert_backends_agree(
        function, images, coords, derive=with_forward_mode, spoil=spoil
    )


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("sizes", [(301,), (40, 9), (18, 2, 5)], ids=str)
def test_the_linear_loops(sizes, channels, x64):
    """Every kind of end against the general loops, with two threads on one image."""
    rng, rank = np.random.default_rng(channels), len(sizes)
    images = rng.standard_normal((1, *sizes, channels), np.float32)
    coords = rng.integers(-12, 8 * np.array(sizes) + 5, (40_003, rank)) / 8
    coords = np.float32(coords[np.argsort(coords[:, 0])][None])
    coords[0, 200, 0] = np.nan
    spoil = np.zeros((1, coords.shape[1], channels), np.float32)
    images.flat[images.size // 5], spoil[0, 30_000] = np.inf, np.nan

    def function(images, coords, backend):
        coords = coords.astype(np.float64) if backend == "xla" else coords
        read = functools.partial(interp.sample, degree=1, backend="native")
        spread = interp.splat(read(images, coords, boundary="line"), coords, sizes)
        return jax.numpy.concatenate(
            [
                read(images, coords, boundary="reflect", fill=2.5),
                read(spread, coords, grid="on_grid", extrapolate="flat") / 100,
            ]
        )

    assert_backends_agree(function, images, coords, spoil=spoil)


@pytest.mark.parametrize(
    ("shape", "degree"), [((300, 270, 3), 1), ((130, 90, 9), 3), ((60, 40, 30, 1), 2)]
)
def test_threads_share_one_image_under_a_warp(shape, degree):
    rng, rank = np.random.default_rng(0), len(shape) - 1
    images = rng.standard_normal((1, *shape), np.float32)
    warp = 1.1 * np.eye(rank) + 0.03 * rng.standard_normal((rank, rank))
    coords = np.float32(np.moveaxis(np.indices(shape[:-1]), 0, -1) @ warp - 4)[None]

    def function(x, c, backend):
        return interp.sample(
            x, c, degree, prefilter=False, extrapolate="flat", backend=backend
        )

    assert_backends_agree(function, images, coords)
