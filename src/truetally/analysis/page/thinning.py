"""Fewer points for a chart, with every spike and gap still in it."""

from typing import Any

import numpy as np

from truetally.analysis.curves import Floats, Ints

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


def for_json(values: Floats, digits: int = 6) -> list[float | None]:
    """Round to the digits that a chart can show. What is not finite becomes a gap."""
    return [
        float(f"{max(-_LARGEST, min(value, _LARGEST)):.{digits}g}") if value - value == 0 else None
        for value in values.tolist()
    ]
