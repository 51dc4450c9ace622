"""A spline's values and derivatives, as gathers. Line extrapolation happens here."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from chainrax.interp._bspline import BSpline, make_axis
from chainrax.interp._core.plan import Order, Plan
from chainrax.interp._core.primitives import gather, sample, scatter
from chainrax.interp._core.task import Operands, Task


def sample_coefficients(
    data: jax.Array, coords: jax.Array, fill: jax.Array, *, plan: Plan, batch: int
) -> jax.Array:
    """Sample coefficients `(*B, *spatial, C)` at `(*B, *P, D)`.

    The coordinates may be integers or floats of any precision, and a batch axis of
    theirs may have length 1. The fill is a scalar or has shape `(C,)`.
    """
    fill = jnp.broadcast_to(fill, (*[1] * batch, data.shape[-1]))
    operands = Operands(_widened(coords, data), data, fill=fill)
    return _derivative(operands, plan.value_order, plan, batch)


def derivatives(
    data: jax.Array,
    coords: jax.Array,
    orders: Sequence[Order],
    *,
    plan: Plan,
    batch: int,
) -> jax.Array:
    """Derivatives of `sample_coefficients`, of shape `(*B, *P, C, len(orders))`.

    An order has one count for each interpolated axis. A filled point gives zeros.
    """
    operands = Operands(_widened(coords, data), data)
    orders = tuple((0,) * (plan.slices > 0) + tuple(order) for order in orders)
    if data.shape[-1] == 1 and not _has_lines(plan):
        ones = jnp.ones_like(coords[..., :1], data.dtype)
        task = Task(plan, batch, probes=orders)
        return scatter(operands._replace(values=ones), task)[0][..., None, :]
    return jnp.stack([_derivative(operands, a, plan, batch) for a in orders], axis=-1)


def _widened(coords: jax.Array, data: jax.Array) -> jax.Array:
    if jnp.issubdtype(coords.dtype, jnp.integer) or coords.dtype == jnp.float64:
        return coords
    return coords.astype(data.dtype)


def _has_lines(plan: Plan) -> bool:
    return any(axis.extrapolate == "line" for axis in plan.axes)


def _derivative(operands: Operands, order: Order, plan: Plan, batch: int) -> jax.Array:
    if plan.vanishes(order):
        zeros = jnp.zeros_like(operands.coords[..., :1], operands.dtype)
        (shape,) = operands.result_shapes(Task(plan, batch))
        return jnp.broadcast_to(zeros, shape)
    if not _has_lines(plan):
        return gather(operands, Task(plan, batch, (order,)))

    # Outside, the function is s + sum(excess_k * s_k), with s taken at the edge. So it
    # is linear along the axes that are outside, taken together.
    axes = [plan.all_axes[k] for k in plan.columns]
    coords = operands.coords
    if jnp.issubdtype(coords.dtype, jnp.integer):
        coords = coords.astype(operands.dtype)
    rulers = [a.ruler(coords.dtype) if a.extrapolate == "line" else None for a in axes]
    bounds = [(r.lower, r.upper) if r else (-math.inf, math.inf) for r in rulers]
    lower, upper = np.array(bounds, coords.dtype).T.reshape(
        2, *[1] * (coords.ndim - 1), -1
    )
    outside = ((coords < lower) | (coords > upper)) & jnp.isfinite(coords)
    edge = jnp.where(outside, jnp.where(coords < lower, lower, upper), coords)
    excess = jnp.where(outside, coords, 0) - jnp.where(outside, edge, 0)
    outward = sum(
        order[axis] * outside[..., k].astype(jnp.int32)
        for k, axis in enumerate(plan.columns)
    )
    terms = {order: jnp.asarray(outward <= 1, operands.dtype)}
    for k, higher in enumerate(plan.next_orders(order)):
        if rulers[k] and not plan.vanishes(higher):
            weight = jnp.where(outward == 0, excess[..., k], 0)
            terms[higher] = weight.astype(operands.dtype)
    cut = [
        dataclasses.replace(a, extrapolate="fill") if a.extrapolate == "line" else a
        for a in plan.axes
    ]
    return gather(
        operands._replace(coords=edge, weights=jnp.stack(list(terms.values()), -1)),
        Task(dataclasses.replace(plan, axes=tuple(cut)), batch, tuple(terms)),
    )


def _define_example(degree: int, extrapolate: str, sizes: tuple[int, ...]) -> None:
    def make_args() -> tuple[Any, ...]:
        rng = np.random.default_rng(degree)
        data = rng.standard_normal((2, *sizes, 2), np.float32)
        coords = rng.uniform(-1.5, 5.5, (2, 6, len(sizes))).astype(np.float32)
        return coords, data, np.array([[0.5, -1]], np.float32)

    axes = tuple(make_axis("sample", BSpline(degree), n, extrapolate) for n in sizes)
    plan = Plan(axes, "auto")
    sample.def_example(make_args, kwargs={"task": Task(plan, 1, (plan.value_order,))})


_define_example(1, "reflect", (4, 5, 3))
_define_example(2, "fill", (5, 6))
_define_example(3, "flat", (6, 5))
