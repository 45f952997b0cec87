"""A scan's result, as one float64 vector that can stay on a device. Counts are exact to 2^53."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truetally.recording.deferred import Deferred
from truetally.states import State, TensorStats
from truetally.states.tensor_stats import HIGHEST_EXPONENT, LOWEST_EXPONENT

# These add up, SQUARES with a term for the gap between the means.
FINITE, NANS, INFS, ZEROS, UNDERFLOWS, OVERFLOWS, CLIPPED, SUBNORMALS = range(8)
TOTAL, MAGNITUDES, ERROR, SQUARES = range(8, 12)
# These merge by their maximum, which is -inf while there is none. Minima are kept negated.
HIGH, MINUS_LOW, MINUS_AMIN, SCALE_HIGH, MINUS_SCALE_LOW, BLOCK_RATIO = range(12, 18)
# The histogram has a bin for each value of float32's exponent field, but for that of inf.
EXPONENTS = 18
BINS = HIGHEST_EXPONENT - LOWEST_EXPONENT + 1
WIDTH = EXPONENTS + BINS

_FOLD_AT = 32
# A waiting record can keep the allocator from using a piece's freed copy again.
_PIECES_AT_ONCE = 8


def empty(device: torch.device) -> Tensor:
    """Return the record of no elements."""
    record = torch.zeros(WIDTH, dtype=torch.float64, device=device)
    record[HIGH:EXPONENTS].fill_(-math.inf)
    return record


def fold(records: Iterable[Tensor]) -> Tensor | None:
    """Merge records of one device, holding only a few at a time."""
    waiting: list[Tensor] = []
    for record in records:
        waiting.append(record)
        if len(waiting) == _PIECES_AT_ONCE:
            waiting = [_merged(waiting)]
    return _merged(waiting) if waiting else None


def _merged(records: Sequence[Tensor]) -> Tensor:
    if len(records) == 1:
        return records[0]
    rows = torch.stack(list(records))
    merged = rows.sum(0)
    merged[HIGH:EXPONENTS] = rows[:, HIGH:EXPONENTS].amax(0)
    counts = rows[:, FINITE]
    gaps = rows[:, TOTAL] / counts - merged[TOTAL] / merged[FINITE]
    merged[SQUARES] += torch.where(counts > 0, counts * gaps * gaps, 0).sum()
    return merged


def unscaled(record: Tensor, loss_scale: Tensor) -> Tensor:
    """Restate a record in units of `loss_scale`. The cast is still that of the scaled values."""
    factor = loss_scale.double().reshape(())
    result = record.clone()
    result[TOTAL:ERROR] /= factor
    result[ERROR:HIGH] /= factor * factor
    result[HIGH:SCALE_HIGH] /= factor
    result[SCALE_HIGH:BLOCK_RATIO] *= factor
    bins = torch.arange(BINS, device=record.device) - factor.log2().round().long()
    result[EXPONENTS:].zero_().index_add_(0, bins.clamp(0, BINS - 1), record[EXPONENTS:])
    return result


def settle(record: NDArray[Any], target: str = "", format: str = "") -> TensorStats:
    """Build the state. Without a target, whatever the record says of a cast is left out."""
    numbers = record[:EXPONENTS].tolist()
    finite, nans, infs, zeros, *outcomes = map(int, numbers[:TOTAL])
    high, low, amin, scale_high, scale_low, ratio = (
        None if value == -math.inf else sign * value + 0.0
        for sign, value in zip((1, -1, -1, 1, -1, 1), numbers[HIGH:], strict=True)
    )
    (used,) = record[EXPONENTS:].nonzero()
    counts = record[EXPONENTS:][used].astype(np.int64)
    exponents = dict(zip((used + LOWEST_EXPONENT).tolist(), counts.tolist(), strict=True))
    total, magnitudes, error, squares = numbers[TOTAL:HIGH]
    if low == high:  # rounding in the mean must not give a constant tensor a spread
        squares = 0.0
    values = finite, nans, infs, zeros, total, magnitudes, squares, low, high, amin, exponents
    cast = (*outcomes, error, scale_low, scale_high, ratio) if target else ()
    return TensorStats(target, format, *values, *cast)  # type: ignore[arg-type]


class Waiting(Deferred):
    """Records on a device. They pile up, so that most micro-batches launch nothing to merge."""

    def __init__(
        self, kind: str, build: Callable[[NDArray[Any]], State], records: Sequence[Tensor]
    ) -> None:
        self.kind = kind
        self._build = build
        self._records = tuple(records)

    def tensors(self) -> Sequence[Tensor]:
        return self._records

    def merge_key(self) -> Hashable:
        return self._build, self._records[0].device

    def then(self, later: "Waiting") -> "Waiting":
        records = self._records + later._records
        few = len(records) < _FOLD_AT
        return Waiting(self.kind, self._build, records if few else [_merged(records)])

    def settle(self, arrays: Sequence[NDArray[Any]]) -> State:
        return self._build(_merged([torch.from_numpy(array) for array in arrays]).numpy())
