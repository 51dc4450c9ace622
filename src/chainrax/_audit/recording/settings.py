"""Telling whether two calls of a rule have the same settings.

Identity will not do, as a program may make its functions and options anew for each
call. Nor will `hash`: some objects have none, and that of -1 is that of -2.
"""

import copy
import dataclasses
import enum
import functools
import types
from collections.abc import Hashable, Iterator, Mapping, Sequence

import jax
import numpy as np

from chainrax._audit.recording.operands import is_key
from chainrax._support import closures
from chainrax._support.jax_internals.traces import is_tracer
from chainrax._support.leaves import TreeDef

# How many objects are opened, nearest first. This runs in each eager call of a rule.
_MOST_PARTS = 128
_SMALL_ARRAY = 64
_ATOMS: tuple[type, ...] = (
    int,
    str,
    bytes,
    type,
    types.ModuleType,
    enum.Enum,
    np.dtype,
)
_ATOMS += (np.integer, np.bool_)
_CONTAINERS = (tuple, list, set, frozenset)


def fingerprint(
    settings: Sequence[object], structure: TreeDef
) -> tuple[Hashable, Hashable]:
    """The `kind` and the `numbers` of a `Signature`."""
    kind: list[Hashable] = []
    numbers: list[Hashable] = []
    queue = [(x, kind) for x in (*settings, *_static_fields(structure))]
    opened: set[int] = set()
    for value, words in queue:
        if value is None or isinstance(value, _ATOMS):
            words.append((type(value), value))
        elif isinstance(value, float | complex | np.inexact):
            numbers.append(repr(value))  # A NaN is not equal to itself.
        elif isinstance(value, np.ndarray | jax.Array):
            numbers.append(_contents(value))
        else:
            words.append(_name_of(value))
            if id(value) not in opened and len(opened) < _MOST_PARTS:
                opened.add(id(value))
                # A rule's log or counter changes at each call, and is no new kind.
                inner = numbers if type(value) in (list, dict, set) else words
                queue += [(part, inner) for part in _parts(value)[:_MOST_PARTS]]
    return tuple(kind), tuple(numbers)


def _static_fields(structure: TreeDef) -> Iterator[object]:
    if node := structure.node_data():
        yield from node
        for child in structure.children():
            yield from _static_fields(child)


def snapshot(value: object) -> object:
    """A copy of mutable options, which the program may change before the check."""
    is_record = dataclasses.is_dataclass(value) and type(value).__hash__ is None
    is_mutable = is_record or isinstance(value, types.SimpleNamespace)
    return copy.copy(value) if is_mutable else value


def _name_of(value: object) -> Hashable:
    if isinstance(value, types.FunctionType):
        return value.__code__
    # These have no attributes to tell them apart.
    is_plain = isinstance(value, types.BuiltinFunctionType | np.ufunc | slice | range)
    return repr(value).partition(" at 0x")[0] if is_plain else type(value).__qualname__


def _contents(array: np.ndarray | jax.Array) -> Hashable:
    if is_tracer(array):
        return None
    is_plain = isinstance(array, np.ndarray) or not (
        array.is_deleted() or is_key(array)
    )
    is_small = is_plain and array.size <= _SMALL_ARRAY
    return np.asarray(array).tobytes() if is_small else id(array)


def _parts(value: object) -> list[object]:
    if isinstance(value, types.FunctionType | types.MethodType | functools.partial):
        return closures.held(value)
    if isinstance(value, Mapping):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, _CONTAINERS):
        return list(value)
    if type(value).__module__.startswith("jax"):
        return [value.__wrapped__] if hasattr(value, "__wrapped__") else []
    if dataclasses.is_dataclass(value):
        return [getattr(value, x.name, None) for x in dataclasses.fields(value)]
    return list(getattr(value, "__dict__", {}).values())
