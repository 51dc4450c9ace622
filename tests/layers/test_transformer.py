import pickle
import tracemalloc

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
    ("counts", "shape"),
    [((5,), (40,)), ((2,), (7,)), ((9, 8), (171, 173)), ((4, 5, 4), (31, 30, 29))],
)
def test_thin_plates_on_lines_and_large_grids_against_scipy(counts, shape):
    rank, warp = len(shape), ThinPlateSpline(counts)
    moves = np.random.default_rng(1).normal(0, 0.05, warp.size(rank)).astype("f4")
    axes = np.meshgrid(*(np.linspace(-1, 1, n) for n in counts), indexing="ij")
    controls = np.stack(axes[::-1], -1).reshape(-1, rank)
    grids = jax.jit(warp, static_argnums=1)(np.stack([0 * moves, moves]), shape)
    centres, grid = np.reshape(grids, (2, -1, rank))
    kernel = ["cubic", "thin_plate_spline", "linear"][rank - 1]
    plate = scipy.interpolate.RBFInterpolator(
        controls, moves.reshape(-1, rank), kernel=kernel, degree=1
    )
    np.testing.assert_allclose(grid - centres, plate(centres), atol=3e-5)


def test_a_thin_plate_takes_memory_in_proportion_to_its_output():
    def loss(parameters):
        return (ThinPlateSpline(5)(parameters, (48, 48, 48)) ** 2).sum()

    output = 48**3 * 3 * 4
    tracemalloc.start()
    lowered = jax.jit(jax.grad(loss)).lower(jnp.zeros((1, 375)))
    on_host = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert on_host < 15 * output
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 5 * output


class Rigid:
    def size(self, rank):
        return 3

    def __call__(self, parameters, shape):
        angle, x, y = parameters.T
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        matrices = jnp.stack([cos, -sin, x, sin, cos, y], axis=1)
        return interp.affine_grid(matrices.reshape(-1, 2, 3), shape)


class Flat(Rigid):
    def __call__(self, parameters, shape):
        return parameters


def test_a_warp_of_ones_own():
    def build():
        return fixed(np.float32([[np.pi / 2, 0, 0]] * 2), transform=Rigid())

    square = IMAGES[:, :, :6]
    turned = jax.jit(lambda layer: layer(square))(build())
    np.testing.assert_allclose(turned, np.rot90(square, axes=(1, 2)), atol=1e-4)
    assert jax.tree.structure(build()) == jax.tree.structure(build())


def test_an_older_pickle_keeps_its_fill_along_a_periodic_boundary():
    layer = SpatialTransformer(jnp.sin, boundary="periodic")
    assert pickle.loads(pickle.dumps(layer)).extrapolate is None
    old = object.__new__(SpatialTransformer)
    old.__setstate__(vars(layer) | {"extrapolate": "fill"})
    assert old.extrapolate == "fill"


def test_the_units_and_order_of_a_displacement():
    layer = fixed(np.float32([[0, 0, 0.5, 0, 0, 1 / 3]] * 2), degree=1)
    field, moved = jax.jit(lambda x: (layer.displacement(x), layer(x)))(IMAGES)
    pixels = np.array(field)[..., ::-1] * np.array([6, 8]) / 2
    np.testing.assert_allclose(pixels.reshape(-1, 2), [[1, 2]] * 96, atol=1e-5)
    np.testing.assert_allclose(moved[:, :-1, :-2], IMAGES[:, 1:, 2:], atol=1e-5)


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
        (lambda: fixed(None, transform=Rigid)(IMAGES), "must be an instance"),
        (lambda: fixed(None, transform=jnp.sin)(IMAGES), r"methods size\(rank\)"),
        (
            lambda: fixed(np.zeros((2, 3), "f4"), transform=Flat())(IMAGES),
            r"here \(2, 6, 8, 2\), but returned float32\[2,3\]",
        ),
        (lambda: FreeForm(1).size(), "at least 2 control points"),
    ],
)
def test_bad_input_is_explained(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def loss(model, x):
    return (model(x) ** 2).mean()


@pytest.fixture(scope="module")
def single_device_step():
    model = jax.jit(make_model)(jax.random.key(0))
    x = RNG.random((8, 28, 28, 1), np.float32)
    return model, x, jax.jit(jax.grad(loss))(model, x)


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_a_sharded_step_gives_the_single_device_result(how, single_device_step):
    model, x, expected = single_device_step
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
