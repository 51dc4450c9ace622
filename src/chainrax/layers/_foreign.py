"""Which of Flax's and Equinox's modules can train inside a layer."""

from typing import Any

import jax

from chainrax._support.parameters import is_instance, is_state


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


def stateful_error(where: str, module: Any, state: str) -> TypeError:
    """The error for a module whose `state` would have to change."""
    return TypeError(
        f"{where}: {type(module).__name__} has state ({state}), which an immutable "
        "layer cannot update: statistics would stand still and random masks would "
        "repeat. Build the outer model with that library, and put chainrax layers "
        "inside it."
    )
