"""Casts, in Triton. They work in bits: the native ones exist only on some GPUs."""

# Triton types this code.
# mypy: ignore-errors

import triton
import triton.language as tl

from truetally.numerics import casts, scales

GIVEN, CEIL, TWO_LEVEL = map(tl.constexpr, (casts.GIVEN, casts.CEIL, casts.TWO_LEVEL))
FLOAT32_MAX = tl.constexpr(scales.FLOAT32_MAX)
# Before Triton 3.6, `div_rn` takes subnormal numbers for 0.
DIVISION_FLUSHES = tl.constexpr(tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6))


@triton.jit
def divide(a, b):
    """Return the correctly rounded float32 quotient, which rounding first to float64 keeps."""
    if DIVISION_FLUSHES:
        quotient = (a.to(tl.float64) / b.to(tl.float64)).to(tl.float32)
    else:
        quotient = tl.div_rn(a, b)
    return quotient


@triton.jit
def bits_of(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def nearest(scaled, smallest_normal, mantissa_bits, CAREFUL: tl.constexpr):
    """Round to nearest even, by adding a power of two so large that the spare bits fall off."""
    binade = bits_of(tl.maximum(scaled, smallest_normal)) & 0x7F800000
    if CAREFUL:  # that power of two may lie beyond float32
        headroom = float_of(tl.zeros_like(binade) + ((127 + 52 - mantissa_bits) << 23))
        large = float_of(binade).to(tl.float64) * headroom.to(tl.float64)
    else:
        large = float_of(binade + ((23 - mantissa_bits) << 23))
    return ((scaled.to(large.dtype) + large) - large).to(tl.float32)


@triton.jit
def block_scales(peak, unit, largest, RULE: tl.constexpr):
    """Return what blocks of this amax are multiplied by before the cast, and after it."""
    zero = tl.zeros_like(peak)
    if RULE == TWO_LEVEL:
        wanted = divide(divide(peak, zero + largest), zero + unit)
        stored = nearest(tl.minimum(wanted, 448.0), 0.015625, 3, False)
        scale = tl.where(stored > 0, divide(divide(zero + 1, zero + unit), stored), 0.0)
        inverse = stored * unit
    else:
        bits, limit = bits_of(peak), bits_of(zero + largest)
        if RULE == CEIL:  # a mantissa above that of the largest value carries into the exponent
            bits += 0x7FFFFF - (limit & 0x7FFFFF)
        biased = tl.maximum((bits >> 23) - (limit >> 23) + 127, 0)
        scale = float_of((254 - biased) << 23)
        inverse = float_of(tl.maximum(biased << 23, 0x400000))
    return scale, inverse


@triton.jit
def scale_back(codes, scale, inverse, RULE: tl.constexpr, CAREFUL: tl.constexpr):
    """Return the magnitudes after the round trip."""
    if RULE != GIVEN:
        back = codes * inverse
    elif CAREFUL:
        back = divide(codes, tl.zeros_like(codes) + scale)
    else:  # one Newton step turns the product into the quotient, at a third of a division's cost
        rough = codes * inverse
        back = tl.fma(tl.fma(-rough, scale, codes), inverse, rough)
    if CAREFUL:
        back = tl.minimum(back, FLOAT32_MAX)
    return back
