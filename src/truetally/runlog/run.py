"""A run, as read from its log."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import overload

from truetally.report import Formula, Report, derive


class Run(Sequence[Report]):
    """The Reports of one run, in step order."""

    def __init__(self, reports: Iterable[Report]) -> None:
        self._reports = sorted(reports, key=lambda report: report.step)
        self._formulas: dict[str, Formula] = {}

    def total(self, start: int | None = None, stop: int | None = None) -> Report:
        """Merge the windows with `start < step <= stop`, exactly."""
        span = (
            report
            for report in self._reports
            if (start is None or start < report.step) and (stop is None or report.step <= stop)
        )
        return derive(reduce(Report.then, span, Report()), self._formulas)

    def derive(self, name: str, fn: Formula) -> "Run":
        """Compute `fn(report)` anew for every window and every total. Returns this run."""
        self._formulas[name] = fn
        self._reports = [derive(report, {name: fn}) for report in self._reports]
        return self

    @overload
    def __getitem__(self, index: int) -> Report: ...
    @overload
    def __getitem__(self, index: slice) -> list[Report]: ...
    def __getitem__(self, index: int | slice) -> Report | list[Report]:
        return self._reports[index]

    def __len__(self) -> int:
        return len(self._reports)

    def __repr__(self) -> str:
        span = f", steps {self[0].step} to {self[-1].step}" if self else ""
        return f"Run({len(self)} windows{span})"
