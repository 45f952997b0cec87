"""`compare`: the statistics of a cast that something else has already made."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from truetally.errors import InputError
from truetally.numerics import pieces, records, reference, torchao
from truetally.numerics.measurement import REFERENCE_SHARE
from truetally.numerics.subclasses import plain_tensor
from truetally.numerics.targets import HELD_BY, as_format
from truetally.states import TensorStats
from truetally.states.formats import FORMATS, Format


def compare(
    x: Tensor, quantized: Tensor, *, scale: Any = 1.0, format: str | Format | None = None
) -> TensorStats:
    """Return the readings of `measure` where something else has already cast `x·scale`.

    `quantized` has one of torch's narrow dtypes, or is one of torchao's float8, MX and NVFP4
    tensors, which bring their own scales. With `format`, it may be integer codes (4-bit ones also
    two to a byte, the first in the low half) or that format's values in a wider dtype. `scale` may
    be a tensor that broadcasts to `x`. This waits for the device.

    >>> x = torch.tensor([1e-4, -1e-4, 1.0])
    >>> compare(x, x.to(torch.float8_e4m3fn)).read()["underflows"]
    2
    >>> compare(x, torch.tensor([0x00, 0x80, 0x38]), format="e4m3").read()["underflows"]
    2
    """
    x = plain_tensor(x)
    if not isinstance(quantized, Tensor):
        raise TypeError(f"quantized must be a tensor, not {type(quantized).__name__}")
    inverse, blocks = None, None
    if torchao.is_quantized(quantized):
        if format is not None or isinstance(scale, Tensor) or scale != 1:
            raise InputError(f"a {type(quantized).__name__} brings its own scale and format")
        _check_shapes(x, quantized)
        if not (parts := torchao.codes_and_scales(quantized)):
            return records.settle(records.empty(torch.device("cpu")).numpy())
        quantized, format, scale, inverse, blocks = parts
    codes = quantized.detach().to(x.device)
    elements = _format_of(codes, format)
    if "_x2" in str(codes.dtype):
        codes = codes.view(torch.uint8)
    if elements.bits == 4 and codes.itemsize == 1 and 2 * codes.numel() == x.numel() > 0:
        codes = _unpacked(codes, x)
    _check_shapes(x, codes)
    factor = torch.as_tensor(scale if inverse is None else inverse).detach().float().to(x.device)
    if blocks is not None:
        # Each axis becomes two, so that a block's scale broadcasts over it.
        counts = [size // block for size, block in zip(x.shape, blocks, strict=True)]
        shape = [size for pair in zip(counts, blocks, strict=True) for size in pair]
        x, codes = x.reshape(shape), codes.reshape(shape)
        factor = factor.reshape([size for count in counts for size in (count, 1)])
    elif inverse is None and not bool(((factor > 0) & factor.isfinite()).all()):
        raise InputError("scale must be above 0 and within float32's range")
    try:
        factor = (
            factor.expand(x.shape) if factor.numel() != 1 else factor.reshape(()).expand(x.shape)
        )
    except RuntimeError:
        shapes = f"{tuple(factor.shape)} does not broadcast to {tuple(x.shape)}"
        raise InputError(f"a scale of shape {shapes}") from None

    def describe(index: pieces.Index) -> Tensor:
        values, held = reference.widen(x[index]), _decoded(codes[index], elements)
        own, ratios = factor[index], None
        if blocks is not None:
            magnitudes = values.abs().nan_to_num(0.0, 0.0).double()
            ratios = magnitudes.amax(tuple(range(1, x.ndim, 2)), keepdim=True) / magnitudes
        multiplier, back = (own, held / own) if inverse is None else (1 / own, held * own)
        return reference.describe(values, (elements, multiplier, held.abs(), back, ratios))

    whole = [size if axis % 2 else 1 for axis, size in enumerate(x.shape)] if blocks else []
    cuts = pieces.indices(x.shape, pieces.limit_for(x) // REFERENCE_SHARE, whole)
    record = records.fold(map(describe, cuts))
    record = records.empty(x.device) if record is None else record
    return records.settle(record.cpu().numpy(), elements.name, elements.name)


def _format_of(codes: Tensor, format: str | Format | None) -> Format:
    held = HELD_BY.get(str(codes.dtype))
    if format is None:
        if held is None:
            raise InputError(f"a {codes.dtype} tensor does not say what it holds; pass format=")
        return FORMATS[held]
    given = as_format(format)
    if held is not None and codes.itemsize == 1 and held != given.name:
        raise InputError(f"a {codes.dtype} tensor holds {held}, not {given.name}")
    if not codes.is_floating_point() and given.bits > min(8 * codes.itemsize, 16):
        raise InputError(
            f"codes of {given.name} have {given.bits} bits, too many for {codes.dtype}"
        )
    return given


def _check_shapes(x: Tensor, quantized: Tensor) -> None:
    if x.shape != quantized.shape:
        shapes = f"{tuple(x.shape)} and {tuple(quantized.shape)}"
        raise InputError(f"x and quantized must have one shape, but they have {shapes}")


def _unpacked(codes: Tensor, x: Tensor) -> Tensor:
    halved = (axis for axis in range(min(x.ndim, codes.ndim)) if codes.shape[axis] != x.shape[axis])
    axis = next(halved, 0)
    return torch.stack([codes & 15, codes >> 4 & 15], axis + 1).flatten(axis, axis + 1)


def _decoded(codes: Tensor, format: Format) -> Tensor:
    if codes.is_floating_point():
        return codes.float()
    # A signed dtype that the format fills holds half of the codes as negative numbers.
    fills = 8 * codes.itemsize == format.bits
    indices = codes.long() % (1 << format.bits) if fills else codes.long()
    if bool((indices >> format.bits).any()):
        raise InputError(f"the codes of {format.name} run from 0 to {(1 << format.bits) - 1}")
    return _values(format).to(codes.device)[indices]


@functools.cache
def _values(format: Format) -> Tensor:
    """Return the value of each code."""
    values = []
    for code in range(1 << format.bits - 1):
        exponent, mantissa = divmod(code, 1 << format.mantissa_bits)
        steps = mantissa + (bool(exponent) << format.mantissa_bits)
        value = math.ldexp(steps * format.smallest_subnormal, max(exponent - 1, 0))
        values.append(value if value <= format.max else math.nan if mantissa else math.inf)
    negated = [-value for value in values]
    if format.specials == "fnuz":
        negated[0] = math.nan
    return torch.tensor(values + negated, dtype=torch.float32, device="cpu")
