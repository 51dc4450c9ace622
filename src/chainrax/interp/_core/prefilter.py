"""The prefilter as a linear primitive."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from chainrax.interp._backends import native
from chainrax.interp._backends.cuda import calls as cuda
from chainrax.interp._backends.xla_prefilter import filter_axis
from chainrax.interp._core.dispatch import alike, define
from chainrax.interp._core.filters import axis_filter
from chainrax.interp._core.plan import Axis, Plan


def _filtered_axes(plan: Plan) -> list[tuple[int, Axis]]:
    numbered = enumerate(plan.axes, start=-len(plan.axes) - 1)
    return [(dim, axis) for dim, axis in numbered if axis.width > 2 and axis.size > 1]


def _by_xla(data: jax.Array, *, plan: Plan, transposed: bool) -> list[jax.Array]:
    for dim, axis in _filtered_axes(plan):
        data = filter_axis(data, axis, dim, transposed)
    return [data]


def _by_kernel(data: jax.Array, *, plan: Plan, transposed: bool) -> list[jax.Array]:
    filters = {
        dim: axis_filter(axis, data.dtype, transposed, recursive=True)
        for dim, axis in _filtered_axes(plan)
    }
    return native.prefilter(data, filters, data.ndim - len(plan.axes) - 1)


def _by_cuda(data: jax.Array, *, plan: Plan, transposed: bool) -> list[jax.Array]:
    batch = data.ndim - len(plan.axes) - 1
    for dim, axis in _filtered_axes(plan):
        data = cuda.filter_axis(data, axis, dim, batch, transposed)
    return [data]


def prefilter(data: jax.Array, plan: Plan) -> jax.Array:
    """The coefficients whose spline passes through `(..., *spatial, C)`."""
    if not _filtered_axes(plan):
        return data
    (data,) = alike([data], data.ndim - len(plan.axes) - 1)
    return _prefilter_p.bind(data, plan=plan, transposed=False)[0]


def _transpose(
    cotangents: Sequence[Any], _: Any, *, plan: Plan, transposed: bool
) -> Any:
    cotangent = ad.instantiate_zeros(cotangents[0])
    return _prefilter_p.bind(cotangent, plan=plan, transposed=not transposed)


def _batch(_: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
    if dims[0] is None:
        return _prefilter_p.bind(*operands, **params), [None]
    return _prefilter_p.bind(jnp.moveaxis(operands[0], dims[0], 0), **params), [0]


_prefilter_p = define(
    "chainrax_prefilter", _by_xla, _by_kernel, _by_cuda, lambda data, **_: [data]
)
ad.deflinear2(_prefilter_p, _transpose)
batching.fancy_primitive_batchers[_prefilter_p] = _batch
