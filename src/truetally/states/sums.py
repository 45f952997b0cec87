"""Totals, and totals over time."""

from collections.abc import Sequence
from dataclasses import field, replace
from functools import reduce
from itertools import groupby
from operator import itemgetter
from typing import Any

from typing_extensions import Self

from truetally.states import peaks
from truetally.states.arithmetic import add_pairs, add_up, as_float, divide, is_finite
from truetally.states.elapsed import Elapsed
from truetally.states.reductions import SUMS, Batch, Cells, Kind
from truetally.states.state import Readings
from truetally.states.undefined import Undefined


class Sum(Kind, kind="sum"):
    """A total, which is an exact `int` while every term is one.

    >>> (Sum(2**53) + Sum(1)).read()
    {'value': 9007199254740993}
    """

    total: float = 0
    carry: float = field(default=0, compare=False)
    nonfinite: int = 0
    nonfinite_total: float = 0

    @classmethod
    def observe(cls, values: Any) -> list[Batch]:
        return [Batch(SUMS, values)]

    @classmethod
    def from_cells(cls, cells: Cells) -> Self:
        return cls(cells.total, cells.carry, cells.nonfinite, cells.nonfinite_total)

    @classmethod
    def from_numbers(cls, numbers: Sequence[float]) -> Self:
        return cls.of(numbers)

    @classmethod
    def of(cls, terms: Sequence[float]) -> Self:
        """Build the state of these terms."""
        total, carry = add_up(terms)
        if is_finite(total):
            return cls(total, carry)
        bad = [term for term in terms if not is_finite(term)]
        total, carry = add_up([term for term in terms if is_finite(term)])
        return cls(total, carry, len(bad), sum(bad))

    def merge(self, other: Self) -> Self:
        return type(self)(*self._summed(other))

    def discarded(self) -> Self:
        return type(self)(nonfinite=self.nonfinite)

    def read(self) -> Readings:
        if not self.nonfinite:
            return {"value": self.total}
        value = self.nonfinite_total or self.total
        return {"value": value, "nonfinite": self.nonfinite, "finite": self.total}

    def _summed(self, other: Self) -> tuple[float, float, int, float]:
        total, carry = add_pairs(self.total, self.carry, other.total, other.carry)
        spoiled = self.nonfinite_total + other.nonfinite_total
        return total, carry, self.nonfinite + other.nonfinite, spoiled


class Rate(Sum, kind="rate"):
    """A total that is also read per second: of the phase it was recorded in, and of wall time.

    >>> Rate(1000).read_timed(Elapsed(40.0, {"": 10.0, "valid": 30.0}))
    {'per_s': 100.0, 'per_wall_s': 25.0}
    """

    discardable = False

    phase: str = ""

    def in_phase(self, phase: str) -> Self:
        return replace(self, phase=phase)

    def merge(self, other: Self) -> Self:
        return type(self)(*self._summed(other), max(self.phase, other.phase))

    def read_timed(self, elapsed: Elapsed) -> Readings:
        amount = self.nonfinite_total or self.total
        return {
            "per_s": divide(amount, elapsed.phases.get(self.phase, 0), "no time has passed"),
            "per_wall_s": divide(amount, elapsed.seconds, "no time has passed"),
        }


class Flops(Rate, kind="flops"):
    """A rate of floating-point operations, with the share of the devices' peak that it reaches.

    `peak_seconds` is the time one device at its peak would need, so unlike devices add up.
    """

    peak_seconds: float = 0
    no_peak: str = ""  # why the peak is unknown, if it is

    @classmethod
    def observe(cls, values: Any, peak: float | str = "bf16") -> list[Batch]:
        return super().observe(values)

    @classmethod
    def from_cells(cls, cells: Cells, peak: float | str = "bf16") -> Self:
        return cls._at(Sum.from_cells(cells), cls.peak_of(peak))

    @classmethod
    def from_numbers(cls, numbers: Sequence[Any]) -> Self:
        """The numbers are each call's amount and what `peak_of` gave, in turn."""
        runs = groupby(zip(numbers[::2], numbers[1::2], strict=True), itemgetter(1))
        return reduce(cls.merge, (cls._at(Sum.of([n for n, _ in run]), peak) for peak, run in runs))

    @staticmethod
    def peak_of(peak: float | str) -> float | str:
        """Return one device's FLOP/s, looked up if a dtype is given, or why there is none."""
        return peaks.current(peak) if isinstance(peak, str) else peak

    @classmethod
    def _at(cls, amount: Sum, peak: float | str) -> Self:
        if isinstance(peak, str):
            return cls(*amount.fields(), no_peak=peak)  # type: ignore[misc]
        return cls(*amount.fields(), peak_seconds=as_float(amount.total) / peak)  # type: ignore[misc]

    def merge(self, other: Self) -> Self:
        at_peak = self.peak_seconds + other.peak_seconds, self.no_peak or other.no_peak
        return type(self)(*self._summed(other), max(self.phase, other.phase), *at_peak)

    def read_timed(self, elapsed: Elapsed) -> Readings:
        available = elapsed.rank_seconds.get(self.phase, 0)
        mfu = divide(self.nonfinite_total or self.peak_seconds, available, "no time has passed")
        return super().read_timed(elapsed) | {
            "mfu": Undefined(self.no_peak) if self.no_peak else mfu
        }
