import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import chainrax as cr
from chainrax import interp
from chainrax.interp import BSpline, NoInterp
from tests.interp.cases import COORDS, IMAGES, RNG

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


@pytest.mark.parametrize("kind", [1, 1 - 2j])
def test_trailing_axes_are_a_value(kind):
    data, (u, v) = (
        IMAGES[0, :, :, None] * np.float32([[1], [2], [-1]]) * kind,
        COORDS[0].T,
    )
    fill, (rows, columns) = np.arange(6).reshape(3, 2) * kind, np.indices((3, 2))
    field = interp.interpolate(data, STORY[:2], fill=fill).scale(spacing=(1, 0.5))
    parts = interp.interpolate(data, STORY).scale(spacing=(1, 0.5))
    coords = u[:, None, None], v[:, None, None], rows, columns
    expected = np.asarray(parts(*coords))
    assert 0 < np.isnan(expected).mean() < 1
    expected = np.where(np.isnan(expected), fill, expected)
    np.testing.assert_allclose(field(u, v), expected, atol=1e-5)
    np.testing.assert_allclose(field.gradient(u, v), parts.gradient(*coords), atol=1e-4)
    assert field.hessian(u, v).shape == (9, 3, 2, 2, 2)


@pytest.mark.slow
def test_a_vector_field_against_finite_differences():
    def f(data, fill, u, v):
        return interp.interpolate(data, STORY[:2], extrapolate="blend", fill=fill)(u, v)

    args = IMAGES[0], np.float32([1, 2]), *COORDS[0].T
    cr.test_rrule(f, *args)
    cr.test_frule(f, *args)


def test_a_pickle_holds_only_public_names():
    spline = interp.interpolate(IMAGES, STORY, extrapolate="blend", fill=1.5)
    content = pickle.dumps(spline)
    assert b"chainrax.interp." not in content
    assert pickle.loads(content)(-1.0, 2, 1, 1) == spline(-1.0, 2, 1, 1)
