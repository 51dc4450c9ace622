"""Gather and scatter in XLA operations: what GPUs run, and CPUs without the kernel.

One gather reads all of a point's window, and one scatter writes it. On a CPU, XLA would
store what those read and write, so there a small window gets one gather for each tap,
and a large one is taken in a loop, a small part at a time.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from chainrax._support.leaves import total
from chainrax.interp._backends.xla_weights import (
    Located,
    Taps,
    locate,
    window_shape,
    window_taps,
)
from chainrax.interp._core.basis import coefficient
from chainrax.interp._core.plan import Axis, Order, Plan
from chainrax.interp._core.task import Operands, Task

# Every window lies within the extended coefficients, so no index needs clamping.
_TRUSTED = "promise_in_bounds"
# Each gather is compiled anew, so their number decides how long compiling takes.
_MOST_GATHERS = 64
_MOST_HEAVY_GATHERS = 9  # For second and higher derivatives, which come in numbers.
_MOST_TAPS_IN_A_LOOP = 16


class _Part(NamedTuple):
    """The taps that are taken at once: one along the `leading` axes, and all others."""

    leading: Sequence[jax.Array] = ()
    unrolled: bool = False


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
    """Append what windows read beyond the ends, so that each is a plain box."""
    for dim, axis in enumerate(plan.all_axes):
        data = _extend_axis(data, dim, axis)
    return data


def _starts(plan: Plan, places: Sequence[Located], part: _Part) -> list[jax.Array]:
    """Each part's first index along each axis of the extended coefficients."""
    pairs = zip(places, plan.all_axes, strict=True)
    starts = [place.anchor - axis.anchors[0] for place, axis in pairs]
    for k, tap in enumerate(part.leading):
        starts[k] += tap
    return starts


def _layout(plan: Plan, orders: Sequence[Order]) -> tuple[int, bool]:
    """On a CPU, how many axes a loop goes through, and whether the rest is unrolled."""
    looped = 0
    if math.prod(window_shape(plan, 0)) > _MOST_GATHERS:
        while math.prod(window_shape(plan, looped)) > _MOST_TAPS_IN_A_LOOP:
            looped += 1
    is_heavy = any(sum(order) > 1 for order in orders)
    most = _MOST_HEAVY_GATHERS if is_heavy else _MOST_GATHERS
    return looped, math.prod(window_shape(plan, looped)) <= most


def _over_parts(
    add: Callable[[jax.Array, _Part], jax.Array],
    zeros: jax.Array,
    plan: Plan,
    orders: Sequence[Order],
    on_cpu: bool,
) -> jax.Array:
    """Let `add` add each part of the windows to a running total."""
    looped, unrolled = _layout(plan, orders) if on_cpu else (0, False)
    if not looped:
        return add(zeros, _Part((), unrolled))
    widths = [axis.width for axis in plan.all_axes[:looped]]

    def step(sums: jax.Array, leading: jax.Array) -> tuple[jax.Array, None]:
        return add(sums, _Part(list(leading), unrolled)), None

    parts = np.indices(widths, np.int32).reshape(looped, -1).T
    return lax.scan(step, zeros, jnp.asarray(parts))[0]


def _unshared(
    places: Sequence[Located], *label: int | Sequence[Order]
) -> list[Located]:
    """The same places, which XLA cannot tell to be those of a pass with another label.

    XLA would store the weights and taps that passes share, which cost less to redo.
    """
    # A maximum with this changes no number, but XLA cannot know that.
    below_all = -(2**10) - hash(label) % 2**20
    return [
        p._replace(
            anchor=jnp.maximum(p.anchor, below_all), t=jnp.maximum(p.t, below_all)
        )
        for p in places
    ]


def _per_point(array: jax.Array, like: jax.Array) -> jax.Array:
    return lax.expand_dims(array, range(1, like.ndim))


def _summed_taps(
    operands: Operands, task: Task, places: Sequence[Located], part: _Part
) -> list[Taps]:
    """Those of the weighted sum of the orders, so that each tap is read only once."""

    def term(j: int) -> list[Taps]:
        found = window_taps(
            task.plan,
            places,
            task.orders[j],
            operands.dtype,
            part.unrolled,
            part.leading,
        )
        if operands.weights is None:
            return found
        factor = _per_point(operands.weights[:, j], found[0].weight)
        return [taps.times(Taps(factor, factor != 0)) for taps in found]

    def added(a: Taps, b: Taps) -> Taps:
        return Taps(a.weight + b.weight, a.is_read | b.is_read)

    terms = map(term, range(len(task.orders)))
    return [functools.reduce(added, taps) for taps in zip(*terms, strict=True)]


