"""Instances of plain classes as constants, which may be changed at any time.

`jax.jit` compares them by identity, so it would not notice. A copy in the layer would
be safe from that, but code such as `self.mode is FAST` would quietly go wrong. So the
layer keeps the object itself for as long as that is unchanged. After a change it shows
an alias: another object with the very same `__dict__`, which JAX has not seen yet.
"""

import enum
import weakref
from collections.abc import Iterator
from typing import Any

from flax.core import FrozenDict

from chainrax._support.leaves import is_array
from chainrax.layers._constants.captures import is_users_object
from chainrax.layers._constants.fingerprint import (
    Snapshot,
    attributes,
    dataclass_fields,
    has_only_a_dict,
    state_of,
)
from chainrax.layers._constants.substitution import substituted

# By the id of a `__dict__` and a state of it, the object that stands for that state.
_aliases: weakref.WeakValueDictionary[tuple[int, Snapshot], Any] = (
    weakref.WeakValueDictionary()
)
_in_use: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# Objects that can have no alias. They are kept for good, as JAX's caches keep them.
_first_states: dict[int, tuple[object, Snapshot]] = {}


def plain_objects(value: object) -> Iterator[object]:
    """The objects in a constant that JAX compares by identity, and that hold data."""
    if isinstance(value, int | float | str):
        return
    if isinstance(value, tuple | list | frozenset):
        for item in value:
            yield from plain_objects(item)
    elif isinstance(value, FrozenDict | dict):
        yield from plain_objects(tuple(value.values()))
    elif callable(value) or isinstance(value, enum.Enum) or not is_users_object(value):
        return
    elif type(value).__eq__ is object.__eq__:
        yield value
    else:
        fields = dataclass_fields(value) or attributes(value)
        # With an array in it, its `==` fails, so the layer could not take a copy.
        if type(value).__hash__ is None and any(map(is_array, fields.values())):
            yield value
        else:
            yield from plain_objects(fields)


def refreshed(value: object, where: str) -> Any:
    """`value`, or one that JAX tells from it if a plain object in it has changed."""
    current = {id(x): _current(x, where) for x in plain_objects(value)}
    new = {old: x for old, x in current.items() if id(x) != old}
    return substituted(value, new) if new else value


def _current(value: object, where: str) -> object:
    kind, state = type(value), state_of(value)
    is_plain = has_only_a_dict(kind) and kind.__eq__ is object.__eq__
    if not is_plain or hasattr(kind, "__del__"):
        if _first_states.setdefault(id(value), (value, state))[1] != state:
            raise ValueError(
                f"{where} is a constant, but its {kind.__name__} has been changed, "
                "which jax.jit would not notice. Make a new one instead."
            )
        return value
    key = id(vars(value)), state
    if (found := _aliases.get(key)) is None:
        found = value
        if id(value) in _in_use:
            found = object.__new__(kind)
            object.__setattr__(found, "__dict__", vars(value))
        _aliases[key] = _in_use[id(found)] = found
    return found


class WatchedField:
    """Refreshes a layer's constant whenever it is read, as JAX does on every call.

    That takes time, so a class gets one only once it is given a plain object.
    """

    def __init__(self, owner: type, name: str) -> None:
        self._name = name
        self._default = [getattr(owner, name)] if hasattr(owner, name) else []

    def __get__(self, layer: object, owner: type | None = None) -> Any:
        if layer is not None and self._name in vars(layer):
            where = f"{type(layer).__name__}.{self._name}"
            return refreshed(vars(layer)[self._name], where)
        if self._default:
            return self._default[0]
        raise AttributeError(self._name)

    def __set__(self, layer: object, value: object) -> None:
        vars(layer)[self._name] = value


def watch(owner: type, name: str, value: object) -> None:
    """See to it that the field `name` of a layer's class is never stale."""
    is_watched = isinstance(vars(owner).get(name), WatchedField)
    if not is_watched and any(True for _ in plain_objects(value)):
        setattr(owner, name, WatchedField(owner, name))
