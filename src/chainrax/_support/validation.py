"""Checking what users give. `where` names the function for errors."""

import operator
from collections.abc import Sequence
from typing import Any

import jax

from chainrax._support.messages import describe


def choice(where: str, name: str, value: Any, options: Sequence[Any]) -> Any:
    """Check an option that has a few allowed values."""
    is_plain = isinstance(value, str) or (
        hasattr(value, "__index__") and not isinstance(value, bool)
    )
    if not is_plain or value not in options:
        raise ValueError(
            f"{where}: {name} must be one of {', '.join(map(repr, options))}, but is "
            f"{value!r}."
        )
    return value if isinstance(value, str) else operator.index(value)


def per_axis(where: str, name: str, value: Any, count: int) -> tuple[Any, ...]:
    """One value for each axis, from one for all or from a sequence."""
    if not isinstance(value, tuple | list):
        return (value,) * count
    if len(value) != count:
        raise ValueError(
            f"{where}: {name} must be one value, or one for each of the {count} axes, "
            f"but is {value!r}."
        )
    return tuple(value)


def positive_int(where: str, name: str, value: Any) -> int:
    """Check a size."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(
            f"{where}: {name} must be a positive integer, but is {value!r}."
        )
    return operator.index(value)


def sizes_per_axis(where: str, name: str, value: Any, count: int) -> tuple[int, ...]:
    """One positive integer for each axis."""
    return tuple(
        positive_int(where, name, n) for n in per_axis(where, name, value, count)
    )


def require_function(where: str, value: Any, usage: str) -> None:
    """Refuse what cannot be called, and show the right `usage`."""
    if not callable(value):
        raise TypeError(
            f"{where} expects a function, but got {describe(value)}. Write {usage}."
        )


def spatial_rank(where: str, name: str, images: jax.Array) -> int:
    """The number of spatial axes of a batch of images, `(N, *spatial, C)`."""
    if images.ndim < 3:
        raise ValueError(
            f"{where}: {name} must have shape (N, *spatial, C), but got shape "
            f"{images.shape}. Add a batch axis and a channel axis."
        )
    return images.ndim - 2


def check_batches(
    where: str,
    name: str,
    images: jax.Array,
    coords: jax.Array,
    channels_first: bool = False,
) -> int:
    """Check `(N, *spatial, C)` against `(N or 1, *out, D)`, and return D."""
    rank = spatial_rank(where, "images", images)
    layout = "(N, C, *spatial)" if channels_first else "(N, *spatial, C)"
    if (
        coords.ndim < 2
        or coords.shape[-1] != rank
        or coords.shape[0] not in (1, images.shape[0])
    ):
        raise ValueError(
            f"{where}: for images of shape {images.shape}, which are {layout}, "
            f"{name} must have shape ({images.shape[0]}, ..., {rank}), but has shape "
            f"{coords.shape}. The coordinates of a point go last, and a first axis "
            "of length 1 serves the whole batch."
        )
    if 0 in (images.shape[2:] if channels_first else images.shape[1:-1]):
        raise ValueError(f"{where}: images of shape {images.shape} have no samples.")
    return rank
