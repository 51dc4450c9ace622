"""Looking inside a function, at everything that it refers to."""

import argparse
import dis
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from chainrax._support import closures

_CONTAINERS = (tuple, list, set, frozenset)
_SCOPES = {
    "LOAD_DEREF": "cell",
    "LOAD_GLOBAL": "global",
    "LOAD_NAME": "global",
    "IMPORT_NAME": "import",
}
_ABSENT = object()


def function_name(function: Any) -> str:
    """A short name for messages and reprs."""
    if isinstance(function, functools.partial):
        return f"partial({function_name(function.func)}, ...)"
    return getattr(function, "__name__", None) or repr(function)


def find_captured(value: Any, wanted: Callable[[Any], bool]) -> tuple[str, Any] | None:
    """The name and value of something `wanted` that `value` is, holds or refers to."""
    pending, seen = [("", value)], {}
    while pending:
        name, item = pending.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if wanted(item):
            return name, item
        pending += [(inner or name, part) for inner, part in parts_of(item, value)]
    return None


def parts_of(item: Any, root: object) -> Iterator[tuple[str, Any]]:
    """What `item` holds or refers to, on a search that started at `root`."""
    if isinstance(item, Mapping):
        yield from (("", part) for part in item.values())
    elif isinstance(item, _CONTAINERS):
        yield from (("", part) for part in item)
    elif is_function(item):
        # Following every library's globals would walk half of the interpreter.
        near = getattr(item, "__module__", None) == getattr(root, "__module__", None)
        if near or not is_importable(item) or not is_library(item):
            yield from references(item)
    elif not isinstance(item, type | types.ModuleType) and not is_library(type(item)):
        yield from getattr(item, "__dict__", {}).items()


def package_of(item: Any) -> str:
    """The top-level package of a module, a class or a function."""
    name = "__name__" if isinstance(item, types.ModuleType) else "__module__"
    return (getattr(item, name, None) or "").partition(".")[0]


def is_library(item: Any) -> bool:
    """Whether a module, a class or a function is installed, and not the user's own."""
    package = package_of(item)
    if package in sys.stdlib_module_names:
        return item is not types.SimpleNamespace
    location = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == "chainrax" or "-packages" in location


def is_users_object(value: object) -> bool:
    """Whether `value` is an instance of a class of the user's, or a namespace."""
    if isinstance(value, type | types.ModuleType):
        return False
    return isinstance(value, argparse.Namespace) or not is_library(type(value))


def is_function(value: Any) -> bool:
    """Whether `value` is a function, or a wrapper around one."""
    kinds = (types.FunctionType, types.MethodType, functools.partial)
    return isinstance(value, kinds) or (
        callable(value)
        and not isinstance(value, type)
        and "__wrapped__" in getattr(value, "__dict__", ())
    )


def is_importable(function: Any) -> bool:
    """Whether `function` is what its own module and name refer to."""
    found = sys.modules.get(getattr(function, "__module__", None) or "")
    path = getattr(function, "__qualname__", None) or getattr(function, "__name__", "?")
    for name in path.split("."):
        found = getattr(found, name, None)
    return found is function


def references(function: Any, *, narrow: bool = False) -> Iterator[tuple[str, Any]]:
    """Everything but its code that decides what `function` computes.

    With `narrow`, code that reads `settings.scale` refers to that value alone, and not
    to all of `settings`.
    """
    yield from closures.bound(function)
    if isinstance(function, types.FunctionType):
        scopes: dict[str, Mapping[str, Any]] = {
            "cell": {x.name: x.value for x in closures.variables(function)},
            "global": function.__globals__,
            "import": sys.modules if narrow else {},
        }
        for scope, name, *attributes in _reads(function.__code__):
            found = scopes[scope].get(name, _ABSENT)
            # A library that the function imports may be loaded only by its first call.
            if found is not _ABSENT and not (scope == "import" and is_library(found)):
                yield _follow(name, found, attributes if narrow else ())
    elif not isinstance(function, functools.partial | types.MethodType):
        yield "", function.__wrapped__


def _follow(path: str, value: object, attributes: Sequence[str]) -> tuple[str, object]:
    """Read attributes as far as that runs no property, which might have an effect."""
    for name in attributes:
        if isinstance(value, types.ModuleType):
            found = getattr(value, name, _ABSENT)
        else:
            found = inspect.getattr_static(value, name, _ABSENT)
            if hasattr(type(found), "__get__"):
                found = _ABSENT
        if found is _ABSENT:
            break
        path, value = f"{path}.{name}", found
    return path, os.environ if value is os.getenv else value


@functools.lru_cache(maxsize=1024)
def _reads(code: types.CodeType) -> tuple[tuple[str, ...], ...]:
    """The outer names that `code` reads, such as `("global", "settings", "scale")`."""
    reads: list[list[str]] = []
    last: list[str] = []
    for step in dis.get_instructions(code):
        if step.opname in _SCOPES:
            reads.append(last := [_SCOPES[step.opname], step.argval])
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            last.append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            last = []
    inner = [_reads(c) for c in code.co_consts if isinstance(c, types.CodeType)]
    return tuple(sorted(set(map(tuple, reads)).union(*inner)))
