"""Which leaves of a model a penalty applies to."""

import re
from typing import TypeVar

import jax
import numpy as np

from chainrax._support.leaves import PyTree
from chainrax._support.masks import as_mask
from chainrax._support.messages import describe
from chainrax._support.parameters import key_name, parameter_keys
from chainrax._support.paths import Keys, Patterns, leaf_names, matching

Tree = TypeVar("Tree")

_BIAS = re.compile(r"bias|bias_.*|.*_bias")


def _is_bias(keys: Keys) -> bool:
    # NNX, and Linen's partitioning, wrap a parameter in a box with the field "value".
    names = [n for n in map(key_name, keys) if isinstance(n, str) and n != "value"]
    return bool(names and _BIAS.fullmatch(names[-1]))


def selected(
    where: str,
    model: PyTree,
    biases: bool,
    select: Patterns,
    exclude: Patterns,
    min_ndim: int = 0,
) -> list[bool]:
    """For each leaf, whether it is penalised."""
    if not isinstance(min_ndim, int | np.integer) or min_ndim < 0:
        raise ValueError(
            f"{where}: min_ndim must be a Python integer from 0 up, such as 2 for "
            f"matrices and kernels, but is {describe(min_ndim)}."
        )
    leaves = zip(parameter_keys(model), jax.tree.leaves(model), strict=True)
    flags = [
        keys is not None
        and (biases or not _is_bias(keys))
        and np.ndim(leaf) >= int(min_ndim)
        for keys, leaf in leaves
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
        named = zip(leaf_names(model), jax.tree.leaves(model), strict=True)
        found = [f"{name} {describe(leaf)}".strip() for name, leaf in named]
        raise ValueError(
            f"{where}: nothing is selected among the leaves {found[:12]}. Integers "
            "(convert them with .astype(float)), state, frozen layers and an "
            "Interpolant's axes and fill are never selected, and biases only with "
            "biases=True."
            + (f" min_ndim={min_ndim} drops leaves with fewer axes." * bool(min_ndim))
        )
    return flags


def mask(
    model: Tree,
    *,
    biases: bool = False,
    min_ndim: int = 0,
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
    flags = selected("mask", model, biases, select, exclude, min_ndim)
    return as_mask(model, flags)
