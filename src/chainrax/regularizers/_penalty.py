"""What every penalty shares: a sum over selected leaves, and its two rules."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from chainrax._support.leaves import total
from chainrax.rules import CustomRule, ZeroTangent


class Penalty(NamedTuple):
    """A sum over the leaves of a model that are `chosen`.

    Attributes:
        value: The penalty of one leaf.
        slope: Its gradient, in JAX's convention for complex numbers.
    """

    chosen: list[bool]
    value: Callable[[jax.Array], jax.Array]
    slope: Callable[[jax.Array], jax.Array]

    def total(self, model: Any) -> jax.Array:
        """The penalty of the model."""
        pairs = zip(jax.tree.leaves(model), self.chosen, strict=True)
        return _sum(self.value(_widened(leaf)) for leaf, flag in pairs if flag)


def _widened(leaf: Any) -> jax.Array:
    """A sum of squares would overflow half precision."""
    leaf = jnp.asarray(leaf)
    return leaf.astype(jnp.float32) if leaf.dtype.itemsize < 4 else leaf


def _sum(terms: Iterable[jax.Array]) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        return total(terms)


def define_rules(
    function: CustomRule[..., jax.Array],
    make: Callable[..., Penalty],
    example: Callable[[], Any],
) -> None:
    """Give `function(model, **options)` the rules of `make(model, **options)`."""

    def rrule(model: Any, **options: Any) -> Any:
        penalty = make(model, **options)
        leaves, treedef = jax.tree.flatten(model)

        def for_leaf(leaf: Any, dy: jax.Array) -> jax.Array:
            slope = penalty.slope(_widened(leaf))
            return (dy.astype(slope.dtype) * slope).astype(jax.typeof(leaf).dtype)

        def pullback(dy: jax.Array) -> tuple[Any]:
            pairs = zip(leaves, penalty.chosen, strict=True)
            parts = [
                for_leaf(leaf, dy) if flag else ZeroTangent() for leaf, flag in pairs
            ]
            return (jax.tree.unflatten(treedef, parts),)

        return function(model, **options), pullback

    def frule(primals: Any, tangents: Any, **options: Any) -> Any:
        penalty, y = make(*primals, **options), function(*primals, **options)
        treedef: Any = jax.tree.structure(primals)
        rows = zip(
            jax.tree.leaves(primals),
            treedef.flatten_up_to(tangents),
            penalty.chosen,
            strict=True,
        )
        terms = [
            jnp.sum(penalty.slope(_widened(leaf)) * _widened(tangent)).real
            for leaf, tangent, flag in rows
            if flag and not isinstance(tangent, ZeroTangent)
        ]
        return y, _sum(terms).astype(y.dtype) if terms else ZeroTangent()

    function.def_rrule(rrule)
    function.def_frule(frule, markers=True)
    function.def_example(example)


def squared(x: jax.Array) -> jax.Array:
    """The square of the modulus."""
    return (x * x.conj()).real


def safe_root(square: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The root and its reciprocal, both 0 at 0, and with finite derivatives there."""
    is_zero = square == 0
    root = jnp.sqrt(jnp.where(is_zero, 1, square))
    return jnp.where(is_zero, 0, root), jnp.where(is_zero, 0, 1 / root)


def direction(x: jax.Array) -> jax.Array:
    """The gradient of the modulus, and 0 at 0."""
    if not jnp.iscomplexobj(x):
        return jnp.sign(x)
    return x.conj() * safe_root(squared(x))[1].astype(x.dtype)
