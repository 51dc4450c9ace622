"""One flag for each leaf of a model, in the form that an optimizer takes.

Optax applies a mask to whatever it is given to train. For an NNX module that may be the
module itself. `nnx.Optimizer` gives it a `State` instead: with its variables at first,
and with bare arrays in each update. No one pytree fits all three.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from chainrax._support.leaves import PyTree, TreeDef
from chainrax._support.parameters import is_instance, is_variable, key_name


def as_mask(model: PyTree, flags: Sequence[bool]) -> Any:
    """`flags` in the structure of `model`, or what serves for that with NNX."""
    mask = jax.tree.unflatten(jax.tree.structure(model), flags)
    if is_instance(model, "flax.nnx", "State"):
        # A flag in the place of a variable covers both the variable and its array.
        return jax.tree.map(_unboxed, mask, is_leaf=is_variable)
    if is_instance(model, "flax.nnx", "Module") and not _is_asked_by_optax():
        return _ModuleMask(mask)
    return mask


def _unboxed(node: PyTree) -> PyTree:
    if not is_variable(node):
        return node
    flags = set(jax.tree.leaves(node))
    return flags.pop() if len(flags) == 1 else node


def _is_asked_by_optax() -> bool:
    """As in `mask=regularizers.mask`. Optax calls a mask once, to get a tree."""
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("optax."):
        frame = frame.f_back
    return frame is not None


class _Flag(int):
    """Optax calls a mask only if each of its leaves can be called."""

    def __call__(self) -> bool:
        return bool(self)

    def __repr__(self) -> str:
        return repr(bool(self))


@jax.tree_util.register_pytree_node_class
class _ModuleMask:
    """Reads like a module of flags. Optax calls it, to fit it to what it trains."""

    def __init__(self, mask: PyTree) -> None:
        self._mask = mask

    def __call__(self, parameters: PyTree) -> PyTree:
        flags = dict(zip(_paths(self._mask), jax.tree.leaves(self._mask), strict=True))
        paths = list(_paths(parameters))
        if unknown := [".".join(path) for path in paths if path not in flags]:
            raise ValueError(
                f"mask: the optimizer trains {unknown[0]}, which is no part of the "
                f"{type(self._mask).__name__} that the mask was made for. Make it from "
                "the model that the optimizer is given."
            )
        return jax.tree.unflatten(jax.tree.structure(parameters), map(flags.get, paths))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._mask, name)

    def __repr__(self) -> str:
        return repr(self._mask)

    def tree_flatten(self) -> tuple[list[_Flag], TreeDef]:
        flags, treedef = jax.tree.flatten(self._mask)
        return list(map(_Flag, flags)), treedef

    @classmethod
    def tree_unflatten(cls, treedef: TreeDef, leaves: Sequence[object]) -> PyTree:
        return treedef.unflatten(bool(x) if type(x) is _Flag else x for x in leaves)


def _paths(tree: PyTree) -> Iterator[tuple[str, ...]]:
    """The path of each leaf, spelt alike in a module and in either kind of `State`."""
    parts = jax.tree.leaves_with_path(tree, lambda x: x is not tree and is_variable(x))
    for keys, node in parts:
        steps = [getattr(key, "idx", key_name(key)) for key in keys]
        path = tuple(map(str, steps[1:] if is_variable(tree) else steps))
        for inner in _paths(node) if is_variable(node) else [()]:
            yield *path, *inner
