"""The highest observations, each with the id of its step or its sample."""

from collections.abc import Iterable, Sequence
from typing import Any

from typing_extensions import Self

from truetally.states.picks import Max
from truetally.states.reductions import EXTREMA, Batch, Cells

Entry = tuple[float, int | str]


class Worst(Max, kind="worst"):
    """A maximum, with the `k` highest observations in `top` as `(value, id)`, the highest first.

    NaN is highest. The lower id wins a tie, and an integer is lower than a string.

    >>> (Worst(7, 7, top=((7, 9), (2, 1)), k=2) + Worst(7, 7, top=((7, 4),), k=2)).top
    ((7, 4), (7, 9))
    """

    counts_replicas_once = True
    settings = ("k",)

    top: tuple[Entry, ...] = ()
    k: int = 5

    @classmethod
    def observe(cls, values: Any, ids: Any, k: int = 5) -> list[Batch]:  # type: ignore[override]
        if ids is None:
            raise TypeError("ids= names each value, with integers or strings; max() takes none")
        return [Batch(EXTREMA, values, keys=ids, top=k)]

    @classmethod
    def from_cells(cls, cells: Cells, k: int = 5) -> Self:
        return cls._of(Max.from_cells(cells), cells.top, k)

    @classmethod
    def from_numbers(cls, numbers: Sequence[Any]) -> Self:
        """Take each call's value, id and `k` in turn."""
        values, k = numbers[::3], numbers[2]
        return cls._of(Max.of(values), zip(values, numbers[1::3], strict=True), k)

    @classmethod
    def _of(cls, highest: Max, entries: Iterable[Entry], k: int) -> Self:
        top = tuple(sorted(entries, key=_place)[:k])
        return cls(highest.value, highest.finite, highest.nonfinite, top, k)

    def merge(self, other: Self) -> Self:
        return self._of(super().merge(other), self.top + other.top, self.k)

    def discarded(self) -> Self:
        return type(self)(nonfinite=self.nonfinite, k=self.k)


def _place(entry: Entry) -> tuple[bool, float, bool, int | str]:
    value, name = entry
    return value == value, -value if value == value else 0, isinstance(name, str), name
