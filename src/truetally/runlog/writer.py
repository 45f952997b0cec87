"""Appends windows to `tally.jsonl`. The format is described in docs/log-format.md."""

import itertools
import json
import os
import re
import threading
import time
import uuid
from collections import deque
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from truetally import limits
from truetally.errors import InputError, warn
from truetally.report import Report
from truetally.report.finding import Finding
from truetally.runlog.launches import this_process
from truetally.runlog.lock import FolderLock, is_held, wait_for_turn
from truetally.runlog.record import Record
from truetally.states import Invalid
from truetally.states.codec import encode, encode_value
from truetally.version import __version__

FILE_NAME = "tally.jsonl"
FORMAT = 1

_TAIL_BYTES = 1 << 22  # which hold the errors of a thousand ranks
_ONE_DEATH_SECONDS = 60  # within which errors with no window between them are of one launch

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

    def __init__(self, run_dir: str | os.PathLike[str], record: Record | None = None) -> None:
        self.path = Path(run_dir).absolute() / FILE_NAME
        self.record = record or Record()
        self._branch = Position("", ""), b""  # where the latest one began, and its header
        self._began, self._has_ended = time.time(), False
        self._turn = threading.RLock()  # a stall is noted from another thread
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
        self.record.look_at_the_code()

    @property
    def branch(self) -> Position | None:
        """Where its latest branch began, if it has opened one."""
        return self._branch[0] if self._branch[1] else None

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
        if self._branch[0].branch != after.branch:
            self._open(before, after)
        self._process = os.getpid()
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

    def begin(self, before: Position, after: Position) -> bool:
        """Write the header ahead of the first window, unless another process writes here."""
        with self._turn:
            if self.branch is None or (self._has_ended and self.branch.branch != after.branch):
                if is_held(self.path.parent):
                    return False
                self._open(before, after)
                self.note({})
        return True

    def note(self, fields: dict[str, Any]) -> None:
        """Add to what the latest branch's header says, if there is one."""
        position, header = self._branch
        if header:
            if "ending" in fields or "error" in fields:
                self._has_ended = fields.get("ending") != "running"
            self._backlog.append(_Entry(header, note_line(position, fields)))
            self._catch_up(hold=self._process == os.getpid())

    def note_finding(self, finding: Finding) -> None:
        """Store a finding that no state shows. It replaces one of its kind, key and step."""
        self.note({"finding": asdict(finding)})

    def note_figures(self, figures: dict[str, float]) -> None:
        """Add figures without states to the latest window."""
        self.note({"figures": {key: encode_value(value) for key, value in figures.items()}})

    def note_record(self) -> None:
        """Store the record again, for a run that goes on after all."""
        self.note(self.record.fields() | {"process": this_process(), "ending": "running"})

    def close(self) -> None:
        """Try once more to write what is held, and let go of the folder."""
        cause = self._catch_up() if self._backlog and self._process else ""
        self._lock = None
        if cause:
            warn(f"cannot write {self.path}: {cause}; its last windows are lost")

    def _open(self, before: Position, after: Position) -> None:
        resumes = {"resumes": before.branch, "after": before.window} if before.window else {}
        made = {"version": __version__, "time": self._began, "process": this_process()}
        header = note_line(after, resumes | made | self.record.fields())
        with self._turn:
            if self.branch and not self._has_ended and self._branch[0].run != after.run:
                self.note({"ending": "finished"})
            self._branch, self._has_ended = (after, header), False

    def _take_lock(self, hold: bool = True) -> None:
        self._lock = self._lock or FolderLock.of(self.path.parent)
        self._lock.acquire(only_try=not hold)

    def _catch_up(self, hold: bool = True) -> str:
        """Write the backlog, or return why not. One who may prove not to be first holds no lock."""
        cause, removed = "", False
        try:
            if not self.path.parent.is_dir():
                self.path.parent.mkdir(parents=True, exist_ok=True)
                removed = True
            self._take_lock(hold)
            with self._turn, self.path.open("a+b", buffering=0) as file:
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


def append_failure(
    folder: Path, position: Position | None, error: dict[str, Any], alerts: bool
) -> bool:
    """Add an error from any rank. If it `alerts`, return whether no rank has done so before it."""
    with (folder / FILE_NAME).open("a+b", buffering=0) as file:
        wait_for_turn(file.fileno())
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        tail = file.read()
        times = re.findall(rb'"alerted":([0-9.]+)', tail.rpartition(b'"window":')[2])
        is_news = alerts and all(time.time() - float(then) > _ONE_DEATH_SECONDS for then in times)
        line = note_line(position, {"error": error} | ({"alerted": time.time()} if is_news else {}))
        file.write(line if tail[-1:] in (b"", b"\n") else b"\n" + line)
    return is_news


def note_line(position: Position | None, fields: dict[str, Any]) -> bytes:
    """Return a header, or a note, which has a header's form so that every release can read it."""
    run, branch = (position.run, position.branch) if position else (None, None)
    return _line({"truetally": FORMAT, "run": run, "branch": branch, "time": time.time()} | fields)


def _window(report: Report, position: Position) -> bytes:
    values = {key: encode_value(value) for key, value in report.items()}
    place = {"branch": position.branch, "window": position.window, "step": report.step}
    place["time"] = round(time.time(), 3)
    states = {name: encode(state) for name, state in report.states.items()}
    return _line(place | {"values": values, "elapsed": encode(report.elapsed)[1], "states": states})


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record, allow_nan=False, separators=(",", ":")).encode() + b"\n"
