"""What the command asks of a worker process, and what comes back. Neither needs JAX."""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from chainrax.check import Report


@dataclasses.dataclass
class Job:
    """The work of one process.

    Attributes:
        options: The command line's.
        source: For `check`, the file or the module to import.
        function: The one function of it to check, or "" for its rules.
        label: What to call the source in the table, or "" for its module's name.
        is_named: Whether the user named the source, or it was found in a folder.
        skip: The steps that an earlier process, which died, has already had.
    """

    options: dict[str, Any]
    source: str = ""
    function: str = ""
    label: str = ""
    is_named: bool = True
    skip: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Step:
    """What a worker is about to do, and so what is to blame if it dies or hangs.

    Attributes:
        kind: "import", "program" or "rule".
        waiting: The names and locations of the rules that would be lost with it.
    """

    kind: str
    name: str
    location: str = ""
    waiting: list[list[str]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Result:
    """One row of the table. The findings are as `--json` prints them."""

    name: str
    status: str
    mode: str = ""
    location: str = ""
    findings: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    lines: list[str] = dataclasses.field(default_factory=list)
    curves: list[Any] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, name: str, report: "Report", location: str = "") -> "Result":
        """A check's report."""
        findings = [
            {key: _encode(value) for key, value in dataclasses.asdict(finding).items()}
            for finding in report.findings
        ]
        lines = [*map(str, report.findings), *(f"note: {x}" for x in report.notes)]
        curves = [(c.path, list(c.steps), list(c.errors)) for c in report.curves]
        notes, mode = list(report.notes), report.mode
        return cls(name, report.status, mode, location, findings, notes, lines, curves)

    @classmethod
    def unchecked(cls, name: str, reason: str, location: str = "") -> "Result":
        """A rule that has no report."""
        return cls(name, "unchecked", "", location, notes=[reason], lines=[reason])

    @classmethod
    def fatal(cls, step: Step, message: str) -> "Result":
        """A rule whose check ended its process, or never ended."""
        finding = {"status": "fail", "kind": "crash", "path": "", "message": message}
        findings = [finding | dict.fromkeys(["index", "expected", "actual"])]
        return cls(step.name, "fail", "", step.location, findings, lines=[message])


@dataclasses.dataclass
class Error:
    """A module that could not be imported, or an audited program that failed."""

    name: str
    message: str
    is_usage: bool = False


@dataclasses.dataclass
class Note:
    """A remark on the run as a whole."""

    text: str


Message: TypeAlias = Step | Result | Error | Note
Send: TypeAlias = Callable[[Message], object]


def _encode(value: Any) -> Any:
    """JSON has no complex numbers, no NaN and no infinity."""
    if isinstance(value, complex):
        return {"real": _encode(value.real), "imag": _encode(value.imag)}
    is_odd = isinstance(value, float) and not math.isfinite(value)
    return str(value) if is_odd else value


def check_options(options: dict[str, Any]) -> dict[str, Any]:
    """The command line's options, as `check_rrule` takes them."""
    chosen = {name: options[name] for name in ("seed", "special", "order", "rtol")}
    return chosen | {"curves": bool(options["plot"])}
