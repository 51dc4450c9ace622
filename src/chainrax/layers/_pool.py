"""Pooling layers."""

import math
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from chainrax._support.leaves import is_differentiable
from chainrax._support.validation import sizes_per_axis
from chainrax.layers._base.layer import Layer, constant
from chainrax.layers._base.layer_path import locate
from chainrax.layers._windows.geometry import (
    Padding,
    Sizes,
    Window,
    as_batch,
    make_window,
    one_spelling,
)
from chainrax.layers._windows.max_pool import MAX_TAPS, max_pool


class _Pool(Layer):
    window: Sizes = constant()
    _: KW_ONLY
    stride: Sizes | None = constant(None)
    padding: Padding = constant("valid")

    def _pool(self, x: jax.Array, window: Window) -> jax.Array:
        raise NotImplementedError

    def _settings(self) -> dict[str, object]:
        stride = self.window if self.stride is None else self.stride
        sizes = one_spelling(self.padding, window=self.window, stride=stride)
        return super()._settings() | sizes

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
        if is_differentiable(x) and window.size <= MAX_TAPS:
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
