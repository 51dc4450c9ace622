"""The points of an uneven axis: checking them, and finding a coordinate among them."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from chainrax._support.jax_internals.traces import is_tracer
from chainrax._support.scheduling import in_one_step
from chainrax.interp._arguments import TOLERATED_SHIFT, as_array, locating_dtype

Points = tuple[jax.Array | None, ...]
"""The samples' positions along each interpolated axis, or None for an even one."""

_CELLS_PER_POINT = 16
_NEEDS_DIGITS = "Subtract the first point from all, or turn on jax_enable_x64."


def checked_points(dim: int, given: object, size: int) -> jax.Array | None:
    """Check the positions that a user gives for axis `dim`, if any."""
    if given is None:
        return None
    where, name = "interpolate", f"the points of axis {dim}"
    # Under `jit`, points that are constants can still be checked.
    with jax.ensure_compile_time_eval():
        points = as_array(where, name, given, real=True)
        points = points.astype(locating_dtype(points))
    if points.shape != (size,) or size < 2:
        raise ValueError(
            f"{where}: {name} must be one position for each of its {size} samples, and "
            f"at least 2, but have shape {points.shape}."
        )
    if is_tracer(points):
        return points
    x = np.asarray(points)
    with np.errstate(all="ignore"):
        gaps = np.diff(x) * np.sign(x[1] - x[0])
    (wrong,) = np.nonzero(~(np.isfinite(gaps) & (gaps > 0)))
    if wrong.size:
        k = wrong[0]
        fix = "Sort the samples by their points, and drop those that repeat or are NaN."
        if x[k] == x[k + 1] and len(set(np.asarray(given)[k : k + 2])) == 2:
            fix = _NEEDS_DIGITS
        raise ValueError(
            f"{where}: {name} must be finite and strictly monotonic, but in {x.dtype} "
            f"points {k} and {k + 1} are {x[k]!s} and {x[k + 1]!s}. {fix}"
        )
    shifts = np.abs(np.asarray(given, np.float64) - x)
    if np.any(np.maximum(shifts[:-1], shifts[1:]) > TOLERATED_SHIFT * gaps):
        warnings.warn(
            f"{where}: rounding to {x.dtype} moves {name} by up to {shifts.max():.3g}, "
            f"more than {TOLERATED_SHIFT:.0%} of a gap between them. {_NEEDS_DIGITS}",
            stacklevel=4,
        )
    return points


def take(table: jax.Array, index: jax.Array) -> jax.Array:
    """The rows of `table` at indices that are known to be in range."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def stored(table: jax.Array, reads: int) -> jax.Array:
    """Keep XLA from computing a row of `table` anew for each of many `reads`."""
    return table if reads <= len(table) else in_one_step(lambda table: table, table)


def _interval(points: jax.Array, x: jax.Array) -> jax.Array:
    """The interval of `points` that holds each `x` of their domain.

    A table of equal cells leaves only the points of one cell to bisect.
    """
    cells = max(min(_CELLS_PER_POINT * len(points), x.size // 2), 1)
    density = cells / (points[-1] - points[0])

    def cell(x: jax.Array) -> jax.Array:
        return jnp.clip(((x - points[0]) * density).astype(jnp.int32), 0, cells - 1)

    def bisect(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        count, start = state
        middle = jnp.minimum(start + (count + 1) // 2, len(points) - 2)
        point = take(points, middle)
        is_passed = jnp.where(density > 0, point <= x, point >= x)
        return count // 2, jnp.where(is_passed, middle, start)

    counts = jnp.zeros(cells, jnp.int32).at[cell(points[1:-1])].add(1)
    starts = stored(jnp.cumsum(counts, dtype=jnp.int32) - counts, x.size)
    # One step is mostly enough. Outside the loop, it takes no pass of its own.
    state = bisect((counts.max(), take(starts, cell(x))))
    return lax.while_loop(lambda state: state[0] > 0, bisect, state)[1]


def locate(points: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The interval of each `x` in the domain, and how far along it is, from 0 to 1."""
    points = points.astype(x.dtype)
    start = _interval(*lax.stop_gradient((points, x)))
    return start, (x - take(points, start)) / take(jnp.diff(points), start)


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
