"""Running a job in a process of its own, which may crash, hang or print anything.

The worker appends its messages to a file. Unlike a pipe, that works on every system,
and does not care which processes the user's code starts.
"""

import contextlib
import dataclasses
import json
import signal
import subprocess
import sys
import tempfile
import time
import typing
from collections.abc import Iterator
from pathlib import Path

from chainrax.cli._errors import UsageError
from chainrax.cli._results import Error, Job, Message, Result, Step

_KINDS = {kind.__name__: kind for kind in typing.get_args(Message)}
_POLL_SECONDS = 0.02
# How long an audited program gets to tidy up, after Ctrl-C.
_GRACE_SECONDS = 5


class _Died(Exception):
    """The worker ended, or was stopped, before it had finished."""


def run(job: Job) -> Iterator[Message]:
    """The job's messages. A step that kills its process does not stop the others."""
    while True:
        step = None
        try:
            for message in _messages(job):
                if isinstance(message, Step):
                    step = message
                    job.skip += [step.name] if step.kind == "rule" else []
                yield message
            return
        except _Died as death:
            if step is None:
                raise UsageError(f"could not start a worker: {death}") from None
            if step.kind == "rule":
                yield Result.fatal(step, str(death))
            else:
                job.skip.append(step.name)
                is_usage = job.is_named and step.name == job.source
                yield Error(step.name, str(death), is_usage)
        for name, location in step.waiting:
            reason = (
                f"its inputs were lost with {step.name}. Run with --ignore for that."
            )
            yield Result.unchecked(name, reason, location)
        if job.options["command"] == "audit" or job.source == step.name:
            return


def _messages(job: Job) -> Iterator[Message]:
    is_audit, timeout = job.options["command"] == "audit", job.options["timeout"]
    with tempfile.TemporaryDirectory(prefix="chainrax-") as folder:
        request, replies = Path(folder, "job.json"), Path(folder, "messages.jsonl")
        request.write_text(json.dumps(dataclasses.asdict(job), default=str))
        replies.touch()
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", "chainrax.cli._worker", request, replies],
            stdin=None if is_audit else subprocess.DEVNULL,
            # What the user's code prints must not end up among the results.
            stdout=None if is_audit and not job.options["json"] else 2,
        )
        try:
            yield from _follow(worker, replies, timeout)
            if is_audit:
                # The program's threads and exit handlers may still be saving its work.
                worker.wait()
        except _Died:
            worker.kill()
            raise
        finally:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    worker.wait(_GRACE_SECONDS if is_audit else 0)
            finally:
                worker.kill()
                worker.wait()


def _follow(
    worker: subprocess.Popen[bytes], replies: Path, timeout: float
) -> Iterator[Message]:
    deadline, line = float("inf"), ""
    with replies.open() as file:
        while True:
            status = worker.poll()
            line += file.readline()
            if line.endswith("\n"):
                (kind, fields), line = json.loads(line), ""
                if kind == "done":
                    return
                if kind == "usage":
                    raise UsageError(fields)
                message = _KINDS[kind](**fields)
                if isinstance(message, Step):
                    is_limited = timeout and message.kind != "program"
                    deadline = time.monotonic() + (
                        timeout if is_limited else float("inf")
                    )
                yield message
            elif status == -signal.SIGINT:
                raise KeyboardInterrupt
            elif status is not None:
                raise _Died(_cause_of_death(status))
            elif time.monotonic() > deadline:
                raise _Died(f"it did not finish in {timeout:g} s. --timeout sets that.")
            else:
                time.sleep(_POLL_SECONDS)


def _cause_of_death(status: int) -> str:
    if status < 0:
        return f"its process crashed ({signal.strsignal(-status)})."
    return f"it ended its process, with status {status}."
