"""From coordinates to windows and weights, in XLA operations.

Nothing here is differentiated: a derivative is only another table of polynomials.
kernel/locate.h takes the same steps.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from numpy.polynomial.polynomial import polyder

from chainrax.interp._core.basis import polynomials
from chainrax.interp._core.plan import Axis, Order, Plan, Ruler


class Place(NamedTuple):
    """Points along one axis.

    Attributes:
        anchor: The index of the piece that holds the point.
        t: The distance from the anchor.
        sign: The derivative of `t` by the coordinate.
        filled: Whether the point reads nothing, and takes the fill.
        is_nan: Whether it takes NaN in place of the fill.
    """

    anchor: jax.Array
    t: jax.Array
    sign: jax.Array
    filled: jax.Array
    is_nan: jax.Array


def _fold(mode: str, ruler: Ruler, x: jax.Array) -> tuple[jax.Array, jax.Array | bool]:
    """Bring points into a periodic or reflected domain, and say which are mirrored."""
    *_, lower, upper, length = ruler
    if mode == "reflect":
        y = lax.rem(x, jnp.asarray(2 * length, x.dtype))
        y = jnp.where(first := y < lower, 2 * lower - y, y)
        y = jnp.where(second := y > upper, (length - y) + (length + 2 * lower), y)
        y = jnp.where(third := y < lower, 2 * lower - y, y)
        return y, (first ^ second ^ third) & (y != lower) & (y - length != lower)
    y = lax.rem(x, jnp.asarray(length, x.dtype))
    y = jnp.where(y < lower, y + length, jnp.where(y - length >= lower, y - length, y))
    if mode == "wrap":
        y = jnp.where((x == upper) | ((x < lower) & (y == lower)), upper, y)
    return y, False


def _place(axis: Axis, given: jax.Array) -> Place:
    shift, scale, offset, origin, lower, upper, _ = ruler = axis.ruler(given.dtype)
    if (shift, scale, offset) != (0, 1, 0):
        given = (given + shift) * scale + offset
    x, sign = given, jnp.full_like(given, scale)
    filled = ~((x >= lower) & (x <= upper))
    if axis.extrapolate == "flat":
        sign, filled = jnp.where(filled, 0, sign), jnp.isnan(x)
    elif axis.extrapolate != "fill":
        filled = ~jnp.isfinite(x)
        x, is_mirrored = _fold(axis.extrapolate, ruler, jnp.where(filled, lower, x))
        sign = jnp.where(is_mirrored, -sign, sign)
    stand_in = upper if axis.not_finite == "upper" else lower
    x = jnp.clip(jnp.where(filled, stand_in, x), lower, upper)
    is_nan = ~jnp.isfinite(given) & (axis.not_finite == "nan")
    if axis.not_finite in ("lower", "upper"):
        sign, filled = jnp.where(filled, 0, sign), jnp.zeros_like(filled)
    if axis.tie == "level_ends":
        sign = jnp.where((x > -origin) & (x < axis.size - 1 - origin), sign, 0)

    whole = jnp.round(x) if axis.tie == "even" else jnp.floor(x)
    if axis.rounds and axis.tie != "even":
        whole = jnp.where(x - whole >= 0.5, whole + 1, whole)  # x + 0.5 is not exact.
    index = whole.astype(jnp.int32) + origin
    anchor = jnp.clip(index, *axis.anchors)
    t = (x - whole) + (index - anchor).astype(x.dtype)
    return Place(anchor, t, sign, filled | is_nan, is_nan)


def locate(plan: Plan, coords: jax.Array) -> tuple[list[Place], jax.Array]:
    """The places of `(..., D)` floats along `plan.all_axes`, and which are filled."""
    pairs = zip(plan.all_axes, plan.columns, strict=True)
    places = [_place(axis, coords[..., column]) for axis, column in pairs]
    return places, functools.reduce(operator.or_, (place.filled for place in places))


def _along(axis: Axis, place: Place, order: int, dtype: DTypeLike) -> list[jax.Array]:
    """The weights `(P, 1)` of one derivative, for each tap along one axis."""
    t, sign = (x.astype(dtype)[:, None] for x in (place.t, place.sign))
    taps = []
    for powers in polyder(polynomials(axis.basis), order, axis=1):
        weight = jnp.full_like(t, powers[-1])
        for factor in powers[-2::-1]:
            weight = weight * t + float(factor)
        if order:
            weight *= sign**order
        elif axis.is_convex:
            weight = jnp.maximum(weight, 0)
        taps.append(weight)
    return taps


def tap_weights(
    plan: Plan, places: Sequence[Place], order: Order, dtype: DTypeLike, unrolled: bool
) -> list[jax.Array]:
    """One array `(P, 1)` for each tap if `unrolled`, and else one `(P, taps)`."""
    triples = zip(plan.all_axes, places, order, strict=True)
    by_axis = [_along(*triple, dtype) for triple in triples]
    if unrolled:
        return [functools.reduce(operator.mul, w) for w in itertools.product(*by_axis)]
    window, *others = (jnp.concatenate(taps, axis=1) for taps in by_axis)
    for taps in others:
        outer = window[:, :, None] * taps[:, None, :]
        window = outer.reshape(window.shape[0], outer.shape[1] * outer.shape[2])
    return [window]
