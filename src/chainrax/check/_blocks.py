"""Arithmetic on vectors that may be large, without temporaries of their size.

A check holds about a dozen arrays as large as its input. A plain NumPy expression on
doubles would add several more.
"""

import ctypes
import gc
import mmap
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax.typing import DTypeLike

BLOCK = 2**14
LARGE = 2**18
"""From this many elements on, a check stores less, and in single precision."""
_LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None


def blocks(size: int) -> Iterator[slice]:
    return (slice(start, start + BLOCK) for start in range(0, size, BLOCK))


def by_blocks(
    function: Callable[..., np.ndarray], dtype: DTypeLike, *vectors: np.ndarray
) -> np.ndarray:
    """An elementwise function of the vectors."""
    size, dtype = vectors[0].size, np.dtype(dtype)
    if size <= BLOCK:
        return function(*vectors).astype(dtype, copy=False)
    result = np.empty(size, dtype) if size < LARGE else _own_pages(size, dtype)
    for part in blocks(size):
        result[part] = function(*(vector[part] for vector in vectors))
    return result


def _own_pages(size: int, dtype: np.dtype) -> np.ndarray:
    """An array that is aligned, so JAX need not copy it, and is freed at once."""
    gc.collect(0)  # JAX lets go of the inputs of a call only at a collection.
    # glibc keeps what XLA has freed, apart for each thread: about ten arrays in all.
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
    try:
        pages = mmap.mmap(-1, size * dtype.itemsize, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"Unable to allocate {size} numbers: {error}") from None
    return np.frombuffer(pages, dtype)


def moved_out(array: Any) -> Any:
    """A copy of a large result of XLA, whose threads keep the most they ever held."""
    if array.size < LARGE:
        return array
    vector = np.asarray(array).ravel()
    return by_blocks(np.asarray, array.dtype, vector).reshape(array.shape)


def converted(vector: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """The vector in another dtype, or else itself."""
    return vector if vector.dtype == dtype else by_blocks(np.asarray, dtype, vector)


def finite(vector: np.ndarray) -> np.ndarray:
    """Which elements are finite. It takes no memory if all are."""
    mask = np.isfinite(vector)
    return np.broadcast_to(True, mask.shape) if mask.all() else mask


def products(rows: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """The real part of each row's product with `vector`, in double precision."""
    sums = np.zeros(len(rows))
    for part in blocks(vector.size):
        # BLAS would wake its threads for each block, which takes longer than the sum.
        sums += np.einsum("ij,j", rows[:, part], vector[part] * np.float64(1)).real
    return sums


def weighted_norms(rows: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """For each row, the size of the terms of its product with `vector`."""
    norms = np.zeros(len(rows))
    for part in blocks(vector.size):
        terms = np.abs(rows[:, part] * (vector[part] * np.float64(1)))
        scale = terms.max() or 1.0  # Squares could overflow or vanish.
        norms = np.hypot(norms, scale * np.linalg.norm(terms / scale, axis=1))
    return norms


def length(vector: np.ndarray) -> float:
    """The Euclidean norm."""
    return float(weighted_norms(np.broadcast_to(1.0, (1, vector.size)), vector)[0])


def largest(vector: np.ndarray) -> float:
    """The largest finite magnitude, or zero."""
    parts = (np.abs(vector[part]) for part in blocks(vector.size))
    return max((float(x[np.isfinite(x)].max(initial=0)) for x in parts), default=0.0)


def typical(vector: np.ndarray) -> float:
    """The median magnitude of the finite elements other than zero, or 1."""
    is_counted = np.isfinite(vector) & (vector != 0)
    stride = 1 + np.count_nonzero(is_counted) // LARGE
    parts = [vector[x][is_counted[x]][::stride].copy() for x in blocks(vector.size)]
    if not is_counted.any():
        return 1.0
    return float(np.median(np.abs(np.concatenate(parts)).astype(float)))
