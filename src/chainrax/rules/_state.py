"""Carrying a function's updates of Flax NNX variables back to the caller's module.

A transformed function gets a copy of each pytree, so its updates would be lost.
"""

import operator
import sys
from collections.abc import Mapping
from typing import Any

import jax

from chainrax._support.leaves import PyTree
from chainrax._support.parameters import is_instance, is_variable
from chainrax.rules._errors import RuleError

Updates = Mapping[str, PyTree]
"""The new values of variables, by path."""


def holds_state(tree: PyTree) -> bool:
    """Whether there is an NNX module or variable in `tree`."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return False
    # Every call of a rule asks, so the classes are looked up once.
    kinds = nnx.Variable, nnx.Pytree

    def is_mutable(node: object) -> bool:
        return issubclass(type(node), kinds)

    return any(map(is_mutable, jax.tree.leaves(tree, is_mutable)))


def _state(args: PyTree, options: PyTree) -> dict[str, Any]:
    """The variables, and the bare arrays of modules, by path."""

    def is_mutable(node: object) -> bool:
        return is_instance(node, "flax.nnx", "Variable", "Pytree")

    return {
        root + jax.tree_util.keystr((*outer, *inner)): node
        for root, tree in (("args", args), ("kwargs", options))
        for outer, holder in jax.tree.leaves_with_path(tree, is_mutable)
        if is_mutable(holder)
        for inner, node in jax.tree.leaves_with_path(holder, is_variable)
    }


class Watcher:
    """Notes the state in a call's arguments, to tell later what has changed."""

    def __init__(self, args: PyTree, options: PyTree = None) -> None:
        self._trees = args, options
        state = _state(args, options)
        self._before = {path: jax.tree.leaves(node) for path, node in state.items()}

    def updates(self, *, writable: bool = False) -> Updates:
        """What holds other arrays now; if `writable`, only the old variables."""
        return {
            path: node.get_raw_value() if is_variable(node) else node
            for path, node in _state(*self._trees).items()
            if (not writable or (path in self._before and is_variable(node)))
            and not _same(jax.tree.leaves(node), self._before.get(path))
        }


def _same(leaves: list[Any], before: list[Any] | None) -> bool:
    return (
        before is not None
        and len(leaves) == len(before)
        and all(map(operator.is_, leaves, before))
    )


def state_error(name: str, path: str, problem: str) -> RuleError:
    """The error for an update that cannot reach the caller."""
    return RuleError(
        f"{name}: the state at {path} {problem}, so its update would be lost. Update "
        f"it outside {name}, and pass in what is needed, such as a key.",
        path=path,
    )


def write_back(
    name: str, updates: Updates, args: PyTree, options: PyTree = None
) -> None:
    """Give the caller's variables the values that their copies got."""
    variables = _state(args, options) if updates else {}
    for path in updates:
        if path not in variables:
            raise state_error(name, path, "is a new variable")
        if not is_variable(variables[path]):
            raise state_error(name, path, "is not in an nnx.Variable")
        if sum(other is variables[path] for other in variables.values()) > 1:
            raise state_error(name, path, "is shared with another place")
    for path, value in updates.items():
        variables[path].set_raw_value(value)
