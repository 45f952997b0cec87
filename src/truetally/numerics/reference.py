"""The plain implementation, in torch operations: slow, obvious, and what the kernels are held to.

Rounding is spelled out because `.to()` will not do: what it makes of an overflow differs between
releases, it rounds float64 twice, and it has no 6-bit or 4-bit formats.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from truetally.numerics.casts import CEIL, GIVEN, NO_CAST, TWO_LEVEL, Cast
from truetally.numerics.records import BINS
from truetally.numerics.scales import FLOAT32_MAX
from truetally.states.formats import FORMATS, Format
from truetally.states.tensor_stats import HIGHEST_EXPONENT, LOWEST_EXPONENT


def widen(x: Tensor) -> Tensor:
    """Convert to the dtype that scaling works in: float32, unless `x` has more."""
    return x if x.dtype is torch.float64 else x.float()


def nearest(magnitudes: Tensor, format: Format) -> Tensor:
    """Round to nearest even as if the format had no largest value. The result is float64."""
    magnitudes = magnitudes.double()
    exponents = _exponent(magnitudes).clamp(format.min_exponent, 1023)
    spacing = _power_of_two(exponents - format.mantissa_bits)
    return (magnitudes / spacing).round() * spacing


def round_trip(x: Tensor, cast: Cast) -> Tensor:
    """Return the values after the cast and back. NaN and inf pass through."""
    x = widen(x)
    magnitudes = _finite_magnitudes(x)
    _, _, back = _cast(magnitudes, cast)
    signed = back.copysign(x)
    # Adding zero turns −0 into 0.
    return torch.where(x.isfinite(), signed + 0.0 if cast.format.specials == "fnuz" else signed, x)


def scan(x: Tensor, cast: Cast) -> Tensor:
    """Return the record of a matrix whose blocks, if any, run along its rows."""
    x = widen(x)
    if cast.rule == NO_CAST:
        return describe(x)
    magnitudes = _finite_magnitudes(x)
    scale, codes, back = _cast(magnitudes, cast)
    ratios = None
    if cast.in_blocks:
        peaks = block_maxima(magnitudes, *cast.block_shape).double()
        ratios = _spread(peaks, magnitudes, *cast.block_shape) / magnitudes
    return describe(x, (cast.format, scale, codes, back.copysign(x), ratios))


def describe(
    x: Tensor, cast: tuple[Format, Tensor, Tensor, Tensor, Tensor | None] | None = None
) -> Tensor:
    """Return the record of `x`.

    `cast` is the format and, for each element, its scale, its magnitude in the format, its value
    after the round trip, and its block's amax over its own magnitude if there are blocks.
    """
    finite = x.isfinite()
    values = torch.where(finite, x, 0).double()
    nonzero = values != 0
    count, total = finite.sum(), values.sum()
    squares = torch.where(finite, values - total / count, 0).square().sum()
    counts = [count, x.isnan().sum(), x.isinf().sum(), count - nonzero.sum()]
    peaks = [_peak(values, finite), _peak(-values, finite), _peak(-values.abs(), nonzero)]
    error, absent = torch.zeros_like(total), torch.full_like(total, -math.inf)
    if cast is None:
        counts += [torch.zeros_like(count)] * 4
        peaks += [absent] * 3
    else:
        format, scale, codes, back, ratios = cast
        scaled = (x.abs() * scale).double()
        outcomes = (
            codes == 0,
            (nearest(scaled, format) > format.max) | ~codes.isfinite(),
            scaled > format.max,
            (codes > 0) & (codes < format.smallest_normal),
        )
        counts += [(outcome & nonzero).sum() for outcome in outcomes]
        misses = (back.double() - values).nan_to_num(math.inf, math.inf, math.inf)
        error = torch.where(finite, misses, 0).square().sum()
        # A block of zeros has no scale worth the name, nor has one whose scale has underflowed.
        used = torch.ones_like(finite) if ratios is None else nonzero & (scale > 0)
        peaks += [_peak(scale.double(), used), _peak(-scale.double(), used)]
        peaks += [absent if ratios is None else _peak(ratios, nonzero)]
    bins = _exponent(values.abs()).clamp(LOWEST_EXPONENT, HIGHEST_EXPONENT) - LOWEST_EXPONENT
    histogram = total.new_zeros(BINS).index_add(0, bins.flatten(), nonzero.flatten().double())
    sums = [total, values.abs().sum(), error, squares]
    return torch.cat([torch.stack(counts).double(), torch.stack(sums + peaks), histogram])


def square_peaks(x: Tensor, block: int) -> Tensor:
    """Return the largest finite magnitude of each `block` × `block` square of a matrix."""
    return block_maxima(_finite_magnitudes(widen(x)), block, block)


def _cast(magnitudes: Tensor, cast: Cast) -> tuple[Tensor, Tensor, Tensor]:
    """Return each element's scale, its magnitude in the format, and that scaled back."""
    if cast.rule == GIVEN:
        scale, inverse = magnitudes.new_ones(()) * cast.scale, None
    else:
        peaks = block_maxima(magnitudes, *cast.block_shape).clamp(max=FLOAT32_MAX).float()
        scale, inverse = (
            _spread(part, magnitudes, *cast.block_shape) for part in _block_scales(peaks, cast)
        )
    codes = nearest(magnitudes * scale, cast.format).clamp(max=cast.format.max).to(magnitudes.dtype)
    back = codes / scale if inverse is None else codes * inverse
    return scale, codes, back.clamp(max=torch.finfo(back.dtype).max)


