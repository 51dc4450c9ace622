"""Maximum pooling, with a pullback that is quicker on a CPU than XLA's own."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from chainrax._support.leaves import total
from chainrax.layers._windows.geometry import Window, batch_sharding, make_window
from chainrax.rules import custom_rule

# Taps are unrolled, and the winner is stored in a byte.
MAX_TAPS = 32


@custom_rule
def max_pool(x: jax.Array, *, window: Window) -> jax.Array:
    """Pool `(N, *spatial, C)`."""
    return functools.reduce(jnp.maximum, window.taps(x, -math.inf))


def _winners(x: jax.Array, window: Window) -> jax.Array:
    """For each window, the place of its first maximum."""
    best, *others = window.taps(lax.stop_gradient(x), -math.inf)
    winner = jnp.zeros_like(best, jnp.int8)
    for place, tap in enumerate(others, start=1):
        winner, best = jnp.where(tap > best, place, winner), jnp.maximum(best, tap)
    return winner


@max_pool.def_rrule
def _max_pool_rrule(x: jax.Array, *, window: Window) -> Any:
    # The remainder changes no place. XLA takes it for costly, and so stores the winners
    # where it would find them again for each sample of a window.
    winner = lax.rem(_winners(x, window), np.int8(MAX_TAPS + 1))

    def pullback(dy: jax.Array) -> jax.Array:
        if window.stride == window.shape and window.padded == window.spatial:
            return _tile(dy, winner, window)
        taps = [jnp.where(winner == place, dy, 0) for place in range(window.size)]
        return total(window.spread(taps))

    return max_pool(x, window=window), pullback


def _tile(dy: jax.Array, winner: jax.Array, window: Window) -> jax.Array:
    """The pullback of windows that tile the input: a broadcast and no sum."""
    inner = range(2, 2 * len(window.shape) + 1, 2)
    outer = [0, *(axis - 1 for axis in inner), inner[-1] + 1]
    places = np.expand_dims(
        np.arange(window.size, dtype=np.int8).reshape(window.shape), outer
    )
    tiles = jnp.where(
        jnp.expand_dims(winner, inner) == places, jnp.expand_dims(dy, inner), 0
    )
    covered = [n * k for n, k in zip(window.out, window.shape, strict=True)]
    rest = [(0, n - m) for n, m in zip(window.spatial, covered, strict=True)]
    merged = jnp.reshape(
        tiles, (len(dy), *covered, dy.shape[-1]), out_sharding=batch_sharding(dy)
    )
    return jnp.pad(merged, [(0, 0), *rest, (0, 0)])


@max_pool.def_frule
def _max_pool_frule(primals: Any, tangents: Any, *, window: Window) -> Any:
    winner = _winners(primals[0], window).astype(jnp.int32)
    change = lax.select_n(winner, *window.taps(tangents[0]))
    return max_pool(*primals, window=window), change


for _stride in (2, 1):
    max_pool.def_example(
        lambda: (jax.random.normal(jax.random.key(0), (2, 5, 4, 2)),),
        kwargs={"window": make_window("MaxPool", (5, 4), (2, 2), _stride, 1, "valid")},
    )
