"""Finding all that decides what a model computes, beside its leaves.

A fingerprint serves `jax.jit` within one process, and takes in whatever is in doubt.
These parts are compared across processes and upgrades, where a false "unequal" locks a
user out of a file. So they hold no addresses and none of a library's insides, and of
an object or a dict of settings only the entries that the user's code mentions.
"""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import inspect
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeGuard, cast

import jax
import numpy as np
from flax.core import FrozenDict

from chainrax._support.leaves import PyTree, TreeDef, is_array
from chainrax._support.parameters import (
    is_instance,
    is_interpolant,
    is_variable,
    key_name,
)
from chainrax.layers._base.entries import Static
from chainrax.layers._base.layer import Layer
from chainrax.layers._base.nodes import is_leaf
from chainrax.layers._constants.captures import (
    is_function,
    is_importable,
    is_library,
    package_of,
    references,
)
from chainrax.layers._constants.fingerprint import attributes
from chainrax.layers._constants.static_function import unwrap
from chainrax.layers._files.arrays import has_numbers, is_key, is_stored
from chainrax.layers._files.code import digest, read_code
from chainrax.layers._files.words import is_word

Kind = Literal["value", "length", "array", "function", "object", "unknown"]

FRAMEWORKS = {
    "jax",
    "jaxlib",
    "numpy",
    "scipy",
    "chainrax",
    "flax",
    "equinox",
    "einops",
}
_SPELT = (complex, bytes, range, slice, fractions.Fraction, decimal.Decimal)
_SPELT_TIMES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_SEQUENCES = (tuple, list, collections.deque)
# What matters only while a model is made, and the libraries' own records.
_is_incidental = re.compile(
    r"(.*_)?init(ializer|_fn)?|param_dtype|(_pytree|_object)__.*|__(?!wrapped).*|_parent_ref"
).fullmatch
# The special methods that no arithmetic calls.
_is_bookkeeping = re.compile(
    r"__(.*init.*|new|repr|str|eq|hash|.etstate|reduce.*|.*copy|del.*|setattr|replace"
    r"|annotate.*)__"
).fullmatch
_WHOLE_DICT, _WHOLE_OBJECT = {"items", "values"}, {"vars", "__dict__", "asdict"}
_MAX_DEPTH = 100
_ABSENT: Any = object()


class Part(NamedTuple):
    """One thing that a model holds.

    Attributes:
        value: For the kinds "value" and "length", in a form that JSON can hold.
        owner: The path of the nearest function or object around it.
        in_code: Whether it was reached through a function or a plain object.
        is_method: Whether it is, or belongs to, the code of a class.
        is_wrapper: Whether it only hands on to its own parts, as a `partial` does.
    """

    kind: Kind
    value: Any
    owner: str
    in_code: bool
    is_method: bool
    is_wrapper: bool = False


class _Place(NamedTuple):
    path: str
    owner: str = ""
    depth: int = 0
    is_leaf: bool = True  # Arrays here are leaves, which the file holds anyway.
    in_model: bool = False
    in_code: bool = False
    is_method: bool = False

    def at(self, step: str, **changes: Any) -> "_Place":
        return self._replace(path=self.path + step, depth=self.depth + 1, **changes)

    def inside(self, step: str, **changes: Any) -> "_Place":
        return self.at(step, owner=self.path, **{"is_leaf": False, **changes})


def find_parts(
    model: PyTree, root: str, *, with_leaves: bool = False
) -> dict[str, Part]:
    """The parts by their paths, each before those inside it."""
    walk = _Walk(set(), set())
    while True:
        # Code that was just found may mention more attributes, which hold more code.
        known = len(walk.words), len(walk.changed)
        walk = _Walk(walk.words, walk.changed)
        walk.visit(model, _Place(root, is_leaf=not with_leaves))
        if known == (len(walk.words), len(walk.changed)):
            return walk.parts


