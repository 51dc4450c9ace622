"""Rounding in coordinates: a point that only it has put outside counts as inside."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from chainrax.interp._arguments import working_dtype
from chainrax.interp._core.plan import Plan
from chainrax.rules import custom_rule

# However coarse the floats are, a point this many samples outside stays outside.
MAX_SLACK = 1 / 16


def rounding_error(dtype: DTypeLike) -> float:
    """How far a few operations may move a coordinate, relative to their operands."""
    return 4 * float(jnp.finfo(working_dtype(dtype)).eps)


def slack(dtype: DTypeLike, length: float) -> float:
    """How far rounding may put an index outside an axis of `length`."""
    return min(rounding_error(dtype) * length, MAX_SLACK)


@custom_rule
def ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a / b`. JAX's own derivative squares `b`, which overflows in many a unit."""
    return a / b


@ratio.def_frule
def _ratio_frule(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    quotient, one = ratio(*primals), jnp.ones_like(primals[1])
    return quotient, (tangents[0] - quotient * tangents[1]) * ratio(one, primals[1])


ratio.def_example(lambda: (jnp.array([3.0, -1e-25]), jnp.array([2.0, 4e-25])))


def snapped(x: jax.Array, edge: ArrayLike, reach: ArrayLike) -> jax.Array:
    """Move what lies between `edge` and `edge + reach` onto `edge`, with its slope."""
    beyond = jax.lax.stop_gradient(x - edge)
    is_near = (jnp.minimum(reach, 0) <= beyond) & (beyond <= jnp.maximum(reach, 0))
    return x - jnp.where(is_near, beyond, 0)


def with_slack(
    plan: Plan, coords: jax.Array, slacks: Sequence[float]
) -> tuple[Plan, jax.Array]:
    """Let points within `slacks` of each axis's domain count as inside.

    A domain with a hard cut is widened, which costs nothing. That would move a mirror
    or a period, and take a line beyond the range of its samples. So there the points
    are moved instead, if the edge is a sample.
    """
    axes = list(plan.axes)
    lasts, reaches = np.zeros((2, coords.shape[-1]), coords.dtype)
    for k, reach in enumerate(slacks, -len(axes)):
        low, high = axes[k].domain
        is_line = axes[k].width == 2 and low == 0 and not axes[k].affine[0]
        if axes[k].extrapolate == "fill" and axes[k].ends != "zero" and not is_line:
            axes[k] = dataclasses.replace(axes[k], domain=(low - reach, high + reach))
        elif axes[k].extrapolate != "line" and low == 0:
            lasts[k], reaches[k] = high, reach
    if reaches.any():
        lasts, reaches = (x[(None,) * (coords.ndim - 1)] for x in (lasts, reaches))
        coords = snapped(snapped(coords, 0, -reaches), lasts, reaches)
    return dataclasses.replace(plan, axes=tuple(axes)), coords
