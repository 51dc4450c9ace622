"""Going through a model one node at a time."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from chainrax._support.leaves import PyTree

Tree = TypeVar("Tree")


def is_leaf(node: object) -> bool:
    """Whether JAX cannot open `node`."""
    return bool(jax.tree_util.all_leaves([node]))


def children(node: PyTree) -> list[tuple[str, PyTree]]:
    """What lies directly below `node`, each with its step of a path."""
    if is_leaf(node):
        return []
    found = jax.tree.leaves_with_path(node, lambda part: part is not node)
    return [(jax.tree_util.keystr(keys), child) for keys, child in found]


def map_nodes(
    change: Callable[[Any], object], tree: Tree, wanted: Callable[[Any], bool]
) -> Tree:
    """Change the `wanted` nodes or leaves, and keep all others as the same objects.

    `jax.tree.map` would copy every node, and so hide that two of them were one.
    """

    def visit(node: Any) -> Any:
        if wanted(node):
            return change(node)
        if is_leaf(node):
            return node
        old, treedef = jax.tree.flatten(node, lambda part: part is not node)
        new = list(map(visit, old))
        is_same = all(map(operator.is_, new, old))
        return node if is_same else jax.tree.unflatten(treedef, new)

    return visit(tree) if any(map(wanted, jax.tree.leaves(tree, wanted))) else tree
