"""Finds the first tensor that held a NaN or inf, without waiting for the device."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truetally.errors import warn
from truetally.numerics import pieces, records
from truetally.numerics.targets import BACKWARD
from truetally.recording.deferred import Deferred
from truetally.reduce.transfer import upload
from truetally.states import FirstNonFinite

# The step, the order within it, and the index of the layer and tensor.
Stamp = tuple[int, int, int]

_FOLD_AT = 256
_NONE = FirstNonFinite()


def witness(x: Tensor, record: Tensor | None) -> Tensor:
    """Return a pair that is not zero, or not finite, if `x` holds a NaN or inf."""
    if record is not None:
        return record[records.NANS : records.INFS + 1]
    # Zero times an extreme is NaN if that is not finite, and needs no copy of the tensor.
    pairs = [torch.stack(pair).double() * 0 for pair in pieces.extremes(x)]
    return sum(pairs[1:], pairs[0]) if pairs else x.new_zeros(2, dtype=torch.float64)


class Sentinel:
    """Orders a rank's tensors, and warns of the first bad one, once forward and once backward."""

    def __init__(self) -> None:
        self.first: FirstNonFinite | None = None
        self._places: dict[tuple[str, str], int] = {}
        self._order = 0
        self._warned: set[bool] = set()

    def step(self) -> None:
        """Begin a step."""
        self._order = 0

    def note(
        self, layer: str, tensor: str, step: int, pair: Tensor
    ) -> FirstNonFinite | Deferred | None:
        """Return what to add to the Tally for a tensor's `witness`, if anything."""
        self._order += 1
        stamp = step, self._order, self._places.setdefault((layer, tensor), len(self._places))
        if not pair.is_cpu:
            return _Suspects(self._found, None, ((stamp, pair),))
        return self._found(stamp) if any(pair.tolist()) else None

    def _found(self, stamp: Stamp) -> FirstNonFinite:
        step, order, place = stamp
        layer, tensor = list(self._places)[place]
        found = FirstNonFinite(layer, tensor, step, order)
        earlier, self.first = self.first, (self.first or found).then(found)
        backward = tensor in BACKWARD
        # A NaN in the forward pass explains those in the backward pass after it.
        if backward not in self._warned and not (backward and earlier):
            self._warned.add(backward)
            warn(f"the first NaN or inf was in the {tensor} of layer {layer!r}, at step {step}")
        return found


class _Suspects(Deferred):
    """Witnesses in order. The earlier ones are folded to one row: whether bad, and the stamp."""

    kind = FirstNonFinite.kind

    def __init__(
        self,
        found: Callable[[Stamp], FirstNonFinite],
        folded: Tensor | None,
        later: tuple[tuple[Stamp, Tensor], ...],
    ) -> None:
        self._found = found
        self._folded = folded
        self._later = later

    def tensors(self) -> Sequence[Tensor]:
        return [pair for _, pair in self._later] + ([] if self._folded is None else [self._folded])

    def merge_key(self) -> Hashable:
        return self._found, self._later[0][1].device if self._later else self.tensors()[0].device

    def then(self, later: "_Suspects") -> "_Suspects":
        if later._folded is None and len(self._later) + len(later._later) < _FOLD_AT:
            return _Suspects(self._found, self._folded, self._later + later._later)
        rows = torch.cat(self._rows() + later._rows())
        return _Suspects(self._found, rows.index_select(0, rows[:, 0].argmax()[None]), ())

    def settle(self, arrays: Sequence[NDArray[Any]]) -> FirstNonFinite:
        if self._folded is not None and arrays[-1][0, 0]:
            return self._found(tuple(arrays[-1][0, 1:].tolist()))
        stamps = (
            stamp for (stamp, _), pair in zip(self._later, arrays, strict=False) if pair.any()
        )
        return next(map(self._found, stamps), _NONE)

    def _rows(self) -> list[Tensor]:
        rows = [] if self._folded is None else [self._folded]
        if self._later:
            stamps, pairs = zip(*self._later, strict=True)
            bad = (torch.stack(pairs) != 0).any(1, keepdim=True)
            rows.append(torch.cat([bad.long(), upload(np.array(stamps), bad.device)], 1))
        return rows
