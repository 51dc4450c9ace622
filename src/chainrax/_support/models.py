"""Recognising the parts of a model without importing the library that made them."""

import sys
from collections.abc import Mapping
from typing import Any

import jax


def is_instance(value: Any, module: str, *names: str) -> bool:
    """`isinstance`, for classes of a library that may not have been imported."""
    library = sys.modules.get(module)
    return library is not None and isinstance(
        value, tuple(getattr(library, name, ()) for name in names)
    )


def is_variable(node: Any) -> bool:
    """Whether `node` is a Flax NNX variable: a box around one value."""
    return is_instance(node, "flax.nnx", "Variable")


def is_linen_variables(node: Any) -> bool:
    """Whether `node` looks like what a Flax Linen module's `init` returns."""
    return isinstance(node, Mapping) and "params" in node


def is_state(node: Any) -> bool:
    """Whether `node` is a piece of NNX's or Equinox's state, and no parameter."""
    if is_variable(node):
        return not is_instance(node, "flax.nnx", "Param")
    return is_instance(node, "equinox.nn", "State", "StateIndex")


def is_frozen(node: Any) -> bool:
    """Whether `node` is a layer that holds its parameters still."""
    return getattr(type(node), "_is_frozen", False)


def frozen_leaves(tree: Any) -> list[bool]:
    """For each leaf, whether it lies inside a frozen layer."""
    nodes = jax.tree.leaves(tree, is_leaf=is_frozen)
    return [is_frozen(node) for node in nodes for _ in jax.tree.leaves(node)]
