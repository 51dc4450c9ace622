"""The user's functions inside another library's module, such as an activation."""

import operator
import types
from typing import Any

import jax
from flax import struct

from chainrax.layers._constants.captures import is_function, is_library
from chainrax.layers._constants.static_function import StaticFunction, comparable
from chainrax.layers._constants.watched import refreshed


def with_comparable_functions(node: Any) -> Any:
    """`node`, or a copy whose static functions are compared by what they read.

    NNX, Equinox and `jax.tree_util.Partial` keep a function in the tree's structure,
    where it equals itself even after a setting that it reads has changed.
    """
    # Our layers have done this in their constructors.
    if isinstance(node, struct.PyTreeNode) or jax.tree_util.all_leaves([node]):
        return node
    children, treedef = jax.tree.flatten(node, is_leaf=lambda part: part is not node)
    parts = list(map(with_comparable_functions, children))
    if type(node) is jax.tree_util.Partial and _is_users(node.func):
        whole = jax.tree.unflatten(treedef, parts)
        return type(node)(comparable(node.func), *whole.args, **whole.keywords)
    functions = {
        name: wrapped
        for name, value in getattr(node, "__dict__", {}).items()
        if not str(name).startswith("__")
        and (wrapped := _comparable(value, f"{type(node).__name__}.{name}", children))
        is not value
    }
    if not functions and all(map(operator.is_, parts, children)):
        return node
    duplicate = jax.tree.unflatten(treedef, parts)
    if functions and duplicate is not node:  # A static node comes back as itself.
        vars(duplicate).update(functions)
    return duplicate


def _comparable(value: Any, where: str, children: list[object]) -> object:
    if any(value is child for child in children):
        return value
    return comparable(value) if _is_users(value) else refreshed(value, where)


def _is_users(value: Any) -> bool:
    """A library's own closures, such as initializers, read no settings."""
    is_librarys = isinstance(value, types.FunctionType) and is_library(value)
    return is_function(value) and not (is_librarys or isinstance(value, StaticFunction))
