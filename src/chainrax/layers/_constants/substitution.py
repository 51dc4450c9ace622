"""A copy of any value in which some objects are exchanged, however deep they lie."""

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
from flax.core import FrozenDict

from chainrax._support import closures
from chainrax._support.parameters import is_variable
from chainrax.layers._constants.captures import (
    is_importable,
    is_library,
    is_users_object,
)
from chainrax.layers._constants.fingerprint import attributes
from chainrax.layers._constants.static_function import StaticFunction

Value = TypeVar("Value")
_Opened = tuple[Sequence[object], Callable[[list[Any]], object]]


def substituted(value: Value, new: Mapping[int, object]) -> Value:
    """`value` with `new[id(x)]` for each `x` in it. What holds none is not copied.

    Globals and the insides of a library's objects stay as they are.
    """
    done: dict[int, Any] = dict(new)

    def visit(item: Any) -> Any:
        if id(item) not in done:
            done[id(item)] = item  # for a cycle that leads back here
            visited.append(item)
            parts, rebuild = _open(item)
            changed = list(map(visit, parts))
            if not all(map(operator.is_, changed, parts)):
                with contextlib.suppress(TypeError):  # A class written in C refuses.
                    done[id(item)] = rebuild(changed)
        return done[id(item)]

    visited: list[object] = []  # Kept alive, so that no id is used twice.
    return visit(value)


def _open(item: Any) -> _Opened:
    """The parts of `item`, and how to make another from new ones."""
    kind = type(item)
    if kind in (dict, FrozenDict):
        return list(item.values()), lambda xs: kind(dict(zip(item, xs, strict=True)))
    if isinstance(item, StaticFunction):
        return [item.__wrapped__], lambda parts: StaticFunction(*parts)
    if isinstance(item, functools.partial):
        held = item.func, item.args, item.keywords
        return held, lambda parts: kind(parts[0], *parts[1], **parts[2])
    if isinstance(item, types.MethodType):
        return (item.__func__, item.__self__), lambda parts: kind(*parts)
    if isinstance(item, types.FunctionType) and not (
        is_importable(item) and is_library(item)
    ):
        values = [variable.value for variable in closures.variables(item)]
        bound = item.__defaults__, item.__kwdefaults__, values
        return bound, lambda parts: _with_closure(item, *parts)
    is_node = not jax.tree_util.all_leaves([item]) and not is_variable(item)
    is_container = isinstance(item, tuple | list | Mapping)
    if is_node and (is_container or not hasattr(item, "__dict__")):
        children, treedef = jax.tree.flatten(item, lambda x: x is not item)
        return children, functools.partial(jax.tree.unflatten, treedef)
    if is_node or is_users_object(item):
        # A cached value may have been worked out from what is now exchanged.
        found = {
            name: value
            for name, value in attributes(item).items()
            if not isinstance(getattr(kind, name, None), functools.cached_property)
        }
        return [found], lambda parts: _with_attributes(kind, *parts)
    return (), lambda _: item


def _with_closure(
    function: types.FunctionType,
    defaults: tuple[object, ...] | None,
    keywords: dict[str, object] | None,
    values: list[object],
) -> types.FunctionType:
    # The other cells stay shared, so that `nonlocal` goes on working.
    new = {
        id(old.cell): types.CellType(value)
        for old, value in zip(closures.variables(function), values, strict=True)
        if value is not old.value
    }
    cells = tuple(new.get(id(cell), cell) for cell in function.__closure__ or ())
    duplicate = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, defaults, cells
    )
    duplicate.__kwdefaults__, duplicate.__qualname__ = keywords, function.__qualname__
    vars(duplicate).update(vars(function))
    return duplicate


def _with_attributes(kind: type, found: dict[str, object]) -> object:
    duplicate: object = (kind if kind is types.SimpleNamespace else object).__new__(
        kind
    )
    for name, value in found.items():
        if isinstance(getattr(kind, name, None), types.MemberDescriptorType):
            object.__setattr__(duplicate, name, value)
        else:
            vars(duplicate)[name] = value
    return duplicate
