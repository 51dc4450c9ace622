"""Telling leaves apart, and setting aside those that JAX must not see."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from chainrax._support.jax_internals.traces import zeros_of

PyTree: TypeAlias = Any
"""Containers and models that JAX can flatten, or one bare leaf."""
Leaf: TypeAlias = Any
"""An array, a tracer, a number, or any other object that JAX cannot open."""
TreeDef: TypeAlias = Any
"""What `jax.tree.structure` returns. Its own class has no type stubs."""

_ARRAYS = (jax.Array, np.ndarray, np.generic)


def is_array(value: object) -> bool:
    """Whether `value` is an array, a tracer or the description of an array."""
    return isinstance(value, (*_ARRAYS, jax.ShapeDtypeStruct))


def is_inexact(typed: Any) -> bool:
    """Whether an array, or an abstract value, has a float or complex dtype."""
    dtype = getattr(typed, "dtype", None)
    return dtype is not None and bool(jax.dtypes.issubdtype(dtype, jnp.inexact))


def is_differentiable(leaf: Leaf) -> bool:
    """Whether a leaf has a tangent: a float or complex array, or such a number."""
    if isinstance(leaf, _ARRAYS):
        return is_inexact(leaf)
    return isinstance(leaf, float | complex)


def is_numeric(leaf: Leaf) -> bool:
    """Whether JAX can make an array of `leaf`."""
    return isinstance(leaf, (*_ARRAYS, int, float, complex))


def zeros_like(leaf: Leaf) -> jax.Array:
    """A dense zero tangent, sharded like `leaf`."""
    return zeros_of(jax.typeof(leaf))


def zero_cotangent(leaf: Leaf) -> jax.Array:
    """Like `zeros_like`, but `unreduced` for a leaf that is `reduced`."""
    return zeros_of(jax.typeof(leaf).to_ct_aval())


def norm(array: ArrayLike) -> float:
    """The Euclidean norm, free of the overflow of the array's own precision."""
    return float(np.linalg.norm(np.asarray(array).astype(np.complex128)))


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


@jax.tree_util.register_pytree_node_class
class Skeleton:
    """A pytree with some leaves taken out. It keeps no reference to them.

    It is itself a pytree of the JAX arrays left in it, so it can be the auxiliary
    output of `jax.vjp` whatever else it holds.
    """

    def __init__(self, leaves: list[Leaf], treedef: TreeDef, holes: list[int]) -> None:
        self.leaves, self.treedef, self.holes = leaves, treedef, holes

    def fill(self, values: Iterable[Leaf], *, rest: Leaf = None) -> PyTree:
        """The tree with `values` in its holes, and `rest`, if given, elsewhere."""
        leaves = self.leaves if rest is None else [rest] * len(self.leaves)
        return self.treedef.unflatten(replaced(leaves, self.holes, values))

    def pick(self, leaves: Sequence[Any]) -> list[Any]:
        """Of one value per leaf, those that belong to the holes."""
        return [leaves[hole] for hole in self.holes]

    def tree_flatten(self) -> tuple[list[jax.Array], Any]:
        arrays, others = split(self.leaves, lambda leaf: isinstance(leaf, jax.Array))
        return arrays, (others.fill, self.treedef, tuple(self.holes))

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Sequence[Leaf]) -> "Skeleton":
        fill, treedef, holes = static
        return cls(fill(arrays), treedef, list(holes))


def split(
    tree: PyTree, take: Callable[[Leaf], bool] | Sequence[bool]
) -> tuple[list[Leaf], Skeleton]:
    """The leaves that a predicate or a flag for each picks, and what remains."""
    leaves, treedef = jax.tree.flatten(tree)
    flags = map(take, leaves) if callable(take) else take
    holes = [index for index, flag in enumerate(flags) if flag]
    taken = [leaves[hole] for hole in holes]
    for hole in holes:
        leaves[hole] = None
    return taken, Skeleton(leaves, treedef, holes)


class FloatFunction:
    """A call `function(*args)` as JAX wants it: from float arrays to float arrays.

    Attributes:
        point: The leaves of `args` that vary: all floats, or those flagged `moving`.
        inputs: What remains of `args`.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        args: Sequence[PyTree],
        moving: Sequence[bool] | None = None,
    ) -> None:
        self.function = function
        take = is_differentiable if moving is None else moving
        self.point, self.inputs = split(tuple(args), take)

    def value(self, floats: Sequence[Leaf]) -> PyTree:
        """The function's own value at other floats."""
        return self.function(*self.inputs.fill(floats))

    def with_rest(self, floats: Sequence[Leaf]) -> tuple[list[Leaf], Skeleton]:
        """The floats of the value and what remains of it, for JAX's `has_aux`."""
        return split(self.value(floats), is_differentiable)

    def __call__(self, floats: Sequence[Leaf]) -> list[jax.Array]:
        return list(map(jnp.asarray, self.with_rest(floats)[0]))
