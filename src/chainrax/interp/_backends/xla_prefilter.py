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

    def solved(line: jax.Array) -> jax.Array:
        inverse = inverse_matrix(axis.basis, axis.ends, line.shape[dim])
        return _product(inverse.T if transposed else inverse, line, dim)

    def part(array: jax.Array, start: int, stop: int | None) -> jax.Array:
        return lax.slice_in_dim(array, start, stop, axis=dim)

    if size <= _DENSE_SIZE:
        return solved(data)
    kernel = axis_filter(axis, data.dtype, transposed).kernel
    reach = len(kernel)

    def shifted(by: int) -> jax.Array:
        return part(data, reach + by, size - reach + by)

    middle = float(kernel[0]) * shifted(0)
    for k in range(1, reach):
        middle += float(kernel[k]) * (shifted(-k) + shifted(k))
    # The two ends make one short line, whose seam is too far from them to matter.
    ends = [part(data, 0, 2 * reach), part(data, -2 * reach, None)]
    outer = solved(jnp.concatenate(ends, dim))
    parts = [part(outer, 0, reach), middle, part(outer, -reach, None)]
    # Each coefficient depends on the whole line, so a NaN goes further than the kernel.
    # A sum of floats in place of this test would make XLA store every shifted copy.
    is_finite = jnp.isfinite(data).all(dim, keepdims=True)
    return jnp.where(is_finite, jnp.concatenate(parts, dim), jnp.nan)
