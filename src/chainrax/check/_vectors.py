"""Flat NumPy vectors in double precision, on which a check does its arithmetic."""

from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from chainrax._support.jax_internals.jaxprs import Aval
from chainrax._support.leaves import is_inexact
from chainrax.check._numeric import tolerances as tol

Arrays: TypeAlias = Sequence[jax.Array | np.ndarray]
Vectors: TypeAlias = list[np.ndarray]


def widest(dtype: DTypeLike) -> np.dtype:
    """The double-precision type of the same kind."""
    return np.dtype(np.complex128 if np.dtype(dtype).kind == "c" else np.float64)


def wide_dtype(aval: Aval) -> np.dtype:
    """The double-precision type for a float, and for anything else its own."""
    return widest(aval.dtype) if is_inexact(aval) else aval.dtype


def epsilon(dtype: DTypeLike) -> float:
    """The spacing of a float type at 1."""
    return float(jnp.finfo(dtype).eps)


def to_vector(array: ArrayLike) -> np.ndarray:
    array = np.asarray(array)
    return array.astype(widest(array.dtype), copy=False).ravel()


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
        part.astype(complex) if model.dtype.kind == "c" else part.real
        for part, model in zip(parts, models, strict=True)
    ]


def draw(rng: np.random.Generator, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Random numbers of both signs, none so near 0 or 1 that it hides a fault."""

    def part() -> np.ndarray:
        sizes = rng.uniform(0.4, 1.4, shape)
        return rng.choice([-1, 1], shape) * np.where(sizes > 0.9, sizes + 0.2, sizes)

    values = part() + 1j * part() if dtype.kind == "c" else part()
    return np.asarray(values).astype(dtype)


def draw_like(rng: np.random.Generator, models: Arrays) -> Vectors:
    """A random vector for each of `models`, exact in its dtype."""
    return [to_vector(draw(rng, model.shape, model.dtype)) for model in models]
