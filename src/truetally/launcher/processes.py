"""The command's Python processes, as their files tell of them."""

import platform
import re
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import psutil

from truetally.launcher import spool

Frame = tuple[str, int, str]

_DUMPED = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_QUIET_SECONDS = 30  # after which a process on another node may be gone


class Process:
    """`queue` has the windows and evaluations that are yet to be merged."""

    def __init__(self, path: Path) -> None:
        self.path, self._reader = path, spool.Reader(path)
        host, _, pid = path.stem.rpartition(".")
        self._pid = int(pid) if host == platform.node() else None
        self.beat = spool.Beat(0, 1, 0, 0, [])
        self.start: spool.Start | None = None
        self.end: spool.End | None = None
        self.queue: deque[spool.Window | spool.Evaluation] = deque()
        self.step = 0  # of its latest window or evaluation
        self.has_trained = False
        self._heard = time.monotonic()

    @property
    def rank(self) -> int:
        return (self.start or self.beat).rank

    @property
    def is_alive(self) -> bool:
        if self.end or self._pid is None:
            return not self.end and time.monotonic() - self._heard < _QUIET_SECONDS
        with suppress(psutil.Error):
            return bool(psutil.Process(self._pid).status() != psutil.STATUS_ZOMBIE)
        return False

    @property
    def may_hang(self) -> bool:
        """On another node, one that hangs cannot be told from one that has died."""
        return (self.is_alive or (self._pid is None and not self.end)) and self.path.exists()

    def read(self) -> list[spool.Note]:
        """Take what is new in its file, and return the notes among that."""
        notes = []
        for record in self._reader.news():
            self._heard = time.monotonic()
            if isinstance(record, spool.Beat):
                self.beat = record
            elif isinstance(record, spool.Start):
                self.start = record
            elif isinstance(record, spool.End):
                self.end = record
            elif isinstance(record, spool.Note):
                notes.append(record)
            else:
                self.queue.append(record)
                self.step = record.step
                self.has_trained |= isinstance(record, spool.Window)
        return notes

    def stack(self) -> list[Frame]:
        """Return where it stands. While C code holds the GIL, only a signal's dump can tell."""
        with suppress(OSError):
            if not self.beat.stack:
                dump = self.path.with_suffix(spool.STACK).read_text(errors="replace")
                found = _DUMPED.findall(dump.rpartition("Stack (")[2])
                return [(file, int(line), function) for file, line, function in found[::-1]]
        return [(file, line, function) for file, line, function in self.beat.stack]
