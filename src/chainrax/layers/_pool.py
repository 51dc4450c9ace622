"""Pooling layers."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from chainrax._support.leaves import is_differentiable, total
from chainrax._support.validation import sizes_per_axis
from chainrax.layers._context import locate
from chainrax.layers._layer import Layer, constant
from chainrax.layers._window import (
    Padding,
    Sizes,
    Window,
    as_batch,
    batch_sharding,
    make_window,
)
from chainrax.rules import custom_rule

# Taps are unrolled, and the winner is stored in a byte.
_MAX_TAPS = 32


class _Pool(Layer):
    window: Sizes = constant()
    stride: Sizes | None = constant(default=None, kw_only=True)
    padding: Padding = constant(default="valid", kw_only=True)

    def _pool(self, x: jax.Array, window: Window) -> jax.Array:
        raise NotImplementedError

    def __call__(self, x: ArrayLike) -> jax.Array:
        where = locate(self)
        rank = len(self.window) if isinstance(self.window, tuple) else 2
        shape = sizes_per_axis(where, "window", self.window, rank)
        x, batch = as_batch(jnp.asarray(x), rank, where)
        stride = shape if self.stride is None else self.stride
        window = make_window(where, x.shape[1:-1], shape, stride, 1, self.padding)
        if any(
            max(pad) >= size for pad, size in zip(window.padding, shape, strict=True)
        ):
            raise ValueError(
                f"{where}: the padding {self.padding} must be less than the window "
                f"{shape}, or some windows would hold no sample."
            )
        y = self._pool(x, window)
        return y.reshape(*batch, *y.shape[1:])


class MaxPool(_Pool):
    """The largest sample of each window. Of equal ones, the first gets the gradient.

    Attributes:
        window: One size for each spatial axis; one integer means a square in 2-D.
        stride: By default the window.
        padding: As for `Conv`. The padding never wins.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.layers import MaxPool
        >>> MaxPool((2,))(jnp.array([[1.0], [3.0], [2.0], [0.0]])).ravel()
        Array([3., 2.], dtype=float32)
    """

    def _pool(self, x: jax.Array, window: Window) -> jax.Array:
        if is_differentiable(x) and window.size <= _MAX_TAPS:
            return max_pool(x, window=window)
        if x.dtype == bool:
            return _reduce(x, False, lax.max, window)
        lowest = -math.inf if is_differentiable(x) else jnp.iinfo(x.dtype).min
        return _reduce(x, lowest, lax.max, window)


class MeanPool(_Pool):
    """The mean of each window, with the options of `MaxPool`. Padding is not counted.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.layers import MeanPool
        >>> MeanPool((2,))(jnp.array([[1.0], [3.0], [2.0], [0.0]])).ravel()
        Array([2., 1.], dtype=float32)
    """

    def _pool(self, x: jax.Array, window: Window) -> jax.Array:
        dtype = x.dtype if is_differentiable(x) else jnp.dtype(jnp.float32)
        wide = jnp.dtype(jnp.float32) if dtype.itemsize < 4 else dtype
        ones = jnp.ones((1, *window.spatial, 1), wide)
        sums, counts = (_reduce(a, 0, lax.add, window) for a in (x.astype(wide), ones))
        return (sums / counts).astype(dtype)


def _reduce(x: jax.Array, start: Any, operation: Any, window: Window) -> jax.Array:
    return lax.reduce_window(
        x,
        np.array(start, x.dtype),
        operation,
        (1, *window.shape, 1),
        (1, *window.stride, 1),
        ((0, 0), *window.padding, (0, 0)),
    )


@custom_rule
def max_pool(x: jax.Array, *, window: Window) -> jax.Array:
    """Pool `(N, *spatial, C)`. XLA's own gradient of this is slow on a CPU."""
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
    winner = lax.rem(_winners(x, window), np.int8(_MAX_TAPS + 1))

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
