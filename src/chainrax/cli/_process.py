"""Running a job in a process of its own, which may crash, hang or print anything."""

import dataclasses
import json
import math
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from chainrax.cli._errors import UsageError
from chainrax.cli._results import End, Error, Inbox, Job, Message, Result, Step

POLL_SECONDS = 0.02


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
        if job.source == step.name:
            return


def _messages(job: Job) -> Iterator[Message]:
    with tempfile.TemporaryDirectory(prefix="chainrax-") as folder:
        request, replies = Path(folder, "job.json"), Path(folder, "messages.jsonl")
        request.write_text(json.dumps(dataclasses.asdict(job), default=str))
        replies.touch()
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", "chainrax.cli._worker", request, replies],
            stdin=subprocess.DEVNULL,
            stdout=2,  # What the user's code prints must not end up among the results.
        )
        try:
            yield from _follow(worker, Inbox(replies), job.options["timeout"])
        finally:
            worker.kill()
            worker.wait()


def _follow(
    worker: subprocess.Popen[bytes], inbox: Inbox, timeout: float
) -> Iterator[Message]:
    started = math.inf
    while True:
        status = worker.poll()
        for message in inbox.read():
            if isinstance(message, End) and message.usage:
                raise UsageError(message.usage)
            if isinstance(message, End):
                return
            started = time.monotonic() if isinstance(message, Step) else started
            yield message
        if status == -signal.SIGINT:
            raise KeyboardInterrupt
        if status is not None:
            raise _Died(cause_of_death(status))
        if timeout and time.monotonic() > started + timeout:
            raise _Died(out_of_time(timeout))
        time.sleep(POLL_SECONDS)


def out_of_time(timeout: float) -> str:
    """Why a check was stopped."""
    return f"it did not finish in {timeout:g} s. --timeout sets that."


def cause_of_death(status: int) -> str:
    """Words for the exit status of a process that should have gone on."""
    if status < 0:
        return f"its process was ended by a signal ({signal.strsignal(-status)})."
    return f"it ended its process, with status {status}."
