"""A small model for the tests of this folder."""

import jax
import numpy as np

from chainrax.layers import (
    Chain,
    Dense,
)

KEY = jax.random.key(0)
X = np.ones((5, 3), np.float32)


def build(slope=2.0):
    return Chain(
        Dense.init(3, 4, lambda x: slope * x, key=KEY),
        lambda x: x + 1,
        head=Dense.init(4, 2, key=KEY),
    )
