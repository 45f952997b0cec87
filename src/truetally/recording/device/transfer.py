"""Moves numbers between the host and a device."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truetally.recording.operands import Batch

Array = NDArray[Any]


def widest_float(device: torch.device) -> torch.dtype:
    """Return float64, except on Apple's GPUs, which lack it."""
    return torch.float32 if device.type == "mps" else torch.float64


def widen(tensor: Tensor, *, copy: bool = False) -> Tensor:
    """Convert to int64 if that holds every value of the dtype, or else to the widest float."""
    floating = tensor.is_floating_point() or tensor.dtype is torch.uint64
    wide = torch.float32 if tensor.is_mps else torch.float64
    return tensor.to(wide if floating else torch.int64, copy=copy)


def upload(part: Any, device: torch.device) -> Tensor:
    """Put a number, an array or another device's tensor on `device`, without waiting."""
    if isinstance(part, Tensor):
        return part.to(device, non_blocking=True)
    array = np.array(part)
    exact = array.dtype.kind in "biu" and array.dtype != np.uint64
    dtype = torch.int64 if exact else widest_float(device)
    if not array.ndim:
        return torch.full((), int(part) if exact else float(part), dtype=dtype, device=device)
    staged = torch.from_numpy(array.astype(np.int64 if exact else np.float64)).to(dtype)
    # Only a copy from pinned memory is sure to leave the host free.
    return (staged.pin_memory() if device.type == "cuda" else staged).to(device, non_blocking=True)


def stack(parts: Sequence[Any], device: torch.device) -> Tensor:
    """Stack numbers, arrays and tensors on `device`."""
    return torch.stack([widen(upload(part, device)) for part in parts])


def on_one_device(batch: Batch, *parts: Any) -> list[Tensor]:
    """Return these parts of the batch as flat tensors of one length."""
    device = next(part.device for part in batch.parts() if isinstance(part, Tensor))
    shape = np.broadcast_shapes(*(getattr(part, "shape", ()) for part in batch.parts()))
    return [upload(part, device).expand(shape).reshape(-1) for part in parts]


def wait_for(device: torch.device) -> None:
    """Wait for all of a GPU's streams: a flush need not be on the one that recorded."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def read_back(tensors: Sequence[Tensor]) -> list[Array | Exception]:
    """Copy tensors to the host, in one transfer for each device and dtype.

    A transfer that fails gives its error in place of each of its arrays.
    """
    transfers: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        transfers[tensor.device, tensor.dtype].append(index)
    arrays: dict[int, Array | Exception] = {}
    for (device, _), indices in transfers.items():
        try:
            wait_for(device)
            flat = torch.cat([tensors[index].reshape(-1) for index in indices]).cpu().numpy()
        except RuntimeError as error:
            arrays.update(dict.fromkeys(indices, error))
            continue
        start = 0
        for index in indices:
            stop = start + tensors[index].numel()
            arrays[index] = flat[start:stop].reshape(tuple(tensors[index].shape))
            start = stop
    return [arrays[index] for index in range(len(tensors))]


def send_for(flags: Sequence[Tensor]) -> Callable[[], list[bool]]:
    """Start copying boolean scalars to the host, and return what fetches them.

    On CUDA the copy is queued behind the work so far, so a later fetch waits for nothing new.
    """
    if not flags or flags[0].is_meta:
        return lambda: [False] * len(flags)
    stacked = torch.stack([flag.to(flags[0].device, non_blocking=True) for flag in flags])
    if not stacked.is_cuda:
        return lambda: stacked.cpu().tolist()
    copy = stacked.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(stacked.device).record_event()

    def fetch() -> list[bool]:
        if not arrived.query():
            arrived.synchronize()
        return copy.tolist()

    return fetch
