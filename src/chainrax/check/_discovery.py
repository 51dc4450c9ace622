"""Finding the rules in a module, and running their examples."""

import dataclasses
import inspect
import linecache
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from chainrax._support.messages import first_line, is_out_of_memory
from chainrax.check._api import checks_for
from chainrax.check._kinds import Rule, as_written, is_rule, jax_level
from chainrax.check._report import Finding, Report, lack_of_memory
from chainrax.rules import CustomRule


@dataclasses.dataclass(frozen=True)
class Case:
    """A function, and a way to get inputs for it."""

    name: str
    function: Callable[..., Any]
    make_args: Callable[..., Any]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def run(
        self, passes_on: tuple[type[BaseException], ...] = (), **options: Any
    ) -> list[Report]:
        """One report for each mode.

        Whatever the user's code raises is a failure, unless it is a skip, a lack of
        memory, or of a class in `passes_on`.
        """
        options = {**self.options, **options}
        try:
            args = self.make_args()
            if not isinstance(args, tuple) or hasattr(args, "_fields"):
                args = (args,)
            kwargs = options.get("kwargs", {})
            checks = checks_for(jax_level(self.function), args, kwargs)
            return [check(self.function, *args, **options) for check in checks]
        except BaseException as error:
            if isinstance(error, (KeyboardInterrupt, *passes_on)):
                raise
            return [
                Report(self.name, "rrule", options.get("seed", 0), (_blame(error),))
            ]


def _blame(error: BaseException) -> Finding:
    if is_out_of_memory(error):
        return lack_of_memory(error)
    if type(error).__name__ in ("Skipped", "SkipTest"):  # pytest need not be installed.
        return Finding("inconclusive", "untested", "", f"its example skips: {error}")
    message = f"the function or its example raised {first_line(error)}"
    return Finding("fail", "crash", "", message)


def find_rules(module: types.ModuleType) -> Iterator[tuple[str, Rule]]:
    """The rules that a module defines, as functions or as methods of its classes."""
    for name, value in list(vars(module).items()):
        if is_rule(value) and _home(value, module) is module:
            yield name, value
        elif isinstance(value, type) and value.__module__ == module.__name__:
            for method, member in vars(value).items():
                if is_rule(member := _unwrapped(member)):
                    yield f"{name}.{method}", member


def _unwrapped(member: object) -> object:
    return member.__func__ if isinstance(member, staticmethod) else member


def offered_rules(module: types.ModuleType) -> list[tuple[str, Rule]]:
    """The rules that a module defines, and those that it re-exports.

    Another project's rule, such as `jax.nn.relu`, is most often imported to be used.
    It counts only if `__all__` names it, or if the module has no other rule.
    """
    imported = [
        (name, value)
        for name, value in list(vars(module).items())
        if is_rule(value) and _home(value, module) is not module
    ]
    exported = [
        (name, rule)
        for name, rule in imported
        if name in getattr(module, "__all__", ())
        or _project(_home(rule, module)) == _project(module)
    ]
    return [*find_rules(module), *exported] or imported


def examples_given_in(module: types.ModuleType, taken: set[int]) -> Iterator[Case]:
    """The examples of a module's own rules, and those that it gives to imported ones.

    Each is added to `taken`, so that no other module gives it again.
    """
    own = dict(find_rules(module))
    for name, rule in {**_reachable_rules(module), **own}.items():
        examples = rule.examples if isinstance(rule, CustomRule) else []
        for example, case in zip(examples, example_cases(name, rule), strict=True):
            is_given = name in own or not _is_given_elsewhere(example.make_args, module)
            if is_given and id(example) not in taken:
                taken.add(id(example))
                yield case


def _reachable_rules(module: types.ModuleType) -> dict[str, Rule]:
    """The rules that a module can name as `f`, `rules.f` or `Layer.f`."""
    found = {name: value for name, value in vars(module).items() if is_rule(value)}
    for name, holder in list(vars(module).items()):
        if isinstance(holder, type | types.ModuleType):
            members = ((k, _unwrapped(x)) for k, x in list(vars(holder).items()))
            found |= {f"{name}.{k}": x for k, x in members if isinstance(x, CustomRule)}
    return found


def _is_given_elsewhere(
    make_args: Callable[..., Any], module: types.ModuleType
) -> bool:
    """Whether it is written in another file, which gives examples itself."""
    home = inspect.getmodule(as_written(make_args))
    file = getattr(home, "__file__", None)
    if file is None or file == module.__file__:
        return False
    return any("def_example" in line for line in linecache.getlines(file))


def _home(rule: Rule, holder: types.ModuleType) -> types.ModuleType:
    """Another module that has `rule` under its own name, or else `holder`.

    `__module__` alone does not say: a rule for `jnp.exp` takes over JAX's.
    """
    home = sys.modules.get(getattr(rule, "__module__", None) or "", holder)
    return (
        home if getattr(home, getattr(rule, "__name__", ""), None) is rule else holder
    )


def _project(module: types.ModuleType) -> str:
    """The top package of a module, or the folder of one that has none."""
    package = (module.__package__ or "").partition(".")[0]
    return package or os.path.dirname(getattr(module, "__file__", None) or "")


def example_cases(name: str, rule: Rule) -> list[Case]:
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
