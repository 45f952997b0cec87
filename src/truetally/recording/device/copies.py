"""Scalars from a device: each costs one copy, and they are reduced many at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truetally.recording.deferred import Deferred
from truetally.recording.device.transfer import Array, wait_for, widen
from truetally.recording.operands import Batch
from truetally.states import State


def keep(part: Any) -> tuple[Any, Any]:
    """Return a scalar that its owner cannot change, and what those that stack with it share."""
    if type(part) is int or type(part) is float:
        return part, type(part)
    part = part.detach() if part.requires_grad else part
    copy = part.clone() if part.dtype is torch.uint64 else widen(part, copy=True)
    return copy, (copy.device, copy.dtype)


def wait_for_pair(pair: tuple[Any, Any]) -> None:
    """Wait for the devices that hold this pair."""
    for part in pair:
        if isinstance(part, Tensor):
            wait_for(part.device)


class Copies(Deferred):
    """Scalar `(value, weight)` pairs of one lane, as two columns."""

    def __init__(
        self, pairs: Sequence[tuple[Any, Any]], summed: bool, reduce: Callable[[Batch], State]
    ) -> None:
        values, weights = (_column(column) for column in zip(*pairs, strict=True))
        self.batch = Batch(values, weights, summed=summed)
        self._reduce = reduce

    def tensors(self) -> Sequence[Tensor]:
        return [part for part in self.batch.parts() if isinstance(part, Tensor)]

    def settle(self, arrays: Sequence[Array]) -> State:
        copied = iter(arrays)
        values, weights = (
            next(copied) if isinstance(part, Tensor) else part for part in self.batch.parts()[:2]
        )
        return self._reduce(Batch(values, weights, summed=self.batch.summed))


def _column(items: Sequence[Any]) -> Any:
    if isinstance(items[0], Tensor):
        return torch.stack(list(items))
    column = np.array(items)
    return column if column.dtype.kind in "if" else column.astype(np.float64)
