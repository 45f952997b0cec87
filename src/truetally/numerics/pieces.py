"""Cuts a tensor into views of bounded size, so that no copy grows with the tensor."""

import itertools
import math
from collections.abc import Iterator, Sequence

from torch import Tensor

Index = tuple[slice, ...]

ON_CPU = 1 << 20
ON_DEVICE = 1 << 26  # each piece costs launches


def limit_for(x: Tensor) -> int:
    """Return the most elements that a piece of `x` should have."""
    return ON_CPU if x.is_cpu else ON_DEVICE


def indices(shape: Sequence[int], limit: int, block: Sequence[int] = ()) -> Iterator[Index]:
    """Yield slices that cover the shape, and cut through no `block` of its last axes."""
    if math.prod(shape) <= limit:
        yield from [()] * (0 not in shape)
        return
    units = [*[1] * len(shape), *block][-len(shape) :]
    steps = list(units)
    for axis in reversed(range(len(shape))):
        room = limit // math.prod(steps) * units[axis]
        steps[axis] = min(max(room, units[axis]), shape[axis])
    starts = (range(0, size, step) for size, step in zip(shape, steps, strict=True))
    for corner in itertools.product(*starts):
        yield tuple(slice(start, start + step) for start, step in zip(corner, steps, strict=True))


def in_memory_order(x: Tensor) -> Tensor:
    """Return a view of the same elements, which is flat unless there are gaps between them."""
    if not x.is_contiguous():
        x = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))
    return x.view(-1) if x.is_contiguous() else x


def extremes(x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the minimum and maximum of each piece. A tensor that needs no copy is one piece."""
    x = in_memory_order(x)
    limit = x.numel() if x.is_contiguous() and x.itemsize > 1 else limit_for(x)
    for index in indices(x.shape, limit):
        low, high = (x[index].float() if x.itemsize == 1 else x[index]).aminmax()
        yield low, high
