"""Axes with `points`, against SciPy and against even axes."""

import pickle

import chex
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import CubicSpline

from chainrax import interp
from chainrax.interp import BSpline, NoInterp

RNG = np.random.default_rng(0)
X, Y = np.cumsum(RNG.uniform(0.1, 2, 7)), np.cumsum(RNG.uniform(0.1, 2, 5)) - 3
TABLE = RNG.standard_normal((7, 5))
SCIPY_NAMES = {"line": "natural", "flat": "clamped", "free": "not-a-knot"}
slow = pytest.mark.slow


@jax.jit
def with_derivatives(spline, *coords):
    return spline(*coords), spline.gradient(*coords), spline.hessian(*coords)


@pytest.mark.parametrize(
    ("boundary", "size"),
    [("line", 2), ("flat", 7), ("free", 7)]
    + [
        pytest.param(*case, marks=slow)
        for case in [("flat", 2), ("line", 3), ("free", 4), ("free", 200_000)]
    ],
)
def test_cubics_are_scipy_s(boundary, size, x64):
    rng = np.random.default_rng(size)
    x, data = np.cumsum(rng.uniform(0.05, 2, size)), rng.standard_normal(size)
    at = np.r_[x[:3], x[-3:], rng.uniform(x[0], x[-1], 50)]
    expected = CubicSpline(x, data, bc_type=SCIPY_NAMES[boundary])
    for step in (1, -1):
        spline = interp.interpolate(
            data[::step], BSpline(3, boundary=boundary), points=(x[::step],)
        )
        for order, found in enumerate(with_derivatives(spline, at)):
            np.testing.assert_allclose(found.ravel(), expected(at, order), atol=1e-7)


@pytest.mark.parametrize("unit", [1e-25, 1, 1e25])
def test_float32_over_ten_decades_in_any_unit(unit):
    x = np.float32(unit * np.geomspace(1e-5, 1e5, 60))
    at = np.float32(unit * np.geomspace(1e-5, 1e5, 333)).clip(x[0], x[-1])
    data = np.sin(np.arange(60, dtype=np.float32) / 4)
    spline = interp.interpolate(data, BSpline(3, boundary="free"), points=x)
    np.testing.assert_allclose(spline(at), CubicSpline(x, data)(at), atol=1e-5)


@pytest.mark.parametrize(
    "points", [[0, 1, 2, 1000], [0, 1, 2, 3, 1000], [-999, 0, 1, 2, 3, 1000]]
)
def test_not_a_knot_in_float32_across_a_long_outer_gap(points):
    x = np.float32(points)
    data = np.cos(np.arange(len(x), dtype=np.float32))
    at = np.float32(np.linspace(x[:-1], x[1:], 9))
    expected = CubicSpline(x, data)(at)
    # Rounding grows with the ratio of the gaps, as it does for the other boundaries.
    atol = 1000 * np.finfo(np.float32).eps * abs(expected).max()
    for step in (1, -1):
        spline = interp.interpolate(
            data[::step], BSpline(3, boundary="free"), points=x[::step]
        )
        np.testing.assert_allclose(spline(at), expected, atol=atol)
        np.testing.assert_allclose(spline(x), data, atol=atol / 100)


@pytest.mark.parametrize("prefilter", [True, False])
def test_not_a_knot_at_even_points_has_the_even_coefficients(prefilter, x64):
    spec, at = BSpline(3, boundary="free", grid="on_grid"), np.linspace(0, 3, 11)
    even, uneven = (
        interp.interpolate(TABLE[:4], spec, points=points, prefilter=prefilter)
        for points in (None, (np.arange(4.0), np.arange(5.0)))
    )
    np.testing.assert_allclose(uneven.coefficients, even.coefficients, atol=1e-12)
    np.testing.assert_allclose(uneven(at, at + 1), even(at, at + 1), atol=1e-12)


def test_degrees_zero_and_one():
    at, data = RNG.uniform(X[0] - 1, X[-1] + 1, 99), TABLE[:, 0]
    nearest, linear = (
        interp.interpolate(data, BSpline(degree), points=list(X), extrapolate="flat")
        for degree in (0, 1)
    )
    np.testing.assert_allclose(linear(at), np.interp(at, X, data), atol=1e-5)
    np.testing.assert_allclose(nearest(at), data[abs(at[:, None] - X).argmin(1)], 1e-6)


def test_a_table_is_a_spline_of_splines(x64):
    spec = [BSpline(3, boundary="free"), BSpline(3, boundary="flat")]
    u, v = np.linspace(X[0], X[-1], 9), np.linspace(Y[0], Y[-1], 4)
    rows = CubicSpline(X, TABLE)(u)
    expected = CubicSpline(Y, rows, axis=1, bc_type="clamped")(v)
    table = interp.interpolate(TABLE, spec, points=(X, Y))
    for step in (1, 2):  # With more points than samples, and with fewer.
        np.testing.assert_allclose(
            table(u[::step, None], v), expected[::step], atol=1e-10
        )


