"""Sampling as one would write it in plain JAX: the baseline that autodiff gets."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np


def _weights(degree: int, t: jax.Array) -> Sequence[jax.Array]:
    if degree == 1:
        return 1 - t, t
    if degree == 2:
        return (0.5 - t) ** 2 / 2, 0.75 - t**2, (0.5 + t) ** 2 / 2
    s = 1 - t
    return s**3 / 6, 2 / 3 - t**2 + t**3 / 2, 2 / 3 - s**2 + s**3 / 2, t**3 / 6


def plain_sample(images: jax.Array, coords: jax.Array, degree: int) -> jax.Array:
    """Clamped gathers, and zero outside. Near an edge it is no B-spline of ours."""

    def one(image: jax.Array, points: jax.Array) -> jax.Array:
        taps = []
        for axis, size in enumerate(image.shape[:-1]):
            x = points[..., axis]
            anchor = jnp.floor(x + 0.5 if degree == 2 else x)
            first = anchor.astype(int) - degree // 2
            weights = enumerate(_weights(degree, x - anchor))
            taps.append([(jnp.clip(first + k, 0, size - 1), w) for k, w in weights])
        total = jnp.zeros((), image.dtype)
        for corner in itertools.product(*taps):
            indices, factors = zip(*corner, strict=True)
            weight = factors[0]
            for factor in factors[1:]:
                weight = weight * factor
            total = total + weight[..., None] * image[indices]
        inside = (points >= -0.5) & (points <= np.array(image.shape[:-1]) - 0.5)
        return jnp.where(inside.all(-1, keepdims=True), total, 0)

    return jax.vmap(one)(images, coords)
