"""What a flush puts out: the run log and the sinks on the first rank, and warnings on all."""

import os
from collections.abc import Iterable
from typing import Any

from truetally.errors import reraise_interruption, warn, without_secrets
from truetally.report import Report
from truetally.runlog import LogWriter
from truetally.sinks import Console
from truetally.sinks.service import ServiceSink


class Outputs:
    """A sink that fails is warned about once, and harms neither the log nor the other sinks."""

    def __init__(self, run_dir: str | os.PathLike[str] | None, sinks: Iterable[Any] | None) -> None:
        self._run_dir = run_dir
        self.log: LogWriter | None = None
        self._sinks = [Console()] if sinks is None else list(sinks)
        self._failed: set[int] = set()
        self._warned: set[str] = set()
        for sink in self._sinks:
            if isinstance(sink, type) or not callable(getattr(sink, "write", None)):
                given = without_secrets(repr(sink))
                raise TypeError(f"a sink is an object with write(report), and {given} is not")

    @property
    def exist(self) -> bool:
        """Whether a flush puts anything out."""
        return self._run_dir is not None or bool(self._sinks)

    @property
    def has_services(self) -> bool:
        """Whether any sink sends its reports to a service."""
        return any(isinstance(sink, ServiceSink) for sink in self._sinks)

    def open(self) -> None:
        """Make the log's folder and file, or raise `InputError`."""
        if self.log is None and self._run_dir is not None:
            self.log = LogWriter(self._run_dir)

    def show(self, report: Report, resumed: int | None) -> None:
        """Give the sinks a window. `resumed` is the step of a checkpoint loaded since the last."""
        if self._sinks:
            if resumed is not None:
                self._tell("rewind", resumed)
            self._tell("write", report)

    def print(self, line: str) -> bool:
        """Give a line to the sinks that print, and return whether there are any."""
        self._tell("print", line)
        return any(hasattr(sink, "print") for sink in self._sinks)

    def note_loss(self, name: str, is_distance: bool) -> None:
        """Tell the consoles what a loss's graph has shown."""
        for sink in self._sinks:
            if isinstance(sink, Console):
                sink.note_loss(name, is_distance)

    def warn_once(self, messages: Iterable[str]) -> None:
        """Issue those of these warnings that are new."""
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                warn(message)

    def close(self) -> None:
        """Let the log and the sinks finish."""
        if self.log is not None:
            self.log.close()
        self._tell("close")

    def _tell(self, method: str, *args: object) -> None:
        failures = []
        for index, sink in enumerate(self._sinks):
            try:
                if hasattr(sink, method):
                    getattr(sink, method)(*args)
            except Exception as error:
                reraise_interruption(error)
                if index not in self._failed:
                    self._failed.add(index)
                    failures.append(f"the sink {type(sink).__name__} failed: {error!r}")
        for failure in failures:
            warn(f"{failure}; training goes on")
