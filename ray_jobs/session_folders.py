"""Removing the session folders of our private Ray instances, which Ray itself keeps for ever."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

_MARK, _LOCK = "arcray", "arcray.lock"
_KEPT_FAILURES = 3


@contextmanager
def own_session(folder: Path) -> Iterator[None]:
    """Hold the folder of a running Ray, and remove it if the block succeeds.

    The latest few of failed and killed jobs stay for their logs. Sessions that arcray did not start are never touched.
    """
    with filelock.FileLock(folder / _LOCK):
        (folder / _MARK).touch()
        for ended in _ended_sessions(folder.parent)[:-_KEPT_FAILURES]:
            shutil.rmtree(ended, ignore_errors=True)
        yield
    shutil.rmtree(folder, ignore_errors=True)


def _ended_sessions(root: Path) -> list[Path]:
    """Oldest first, since their names start with the time."""
    ended = []
    for folder in sorted(root.glob("session_[0-9]*")):
        with suppress(OSError):  # a live job's lock, or another user's folder
            if (folder / _MARK).exists():
                with filelock.FileLock(folder / _LOCK, blocking=False):
                    ended.append(folder)
    return ended
