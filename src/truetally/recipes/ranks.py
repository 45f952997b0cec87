"""One rank's place in a job: its device, its threads and its process group."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from truetally.kernels import thread_count

Item = TypeVar("Item")

# The recipes' matrices are small: beyond this, threads spend their time waiting for each other.
MOST_THREADS = 4


@dataclass(frozen=True)
class Rank:
    """Who this process is among `world_size` ranks, and where it computes."""

    index: int
    world_size: int
    device: torch.device

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def gather(self, item: Item) -> list[Item]:
        """Every rank's `item`, in rank order. All ranks must call it."""
        if self.world_size == 1:
            return [item]
        items: list[Any] = [None] * self.world_size
        dist.all_gather_object(items, item)
        return items

    def gather_on_first(self, item: Item) -> list[Item]:
        """As `gather`, for large items: the other ranks get an empty list."""
        if self.world_size == 1:
            return [item]
        items: list[Any] = [None] * self.world_size if self.is_first else []
        dist.gather_object(item, items or None, dst=0)
        return items

    def from_first(self, item: Item) -> Item:
        """The first rank's `item`. All ranks must call it."""
        items = [item]
        if self.world_size > 1:
            dist.broadcast_object_list(items, src=0)
        return items[0]


def count_gpus(cpu: bool) -> int:
    """How many GPUs a job may use on this machine."""
    return torch.cuda.device_count() if not cpu and torch.cuda.is_available() else 0


@contextmanager
def join(
    index: int,
    world_size: int,
    *,
    local_index: int,
    local_size: int,
    rendezvous: str | None,
    cpu: bool,
) -> Iterator[Rank]:
    """Take a device and a share of the cores, and meet the other ranks at `rendezvous`."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(thread_count() // local_size or 1, MOST_THREADS))
    gpus = count_gpus(cpu)
    device = torch.device("cuda", local_index % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    if rendezvous is not None:
        use_nccl = gpus >= local_size and dist.is_nccl_available()  # NCCL cannot share a GPU
        dist.init_process_group(
            "nccl" if use_nccl else "gloo",
            init_method=rendezvous,
            rank=index,
            world_size=world_size,
            device_id=device if use_nccl else None,
        )
    yield Rank(index, world_size, device)
    # Not after a failure: shutting a group down can wait for peers that are stuck in a collective.
    if rendezvous is not None:
        dist.destroy_process_group()
