"""Running a function later with the variables that it saw when it was handed over.

Python looks up a closure's variables when it runs. JAX runs a rule or a pullback long
after the call, when a loop around that call has moved its variables on.
"""

import dis
import functools
import gc
from collections.abc import Iterable, Sequence
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from chainrax._support import closures
from chainrax._support.jax_internals.traces import is_tracer
from chainrax._support.leaves import is_array

# Enough for a function that captures an object that holds a model.
_SEARCH_DEPTH = 10


class Bindings:
    """What the variables captured by some functions hold now."""

    def __init__(self, functions: Iterable[object]) -> None:
        self._cells: dict[int, tuple[CellType, object]] = {}
        self._functions: list[FunctionType] = []
        for function in functions:
            self._record(function)

    def _record(self, value: object) -> None:
        if isinstance(value, FunctionType):
            self._functions.append(value)
            for _, cell, contents in closures.variables(value):
                if id(cell) not in self._cells:
                    self._cells[id(cell)] = cell, contents
                    self._record(contents)
        elif isinstance(value, functools.partial):
            for part in closures.held(value):
                self._record(part)
        elif _has_rules(value):
            self._record(vars(value)["primal"])

    def restore(self, values: Sequence[Any]) -> Sequence[Any]:
        """The same values, or copies of the functions if a variable has moved on."""
        moved = {key for key, pair in self._cells.items() if _has_moved(*pair)}
        if moved:
            # A variable that a function assigns itself, such as a counter, is shared.
            moved -= {id(cell) for f in self._functions for cell in _assigned_cells(f)}
        if not moved:
            return values
        fresh = {
            key: CellType()
            for key, (_, value) in self._cells.items()
            if key in moved or callable(value)
        }
        for key, cell in fresh.items():
            cell.cell_contents = _with_cells(self._cells[key][1], fresh)
        return [_with_cells(value, fresh) for value in values]


def own_tracers(function: Any) -> list[Any]:
    """The tracers that are the variables and defaults of a function or a partial."""
    found = [value for value in closures.held(function) if is_tracer(value)]
    is_partial = isinstance(function, functools.partial)
    return found + own_tracers(function.func) if is_partial else found


def reaches_tracer(function: object) -> bool:
    """Whether a function captures a tracer, perhaps inside other objects."""
    level = [function]
    seen: set[int] = set()
    for _ in range(_SEARCH_DEPTH):
        if any(map(is_tracer, level)):
            return True
        fresh = {id(value): value for value in level if id(value) not in seen}
        seen.update(fresh)
        level = [part for value in fresh.values() for part in _parts(value)]
    return False


def _parts(value: object) -> Sequence[object]:
    if isinstance(value, FunctionType):
        return closures.held(value)  # and not its globals, which reach everything
    is_opaque = is_array(value) or isinstance(value, type | ModuleType | FrameType)
    return [] if is_opaque else gc.get_referents(value)


def _has_rules(value: object) -> bool:
    return hasattr(type(value), "def_rrule")


def _has_moved(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is not value
    except ValueError:
        return True


def _assigned_cells(function: FunctionType) -> list[CellType]:
    names = _assigned_names(function.__code__)
    return [x.cell for x in closures.variables(function) if x.name in names]


@functools.lru_cache(maxsize=256)
def _assigned_names(code: CodeType) -> frozenset[str]:
    own = [op.argval for op in dis.get_instructions(code) if op.opname == "STORE_DEREF"]
    inner = [_assigned_names(c) for c in code.co_consts if isinstance(c, CodeType)]
    return frozenset(own).union(*inner)


def _with_cells(value: Any, fresh: dict[int, CellType]) -> Any:
    """A copy of a function that reads the `fresh` cells in place of its own."""
    if isinstance(value, FunctionType) and value.__closure__:
        cells = tuple(fresh.get(id(cell), cell) for cell in value.__closure__)
        copy: Any = FunctionType(
            value.__code__, value.__globals__, None, value.__defaults__, cells
        )
        copy.__kwdefaults__ = value.__kwdefaults__
        copy.__name__, copy.__qualname__ = value.__name__, value.__qualname__
        vars(copy).update(vars(value))
        return copy
    if type(value) is functools.partial:
        function, *args = (_with_cells(x, fresh) for x in (value.func, *value.args))
        keywords = {key: _with_cells(x, fresh) for key, x in value.keywords.items()}
        return functools.partial(function, *args, **keywords)
    if _has_rules(value):
        copy = object.__new__(type(value))
        vars(copy).update(vars(value), primal=_with_cells(value.primal, fresh))
        return copy
    return value
