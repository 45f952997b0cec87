"""Which examples make a batch, and which batch a rank takes at each update.

The order is a pure function of the seed and the update's number, so ranks agree on it without
communicating and there is no position in the data to keep.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np


def batch_by_tokens(
    indices: Iterable[int], lengths: Sequence[int], max_tokens: int, max_examples: int | None = None
) -> list[list[int]]:
    """Group examples of like length so that a batch, padding included, fits in `max_tokens`.

    An example that is too long by itself gets a batch of its own.

    >>> batch_by_tokens(range(5), [3, 9, 2, 3, 4], max_tokens=8)
    [[2, 0], [3, 4], [1]]
    """
    batches: list[list[int]] = []
    for index in sorted(indices, key=lengths.__getitem__):
        rows = len(batches[-1]) if batches else 0
        if rows and rows != max_examples and (rows + 1) * lengths[index] <= max_tokens:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


@dataclass(frozen=True)
class Turn:
    """One rank's part in one update. A dummy turn only keeps the rank in step with the others."""

    examples: Sequence[int]
    epoch: int
    is_dummy: bool
    ends_epoch: bool


class Schedule:
    """Deals every batch to exactly one rank in each epoch, in a new order each time."""

    def __init__(self, batches: Sequence[Sequence[int]], world_size: int, seed: int) -> None:
        self._batches = batches
        self._world_size = world_size
        self._seed = seed
        self._orders: dict[int, list[int]] = {}
        self.updates_per_epoch = -(-len(batches) // world_size)

    def turn(self, update: int, rank: int) -> Turn:
        """What `rank` trains on in `update`. Updates and epochs count from 1."""
        epochs_done, position = divmod(update - 1, self.updates_per_epoch)
        order = self._order(epochs_done)
        slot = position * self._world_size + rank
        is_dummy = slot >= len(order)
        return Turn(
            examples=self._batches[0][:1] if is_dummy else self._batches[order[slot]],
            epoch=epochs_done + 1,
            is_dummy=is_dummy,
            ends_epoch=position + 1 == self.updates_per_epoch,
        )

    def _order(self, epoch: int) -> list[int]:
        if epoch not in self._orders:
            self._orders = {epoch: shuffled(len(self._batches), self._seed, epoch)}
        return self._orders[epoch]


def shuffled(count: int, *seeds: int) -> list[int]:
    """The numbers below `count`, in an order that depends on `seeds` alone."""
    return [int(index) for index in np.random.default_rng(seeds).permutation(count)]
