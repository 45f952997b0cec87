"""How fast a run went."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from truetally.analysis.curves import Curves
from truetally.keys import Role

_FEWEST_VALUES = 6  # that all rise, before they are taken for the time so far


@dataclass(frozen=True)
class Pace:
    """The median of `key`, which is a rate or else the time that a step takes."""

    key: str
    median: float
    is_rate: bool

    def times_as_fast_as(self, other: "Pace") -> float:
        return self.median / other.median if self.is_rate else other.median / self.median


def paces(a: Curves, b: Curves) -> tuple[Pace, Pace] | None:
    """Return both runs' speed, by the best measure that they share."""
    theirs = {pace.key: pace for pace in _paces(b)}
    return next(((pace, theirs[pace.key]) for pace in _paces(a) if pace.key in theirs), None)


def _paces(curves: Curves) -> Iterator[Pace]:
    for key in curves.roles.in_training(Role.THROUGHPUT, Role.RATE, Role.STEP_TIME, Role.DURATION):
        curve, is_rate = curves[key].finite, curves.roles[key].better == "higher"
        values = curve.values
        if not is_rate and len(values) >= _FEWEST_VALUES and (np.diff(values) > 0).all():
            values = np.diff(values) / np.diff(curve.steps)
        if len(values) and (median := float(np.median(values))) > 0:
            yield Pace(key, median, is_rate)
    rate = np.diff(curves.steps) / curves.seconds[1:]
    if len(rate := rate[np.isfinite(rate) & (rate > 0)]):
        yield Pace("steps a second", float(np.median(rate)), is_rate=True)