def _sum_windows(
    operands: Operands,
    data: jax.Array,
    task: Task,
    places: Sequence[Located],
    on_cpu: bool,
) -> jax.Array:
    """The weighted sum of the task's orders at each point, of shape `(P, C)`."""
    plan, extended = task.plan, _extend(task.plan, data)
    # With one flat index, a tap's place is the corner's plus a constant.
    strides = [math.prod(extended.shape[k:-1]) for k in range(1, extended.ndim)]

    def weighed(taps: Taps, index: jax.Array) -> jax.Array:
        rows = _rows(extended).at[index].get(mode=_TRUSTED, wrap_negative_indices=False)
        return taps.weight * jnp.where(taps.is_read, rows, 0)

    def add(sums: jax.Array, part: _Part) -> jax.Array:
        by_tap = _summed_taps(operands, task, places, part)
        corner = total(map(operator.mul, _starts(plan, places, part), strides))
        window = np.indices(window_shape(plan, len(part.leading)))
        offsets = np.tensordot(strides, window, 1).astype(np.int32)
        if part.unrolled:
            pairs = zip(by_tap, offsets.flat, strict=True)
            return sums + total(
                weighed(taps, corner + offset) for taps, offset in pairs
            )
        index = lax.expand_dims(corner, range(1, window.ndim)) + offsets[None]
        return sums + weighed(by_tap[0], index).sum(axis=range(1, index.ndim))

    zeros = jnp.zeros_like(data, shape=(len(operands.coords), operands.channels))
    return _over_parts(add, zeros, plan, task.orders, on_cpu)


def _gather(operands: Operands, task: Task, on_cpu: bool) -> jax.Array:
    plan, (places, filled) = task.plan, locate(task.plan, operands.coords)
    places = _unshared(places, 0, task.orders)
    values = jnp.zeros((1, operands.channels), operands.dtype)
    if operands.data is not None:
        values = _sum_windows(operands, operands.data, task, places, on_cpu)
        values = jnp.where(filled[:, None], 0, values)
    if operands.fill is None:  # As in a derivative, which is zero outside.
        return values
    values = jnp.where(filled[:, None], operands.fill[None], values)
    for axis, place in zip(plan.all_axes, places, strict=True):
        if axis.not_finite == "nan":
            values = jnp.where(place.is_nan[:, None], jnp.nan, values)
    return values


def _sums(operands: Operands, values: jax.Array, task: Task, on_cpu: bool) -> jax.Array:
    plan, (places, filled) = task.plan, locate(task.plan, operands.coords)
    places = _unshared(places, 1, task.orders)
    dims = tuple(range(len(places)))

    def add(sums: jax.Array, part: _Part) -> jax.Array:
        # Never unrolled: each scatter would be a pass of its own over the points.
        (taps,) = _summed_taps(operands, task, places, _Part(part.leading))
        updates = taps.weight * lax.expand_dims(values, [dim + 1 for dim in dims])
        return lax.scatter_add(
            sums,
            jnp.stack(_starts(plan, places, part), axis=-1),
            jnp.where(taps.is_read & ~_per_point(filled, updates), updates, 0),
            lax.ScatterDimensionNumbers(tuple(range(1, updates.ndim)), (), dims),
            mode=_TRUSTED,
        )

    # What lands beyond the ends goes back to the coefficients that it was made of.
    shape = (*(axis.size for axis in plan.all_axes), operands.channels)
    zeros = jnp.zeros_like(values, shape=shape)
    extended, fold = jax.vjp(functools.partial(_extend, plan), zeros)
    return fold(_over_parts(add, jnp.zeros_like(extended), plan, task.orders, on_cpu))[
        0
    ]


def _slopes(
    coords: jax.Array, data: jax.Array, values: jax.Array, task: Task, on_cpu: bool
) -> jax.Array:
    plan, (shared, filled) = task.plan, locate(task.plan, coords)

    def slope(order: Order) -> jax.Array:
        if plan.vanishes(order):
            return jnp.zeros_like(values, shape=filled.shape)
        places = _unshared(shared, 2, (order,), task.probes)
        own = Task(plan, task.batch, (order,))
        found = _sum_windows(Operands(coords, data), data, own, places, on_cpu)
        # The selection also keeps the sum from pulling the products off their gathers.
        return jnp.where(filled[:, None] | (values == 0), 0, values * found).sum(axis=1)

    return jnp.stack(list(map(slope, task.probes)), axis=-1)


def _one_image(operands: Operands, task: Task, on_cpu: bool) -> list[jax.Array]:
    coords, data, values, weights, fill = operands
    coords, weights = _rows(coords), None if weights is None else _rows(weights)
    operands = Operands(coords, data, values, weights, fill)
    if values is None:
        return [_gather(operands, task, on_cpu)]
    results = [_sums(operands, _rows(values), task, on_cpu)] if task.orders else []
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
    # One map for each batch axis, since merging them would undo their sharding.
    for _ in range(batch):
        function = jax.vmap(function)
    full = jax.tree.map(
        lambda x: jnp.broadcast_to(x, shapes[0][:batch] + x.shape[batch:]), operands
    )
    return list(map(jnp.reshape, function(full), shapes))