@pytest.mark.parametrize(
    ("degree", "extrapolate", "other", "prefilter"),
    [
        (1, ["line", "line"], BSpline(1), True),
        (3, ["periodic", "blend"], BSpline(1), False),
        pytest.param(3, ["line", "line"], BSpline(2), True, marks=slow),
        pytest.param(3, ["reflect", "periodic"], BSpline(4), True, marks=slow),
        pytest.param(1, ["fill", "reflect"], BSpline(3), True, marks=slow),
        pytest.param(0, ["flat", "fill"], BSpline(2), True, marks=slow),
        pytest.param(3, ["flat", "blend"], BSpline(3), True, marks=slow),
        pytest.param(1, ["flat", "blend"], BSpline(0), True, marks=slow),
    ],
)
def test_evenly_spaced_points_give_the_even_spline(
    degree, extrapolate, other, prefilter, x64
):
    """With a vector value, an indexed axis, and a fill for each channel."""
    data = RNG.standard_normal((2, 5, 6, 2))
    spec = [NoInterp(), other, BSpline(degree, grid="on_grid")]
    options = {
        "extrapolate": extrapolate[::-1],
        "fill": [2.5, np.nan],
        "prefilter": prefilter,
    }
    u = np.r_[RNG.uniform(-7, 12, 60), RNG.uniform(0, 4, 60), 0, 4, np.nan, 1, 1]
    v = np.r_[RNG.uniform(-9, 9, 120), 3, 0.5, 1, np.inf, -np.inf]
    which = RNG.choice([0, 1, 0, 1, 2], len(u))
    even = interp.interpolate(data, spec, **options)
    uneven = interp.interpolate(
        data, spec, points=(None, 3 - np.arange(6) / 2), **options
    )
    even = even.scale(origin=(0, 3), spacing=(1, -0.5))
    for found, expected in zip(
        with_derivatives(uneven, which, u, v),
        with_derivatives(even, which, u, v),
        strict=True,
    ):
        np.testing.assert_allclose(found, expected, atol=1e-9, strict=True)


@slow
def test_both_modes_in_data_points_and_coordinates(x64):
    def f(data, x, u, v):
        spec = BSpline(3, boundary="free")
        table = interp.interpolate(data, spec, points=(x, None), extrapolate="line")
        return table(u, v)

    u, v = np.array([X[0] - 0.3, X[2] + 0.04, X[-1] + 1]), np.array([0.3, 5.2, 2.6])
    args = TABLE, X, u, v
    flat, unravel = jax.flatten_util.ravel_pytree(args)
    read = jax.jit(lambda flat: f(*unravel(flat)))
    flat, steps = np.asarray(flat), 1e-6 * np.eye(len(flat))
    expected = np.transpose([read(flat + h) - read(flat - h) for h in steps]) / 2e-6
    for mode in (jax.jacfwd, jax.jacrev):
        np.testing.assert_allclose(jax.jit(mode(read))(flat), expected, atol=1e-6)


@slow
def test_many_sharded_coordinates_among_crowded_points():
    """Most points share a cell of the search table, and the tables are stored."""
    x = np.float32(np.r_[np.linspace(0, 0.01, 6), 9])
    at = np.float32(np.r_[RNG.uniform(0, 0.01, 290), RNG.uniform(0, 9, 10)])

    def read(data, at):
        return interp.interpolate(data, BSpline(3, boundary="flat"), points=x)(at)

    basis = CubicSpline(x, np.eye(7), bc_type="clamped")(at)
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(
        read, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data")
    )
    found = jax.jit(jax.jacrev(sharded))(np.float32(TABLE[:, 0]), at)
    np.testing.assert_allclose(found, basis, rtol=1e-3, atol=1e-3)


def test_traced_points_are_mapped_and_unsorted_ones_give_nan():
    def f(x):
        return interp.interpolate(TABLE[:, 0] * (1 + 2j), BSpline(3), points=(x,))(X[3])

    found = jax.jit(jax.vmap(f))(np.stack([X, X + 0.5, X[[0, 2, 1, 3, 4, 5, 6]]]))
    expected = CubicSpline(X, TABLE[:, 0], bc_type="natural")([X[3], X[3] - 0.5])
    np.testing.assert_allclose(found[:2], expected * (1 + 2j), atol=1e-5)
    assert np.isnan(found[2])


def test_points_are_scaled_held_and_pickled():
    spline = interp.interpolate(TABLE[:, 0], BSpline(1), points=(X,))
    held = spline.scale(origin=1, spacing=2, trainable=False)
    splines = spline, held, spline.scale(trainable=True)
    assert [len(jax.tree.leaves(s)) for s in splines] == [1, 1, 2]
    again = pickle.loads(pickle.dumps(jax.tree.map(jnp.negative, held)))
    chex.assert_trees_all_close(again(1 + 2 * X), -TABLE[:, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"points": [0, 1, 1, 2]}, "points 1 and 2 are 1.0 and 1.0. Sort"),
        ({"points": [3, 2, 4, 5]}, "strictly monotonic"),
        ({"points": [0, 1, 2, np.inf]}, "must be finite"),
        ({"points": np.float32(1.7e9 + np.arange(4))}, "pass NumPy's float64"),
        ({"points": 1.7e9 + np.array([0, 1e7, 1e7 + 1.4, 2e7])}, "too few digits"),
        ({"points": [-3e38, 0, 1, 3e38]}, "overflows or underflows float32"),
        ({"points": np.arange(4) * 1e-40}, "overflows or underflows float32"),
        ({"points": np.arange(4).astype("M8[D]")}, "to the time since"),
        ({"points": [0, 1, 2]}, "each of its 4 samples"),
        ({"points": (None, None)}, "each of the 1 interpolated axes, but has 2"),
        ({"spec": BSpline(2)}, "degree 0, 1 or 3"),
        ({"spec": BSpline(3, boundary="reflect")}, '"free" or "periodic"'),
        ({"extrapolate": "blend"}, 'cannot "blend"'),
        ({"backend": "native"}, "even axes only"),
    ],
)
def test_bad_points_are_explained_even_under_jit(options, message):
    options = {"spec": BSpline(3), "points": [0, 1, 2, 4]} | options
    with pytest.raises((TypeError, ValueError), match=message):
        jax.jit(lambda data: interp.interpolate(data, **options))(jnp.ones(4))
