"""Seeing and changing a cotangent on its way back."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from chainrax.rules._custom_rule import CustomRule
from chainrax.rules._leaves import describe, is_differentiable

Tree = TypeVar("Tree")


def _identity(name: str, backward: Callable[[Any], Any]) -> Callable[[Tree], Tree]:
    def primal(x: Tree) -> Tree:
        return x

    primal.__name__ = name
    function = CustomRule(primal)
    function.def_rrule(lambda x: (x, lambda dx: (backward(dx),)))
    function.def_frule(
        lambda primals, tangents: (primals[0], tangents[0]), markers=True
    )
    return function


def hook(fn: Callable[[Any], Any], x: Tree) -> Tree:
    """Return `x`, and apply `fn` to its cotangent in the backward pass.

    `fn` need not be linear. If it returns None, the cotangent goes on unchanged.
    Forward mode does not call it.

    Examples:
        >>> import jax, jax.numpy as jnp, chainrax as cr
        >>> clip = lambda dx: jnp.clip(dx, -1, 1)
        >>> float(jax.grad(lambda x: 5 * cr.hook(clip, x))(2.0))
        1.0
    """
    if not callable(fn):
        raise TypeError(
            f"hook expects a function first, but got {describe(fn)}. The order is "
            "hook(fn, x)."
        )

    def backward(dx: Any) -> Any:
        changed = fn(dx)
        return dx if changed is None else changed

    return _identity("hook", backward)(x)


def show_gradient(x: Tree, label: str = "gradient") -> Tree:
    """Return `x`, and print the cotangent of this use of it in the backward pass.

    Examples:
        >>> import jax, jax.numpy as jnp, chainrax as cr
        >>> _ = jax.grad(lambda x: 3 * cr.show_gradient(x, "x").sum())(jnp.ones(1))
        x: float32[1], norm 3: [3.]
    """

    def backward(dx: Any) -> Any:
        for path, leaf in jax.tree.leaves_with_path(dx):
            if is_differentiable(leaf):
                name = label + jax.tree_util.keystr(path)
                jax.debug.callback(functools.partial(_show, name), leaf)
        return dx

    return _identity("show_gradient", backward)(x)


def norm(array: Any) -> float:
    """The Euclidean norm, free of the overflow of the array's own precision."""
    return float(np.linalg.norm(np.asarray(array).astype(np.complex128)))


def _show(name: str, cotangent: Any) -> None:
    values = np.array2string(np.asarray(cotangent), threshold=12, edgeitems=2)
    print(f"{name}: {describe(cotangent)}, norm {norm(cotangent):.4g}: {values}")
