"""Vector passes over one tile of float32 values, which stays in the L1 cache between them.

A tile's length is a multiple of `STRIDE`. Sums run in float32 for `RUN` elements, which is 16
additions a lane, and go on in float64. That keeps them within 1e-6 whatever the values.
"""

# Numba types this code.
# mypy: ignore-errors

import numpy as np
from numba import njit

from truetally.numerics.casts import CEIL, TWO_LEVEL
from truetally.numerics.cpu import vectors as v
from truetally.numerics.cpu.vectors import LANES
from truetally.numerics.records import BLOCK_RATIO, EXPONENTS, MINUS_SCALE_LOW, SCALE_HIGH

TILE = 4096
STRIDE = 4 * LANES
RUN = 512

MAGNITUDE = 0x7FFFFFFF
EXPONENT = 0x7F800000
MANTISSA = 0x007FFFFF

# Called only from the cached kernel, and never from Python.
part = njit(nogil=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@part
def bits_of(number):
    return np.float32(number).view(np.uint32)


@part
def _magnitude(values):
    return v.as_bits(values) & v.words(MAGNITUDE)


@part
def _nearest(scaled, smallest_normal, mantissa_bits):
    """Round to nearest even, by adding a power of two so large that the spare bits fall off."""
    binade = v.maximum(v.as_bits(scaled) & v.words(EXPONENT), v.words(bits_of(smallest_normal)))
    large = v.as_floats(binade + v.words((23 - mantissa_bits) << 23))
    return (scaled + large) - large


@part
def survey(source, start, count, tile, exponents):
    """Fill `tile` and `exponents`. Return the minimum, maximum, amin, Σ x, Σ |x| and Σ x²."""
    low, high, one, field = v.floats(np.inf), v.floats(-np.inf), v.words(1), v.words(EXPONENT)
    least = v.words(0xFFFFFFFF)  # of magnitude − 1, so that zero wraps round to the top
    total = magnitudes = energy = v.doubles(0)
    for run in range(0, count, RUN):
        run_total = run_magnitudes = run_energy = v.floats(0)
        for i in range(run, min(run + RUN, count), STRIDE):
            a, b = v.load(source, start + i), v.load(source, start + i + 8)
            c, d = v.load(source, start + i + 16), v.load(source, start + i + 24)
            v.store(tile, i, a)
            v.store(tile, i + 8, b)
            v.store(tile, i + 16, c)
            v.store(tile, i + 24, d)
            low = v.minimum(low, v.minimum(v.minimum(a, b), v.minimum(c, d)))
            high = v.maximum(high, v.maximum(v.maximum(a, b), v.maximum(c, d)))
            run_total = run_total + ((a + b) + (c + d))
            squares = v.multiply_add(a, a, v.multiply_add(b, b, v.multiply_add(c, c, d * d)))
            run_energy = run_energy + squares
            p, q, r, s = _magnitude(a), _magnitude(b), _magnitude(c), _magnitude(d)
            sizes = (v.as_floats(p) + v.as_floats(q)) + (v.as_floats(r) + v.as_floats(s))
            run_magnitudes = run_magnitudes + sizes
            lesser = v.minimum(v.minimum(p - one, q - one), v.minimum(r - one, s - one))
            least = v.minimum(least, lesser)
            # Four exponents to a word. A histogram does not mind their order.
            lower = (p >> v.words(23)) | ((q & field) >> v.words(15))
            upper = ((r & field) >> v.words(7)) | ((s & field) << one)
            v.store(exponents, i, lower | upper)
        total = total + v.widen(run_total)
        magnitudes = magnitudes + v.widen(run_magnitudes)
        energy = energy + v.widen(run_energy)
    amin = np.uint32(v.smallest(least) + 1).view(np.float32)
    extremes = v.smallest(low), v.largest(high), amin
    return extremes, v.total(total), v.total(magnitudes), v.total(energy)


@part
def centred(tile, count, pivot):
    """Return Σ x and Σ (x − mean)² in float64, for a tile whose mean dwarfs its spread."""
    total = squares = v.doubles(0)
    for i in range(0, count, LANES):
        gap = v.widen(v.load(tile, i)) - v.doubles(pivot)
        total, squares = total + gap, v.multiply_add(gap, gap, squares)
    drift = v.total(total)
    return pivot * count + drift, max(v.total(squares) - drift * drift / count, 0.0)


@part
def count_zeros(tile, count):
    zeros = v.words(0)
    for i in range(0, count, LANES):
        zeros = zeros - v.equal(_magnitude(v.load(tile, i)), v.words(0))
    return v.total(zeros)


@part
def count_exponents(exponents, count, lowest, highest, record):
    """Add the bins from `lowest` to `highest`, both above 0, and return their sum.

    Comparing 32 exponents at once with each value in the range beats an increment for each.
    """
    counted = 0
    for first in range(lowest, highest + 1, 4):
        a = b = c = d = v.octets(0)
        for i in range(0, count, STRIDE):
            group = v.load(exponents, i)
            a = a - v.equal(group, v.octets(first))
            b = b - v.equal(group, v.octets(first + 1))
            c = c - v.equal(group, v.octets(first + 2))
            d = d - v.equal(group, v.octets(first + 3))
        for offset, found in enumerate((v.total(a), v.total(b), v.total(c), v.total(d))):
            record[EXPONENTS + first + offset] += found
            counted += found
    return counted


@part
def block_extremes(tile, count, block, peaks, floors):
    """Leave each block's amax in `peaks`, and the bits of its amin less one in `floors`."""
    one, blocks = v.words(1), count // block
    for index in range(blocks):
        peak, least = v.words(0), v.words(0xFFFFFFFF)
        for i in range(index * block, (index + 1) * block, 2 * LANES):
            a, b = _magnitude(v.load(tile, i)), _magnitude(v.load(tile, i + LANES))
            peak = v.maximum(peak, v.maximum(a, b))
            least = v.minimum(least, v.minimum(a - one, b - one))
        v.store(peaks, index * LANES, peak)
        v.store(floors, index * LANES, least)
    # Halving all blocks' lanes together costs a third of reducing each block on its own.
    for lanes in (4, 2, 1):
        for i in range(0, blocks * lanes, LANES):
            p, q = v.as_bits(v.load(peaks, 2 * i)), v.as_bits(v.load(peaks, 2 * i + LANES))
            v.store(peaks, i, v.maximum(v.evens(p, q), v.odds(p, q)))
            p, q = v.load(floors, 2 * i), v.load(floors, 2 * i + LANES)
            v.store(floors, i, v.minimum(v.evens(p, q), v.odds(p, q)))


@part
def block_scales(peaks, floors, blocks, rule, unit, limits, scales, inverses, record):
    """Fill `scales` and `inverses`, and record their range and that within the blocks."""
    largest = limits[0]
    v.store(peaks, blocks, v.floats(0))
    v.store(floors, blocks, v.words(0xFFFFFFFF))
    zero, one = v.floats(0), v.words(1)
    highest, least, ratio = v.words(0), v.words(0xFFFFFFFF), v.doubles(0)
    for i in range(0, blocks, LANES):
        peak = v.load(peaks, i)
        if rule == TWO_LEVEL:
            wanted = v.minimum(peak / v.floats(largest) / v.floats(unit), v.floats(448))
            stored = _nearest(wanted, 2.0**-6, 3)
            scale = v.as_bits(v.floats(1) / v.floats(unit) / stored) & v.below(zero, stored)
            inverse = stored * v.floats(unit)
        else:
            # Under CEIL, a mantissa above that of the largest value carries into the exponent.
            carry = MANTISSA - (bits_of(largest) & MANTISSA) if rule == CEIL else 0
            top = v.words((bits_of(largest) >> 23) - 127)
            biased = v.maximum((v.as_bits(peak) + v.words(carry)) >> v.words(23), top) - top
            scale = (v.words(254) - biased) << v.words(23)
            inverse = v.floats(1) / v.as_floats(scale)
        v.store(scales, i, scale)
        v.store(inverses, i, inverse)
        amin = v.load(floors, i) + one
        filled = v.below(v.words(0), amin)
        highest, least = (
            v.maximum(highest, scale & filled),
            v.minimum(least, (scale & filled) - one),
        )
        spread = v.widen(v.as_floats(v.as_bits(peak) & filled)) / v.widen(v.as_floats(amin))
        ratio = v.maximum(spread, ratio)
    if v.largest(ratio) > 0:
        record[BLOCK_RATIO] = max(record[BLOCK_RATIO], v.largest(ratio))
    if v.largest(highest) > 0:
        record[SCALE_HIGH] = max(record[SCALE_HIGH], v.largest(v.as_floats(highest)))
        lowest = np.uint32(v.smallest(least) + 1).view(np.float32)
        record[MINUS_SCALE_LOW] = max(record[MINUS_SCALE_LOW], -lowest)


def _caster(divides):
    @part
    def cast_lanes(values, scale, inverse, limits):
        magnitudes = v.as_floats(_magnitude(values))
        # Magnitudes order as their bits do, and more of a core's units can compare integers.
        scaled = v.as_bits(magnitudes * scale)
        held = v.as_floats(v.minimum(scaled, v.words(bits_of(limits[0]))))
        codes = _nearest(held, limits[1], limits[3])
        return scaled, codes, (codes / scale if divides else codes * inverse) - magnitudes

    @part
    def cast(tile, count, scales, inverses, shift, limits, ahead, itemsize):
        """Return Σ error², the largest scaled magnitude, and how many end as zero, and as zero or
        subnormal. Meanwhile, fetch the next tile, whose address is `ahead`.
        """
        zero, normal = v.floats(0), v.floats(limits[1])
        error, none = v.doubles(0), v.words(0)
        top = flushed = small = none
        for run in range(0, count, RUN // 2):
            run_error = zero
            for i in range(run, min(run + RUN // 2, count), 2 * LANES):
                v.prefetch(ahead + i * itemsize)
                index = np.uint64(i >> shift)
                scale, inverse = v.floats(scales[index]), v.floats(inverses[index])
                a, p, miss_a = cast_lanes(v.load(tile, i), scale, inverse, limits)
                b, q, miss_b = cast_lanes(v.load(tile, i + LANES), scale, inverse, limits)
                top = v.maximum(top, v.maximum(a, b))
                flushed = flushed - (v.equal(v.as_bits(p), none) + v.equal(v.as_bits(q), none))
                small = small - (v.below(p, normal) + v.below(q, normal))
                run_error = run_error + v.multiply_add(miss_a, miss_a, miss_b * miss_b)
            error = error + v.widen(run_error)
        counts = np.int64(v.total(flushed)), np.int64(v.total(small))
        return v.total(error), v.largest(v.as_floats(top)), counts[0], counts[1]

    return cast


cast_dividing, cast_multiplying = _caster(True), _caster(False)


@part
def count_large(tile, count, scales, shift, limits):
    """Return how many elements overflow, and how many are clipped."""
    fitting = clipped = v.words(0)
    for i in range(0, count, LANES):
        scale = v.floats(scales[np.uint64(i >> shift)])
        scaled = v.as_floats(_magnitude(v.load(tile, i))) * scale
        fitting = fitting - v.below(scaled, v.floats(limits[2]))
        clipped = clipped - v.below(v.floats(limits[0]), scaled)
    return count - np.int64(v.total(fitting)), v.total(clipped)
