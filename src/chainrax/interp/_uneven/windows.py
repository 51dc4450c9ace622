"""Which coefficients a point reads along one uneven axis, and how it combines them."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from chainrax._support.leaves import total
from chainrax.interp._bspline import BSpline
from chainrax.interp._uneven import monotone, splines
from chainrax.interp._uneven.points import Ticks, for_intervals, locate, take
from chainrax.rules import NoTangent, scalar_rule


class Window(NamedTuple):
    """Indices along an axis, and what makes one value `(*P, C)` of those there."""

    rows: list[jax.Array]
    combine: Callable[[Sequence[jax.Array]], jax.Array]


@scalar_rule(lambda y, t, is_unknown: (jnp.where(is_unknown, jnp.nan, y), NoTangent()))
def _without_slope(t: jax.Array, is_unknown: jax.Array) -> jax.Array:
    """Zeros, whose derivative by `t` is NaN where it `is_unknown`."""
    return jnp.zeros_like(is_unknown, t.dtype)


_without_slope.def_example(lambda: (jnp.ones(2), jnp.zeros(2, bool)))


def _through(a: jax.Array, b: jax.Array, t: jax.Array, value: jax.Array) -> jax.Array:
    """`value` between two samples, but on either that sample, even beside a NaN."""
    is_spoilt = ((t == 0) | (t == 1)) & ~jnp.isfinite(value)
    sample = jnp.where(t == 0, a, b) + _without_slope(t, is_spoilt)
    return jnp.where(is_spoilt, sample, value)


def _horner(powers: Sequence[jax.Array], t: jax.Array) -> jax.Array:
    return functools.reduce(lambda high, low: high * t + low, reversed(powers))


def _monotone(ends: Sequence[jax.Array], t: jax.Array) -> jax.Array:
    a, b, slope_a, slope_b = ends
    return _through(a, b, t, monotone.hermite(a, b, slope_a, slope_b, t))


def _monotone_ends(
    ticks: Ticks, start: jax.Array, samples: Sequence[jax.Array]
) -> list[jax.Array]:
    return [*samples[1:3], *monotone.slopes(ticks, start, samples)]


def window(
    spline: BSpline, ticks: Ticks, x: jax.Array, dtype: jnp.dtype, is_extended: bool
) -> Window:
    """The window of each `x` in the domain, among coefficients of `dtype`.

    If `is_extended`, those are the ones of `splines.extended`.
    """
    start, t = locate(ticks, x)
    # On a periodic axis the last sample is the first again.
    count = ticks.size - (spline.boundary == "periodic")
    if spline.degree == 0:
        nearest = start + (t >= 0.5).astype(jnp.int32)
        return Window([jnp.where(nearest < count, nearest, 0)], lambda taps: taps[0])
    t = t.astype(dtype)[..., None]
    if spline.degree == 1:
        return Window(
            [start, jnp.where(start + 1 < count, start + 1, 0)],
            lambda taps: _through(taps[0], taps[1], t, (1 - t) * taps[0] + t * taps[1]),
        )
    if spline.monotone:
        return Window(
            monotone.neighbours(ticks, start),
            lambda taps: _monotone(_monotone_ends(ticks, start, taps), t),
        )

    def powers(start: jax.Array) -> list[jax.Array]:
        pieces = splines.pieces(spline.boundary, ticks, start, dtype)
        return list(jnp.unstack(pieces, axis=-1))

    weights = _horner(for_intervals(powers, ticks, start), t)

    def combine(taps: Sequence[jax.Array]) -> jax.Array:
        if not is_extended:
            taps = splines.taps(spline.boundary, ticks, start, taps)
        return total(weights[..., k, None] * tap for k, tap in enumerate(taps))

    if is_extended:
        return Window([start + k for k in range(4)], combine)
    return Window(splines.rows(spline.boundary, ticks, start), combine)


def read_curve(
    spline: BSpline, ticks: Ticks, table: jax.Array, x: jax.Array
) -> jax.Array:
    """A cubic `(rows, C)` along its only axis, for more points than it has intervals.

    Each interval's polynomial is found once, and takes fewer reads than a window.
    """
    start, t = locate(ticks, x)
    t = t.astype(table.dtype)[..., None]

    def ends(start: jax.Array) -> list[jax.Array]:
        samples = [take(table, row) for row in monotone.neighbours(ticks, start)]
        return _monotone_ends(ticks, start, samples)

    def powers(start: jax.Array) -> list[jax.Array]:
        pieces = splines.pieces(spline.boundary, ticks, start, table.dtype)
        if splines.has_ghosts(spline.boundary, ticks.size):
            true = splines.extended(spline.boundary, ticks, table)
            taps = [true[k : k + len(start)] for k in range(4)]
        else:
            taps = [take(table, k) for k in splines.rows(spline.boundary, ticks, start)]
        return [
            total(power[:, k, None] * tap for k, tap in enumerate(taps))
            for power in jnp.unstack(pieces, axis=-1)
        ]

    if spline.monotone:
        return _monotone(for_intervals(ends, ticks, start), t)
    return _horner(for_intervals(powers, ticks, start), t)
