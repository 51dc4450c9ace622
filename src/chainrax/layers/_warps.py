"""The families of maps that a spatial transformer chooses from.

Each turns parameters `(N, size)` into a grid `(N, *out, D)` in PyTorch's convention.
Zeros give the identity.
"""

import dataclasses
import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from chainrax import interp
from chainrax._support.validation import sizes_per_axis
from chainrax.layers._base.fields import lattice_places, pixel_centres, thin_plate_field

_EXACT = lax.Precision.HIGHEST


class Warp(Protocol):
    """What `SpatialTransformer` asks of its `transform`."""

    def size(self, rank: int, /) -> int: ...

    def __call__(self, parameters: jax.Array, shape: Any, /) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class Affine:
    """A row-major D x (D + 1) matrix from output to input, minus the identity.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.layers import Affine
        >>> shift_x = jnp.array([[0, 0, 0.25, 0, 0, 0]])
        >>> Affine()(shift_x, (1, 2))[0, 0].tolist()
        [[-0.25, 0.0], [0.75, 0.0]]
    """

    def size(self, rank: int = 2) -> int:
        """How many outputs the localizer needs for `rank` spatial axes."""
        return rank * (rank + 1)

    def __call__(self, parameters: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        rank = len(shape)
        identity = np.eye(rank, rank + 1, dtype=parameters.dtype)[None]
        return interp.affine_grid(
            parameters.reshape(-1, rank, rank + 1) + identity, shape
        )


@dataclasses.dataclass(frozen=True)
class Projective:
    """The parameters of `Affine`, and then D for the homography's last row.

    Examples:
        >>> from chainrax.layers import Projective
        >>> Projective().size(), Projective().size(3)
        (8, 15)
    """

    def size(self, rank: int = 2) -> int:
        """How many outputs the localizer needs for `rank` spatial axes."""
        return rank * (rank + 2)

    def __call__(self, parameters: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        affine, tilt = jnp.split(parameters, [Affine().size(len(shape))], axis=1)
        centres = pixel_centres(shape).astype(parameters.dtype)
        depth = 1 + jnp.tensordot(tilt, centres, (1, -1), precision=_EXACT)[..., None]
        # A point on the horizon goes far outside, without an infinite gradient.
        return Affine()(affine, shape) / jnp.where(jnp.abs(depth) < 1e-6, 1e-6, depth)


@dataclasses.dataclass(frozen=True)
class _Lattice:
    points: int | tuple[int, ...] = 4

    def __post_init__(self) -> None:
        if isinstance(self.points, list):
            object.__setattr__(self, "points", tuple(self.points))

    def _counts(self, rank: int) -> tuple[int, ...]:
        counts = sizes_per_axis(type(self).__name__, "points", self.points, rank)
        if min(counts) < 2:
            raise ValueError(
                f"{type(self).__name__} needs at least 2 control points along each "
                f"axis, but has {self.points}."
            )
        return counts

    def size(self, rank: int = 2) -> int:
        """How many outputs the localizer needs for `rank` spatial axes."""
        return rank * math.prod(self._counts(rank))


class ThinPlateSpline(_Lattice):
    """The smoothest map that moves a lattice of control points by given amounts.

    The lattice has `points` along each axis, from -1 to 1. The parameters are their
    displacements, as `(*points, D)` flattened. Every control point acts on every pixel,
    so for a fine lattice `FreeForm` is quicker, and has less rounding error.

    Examples:
        >>> from chainrax.layers import ThinPlateSpline
        >>> ThinPlateSpline(points=(3, 4)).size()
        24
    """

    def __call__(self, parameters: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        counts = self._counts(len(shape))
        moves = parameters.reshape(-1, math.prod(counts), len(shape))
        field = thin_plate_field(moves, counts, tuple(shape))
        return field + pixel_centres(shape).astype(field.dtype)[None]


class FreeForm(_Lattice):
    """A cubic B-spline displacement, in which each control point acts only nearby.

    The lattice and the parameters are those of `ThinPlateSpline`, but the parameters
    are the spline's coefficients.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.layers import FreeForm
        >>> warp = FreeForm(points=5)
        >>> warp(jnp.zeros((1, warp.size())), (8, 6)).shape
        (1, 8, 6, 2)
    """

    def __call__(self, parameters: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        counts = self._counts(len(shape))
        field = parameters.reshape(-1, *counts, len(shape))
        for dim, (count, n) in enumerate(zip(counts, shape, strict=True), start=1):
            places = lattice_places(count, n)
            one_hot = jnp.eye(count, dtype=field.dtype)[None]
            basis = interp.sample(one_hot, places, 3, grid="on_grid", prefilter=False)
            field = jnp.tensordot(field, basis[0], (dim, 1), precision=_EXACT)
            field = jnp.moveaxis(field, -1, dim)
        return field + pixel_centres(shape).astype(field.dtype)[None]
