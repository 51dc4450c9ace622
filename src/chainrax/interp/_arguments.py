"""Checking what users pass, and choosing the dtypes to compute in."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from chainrax._support.validation import choice

_EXTRAPOLATIONS = ("fill", "blend", "flat", "line", "periodic", "reflect")


def as_array(where: str, name: str, value: object, *, real: bool = False) -> jax.Array:
    """Check an array that a user gives."""
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{where}: {name} must be an array, but {error}") from None
    if real and jnp.iscomplexobj(array):
        raise TypeError(f"{where}: {name} must be real, but is {array.dtype}.")
    return array


def as_coordinates(where: str, coords: Iterable[ArrayLike]) -> list[jax.Array]:
    """Check one array of coordinates for each axis."""
    arrays = [as_array(where, "a coordinate", x, real=True) for x in coords]
    shapes = [array.shape for array in arrays]
    try:
        jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"{where}: the coordinates have the shapes {shapes}, which do not "
            "broadcast."
        ) from None
    return arrays


def result_dtype(data: jax.Array, *coords: jax.Array) -> jnp.dtype:
    """The data's own dtype. Integers become float32, or follow float64 coordinates."""
    if jnp.issubdtype(data.dtype, jnp.inexact):
        return data.dtype
    is_wide = any(x.dtype == jnp.float64 and not x.weak_type for x in coords)
    return jnp.dtype(jnp.float64 if is_wide else jnp.float32)


def working_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The real dtype for the arithmetic: half precision could not tell pixels apart."""
    return jnp.dtype(jnp.float64 if jnp.finfo(dtype).bits == 64 else jnp.float32)


def checked_fill(where: str, fill: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """The fill as a scalar of the working precision."""
    fill = as_array(
        where, "fill", fill, real=not jnp.issubdtype(dtype, jnp.complexfloating)
    )
    if fill.ndim:
        raise ValueError(f"{where}: fill must be a scalar, but has shape {fill.shape}.")
    return fill.astype(dtype if jnp.iscomplexobj(fill) else working_dtype(dtype))


def checked_extrapolations(where: str, modes: Sequence[str]) -> tuple[str, ...]:
    """Check the extrapolations that a user gives."""
    return tuple(choice(where, "extrapolate", m, _EXTRAPOLATIONS) for m in modes)
