"""Pickling a `CustomRule` as its pickler would pickle a function.

`pickle` stores a script's function by name, and cloudpickle stores its code. An object
cannot tell which of them is asking, so a rule hands over two real functions instead.
"""

import pkgutil
import types
from collections.abc import Callable
from typing import Any


def is_found_by_name(value: Any) -> bool:
    """Whether importing the module and the name of `value` gives that very object."""
    try:
        name = getattr(value, "__qualname__", value.__name__)
        return pkgutil.resolve_name(f"{value.__module__}:{name}") is value
    except (AttributeError, ImportError, ValueError):
        return False


def stand_in(owner: Any, name: str) -> Callable[[], None]:
    """An empty function that is named as the attribute `name` of `owner`."""
    # Without this module's globals and file, whose names would go into the pickle.
    code = (lambda: None).__code__.replace(co_filename="chainrax")
    function = types.FunctionType(code, {}, name)
    function.__module__ = owner.__module__
    function.__qualname__ = f"{owner.__qualname__}.{name}"
    return function


def owner_of(function: Callable[[], None]) -> Any:
    """The owner of a stand-in that was unpickled by name, and None for a copy."""
    if not is_found_by_name(function):
        return None
    owner = function.__qualname__.rpartition(".")[0]
    return pkgutil.resolve_name(f"{function.__module__}:{owner}")
