"""From samples to spline coefficients, in linear time.

Far from the ends, the inverse of the interpolation matrix is a convolution that decays
geometrically. Any boundary condition adds a correction of low rank near the ends. That
correction does not depend on the length, so a small dense system gives it.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from chainrax.interp._core.basis import Ends, coefficient, polynomials
from chainrax.interp._core.plan import Axis


class Filter(NamedTuple):
    """A convolution, plus `write @ read.T` on the samples nearest to the two ends.

    The convolution is with `kernel`, or is one recursive filter for each pole in turn.
    The two differ near the ends, so each has its own `read` and `write`.
    """

    poles: tuple[float, ...]
    kernel: np.ndarray
    read: np.ndarray
    write: np.ndarray


def _stencil(degree: int) -> np.ndarray:
    """The B-spline's values at the integers."""
    return polynomials(degree)[: 2 * (degree // 2) + 1, 0]


@functools.lru_cache(maxsize=64)
def inverse_matrix(degree: int, ends: Ends, size: int) -> np.ndarray:
    """The dense matrix that turns `size` samples into coefficients."""
    matrix = np.zeros((size, size))
    for row in range(size):
        for index, weight in enumerate(_stencil(degree), start=row - degree // 2):
            for source, factor in coefficient(ends, size, index).items():
                matrix[row, source] += weight * factor
    return np.linalg.inv(matrix)


@functools.lru_cache(maxsize=256)
def _filter(degree: int, ends: Ends, size: int, eps: float, recursive: bool) -> Filter:
    poles = tuple(float(z.real) for z in np.roots(_stencil(degree)) if abs(z) < 1)
    reach = math.ceil(math.log(eps / 8) / math.log(max(map(abs, poles)))) + 2
    edge = min(size, 2 * reach)
    response = inverse_matrix(degree, "periodic", 256)[0, :129]
    distances = np.abs(np.subtract.outer(range(edge), range(edge)))
    convolution = response[distances]
    if recursive:
        passes = [(1 - z) / (1 + z) * z**distances for z in poles]
        convolution = functools.reduce(np.matmul, reversed(passes))
    u, s, vt = np.linalg.svd(inverse_matrix(degree, ends, edge) - convolution)
    rank = 2 * len(poles)
    return Filter(poles, response[:reach], vt[:rank].T, u[:, :rank] * s[:rank])


def axis_filter(
    axis: Axis, dtype: DTypeLike, transposed: bool, *, recursive: bool = False
) -> Filter:
    """The prefilter of one axis, cut off at the precision of `dtype`."""
    eps = float(jnp.finfo(dtype).eps)
    own = _filter(axis.basis, axis.ends, axis.size, eps, recursive)
    if not transposed:
        return own
    return Filter(own.poles[::-1], own.kernel, read=own.write, write=own.read)
