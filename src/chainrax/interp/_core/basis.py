"""A spline's polynomial weights, and how its coefficients continue past the ends."""

import functools
import math
from typing import Literal

import numpy as np
from numpy.polynomial import Polynomial

Basis = int | Literal["keys"]
"""A B-spline's degree, or Keys' cubic convolution."""

Ends = Literal["mirror", "symmetric", "periodic", "edge", "zero"] | tuple[float, ...]
"""How coefficients continue: a named pattern, or the factors of c[-1], c[0], ... in
an equation whose right side is zero. "mirror" has c[-1] = c[1] and "symmetric" has
c[-1] = c[0]."""


def taps(basis: Basis) -> int:
    """The number of coefficients that one point reads along an axis."""
    return 4 if basis == "keys" else basis + 1


@functools.cache
def polynomials(basis: Basis) -> np.ndarray:
    """The weights of an inner piece as `[tap, power]`, in t = index - anchor."""
    if basis == "keys":
        a = -0.75  # PyTorch's and OpenCV's choice
        return np.array(
            [
                [0, a, -2 * a, a],
                [1, 0, -a - 3, a + 2],
                [0, -a, 2 * a + 3, -a - 2],
                [0, 0, a, -a],
            ]
        )
    # A B-spline is a sum of truncated powers, of which a piece sees the first few.
    u = Polynomial([0.5 if basis % 2 == 0 else 0.0, 1.0])
    table = np.zeros((basis + 1, basis + 1))
    for tap in range(basis + 1):
        for j in range(basis - tap + 1):
            term = (-1) ** j * math.comb(basis + 1, j) * (u + basis - tap - j) ** basis
            table[tap] += term.coef
    return table / math.factorial(basis)


def coefficient(ends: Ends, size: int, index: int) -> dict[int, float]:
    """Coefficient `index`, which may lie past an end, in terms of the stored ones."""
    if 0 <= index < size:
        return {index: 1.0}
    if ends == "zero":
        return {}
    if ends == "edge" or size == 1:
        return {0 if index < 0 else size - 1: 1.0}
    if ends == "periodic":
        return {index % size: 1.0}
    if isinstance(ends, str):
        gap = int(ends == "symmetric")
        period = 2 * (size - 1 + gap)
        return {min(index % period, period - gap - index % period): 1.0}
    factors = _solve_end(ends, size)
    return {j if index < 0 else size - 1 - j: f for j, f in enumerate(factors)}


def _solve_end(equation: tuple[float, ...], size: int) -> np.ndarray:
    """The factors of c[0], c[1], ... that give c[-1]."""
    own, *rest = equation
    if len(rest) <= size:
        return -np.array(rest) / own
    # On a short axis the equation reaches c[size], which the mirrored one defines.
    inner, far = np.array(rest[:size]), rest[size]
    return np.linalg.solve([[own, far], [far, own]], -np.stack([inner, inner[::-1]]))[0]
