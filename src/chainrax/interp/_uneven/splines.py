"""Fitting and weighting the B-splines of one uneven axis.

An uneven cubic is a B-spline with a knot at each point. Its gaps are mirrored past the
ends, so evenly spaced points give the very coefficients of an even axis. All formulas
use ratios of gaps, which cannot overflow whatever the points' unit.

One coefficient is stored for each point; the "ghost" beyond each end follows from the
boundary. But not-a-knot's ghost magnifies rounding by the cube of the ratio of the
outer gap to the next. So that spline stores the outer coefficients that even gaps would
need for its values at the ends, and the true ones and the ghosts follow from those
values.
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


def _excess(gaps: jax.Array, c: jax.Array) -> jax.Array:
    """How far not-a-knot's coefficient beyond each end is from the natural spline's."""

    def at_start(gaps: jax.Array, c: jax.Array) -> jax.Array:
        # The curvature at point 0 continues the line through those at 1 and 2.
        h0, h1, h2, h3 = (gaps[2:6] / gaps[2]).astype(c.dtype)
        spans = 2 * h0 + h1, h0 + h1 + h2, h1 + h2 + h3
        slopes = [(c[k + 1] - c[k]) / span for k, span in enumerate(spans)]
        first = (slopes[1] - slopes[0]) / (h0 + h1)
        second = (slopes[2] - slopes[1]) / (h1 + h2)
        return 2 * spans[0] * (first + (first - second) / h1)

    return jnp.stack([at_start(gaps, c), at_start(gaps[:-7:-1], c[:-5:-1])])


def _outer(c: jax.Array, inset: int = 0) -> jax.Array:
    """The first and the last row, or those `inset` further in."""
    return jnp.stack([c[inset], c[-1 - inset]])


def _ghost_weights(gaps: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """At each outer point, the weight of the coefficient beyond it, as a column."""
    return (0.5 / (2 + _outer(gaps, 3) / _outer(gaps, 2))).astype(dtype)[:, None]


def _end_values(gaps: jax.Array, c: jax.Array) -> jax.Array:
    """A not-a-knot spline's values at the outer points."""
    return _outer(c) + _ghost_weights(gaps, c.dtype) * _excess(gaps, c)


def _solve_pair(matrix: jax.Array, columns: jax.Array) -> list[jax.Array]:
    """The two rows that solve a system of two equations."""
    scales = jnp.abs(matrix).max(axis=1, keepdims=True)
    ((a, b), (c, d)), (u, v) = matrix / scales, columns / scales
    return [(d * u - b * v) / (a * d - b * c), (a * v - c * u) / (a * d - b * c)]


def _unit_ends(size: int, dtype: jnp.dtype) -> jax.Array:
    """Two columns, with a one in the first row and in the last."""
    return jnp.zeros((size, 2), dtype).at[0, 0].set(1).at[-1, 1].set(1)


def _with_end_values(gaps: jax.Array, c: jax.Array, values: jax.Array) -> jax.Array:
    """`c` with the outer rows that make a not-a-knot spline end at `values`."""
    # The old outer rows may be far from the new ones, and would leave their rounding.
    c = jnp.concatenate([c[1:2], c[1:-1], c[-2:-1]])
    response = _end_values(gaps, _unit_ends(min(len(c), 5), c.dtype))
    first, last = _solve_pair(response, values - _end_values(gaps, c))
    return jnp.concatenate([c[:1] + first[None], c[1:-1], c[-1:] + last[None]])


def with_ghosts(boundary: str | None, points: jax.Array, c: jax.Array) -> jax.Array:
    """All coefficients of the cubics that the columns of `c` store: two rows more."""
    if boundary == "flat":
        ghosts = _outer(c, 1)
    elif boundary == "line":
        ghosts = 2 * _outer(c) - _outer(c, 1)
    else:
        gaps = padded_gaps(points)
        values = _end_values(jnp.ones_like(gaps), c)
        c = _with_end_values(gaps, c, values)
        excess = (values - _outer(c)) / _ghost_weights(gaps, c.dtype)
        ghosts = 2 * _outer(c) - _outer(c, 1) + excess
    return jnp.concatenate([ghosts[:1], c, ghosts[1:]])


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
    ends = _unit_ends(size, samples.dtype) * _ghost_weights(gaps, samples.dtype).T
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
    excess = _excess(gaps, natural)
    coupling = jnp.eye(2, dtype=samples.dtype) + excess[:, :2]
    first, last = _solve_pair(coupling, excess[:, 2:])
    c = natural[:, 2:] - natural[:, :1] * first[None] - natural[:, 1:2] * last[None]
    return _with_end_values(jnp.ones_like(gaps), c, _outer(samples))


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
