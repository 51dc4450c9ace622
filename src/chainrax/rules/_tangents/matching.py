"""Matching a tangent, however it is written, to the leaves of its primal."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from chainrax._support.leaves import Leaf, PyTree, is_differentiable
from chainrax._support.messages import describe
from chainrax._support.parameters import is_variable
from chainrax.rules._errors import RuleError
from chainrax.rules._tangents.markers import (
    NoTangent,
    NotImplementedTangent,
    Symbolic,
    Thunk,
    ZeroTangent,
    is_zero,
)

_ZERO = ZeroTangent()
_INDEX_KEY = jax.tree_util.FlattenedIndexKey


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


class TangentFields(Symbolic):
    """The data of a `Tangent`, whose arithmetic builds on this module's users."""

    __slots__ = ("_entries",)
    _entries: dict[Any, Any]


def entries_of(tangent: PyTree) -> Mapping[Any, Any] | None:
    """The fields of a `Tangent` or any other pytree node by name; None for a leaf."""
    if isinstance(tangent, TangentFields):
        return tangent._entries
    fields = fields_of(tangent)
    return None if fields is None else {field.name: field.value for field in fields}


class Matching:
    """Collects one tangent, and its path, for each leaf of a primal.

    Args:
        where: The function to name in errors.
        wanted: For each leaf, whether its tangent is needed. By default all are.
    """

    def __init__(self, where: str, wanted: Sequence[bool] | None = None) -> None:
        self.where, self.wanted = where, wanted
        self.primals: list[PyTree] = []
        self.tangents: list[Any] = []
        self.paths: list[str] = []

    def error(self, path: str, problem: str) -> RuleError:
        """An error about the tangent at `path`."""
        return RuleError(f"{self.where}: the tangent for {path} {problem}", path=path)

    def add(self, primal: PyTree, tangent: PyTree, path: str) -> None:
        """Append the leaves of `primal`, each with its part of `tangent`."""
        if isinstance(tangent, Thunk):
            tangent = tangent() if self._is_wanted(primal) else _ZERO
        fields = fields_of(primal)
        if fields is None:
            self.primals.append(primal)
            self.tangents.append(tangent)
            self.paths.append(path)
            return
        if is_zero(tangent) or isinstance(tangent, NotImplementedTangent):
            parts = [tangent] * len(fields)
        elif not jax.tree.leaves(tangent) and not jax.tree.leaves(primal):
            return
        else:
            parts = self._divide(primal, fields, tangent, path)
        for field, part in zip(fields, parts, strict=True):
            self.add(field.value, part, f"{path}{field.key}")

    def _is_wanted(self, primal: PyTree) -> bool:
        if self.wanted is None:
            return True
        start = len(self.tangents)
        return any(self.wanted[start : start + len(jax.tree.leaves(primal))])

    def _divide(
        self, primal: PyTree, fields: list[Field], tangent: PyTree, path: str
    ) -> list[Any]:
        """One part of `tangent` for each field of `primal`."""
        if primal is None:
            raise self.error(
                path,
                f"is {describe(tangent)}, but the primal is None. Use NoTangent().",
            )
        if is_variable(primal) and not _opens_variable(tangent):
            return [tangent]
        if isinstance(tangent, TangentFields):
            return self._by_name(primal, fields, tangent._entries, path)
        sequences = (tuple, list)
        if type(tangent) is type(primal) or (
            type(tangent) in sequences and isinstance(primal, sequences)
        ):
            parts = fields_of(tangent) or []
            if isinstance(primal, Mapping):
                return self._by_name(primal, fields, entries_of(tangent) or {}, path)
            if len(parts) == len(fields) and (
                isinstance(primal, sequences)
                or all(a.key == b.key for a, b in zip(parts, fields, strict=True))
            ):
                return [part.value for part in parts]
            raise self.error(
                path,
                f"has {len(parts)} entries, but the primal has {len(fields)}: "
                f"{_names(fields)}. Give one tangent for each.",
            )
        if isinstance(tangent, Mapping) and isinstance(primal, Mapping):
            return self._by_name(primal, fields, tangent, path)
        raise self._form_error(primal, fields, describe(tangent), path)

    def _by_name(
        self, primal: PyTree, fields: list[Field], entries: Mapping[Any, Any], path: str
    ) -> list[Any]:
        names = [field.name for field in fields]
        if 0 in entries and not isinstance(primal, Mapping):
            is_keyless = isinstance(fields and fields[0].key, _INDEX_KEY)
            if isinstance(primal, tuple) or is_keyless:
                names = list(range(len(fields)))
            elif 0 not in names:
                raise self._form_error(primal, fields, "a positional Tangent", path)
        known = set(names)
        for name, part in entries.items():
            if name not in known:
                self._check_extra(primal, fields, name, part, path)
        return [entries.get(name, _ZERO) for name in names]

    def _check_extra(
        self, primal: PyTree, fields: list[Field], name: Any, part: Any, path: str
    ) -> None:
        """Allow a name that is no child only for a static field, and only as zero."""
        if name in attribute_names(primal):
            if is_zero(part) or (isinstance(part, int | float) and part == 0):
                return
            raise self.error(
                f"{path}.{name}",
                f"is {describe(part)}, but that field is a constant of "
                f"{type(primal).__name__}. Use NoTangent(), or leave it out.",
            )
        options = [str(field.name) for field in fields] + attribute_names(primal)
        close = difflib.get_close_matches(str(name), options, n=1)
        advice = f"Did you mean {close[0]!r}?" if close else "Use only those."
        raise self.error(
            path,
            f"has the field {name!r}, but {type(primal).__name__} has only "
            f"{_names(fields)}. {advice}",
        )

    def _form_error(
        self, primal: PyTree, fields: list[Field], found: str, path: str
    ) -> RuleError:
        shown = _visible(fields)[:4]
        if all(isinstance(field.name, str) for field in shown):
            parts = [
                f"{f.name}={'[...]' if isinstance(f.value, tuple | list) else '...'}"
                for f in shown
            ]
            fix = f"Tangent({', '.join(parts)})"
        else:
            fix = f"a {type(primal).__name__} of {len(_visible(fields))} tangents"
        return self.error(
            path,
            f"is {found}, but the primal is a {type(primal).__name__} with the fields "
            f"{_names(fields)}. Write {fix}.",
        )


def _opens_variable(tangent: PyTree) -> bool:
    if isinstance(tangent, TangentFields):
        return list(tangent._entries) == ["value"]
    return is_variable(tangent)


def _visible(fields: list[Field]) -> list[Field]:
    return [field for field in fields if not str(field.name).startswith("_pytree__")]


def _names(fields: list[Field]) -> str:
    names = [repr(field.name) for field in _visible(fields)]
    return f"({', '.join([*names[:10], '...'] if len(names) > 11 else names)})"


def zero_for(leaf: Leaf) -> ZeroTangent | NoTangent:
    """The marker for a leaf without a tangent."""
    return _ZERO if is_differentiable(leaf) else NoTangent()
