"""Running a function later with the variables that it saw when it was handed over.

Python looks up a function's variables and globals when it runs. JAX runs a rule or a
pullback long after the call, when a loop around that call has moved them on.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from types import CellType, FunctionType
from typing import Any

from chainrax._support import closures
from chainrax._support.jax_internals.traces import is_tracer
from chainrax._support.leaves import is_array
from chainrax._support.readings import Readings, is_library, names_of, shallow_copy

# Enough for a function that captures a large model, but not for all of a data set.
_SEARCH_LIMIT = 100_000


class Bindings:
    """What some functions' variables, globals and settings hold now.

    Args:
        values: The functions, and other objects that they will be given.
    """

    def __init__(self, values: Sequence[object]) -> None:
        self._cells: dict[int, tuple[CellType, object]] = {}
        self._functions: dict[int, FunctionType] = {}
        self._objects: list[object] = []
        for value in values:
            self._record(value)
        self._readings = Readings(list(self._functions.values()), self._objects)

    def _record(self, value: object) -> None:
        if isinstance(value, FunctionType):
            if id(value) not in self._functions:
                self._record_function(value)
        elif isinstance(value, functools.partial):
            for part in closures.held(value):
                self._record(part)
        elif _has_rules(value):
            self._record(vars(value)["primal"])
        elif value is not None:
            self._objects.append(value)

    def _record_function(self, function: FunctionType) -> None:
        self._functions[id(function)] = function
        for _, cell, contents in closures.variables(function):
            if id(cell) not in self._cells:
                self._cells[id(cell)] = cell, contents
                self._record(contents)
        for helper in _helpers(function).values():
            self._record(helper)

    def restore(self, values: Sequence[Any]) -> Sequence[Any]:
        """The same values, or copies of them if anything has changed since."""
        moved = {key for key, pair in self._cells.items() if _has_moved(*pair)}
        if moved:
            # A variable that a function assigns itself, such as a counter, is shared.
            functions = self._functions.values()
            moved -= {id(cell) for f in functions for cell in _assigned_cells(f)}
        changed = self._readings.changed()
        if not (moved or changed):
            return values
        fresh = {
            key: CellType()
            for key, (_, value) in self._cells.items()
            if key in moved or callable(value) or id(value) in changed
        }
        past = _Past(fresh, changed, self._functions.values())
        for key, cell in fresh.items():
            cell.cell_contents = past.of(self._cells[key][1])
        return list(map(past.of, values))


def _helpers(function: FunctionType) -> dict[str, object]:
    """The functions of its own module that a user's function names."""
    namespace = function.__globals__
    if is_library(namespace):
        return {}
    named = {name: namespace.get(name) for name in names_of(function.__code__).read}
    return {
        name: value
        for name, value in named.items()
        if _has_rules(value)
        or (isinstance(value, FunctionType) and value.__globals__ is namespace)
    }


def own_tracers(function: Any) -> list[Any]:
    """The tracers that are the variables and defaults of a function or a partial."""
    found = [value for value in closures.held(function) if is_tracer(value)]
    is_partial = isinstance(function, functools.partial)
    return found + own_tracers(function.func) if is_partial else found


def reaches_tracer(function: object) -> bool:
    """Whether a function captures a tracer, perhaps inside other objects."""
    parts = closures.reachable([function], is_array)
    return any(map(is_tracer, itertools.islice(parts, _SEARCH_LIMIT)))


def _has_rules(value: object) -> bool:
    return hasattr(type(value), "def_rrule")


def _has_moved(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is not value
    except ValueError:
        return True


def _assigned_cells(function: FunctionType) -> list[CellType]:
    stores = names_of(function.__code__).stores
    own = closures.variables(function)
    return [x.cell for x in own if ("STORE_DEREF", x.name) in stores]


class _Past:
    """Makes copies that see old values. The user's own objects are never written to.

    Args:
        cells: By the id of a closure's cell, the one to read in its place.
        changed: By the id of a dict or an object, its entries as they were.
        functions: All that will be run.
    """

    def __init__(
        self,
        cells: dict[int, CellType],
        changed: dict[int, dict[str, Any]],
        functions: Iterable[FunctionType],
    ) -> None:
        self._cells, self._changed = cells, changed
        self._copies: dict[int, Any] = {}
        # A helper must be copied to see copied globals, and those must hold its copy.
        for function in functions:
            if (old := changed.get(id(function.__globals__))) is not None:
                old.update(_helpers(function) | old)

    def of(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, FunctionType):
            return self._function(value)
        if type(value) is functools.partial:
            function, *args = map(self.of, (value.func, *value.args))
            keywords = {key: self.of(x) for key, x in value.keywords.items()}
            return functools.partial(function, *args, **keywords)
        old = self._changed.get(id(value))
        if _has_rules(value):
            old = {"primal": value.primal}
        if old is None:
            return value
        # Known before it is filled, since what it holds may lead back to it.
        self._copies[id(value)], entries = shallow_copy(value)
        entries.update({name: self.of(x) for name, x in old.items()})
        return self._copies[id(value)]

    def _function(self, function: FunctionType) -> FunctionType:
        namespace = self.of(function.__globals__)
        if namespace is function.__globals__ and not function.__closure__:
            return function
        cells = tuple(self._cells.get(id(c), c) for c in function.__closure__ or ())
        copy = FunctionType(
            function.__code__, namespace, None, function.__defaults__, cells
        )
        copy.__kwdefaults__ = function.__kwdefaults__
        copy.__name__, copy.__qualname__ = function.__name__, function.__qualname__
        vars(copy).update(vars(function))
        return copy
