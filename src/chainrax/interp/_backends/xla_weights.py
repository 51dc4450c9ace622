"""From coordinates to windows and weights, in XLA operations."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from chainrax.interp._core.basis import polynomials
from chainrax.interp._core.plan import Axis, Plan


class Place(NamedTuple):
    """Points along one axis.

    Attributes:
        start: The first tap's index among the coefficients with their extensions.
        t: The distance from the anchor.
        excess: How far a line extrapolation goes; None for the others.
        filled: Whether the point takes the fill.
    """

    start: jax.Array
    t: jax.Array
    excess: jax.Array | None
    filled: jax.Array


def _modulo(value: jax.Array, period: float) -> jax.Array:
    rest = lax.rem(value, jnp.asarray(period, value.dtype))
    return jnp.where(rest < 0, rest + period, rest)


def _extrapolate(axis: Axis, x: jax.Array) -> tuple[jax.Array, Any, jax.Array]:
    """Where in the domain `x` is read, the excess, and whether it takes the fill.

    `where` and not `clip`, so that a point on an edge has the full slope from inside.
    """
    (lower, upper), mode = axis.domain, axis.extrapolate
    length, inside = upper - lower, (x >= lower) & (x <= upper)
    if mode == "fill":
        return jnp.where(inside, x, lower), None, ~inside
    filled = jnp.isnan(x) if mode == "flat" else ~jnp.isfinite(x)
    x = jnp.where(filled, lower, x)
    if mode in ("flat", "line"):
        edge = jnp.where(x > upper, upper, jnp.where(x < lower, lower, x))
        excess = jnp.where(inside, 0, x - edge) if mode == "line" else None
        return edge, excess, filled
    if mode == "reflect":
        rest = _modulo(x - lower, 2 * length)
        rest = jnp.where(rest > length, 2 * length - rest, rest)
    else:
        rest = _modulo(x - lower, length)
        if mode == "wrap":
            rest = jnp.where((x < lower) & (rest == 0), rest + length, rest)
        else:
            inside &= x < upper
    return jnp.where(inside, x, lower + rest), None, filled


def _place(axis: Axis, coordinate: jax.Array) -> Place:
    shift, scale, offset = axis.affine
    if axis.affine != (0, 1, 0):
        coordinate = (coordinate + shift) * scale + offset
    x, excess, filled = _extrapolate(axis, coordinate)
    fixed = lax.stop_gradient(x)
    if axis.tie == "level_ends":
        x = jnp.where((x > 0) & (x < axis.size - 1), x, fixed)
    if axis.tie == "even":
        anchor = jnp.round(fixed)
    else:
        anchor = jnp.floor(fixed + 0.5 if axis.rounds else fixed)
    anchor = jnp.clip(anchor.astype(jnp.int32), *axis.anchors)
    return Place(anchor - axis.anchors[0], x - anchor.astype(x.dtype), excess, filled)


def locate(
    plan: Plan, coords: jax.Array
) -> tuple[list[Place], list[jax.Array], jax.Array]:
    """For `(P, D)` points: each axis's places, the corners, and who takes the fill."""
    skip = int(plan.slices > 0)
    columns = range(skip, coords.shape[1])[:: -1 if plan.reverse else 1]
    places = [_place(a, coords[:, k]) for a, k in zip(plan.axes, columns, strict=True)]
    starts, filled = (
        [place.start for place in places],
        [place.filled for place in places],
    )
    if skip:
        which = lax.stop_gradient(coords[:, 0])
        filled.append(~((which >= 0) & (which <= plan.slices - 1)))
        starts.insert(0, jnp.where(filled[-1], 0, which).astype(jnp.int32))
    return places, starts, functools.reduce(operator.or_, filled)


def taps_of(plan: Plan) -> list[tuple[int, ...]]:
    """Every place in a window, in row-major order."""
    return list(itertools.product(*(range(axis.width) for axis in plan.axes)))


def _polynomial(powers: Sequence[float], t: jax.Array) -> jax.Array:
    total = jnp.full_like(t, powers[-1])
    for factor in powers[-2::-1]:
        total = total * t + float(factor)
    return total


def weights(plan: Plan, places: Sequence[Place], *, unrolled: bool) -> list[jax.Array]:
    """One array `(P, 1)` for each tap if `unrolled`, and else one `(P, taps)`."""

    def products(ts: list[jax.Array]) -> list[jax.Array]:
        by_axis = [
            [_polynomial(powers, t)[:, None] for powers in polynomials(axis.basis)]
            for axis, t in zip(plan.axes, ts, strict=True)
        ]
        if unrolled:
            return [
                functools.reduce(operator.mul, w) for w in itertools.product(*by_axis)
            ]
        window = jnp.ones_like(ts[0])[:, None]
        for taps in by_axis:
            outer = window[:, :, None] * jnp.concatenate(taps, axis=1)[:, None, :]
            window = outer.reshape(window.shape[0], outer.shape[1] * outer.shape[2])
        return [window]

    ts = [place.t for place in places]
    if all(place.excess is None for place in places):
        return products(ts)
    # A line extrapolation is a first-order Taylor step, with no cross term.
    steps = [jnp.zeros_like(p.t) if p.excess is None else p.excess for p in places]
    return list(map(operator.add, *jax.jvp(products, (ts,), (steps,))))
