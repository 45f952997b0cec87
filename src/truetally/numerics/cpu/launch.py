"""Hands a tensor's memory to the kernel."""

import numpy as np
import torch
from torch import Tensor

from truetally.numerics import records, reference
from truetally.numerics.casts import Cast, limits
from truetally.numerics.cpu.scan import scan as kernel

_NO_PEAKS = np.empty((0, 0), np.float32)


def scan(x: Tensor, cast: Cast) -> Tensor:
    """Return the record of a matrix whose blocks, if any, run along its rows."""
    if not x.is_contiguous():
        # Torch has a cache-friendly transposition, but only of a matrix without gaps.
        x = (x.T.contiguous().T if x.stride(0) == 1 else x).contiguous()
    if x.dtype is not torch.bfloat16:
        x = x.float()
    peaks = _square_peaks(x, cast.block).contiguous().numpy() if cast.square else _NO_PEAKS
    # Rows matter only where their ends cut a block short.
    columns = x.shape[1] if cast.square or x.shape[1] % cast.block else x.numel()
    record = np.empty(records.WIDTH)
    options = cast.rule, float(cast.scale), cast.block, peaks, limits(cast.format)
    # `x.numpy()` would fix the size of the storage for good, and FSDP frees weights by resizing.
    kernel(x.data_ptr(), x.itemsize, x.numel(), columns, *options, record)  # type: ignore[no-untyped-call]
    return torch.from_numpy(record)


def _square_peaks(x: Tensor, block: int) -> Tensor:
    if len(x) % block == 0:
        strips = x.unflatten(0, (-1, block))
        peaks = torch.maximum(strips.amax(1), -strips.amin(1))
        if peaks.isfinite().all():  # the usual case, which copies nothing of the matrix's size
            return reference.block_maxima(peaks.float(), 1, block)
    return reference.square_peaks(x, block)
