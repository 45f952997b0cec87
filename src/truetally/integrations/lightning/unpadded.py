"""Takes back the sample that `DistributedSampler` repeats, and keeps the number of batches.

Ranks with unequal numbers of batches would hang in any collective that a step makes. The sampler
gives a rank at most one repeat, its last index. That is dropped from its batch; if it is alone
there, the batch runs and is not recorded.
"""

import copy
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler


class _WithoutLastIndex:
    def __init__(self, batches: BatchSampler) -> None:
        self.sampler, self.batch_size = batches.sampler, batches.batch_size
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        last = len(self) - 1
        for index, batch in enumerate(self._batches):
            yield batch[:-1] if index == last else batch


def without_repeat(loader: Any) -> Any:
    """Return the loader, or a copy whose last batch lacks the repeated sample."""
    if not _ends_in_repeat(loader) or _last_batch_size(loader) in (0, 1):
        return loader
    unpadded = copy.copy(loader)
    # A DataLoader refuses the assignment, and a subclass may not be rebuilt from its attributes.
    vars(unpadded).update(batch_sampler=_WithoutLastIndex(loader.batch_sampler), _iterator=None)
    return unpadded


def dummy_batch(loader: Any) -> int | None:
    """Return the index of a batch that holds nothing but the repeated sample, if there is one."""
    return len(loader) - 1 if _ends_in_repeat(loader) and _last_batch_size(loader) == 1 else None


def hides_repeats(loader: Any) -> bool:
    """Tell whether some rank has a repeat that a custom batch sampler may have put anywhere."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    return (
        isinstance(sampler, DistributedSampler)
        and not _batches_in_order(loader)
        and sampler.total_size > len(sampler.dataset)  # type: ignore[arg-type]
    )


def _batches_in_order(loader: Any) -> bool:
    batches = loader.batch_sampler
    return batches is None or type(batches).__iter__ is BatchSampler.__iter__


def _sampler(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler.sampler


def _ends_in_repeat(loader: Any) -> bool:
    if not isinstance(loader, DataLoader) or not _batches_in_order(loader):
        return False
    sampler = _sampler(loader)
    if not isinstance(sampler, DistributedSampler):
        return False
    last_position = sampler.rank + (len(sampler) - 1) * sampler.num_replicas
    return last_position >= len(sampler.dataset)  # type: ignore[arg-type]


def _last_batch_size(loader: Any) -> int:
    """Return the size of the batch that holds the last index: 0 if `drop_last` drops it."""
    batches = loader.batch_sampler
    if batches is None:
        return 1
    rest = len(batches.sampler) % batches.batch_size
    return int((0 if batches.drop_last else rest) if rest else batches.batch_size)
