"""Replacing a file at once, so that a reader sees the old contents or the new."""

import contextlib
import os
import re
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

# Where no lock tells, a partial file that has not grown for this long has no writer.
_ABANDONED_AFTER_SECONDS = 24 * 3600


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole and on the disk."""
    target, old = Path(path).resolve(), _regular_file(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"save: the folder of {path} does not exist. Create it."
        )
    stem = f".{target.name[:32]}"  # A name may have only 255 bytes.
    _clear_leftovers(target.parent, stem)
    partial = target.with_name(f"{stem}.{secrets.token_hex(4)}.partial")
    # Whoever opens a file may go on reading it, so it must be private from the start.
    mode = 0o666 if old is None else 0o600
    with contextlib.ExitStack() as cleanup:
        file = cleanup.enter_context(
            open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode))
        )
        cleanup.callback(partial.unlink, missing_ok=True)
        _try_lock(file)
        if old is not None:
            _copy_access(target, old, partial)
        yield file
        file.flush()
        os.fsync(file.fileno())
        if sys.platform == "win32":  # Elsewhere the lock lasts until the name is gone.
            file.close()
        os.replace(partial, target)


def _regular_file(path: str | os.PathLike[str]) -> os.stat_result | None:
    """The status of the file that is to be replaced, if there is one."""
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISDIR(found.st_mode):
        raise IsADirectoryError(f"save: {path} is a folder. Name a file inside it.")
    if not stat.S_ISREG(found.st_mode):
        raise OSError(
            f"save: {path} is a pipe, a socket or a device, which a new file would "
            "displace. Save to a regular file, and copy that."
        )
    return found


def _copy_access(target: Path, old: os.stat_result, partial: Path) -> None:
    """Let those read the new file who could read the old one, and nobody else."""
    if sys.platform != "win32":
        for owner, group in (-1, old.st_gid), (old.st_uid, -1):
            with contextlib.suppress(OSError):
                os.chown(partial, owner, group)
    # Some file systems have no permissions, and the old file may be gone by now.
    with contextlib.suppress(OSError):
        if partial.stat().st_gid == old.st_gid:
            shutil.copystat(target, partial)  # Unlike the mode alone, it keeps an ACL.
            os.utime(partial)
        else:
            partial.chmod(stat.S_IMODE(old.st_mode) & ~stat.S_IRWXG)


def _try_lock(file: BinaryIO) -> bool | None:
    """Whether the lock was free; None without locks. A killed process frees its own."""
    if sys.platform == "win32":
        return None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


def _clear_leftovers(folder: Path, stem: str) -> None:
    """Remove what killed saves to this name have left, but nothing being written."""
    is_ours = re.compile(rf"{re.escape(stem)}\.[0-9a-f]{{8}}\.partial").fullmatch
    with contextlib.suppress(OSError):
        for name in filter(is_ours, os.listdir(folder)):
            with contextlib.suppress(OSError):
                if _is_abandoned(folder / name):
                    (folder / name).unlink()


def _is_abandoned(partial: Path) -> bool:
    found = partial.lstat()
    if not stat.S_ISREG(found.st_mode):
        return False
    is_old = time.time() - found.st_mtime > _ABANDONED_AFTER_SECONDS
    if not found.st_size:  # Its writer may be just about to lock it.
        return is_old
    with partial.open("rb") as file:
        is_free = _try_lock(file)
    return is_old if is_free is None else is_free
