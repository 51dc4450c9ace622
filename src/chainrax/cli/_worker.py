"""The process in which the user's code runs. `_process.py` starts and watches it."""

import dataclasses
import json
import os
import sys
import threading
import time
from pathlib import Path

from chainrax.cli._errors import UsageError
from chainrax.cli._results import Job, Send


def work(job: Job, send: Send) -> None:
    """Do a job. An audited program must be the first to import JAX."""
    if job.options["command"] == "audit":
        from chainrax.cli._audit import run
    else:
        from chainrax.cli._check import run
    run(job, send)


def _exit_with(parent: int) -> None:
    """A program or a hung rule must not outlive a command that was killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _main(request: Path, replies: Path) -> None:
    def write(kind: str, content: object) -> None:
        # The command may stop this process as soon as it has read the line.
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream and not stream.closed:
                stream.flush()
        with replies.open("a") as file:
            print(json.dumps([kind, content], default=lambda x: x.item()), file=file)

    job = Job(**json.loads(request.read_text()))
    threading.Thread(target=_exit_with, args=[os.getppid()], daemon=True).start()
    try:
        work(job, lambda x: write(type(x).__name__, dataclasses.asdict(x)))
    except UsageError as error:
        write("usage", str(error))
    else:
        write("done", None)


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:]))
