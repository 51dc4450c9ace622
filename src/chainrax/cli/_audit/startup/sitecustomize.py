"""Starts the audit in each Python process of a program, as it is first on PYTHONPATH.

Nothing else about the process differs from a run under `python`.
"""

import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # the one that this hides
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)
        _start_audit()


def _start_audit() -> None:
    if not (folder := os.environ.get("CHAINRAX_AUDIT")):
        return
    try:
        from chainrax.cli._audit import inside
    except ImportError:  # Another interpreter, whose rules must not go unmentioned.
        import atexit

        atexit.register(_mention, folder)
    else:
        inside.start(folder)


def _mention(folder: str) -> None:
    if "jax" in sys.modules and os.path.isdir(folder):
        os.makedirs(os.path.join(folder, "foreign"), exist_ok=True)


if __name__ == "sitecustomize":  # and not as a module of the package
    _start()
