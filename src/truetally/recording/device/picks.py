"""Extremes and latest values, kept on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from truetally.recording.deferred import Deferred
from truetally.recording.device.transfer import Array, on_one_device, widen
from truetally.recording.operands import Batch
from truetally.recording.partials import Latest
from truetally.states import Max, Min


@dataclass(frozen=True)
class Extremes(Deferred):
    """The pick and the number of observations: among all, then among the finite."""

    cls: type[Min | Max]
    picks: Tensor
    counts: Tensor

    def tensors(self) -> Sequence[Tensor]:
        return self.picks, self.counts

    def then(self, later: "Extremes") -> "Extremes":
        pick = torch.minimum if self.cls is Min else torch.maximum
        return Extremes(self.cls, pick(self.picks, later.picks), self.counts + later.counts)

    def settle(self, arrays: Sequence[Array]) -> Min | Max:
        (value, finite), (seen, good) = (array.tolist() for array in arrays)
        return self.cls(value if seen else None, finite if good else None, seen - good)


def extremes(cls: type[Min | Max], batch: Batch) -> Extremes:
    """Reduce a batch where it lies."""
    values, mask = on_one_device(batch, batch.values, 1 if batch.mask is None else batch.mask)
    values = widen(values)
    keep = torch.stack([mask.bool(), mask.bool() & values.isfinite()])
    if values.is_floating_point():
        loser: float = torch.inf if cls is Min else -torch.inf
    else:
        loser = 2**63 - 1 if cls is Min else -(2**63)
    # The extra column gives an empty batch something to reduce.
    candidates = torch.cat([torch.where(keep, values, loser), values.new_full((2, 1), loser)], 1)
    return Extremes(cls, candidates.amin(1) if cls is Min else candidates.amax(1), keep.sum(1))


@dataclass(frozen=True)
class Newest(Deferred):
    """The newest value and its stamp (-1 for none): among all, then among the finite."""

    values: Tensor
    stamps: Tensor
    nonfinite: Tensor

    def tensors(self) -> Sequence[Tensor]:
        return self.values, self.stamps, self.nonfinite

    def then(self, later: "Newest") -> "Newest":
        return Newest(
            torch.where(later.stamps > self.stamps, later.values, self.values),
            torch.maximum(self.stamps, later.stamps),
            self.nonfinite + later.nonfinite,
        )

    def settle(self, arrays: Sequence[Array]) -> Latest:
        values, stamps, nonfinite = (array.tolist() for array in arrays)
        value, finite = (
            pair if pair[1] >= 0 else None for pair in zip(values, stamps, strict=True)
        )
        return Latest(value, finite, nonfinite)


def newest(batch: Batch) -> Newest:
    """Reduce a batch, whose weights are its stamps, where it lies."""
    values, stamps = on_one_device(batch, batch.values, batch.weights)
    values = widen(values)
    good = values.isfinite()
    stamps, places = torch.stack([stamps, torch.where(good, stamps, -1)]).max(1)
    return Newest(values.index_select(0, places), stamps, (~good).sum())
