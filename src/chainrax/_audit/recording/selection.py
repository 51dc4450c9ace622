"""Which rules are to be checked, and which are wrong on purpose."""

import enum
import fnmatch
import itertools
from collections.abc import Mapping, Sequence

from chainrax._audit.options import GRADIENT
from chainrax.check._kinds import Definition, Function, Rule, module_of


class Role(enum.Enum):
    """What the audit makes of a hand-written derivative."""

    CHECKED = enum.auto()
    SURROGATE = enum.auto()  # It is meant to differ from the function's.
    GUARD = enum.auto()  # It watches or refuses, or is exact at a special point.
    IN_PLACE = enum.auto()  # It is right only as its library uses it.


_LIBRARIES = {
    "equinox._errors": Role.GUARD,
    "equinox.debug": Role.GUARD,
    "equinox.internal._nontraceable": Role.GUARD,
    # Right only for the entries of its buffers that the caller reads.
    "equinox.internal._loop.checkpointed": Role.IN_PLACE,
    "flax.linen.fp8_ops": Role.SURROGATE,
    "jax._src.ad_checkpoint": Role.GUARD,
    "jax._src.numpy.ufuncs:_sinc_maclaurin": Role.GUARD,
    "lineax._norm:_zero_grad_at_zero": Role.GUARD,
    "optax._src.utils:_scale_gradient": Role.SURROGATE,
}


class Label(str):
    """The name of the `jax.named_scope` around a rule's call, which knows the rule.

    JAX carries a scope through every transform, and changes no result for it.
    """

    definition: Definition
    role: Role

    @classmethod
    def of(cls, definition: Definition, role: Role) -> "Label":
        """A label that reads as the rule's name."""
        label = cls(definition.name)
        label.definition, label.role = definition, role
        return label

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


class Selection:
    """The user's `ignore` and `reference`. Each entry is a rule or a pattern.

    Attributes:
        ignored: The names of what was left out, each with the user's reason, or "".
        unused: The entries that have matched nothing so far.
    """

    def __init__(
        self,
        ignore: Mapping[str | Rule, str],
        references: Mapping[str | Rule, Function],
    ) -> None:
        self._ignore, self._references = ignore, references
        self.ignored: dict[str, str] = {}
        self.unused = [*ignore, *references]
        self._named: dict[Definition, tuple[list[str], Role]] = {}

    def choose(
        self, definition: Definition, rule: Rule
    ) -> tuple[Role, Function | None]:
        """A rule's role, and the function to check it against, if there is one."""
        if definition not in self._named:
            spellings = _spellings(
                definition, definition.variable(rule) if rule else ""
            )
            entries = *self._ignore, *self._references
            known = (role for x, role in _LIBRARIES.items() if x in spellings)
            self._named[definition] = (
                [x for x in entries if isinstance(x, str) and _names(x, spellings)],
                next(known, Role.CHECKED),
            )
        named, role = self._named[definition]
        if module_of(getattr(rule, "primal", id)).startswith("chainrax.rules"):
            role = Role.SURROGATE  # `hook` and its kin, which wrap the user's function
        own = [x for x in (*self._ignore, *self._references) if x is rule]
        for entry in (matches := [*own, *named]):
            self.unused = [x for x in self.unused if x is not entry]
        for entry in (x for x in matches if x in self._references):
            return Role.SURROGATE, self._references[entry]
        if matches or role in (Role.SURROGATE, Role.GUARD):
            self.ignored[definition.name] = self._ignore[matches[0]] if matches else ""
        return Role.SURROGATE if matches else role, None

    def is_ignored_gradient(self, definition: Definition) -> bool:
        """Its name has a prefix, so that a pattern for rules hides no gradient."""
        name = f"{GRADIENT}{definition.name}"
        named = [
            x for x in self._ignore if isinstance(x, str) and x.startswith(GRADIENT)
        ]
        for entry in (x for x in named if _names(x, [name])):
            self.unused = [x for x in self.unused if x is not entry]
            self.ignored[name] = self._ignore[entry]
        return name in self.ignored


def _spellings(definition: Definition, variable: str) -> list[str]:
    """The names of a rule, and of the module and the packages that define it."""
    own = {definition.name, definition.qualified_name, variable} - {""}
    module = definition.module
    spellings = [*own, *(f"{module}{dot}{name}" for name in own for dot in ".:")]
    return [*spellings, *itertools.accumulate(module.split("."), "{}.{}".format)]


def _names(pattern: str, spellings: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(spelling, pattern) for spelling in spellings)
