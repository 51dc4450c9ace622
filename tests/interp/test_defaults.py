"""What holds with default options, at any origin, unit and dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chainrax import interp
from chainrax.interp import BSpline

# One length, so that each kind of spline compiles once for each dtype.
SIZE = 7
units = st.builds(
    lambda sign, power: sign * 10**power, st.sampled_from([1, -1]), st.floats(-25, 25)
)
offsets = st.sampled_from([0, 1, 1e3, 1e9]).flatmap(lambda x: st.floats(-x, x))
dtypes = st.sampled_from(["float32", "uint8", "bfloat16"])
seeds = st.integers(0, 2**16)


def placed(spec, has_points, unit, offset, dtype, seed, holes=()):
    """A spline, its data in float64, and the positions of its samples."""
    rng = np.random.default_rng(seed)
    data = np.array(jnp.asarray(rng.choice([0, 0, 3, 200, 255], SIZE), dtype))
    data[list(holes)] = np.nan if holes else 0
    if has_points:
        at = unit * (offset + np.cumsum(rng.uniform(0.2, 2, SIZE)))
        return interp.interpolate(data, spec, points=at), data.astype(float), at
    spline = interp.interpolate(data, spec).scale(origin=unit * offset, spacing=unit)
    return spline, data.astype(float), unit * offset + unit * np.arange(SIZE)


@pytest.mark.parametrize(
    ("spec", "has_points"),
    [(BSpline(), False), (BSpline(3), True), (BSpline(0), False)],
)
@given(units, offsets, dtypes, seeds)
def test_an_interpolant_reproduces_its_samples(
    spec, has_points, unit, offset, dtype, seed
):
    spline, data, at = placed(spec, has_points, unit, offset, dtype, seed)
    np.testing.assert_allclose(np.float64(spline(at)), data, atol=1e-3)


@pytest.mark.parametrize("has_points", [False, True])
@given(units, offsets, dtypes, seeds)
def test_degree_one_is_exact_on_samples_and_in_range(
    has_points, unit, offset, dtype, seed
):
    spline, data, at = placed(BSpline(1), has_points, unit, offset, dtype, seed)
    np.testing.assert_array_equal(np.float64(spline(at)), data)
    margin = 0 if has_points else unit / 2
    for last in (at[-1] + margin, at[1]):
        values = np.float64(spline(np.linspace(at[0] - margin, last, SIZE)))
        assert data.min() * (1 - 1e-6) <= values.min()
        assert values.max() <= data.max() * (1 + 1e-6)


@pytest.mark.parametrize(
    ("spec", "has_points"),
    [(BSpline(1), False), (BSpline(1), True), (BSpline(3, monotone=True), True)],
)
@given(units, offsets, seeds, st.sets(st.integers(0, SIZE - 1), min_size=1))
def test_a_known_sample_beside_a_nan_reads_back(
    spec, has_points, unit, offset, seed, holes
):
    spline, data, at = placed(spec, has_points, unit, offset, "float32", seed, holes)
    np.testing.assert_array_equal(spline(at), data)


@pytest.mark.parametrize("library", [np, jnp])
def test_a_nan_that_the_prefilter_would_spread_is_refused(library):
    data = library.array([[1.0, np.nan], [2, np.nan], [4, np.nan]])
    with pytest.raises(ValueError, match=r"data\[0, 1\] is nan, .* Use BSpline\(1\)"):
        interp.interpolate(data)
    columns = interp.interpolate(data, [BSpline()])
    np.testing.assert_allclose(columns(1.0), [2, np.nan], rtol=1e-6)


def test_a_table_in_a_border_of_nans_has_its_values_and_no_made_up_slope():
    known, x = np.arange(9.0).reshape(3, 3), np.array([-4.0, -1, 0, 2, 7])
    data = np.pad(known, 1, constant_values=np.nan)
    table = interp.interpolate(data, BSpline(1), points=(x, x), extrapolate="line")
    np.testing.assert_array_equal(table(x[1:4, None], x[1:4]), known)
    np.testing.assert_array_equal(table.gradient(0.0, 2.0), [1.5, np.nan])


@pytest.mark.parametrize("spec", [BSpline(1), BSpline(3), BSpline(3, monotone=True)])
def test_gradients_do_not_depend_on_the_unit(spec):
    def value(points, origin, spacing, x):
        data = jnp.array([0.0, 1, 9, 11])
        uneven = interp.interpolate(data, spec, points=points)
        even = interp.interpolate(data).scale(origin=origin, spacing=spacing)
        return uneven(x) + even(x)

    gradient = jax.jit(jax.grad(lambda x: value(x[:4], *x[4:])))
    x = np.float32([0, 1, 3, 4, 0.5, 1.2, 2])
    for unit in np.float32([1e-30, 1e30]):
        np.testing.assert_allclose(gradient(x * unit) * unit, gradient(x), atol=1e-4)


def test_a_second_derivative_needs_no_square_of_the_spacing():
    parabola = interp.interpolate(
        1e-30 * np.arange(5.0) ** 2, BSpline(2, boundary="free")
    )
    assert parabola.scale(spacing=1e-25).hessian(2e-25) == pytest.approx(2e20, rel=1e-4)


@pytest.mark.parametrize("grid", ["on_cell", "on_grid"])
def test_linear_upsampling_stays_in_range(grid, backend):
    image = np.uint8([[0, 255], [255, 0]])[None, :, :, None]
    at = np.float32([-0.5, -0.25, -2e-7, 0.3, 1, 1 + 2e-7, 1.5])
    coords = np.stack(np.meshgrid(at, at), -1)[None]
    larger = interp.sample(image, coords, 1, grid=grid, backend=backend)
    assert (larger.min(), larger.max()) == (0, 255)


def test_a_line_extrapolation_of_degree_one_keeps_its_slope():
    ramp = interp.interpolate([1.0, 2, 3], BSpline(1), extrapolate="line")
    np.testing.assert_allclose(ramp(np.array([-2, 2.25])), [-1, 3.25])


@pytest.mark.parametrize(("degree", "grid"), [(0, "on_cell"), (3, "on_grid")])
def test_a_periodic_boundary_wraps_unless_an_extrapolation_is_named(degree, grid):
    ring, at = np.float32([1, 4, 2, 8])[None, :, None], np.float32([[[5], [-2]]])
    options = {"degree": degree, "boundary": "periodic", "grid": grid}
    spline = interp.interpolate(ring.ravel(), BSpline(**options))
    for found in (spline(at), interp.sample(ring, at, **options)):
        np.testing.assert_allclose(found.ravel(), [4, 2], atol=1e-5)
    assert not interp.sample(ring, at, extrapolate="fill", **options).any()
    assert interp.splat(at, at, (4,), **options).sum() == pytest.approx(3)
