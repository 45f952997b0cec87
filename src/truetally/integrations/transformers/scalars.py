"""A batch's few numbers, which wait on their device until many are read in one transfer."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

Number = Tensor | float


def kept(number: Number) -> Number:
    """Return a number that later work in place cannot change: the host's as a Python number."""
    if not isinstance(number, Tensor):
        return number
    if number.is_cpu:
        return number.item()
    return number.detach().to(torch.float32, copy=True).reshape(())


def count_true(flags: Tensor) -> Number:
    """Count the elements that are not 0, on the device that holds them."""
    if flags.is_cpu and not flags.is_floating_point():
        return int(np.count_nonzero(flags.numpy()))  # amid a step, a fraction of an operator's cost
    count = torch.count_nonzero(flags)
    return count.item() if count.is_cpu else count


def total_of(values: Tensor) -> Number:
    """Sum in float64 on the host. On a device float32 has to do, as not all have more."""
    if values.is_cpu:
        return values.sum(dtype=torch.float64).item()
    return values.sum(dtype=torch.float32)


def read(tensors: Iterable[Tensor]) -> list[float]:
    """Return the elements of all these, one after another."""
    flat = [tensor.reshape(-1) for tensor in tensors]
    if not flat:
        return []
    device = flat[0].device
    flat = [part if part.device == device else part.to(device) for part in flat]
    return torch.cat([torch.empty(0, device=device), *flat]).cpu().tolist()
