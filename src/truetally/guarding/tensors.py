"""Reads tensors where they lie, without waiting for a device and without copying them."""

import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from truetally.reduce.norms import sum_of_squares

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_AT_ONCE = 1024
_ROW = 512
_HOST_PIECE = 1 << 15
_MOST_TENSORS = 4
_ROW_SAMPLE = 128
_MULTIPLIERS: dict[torch.device, Tensor] = {}


def shard(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor, outside autograd."""
    if type(tensor) is Tensor and not tensor.requires_grad:  # as nearly every input and gradient
        return tensor
    part: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return part.detach()


def no_grad() -> AbstractContextManager[Any]:
    """Turn autograd off, at no cost where it is off already, as in most backward passes."""
    return torch.no_grad() if torch.is_grad_enabled() else nullcontext()


def is_plain(tensor: Tensor) -> bool:
    """Tell whether a shard is dense numbers in memory, unlike a quantized wrapper, say."""
    odd = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_complex()
    return not (odd or tensor.layout != torch.strided or hasattr(tensor, "__tensor_flatten__"))


def flat(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """Return the elements in the order of `like`'s memory, by default the tensor's own."""
    like = tensor if like is None else like
    if not like.is_contiguous():
        tensor = tensor.permute(sorted(range(like.ndim), key=like.stride, reverse=True))
    return tensor if tensor.ndim == 1 else tensor.reshape(-1)


def sample(tensor: Tensor, size: int = _AT_ONCE, like: Tensor | None = None) -> Tensor:
    """Return a view of at most `size` elements, evenly spread over the rows and the columns."""
    stride = -(-tensor.numel() // size)
    if stride <= 1:
        return flat(tensor, like)
    while math.gcd(stride, tensor.numel()) > 1:
        stride += 1
    return flat(tensor, like)[::stride]


def is_data(tensor: Tensor) -> bool:
    """Tell a tensor whose numbers can be read from an activation, or one of `vmap`'s stand-ins."""
    if tensor.requires_grad or not is_plain(part := shard(tensor)) or not part.numel():
        return False
    try:
        return part.data_ptr() != 0
    except RuntimeError:
        return False


def few(tensor: Tensor) -> Tensor:
    """Return a small shard as it is, and a sample of a large one. Autograd must be off."""
    part: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return part if part.numel() <= _AT_ONCE else sample(part)


def hashes_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Hash a sample of each tensor that is data."""
    return [fingerprint(sample(shard(tensor))) for tensor in tensors if is_data(tensor)]


class Rows:
    """A copy of a sample of each of a batch's rows. A vector is one row.

    >>> batch = torch.arange(60).view(3, 20)
    >>> (Rows(batch).hashes() == Rows(batch[1]).hashes()).tolist(), Rows(batch // 10).changes()
    ([False, True, False], tensor([1, 1, 1]))
    """

    def __init__(self, batch: Tensor) -> None:
        rows = batch.flatten(1) if batch.ndim > 1 else batch.reshape(1, -1)
        self.count, step = min(rows.shape[0], _AT_ONCE), rows.shape[1] // _ROW_SAMPLE | 1
        is_whole = (self.count, step) == (rows.shape[0], 1)
        self._sample = (rows if is_whole else rows[: self.count, ::step]).clone()

    def hashes(self) -> Tensor:
        bits = _bits(self._sample)
        return (bits * _multipliers(bits.shape[1], bits.device)).sum(1)

    def changes(self) -> Tensor:
        """Count how often each row changes from one element to the next."""
        return (self._sample[:, 1:] != self._sample[:, :-1]).sum(1)


def fingerprint(elements: Tensor) -> Tensor:
    """Hash a vector's bits. One flipped bit changes the hash, and so does a swap.

    A long vector is folded into a square, whose rows and columns are summed as integers that wrap.
    That needs no temporary of the vector's size, and is exact in any order.

    >>> ones = torch.ones(10_000)
    >>> bool(fingerprint(ones) == fingerprint(ones.index_fill(0, torch.tensor(7), 1 + 2**-23)))
    False
    """
    bits = _bits(elements)
    if bits.numel() > _AT_ONCE:
        # In 64 bits, a top bit's row and column would cancel.
        bits = bits.contiguous().view(torch.int32) if bits.itemsize == 8 else bits
        side = math.isqrt(bits.numel())
        square = bits[: side * side].view(side, side)
        sums = [square.sum(axis, dtype=bits.dtype) for axis in (0, 1)]
        bits = torch.cat([*sums, bits[side * side :]])
    return (bits * _multipliers(bits.numel(), bits.device)).sum()


def _bits(tensor: Tensor) -> Tensor:
    dtype = _INTEGERS[tensor.itemsize]
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _multipliers(count: int, device: torch.device) -> Tensor:
    """Return odd numbers that look random, and leave torch's generators alone."""
    if device not in _MULTIPLIERS or _MULTIPLIERS[device].numel() < count:
        with torch.inference_mode(False):
            mixed = torch.arange(1, max(count, _AT_ONCE) + 1, device=device).mul_(
                0x2545F4914F6CDD1D
            )
            _MULTIPLIERS[device] = mixed.bitwise_xor_(mixed >> 29).mul_(0x5851F42D4C957F2D) | 1
    return _MULTIPLIERS[device][:count]


def squares(tensor: Tensor) -> Any:
    """Return Σ x² in float64, without the wide copy that the host would make of a large tensor."""
    if not tensor.is_cpu:
        return sum_of_squares([tensor])
    if (size := tensor.numel()) <= _AT_ONCE:
        norm = torch.linalg.vector_norm(tensor, dtype=torch.float64).item()
        return norm * norm
    if tensor.itemsize < 4:
        return sum_of_squares(flat(tensor).split(_HOST_PIECE))
    # A short row's norm is accurate in float32, and a long one's is not.
    elements, rest = flat(tensor), size % _ROW
    rows = torch.linalg.vector_norm(elements[: size - rest].view(-1, _ROW), dim=1)
    return squares(rows) + (squares(elements[-rest:]) if rest else 0.0)


def tensors_in(nest: Any, depth: int = 3) -> list[Tensor]:
    """Return the first few tensors in a nest of tuples, lists, mappings and dataclasses."""
    if isinstance(nest, Tensor):
        return [nest]
    if isinstance(nest, Mapping):
        nest = list(nest.values())
    elif hasattr(type(nest), "__dataclass_fields__"):
        nest = [getattr(nest, name, None) for name in type(nest).__dataclass_fields__]
    found: list[Tensor] = []
    if depth and isinstance(nest, (tuple, list)):  # the compiler of torch 2.6 has no `|`
        for item in nest[:32]:
            found += tensors_in(item, depth - 1)
    return found[:_MOST_TENSORS]
