"""Which leaves of a model a penalty applies to."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

import jax

from chainrax._support.leaves import is_array, is_differentiable
from chainrax._support.models import (
    is_frozen,
    is_instance,
    is_linen_variables,
    is_state,
)
from chainrax._support.paths import Keys, Patterns, leaf_names, matching

Tree = TypeVar("Tree")

_BIAS = re.compile(r"bias|bias_.*|.*_bias")
_STATE = ("batch_stats", "opt_state")
# Common words, which mean state only among Linen's variables.
_LINEN_STATE = ("cache", "intermediates", "perturbations")


def _name(key: Any) -> Any:
    return getattr(key, "name", getattr(key, "key", None))


def _has_own_customs(node: Any) -> bool:
    """Whether `node` has a say in which of the leaves below it are parameters."""
    return (
        is_frozen(node)
        or is_state(node)
        or is_instance(node, "equinox", "Module")
        or is_linen_variables(node)
    )


def _parameters(
    tree: Any, outer: Keys = (), *, in_equinox: bool = False
) -> Iterator[Keys | None]:
    """For each leaf its keys, or None if it is no float parameter."""
    if is_frozen(tree) or is_state(tree):
        yield from (None for _ in jax.tree.leaves(tree))
        return
    in_equinox |= is_instance(tree, "equinox", "Module")
    parts = jax.tree.leaves_with_path(
        tree, lambda x: x is not tree and _has_own_customs(x)
    )
    for inner, node in parts:
        names = list(map(_name, inner))
        if any(name in _STATE for name in names) or (
            is_linen_variables(tree) and names[0] in _LINEN_STATE
        ):
            yield from (None for _ in jax.tree.leaves(node))
        elif node is not tree and _has_own_customs(node):
            yield from _parameters(node, outer + inner, in_equinox=in_equinox)
        else:
            # To Equinox a Python float is a setting, such as the rate of a dropout.
            is_setting = in_equinox and not is_array(node)
            yield outer + inner if is_differentiable(node) and not is_setting else None


def _is_bias(keys: Keys) -> bool:
    # NNX, and Linen's partitioning, wrap a parameter in a box with the field "value".
    names = [n for n in map(_name, keys) if isinstance(n, str) and n != "value"]
    return bool(names and _BIAS.fullmatch(names[-1]))


def selected(
    where: str, model: Any, *, biases: bool, select: Patterns, exclude: Patterns
) -> list[bool]:
    """For each leaf, whether it is penalised."""
    flags = [
        keys is not None and (biases or not _is_bias(keys))
        for keys in _parameters(model)
    ]
    for option, patterns, keep in [
        ("select", select, True),
        ("exclude", exclude, False),
    ]:
        if patterns is not None:
            hits = matching(where, option, patterns, {"": model})
            flags = [
                flag and hit == keep for flag, hit in zip(flags, hits, strict=True)
            ]
    if not any(flags):
        raise ValueError(
            f"{where}: nothing is selected among the leaves {leaf_names(model)[:12]}. "
            "Integers, state and frozen layers are never selected, and biases only "
            "with biases=True."
        )
    return flags


def mask(
    model: Tree,
    *,
    biases: bool = False,
    select: Patterns = None,
    exclude: Patterns = None,
) -> Tree:
    """True for each leaf that `l2` would take: a mask for Optax's weight decay.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> from chainrax import regularizers
        >>> params = {"w": jnp.ones(2), "bias": jnp.ones(2)}
        >>> regularizers.mask(params)
        {'bias': False, 'w': True}
        >>> optimizer = optax.adamw(1e-3, mask=regularizers.mask)
    """
    flags = selected("mask", model, biases=biases, select=select, exclude=exclude)
    return jax.tree.unflatten(jax.tree.structure(model), flags)
