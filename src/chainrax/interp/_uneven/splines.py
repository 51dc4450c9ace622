"""Fitting and weighting the cubic B-splines of one uneven axis.

An uneven cubic is a B-spline with a knot at each point. Its gaps are mirrored past the
ends, so evenly spaced points give the very coefficients of an even axis. All formulas
use ratios of gaps, which cannot overflow whatever the points' unit.

One coefficient is stored for each point; the "ghost" beyond each end follows from the
boundary. But not-a-knot's ghost magnifies rounding by the cube of the ratio of the
outer gap to the next. So that spline stores the outer coefficients that even gaps would
need for its values at the ends, and the true ones and the ghosts follow from those
values. Through two or three points it is one polynomial, and stores the samples.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from chainrax.interp._core.edges import ratio
from chainrax.interp._uneven.points import Ticks

Rows = Sequence[Any]
"""Coefficients or gaps, counted inwards from an end. Gaps are in units of the first."""

_EVEN = (1.0, 1.0, 1.0, 1.0)


def _excess(gaps: Rows, c: Rows) -> jax.Array:
    """How far not-a-knot's coefficient beyond an end is from the natural spline's."""
    # The curvature at point 0 continues the line through those at 1 and 2.
    h0, h1, h2, h3 = gaps
    spans = 2 * h0 + h1, h0 + h1 + h2, h1 + h2 + h3
    slopes = [(c[k + 1] - c[k]) / span for k, span in enumerate(spans)]
    first = (slopes[1] - slopes[0]) / (h0 + h1)
    second = (slopes[2] - slopes[1]) / (h1 + h2)
    return 2 * spans[0] * (first + (first - second) / h1)


def _ghost_weight(gaps: Rows) -> jax.Array:
    """At an outer point, the weight of the coefficient beyond it."""
    return 0.5 / (2 + gaps[1])


def _end_value(gaps: Rows, c: Rows) -> jax.Array:
    """A not-a-knot spline's value at an outer point."""
    return c[0] + _ghost_weight(gaps) * _excess(gaps, c)


def _outer_gaps(ticks: Ticks, dtype: jnp.dtype) -> list[Rows]:
    """The four gaps at each end."""
    inwards = np.arange(4)
    gaps = ticks.gaps(np.stack([inwards, ticks.size - 2 - inwards]), wraps=False)
    return [jnp.unstack(row) for row in ratio(gaps, gaps[:, :1]).astype(dtype)]


def _solve_pair(matrix: Sequence[Rows], sides: Rows) -> list[jax.Array]:
    """The two unknowns of a system of two equations."""
    scales = [lax.stop_gradient(jnp.maximum(abs(a), abs(b))) for a, b in matrix]
    (a, b, u), (c, d, v) = (
        [x / scale for x in (*row, side)]
        for row, side, scale in zip(matrix, sides, scales, strict=True)
    )
    return [(d * u - b * v) / (a * d - b * c), (a * v - c * u) / (a * d - b * c)]


def _outer_coefficients(
    gaps: Sequence[Rows], ends: Sequence[Rows], values: Rows, size: int
) -> list[jax.Array]:
    """The first and the last coefficient that make a not-a-knot spline end at `values`.

    The old ones may be far from those, and would leave their rounding. So it starts
    from their neighbours. With four points, each also counts at the other end.
    """
    misses = [
        value - _end_value(h, [c[1], c[1], c[2], c[2] if size == 4 else c[3]])
        for h, c, value in zip(gaps, ends, values, strict=True)
    ]
    own = [_end_value(h, (1, 0, 0, 0)) for h in gaps]
    if size == 4:
        other = [_end_value(h, (0, 0, 0, 1)) for h in gaps]
        steps = _solve_pair([(own[0], other[0]), (other[1], own[1])], misses)
    else:
        steps = [miss / weight for miss, weight in zip(misses, own, strict=True)]
    return [c[1] + step for c, step in zip(ends, steps, strict=True)]


