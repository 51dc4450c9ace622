"""The part of a rule that a program relies on.

Many rules are right only for how they are used: they give no derivative for a mask,
ignore the cotangent of a statistic, or get one array twice and answer for it once.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from chainrax._audit.recording.sampling import Usage
from chainrax._audit.recording.site import Site
from chainrax._support.leaves import PyTree
from chainrax._support.paths import leaf_paths
from chainrax.check._kinds import Function


@dataclasses.dataclass(frozen=True)
class Scope:
    """What a check leaves out. The default is nothing.

    Attributes:
        idle: Inputs that the program never differentiates.
        twins: Inputs that are one array with an earlier input, and that input.
        unused: Outputs that the program never differentiates.
        constant: Outputs that the rule declares to have no derivative. Whether the
            program counts on one cannot be seen.
    """

    idle: tuple[str, ...] = ()
    twins: Mapping[str, str] = dataclasses.field(default_factory=dict)
    unused: tuple[str, ...] = ()
    constant: tuple[str, ...] = ()

    @classmethod
    def of(cls, site: Site, usage: Usage) -> "Scope":
        """The narrowest scope that covers what the program did."""
        constant = _absent(site.outputs, usage.pushed)
        unused = tuple(
            x for x in _absent(site.outputs, usage.pulled) if x not in constant
        )
        idle = _absent(site.paths.values(), usage.inputs)
        twins = {
            later: first for later, first in site.twins.items() if later not in idle
        }
        return cls(idle, twins, unused, constant)

    @property
    def changes_function(self) -> bool:
        """Whether it does more than hold inputs fixed."""
        return bool(self.twins or self.unused or self.constant)

    def narrow(self, rule: Function) -> Function:
        """The rule with its twins tied, and without the outputs that are left out."""

        def narrowed(*args: PyTree, **kwargs: Any) -> PyTree:
            leaves, treedef = jax.tree.flatten(args)
            inputs = dict(zip(leaf_paths(args, "args"), leaves, strict=True))
            tied = [inputs[self.twins.get(path, path)] for path in inputs]
            value = rule(*jax.tree.unflatten(treedef, tied), **kwargs)
            pairs = zip(
                leaf_paths(value, "output"), jax.tree.leaves(value), strict=True
            )
            dropped = {*self.unused, *self.constant}
            return [None if path in dropped else output for path, output in pairs]

        return narrowed if self.changes_function else rule

    def notes(self) -> list[str]:
        """What was left out, and why."""
        twins = [f"{later} with {first}" for later, first in self.twins.items()]
        groups = {
            "Held fixed, as the program does not differentiate them": self.idle,
            "Left out, as the program does not differentiate them": self.unused,
            "Moved together, as the program passes one array for both": twins,
        }
        return [f"{why}: {listed(paths)}." for why, paths in groups.items() if paths]


def listed(paths: Iterable[str]) -> str:
    """The first few of some paths."""
    paths = list(paths)
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3} more" if paths[3:] else "")


def _absent(paths: Iterable[str], seen: set[str]) -> tuple[str, ...]:
    """The paths that were not seen, unless none was."""
    paths = list(paths)
    return () if seen.isdisjoint(paths) else tuple(x for x in paths if x not in seen)
