"""Letting a function, or another library's module, stand where a layer does."""

import collections
import inspect
import operator
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from flax import serialization

from chainrax._support.leaves import Leaf, PyTree, is_array, is_differentiable
from chainrax._support.parameters import (
    floats_are_settings,
    is_frozen,
    is_instance,
    is_state,
    is_variable,
)
from chainrax._support.paths import Keys
from chainrax.layers._base.layer import Layer
from chainrax.layers._constants.by_name import picklable
from chainrax.layers._constants.captures import is_function
from chainrax.layers._constants.foreign import with_comparable_functions
from chainrax.layers._constants.hashable import as_static
from chainrax.layers._constants.static_function import unwrap


@jax.tree_util.register_static
class Static:
    """A pytree without leaves that carries a function, or any other constant."""

    def __init__(self, value: Any, where: str) -> None:
        self.value = as_static(value, where)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        value = other.value if isinstance(other, Static) else other
        is_alike = type(unwrap(self.value)) is type(unwrap(value))
        return is_alike and bool(self.value == value)

    def __getstate__(self) -> dict[str, Any]:
        return {"value": picklable(self.value)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.value = as_static(state["value"], "an unpickled entry")

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return getattr(self.value, "__name__", None) or repr(self.value)


serialization.register_serialization_state(Static, lambda _: {}, lambda old, _: old)


class ForeignModule(Layer):
    """A callable pytree whose leaves are not all arrays, such as Equinox's MLP.

    Plain `jax.jit` and `jax.grad` refuse such leaves, so they are kept as `Static`.
    """

    module: Any

    def __call__(self, x: PyTree, **options: Any) -> PyTree:
        module = self.restored()
        if options.get("key") is None:
            module = _without_dropout(module)
        return module(x, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "module":
            raise AttributeError(f"ForeignModule has no attribute {name!r}.")
        return getattr(self.restored(), name)

    def _name_keys(self, keys: Keys) -> Keys:
        """The wrapper is no part of a leaf's name."""
        return keys[1:]

    def restored(self) -> Any:
        """The module as it was given."""
        return jax.tree.map(
            lambda leaf: unwrap(leaf.value) if isinstance(leaf, Static) else leaf,
            self.module,
            is_leaf=lambda node: isinstance(node, Static | Layer),
        )


def _without_dropout(module: Any) -> Any:
    """Make Equinox's dropout the identity without a key, as ours is. It would raise."""

    def is_dropout(node: object) -> bool:
        return is_instance(node, "equinox.nn", "Dropout")

    def switch_off(node: Any) -> Any:
        inference_mode = sys.modules["equinox.nn"].inference_mode
        return inference_mode(node) if is_dropout(node) else node

    has_dropout = any(map(is_dropout, jax.tree.leaves(module, is_dropout)))
    if has_dropout and "key" in inspect.signature(module).parameters:
        return jax.tree.map(switch_off, module, is_leaf=is_dropout)
    return module


def as_layer(entry: Any, where: str) -> Any:
    """Make `entry` a pytree whose leaves are its parameters and nothing else."""
    if isinstance(entry, type) or not callable(entry):
        raise TypeError(
            f"{where} must be a layer or a function, but {_diagnose(entry)}"
        )
    refuse_untrainable(entry, where)
    if is_bare(entry):
        return Static(entry, where)
    entry = with_comparable_functions(entry)
    leaves, treedef = jax.tree.flatten(entry)
    kept = [
        leaf if _stays_a_leaf(entry, leaf) else Static(leaf, where) for leaf in leaves
    ]
    if all(map(operator.is_, kept, leaves)):
        return entry
    rebuilt = jax.tree.unflatten(treedef, kept)
    return rebuilt if isinstance(entry, Layer) else ForeignModule(rebuilt)


def _stays_a_leaf(entry: Any, leaf: Leaf) -> bool:
    if isinstance(entry, Layer):
        return not is_function(leaf)
    return is_array(leaf) or (
        is_differentiable(leaf) and not floats_are_settings(entry)
    )


def is_bare(entry: Any) -> bool:
    """Whether `entry` is a function, which JAX would take for a leaf."""
    if isinstance(entry, Layer) or not callable(entry):
        return False
    return jax.tree_util.all_leaves([entry])


def as_given(layer: Any) -> Any:
    """Undo `as_layer`."""
    if isinstance(layer, Static):
        return unwrap(layer.value)
    return layer.restored() if isinstance(layer, ForeignModule) else layer


def _diagnose(entry: Any) -> str:
    if isinstance(entry, type):
        return f"is the class {entry.__name__}. Make an instance of it."
    if isinstance(entry, list | tuple | Iterator | Mapping):
        stars = "**" if isinstance(entry, Mapping) else "*"
        return f"is a {type(entry).__name__}. Unpack it: Chain({stars}layers)."
    return f"is of type {type(entry).__name__}, which cannot be called."


def refuse_untrainable(layer: Any, where: str) -> None:
    """Refuse a layer that is or holds a module with state, or a bare Linen module."""
    for keys, node in jax.tree.leaves_with_path(layer, is_leaf=is_state):
        path = jax.tree_util.keystr(keys)
        if is_state(node):
            raise stateful_error(where, layer, f"{type(node).__name__} at {path}")
        if is_instance(node, "flax.linen", "Module"):
            raise TypeError(
                f"{where}{path} is a Flax Linen module, which does not carry its "
                "parameters as leaves, so they would not be trained. Use "
                "layers.Linen.init(module, x, key=key), or "
                "layers.Linen(module, params)."
            )


def refuse_ties(layers: PyTree, where: str) -> None:
    """Refuse an NNX variable that stands twice, unless both places are frozen."""
    places = collections.defaultdict(list)
    for keys, node in jax.tree.leaves_with_path(layers, is_leaf=is_variable):
        if is_variable(node):
            places[id(node)].append(jax.tree_util.keystr(keys))
    for node in jax.tree.leaves(layers, lambda x: is_variable(x) or is_frozen(x)):
        if len(paths := places[id(node)]) > 1:
            raise ValueError(
                f"{where}{paths[0]} is tied to {paths[1]}: they are one NNX variable. "
                "JAX would treat them as two, and the first update would untie them. "
                "Keep the variable in one attribute of a module that uses it twice, "
                "or build the outer model with NNX."
            )


def stateful_error(where: str, module: Any, state: str) -> TypeError:
    """The error for a module whose `state` would have to change."""
    return TypeError(
        f"{where}: {type(module).__name__} has state ({state}), which an immutable "
        "layer cannot update: statistics would never change and random masks would "
        "repeat. Build the outer model with that library, and put chainrax layers "
        "inside it. For dropout, layers.Dropout takes a key instead."
    )
