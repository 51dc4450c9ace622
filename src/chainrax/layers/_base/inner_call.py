"""Calling a layer that is part of another."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from chainrax._support.jax_internals.traces import is_tracer
from chainrax._support.leaves import Leaf, PyTree, is_array, is_differentiable
from chainrax._support.messages import describe, name_of
from chainrax.layers._base.dtypes import float_dtypes, match_inputs
from chainrax.layers._base.entries import as_given, refuse_linen
from chainrax.layers._base.keywords import keywords_for
from chainrax.layers._base.layer_path import current_path
from chainrax.layers._base.state import holding, refuse_state
from chainrax.rules import hook, strict


def call_inner(
    layer: PyTree, x: PyTree, key: jax.Array | None, keywords: Mapping[str, object]
) -> PyTree:
    """Call `layer` in its own precision, and name its place in any error."""
    options = keywords_for(layer, key, keywords)
    # A Chain does the rest for each of its own entries.
    if getattr(type(layer), "_only_calls_entries", False):
        return layer(x, **options)
    name, place = name_of(as_given(layer)), current_path()
    where = f"{name} at {place}"
    refuse_linen(layer, where)
    states = refuse_state(layer, where)
    try:
        x = match_inputs(layer, name, x)
        with holding(states, layer, where) if states else contextlib.nullcontext():
            if place.strict:
                return _call_strictly(layer, where, x, options)
            return layer(x, **options)
    except Exception as error:
        # The innermost layer has the most exact place, and gets here first.
        if not hasattr(error, "layer_place"):
            vars(error)["layer_place"] = str(place)
            shapes = jax.tree.map(lambda a: describe(a) if is_array(a) else a, x)
            error.add_note(f"Raised by {name} at {place}, whose input was {shapes}.")
        raise


def _precisions(tree: PyTree) -> set[str]:
    return {jnp.finfo(dtype).dtype.name for dtype in float_dtypes(tree)}


def _call_strictly(layer: Any, where: str, x: PyTree, options: dict[str, Any]) -> Any:
    """Call `layer`, and refuse an output or a gradient of another precision."""
    expected = _precisions(x) or _precisions(layer)
    layer, x = _guard(where, layer, "a parameter"), _guard(where, x, "the input")
    with strict(where=where):
        y = layer(x, **options)
    if expected and (found := _precisions(y) - expected):
        raise TypeError(
            f"{where}: the output is {' and '.join(sorted(found))}, but the input is "
            f"{' and '.join(sorted(expected))}, and the Chain is strict. Look for a "
            "constant or a cast of that dtype inside the layer."
        )
    return y


def _guard(where: str, tree: PyTree, what: str) -> Any:
    """Check cotangents, since JAX lets a plain `custom_vjp` return any dtype."""

    def guard(leaf: Leaf) -> Any:
        if not (is_tracer(leaf) and is_differentiable(leaf)):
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
