"""Batches of images and points: `sample`, its transpose `splat`, and their grid."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from chainrax._support.validation import check_batches, per_axis, positive_int
from chainrax.interp._arguments import (
    as_array,
    checked_extrapolations,
    checked_fill,
    result_dtype,
)
from chainrax.interp._bspline import make_spline, settled
from chainrax.interp._core.dispatch import alike
from chainrax.interp._core.pipeline import Pipeline, make_pipeline
from chainrax.interp._digits import checked_samples


def sample(
    images: ArrayLike,
    coords: ArrayLike,
    degree: int | Sequence[int] = 2,
    *,
    boundary: str | Sequence[str | None] | None = None,
    grid: str | Sequence[str] = "on_cell",
    extrapolate: str | Sequence[str | None] | None = None,
    fill: ArrayLike | Sequence[float] = 0.0,
    prefilter: bool = True,
    backend: str = "auto",
) -> jax.Array:
    """Sample each image of a batch through a B-spline, at coordinates of its own.

    Above degree 1 each call filters the whole of every image. For repeated lookups in
    the same data, use `interpolate`.

    It is differentiable in the images, the coordinates and the fill, in both modes
    and to any order. `degree`, `boundary`, `grid` and `extrapolate` take one value, or
    one for each spatial axis.

    Args:
        images: Of shape `(N, *spatial, C)`.
        coords: Of shape `(N, *out, D)`: 0-based indices, in the order of the axes.
            With N = 1, the same points serve every image.
        degree: From 0 to 5.
        boundary: See `BSpline`.
        grid: See `BSpline`.
        extrapolate: Outside the domain: "fill" (a hard cut), "blend" (the samples go
            on with `fill`), "flat", "line", "periodic" or "reflect". None means
            "periodic" along a periodic boundary, and otherwise "fill".
        fill: The value outside, for "fill" and "blend": one, or one for each channel.
        prefilter: If false, the pixels are the coefficients, and degrees above 1 blur.
        backend: "native" for chainrax's own kernels, on a CPU or an NVIDIA GPU; "xla";
            or "auto" for the kernel on a CPU and XLA operations elsewhere.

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
    given, images = images, as_array("sample", "images", images)
    coords = as_array("sample", "coords", coords, real=True)
    check_batches("sample", "coords", images, coords)
    options = degree, boundary, grid, extrapolate, prefilter, backend
    pipeline = _plan("sample", images.shape[1:], *options)
    dtype = result_dtype(images, coords)
    are_labels = all(axis.width == 1 for axis in pipeline.plan.axes)
    images = checked_samples("sample", given, images, dtype, are_labels)
    fill = checked_fill("sample", fill, dtype, images.shape[-1:])
    return pipeline.run(images, coords, fill, 1, dtype)


def splat(
    values: ArrayLike,
    coords: ArrayLike,
    shape: Sequence[int],
    degree: int | Sequence[int] = 1,
    *,
    boundary: str | Sequence[str | None] | None = None,
    grid: str | Sequence[str] = "on_cell",
    extrapolate: str | Sequence[str | None] | None = None,
    prefilter: bool = False,
    backend: str = "auto",
) -> jax.Array:
    """Spread values at scattered points over the pixels around them, and sum.

    It is the transpose of `sample` with the same options and a fill of 0, and has the
    same derivatives. But the defaults differ: they transpose `sample` with `degree=1`,
    `extrapolate="blend"` and `prefilter=False`. So no weight is negative, a point whose
    window is inside keeps its mass, and whatever falls outside is dropped, or wraps
    round a periodic boundary.

    Args:
        values: Of shape `(N, *points, C)`.
        coords: Of shape `(N, *points, D)`, as for `sample`. N may be 1 for any batch.
        shape: The D spatial sizes of the result.
        degree: From 0 to 5. A point spreads over `degree + 1` pixels along each axis.
        boundary: This and the remaining options are those of `sample`.

    Returns:
        An array of shape `(N, *shape, C)` and the values' dtype; float32 for integers.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax import interp
        >>> masses, places = jnp.array([[[4.0], [1.0]]]), jnp.array([[[0.25], [3.0]]])
        >>> interp.splat(masses, places, (4,)).ravel()
        Array([3., 1., 0., 1.], dtype=float32)
    """
    values = as_array("splat", "values", values)
    coords = as_array("splat", "coords", coords, real=True)
    shape = _checked_shape("splat", shape)
    if values.ndim < 2:
        raise ValueError(
            f"splat: values must have shape (N, *points, C), but got shape "
            f"{values.shape}. Add a batch axis and a channel axis."
        )
    expected = (*values.shape[:-1], len(shape))
    if coords.shape not in (expected, (1, *expected[1:])):
        raise ValueError(
            f"splat: for values of shape {values.shape}, which are (N, *points, C), "
            f"and the spatial shape {shape}, coords must have shape {expected}, but "
            f"has shape {coords.shape}. Channels and coordinates go last."
        )
    options = degree, boundary, grid, extrapolate, prefilter, backend
    pipeline = _plan("splat", (*shape, values.shape[-1]), *options, is_splat=True)
    return _transposed(
        pipeline, values.astype(result_dtype(values, coords)), coords, shape
    )