def origin(value: object) -> str:
    """The module whose code `value` runs, whatever `functools.wraps` makes it claim."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, types.FunctionType):
        return value.__globals__.get("__name__") or ""
    if "__wrapped__" in getattr(value, "__dict__", ()):
        return type(value).__module__
    return getattr(value, "__module__", None) or type(value).__module__


def is_own_code(value: object) -> TypeGuard[types.FunctionType]:
    """Whether `value` is a Python function that must be known by more than its name.

    That includes a closure in an installed package, which may be the user's own.
    """
    if not isinstance(value, types.FunctionType):
        return False
    package = origin(value).partition(".")[0]
    if package in FRAMEWORKS or package in sys.stdlib_module_names:
        return False
    return not (is_library(types.ModuleType(package)) and is_importable(value))


class _Walk:
    def __init__(self, words: set[str], changed: set[str]) -> None:
        self.words, self.changed = words, changed
        self.parts: dict[str, Part] = {}
        self._seen: dict[int, object] = {}

    def visit(self, value: Any, place: _Place) -> None:
        if isinstance(value, Static):
            value, place = value.value, place._replace(is_leaf=False)
        value = unwrap(value)
        if place.depth > _MAX_DEPTH:
            return
        if is_key(value):  # Its bits do not tell which generator they are for.
            self._add("value", str(value.dtype), place.at(".dtype"))
        if place.is_leaf and (is_stored(value) or is_word(value)):
            return
        if (plain := self._plain(value, place)) is not _ABSENT:
            self._add("value", plain, place)
        elif is_array(value):
            self._add("array", value, place)
        elif package_of(type(value)) == "optax" or origin(value).startswith("optax."):
            self._add("unknown", value, place)  # An optimizer is no part of a model.
        elif not (place.in_code and id(value) in self._seen):
            self._seen[id(value)] = value
            self._open(value, place)

    def _add(
        self, kind: Kind, value: object, place: _Place, wraps: bool = False
    ) -> None:
        self.parts[place.path] = Part(
            kind, value, place.owner, place.in_code, place.is_method, wraps
        )

    def _plain(self, value: Any, place: _Place) -> Any:
        """`value` as JSON can hold it, if it is no more than a value."""
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, (*_SPELT, *_SPELT_TIMES)):
            return repr(value)
        if isinstance(value, np.generic) or (
            isinstance(value, np.ndarray) and not has_numbers(value.dtype)
        ):
            return self._plain(value.tolist(), place)
        if isinstance(value, str):
            self.words.add(value)  # It may be the key by which a setting is looked up.
            # A string that a function reads may be a password.
            return f"a string with digest {digest(value)}" if place.in_code else value
        if value is None or isinstance(value, int | float):
            return value
        if _is_dtype(value):
            return str(np.dtype(value))
        if place.is_leaf or not isinstance(value, (*_SEQUENCES, set, frozenset)):
            return _ABSENT
        if place.depth > _MAX_DEPTH:
            return None
        deeper = place.at("")
        items = [self._plain(item, deeper) for item in value]
        if any(item is _ABSENT for item in items):
            return _ABSENT
        return items if isinstance(value, _SEQUENCES) else sorted(items, key=repr)

    def _open(self, value: Any, place: _Place) -> None:
        is_node = not is_leaf(value)
        is_table = isinstance(value, Mapping) and not (is_node or value is os.environ)
        if is_table or isinstance(value, dict | FrozenDict):
            self._open_dict(value, place)
        elif type(value) in _SEQUENCES:
            if place.in_model or not place.is_leaf:
                self._add("length", len(value), place)
            for index, item in enumerate(value):
                self.visit(item, place.at(f"[{index}]"))
        elif is_node:
            self._open_node(value, place)
        elif (is_function(value) or inspect.isroutine(value)) and is_library(
            type(value)
        ):
            self._open_function(value, place)
        else:
            self._open_object(value, place)

    def _open_dict(self, value: Mapping[Any, Any], place: _Place) -> None:
        is_narrowed = not (
            place.is_leaf or self.words & _WHOLE_DICT or self.words.isdisjoint(value)
        )
        if not is_narrowed and (place.in_model or not place.is_leaf):
            self._add("length", len(value), place)
        for key, item in value.items():
            if not is_narrowed or key in self.words or is_array(item):
                self.visit(item, place.at(f"[{key!r}]"))

    def _open_function(self, function: Any, place: _Place) -> None:
        held: list[tuple[str, object]] = []
        is_bound = isinstance(function, functools.partial | types.MethodType)
        if is_own_code(function):
            code = read_code(function.__code__)
            self.words |= code.words
            self.changed |= code.changed
        elif not is_bound and _is_users(
            inner := inspect.unwrap(function, stop=_is_users)
        ):
            held = [("__wrapped__", inner)]
        if is_bound or is_own_code(function):
            held = list(references(function, narrow=True))
        self._add("function", function, place, is_bound)
        for index, (name, value) in enumerate(held):
            if not self._is_scratch(name.rpartition(".")[2], value):
                step = f".{name}" if name else f".bound[{index}]"
                self.visit(value, place.inside(step, in_code=True))

    def _is_scratch(self, name: str, value: object) -> bool:
        """Whether `value` is a counter, a log or a cache that the code itself fills."""
        kinds = (int, float, list, dict, set, collections.deque)
        return name in self.changed and isinstance(value, kinds)

    def _open_node(self, node: Any, place: _Place) -> None:
        children, treedef = jax.tree.flatten_with_path(node, lambda x: x is not node)
        is_model = callable(node) or is_instance(node, "flax.nnx", "Module")
        if not is_variable(node) and (is_model or not is_library(type(node))):
            self._add("object", node, place)
            self._visit_methods(type(node), place)
            names = {str(getattr(k[0], "idx", key_name(k[0]))) for k, _ in children}
            _, aux = cast(TreeDef, treedef).node_data()
            for name, value in _static_fields(node, names, aux):
                if not _is_incidental(name):
                    self.visit(value, place.inside(f".{name}"))
            place = place._replace(owner=place.path)
        place = place._replace(in_model=place.in_model or is_model)
        if is_interpolant(node):
            axes = {} if place.is_leaf else node._axes()
            steps = [(".coefficients", node.coefficients), (".fill", node.fill)]
            steps += axes.items()
        else:
            steps = [(jax.tree_util.keystr(keys), child) for keys, child in children]
        for step, child in steps:
            self.visit(child, place.at(step))

    def _open_object(self, value: Any, place: _Place) -> None:
        is_scope = isinstance(value, type | types.ModuleType)
        kind = value if is_scope else type(value)
        found = dict(vars(value)) if is_scope else attributes(value)
        is_linen = is_instance(value, "flax.linen", "Module")
        # The code of an installed package is not read, so any field may count.
        is_installed = is_library(kind) and package_of(kind) not in FRAMEWORKS
        has_fields = dataclasses.is_dataclass(value) and not is_scope
        is_record = has_fields and (callable(value) or is_installed)
        if is_record:
            names = {field.name for field in dataclasses.fields(value)}
            names -= {"name", "parent"} if is_linen else set()
        elif not is_library(kind) or isinstance(value, _NAMESPACES):
            names = set(found) if self.words & _WHOLE_OBJECT else self.words
        else:
            # A fitted scaler, say. Nothing is known of it but that its numbers count.
            counts = is_stored if callable(value) else is_array
            names = {
                n for n in found if not (is_scope or n[0] == "_") and counts(found[n])
            }
        is_known = callable(value) or not is_library(kind) or is_scope
        self._add("object" if is_known else "unknown", value, place)
        if not is_scope:
            self._visit_methods(kind, place)
            found = {**_class_values(kind), **found}
        for name in sorted(found.keys() & names):
            is_cached = isinstance(getattr(kind, name, None), functools.cached_property)
            if is_cached or _is_incidental(name) or self._is_scratch(name, found[name]):
                continue
            in_code = place.in_code or not is_record
            self.visit(found[name], place.inside(f".{name}", in_code=in_code))

    def _visit_methods(self, kind: type, place: _Place) -> None:
        for name, method in own_methods(kind).items():
            if name in self.words or name.startswith("__"):
                inner = place.inside(f".{name}", in_code=True, is_method=True)
                self.visit(method, inner)
            else:  # No call leads to it, but users call `encode` or `decode` directly.
                self.words |= read_code(method.__code__).words


def own_methods(kind: type) -> dict[str, types.FunctionType]:
    """The methods and properties that the user wrote, without libraries' decorators."""
    found = {}
    for name, member in _members(kind).items():
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, functools.cached_property):
            member = member.func
        is_wanted = callable(member) and not _is_bookkeeping(name)
        if is_wanted and is_own_code(
            method := inspect.unwrap(member, stop=is_own_code)
        ):
            found[name] = method
    return found


