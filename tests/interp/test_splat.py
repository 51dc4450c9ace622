import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import BSpline

import chainrax as cr
from chainrax import interp
from tests.interp.cases import COORDS, IMAGES

VALUES = np.random.default_rng(1).standard_normal((2, 9, 2), np.float32)


def bell(degree, x):
    knots = np.arange(degree + 2) - (degree + 1) / 2
    return np.nan_to_num(BSpline.basis_element(knots, extrapolate=False)(x))


@pytest.mark.parametrize("degree", range(6))
def test_each_point_adds_a_b_spline(degree):
    rows, columns = (
        bell(degree, COORDS[..., k, None] - np.arange(n)) for k, n in enumerate((6, 7))
    )
    np.testing.assert_allclose(
        interp.splat(VALUES, COORDS, (6, 7), degree),
        np.einsum("npc,nph,npw->nhwc", VALUES, rows, columns),
        atol=1e-5,
    )


@pytest.mark.parametrize("rank", [1, 3])
def test_inner_points_keep_their_mass_and_lost_ones_vanish(rank):
    coords = np.float32(np.random.default_rng(0).uniform(1, 3, (1, 4, 5, rank)))
    coords[0, 0, :3, 0] = np.nan, np.inf, -40
    image = interp.splat(np.ones((3, 4, 5, 1), np.uint8), coords, [5] * rank, 3)
    assert image.shape == (3, *[5] * rank, 1)
    assert image.min() >= 0
    np.testing.assert_allclose(image.reshape(3, -1).sum(1), 17, rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"degree": (1, 3), "extrapolate": "blend", "prefilter": True},
        {"extrapolate": "periodic", "boundary": "periodic", "prefilter": False},
    ],
)
def test_it_is_the_transpose_of_sample(options):
    options, values = {"degree": 2} | options, VALUES * (1 - 2j)
    np.testing.assert_allclose(
        (np.asarray(interp.splat(values, COORDS, (6, 7), **options)) * IMAGES).sum(),
        (np.asarray(interp.sample(IMAGES, COORDS, **options)) * values).sum(),
        rtol=1e-4,
    )


@pytest.mark.slow
def test_both_modes_against_finite_differences(backend):
    f = functools.partial(interp.splat, shape=(6, 7), degree=3, backend=backend)
    cr.test_rrule(f, VALUES, COORDS, order=2)
    cr.test_frule(f, VALUES, COORDS)


def test_vmap_and_a_sharded_batch():
    f = functools.partial(interp.splat, shape=(6, 7))
    expected = f(VALUES, COORDS)
    mapped = jax.jit(jax.vmap(f))(VALUES[:, None], COORDS[:, None])
    np.testing.assert_allclose(mapped[:, 0], expected, atol=1e-6)
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        args = jax.device_put((VALUES, COORDS), jax.P("data"))
        for g in (f, jax.shard_map(f, out_specs=jax.P("data"))):
            image = jax.jit(g)(*args)
            assert image.sharding.spec[0] == "data"
            np.testing.assert_allclose(image, expected, atol=1e-6)


def test_no_points_give_zeros():
    image = interp.splat(jnp.ones((2, 0, 1), "bfloat16"), jnp.ones((2, 0, 2)), (3, 4))
    assert (image.shape, image.dtype, image.any()) == ((2, 3, 4, 1), "bfloat16", False)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((VALUES[0, 0], COORDS, (6, 7)), "Add a batch axis"),
        ((VALUES, COORDS, (2, 6, 7, 2)), r"coords must have shape \(2, 9, 4\)"),
        ((VALUES, COORDS, (6, 0)), "splat: each size in shape must be a positive"),
        ((VALUES, COORDS, ()), "at least one spatial size"),
        ((VALUES, COORDS, (6, 7), 6), "splat: degree must be one of"),
    ],
)
def test_bad_input_is_explained(args, message):
    with pytest.raises(ValueError, match=message):
        interp.splat(*args)


def test_every_derivative_of_a_splat_and_a_hessian_runs_on_the_kernel():
    def loss(values, coords):
        image = interp.splat(values, coords, (6, 7), 3, backend="native")
        spline = interp.interpolate(image[0], [interp.BSpline(3)] * 2, backend="native")
        return (spline.hessian(coords[..., 0], coords[..., 1]) ** 2).sum()

    def product(*args):
        return jax.jvp(jax.grad(loss, (0, 1)), args, args)

    lowered = jax.jit(product).trace(VALUES, COORDS).lower(lowering_platforms=("cpu",))
    text = lowered.as_text()
    assert "custom_call @chainrax_" in text
    assert "stablehlo.gather" not in text
    assert "stablehlo.scatter" not in text
