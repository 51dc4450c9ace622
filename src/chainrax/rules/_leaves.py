"""Telling leaves apart, and setting aside those that JAX must not see."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

ARRAYS = (jax.Array, np.ndarray, np.generic)


def is_differentiable(leaf: Any) -> bool:
    """Whether a leaf has a tangent: a float or complex array, or such a number.

    Examples:
        >>> import chainrax as cr
        >>> [cr.is_differentiable(leaf) for leaf in (1.0, 1, "tanh")]
        [True, False, False]
    """
    if isinstance(leaf, ARRAYS):
        return bool(jax.dtypes.issubdtype(leaf.dtype, jnp.inexact))
    return isinstance(leaf, float | complex)


def is_numeric(leaf: Any) -> bool:
    """Whether JAX can make an array of `leaf`."""
    return isinstance(leaf, (*ARRAYS, int, float, complex))


def is_tracer(leaf: Any) -> bool:
    """Whether `leaf` belongs to a running transform."""
    return isinstance(leaf, jax.core.Tracer)


def zeros_like(leaf: Any) -> jax.Array:
    """A dense zero tangent, sharded like `leaf`."""
    return ad.zeros_like_aval(jax.typeof(leaf))


def describe(value: Any) -> str:
    """A value in a few words, for messages: `float32[3,4]`, `a list of 2`."""
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{value.dtype}[{','.join(map(str, value.shape))}]"
    if type(value) in (tuple, list):
        return f"a {type(value).__name__} of {len(value)}"
    if value is None or isinstance(value, int | float | complex | str):
        return repr(value)
    return f"a {type(value).__name__}"


class Skeleton:
    """A pytree with some leaves taken out. It keeps no reference to them."""

    def __init__(self, leaves: list[Any], treedef: Any, holes: list[int]) -> None:
        self.leaves, self.treedef, self.holes = leaves, treedef, holes

    def fill(self, values: Sequence[Any], *, rest: Any = None) -> Any:
        """The tree with `values` in its holes, and `rest`, if given, elsewhere."""
        leaves = list(self.leaves) if rest is None else [rest] * len(self.leaves)
        for hole, value in zip(self.holes, values, strict=True):
            leaves[hole] = value
        return self.treedef.unflatten(leaves)

    def pick(self, leaves: Sequence[Any]) -> list[Any]:
        """Of one value per leaf, those that belong to the holes."""
        return [leaves[hole] for hole in self.holes]


def split(tree: Any, take: Callable[[Any], bool]) -> tuple[list[Any], Skeleton]:
    """The leaves that `take` accepts, and what remains of the tree."""
    leaves, treedef = jax.tree.flatten(tree)
    holes = [index for index, leaf in enumerate(leaves) if take(leaf)]
    taken = [leaves[hole] for hole in holes]
    for hole in holes:
        leaves[hole] = None
    return taken, Skeleton(leaves, treedef, holes)
