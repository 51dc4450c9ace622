"""A sampling, reduced to the numbers that both back ends evaluate."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp

from chainrax.interp._core.basis import Basis, Ends, taps

Tie = Literal["right", "even", "level_ends"]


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
        tie: PyTorch's conventions, if any. "even" rounds halves to even, and
            "level_ends" has no slope on the first and the last sample.
    """

    size: int
    basis: Basis
    ends: Ends
    domain: tuple[float, float]
    anchors: tuple[int, int]
    extrapolate: str
    affine: tuple[float, float, float] = (0.0, 1.0, 0.0)
    tie: Tie = "right"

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
        slices: If not 0, the data has one more leading axis of this length, which one
            more leading coordinate indexes. That stands for all `NoInterp` axes.
        reverse: Whether the coordinates come in the opposite order to the axes.
        compact: Prefer a short XLA program to a quick one, for higher derivatives.
        fixed_fill: "nan" or an infinity, to stand for the fill operand. As an array it
            would trip `jax_debug_nans`, and as a number NaN would equal no other plan.
    """

    axes: tuple[Axis, ...]
    backend: str
    slices: int = 0
    reverse: bool = False
    compact: bool = False
    fixed_fill: str = ""

    def fill(self, operand: jax.Array) -> jax.Array:
        """The value of the points outside the domain, or not finite."""
        if not self.fixed_fill:
            return operand
        return jnp.full_like(operand, float(self.fixed_fill))

    def __repr__(self) -> str:
        return f"{self.backend}:{'x'.join(str(axis.basis) for axis in self.axes)}"
