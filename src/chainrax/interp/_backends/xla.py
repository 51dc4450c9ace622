"""Gather and scatter in XLA operations: what GPUs run, and CPUs without the kernel.

One gather reads all of a point's window, and one scatter writes it. On a CPU, XLA would
store what such a gather reads, so there a small window gets one gather for each tap.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from chainrax._support.leaves import total
from chainrax.interp._backends.xla_weights import Located, locate, tap_weights
from chainrax.interp._core.basis import coefficient
from chainrax.interp._core.plan import Axis, Order, Plan
from chainrax.interp._core.task import Operands, Task

_TRUSTED = "promise_in_bounds"


def _extend_axis(data: jax.Array, dim: int, axis: Axis) -> jax.Array:
    def ghost(index: int) -> jax.Array:
        terms = [
            float(factor) * lax.slice_in_dim(data, source, source + 1, axis=dim)
            for source, factor in coefficient(axis.ends, axis.size, index).items()
        ]
        return total(terms or [jnp.zeros_like(lax.slice_in_dim(data, 0, 1, axis=dim))])

    before, after = range(axis.reach.start, 0), range(axis.size, axis.reach.stop)
    return jnp.concatenate([*map(ghost, before), data, *map(ghost, after)], axis=dim)


def _extend(plan: Plan, data: jax.Array) -> jax.Array:
    """Append the coefficients that windows read beyond the ends."""
    for dim, axis in enumerate(plan.all_axes):
        data = _extend_axis(data, dim, axis)
    return data


def _starts(plan: Plan, places: Sequence[Located]) -> list[jax.Array]:
    """Each window's first index along each axis of the extended coefficients."""
    pairs = zip(places, plan.all_axes, strict=True)
    return [place.anchor - axis.anchors[0] for place, axis in pairs]


def _unrolls(plan: Plan, orders: Sequence[Order]) -> bool:
    """Whether one gather for each tap compiles soon enough."""
    is_heavy = any(sum(order) > 1 for order in orders)
    return math.prod(axis.width for axis in plan.axes) <= (9 if is_heavy else 64)


def _unshared(
    places: Sequence[Located], *label: int | Sequence[Order]
) -> list[Located]:
    """The same places, which XLA cannot tell to be those of a pass with another label.

    XLA would store the weights and taps that passes share, which cost less to redo.
    """
    below_all = -(2**10) - hash(label) % 2**20
    return [
        p._replace(
            anchor=jnp.maximum(p.anchor, below_all), t=jnp.maximum(p.t, below_all)
        )
        for p in places
    ]


def _per_point(array: jax.Array, like: jax.Array) -> jax.Array:
    return lax.expand_dims(array, range(1, like.ndim))


def _sum_windows(
    plan: Plan, data: jax.Array, places: Sequence[Located], by_tap: list[jax.Array]
) -> jax.Array:
    """The sum of each point's window with `tap_weights`, of shape `(P, C)`."""
    extended = _extend(plan, data)
    strides = [math.prod(extended.shape[k:-1]) for k in range(1, extended.ndim)]
    corner = total(map(operator.mul, _starts(plan, places), strides))
    window = np.indices([axis.width for axis in plan.all_axes])
    offsets = np.tensordot(strides, window, 1).astype(np.int32)

    def taps(index: jax.Array) -> jax.Array:
        return _rows(extended).at[index].get(mode=_TRUSTED, wrap_negative_indices=False)

    if by_tap[0].ndim == 2:
        pairs = zip(by_tap, offsets.flat, strict=True)
        return total(weight * taps(corner + offset) for weight, offset in pairs)
    index = lax.expand_dims(corner, range(1, window.ndim)) + offsets[None]
    return (by_tap[0] * taps(index)).sum(axis=range(1, index.ndim))


def _summed_weights(
    operands: Operands, task: Task, places: Sequence[Located], unrolled: bool
) -> tuple[list[jax.Array], jax.Array | bool]:
    """`tap_weights` for the weighted sum of the orders, and where all weights are 0."""
    plan, weights = task.plan, operands.weights
    terms = [
        tap_weights(plan, places, a, operands.dtype, unrolled) for a in task.orders
    ]
    if weights is not None:
        terms = [
            [_per_point(weights[:, j], w) * w for w in by_tap]
            for j, by_tap in enumerate(terms)
        ]
    is_idle = weights is not None and (weights == 0).all(axis=1)
    return list(map(total, zip(*terms, strict=True))), is_idle


