"""The sampler in XLA operations: what GPUs run, and every higher derivative."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from chainrax.interp._axis import Axis, Plan, coefficient
from chainrax.interp._weights import groups, locate, weights

# One gather for each tap fuses into one loop, but takes too long to compile for more.
_MAX_GATHERS = 64


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def _extend_axis(data: jax.Array, dim: int, axis: Axis) -> jax.Array:
    """Append the coefficients that windows read beyond the ends."""

    def ghost(index: int) -> jax.Array:
        terms = [
            float(factor) * lax.slice_in_dim(data, source, source + 1, axis=dim)
            for source, factor in coefficient(axis.ends, axis.size, index).items()
        ]
        return _total(terms or [jnp.zeros_like(lax.slice_in_dim(data, 0, 1, axis=dim))])

    first = axis.anchors[0] - axis.lead
    end = axis.anchors[1] - axis.lead + axis.width
    parts = [*map(ghost, range(first, 0)), data, *map(ghost, range(axis.size, end))]
    return jnp.concatenate(parts, axis=dim)


def _extend(plan: Plan, data: jax.Array) -> jax.Array:
    for dim, axis in enumerate(plan.axes, start=int(plan.slabs > 0)):
        data = _extend_axis(data, dim, axis)
    return data


def _corners(plan: Plan, starts: jax.Array, unrolled: int) -> Iterator[jax.Array]:
    skip, rest = [0] * (plan.slabs > 0), [0] * (len(plan.axes) - unrolled)
    for group in groups(plan, unrolled):
        yield starts + np.array([[*skip, *group, *rest]], np.int32)


def _window(plan: Plan, unrolled: int) -> tuple[int, ...]:
    widths = [axis.width for axis in plan.axes[unrolled:]]
    return (*[1] * (unrolled + (plan.slabs > 0)), *widths)


def _gather_depth(plan: Plan) -> int:
    is_small = math.prod(axis.width for axis in plan.axes) <= _MAX_GATHERS
    return len(plan.axes) if is_small else 0


def _taps(plan: Plan, data: jax.Array, starts: jax.Array) -> Iterator[jax.Array]:
    """For each group its coefficients, of shape `(P, taps in the group, C)`."""
    unrolled, extended = _gather_depth(plan), _extend(plan, data)
    window, channels = _window(plan, unrolled), data.shape[-1]
    if unrolled:
        # One flat index is cheaper than one for each axis.
        shape = extended.shape[:-1]
        strides = [math.prod(shape[k + 1 :]) for k in range(len(shape))]
        base = _total(starts[:, k] * stride for k, stride in enumerate(strides))
        flat = extended.reshape(math.prod(shape), channels)
        for group in groups(plan, unrolled):
            index = base + sum(map(operator.mul, group[::-1], strides[::-1]))
            yield flat.at[index].get(
                mode="promise_in_bounds", wrap_negative_indices=False
            )[:, None]
        return
    dims = tuple(range(len(window)))
    numbers = lax.GatherDimensionNumbers(tuple(range(1, len(window) + 2)), (), dims)
    taps = lax.gather(
        extended, starts, numbers, (*window, channels), mode="promise_in_bounds"
    )
    yield taps.reshape(len(starts), math.prod(window), channels)


def _value(
    plan: Plan, data: jax.Array, coords: jax.Array, fill: jax.Array
) -> jax.Array:
    places, starts, lost = locate(plan, coords)
    pairs = zip(
        weights(plan, places, _gather_depth(plan)),
        _taps(plan, data, starts),
        strict=True,
    )
    total = _total(weight[..., None] * taps for weight, taps in pairs).sum(axis=1)
    return jnp.where(lost[:, None], fill, total)


def _coords_gradient(
    plan: Plan, data: jax.Array, coords: jax.Array, cotangent: jax.Array
) -> jax.Array:
    _, starts, lost = locate(plan, coords)

    def slopes(direction: jax.Array) -> list[jax.Array]:
        def at(coords: jax.Array) -> list[jax.Array]:
            return weights(plan, locate(plan, coords)[0], _gather_depth(plan))

        along = jnp.zeros_like(coords) + direction[None]
        return jax.jvp(at, (coords,), (along,))[1]

    directions = jnp.eye(coords.shape[-1], dtype=coords.dtype)
    pairs = zip(
        jax.vmap(slopes, out_axes=1)(directions), _taps(plan, data, starts), strict=True
    )
    total = _total(slope[..., None] * taps[:, None] for slope, taps in pairs)
    gradient = (total * cotangent[:, None, None]).sum(axis=(2, 3))
    return jnp.where(lost[:, None], 0, gradient)


def _data_gradient(
    plan: Plan, data: jax.Array, coords: jax.Array, cotangent: jax.Array
) -> jax.Array:
    places, starts, lost = locate(plan, coords)
    unrolled = max(_gather_depth(plan) - 1, 0)
    window = _window(plan, unrolled)
    dims = tuple(range(len(window)))
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, len(window) + 2)), (), dims)
    extended, fold = jax.vjp(functools.partial(_extend, plan), data)
    total = jnp.zeros_like(extended)
    rows = zip(
        weights(plan, places, unrolled), _corners(plan, starts, unrolled), strict=True
    )
    for weight, corner in rows:
        update = jnp.where(
            lost[:, None, None], 0, weight[..., None] * cotangent[:, None]
        )
        update = update.reshape(len(coords), *window, data.shape[-1])
        total = lax.scatter_add(
            total, corner, update, numbers, mode="promise_in_bounds"
        )
    return fold(total)[0]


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
            gradients.append(_coords_gradient(*operands).reshape(coords.shape))
        return gradients

    # Otherwise XLA shares the value's gathers with these, and stores every tap.
    coords, cotangent = lax.optimization_barrier((coords, cotangent))
    return _over_batch(one, batch)(data, coords, cotangent)


def lost_points(plan: Plan, coords: jax.Array) -> jax.Array:
    """Which points take the fill."""
    return locate(plan, _rows(coords))[2].reshape(coords.shape[:-1])
