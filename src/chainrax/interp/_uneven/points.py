"""The points of an uneven axis: checking them, and finding a coordinate among them."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from chainrax._support.jax_internals.traces import is_tracer
from chainrax._support.scheduling import in_one_step
from chainrax.interp._arguments import locating_dtype, with_digits
from chainrax.interp._core.edges import ratio
from chainrax.interp._digits import TOLERATED_SHIFT, is_coarse

_CELLS_PER_POINT = 16
# Bisecting the whole axis for one coordinate costs about as much as passing this many.
_POINTS_PER_SEARCH = 8
# A cubic adds up three gaps, which may be mirror images of the longest.
_HEADROOM = 4


def far_start(points: np.ndarray) -> float:
    """The end nearest to 0, if measuring from it gives all points more digits, or 0."""
    first, last = float(points[0]), float(points[-1])
    nearest = min(first, last, key=abs)
    return nearest if abs(nearest) > abs(last - first) else 0.0


def checked_points(dim: int, given: object, size: int) -> np.ndarray | jax.Array | None:
    """Check the positions that a user gives for axis `dim`, and keep their digits."""
    if given is None:
        return None
    where, name = "interpolate", f"the points of axis {dim}"
    points = with_digits(where, name, given)
    if points.shape != (size,) or size < 2:
        raise ValueError(
            f"{where}: {name} must be one position for each of its {size} samples, and "
            f"at least 2, but have shape {points.shape}."
        )
    if is_tracer(points):
        return _usable_or_nan(points)
    exact = np.asarray(points, np.longdouble)  # It holds nanoseconds since 1970.
    check_order(where, name, exact)
    points = np.asarray(
        points, np.float32 if points.dtype == np.float32 else np.float64
    )
    limits = jnp.finfo(jax.dtypes.canonicalize_dtype(points.dtype))
    gaps, span = np.abs(np.diff(exact)), abs(exact[-1] - exact[0])
    if max(_HEADROOM * span, abs(exact).max()) > limits.max or gaps.min() < limits.tiny:
        raise ValueError(
            f"{where}: {name} span {span:.3g} with gaps from {gaps.min():.3g}, which "
            f"overflows or underflows {limits.dtype}. Rescale them."
        )
    start = far_start(points)
    rounded = (points.astype(np.float64) - start).astype(limits.dtype)
    changes = np.abs(np.abs(np.diff(rounded)) - gaps) / gaps
    k = changes.argmax()
    if changes[k] > 2 * TOLERATED_SHIFT:
        message = (
            f"{where}: {limits.dtype} has too few digits for {name}: it changes the "
            f"gap between points {k} and {k + 1}, {gaps[k]:.3g}, by {changes[k]:.0%}. "
            "Drop points that are so close, or turn on jax_enable_x64."
        )
        # Among many random points a few are always close, and do no harm.
        if start or not np.diff(rounded).all():
            raise ValueError(message)
        warnings.warn(message, stacklevel=4)
    return points


def check_order(where: str, name: str, points: np.ndarray) -> None:
    """Refuse known points that are not finite and strictly monotonic."""
    with np.errstate(all="ignore"):
        gaps = np.diff(points) * np.sign(points[1] - points[0])
    (wrong,) = np.nonzero(~(np.isfinite(gaps) & (gaps > 0)))
    if wrong.size:
        k = wrong[0]
        raise ValueError(
            f"{where}: {name} must be finite and strictly monotonic, but points {k} "
            f"and {k + 1} are {float(points[k])} and {float(points[k + 1])}. Sort the "
            "samples by their points, and drop those that repeat or are NaN. If "
            "rounding to float32 made them equal, pass NumPy's float64 or integers."
        )


def ordered_or_nan(points: jax.Array) -> jax.Array:
    """Traced points cannot be refused. All become NaN, and so does every value."""
    span = points[-1] - points[0]
    is_ordered = (jnp.diff(points) * jnp.sign(span) > 0).all()
    return points * jnp.where(is_ordered & jnp.isfinite(_HEADROOM * span), 1, jnp.nan)


@jax.jit
def _usable_or_nan(points: jax.Array) -> jax.Array:
    points = points.astype(locating_dtype(points))
    first, last = lax.stop_gradient((points[0], points[-1]))
    nearest, span = jnp.minimum(abs(first), abs(last)), abs(last - first)
    lacks_digits = is_coarse(nearest, span / (len(points) - 1), points.dtype)
    return ordered_or_nan(jnp.where((nearest > span) & lacks_digits, jnp.nan, points))


def take(table: jax.Array, index: Any) -> jax.Array:
    """The rows of `table` at indices that are known to be in range."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class Ticks:
    """The points of an axis, of which a lookup reads only those that it needs.

    Attributes:
        source: A pytree from which `read` takes them. None stands for 0, 1, 2, ....
    """

    size: int
    source: Any = None
    read: Callable[[Any, Any], jax.Array] = take

    def at(self, index: ArrayLike) -> jax.Array:
        """The points at indices that are in range."""
        if self.source is None:
            return jnp.asarray(index, float)
        return self.read(self.source, jnp.asarray(index))

    def outer(self) -> tuple[jax.Array, ...]:
        """The first two points and the last two."""
        return jnp.unstack(self.at(np.array([0, 1, self.size - 2, self.size - 1])))

    def ends(self) -> tuple[jax.Array, ...]:
        """The first and the last point."""
        return self.outer()[::3]

    def gaps(self, intervals: jax.Array | np.ndarray, wraps: bool) -> jax.Array:
        """The lengths of intervals, which repeat beyond the ends or are mirrored."""
        count = self.size - 1
        index = intervals % (count if wraps else 2 * count)
        xp = np if isinstance(index, np.ndarray) else jnp
        index = xp.minimum(index, 2 * count - 1 - index)
        left, right = self.at(xp.stack([index, index + 1]))
        return abs(right - left)


