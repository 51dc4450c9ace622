"""Running a function later with the variables that it saw when it was handed over.

Python looks up a closure's variables when it runs. JAX runs a rule or a pullback long
after the call, when a loop around that call has moved its variables on.
"""

import contextlib
import dis
import functools
import gc
from collections.abc import Iterable, Sequence
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import jax

from chainrax._support.jax_internals import is_tracer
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
            for cell in value.__closure__ or ():
                if id(cell) not in self._cells:
                    with contextlib.suppress(ValueError):  # It is not assigned yet.
                        self._cells[id(cell)] = cell, cell.cell_contents
                        self._record(cell.cell_contents)
        elif isinstance(value, functools.partial):
            for part in (value.func, *value.args):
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


def own_tracers(function: object) -> list[jax.Array]:
    """The tracers that are the variables and defaults of a function or a partial."""
    if isinstance(function, functools.partial):
        values = [
            *function.args,
            *function.keywords.values(),
            *own_tracers(function.func),
        ]
    elif isinstance(function, FunctionType):
        cells = gc.get_referents(*function.__closure__ or ())
        values = [*cells, *(function.__defaults__ or ())]
    else:
        return []
    return list(filter(is_tracer, values))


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
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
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
    pairs = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [cell for name, cell in pairs if name in names]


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
        return functools.partial(function, *args, **value.keywords)
    if _has_rules(value):
        copy = object.__new__(type(value))
        vars(copy).update(vars(value), primal=_with_cells(value.primal, fresh))
        return copy
    return value
