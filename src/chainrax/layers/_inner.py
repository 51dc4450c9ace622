"""Calling a layer that is part of another."""

from typing import Any

import jax

from chainrax._support.leaves import is_array
from chainrax._support.messages import describe, name_of
from chainrax.layers._adapters import as_given
from chainrax.layers._context import current_place
from chainrax.layers._foreign import refuse_untrainable
from chainrax.layers._precision import match_inputs
from chainrax.layers._strict import call_strictly


def call_inner(layer: Any, x: Any) -> Any:
    """Call `layer` in its own precision, and name its place in any error."""
    # A Chain does all this for each of its own entries.
    if getattr(type(layer), "_guards_entries", False):
        return layer(x)
    name, place = name_of(as_given(layer)), current_place()
    refuse_untrainable(layer, f"{name} at {place}")
    try:
        x = match_inputs(layer, name, x)
        return call_strictly(layer, name, x, place) if place.strict else layer(x)
    except Exception as error:
        if f" of {place.root}" not in f"{error}{getattr(error, '__notes__', '')}":
            shapes = jax.tree.map(lambda a: describe(a) if is_array(a) else a, x)
            error.add_note(f"Raised by {name} at {place}, whose input was {shapes}.")
        raise
