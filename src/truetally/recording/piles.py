"""Observations that wait as they came, to be reduced on the host many calls at a time.

Values with keys wait because a device cannot make room for keys that the host has not seen. On the
host, they and histograms with bins wait because their states are large, and a call should cost what
its own samples do.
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
# So many calls' copies are joined in one launch. More would make a flush's transfer dearer.
JOIN_AT = 16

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
    batches: Sequence[Batch]  # without their data
    layout: tuple[object, ...]
    chunks: tuple[Columns, ...]
    size: int  # of the chunks, in bytes
    reduced: State | None = None

    @classmethod
    def of(cls, metric: Metric, phase: str, batches: Sequence[Batch]) -> "Pile":
        """Copy checked batches, or raise for the misuse that the host can see in them."""
        columns = [column for batch in batches for column in _copies(batch)]
        bare = [
            Batch(b.reductions, None, bins=b.bins, refusal=b.refusal, top=b.top) for b in batches
        ]
        layout = (
            *((batch.reductions, batch.bins) for batch in batches),
            *(None if c is None else (getattr(c, "device", ""), c.dtype) for c in columns),
        )
        size = sum(column.nbytes for column in columns if column is not None)
        return cls(metric, phase, bare, layout, (columns,), size)._bounded()

    def lane(self) -> Hashable:
        return self.metric, self.layout

    def tensors(self) -> list["Tensor"]:
        columns = (column for chunk in self.chunks for column in chunk)
        return [c for c in columns if c is not None and not isinstance(c, np.ndarray)]

    def then(self, later: "Pile") -> "Pile":
        chunks, size = self.chunks + later.chunks, self.size + later.size
        chunks = chunks if len(chunks) < JOIN_AT else (_joined(chunks),)
        reduced = _merged(self.reduced, later.reduced)
        pile = Pile(self.metric, self.phase, self.batches, self.layout, chunks, size, reduced)
        return pile._bounded()

    def settle(self, copies: Sequence[HostArray]) -> State:
        if self.reduced is not None and not self.chunks:
            return self.reduced
        rest = iter(copies)
        columns = _joined(
            [[next(rest) if is_tensor(c) else c for c in chunk] for chunk in self.chunks]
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
        return replace(self, chunks=(), size=0, reduced=self.settle(()))


def _copies(batch: Batch) -> Columns:
    parts = batch.values, batch.mask, batch.keys
    if not any(map(is_tensor, parts)):
        values, *keys = arrays.kept(batch, batch.values, *(k for k in parts[2:] if k is not None))
        arrays.check_bins(batch, values)
        narrow = np.min_scalar_type(batch.bins) if batch.bins else values.dtype
        return [values.astype(narrow), None, keys[0].copy() if keys else None]
    from truetally.reduce.transfer import follow, widen

    shapes = set(map(shape_of, parts)) - {()}
    shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
    columns: Columns = []
    for part in parts:
        if is_tensor(part):
            follow(part.device)
            whole = part if part.shape == shape else part.expand(shape)
            columns.append(widen(whole.reshape(-1), copy=True))
        else:
            columns.append(None if part is None else np.full(shape, part).reshape(-1))
    return columns


def _joined(chunks: Sequence[Columns]) -> Columns:
    return [
        parts[0] if parts[0] is None or len(parts) == 1 else library(parts[0]).concatenate(parts)
        for parts in zip(*chunks, strict=True)
    ]


def _merged(earlier: State | None, later: State | None) -> State | None:
    return across_windows(earlier, later) if earlier and later else earlier or later
