"""`explain` speaks of the sampler in the user's words."""

import jax.numpy as jnp
import pytest

import chainrax as cr
from chainrax import interp

IMAGE = jnp.arange(30.0).reshape(1, 5, 6, 1)
OUTSIDE = "coordinate 1 falls on index 20.3, and the samples run from 0 to 5"


def lookup(points):
    return interp.interpolate(IMAGE[0, ..., 0])(points[..., 0], points[..., 1])


@pytest.mark.parametrize(
    ("f", "y", "name", "cause"),
    [
        (lambda c: interp.sample(IMAGE, c, 1), 20.3, "sample", OUTSIDE),
        (lambda c: interp.sample(IMAGE, c, 0), 2.3, "sample", "Degree 0"),
        (lambda c: interp.sample(0 * IMAGE, c, 1), 2.3, "sample", "are inside"),
        (
            lambda c: interp.map_coordinates(
                IMAGE[0, ..., 0], c[0].T, order=1, mode="grid-constant"
            ),
            20.3,
            "map_coordinates",
            OUTSIDE,
        ),
        (
            lambda c: interp.sample(IMAGE, c, 1, fill=jnp.nan),
            20.3,
            "sample",
            "the fill",
        ),
        (lookup, 20.3, "Interpolant", "outside the data, and so gets the fill"),
    ],
    ids=["outside", "nearest", "level", "margin", "fill", "interpolant"],
)
def test_the_cause_is_given(f, y, name, cause):
    message = cr.explain(f, jnp.array([[[1.5, y]]])).findings[0].message
    assert f" {name} at " in message
    assert cause in message
    assert "chainrax_" not in message


def test_a_nan_in_the_image_is_not_put_down_to_a_point_outside():
    points = jnp.array([[[0.5, 0.5], [9, 9]]])
    image = IMAGE.at[0, 0, 0].set(jnp.nan)
    report = cr.explain(lambda c: interp.sample(image, c, 1), points)
    assert "A constant" in report.findings[0].message
