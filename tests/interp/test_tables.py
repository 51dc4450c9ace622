"""Monotone, periodic and short cubics, and integrals, against SciPy."""

import itertools

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import CubicSpline, PchipInterpolator, RegularGridInterpolator

from chainrax import interp
from chainrax.interp import BSpline, NoInterp

MONOTONE = BSpline(3, monotone=True)
KINDS = {
    "monotone": (MONOTONE, PchipInterpolator),
    "periodic": (
        BSpline(3, boundary="periodic"),
        lambda x, y: CubicSpline(x, y, bc_type="periodic"),
    ),
    "free": (BSpline(3, boundary="free"), CubicSpline),
}
slow = pytest.mark.slow


def table(size, channels=6):
    """Points, and columns of data with level stretches."""
    rng = np.random.default_rng(size)
    data = rng.standard_normal((size, channels)) * rng.choice(
        [0, 1, 9], (size, channels)
    )
    return np.cumsum(rng.uniform(0.1, 2, size)), data


@pytest.mark.parametrize(
    ("kind", "size", "count"),
    [
        ("monotone", 9, 60),
        ("periodic", 9, 60),
        ("free", 3, 60),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                *itertools.product(KINDS, [2], [9]),
                ("monotone", 3, 9),
                ("periodic", 3, 9),
                ("monotone", 40, 20),
                ("periodic", 40, 20),
            ]
        ),
    ],
)
def test_values_slopes_and_integrals_are_scipy_s(kind, size, count, x64):
    (spec, reference), (x, data) = KINDS[kind], table(size)
    wraps = kind == "periodic"
    data[-1] = data[0 if wraps else -1]
    at = np.random.default_rng(0).uniform(x[0] - 30 * wraps, x[-1] + 30 * wraps, count)
    at[:2] = x[0], x[-1]

    @jax.jit
    @jax.vmap
    def read(x, data):
        spline = interp.interpolate(data, [spec], points=(x,))
        areas = [spline.integral(at, at[::-1])] if count == 60 else []
        return spline(at), spline.gradient(at)[..., 0], *areas

    spline = reference(x, data)
    expected = spline(at), spline(at, 1), [*map(spline.integrate, at, at[::-1])]
    both_ways = read(np.stack([x, x[::-1]]), np.stack([data, data[::-1]]))
    for found, value in zip(both_ways, expected, strict=False):
        np.testing.assert_allclose(found, [value] * 2, atol=1e-9)


@slow
@pytest.mark.parametrize(
    ("kind", "size"), [("monotone", 6), ("periodic", 5), ("free", 3)]
)
def test_gradients_in_data_points_and_limits_are_scipy_s_differences(kind, size, x64):
    spec, reference = KINDS[kind]
    rng, x = np.random.default_rng(1), table(size)[0]
    args = [rng.standard_normal(size), x, x[:2] + np.array([0.03, 0.08])]
    order = np.arange(size) % (size - (kind == "periodic"))

    def ours(data, x, at):
        spline = interp.interpolate(data[order], spec, points=(x,))
        return spline(at[0]) + spline.integral(at[0], at[1])

    def theirs(data, x, at):
        spline = reference(x, data[order])
        return spline(at[0]) + spline.integrate(*at)

    for k, gradient in enumerate(jax.jit(jax.grad(ours, (0, 1, 2)))(*args)):
        moved = [
            [
                theirs(*args[:k], args[k] + step, *args[k + 1 :])
                for step in sign * 1e-6 * np.eye(len(gradient))
            ]
            for sign in (1, -1)
        ]
        np.testing.assert_allclose(gradient, np.subtract(*moved) / 2e-6, atol=1e-6)


@slow
def test_a_monotone_table_is_scipy_s_on_even_and_uneven_axes(x64):
    x, data = table(7, 5)
    at = np.random.default_rng(0).uniform([x[0], 0], [x[-1], 4], (30, 2))
    expected = RegularGridInterpolator((x, np.arange(5)), data, "pchip")(at)
    found = interp.interpolate(data, MONOTONE, points=(x, None))(*at.T)
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_not_even_rounding_makes_a_monotone_cubic_overshoot():
    x, data = map(np.float32, table(30, 40))
    spline = interp.interpolate(data * 1e-30, [MONOTONE], points=x)
    at = np.float32(np.linspace(x[:-1], x[1:], 200)).clip(x[:-1], x[1:])
    found, data = np.asarray(spline(at)), data * 1e-30
    assert (found >= np.minimum(data[:-1], data[1:])).all()
    assert (found <= np.maximum(data[:-1], data[1:])).all()
    np.testing.assert_array_equal(found[[0, -1]], [data[:-1], data[1:]])


