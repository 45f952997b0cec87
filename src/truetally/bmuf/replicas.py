"""Collectives over many tensors, a bucket at a time."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from truetally.distributed.host import host_channel


class Replicas:
    """The ranks of a process group, or this process alone if there is none."""

    def __init__(self, group: dist.ProcessGroup | None, bucket_bytes: int) -> None:
        self._group = group
        self._bucket_bytes = bucket_bytes

    def average_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Average each tensor of the optimizer's state over the ranks that have it.

        A replica whose every update so far was skipped has none, and a collective over each rank's
        own tensors would hang. Step counts are left alone: they say what each replica did.
        """
        if self._world_size() == 1:
            return
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        own = {
            (index, name): value
            for index, parameter in enumerate(parameters)
            for name, value in optimizer.state.get(parameter, {}).items()
            if name != "step" and isinstance(value, Tensor) and value.is_floating_point()
        }
        listing = json.dumps([[*key, list(value.shape)] for key, value in own.items()])
        holders = Counter(
            (index, name, tuple(shape))
            for data in host_channel(self._group, "bmuf").gather(listing.encode())
            for index, name, shape in json.loads(data)
        )
        entries = sorted(holders)
        tensors = [
            own[index, name] if (index, name) in own else parameters[index].new_zeros(shape)
            for index, name, shape in entries
        ]
        self.average(
            tensors, [holders[entry] for entry in entries], [parameters[e[0]] for e in entries]
        )

    def average(
        self,
        tensors: list[Tensor],
        holders: list[int] | None = None,
        like: list[Tensor] | None = None,
        precision: torch.dtype = torch.float32,
    ) -> None:
        """Replace each tensor by its mean over its `holders`, by default all ranks.

        Buckets follow the devices and dtypes of `like`, if the tensors' own may differ by rank.
        """
        if self._world_size() == 1:
            return
        like = like or tensors
        for bucket in self.buckets(like):
            wide = torch.promote_types(like[bucket[0]].dtype, precision)
            flat = torch.cat([tensors[i].reshape(-1).to(like[i].device, wide) for i in bucket])
            dist.all_reduce(flat, group=self._group)
            sums = flat.split([tensors[index].numel() for index in bucket])
            for index, total in zip(bucket, sums, strict=True):
                count = holders[index] if holders else self._world_size()
                tensors[index].copy_(total.div_(count).view(tensors[index].shape))

    def broadcast(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by the first rank's."""
        if self._world_size() == 1:
            return
        first = dist.get_process_group_ranks(self._group or dist.group.WORLD)[0]
        for bucket in self.buckets(tensors):
            flat = torch.cat([tensors[index].reshape(-1) for index in bucket])
            dist.broadcast(flat, first, group=self._group)
            parts = flat.split([tensors[index].numel() for index in bucket])
            for index, part in zip(bucket, parts, strict=True):
                tensors[index].copy_(part.view(tensors[index].shape))

    def buckets(self, tensors: list[Tensor]) -> Iterator[list[int]]:
        """Yield indices of tensors that share a device and a dtype, a bucketful at a time."""
        filling: dict[Any, tuple[list[int], int]] = {}
        for index, tensor in enumerate(tensors):
            members, size = filling.pop((tensor.device, tensor.dtype), ([], 0))
            members.append(index)
            if size + tensor.nbytes >= self._bucket_bytes:
                yield members
            else:
                filling[tensor.device, tensor.dtype] = members, size + tensor.nbytes
        yield from (members for members, _ in filling.values())

    def _world_size(self) -> int:
        return dist.get_world_size(self._group) if dist.is_initialized() else 1
