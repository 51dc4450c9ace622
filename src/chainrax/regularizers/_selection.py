"""Which leaves of a model a penalty applies to."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax

from chainrax.rules import is_differentiable

Tree = TypeVar("Tree")
Paths = str | Sequence[str] | Callable[[str], bool] | None

_BIAS = re.compile(r"bias|bias_.*|.*_bias")
_LINEN_STATE = ("batch_stats", "cache", "intermediates", "perturbations")


def _kind(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())


def _is_boxed(node: Any) -> bool:
    """Whether `node` decides for all leaves below it if they are parameters."""
    states = _kind("equinox.nn", "State"), _kind("equinox.nn", "StateIndex")
    is_frozen = getattr(type(node), "trainable", True) is False
    return is_frozen or isinstance(node, (_kind("flax.nnx", "Variable"), states))


def _walk(tree: Any, keys: tuple[Any, ...]) -> Iterator[tuple[Any, Any, bool]]:
    """For each leaf: its keys, itself, and whether it is a trainable parameter."""
    is_param = isinstance(tree, _kind("flax.nnx", "Param"))
    pairs = jax.tree.leaves_with_path(
        tree, is_leaf=lambda node: _is_boxed(node) and not (is_param and node is tree)
    )
    for inner, node in pairs:
        # The box of an NNX parameter is no part of its name.
        path = keys + (inner[1:] if is_param else inner)
        if isinstance(node, _kind("flax.nnx", "Param")):
            yield from _walk(node, path)
        else:
            is_state = _is_boxed(node) or any(
                getattr(k, "key", "") in _LINEN_STATE for k in path
            )
            yield from ((path, leaf, not is_state) for leaf in jax.tree.leaves(node))


def _is_bias(keys: Sequence[Any]) -> bool:
    names = [getattr(key, "name", getattr(key, "key", None)) for key in keys]
    # Linen's partitioning wraps a parameter in a box with this one field.
    names = [name for name in names if isinstance(name, str) and name != "value"]
    return bool(names and _BIAS.fullmatch(str(names[-1])))


def _matches(where: str, option: str, patterns: Any, paths: list[str]) -> set[str]:
    if callable(patterns):
        return set(filter(patterns, paths))
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        text = ".*".join(map(re.escape, _dotted(pattern).split("*")))
        hits = {p for p in paths if re.search(rf"(^|\.){text}($|\.)", _dotted(p))}
        if not hits:
            raise ValueError(
                f"{where}: {option}={pattern!r} matches no leaf. Use a part of one of "
                f"the paths {paths[:12]}."
            )
        found |= hits
    return found


def _dotted(path: str) -> str:
    """One spelling for attributes, keys and indices."""
    return re.sub(r"""[\]'"]""", "", path).replace("[", ".").strip(".")


def selected(
    where: str, model: Any, *, biases: bool, select: Paths, exclude: Paths
) -> list[bool]:
    """For each leaf, whether it is penalised."""
    leaves = list(_walk(model, ()))
    paths = [jax.tree_util.keystr(keys) for keys, _, _ in leaves]
    chosen = set(paths) if select is None else _matches(where, "select", select, paths)
    if exclude is not None:
        chosen -= _matches(where, "exclude", exclude, paths)
    flags = [
        is_parameter
        and is_differentiable(leaf)
        and path in chosen
        and (biases or not _is_bias(keys))
        for path, (keys, leaf, is_parameter) in zip(paths, leaves, strict=True)
    ]
    if not any(flags):
        raise ValueError(
            f"{where}: nothing is selected among the leaves {paths[:12]}. Integers, "
            "state and frozen layers are never selected, and biases only with "
            "biases=True."
        )
    return flags


def mask(
    model: Tree, *, biases: bool = False, select: Paths = None, exclude: Paths = None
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
