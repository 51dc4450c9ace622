"""The prefilter in XLA operations."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from chainrax.interp._core.filters import axis_filter, inverse_matrix
from chainrax.interp._core.plan import Axis

# Up to this length, one matrix product is quicker than the convolution.
_DENSE_SIZE = 256


def _product(matrix: np.ndarray, data: jax.Array, dim: int) -> jax.Array:
    """Apply a matrix along one axis. GPUs would round to TF32 by default."""
    result = jnp.tensordot(
        data, matrix.astype(data.dtype), (dim, 1), precision=lax.Precision.HIGHEST
    )
    return jnp.moveaxis(result, -1, dim)


def filter_axis(data: jax.Array, axis: Axis, dim: int, transposed: bool) -> jax.Array:
    """Filter `data` along its dimension `dim`."""
    size, dim = axis.size, dim % data.ndim
    if size <= _DENSE_SIZE:
        inverse = inverse_matrix(axis.basis, axis.ends, size)
        return _product(inverse.T if transposed else inverse, data, dim)

    def part(array: jax.Array, start: int, length: int) -> jax.Array:
        return lax.slice_in_dim(array, start, start + length, axis=dim)

    _, kernel, read, write = axis_filter(axis, data.dtype, transposed)
    reach = len(kernel)
    widths = [(reach, reach) if k == dim else (0, 0) for k in range(data.ndim)]
    padded = jnp.pad(data, widths)
    # Each coefficient depends on the whole line, so a NaN goes further than the kernel.
    result = float(kernel[0]) * data + (0 * data).sum(dim, keepdims=True)
    for k in range(1, reach):
        pair = part(padded, reach - k, size) + part(padded, reach + k, size)
        result += float(kernel[k]) * pair
    ends = jnp.concatenate([part(data, 0, reach), part(data, size - reach, reach)], dim)
    fix = _product(write @ read.T, ends, dim)
    middle = part(result, reach, size - 2 * reach)
    first = part(result, 0, reach) + part(fix, 0, reach)
    last = part(result, size - reach, reach) + part(fix, reach, reach)
    return jnp.concatenate([first, middle, last], dim)
