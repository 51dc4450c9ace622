"""One level of any pytree, with the names that a `Tangent` uses for its children."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from chainrax.rules._markers import Symbolic


class Field(NamedTuple):
    """A child of a pytree node."""

    name: Any
    key: Any
    value: Any


def fields_of(node: Any) -> list[Field] | None:
    """The children of `node` in JAX's order, or None if it is a leaf."""
    if jax.tree_util.all_leaves([node]):
        return None
    # flatten_one_level_with_keys misnames the fields of a NamedTuple in JAX 0.10.
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    return [Field(_name(node, key, child), key, child) for (key,), child in children]


def _name(node: Any, key: Any, child: Any) -> Any:
    if isinstance(key, GetAttrKey):
        return key.name
    if isinstance(key, DictKey):
        return key.key
    if isinstance(key, SequenceKey):
        return key.idx
    # A class registered without keys: an attribute that is this very child names it.
    names = [n for n, value in getattr(node, "__dict__", {}).items() if value is child]
    return names[0] if len(names) == 1 else key.key


def attribute_names(node: Any) -> list[str]:
    """The fields of `node`, including the static ones that JAX does not list."""
    if dataclasses.is_dataclass(node):
        return [field.name for field in dataclasses.fields(node)]
    return list(getattr(node, "__dict__", ()))


class Sparse(Symbolic):
    """The data of a `Tangent`, whose arithmetic builds on this module's users."""

    __slots__ = ("_entries",)
    _entries: dict[Any, Any]


def entries_of(tangent: Any) -> Mapping[Any, Any] | None:
    """The fields of a `Tangent` or any other pytree node by name; None for a leaf."""
    if isinstance(tangent, Sparse):
        return tangent._entries
    fields = fields_of(tangent)
    return None if fields is None else {field.name: field.value for field in fields}
