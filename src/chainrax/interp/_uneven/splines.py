"""Fitting and weighting the B-splines of one uneven axis.

An uneven cubic is a B-spline with a knot at each point. Its gaps are mirrored past the
ends, so evenly spaced points give the very coefficients of an even axis. All formulas
use ratios of gaps, which cannot overflow whatever the points' unit.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from chainrax._support.leaves import total
from chainrax.interp._uneven.points import locate, stored, take


def padded_gaps(points: jax.Array) -> jax.Array:
    """The distances between neighbours, with two mirrored ones at each end."""
    return jnp.pad(jnp.abs(jnp.diff(points)), 2, "symmetric")


def _cubic_pieces(gaps: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """The weights as `[interval, tap, power]`, for t from 0 to 1 in each interval.

    This is de Boor's recurrence, run on polynomials. `gaps` as by `padded_gaps`.
    """
    count = len(gaps) - 4
    far_left, left, right, far_right = (
        (gaps[k : k + count] / gaps[2:-2]).astype(dtype)[:, None] for k in (0, 1, 3, 4)
    )
    before = [jnp.zeros_like(left), left, left + far_left]
    after = [jnp.ones_like(right), 1 + right, 1 + right + far_right]
    weights = list(jnp.array([[[1, -1, 0, 0]], [[0, 1, 0, 0]]], dtype))
    for degree in (2, 3):
        carry, raised = jnp.zeros((1, 4), dtype), []
        for k, weight in enumerate(weights):
            behind = before[degree - 1 - k]
            share = weight / (after[k] + behind)
            times_t = jnp.roll(share, 1, axis=1)
            raised.append(carry + after[k] * share - times_t)
            carry = times_t + behind * share
        weights = [*raised, carry]
    return jnp.stack(weights, axis=1)


def _ghost(boundary: str | None, gaps: jax.Array, c: jax.Array) -> jax.Array:
    """The coefficient before `c[0]` that the boundary implies."""
    if boundary == "flat":
        return c[1]
    natural = 2 * c[0] - c[1]
    if boundary == "line":
        return natural
    # Not-a-knot: the curvature at point 0 continues the line through those at 1 and 2.
    h0, h1, h2, h3 = (gaps[2:6] / gaps[2]).astype(c.dtype)
    spans = 2 * h0 + h1, h0 + h1 + h2, h1 + h2 + h3
    slopes = [(c[k + 1] - c[k]) / span for k, span in enumerate(spans)]
    first = (slopes[1] - slopes[0]) / (h0 + h1)
    second = (slopes[2] - slopes[1]) / (h1 + h2)
    return natural + 2 * spans[0] * (first + (first - second) / h1)


def ghosts(boundary: str | None, gaps: jax.Array, c: jax.Array) -> list[jax.Array]:
    """The coefficients before and after those along the first axis of `c`."""
    return [_ghost(boundary, gaps, c), _ghost(boundary, gaps[:-7:-1], c[:-5:-1])]


def fit_cubics(
    boundary: str | None, points: jax.Array, samples: jax.Array
) -> jax.Array:
    """The coefficients of the cubics through the columns of `samples`."""
    gaps, size = padded_gaps(points), len(points)
    far_left, left, right, far_right = (gaps[k : k + size] for k in range(4))
    # At a point, the spline is a weighted sum of three coefficients.
    below = right / (left + right) * (right / (far_left + left + right))
    above = left / (left + right) * (left / (left + right + far_right))
    below, above = below.astype(samples.dtype), above.astype(samples.dtype)
    # Each end's weight of its ghost, in the row of that end.
    ends = jnp.zeros((size, 2), samples.dtype).at[0, 0].set(below[0])
    ends = ends.at[-1, 1].set(above[-1])
    # A ghost is `c[1]`, or else `2 * c[0] - c[1]`, apart from not-a-knot's correction.
    sign = 1 if boundary == "flat" else -1
    below, above = (
        below.at[0].set(0).at[-1].add(sign * above[-1]),
        above.at[-1].set(0).at[0].add(sign * below[0]),
    )
    solve = functools.partial(
        lax.linalg.tridiagonal_solve, below, 1 - below - above, above
    )
    if boundary != "free":
        return solve(samples)
    # Woodbury's identity adds that correction, which is not tridiagonal.
    natural = solve(jnp.concatenate([ends, samples], axis=1))
    free, line = (jnp.stack(ghosts(b, gaps, natural)) for b in ("free", "line"))
    excess = free - line
    (a, b), (c, d) = jnp.eye(2, dtype=samples.dtype) + excess[:, :2]
    u, v = excess[:, 2:] / (a * d - b * c)
    first, last = d * u - b * v, a * v - c * u
    return natural[:, 2:] - natural[:, :1] * first[None] - natural[:, 1:2] * last[None]


def _horner(powers: Sequence[jax.Array], t: jax.Array) -> jax.Array:
    t = t.astype(powers[0].dtype)[..., None]
    return functools.reduce(lambda high, low: high * t + low, reversed(powers))


def window(
    degree: int, points: jax.Array, x: jax.Array, dtype: jnp.dtype
) -> tuple[jax.Array, list[jax.Array]]:
    """The first coefficient that each `x` in the domain reads, and the weights."""
    start, t = locate(points, x)
    if degree == 0:
        return start + (t >= 0.5).astype(jnp.int32), [jnp.ones_like(t, dtype)]
    if degree == 1:
        return start, [(1 - t).astype(dtype), t.astype(dtype)]
    pieces = stored(_cubic_pieces(padded_gaps(points), dtype), x.size)
    weights = _horner([take(power, start) for power in jnp.unstack(pieces, axis=-1)], t)
    return start, list(jnp.unstack(weights, axis=-1))


def read_curve(table: jax.Array, points: jax.Array, x: jax.Array) -> jax.Array:
    """A cubic along one axis. Its polynomials take a third of the reads of a window."""
    pieces = _cubic_pieces(padded_gaps(points), table.dtype)[..., None]
    polynomials = total(
        pieces[:, tap] * table[tap : tap + len(pieces), None] for tap in range(4)
    )
    powers = jnp.unstack(stored(polynomials, x.size), axis=1)
    start, t = locate(points, x)
    return _horner([take(power, start) for power in powers], t)
