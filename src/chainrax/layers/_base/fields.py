"""The grids that warps are made of, with x first and from -1 to 1."""

import functools
import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from chainrax import interp

_EXACT = lax.Precision.HIGHEST
# In pairs of a pixel and a control point: how many are worked on at a time, and up to
# how many the whole basis is kept.
_BLOCK = 2**16
_MAX_BASIS = 2**21


def pixel_centres(shape: tuple[int, ...]) -> np.ndarray:
    """The identity grid."""
    axes = [(2 * np.arange(n) + 1) / n - 1 for n in shape]
    return np.stack(np.meshgrid(*axes, indexing="ij")[::-1], axis=-1)


def lattice_places(count: int, size: int) -> np.ndarray:
    """Where `size` pixels lie among `count` control points, as `(1, size, 1)`."""
    return (pixel_centres((size,))[None] + 1) / 2 * (count - 1)


def thin_plate_field(
    moves: jax.Array, counts: tuple[int, ...], shape: tuple[int, ...]
) -> jax.Array:
    """From the moves `(N, K, D)` of a lattice's points, those of every pixel."""
    if len(shape) == 1:
        # Along a line it is the natural cubic spline.
        places = np.repeat(lattice_places(counts[0], shape[0]), len(moves), axis=0)
        field = interp.sample(moves, places, 3, boundary="line", grid="on_grid")
        field = field.astype(moves.dtype)
    elif math.prod(counts) * math.prod(shape) > _MAX_BASIS:
        field = _field_by_blocks(moves, counts, shape)
    else:
        basis = _basis(counts, shape, moves.dtype)
        field = jnp.einsum("pk,nkd->npd", basis, moves, precision=_EXACT)
    return field.reshape(len(moves), *shape, len(shape))


@functools.lru_cache(maxsize=8)
def _basis(counts: tuple[int, ...], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """How much each control point moves each pixel, worked out in double precision."""
    controls, weights = _lattice(counts)
    blocks = [
        (_features(np, points, controls) @ weights).astype(dtype)
        for points in _pixel_blocks(counts, shape)
    ]
    return np.concatenate(blocks)[: math.prod(shape)]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _field_by_blocks(
    moves: jax.Array, counts: tuple[int, ...], shape: tuple[int, ...]
) -> jax.Array:
    """Without a stored basis: each pass works out the distances again."""
    dtype = jnp.float32 if moves.dtype.itemsize < 4 else moves.dtype
    controls, weights = (array.astype(dtype) for array in _lattice(counts))
    factors = jnp.einsum("fk,nkd->nfd", weights, moves.astype(dtype), precision=_EXACT)

    @jax.checkpoint
    def block(points: jax.Array) -> jax.Array:
        features = _features(jnp, points, controls)
        return jnp.einsum("pf,nfd->pnd", features, factors, precision=_EXACT)

    field = lax.map(block, _pixel_blocks(counts, shape).astype(dtype))
    field = field.reshape(-1, *field.shape[2:])[: math.prod(shape)]
    return field.swapaxes(0, 1).astype(moves.dtype)


def _pixel_blocks(counts: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    """The pixels' centres as `(blocks, size, D)`, with the last block filled up."""
    centres = pixel_centres(shape).reshape(-1, len(shape))
    size = min(len(centres), math.ceil(_BLOCK / math.prod(counts)))
    return np.resize(centres, (math.ceil(len(centres) / size), size, len(shape)))


@functools.lru_cache(maxsize=8)
def _lattice(counts: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The control points, and the matrix from their moves to the features' factors."""
    axes = np.meshgrid(*(np.linspace(-1, 1, n) for n in counts), indexing="ij")
    controls = np.stack(axes[::-1], axis=-1).reshape(-1, len(counts))
    rows, count = _features(np, controls, controls), len(controls)
    balance = np.pad(rows[:, count:].T, [(0, 0), (0, len(counts) + 1)])
    return controls, np.linalg.inv(np.r_[rows, balance])[:, :count]


def _features(xp: ModuleType, points: Any, controls: np.ndarray) -> Any:
    """For each point: the radial function about each control point, 1, and itself."""
    rank = controls.shape[1]
    square = sum((points[:, [k]] - controls[None, :, k]) ** 2 for k in range(rank))
    if rank == 2:
        # Any unit of length gives the same spline. This one keeps the terms small.
        radial = square * xp.log(xp.maximum(square / 4, 1e-30))
    else:
        radial = xp.sqrt(square)
    return xp.concatenate([radial, xp.ones_like(points[:, :1]), points], axis=1)
