"""Reduces arrays on the host, at once, so that nothing of the caller's is kept."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetally.recording.operands import Batch, is_integer, shape_of
from truetally.recording.partials import Groups, Latest
from truetally.states import Distribution, Max, Mean, Min, State, Sum
from truetally.states.arithmetic import is_finite
from truetally.states.distribution import DROPPED_BITS

Array = NDArray[Any]

NEGATIVE_WEIGHT = "a weight is negative; weights count things, so they are 0 or more"


def stray_id(groups: int) -> str:
    """Describe a group id that has no label."""
    return f"a group id is outside 0 to {groups - 1}; give it a label or mask it"


def unwrap(approximate: float, wrapped: int) -> int:
    """Recover an integer sum from its float estimate and its exact value modulo 2^64."""
    return wrapped + (round((approximate - wrapped) / 2**64) << 64)


def mean(cls: type[Mean], batch: Batch) -> Mean:
    """Reduce weighted observations."""
    if type(batch.weights) is int and batch.weights == 1:  # the usual case, as of token losses
        (values,) = _kept(batch, batch.values)
        total = _float_sum(values)
        if math.isfinite(total):
            return cls(total, values.size)
    values, weights = _kept(batch, batch.values, batch.weights)
    if (weights < 0).any():
        raise ValueError(NEGATIVE_WEIGHT)
    if not weights.all():
        values, weights = values[weights != 0], weights[weights != 0]
    with np.errstate(all="ignore"):
        totals = values.astype(np.float64) * (1 if batch.summed else weights.astype(np.float64))
        total, weight = float(totals.sum()), _total(weights)
        if math.isfinite(total) and math.isfinite(weight):
            return cls(total, weight)
        totals[~np.isfinite(weights.astype(np.float64))] = math.nan
        good = np.isfinite(totals)
        return cls(
            _total(totals[good]),
            _total(weights[good]),
            nonfinite=int((~good).sum()),
            nonfinite_total=_total(totals[~good]),
            nonfinite_weight=_total(weights[~good]),
        )


def total(batch: Batch) -> Sum:
    """Reduce terms to their sum."""
    (values,) = _kept(batch, batch.values)
    whole = _total(values)
    if is_finite(whole):
        return Sum(whole)
    good = np.isfinite(values)
    return Sum(_total(values[good]), 0, int((~good).sum()), _total(values[~good]))


def extreme(cls: type[Min | Max], batch: Batch) -> Min | Max:
    """Reduce observations to the smallest or the largest."""
    (values,) = _kept(batch, batch.values)
    good = values if is_integer(values) else values[np.isfinite(values)]
    pick = np.min if cls is Min else np.max
    number = int if is_integer(values) else float
    value, finite = (number(pick(some)) if some.size else None for some in (values, good))
    return cls(value, finite, values.size - good.size)


def latest(batch: Batch) -> Latest:
    """Reduce observations, whose weights are their stamps, to the newest."""
    values, stamps = _kept(batch, batch.values, batch.weights)
    return Latest.of(list(zip(values.tolist(), stamps.tolist(), strict=True)))


def distribution(batch: Batch) -> Distribution:
    """Reduce observations to their moments and their histogram."""
    (values,) = _kept(batch, batch.values)
    values = values.astype(np.float64)
    moments = mean(Mean, Batch(values))
    values = values[np.isfinite(values)]
    if not values.size:
        return Distribution(*moments.fields())
    magnitudes = (np.abs(values).view(np.int64) + (1 << DROPPED_BITS - 1)) >> DROPPED_BITS
    buckets, counts = np.unique(np.where(values < 0, -magnitudes, magnitudes), return_counts=True)
    with np.errstate(all="ignore"):
        squares = float(np.square(values - moments.total / values.size).sum())
    histogram = dict(zip(buckets.tolist(), counts.tolist(), strict=True))
    extremes = float(values.min()), float(values.max())
    return Distribution.from_moments(moments, squares, *extremes, histogram)


def grouped(reduce: Callable[[Batch], State], batch: Batch) -> Groups:
    """Reduce each group's observations."""
    values, weights, ids = _kept(batch, batch.values, batch.weights, batch.ids)
    if (((ids < 0) | (ids >= batch.groups)) & (weights != 0)).any():
        raise ValueError(stray_id(batch.groups))
    order = np.argsort(ids, kind="stable")
    edges = np.searchsorted(ids[order], np.arange(batch.groups + 1))
    members = (order[edges[group] : edges[group + 1]] for group in range(batch.groups))
    return Groups(tuple(reduce(Batch(values[m], weights[m], summed=batch.summed)) for m in members))


def _kept(batch: Batch, *parts: Any) -> list[Array]:
    """Return these parts of the batch, flat, without the masked elements."""
    shape = shape_of(batch.values) or np.broadcast_shapes(*map(shape_of, batch.parts()))

    def spread(part: Any) -> Array:
        array = np.asarray(part)
        return array if array.shape == shape else np.broadcast_to(array, shape)

    if batch.mask is None:
        return [spread(part).reshape(-1) for part in parts]
    keep = spread(batch.mask).astype(bool, copy=False)
    return [spread(part)[keep] for part in parts]


def _total(terms: Array) -> float:
    if terms.dtype == object:
        return int(sum(terms.tolist()))
    if terms.dtype == bool:
        return int(np.count_nonzero(terms))
    if not is_integer(terms):
        return _float_sum(terms)
    return unwrap(_float_sum(terms), int(terms.sum(dtype=np.int64)))


def _float_sum(terms: Array) -> float:
    # NumPy widens a few thousand terms at a time, so there is no float64 copy of them all.
    with np.errstate(all="ignore"):
        return float(np.add.reduce(terms, dtype=np.float64))
