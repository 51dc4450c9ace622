"""Flat NumPy vectors in double precision, on which a check does its arithmetic."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from chainrax._support.jax_internals.jaxprs import Aval
from chainrax._support.leaves import is_inexact
from chainrax.check._blocks import LARGE, by_blocks, converted
from chainrax.check._numeric import tolerances as tol

Arrays: TypeAlias = Sequence[jax.Array | np.ndarray]
Vectors: TypeAlias = list[np.ndarray]


def widest(dtype: DTypeLike) -> np.dtype:
    """The double-precision type of the same kind."""
    return np.dtype(np.complex128 if np.dtype(dtype).kind == "c" else np.float64)


def single(dtype: DTypeLike) -> np.dtype:
    """The single-precision type of the same kind."""
    return np.dtype(np.complex64 if np.dtype(dtype).kind == "c" else np.float32)


def wide_dtype(aval: Aval) -> np.dtype:
    """The double-precision type for a float, and for anything else its own."""
    return widest(aval.dtype) if is_inexact(aval) else aval.dtype


def storage(dtype: DTypeLike, size: int) -> np.dtype:
    """The type in which numbers for an array are kept: doubles, unless it is large."""
    is_narrow = size >= LARGE and epsilon(dtype) >= tol.SINGLE
    return single(dtype) if is_narrow else widest(dtype)


def epsilon(dtype: DTypeLike) -> float:
    """The spacing of a float type at 1."""
    return float(jnp.finfo(dtype).eps)


def on_host(array: ArrayLike) -> np.ndarray:
    """The array as a NumPy vector of its own dtype."""
    # Waiting raises if memory has run out. Reading such an array would abort Python.
    ready = array.block_until_ready() if isinstance(array, jax.Array) else array
    return np.asarray(ready).ravel()


def to_vector(array: ArrayLike) -> np.ndarray:
    return converted(vector := on_host(array), widest(vector.dtype))


class Stored(NamedTuple):
    """A vector as `scale * values`, so that its range fits into single precision."""

    values: np.ndarray
    scale: float

    def part(self, elements: slice) -> np.ndarray:
        return self.scale * to_vector(self.values[elements])

    def whole(self) -> np.ndarray:
        dtype = widest(self.values.dtype)
        return by_blocks(lambda x: self.scale * to_vector(x), dtype, self.values)


def is_round(values: np.ndarray, eps: float) -> np.ndarray:
    """Which numbers need at most half the digits of a precision, as 1 and 0.75 do."""
    digits = np.frexp(np.abs(values))[0] * 2.0 ** (np.log2(1 / eps) // 2 + 1)
    return ~(np.abs(digits - np.rint(digits)) > 0)


def reproduces(wide: ArrayLike, narrow: ArrayLike, eps: float) -> bool:
    """Whether results in double precision are those of precision `eps`, refined."""
    wide, narrow = to_vector(wide), to_vector(narrow)
    size = np.nan_to_num(np.abs(narrow), posinf=0).max(initial=0)
    atol = tol.WIDENED_ROUNDINGS * eps * size
    return np.allclose(wide, narrow, rtol=eps**0.5, atol=atol, equal_nan=True)


def index_of(element: int | np.integer, shape: Sequence[int]) -> tuple[int, ...]:
    """Where an element of the vector lies in the array."""
    return tuple(map(int, np.unravel_index(element, shape)))


def joined(vectors: Vectors) -> np.ndarray:
    return vectors[0] if len(vectors) == 1 else np.concatenate(vectors)


def divided(vector: np.ndarray, models: Arrays) -> Vectors:
    """Undo `joined`, for arrays with the sizes and kinds of `models`."""
    parts = np.split(vector, np.cumsum([model.size for model in models])[:-1])
    return [
        part.astype(complex, copy=False) if model.dtype.kind == "c" else part.real
        for part, model in zip(parts, models, strict=True)
    ]


def draw(rng: np.random.Generator, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Random numbers of both signs, none so near 0 or 1 that it hides a fault."""

    def part(size: int) -> np.ndarray:
        sizes = rng.uniform(0.4, 1.4, size)
        return rng.choice([-1, 1], size) * np.where(sizes > 0.9, sizes + 0.2, sizes)

    def block(x: np.ndarray) -> np.ndarray:
        return part(x.size) + 1j * part(x.size) if dtype.kind == "c" else part(x.size)

    return by_blocks(block, dtype, np.broadcast_to(0, math.prod(shape))).reshape(shape)


def draw_like(rng: np.random.Generator, models: Arrays) -> Vectors:
    """A random vector for each of `models`, exact in its dtype."""
    size = sum(model.size for model in models)
    return [
        converted(draw(rng, [x.size], x.dtype), storage(x.dtype, size)) for x in models
    ]
