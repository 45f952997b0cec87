"""What a Tally asks of an output."""

from truetally.report import Report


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

    def close(self) -> None:
        """Finish writing."""
