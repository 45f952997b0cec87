"""Observations that wait as they came, to be reduced on the host many calls at a time.

Values with keys wait because a device cannot make room for keys that the host has not seen, and
those with labels because it takes only sums by group. On the host, they and histograms with bins
wait because their states are large, and a call should cost what its own samples do.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from truetally.distributed.wire import Slot
from truetally.recording.deferred import unreadable
from truetally.recording.groups import Labels, Metric
from truetally.reduce import arrays, cells
from truetally.reduce.operands import aligned, is_tensor, is_weighted, shape_of
from truetally.report.report import join_all
from truetally.states import Invalid, State
from truetally.states.elementwise import cast, library
from truetally.states.invalid import across_windows, spoiled_by
from truetally.states.reductions import LATEST, SUMS, Batch

# So many bytes are reduced without waiting for a flush: the host's, and a device's.
REDUCE_AT = 2 << 20
SEND_AT = 16 << 20
# So many calls' copies are joined in one launch. More would make a flush's transfer dearer.
JOIN_AT = 16

# The flat values, mask, keys and group ids of each batch in turn: arrays, tensors or `None`.
Columns = list[Any]
_PARTS = 4


def must_wait(batches: Sequence[Batch]) -> bool:
    """Tell whether only `Samples` can take these batches."""
    return any(b.keys is not None or (b.by is not None and b.reductions != SUMS) for b in batches)


def can_wait(batches: Sequence[Batch], labels: Labels) -> bool:
    """Tell whether `Samples` can hold these batches. Their groups are the call's, not a kind's."""
    return not any(
        (b.by is not None and not labels) or is_weighted(b) or b.reductions & LATEST
        for b in batches
    )


@dataclass(frozen=True)
class Samples:
    """Copies of the batches of one metric's calls, and the states of those before them."""

    metric: Metric
    phase: str
    batches: Sequence[Batch]  # without their data
    layout: tuple[object, ...]
    labels: Labels
    chunks: tuple[Columns, ...]
    size: int  # of the chunks, in bytes
    reduced: Mapping[Slot, State]

    @classmethod
    def of(cls, metric: Metric, phase: str, batches: Sequence[Batch], labels: Labels) -> "Samples":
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
        return cls(metric, phase, bare, layout, labels, (columns,), size, {})._bounded()

    def merge_key(self) -> Hashable:
        """Return a key that is equal for those that `then` can merge."""
        return self.metric, self.layout

    def tensors(self) -> list[Any]:
        """Return what `states` needs the host's copies of."""
        return [column for chunk in self.chunks for column in chunk if is_tensor(column)]

    def then(self, later: "Samples") -> "Samples":
        """Merge with later calls, whose labels may be others."""
        labels, added = self.labels, later.chunks
        if later.labels != labels:
            rows = {label: row for row, label in enumerate(dict.fromkeys(labels + later.labels))}
            labels, table = tuple(rows), [rows[label] for label in later.labels]
            added = tuple(_renumbered(chunk, table) for chunk in added)
        chunks, size = self.chunks + added, self.size + later.size
        chunks = chunks if len(chunks) < JOIN_AT else (_joined(chunks),)
        reduced = _merged(self.reduced, later.reduced) if later.reduced else self.reduced
        kind = self.metric, self.phase, self.batches, self.layout
        return Samples(*kind, labels, chunks, size, reduced)._bounded()

    def states(self, copies: Sequence[Any]) -> list[tuple[Slot, State]]:
        """Return the state of the whole, and of each label."""
        if not self.chunks:
            return list(self.reduced.items())
        slots = [self.metric.slot(self.phase, label) for label in (None, *self.labels)]
        try:
            failure = unreadable(copies)
            found = [failure] * len(slots) if failure else list(self._reduce(iter(copies)))
        except Exception as error:  # misuse that only a device knew of, or a kind's own error
            found = [spoiled_by(error)] * len(slots)
        return list(_merged(self.reduced, dict(zip(slots, found, strict=True))).items())

    def _reduce(self, copies: Iterator[Any]) -> Iterator[State]:
        columns = _joined([[next(copies) if is_tensor(c) else c for c in k] for k in self.chunks])
        batches, groups = [], []
        for index, batch in enumerate(self.batches):
            values, mask, keys, by = columns[_PARTS * index : _PARTS * (index + 1)]
            batches.append(replace(batch, values=values, mask=mask, keys=keys))
            if self.labels:
                groups.append(_split(batches[-1], by, len(self.labels)))
        yield self.metric.state(self.phase, map(arrays.reduce, batches))
        if not all(groups):
            reason = "a group id is outside its call's labels; make room for it, or mask it"
            yield from [Invalid(reason)] * len(self.labels)
            return
        for group in zip(*groups, strict=True):
            yield self.metric.state(self.phase, map(arrays.reduce, group))

    def _bounded(self) -> "Samples":
        if self.size < REDUCE_AT or self.tensors():
            return self
        return replace(self, chunks=(), size=0, reduced=dict(self.states(())))


def _copies(batch: Batch) -> Columns:
    """Copy a batch. A device gives −1 for a group id that the host would refuse."""
    parts = batch.values, batch.mask, batch.keys, batch.by
    if not any(map(is_tensor, parts)):
        values, *others = arrays.kept(batch, batch.values, *(p for p in parts[2:] if p is not None))
        arrays.check_bins(batch, values)
        narrow = np.min_scalar_type(batch.bins) if batch.bins else values.dtype
        keys = None if batch.keys is None else others[0].copy()
        by = None if batch.by is None else others[-1].astype(np.int64)
        if by is not None and by.size and not 0 <= by.min() <= by.max() < batch.groups:
            raise cells.outside("a group id", batch.groups)
        return [values.astype(narrow), None, keys, by]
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
    if columns[-1] is not None:
        ids = cast(columns[-1], "int64")
        columns[-1] = library(ids).where(ids < batch.groups, ids.clip(-1), -1)
    return columns


def _renumbered(chunk: Columns, table: list[int]) -> Columns:
    """Give each group id its entry in the table. −1 stays as it is."""
    ids = chunk[_PARTS - 1 :: _PARTS]
    rows: Any = np.array([*table, -1])
    chunk = chunk.copy()
    chunk[_PARTS - 1 :: _PARTS] = [aligned([rows, by])[0][by] for by in ids]
    return chunk


def _split(batch: Batch, by: Any, groups: int) -> list[Batch]:
    """Return each group's part of a flat batch, or none at all if an id is of no group."""
    order = np.argsort(by, kind="stable")
    order = order if batch.mask is None else order[batch.mask[order] != 0]
    strays, *parts = np.split(order, np.searchsorted(by[order], np.arange(groups)))
    keys = batch.keys
    return [
        replace(batch, values=batch.values[p], mask=None, keys=keys if keys is None else keys[p])
        for p in ([] if strays.size else parts)
    ]


def _joined(chunks: Sequence[Columns]) -> Columns:
    return [
        parts[0] if parts[0] is None or len(parts) == 1 else library(parts[0]).concatenate(parts)
        for parts in zip(*chunks, strict=True)
    ]


def _merged(earlier: Mapping[Slot, State], later: Mapping[Slot, State]) -> dict[Slot, State]:
    states = dict(earlier)
    join_all(states, later, across_windows)
    return states
