"""Running the audited program, and following the messages of all its processes."""

import contextlib
import dataclasses
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from chainrax._audit.options import severity
from chainrax.cli._audit import inside, signals
from chainrax.cli._process import POLL_SECONDS, cause_of_death, out_of_time
from chainrax.cli._results import Conclusion, Error, Inbox, Message, Result, Step

_STARTUP = Path(__file__).with_name("startup")
_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
# After these, whoever sent them is waiting for the end, so nothing is checked.
_STOPS = "SIGTERM", "SIGHUP", "SIGQUIT"


@dataclasses.dataclass
class Outcome:
    """All that an audit found.

    Attributes:
        status: The program's exit status. It is negative after a signal.
    """

    results: list[Result]
    errors: list[Error]
    notes: list[str]
    status: int


class _Process:
    """What one process of the program has said so far."""

    def __init__(self, path: Path) -> None:
        self.inbox, self.pid = Inbox(path), int(path.stem)
        self.results: dict[tuple[str, str], Result] = {}
        self.conclusion: Conclusion | None = None
        self.step: Step | None = None
        self.raised, self.death, self.started = "", "", math.inf
        self.is_out_of_time = False

    def take(self, message: Message) -> None:
        if isinstance(message, Step):
            self.step, self.started = message, time.monotonic()
        elif isinstance(message, Result):
            about = self.step or message
            self.results[about.name, about.location] = message
        elif isinstance(message, Conclusion):
            self.conclusion, self.step, self.started = message, None, math.inf
        elif isinstance(message, Error):
            self.raised = message.message

    def final_results(self, *, was_stopped: bool) -> list[Result]:
        """A rule is to blame for a crash of its check, but may just be slow."""
        if self.conclusion:
            return self.conclusion.results
        reason = "the audit was stopped before it was checked." if was_stopped else ""
        if (step := self.step) and not was_stopped:
            death = self.death or "its process crashed."
            reason = (
                f"its inputs were lost with {step.name}. Run with --ignore for that."
            )
        results = {
            key: Result.unchecked(key[0], reason, key[1])
            if reason and x.notes == [inside.NOT_REACHED]
            else x
            for key, x in self.results.items()
        }
        if step and not was_stopped:
            results[step.name, step.location] = (
                Result.fatal(step, death)
                if step.kind == "rule" and not self.is_out_of_time
                else Result.unchecked(step.name, death, step.location)
            )
        return list(results.values())


def run(
    words: Sequence[str], options: dict[str, Any], show: Callable[[Step], object]
) -> Outcome:
    """Run `python *words`. `show` is told of each check as it begins."""
    received: list[int] = []
    with tempfile.TemporaryDirectory(
        prefix="chainrax-", ignore_cleanup_errors=True
    ) as name:
        folder = Path(name)
        (folder / inside.OPTIONS).write_text(json.dumps(options, default=str))

        def notify(number: int) -> None:
            received.append(number)
            if signal.Signals(number).name in _STOPS:
                (folder / inside.STOP).touch()

        path = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
        added = {"CHAINRAX_AUDIT": name, "PYTHONPATH": os.pathsep.join(path)}
        program = subprocess.Popen(
            [sys.executable, *words],
            env=os.environ | added,
            # What the program prints must not end up in the JSON.
            stdout=2 if options["json"] else None,
            close_fds=False,
        )
        with signals.passing_on(program, folder, notify):
            processes = _follow(program, folder, options["timeout"], show)
        has_foreign = (folder / "foreign").exists()
        was_stopped = (folder / inside.STOP).exists() or -program.returncode in received
    name = words[words[0] == "-m"]
    outcome = _outcome(name, program, processes, was_stopped=was_stopped)
    if has_foreign:
        message = "it ran JAX in another Python, which has no chainrax to record it."
        outcome.errors.append(Error(name, message))
    return outcome


def _follow(
    program: subprocess.Popen[bytes],
    folder: Path,
    timeout: float,
    show: Callable[[Step], object],
) -> list[_Process]:
    processes: dict[Path, _Process] = {}
    while True:
        has_ended = program.poll() is not None
        for path in sorted(folder.glob("*.jsonl")):
            process = processes.get(path) or processes.setdefault(path, _Process(path))
            for message in process.inbox.read():
                process.take(message)
                if isinstance(message, Step):
                    show(message)
            if timeout and time.monotonic() > process.started + timeout:
                process.death, process.started = out_of_time(timeout), math.inf
                process.is_out_of_time = True
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, _KILL)
        if has_ended:
            return list(processes.values())
        # Seldom, so as to take no time from the program.
        time.sleep(5 * POLL_SECONDS)


def _outcome(
    name: str,
    program: subprocess.Popen[bytes],
    processes: Sequence[_Process],
    *,
    was_stopped: bool,
) -> Outcome:
    main, status = (
        next((x for x in processes if x.pid == program.pid), None),
        program.returncode,
    )
    if main and main.step and not was_stopped:  # A check ended it, and not the program.
        main.death, status = main.death or cause_of_death(status), 0
    failure = (
        cause_of_death(status) if status < 0 else f"it exited with status {status}."
    )
    failure = main.raised if main and main.raised else failure
    errors = [Error(name, failure)] if status or (main and main.raised) else []

    def rank(result: Result) -> tuple[int, float]:
        return severity(result.status, [x["error"] for x in result.findings])

    # Several processes may have met one rule. The worst result stands for all.
    each = [(x, p) for p in processes for x in p.final_results(was_stopped=was_stopped)]
    each.sort(key=lambda pair: (rank(pair[0]), pair[0].adds_nothing))
    first: dict[tuple[str, str], _Process] = {}
    results = [x for x, p in each if first.setdefault((x.name, x.location), p) is p]
    conclusions = [x.conclusion for x in processes if x.conclusion]
    notes = [note for conclusion in conclusions for note in conclusion.notes]
    absent = [
        x
        for c in conclusions
        for x in c.absences
        if all(x in y.absences for y in conclusions)
    ]
    return Outcome(results, errors, list(dict.fromkeys(notes + absent)), status)