def for_intervals(
    function: Callable[[jax.Array], list[jax.Array]], ticks: Ticks, start: jax.Array
) -> list[jax.Array]:
    """`function(start)`, but once for each interval if there are fewer of those."""
    if start.size < ticks.size:
        return function(start)
    tables = stored(jnp.stack(function(jnp.arange(ticks.size - 1, dtype=start.dtype))))
    return [take(table, start) for table in jnp.unstack(tables)]


def stored(table: jax.Array) -> jax.Array:
    """Keep XLA from computing a row of `table` anew for each read."""
    return in_one_step(lambda table: table, table)


def interval(ticks: Ticks, x: jax.Array) -> jax.Array:
    """The interval that holds each `x`, or else the nearest.

    For many `x`, a table of equal cells leaves only the points of one cell to bisect.
    """
    ticks = dataclasses.replace(ticks, source=lax.stop_gradient(ticks.source))
    x = lax.stop_gradient(x)
    if ticks.source is None:
        return jnp.clip(x.astype(jnp.int32), 0, ticks.size - 2)
    first, last = (end.astype(x.dtype) for end in ticks.ends())
    cells = max(min(_CELLS_PER_POINT * ticks.size, x.size // 2), 1)

    def cell(x: jax.Array) -> jax.Array:
        share = (x - first) / (last - first)
        return jnp.clip((share * cells).astype(jnp.int32), 0, cells - 1)

    def bisect(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        count, start = state
        middle = jnp.minimum(start + (count + 1) // 2, ticks.size - 2)
        point = ticks.at(middle).astype(x.dtype)
        is_passed = jnp.where(last > first, point <= x, point >= x)
        return count // 2, jnp.where(is_passed, middle, start)

    if x.size * _POINTS_PER_SEARCH < max(ticks.size, _CELLS_PER_POINT**2):
        state = jnp.int32(ticks.size - 2), jnp.zeros_like(x, jnp.int32)
    else:
        inner = ticks.at(jnp.arange(1, ticks.size - 1)).astype(x.dtype)
        counts = jnp.zeros(cells, jnp.int32).at[cell(inner)].add(1)
        starts = stored(jnp.cumsum(counts, dtype=jnp.int32) - counts)
        state = counts.max(), take(starts, cell(x))
    # With cells, one step is mostly enough. Outside the loop it takes no extra pass.
    return lax.while_loop(lambda state: state[0] > 0, bisect, bisect(state))[1]


def locate(ticks: Ticks, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The interval of each `x` in the domain, and how far along it is, from 0 to 1."""
    start = interval(ticks, x)
    left, right = (ticks.at(start + k).astype(x.dtype) for k in (0, 1))
    return start, ratio(x - left, right - left)


def into_domain(
    mode: str, x: jax.Array, first: jax.Array, last: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Where `x` is read between the ends of an axis, and whether it takes the fill."""
    low, high = jnp.minimum(first, last), jnp.maximum(first, last)
    is_inside = (x >= low) & (x <= high)
    if mode == "fill":
        return jnp.where(is_inside, x, low), ~is_inside
    is_filled = jnp.isnan(x) if mode == "flat" else ~jnp.isfinite(x)
    x = jnp.where(is_filled, low, x)
    if mode == "blend":
        return x, is_filled
    if mode in ("flat", "line"):
        return jnp.where(x > high, high, jnp.where(x < low, low, x)), is_filled
    length = jnp.where(last == first, 1, last - first)
    if mode == "periodic":
        is_inside &= x != last
        rest = (x - first) % length
    else:
        rest = (x - first) % (2 * length)
        rest = jnp.where(abs(rest) > abs(length), 2 * length - rest, rest)
    return jnp.where(
        is_inside, x, first + rest * jnp.sign(abs(last - first))
    ), is_filled
