import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from chainrax import interp
from tests.interp.cases import COORDS, EXTRAPOLATIONS, IMAGES, gradients


@pytest.mark.parametrize("extrapolate", ["fill", "blend"])
def test_a_nan_fill_stays_outside(extrapolate, backend):
    options = {
        "fill": np.nan,
        "extrapolate": extrapolate,
        "grid": "on_grid",
        "backend": backend,
    }
    inside = ((COORDS >= 0) & (np.array([5, 6]) >= COORDS)).all(-1)
    values = interp.sample(IMAGES, COORDS, **options)
    np.testing.assert_array_equal(np.isfinite(values).all(-1), inside)
    chex.assert_tree_all_finite(gradients(IMAGES, COORDS, **options))


def test_blend_fades_where_fill_cuts():
    ones, point = np.ones((1, 3, 1), np.float32), np.float32([[[-0.75]]])
    assert interp.sample(ones, point, 1).item() == 0
    assert interp.sample(ones, point, 1, extrapolate="blend").item() == 0.25


@pytest.mark.parametrize("extrapolate", EXTRAPOLATIONS)
def test_a_lost_point_spoils_no_other(extrapolate, backend):
    options = {"extrapolate": extrapolate, "backend": backend}
    spoilt = np.concatenate([COORDS, np.full((2, 1, 2), np.nan, np.float32)], axis=1)
    clean = np.nan_to_num(spoilt)

    @jax.jit
    def pull(coords, last):
        weights = jnp.ones((2, 10, 2)).at[:, -1].set(last)
        return jax.vjp(functools.partial(interp.sample, **options), IMAGES, coords)[1](
            weights
        )

    found = pull(spoilt, 1.0)
    chex.assert_trees_all_close(found, pull(clean, 0.0), atol=1e-5)
    assert not np.asarray(found[1])[:, -1].any()


@pytest.mark.parametrize(
    ("images", "coords", "result"),
    [
        ("bfloat16", "float32", "bfloat16"),
        ("uint8", "int32", "float32"),
        ("float32", "float64", "float32"),
        ("float64", "float16", "float64"),
    ],
)
def test_dtypes(images, coords, result, x64):
    stripes = jnp.asarray(np.arange(1200).reshape(1, 600, 2, 1) // 2 % 2, images)
    points = jnp.asarray([[[555, 1], [556, 0]]], coords)
    values = interp.sample(stripes, points, 1)
    assert (values.dtype, values.ravel().tolist()) == (jnp.dtype(result), [1, 0])


@pytest.mark.parametrize(
    ("count", "points", "channels"), [(0, 3, 1), (2, 0, 1), (2, 3, 0)]
)
def test_empty_arrays(count, points, channels, backend):
    images, coords = jnp.ones((count, 4, 4, channels)), jnp.ones((count, points, 2))
    assert interp.sample(images, coords, backend=backend).shape == (
        count,
        points,
        channels,
    )
    assert not any(g.any() for g in gradients(images, coords, backend=backend))


@pytest.mark.parametrize("degree", range(6))
def test_an_axis_of_length_one_is_constant(degree):
    values = interp.sample(
        jnp.full((1, 1, 1, 1), 3.0), jnp.full((1, 1, 2), 0.3), degree
    )
    np.testing.assert_allclose(values, 3, rtol=1e-6)


def test_a_nan_that_no_point_takes_does_not_trip_debug_nans():
    with jax.debug_nans(True):
        chex.assert_tree_all_finite(gradients(IMAGES, COORDS, extrapolate="flat"))
        assert jax.grad(interp.interpolate(jnp.arange(4.0)))(1.5) == pytest.approx(1)


@pytest.mark.parametrize("extrapolate", ["fill", "blend"])
def test_each_channel_has_its_own_fill(extrapolate, backend):
    f = functools.partial(
        interp.sample, coords=COORDS, extrapolate=extrapolate, backend=backend
    )
    expected = [f(IMAGES[..., :1], fill=2.5), f(IMAGES[..., 1:], fill=np.nan)]
    np.testing.assert_allclose(
        f(IMAGES, fill=[2.5, np.nan]), np.concatenate(expected, -1), atol=1e-5
    )


def test_one_grid_serves_a_batch(backend):
    options = {"degree": 1, "backend": backend}
    d_images, d_coords = gradients(IMAGES, COORDS[[0, 0]], **options)
    chex.assert_trees_all_close(
        gradients(IMAGES, COORDS[:1], **options),
        (d_images, d_coords.sum(0, keepdims=True)),
        atol=1e-5,
    )


def test_one_grid_is_not_copied_for_each_image(native):
    images, grid = jnp.ones((64, 32, 32, 1)), interp.identity_grid((32, 32))[None]
    for f in (interp.sample, interp.grid_sample):
        program = jax.jit(f).lower(images, grid).compile()
        assert program.memory_analysis().temp_size_in_bytes < 1.5 * images.nbytes


def test_the_identity_grid_reads_each_pixel():
    grid = interp.identity_grid(IMAGES.shape[1:-1])
    assert (grid.shape, grid.dtype) == ((6, 7, 2), np.float32)
    np.testing.assert_allclose(interp.sample(IMAGES, grid[None]), IMAGES, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "is_plain"),
    [
        ((2, 3, 24, 32), False),
        ((2, 64, 16, 16), False),
        ((2, 64, 24, 32), False),
        ((2, 16, 16, 16), False),
        ((1, 1, 4, 4), False),
        ((2, 1, 8, 24, 32), False),
        ((2, 24, 32, 3), True),
        ((2, 24, 32, 4), True),
        ((2, 1, 1, 64), False),
        ((2, 16, 16, 64), True),
        ((1, 2, 2, 1), True),
    ],
)
def test_shapes_that_may_be_pytorch_s_need_their_layout_stated(shape, is_plain):
    rank = len(shape) - 2
    images, theta = np.ones(shape), np.ones((shape[0], rank, rank + 1))

    def warp(size, **options):
        grid = interp.affine_grid(theta, size, **options)
        return interp.grid_sample(images, grid, **options)

    for flag in (False, True):
        assert (
            jax.eval_shape(lambda f=flag: warp(shape, channels_first=f)).shape == shape
        )
    for size in (shape, [7] * rank):
        if is_plain:
            assert jax.eval_shape(lambda s=size: warp(s)).shape[-1] == shape[-1]
            continue
        with pytest.raises(ValueError, match=r"may be PyTorch's.*channels_first=True"):
            jax.eval_shape(lambda s=size: warp(s))


def test_a_grid_of_the_image_s_own_size_shows_the_layout():
    def read(shape, out):
        return jax.eval_shape(interp.grid_sample, np.ones(shape), np.ones((1, *out, 2)))

    assert read((1, 8, 12, 20), (8, 12)).shape == (1, 8, 12, 20)
    with pytest.raises(ValueError, match="may be PyTorch's"):
        read((1, 5, 6, 3), (6, 3))
