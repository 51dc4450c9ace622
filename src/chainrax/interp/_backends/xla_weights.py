"""From coordinates to windows and weights, in XLA operations.

Nothing here is differentiated: a derivative is only another table of polynomials.
kernel/locate.h takes the same steps.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from numpy.polynomial.polynomial import polyder

from chainrax.interp._core.basis import polynomials
from chainrax.interp._core.plan import Axis, Order, Plan, Ruler

_Table = np.ndarray | jax.Array


class Located(NamedTuple):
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


def _place(axis: Axis, given: jax.Array) -> Located:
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
    if axis.last_from_left:
        anchor -= ((index == axis.size - 1) & (x == whole)).astype(jnp.int32)
    t = (x - whole) + (index - anchor).astype(x.dtype)
    return Located(anchor, t, sign, filled | is_nan, is_nan)


def locate(plan: Plan, coords: jax.Array) -> tuple[list[Located], jax.Array]:
    """The places of `(..., D)` floats along `plan.all_axes`, and which are filled."""
    pairs = zip(plan.all_axes, plan.columns, strict=True)
    places = [_place(axis, coords[..., column]) for axis, column in pairs]
    return places, functools.reduce(operator.or_, (place.filled for place in places))


def _weight(axis: Axis, place: Located, order: int, powers: _Table) -> jax.Array:
    """Weights `(P, *taps)`, from the polynomials `(powers, *taps)` of a derivative."""
    taps, table = range(1, powers.ndim), list(powers[:, None])
    t, sign = (
        lax.expand_dims(x.astype(powers.dtype), taps) for x in (place.t, place.sign)
    )
    weight = jnp.broadcast_to(table[-1], (len(t), *powers.shape[1:]))
    for factors in table[-2::-1]:
        weight = weight * t + factors
    if axis.width > 2:
        # A zero keeps a NaN out, so between the knots rounding must not make one.
        least = jnp.finfo(t.dtype).eps ** 2 * (2 * t != jnp.floor(2 * t)).astype(
            t.dtype
        )
        is_lost = weight <= 0 if axis.is_convex and not order else weight == 0
        weight = jnp.where(is_lost, least, weight)
    return weight * sign**order if order else weight


def tap_weights(
    plan: Plan,
    places: Sequence[Located],
    order: Order,
    dtype: DTypeLike,
    unrolled: bool,
    leading: Sequence[jax.Array] = (),
) -> list[jax.Array]:
    """One array `(P, 1)` for each tap if `unrolled`, and else one `(P, *window, 1)`.

    Both are elementwise, so XLA computes them where they are used, and stores none.
    Along the first axes, the window has only the `leading` taps.
    """
    window = np.indices(window_shape(plan, len(leading)))
    by_axis = []
    for k, (axis, place, n) in enumerate(
        zip(plan.all_axes, places, order, strict=True)
    ):
        rows = polyder(polynomials(axis.basis), n, axis=1).astype(dtype)
        tables: Iterable[_Table]
        if k < len(leading):
            shape = (-1, *[1] * (1 if unrolled else window.ndim))
            tables = [jnp.asarray(rows)[leading[k]].reshape(shape)]
        else:
            tables = rows[..., None] if unrolled else [rows.T[:, window[k], None]]
        by_axis.append([_weight(axis, place, n, table) for table in tables])
    return [functools.reduce(operator.mul, w) for w in itertools.product(*by_axis)]


def window_shape(plan: Plan, leading: int) -> list[int]:
    """The widths of a window that has one tap along the `leading` first axes."""
    return [1 if k < leading else axis.width for k, axis in enumerate(plan.all_axes)]
