"""Steering how XLA orders and fuses operations on a CPU."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def in_one_step(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """`function(*arrays)`, with its result stored and its temporaries short-lived.

    XLA fuses and reorders across an optimization barrier, but not across a branch.
    """

    def never(*arrays: jax.Array) -> jax.Array:
        return jnp.zeros_like(function(*arrays))

    return lax.cond(lax.optimization_barrier(True), function, never, *arrays)
