"""Appends windows to `tally.jsonl`. The format is described in docs/log-format.md."""

import itertools
import json
import os
import time
import uuid
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from truetally import limits
from truetally.errors import InputError, warn
from truetally.report import Report, codec
from truetally.runlog.lock import FolderLock
from truetally.states import Invalid
from truetally.states.codec import encode_value
from truetally.version import __version__

FILE_NAME = "tally.jsonl"
FORMAT = 1

_NUMBERS = itertools.count()
_NEWEST: dict[Path, int] = {}  # the last made of this process's writers that have written each log


def new_id() -> str:
    """Return an id that no seed repeats."""
    return uuid.uuid4().hex[:16]


@dataclass(frozen=True)
class Position:
    """A place in a run: so many windows in, on the branch that one start or resume wrote."""

    run: str = field(default_factory=new_id)
    branch: str = field(default_factory=new_id)
    window: int = 0


@dataclass
class _Entry:
    """A window's line, the header of its branch, and where in the file it was last put."""

    header: bytes
    line: bytes
    offset: int | None = None

    def is_in(self, file: BinaryIO) -> bool:
        if self.offset is None:
            return False
        file.seek(self.offset)
        return file.read(len(self.line) - 1) == self.line[:-1]  # the next write mends a lost end


class LogWriter:
    """Writes whole lines, and holds on to them for as long as the disk refuses."""

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self.path = Path(run_dir).absolute() / FILE_NAME
        self._branch = "", b""  # the latest one's id and header
        self._backlog: deque[_Entry] = deque()
        self._written: _Entry | None = None
        self._behind = False
        self._process: int | None = None
        self._number = next(_NUMBERS)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.open("ab").close()
            self._lock: FolderLock | None = FolderLock.of(self.path.parent)
            # Before the ranks have met, each takes itself for the first, so none may hold it yet.
            self._lock.acquire(only_try=True)
        except OSError as error:
            raise InputError(f"cannot write the run log in {run_dir}: {error.strerror}") from None

    @property
    def is_superseded(self) -> bool:
        """Whether a later writer of this process has written to the same log."""
        return _NEWEST.get(self.path, 0) > self._number

    def claim(self) -> None:
        """Become the folder's one writer, or raise `InputError`."""
        if self._process != os.getpid():
            with suppress(OSError):  # if the folder has gone, the write will see to it
                self._take_lock()
            self._process = os.getpid()

    def write(self, report: Report, before: Position, after: Position) -> None:
        """Append the window that took the run from `before` to `after`.

        If a signal's handler raises in here, the window is either not taken, or is written once,
        by the next `write` or `close` at the latest. Handing it over again is harmless.
        """
        if self._branch[0] != after.branch:
            header = {"truetally": FORMAT, "run": after.run, "branch": after.branch}
            resumes = {"resumes": before.branch, "after": before.window} if before.window else {}
            made = {"version": __version__, "time": time.time()}
            self._branch = after.branch, _line(header | resumes | made)
        _NEWEST[self.path] = max(_NEWEST.get(self.path, 0), self._number)
        line = _window(report, after)
        too_long = ""
        if len(line) > limits.LINE_BYTES:
            too_long = f"it took {len(line):,} bytes, and a line may have {limits.LINE_BYTES:,}"
            states = dict.fromkeys(report.states, Invalid(too_long))
            line = _window(
                Report(states, step=report.step, elapsed=report.elapsed, values=report), after
            )
        self._backlog.append(_Entry(self._branch[1], line))
        was_behind = self._behind
        if (cause := self._catch_up()) and not was_behind:
            warn(f"cannot write {self.path}: {cause}; windows are held until it works")
        if too_long:
            warn(f"step {report.step} is logged without its states: {too_long}")

    def close(self) -> None:
        """Try once more to write what is held, and let go of the folder."""
        cause = self._catch_up() if self._backlog else ""
        self._lock = None
        if cause:
            warn(f"cannot write {self.path}: {cause}; its last windows are lost")

    def _take_lock(self) -> None:
        self._lock = self._lock or FolderLock.of(self.path.parent)
        self._lock.acquire()

    def _catch_up(self) -> str:
        """Write the backlog, or return why not."""
        cause, removed = "", False
        try:
            if not self.path.parent.is_dir():
                self.path.parent.mkdir(parents=True, exist_ok=True)
                removed = True
            self._take_lock()
            with self.path.open("a+b", buffering=0) as file:
                if self._written is not None and not self._written.is_in(file):
                    self._written, removed = None, True
                while self._backlog:
                    entry = self._backlog[0]
                    if not entry.is_in(file):  # it is, if the last call was cut off just here
                        self._append(entry, file)
                    self._written = entry
                    self._backlog.popleft()
        except (OSError, InputError) as error:
            # A handler's `TimeoutError` is an `OSError` too, but has no number from the system.
            if isinstance(error, OSError) and error.errno is None:
                raise
            cause = getattr(error, "strerror", str(error))
        self._behind = bool(cause)
        if removed:
            warn(f"{self.path} was removed or replaced; it goes on without its earlier windows")
        return cause

    def _append(self, entry: _Entry, file: BinaryIO) -> None:
        is_open = self._written is not None and self._written.header == entry.header
        before = b"" if is_open else entry.header
        if end := file.seek(0, os.SEEK_END):
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a line that was cut short must not swallow the next one
                before = b"\n" + before
        entry.offset = end + len(before)
        rest = memoryview(before + entry.line)
        while rest:
            rest = rest[file.write(rest) :]
        entry.offset = file.tell() - len(entry.line)  # another thread's Tally may have come first


def _window(report: Report, position: Position) -> bytes:
    values = {key: encode_value(value) for key, value in report.items()}
    place = {"branch": position.branch, "window": position.window, "step": report.step}
    return _line(place | {"values": values} | codec.encode(report))


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record, allow_nan=False, separators=(",", ":")).encode() + b"\n"
