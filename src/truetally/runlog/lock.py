"""Keeps a second process from writing in a run folder."""

import errno
import os
import sys
import weakref
from pathlib import Path

from truetally.errors import InputError

FILE_NAME = ".tally.lock"


class FolderLock:
    """A POSIX record lock, held while any writer of this process refers to it.

    The system releases it when the process dies, however that happens, and a forked child does not
    inherit it. Closing any descriptor of a file releases it too, hence a file of its own.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor = os.open(folder / FILE_NAME, os.O_RDWR | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, self._descriptor)
        self._held = False

    @staticmethod
    def of(folder: Path) -> "FolderLock":
        """Return this process's lock on the folder, which may not be held yet."""
        key = os.getpid(), folder.resolve()
        lock = _LOCKS.get(key)
        if lock is None or not (folder / FILE_NAME).exists():
            lock = _LOCKS[key] = FolderLock(folder)
        return lock

    def acquire(self, *, only_try: bool = False) -> None:
        """Take the lock, or with `only_try` just see that it is free. Raise `InputError` if not."""
        if self._held or sys.platform == "win32":
            return
        import fcntl

        try:
            mode = fcntl.LOCK_SH if only_try else fcntl.LOCK_EX
            fcntl.lockf(self._descriptor, mode | fcntl.LOCK_NB)
            if only_try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
        except OSError as error:
            # Any other error means a file system without locks, which is no reason to stop a run.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise InputError(
                    f"another process is writing its run log in {self._folder}; "
                    "stop it, or choose another folder"
                ) from None
        self._held = not only_try


_LOCKS: "weakref.WeakValueDictionary[tuple[int, Path], FolderLock]" = weakref.WeakValueDictionary()
