"""The choices that a user makes for each axis, and their checking."""

import dataclasses

from chainrax._support.validation import choice
from chainrax.interp._core.basis import Ends
from chainrax.interp._core.plan import Axis

_BOUNDARIES = ("flat", "line", "free", "periodic", "reflect")

# The factors of c[-1], c[0], ... in the equation at an end.
_EQUATIONS: dict[tuple[int, str, str], tuple[float, ...]] = {
    (2, "line", "on_grid"): (1, -2, 1),
    (2, "line", "on_cell"): (1, -2, 1),
    (2, "free", "on_grid"): (1, -3, 3, -1),
    (2, "free", "on_cell"): (1, -3, 3, -1),
    (3, "flat", "on_cell"): (9, -11, 3, -1),
    (3, "line", "on_grid"): (1, -2, 1),
    (3, "line", "on_cell"): (3, -7, 5, -1),
    (3, "free", "on_grid"): (1, -4, 6, -4, 1),
    (3, "free", "on_cell"): (1, -4, 6, -4, 1),
}


@dataclasses.dataclass(frozen=True)
class NoInterp:
    """An axis that is indexed by an integer, such as a batch or channel axis.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.interp import BSpline, NoInterp, interpolate
        >>> rows = interpolate(jnp.arange(6.0).reshape(2, 3), [NoInterp(), BSpline(1)])
        >>> rows(jnp.arange(2), 0.5).tolist()
        [0.5, 3.5]
    """


@dataclasses.dataclass(frozen=True)
class BSpline:
    """How to interpolate along an axis.

    Attributes:
        degree: From 0 (nearest) to 5.
        boundary: What fixes the spline at the ends: "flat" (no slope), "line" (no
            curvature), "free" (the last two pieces are one), "periodic" or "reflect".
            None means "line" up to degree 3 and "reflect" above, where only
            "reflect" and "periodic" exist. But at degree 1 it means "flat", which stays
            within the range of the samples, unless the extrapolation is "line".
        grid: Where the domain ends: "on_grid" at the outer samples, or "on_cell" half
            a step beyond them.
        monotone: If true, a cubic never overshoots: between two samples it stays
            between their values. This is PCHIP, as in SciPy. Only its first derivative
            is continuous. It takes no boundary, and ends at the outer samples.

    Examples:
        >>> from chainrax.interp import BSpline
        >>> BSpline(3, grid="on_grid")
        BSpline(degree=3, boundary='line', grid='on_grid')
    """

    degree: int = 2
    _: dataclasses.KW_ONLY
    boundary: str | None = None
    grid: str = "on_cell"
    monotone: bool = False

    def __post_init__(self) -> None:
        degree = choice("BSpline", "degree", self.degree, range(6))
        choice("BSpline", "grid", self.grid, ("on_cell", "on_grid"))
        boundary = self.boundary
        if not isinstance(self.monotone, bool):
            raise TypeError(
                f"BSpline: monotone must be a bool, but is {self.monotone!r}."
            )
        if self.monotone and (degree != 3 or boundary is not None):
            raise ValueError(
                f"BSpline: a monotone spline has degree 3 and no boundary, but got "
                f"degree {degree} and {boundary!r}. Write BSpline(3, monotone=True)."
            )
        if boundary is None and degree != 1 and not self.monotone:
            boundary = "line" if degree <= 3 else "reflect"
        allowed = _BOUNDARIES if degree <= 3 else ("reflect", "periodic")
        if boundary is not None:
            choice("BSpline", f"at degree {degree}, boundary", boundary, allowed)
        object.__setattr__(self, "degree", degree)
        object.__setattr__(self, "boundary", boundary)

    def __repr__(self) -> str:
        ends = f"boundary={self.boundary!r}, grid={self.grid!r}"
        options = "monotone=True" if self.monotone else ends
        return f"BSpline(degree={self.degree}, {options})"


def make_spline(where: str, degree: int, boundary: str | None, grid: str) -> BSpline:
    """A `BSpline` whose errors name the function that the user called."""
    try:
        return BSpline(degree, boundary=boundary, grid=grid)
    except ValueError as error:
        raise ValueError(str(error).replace("BSpline", where, 1)) from None


def settled(
    spline: BSpline, extrapolate: str | None, usual: str = "fill"
) -> tuple[BSpline, str]:
    """Decide the boundary and the extrapolation, each of which suggests the other."""
    if extrapolate is None and spline.boundary == "periodic":
        # Only on cells is the domain a whole period.
        return dataclasses.replace(spline, grid="on_cell"), "periodic"
    if spline.boundary is None and spline.degree == 1:
        boundary = "line" if extrapolate == "line" else "flat"
        spline = dataclasses.replace(spline, boundary=boundary)
    return spline, extrapolate or usual


def make_axis(where: str, spline: BSpline, size: int, extrapolate: str) -> Axis:
    """The numbers for one axis of a spline."""
    degree, boundary, on_cell = spline.degree, spline.boundary, spline.grid == "on_cell"
    ends: Ends = "symmetric" if on_cell else "mirror"
    if boundary == "periodic":
        ends = "periodic"
    elif degree == 1 and boundary in ("line", "free"):
        ends = "edge"
    ends = _EQUATIONS.get((degree, str(boundary), spline.grid), ends)
    if boundary == "free" and 1 < size <= degree:
        # Too few samples fix only a line or a parabola, whose next difference is 0.
        ends = (1, -2, 1) if size == 2 else (1, -3, 3, -1)
    if degree % 2 == 0:
        anchors = (0, size - 1)
    elif on_cell and ends in ("symmetric", "periodic"):
        anchors = (-1, size - 1)
    else:
        # The first and the last polynomial also cover the outer half cells.
        anchors = (0, max(size - 2, 0))
    domain = (-0.5, size - 0.5) if on_cell else (0.0, size - 1.0)
    return Axis(size, degree, ends, domain, anchors, extrapolate)
