"""Seeing, changing and stopping a cotangent on its way back."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from chainrax._support.jax_internals import is_tracer
from chainrax._support.leaves import PyTree, is_differentiable, split
from chainrax._support.messages import describe, name_of
from chainrax._support.paths import leaf_paths
from chainrax._support.validation import require_function
from chainrax.rules._custom_rule import CustomRule
from chainrax.rules._explain.report import norm

Tree = TypeVar("Tree")
P = ParamSpec("P")
R = TypeVar("R")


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
    require_function("hook", fn, "hook(fn, x)")

    def backward(dx: Any) -> Any:
        changed = fn(dx)
        return dx if changed is None else changed

    label = name_of(fn)
    return _identity(f"hook_{label}" if label.isidentifier() else "hook", backward)(x)


def show_gradient(x: Tree, label: str = "gradient") -> Tree:
    """Return `x`, and print the cotangent of this use of it in the backward pass.

    Examples:
        >>> import jax, jax.numpy as jnp, chainrax as cr
        >>> _ = jax.grad(lambda x: 3 * cr.show_gradient(x, "x").sum())(jnp.ones(1))
        x: float32[1], norm 3: [3.]
    """

    if not isinstance(label, str):
        raise TypeError(
            f"show_gradient expects a string as the label, but got {describe(label)}. "
            "Write show_gradient(x, label)."
        )

    def backward(dx: Any) -> Any:
        for name, leaf in zip(leaf_paths(dx, label), jax.tree.leaves(dx), strict=True):
            if is_differentiable(leaf):
                jax.debug.callback(functools.partial(_show, name), leaf)
        return dx

    return _identity("show_gradient", backward)(x)


def _show(name: str, cotangent: Any) -> None:
    values = np.array2string(np.asarray(cotangent), threshold=12, edgeitems=2)
    print(f"{name}: {describe(cotangent)}, norm {norm(cotangent):.4g}: {values}")


def ignore_derivatives(x: Tree) -> Tree:
    """`stop_gradient` for any pytree, leaving leaves that are not traced as they are.

    Examples:
        >>> import jax, chainrax as cr
        >>> float(jax.grad(lambda x: x * cr.ignore_derivatives(x))(3.0))
        3.0
    """
    tracers, skeleton = split(x, is_tracer)
    return skeleton.fill(jax.lax.stop_gradient(tracers)) if tracers else x


def non_differentiable(function: Callable[P, R]) -> Callable[P, R]:
    """Give a function a zero derivative without ever differentiating its body.

    Examples:
        >>> import jax, jax.numpy as jnp, chainrax as cr
        >>> scale = cr.non_differentiable(jnp.abs)
        >>> float(jax.grad(lambda x: x / scale(x))(4.0))
        0.25
    """
    require_function(
        "non_differentiable", function, "ignore_derivatives(x) for a value"
    )

    @functools.wraps(function)
    def stopped(*args: PyTree, **kwargs: Any) -> R:
        args, kwargs = ignore_derivatives((args, kwargs))
        return ignore_derivatives(function(*args, **kwargs))

    return stopped
