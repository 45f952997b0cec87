"""One run in the log: its ranks' windows, merged, written and judged."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from truetally.analysis.finding import Finding, Severity, counted, listed
from truetally.analysis.live import Watch
from truetally.launcher import spool
from truetally.launcher.audit import Audit
from truetally.launcher.merging import Merged, Ranks
from truetally.launcher.sets import Measured, Sets
from truetally.report import Report
from truetally.runlog import LogWriter, Position
from truetally.runlog.launches import as_error
from truetally.runlog.record import Record
from truetally.runlog.run import Failure

_MOST_NOTES = 30


class Job:
    """`alarm` is told of each finding as it comes."""

    def __init__(
        self, out: Path, command: Sequence[str], world_size: int, alarm: Callable[[Finding], None]
    ) -> None:
        self._out, self._alarm, self.record = out, alarm, Record(command=command)
        self._words = {part for word in command for part in (word, *re.split(r"[\s='\"]", word))}
        self.ranks = Ranks(world_size)
        self._watch, self._sets, self._audit = Watch(), Sets(), Audit()
        self._position = Position()
        self._log: LogWriter | None = None
        self._notes: dict[str, Finding] = {}
        self._logged_notes = 0
        self._has_evaluated = self._is_partial = self.is_closed = False

    @property
    def has_trained(self) -> bool:
        return any(process.has_trained for process in self.ranks.processes.values())

    @property
    def log(self) -> LogWriter:
        """The log, which is not touched until there is something to write."""
        if self._log is None:
            if start := next((p.start for p in self.ranks.processes.values()), None):
                self.record.update(start.config, start.planned_steps)
                self.record.origin |= start.origin
                # Only the script knows that the value of `-t` is its token.
                self.record.secrets |= {w for w in self._words if spool.digest(w) in start.secrets}
            self.record.origin["world_size"] = self.ranks.world_size
            self._log = LogWriter(self._out, self.record)
            self._log.begin(self._position, self._position)
        return self._log

    def advance(self, *, to_the_end: bool = False) -> None:
        """Log and judge the steps that all ranks are past."""
        for merged in self.ranks.merged(all_there_is=to_the_end):
            self._take(merged)
        if self._log:  # notes wait for it, since its header should be the first rank's
            self._log_notes()

    def note(self, text: str, *, is_alarm: bool = False) -> None:
        """Store, once, something that was not watched."""
        if text not in self._notes and len(self._notes) < _MOST_NOTES:
            key, step = f"launcher/{len(self._notes)}", self.ranks.step
            severity: Severity = "warning" if is_alarm else "info"
            self._notes[text] = Finding("unwatched", key, step, severity, self.record.hide(text))

    def close(self, failures: Iterable[Failure]) -> None:
        """Write the rest, and how the run ended."""
        self.is_closed = True
        self.advance(to_the_end=True)
        processes = self.ranks.processes
        if processes and (absent := sorted({*range(self.ranks.world_size)} - processes.keys())):
            self.note(
                f"{_named(absent).capitalize()} of {self.ranks.world_size} never reported, so the "
                "figures are the others' alone. On several nodes, give each launcher the same "
                "--out on a shared file system.",
                is_alarm=True,
            )
        if self.has_trained and not self._has_evaluated:
            self.note("No validation loss was seen: that takes one of torch's loss functions.")
        elif self._has_evaluated and not self._audit.checked:
            self.note("No printed figure was recognised as a validation loss, so none was checked.")
        step, has_failed = max([0, *(max(p.step, p.beat.step) for p in processes.values())]), False
        for failure in failures:
            text, where, has_failed = *map(self.record.hide, (failure.text, failure.where)), True
            self.log.note({"error": as_error(replace(failure, text=text, step=step, where=where))})
        self._log_notes()
        if not has_failed:
            self.log.note({"ending": "finished"})
        self.log.close()

    def _log_notes(self) -> None:
        for note in list(self._notes.values())[self._logged_notes :]:
            self.log.note_finding(note)
        self._logged_notes = len(self._notes)

    def _take(self, merged: Merged) -> None:
        report, states = merged.report, dict(merged.report.states)
        if masked := states.pop(spool.MASKED, None):
            self._sets.is_masked |= masked.read()["value"] > 0
        sets = list(self._sets.measured(merged.evaluations))
        states |= {one.key: one.state for one in sets}
        window = Report(states, step=report.step, elapsed=report.elapsed)
        before = self._position
        self._position = replace(before, window=before.window + 1)
        self.log.write(window, before, self._position)
        if 0 < len(merged.ranks) < len(self.ranks.processes) and not self._is_partial:
            self._is_partial = True
            late = sorted(self.ranks.processes.keys() - merged.ranks)
            self.note(f"From step {report.step:,} on, the figures may lack {_named(late)}.")
        for one in sets:
            self._qualify(one)
        printed = [(rank, figure) for rank, e in merged.evaluations for figure in e.printed]
        for finding in self._audit.take(report.step, sets, printed):
            self.log.note_finding(finding)
            self._alarm(finding)
        for finding in self._watch.take(window):
            self._alarm(finding)

    def _qualify(self, measured: Measured) -> None:
        self._has_evaluated = True
        if measured.repeats:
            self.note(
                f"{measured.key} holds {counted(measured.repeats, 'row')} twice, which the sampler "
                "repeats to give all ranks equally many. tt.ExactSampler repeats none."
            )
        if not measured.first.is_reduced:
            self.note(
                f'{measured.key} is of a loss with reduction="none". It is the mean over all '
                "labels that are not ignore_index, before any mask of the script's own."
            )


def _named(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listed([str(rank) for rank in ranks])}"
