"""What a flush puts out: the run log and the sinks on the first rank, and warnings on all."""

import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from truetally.errors import printable, reraise_interruption, warn, without_secrets
from truetally.report import Report
from truetally.report.finding import Finding
from truetally.runlog import LogWriter
from truetally.runlog.record import Record
from truetally.sinks import Console, Notify, Sink
from truetally.sinks.service import ServiceSink


class Outputs:
    """A sink that fails is warned about once, and harms neither the log nor the other sinks."""

    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None,
        sinks: Iterable[Any] | None,
        config: Any = None,
        total_steps: int | None = None,
    ) -> None:
        self._run_dir = run_dir
        self.folder = None if run_dir is None else Path(run_dir).absolute()
        self.log: LogWriter | None = None
        self.sinks = [Console()] if sinks is None else list(sinks)
        self._failed: set[int] = set()
        self._warned: set[str] = set()
        for sink in self.sinks:
            if isinstance(sink, type) or not callable(getattr(sink, "write", None)):
                given = without_secrets(repr(sink))
                raise TypeError(f"a sink is an object with write(report), and {given} is not")
        self.is_silent = not self.sinks
        urls = [url for sink in self.sinks if isinstance(sink, Notify) for url in sink.secrets]
        self.record = Record(secrets=urls)
        self.describe(config, total_steps)

    def describe(self, config: Any, total_steps: int | None) -> None:
        """Take the run's settings and its plan, or more of them."""
        self.record.update(config, total_steps)
        name = "truetally" if self._run_dir is None else self.record.hide(os.fspath(self._run_dir))
        for sink in self.sinks:
            if isinstance(sink, Sink):
                sink.note_run(name, self.record.planned_steps)

    @property
    def exist(self) -> bool:
        """Whether a flush puts anything out."""
        return self._run_dir is not None or bool(self.sinks)

    @property
    def has_services(self) -> bool:
        """Whether any sink sends its reports to a service."""
        return any(isinstance(sink, ServiceSink | Notify) for sink in self.sinks)

    @property
    def can_alert_anywhere(self) -> bool:
        """Whether any sink takes the news of a death from a rank other than the first."""
        return any(map(_alerts_anywhere, self.sinks))

    def open(self) -> None:
        """Make the log's folder and file, or raise `InputError`."""
        if self.log is None and self._run_dir is not None:
            self.log = LogWriter(self._run_dir, self.record)

    def show(self, report: Report, resumed: int | None) -> None:
        """Give the sinks a window. `resumed` is the step of a checkpoint loaded since the last."""
        if self.sinks:
            if resumed is not None:
                self._tell("rewind", resumed)
            self._tell("write", report)

    def announce(self, finding: Finding) -> None:
        """Alert every sink. Without a console, the alarm goes to Python's logging."""
        if not (self.is_silent or any(isinstance(sink, Console) for sink in self.sinks)):
            logging.getLogger("truetally").warning("truetally %s", printable(str(finding)))
        self._tell("alert", finding)

    def mention(self, finding: Finding) -> None:
        """Show on the consoles a finding that is no alarm."""
        self._tell("alert", finding, only=lambda sink: isinstance(sink, Console))

    def alert(self, death: Finding, *, anywhere: bool, trackers: bool) -> None:
        """Tell either sort of sink of a death. A console has the traceback."""

        def is_due(sink: Any) -> bool:
            return (
                trackers if isinstance(sink, ServiceSink) else anywhere and _alerts_anywhere(sink)
            )

        self._tell("alert", death, only=is_due)

    def note(self, finding: Finding) -> None:
        """Log a finding that no state shows."""
        if self.log is not None:
            self.log.note_finding(finding)

    def note_loss(self, name: str, is_distance: bool) -> None:
        """Tell the consoles what a loss's graph has shown."""
        for sink in self.sinks:
            if isinstance(sink, Console):
                sink.note_loss(name, is_distance)

    def warn_once(self, messages: Iterable[str]) -> None:
        """Issue those of these warnings that are new."""
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                warn(message)

    def close(self, is_first: bool) -> None:
        """Let the log and the sinks finish. On other ranks, only an alert can be on its way."""
        if self.log is not None and is_first:
            self.log.close()
        self._tell("close", only=lambda sink: is_first or isinstance(sink, Notify))

    def _tell(self, method: str, *args: object, only: Callable[[Any], bool] | None = None) -> None:
        failures = []
        for index, sink in enumerate(self.sinks):
            try:
                if hasattr(sink, method) and (only is None or only(sink)):
                    getattr(sink, method)(*args)
            except Exception as error:
                reraise_interruption(error)
                if index not in self._failed:
                    self._failed.add(index)
                    failures.append(f"the sink {type(sink).__name__} failed: {error!r}")
        for failure in failures:
            warn(f"{failure}; training goes on")


def _alerts_anywhere(sink: Any) -> bool:
    """A tracker would open a run of its own on another rank."""
    takes_alerts = getattr(type(sink), "alert", Sink.alert) is not Sink.alert
    return takes_alerts and not isinstance(sink, ServiceSink | Console)
