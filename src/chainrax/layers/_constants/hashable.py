"""Making a value fit to be part of a tree's structure."""

import contextlib
import copy
import weakref
from typing import Any

import jax
import numpy as np
from flax.core import FrozenDict

from chainrax._support.parameters import holds_parameters
from chainrax.layers._constants.captures import find_captured, function_name
from chainrax.layers._constants.static_function import StaticFunction, comparable

# JAX calls the constructor whenever it rebuilds a layer, so each function that needs
# no wrapper is searched once.
_searched: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def as_static(value: Any, where: str) -> Any:
    """Make `value` fit to be part of a tree's structure, or say why it cannot be."""
    if value is None or isinstance(value, str | int | float | StaticFunction):
        return value
    if _searched.get(id(value)) is value:
        return value
    if type(value) in (tuple, list):
        return tuple(as_static(item, where) for item in value)
    # Changed in place, these would leave a stale program in jit's cache.
    if type(value) is set:
        value = frozenset(value)
    if type(value) is dict and not holds_parameters(value):
        return FrozenDict({key: as_static(item, where) for key, item in value.items()})
    if isinstance(value, jax.Array | np.ndarray):
        raise TypeError(
            f"{where} is a constant, but was given an array. Pass a Python number or a "
            "tuple; or make it an ordinary field, and read it through "
            "chainrax.ignore_derivatives if it should not be trained."
        )
    _refuse_hidden_parameters(value, where)
    static = comparable(value) if callable(value) else _detached(value)
    if type(static).__weakrefoffset__:
        _searched[id(static)] = static
    return static


def _detached(value: Any) -> Any:
    """An equal copy of a mutable value, such as a configuration's dataclass."""
    if type(value).__hash__ is None:
        with contextlib.suppress(Exception):
            if (duplicate := copy.deepcopy(value)) == value:
                return duplicate
    return value


def _refuse_hidden_parameters(value: Any, where: str) -> None:
    found = find_captured(value, holds_parameters)
    if found is None:
        return
    name, captured = found
    kind = type(captured).__name__
    if captured is value:
        raise TypeError(
            f"{where} is a constant, but was given a {kind}, whose parameters would "
            "then be hidden from training. Keep it in an ordinary field, or as an "
            "entry of a Chain."
        )
    label = f" ({name!r})" if name else ""
    raise TypeError(
        f"{where}: the function {function_name(value)} captures a {kind}{label}, whose "
        "parameters would be hidden from training. Put the layer itself in the Chain, "
        "or subclass Layer and keep it in a field (a Flax Linen module goes in "
        "layers.Linen). To keep it fixed on purpose, use layers.freeze."
    )