def _gather(operands: Operands, task: Task, on_cpu: bool) -> jax.Array:
    plan, (places, filled) = task.plan, locate(task.plan, operands.coords)
    places = _unshared(places, 0, task.orders)
    values = jnp.zeros((1, operands.channels), operands.dtype)
    if operands.data is not None:
        unrolled = on_cpu and _unrolls(plan, task.orders)
        by_tap, is_idle = _summed_weights(operands, task, places, unrolled)
        values = _sum_windows(plan, operands.data, places, by_tap)
        values = jnp.where((filled | is_idle)[:, None], 0, values)
    if operands.fill is None:
        return values
    values = jnp.where(filled[:, None], operands.fill[None], values)
    for axis, place in zip(plan.all_axes, places, strict=True):
        if axis.not_finite == "nan":
            values = jnp.where(place.is_nan[:, None], jnp.nan, values)
    return values


def _sums(operands: Operands, values: jax.Array, task: Task) -> jax.Array:
    plan, (places, filled) = task.plan, locate(task.plan, operands.coords)
    places = _unshared(places, 1, task.orders)
    (weight,), is_idle = _summed_weights(operands, task, places, unrolled=False)
    dims = tuple(range(len(places)))
    updates = weight * lax.expand_dims(values, [dim + 1 for dim in dims])
    updates = jnp.where(_per_point(filled | is_idle, updates), 0, updates)
    shape = (*(axis.size for axis in plan.all_axes), operands.channels)
    zeros = jnp.zeros_like(values, shape=shape)
    extended, fold = jax.vjp(functools.partial(_extend, plan), zeros)
    sums = lax.scatter_add(
        jnp.zeros_like(extended),
        jnp.stack(_starts(plan, places), axis=-1),
        updates,
        lax.ScatterDimensionNumbers(tuple(range(1, updates.ndim)), (), dims),
        mode=_TRUSTED,
    )
    return fold(sums)[0]


def _slopes(
    coords: jax.Array, data: jax.Array, values: jax.Array, task: Task, on_cpu: bool
) -> jax.Array:
    plan, (shared, filled) = task.plan, locate(task.plan, coords)

    def slope(order: Order) -> jax.Array:
        if plan.vanishes(order):
            return jnp.zeros_like(values, shape=filled.shape)
        places = _unshared(shared, 2, (order,), task.probes)
        unrolled = on_cpu and _unrolls(plan, [order])
        by_tap = tap_weights(plan, places, order, data.dtype, unrolled)
        products = values * _sum_windows(plan, data, places, by_tap)
        # The selection also keeps the sum from pulling the products off their gathers.
        return jnp.where(filled[:, None], 0, products).sum(axis=1)

    return jnp.stack(list(map(slope, task.probes)), axis=-1)


def _one_image(operands: Operands, task: Task, on_cpu: bool) -> list[jax.Array]:
    coords, data, values, weights, fill = operands
    coords, weights = _rows(coords), None if weights is None else _rows(weights)
    operands = Operands(coords, data, values, weights, fill)
    if values is None:
        return [_gather(operands, task, on_cpu)]
    results = [_sums(operands, _rows(values), task)] if task.orders else []
    if data is not None:
        results.append(_slopes(coords, data, _rows(values), task, on_cpu))
    return results


def _rows(array: jax.Array) -> jax.Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def run(operands: Operands, task: Task, on_cpu: bool = False) -> list[jax.Array]:
    """Gather or scatter."""
    shapes, batch = operands.result_shapes(task), task.batch
    function: Callable[..., list[jax.Array]] = functools.partial(
        _one_image, task=task, on_cpu=on_cpu
    )
    for _ in range(batch):
        function = jax.vmap(function)
    full = jax.tree.map(
        lambda x: jnp.broadcast_to(x, shapes[0][:batch] + x.shape[batch:]), operands
    )
    return list(map(jnp.reshape, function(full), shapes))
