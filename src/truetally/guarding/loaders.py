"""A batch as a DataLoader gives it."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import IterableDataset

from truetally import internals
from truetally.guarding.tensors import hashes_of, tensors_in


class Source(NamedTuple):
    """Where a batch came from. It holds nothing that would keep a loader's workers alive."""

    dataset: int  # its id
    name: str  # of the dataset's class
    sampler: Any  # of single indices; None for a stream
    batch_size: int | None
    workers: int
    position: int  # of the batch in its epoch, from 0
    length: int | None  # of the epoch, in batches


class Batch(NamedTuple):
    source: Source
    data: Any

    def hashes(self) -> list[Tensor]:
        """Hash a sample of each of the first few tensors."""
        return hashes_of(tensors_in(self.data))


def source_of(iterator: Any, previous: Source | None) -> Source | None:
    """Describe the batch that a DataLoader's iterator has just given."""
    if (fields := internals.loading(iterator)) is None:
        return None
    dataset, batches, workers, given = fields
    if previous and (previous.dataset, previous.position) == (id(dataset), given - 2):
        return previous._replace(position=given - 1)
    is_stream = isinstance(dataset, IterableDataset)
    sampler = None if is_stream else getattr(batches, "sampler", batches)
    # The length of a sampler of the user's own may draw random numbers, or take a whole pass.
    is_torchs = all(type(x).__module__.startswith("torch.") for x in (batches, sampler))
    length = len(batches) if is_torchs else None
    size = getattr(batches, "batch_size", None)
    return Source(id(dataset), type(dataset).__name__, sampler, size, workers, given - 1, length)
