import shlex
import signal
import subprocess
import sys

import pytest


@pytest.fixture
def start(tmp_path):
    """Write some files, and start the command among them in a group of its own."""

    def start(files, words, command=("-m", "chainrax")):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            return subprocess.Popen(
                [sys.executable, *command, *shlex.split(words)],
                cwd=tmp_path,
                text=True,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        finally:
            signal.signal(signal.SIGINT, before)

    return start


@pytest.fixture
def run(start):
    def run(*args):
        process = start(*args)
        return *process.communicate(timeout=300), process.returncode

    return run
