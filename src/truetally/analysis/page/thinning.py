"""Fewer points for a chart, with every spike and gap still in it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from truetally.analysis.curves import Flags, Ints
from truetally.analysis.noise import Floats

Figure = float | str | None  # a number, a word for what is not finite, or a gap

_LONGEST_COUNT = 1e13
_LARGEST = 1e300  # beyond it, the span of an axis would overflow


def thin(values: Floats, most: int) -> Ints:
    """Return at most `most` indices: the ends, and each stretch's lowest, highest and first gap.

    >>> values = np.ones(1000)
    >>> values[[123, 500]] = 9, np.nan
    >>> {0, 123, 500, 999} <= set(thin(values, 20).tolist())
    True
    """
    if len(values) <= most:
        return np.arange(len(values))
    missing = ~np.isfinite(values)
    width = -(-len(values) // max(1, (most - 2) // (3 if missing.any() else 2)))
    starts = np.arange(0, len(values), width)

    def by_stretch(array: Any, filler: Any) -> Any:
        return np.pad(array, (0, -len(array) % width), constant_values=filler).reshape(-1, width)

    lowest = by_stretch(np.where(missing, np.inf, values), np.inf).argmin(axis=1)
    highest = by_stretch(np.where(missing, -np.inf, values), -np.inf).argmax(axis=1)
    gaps = by_stretch(missing, False)
    first_gaps = (starts + gaps.argmax(axis=1))[gaps.any(axis=1)]
    kept: Ints = np.unique(
        [0, len(values) - 1, *(starts + lowest), *(starts + highest), *first_gaps]
    )
    return kept


def spread_out(items: Any, most: int) -> Any:
    """Return at most `most` of an array's items, evenly apart, with the last among them."""
    if len(items) <= most:
        return items
    return items[np.linspace(len(items) - 1, 0, most).round().astype(int)[::-1]]


def fair_share(lengths: Sequence[int], points: int) -> int:
    """Return how many of so many points each curve may keep, if short ones pass on their share.

    >>> fair_share([10, 500, 900], 410), fair_share([10, 20], 410)
    (200, 20)
    """
    for done, length in enumerate(sorted(lengths)):
        if length > (share := points // (len(lengths) - done)):
            return share
        points -= length
    return max(lengths, default=0)


def for_json(values: Floats, gaps: Flags | None = None, digits: int = 6) -> list[Figure]:
    """Round to the digits that a chart can show, but keep a count whole.

    >>> values = np.array([1 / 3, 123456789, -np.inf, np.nan, np.nan])
    >>> for_json(values, gaps=np.arange(5) == 4)
    [0.333333, 123456789, '-inf', 'NaN', None]
    """
    figures = [_figure(value, digits) for value in values.tolist()]
    for index in () if gaps is None else np.flatnonzero(gaps).tolist():
        figures[index] = None
    return figures


def _figure(value: float, digits: int) -> Figure:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if value.is_integer() and abs(value) < _LONGEST_COUNT:
        return int(value)
    return float(f"{max(-_LARGEST, min(value, _LARGEST)):.{digits}g}")
