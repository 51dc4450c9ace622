"""Functions as static data: equal when built alike, and never hiding parameters."""

import dis
import functools
import hashlib
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

_CONTAINERS = (tuple, list, set, frozenset)


class StaticFunction:
    """A function that equals another with the same code and captured values.

    JAX compares static data to match tree structures and to reuse compiled programs.
    Python compares functions by identity, so two builds of one model would differ.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function
        # Taken once: the next turn of a loop may rebind a captured variable.
        self._key = _fingerprint(function, ())
        self._hash = hash(self._key)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, StaticFunction):
            return self._key == other._key
        return other is self.__wrapped__

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return StaticFunction, (self.__wrapped__,)

    def __repr__(self) -> str:
        return function_name(self.__wrapped__)


def comparable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` if building it again would give an unequal object."""
    if _is_importable(function) or not _is_function(function):
        return function
    return StaticFunction(function)


def unwrap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Undo `comparable`."""
    return function.__wrapped__ if isinstance(function, StaticFunction) else function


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
    elif _is_function(item):
        # Following every library's globals would walk half of the interpreter.
        near = getattr(item, "__module__", None) == getattr(root, "__module__", None)
        if near or not _is_importable(item) or not _is_library(item):
            yield from _references(item)
    elif not isinstance(item, type | types.ModuleType) and not _is_library(type(item)):
        yield from getattr(item, "__dict__", {}).items()


def _is_library(item: Any) -> bool:
    package = (getattr(item, "__module__", None) or "").partition(".")[0]
    if package in sys.stdlib_module_names:
        return item is not types.SimpleNamespace
    location = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == "chainrax" or "-packages" in location


def _is_function(value: Any) -> bool:
    kinds = (types.FunctionType, types.MethodType, functools.partial)
    return isinstance(value, kinds) or (
        callable(value)
        and not isinstance(value, type)
        and "__wrapped__" in getattr(value, "__dict__", ())
    )


def _is_importable(function: Any) -> bool:
    """Whether `function` is what its own module and name refer to."""
    found = sys.modules.get(getattr(function, "__module__", None) or "")
    for name in getattr(function, "__qualname__", "<none>").split("."):
        found = getattr(found, name, None)
    return found is function


def _references(function: Any) -> Iterator[tuple[str, Any]]:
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


class _Identity:
    """Compares any object by identity, and keeps it alive so that its id stays its."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _fingerprint(value: Any, parents: tuple[int, ...]) -> Any:
    """A hashable stand-in that is equal only for values that behave alike."""
    if id(value) in parents:
        return "cycle", parents.index(id(value))
    parents = (*parents, id(value))

    def of_pairs(pairs: Any) -> Hashable:
        return tuple((name, _fingerprint(part, parents)) for name, part in pairs)

    if isinstance(value, StaticFunction):
        return value._key
    if isinstance(value, jax.core.Tracer):
        return _Identity(value)
    if isinstance(value, jax.Array | np.ndarray):
        return _array_fingerprint(value)
    if isinstance(value, dict):
        return type(value), of_pairs(value.items())
    if isinstance(value, tuple | list):
        return type(value), of_pairs(enumerate(value))
    if _is_function(value) and not _is_importable(value):
        if isinstance(value, types.FunctionType):
            return value.__code__, of_pairs(_references(value))
        if isinstance(value, types.MethodType | functools.partial | _JITTED):
            return type(value), of_pairs(_references(value))
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return type(value), value


_JITTED = type(jax.jit(abs))


def _array_fingerprint(array: jax.Array | np.ndarray) -> Hashable:
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            return str(array.dtype), _array_fingerprint(jax.random.key_data(array))
    digest = hashlib.sha256(np.asarray(array).tobytes()).digest()
    return str(array.dtype), array.shape, digest
