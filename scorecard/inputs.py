"""What every library is handed, so that none prepares its own data or keeps its own time."""

import gc
import time
import weakref
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Rank:
    """One process of a trial. `folder` is common to all ranks, and outlives a restart."""

    index: int
    world_size: int
    restarted: bool
    folder: Path

    def shard(self, examples):
        """Return this rank's indices, with no padding to make the ranks even."""
        return list(range(self.index, len(examples), self.world_size))

    def save(self, state_dict):
        if self.index == 0:
            torch.save(state_dict, self.folder / "checkpoint.pt")

    def restore(self, fresh):
        """After a restart, load what was saved into `fresh`. Return `fresh`."""
        if self.restarted:
            fresh.load_state_dict(torch.load(self.folder / "checkpoint.pt"))
        return fresh

    def data_parallel_group(self, copies):
        """Return the ranks whose data differs, where each `copies` neighbours hold the same."""
        groups = [list(range(first, self.world_size, copies)) for first in range(copies)]
        return dist.new_subgroups_by_enumeration(groups)[0]


@dataclass(frozen=True)
class Batch:
    """A batch's mean loss, and the number of labels that it is the mean of."""

    mean: float
    labels: int = 1
    dtype: torch.dtype = torch.float32

    @property
    def loss(self):
        return torch.tensor(self.mean, dtype=self.dtype)

    @classmethod
    def of(cls, sequences, size):
        """Group sequences of token losses into batches of `size`."""
        groups = (sequences[start : start + size] for start in range(0, len(sequences), size))
        losses = ([loss for sequence in group for loss in sequence] for group in groups)
        return [cls(sum(tokens) / len(tokens), len(tokens)) for tokens in losses]


def fed(metric, batches):
    """Return a metric object after giving it each batch's loss, weighted by its labels."""
    for batch in batches:
        metric.update(batch.loss, weight=batch.labels)
    return metric


class Clock:
    """Replaces this process's clocks with one that moves only when told, so rates are exact."""

    def __init__(self):
        self.now = 1000.0
        time.time = time.perf_counter = self

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds


class Graph:
    """Tells whether anything still holds the autograd graph of a loss."""

    class _Marker:
        pass

    def mark(self, loss):
        marker = loss.grad_fn.metadata["marker"] = self._Marker()
        self._marker = weakref.ref(marker)
        return loss

    def loss(self):
        return self.mark(torch.ones(3, requires_grad=True).mean())

    def is_freed(self):
        gc.collect()
        return self._marker() is None
