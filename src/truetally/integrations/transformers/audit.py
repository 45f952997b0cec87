"""Holds each batch's values to the figure that the trainer itself made of them, then records them.

The trainer's mean is over all ranks, so on each batch their Σ (value − mean) must come to 0. Each
rank sums its part, and one exchange settles all batches since the last. Nothing waits for a device
or another rank before then, and nothing is recorded that has not passed.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from accelerate.utils import gather_object
from torch import Tensor

from truetally.integrations._hosted import HostedTally
from truetally.integrations.transformers import scalars
from truetally.integrations.transformers.batches import Padding

Statistic = Literal["mean", "loss", "distribution", "min", "max", "std"]

_TOLERANCE = 1e-4  # of the sum of magnitudes
_FLOOR = 1e-6  # for each value, since one that should be 0 is all rounding
_ON_DEVICE = 2048  # figures that may wait there
_UNREDUCED = 1 << 20  # values that may wait to be summed by row
_OF_ROWS: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "max": max,
    "std": lambda values: (
        math.dist(values, [statistics.fmean(values)] * len(values)) / math.sqrt(len(values) - 1)
    ),
}


class Figure(NamedTuple):
    """The values behind one of the trainer's figures: one or a row of them for each sample.

    Only a `gathered` figure, which holds all ranks' samples in order, may be other than a mean.
    A `std` is only checked, as the distribution of the same values carries it.
    """

    values: Tensor
    mask: Tensor | None = None
    statistic: Statistic = "mean"
    gathered: bool = False
    of_ranks: bool = False  # the trainer's figure is the plain mean of the ranks' means


class _Entry(NamedTuple):
    key: str
    statistic: Statistic
    gathered: bool
    of_ranks: bool
    padding: Padding | None
    mean: float | None  # the trainer's figure, unless it is a total or leaves this rank out
    tolerance: float
    parts: tuple[Tensor | None, ...]  # each row's total and count, and the trainer's total


class Audit:
    """`rejected` holds the keys that have failed once, on any rank. They stay the trainer's."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.rejected: set[str] = set()
        self._recorded: set[str] = set()
        self._rank, self._world_size = rank, world_size
        self.drop()

    def drop(self) -> None:
        """Forget what has not been settled."""
        self._waiting: list[tuple[str, Figure, Tensor | float | None, Padding | None]] = []
        self._waiting_values = 0
        self._entries: list[_Entry] = []
        self._failed: set[str] = set()
        self._gaps: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])  # found, allowed
        self._held: dict[tuple[str, Statistic], list[float]] = defaultdict(list)

    def fail(self, key: str) -> None:
        """Note that a batch's values for this key were not to be had."""
        self._failed.add(key)

    def add(
        self, key: str, figure: Figure, stock: Tensor | float | None, padding: Padding | None
    ) -> None:
        """Take one batch. `stock` is the trainer's figure, or as a tensor this rank's total."""
        values, mask = figure.values, figure.mask
        if not (
            values.ndim == 1 if mask is None else values.ndim < 3 and mask.shape == values.shape
        ):
            raise ValueError(f"{key} has no value for each sample")
        # Reducing many figures in a row costs far less than one at a time amid a step.
        figure = figure._replace(values=values.detach()) if values.requires_grad else figure
        self._waiting.append((key, figure, stock, padding))
        self._waiting_values += values.numel()
        if self._waiting_values >= _UNREDUCED or len(self._waiting) >= _ON_DEVICE:
            self._reduce_rows()
            if len(self._entries) >= _ON_DEVICE:
                self._read_entries()

    def settle(self, tally: HostedTally) -> None:
        """Record what has passed on all ranks. Every rank must call this."""
        self._read_entries()
        ranks = gather_object([(self._failed, dict(self._gaps))])
        self.rejected.update(*(failed for failed, _ in ranks))
        for key in {key for _, gaps in ranks for key in gaps}:
            found, allowed = map(sum, zip(*(g[key] for _, g in ranks if key in g), strict=True))
            if not abs(found) <= allowed:
                self.rejected.add(key)
        held = self._held
        for key in self.rejected & {*self._failed, *(key for key, _ in held)}:
            if key in self._recorded or tally.has_flushed(key):
                tally.void(key, "TRL's figure of some batches could not be shown exact")
        self.drop()
        for (key, statistic), numbers in held.items():
            if key in self.rejected or statistic == "std":
                continue
            self._recorded.add(key)
            record = getattr(tally, statistic)
            if statistic not in ("mean", "loss"):
                record(key, numbers)
                continue
            for total, weight in zip(numbers[::2], numbers[1::2], strict=True):
                record(key, total=total, weight=int(weight))

    def _reduce_rows(self) -> None:
        waiting, self._waiting, self._waiting_values = self._waiting, [], 0
        masks: dict[int, tuple[Tensor, Tensor]] = {}  # a batch's figures share one
        for key, (totals, counts, statistic, gathered, of_ranks), stock, padding in waiting:
            narrow = totals.is_floating_point() and totals.dtype.itemsize < 4
            tolerance = 4 * torch.finfo(totals.dtype).eps if narrow else _TOLERANCE
            if totals.ndim == 2 and counts is not None:
                if id(counts) not in masks:
                    mask = counts.to(totals.device)
                    masks[id(counts)] = mask.logical_not(), mask.sum(1)
                hidden, counts = masks[id(counts)]
                totals = totals.masked_fill(hidden, 0).sum(1, dtype=torch.float32)
            total = stock.detach().reshape(1) if isinstance(stock, Tensor) else None
            mean = None if stock is None or total is not None else float(stock)
            described = key, statistic, gathered, of_ranks, padding, mean, tolerance
            self._entries.append(_Entry(*described, (totals, counts, total)))

    def _read_entries(self) -> None:
        self._reduce_rows()
        entries, self._entries = self._entries, []
        parts = [part for entry in entries for part in entry.parts if part is not None]
        numbers, start = scalars.read(parts), 0
        for entry in entries:
            lists = []
            for part in entry.parts:
                stop = start if part is None else start + part.shape[0]
                lists.append(numbers[start:stop])
                start = stop
            totals, counts, total = lists
            counts = counts or [1] * len(totals)
            totals = [t if count else 0.0 for t, count in zip(totals, counts, strict=True)]
            self._check(entry, totals, counts, total)
            self._hold(entry, totals, counts)

    def _check(
        self, entry: _Entry, totals: list[float], counts: list[float], total: list[float]
    ) -> None:
        count, magnitude = sum(counts), sum(map(abs, totals))
        stock = total[0] if total else entry.mean
        # A NaN on any rank spoils the trainer's figure, which then shows nothing.
        if stock is None or not math.isfinite(stock) or not count:
            return
        if entry.statistic not in _OF_ROWS:
            gap = sum(totals) - (stock if total else stock * count)
        else:
            values = [t for t, counted in zip(totals, counts, strict=True) if counted]
            if entry.statistic == "std" and len(values) < 2:
                return
            gap = (_OF_ROWS[entry.statistic](values) - stock) * count
        share = 1 / count if entry.of_ranks else 1
        # Where a rank has all that the figure was made of, its gaps must not cancel.
        self._gaps[entry.key][0] += share * (abs(gap) if total or entry.gathered else gap)
        self._gaps[entry.key][1] += share * (entry.tolerance * magnitude + _FLOOR * count)

    def _hold(self, entry: _Entry, totals: list[float], counts: list[float]) -> None:
        if entry.gathered:
            size = len(totals) // self._world_size
            own = slice(self._rank * size, (self._rank + 1) * size)
            totals, counts = totals[own], counts[own]
        if entry.padding is not None:
            keep = entry.padding.keeps(len(totals))
            counts = [count * kept for count, kept in zip(counts, keep, strict=True)]
        values = [total for total, count in zip(totals, counts, strict=True) if count]
        if entry.statistic in ("mean", "loss"):
            self._held[entry.key, entry.statistic] += sum(values), sum(counts)
        elif values:
            self._held[entry.key, entry.statistic] += values
