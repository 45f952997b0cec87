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
    if x.dtype is torch.bfloat16:
        source = x.contiguous().view(torch.uint16).numpy()
    else:
        source = x.to(torch.float32, memory_format=torch.contiguous_format).contiguous().numpy()
    peaks = reference.square_peaks(x, cast.block).contiguous().numpy() if cast.square else _NO_PEAKS
    # Rows matter only where their ends cut a block short.
    columns = x.shape[1] if cast.square or x.shape[1] % cast.block else source.size
    record = np.empty(records.WIDTH)
    options = cast.rule, float(cast.scale), cast.block, peaks, limits(cast.format)
    kernel(source.ravel(), columns, *options, record)
    return torch.from_numpy(record)
