"""Recognising the modules of Flax and Equinox without importing them."""

import sys
from collections.abc import Mapping
from typing import Any

import jax

from chainrax.layers._repr import is_array


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance`, for a class of a library that may not have been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def holds_foreign_parameters(value: Any) -> bool:
    """Whether `value` is a foreign module, or Linen's variables, with arrays."""
    if is_instance(value, "flax.linen", "Module"):
        return value.scope is not None
    is_model = (
        is_instance(value, "flax.nnx", "Module")
        or is_instance(value, "flax.nnx", "Param")
        or is_instance(value, "equinox", "Module")
        or (isinstance(value, Mapping) and "params" in value)
    )
    return is_model and any(map(is_array, jax.tree.leaves(value)))


def find_state(module: Any) -> str | None:
    """Describe the first piece of changing state in an NNX or Equinox module."""

    def is_state(node: Any) -> bool:
        if is_instance(node, "flax.nnx", "Variable"):
            return not is_instance(node, "flax.nnx", "Param")
        return is_instance(node, "equinox.nn", "StateIndex")

    for path, node in jax.tree.leaves_with_path(module, is_leaf=is_state):
        if is_state(node):
            return f"{type(node).__name__} at {jax.tree_util.keystr(path)}"
    return None
