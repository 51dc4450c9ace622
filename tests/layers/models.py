"""A small model for the tests of this folder."""

import jax
import numpy as np

from chainrax.layers import (
    Chain,
    Dense,
)

KEY = jax.random.key(0)
X = np.ones((5, 3), np.float32)


def normal(*shape):
    """JAX's own generator would compile anew for each shape."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def dense(n_in, n_out, *activation):
    return Dense(normal(n_in, n_out) / 2, normal(n_out) / 2, *activation)


def build(slope=2.0):
    return Chain(dense(3, 4, lambda x: slope * x), lambda x: x + 1, head=dense(4, 2))
