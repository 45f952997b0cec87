"""Distributions, kept on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from truetally.recording.deferred import Deferred
from truetally.recording.device.totals import Totals, totals
from truetally.recording.device.transfer import Array, on_one_device, widest_float
from truetally.recording.operands import Batch
from truetally.states import Distribution, Mean
from truetally.states.distribution import DROPPED_BITS

# Which buckets are in use cannot be known without waiting, so all are kept: 2 MiB a key.
_ZERO = 1 << 63 - DROPPED_BITS


@dataclass(frozen=True)
class Histogram(Deferred):
    """A mean's totals, Σ (x − mean)², the negated minimum and the maximum, and bucket counts."""

    moments: Totals
    squares: Tensor
    ends: Tensor
    counts: Tensor

    def tensors(self) -> Sequence[Tensor]:
        return self.squares, self.ends, self.counts, *self.moments.tensors()

    def then(self, later: "Histogram") -> "Histogram":
        a, n = self.moments.floats[:2, 0].unbind()
        b, m = later.moments.floats[:2, 0].unbind()
        between = torch.where(n * m > 0, (a / n - b / m).square() * (n * m / (n + m)), 0)
        return Histogram(
            self.moments.then(later.moments),
            self.squares + later.squares + between,
            torch.maximum(self.ends, later.ends),
            self.counts + later.counts,
        )

    def settle(self, arrays: Sequence[Array]) -> Distribution:
        squares, ends, counts, *rest = arrays
        mean = self.moments.settle(rest)
        assert isinstance(mean, Mean)
        if not mean.weight:
            return Distribution(*mean.fields())
        used = np.flatnonzero(counts)
        buckets = dict(zip((used - _ZERO).tolist(), counts[used].tolist(), strict=True))
        low, high = -float(ends[0]), float(ends[1])
        return Distribution.from_moments(mean, float(squares), low, high, buckets)


def histogram(batch: Batch) -> Histogram:
    """Reduce a batch where it lies."""
    moments = totals(Mean, batch)
    values, mask = on_one_device(batch, batch.values, 1 if batch.mask is None else batch.mask)
    values = values.to(widest_float(values.device))
    good = mask.bool() & values.isfinite()
    mean = moments.floats[0, 0] / moments.floats[1, 0]
    squares = torch.where(good, values - mean, 0).square().sum()
    ends = torch.where(good, torch.stack([-values, values]), -torch.inf)
    ends = torch.cat([ends, ends.new_full((2, 1), -torch.inf)], 1).amax(1)
    magnitudes = _bucket(torch.where(good, values.abs(), 0))
    slots = _ZERO + torch.where(values < 0, -magnitudes, magnitudes)
    counts = slots.new_zeros(2 * _ZERO).index_add(0, slots, good.long())
    return Histogram(moments, squares, ends, counts)


def _bucket(magnitudes: Tensor) -> Tensor:
    if magnitudes.dtype is torch.float64:
        bits = magnitudes.view(torch.int64)
    else:  # a normal float32's bits, moved to where a float64 has them
        moved = (magnitudes.view(torch.int32).long() << 29) + ((1023 - 127) << 52)
        bits = torch.where(magnitudes > 0, moved, 0)
    return (bits + (1 << DROPPED_BITS - 1)) >> DROPPED_BITS