def _block_scales(peaks: Tensor, cast: Cast) -> tuple[Tensor, Tensor]:
    """Return what each block is multiplied by before the cast, and after it."""
    if cast.rule == TWO_LEVEL:
        unit, e4m3 = peaks.new_ones(()) * cast.scale, FORMATS["e4m3"]
        wanted = peaks / peaks.new_full((), cast.format.max) / unit
        stored = nearest(wanted, e4m3).clamp(max=e4m3.max).float()
        return torch.where(stored > 0, unit.reciprocal() / stored, 0), unit * stored
    exponents = (_exponent(peaks.double()) - cast.format.max_exponent).clamp(-128, 127)
    if cast.rule == CEIL:
        exponents += peaks > cast.format.max * _power_of_two(exponents)
    exponents = exponents.clamp(-127, 127)
    return _power_of_two(-exponents).float(), _power_of_two(exponents).float()


def block_maxima(magnitudes: Tensor, rows: int, columns: int) -> Tensor:
    """Return the maximum of each `rows` × `columns` block of a matrix, full or not."""
    height, width = magnitudes.shape
    padded = F.pad(magnitudes, (0, -width % columns, 0, -height % rows))
    strips = torch.amax(padded.unflatten(1, (-1, columns)), 2)
    return torch.amax(strips.unflatten(0, (-1, rows)), 1)


def _spread(blocks: Tensor, like: Tensor, rows: int, columns: int) -> Tensor:
    high, wide = blocks.shape
    repeated = blocks[:, None, :, None].expand(high, rows, wide, columns)
    return repeated.reshape(high * rows, wide * columns)[: like.shape[0], : like.shape[1]]


def _finite_magnitudes(x: Tensor) -> Tensor:
    return x.abs().nan_to_num_(0.0, 0.0)


def _peak(values: Tensor, among: Tensor) -> Tensor:
    return torch.where(among, values, -math.inf).amax()


def _exponent(magnitudes: Tensor) -> Tensor:
    """floor(log2) of float64 values; −1023 for zero."""
    return (magnitudes.view(torch.int64) >> 52 & 0x7FF) - 1023


def _power_of_two(exponents: Tensor) -> Tensor:
    return ((exponents + 1023) << 52).view(torch.float64)
