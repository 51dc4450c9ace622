import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import chainrax as cr
from chainrax import interp
from chainrax.interp import BSpline, NoInterp

RNG = np.random.default_rng(0)
IMAGES = RNG.standard_normal((2, 6, 7, 2), np.float32)
COORDS = np.float32(RNG.uniform(-2, 8, (2, 9, 2)))
EXTRAPOLATIONS = ["fill", "blend", "flat", "line", "periodic", "reflect"]


def gradients(images, coords, **options):
    def total(images, coords):
        return jnp.nansum(interp.sample(images, coords, **options))

    return jax.grad(total, (0, 1))(images, coords)


@pytest.mark.parametrize(
    ("degree", "extrapolate"),
    list(zip([2, 3, 1, 3, 2, 1], EXTRAPOLATIONS, strict=True)),
)
def test_both_modes_against_finite_differences(degree, extrapolate, backend):
    def f(images, coords, fill):
        return interp.sample(
            images, coords, degree, extrapolate=extrapolate, fill=fill, backend=backend
        )

    cr.test_rrule(f, IMAGES, COORDS, 0.5)
    if backend == "native":
        cr.test_frule(f, IMAGES, COORDS, 0.5)


def test_second_order():
    f = functools.partial(interp.sample, degree=3, extrapolate="line")
    cr.test_rrule(f, IMAGES, COORDS, order=2)

    def total(coords):
        return (f(IMAGES, coords) ** 2).sum()

    hessians = [
        jax.jit(outer(inner(total)))(COORDS)
        for outer, inner in [(jax.jacfwd, jax.jacrev), (jax.jacrev, jax.jacfwd)]
    ]
    np.testing.assert_allclose(*hessians, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("degree", [1, 2, 3])
@pytest.mark.parametrize("grid", ["on_cell", "on_grid"])
def test_the_identity_warp_has_the_true_gradient(degree, grid, backend):
    coords = np.float32(np.moveaxis(np.indices((5, 6)), 0, -1)[None])
    plane = coords @ np.float32([[2], [-3]])
    _, slopes = gradients(plane, coords, degree=degree, grid=grid, backend=backend)
    np.testing.assert_allclose(
        slopes, np.broadcast_to([2, -3], coords.shape), atol=1e-4
    )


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
    (d_images, d_coords), clean = (
        gradients(IMAGES, c, **options) for c in (spoilt, COORDS)
    )
    chex.assert_trees_all_close((d_images, d_coords[:, :-1]), clean, atol=1e-5)
    assert not d_coords[:, -1].any()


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


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_vmap_is_one_call(axes, native):
    args = [
        x if axis is None else np.stack([x, x + 0.25, x / 2])
        for x, axis in zip((IMAGES, COORDS), axes, strict=True)
    ]
    mapped = jax.jit(jax.vmap(gradients, axes))
    last = [x if axis is None else x[2] for x, axis in zip(args, axes, strict=True)]
    chex.assert_trees_all_close(
        [g[2] for g in mapped(*args)], list(gradients(*last)), atol=1e-5
    )
    program = mapped.lower(*args).compile().as_text()
    assert program.count('custom_call_target="chainrax_pullback"') == 1
    assert " while(" not in program


def test_mapping_over_points_makes_one_image_gradient(backend):
    def loss(data, points):
        spline = interp.interpolate(data, backend=backend)
        return jax.vmap(spline)(*points).sum()

    args = jnp.ones((100, 100)), jnp.ones((2, 1000))
    memory = jax.jit(jax.grad(loss)).lower(*args).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 20 * args[0].nbytes


STORY = BSpline(2), BSpline(2), NoInterp(), NoInterp()


def test_a_broadcast_interpolator_runs_its_rule():
    data, channel = np.moveaxis(IMAGES, 0, -1), np.arange(2)

    def values(data, coords):
        spline = interp.interpolate(data, STORY, fill=0.0)
        return spline(coords[..., :1], coords[..., 1:], channel, channel[:, None, None])

    np.testing.assert_allclose(
        values(data, COORDS), interp.sample(IMAGES, COORDS), atol=1e-5
    )
    assert [step.rule for step in cr.explain(values, data, COORDS).steps] == ["sample"]


def test_a_users_rule_on_a_wrapper_survives_broadcasting():
    class Steeper(struct.PyTreeNode):
        spline: interp.Interpolant

        @cr.custom_rule
        def __call__(self, x):
            return self.spline(x)

        @__call__.def_rrule
        def _rrule(self, x):
            return self(x), lambda dy: (
                cr.ZeroTangent(),
                3 * dy * self.spline.gradient(x)[..., 0],
            )

    steeper = Steeper(interp.interpolate(jnp.arange(5.0)))
    slopes = jax.jit(jax.grad(lambda x: jax.vmap(steeper)(x).sum()))(
        jnp.full((2, 3), 1.3)
    )
    np.testing.assert_allclose(slopes, 3, rtol=1e-5)


def test_physical_units(x64):
    x, y = 10 + 0.5 * np.arange(6), -2.0 * np.arange(7)
    spline = interp.interpolate(np.outer(x**3, y**2), BSpline(3, boundary="free"))
    scaled = spline.scale(origin=(10, 0), spacing=(0.5, -2))
    np.testing.assert_allclose(scaled(11.2, -3), 11.2**3 * 9)
    np.testing.assert_allclose(scaled.gradient(11.2, -3), [27 * 11.2**2, -6 * 11.2**3])
    np.testing.assert_allclose(scaled.hessian(11.2, -3)[0], [54 * 11.2, -18 * 11.2**2])


def test_four_cubic_axes_pass_through_their_samples():
    data = RNG.standard_normal((4, 3, 4, 5), np.float32)
    spline = interp.interpolate(data, BSpline(3))
    np.testing.assert_allclose(
        spline(*np.indices(data.shape, sparse=True)), data, atol=1e-4
    )


HUGE = jax.ShapeDtypeStruct((1, 50_000, 50_000, 1), jnp.float32)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: interp.sample(IMAGES[0, 0], COORDS), "Add a batch axis"),
        (lambda: interp.sample(IMAGES, COORDS[:1]), r"must have shape \(2, ..., 2\)"),
        (lambda: interp.sample(IMAGES[:, :0], COORDS), "no samples"),
        (lambda: interp.sample(IMAGES, COORDS, 6), "sample: degree must be one of"),
        (lambda: interp.sample(IMAGES, COORDS, (1, 2, 3)), "each of the 2 axes"),
        (lambda: interp.sample(IMAGES, COORDS, 4, boundary="line"), "at degree 4"),
        (lambda: interp.sample(IMAGES, COORDS, extrapolate="wrap"), "extrapolate must"),
        (lambda: interp.sample(IMAGES, COORDS, fill=[1, 2]), "must be a scalar"),
        (lambda: interp.sample(IMAGES, COORDS + 1j), "must be real"),
        (lambda: interp.sample("image", COORDS), "must be an array"),
        (lambda: interp.sample(IMAGES, COORDS, 5, backend="native"), "degrees 1 to 3"),
        (
            lambda: interp.sample(IMAGES[:, :3], COORDS, 3, boundary="free"),
            "at least 4",
        ),
        (lambda: jax.eval_shape(interp.sample, HUGE, COORDS[:1]), "int32 indices"),
        (lambda: interp.interpolate(IMAGES, 3), "must hold BSpline"),
        (lambda: interp.interpolate(IMAGES, NoInterp()), "at least one BSpline"),
        (lambda: interp.interpolate(IMAGES)(1.0), "takes 4 coordinates"),
        (
            lambda: interp.interpolate(IMAGES[0, 0])([1, 2], [1, 2, 3]),
            "do not broadcast",
        ),
        (lambda: interp.interpolate(IMAGES[0, 0]).scale(spacing=0), "must not be 0"),
        (lambda: interp.interpolate(IMAGES[0, 0]).scale(origin=[1]), "each of the 2"),
        (lambda: interp.map_coordinates(IMAGES, COORDS), "needs 4 arrays"),
        (
            lambda: interp.map_coordinates(IMAGES[0, 0, 0], [0], IMAGES),
            "must be a dtype",
        ),
        (lambda: interp.grid_sample(IMAGES, COORDS, "cubic"), "mode must be one of"),
        (lambda: interp.affine_grid(jnp.eye(2, 3), (4, 4)), "theta must have shape"),
        (lambda: interp.affine_grid(jnp.ones((1, 2, 3)), (4, 4, 4)), "size must be"),
    ],
)
def test_bad_input_is_explained(action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        action()


def test_sampling_can_be_transposed_in_its_data(backend):
    f = functools.partial(interp.sample, coords=COORDS, backend=backend)
    (transposed,) = jax.linear_transpose(f, IMAGES)(jnp.ones((2, 9, 2)))
    np.testing.assert_allclose(transposed, gradients(IMAGES, COORDS)[0], atol=1e-5)


def test_a_nan_that_no_point_takes_does_not_trip_debug_nans():
    with jax.debug_nans(True):
        chex.assert_tree_all_finite(gradients(IMAGES, COORDS, extrapolate="flat"))
        assert jax.grad(interp.interpolate(jnp.arange(4.0)))(1.5) == pytest.approx(1)


def test_only_the_data_can_be_transposed():
    images = jnp.ones((1, 3, 3, 1))
    transpose = jax.linear_transpose(
        lambda c: interp.sample(images, c), jnp.ones((1, 1, 2))
    )
    with pytest.raises(NotImplementedError, match="only in its data"):
        transpose(jnp.ones((1, 1, 1)))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            lambda: interp.map_coordinates(np.ones((2, 2)), [[0, 1], [0, 1, 1]]),
            "map_coordinates: .* do not broadcast",
        ),
        (
            lambda: interp.affine_grid(np.ones((1, 2, 3)), 4),
            r"2 spatial sizes, but is \(4,\)",
        ),
    ],
)
def test_sizes_that_do_not_fit_are_explained(action, message):
    with pytest.raises(ValueError, match=message):
        action()
