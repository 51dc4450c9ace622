"""Functions as static data: equal when they were built alike."""

import dataclasses
import functools
import hashlib
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from chainrax import rules
from chainrax._support.jax_internals import is_tracer
from chainrax.layers._constants.captures import (
    function_name,
    is_function,
    is_importable,
    references,
)


class StaticFunction:
    """A function that equals another with the same code and captured values.

    JAX compares static data to match tree structures and to reuse compiled programs.
    Python compares functions by identity, so two builds of one model would differ.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function
        # Taken once: the next turn of a loop may rebind a captured variable.
        self._key = _fingerprint(function, ())
        self._hash = hash(self._key)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, StaticFunction):
            return self._key == other._key
        return other is self.__wrapped__

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return StaticFunction, (self.__wrapped__,)

    def __repr__(self) -> str:
        return function_name(self.__wrapped__)


def comparable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` if building it again would give an unequal object."""
    return StaticFunction(function) if _needs_wrapper(function) else function


def _needs_wrapper(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_needs_wrapper, value))
    if not callable(value) or is_importable(value):
        return False
    if _compares_by_fields(value):
        return any(
            _needs_wrapper(getattr(value, f.name)) for f in dataclasses.fields(value)
        )
    return is_function(value) or _attributes(value) is not None


def unwrap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Undo `comparable`."""
    return function.__wrapped__ if isinstance(function, StaticFunction) else function


class _Identity:
    """Compares any object by identity, and keeps it alive so that its id stays its."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _fingerprint(value: Any, parents: tuple[int, ...]) -> Any:
    """A hashable stand-in that is equal only for values that behave alike."""
    if id(value) in parents:
        return "cycle", parents.index(id(value))
    parents = (*parents, id(value))

    def of_pairs(pairs: Any) -> Hashable:
        return tuple((name, _fingerprint(part, parents)) for name, part in pairs)

    if isinstance(value, StaticFunction):
        return value._key
    if is_tracer(value):
        return _Identity(value)
    if isinstance(value, jax.Array | np.ndarray):
        return _array_fingerprint(value)
    if isinstance(value, dict):
        return type(value), of_pairs(value.items())
    if isinstance(value, tuple | list):
        return type(value), of_pairs(enumerate(value))
    if isinstance(value, set):
        return set, frozenset(value)
    if not is_importable(value):
        if isinstance(value, types.FunctionType):
            return value.__code__, of_pairs(references(value))
        if isinstance(value, types.MethodType | functools.partial | _JITTED):
            return type(value), of_pairs(references(value))
        if (attributes := _attributes(value)) is not None:
            return type(value), of_pairs(attributes.items())
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return type(value), value


_JITTED = type(jax.jit(abs))
_PLAIN_SIZE = _Identity.__basicsize__


def _compares_by_fields(value: Any) -> bool:
    return getattr(getattr(type(value), "__dataclass_params__", None), "eq", False)


def _attributes(value: Any) -> dict[str, Any] | None:
    """All that there is to a dataclass, a callable object or a rule. Else None."""
    kind = type(value)
    if _compares_by_fields(value):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    # A larger object has slots or native state, which its __dict__ does not show.
    is_plain = kind.__eq__ is object.__eq__ and kind.__basicsize__ <= _PLAIN_SIZE
    is_code = callable(value) or kind.__module__.startswith(rules.__name__)
    return getattr(value, "__dict__", None) if is_plain and is_code else None


def _array_fingerprint(array: jax.Array | np.ndarray) -> Hashable:
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            return str(array.dtype), _array_fingerprint(jax.random.key_data(array))
    digest = hashlib.sha256(np.asarray(array).tobytes()).digest()
    return str(array.dtype), array.shape, digest
