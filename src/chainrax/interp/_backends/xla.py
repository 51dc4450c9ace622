"""The sampler in XLA operations: what GPUs run, and every higher derivative."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from chainrax._support.leaves import total
from chainrax.interp._backends.xla_weights import locate, taps_of, weights
from chainrax.interp._core.basis import coefficient
from chainrax.interp._core.plan import Axis, Plan

_TRUSTED = "promise_in_bounds"


def _extend_axis(data: jax.Array, dim: int, axis: Axis) -> jax.Array:
    """Append the coefficients that windows read beyond the ends."""

    def ghost(index: int) -> jax.Array:
        terms = [
            float(factor) * lax.slice_in_dim(data, source, source + 1, axis=dim)
            for source, factor in coefficient(axis.ends, axis.size, index).items()
        ]
        return total(terms or [jnp.zeros_like(lax.slice_in_dim(data, 0, 1, axis=dim))])

    first = axis.anchors[0] - axis.lead
    end = axis.anchors[1] - axis.lead + axis.width
    parts = [*map(ghost, range(first, 0)), data, *map(ghost, range(axis.size, end))]
    return jnp.concatenate(parts, axis=dim)


def _extend(plan: Plan, data: jax.Array) -> jax.Array:
    for dim, axis in enumerate(plan.axes, start=int(plan.slices > 0)):
        data = _extend_axis(data, dim, axis)
    return data


def _window(plan: Plan) -> tuple[int, ...]:
    return (*[1] * (plan.slices > 0), *(axis.width for axis in plan.axes))


def _unrolls(plan: Plan) -> bool:
    """One gather for each tap fuses into one loop, but many take long to compile."""
    is_heavy = plan.compact or any(axis.extrapolate == "line" for axis in plan.axes)
    return math.prod(_window(plan)) <= (9 if is_heavy else 64)


def _indices(
    plan: Plan, extended: jax.Array, starts: Any
) -> tuple[jax.Array, list[int]]:
    """Each window's first pixel as one flat index, and each tap's offset from that."""
    shape = extended.shape[:-1]
    strides = [math.prod(shape[k + 1 :]) for k in range(len(shape))]
    base = total(start * stride for start, stride in zip(starts, strides, strict=True))
    taps, steps = taps_of(plan), strides[plan.slices > 0 :]
    return base, [sum(map(operator.mul, tap, steps)) for tap in taps]


def _weighted(
    plan: Plan, data: jax.Array, starts: Any, by_tap: list[jax.Array]
) -> jax.Array:
    """The weighted sum of each point's window, of shape `(P, C)`."""
    extended = _extend(plan, data)
    base, offsets = _indices(plan, extended, starts)

    def taps(index: jax.Array) -> jax.Array:
        return _rows(extended).at[index].get(mode=_TRUSTED, wrap_negative_indices=False)

    if _unrolls(plan):
        pairs = zip(by_tap, offsets, strict=True)
        return total(weight * taps(base + offset) for weight, offset in pairs)
    (weight,) = by_tap
    index = base[:, None] + np.array([offsets], np.int32)
    return (weight[..., None] * taps(index)).sum(axis=1)


def _value(
    plan: Plan, data: jax.Array, coords: jax.Array, fill: jax.Array
) -> jax.Array:
    places, starts, filled = locate(plan, coords)
    values = _weighted(
        plan, data, starts, weights(plan, places, unrolled=_unrolls(plan))
    )
    return jnp.where(filled[:, None], plan.fill(fill), values)


def _slope(
    plan: Plan, data: jax.Array, coords: jax.Array, cotangent: jax.Array, column: int
) -> jax.Array:
    """The gradient for one coordinate: a value once more, with other weights."""

    def weights_at(coords: jax.Array) -> list[jax.Array]:
        return weights(plan, locate(plan, coords)[0], unrolled=_unrolls(plan))

    _, starts, filled = locate(plan, coords)
    # No start is negative, so this changes none. It keeps XLA from seeing that the
    # passes read the same taps, which it would then store, and not fuse.
    starts[-1] = jnp.maximum(starts[-1], -1 - column)
    along = (
        jnp.zeros_like(coords) + np.eye(coords.shape[1], dtype=coords.dtype)[[column]]
    )
    terms = cotangent * _weighted(
        plan, data, starts, jax.jvp(weights_at, (coords,), (along,))[1]
    )
    # The selection also keeps the sum from pulling the products off their gathers.
    return jnp.where(filled[:, None], 0, terms).sum(axis=1)


def _data_gradient(
    plan: Plan, data: jax.Array, coords: jax.Array, cotangent: jax.Array
) -> jax.Array:
    places, starts, filled = locate(plan, coords)
    extended, fold = jax.vjp(functools.partial(_extend, plan), data)
    window, (weight,) = _window(plan), weights(plan, places, unrolled=False)
    updates = jnp.where(
        filled[:, None, None], 0, weight[..., None] * cotangent[:, None]
    )
    dims = tuple(range(len(window)))
    sums = lax.scatter_add(
        jnp.zeros_like(extended),
        jnp.stack(starts, axis=-1),
        updates.reshape(coords.shape[0], *window, data.shape[-1]),
        lax.ScatterDimensionNumbers(tuple(range(1, len(window) + 2)), (), dims),
        mode=_TRUSTED,
    )
    return fold(sums)[0]


def _over_batch(function: Callable[..., Any], batch: int) -> Callable[..., Any]:
    for _ in range(batch):
        function = jax.vmap(function)
    return function


def _rows(array: jax.Array) -> jax.Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def value(
    data: jax.Array, coords: jax.Array, fill: jax.Array, *, plan: Plan, batch: int
) -> list[jax.Array]:
    """Sample `(*B, *spatial, C)` at `(*B, *P, D)`. `fill` has the `batch` axes B."""

    def one(data: jax.Array, coords: jax.Array, fill: jax.Array) -> jax.Array:
        values = _value(plan, data, _rows(coords), fill)
        return values.reshape(*coords.shape[:-1], data.shape[-1])

    return [_over_batch(one, batch)(data, coords, fill)]


def pullback(
    data: jax.Array,
    coords: jax.Array,
    cotangent: jax.Array,
    *,
    plan: Plan,
    batch: int,
    wanted: tuple[bool, bool],
) -> list[jax.Array]:
    """Those of the gradients for the data and the coordinates that are `wanted`."""

    def one(
        data: jax.Array, coords: jax.Array, cotangent: jax.Array
    ) -> list[jax.Array]:
        operands = plan, data, _rows(coords), _rows(cotangent)
        gradients = [_data_gradient(*operands)] if wanted[0] else []
        if wanted[1]:
            slopes = [_slope(*operands, column) for column in range(coords.shape[-1])]
            gradients.append(jnp.stack(slopes, axis=-1).reshape(coords.shape))
        return gradients

    return _over_batch(one, batch)(data, coords, cotangent)


def filled_points(plan: Plan, coords: jax.Array) -> jax.Array:
    """Which points take the fill."""
    return locate(plan, _rows(coords))[2].reshape(coords.shape[:-1])