def _with_rank_two(
    solve: Callable[[jax.Array], jax.Array],
    weights: Rows,
    measure: Callable[[jax.Array], Rows],
    samples: jax.Array,
) -> jax.Array:
    """Solve a system that is tridiagonal but for two rows, by Woodbury's identity.

    The first and the last row each add their weight times a `measure` of the solution.
    """
    columns = jnp.zeros_like(samples, shape=(len(samples), 2))
    columns = columns.at[0, 0].set(weights[0]).at[-1, 1].set(weights[1])
    plain = solve(jnp.concatenate([columns, samples], axis=1))
    u, v = measure(plain)
    first, last = _solve_pair([(1 + u[0], u[1]), (v[0], 1 + v[1])], (u[2:], v[2:]))
    return plain[:, 2:] - plain[:, :1] * first[None] - plain[:, 1:2] * last[None]


def fit_cubics(
    boundary: str | None, points: jax.Array, samples: jax.Array
) -> jax.Array:
    """The coefficients of the cubics through the columns of `samples`."""
    size, wraps = len(points), boundary == "periodic"
    if (boundary == "free" and size < 4) or (wraps and size == 2):
        return samples
    gaps = jnp.pad(jnp.abs(jnp.diff(points)), 2, "wrap" if wraps else "symmetric")
    far_left, left, right, far_right = (gaps[k : k + size - wraps] for k in range(4))
    # At a point, the spline is a weighted sum of three coefficients.
    below = ratio(right, left + right) * ratio(right, far_left + left + right)
    above = ratio(left, left + right) * ratio(left, left + right + far_right)
    below, above = below.astype(samples.dtype), above.astype(samples.dtype)
    beyond, middle = (below[0], above[-1]), 1 - below - above
    below, above = below.at[0].set(0), above.at[-1].set(0)
    if not wraps:
        # A ghost is `c[1]`, or else `2 * c[0] - c[1]` and not-a-knot's excess.
        sign = 1 if boundary == "flat" else -1
        below, above = (
            below.at[-1].add(sign * beyond[1]),
            above.at[0].add(sign * beyond[0]),
        )
        middle = 1 - below - above
    solve = functools.partial(lax.linalg.tridiagonal_solve, below, middle, above)
    if wraps:
        c = _with_rank_two(solve, beyond, lambda c: (c[-1], c[0]), samples[:-1])
        return jnp.concatenate([c, c[:1]])
    if boundary != "free":
        return solve(samples)

    def ends(c: jax.Array) -> list[Rows]:
        return [jnp.unstack(c[:4]), jnp.unstack(c[-4:])[::-1]]

    outer = _outer_gaps(Ticks(size, points), samples.dtype)
    c = _with_rank_two(
        solve, beyond, lambda c: [*map(_excess, outer, ends(c))], samples
    )
    values = samples[0], samples[-1]
    first, last = _outer_coefficients([_EVEN] * 2, ends(c), values, size)
    return jnp.concatenate([first[None], c[1:-1], last[None]])


def rows(boundary: str | None, ticks: Ticks, start: jax.Array) -> list[jax.Array]:
    """The stored coefficients on which each interval depends."""
    if boundary == "periodic":
        return [(start + k) % (ticks.size - 1) for k in range(-1, 3)]
    width = min(ticks.size, 4)
    first = jnp.clip(start - 1, 0, ticks.size - width)
    return [first + k for k in range(width)]


