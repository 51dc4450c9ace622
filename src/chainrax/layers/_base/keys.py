"""Random keys: checking one, and handing one to the layers that take it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from chainrax._support.leaves import is_array
from chainrax._support.messages import describe
from chainrax._support.parameters import is_frozen, is_instance
from chainrax.layers._base.entries import as_given
from chainrax.layers._constants.captures import find_captured, is_function


def check_key(where: str, key: Any) -> None:
    """Refuse anything but one key, of either of JAX's kinds."""
    if not is_array(key) or not (
        (jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0)
        or (key.dtype == np.uint32 and key.ndim == 1)
    ):
        raise TypeError(
            f"{where}: key must be a random key, but is {describe(key)}. Make one with "
            "jax.random.key(seed)."
        )


def key_option(layer: Any, key: jax.Array | None, where: str) -> dict[str, Any]:
    """The keywords to call `layer` with: the key, if it has a parameter `key`."""
    called = as_given(layer)
    while is_frozen(called):
        called = as_given(called.layer)
    if isinstance(called, functools.partial) and "key" in called.keywords:
        return {}
    options = _options(called)
    if "key" in options:
        is_needed = options["key"].default is inspect.Parameter.empty
        return {"key": key} if key is not None or is_needed else {}
    if key is None or not _holds_dropout(called):
        return {}
    if any(option.kind is option.VAR_KEYWORD for option in options.values()):
        return {"key": key}
    raise TypeError(
        f"{where} holds a Dropout but takes no key, so nothing would be dropped. "
        "Give it a parameter `key=None`, and pass the key on."
    )


def _holds_dropout(value: Any) -> bool:
    if is_function(value):
        return bool(find_captured(value, _has_dropout_inside))
    return _has_dropout_inside(value)


def _has_dropout_inside(value: Any) -> bool:
    return callable(value) and any(map(_drops, jax.tree.leaves(value, _drops)))


def _drops(node: Any) -> bool:
    if is_instance(node, "equinox.nn", "Dropout"):
        return bool(as_given(node.p)) and not as_given(node.inference)
    return getattr(type(node), "_is_random", False)


def _options(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters after the input that a keyword can set."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[1:]
    except (TypeError, ValueError):
        return {}
    return {p.name: p for p in parameters if p.kind is not p.POSITIONAL_ONLY}
