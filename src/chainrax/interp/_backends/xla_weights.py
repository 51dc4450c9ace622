"""From coordinates to windows and weights, in XLA operations.

Nothing here is differentiated: a derivative is only another table of polynomials.
kernel/locate.h takes the same steps.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from numpy.polynomial.polynomial import polyder, polyval

from chainrax.interp._core.basis import Basis, polynomials, taps
from chainrax.interp._core.plan import Axis, Order, Plan, Ruler

_Index = np.ndarray | jax.Array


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


class Taps(NamedTuple):
    """Weights, and where they are not zero, which is where a NaN may come in.

    The second comes from the places alone: XLA would store a weight that is used twice.
    """

    weight: jax.Array
    is_read: jax.Array

    def times(self, other: Self) -> Self:
        """Those of the two axes together."""
        return type(self)(self.weight * other.weight, self.is_read & other.is_read)


@functools.cache
def _table(basis: Basis, order: int) -> tuple[np.ndarray, np.ndarray]:
    """A derivative's polynomials as `[power, tap]`, and their roots as `[k, tap]`.

    Only roots on a knot or halfway between two count. No float lies on another.
    """
    powers = polyder(polynomials(basis).T, order)
    halves = np.arange(-1, 2 if taps(basis) % 2 else 4) / 2
    roots = np.where(np.abs(polyval(halves, powers).T) < 1e-9, halves[:, None], np.inf)
    roots = np.sort(roots, axis=0)
    return powers, roots[np.isfinite(roots).any(axis=1)]


def _along(
    axis: Axis, place: Located, order: int, which: _Index, dtype: DTypeLike
) -> Taps:
    """One derivative's taps along an axis, of shape `(P, *which.shape)`."""
    convert = np.asarray if isinstance(which, np.ndarray) else jnp.asarray
    powers, roots = (
        list(convert(x.astype(dtype))[:, which[None]])
        for x in _table(axis.basis, order)
    )
    t, sign = (
        lax.expand_dims(x.astype(dtype), range(1, which.ndim + 1))
        for x in (place.t, place.sign)
    )
    weight = jnp.broadcast_to(powers[-1], (len(t), *which.shape))
    for factors in powers[-2::-1]:
        weight = weight * t + factors
    is_read = sign != 0 if order else jnp.ones_like(t, bool)
    for root in roots:
        if isinstance(root, jax.Array) or np.isfinite(root).any():
            is_read &= t != root
    if order:
        return Taps(weight * sign**order, is_read)
    return Taps(jnp.maximum(weight, 0) if axis.is_convex else weight, is_read)


def window_taps(
    plan: Plan,
    places: Sequence[Located],
    order: Order,
    dtype: DTypeLike,
    unrolled: bool,
    leading: Sequence[jax.Array] = (),
) -> list[Taps]:
    """One of shape `(P, 1)` for each tap if `unrolled`, else one `(P, *window, 1)`.

    Both are elementwise, so XLA computes them where they are used, and stores none.
    Along the first axes, the window has only the `leading` taps.
    """
    window = np.indices(window_shape(plan, len(leading)))[..., None]
    by_axis = []
    for k, (axis, place) in enumerate(zip(plan.all_axes, places, strict=True)):
        indices: Iterable[_Index]
        if k < len(leading):
            indices = [leading[k].reshape([1] * (1 if unrolled else window[k].ndim))]
        else:
            indices = np.arange(axis.width)[:, None] if unrolled else [window[k]]
        by_axis.append([_along(axis, place, order[k], x, dtype) for x in indices])
    return [functools.reduce(Taps.times, own) for own in itertools.product(*by_axis)]


def window_shape(plan: Plan, leading: int) -> list[int]:
    """The widths of a window that has one tap along the `leading` first axes."""
    return [1 if k < leading else axis.width for k, axis in enumerate(plan.all_axes)]
