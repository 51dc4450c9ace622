"""A snapshot of all that a function depends on, by which two builds are compared.

A false "equal" would make `jax.jit` reuse the wrong program. A false "unequal" costs a
compilation, or an error about tree structures. So what is in doubt goes in.
"""

import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import hashlib
import struct
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias, cast

import jax
import numpy as np

from chainrax._support.jax_internals.traces import is_tracer
from chainrax.layers._constants.captures import (
    is_function,
    is_importable,
    is_library,
    package_of,
    references,
)

# Nested tuples, which can be hashed and compared.
Snapshot: TypeAlias = object

_WRAPPERS = (types.MethodType, functools.partial, type(jax.jit(abs)))
# Objects of these packages hold caches, and no settings that jit does not know of.
_OPAQUE_PACKAGES = ("jax", "jaxlib", "logging")


def fingerprint(value: object) -> Snapshot:
    """A hashable stand-in that is equal only for values that behave alike."""
    try:
        return _Walk().of(value)
    except Exception:  # What cannot be read to its end equals nothing else.
        return object()


def state_of(value: object) -> Snapshot:
    """What can change in an object. It is quick enough to take on every call."""
    try:
        return _StateWalk().of((type(value), tuple(attributes(value).items())))
    except Exception:  # Unequal, it would have every call compile again.
        return None


def compares_by_value(value: object) -> bool:
    """Whether `value` has an `==` of its own and a hash, as an immutable value does."""
    try:
        hash(value)
    except TypeError:
        return False
    return type(value).__eq__ is not object.__eq__


def dataclass_fields(value: object) -> dict[str, object] | None:
    """The fields of a dataclass that compares by them. Else None."""
    if not getattr(getattr(type(value), "__dataclass_params__", None), "eq", False):
        return None
    fields = dataclasses.fields(cast(Any, value))
    return {field.name: getattr(value, field.name, None) for field in fields}


class _Identity:
    """Compares any object by identity, and keeps it alive so that its id stays its."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class _Walk:
    """Visits each object once, and stands a number for it after that.

    The number ends cycles. It also tells two names for one list from two equal lists,
    which a function that changes the list would tell apart too.
    """

    def __init__(self) -> None:
        self._seen: dict[_Identity, int] = {}

    def of(self, value: object) -> Snapshot:
        kind = type(value)
        if value is None or isinstance(value, int | str | bytes | enum.Enum):
            return kind, value  # 1 equals True, but gives another dtype.
        if kind in (float, complex):
            return repr(value)  # which tells -0.0 from 0.0, and has one NaN
        # Python shares equal tuples when it likes, so their identity must not count.
        if type(value) is tuple:
            return kind, tuple(map(self.of, value))
        if type(value) is set or type(value) is frozenset:
            return kind, frozenset(map(self.of, value))
        # Asked of the class, since an object's own `__getattr__` may do anything.
        if snapshot := getattr(kind, "_snapshot", None):
            return snapshot(value)
        identity = _Identity(value)
        if identity in self._seen:
            return self._seen[identity]
        self._seen[identity] = len(self._seen)
        # A tracer has no value to compare, and is of use within its own trace only.
        return identity if is_tracer(value) else self._of_new(value)

    def _of_new(self, value: object) -> Snapshot:
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            return _of_array(value)
        is_namespace = isinstance(value, type | types.ModuleType)
        is_named = is_namespace or (callable(value) and is_importable(value))
        # Following a library's globals would reach caches, which change all the time.
        if is_named and is_library(value):
            return _Identity(value)
        if isinstance(value, type | types.ModuleType):
            return _Identity(value), self._of_pairs(_members(value))
        if isinstance(value, types.FunctionType):
            return value.__code__, self._of_pairs(references(value, narrow=True))
        # An unpickled jitted function no longer shows what it wraps.
        if isinstance(value, _WRAPPERS) and is_function(value):
            return type(value), self._of_pairs(references(value))
        return self._of_object(value)

    def _of_object(self, value: object) -> Snapshot:
        kind, package = type(value), package_of(type(value))
        if (fields := dataclass_fields(value)) is not None:
            # A mutable one may have been given attributes that its `==` passes over.
            extra = {} if compares_by_value(value) else attributes(value)
            return self.of(kind), self._of_pairs((fields | extra).items())
        if (items := _items(value)) is not None:
            own = {} if is_library(kind) else attributes(value)
            return self.of(kind), self.of(items), self._of_pairs(own.items())
        if is_library(kind) and compares_by_value(value):
            return kind, value
        if package in _OPAQUE_PACKAGES and not callable(value):
            return _Identity(value)
        hidden = _native_state(value)
        # Code may be built anew. Other objects that compare by identity go on doing so.
        is_code = callable(value) or package == "chainrax"
        is_unique = hidden is None or (kind.__eq__ is object.__eq__ and not is_code)
        return (
            _Identity(value) if is_unique else None,
            self.of(kind),
            self.of(hidden),
            self._of_pairs(attributes(value).items()),
        )

    def _of_pairs(self, pairs: Iterable[tuple[str, object]]) -> Snapshot:
        return tuple((name, self.of(part)) for name, part in list(pairs))


class _StateWalk(_Walk):
    """Takes code and JAX's arrays by identity, since neither can change."""

    def _of_new(self, value: object) -> Snapshot:
        if isinstance(value, type) and not is_library(value):
            data = [(n, x) for n, x in _members(value) if not hasattr(x, "__get__")]
            return self._of_pairs(data)
        if isinstance(value, jax.Array | types.ModuleType) or is_function(value):
            return _Identity(value)
        return super()._of_new(value)


