"""From samples to spline coefficients, in linear time.

Far from the ends, the inverse of the interpolation matrix is a convolution that decays
geometrically. Any boundary condition adds a correction of low rank near the ends. That
correction does not depend on the length, so a small dense system gives it.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad, batching

from chainrax.interp import _native
from chainrax.interp._axis import Axis, Ends, Plan, coefficient, polynomials
from chainrax.interp._primitive import alike, define

# Up to this length, one matrix product is quicker than the convolution.
_DENSE_SIZE = 256


class Filter(NamedTuple):
    """A convolution, plus `write @ read.T` on the samples nearest to the two ends."""

    poles: tuple[float, ...]
    kernel: np.ndarray
    read: np.ndarray
    write: np.ndarray


def _stencil(degree: int) -> np.ndarray:
    """The B-spline's values at the integers."""
    return polynomials(degree)[: 2 * (degree // 2) + 1, 0]


@functools.lru_cache(maxsize=64)
def _inverse(degree: int, ends: Ends, size: int) -> np.ndarray:
    matrix = np.zeros((size, size))
    for row in range(size):
        for index, weight in enumerate(_stencil(degree), start=row - degree // 2):
            for source, factor in coefficient(ends, size, index).items():
                matrix[row, source] += weight * factor
    return np.linalg.inv(matrix)


@functools.lru_cache(maxsize=256)
def _filter(degree: int, ends: Ends, size: int, eps: float) -> Filter:
    poles = tuple(float(z.real) for z in np.roots(_stencil(degree)) if abs(z) < 1)
    reach = math.ceil(math.log(eps / 8) / math.log(max(map(abs, poles)))) + 2
    edge = min(size, 2 * reach)
    response = _inverse(degree, "periodic", 256)[0, :129]
    distances = np.abs(np.subtract.outer(range(edge), range(edge)))
    u, s, vt = np.linalg.svd(_inverse(degree, ends, edge) - response[distances])
    rank = 2 * len(poles)
    return Filter(poles, response[:reach], vt[:rank].T, u[:, :rank] * s[:rank])


def _factors(axis: Axis, dtype: Any, transposed: bool) -> Filter:
    own = _filter(axis.basis, axis.ends, axis.size, float(jnp.finfo(dtype).eps))
    return own._replace(read=own.write, write=own.read) if transposed else own


def _product(matrix: np.ndarray, data: jax.Array, dim: int) -> jax.Array:
    """Apply a matrix along one axis. GPUs would round to TF32 by default."""
    result = jnp.tensordot(
        data, matrix.astype(data.dtype), (dim, 1), precision=lax.Precision.HIGHEST
    )
    return jnp.moveaxis(result, -1, dim)


def _filter_axis(data: jax.Array, axis: Axis, dim: int, transposed: bool) -> jax.Array:
    size, dim = axis.size, dim % data.ndim
    if size <= _DENSE_SIZE:
        inverse = _inverse(axis.basis, axis.ends, size)
        return _product(inverse.T if transposed else inverse, data, dim)

    def part(array: jax.Array, start: int, length: int) -> jax.Array:
        return lax.slice_in_dim(array, start, start + length, axis=dim)

    _, kernel, read, write = _factors(axis, data.dtype, transposed)
    reach = len(kernel)
    widths = [(reach, reach) if k == dim else (0, 0) for k in range(data.ndim)]
    padded = jnp.pad(data, widths)
    result = float(kernel[0]) * data
    for k in range(1, reach):
        pair = part(padded, reach - k, size) + part(padded, reach + k, size)
        result += float(kernel[k]) * pair
    ends = jnp.concatenate([part(data, 0, reach), part(data, size - reach, reach)], dim)
    fix = _product(write @ read.T, ends, dim)
    middle = part(result, reach, size - 2 * reach)
    first = part(result, 0, reach) + part(fix, 0, reach)
    last = part(result, size - reach, reach) + part(fix, reach, reach)
    return jnp.concatenate([first, middle, last], dim)


def _filtered_axes(plan: Plan) -> list[tuple[int, Axis]]:
    numbered = enumerate(plan.axes, start=-len(plan.axes) - 1)
    return [(dim, axis) for dim, axis in numbered if axis.width > 2 and axis.size > 1]


def _by_xla(data: jax.Array, *, plan: Plan, transposed: bool) -> list[jax.Array]:
    for dim, axis in _filtered_axes(plan):
        data = _filter_axis(data, axis, dim, transposed)
    return [data]


def _by_kernel(data: jax.Array, *, plan: Plan, transposed: bool) -> list[jax.Array]:
    batch = data.ndim - len(plan.axes) - 1
    for dim, axis in _filtered_axes(plan):
        factors = _factors(axis, data.dtype, transposed)
        data = _native.prefilter(data, factors, dim, batch)
    return [data]


def prefilter(data: jax.Array, plan: Plan) -> jax.Array:
    """The coefficients whose spline passes through `(..., *spatial, C)`."""
    if not _filtered_axes(plan):
        return data
    (data,) = alike([data], data.ndim - len(plan.axes) - 1)
    return _prefilter_p.bind(data, plan=plan, transposed=False)[0]


def _transpose(
    cotangents: Sequence[Any], _: Any, *, plan: Plan, transposed: bool
) -> Any:
    cotangent = ad.instantiate_zeros(cotangents[0])
    return _prefilter_p.bind(cotangent, plan=plan, transposed=not transposed)


def _batch(_: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
    if dims[0] is None:
        return _prefilter_p.bind(*operands, **params), [None]
    return _prefilter_p.bind(jnp.moveaxis(operands[0], dims[0], 0), **params), [0]


_prefilter_p = define(
    "chainrax_prefilter", _by_xla, _by_kernel, lambda data, **_: [data]
)
ad.deflinear2(_prefilter_p, _transpose)
batching.fancy_primitive_batchers[_prefilter_p] = _batch
