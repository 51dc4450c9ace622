"""`map_coordinates`, with SciPy's results."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from chainrax._support.validation import choice
from chainrax.interp._arguments import (
    as_array,
    as_coordinates,
    checked_fill,
    is_float,
    locating_dtype,
    result_dtype,
    saturated,
    stacked,
    would_wrap,
)
from chainrax.interp._bspline import BSpline
from chainrax.interp._core.pipeline import Pipeline, make_pipeline
from chainrax.interp._digits import refuse_rounded_indices

# The boundary, the grid and the extrapolation of each mode.
_MODES = {
    "constant": ("reflect", "on_grid", "fill"),
    "grid-constant": ("reflect", "on_grid", "blend"),
    "nearest": ("reflect", "on_grid", "nearest"),
    "mirror": ("reflect", "on_grid", "reflect"),
    "reflect": ("reflect", "on_cell", "reflect"),
    "grid-mirror": ("reflect", "on_cell", "reflect"),
    "wrap": ("reflect", "on_grid", "wrap"),
    "grid-wrap": ("periodic", "on_cell", "periodic"),
}
_BASE = 2**16


def map_coordinates(
    input: ArrayLike,
    coordinates: ArrayLike | Sequence[ArrayLike | Sequence[float]],
    output: DTypeLike | None = None,
    order: int = 3,
    mode: str = "constant",
    cval: ArrayLike = 0.0,
    prefilter: bool = True,
    *,
    backend: str = "auto",
) -> jax.Array:
    """`scipy.ndimage.map_coordinates`, differentiable, for orders 0 to 5.

    The modes are SciPy's, not those of `jax.scipy.ndimage`: what that calls "constant"
    and "wrap" is "grid-constant" and "grid-wrap" here. With "reflect" on a very short
    axis the results differ from SciPy's, whose spline misses the samples there.

    Args:
        input: The samples.
        coordinates: One array of indices for each axis of `input`; they broadcast.
        output: The result's dtype. By default that of `input`, so integers are rounded,
            and booleans are true from one half. Complex data stays complex.
        order: The spline's degree. Order 0 keeps integer labels exactly.
        mode: "constant", "grid-constant", "nearest", "mirror", "reflect",
            "grid-mirror", "wrap" or "grid-wrap".
        cval: The value outside, for the two constant modes.
        prefilter: If false, `input` holds the coefficients.
        backend: As for `sample`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.interp import map_coordinates
        >>> data = jnp.arange(12.0).reshape(4, 3)
        >>> map_coordinates(data, [[0.5, 2], [0.5, 1]], order=1)
        Array([2., 7.], dtype=float32)
    """
    where = "map_coordinates"
    data = as_array(where, "input", input)
    if not isinstance(coordinates, tuple | list):
        coordinates = jnp.atleast_1d(as_array(where, "coordinates", coordinates))
    if len(coordinates) != data.ndim or not data.ndim:
        raise ValueError(
            f"{where}: an input of shape {data.shape} needs {data.ndim} arrays of "
            f"coordinates, along the first axis, but got {len(coordinates)}."
        )
    if hasattr(output, "shape") and not isinstance(output, type | jnp.dtype):
        raise TypeError(
            f"{where}: output must be a dtype, since JAX arrays are immutable."
        )
    arrays = as_coordinates(where, coordinates)
    order = choice(where, "order", order, range(6))
    boundary, grid, extrapolate = _MODES[choice(where, "mode", mode, list(_MODES))]

    def plan(sizes: Sequence[int], backend: str) -> Pipeline:
        splines = [BSpline(order, boundary=boundary, grid=grid)] * len(sizes)
        modes = [extrapolate] * len(sizes)
        return make_pipeline(
            where, splines, sizes, modes, filtered=bool(prefilter), backend=backend
        )

    pipeline = plan(data.shape, backend)
    wanted = data.dtype if output is None else jnp.dtype(output).newbyteorder("=")
    if jnp.iscomplexobj(data):
        wanted = np.promote_types(wanted, np.complex64)
    wanted = jax.dtypes.canonicalize_dtype(wanted)
    if would_wrap(input) and (output is None or jnp.issubdtype(wanted, jnp.integer)):
        raise ValueError(
            f"{where}: input has integers that need 64 bits, but JAX keeps only 32. "
            'Call jax.config.update("jax_enable_x64", True), or renumber the labels.'
        )
    if order == 0 and extrapolate == "reflect":
        arrays = [
            _break_ties(x, n, grid) for x, n in zip(arrays, data.shape, strict=True)
        ]
    is_exact = not jnp.issubdtype(data.dtype, jnp.inexact)
    if order == 0 and is_exact:
        lookups = tuple(plan([size], backend="xla") for size in data.shape)
        return _pick(lookups, data, arrays, _outside_value(cval, wanted))
    if is_exact and data.itemsize > 2 and jnp.issubdtype(wanted, jnp.integer):
        return _read_integers(pipeline, data, arrays, mode, cval, wanted)
    dtype = result_dtype(data, *arrays)
    if not jnp.iscomplexobj(data) and (
        wanted == jnp.float64 or (is_exact and data.dtype.itemsize > 2)
    ):
        dtype = jax.dtypes.canonicalize_dtype(float)
    fill = checked_fill(where, cval, dtype)
    refuse_rounded_indices(where, arrays, data.shape)
    values = pipeline.run(data[..., None], stacked(arrays), fill, 0, dtype)
    return _converted(values[..., 0], wanted)


def _read_integers(
    pipeline: Pipeline,
    data: jax.Array,
    coords: Sequence[jax.Array],
    mode: str,
    cval: ArrayLike,
    wanted: jnp.dtype,
) -> jax.Array:
    """Interpolate wide integers in float64, even if JAX's 64-bit mode is off.

    No double and no derivative leaves this function, so the program cannot tell. What
    is read is the distance from the integer nearest to 0, so that time stamps in
    nanoseconds need only the digits of their range.
    """
    outside = _outside_value(cval if "constant" in mode else 0, wanted)
    blends = mode == "grid-constant"
    with jax.enable_x64(True):
        dtype = jnp.dtype(jnp.float64)
        # Infinity marks the points outside, since the fill may be far from the base.
        fill = checked_fill("map_coordinates", cval if blends else jnp.inf, dtype)
        coords, fill = jax.lax.stop_gradient((coords, fill))
        points = stacked([x.astype(dtype) for x in coords])
        # A fill that the samples blend with is one of them, and mostly 0.
        base = jnp.clip(0, data.min(), data.max()) * int(not blends)
        values = pipeline.run((data - base)[..., None], points, fill, 0, dtype)
        offsets = jax.lax.round(values[..., 0])
        # The sum in floats may lack digits, but does not wrap around at the limits.
        rough = _converted(offsets + base.astype(dtype), wanted)
        step = abs(offsets).astype(data.dtype)
        exact = jnp.where(offsets < 0, base - step, base + step)
        is_wrapped = jnp.where(offsets < 0, exact > base, exact < base)
        is_wrapped |= abs(offsets) >= float(jnp.iinfo(data.dtype).max)
        values = jnp.where(is_wrapped, rough, saturated(exact, wanted))
        return jnp.where(jnp.isfinite(offsets), values, outside)


def _converted(values: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Round to `dtype`. Integers stop at their limits, as SciPy's do."""
    if dtype == jnp.bool_ and values.dtype != jnp.bool_:
        return values.real >= 0.5 if is_float(values.real) else values > 0
    if not jnp.issubdtype(dtype, jnp.integer):
        return values.astype(dtype)
    if is_float(values.real):
        return jax.lax.round(values.real).astype(dtype)
    return saturated(values, dtype)


