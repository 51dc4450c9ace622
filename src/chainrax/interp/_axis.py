"""One axis of a spline, reduced to numbers that both back ends evaluate.

A boundary condition says how the coefficients continue past the ends. The XLA back end
appends those coefficients to the data. The kernel folds them into the weights of the
few pieces near an end, so that it needs no copy.
"""

import dataclasses
import functools
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import Polynomial

Basis = int | Literal["keys"]
"""A B-spline's degree, or Keys' cubic convolution."""

Ends = Literal["mirror", "symmetric", "periodic", "edge", "zero"] | tuple[float, ...]
"""How coefficients continue: a named pattern, or the factors of c[-1], c[0], ... in
an equation whose right side is zero. "mirror" has c[-1] = c[1] and "symmetric" has
c[-1] = c[0]."""


@dataclasses.dataclass(frozen=True)
class Axis:
    """All that decides the weights along one axis.

    Attributes:
        size: The number of coefficients.
        basis: The weights of an inner piece.
        ends: The coefficients beyond the ends.
        domain: Where the extrapolation takes over, in indices.
        anchors: The anchors of the first and the last piece.
        extrapolate: What happens outside `domain`.
        affine: (a, b, c) such that the index is (coordinate + a) * b + c.
        tie: PyTorch's conventions, if any. "even" rounds halves to even, and "still"
            has no slope on the first and the last sample.
    """

    size: int
    basis: Basis
    ends: Ends
    domain: tuple[float, float]
    anchors: tuple[int, int]
    extrapolate: str
    affine: tuple[float, float, float] = (0.0, 1.0, 0.0)
    tie: Literal["right", "even", "still"] = "right"

    def __post_init__(self) -> None:
        is_point = self.domain[0] == self.domain[1]
        if is_point and self.extrapolate in ("periodic", "reflect", "wrap"):
            object.__setattr__(self, "extrapolate", "flat")

    @property
    def width(self) -> int:
        """The number of coefficients that one point reads."""
        return taps(self.basis)

    @property
    def rounds(self) -> bool:
        """Whether a point's anchor is the nearest index, not the one below it."""
        return taps(self.basis) % 2 == 1

    @property
    def lead(self) -> int:
        """The taps before the anchor."""
        return (taps(self.basis) - 1) // 2


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that is static about a sampling.

    Attributes:
        axes: The interpolated axes.
        backend: "auto", "native" or "xla".
        slabs: If not 0, the data has one more leading axis of this length, which one
            more leading coordinate indexes. That stands for all `NoInterp` axes.
        reverse: Whether the coordinates come in the opposite order to the axes.
        compact: Prefer a short XLA program to a quick one, for higher derivatives.
        fixed_fill: "nan" or an infinity, to stand for the fill operand. As an array it
            would trip `jax_debug_nans`, and as a number NaN would equal no other plan.
    """

    axes: tuple[Axis, ...]
    backend: str
    slabs: int = 0
    reverse: bool = False
    compact: bool = False
    fixed_fill: str = ""

    def fill(self, operand: jax.Array) -> jax.Array:
        """The value of the points that are lost."""
        if not self.fixed_fill:
            return operand
        return jnp.full_like(operand, float(self.fixed_fill))

    def __repr__(self) -> str:
        return f"{self.backend}:{'x'.join(str(axis.basis) for axis in self.axes)}"


class Pieces(NamedTuple):
    """The polynomial weights of an axis.

    Attributes:
        wraps: Whether a window may run off the end and go on at index 0.
        first_inner: The first anchor whose window needs no folding.
        last_inner: The last such anchor.
        table: `table[piece, tap, power]`. Piece 0 serves all inner anchors; the
            other anchors follow in ascending order.
    """

    wraps: bool
    first_inner: int
    last_inner: int
    table: np.ndarray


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


@functools.lru_cache(maxsize=1024)
def pieces(axis: Axis, width: int) -> Pieces:
    """Fold the ends of `axis` into the weights of the pieces that reach past them.

    The kernel has one `width` for all axes, and gets a shorter axis padded with zeros.
    """
    wraps = axis.ends == "periodic" and axis.size >= width
    low, high = axis.anchors
    first, last = axis.lead, axis.size - width + axis.lead
    if wraps:
        first, last = low, high
    elif last < first or last < low:
        first, last = high + 1, high
    first, last = max(first, low), min(last, high)

    basis = polynomials(axis.basis)
    outer = [*range(low, first), *range(last + 1, high + 1)]
    table = np.zeros((1 + len(outer), width, width))
    table[0, : len(basis), : len(basis)] = basis
    for piece, anchor in enumerate(outer, start=1):
        start = min(max(anchor - axis.lead, 0), max(axis.size - width, 0))
        for index, weight in enumerate(basis, start=anchor - axis.lead):
            for source, factor in coefficient(axis.ends, axis.size, index).items():
                table[piece, source - start, : len(basis)] += factor * weight
    return Pieces(wraps, first, last, table)
