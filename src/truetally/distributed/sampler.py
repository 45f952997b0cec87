"""Splits a data set among ranks without padding it."""

import random
from collections.abc import Iterator, Sized

from truetally.distributed.exchange import joined_distributed


class ExactSampler:
    """Yields every index on exactly one rank, so ranks may differ in length by one.

    `DistributedSampler` repeats samples to even the ranks out, and evaluation then counts them
    twice. `rank` and `world_size` come from `torch.distributed` unless given. With `shuffle`, the
    order depends on `seed` and `set_epoch` alone.

    >>> [list(ExactSampler("abcde", rank=rank, world_size=2)) for rank in (0, 1)]
    [[0, 2, 4], [1, 3]]
    """

    def __init__(
        self,
        dataset: Sized,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
    ) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(f"ExactSampler needs a data set with a length, not {type(dataset)}")
        dist = joined_distributed()
        if world_size is None:
            world_size = dist.get_world_size() if dist else 1
        if rank is None and not dist and world_size > 1:
            raise ValueError("pass rank= too: torch.distributed is not initialised")
        if rank is None:
            rank = dist.get_rank() if dist else 0
        if not 0 <= rank < world_size:
            raise ValueError(f"rank {rank} is not among the {world_size} ranks of the world")
        self.dataset = dataset
        self.rank = rank
        self.world_size = world_size
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass, when shuffling."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        if not self.shuffle:
            return iter(range(self.rank, len(self.dataset), self.world_size))
        order = list(range(len(self.dataset)))
        random.Random(f"{self.seed}/{self.epoch}").shuffle(order)
        return iter(order[self.rank :: self.world_size])

    def __len__(self) -> int:
        return len(range(self.rank, len(self.dataset), self.world_size))
