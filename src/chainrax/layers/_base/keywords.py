"""Handing a random key, and keywords such as `mask`, to the layers that take them."""

import contextlib
import dis
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from chainrax._support.leaves import is_array
from chainrax._support.messages import describe, name_of
from chainrax._support.parameters import is_frozen, is_instance
from chainrax.layers._base.entries import as_given
from chainrax.layers._base.layer import Layer
from chainrax.layers._base.layer_path import current_path, locate
from chainrax.layers._base.nodes import is_leaf
from chainrax.layers._constants.captures import (
    is_importable,
    is_library,
    parts_of,
    references,
)
from chainrax.layers._constants.static_function import unwrap

_Parameters = dict[str, inspect.Parameter]
_ANY = "**"
_KEY_MAKERS = ("split", "fold_in")
# Reading a signature takes as long as calling a small layer.
_signatures: weakref.WeakKeyDictionary[object, _Parameters] = (
    weakref.WeakKeyDictionary()
)


def check_key(where: str, key: Any) -> None:
    """Refuse anything but one key, of either of JAX's kinds."""
    if not is_array(key) or not (
        (jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0)
        or (key.dtype == np.uint32 and key.ndim == 1)
    ):
        raise TypeError(
            f"{where}: key must be a random key, but is {describe(key)}. Make one with "
            "jax.random.key(seed)."
        )


def check_keywords(owner: Any, options: Mapping[str, object]) -> None:
    """Refuse a keyword that none of the layers inside `owner` takes."""
    for name in options:
        if not any(_takes(layer, name) for layer in owner._inner_layers()):
            raise TypeError(
                f"{locate(owner)} got the keyword {name!r}, which no layer in it "
                "takes. Check its spelling, or give a layer such a parameter."
            )


def keywords_for(
    layer: object, key: jax.Array | None, options: Mapping[str, object]
) -> dict[str, object]:
    """The keywords to call `layer` with: those for which it has a parameter."""
    called = _called(layer)
    taken = {name: value for name, value in options.items() if _takes(called, name)}
    for name in options.keys() - taken.keys():
        if inner := _find(called, name, functools.partial(_declares, name=name)):
            raise _deaf_error(called, inner, name, "it would never arrive")
    if _binds(called, "key"):
        return taken
    parameters = _parameters(called)
    if "key" in parameters:
        if key is not None and _ignores_key(called):
            _refuse_unused_key(called)
        is_needed = parameters["key"].default is inspect.Parameter.empty
        return taken | {"key": key} if key is not None or is_needed else taken
    if key is None or (inner := _find(called, "key", _is_random)) is None:
        return taken
    if _ANY in parameters:
        return taken | {"key": key}
    raise _deaf_error(called, inner, "key", "nothing would be drawn")


def _deaf_error(layer: object, inner: object, name: str, result: str) -> TypeError:
    place = f" at {current_path()}" if current_path().path else ""
    return TypeError(
        f"{name_of(layer)}{place} holds a {type(inner).__name__} but takes no {name}, "
        f"so {result}. Give it a parameter `{name}=None`, and pass the {name} on."
    )


def _ignores_key(layer: object) -> bool:
    if not getattr(type(layer), "_is_users", False):
        return False
    code = getattr(inspect.unwrap(type(layer).__call__), "__code__", None)
    return code is not None and not _mentions(code, "key")


@functools.lru_cache(maxsize=1024)
def _mentions(code: types.CodeType, name: str) -> bool:
    # From Python 3.13 on, one instruction may load two variables.
    operands = [step.argval for step in dis.get_instructions(code)]
    return any(x == name or (type(x) is tuple and name in x) for x in operands)


def _refuse_unused_key(layer: object) -> None:
    if inner := _find(layer, "key", lambda x: x is not layer and _is_random(x)):
        raise TypeError(
            f"{locate(layer)} holds a {type(inner).__name__} but never uses its key, "
            "so nothing would be drawn. Pass it on, or say so with `del key`."
        )


def _called(layer: Any) -> Any:
    """What a call reaches, behind the wrappers that pass everything on."""
    called = unwrap(as_given(layer))
    while is_frozen(called):
        called = as_given(called.layer)
    return called


def _binds(function: object, name: str) -> bool:
    return isinstance(function, functools.partial) and name in function.keywords


def _takes(layer: object, name: str) -> bool:
    called = _called(layer)
    parameters = _parameters(called)
    if _binds(called, name) or not (name in parameters or _ANY in parameters):
        return False
    if name in parameters or not hasattr(type(called), "_inner_layers"):
        return True
    return any(_takes(inner, name) for inner in called._inner_layers())


def _declares(node: object, name: str) -> bool:
    """Other libraries are left out: a norm's `mask` is seldom the one that is meant."""
    return isinstance(node, Layer) and name in _parameters(node)


def _is_random(node: Any) -> bool:
    if is_instance(node, "equinox.nn", "Dropout"):
        return bool(as_given(node.p)) and not as_given(node.inference)
    if not _declares(node, "key") or is_library(type(node)):
        return getattr(type(node), "_is_random", False)
    # Many a layer takes a key only to pass it on.
    used = references(inspect.unwrap(type(node).__call__), narrow=True)
    return any(
        getattr(jax.random, name_of(x), None) is x and name_of(x) not in _KEY_MAKERS
        for _, x in used
        if callable(x)
    )


def _find(layer: object, name: str, wanted: Callable[[object], bool]) -> object | None:
    """A `wanted` layer among the fields, constants and captured values of `layer`.

    One that has been given its keyword `name` in advance is passed over.
    """
    pending, seen = [layer], {}
    while pending:
        item = pending.pop()
        if id(item) not in seen and not is_array(item) and not _binds(item, name):
            seen[id(item)] = item
            if wanted(item):
                return item
            pending += _held(item, layer)
    return None


def _held(item: object, root: object) -> Iterator[object]:
    if hasattr(item, "__dict__") and not is_leaf(item) and not isinstance(item, dict):
        yield from vars(item).values()
    elif not (is_importable(item) and is_library(item)):
        yield from (part for _, part in parts_of(item, root))


def _parameters(function: Any) -> _Parameters:
    """Those after the input that a keyword can set, and `_ANY` for `**options`."""
    owner = type(function).__call__ if isinstance(function, Layer) else function
    with contextlib.suppress(TypeError, KeyError):
        return _signatures[owner]
    try:
        found = list(inspect.signature(function).parameters.values())[1:]
    except (TypeError, ValueError):
        found = []
    parameters = {
        _ANY if p.kind is p.VAR_KEYWORD else p.name: p
        for p in found
        if p.kind not in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL)
    }
    if is_leaf(owner):  # Another library's module would be hashed by its arrays.
        with contextlib.suppress(TypeError):
            _signatures[owner] = parameters
    return parameters
