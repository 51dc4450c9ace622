"""The points at which rules tend to have special cases."""

from collections.abc import Iterator, Sequence

import numpy as np

from chainrax.check._problem import FloatLeaf
from chainrax.check._vectors import Vectors


def special_points(
    leaves: Sequence[FloatLeaf], rng: np.random.Generator
) -> Iterator[tuple[str, Vectors]]:
    """Each point that differs from the given one, after words that say how."""
    point = [leaf.values for leaf in leaves]
    for leaf in leaves:
        for words, array in _special_values(leaf, rng):
            if not np.array_equal(array.ravel(), leaf.values):
                yield (
                    words,
                    [*point[: leaf.number], array.ravel(), *point[leaf.number + 1 :]],
                )
    # Rules such as that of xlogy treat two zeros unlike either alone.
    if sum(vector.any() for vector in point) > 1:
        yield "all leaves = 0", list(map(np.zeros_like, point))


def _special_values(
    leaf: FloatLeaf, rng: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    given, path, shape = leaf.values.reshape(leaf.shape), leaf.path, leaf.shape
    for value in (0, 1, -1):
        yield f"{path} = {value}", np.full_like(given, value)
    if given.size < 2:
        return
    index = [int(rng.integers(size)) for size in shape]
    if is_square := len(shape) > 1 and shape[-1] == shape[-2] > 1:
        index[-1] = index[-2]  # On the diagonal, a symmetric matrix stays so.
    for value in (0, 1, -1):
        array = given.copy()
        array[tuple(index)] = value
        yield f"{path} at {index} = {value}", array
    if is_square:
        yield f"{path} = the identity", np.zeros_like(given) + np.eye(shape[-1])
        # Elimination meets a zero pivot at once in one, and only later in the other.
        array = given.copy()
        array[..., 0, :] = array[..., 0] = 0
        yield f"{path} singular (row and column 0 zero)", array
        repeated = [0, 0, *range(2, shape[-1])]
        array = given[..., repeated, :][..., repeated]
        yield f"{path} singular (row and column 0 repeated)", array
