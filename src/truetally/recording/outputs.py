"""Hands reports to the run log and the sinks, on the first rank."""

import os
from collections.abc import Iterable
from typing import Any

from truetally.errors import warn
from truetally.report import Report
from truetally.runlog import LogWriter, Position
from truetally.sinks import Console


class Outputs:
    """A sink that fails is warned about once, and harms neither the log nor the other sinks."""

    def __init__(self, run_dir: str | os.PathLike[str] | None, sinks: Iterable[Any] | None) -> None:
        self._run_dir = run_dir
        self._log: LogWriter | None = None
        self._sinks = [Console()] if sinks is None else list(sinks)
        self._failed: set[int] = set()
        for sink in self._sinks:
            if isinstance(sink, type) or not callable(getattr(sink, "write", None)):
                raise TypeError(f"a sink is an object with write(report), and {sink!r} is not")

    def open(self) -> None:
        """Make the log's folder and file, or raise `InputError`."""
        if self._log is None and self._run_dir is not None:
            self._log = LogWriter(self._run_dir)

    def claim(self) -> None:
        """Become the folder's one writer, or raise `InputError`."""
        if self._log is not None:
            self._log.claim()

    def write(self, report: Report, before: Position, after: Position, resumed: int | None) -> None:
        """Write one window. `resumed` is the step of a checkpoint loaded since the last one."""
        if self._log is not None:
            self._log.write(report, before, after)
        if resumed is not None:
            self._tell("rewind", resumed)
        self._tell("write", report)

    def close(self) -> None:
        """Let the log and the sinks finish."""
        if self._log is not None:
            self._log.close()
        self._tell("close")

    def _tell(self, method: str, *args: object) -> None:
        failures = []
        for index, sink in enumerate(self._sinks):
            try:
                if hasattr(sink, method):
                    getattr(sink, method)(*args)
            except Exception as error:
                if index not in self._failed:
                    self._failed.add(index)
                    failures.append(f"the sink {type(sink).__name__} failed: {error!r}")
        for failure in failures:
            warn(f"{failure}; training goes on")
