"""Definite integrals of an interpolant along one axis.

Between two breaks a spline is a polynomial, which Gauss-Legendre quadrature integrates
exactly. So this only reads the spline, and knows of no basis and no boundary.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.leaves import total
from chainrax.interp._arguments import locating_dtype
from chainrax.interp._fitted.lookup import Lookup
from chainrax.interp._uneven.points import Ticks, interval, stored, take


def _breaks(lookup: Lookup, k: int, dtype: jnp.dtype) -> jax.Array:
    """Where the pieces of an axis meet, from end to end, in its own coordinates."""
    degree, ticks = lookup.layout.splines[k].degree, lookup.ticks[k]
    if ticks:
        points = ticks.at(jnp.arange(ticks.size)).astype(dtype)
        if degree:
            return points
        middles = points[:-1] + jnp.diff(points) / 2
        return jnp.concatenate([points[:1], middles, points[-1:]])
    ends = first, last = lookup.layout.pipeline.domains[k]
    if lookup.layout.modes[k] == "blend":  # The pieces go on through the margins.
        size = lookup.shape[lookup.layout.dims[k]]
        # Without its value's axis, this is the length of the padded axis.
        margin = (lookup.coefficients.shape[k - len(lookup.ticks) - 1] - size) // 2
        first, last = first - margin, last + margin
    knots = np.arange(np.floor(first), last + 1) + (degree % 2 == 0) / 2
    breaks = np.union1d(knots.clip(first, last), [first, *ends, last])
    return jnp.asarray(np.resize(breaks, max(len(breaks), 2)), dtype)


def _sum_of_pieces(pieces: jax.Array, start: jax.Array, stop: jax.Array) -> jax.Array:
    """The sum of `pieces[start:stop]` for each point, from sums of 2, 4, 8, ... pieces.

    A difference of cumulative sums would have the rounding error, or the NaN, of all
    that lies before `start`. The axes of `(rows, *others, C)` broadcast to the points.
    """
    terms = []
    while len(pieces):
        pieces = stored(pieces)
        # Only the outer two lack the partner with which the next level counts them.
        for edge, row in ((start, start), (stop, stop - 1)):
            (term,) = jnp.take_along_axis(pieces, row[None, ..., None], 0, mode="clip")
            counts = (edge & 1 == 1) & (start < stop)
            terms.append(jnp.where(counts[..., None], term, 0))
        pieces, start, stop = pieces[:-1:2] + pieces[1::2], (start + 1) >> 1, stop >> 1
    return total(terms)


def _times(factor: jax.Array, values: jax.Array) -> jax.Array:
    """A product that is 0 if either is, even if the other is not finite."""
    factor = factor.astype(values.dtype)[..., None]
    is_void = (factor == 0) & ~jnp.isfinite(values)
    is_void |= (values == 0) & jnp.isinf(factor)
    return jnp.where(is_void, 0, factor) * jnp.where(is_void, 0, values)


def _quadrature(
    read: Callable[[jax.Array], jax.Array], degree: int, a: jax.Array, b: jax.Array
) -> jax.Array:
    """The integrals from `a` to `b`, between which there is no break."""
    nodes, weights = np.polynomial.legendre.leggauss(degree // 2 + 1)
    t = jnp.asarray((nodes + 1) / 2, a.dtype).reshape(-1, *[1] * a.ndim)
    a, b = a[None], b[None]
    is_finite = jnp.isfinite(a) & jnp.isfinite(b)
    length = jnp.where((a == b) & ~is_finite, 0, b - a)
    # An infinite limit is read there, where only a constant extrapolation has a value.
    far = jnp.where(jnp.isfinite(a), b, a)
    values = read(jnp.where(is_finite, a + t * jnp.where(is_finite, length, 0), far))
    mean = total(float(w / 2) * v for w, v in zip(weights, values, strict=True))
    return _times(length[0], mean)


def _between(
    over: Callable[[jax.Array, jax.Array], jax.Array],
    breaks: jax.Array,
    a: jax.Array,
    b: jax.Array,
) -> jax.Array:
    """The integrals for `(K, *points)` limits, given those `over` a part of a piece.

    What lies beyond each end counts as one more piece.
    """
    is_reversed = b < a
    a, b = jnp.where(is_reversed, b, a), jnp.where(is_reversed, a, b)
    # The first and the last break between the limits.
    low, high = interval(Ticks(len(breaks), breaks), jnp.stack([a, b]))
    first = jnp.where(a < breaks[0], 0, low + 1 + (a >= breaks[-1]).astype(low.dtype))
    is_before = (b <= take(breaks, high)).astype(high.dtype)
    last = jnp.where(b > breaks[-1], len(breaks) - 1, high - is_before)
    left, right = (
        jnp.where(first <= last, breaks.at[index].get(mode="clip"), b)
        for index in (first, last)
    )
    head, tail = over(jnp.stack([a, right]), jnp.stack([left, b]))
    column = breaks.reshape(-1, *[1] * a.ndim)
    whole = _sum_of_pieces(over(column[:-1], column[1:]), first, last)
    return jnp.where(is_reversed[..., None], -1.0, 1.0) * (head + whole + tail)


def _repeated(
    between: Callable[[jax.Array, jax.Array], jax.Array],
    is_mirrored: bool,
    breaks: jax.Array,
    limits: jax.Array,
) -> jax.Array:
    """The integral of a spline that repeats its domain, or mirrors it."""
    start, end = breaks[0], breaks[-1]
    is_inside = (limits >= start) & (limits <= end)
    turns, rest = jnp.divmod(limits - start, end - start)
    turns = jnp.where(is_inside, 0, jax.lax.stop_gradient(turns))
    is_back = (turns % 2 == 1) & is_mirrored
    a, b = jnp.where(is_inside, limits, jnp.where(is_back, end - rest, start + rest))
    # The integral up to a limit is `laps * whole + sign * between(start, folded)`.
    laps, sign = turns + is_back.astype(turns.dtype), jnp.where(is_back, -1.0, 1.0)
    start, end = jnp.full_like(a, start), jnp.full_like(a, end)
    parts = between(jnp.stack([start, start, a]), jnp.stack([end, a, b]))
    factors = jnp.stack([laps[1] - laps[0], sign[1] - sign[0], sign[1]])
    return _times(factors, parts).sum(0)


@functools.partial(jax.jit, static_argnums=3, inline=True)
def integral(
    lookup: Lookup, indices: list[jax.Array], columns: list[list[jax.Array]], k: int
) -> jax.Array:
    """The integral along the interpolated axis `k`, whose column has two limits."""
    shape = jnp.broadcast_shapes(
        *(x.shape for x in jax.tree.leaves((indices, columns)))
    )
    own = [[lookup.own(j, x) for x in column] for j, column in enumerate(columns)]
    dtype = locating_dtype(*own[k], lookup.coefficients)
    limits = jnp.stack([jnp.broadcast_to(x.astype(dtype), shape) for x in own[k]])
    breaks, mode = _breaks(lookup, k, dtype), lookup.layout.modes[k]
    # Falling points are turned round.
    direction = jnp.where(breaks[-1] < breaks[0], -1.0, 1.0).astype(dtype)

    def read(x: jax.Array) -> jax.Array:
        places = [direction * x if j == k else at[0] for j, at in enumerate(own)]
        places = jnp.broadcast_arrays(*places, *indices)
        which = lookup.slice_index(places[len(own) :], places[0])
        return lookup.read(which, places[: len(own)], 0)

    over = functools.partial(_quadrature, read, lookup.layout.splines[k].degree)
    breaks, limits = direction * breaks, direction * limits
    between = functools.partial(_between, over, breaks)
    is_point = not lookup.ticks[k] and len(set(lookup.ends(k))) == 1
    if mode in ("periodic", "reflect") and not is_point:
        values = _repeated(between, mode == "reflect", breaks, limits)
    else:
        values = between(*limits)
    unit = direction * (lookup.units[1][k].astype(dtype) if lookup.units else 1)
    return lookup.finished(values * unit.astype(values.dtype), 0)
