"""Checking what users pass, and choosing the dtypes to compute in."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from chainrax._support.jax_internals.traces import is_tracer
from chainrax._support.validation import choice

_EXTRAPOLATIONS = ("fill", "blend", "flat", "line", "periodic", "reflect")
# Of JAX's own arrays, of wrappers such as NNX's variables, and of arrays on a GPU.
_JAX_HOOKS = ("aval", "__jax_array__", "__cuda_array_interface__")


def as_array(where: str, name: str, value: object, *, real: bool = False) -> jax.Array:
    """Check an array that a user gives, from any library and in either byte order.

    Integers that JAX would wrap around, since `jax_enable_x64` is off, become floats.
    """
    try:
        if _has_mask(value):
            raise TypeError(
                "is a masked array or holds one, and JAX would drop the mask. Put NaN "
                "in its place with .astype(float).filled(np.nan)."
            )
        if (host := on_host(value)) is not None:
            if host.dtype.kind in "OSUMm" or host.dtype.char in "gG":
                fix = "the time since the first" if host.dtype.kind == "M" else "floats"
                raise TypeError(f"has dtype {host.dtype}. Convert it to {fix}.")
            value = host.astype(np.float32) if would_wrap(host) else host
        array = jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{where}: {name} must be an array, but {error}") from None
    if real and jnp.iscomplexobj(array):
        raise TypeError(f"{where}: {name} must be real, but is {array.dtype}.")
    return array


def with_digits(where: str, name: str, value: object) -> np.ndarray | jax.Array:
    """Check a real array, and give it in NumPy with all its digits, unless traced."""
    # Under `jit`, numbers that are constants must stay so.
    with jax.ensure_compile_time_eval(), np.errstate(over="ignore"):
        array = as_array(where, name, value, real=True)
    if is_tracer(array):
        return array
    if isinstance(value, tuple | list):  # Numbers beside a JAX array keep theirs too.
        return np.asarray(value)
    host = on_host(value, numbers=True)
    return np.asarray(array) if host is None else host


def _has_mask(value: object) -> bool:
    """Whether there is a masked array in `value`, at any depth."""
    if not isinstance(value, Sequence) or isinstance(value, str | bytes | range):
        return isinstance(value, np.ma.MaskedArray)
    return not set(map(type, value)) <= {int, float} and any(map(_has_mask, value))


def on_host(value: object, *, numbers: bool = False) -> np.ndarray | None:
    """`value` in NumPy, with all its digits. None if it is better left to JAX."""
    if isinstance(value, int | float | complex) and not isinstance(value, np.generic):
        if not numbers and (not isinstance(value, int) or abs(value) < 2**31):
            return None  # Its type stays weak.
    elif isinstance(value, tuple | list):
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
            return None
    elif any(hasattr(value, hook) for hook in _JAX_HOOKS):
        return None
    array = np.asanyarray(value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def would_wrap(value: object) -> bool:
    """Whether `value` has 64-bit integers that are too large for JAX's settings."""
    array = on_host(value)
    if array is None or array.dtype.kind not in "iu":
        return False
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
    if limits.bits == 8 * array.itemsize or not array.size:
        return False
    return bool(array.min() < limits.min or array.max() > limits.max)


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


def is_float(array: jax.Array) -> bool:
    """Whether `array` holds real floats, and not integers or booleans."""
    return jnp.issubdtype(array.dtype, jnp.floating)


def locating_dtype(*arrays: jax.Array) -> jnp.dtype:
    """The float dtype that keeps the most digits of coordinates, at least float32."""
    widest = jax.dtypes.canonicalize_dtype(float)
    dtypes = [working_dtype(x.dtype) if is_float(x) else widest for x in arrays]
    return max(dtypes, key=lambda dtype: dtype.itemsize)


def stacked(columns: Sequence[jax.Array]) -> jax.Array:
    """One array `(..., D)` of coordinates. If all are integers, they stay exact."""
    if any(map(is_float, columns)):
        dtype = locating_dtype(*columns)
        columns = [x.astype(dtype) for x in columns]
    else:
        dtype = jax.dtypes.canonicalize_dtype(int)
        columns = [saturated(x, dtype) for x in columns]
    return jnp.stack(jnp.broadcast_arrays(*columns), axis=-1)


def saturated(integers: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Integers in another integer dtype, stopping at its limits."""
    if integers.dtype != bool:
        old, new = jnp.iinfo(integers.dtype), jnp.iinfo(dtype)
        limits = np.array([max(old.min, new.min), min(old.max, new.max)], old.dtype)
        integers = jnp.clip(integers, *limits)
    return integers.astype(dtype)


def result_dtype(data: jax.Array, *coords: jax.Array) -> jnp.dtype:
    """The data's own dtype. Integers become float32, or follow float64 coordinates."""
    if jnp.issubdtype(data.dtype, jnp.inexact):
        return data.dtype
    is_wide = any(x.dtype == jnp.float64 and not x.weak_type for x in coords)
    return jnp.dtype(jnp.float64 if is_wide else jnp.float32)


def working_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The real dtype for the arithmetic: half precision could not tell pixels apart."""
    return jnp.dtype(jnp.float64 if jnp.finfo(dtype).bits == 64 else jnp.float32)


def checked_fill(
    where: str, fill: object, dtype: DTypeLike, channels: tuple[int, ...] = ()
) -> jax.Array:
    """The fill in the working precision: a scalar, or of the shape `channels`."""
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    fill = as_array(where, "fill", fill, real=not is_complex)
    if fill.shape not in ((), channels):
        either = f", or one value for each channel, {channels}" if channels else ""
        raise ValueError(
            f"{where}: fill must be a scalar{either}, but has shape {fill.shape}."
        )
    return fill.astype(dtype if jnp.iscomplexobj(fill) else working_dtype(dtype))


def checked_extrapolations(
    where: str, modes: Sequence[str | None]
) -> tuple[str | None, ...]:
    """Check the extrapolations that a user gives. None leaves one open."""
    return tuple(
        None if mode is None else choice(where, "extrapolate", mode, _EXTRAPOLATIONS)
        for mode in modes
    )
