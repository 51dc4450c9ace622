"""Functions as part of a tree's structure: equal when they compute the same."""

import collections
import enum
import inspect
import types
from collections.abc import Callable
from typing import Any

import jax

from chainrax._support.jax_internals.traces import is_tracer
from chainrax.layers._constants.by_name import picklable
from chainrax.layers._constants.captures import (
    function_name,
    is_function,
    is_importable,
    is_library,
    is_users_object,
    references,
)
from chainrax.layers._constants.fingerprint import (
    Snapshot,
    compares_by_value,
    dataclass_fields,
    fingerprint,
)

# By the hash of a fingerprint, how often a function was traced after what it reads had
# changed. jit keeps that program under the old fingerprint, so later builds avoid it.
_stale_traces: collections.Counter[int] = collections.Counter()


class StaticFunction:
    """A function that equals another with the same code, reading the same values.

    JAX compares static data to match tree structures and to reuse compiled programs.
    Python compares functions by identity, so two builds of one lambda would differ, and
    one function would equal itself after a setting that it reads has changed.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function
        self._fingerprint = fingerprint(function)
        self._hash = hash(self._fingerprint)
        self._edition = _stale_traces[self._hash]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_traced = any(map(is_tracer, jax.tree.leaves((args, kwargs))))
        if is_traced and fingerprint(self.__wrapped__) != self._fingerprint:
            _stale_traces[self._hash] += 1
        return self.__wrapped__(*args, **kwargs)

    def _snapshot(self) -> Snapshot:
        """What stands for this function in the fingerprint of another."""
        return self._edition, self._fingerprint

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, StaticFunction):
            return self._snapshot() == other._snapshot()
        return other is self.__wrapped__ or (
            compares_by_value(other) and bool(self.__wrapped__ == other)
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return StaticFunction, (picklable(self.__wrapped__),)

    def __copy__(self) -> "StaticFunction":
        return self

    def __repr__(self) -> str:
        return function_name(self.__wrapped__)


def comparable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function`, unless its own `==` tells whether it computes the same."""
    return StaticFunction(function) if _needs_wrapper(function) else function


def unwrap(function: Any) -> Any:
    """Undo `comparable`."""
    return function.__wrapped__ if isinstance(function, StaticFunction) else function


def _needs_wrapper(value: Any) -> bool:
    if not callable(value) or isinstance(value, type):
        return False
    if is_importable(value):
        return _may_read_settings(value)
    if is_function(value) or not compares_by_value(value):
        return True
    if (fields := dataclass_fields(value)) is None:
        return not is_library(type(value))
    call = inspect.unwrap(type(value).__call__)
    return any(map(_may_change, fields.values())) or _may_read_settings(call)


def _may_change(field: object) -> bool:
    """Whether a field of an immutable callable can change behind its back."""
    if isinstance(field, tuple):
        return any(map(_may_change, field))
    if callable(field) or not is_users_object(field):
        return _needs_wrapper(field)
    fields = dataclass_fields(field) if compares_by_value(field) else None
    return not isinstance(field, enum.Enum) and (
        fields is None or _may_change(tuple(fields.values()))
    )


def _may_read_settings(function: Any) -> bool:
    """Whether a function of the user's refers to anything but libraries' code."""
    return not is_library(function) and not (
        isinstance(function, types.FunctionType)
        and all(
            callable(part) and is_importable(part) and is_library(part)
            for _, part in references(function, narrow=True)
        )
    )
