"""A launch is one start or resume of a run. This is what its lines say of it, and how it ended."""

import os
import platform
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, get_args

import psutil

from truetally.report.finding import SEVERITIES, Finding
from truetally.runlog import lock
from truetally.runlog.run import Cause, Ending, Failure

_SILENT_SECONDS, _SILENT_WINDOWS = 600, 3
_CLOCK_DRIFT = 30  # seconds; the system derives a process's start from the time of its boot


def this_process() -> dict[str, Any]:
    """Return what tells a reader whether this process is still there."""
    try:
        started = psutil.Process().create_time()
    except (psutil.Error, OSError):  # a container may hide its processes
        return {}
    return {"host": platform.node(), "pid": os.getpid(), "started": started}


def longest_silence(longest_window: float) -> float:
    """Return the seconds for which a run that is going may write nothing."""
    return max(_SILENT_SECONDS, _SILENT_WINDOWS * longest_window)


@dataclass
class Launch:
    """`began` and `latest` are the Unix times of its start and of its last line."""

    config: dict[str, Any] = field(default_factory=dict)
    origin: dict[str, Any] = field(default_factory=dict)
    planned_steps: int | None = None
    process: dict[str, Any] | None = None  # a log from before endings were written has none
    began: float = 0
    latest: float = 0
    longest_window: float = 0
    said: Ending = "running"
    errors: list[Failure] = field(default_factory=list)
    findings: dict[tuple[str, str, int], Finding] = field(default_factory=dict)

    def take(self, note: dict[str, Any], line: int) -> None:
        """Take a header, or a later line that adds to one."""
        when = float(note.get("time", 0))
        if "origin" in note:
            self.config, self.origin = dict(note["config"]), dict(note["origin"])
            self.planned_steps = int(note["planned_steps"] or 0) or None
            self.process, self.began = dict(note["process"]), self.began or when
        if note.get("ending") in ("running", "finished"):
            self.said = note["ending"]
        if note.get("ending") == "running":  # a trainer has been started again
            self.errors, self.findings = [], {}
        if "error" in note:
            self.errors.append(failure_in(note, line))
        if "finding" in note:
            told = note["finding"]
            texts = (str(told[name]) for name in ("evidence", "advice"))
            name = str(told["kind"]), str(told["key"]), int(told["step"])
            severity = SEVERITIES[SEVERITIES.index(told["severity"])]
            self.findings[name] = Finding(*name, severity, *texts)
        self.latest = max(self.latest, when)

    def ending(self, log: Path, is_latest: bool) -> Ending:
        """Return how it ended. `is_latest` says that nobody has written to the log after it."""
        if self.errors:
            first = next((error for error in self.errors if not error.is_echo), self.errors[0])
            if first.is_interruption:
                return "interrupted"
            return "killed" if first.cause == "killed" else "failed"
        if self.said == "finished":
            return "finished"
        if self.process is None:
            return "unknown"
        is_here = self.process.get("host") == platform.node()
        if (is_here and _is_alive(self.process)) or (is_latest and lock.is_held(log.parent)):
            return "running"
        is_fresh = time.time() - self.latest < longest_silence(self.longest_window)
        return "running" if is_fresh and is_latest and not is_here else "killed"


def as_error(failure: Failure) -> dict[str, Any]:
    """Return a note's `error`. The line is where the note comes to stand, so it is left out."""
    return {name: value for name, value in asdict(failure).items() if name != "line"}


def failure_in(note: dict[str, Any], line: int) -> Failure:
    """Return the error that a note tells of."""
    error = note["error"]
    cause: Any = error["cause"] if error["cause"] in get_args(Cause) else "traceback"
    step, rank = (None if error[name] is None else int(error[name]) for name in ("step", "rank"))
    return Failure(cause, str(error["text"]), line, step, rank, str(error["where"]))


def _is_alive(process: dict[str, Any]) -> bool:
    try:
        found = psutil.Process(process["pid"])
        is_same = abs(found.create_time() - process["started"]) < _CLOCK_DRIFT
        return bool(is_same and found.status() != psutil.STATUS_ZOMBIE)
    except (psutil.Error, OSError, KeyError, TypeError, ValueError, OverflowError):
        return False
