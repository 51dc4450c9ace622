"""The globals and the settings that functions read, and copies of how they were.

A function's code lists the names that it uses. So only those entries of its globals,
and of the objects and dicts within its reach, need to be remembered.
"""

import contextlib
import copy
import dis
import functools
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

# As in `config.optimizer.scale`.
_DEPTH = 2
_PLAIN = (int, float, complex, str, tuple, np.ndarray, np.generic, jax.Array)
_LIBRARIES = ("jax", "numpy", "chainrax")


class Names(NamedTuple):
    """What some code, and the code of the functions inside it, uses.

    Attributes:
        read: Globals, attributes, and strings that may be keys.
        stores: For each kind of assignment, such as "STORE_ATTR", what it assigns.
    """

    read: frozenset[str]
    stores: frozenset[tuple[str, object]]


@functools.lru_cache(maxsize=1024)
def names_of(code: CodeType) -> Names:
    """The names in `code`."""
    inner = [names_of(c) for c in code.co_consts if isinstance(c, CodeType)]
    read = [*code.co_names, *(c for c in code.co_consts if isinstance(c, str))]
    stores = [
        (op.opname, op.argval)
        for op in dis.get_instructions(code)
        if op.opname in ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR")
    ]
    return Names(
        frozenset(read).union(*(x.read for x in inner)),
        frozenset(stores).union(*(x.stores for x in inner)),
    )


def is_library(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of a module that holds no user's settings."""
    return str(namespace.get("__name__")).partition(".")[0] in _LIBRARIES


class Readings:
    """What the entries that some functions name hold now.

    An entry that they assign themselves, such as a counter, is left out.
    """

    def __init__(self, functions: list[FunctionType], reach: Iterable[object]) -> None:
        self._holders: dict[int, tuple[object, dict[str, Any], dict[str, Any]]] = {}
        own = [f for f in functions if not is_library(f.__globals__)]
        if not own:
            return
        names = [names_of(f.__code__) for f in own]
        stores = frozenset().union(*(x.stores for x in names))
        kinds = {kind for kind, _ in stores}
        self._names = frozenset().union(*(x.read for x in names))
        self._names -= {name for kind, name in stores if kind != "STORE_DEREF"}
        self._with_dicts = "STORE_SUBSCR" not in kinds
        for namespace in (f.__globals__ for f in own):
            if "STORE_GLOBAL" not in kinds:  # A copy of the globals would lose that.
                self._remember(namespace, namespace, _DEPTH + 1)
        for value in reach:
            self._visit(value, _DEPTH)

    def _visit(self, value: object, depth: int) -> None:
        if type(value) is dict:
            entries = value if self._with_dicts else None
        elif isinstance(value, (*_PLAIN, FunctionType, type)):
            return
        else:
            entries = getattr(value, "__dict__", None)
        # The copy of an object that owns a resource would release it.
        if type(entries) is not dict or hasattr(value, "__del__"):
            return
        if not (isinstance(value, ModuleType) and is_library(entries)):
            self._remember(value, entries, depth)

    def _remember(self, holder: object, entries: dict[str, Any], depth: int) -> None:
        if id(holder) in self._holders:
            return
        values = {name: entries[name] for name in self._names if name in entries}
        if values:
            self._holders[id(holder)] = holder, entries, values
        for value in values.values() if depth > 1 else ():
            self._visit(value, depth - 1)

    def changed(self) -> dict[int, dict[str, Any]]:
        """By the id of each holder that has changed, the entries as they were."""
        found: dict[int, dict[str, Any]] = {}
        for key, (_, entries, values) in self._holders.items():
            # None is what a lazy cache starts as, and that must not be undone.
            old = {
                name: value
                for name, value in values.items()
                if entries.get(name) is not value and value is not None
            }
            if old:
                found[key] = old
        # What holds a changed object must be copied too, to hold the object's copy.
        for _ in range(_DEPTH if found else 0):
            for key, (_, _, values) in self._holders.items():
                if inner := {n: x for n, x in values.items() if id(x) in found}:
                    found[key] = inner | found.get(key, {})
        return found


def shallow_copy(holder: Any) -> tuple[Any, dict[str, Any]]:
    """A copy of a dict, a module or an object, and the dict of its entries."""
    if type(holder) is dict:
        return (twin := dict(holder)), twin
    with contextlib.suppress(Exception):
        if vars(twin := copy.copy(holder)) is not vars(holder):
            return twin, vars(twin)
    # `copy.copy` refuses a module, and some objects answer it with themselves.
    make: Any = ModuleType.__new__ if isinstance(holder, ModuleType) else object.__new__
    twin = make(type(holder))
    vars(twin).update(vars(holder))
    return twin, vars(twin)
