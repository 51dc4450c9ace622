"""Where in a Chain a layer is being called, for messages and for strict precision."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple


class LayerPath(NamedTuple):
    """A path from the outermost layer, and whether a Chain on the way is strict."""

    root: str = ""
    path: str = ""
    strict: bool = False

    def __str__(self) -> str:
        return f"{self.path} of {self.root}"


_place = contextvars.ContextVar("place", default=LayerPath())  # noqa: B039 (immutable)
current_path = _place.get


@contextlib.contextmanager
def inside(owner: str, step: str, *, strict: bool = False) -> Iterator[None]:
    """Go one step down, from the layer `owner`."""
    outer = _place.get()
    path = f"{outer.path}.{step}" if outer.path else step
    token = _place.set(LayerPath(outer.root or owner, path, strict or outer.strict))
    try:
        yield
    finally:
        _place.reset(token)


def locate(layer: Any) -> str:
    """For example `Dense at layers[2] of Chain`, or `Dense` outside a Chain."""
    name = layer if isinstance(layer, str) else type(layer).__name__
    place = _place.get()
    return f"{name} at {place}" if place.path else name
