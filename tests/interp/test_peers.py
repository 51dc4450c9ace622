"""Against SciPy and PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.interpolate
import scipy.ndimage

from chainrax import interp

MODES = [
    "constant",
    "grid-constant",
    "nearest",
    "mirror",
    "reflect",
    "wrap",
    "grid-wrap",
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", range(6))
@pytest.mark.parametrize(("shape", "prefilter"), [((13, 300), True), ((12,), False)])
def test_map_coordinates(shape, prefilter, order, mode, x64):
    rng = np.random.default_rng(order)
    data = rng.standard_normal(shape)
    halves = np.arange(-80, 80) / 2
    coords = [np.r_[halves, rng.uniform(-n - 20, 2 * n + 20, 600)] for n in shape]
    options = {"order": order, "mode": mode, "cval": 1.5, "prefilter": prefilter}
    np.testing.assert_allclose(
        interp.map_coordinates(data, coords, **options),
        scipy.ndimage.map_coordinates(data, coords, **options),
        atol=1e-8,
        rtol=0,
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.complex128])
def test_map_coordinates_keeps_the_dtype(dtype, x64):
    rng = np.random.default_rng(0)
    data = (rng.integers(0, 2, (14, 15)) * 255).astype(dtype)
    data = data + 1j * data[::-1] if dtype is np.complex128 else data
    coords = rng.uniform(-1, 15, (2, 50))
    expected = scipy.ndimage.map_coordinates(data, coords)
    np.testing.assert_allclose(
        interp.map_coordinates(data, coords), expected, atol=1e-8, strict=True
    )


@pytest.mark.parametrize(
    ("boundary", "name"),
    [("line", "natural"), ("flat", "clamped"), ("free", "not-a-knot")],
)
@pytest.mark.parametrize("size", [5, 257, 1_000_000])
def test_long_cubics(size, boundary, name, x64):
    data = np.random.default_rng(0).standard_normal(size)
    x = np.r_[np.linspace(0, 4, 9), np.linspace(0, size - 1, 99), size - 1.5]
    spline = interp.interpolate(
        data, interp.BSpline(3, boundary=boundary, grid="on_grid")
    )
    expected = scipy.interpolate.CubicSpline(np.arange(size), data, bc_type=name)
    np.testing.assert_allclose(spline(x), expected(x), atol=1e-9)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "spatial"),
    [
        *((mode, (8, 5)) for mode in ("nearest", "bilinear", "bicubic")),
        *((mode, (4, 3, 5)) for mode in ("nearest", "bilinear")),
        ("bilinear", (1, 2)),
        ("bicubic", (1, 3)),
    ],
)
@pytest.mark.parametrize("choice", ["auto", "xla"])
def test_grid_sample(mode, spatial, padding_mode, align_corners, choice, x64):
    torch = pytest.importorskip("torch")
    rng, rank = np.random.default_rng(0), len(spatial)
    images = rng.standard_normal((2, *spatial, 3))
    grid = rng.uniform(-3.5, 3.5, (2, *[6] * rank, rank)) * rng.choice(
        [1, 0.3], (2, *[6] * rank, 1)
    )
    grid[0] = np.round(grid[0].clip(-1.3, 1.3) * 8) / 8  # knots, edges and ties
    cotangent = rng.standard_normal((*grid.shape[:-1], 3))
    options = mode, padding_mode, align_corners

    inputs = [torch.tensor(x, requires_grad=True) for x in (images, grid)]
    value = torch.nn.functional.grid_sample(
        inputs[0].movedim(-1, 1), inputs[1], *options
    ).movedim(1, -1)
    expected = (
        value.detach(),
        *torch.autograd.grad(value, inputs, torch.tensor(cotangent)),
    )

    @jax.jit
    def ours(*args):
        y, pull = jax.vjp(
            lambda *a: interp.grid_sample(*a, *options, backend=choice), *args
        )
        return y, *pull(cotangent)

    for a, b in zip(ours(images, grid), expected, strict=True):
        np.testing.assert_allclose(a, b.numpy(), atol=1e-10)


@pytest.mark.filterwarnings("ignore:Since version")
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("spatial", [(3, 5), (1, 4), (2, 3, 4)])
def test_affine_grid(spatial, align_corners):
    torch = pytest.importorskip("torch")
    rank = len(spatial)
    theta = jax.random.normal(jax.random.key(0), (2, rank, rank + 1), jnp.float32)
    expected = torch.nn.functional.affine_grid(
        torch.tensor(np.array(theta)), (2, 7, *spatial), align_corners
    )
    for size in (spatial, (2, *spatial, 7)):
        actual = interp.affine_grid(theta, size, align_corners, channels_first=False)
        np.testing.assert_allclose(actual, expected.numpy(), atol=1e-5, strict=True)


@pytest.mark.parametrize("spatial", [(5, 6), (4, 5, 6)])
def test_a_port_that_keeps_channels_first(spatial):
    torch = pytest.importorskip("torch")
    rng, rank = np.random.default_rng(0), len(spatial)
    images = rng.standard_normal((2, 3, *spatial), np.float32)
    theta = rng.standard_normal((2, rank, rank + 1), np.float32)
    grid = torch.nn.functional.affine_grid(torch.tensor(theta), images.shape, False)
    expected = torch.nn.functional.grid_sample(
        torch.tensor(images), grid, align_corners=False
    )
    grid = interp.affine_grid(theta, images.shape, channels_first=True)
    actual = interp.grid_sample(images, grid, channels_first=True)
    np.testing.assert_allclose(actual, expected.numpy(), atol=1e-4, strict=True)


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "rank"),
    [("nearest", 2), ("bilinear", 2), ("bicubic", 2), ("nearest", 3), ("bilinear", 3)],
)
@pytest.mark.parametrize(
    ("align_corners", "choice"),
    [(False, "auto"), pytest.param(True, "xla", marks=pytest.mark.slow)],
)
def test_grid_sample_at_nan_and_infinity(
    mode, rank, padding_mode, align_corners, choice
):
    torch = pytest.importorskip("torch")
    images = np.random.default_rng(0).standard_normal((1, 1, *[4] * rank), np.float32)
    places = np.float32([np.nan, np.inf, -np.inf, 0.3, 7.1])
    grid = np.stack(np.meshgrid(*[places] * rank), -1)[None]
    options = mode, padding_mode, align_corners
    # Values only: PyTorch's backward pass can crash on a NaN coordinate.
    expected = torch.nn.functional.grid_sample(
        *map(torch.tensor, (images, grid)), *options
    )
    actual = interp.grid_sample(
        images, grid, *options, channels_first=True, backend=choice
    )
    np.testing.assert_allclose(actual, expected.numpy(), atol=1e-5)
