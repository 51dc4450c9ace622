"""Every public operation as a function of one array, for trying other devices."""

import jax
import jax.numpy as jnp
import numpy as np

import chainrax as cr
from chainrax import interp, layers, regularizers

IMAGES = np.random.default_rng(0).uniform(-1, 1, (2, 6, 6, 2)).astype(np.float32)


def spline(x):
    return interp.interpolate(x[0], [interp.BSpline(3)] * 2 + [interp.NoInterp()])


def inside(x):
    return 2.5 + 2 * x


def transformer(name):
    size = 32 if "_" in name else {"affine": 6, "projective": 8}[name]
    return layers.SpatialTransformer(
        lambda x: 0.1 * x.reshape(2, -1)[:, :size], transform=name
    )


@cr.custom_rule(forward=True)
def cube(x):
    return x**3


cube.def_rrule(lambda x: (cube(x), lambda dy: cr.Thunk(lambda: 3 * dy * x**2)))

OPERATIONS = {
    "custom_rule": cube,
    "sample": lambda x: interp.sample(x, inside(x)),
    "sample, a long prefilter": lambda x: interp.sample(
        jnp.tile(x, (1, 50, 1, 1)), inside(x), 3
    ),
    "sample, a volume": lambda x: interp.sample(
        x[..., None], x.reshape(2, -1, 3) + 0.4, 3, extrapolate="reflect"
    ),
    "sample, a line": lambda x: interp.sample(x, 9 * x, 2, extrapolate="line"),
    "sample, degree 5": lambda x: interp.sample(x, inside(x), 5),
    "identity_grid, shared": lambda x: interp.sample(
        x, interp.identity_grid((6, 6))[None] + x[:1], fill=x[0, 0, 0]
    ),
    "splat": lambda x: interp.splat(x, inside(x), (5, 7), 2),
    "grid_sample": lambda x: interp.grid_sample(x, x, "bicubic"),
    "grid_sample, bilinear": lambda x: interp.grid_sample(x, 1.3 * x),
    "affine_grid": lambda x: interp.affine_grid(x[:, :2, :3, 0], (4, 4)),
    "map_coordinates": lambda x: interp.map_coordinates(x[0, ..., 0], inside(x)),
    "interpolate": lambda x: spline(x)(*inside(x), 0),
    "interpolate, uneven": lambda x: interp.interpolate(
        x[0], [interp.BSpline(3)], points=jnp.cumsum(2 + x[1, 0, :, 0])
    )(4 + x),
    "Interpolant, a monotone integral": lambda x: interp.interpolate(
        x[0], [interp.BSpline(3, monotone=True)]
    ).integral(1.0, inside(x[1, 0])),
    "Interpolant, gradient": lambda x: spline(x).gradient(*inside(x), 0),
    "Interpolant, hessian": lambda x: spline(x).hessian(*inside(x), 0),
    "Dense": lambda x: layers.Dense(x[0, 0].T, x[1, 0, :, 0], jnp.tanh)(x),
    "Conv": lambda x: layers.Conv(x[:, :2, :2])(x),
    "MaxPool": layers.MaxPool(2),
    "MeanPool": layers.MeanPool(2),
    "Chain": layers.Chain(layers.flatten, jnp.tanh),
    "Dropout": lambda x: layers.Dropout(0.3)(x, key=jax.random.key(0)),
    "Residual": layers.Residual(jnp.tanh),
    "Affine": transformer("affine"),
    "Projective": transformer("projective"),
    "ThinPlateSpline": transformer("thin_plate_spline"),
    "FreeForm": transformer("free_form"),
    **{n: getattr(regularizers, n) for n in regularizers.__all__ if n != "mask"},
}


def derivatives(operation):
    """The value, a gradient and a Hessian-vector product, as one function."""

    def loss(x):
        return jnp.sum(jnp.sin(operation(x)))

    return lambda x: (operation(x), *jax.jvp(jax.grad(loss), (x,), (jnp.cos(x),)))
