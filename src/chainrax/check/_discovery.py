"""Finding the rules in a module, and running their examples."""

import dataclasses
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax

from chainrax._support.messages import first_line
from chainrax.check._api import checks_for
from chainrax.check._report import Finding, Report
from chainrax.rules import CustomRule

RULE_TYPES = (CustomRule, jax.custom_vjp, jax.custom_jvp)


@dataclasses.dataclass(frozen=True)
class Case:
    """A function, and a way to get inputs for it."""

    name: str
    function: Callable[..., Any]
    make_args: Callable[[], Any]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def run(self, **options: Any) -> list[Report]:
        """One report for each mode. Whatever the user's code raises is a failure."""
        options = {**self.options, **options}
        try:
            args = self.make_args()
            if not isinstance(args, tuple) or hasattr(args, "_fields"):
                args = (args,)
            checks = checks_for(self.function, args, options.get("kwargs", {}))
            return [check(self.function, *args, **options) for check in checks]
        except (Exception, SystemExit) as error:
            message = f"the function or its example raised {first_line(error)}"
            finding = Finding("fail", "crash", "", message)
            return [Report(self.name, "rrule", options.get("seed", 0), (finding,))]


def find_rules(module: types.ModuleType) -> Iterator[tuple[str, Any]]:
    """The rules that a module defines, as functions or as methods of its classes."""
    for name, value in list(vars(module).items()):
        if isinstance(value, RULE_TYPES) and not _is_imported(value, module):
            yield name, value
        elif isinstance(value, type) and value.__module__ == module.__name__:
            for method, member in vars(value).items():
                member = member.__func__ if isinstance(member, staticmethod) else member
                if isinstance(member, RULE_TYPES):
                    yield f"{name}.{method}", member


def _is_imported(rule: Any, module: types.ModuleType) -> bool:
    """Whether another module holds `rule` under its own name.

    `__module__` alone does not say: a rule for `jnp.exp` takes over JAX's.
    """
    home = sys.modules.get(getattr(rule, "__module__", None) or "")
    name = getattr(rule, "__name__", "")
    return home is not module and getattr(home, name, None) is rule


def example_cases(name: str, rule: Any) -> list[Case]:
    """One case for each `def_example` of a rule."""
    examples = rule.examples if isinstance(rule, CustomRule) else []
    return [
        Case(
            f"{name}[{number}]" if len(examples) > 1 else name,
            rule,
            example.make_args,
            {"kwargs": example.kwargs, "fixed": example.fixed},
        )
        for number, example in enumerate(examples)
    ]
