"""Telling leaves apart, and setting aside those that JAX must not see."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

_ARRAYS = (jax.Array, np.ndarray, np.generic)


def is_array(value: Any) -> bool:
    """Whether `value` is an array, a tracer or the description of an array."""
    return isinstance(value, (*_ARRAYS, jax.ShapeDtypeStruct))


def is_inexact(typed: Any) -> bool:
    """Whether an array, or an abstract value, has a float or complex dtype."""
    dtype = getattr(typed, "dtype", None)
    return dtype is not None and bool(jax.dtypes.issubdtype(dtype, jnp.inexact))


def is_differentiable(leaf: Any) -> bool:
    """Whether a leaf has a tangent: a float or complex array, or such a number."""
    if isinstance(leaf, _ARRAYS):
        return is_inexact(leaf)
    return isinstance(leaf, float | complex)


def is_numeric(leaf: Any) -> bool:
    """Whether JAX can make an array of `leaf`."""
    return isinstance(leaf, (*_ARRAYS, int, float, complex))


def is_tracer(leaf: Any) -> bool:
    """Whether `leaf` belongs to a running transform."""
    return isinstance(leaf, jax.core.Tracer)


def zeros_like(leaf: Any) -> jax.Array:
    """A dense zero tangent, sharded like `leaf`."""
    return ad.zeros_like_aval(jax.typeof(leaf))


def total(terms: Iterable[jax.Array]) -> jax.Array:
    """Like `sum`, without the leading zero that would show in the jaxpr."""
    return functools.reduce(operator.add, terms)


def replaced(
    values: Sequence[Any], places: Iterable[int], new: Iterable[Any]
) -> list[Any]:
    """A copy of `values` with `new` ones at some places."""
    result = list(values)
    for place, value in zip(places, new, strict=True):
        result[place] = value
    return result


class Skeleton:
    """A pytree with some leaves taken out. It keeps no reference to them."""

    def __init__(self, leaves: list[Any], treedef: Any, holes: list[int]) -> None:
        self.leaves, self.treedef, self.holes = leaves, treedef, holes

    def fill(self, values: Sequence[Any], *, rest: Any = None) -> Any:
        """The tree with `values` in its holes, and `rest`, if given, elsewhere."""
        leaves = self.leaves if rest is None else [rest] * len(self.leaves)
        return self.treedef.unflatten(replaced(leaves, self.holes, values))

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
