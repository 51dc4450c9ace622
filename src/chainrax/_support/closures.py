"""The one step from a function to what it holds. Each caller goes to its own depth."""

import collections
import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from types import CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import NamedTuple


class Variable(NamedTuple):
    """A variable that a function closes over, and what it holds now."""

    name: str
    cell: CellType
    value: object


def variables(function: object) -> Iterator[Variable]:
    """The variables of a Python function's closure. Other callables have none."""
    if not isinstance(function, FunctionType):
        return
    cells = function.__closure__ or ()
    for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
        try:
            value = cell.cell_contents
        except ValueError:  # The enclosing function has not assigned it yet.
            continue
        yield Variable(name, cell, value)


def bound(function: object) -> Iterator[tuple[str, object]]:
    """What was given to a function ahead of its call, by name where it has one.

    That is a function's defaults, and the function and arguments of a partial or a
    method. Unlike a variable, none of these can change later.
    """
    if isinstance(function, functools.partial):
        yield from (("", part) for part in (function.func, *function.args))
        yield from function.keywords.items()
    elif isinstance(function, MethodType):
        yield from (("", function.__func__), ("self", function.__self__))
    elif isinstance(function, FunctionType):
        yield from (("", default) for default in function.__defaults__ or ())
        yield from (function.__kwdefaults__ or {}).items()


def held(function: object) -> list[object]:
    """All that a function holds itself: what is bound, and then its variables."""
    return [x for _, x in bound(function)] + [x.value for x in variables(function)]


def reachable(
    roots: Iterable[object], is_opaque: Callable[[object], bool]
) -> Iterator[object]:
    """What `roots` hold at any depth, nearest first, without looking into the opaque.

    A function's globals are left out, since they reach half of the interpreter.
    """
    queue, seen = collections.deque(roots), {}
    while queue:
        if id(value := queue.popleft()) in seen:
            continue
        seen[id(value)] = value  # kept, or its id could be used again
        yield value
        if isinstance(value, FunctionType):
            queue += held(value)
        elif not (isinstance(value, type | ModuleType | FrameType) or is_opaque(value)):
            queue += gc.get_referents(value)
