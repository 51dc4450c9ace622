"""`grid_sample` and `affine_grid`, with PyTorch's results."""

import dataclasses
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from chainrax._support.validation import check_batches, choice
from chainrax.interp._arguments import (
    as_array,
    checked_fill,
    result_dtype,
    working_dtype,
)
from chainrax.interp._core.basis import Basis, Ends
from chainrax.interp._core.pipeline import Pipeline, make_plan
from chainrax.interp._core.plan import Axis, NotFinite, Tie
from chainrax.interp._digits import checked_samples

_BASES: dict[str, Basis] = {"nearest": 0, "bilinear": 1, "bicubic": "keys"}
_FEW_CHANNELS = 4  # as many as RGBA


def _not_finite(basis: Basis, padding: str, rank: int) -> NotFinite:
    """What PyTorch does on a CPU with a coordinate that is NaN or infinite."""
    if basis == "keys" or (basis, padding, rank) == (1, "zeros", 2):
        return "nan"
    if padding == "zeros":
        return "fill"
    return "lower" if rank == 2 else "upper"


def _axis(
    size: int, basis: Basis, padding: str, align_corners: bool, rank: int
) -> Axis:
    reach = 2 if basis == "keys" else 1
    ends: Ends
    if padding == "reflection":
        half = 0 if align_corners else 0.5
        ends, mode = "mirror" if align_corners else "symmetric", "reflect"
        domain = (-half, size - 1 + half)
        anchors = (-1 if half and basis else 0, size - 1)
    elif padding == "border" and basis != "keys":
        ends, mode = "edge", "flat"
        domain = anchors = (0, size - 1)
    else:
        ends, mode = ("zero", "fill") if padding == "zeros" else ("edge", "flat")
        domain = anchors = (-reach, size - 1 + reach)
    tie: Tie = "even" if basis == 0 else "right"
    if basis == 1 and padding != "zeros":
        tie = "level_ends"
        # A point on the last sample reads no other, not even with a weight of zero.
        ends = "zero" if domain[1] == size - 1 else ends
    affine = (1, (size - 1) / 2, 0) if align_corners else (1, size / 2, -0.5)
    not_finite = _not_finite(basis, padding, rank)
    return Axis(size, basis, ends, domain, anchors, mode, affine, tie, not_finite)


