"""The audit within one process of the program: record, and check when it has ended.

Recording starts when the program imports JAX, which it may configure before. So this
file imports neither JAX nor NumPy until then.
"""

import atexit
import contextlib
import gc
import io
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chainrax._audit.recording.import_hook import once_imported
from chainrax._support.messages import first_line
from chainrax.cli._results import Error, Message, Result, append

if TYPE_CHECKING:
    from chainrax._audit.recording.recorder import Recorder
    from chainrax._audit.recording.sampling import Log

OPTIONS, STOP = "options.json", "stop"
NOT_REACHED = (
    "its process ended before it was checked. A multiprocessing pool must be closed "
    "and joined, since leaving its `with` block kills the workers."
)


class _Session:
    """Messages go to a file in `folder`, one for each process."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._hooks = folder, contextlib.ExitStack()
        self._recorder: Recorder | None = None
        self._shut_down_jax: Callable[[], None] = lambda: None
        self._is_awaited = False
        # Equinox's classes, like our own, are patched when JAX is there, so they must
        # be complete by then.
        hook = once_imported("jax", self._record, through=("chainrax", "equinox"))
        self._hooks.enter_context(hook)

    def send(self, message: Message) -> None:
        # A process that outlives the command has nobody to tell.
        with contextlib.suppress(OSError):
            append(self._folder / f"{os.getpid()}.jsonl", message)

    def _record(self) -> None:
        from chainrax._audit.recording.recorder import Recorder
        from chainrax._audit.recording.selection import Selection
        from chainrax._audit.recording.thinning import thinning
        from chainrax._support.jax_internals.differentiation import postpone_shutdown
        from chainrax.cli._audit.checks import Reference

        try:
            self._options = json.loads((self._folder / OPTIONS).read_text())
        except OSError:
            return  # The command has ended.
        references = {x: Reference(y) for x, y in self._options["reference"].items()}
        selection = Selection(self._options["ignore"], references)
        self._recorder = Recorder(selection, self._options["seed"], self._announce)
        self._hooks.enter_context(self._recorder.recording(this_thread=False))
        self._hooks.enter_context(thinning())
        self._shut_down_jax = postpone_shutdown()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)

    def _forked(self) -> None:
        self._is_awaited = False
        if self._recorder:
            self._recorder.forget()  # The parent checks those.

    def _announce(self, log: "Log[Any]") -> None:
        """So that a process which is killed leaves no rule unmentioned."""
        from chainrax._audit.inquiry import Subject

        assert self._recorder
        is_gradient = log is self._recorder.gradients.get(log.definition)
        name = Subject(log, is_gradient).name
        if self._options["k"].lower() in name.lower():
            self.send(Result.unchecked(name, NOT_REACHED, log.definition.location))
        workers = sys.modules.get("multiprocessing")
        if workers and workers.parent_process() and not self._is_awaited:
            # A forked worker runs these, and no exit handlers.
            from multiprocessing.util import Finalize

            self._is_awaited = bool(Finalize(None, self.finish, exitpriority=-100))

    def finish(self) -> None:
        """Stop recording, and check."""
        recorder, self._recorder = self._recorder, None
        self._hooks.close()
        if (
            recorder is None
            or (self._folder / STOP).exists()
            or not self._folder.exists()
        ):
            return
        from chainrax.cli._audit.checks import check

        _flush_files()
        with contextlib.suppress(ValueError):  # Only the main thread may.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        check(recorder, self._options, self.send)

    def at_exit(self) -> None:
        """Runs after the program's threads, and after all its exit handlers."""
        frames = getattr(sys, "last_traceback", None)
        if frames and frames.tb_frame.f_globals["__name__"] in ("__main__", "runpy"):
            self.send(Error("", f"it raised {first_line(sys.last_value)}"))  # type: ignore[arg-type]
        try:
            self.finish()
        finally:
            self._shut_down_jax()


def _flush_files() -> None:
    """Python would do so after the checks, but a faulty rule may crash those."""
    writers = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom
    for file in [x for x in gc.get_objects() if type(x) in writers]:
        with contextlib.suppress(OSError, ValueError):
            file.flush()


_sessions: list[_Session] = []


def start(folder: str) -> None:
    """Called once, before the program's first line."""
    _sessions.append(_Session(Path(folder)))
    atexit.register(_sessions[0].at_exit)


def finish() -> None:
    """Check now, for a process that will be given no time at its exit."""
    for session in _sessions:
        session.finish()
