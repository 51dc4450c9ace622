"""Checking what one process of an audited program has recorded."""

import functools
import itertools
import pkgutil
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chainrax.cli._results import Conclusion, Result, Send, Step, check_options

if TYPE_CHECKING:
    from chainrax._audit.recording.recorder import Recorder
    from chainrax._audit.report import RuleReport


class Reference:
    """The function that `MODULE:FUNCTION` names, imported only after the program."""

    def __init__(self, target: str) -> None:
        self._module, _, self._name = target.partition(":")
        self._script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")

    @property
    def target(self) -> str:
        """As `chainrax check --reference` takes it."""
        source = self._script.resolve() if self._is_in_script else self._module
        return f"{source}:{self._name}"

    @property
    def _is_in_script(self) -> bool:
        return self._module in ("__main__", self._script.stem, self._script.name)

    @functools.cached_property
    def _function(self) -> Any:
        # Importing the script would run it a second time.
        module = "__main__" if self._is_in_script else self._module.removesuffix(".py")
        return pkgutil.resolve_name(f"{module}:{self._name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def check(recorder: "Recorder", options: dict[str, Any], send: Send) -> None:
    """Send each result as it comes, in case a later check crashes, and then all."""
    from chainrax._audit.inquiry import Inquiry

    inquiry = Inquiry(recorder, check_options(options), options["k"])
    subjects = inquiry.subjects()
    for number, subject in enumerate(subjects, start=1):
        kind = "gradient" if subject.is_gradient else "rule"
        location = subject.log.definition.location
        send(Step(kind, subject.name, location, f"{number} of {len(subjects)}"))
        send(_result(inquiry.examine(subject)))
    reports, gradients = inquiry.reports()
    results = []
    for report in reports + [x for x in gradients if all(x is not y for y in reports)]:
        results.append(result := _result(report))
        result.adds_nothing = all(report is not x for x in reports)
        if options["save"] and report.status == "fail" and not result.adds_nothing:
            note = _save(report, options)
            result.notes.append(note)
            result.lines.append(note)
    send(Conclusion(results, inquiry.notes(), inquiry.absences()))


def _result(report: "RuleReport") -> Result:
    if report.reason:
        return Result.unchecked(report.name, report.reason, report.location)
    return Result.of(report.name, report, report.location)


def _save(report: "RuleReport", options: dict[str, Any]) -> str:
    again = f"Repeat it with: {options['invocation']}"
    if report._inputs is None:
        return f"It was judged inside the program, so no file can hold it. {again}"
    stem = re.sub(r"\W", "", report.name) or "rule"
    try:
        path = _new_file(Path(options["save"]), stem)
        try:
            command = report.save(path)
        except BaseException:
            path.unlink()
            raise
    except (ValueError, OSError) as error:
        return f"Its inputs could not be saved: {error} {again}"
    # A file cannot say that some outputs were left out.
    if command is None or report._inputs.scope.changes_function:
        return (
            f"Its inputs are in {path}, but `chainrax check` cannot repeat it. {again}"
        )
    # The command would take these from pyproject.toml, which this run overrode.
    return f"Repeat it with: {' '.join([command, *options['overrides']])}"


def _new_file(folder: Path, stem: str) -> Path:
    """Made here and now, so it is neither the user's nor another process's."""
    for suffix in itertools.chain([""], map("-{}".format, itertools.count(2))):
        try:
            (path := folder / f"{stem}{suffix}.npz").touch(exist_ok=False)
        except FileExistsError:
            continue
        break
    return path
