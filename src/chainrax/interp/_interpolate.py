"""`interpolate`: checking the options, and fitting an `Interpolant`."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from chainrax._support.jax_internals.traces import is_tracer
from chainrax._support.messages import describe
from chainrax._support.validation import per_axis
from chainrax.interp._arguments import (
    as_array,
    checked_extrapolations,
    checked_fill,
    on_host,
    result_dtype,
)
from chainrax.interp._bspline import BSpline, NoInterp
from chainrax.interp._core.channels import real_channels, real_fill
from chainrax.interp._core.pipeline import Pipeline
from chainrax.interp._digits import checked_samples
from chainrax.interp._fitted.held import Constant, hold
from chainrax.interp._fitted.recipe import Recipe, layout_for
from chainrax.interp._interpolant import Interpolant
from chainrax.interp._uneven.pipeline import UnevenPipeline
from chainrax.interp._uneven.points import checked_points, far_start

# By how many rounding errors a periodic axis's last sample may differ from its first.
_SEAM = 64


def interpolate(
    data: ArrayLike,
    spec: BSpline | Sequence[BSpline | NoInterp] = BSpline(),  # noqa: B008 (immutable)
    *,
    points: Sequence[ArrayLike | Sequence[float] | None] | ArrayLike | None = None,
    extrapolate: str | Sequence[str | None] | None = None,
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
            ones, and takes degree 0, 1 or 3 and any boundary but "reflect". If it is
            "periodic", its last sample must repeat the first, one period later.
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
    given, data = data, as_array(where, "data", data)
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
    uneven = tuple(k for k, x in enumerate(positions) if x is not None)
    recipe = Recipe(
        tuple(
            mode or (None if spec[dim].boundary == "periodic" else "fill")
            for dim, mode in zip(
                smooth, checked_extrapolations(where, modes), strict=True
            )
        ),
        bool(prefilter),
        backend,
        # As a leaf, a fill that is not finite would spoil optimizers and checks.
        str(fill) if isinstance(fill, float) and not math.isfinite(fill) else "",
        uneven,
        "constant" if uneven else "trainable",
    )
    layout, dtype = layout_for(recipe, spec, data.shape), result_dtype(data)
    if jnp.iscomplexobj(data) and any(spline.monotone for spline in layout.splines):
        raise TypeError(
            f"{where}: a monotone spline needs real data, but got {data.dtype}. Put "
            "the real and the imaginary part along one more axis."
        )
    are_labels = all(spline.degree == 0 for spline in layout.splines)
    data = checked_samples(where, given, data, dtype, are_labels)
    filtered = [
        dim
        for dim, spline in zip(smooth, layout.splines, strict=True)
        if prefilter and spline.degree > 1 and not spline.monotone
    ]
    _refuse_holes(given, data, filtered)
    for k in uneven:
        if layout.splines[k].boundary == "periodic" and prefilter:
            data = _closed(data, smooth[k], dtype)
    value_shape = data.shape[len(spec) :]
    checked = checked_fill(
        where, 0.0 if recipe.fixed_fill else fill, dtype, value_shape
    )
    recipe = dataclasses.replace(
        recipe, fixed_fill=recipe.fixed_fill or layout.pipeline.fixed_fill
    )

    arranged = data.transpose(*indexed, *smooth, *range(len(spec), data.ndim)).reshape(
        *([-1] if indexed else []),
        *(data.shape[dim] for dim in smooth),
        math.prod(value_shape),
    )
    held = [None if x is None else hold(x) for x in positions]
    # A fit depends only on the gaps between the points.
    arrays = [
        own.less(far_start(own.values)) if isinstance(own, Constant) else x
        for own, x in zip(held, positions, strict=True)
    ]
    return Interpolant(
        _fit(layout.pipeline, dtype, arranged, checked, arrays),
        None if recipe.fixed_fill else checked,
        None,
        None,
        data.shape,
        spec,
        recipe,
        dtype,
        cast(Any, tuple(held)) if uneven else None,
    )


def _refuse_holes(given: object, data: jax.Array, filtered: list[int]) -> None:
    """Refuse a NaN that the prefilter would spread over known samples, if it shows."""
    host = on_host(given)
    values = data if host is None else host
    if (
        not filtered
        or is_tracer(values)
        or not jnp.issubdtype(values.dtype, jnp.inexact)
    ):
        return
    xp: Any = jnp if host is None else np
    with jax.ensure_compile_time_eval():
        is_known = xp.isfinite(values)
        if is_known.all():
            return
        is_hole = ~is_known & is_known.any(tuple(filtered), keepdims=True)
        if is_hole.any():
            index = tuple(xp.argwhere(is_hole)[0].tolist())
            raise ValueError(
                f"interpolate: data{list(index)} is {values[index]}, and above degree "
                "1 the prefilter would spread that over the known samples. Use "
                "BSpline(1), BSpline(3, monotone=True) or prefilter=False, which keep "
                "it local, or fill the holes first."
            )


def _closed(data: jax.Array, dim: int, dtype: jnp.dtype) -> jax.Array:
    """Check that the last sample along `dim` repeats the first.

    Traced data cannot be refused, and becomes NaN where it does not.
    """
    xp: Any = jnp if is_tracer(data) else np
    values = xp.asarray(data).astype(dtype)
    first, last = (xp.take(values, xp.array([k]), dim) for k in (0, -1))
    size = xp.where(xp.isfinite(values), abs(values), 0).max(dim, keepdims=True)
    is_open = abs(last - first) > min(_SEAM * float(jnp.finfo(dtype).eps), 0.01) * size
    if xp is jnp:
        return jnp.where(is_open, jnp.nan, values)
    if is_open.any():
        raise ValueError(
            f"interpolate: axis {dim} is periodic and has points, so its last sample "
            f"must repeat its first, but {last[is_open][0]} is not "
            f"{first[is_open][0]}. Append the first sample, one period after its point."
        )
    return data


def _positions(
    points: Any, smooth: list[int], sizes: tuple[int, ...]
) -> tuple[np.ndarray | jax.Array | None, ...]:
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
    points: list[jax.Array | None],
) -> jax.Array:
    data = real_channels(data)
    fill = real_fill(fill, dtype, data.shape[-1])
    if isinstance(pipeline, Pipeline):
        return pipeline.fit(data, fill)
    # XLA takes long to fold constants, and there may be millions.
    return pipeline.fit(data, fill, jax.lax.optimization_barrier(points))
