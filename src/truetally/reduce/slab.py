"""A *slab* is the memory that a Tally sets aside on one device, and in which its reductions add up.

Its cells never change their address, so a CUDA graph can replay what adds to them.

A replay runs no Python, and so cannot know the phase or the step. Every call therefore adds to the
same *live* cells, and the host sweeps those to where they belong whenever a scope ends.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from truetally.reduce import bodies, cells, plain
from truetally.reduce.cells import Form
from truetally.reduce.operands import is_weighted, shape_of
from truetally.reduce.transfer import follow, upload
from truetally.states.reductions import HISTOGRAM, SUMS, Batch

ROWS = 256

_Made = TypeVar("_Made")
_CAPTURED: list["Block"] = []  # a graph may outlive its Tally, and must not write to freed memory
_REDUCE = torch.ops.truetally.reduce.default


class Block:
    """One allocation: rows of cells for many keys, or the counts of one histogram."""

    def __init__(self, live: Tensor, discardable: bool) -> None:
        self.live, self.discardable = live, discardable
        self.used = 0
        self.written = False  # since the last sweep
        self.captured = False  # a graph may write to it at any time


class Span(NamedTuple):
    """Where batches of one form go."""

    form: Form
    block: Block
    start: int
    rows: Tensor
    counts: Block | None


# Swept cells, by block and phase. Rows have two sides: of steps that count, and of discarded ones.
Swept = dict[tuple[Block, str], Tensor]


class Slab:
    """The blocks of one Tally on the device of `like`."""

    def __init__(self, like: Tensor) -> None:
        self.device = like.device
        self._like = self._allocate(lambda: like.new_empty(0, dtype=torch.float64))
        self._blank = self._allocate(lambda: plain.constants(self.device).blank)
        self.probe = self._allocate(lambda: bodies.probe(self.device))
        self._blocks: list[Block] = []
        self.held: Swept = {}
        self._staged: Swept = {}  # of the open step

    def reserve(self, form: Form, discardable: bool) -> Span:
        """Set cells aside for batches of this form."""
        size = form.groups + 1
        shared = (b for b in self._blocks if b.live.ndim == 2 and b.discardable == discardable)
        block = next((b for b in shared if b.used + size <= len(b.live)), None)
        block = block or self._block(discardable, max(size, ROWS), cells.WIDTH)
        counts = None
        if form.reductions & HISTOGRAM:
            counts = self._block(discardable, form.bins + 1 if form.bins else cells.BUCKETS)
        start, block.used = block.used, block.used + size
        return Span(form, block, start, block.live[start : block.used], counts)

    @property
    def holds_a_step(self) -> bool:
        """Whether the open step has cells that are swept already."""
        return bool(self._staged)

    def receive(self, batch: Batch) -> Batch:
        """Put a checked batch's values and weights on the device, in dtypes that it can reduce."""
        values = upload(batch.values, self.device)
        unordered = values.dtype is torch.uint64 and batch.reductions != SUMS and not batch.bins
        batch.values = values.double() if unordered else values
        if not (type(batch.weights) in (int, float) and abs(batch.weights) < 2**63):
            batch.weights = upload(batch.weights, self.device)
        return batch

    def reduce(self, span: Span, batch: Batch, triton: bool, capturing: bool) -> None:
        """Add a received batch to its cells, with one operator."""
        weights = batch.weights if is_weighted(batch) else None
        constant = weights if type(weights) in (int, float) else None
        parts = [batch.values, weights if constant is None else None, batch.mask, batch.by]
        shapes = [shape_of(part) for part in parts if part is not None]
        shape = shapes[0] or np.broadcast_shapes(*shapes)
        if not math.prod(shape):  # one masked element still shows that the key was recorded
            parts, shape = [0 if span.form.integer else 0.0, None, 0, None], ()
        flat = [None if part is None else self._flat(part, shape) for part in parts]
        for block in filter(None, (span.block, span.counts)):
            block.written = True
            if capturing and not block.captured:
                block.captured = True
                _CAPTURED.append(block)
        # The kernel's limbs are signed.
        triton = triton and all(t is None or t.dtype is not torch.uint64 for t in flat)
        follow(self.device)
        counts, options = span.counts and span.counts.live, (batch.summed, batch.bins, triton)
        _REDUCE(span.rows, counts, *flat[:2], constant, *flat[2:], batch.reductions, *options)

    def sweep(self, phase: str | None, in_step: bool, dropped: Tensor | bool | None = None) -> None:
        """Move the live cells to this phase, or with `None` clear them.

        `dropped` ends the step, and says whether it is discarded.
        """
        follow(self.device)
        # What is made in inference mode cannot be added to outside it.
        with torch.inference_mode(False):
            if isinstance(dropped, Tensor):
                dropped = dropped.to(self.device, torch.int64, non_blocking=True).view(1)
            if dropped is not None:
                # Folding clears them, so a sweep that a signal has cut short can be repeated.
                for (block, earlier), staged in self._staged.items():
                    rows = staged[0] if staged.ndim == 3 else staged
                    self._fold(self.held, block, earlier, rows, dropped)
                self._staged = {}
            for block in self._blocks:
                if not (block.written or block.captured):
                    continue
                if phase is None:
                    self._clear(block.live)
                elif not (in_step and block.discardable):
                    self._fold(self.held, block, phase, block.live, False)
                else:
                    into = self._staged if dropped is None else self.held
                    self._fold(into, block, phase, block.live, dropped)
                block.written = False

    def _fold(self, into: Swept, block: Block, phase: str, rows: Tensor, dropped: Any) -> None:
        if (block, phase) not in into:
            shape = (2, *rows.shape) if rows.ndim == 2 else rows.shape
            into.setdefault((block, phase), self._clear(self._like.new_empty(shape)))
        held, flag = into[block, phase], dropped if isinstance(dropped, Tensor) else None
        if rows.ndim == 2:
            bodies.fold(held[int(dropped is True) :, : block.used], rows[: block.used], flag)
            return
        kept = held if dropped is True else held + (rows if flag is None else rows * (1 - flag))
        plain.move(held, kept, rows, self._blank[0])

    def _flat(self, part: Any, shape: tuple[int, ...]) -> Tensor:
        tensor = upload(part, self.device)
        if tensor.itemsize == 1 and tensor.is_floating_point():
            tensor = tensor.float()
        return (tensor if tensor.shape == shape else tensor.expand(shape)).reshape(-1)

    def _clear(self, tensor: Tensor) -> Tensor:
        return tensor.zero_() if tensor.ndim == 1 else tensor.copy_(self._blank)

    def _block(self, discardable: bool, *shape: int) -> Block:
        live = self._allocate(lambda: self._clear(self._like.new_empty(shape)))
        self._blocks.append(Block(live, discardable))
        return self._blocks[-1]

    def _allocate(self, make: Callable[[], _Made]) -> _Made:
        """Make lasting tensors on another thread, outside this one's modes and memory pool.

        `torch.compile` warms a CUDA graph up inside the graph's pool, which its replays overwrite.
        """
        with ThreadPoolExecutor(1) as thread:
            made = thread.submit(make).result()
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).wait_stream(
                torch.cuda.default_stream(self.device)
            )
        return made
