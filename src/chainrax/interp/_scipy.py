"""`map_coordinates`, with SciPy's results."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from chainrax._support.validation import choice
from chainrax.interp._arguments import (
    as_array,
    as_coordinates,
    checked_fill,
    result_dtype,
)
from chainrax.interp._bspline import BSpline
from chainrax.interp._core.pipeline import make_pipeline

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


def map_coordinates(
    input: ArrayLike,
    coordinates: Any,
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
    and "wrap" is "grid-constant" and "grid-wrap" here.

    Args:
        input: The samples.
        coordinates: One array of indices for each axis of `input`; they broadcast.
        output: The result's dtype. By default that of `input`, so integers are rounded.
        order: The spline's degree.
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
    pipeline = make_pipeline(
        where,
        [BSpline(order, boundary=boundary, grid=grid)] * data.ndim,
        data.shape,
        [extrapolate] * data.ndim,
        filtered=bool(prefilter),
        backend=backend,
    )
    wanted = jax.dtypes.canonicalize_dtype(data.dtype if output is None else output)
    dtype = result_dtype(data, *arrays)
    if wanted == jnp.float64 and not jnp.iscomplexobj(data):
        dtype = wanted
    fill = checked_fill(where, cval, dtype)
    arrays = [x.astype(fill.real.dtype) for x in jnp.broadcast_arrays(*arrays)]
    if order == 0 and extrapolate == "reflect":
        arrays = [
            _break_ties(x, n, grid) for x, n in zip(arrays, data.shape, strict=True)
        ]
    values = pipeline.run(data[..., None], jnp.stack(arrays, -1), fill, 0, dtype)[
        ..., 0
    ]
    if jnp.issubdtype(wanted, jnp.integer):
        # The conversion saturates, as SciPy's does.
        values = jax.lax.round(values)
    return values.astype(wanted)


def _break_ties(x: jax.Array, size: int, grid: str) -> jax.Array:
    """SciPy rounds before it reflects, in the half cell beyond a mirror's far end."""
    if grid == "on_cell" or size == 1:
        return x
    is_tie = (x > 0) & (x % (2 * size - 2) == size - 0.5)
    return jnp.where(is_tie, x + 0.5, x)