def taps(
    boundary: str | None, ticks: Ticks, start: jax.Array, stored: Sequence[jax.Array]
) -> list[jax.Array]:
    """The coefficients that `pieces` weights, from those `(*P, C)` at `rows`.

    Each interval finds the ghosts as if it lay at an end, and keeps them if it does.
    That suits a few points, for which `extended` would pass over the whole table.
    """
    c, size, start = list(stored), ticks.size, start[..., None]
    if not has_ghosts(boundary, size):
        return c
    ends = c, c[::-1]
    if boundary == "flat":
        ghosts = [end[1] for end in ends]
    elif boundary == "line":
        ghosts = [2 * end[0] - end[1] for end in ends]
    else:
        gaps = _outer_gaps(ticks, c[0].dtype)
        values = [_end_value(_EVEN, end) for end in ends]
        outer = _outer_coefficients(gaps, ends, values, size)
        ghosts = [
            2 * own - end[1] + (value - own) / _ghost_weight(h)
            for own, end, value, h in zip(outer, ends, values, gaps, strict=True)
        ]
        c[0] = jnp.where(start <= 1, outer[0], c[0])
        c[3] = jnp.where(start >= size - 3, outer[1], c[3])
    padded = [ghosts[0], *c, ghosts[1]]
    if size == 2:
        return padded
    first, last = padded[:4], padded[-4:]
    return [
        jnp.where(start == 0, a, jnp.where(start == size - 2, b, inner))
        for a, b, inner in zip(first, last, padded[1:5], strict=True)
    ]


def has_ghosts(boundary: str | None, size: int) -> bool:
    """Whether `taps` are other coefficients than the stored ones."""
    return boundary != "periodic" and not (boundary == "free" and size < 4)


def extended(boundary: str | None, ticks: Ticks, c: jax.Array) -> jax.Array:
    """The true coefficients of the columns of `c`, with a ghost at each end."""
    start = jnp.array([0, ticks.size - 2], jnp.int32)
    ends = taps(
        boundary, ticks, start, [c[row] for row in rows(boundary, ticks, start)]
    )
    first, last = jnp.stack(ends, axis=1)
    return jnp.concatenate([first[:2], c[1:-1], last[2:]])


def _one_polynomial(ticks: Ticks, start: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Lagrange's weights of two or three samples in the polynomial through them."""
    left, right = ticks.at(start), ticks.at(start + 1)
    nodes = [ratio(ticks.at(k) - left, right - left) for k in range(ticks.size)]
    weights = []
    for k, own in enumerate(nodes):
        powers = [jnp.ones_like(own), *[jnp.zeros_like(own)] * 3]
        for node in nodes[:k] + nodes[k + 1 :]:
            pairs = zip([jnp.zeros_like(own), *powers[:-1]], powers, strict=True)
            powers = [(lower - node * power) / (own - node) for lower, power in pairs]
        weights.append(jnp.stack(powers, axis=-1))
    return jnp.stack(weights, axis=-2).astype(dtype)


def pieces(
    boundary: str | None, ticks: Ticks, start: jax.Array, dtype: jnp.dtype
) -> jax.Array:
    """The weights of `taps` as `[..., tap, power]`, for t from 0 to 1.

    This is de Boor's recurrence, run on polynomials.
    """
    if boundary == "free" and ticks.size < 4:
        return _one_polynomial(ticks, start, dtype)
    around = jnp.expand_dims(np.arange(-2, 3, dtype=np.int32), range(start.ndim))
    gaps = ticks.gaps(start[..., None] + around, wraps=boundary == "periodic")
    gaps = ratio(gaps, gaps[..., 2:3]).astype(dtype)
    far_left, left, _, right, far_right = jnp.split(gaps, 5, axis=-1)
    before = [jnp.zeros_like(left), left, left + far_left]
    after = [jnp.ones_like(right), 1 + right, 1 + right + far_right]
    lines = np.array([[1, -1, 0, 0], [0, 1, 0, 0]], dtype)
    weights = [jnp.expand_dims(line, range(start.ndim)) for line in lines]
    for degree in (2, 3):
        carry, raised = jnp.zeros_like(weights[0]), []
        for k, weight in enumerate(weights):
            behind = before[degree - 1 - k]
            share = weight / (after[k] + behind)
            times_t = jnp.roll(share, 1, axis=-1)
            raised.append(carry + after[k] * share - times_t)
            carry = times_t + behind * share
        weights = [*raised, carry]
    return jnp.stack(weights, axis=-2)
