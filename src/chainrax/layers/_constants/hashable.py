"""Making a value fit to be part of a tree's structure."""

import contextlib
import copy
import enum
import weakref
from typing import Any

import jax
import numpy as np
from flax.core import FrozenDict

from chainrax._support.parameters import holds_parameters
from chainrax.layers._constants.captures import (
    find_captured,
    function_name,
    is_users_object,
)
from chainrax.layers._constants.fingerprint import compares_by_value
from chainrax.layers._constants.static_function import StaticFunction, comparable
from chainrax.layers._constants.watched import plain_objects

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


def _detached(value: object) -> object:
    """An equal copy of a mutable value with an `==`, such as a dataclass of settings.

    JAX's caches keep the value, and it would still equal itself after a change.
    """
    options = getattr(value, "__dataclass_params__", None)
    is_immutable = compares_by_value(value) and (
        not is_users_object(value)
        or isinstance(value, tuple | enum.Enum)
        or getattr(options, "frozen", False)
    )
    if type(value).__eq__ is not object.__eq__ and not is_immutable:
        with contextlib.suppress(Exception):
            watched = {id(part): part for part in plain_objects(value)}
            if (duplicate := copy.deepcopy(value, watched)) == value:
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
