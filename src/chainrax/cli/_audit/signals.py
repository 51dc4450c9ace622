"""Giving the program each signal that the command gets, exactly once.

A terminal sends Ctrl-C to both, but a scheduler may signal only the command. A second
signal would interrupt the checkpoint that the first began. So a third process, which
nobody would signal by itself, tells which of the two happened.
"""

import contextlib
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"
PASSED_ON = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
# How long the witness is given to die of a signal that it got too.
_WITNESS_SECONDS = 0.5
# It waits for its input to end, which happens only if the command is killed outright.
# Then it takes the program and the temporary folder with it.
_WITNESS = """
import os, shutil, signal, sys
if hasattr(signal, "SIGQUIT"):
    signal.signal(signal.SIGQUIT, lambda *_: os._exit(0))
sys.stdin.read()
shutil.rmtree(sys.argv[2], ignore_errors=True)
os.kill(int(sys.argv[1]), getattr(signal, "SIGKILL", signal.SIGTERM))
"""


@contextlib.contextmanager
def passing_on(
    program: subprocess.Popen[bytes], folder: Path, notify: Callable[[int], object]
) -> Iterator[None]:
    """For as long as the block lasts. `notify` is told of each signal first."""

    def start_witness() -> subprocess.Popen[bytes]:
        words = [
            sys.executable,
            "-I",
            "-S",
            "-c",
            _WITNESS,
            str(program.pid),
            str(folder),
        ]
        return subprocess.Popen(words, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def handle(number: int, frame: FrameType | None) -> None:
        notify(number)
        try:
            witnesses[-1].wait(_WITNESS_SECONDS)
        except subprocess.TimeoutExpired:
            program.send_signal(number)
        else:
            witnesses.append(start_witness())

    witnesses, before = [start_witness()], {}
    is_main = threading.current_thread() is threading.main_thread()
    try:
        for number in PASSED_ON if is_main else ():
            if signal.getsignal(number) is not signal.SIG_IGN:
                before[number] = signal.signal(number, handle)
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for witness in witnesses:
            witness.kill()
            witness.communicate()