def _outside_value(cval: ArrayLike, dtype: jnp.dtype) -> jax.Array:
    """`cval` in `dtype`. A whole number keeps all its digits."""
    fill = checked_fill("map_coordinates", cval, jax.dtypes.canonicalize_dtype(float))
    if not jnp.issubdtype(dtype, jnp.integer):
        return _converted(fill, dtype)
    if isinstance(cval, jax.Array):
        return _converted(cval, dtype)
    number, limits = np.asarray(cval).item(), jnp.iinfo(dtype)
    if limits.min <= number <= limits.max and number == int(number):
        return jnp.asarray(np.array(int(number), dtype))
    return _converted(fill, dtype)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _pick(
    lookups: tuple[Pipeline, ...],
    data: jax.Array,
    coords: list[jax.Array],
    outside: jax.Array,
) -> jax.Array:
    """Order 0 on labels: sample each axis's indices, and index the data with those."""
    indices, is_inside = [], jnp.array(True)
    for lookup, x, size in zip(
        lookups, jnp.broadcast_arrays(*coords), data.shape, strict=True
    ):
        # In two digits, which float32 holds exactly however long the axis is.
        digits = jnp.stack(jnp.divmod(jnp.arange(size, dtype=jnp.int32), _BASE), -1)
        found = lookup.run(digits, x[..., None], jnp.float32(-1), 0, jnp.float32)
        high, low = jnp.moveaxis(jax.lax.stop_gradient(found), -1, 0)
        is_inside &= low >= 0
        indices.append(high.astype(jnp.int32) * _BASE + low.astype(jnp.int32))
    picked = _converted(data.at[tuple(indices)].get(mode="clip"), outside.dtype)
    return jnp.where(is_inside, picked, outside)


def _break_ties(x: jax.Array, size: int, grid: str) -> jax.Array:
    """SciPy rounds before it reflects, in the half cell beyond a mirror's far end."""
    if grid == "on_cell" or size == 1 or not is_float(x):
        return x
    x = x.astype(locating_dtype(x))
    is_tie = (x > 0) & (x % (2 * size - 2) == size - 0.5)
    return jnp.where(is_tie, x + 0.5, x)
