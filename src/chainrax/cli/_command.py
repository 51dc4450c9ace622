"""`check` and `audit` from start to end. The work itself is done in other processes."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from chainrax.cli import _output, _process, _targets
from chainrax.cli._errors import UsageError
from chainrax.cli._results import Error, Job, Message, Note, Result, Step


def run(options: argparse.Namespace) -> int:
    """Do what the command line asks, print the results, and return the status."""
    if options.seed < 0:
        raise UsageError(f"--seed must not be negative, but is {options.seed}.")
    for flag, value in (("--timeout", options.timeout), ("--rtol", options.rtol or 0)):
        if not 0 <= value < math.inf:
            raise UsageError(f"{flag} must be a number from 0 up, but is {value}.")
    if options.plot:
        _output.prepare_plot(options.plot)
    plan = _audit_jobs if options.command == "audit" else _check_jobs
    messages = _gather(plan(options))
    results = [message for message in messages if isinstance(message, Result)]
    errors = [message for message in messages if isinstance(message, Error)]
    notes = [message.text for message in messages if isinstance(message, Note)]
    _require_results(options, results, errors, notes)

    show = _output.print_json if options.json else _output.print_table
    show(results, errors, notes, options.seed)
    if options.plot:
        _output.plot(results, options.plot)
    statuses = {result.status for result in results}
    if "fail" in statuses:
        return 1
    if any(error.is_usage for error in errors):
        return 2
    return 3 if errors or statuses - {"pass"} else 0


def _check_jobs(options: argparse.Namespace) -> list[Job]:
    if options.arg and not options.targets:
        raise UsageError("--arg needs a target, such as rules.py:function.")
    return _targets.jobs(options.targets, vars(options) | {"path": sys.path})


def _audit_jobs(options: argparse.Namespace) -> list[Job]:
    settings: dict[str, Any] = dict(vars(options))
    if options.program[:1] == ["--"]:
        del options.program[0]
    if options.module:
        # argparse ends -m's words at a "--", which the program should get too.
        settings["module"] = options.module + options.program
    elif not options.program:
        raise UsageError("audit needs a program: SCRIPT.py, or -m MODULE.")
    elif not os.path.isfile(options.program[0]):
        raise UsageError(
            f"{options.program[0]}: no such file. For a module, write -m before it."
        )
    if options.save:
        try:
            options.save.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"--save needs a folder to write to: {error}") from None
        settings["save"] = options.save.resolve()
    return [Job(settings)]


def _gather(jobs: Sequence[Job]) -> list[Message]:
    console, messages = Console(stderr=True), []
    progress = console.status("")
    try:
        for job in jobs:
            for message in _process.run(job):
                messages.append(message)
                # An audited program has the terminal to itself.
                if not isinstance(message, Step) or message.kind == "program":
                    continue
                if console.is_terminal:
                    progress.update(Text(f"Checking {_output.plain(message.name)}"))
                    progress.start()
    finally:
        if console.is_terminal:
            progress.stop()
    return messages


def _require_results(
    options: argparse.Namespace,
    results: Sequence[Result],
    errors: Sequence[Error],
    notes: Sequence[str],
) -> None:
    is_audit = options.command == "audit"
    if results:
        if (
            not is_audit
            and options.arg
            and all(x.status == "unchecked" for x in results)
        ):
            raise UsageError(f"{results[0].name}: {results[0].notes[0]}")
        return
    for error in errors:
        if error.is_usage or is_audit:
            raise UsageError(f"{error.name}: {error.message}")
    chosen = f" with {options.k!r} in its name" if options.k else ""
    if is_audit and (options.k or not notes):
        raise UsageError(
            f"nothing to check: the program called no rule{chosen}. Calls in other "
            "processes, such as those of pytest -n, are not seen."
        )
    if not is_audit and not errors:
        raise UsageError(
            f"nothing to check: there is no rule{chosen}. `chainrax audit` also finds "
            "those that are defined inside functions."
        )
