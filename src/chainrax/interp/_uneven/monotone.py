"""The monotone cubic of Fritsch and Butland, with the ends of SciPy's PCHIP.

Its slopes are not linear in the samples, so it stores the samples, and finds the slopes
when it is read. It therefore stays monotone whatever an optimizer does to them.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from chainrax.interp._core.edges import ratio
from chainrax.interp._uneven.points import Ticks


def neighbours(ticks: Ticks, start: jax.Array) -> list[jax.Array]:
    """The four samples around each interval. One beyond an end is never used."""
    return [jnp.clip(start + k, 0, ticks.size - 1) for k in range(-1, 3)]


def _inner_slope(own: jax.Array, other: jax.Array, share: jax.Array) -> jax.Array:
    """A weighted harmonic mean of two secants, or 0 at an extremum.

    `share` is the part that the own interval has of the two.
    """
    agree = jnp.sign(own) * jnp.sign(other) > 0
    own, other = jnp.where(agree, own, 1), jnp.where(agree, other, 1)
    mean = own * ratio(3 * other, (2 - share) * other + (1 + share) * own)
    return jnp.where(agree, mean, 0)


def _end_slope(own: jax.Array, other: jax.Array, share: jax.Array) -> jax.Array:
    """That of the parabola through three samples, cut back so as not to overshoot."""
    slope = own + share * (own - other)
    slope = jnp.where(jnp.sign(slope) == jnp.sign(own), slope, 0)
    return jnp.where(abs(slope) > 3 * abs(own), 3 * own, slope)


def slopes(
    ticks: Ticks, start: jax.Array, samples: Sequence[jax.Array]
) -> list[jax.Array]:
    """The slopes at both ends of each interval, per its length, from `neighbours`."""
    before, own, after = (samples[k + 1] - samples[k] for k in range(3))
    if ticks.size == 2:
        return [own, own]
    gap = ticks.gaps(start, wraps=False)

    def side(step: int, rise: jax.Array) -> tuple[jax.Array, ...]:
        """A neighbouring secant per the own gap, and the own gap's share."""
        other = ticks.gaps(start + step, wraps=False)
        scale, share = (
            ratio(gap, x).astype(own.dtype)[..., None] for x in (other, gap + other)
        )
        return rise * scale, share

    left, right = side(-1, before), side(1, after)
    found = []
    for end, near, far in ((0, left, right), (ticks.size - 2, right, left)):
        is_end = (start == end)[..., None]
        slope = jnp.where(is_end, _end_slope(own, *far), _inner_slope(own, *near))
        # The comparisons above would make a slope of 0 out of a NaN.
        is_missing = jnp.isnan(jnp.where(is_end, far[0], near[0]))
        found.append(jnp.where(is_missing, jnp.nan, slope))
    return found


def hermite(
    a: jax.Array, b: jax.Array, slope_a: jax.Array, slope_b: jax.Array, t: jax.Array
) -> jax.Array:
    """The cubic from `a` to `b`, which not even rounding takes beyond them."""
    rise = b - a
    cubic = slope_a + slope_b - 2 * rise
    value = a + t * (slope_a + t * (rise - slope_a - cubic + t * cubic))
    exact = jnp.where(t == 1, b, jnp.clip(value, jnp.minimum(a, b), jnp.maximum(a, b)))
    return lax.stop_gradient(exact) + (value - lax.stop_gradient(value))
