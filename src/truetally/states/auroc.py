"""The area under the ROC curve, from counts of scores in ordered bins, with a bound on its error.

Whether scores are logits or probabilities cannot be known without waiting for a device, so one
grid serves both. Its points are the floats of ten bits of mantissa, measured from the nearest of
0, ½ and 1, around which probabilities crowd. An even bin holds one point, so its ties are true
ones. An odd bin holds all between two points, and only there is an order lost.

Distances below 2⁻²⁴ or above 2¹⁶ lie in the grid's *tails*, which reach to the ends of float64 and
thin out on the way: eight bits of mantissa for 32 powers of two, seven for the next 64, and so on.
States of the first release have one bin for each tail, and what merges with one takes that grid.

A state that uses too many bins drops every second point until it fits. More data never uses fewer
bins, so however it is split, it ends on the same grid.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from typing_extensions import Self

from truetally.states import counts
from truetally.states.counts import Counts, Integers
from truetally.states.elementwise import IGNORED, Array, as_ids, cast, library, refuse_text
from truetally.states.reductions import HISTOGRAM, SUMS, Batch, Cells, Kind
from truetally.states.state import Readings
from truetally.states.undefined import Undefined

BINS_KEPT = 1 << 14

_MANTISSA = 10
_OCTAVE = 2 << _MANTISSA  # bins from a power of two to the next
_NEAREST, _FARTHEST = -24, 16  # the powers of two between which distances are told apart
_REACH = (_FARTHEST - _NEAREST) * _OCTAVE  # bins below 0, and above 1
_STRIDE = 2 * (-2 - _NEAREST) * _OCTAVE  # bins from 0 to ½: a quarter from each side

# A tail takes the steps beyond those powers, plus 2**_TAIL_FROM, as floats of so many bits.
_TAIL_FROM, _TAIL_MANTISSA = 16, 13
# The bins of a tail beside ½ or 1, where float64 ends at 2⁻⁵⁴, and of any other. Both are whole
# octaves, so that halving drops the same points with tails and without.
_SHORT_TAIL = 2 << _TAIL_MANTISSA
_LONG_TAIL = 5 * _SHORT_TAIL + _OCTAVE
_LONGER = _LONG_TAIL - _SHORT_TAIL
_WIDE_ZERO, _WIDE_STRIDE = _REACH + 2 * _LONG_TAIL, _STRIDE + 2 * _SHORT_TAIL
_BINS = 2 * _WIDE_ZERO + 2 * _WIDE_STRIDE

_IN_CACHE = 1 << 13  # scores, whose temporaries then stay there and need no fresh pages

_Histogram = tuple[Integers, Integers]


class Auroc(Kind, kind="auroc"):
    """The negatives' and the positives' counts in each bin, on a grid that was halved so often.

    >>> readings = Auroc(negatives=(1, -1, 1), positives=(-2, 1, -1, 1)).read()
    >>> readings["value"], readings["error"]
    (0.875, 0.0)
    """

    aligns_inputs = True

    negatives: Counts = ()
    positives: Counts = ()
    halvings: int = 0
    unranked: int = 0  # samples whose score is NaN, which are in no bin
    nonfinite: int = 0  # the same, with those of discarded steps
    tails: bool = False  # whether the grid has them, if there are any counts

    @classmethod
    def observe(cls, scores: Array, targets: Array) -> list[Batch]:
        refuse_text(scores, targets)
        if scores.shape != targets.shape:
            raise ValueError(
                f"each target needs one score, but the shapes are {tuple(scores.shape)} and "
                f"{tuple(targets.shape)}; of two classes' scores, pass their difference"
            )
        scores, targets = cast(scores, "float64"), as_ids(targets)
        counted, unranked = targets != IGNORED, scores != scores
        # The positives' bins follow the negatives', so any other target lands outside them all.
        bins = _bins(scores) + targets.clip(-1, 2) * _BINS
        refusal = "a target is neither 0 nor 1"
        return [
            Batch(HISTOGRAM, bins, mask=counted & ~unranked, bins=2 * _BINS, refusal=refusal),
            Batch(SUMS, counted & unranked),
        ]

    @classmethod
    def from_cells(cls, ranked: Cells, unranked: Cells) -> Self:
        return cls._of(*counts.from_histogram(ranked.histogram), int(unranked.total))

    @staticmethod
    def abridged(scores: Any, targets: Any) -> tuple[Any, ...] | None:
        """Return what `from_numbers` needs of a small, faultless batch of arrays, or `None`."""
        if scores.shape != targets.shape or not 0 < scores.size <= counts.SMALL_BATCH:
            return None
        if scores.dtype.kind != "f" or targets.dtype.kind not in "biuf":
            return None
        positive = targets == 1
        if np.count_nonzero(positive) != np.count_nonzero(targets) or np.isnan(scores).any():
            return None
        return scores.flatten(), positive.ravel()

    @classmethod
    def from_numbers(cls, numbers: Sequence[Any]) -> Self:
        """Take what `abridged` gave for each call in turn."""
        scores, targets = np.concatenate(numbers[::2]), np.concatenate(numbers[1::2])
        bins = targets * np.int32(_BINS)
        for start in range(0, len(bins), _IN_CACHE):
            some = slice(start, start + _IN_CACHE)
            bins[some] += _bins(cast(scores[some], "float64"))
        used, found = np.unique(bins, return_counts=True)
        return cls._of(used.astype(np.int64), found, 0)

    @classmethod
    def _of(cls, bins: Integers, found: Integers, unranked: int) -> Self:
        cut = np.searchsorted(bins, _BINS)
        state = cls(unranked=unranked, nonfinite=unranked, tails=True)
        return state._holding((bins[:cut], found[:cut]), (bins[cut:] - _BINS, found[cut:]))

    def merge(self, other: Self) -> Self:
        halvings = max(self.halvings, other.halvings)
        tails = all(state.tails for state in (self, other) if state.negatives or state.positives)

        def regridded(state: Auroc, packed: Counts) -> _Histogram:
            bins, found = counts.unpack(packed)
            if state.tails and not tails:
                return _halved((_without_tails(bins << state.halvings), found), halvings)
            return _halved((bins, found), halvings - state.halvings)

        def joined(ours: Counts, theirs: Counts) -> _Histogram:
            a, b = regridded(self, ours), regridded(other, theirs)
            return np.concatenate([a[0], b[0]]), np.concatenate([a[1], b[1]])

        unranked, nonfinite = self.unranked + other.unranked, self.nonfinite + other.nonfinite
        return type(self)((), (), halvings, unranked, nonfinite, tails)._holding(
            joined(self.negatives, other.negatives), joined(self.positives, other.positives)
        )

    def discarded(self) -> Self:
        return type(self)(nonfinite=self.nonfinite)

    def read(self) -> Readings:
        bins, table = counts.align(counts.unpack(self.negatives), counts.unpack(self.positives))
        if self.negatives and self.positives:
            columns = table[0], table[1], bins % 2
            area, error = _area(*columns)
            precision, precision_error = _average_precision(*(c[::-1] for c in columns))
        else:
            area = error = Undefined("a ROC curve needs targets of both 0 and 1")
            precision = precision_error = Undefined("no target was 1")
            if self.positives:
                precision, precision_error = 1.0, 0.0
        readings = {
            "value": area,
            "count": int(table.sum()) + self.unranked,
            "error": error,
            "average_precision": precision,
            "average_precision_error": precision_error,
        }
        if self.unranked:
            readings = dict.fromkeys(readings, math.nan) | {"count": readings["count"]}
        return readings | ({"nonfinite": self.nonfinite, "finite": area} if self.nonfinite else {})

    def _holding(self, negatives: _Histogram, positives: _Histogram) -> Self:
        """Return this state with these counts, on the finest grid on which they fit."""
        bins, table = counts.align(negatives, positives)
        halvings = 0
        while len(starts := _firsts(coarse := _halved((bins, table), halvings)[0])) > BINS_KEPT:
            halvings += 1
        if halvings:
            bins, table = coarse[starts], np.add.reduceat(table, starts, 1)
        packed = [counts.pack(bins[row > 0], row[row > 0]) for row in table]
        halvings, tails = halvings + self.halvings, self.tails and bool(len(bins))
        return replace(
            self, negatives=packed[0], positives=packed[1], halvings=halvings, tails=tails
        )


def _bins(scores: Array) -> Array:
    """Return the bins of float64 scores. Each step is exact, so every device finds the same."""
    xp = library(scores)
    halves = cast(scores > 0.25, "int8") + cast(scores > 0.75, "int8")
    # Taking 1 from a far larger score would round.
    distances = scores - cast(halves * (scores < 2.0 ** (_FARTHEST + 1)), "float64") / 2
    steps = _steps(xp.abs(distances), _MANTISSA, _NEAREST)
    inner = steps.clip(0, _REACH)
    # The host can see that there are none beyond, and a device cannot without waiting.
    if xp is not np or not np.array_equal(steps, inner):
        beyond = cast(steps - inner, "float64")
        tail = _steps(xp.abs(beyond) + 2.0**_TAIL_FROM, _TAIL_MANTISSA, _TAIL_FROM)
        inner = inner + tail * _signs(beyond)
    longer = cast(halves == 0, "int32") * _LONGER  # the tails beside 0 are the long ones
    origins = cast(halves, "int32") * _WIDE_STRIDE + (_WIDE_ZERO + _LONGER) - longer
    bins: Array = (cast(inner, "int32") + longer + _SHORT_TAIL) * _signs(distances) + origins
    return bins


def _steps(magnitudes: Array, mantissa: int, power: int) -> Array:
    """Count half steps from 2**power, on a grid of floats with so many bits of mantissa."""
    bits, dropped = magnitudes.view(library(magnitudes).int64), 52 - mantissa
    # The point below plus the point above: even on a point, and odd between two.
    steps: Array = (bits >> dropped) - (-bits >> dropped) - ((1023 + power) << mantissa + 1)
    return steps


def _signs(values: Array) -> Array:
    signs: Array = cast(values > 0, "int8") - cast(values < 0, "int8")
    return signs


def _without_tails(bins: Integers) -> Integers:
    """Return where these bins lie on the grid that has no tails."""
    origins = np.array([0, _LONGER + _WIDE_STRIDE, _LONGER + 2 * _WIDE_STRIDE]) + _WIDE_ZERO
    halves = np.searchsorted(origins[1:] - _WIDE_STRIDE // 2, bins)
    distances = bins - origins[halves]
    steps = np.abs(distances) - np.where(halves, _SHORT_TAIL, _LONG_TAIL)
    narrow: Integers = steps.clip(1, _REACH - 1) * np.sign(distances) + halves * _STRIDE + _REACH
    return narrow


def _halved(histogram: _Histogram, times: int) -> _Histogram:
    bins, found = histogram
    return (bins >> times) | (bins % (1 << times) != 0), found


def _firsts(bins: Integers) -> Integers:
    return np.flatnonzero(np.diff(bins, prepend=-1))


def _area(negatives: Integers, positives: Integers, between: Integers) -> tuple[float, float]:
    """Count the pairs in the right order, and those whose order is lost, which count half."""

    def pairs(weights: Integers) -> int:  # in Python's integers, which cannot wrap
        return int(sum(map(operator.mul, positives.tolist(), weights.tolist())))

    halves = 2 * int(negatives.sum()) * int(positives.sum())
    return pairs(2 * negatives.cumsum() - negatives) / halves, pairs(negatives * between) / halves


def _average_precision(
    negatives: Integers, positives: Integers, between: Integers
) -> tuple[float, float]:
    """Take each bin as tied, from the highest down, and bound what any order in it could change."""
    found, taken = positives.cumsum(), (positives + negatives).cumsum()
    precision = found / taken
    best = found / (taken - negatives).clip(1)  # the last positive, before the bin's negatives
    worst = (found - positives + 1) / (taken - positives + 1)  # the first, after them
    doubt = np.maximum(best - precision, precision - worst) * between
    total = int(found[-1])
    return math.fsum(positives * precision) / total, math.fsum(positives * doubt) / total
