"""`scalar_rule`: rules for an elementwise function, from its partial derivatives."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from chainrax._support.messages import describe
from chainrax._support.validation import require_function
from chainrax.rules._custom_rule import CustomRule
from chainrax.rules._errors import RuleError
from chainrax.rules._tangents.markers import AbstractZero, ZeroTangent, unthunk

P = ParamSpec("P")
R = TypeVar("R")


def scalar_rule(
    partials: Callable[..., Any],
) -> Callable[[Callable[P, R]], CustomRule[P, R]]:
    """Give an elementwise function both modes, from its partial derivatives.

    Arguments broadcast. For complex numbers the function must be holomorphic.

    Args:
        partials: Called as `partials(y, *args)`, with the function's value first. It
            returns one partial per argument, or for several outputs one such row per
            output. A partial may be a marker or a `Thunk`.

    Examples:
        >>> import jax, jax.numpy as jnp, chainrax as cr
        >>> @cr.scalar_rule(lambda r, x, y: (x / r, y / r))
        ... def radius(x, y):
        ...     return jnp.sqrt(x**2 + y**2)
        >>> round(float(jax.grad(radius)(3.0, 4.0)), 3)
        0.6
    """
    usage = "@scalar_rule(lambda y, x: ...) above the function, with its partials"
    require_function("scalar_rule", partials, usage)

    def decorate(primal: Callable[P, R]) -> CustomRule[P, R]:
        require_function("scalar_rule", primal, usage)
        function: Any = CustomRule(primal)

        def frule(primals: Any, tangents: Any, /, **options: Any) -> tuple[Any, Any]:
            y = function(*primals, **options)
            rows = partials(y, *primals, **options)
            outputs, treedef = jax.tree.flatten(y)
            if jax.tree_util.all_leaves([y]):
                rows = [rows]
            _check_count(function.__name__, rows, len(outputs), "row", "output")
            return y, jax.tree.unflatten(
                treedef,
                [
                    _combine(function.__name__, output, row, tangents)
                    for output, row in zip(outputs, rows, strict=True)
                ],
            )

        def without_options(primals: Any, tangents: Any) -> tuple[Any, Any]:
            return frule(primals, tangents)

        has_options = function._signature.has_options
        function.def_frule(frule if has_options else without_options, markers=True)
        return function

    return decorate


def _check_count(name: str, items: Any, count: int, item: str, per: str) -> None:
    if not isinstance(items, tuple | list) or len(items) != count:
        raise RuleError(
            f"{name}: scalar_rule expects one {item} for each {per}, {count} in all, "
            f"but got {describe(items)}. Use ZeroTangent() for one that is zero."
        )


def _combine(name: str, output: Any, row: Any, tangents: tuple[Any, ...]) -> Any:
    row = row if isinstance(row, tuple | list) else (row,)
    _check_count(name, row, len(tangents), "partial", "argument")
    total: Any = ZeroTangent()
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for partial, tangent in zip(row, tangents, strict=True):
            if not isinstance(tangent, AbstractZero):
                total = total + unthunk(partial) * tangent
    if isinstance(total, jax.Array):
        return jnp.broadcast_to(total, jnp.broadcast_shapes(total.shape, output.shape))
    return total
