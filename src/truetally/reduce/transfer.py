"""Moves numbers between the host and a device."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truetally.errors import reraise_interruption
from truetally.reduce.cells import Array

Fetch = Callable[[], list[Array | RuntimeError]]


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
    dtype = torch.int64 if exact else torch.float32 if device.type == "mps" else torch.float64
    if not array.ndim:
        return torch.full((), int(part) if exact else float(part), dtype=dtype, device=device)
    staged = torch.from_numpy(array.astype(np.int64 if exact else np.float64)).to(dtype)
    # Only a copy from pinned memory is sure to leave the host free.
    return (staged.pin_memory() if device.type == "cuda" else staged).to(device, non_blocking=True)


def stack(parts: Sequence[Any], device: torch.device) -> Tensor:
    """Stack numbers, arrays and tensors on `device`."""
    return torch.stack([widen(upload(part, device)) for part in parts])


def send_for(tensors: Sequence[Tensor]) -> Fetch:
    """Start copying tensors to the host, in one transfer for each device. Return what fetches them.

    Only the fetch waits. It gives a transfer's error in place of each of its arrays.
    """
    by_device: dict[torch.device, list[int]] = defaultdict(list)
    # The widest go first, so that each lies aligned among the bytes.
    for index in sorted(range(len(tensors)), key=lambda index: -tensors[index].itemsize):
        by_device[tensors[index].device].append(index)
    sent = [(indices, _send([tensors[i] for i in indices])) for indices in by_device.values()]

    def fetch() -> list[Array | RuntimeError]:
        arrays: dict[int, Array | RuntimeError] = {}
        for indices, receive in sent:
            try:
                parts = receive().split([tensors[index].nbytes for index in indices])
                for index, part in zip(indices, parts, strict=True):
                    arrays[index] = (
                        part.view(tensors[index].dtype).view(tensors[index].shape).numpy()
                    )
            except RuntimeError as error:
                reraise_interruption(error)
                arrays.update(dict.fromkeys(indices, error))
        return [arrays[index] for index in range(len(tensors))]

    return fetch


def _send(tensors: list[Tensor]) -> Callable[[], Tensor]:
    follow(tensors[0].device)
    # With one element or none, a tensor is contiguous at any stride, and bytes need a stride of 1.
    flat = [tensor.contiguous().as_strided((tensor.numel(),), (1,)) for tensor in tensors]
    packed = torch.cat([tensor.view(torch.uint8) for tensor in flat])
    if not packed.is_cuda:
        return packed.cpu
    stream = torch.cuda.current_stream(packed.device)
    for tensor in tensors:  # another stream may have made them, and they are freed before the copy
        tensor.record_stream(stream)
    copy, arrived = packed.to("cpu", non_blocking=True), stream.record_event()

    def receive() -> Tensor:
        # A new thread stands on GPU 0, where asking about an event would make each rank a context.
        with torch.cuda.device(stream.device):
            if not arrived.query():
                arrived.synchronize()
        return copy

    return receive


_STREAMS: dict[torch.device, Any] = {}


def follow(device: torch.device) -> None:
    """Queue this stream's next work behind that of the stream which recorded last, if another."""
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        stream = torch.cuda.current_stream(device)
        if _STREAMS.setdefault(device, stream) != stream:
            stream.wait_stream(_STREAMS[device])
            _STREAMS[device] = stream