def _members(namespace: type | types.ModuleType) -> Iterator[tuple[str, object]]:
    """What a module or a class defines, without Python's own records of it."""
    yield "", getattr(namespace, "__bases__", ())
    for name, member in vars(namespace).items():
        is_record = name.startswith(("__", "_abc"))
        if isinstance(member, types.FunctionType) or not is_record:
            yield name, member


def _items(value: object) -> tuple[object, ...] | None:
    """What a container of the standard kinds holds. None for any other object."""
    if isinstance(value, Mapping):
        return tuple(value.items())
    if isinstance(value, tuple | list | set | frozenset | collections.deque):
        return tuple(value)
    if isinstance(value, property | staticmethod | classmethod):
        return (value.fget if isinstance(value, property) else value.__func__,)
    if isinstance(value, types.BuiltinMethodType):
        return value.__name__, value.__self__
    if isinstance(value, contextvars.ContextVar):
        return id(value), value.name, value.get(None)
    return None


def _slots(kind: type) -> list[types.MemberDescriptorType]:
    own = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    members = [member for names in own for member in names.values()]
    return [m for m in members if isinstance(m, types.MemberDescriptorType)]


def has_only_a_dict(kind: type) -> bool:
    """Whether an instance of `kind` is no more than its `__dict__`."""
    is_small = not is_native(kind) and not _slots(kind)
    return is_small and bool(kind.__dictoffset__ and kind.__weakrefoffset__)


def attributes(value: object) -> dict[str, object]:
    """An object's own attributes, slots included, read without running its code."""
    found = dict(getattr(value, "__dict__", {}))
    if package_of(type(value)) == "chainrax":  # A rule fills caches on its first call.
        for name in list(found):
            if isinstance(getattr(type(value), name, None), functools.cached_property):
                del found[name]
    for slot in _slots(type(value)):
        with contextlib.suppress(AttributeError):
            found[slot.__name__] = slot.__get__(value)
    return found


def is_native(kind: type) -> bool:
    """Whether instances are larger than their attributes need, for fields in C."""
    slots = len(_slots(kind)) * struct.calcsize("P")
    return kind.__basicsize__ > _Identity.__basicsize__ + slots


def _native_state(value: object) -> tuple[object, ...] | None:
    """What an object written in C holds beside its attributes, or None if unknown."""
    if not is_native(type(value)):
        return ()
    try:  # How it would be pickled is the one general view of those.
        recipe = value.__reduce_ex__(4)
    except Exception:
        return None
    return None if isinstance(recipe, str) else recipe[1:3]


def _of_array(array: jax.Array | np.ndarray | np.generic) -> Snapshot:
    if isinstance(array, jax.Array):
        if array.is_deleted() or not array.is_fully_addressable:
            return _Identity(array)
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            # A model may be built under `jit`, which would trace `key_data`.
            with jax.ensure_compile_time_eval():
                return str(array.dtype), _of_array(jax.random.key_data(array))
    # A digest, so that JAX's caches hold no copy of a large array.
    digest = hashlib.sha256(np.asarray(array).tobytes()).digest()
    return str(array.dtype), array.shape, getattr(array, "weak_type", False), digest
