"""Observations that wait as they came, to be reduced on the host many calls at a time.

Sums by key wait because a device cannot make room for keys that the host has not seen. On the host,
they and histograms with bins wait because their states are large, and a call should cost what its
own samples do.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from truetally.recording.deferred import Deferred
from truetally.recording.groups import Metric
from truetally.reduce import arrays
from truetally.reduce.cells import Array as HostArray
from truetally.reduce.operands import is_tensor, is_weighted, shape_of
from truetally.states import State
from truetally.states.elementwise import Array, library
from truetally.states.invalid import across_windows, spoiled_by
from truetally.states.reductions import LATEST, Batch

if TYPE_CHECKING:
    from torch import Tensor

# So many bytes are reduced without waiting for a flush: the host's, and a device's.
REDUCE_AT = 2 << 20
SEND_AT = 16 << 20

# The flat values, mask and keys of each batch in turn.
Columns = list["Array | None"]


def can_wait(batches: Sequence[Batch]) -> bool:
    """Tell whether a pile can hold these batches."""
    return not any(b.by is not None or is_weighted(b) or b.reductions & LATEST for b in batches)


@dataclass(frozen=True)
class Pile(Deferred):
    """Copies of the batches of one metric's calls, and the state of those before them."""

    metric: Metric
    phase: str
    batches: tuple[Batch, ...]  # without their data
    layout: tuple[object, ...]
    chunks: tuple[tuple[int, Columns], ...]  # each with its size in bytes, the largest first
    reduced: State | None = None

    @classmethod
    def of(cls, metric: Metric, phase: str, batches: Sequence[Batch]) -> "Pile":
        """Copy checked batches, or raise for the misuse that the host can see in them."""
        columns = [column for batch in batches for column in _copies(batch)]
        bare = tuple(Batch(b.reductions, None, bins=b.bins, refusal=b.refusal) for b in batches)
        layout = (
            *((batch.reductions, batch.bins) for batch in batches),
            *(None if c is None else (getattr(c, "device", ""), c.dtype) for c in columns),
        )
        size = sum(column.nbytes for column in columns if column is not None)
        return cls(metric, phase, bare, layout, ((size, columns),))._bounded()

    @property
    def size(self) -> int:
        """How many bytes wait."""
        return sum(size for size, _ in self.chunks)

    def lane(self) -> Hashable:
        return self.metric, self.layout

    def tensors(self) -> list["Tensor"]:
        columns = (column for _, chunk in self.chunks for column in chunk)
        return [c for c in columns if c is not None and not isinstance(c, np.ndarray)]

    def then(self, later: "Pile") -> "Pile":
        chunks = list(self.chunks)
        for size, columns in later.chunks:
            # Joining only chunks of like size keeps them few, and copies each sample seldom.
            while chunks and chunks[-1][0] <= 2 * size:
                more, earlier = chunks.pop()
                size, columns = size + more, _joined([earlier, columns])
            chunks.append((size, columns))
        reduced = _merged(self.reduced, later.reduced)
        return replace(self, chunks=tuple(chunks), reduced=reduced)._bounded()

    def settle(self, copies: Sequence[HostArray]) -> State:
        if self.reduced is not None and not self.chunks:
            return self.reduced
        rest = iter(copies)
        columns = _joined(
            [[next(rest) if is_tensor(c) else c for c in chunk] for _, chunk in self.chunks]
        )
        try:
            state = self.metric.state(self.phase, map(arrays.reduce, self._filled(columns)))
        except Exception as error:  # misuse that only a device knew of, or a kind's own error
            state = spoiled_by(error)
        return state if self.reduced is None else across_windows(self.reduced, state)

    def _filled(self, columns: Columns) -> Iterator[Batch]:
        for index, batch in enumerate(self.batches):
            values, mask, keys = columns[3 * index : 3 * index + 3]
            yield replace(batch, values=values, mask=mask, keys=keys)

    def _bounded(self) -> "Pile":
        if self.size < REDUCE_AT or self.tensors():
            return self
        return replace(self, chunks=(), reduced=self.settle(()))


def _copies(batch: Batch) -> Columns:
    parts = batch.values, batch.mask, batch.keys
    if not any(map(is_tensor, parts)):
        values, *keys = arrays.kept(batch, batch.values, *(k for k in parts[2:] if k is not None))
        arrays.check_bins(batch, values)
        narrow = np.min_scalar_type(batch.bins) if batch.bins else values.dtype
        return [values.astype(narrow), None, keys[0].copy() if keys else None]
    from truetally.reduce.transfer import follow, widen

    shape = np.broadcast_shapes(*map(shape_of, parts))
    columns: Columns = []
    for part in parts:
        if is_tensor(part):
            follow(part.device)
            columns.append(widen(part.expand(shape).reshape(-1), copy=True))
        else:
            columns.append(None if part is None else np.broadcast_to(part, shape).flatten())
    return columns


def _joined(chunks: Sequence[Columns]) -> Columns:
    return [
        parts[0] if parts[0] is None or len(parts) == 1 else library(parts[0]).concatenate(parts)
        for parts in zip(*chunks, strict=True)
    ]


def _merged(earlier: State | None, later: State | None) -> State | None:
    return across_windows(earlier, later) if earlier and later else earlier or later
