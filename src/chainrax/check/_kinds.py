"""The kinds of hand-written rule, behind one interface."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax

from chainrax._support import closures
from chainrax._support.jax_internals import custom_rules
from chainrax._support.leaves import Leaf, PyTree, is_array, is_differentiable
from chainrax._support.messages import name_of
from chainrax._support.parameters import is_instance
from chainrax.rules import CustomRule

Rule: TypeAlias = Any
"""A `custom_rule`, a `custom_jvp`, a `custom_vjp`, or Equinox's form of either."""
Function: TypeAlias = Callable[..., Any]

CLASSES: tuple[type[Any], ...] = (CustomRule, *custom_rules.CLASSES)
EQUINOX_CLASSES = ("filter_custom_jvp", "filter_custom_vjp")
# Modules that wrap the functions which a rule's author wrote.
_WRAPPING = (
    *custom_rules.MODULES,
    jax.jvp.__module__,
    "chainrax.rules",
    "equinox._ad",
    "flax.core.lift",
    "flax.linen.transforms",
)


def is_rule(value: object) -> bool:
    """Whether `value` is a function with a hand-written derivative."""
    return isinstance(value, CLASSES) or is_instance(value, "equinox", *EQUINOX_CLASSES)


def jax_level(rule: Rule) -> Rule:
    """The `custom_jvp` inside Equinox's form of it; any other rule as it is."""
    return rule.fn if is_instance(rule, "equinox", "filter_custom_jvp") else rule


def functions_of(
    rule: Rule, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
) -> list[Function]:
    """The function itself, and then those that differentiate this call."""
    rule = jax_level(rule)
    if isinstance(rule, CustomRule):
        lookups = rule.rrule_for, rule.frule_for
        found = [rule.primal, *(find(*args, **kwargs) for find in lookups)]
    elif isinstance(rule, custom_rules.CLASSES):
        found = custom_rules.functions_of(rule)
    else:
        found = [rule.fn, rule.fn_bwd, rule.fn_fwd]
    return [function for function in found if function is not None]


def by_position(
    rule: Rule, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
) -> tuple[tuple[PyTree, ...], dict[str, PyTree]]:
    """Move the keyword arguments that the rule differentiates to their positions."""
    if not kwargs or not isinstance(rule, CLASSES):
        return tuple(args), dict(kwargs)
    bound = inspect.signature(rule).bind(*args, **kwargs)
    if bound.kwargs and not isinstance(rule, CustomRule):
        bound.apply_defaults()
    return bound.args, bound.kwargs


def without_tangent(rule: Rule, args: Sequence[PyTree]) -> set[str]:
    """The paths of the float leaves that the rule declares to be constants."""

    def is_constant(position: int, leaf: Leaf) -> bool:
        if isinstance(rule, CLASSES):
            return position in custom_rules.nondiff_argnums(rule)
        is_first_only = is_instance(rule, "equinox", "filter_custom_vjp")
        return not is_array(leaf) or (is_first_only and position > 0)

    return {
        f"args[{position}]{jax.tree_util.keystr(keys)}"
        for position, arg in enumerate(args)
        for keys, leaf in jax.tree.leaves_with_path(arg)
        if is_differentiable(leaf) and is_constant(position, leaf)
    }


def module_of(function: Function) -> str:
    """The module that holds a function's code, whatever `functools.wraps` claims."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def as_written(function: Function) -> Function:
    """The author's own function, inside partials, decorators and other wrappers."""
    queue = [function]
    for candidate in queue:
        candidate = inspect.unwrap(candidate)
        if isinstance(candidate, functools.partial):
            queue += [candidate.func, *filter(callable, candidate.args)]
        elif isinstance(candidate, types.MethodType):
            queue.append(candidate.__func__)
        elif module_of(candidate).startswith(_WRAPPING):
            queue += [
                inner
                for _, _, value in closures.variables(candidate)
                for inner in (value if isinstance(value, tuple) else [value])
                if callable(inner) and not is_rule(inner)
                if not any(inner is seen for seen in queue)
            ]
        else:
            return (
                candidate if inspect.isroutine(candidate) else type(candidate).__call__
            )
    return function


@dataclasses.dataclass(frozen=True)
class Definition:
    """Where a rule was written. Rules that one piece of code makes have equal ones."""

    name: str
    qualified_name: str
    module: str
    location: str
    derivative: types.CodeType | None
    namespace: Mapping[str, Any] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, rule: Rule, functions: Sequence[Function]) -> "Definition":
        """The function's own line, unless its derivative is in another file."""
        primal, derivative = map(as_written, functions[:2])
        own, other = (getattr(f, "__code__", None) for f in (primal, derivative))
        is_apart = own and other and own.co_filename != other.co_filename
        is_wrapper = module_of(derivative).startswith(_WRAPPING)
        home = derivative if own is None or (is_apart and not is_wrapper) else primal
        code = getattr(home, "__code__", None)
        is_named = isinstance(rule, CLASSES) and hasattr(rule, "__name__")
        is_named = is_named and not module_of(functions[0]).startswith(_WRAPPING)
        return cls(
            name_of(rule if is_named else primal),
            getattr(primal, "__qualname__", "").replace("<locals>.", ""),
            module_of(home),
            f"{code.co_filename}:{code.co_firstlineno}" if code else "",
            other,
            getattr(home, "__globals__", {}),
        )

    def variable(self, rule: Rule) -> str:
        """The name by which `rule` can be taken from its module, or ""."""
        for name, value in list(self.namespace.items()):
            if value is rule:
                return name
            for method, member in vars(value).items() if type(value) is type else ():
                if getattr(member, "__func__", member) is rule:
                    return f"{name}.{method}"
        return ""

    def target(self, rule: Rule) -> str:
        """How `chainrax check` is told of `rule`, or "" if it cannot import it."""
        source = self.module
        # The search path of a script or a test is not that of the next command.
        # Python takes `__file__` from a script that has ended.
        file = self.namespace.get("__file__") or self.location.rpartition(":")[0]
        if source == "__main__" or "site-packages" not in file:
            source = file
        variable = self.variable(rule)
        return f"{source}:{variable}" if source and variable else ""
