"""Looking inside a function, at everything that it refers to."""

import dis
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_CONTAINERS = (tuple, list, set, frozenset)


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
        pending += [(inner or name, part) for inner, part in _parts(item, value)]
    return None


def _parts(item: Any, root: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(item, Mapping):
        yield from (("", part) for part in item.values())
    elif isinstance(item, _CONTAINERS):
        yield from (("", part) for part in item)
    elif is_function(item):
        # Following every library's globals would walk half of the interpreter.
        near = getattr(item, "__module__", None) == getattr(root, "__module__", None)
        if near or not is_importable(item) or not _is_library(item):
            yield from references(item)
    elif not isinstance(item, type | types.ModuleType) and not _is_library(type(item)):
        yield from getattr(item, "__dict__", {}).items()


def _is_library(item: Any) -> bool:
    package = (getattr(item, "__module__", None) or "").partition(".")[0]
    if package in sys.stdlib_module_names:
        return item is not types.SimpleNamespace
    location = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == "chainrax" or "-packages" in location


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
    for name in getattr(function, "__qualname__", "<none>").split("."):
        found = getattr(found, name, None)
    return found is function


def references(function: Any) -> Iterator[tuple[str, Any]]:
    """Everything but its code that decides what `function` computes."""
    if isinstance(function, functools.partial):
        yield from (("", part) for part in (function.func, *function.args))
        yield from function.keywords.items()
    elif isinstance(function, types.MethodType):
        yield from (("", function.__func__), ("self", function.__self__))
    elif isinstance(function, types.FunctionType):
        yield from (("", default) for default in function.__defaults__ or ())
        yield from (function.__kwdefaults__ or {}).items()
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            yield name, cell.cell_contents if cell != types.CellType() else cell
        for name in _global_names(function.__code__):
            if name in function.__globals__:
                yield name, function.__globals__[name]
    else:
        yield "", function.__wrapped__


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    names = {i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names.update(_global_names(inner))
    return tuple(sorted(names))