def _members(kind: type) -> dict[str, Any]:
    bases = [base for base in reversed(kind.__mro__) if not is_library(base)]
    return {name: member for base in bases for name, member in vars(base).items()}


def _class_values(kind: type) -> dict[str, object]:
    members = _members(kind).items()
    return {name: x for name, x in members if not hasattr(type(x), "__get__")}


def _is_users(function: object) -> bool:
    is_bound = isinstance(function, functools.partial | types.MethodType)
    return is_bound or is_own_code(function) or not is_library(type(function))


def _is_dtype(value: object) -> bool:
    if isinstance(value, type):
        is_jaxs = isinstance(getattr(value, "dtype", None), np.dtype)
        return is_jaxs or (issubclass(value, np.generic) and hasattr(value, "__bool__"))
    return isinstance(value, np.dtype)


def _static_fields(
    node: Any, children: set[str], aux: object
) -> Iterator[tuple[str, object]]:
    """What a node keeps in the tree's structure, by name where that can be had."""
    if isinstance(node, Layer):
        yield from node._settings().items()
    elif is_interpolant(node):
        yield from node._without_axes()._options().items()
    elif isinstance(node, functools.partial):
        yield "func", getattr(node.func, "fun", node.func)  # JAX wraps a plain partial.
    elif aux is node or is_instance(node, "flax.nnx", "Pytree"):
        yield from ((n, x) for n, x in attributes(node).items() if n not in children)
    elif (fields := getattr(node, "__dataclass_fields__", {})) and children <= {
        *fields
    }:
        yield from ((n, getattr(node, n, None)) for n in fields if n not in children)
    elif not isinstance(node, tuple) and not is_library(type(node)):
        yield "static", aux
