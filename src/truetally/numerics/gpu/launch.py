"""Queues the kernel on the tensor's stream. Nothing here waits for the device."""

from typing import Any

import torch
from torch import Tensor

from truetally.numerics import records, reference
from truetally.numerics.casts import Cast, limits
from truetally.numerics.gpu import kernel

THREADS = 256
# A thread's counters have eight bits, and its float32 sums must stay within 1e-6.
MOST_ROUNDS = 8
# Programs stay short until there are enough of them to fill a large GPU.
PROGRAMS = 512
OPTIONS = {
    "num_warps": THREADS // 32,
    # Fusing a multiplication into the subtraction after it would change the errors measured.
    "enable_fp_fusion": False,
    # The careful sweep would take every register, and leave room for one program at a time.
    **({} if torch.version.hip else {"maxnreg": 128}),
}


def scan(x: Tensor, cast: Cast) -> Tensor:
    """Return the record of a matrix whose blocks, if any, run along its rows."""
    programs, arguments = prepare(x, cast)
    with torch.cuda.device_of(x):
        kernel.scan[(programs,)](*arguments, **OPTIONS)
    record: Tensor = arguments[1]
    return record


def prepare(x: Tensor, cast: Cast) -> tuple[int, tuple[Any, ...]]:
    """Return the number of programs, and the kernel's arguments."""
    x = (x.float() if x.itemsize == 1 else x).contiguous()
    height, columns = x.shape
    block = cast.block if cast.in_blocks else 4
    ragged = cast.in_blocks and columns % block != 0
    slots = height * -(-columns // block) * block if ragged else height * columns
    rounds = min(-(-slots // (PROGRAMS * THREADS * 16)), MOST_ROUNDS)
    programs = -(-slots // (rounds * THREADS * 16))
    record = x.new_zeros(records.WIDTH, dtype=torch.float64)
    rows = record.new_empty(programs * kernel.ROW.value)
    peaks = reference.square_peaks(x, block).contiguous() if cast.square else None
    return programs, (
        *(x, record, rows, height * columns, columns, rounds, cast.scale, peaks),
        *limits(cast.format),
        *(cast.rule, block, THREADS, ragged, isinstance(cast.scale, Tensor)),
    )
