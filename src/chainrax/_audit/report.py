"""What an audit returns."""

import dataclasses
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax

from chainrax._audit import archive
from chainrax._audit.alone.scope import Scope
from chainrax._audit.options import flags, severity
from chainrax._audit.recording.operands import Recording
from chainrax._audit.recording.sampling import Log
from chainrax._audit.recording.site import Site
from chainrax._support.leaves import PyTree
from chainrax._support.messages import first_line
from chainrax.check._report import Report, Status


class Inputs(NamedTuple):
    """All that it takes to repeat the check of one call."""

    log: Log[Site]
    call: Recording[Site]
    scope: Scope
    options: Mapping[str, Any]


@dataclasses.dataclass(frozen=True, repr=False)
class RuleReport(Report):
    """The `Report` of a rule or a gradient, at the call that decided its verdict.

    Attributes:
        location: Where the rule is written, as `file:line`.
        calls: How often the rule ran. Each member of a `vmap` counts.
        reason: Why the status is "unchecked", if it is.
    """

    location: str = ""
    calls: int = 0
    reason: str = ""
    _inputs: Inputs | None = None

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
            why = self.reason or "it was judged inside a gradient, and not alone."
            raise ValueError(f"{self.name} has no inputs to give, since {why}")
        call = self._inputs.call
        return call.site.arguments(call.site.restore(call.arrays))

    def save(self, path: str | os.PathLike[str]) -> str | None:
        """Write the rule's inputs to an `.npz` file.

        Returns:
            The `chainrax check` command that repeats the check, or None if the rule or
            its reference cannot be imported, as one inside a function cannot.

        Raises:
            ValueError: If an input is an object that only a pickle could hold.
        """
        path, (args, kwargs) = Path(path), self._arguments()
        if path.suffix != ".npz":
            raise ValueError(f"save: the file's name must end in .npz, but is {path}.")
        assert self._inputs is not None
        log, call, scope, options = self._inputs
        fixed = sorted({*call.site.held, *scope.idle})
        archive.write(path, archive.Saved(args, kwargs, fixed))
        target = log.definition.target(call.site.rule)
        reference = getattr(log.reference, "target", "")
        if not target or (log.reference and not reference):
            return None
        words = ["chainrax", "check", target, "--arg", str(path), *flags(options)]
        return shlex.join(words + (["--reference", reference] if reference else []))

    def __repr__(self) -> str:
        lines = [f"{self.name} ({self.location}): {self.status}"]
        lines += [f"  {line}" for line in (self.reason, *self.findings) if line]
        return "\n".join(lines + [f"  note: {note}" for note in self.notes])


@dataclasses.dataclass(frozen=True, repr=False)
class Audit:
    """The result of `audit`. It is true only for a pass.

    Attributes:
        status: "fail" if a rule or a gradient fails. "inconclusive" if one is
            inconclusive or unchecked, or if none ran at all. Else "pass".
        reports: One for each rule that ran, in the order in which they were met, and
            then one for each gradient with a fault or a doubt that is no rule's.
        notes: Which rules were left out, and why.
        value: What the function returned.
        gradients: A report for each function that the program differentiated.
    """

    status: Status
    reports: tuple[RuleReport, ...]
    notes: tuple[str, ...]
    value: Any
    gradients: tuple[RuleReport, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the status is "pass"."""
        return self.status == "pass"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        others = [x for x in self.gradients if all(x is not y for y in self.reports)]
        reports = sorted(
            self.reports,
            key=lambda x: severity(x.status, [y.error for y in x.findings]),
        )
        lines = [line for x in reports + others for line in repr(x).splitlines()]
        lines += [f"note: {note}" for note in self.notes]
        return "\n  ".join([f"audit: {self.status}", *lines])


def has_leaked(error: BaseException | None) -> bool:
    """Whether a rule raised this as it holds a tracer of the program."""
    return error is not None and (
        isinstance(error, jax.errors.UnexpectedTracerError)
        or has_leaked(error.__cause__)
    )


def why_not_repeatable(error: Exception) -> str:
    """The reason for "unchecked", if a recorded call raises when it is repeated."""
    if has_leaked(error):
        return (
            "a rule reads a traced value that is no argument, such as an attribute or "
            "a global. Pass that value as an argument."
        )
    return f"it cannot run apart from the program: {first_line(error)}"
