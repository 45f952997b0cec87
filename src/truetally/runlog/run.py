"""A run, as read from its log."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, overload

from truetally.errors import missing_extra
from truetally.report import Formula, Report, derive
from truetally.runlog import table
from truetally.runlog.windows import cannot_merge, states_of
from truetally.states import State
from truetally.states.elapsed import NO_TIME
from truetally.states.invalid import across_windows

OWN_FORMAT = "truetally"


@dataclass(frozen=True)
class Restart:
    """Training went on after `step`, or from scratch if that is 0. It had `reached` so far."""

    step: int
    reached: int


@dataclass(frozen=True)
class Source:
    """Where a run was read from: it is run `index` of the `runs` that the log holds."""

    format: str = OWN_FORMAT
    path: Path | None = None
    index: int = 0
    runs: int = 1


@dataclass
class Attempt:
    """What a parser finds of one run."""

    reports: list[Report] = field(default_factory=list)
    restarts: list[Restart] = field(default_factory=list)
    units: dict[str, str] = field(default_factory=dict)


class Run(Sequence[Report]):
    """The Reports of one run, in step order.

    `source` says which log they came from, `restarts` where training was resumed, and `units`
    the unit of each key for which the log's format fixes one, such as bits for fairseq's losses.

    >>> from truetally.states import Mean
    >>> run = Run([Report({"loss": Mean(4, 1)}, step=1), Report({"loss": Mean(6, 3)}, step=2)])
    >>> [report["loss"] for report in run], run.total()["loss"]
    ([4.0, 2.0], 2.5)
    """

    def __init__(
        self,
        reports: Iterable[Report],
        *,
        source: Source | None = None,
        restarts: Iterable[Restart] = (),
        units: Mapping[str, str] | None = None,
    ) -> None:
        self._reports = sorted(reports, key=lambda report: report.step)
        self._formulas: dict[str, Formula] = {}
        self.source = source or Source()
        self.restarts = tuple(restarts)
        self.units = dict(units or {})

    @property
    def exact(self) -> bool:
        """Whether the log has states, which `total` needs. Other tools' logs have only values."""
        return self.source.format == OWN_FORMAT

    def total(self, start: int | None = None, stop: int | None = None) -> Report:
        """Merge the windows with `start < step <= stop` exactly, or raise `InputError`."""
        if not self.exact:
            raise cannot_merge(f"a {self.source.format} log")
        merged: dict[str, State] = {}
        step, elapsed = 0, NO_TIME
        for report in self._reports:
            if (start is None or start < report.step) and (stop is None or report.step <= stop):
                states, spent = states_of(report)
                step, elapsed = report.step, elapsed.then(spent)
                for name, state in states.items():
                    earlier = merged.get(name)
                    merged[name] = state if earlier is None else across_windows(earlier, state)
        return derive(Report(merged, step=step, elapsed=elapsed), self._formulas)

    def derive(self, name: str, fn: Formula) -> "Run":
        """Compute `fn(report)` anew for every window and every total. Returns this run."""
        self._formulas[name] = fn
        self._reports = [derive(report, {name: fn}) for report in self._reports]
        return self

    def to_pandas(self) -> Any:
        """Return a DataFrame indexed by step, with a column for each key.

        A figure that is absent or `Undefined` is missing, which pandas does not tell from NaN.
        """
        try:
            import pandas
        except ImportError:
            raise missing_extra("pandas") from None
        keys = table.keys_of(self)
        steps = pandas.Index([report.step for report in self], name="step", dtype="int64")
        frame = pandas.DataFrame(list(table.rows(self, keys)), steps, keys, dtype=object)
        return frame.apply(table.narrowed) if keys else frame

    @overload
    def __getitem__(self, index: int) -> Report: ...
    @overload
    def __getitem__(self, index: slice) -> list[Report]: ...
    def __getitem__(self, index: int | slice) -> Report | list[Report]:
        return self._reports[index]

    def __iter__(self) -> Iterator[Report]:
        return iter(self._reports)

    def __len__(self) -> int:
        return len(self._reports)

    def __repr__(self) -> str:
        span = f", steps {self[0].step} to {self[-1].step}" if self else ""
        return f"Run({len(self)} windows{span})"
