"""A point finds its window exactly, and reads and writes nothing else."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from chainrax import interp
from chainrax.interp._core.evaluate import sample_coefficients
from chainrax.interp._core.plan import Axis, Plan

NAN = np.float32("nan")


@pytest.mark.parametrize("channels", [1, 5])
@pytest.mark.parametrize(
    "function",
    [
        functools.partial(interp.grid_sample, mode="bilinear"),
        functools.partial(interp.grid_sample, mode="bicubic", padding_mode="border"),
        lambda x, c, backend: interp.sample(
            x, 3 + 4 * c, (5, 1), boundary="reflect", prefilter=False, backend=backend
        ),
    ],
)
def test_a_nan_goes_only_where_there_is_a_weight(function, channels, backend):
    rng = np.random.default_rng(0)
    coords = np.float32(rng.uniform(-1.3, 1.3, (1, 1, 150, 2)))
    pixels = np.eye(49, dtype=np.float32).reshape(49, 7, 7, 1).repeat(channels, -1)
    points = np.eye(150, dtype=np.float32).reshape(150, 1, 150, 1).repeat(channels, -1)

    def f(images):
        return function(images, coords.repeat(len(images), 0), backend=backend)

    has_weight = np.asarray(f(pixels))[:, 0, :, 0] != 0
    # A weight of 1e-10 may round to zero, but is still in the window.
    reads = np.isnan(f(np.where(pixels, NAN, 1)))[:, 0, :, 0]
    assert (reads >= has_weight).all()
    assert (reads > has_weight).mean() < 0.005
    transpose = jax.linear_transpose(f, np.ones((150, 7, 7, channels), np.float32))
    (written,) = transpose(np.where(points, NAN, 1))
    np.testing.assert_array_equal(np.isnan(written)[..., 0].reshape(150, 49).T, reads)


def test_a_nan_stays_out_of_the_corner_and_of_a_narrow_axis(backend):
    image = np.ones((1, 4, 4, 1), np.float32)
    image[0, 1, 1] = NAN
    corner = interp.grid_sample(image, np.full((1, 1, 1, 2), -0.9), backend=backend)
    assert corner.item() == pytest.approx(0.49, abs=1e-5)
    volume = np.ones((1, 8, 8, 8, 1), np.float32)
    volume[0, :, :, 5] = NAN
    points = np.float32([[[3.2, 3.2, z + 0.5] for z in range(1, 7)]])
    spoilt = np.isnan(interp.sample(volume, points, (3, 3, 1), backend=backend))
    assert np.flatnonzero(spoilt).tolist() == [3, 4]


@pytest.mark.parametrize(
    ("shape", "boundary"),
    [
        ((9, 1), "line"),
        ((6, 5, 3), "reflect"),
        ((5, 4, 9), "periodic"),
        ((3, 4, 3, 3, 1), "flat"),
    ],
)
def test_a_known_sample_beside_a_hole_reads_back(shape, boundary, backend):
    rng = np.random.default_rng(0)
    data = rng.standard_normal((1, *shape), np.float32)
    is_hole = rng.random(data.shape) < 0.3
    data[is_hole] = rng.choice([NAN, np.inf, -np.inf], is_hole.sum())
    grid = interp.identity_grid(shape[:-1])[None]

    @jax.jit
    def run(data):
        y, pull = jax.vjp(
            lambda x: interp.sample(x, grid, 1, boundary=boundary, backend=backend),
            data,
        )
        return y, *pull(y)

    for found in run(data):
        np.testing.assert_array_equal(found, data)


@pytest.mark.parametrize("channels", [2, 9])
def test_a_masked_loss_has_the_gradients_of_data_without_holes(channels, backend):
    rng = np.random.default_rng(0)
    whole = rng.standard_normal((1, 7, 8, channels), np.float32)
    patchy = np.where(rng.random(whole.shape) < 0.1, NAN, whole)
    coords = np.float32(rng.uniform(-1, 8, (1, 200, 2)))
    read = functools.partial(
        interp.sample, degree=1, extrapolate="flat", backend=backend
    )
    is_known = np.isfinite(read(patchy, coords))
    assert 0.5 < is_known.mean() < 0.9

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1))
    def gradients(data, coords):
        return (jnp.where(is_known, read(data, coords), 0) ** 2).sum()

    chex.assert_trees_all_close(
        *(gradients(x, coords) for x in (patchy, whole)), atol=1e-4
    )


@pytest.mark.parametrize("padding", ["border", "reflection"])
def test_a_point_on_the_last_pixel_reads_only_that(padding, backend):
    image = np.float32([1, 2, np.inf, 4]).reshape(1, 1, 4, 1)
    grid = np.float32([[[[1, 0]]]])
    assert (
        interp.grid_sample(image, grid, "bilinear", padding, True, backend=backend) == 4
    )


def picked(size, x, backend, *, degree=0, extrapolate="fill", shift=0):
    """The index, modulo 4096, that coordinates `x` read along a long axis."""
    domain, anchors = (-0.5, size - 0.5), (0, size - 1)
    long = Axis(size, degree, "symmetric", domain, anchors, extrapolate, (shift, 1, 0))
    plan = Plan((Axis(1, 0, "edge", (0, 0), (0, 0), "flat"), long), backend)

    @jax.jit
    def run(x):
        data = (jnp.arange(size) % 4096).astype(jnp.float32).reshape(1, size, 1)
        coords = jnp.stack([jnp.zeros_like(x), x], -1)
        return sample_coefficients(data, coords, jnp.float32(-1), plan=plan, batch=0)

    return np.ravel(run(x)).tolist()


@pytest.mark.parametrize("degree", [0, 2])
def test_even_degrees_beyond_two_to_the_23(degree, backend):
    x = np.float32(2**23 + np.array([1, 2, 3, 10]))
    found = picked(2**23 + 10, x, backend, degree=degree)
    assert found == pytest.approx([1, 2, 3, -1], abs=1e-5)


def test_integer_coordinates_are_exact(backend):
    x = np.int32([2**24 + 1, 2**24 + 3, -1])
    assert picked(2**24 + 4, x, backend) == [1, 3, -1]
    x = np.int32([2**31 - 1, -(2**30) - 1])
    assert picked(10, x, backend, extrapolate="periodic") == [7, 5]


def test_a_point_is_located_in_the_precision_of_its_coordinates(backend):
    below_a_half = np.nextafter(np.float32([0.5]), np.float32(0))
    assert picked(9, below_a_half, backend) == [0]
    assert picked(9, below_a_half, backend, shift=4) == [4]
    with jax.enable_x64(True):
        assert picked(9, np.array([2.5 - 1e-12, 2.5]), backend) == [2, 3]


@pytest.mark.parametrize("degree", [2, 3, 4, 5])
def test_no_weight_is_negative(degree, backend):
    near_knots = np.arange(4, 14)[:, None] / 2 + np.linspace(-0.02, 0.02, 99)[None]
    coords = np.float32(np.stack([near_knots, near_knots], -1).reshape(1, -1, 2))
    impulse = np.zeros((1, 9, 9, 1), np.float32)
    impulse[0, 3, 3] = 1
    options = {"boundary": "reflect", "prefilter": False, "backend": backend}
    assert interp.sample(impulse, coords, degree, **options).min() == 0
