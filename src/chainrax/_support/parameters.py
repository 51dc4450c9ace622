"""Which leaves of a model are parameters, whichever library made the model.

Nothing here imports those libraries: a model can only come from one that is loaded.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from chainrax._support.leaves import is_array, is_differentiable

Keys = tuple[Any, ...]

_STATE_CLASSES = (
    ("flax.nnx", "Variable"),
    ("equinox.nn", "State"),
    ("equinox.nn", "StateIndex"),
)
_STATE_NAMES = ("batch_stats", "opt_state")
# Common words, which mean state only beside the "params" of Flax Linen.
_LINEN_STATE_NAMES = ("cache", "intermediates", "perturbations")


def is_instance(value: object, module: str, *names: str) -> bool:
    """`isinstance`, for classes of a library that may not have been imported."""
    library = sys.modules.get(module)
    if library is not None:
        for name in names:
            if isinstance(value, getattr(library, name, ())):
                return True
    return False


def is_variable(node: object) -> bool:
    """Whether `node` is a Flax NNX variable: a box around one value."""
    return is_instance(node, "flax.nnx", "Variable")


def is_state(node: object) -> bool:
    """Whether `node` is a piece of NNX's or Equinox's state, and no parameter."""
    if is_variable(node):
        return not is_instance(node, "flax.nnx", "Param")
    return is_instance(node, "equinox.nn", "State", "StateIndex")


def state_classes() -> tuple[type, ...]:
    """The classes that `is_state` may accept, for a quick first look at many nodes."""
    found = [
        getattr(sys.modules.get(home), name, None) for home, name in _STATE_CLASSES
    ]
    return tuple(filter(None, found))


def is_frozen(node: object) -> bool:
    """Whether `node` is a layer that holds its parameters still."""
    return getattr(type(node), "_is_frozen", False)


def floats_are_settings(node: object) -> bool:
    """Whether a Python float below `node` is a setting, such as a dropout's rate."""
    return is_instance(node, "equinox", "Module")


def _is_linen_variables(node: object) -> bool:
    return isinstance(node, Mapping) and "params" in node


def is_interpolant(node: object) -> bool:
    """Whether `node` is a spline, whose only parameters are its coefficients."""
    return is_instance(node, "chainrax.interp", "Interpolant")


def holds_parameters(value: Any) -> bool:
    """Whether `value` is a layer or module with arrays, or Linen's variables."""
    if is_instance(value, "flax.linen", "Module"):
        return value.scope is not None
    is_model = (
        (is_instance(value, "flax.struct", "PyTreeNode") and callable(value))
        or is_instance(value, "flax.nnx", "Module", "Param")
        or is_instance(value, "equinox", "Module")
        or _is_linen_variables(value)
    )
    return is_model and any(map(is_array, jax.tree.leaves(value)))


def frozen_leaves(tree: Any) -> list[bool]:
    """For each leaf, whether it lies inside a frozen layer."""
    nodes = jax.tree.leaves(tree, is_leaf=is_frozen)
    return [is_frozen(node) for node in nodes for _ in jax.tree.leaves(node)]


def key_name(key: object) -> Any:
    """The attribute or dict key that one step of a path names, or None."""
    return getattr(key, "name", getattr(key, "key", None))


def _is_optimizer_state(node: object) -> bool:
    kind = type(node)
    return kind.__module__.startswith("optax.") and kind.__name__.endswith("State")


def parameter_keys(
    tree: Any, outer: Keys = (), *, arrays_only: bool = False, frozen: bool = False
) -> Iterator[Keys | None]:
    """For each leaf its path, or None if it is frozen, state, a setting or no float.

    With `frozen`, the parameters of frozen layers count too.
    """
    if (is_frozen(tree) and not frozen) or is_state(tree) or _is_optimizer_state(tree):
        yield from (None for _ in jax.tree.leaves(tree))
        return
    arrays_only |= floats_are_settings(tree)
    parts = jax.tree.leaves_with_path(tree, lambda x: x is not tree and _has_a_say(x))
    for inner, node in parts:
        names = list(map(key_name, inner))
        if (
            any(name in _STATE_NAMES for name in names)
            or (_is_linen_variables(tree) and names[0] in _LINEN_STATE_NAMES)
            or (is_interpolant(tree) and names[0] != "coefficients")
        ):
            yield from (None for _ in jax.tree.leaves(node))
        elif node is not tree and _has_a_say(node):
            yield from parameter_keys(
                node, outer + inner, arrays_only=arrays_only, frozen=frozen
            )
        else:
            is_setting = arrays_only and not is_array(node)
            yield outer + inner if is_differentiable(node) and not is_setting else None


def _has_a_say(node: object) -> bool:
    """Whether `node` decides which of the leaves below it are parameters."""
    return (
        is_frozen(node)
        or is_state(node)
        or _is_optimizer_state(node)
        or floats_are_settings(node)
        or _is_linen_variables(node)
        or is_interpolant(node)
    )
