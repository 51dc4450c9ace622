"""`sample`: a batch of images at a batch of coordinates."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from chainrax._support.validation import check_batches, per_axis
from chainrax.interp._arguments import (
    as_array,
    checked_extrapolations,
    checked_fill,
    result_dtype,
)
from chainrax.interp._bspline import make_spline
from chainrax.interp._core.pipeline import make_pipeline


def sample(
    images: ArrayLike,
    coords: ArrayLike,
    degree: int | Sequence[int] = 2,
    *,
    boundary: str | Sequence[str | None] | None = None,
    grid: str | Sequence[str] = "on_cell",
    extrapolate: str | Sequence[str] = "fill",
    fill: ArrayLike = 0.0,
    prefilter: bool = True,
    backend: str = "auto",
) -> jax.Array:
    """Sample each image of a batch through a B-spline, at coordinates of its own.

    It is differentiable in the images, the coordinates and the fill, in both modes
    and to any order. `degree`, `boundary`, `grid` and `extrapolate` take one value, or
    one for each spatial axis.

    Args:
        images: Of shape `(N, *spatial, C)`.
        coords: Of shape `(N, *out, D)`: 0-based indices, in the order of the axes.
        degree: From 0 to 5.
        boundary: See `BSpline`.
        grid: See `BSpline`.
        extrapolate: Outside the domain: "fill" (a hard cut), "blend" (the samples go
            on with `fill`), "flat", "line", "periodic" or "reflect".
        fill: The value outside, for "fill" and "blend".
        prefilter: If false, the pixels are the coefficients, and degrees above 1 blur.
        backend: "native" for the CPU kernel, "xla", or "auto" for the first that can.

    Returns:
        An array of shape `(N, *out, C)` and the images' dtype; float32 for integers.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax import interp
        >>> ramp = jnp.arange(12.0).reshape(1, 3, 4, 1)
        >>> points = jnp.array([[[0.5, 1.5], [9.0, 0.0]]])
        >>> interp.sample(ramp, points, degree=1).ravel()
        Array([3.5, 0. ], dtype=float32)
    """
    images = as_array("sample", "images", images)
    coords = as_array("sample", "coords", coords, real=True)
    rank = check_batches("sample", "coords", images, coords)
    options = {"degree": degree, "boundary": boundary, "grid": grid}
    by_axis = [per_axis("sample", name, value, rank) for name, value in options.items()]
    modes = per_axis("sample", "extrapolate", extrapolate, rank)
    pipeline = make_pipeline(
        "sample",
        [make_spline("sample", *choices) for choices in zip(*by_axis, strict=True)],
        images.shape[1:-1],
        checked_extrapolations("sample", modes),
        filtered=bool(prefilter),
        backend=backend,
        channels=images.shape[-1],
    )
    dtype = result_dtype(images, coords)
    return pipeline.run(images, coords, checked_fill("sample", fill, dtype), 1, dtype)
