"""Appends windows to `tally.jsonl`. The format is described in docs/log-format.md."""

import json
import os
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truetally import limits
from truetally.errors import InputError, warn
from truetally.report import Report, codec
from truetally.runlog.lock import FolderLock
from truetally.states import Invalid
from truetally.states.codec import encode_value
from truetally.version import __version__

FILE_NAME = "tally.jsonl"
FORMAT = 1


def new_id() -> str:
    """Return an id that no seed repeats."""
    return uuid.uuid4().hex[:16]


@dataclass(frozen=True)
class Position:
    """A place in a run: so many windows in, on the branch that one start or resume wrote."""

    run: str = field(default_factory=new_id)
    branch: str = field(default_factory=new_id)
    window: int = 0


class LogWriter:
    """Writes whole lines, and holds on to them for as long as the disk refuses."""

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self.path = Path(run_dir).absolute() / FILE_NAME
        self._position: Position | None = None
        self._backlog = bytearray()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.open("ab").close()
            self._lock: FolderLock | None = FolderLock.of(self.path.parent)
        except OSError as error:
            raise InputError(f"cannot write the run log in {run_dir}: {error.strerror}") from None
        # Before the ranks have met, each takes itself for the first, so none may hold the lock yet.
        self._lock.acquire(only_try=True)
        self._process: int | None = None

    def claim(self) -> None:
        """Become the folder's one writer, or raise `InputError`."""
        if self._process != os.getpid():
            with suppress(OSError):  # if the folder has gone, the write will say so
                self._lock = FolderLock.of(self.path.parent)
                self._lock.acquire()
            self._process = os.getpid()

    def write(self, report: Report, before: Position, after: Position) -> None:
        """Append the window that took the run from `before` to `after`."""
        lines = []
        if self._position is None or self._position.branch != after.branch:
            header = {"truetally": FORMAT, "run": after.run, "branch": after.branch}
            resumes = {"resumes": before.branch, "after": before.window} if before.window else {}
            lines.append(_line(header | resumes | {"version": __version__, "time": time.time()}))
        self._position = after
        line = _window(report, after)
        too_long = ""
        if len(line) > limits.LINE_BYTES:
            too_long = f"it took {len(line):,} bytes, and a line may have {limits.LINE_BYTES:,}"
            states = dict.fromkeys(report.states, Invalid(too_long))
            line = _window(
                Report(states, step=report.step, elapsed=report.elapsed, values=report), after
            )
        lines.append(line)
        was_behind = bool(self._backlog)
        self._backlog += b"".join(lines)
        error = self._catch_up()
        if error and not was_behind:
            warn(f"cannot write {self.path}: {error.strerror}; windows are held until it works")
        if too_long:
            warn(f"step {report.step} is logged without its states: {too_long}")

    def close(self) -> None:
        """Try once more to write what is held, and let go of the folder."""
        error = self._catch_up() if self._backlog else None
        self._lock = None
        if error:
            warn(f"cannot write {self.path}: {error.strerror}; its last windows are lost")

    def _catch_up(self) -> OSError | None:
        try:
            with self.path.open("a+b", buffering=0) as file:
                # A line that was cut short must not swallow the next one.
                if file.seek(0, os.SEEK_END):
                    file.seek(-1, os.SEEK_END)
                    if file.read(1) != b"\n":
                        file.write(b"\n")
                written = 0
                try:
                    while written < len(self._backlog):
                        written += file.write(self._backlog[written:])
                finally:
                    del self._backlog[: self._backlog.rfind(b"\n", 0, written) + 1]
        except OSError as error:
            return error
        return None


def _window(report: Report, position: Position) -> bytes:
    values = {key: encode_value(value) for key, value in report.items()}
    place = {"branch": position.branch, "window": position.window, "step": report.step}
    return _line(place | {"values": values} | codec.encode(report))


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record, allow_nan=False, separators=(",", ":")).encode() + b"\n"