@pytest.mark.parametrize(("degree", "size"), [(2, 2), (3, 2), (3, 3)])
def test_few_even_samples_give_a_line_or_a_parabola(degree, size, backend):
    data, at = np.float32([1, 4, 2])[:size], np.linspace(-0.5, size - 0.5, 9)
    spec = BSpline(degree, boundary="free")
    spline = interp.interpolate(np.c_[data, data], spec, backend=backend)
    np.testing.assert_allclose(
        spline(at, 0.3), CubicSpline(range(size), data)(at), atol=1e-5
    )


def test_traced_data_that_is_not_periodic_gives_nan():
    def read(data):
        return interp.interpolate(data, [KINDS["periodic"][0]], points=[0, 1, 3])(1.0)

    np.testing.assert_allclose(
        jax.jit(read)(np.c_[[1, 2, 1], [1, 2, 3]]), [2, np.nan], 1e-6
    )


@pytest.mark.parametrize(
    ("degree", "extrapolate", "has_points"),
    [
        (2, "fill", False),
        (1, "reflect", True),
        pytest.param(0, "flat", True, marks=slow),
        pytest.param(0, "periodic", False, marks=slow),
        pytest.param(1, "flat", False, marks=slow),
        pytest.param(3, "line", False, marks=slow),
        pytest.param(4, "blend", False, marks=slow),
        pytest.param(5, "reflect", False, marks=slow),
    ],
)
def test_an_integral_is_the_sum_of_the_values(degree, extrapolate, has_points, x64):
    """Along the middle axis of three, with a falling scale, and far outside."""
    data = np.random.default_rng(degree).standard_normal((2, 6, 3)) * (1 + 1j)
    spline = interp.interpolate(
        data,
        [NoInterp(), BSpline(degree), BSpline(1)],
        points=([-1, 0, 0.5, 2, 2.5, 5], None) if has_points else None,
        extrapolate=extrapolate,
        fill=0.5,
    ).scale(origin=(1, 0), spacing=(-0.5, 1))
    # Every jump lies on one of these edges, so the midpoint rule is of second order.
    edges = np.linspace(-12, 12, 24 * 800 + 1)
    rows, columns = np.array([[0], [1]]), np.array([[0.3], [1.8]])
    values = np.asarray(spline(rows, edges[:-1] + 1 / 1600, columns))
    sums = np.c_[[0, 0], np.cumsum(values, axis=1) / 800]
    a, b = np.random.default_rng(0).integers(0, len(edges), (2, 40))
    a[:3], b[:3] = (10_000, 10_000, 10_400), (10_000, 10_020, 8_400)
    found = spline.integral(edges[a], edges[b], rows, columns, axis=1)
    np.testing.assert_allclose(found, sums[:, b] - sums[:, a], atol=1e-4)


def test_an_integral_has_only_the_error_and_the_nans_between_its_limits():
    x = np.linspace(0, 60, 601)
    data = np.where(x == 5, np.nan, np.exp(-x))
    decay = interp.interpolate(data, BSpline(1), points=x, fill=0.0)
    found = decay.integral([40.0, 4, 5.1], [np.inf, 6, 5.1])
    np.testing.assert_allclose(
        found, [np.trapezoid(data[400:], x[400:]), np.nan, 0], 1e-4
    )


@pytest.mark.parametrize(
    "spec",
    [[BSpline(3, boundary="free")], [MONOTONE, BSpline(3)]],
    ids=["curve", "table"],
)
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_lookup_does_not_pass_over_a_long_axis(spec, is_traced):
    size = 5001

    def make(data, points):
        return interp.interpolate(data, spec, points=points[: len(spec)])

    args = np.ones((size, 4)), (np.arange(size) ** 1.1, np.arange(4.0))
    spline = (
        jax.eval_shape(make, *args)
        if is_traced
        else jax.eval_shape(lambda: make(*args))
    )

    def sizes(jaxpr):
        for equation in jaxpr.eqns:
            inner = list(jax.extend.core.jaxprs_in_params(equation.params))
            yield from itertools.chain.from_iterable(map(sizes, inner))
            if equation.primitive.name not in ("optimization_barrier", "stop_gradient"):
                yield from (x.aval.size for x in equation.outvars)

    program = jax.make_jaxpr(lambda spline, x: spline(*[x] * len(spec)))
    assert max(sizes(program(spline, jnp.ones(3)).jaxpr)) < size / 10
