"""Where an evaluation's batches hold samples that it has seen already.

`DistributedSampler` evens the ranks out with at most one *repeat* for each, as its last index.
A `CombinedLoader` in the mode `max_size_cycle` repeats all the batches of its shorter loaders.
"""

import copy
from collections.abc import Mapping, Sequence, Sized
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

_EXACT_SAMPLER = "use ExactSampler, with use_distributed_sampler=False"


class Inexact(Exception):
    """Repeats cannot be left out. The text says why."""


class Repeats(IntEnum):
    """Which samples of one loader's batch are repeats."""

    NONE = 0
    LAST = 1
    ALL = 2
    NO_BATCH = 3  # the loader has ended, and gives `None`


class Shard(NamedTuple):
    """One rank's part of one loader. A number that is not known is 0."""

    batches: int = 0
    batch_size: int = 0
    last_size: int = 0
    ends_in_repeat: bool = False
    left_out: int = 0  # by `drop_last`
    doubt: str = ""

    def repeats(self, batch_idx: int, mode: str) -> Repeats:
        """Tell which samples of a batch are repeats, under a mode of `CombinedLoader`."""
        if self.batches and batch_idx >= self.batches:
            return Repeats.ALL if mode == "max_size_cycle" else Repeats.NO_BATCH
        if self.ends_in_repeat and batch_idx == self.batches - 1:
            return Repeats.ALL if self.last_size == 1 else Repeats.LAST
        return Repeats.NONE

    def size(self, batch_idx: int) -> int:
        """Return the number of samples in a batch."""
        return self.batch_size if (batch_idx + 1) % self.batches else self.last_size


def shard_of(loader: Any) -> Shard:
    """Describe a loader, without drawing from it."""
    if not isinstance(loader, DataLoader):
        return Shard(len(loader) if isinstance(loader, Sequence) else 0)
    if isinstance(loader.dataset, IterableDataset):
        return Shard()
    batching, sampler = loader.batch_sampler, _sampler(loader)
    surplus, is_past_the_end = 0, False
    if isinstance(sampler, DistributedSampler) and isinstance(sampler.dataset, Sized):
        surplus = sampler.total_size - len(sampler.dataset)
        last_position = sampler.rank + (len(sampler) - 1) * sampler.num_replicas
        is_past_the_end = surplus > 0 and last_position >= len(sampler.dataset)
    try:
        batches = len(loader)
    except TypeError:
        return Shard()
    if batching is not None and type(batching).__iter__ is not BatchSampler.__iter__:
        return Shard(batches, doubt=_hidden_by("a custom batch sampler", surplus))
    if surplus > 0 and not (_is_plain(sampler) or _is_wrapper(sampler)):
        return Shard(batches, doubt=_hidden_by(type(sampler).__name__, surplus))
    if surplus > 0 and loader.num_workers and not getattr(loader, "in_order", True):
        return Shard(batches, doubt=_hidden_by("in_order=False", surplus))
    size = getattr(batching, "batch_size", 1)
    dropped = max(len(sampler) - batches * size, 0)
    left_out = dropped - is_past_the_end if dropped else 0
    if surplus < 0 and sampler.rank == 0:  # the sampler's own `drop_last`
        left_out -= surplus
    last_size = len(sampler) - dropped - (batches - 1) * size
    return Shard(batches, size, last_size, is_past_the_end and not dropped, left_out)


def load_without_last(loader: Any, shard: Shard) -> Any:
    """Load the last batch again without its last sample, so that its own `collate_fn` makes it."""
    sampler = _sampler(loader)
    indices = [*DistributedSampler.__iter__(sampler)][-shard.last_size : -1]
    if _is_wrapper(sampler):  # its own `__iter__` would draw a new order from the sampler inside
        indices = [sampler.dataset[position] for position in indices]
    again = copy.copy(loader)
    # A DataLoader refuses assignments, and a subclass may not be rebuilt from its attributes.
    vars(again).update(
        batch_sampler=[indices],
        num_workers=min(loader.num_workers, 1),
        persistent_workers=False,
        generator=None,
    )
    (batch,) = again
    return batch


def emptied(batch: Any, size: int) -> Any:
    """Return a batch of `size` samples as one of none."""
    if isinstance(batch, Tensor) and batch.shape[:1] == (size,):
        return batch[:0]
    if isinstance(batch, Mapping):
        return like(batch, [emptied(field, size) for field in batch.values()])
    if isinstance(batch, list | tuple):
        is_text = all(isinstance(field, str) for field in batch)
        return batch[:0] if is_text else like(batch, [emptied(field, size) for field in batch])
    raise Inexact("one loader's part of a combined batch cannot be emptied")


def like(fields: Any, values: list[Any]) -> Any:
    """Return a mapping or a sequence of the same type, with other values."""
    if isinstance(fields, Mapping):
        other: Any = copy.copy(fields)
        other.update(zip(fields, values, strict=True))
        return other
    return type(fields)(*values) if hasattr(fields, "_fields") else type(fields)(values)


def _sampler(loader: Any) -> Any:
    batching = loader.batch_sampler
    return loader.sampler if batching is None else getattr(batching, "sampler", None)


def _is_plain(sampler: Any) -> bool:
    return type(sampler).__iter__ is DistributedSampler.__iter__


def _is_wrapper(sampler: Any) -> bool:
    """Tell whether it deals out another sampler's indices, which it keeps as its `dataset`."""
    return bool(type(sampler).__iter__.__qualname__ == "DistributedSamplerWrapper.__iter__")


def _hidden_by(cause: str, surplus: int) -> str:
    return f"{cause} hides where they are; {_EXACT_SAMPLER}" if surplus > 0 else ""
