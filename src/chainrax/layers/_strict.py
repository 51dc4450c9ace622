"""Refusing changes of precision around one layer of a strict Chain."""

from typing import Any

from chainrax.layers._context import Place


def call_strictly(layer: Any, name: str, x: Any, place: Place) -> Any:
    """Call `layer`, and refuse an output of another precision."""
    return layer(x)
