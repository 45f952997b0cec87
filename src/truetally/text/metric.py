"""What the text metrics have in common."""

from dataclasses import field, replace
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

import numpy as np
from typing_extensions import Self

from truetally.states import Readings, State, Undefined
from truetally.text.segments import Batch, Integers
from truetally.version import __version__


class Advice(NamedTuple):
    """What to do about a doubtful input, in Python and on the command line."""

    in_python: str
    in_shell: str


class TextMetric(State):
    """The state of a text metric. `segments` counts the segments by their number of references.

    A metric turns each segment into a row of integers. Rows add up, and a state is their sum.
    """

    segments: dict[int, int] = field(default_factory=dict)

    _plain_seconds: ClassVar[float] = 0.0
    """Roughly what a character costs on the plain path. Zero means that there is no other path."""

    @property
    def name(self) -> str:
        """The metric's name as sacreBLEU prints it, such as `chrF2++`."""
        return self.kind.upper()

    @property
    def score(self) -> float:
        """The score as a percentage, or `Undefined` without segments."""
        return self._score() if self.segments else Undefined("there are no segments")

    @property
    def signature(self) -> str:
        """The settings, in sacreBLEU's notation."""
        nrefs = "var" if len(self.segments) > 1 else next(iter(self.segments), 0)
        parts = {"nrefs": nrefs, **self._signed(), "version": f"truetally-{__version__}"}
        return "|".join(
            f"{key}:{('no', 'yes')[value] if isinstance(value, bool) else value}"
            for key, value in parts.items()
        )

    @property
    def details(self) -> str:
        """What is printed after the score, if anything."""
        return ""

    def read(self) -> Readings:
        return {"value": self.score}

    def __str__(self) -> str:
        return f"{self.name} = {self.score:.2f} {self.details}".rstrip()

    def _score(self) -> float:
        raise NotImplementedError

    def _signed(self) -> dict[str, object]:
        """Return the signature's parts between `nrefs` and `version`."""
        raise NotImplementedError

    def _rows(self, batch: Batch, fast: bool) -> Integers:
        """Return a row for each segment, from the kernels if `fast`."""
        raise NotImplementedError

    def _fields_of(self, row: list[int], nrefs: int) -> dict[str, Any]:
        """Return the fields for a sum of rows whose segments have `nrefs` references each."""
        raise NotImplementedError

    def _needs_spaces(self) -> Advice | None:
        """Return what to do about Chinese or Japanese, if these settings cannot score it."""
        return None

    def _state_of(self, row: list[int], nrefs: int, segments: int = 1) -> Self:
        return replace(self, segments={nrefs: segments}, **self._fields_of(row, nrefs))

    def _plus_rows(self, rows: Integers, nrefs: Integers) -> Self:
        total = self
        counts = np.bincount(nrefs)
        for n in np.flatnonzero(counts).tolist():
            group = rows if counts[n] == len(rows) else rows[nrefs == n]
            state = self._state_of(group.sum(axis=0).tolist(), n, len(group))
            total = total.merge(state) if total.segments else state
        return total


def whole_number(name: str, value: int, least: int, most: int = 100) -> int:
    """Return an option as an `int`, or say what is wrong with it."""
    if not isinstance(value, Integral) or not least <= value <= most:
        raise ValueError(f"{name} is {value!r}; it must be a whole number from {least} to {most:,}")
    return int(value)
