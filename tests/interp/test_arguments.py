import jax
import jax.numpy as jnp
import numpy as np
import pytest

from chainrax import interp
from chainrax.interp import NoInterp
from tests.interp.cases import COORDS, IMAGES

HUGE = jax.ShapeDtypeStruct((1, 50_000, 50_000, 1), jnp.float32)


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
