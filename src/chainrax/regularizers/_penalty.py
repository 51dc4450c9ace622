"""What every penalty shares: a sum over selected leaves, and its two rules."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, ParamSpec, cast

import jax
import jax.numpy as jnp

from chainrax._support.leaves import Leaf, PyTree, total
from chainrax.rules import CustomRule, ZeroTangent, custom_rule

P = ParamSpec("P")


class Penalty(NamedTuple):
    """A sum over the leaves of a model that are `chosen`.

    Attributes:
        value: The penalty of one leaf.
        slope: Its gradient, in JAX's convention for complex numbers.
    """

    model: PyTree
    chosen: list[bool]
    value: Callable[[jax.Array], jax.Array]
    slope: Callable[[jax.Array], jax.Array]

    def total(self) -> jax.Array:
        """The penalty of the model."""
        pairs = zip(jax.tree.leaves(self.model), self.chosen, strict=True)
        return _sum(self.value(_widened(leaf)) for leaf, flag in pairs if flag)


def _widened(leaf: Leaf) -> jax.Array:
    """A sum of squares would overflow half precision."""
    leaf = jnp.asarray(leaf)
    return leaf.astype(jnp.float32) if leaf.dtype.itemsize < 4 else leaf


def _sum(terms: Iterable[jax.Array]) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        return total(terms)


def penalty_rule(
    make: Callable[P, Penalty],
) -> CustomRule[P, jax.Array]:
    """Turn `make(model, **options)` into the function that sums it, with both rules."""

    @functools.wraps(make)
    def primal(*args: P.args, **kwargs: P.kwargs) -> jax.Array:
        return make(*args, **kwargs).total()

    signature = inspect.signature(make).replace(return_annotation=jax.Array)
    vars(primal)["__signature__"] = signature
    function: CustomRule[..., jax.Array] = custom_rule(primal)
    describe: Callable[..., Penalty] = make

    def rrule(model: PyTree, **options: Any) -> Any:
        penalty = describe(model, **options)
        leaves, treedef = jax.tree.flatten(model)

        def for_leaf(leaf: Leaf, dy: jax.Array) -> jax.Array:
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
        penalty, y = describe(*primals, **options), function(*primals, **options)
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
    function.def_example(_example)
    return cast(CustomRule[P, jax.Array], function)


def _example() -> tuple[PyTree]:
    """A model whose weight is also a field, so that it suits every penalty."""
    weight = jax.random.normal(jax.random.key(0), (1, 4, 3, 2))
    return ({"weight": weight, "bias": 2 * weight, "activation": jnp.tanh},)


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
