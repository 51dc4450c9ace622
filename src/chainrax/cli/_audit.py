"""`chainrax audit`, in its worker: run the program, then check what it called."""

import contextlib
import importlib.util
import os
import re
import runpy
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chainrax._audit.import_hook import once_imported
from chainrax._support.messages import first_line
from chainrax.cli._errors import UsageError
from chainrax.cli._results import Error, Job, Note, Result, Send, Step, check_options

if TYPE_CHECKING:
    from chainrax._audit.recorder import Recorder
    from chainrax._audit.report import RuleReport


def run(job: Job, send: Send) -> None:
    """Recording starts when the program imports JAX, which it may configure before."""
    options, recorders, process = job.options, [], os.getpid()
    name, *arguments = options["module"] or options["program"]
    send(Step("program", name))
    with contextlib.ExitStack() as stack:

        def record() -> None:
            from chainrax._audit.recorder import Recorder
            from chainrax._audit.thinning import thinning

            recorders.append(Recorder(options["ignore"], options["seed"]))
            stack.enter_context(recorders[0].recording(this_thread=False))
            stack.enter_context(thinning())

        stack.enter_context(once_imported("jax", record, through="chainrax"))
        failure = _execute(name, arguments, is_module=bool(options["module"]))
    if os.getpid() != process:
        sys.exit(bool(failure))  # The program forked, and this is its child.
    if failure:
        send(Error(name, failure))
    for recorder in recorders:
        _check(recorder, options, send)


def _execute(name: str, arguments: list[str], *, is_module: bool) -> str:
    """Run a program as `python` would, and say how it failed, if it did."""
    sys.argv = [name, *arguments]
    sys.path.insert(0, str(Path.cwd() if is_module else Path(name).resolve().parent))
    if is_module and not importlib.util.find_spec(name.partition(".")[0]):
        raise UsageError(f"there is no module named {name!r}.")
    try:
        if is_module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(name), run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return f"it exited with status {stop.code}." if stop.code else ""
        print(stop.code, file=sys.stderr)
        return f"it exited with: {stop.code}"
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return f"it raised {first_line(error)}"
    return ""


def _check(recorder: "Recorder", options: dict[str, Any], send: Send) -> None:
    from chainrax._audit import api

    rules = [
        (definition, log)
        for definition, log in api.rules_that_ran(recorder)
        if options["k"].lower() in definition.name.lower()
    ]
    places = [[definition.name, definition.location] for definition, _ in rules]
    saved: set[str] = set()
    for number, (definition, log) in enumerate(rules):
        send(Step("rule", definition.name, definition.location, places[number + 1 :]))
        report = api.examine(definition, log, check_options(options))
        if report.reason:
            send(Result.unchecked(report.name, report.reason, report.location))
            continue
        result = Result.of(report.name, report, report.location)
        if options["save"] and report.status == "fail":
            note = _save(report, Path(options["save"]), saved)
            result.notes.append(note)
            result.lines.append(note)
        send(result)
    # With nothing to check and nothing left out, the command has words of its own.
    if rules or recorder.ignored:
        for note in api.left_out(recorder):
            send(Note(note))


def _save(report: "RuleReport", folder: Path, taken: set[str]) -> str:
    stem = re.sub(r"\W", "", report.name) or "rule"
    while stem in taken:
        stem += "_"
    taken.add(stem)
    path = folder / f"{stem}.npz"
    try:
        command = report.save(path)
    except (ValueError, OSError) as error:
        return f"Its inputs could not be saved: {error}"
    if command is None:
        return f"Its inputs are in {path}, but the rule cannot be imported by name."
    return f"Repeat it with: {command}"
