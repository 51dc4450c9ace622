"""Sorting a call's arguments into those that get tangents and those that do not."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from chainrax._support.leaves import PyTree

_POSITIONAL = (
    inspect.Parameter.POSITIONAL_ONLY,
    inspect.Parameter.POSITIONAL_OR_KEYWORD,
)


class Arguments(NamedTuple):
    """The arguments of one call.

    Attributes:
        args: Every positional parameter, also those given by name or left at their
            defaults.
        options: The keyword-only arguments.
        given: How many arguments came by position.
    """

    args: tuple[PyTree, ...]
    options: dict[str, Any]
    given: int


class Signature:
    """What a function or a rule accepts."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            self._signature = inspect.signature(function)
        except (TypeError, ValueError):
            self._signature = inspect.signature(lambda *args, **kwargs: None)
        parameters = self._signature.parameters.values()
        kinds = {parameter.kind for parameter in parameters}
        positional = [p for p in parameters if p.kind in _POSITIONAL]
        self.positional = [parameter.name for parameter in positional]
        self.required = sum(p.default is p.empty for p in positional)
        self.names = set(self._signature.parameters)
        self.has_varargs = inspect.Parameter.VAR_POSITIONAL in kinds
        self.has_varkw = inspect.Parameter.VAR_KEYWORD in kinds
        self.has_options = self.has_varkw or inspect.Parameter.KEYWORD_ONLY in kinds

    def sort(
        self, name: str, args: tuple[PyTree, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        """Sort the arguments of a call to this function."""
        if not kwargs and not self.has_options and len(args) == len(self.positional):
            return Arguments(args, {}, len(args))
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name}: {error}") from None
        bound.apply_defaults()
        return Arguments(bound.args, bound.kwargs, len(args))

    def keywords_for(
        self, rule: "Signature", call: Arguments, count: int
    ) -> dict[str, Any]:
        """The keywords for a rule that takes the first `count` arguments by position.

        An argument that is still at this function's default is left out if the rule
        does not know its name.
        """
        named = dict(zip(self.positional[count:], call.args[count:], strict=False))
        parameters = self._signature.parameters
        return {
            name: value
            for name, value in {**named, **call.options}.items()
            if rule.has_varkw
            or name in rule.names
            or name not in parameters
            or value is not parameters[name].default
        }

    def count_for_rrule(self, rrule: "Signature", call: Arguments) -> int:
        """How many arguments an rrule takes by position."""
        if rrule.has_varargs or len(call.args) > len(self.positional):
            return len(call.args)
        return min(len(call.args), max(len(rrule.positional), self.required))

    def count_for_frule(self, frule: "Signature", call: Arguments) -> int:
        """How many arguments are an frule's `primals`: all that it does not name."""
        declared = frule.names - set(frule.positional[:2])
        takes_the_rest = frule.has_varkw and not self.has_options
        for index, name in enumerate(self.positional):
            is_spare = index >= max(call.given, self.required)
            if name in declared or (takes_the_rest and is_spare):
                return index
        return len(call.args)


@dataclasses.dataclass(frozen=True)
class Rule:
    """A user's rule, and the options that it was defined with."""

    function: Callable[..., Any]
    selective: bool = False
    markers: bool = False

    @functools.cached_property
    def signature(self) -> Signature:
        """Read on first use: a function may lack its defaults while being unpickled."""
        return Signature(self.function)
