"""What the command asks of a worker process, and what comes back. Neither needs JAX."""

import contextlib
import dataclasses
import json
import math
import sys
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from chainrax.check import Report


@dataclasses.dataclass
class Job:
    """The work of one process of `check`.

    Attributes:
        options: The command line's.
        source: The file or the module to import.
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
        kind: "import", "rule" or "gradient".
        progress: Such as "2 of 5", if it is known how many there are.
    """

    kind: str
    name: str
    location: str = ""
    progress: str = ""


@dataclasses.dataclass
class Result:
    """One row of the table. The findings are as `--json` prints them.

    Attributes:
        adds_nothing: Whether it is a gradient that passes, or fails for a rule's fault.
    """

    name: str
    status: str
    mode: str = ""
    location: str = ""
    findings: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    lines: list[str] = dataclasses.field(default_factory=list)
    curves: list[Any] = dataclasses.field(default_factory=list)
    resolution: float | None = None
    adds_nothing: bool = False

    @classmethod
    def of(cls, name: str, report: "Report", location: str = "") -> "Result":
        """A check's report."""
        findings = [
            {key: _encode(value) for key, value in dataclasses.asdict(finding).items()}
            for finding in report.findings
        ]
        lines = [*map(str, report.findings), *(f"note: {x}" for x in report.notes)]
        curves = [(c.path, list(c.steps), list(c.errors)) for c in report.curves]
        row = name, report.status, report.mode, location
        return cls(*row, findings, list(report.notes), lines, curves, report.resolution)

    @classmethod
    def unchecked(cls, name: str, reason: str, location: str = "") -> "Result":
        """A rule that has no report."""
        return cls(name, "unchecked", "", location, notes=[reason], lines=[reason])

    @classmethod
    def fatal(cls, step: Step, message: str) -> "Result":
        """A rule whose check ended its process, or never ended."""
        finding = {"status": "fail", "kind": "crash", "path": "", "message": message}
        findings = [finding | dict.fromkeys(["index", "expected", "actual", "error"])]
        return cls(step.name, "fail", "", step.location, findings, lines=[message])


@dataclasses.dataclass
class Error:
    """A module that could not be imported, or an audited program that failed."""

    name: str
    message: str
    is_usage: bool = False


@dataclasses.dataclass
class Conclusion:
    """The final results of one process of an audit.

    Attributes:
        absences: Notes of what it never met, which hold only if no process did.
    """

    results: list[Result]
    notes: list[str]
    absences: list[str]


@dataclasses.dataclass
class End:
    """The last message of a worker. `usage` says what was wrong with the job."""

    usage: str = ""


Message: TypeAlias = Step | Result | Error | Conclusion | End
Send: TypeAlias = Callable[[Message], object]
_KINDS = {kind.__name__: kind for kind in typing.get_args(Message)}


def append(path: Path, message: Message) -> None:
    """Unlike a pipe, a file does not care which processes the user's code starts."""
    # The command may stop this process as soon as it has read the line.
    for stream in (sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    content = [type(message).__name__, dataclasses.asdict(message)]
    with path.open("a") as file:
        print(json.dumps(content, default=lambda x: x.item()), file=file)


class Inbox:
    """The messages that another process appends to a file."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0

    def read(self) -> Iterator[Message]:
        """Those that have been completed since the last time."""
        with self._path.open("rb") as file:
            file.seek(self._position)
            lines = [line for line in file if line.endswith(b"\n")]
        for line in lines:
            self._position += len(line)
            kind, fields = json.loads(line)
            if kind == Conclusion.__name__:
                fields["results"] = [Result(**x) for x in fields["results"]]
            yield _KINDS[kind](**fields)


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
