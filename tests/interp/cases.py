"""Inputs that the tests of several subjects share."""

import jax
import jax.numpy as jnp
import numpy as np

from chainrax import interp

RNG = np.random.default_rng(0)
IMAGES = RNG.standard_normal((2, 6, 7, 2), np.float32)
COORDS = np.float32(RNG.uniform(-2, 8, (2, 9, 2)))
EXTRAPOLATIONS = ["fill", "blend", "flat", "line", "periodic", "reflect"]


def gradients(images, coords, **options):
    def total(images, coords):
        return jnp.nansum(interp.sample(images, coords, **options))

    return jax.grad(total, (0, 1))(images, coords)
