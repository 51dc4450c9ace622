"""The process in which the user's code runs. `_process.py` starts and watches it."""

import functools
import json
import os
import sys
import threading
import time
from pathlib import Path

from chainrax.cli._check import run
from chainrax.cli._errors import UsageError
from chainrax.cli._results import End, Job, append


def _exit_with(parent: int) -> None:
    """A hung rule must not outlive a command that was killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _main(request: Path, replies: Path) -> None:
    job, send = (
        Job(**json.loads(request.read_text())),
        functools.partial(append, replies),
    )
    threading.Thread(target=_exit_with, args=[os.getppid()], daemon=True).start()
    try:
        run(job, send)
    except UsageError as error:
        send(End(str(error)))
    else:
        send(End())


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:]))
