"""`check` and `audit` from start to end. The work itself is done in other processes."""

import argparse
import contextlib
import importlib.machinery
import importlib.util
import math
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from chainrax.cli import _output, _process, _targets
from chainrax.cli._audit import program, signals
from chainrax.cli._errors import UsageError
from chainrax.cli._results import Error, Result, Step


def run(options: argparse.Namespace) -> int:
    """Do what the command line asks, print the results, and return the status."""
    if options.seed < 0:
        raise UsageError(f"--seed must not be negative, but is {options.seed}.")
    for flag, value in (("--timeout", options.timeout), ("--rtol", options.rtol or 0)):
        if not 0 <= value < math.inf:
            raise UsageError(f"{flag} must be a number from 0 up, but is {value}.")
    if options.plot:
        _output.prepare_plot(options.plot)
    return _audit(options) if options.command == "audit" else _check(options)


def _report(
    options: argparse.Namespace,
    results: Sequence[Result],
    errors: Sequence[Error],
    notes: Sequence[str] = (),
) -> int:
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


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[Step], None]]:
    """A spinner on a terminal. In a log, a line for each numbered step."""
    console = Console(stderr=True)
    spinner = console.status("")

    def show(step: Step) -> None:
        text = f"Checking {_output.plain(step.name)}"
        text += f" ({step.progress})" if step.progress else ""
        if console.is_terminal:
            spinner.update(Text(text))
            spinner.start()
        elif step.progress:
            print(text, file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if console.is_terminal:
            spinner.stop()


def _chosen(options: argparse.Namespace) -> str:
    return f" with {options.k!r} in its name" if options.k else ""


def _check(options: argparse.Namespace) -> int:
    if options.arg and not options.targets:
        raise UsageError("--arg needs a target, such as rules.py:function.")
    results, errors = [], []
    with _progress() as show:
        for job in _targets.jobs(options.targets, vars(options) | {"path": sys.path}):
            for message in _process.run(job):
                if isinstance(message, Step):
                    show(message)
                elif isinstance(message, Result):
                    results.append(message)
                elif isinstance(message, Error):
                    errors.append(message)
    if results and options.arg and all(x.status == "unchecked" for x in results):
        raise UsageError(f"{results[0].name}: {results[0].notes[0]}")
    for error in (x for x in errors if x.is_usage and not results):
        raise UsageError(f"{error.name}: {error.message}")
    if not (results or errors):
        raise UsageError(
            f"nothing to check: there is no rule{_chosen(options)}. `chainrax audit` "
            "also finds those that are defined inside functions."
        )
    return _report(options, results, errors)


def _audit(options: argparse.Namespace) -> int:
    """The program's own failure is passed on, unless it would read as a verdict."""
    words, settings = _program(options), _audit_settings(options)
    with _progress() as show:
        outcome = program.run(words, settings, show)
    results, errors, own = outcome.results, outcome.errors, outcome.status
    is_passed_on = own not in (0, 1, 2)
    if not (results or is_passed_on):
        for error in errors:
            raise UsageError(f"{error.name}: {error.message}")
        if options.k or not any(x.startswith("Left out") for x in outcome.notes):
            raise UsageError(
                "nothing to check: the program called no rule and took no gradient"
                f"{_chosen(options)}."
            )
    status = _report(options, results, errors, outcome.notes)
    if -own in signals.PASSED_ON:  # A shell stops a loop only for such an end.
        sys.stdout.flush()
        signal.signal(-own, signal.SIG_DFL)
        signal.raise_signal(-own)
    if is_passed_on and status != 1:
        return own if own > 0 else 128 - own
    return status


def _program(options: argparse.Namespace) -> list[str]:
    """What follows `python` on its command line."""
    words = options.program[options.program[:1] == ["--"] :]
    if options.module:
        package = options.module[0].partition(".")[0]
        is_here = importlib.machinery.PathFinder.find_spec(package, [os.getcwd()])
        if not (package and (is_here or importlib.util.find_spec(package))):
            raise UsageError(f"there is no module named {options.module[0]!r}.")
        # argparse ends -m's words at a "--", which the program should get too.
        return ["-m", *options.module, *options.program]
    if not words:
        raise UsageError("audit needs a program: SCRIPT.py, or -m MODULE.")
    if not os.path.exists(words[0]):
        raise UsageError(f"{words[0]}: no such file. For a module, write -m before it.")
    return words


def _audit_settings(options: argparse.Namespace) -> dict[str, Any]:
    settings, config = dict(vars(options)), options.config
    settings["ignore"] = dict.fromkeys(options.ignore, "") | config.get("ignore", {})
    pairs = (text.partition("=")[::2] for text in options.reference)
    settings["reference"] = config.get("reference", {}) | dict(pairs)
    for name, target in settings["reference"].items():
        if not (name and all(target.rpartition(":"))):
            raise UsageError(
                f"a reference is given as NAME=MODULE:FUNCTION, but that of {name!r} "
                f"is {target!r}."
            )
    settings["invocation"] = shlex.join(["chainrax", *options.words])
    settings["overrides"] = [
        f"--{name} {settings[name]}"
        for name in ("seed", "order")
        if config.get(name, settings[name]) != settings[name]
    ]
    if options.save:
        try:
            options.save.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"--save needs a folder to write to: {error}") from None
        settings["save"] = options.save.resolve()
    return settings
