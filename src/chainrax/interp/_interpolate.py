"""`interpolate`: checking the options, and fitting an `Interpolant`."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from chainrax._support.messages import describe
from chainrax._support.validation import per_axis
from chainrax.interp._arguments import (
    as_array,
    checked_extrapolations,
    checked_fill,
    result_dtype,
)
from chainrax.interp._bspline import BSpline, NoInterp
from chainrax.interp._core.channels import real_channels, real_fill
from chainrax.interp._core.pipeline import Pipeline
from chainrax.interp._interpolant import Interpolant, Recipe, pipeline_for
from chainrax.interp._uneven.pipeline import UnevenPipeline
from chainrax.interp._uneven.points import Points, checked_points


def interpolate(
    data: ArrayLike,
    spec: BSpline | Sequence[BSpline | NoInterp] = BSpline(),  # noqa: B008 (immutable)
    *,
    points: Sequence[ArrayLike | Sequence[float] | None] | ArrayLike | None = None,
    extrapolate: str | Sequence[str] = "fill",
    fill: ArrayLike | Sequence[float] = math.nan,
    prefilter: bool = True,
    backend: str = "auto",
) -> Interpolant:
    """Fit a B-spline through samples on a grid, along any number of axes.

    Args:
        data: The samples.
        spec: One `BSpline` for all axes, or a list with an entry for each, which may be
            `NoInterp()`. If the list is shorter, the other axes hold a vector value.
        points: For each interpolated axis, the strictly monotonic positions of its
            samples, or None for 0, 1, 2, .... An axis with points ends at the outer
            ones, and takes degree 0, 1 or 3 and the boundary "line", "flat" or "free".
        extrapolate: As for `sample`; one value, or one for each interpolated axis.
        fill: The value outside, and for a `NoInterp` index that is out of range: a
            scalar, or of a vector value's shape.
        prefilter: If false, `data` holds the coefficients.
        backend: As for `sample`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax import interp
        >>> squares = interp.interpolate(
        ...     jnp.arange(5.0) ** 2, interp.BSpline(2, boundary="free")
        ... )
        >>> print(f"{squares(1.5):.3f} {squares.gradient(1.5)[0]:.3f}")
        2.250 3.000
        >>> print(f"{squares.scale(origin=10.0, spacing=0.1)(10.15):.3f}")
        2.250
        >>> corners = jnp.array([[0.0, 0.0], [4.0, 0.0], [4.0, 2.0]])
        >>> path = interp.interpolate(corners, [interp.BSpline(1)], points=([0, 1, 5],))
        >>> path(3.0).tolist()
        [4.0, 1.0]
    """
    where = "interpolate"
    data = as_array(where, "data", data)
    count = min(len(spec), data.ndim) if isinstance(spec, tuple | list) else data.ndim
    spec = per_axis(where, "spec", spec, count)
    for entry in spec:
        if not isinstance(entry, BSpline | NoInterp):
            raise TypeError(
                f"{where}: spec must hold BSplines or NoInterps, but got "
                f"{describe(entry)}. Write, for example, BSpline(3)."
            )
    smooth = [dim for dim, entry in enumerate(spec) if isinstance(entry, BSpline)]
    indexed = [dim for dim in range(len(spec)) if dim not in smooth]
    if not smooth or not data.size:
        raise ValueError(
            f"{where} needs samples along at least one BSpline axis, but got data of "
            f"shape {data.shape} with {spec}."
        )
    if isinstance(extrapolate, tuple | list) and len(extrapolate) == len(spec):
        extrapolate = [extrapolate[dim] for dim in smooth]
    modes = per_axis(where, "extrapolate", extrapolate, len(smooth))
    positions = _positions(points, smooth, data.shape[: len(spec)])
    recipe = Recipe(
        checked_extrapolations(where, modes),
        bool(prefilter),
        backend,
        # As a leaf, a fill that is not finite would spoil optimizers and checks.
        str(fill) if isinstance(fill, float) and not math.isfinite(fill) else "",
        tuple(k for k, x in enumerate(positions) if x is not None),
    )
    pipeline, dtype = pipeline_for(recipe, spec, data.shape), result_dtype(data)
    value_shape = data.shape[len(spec) :]
    checked = checked_fill(
        where, 0.0 if recipe.fixed_fill else fill, dtype, value_shape
    )
    recipe = dataclasses.replace(recipe, fixed_fill=pipeline.fixed_fill)

    arranged = data.transpose(*indexed, *smooth, *range(len(spec), data.ndim)).reshape(
        *([-1] if indexed else []),
        *(data.shape[dim] for dim in smooth),
        math.prod(value_shape),
    )
    return Interpolant(
        _fit(pipeline, dtype, arranged, checked, positions),
        None if recipe.fixed_fill else checked,
        None,
        None,
        data.shape,
        spec,
        recipe,
        dtype,
        positions if recipe.uneven else None,
    )


def _positions(points: Any, smooth: list[int], sizes: tuple[int, ...]) -> Points:
    """The checked points of each interpolated axis, whose dimensions are `smooth`."""
    if points is None:
        return (None,) * len(smooth)
    first = next(iter(points), None) if np.iterable(points) else points
    if first is not None and not np.iterable(first):  # One axis, without a tuple.
        points = [points]
    if len(points) == len(sizes) and all(
        x is None for dim, x in enumerate(points) if dim not in smooth
    ):
        points = [points[dim] for dim in smooth]
    if len(points) != len(smooth):
        raise ValueError(
            f"interpolate: points must have an array or None for each of the "
            f"{len(smooth)} interpolated axes, but has {len(points)}. Write points=(x, "
            "None) for an uneven and an even axis, or the spec [BSpline(3)] if only "
            "the first axis is to be interpolated."
        )
    return tuple(map(checked_points, smooth, points, [sizes[dim] for dim in smooth]))


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _fit(
    pipeline: Pipeline | UnevenPipeline,
    dtype: jnp.dtype,
    data: jax.Array,
    fill: jax.Array,
    points: Points,
) -> jax.Array:
    data = real_channels(data)
    fill = real_fill(fill, dtype, data.shape[-1])
    if isinstance(pipeline, Pipeline):
        return pipeline.fit(data, fill)
    return pipeline.fit(data, fill, points)
