"""Letting a function, or another library's module, stand where a layer does."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from flax import serialization

from chainrax._support.leaves import Leaf, PyTree, is_array, is_differentiable
from chainrax._support.parameters import floats_are_settings, is_instance
from chainrax._support.paths import Keys
from chainrax.layers._base.layer import Layer
from chainrax.layers._base.nodes import is_leaf, map_nodes
from chainrax.layers._base.state import refuse_state
from chainrax.layers._constants.by_name import picklable
from chainrax.layers._constants.captures import is_function
from chainrax.layers._constants.foreign import with_comparable_functions
from chainrax.layers._constants.hashable import as_static
from chainrax.layers._constants.static_function import unwrap
from chainrax.layers._constants.watched import refreshed


@jax.tree_util.register_static
class Static:
    """A pytree without leaves that carries a function, or any other constant."""

    def __init__(self, value: object, where: str) -> None:
        self.value = refreshed(as_static(value, where), where)

    def __call__(self, *args: object, **kwargs: object) -> PyTree:
        return self.value(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        value = other.value if isinstance(other, Static) else other
        # 1 equals 1.0 and True, yet each compiles to another program.
        is_alike = type(unwrap(self.value)) is type(unwrap(value))
        return is_alike and bool(self.value == value)

    def __getstate__(self) -> dict[str, object]:
        return {"value": picklable(self.value)}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.value = as_static(state["value"], "an unpickled entry")

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return getattr(self.value, "__name__", None) or repr(self.value)


# Flax's files hold arrays only, so the function comes from the target.
serialization.register_serialization_state(Static, lambda _: {}, lambda old, _: old)


class ForeignModule(Layer):
    """A callable pytree whose leaves are not all arrays, such as Equinox's MLP.

    Plain `jax.jit` and `jax.grad` refuse such leaves, so they are kept as `Static`.
    """

    module: PyTree

    def __call__(self, x: PyTree, **options: object) -> PyTree:
        module = self.restored()
        if options.get("key") is None:
            module = _without_dropout(module)
        return module(x, **options)

    def __getattr__(self, name: str) -> Any:
        # `copy` and `pickle` ask for names before the field is there.
        if name.startswith("_") or name == "module":
            raise AttributeError(f"ForeignModule has no attribute {name!r}.")
        return getattr(self.restored(), name)

    def _name_keys(self, keys: Keys) -> Keys:
        """The wrapper is no part of a leaf's name."""
        return keys[1:]

    def restored(self) -> PyTree:
        """The module as it was given."""
        return jax.tree.map(
            lambda leaf: unwrap(leaf.value) if isinstance(leaf, Static) else leaf,
            self.module,
            # One of our layers inside it needs its own wrappers.
            is_leaf=lambda node: isinstance(node, Static | Layer),
        )


def _without_dropout(module: PyTree) -> PyTree:
    """Make Equinox's dropout the identity without a key, as ours is. It would raise."""

    def is_dropout(node: object) -> bool:
        return is_instance(node, "equinox.nn", "Dropout")

    def switch_off(node: object) -> object:
        inference_mode = sys.modules["equinox.nn"].inference_mode
        return inference_mode(node) if is_dropout(node) else node

    has_dropout = any(map(is_dropout, jax.tree.leaves(module, is_dropout)))
    # A module that takes no key has a source of its own, or means to fail.
    if has_dropout and "key" in inspect.signature(module).parameters:
        return jax.tree.map(switch_off, module, is_leaf=is_dropout)
    return module


def as_layer(entry: object, where: str, *, frozen: bool = False) -> PyTree:
    """Make `entry` a pytree whose leaves are its parameters and nothing else."""
    if isinstance(entry, type) or not callable(entry):
        raise TypeError(
            f"{where} must be a layer or a function, but {_diagnose(entry)}"
        )
    refuse_linen(entry, where)
    refuse_state(entry, where, frozen=frozen)
    if is_bare(entry):
        return Static(entry, where)
    given = with_comparable_functions(entry)
    rebuilt = map_nodes(
        lambda leaf: Static(leaf, where),
        given,
        lambda node: is_leaf(node) and not _stays_a_leaf(given, node),
    )
    # Our layers can call a `Static` in a field. A foreign module may look at its type.
    is_usable = rebuilt is given or isinstance(given, Layer)
    return rebuilt if is_usable else ForeignModule(rebuilt)


def _stays_a_leaf(entry: object, leaf: Leaf) -> bool:
    # Our layers mark their constants, so only a function can be a leaf by mistake.
    if isinstance(entry, Layer):
        return not is_function(leaf)
    return is_array(leaf) or (
        is_differentiable(leaf) and not floats_are_settings(entry)
    )


def is_bare(entry: object) -> bool:
    """Whether `entry` is a function, which JAX would take for a leaf."""
    if isinstance(entry, Layer) or not callable(entry):
        return False
    return is_leaf(entry)


def as_given(layer: PyTree) -> PyTree:
    """Undo `as_layer`."""
    if isinstance(layer, Static):
        return unwrap(layer.value)
    return layer.restored() if isinstance(layer, ForeignModule) else layer


def _diagnose(entry: object) -> str:
    if isinstance(entry, type):
        return f"is the class {entry.__name__}. Make an instance of it."
    if isinstance(entry, list | tuple | Iterator | Mapping):
        stars = "**" if isinstance(entry, Mapping) else "*"
        return f"is a {type(entry).__name__}. Unpack it: Chain({stars}layers)."
    return f"is of type {type(entry).__name__}, which cannot be called."


def refuse_linen(layer: PyTree, where: str) -> None:
    """Refuse a layer that is or holds a bare Linen module."""

    def is_linen(leaf: Leaf) -> bool:
        return is_instance(leaf, "flax.linen", "Module")

    # Every call comes here, and spelling out the paths is the slow part.
    if any(map(is_linen, jax.tree.leaves(layer))):
        leaves = jax.tree.leaves_with_path(layer)
        path = next(jax.tree_util.keystr(keys) for keys, x in leaves if is_linen(x))
        raise TypeError(
            f"{where}{path} is a Flax Linen module, which does not carry its "
            "parameters as leaves, so they would not be trained. Use "
            "layers.Linen.init(module, x, key=key), or layers.Linen(module, params)."
        )