@functools.partial(jax.jit, static_argnums=(0, 3), inline=True)
def _transposed(
    pipeline: Pipeline, values: jax.Array, coords: jax.Array, shape: tuple[int, ...]
) -> jax.Array:
    # Constant values give a result that is divided among devices as the points are.
    values, coords = alike([values, coords], 1)
    zero = checked_fill("splat", 0.0, values.dtype)
    # Only the type of `images` counts. Made from the values, it is sharded like them.
    totals = values.sum(tuple(range(1, values.ndim - 1)))
    images = jnp.broadcast_to(
        jnp.expand_dims(totals, range(1, len(shape) + 1)),
        (len(values), *shape, values.shape[-1]),
    )

    def read(images: jax.Array) -> jax.Array:
        return pipeline.run(images, coords, zero, 1, values.dtype)

    return jax.linear_transpose(read, images)(values)[0]


def identity_grid(shape: Sequence[int]) -> jax.Array:
    """The coordinates at which `sample` reads each pixel of an image of `shape`.

    Add a displacement `(N, *shape, D)` to `identity_grid(shape)[None]` to warp a batch.

    Returns:
        A float32 array `(*shape, D)` that holds each pixel's own indices.

    Examples:
        >>> from chainrax import interp
        >>> interp.identity_grid((2, 3))[1].tolist()
        [[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]]
    """
    shape = _checked_shape("identity_grid", shape)
    return jnp.stack(list(jnp.indices(shape, jnp.float32)), axis=-1)


def _checked_shape(where: str, shape: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(shape) if np.iterable(shape) else (shape,)
    if not sizes:
        raise ValueError(f"{where}: shape needs at least one spatial size, but is ().")
    return tuple(positive_int(where, "each size in shape", n) for n in sizes)


def _plan(
    where: str,
    image_shape: tuple[int, ...],
    degree: int | Sequence[int],
    boundary: str | Sequence[str | None] | None,
    grid: str | Sequence[str],
    extrapolate: str | Sequence[str | None] | None,
    prefilter: bool,
    backend: str,
    is_splat: bool = False,
) -> Pipeline:
    """Check the options, and plan the sampling of one image `(*spatial, C)`."""
    *sizes, channels = image_shape
    options = {"degree": degree, "boundary": boundary, "grid": grid}
    by_axis = [per_axis(where, name, x, len(sizes)) for name, x in options.items()]
    modes = per_axis(where, "extrapolate", extrapolate, len(sizes))
    splines = [make_spline(where, *choices) for choices in zip(*by_axis, strict=True)]
    settle = functools.partial(settled, usual="blend" if is_splat else "fill")
    pairs = map(settle, splines, checked_extrapolations(where, modes))
    decided, modes = zip(*pairs, strict=True)
    if is_splat and not prefilter:  # Its fill is 0.
        modes = tuple("zeros" if mode == "blend" else mode for mode in modes)
    return make_pipeline(
        where,
        decided,
        sizes,
        modes,
        filtered=bool(prefilter),
        backend=backend,
        channels=channels,
        has_slack=True,
    )
