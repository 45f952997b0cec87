"""What a Tally asks of an output."""

from truetally.report import Report
from truetally.report.finding import Finding


class Sink:
    """An output for reports. Any object with `write` will do; the rest is optional.

    A Tally calls its sinks on the first rank only, so a sink should open nothing before its first
    `write`. One that raises is warned about, and training goes on.
    """

    def write(self, report: Report) -> None:
        """Take the report of one flush."""
        raise NotImplementedError

    def rewind(self, step: int) -> None:
        """Learn that the run resumed from `step`, so that what came after it is superseded."""

    def alert(self, finding: Finding) -> None:
        """Take an alarm, once. A stall comes on another thread, and a death on its own rank."""

    def note_run(self, name: str, total_steps: int | None) -> None:
        """Learn the run's folder and its planned steps. Only subclasses are told."""

    def close(self) -> None:
        """Finish writing."""
