import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.interpolate
import scipy.ndimage
from jax.sharding import AxisType, NamedSharding

import chainrax as cr
from chainrax import interp, layers, regularizers
from chainrax.layers import (
    Affine,
    FreeForm,
    Projective,
    SpatialTransformer,
    ThinPlateSpline,
)
from examples.spatial_transformer import make_model

RNG = np.random.default_rng(0)
IMAGES = RNG.standard_normal((2, 6, 8, 2), np.float32)
WARPS = [Affine(), Projective(), ThinPlateSpline(3), FreeForm(3)]


def fixed(parameters, **options):
    return SpatialTransformer(lambda x: parameters, **options)


@pytest.mark.parametrize("warp", WARPS, ids=str)
@pytest.mark.parametrize(
    "x", [IMAGES, IMAGES.reshape(2, 4, 3, 4, 2)], ids=["2-D", "3-D"]
)
def test_zeros_are_the_identity(warp, x):
    layer = fixed(jnp.zeros((2, warp.size(x.ndim - 2))), transform=warp)
    np.testing.assert_allclose(jax.jit(layer)(x), x, atol=1e-4)


@pytest.mark.parametrize("warp", WARPS, ids=str)
def test_gradients(warp):
    weight = np.float32(0.01 * RNG.standard_normal((96, warp.size())))
    localizer = layers.Chain(layers.flatten, layers.Dense(weight))
    cr.test_rrule(
        SpatialTransformer(localizer, transform=warp, out_shape=(3, 4), degree=3),
        IMAGES,
    )


def test_float64_images_do_not_widen_a_float32_transformer(x64):
    localizer = layers.Chain(layers.flatten, layers.Dense(np.zeros((96, 6), "f4")))
    assert (
        jax.eval_shape(SpatialTransformer(localizer), np.float64(IMAGES)).dtype == "f4"
    )


def test_the_affine_map_is_pytorchs():
    offsets = np.float32(0.2 * RNG.standard_normal((2, 6)))
    layer = fixed(offsets, degree=1, extrapolate="blend", out_shape=(5, 3))
    grid = interp.affine_grid(offsets.reshape(2, 2, 3) + np.eye(2, 3), (5, 3))
    np.testing.assert_allclose(
        layer(IMAGES), interp.grid_sample(IMAGES, grid), atol=1e-5
    )
    assert regularizers.bending_energy(layer.displacement(IMAGES)) < 1e-10


def test_the_other_maps_against_scipy():
    centres = np.array(interp.affine_grid(np.eye(2, 3)[None], (6, 8))[0])
    moves = np.float32(0.1 * RNG.standard_normal((3, 3, 2)))
    grids = [
        warp(moves.reshape(1, -1)[:, : warp.size()], (6, 8))[0] for warp in WARPS[1:]
    ]

    matrix = np.eye(3) + np.r_[moves.ravel()[:8], 0].reshape(3, 3)
    mapped = centres @ matrix[:, :2].T + matrix[:, 2]
    controls = np.stack(np.meshgrid([-1, 0, 1], [-1, 0, 1]), -1).reshape(9, 2)
    plate = scipy.interpolate.RBFInterpolator(controls, moves.reshape(9, 2))
    bent = plate(centres.reshape(-1, 2)).reshape(6, 8, 2)
    np.testing.assert_allclose(grids[0], mapped[..., :2] / mapped[..., 2:], atol=1e-5)
    np.testing.assert_allclose(grids[1], centres + bent, atol=1e-5)
    padded = np.pad(moves[..., 0], 1, "reflect", reflect_type="odd")
    free = scipy.ndimage.map_coordinates(
        padded, np.moveaxis(centres, -1, 0)[::-1] + 2, prefilter=False
    )
    np.testing.assert_allclose(grids[2][..., 0], centres[..., 0] + free, atol=1e-5)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: fixed(np.zeros((2, 5)))(IMAGES), r"return shape \(2, 6\)"),
        (
            lambda: fixed(np.zeros((2, 6)), transform="rigid")(IMAGES),
            "transform must be",
        ),
        (lambda: fixed(np.zeros((2, 6)))(IMAGES[0, 0]), "Add a batch axis"),
        (
            lambda: SpatialTransformer(layers.Dense(np.ones((9, 6))))(IMAGES[0]),
            r"(?s)Dense at localizer of SpatialTransformer.*pass x\[None\]",
        ),
        (
            lambda: fixed(None).resample(IMAGES, IMAGES[..., :1]),
            r"grid must have shape \(2, \.\.\., 2\)",
        ),
        (lambda: FreeForm(1).size(), "at least 2 control points"),
    ],
)
def test_bad_input_is_explained(action, message):
    with pytest.raises(ValueError, match=message):
        action()


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_a_sharded_step_gives_the_single_device_result(how):
    def loss(model, x):
        return (model(x) ** 2).mean()

    model, x = make_model(jax.random.key(0)), RNG.random((8, 28, 28, 1), np.float32)
    expected = jax.jit(jax.grad(loss))(model, x)
    axis_type = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    sharded = loss
    if how == "shard_map":
        sharded = jax.shard_map(
            lambda *a: jax.lax.pmean(loss(*a), "data"),
            mesh=mesh,
            in_specs=(jax.P(), jax.P("data")),
            out_specs=jax.P(),
        )
    x = jax.device_put(x, NamedSharding(mesh, jax.P("data")))
    with jax.set_mesh(mesh):
        step = jax.jit(jax.grad(sharded)).lower(model, x).compile()
        chex.assert_trees_all_close(
            jax.device_get(step(model, x)), expected, atol=1e-4, rtol=1e-3
        )
    assert "all-gather" not in step.as_text()
