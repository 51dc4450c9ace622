"""Refusing changes of precision around one layer of a strict Chain."""

from typing import Any

import jax
import jax.numpy as jnp

from chainrax._support.leaves import is_differentiable
from chainrax.layers._context import Place
from chainrax.layers._precision import float_dtypes
from chainrax.rules import hook, strict


def _precisions(tree: Any) -> set[str]:
    return {jnp.finfo(dtype).dtype.name for dtype in float_dtypes(tree)}


def call_strictly(layer: Any, name: str, x: Any, place: Place) -> Any:
    """Call `layer`, and refuse an output or a gradient of another precision."""
    where = f"{name} at {place}"
    expected = _precisions(x) or _precisions(layer)
    layer, x = _guard(where, layer, "a parameter"), _guard(where, x, "the input")
    with strict(where=where):
        y = layer(x)
    if expected and (found := _precisions(y) - expected):
        raise TypeError(
            f"{where}: the output is {' and '.join(sorted(found))}, but the input is "
            f"{' and '.join(sorted(expected))}, and the Chain is strict. Look for a "
            "constant or a cast of that dtype inside the layer."
        )
    return y


def _guard(where: str, tree: Any, what: str) -> Any:
    """Check cotangents, since JAX lets a plain `custom_vjp` return any dtype."""

    def guard(leaf: Any) -> Any:
        if not (isinstance(leaf, jax.core.Tracer) and is_differentiable(leaf)):
            return leaf
        dtype = leaf.dtype

        def check_precision(cotangent: jax.Array) -> None:
            if cotangent.dtype != dtype:
                raise TypeError(
                    f"{where}: the gradient of {what} is {cotangent.dtype}, but its "
                    f"value is {dtype}, and the Chain is strict. Convert it in the "
                    "layer's custom_vjp."
                )

        return hook(check_precision, leaf)

    return jax.tree.map(guard, tree)
