"""Another tool's figures as a column for each key, as millions of rows would not fit as objects."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from truetally.report import Report
from truetally.runlog.windows import PrintedWindow

_AT_ONCE = 256  # rows


class Column(NamedTuple):
    """A key's `values`, in the rising `windows` that have it. Some keys hold only integers."""

    windows: NDArray[np.int64]
    values: NDArray[np.float64]
    is_whole: bool = False


class PrintedRows(Sequence[Report]):
    """One window for each of the rising `steps`. A Report is made when it is asked for.

    >>> rows = PrintedRows(np.array([10, 20]), {"loss": Column(np.array([1]), np.array([0.5]))})
    >>> rows[1]
    Report(step=20, {'loss': 0.5})
    """

    def __init__(self, steps: NDArray[np.int64], columns: Mapping[str, Column]) -> None:
        self.steps, self.columns = steps, dict(columns)
        self._made: tuple[int, list[Report]] = (-1, [])

    def all_keys(self) -> list[str]:
        """Return the keys of all rows, in the order of their first appearance."""
        return list(self.columns)

    def column(self, key: str) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Return the windows that have a key, and its values in them."""
        return self.columns[key][:2]

    def _reports(self, start: int) -> list[Report]:
        steps = self.steps[start : start + _AT_ONCE].tolist()
        rows: list[dict[str, float]] = [{} for _ in steps]
        for key, (windows, values, is_whole) in self.columns.items():
            span = slice(*windows.searchsorted((start, start + _AT_ONCE)))
            figures = values[span].astype(np.int64) if is_whole else values[span]
            for window, value in zip(windows[span].tolist(), figures.tolist(), strict=True):
                rows[window - start][key] = value
        pairs = zip(steps, rows, strict=True)
        return [PrintedWindow(step, tuple(row), tuple(row.values())) for step, row in pairs]

    def _report(self, index: int) -> Report:
        start, made = index - index % _AT_ONCE, self._made
        if made[0] != start:
            self._made = made = start, self._reports(start)
        return made[1][index - start]

    @overload
    def __getitem__(self, index: int) -> Report: ...
    @overload
    def __getitem__(self, index: slice) -> list[Report]: ...
    def __getitem__(self, index: int | slice) -> Report | list[Report]:
        chosen = range(len(self))[index]
        return self._report(chosen) if isinstance(chosen, int) else [*map(self._report, chosen)]

    def __iter__(self) -> Iterator[Report]:
        for start in range(0, len(self), _AT_ONCE):
            yield from self._reports(start)

    def __len__(self) -> int:
        return len(self.steps)
