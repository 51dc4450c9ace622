"""Choosing among a function's rules by the type of its first argument."""

import types
import typing
from collections.abc import Iterable
from typing import Any

import jax

from chainrax._support.leaves import PyTree, is_differentiable
from chainrax.rules._signature import Rule

Entry = tuple[type, Any]


class RuleTable:
    """Rules by type. None in place of a rule means autodiff."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._rules = {kind: parts and Rule(*parts) for kind, parts in entries}

    def entries(self) -> list[Entry]:
        """The rules as plain tuples, for a pickle."""
        return [
            (kind, rule and (rule.function, rule.selective, rule.markers))
            for kind, rule in self._rules.items()
        ]

    def register(self, where: str, on: Any, rule: Rule | None) -> None:
        """Use `rule` for a class, a tuple of classes or a union."""
        if isinstance(on, types.UnionType):
            on = typing.get_args(on)
        for kind in on if isinstance(on, tuple) else (on,):
            if not isinstance(kind, type):
                raise TypeError(
                    f"{where} expects a class or a tuple of classes, but got {kind!r}."
                )
            self._rules[kind] = rule

    def find(self, args: tuple[PyTree, ...]) -> Rule | None:
        """The rule of the most specific class that the first argument belongs to."""
        if set(self._rules) <= {object}:
            return self._rules.get(object)
        first = args[0] if args else None
        # A transform turns floats and NumPy arrays into JAX arrays; the rule must not
        # depend on whether one is running.
        is_array = is_differentiable(first) or isinstance(first, jax.Array)
        matches = [
            kind
            for kind in self._rules
            if isinstance(first, kind) or (is_array and kind is jax.Array)
        ]
        best = [
            kind
            for kind in matches
            if not any(
                other is not kind and issubclass(other, kind) for other in matches
            )
        ]
        order = {kind: rank for rank, kind in enumerate(type(first).__mro__)}
        best.sort(key=lambda kind: order.get(kind, len(order)))
        return self._rules[best[0]] if best else None
