"""Labels and time stamps, which have more digits than float32."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from chainrax._support.jax_internals.traces import is_tracer
from chainrax.interp._arguments import is_float, locating_dtype, on_host

# Rounding may move a position by this part of a step,
TOLERATED_SHIFT = 0.01
# and an integer that is no label by this part of the data's range.
_TOLERATED_CHANGE = 1e-4
_LOW_BITS = 16


def is_coarse(
    position: ArrayLike, step: ArrayLike, dtype: DTypeLike
) -> np.ndarray | jax.Array:
    """Whether floats near `position` are too far apart for samples `step` apart."""
    xp = jnp if is_tracer(position) or is_tracer(step) else np
    gap = xp.spacing(xp.abs(xp.asarray(position, dtype)))
    return gap / 2 > TOLERATED_SHIFT * xp.abs(step)


def checked_samples(
    where: str, given: object, data: jax.Array, dtype: DTypeLike, are_labels: bool
) -> jax.Array:
    """`data`, unless it has integers that a result of `dtype` would falsify.

    Those are refused. If they are traced they cannot be, and become NaN.
    """
    host = on_host(given)
    integers = data if host is None else host
    if integers.dtype.kind not in "iu" or integers.itemsize < 4 or not data.size:
        return data
    if is_tracer(integers):
        floats = data.astype(dtype)
        # The cast back stops at the largest integer, and so would hide its rounding.
        is_lost = (floats.astype(data.dtype) != data) | (
            floats >= float(jnp.iinfo(data.dtype).max)
        )
        if not are_labels:
            error = jnp.spacing(abs(floats).max()) / 2
            is_lost &= error > _TOLERATED_CHANGE * jnp.ptp(floats)
        return jnp.where(is_lost, jnp.nan, floats)
    exact = np.asarray(integers)
    low, high = int(exact.min()), int(exact.max())
    largest = max(-low, high)
    if largest <= 2 / jnp.finfo(dtype).eps:
        return data
    error = np.spacing(np.asarray(largest, dtype)) / 2
    if not are_labels and error <= _TOLERATED_CHANGE * (high - low):
        return data
    changed = exact[exact.astype(dtype).astype(np.longdouble) != exact]
    if changed.size:
        raise ValueError(
            f"{where}: the result is {jnp.dtype(dtype)}, which has too few digits for "
            f"the integer {changed[0]} in the data. map_coordinates with order=0 "
            "copies labels exactly. From time stamps, subtract the first. If rounding "
            "does no harm, convert the data to floats."
        )
    return data


def refuse_rounded_indices(
    where: str, columns: Sequence[jax.Array], sizes: Sequence[int]
) -> None:
    """Refuse integers that `stacked` cannot keep exact, since floats are among them."""
    if not any(map(is_float, columns)) or locating_dtype(*columns) != jnp.float32:
        return
    for x, size in zip(columns, sizes, strict=True):
        is_at_risk = size > 2**24 + 1 and not is_float(x)
        if is_at_risk and (is_tracer(x) or np.any(np.asarray(x) > 2**24)):
            raise ValueError(
                f"{where}: integer coordinates along an axis of {size:,} samples would "
                "be rounded to float32, since other coordinates are floats. Make them "
                "all integers, or turn on jax_enable_x64."
            )


def distance(integers: jax.Array, zero: float) -> jax.Array:
    """`integers - zero` in float32, rounded only after the subtraction.

    It takes the upper and the lower bits apart, so that nothing wraps around.
    """
    if integers.itemsize < 4:
        integers = integers.astype(jnp.int32)
    high, low = (x.astype(jnp.float32) for x in jnp.divmod(integers, 2**_LOW_BITS))
    whole = round(zero)
    zero_high, zero_low = map(float, divmod(whole, 2**_LOW_BITS))
    # XLA would gather the constants into one, which is the very rounding to avoid.
    high, low = jax.lax.optimization_barrier((high - zero_high, low - zero_low))
    return high * 2**_LOW_BITS + low - (zero - whole)
