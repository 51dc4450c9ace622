"""A sampling, reduced to the numbers that both back ends evaluate."""

import dataclasses
import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from chainrax.interp._core.basis import Basis, Ends, taps

Tie = Literal["right", "even", "level_ends"]
NotFinite = Literal["fill", "nan", "lower", "upper"]
Order = tuple[int, ...]
"""A partial derivative: how often it differentiates along each of `Plan.all_axes`."""


class Ruler(NamedTuple):
    """How to locate a coordinate without losing its digits.

    The index is `x + origin`, where `x = (coordinate + shift) * scale + offset` and the
    whole number `origin` is added as an integer. The domain holds the x from `lower` to
    `upper`, which are rounded inwards to the coordinates' precision.
    """

    shift: float
    scale: float
    offset: float
    origin: int
    lower: float
    upper: float
    length: float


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
        not_finite: What becomes of a coordinate that is NaN, or is infinite and not
            clamped. The point takes the "fill", has the value "nan", or is read with no
            slope at the "lower" or the "upper" end. With "nan" no infinity is clamped.
    """

    size: int
    basis: Basis
    ends: Ends
    domain: tuple[float, float]
    anchors: tuple[int, int]
    extrapolate: str
    affine: tuple[float, float, float] = (0.0, 1.0, 0.0)
    tie: Tie = "right"
    not_finite: NotFinite = "fill"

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

    @property
    def last_from_left(self) -> bool:
        """Whether a point on the last sample belongs to the piece on its left.

        The half cell on its right is level, so the identity warp would have no slope.
        """
        return self.basis == 1 and self.ends == "symmetric" and self.size > 1

    @property
    def reach(self) -> range:
        """The indices that windows read, with those beyond the ends."""
        low, high = self.anchors
        return range(low - self.lead, high - self.lead + self.width)

    @property
    def is_convex(self) -> bool:
        """Whether no weight is negative, so that one below zero is a rounding error."""
        return self.basis in range(2, 6) and isinstance(self.ends, str)

    def ruler(self, dtype: DTypeLike) -> Ruler:
        """The numbers that locate coordinates of a float `dtype`."""
        (shift, scale, offset), origin = self.affine, 0
        if scale == 1 and (shift + offset) % 1 == 0 and self.tie != "even":
            shift, offset, origin = 0, 0, int(shift + offset)
        lower, upper = (end - origin for end in self.domain)
        inner = -_round_down(-lower, dtype), _round_down(upper, dtype)
        return Ruler(shift, scale, offset, origin, *inner, upper - lower)


def _round_down(number: float, dtype: DTypeLike) -> float:
    near = np.array(number, dtype)
    below = np.nextafter(near, np.array(-np.inf, dtype))
    return float(below if float(near) > number else near)


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that is static about a sampling.

    Attributes:
        axes: The interpolated axes.
        backend: "auto", "native" or "xla".
        slices: If not 0, the data has one more leading axis of this length, which one
            more leading coordinate indexes. That stands for all `NoInterp` axes.
        reverse: Whether the coordinates come in the opposite order to the axes.
        fixed_fill: "nan" or an infinity, to stand for the fill operand. As an array it
            would trip `jax_debug_nans`, and as a number NaN would equal no other plan.
    """

    axes: tuple[Axis, ...]
    backend: str
    slices: int = 0
    reverse: bool = False
    fixed_fill: str = ""

    @functools.cached_property
    def all_axes(self) -> tuple[Axis, ...]:
        """One axis for each coordinate. That of the slices has degree 0."""
        ends = (0, self.slices - 1)
        leading = [Axis(self.slices, 0, "edge", ends, ends, "fill")] * (self.slices > 0)
        return (*leading, *self.axes)

    @property
    def columns(self) -> tuple[int, ...]:
        """Which coordinate belongs to each of `all_axes`, and the other way round."""
        first = int(self.slices > 0)
        interpolated = range(first, first + len(self.axes))
        return (*range(first), *interpolated[:: -1 if self.reverse else 1])

    @property
    def value_order(self) -> Order:
        """The order of the spline itself."""
        return (0,) * len(self.all_axes)

    def next_orders(self, order: Order) -> tuple[Order, ...]:
        """`order` differentiated once more, by each coordinate in turn."""
        return tuple(
            tuple(count + (k == axis) for k, count in enumerate(order))
            for axis in self.columns
        )

    def vanishes(self, order: Order) -> bool:
        """Whether a derivative goes beyond the degree of some axis."""
        return any(n >= a.width for n, a in zip(order, self.all_axes, strict=True))

    def fill(self, operand: jax.Array) -> jax.Array:
        """The value of the points outside the domain, or not finite."""
        if not self.fixed_fill:
            return operand
        return jnp.full_like(operand, float(self.fixed_fill))

    def __repr__(self) -> str:
        return f"{self.backend}:{'x'.join(str(axis.basis) for axis in self.axes)}"
