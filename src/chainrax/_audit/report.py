"""What an audit returns."""

import dataclasses
import os
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from chainrax._audit import archive
from chainrax._audit.site import Recording
from chainrax._support.leaves import PyTree
from chainrax.check._kinds import Definition
from chainrax.check._report import Report, Status


@dataclasses.dataclass(frozen=True, repr=False)
class RuleReport(Report):
    """The `Report` of one rule, at the recorded call that decided its verdict.

    Attributes:
        location: Where the rule is written, as `file:line`.
        calls: How often the rule ran. Each member of a `vmap` counts.
        reason: Why the status is "unchecked", if it is.
    """

    location: str = ""
    calls: int = 0
    reason: str = ""
    _inputs: tuple[Definition, Recording, Collection[str]] | None = None

    @property
    def status(self) -> Status | Literal["unchecked"]:  # type: ignore[override]
        """The verdict: "pass", "fail", "inconclusive" or "unchecked"."""
        return "unchecked" if self.reason else super().status

    @property
    def ok(self) -> bool:
        """Whether the rule was checked, and passed."""
        return self.status == "pass"

    @property
    def args(self) -> tuple[PyTree, ...]:
        """The positional arguments at which the rule was checked."""
        return self._arguments()[0]

    def _arguments(self) -> tuple[tuple[PyTree, ...], dict[str, PyTree]]:
        if self._inputs is None:
            raise ValueError(f"{self.name} has no inputs to give, since {self.reason}")
        call = self._inputs[1]
        return call.site.arguments(call.site.restore(call.arrays))

    def save(self, path: str | os.PathLike[str]) -> str | None:
        """Write the rule's inputs to an `.npz` file.

        Returns:
            The `chainrax check` command that repeats the check, or None if the rule
            cannot be imported, as when it is defined inside a function.

        Raises:
            ValueError: If an input is an object that only a pickle could hold.
        """
        path, (args, kwargs) = Path(path), self._arguments()
        if path.suffix != ".npz":
            raise ValueError(f"save: the file's name must end in .npz, but is {path}.")
        assert self._inputs is not None
        definition, call, fixed = self._inputs
        archive.write(path, archive.Saved(args, kwargs, sorted(fixed)))
        if not (target := definition.target(call.site.rule)):
            return None
        words = ["chainrax", "check", target, "--arg", str(path)]
        return shlex.join(words + (["--seed", str(self.seed)] if self.seed else []))

    def __repr__(self) -> str:
        lines = [f"{self.name} ({self.location}): {self.status}"]
        lines += [f"  {line}" for line in (self.reason, *self.findings) if line]
        return "\n".join(lines + [f"  note: {note}" for note in self.notes])


@dataclasses.dataclass(frozen=True, repr=False)
class Audit:
    """The result of `audit`. It is true only for a pass.

    Attributes:
        status: "fail" if a rule fails. "inconclusive" if one is inconclusive or
            unchecked, or if no rule ran at all. Else "pass".
        reports: One for each rule that ran, in the order in which they were met.
        notes: Which rules were left out, and why.
        value: What the function returned.
    """

    status: Status
    reports: tuple[RuleReport, ...]
    notes: tuple[str, ...]
    value: Any

    @property
    def ok(self) -> bool:
        """Whether the status is "pass"."""
        return self.status == "pass"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [line for report in self.reports for line in repr(report).splitlines()]
        lines += [f"note: {note}" for note in self.notes]
        return "\n  ".join([f"audit: {self.status}", *lines])