def grid_sample(
    input: ArrayLike,
    grid: ArrayLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = False,
    *,
    channels_first: bool | None = None,
    backend: str = "auto",
) -> jax.Array:
    """`torch.nn.functional.grid_sample`, by default with channels last.

    Args:
        input: Of shape `(N, H, W, C)` or `(N, D, H, W, C)`.
        grid: Of shape `(N, *out, 2)` or `(N, *out, 3)`: x, y and z, from -1 to 1.
            With N = 1, it serves every image.
        mode: "nearest", "bilinear", or "bicubic", which is Keys' cubic convolution.
        padding_mode: "zeros", "border" or "reflection".
        align_corners: Whether -1 and 1 are the outer pixels' centres, not their edges.
        channels_first: If true, the input and the result are `(N, C, *spatial)`, as in
            PyTorch. None is as False, but refuses shapes that may be PyTorch's.
        backend: As for `sample`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.interp import grid_sample
        >>> image = jnp.array([[0.0, 1.0], [2.0, 3.0]]).reshape(1, 2, 2, 1)
        >>> grid_sample(image, jnp.array([[[[0.0, -0.5]]]])).ravel()
        Array([0.5], dtype=float32)
    """
    where = "grid_sample"
    images = as_array(where, "input", input)
    grid = as_array(where, "grid", grid, real=True)
    check_batches(where, "grid", images, grid, channels_first=bool(channels_first))
    dtype = result_dtype(images, grid)
    images = checked_samples(where, input, images, dtype, mode == "nearest")
    if channels_first:
        images = jnp.moveaxis(images, 1, -1)
    elif channels_first is None:
        _refuse_open_layout(where, "input has shape", images.shape, grid.shape[1:-1])
    basis = _BASES[choice(where, "mode", mode, list(_BASES))]
    choice(where, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    axes = [
        _axis(n, basis, padding_mode, bool(align_corners), images.ndim - 2)
        for n in images.shape[1:-1]
    ]
    plan = make_plan(where, axes, backend, images.shape[-1])
    pipeline = Pipeline(dataclasses.replace(plan, reverse=True), None, ())
    values = pipeline.run(images, grid, checked_fill(where, 0.0, dtype), 1, dtype)
    return jnp.moveaxis(values, -1, 1) if channels_first else values


def _refuse_open_layout(
    where: str, subject: str, shape: tuple[int, ...], out: tuple[int, ...] = ()
) -> None:
    """Refuse a `shape` that may be `(N, C, *spatial)`.

    The channels are plainly last if there are too few for an image's width, or if the
    image is square, or has the shape of a grid's `out`, in that layout alone.
    """
    if len(shape) < 4 or not all(hasattr(n, "__index__") for n in shape[1:]):
        return
    if_last, if_first = shape[1:-1], shape[2:]
    if if_last != if_first and out in (if_last, if_first):
        is_plain = out == if_last
    else:
        has_few = shape[-1] < _FEW_CHANNELS or shape[-1] == _FEW_CHANNELS < shape[1]
        is_square = shape[-1] != max(if_last) == min(if_last) >= _FEW_CHANNELS
        is_plain = has_few or is_square
    if not is_plain:
        raise ValueError(
            f"{where}: {subject} {shape}, which may be PyTorch's (N, C, *spatial) or "
            "(N, *spatial, C). Pass channels_first=True for the first, or "
            "channels_first=False for the second."
        )


def affine_grid(
    theta: ArrayLike,
    size: Sequence[int],
    align_corners: bool | None = False,
    *,
    channels_first: bool | None = None,
) -> jax.Array:
    """`torch.nn.functional.affine_grid`: the grid of an affine map, for `grid_sample`.

    Args:
        theta: Of shape `(N, 2, 3)` or `(N, 3, 4)`: the map from output to input.
        size: The output's shape with channels last, `(N, *spatial, C)`, or `spatial`.
        align_corners: As for `grid_sample`.
        channels_first: If true, `size` is `(N, C, *spatial)`, as in PyTorch. None is
            as False, but refuses a `size` that may be PyTorch's.

    Returns:
        An array of shape `(N, *spatial, D)`, in at least single precision.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.interp import affine_grid
        >>> affine_grid(jnp.eye(2, 3)[None], (1, 2))[0, 0].tolist()
        [[-0.5, 0.0], [0.5, 0.0]]
    """
    theta = as_array("affine_grid", "theta", theta, real=True)
    if theta.ndim != 3 or theta.shape[2] != theta.shape[1] + 1:
        raise ValueError(
            "affine_grid: theta must have shape (N, 2, 3) or (N, 3, 4), but has shape "
            f"{theta.shape}."
        )
    count, rank, _ = theta.shape
    size = tuple(size) if isinstance(size, Iterable) else (size,)
    has_batch = len(size) == rank + 2 and size[0] == count
    spatial = (size[2:] if channels_first else size[1:-1]) if has_batch else size
    if len(spatial) != rank or not all(
        hasattr(n, "__index__") and n > 0 for n in spatial
    ):
        layout = "C, *spatial" if channels_first else "*spatial, C"
        raise ValueError(
            f"affine_grid: for theta of shape {theta.shape}, size must be ({count}, "
            f"{layout}) or just the {rank} spatial sizes, but is {size}."
        )
    if has_batch and channels_first is None and size[1:-1] != size[2:]:
        _refuse_open_layout("affine_grid", "size is", size)
    theta = theta.astype(working_dtype(result_dtype(theta)))

    def centres(dim: int) -> np.ndarray:
        """The identity along one axis, broadcasting against `(N, *spatial)`."""
        n = spatial[dim]
        span = max(n - 1, 1) if align_corners else n
        shape = [n if k == dim + 1 else 1 for k in range(rank + 1)]
        return ((2 * np.arange(n) + 1 - n) / span).astype(theta.dtype).reshape(shape)

    # Sums and not a matrix product, which a GPU would round to TF32. A row's x and y
    # stay merged in one axis, since XLA is slow to sum across a short last axis.
    def rows(column: int) -> jax.Array:
        tiled = jnp.tile(theta[:, :, column], (1, spatial[-1]))
        return jnp.expand_dims(tiled, range(1, rank))

    grid = rows(rank) + rows(0) * centres(rank - 1).repeat(rank, axis=-1)
    for dim in reversed(range(rank - 1)):
        grid = grid + rows(rank - 1 - dim) * centres(dim)
    return grid.reshape(count, *spatial, rank)
