"""Complex data as twice as many real channels, which is all that the back ends take."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def real_channels(data: jax.Array) -> jax.Array:
    """Complex `(..., C)` as real `(..., 2 * C)`. Real data stays as it is."""
    if not jnp.iscomplexobj(data):
        return data
    return jnp.concatenate([data.real, data.imag], axis=-1)


def real_fill(fill: jax.Array, dtype: DTypeLike, channels: int) -> jax.Array:
    """The fill for the `channels` that `real_channels` makes of data of `dtype`."""
    fill = fill.ravel() if fill.ndim else fill
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        return fill
    return real_channels(jnp.broadcast_to(fill.astype(dtype), (channels // 2,)))


def from_real_channels(values: jax.Array, dtype: DTypeLike, axis: int) -> jax.Array:
    """Undo `real_channels`, and round to the data's `dtype`."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = jax.lax.complex(*jnp.split(values, 2, axis))
    return values.astype(dtype)
