"""Keeps a second process from writing in a run folder."""

# `filelock.FileLock` is no substitute: it has no shared mode, which ranks need in order to look at
# the same moment without refusing each other, and a lock on a removed file must be taken anew.

import errno
import os
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

from truetally.errors import InputError

FILE_NAME = ".tally.lock"
_TURN_TRIES = 300
_PAUSES = (0, 0.01, 0.1)  # seconds before each try, since a reader holds the lock for a moment


class FolderLock:
    """An `flock`, held while any writer of this process refers to it.

    The system releases it when the process dies, however that happens. Unlike a POSIX record lock,
    it holds when the process opens and closes the file again, as a copy of the folder does.
    """

    def __init__(self, folder: Path) -> None:
        self._file = folder / FILE_NAME
        self._close: weakref.finalize[[int], FolderLock] | None = None
        self._locked: os.stat_result | None = None
        self._turn = threading.RLock()  # two Tallies may flush in the background

    @staticmethod
    def of(folder: Path) -> "FolderLock":
        """Return this process's lock on the folder, which may not be held yet."""
        folder = folder.resolve()
        return _LOCKS.setdefault(folder, FolderLock(folder))

    def acquire(self, *, only_try: bool = False) -> None:
        """Take the lock, or with `only_try` just see that it is free. Raise `InputError` if not.

        A lock whose file has been removed since is taken anew.
        """
        with self._turn:
            with suppress(FileNotFoundError):
                if self._locked and os.path.samestat(self._locked, self._file.stat()):
                    return
            self._take(only_try)

    def leave_to_parent(self) -> None:
        """In a forked child, which would otherwise keep the folder locked if its parent died."""
        self._turn = threading.RLock()
        self._release()

    def _take(self, only_try: bool) -> None:
        self._release()
        descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o666)
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False  # a Tally may yet be closed by another exit handler
        try:
            for pause in _PAUSES:
                time.sleep(pause)
                if _took(descriptor, shared=only_try):
                    break
            else:
                raise InputError(
                    f"another process is writing its run log in {self._file.parent}; "
                    "stop it, or choose another folder"
                )
            self._locked = None if only_try else os.fstat(descriptor)
        finally:
            if not self._locked:
                self._release()

    def _release(self) -> None:
        self._locked = None
        if self._close is not None:
            self._close()


def is_held(folder: Path) -> bool:
    """Say whether another process is writing in a folder, as far as its file system can tell."""
    if (own := _LOCKS.get(folder.resolve())) and own._locked:
        return False
    try:
        with (folder / FILE_NAME).open("rb") as file:
            return not _took(file.fileno(), shared=True)
    except OSError:
        return False


def wait_for_turn(descriptor: int) -> None:
    """Lock an open file until it is closed, or go on without after a few seconds."""
    for _ in range(_TURN_TRIES):
        if _took(descriptor, shared=False):
            return
        time.sleep(0.01)


def _took(descriptor: int, *, shared: bool) -> bool:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error means a file system without locks, which is no reason to stop a run.
            return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True


_LOCKS: "weakref.WeakValueDictionary[Path, FolderLock]" = weakref.WeakValueDictionary()


def _after_fork() -> None:
    for lock in _LOCKS.values():
        lock.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
