"""Pickling functions that cannot pickle themselves, such as `jax.nn.relu`.

A function under `jax.jit` or `jax.custom_jvp` pickles the plain function inside it,
whose name belongs to the wrapper. So the wrapper's own name is stored instead.
"""

import dataclasses
import functools
import pkgutil
import sys
from typing import Any

from flax.core import FrozenDict

from chainrax.layers._constants.captures import is_importable, package_of

# JAX's functions name private modules, which a later version may not have.
_PUBLIC_MODULES = ("jax.nn", "jax.numpy", "jax.lax", "jax.scipy.special")


@dataclasses.dataclass(frozen=True)
class _Call:
    """Is unpickled as `function(*args)`."""

    function: Any
    args: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.args

    def __call__(self) -> None:
        """`functools.partial` takes only what can be called."""


def picklable(value: Any) -> Any:
    """A stand-in that is unpickled as `value`."""
    if type(value) is tuple:
        return tuple(map(picklable, value))
    if type(value) is FrozenDict:
        return _Call(FrozenDict, ({k: picklable(v) for k, v in value.items()},))
    if type(value) is functools.partial and not vars(value):
        keywords = {name: picklable(v) for name, v in value.keywords.items()}
        return functools.partial(*picklable((value.func, *value.args)), **keywords)
    if callable(value) and (name := _importable_name(value)):
        return _Call(pkgutil.resolve_name, (name,))
    return value


def _importable_name(function: Any) -> str | None:
    name = getattr(function, "__name__", "")
    for module in _PUBLIC_MODULES:
        if getattr(sys.modules.get(module), "__dict__", {}).get(name) is function:
            return f"{module}:{name}"
    # What a script defines is left to cloudpickle, since another process lacks it.
    is_wrapped = package_of(function.__class__) in ("jax", "jaxlib")
    if is_wrapped and is_importable(function) and function.__module__ != "__main__":
        return f"{function.__module__}:{function.__qualname__}"
    return None
