import functools
from collections import deque

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from chainrax import interp
from chainrax.interp import BSpline, NoInterp
from tests.interp.cases import COORDS, IMAGES

HUGE = jax.ShapeDtypeStruct((1, 50_000, 50_000, 1), jnp.float32)
MASKED = np.ma.masked_less(IMAGES, 0)
MONOTONE = BSpline(3, monotone=True)
TABLE = functools.partial(interp.interpolate, IMAGES[0, 0])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: interp.sample(IMAGES[0, 0], COORDS), "Add a batch axis"),
        (
            lambda: interp.sample(IMAGES, COORDS[[0, 1, 1]]),
            r"must have shape \(2, ..., 2\)",
        ),
        (lambda: interp.sample(IMAGES[:, :0], COORDS), "no samples"),
        (lambda: interp.sample(IMAGES, COORDS, 6), "sample: degree must be one of"),
        (lambda: interp.sample(IMAGES, COORDS, (1, 2, 3)), "each of the 2 axes"),
        (lambda: interp.sample(IMAGES, COORDS, 4, boundary="line"), "at degree 4"),
        (lambda: interp.sample(IMAGES, COORDS, extrapolate="wrap"), "extrapolate must"),
        (lambda: interp.sample(IMAGES, COORDS, fill=[1, 2, 3]), "must be a scalar"),
        (lambda: interp.sample(IMAGES, COORDS + 1j), "must be real"),
        (lambda: interp.sample("image", COORDS), "must be an array"),
        (
            lambda: interp.interpolate(np.ones([1] * 17), backend="native"),
            "up to 16",
        ),
        (lambda: interp.sample([MASKED[0], MASKED[1]], COORDS), "drop the mask"),
        (lambda: interp.interpolate([[1.0, np.ma.masked]]), "drop the mask"),
        (lambda: interp.interpolate(deque([MASKED, MASKED])), "drop the mask"),
        (lambda: interp.interpolate([jnp.ones(2), MASKED[0, 0, 0]]), "drop the mask"),
        (lambda: TABLE().scale(origin=MASKED[0, 0, 0]), "drop the mask"),
        (lambda: TABLE().scale(origin=1.0)(MASKED, 0), "drop the mask"),
        (lambda: TABLE().scale(origin=np.nan), "origin must be finite"),
        (lambda: TABLE().scale(spacing=1e-50), "range of float32"),
        (lambda: TABLE().scale(origin=1.7e18), "even float64 has too few digits"),
        (lambda: BSpline(2, monotone=True), "has degree 3 and no boundary"),
        (lambda: BSpline(3, monotone="no"), "monotone must be a bool"),
        (lambda: interp.interpolate([1j, 2], MONOTONE), "needs real data"),
        (lambda: interp.interpolate([1.0], MONOTONE), "needs 2 samples"),
        (
            lambda: interp.interpolate(
                [1.0, 2, 3], BSpline(3, boundary="periodic"), points=[0, 1, 3]
            ),
            "must repeat its first, but 3.0 is not 1.0",
        ),
        (lambda: TABLE().integral(0, 1), "takes 1 coordinates"),
        (lambda: TABLE().integral(0, 1, 0, axis=2), "axis must be one of 0, 1, -2"),
        (lambda: TABLE(MONOTONE).integral(0, 1, 0, axis=1), "no piecewise polynomial"),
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
