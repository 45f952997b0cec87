"""Turns the counts that states keep into histograms of a size that a chart can show."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from truetally.states import Distribution, State
from truetally.states.reductions import DROPPED_BITS
from truetally.states.tensor_stats import TensorStats

BINS = 64


class Histogram(NamedTuple):
    """`counts[i]` observations lie between `edges[i]` and `edges[i + 1]`."""

    key: str
    edges: list[float]
    counts: list[int]


def histogram_of(name: str, state: State) -> Histogram | None:
    """Return the histogram of a state's finite observations, if it has one.

    >>> histogram_of("length", Distribution(6, 2, low=3.0, high=3.0, histogram={65568: 2}))
    Histogram(key='length/histogram', edges=[3.0, 3.0], counts=[2])
    """
    # A report that cannot be sent is offered again, and would hold up all that follow it.
    with suppress(ArithmeticError, AttributeError, TypeError, ValueError):
        if isinstance(state, Distribution):
            return _of_distribution(name, state)
        if isinstance(state, TensorStats) and state.exponents:
            return _of_exponents(name, state.exponents)
    return None


def _of_exponents(name: str, exponents: dict[int, int]) -> Histogram:
    powers = range(min(exponents), max(exponents) + 1)
    counts = [exponents.get(power, 0) for power in powers]
    return Histogram(f"{name}/log2_magnitude", [*map(float, powers), powers[-1] + 1.0], counts)


def _of_distribution(name: str, state: Distribution) -> Histogram | None:
    if state.low is None or state.high is None or not state.histogram:
        return None
    # Evenly spaced cuts move to the borders of the state's buckets, so no count is split by guess.
    shares = np.arange(1, BINS) / BINS
    even = state.low * (1 - shares) + state.high * shares  # high − low may overflow
    borders = (np.abs(even).view(np.int64) >> DROPPED_BITS << DROPPED_BITS) + 2**DROPPED_BITS // 2
    cuts = np.unique(np.copysign(borders.view(np.float64), even))
    cuts = cuts[(state.low < cuts) & (cuts < state.high)]
    buckets = np.fromiter(state.histogram, np.int64)
    middles = np.copysign((np.abs(buckets) << DROPPED_BITS).view(np.float64), buckets)
    counts = np.zeros(len(cuts) + 1, np.int64)
    np.add.at(counts, np.searchsorted(cuts, middles), list(state.histogram.values()))
    return Histogram(f"{name}/histogram", [state.low, *cuts.tolist(), state.high], counts.tolist())
