"""The kernel: reads memory once, a tile at a time, and adds each tile to the record.

Tiles take the vector passes. One that float32 sums cannot do justice to, because it holds NaN,
inf or extreme magnitudes, is done again element by element in float64, as are the ends of rows.
"""

# Numba types this code.
# mypy: ignore-errors

import math

import numpy as np
from numba import carray

from truetally.kernels import kernel
from truetally.numerics import records as r
from truetally.numerics.casts import CEIL, GIVEN, NO_CAST
from truetally.numerics.cpu import tiles
from truetally.numerics.cpu.tiles import STRIDE, TILE, bits_of, part
from truetally.numerics.cpu.vectors import pointer
from truetally.numerics.scales import FLOAT32_MAX

_SMALLEST_NORMAL = 2.0**-126
_BLOCKS = TILE // 16 + 8


@kernel(error_model="numpy")
def scan(address, itemsize, size, columns, rule, scale, block, square_peaks, limits, record):
    """Fill `record` from `size` float32 or bfloat16 elements, in rows of `columns`.

    `square_peaks` has the amax of each square block, or is empty.
    """
    singles = carray(pointer(address), size, np.float32)
    halves = carray(pointer(address), size, np.uint16)
    tile, exponents = np.empty(TILE, np.float32), np.empty(TILE, np.uint8)
    peaks, floors = np.zeros(8 * _BLOCKS, np.float32), np.zeros(8 * _BLOCKS, np.uint32)
    scales, inverses = np.empty(_BLOCKS, np.float32), np.empty(_BLOCKS, np.float32)
    for field in range(r.WIDTH):
        record[field] = -np.inf if r.HIGH <= field < r.EXPONENTS else 0.0
    shift = int(math.log2(block)) if rule >= CEIL else 62  # from an element's index to its scale's
    scales[0], inverses[0] = scale, 1 / scale
    if rule == GIVEN:
        record[r.SCALE_HIGH], record[r.MINUS_SCALE_LOW] = scale, -scale
    divides = rule == GIVEN and bits_of(scale) & tiles.MANTISSA != 0
    whole, zero = columns - columns % max(STRIDE, block), np.float32(0)
    for row in range(size // columns):
        column = 0
        while column < columns:
            start = row * columns + column
            count = min(TILE, whole - column) if column < whole else columns - whole
            extremes, total, magnitudes, energy = (zero, zero, zero), 0.0, np.nan, 0.0
            if column < whole:
                extremes, total, magnitudes, energy = (
                    tiles.survey(singles, start, count, tile, exponents)
                    if itemsize == 4
                    else tiles.survey(halves, start, count, tile, exponents)
                )
            else:
                for i in range(count):
                    if itemsize == 4:
                        tile[i] = singles[start + i]
                    else:
                        tile[i] = np.uint32(halves[start + i] << 16).view(np.float32)
            amax = max(-extremes[0], extremes[1])
            tame = math.isfinite(magnitudes) and (amax == 0 or 2.0**-48 < amax < 2.0**50)
            if rule >= CEIL:
                blocks = (count + block - 1) >> shift
                if tame:
                    tiles.block_extremes(tile, count, block, peaks, floors)
                else:
                    _finite_extremes(tile, count, block, peaks, floors)
                if square_peaks.size:
                    for i in range(blocks):
                        peaks[i] = square_peaks[row >> shift, (column >> shift) + i]
                tiles.block_scales(
                    peaks, floors, blocks, rule, scale, limits, scales, inverses, record
                )
            error, top, flushed, small = 0.0, zero, 0, 0
            if tame and rule != NO_CAST:
                ahead = address + (start + count) * itemsize
                job = tile, count, scales, inverses, shift, limits, ahead, itemsize
                error, top, flushed, small = (
                    tiles.cast_dividing(*job) if divides else tiles.cast_multiplying(*job)
                )
                vanished = error < 2.0**-110 and 0 < extremes[2] < 2.0**-38
                tame = not vanished and min(top, limits[0]) < 2.0**100
            if tame:
                zeros = _add_values(tile, exponents, count, extremes, total, energy, record)
                record[r.MAGNITUDES] += magnitudes
                if rule != NO_CAST:
                    record[r.ERROR] += error
                    record[r.UNDERFLOWS] += flushed - zeros
                    record[r.SUBNORMALS] += small - flushed
                if top > limits[0]:
                    overflows, clipped = tiles.count_large(tile, count, scales, shift, limits)
                    record[r.OVERFLOWS] += overflows
                    record[r.CLIPPED] += clipped
            else:
                _add_values_slowly(tile, count, record)
                if rule != NO_CAST:
                    _add_cast_slowly(tile, count, rule, scales, inverses, shift, limits, record)
            column += count


@part
def _add_moments(count, total, squares, low, high, record):
    before = record[r.FINITE]
    if before:
        gap = total / count - record[r.TOTAL] / before
        squares += gap * gap * (before * count / (before + count))
    record[r.FINITE] += count
    record[r.TOTAL] += total
    record[r.SQUARES] += squares
    record[r.HIGH] = max(record[r.HIGH], high)
    record[r.MINUS_LOW] = max(record[r.MINUS_LOW], -low)


@part
def _add_values(tile, exponents, count, extremes, total, energy, record):
    """Add what the survey found, with the histogram. Return the number of zeros."""
    low, high, amin = extremes
    squares = energy - total * total / count
    if squares < energy / 2:
        total, squares = tiles.centred(tile, count, total / count)
    _add_moments(count, total, squares, low, high, record)
    zeros = count
    if amin > 0:
        record[r.MINUS_AMIN] = max(record[r.MINUS_AMIN], -amin)
        lowest, highest = np.int64(bits_of(amin) >> 23), np.int64(bits_of(max(-low, high)) >> 23)
        zeros -= tiles.count_exponents(exponents, count, max(lowest, 1), highest, record)
        if amin < _SMALLEST_NORMAL:
            subnormal = zeros - np.int64(tiles.count_zeros(tile, count))
            record[r.EXPONENTS] += subnormal
            zeros -= subnormal
    record[r.ZEROS] += zeros
    return zeros


@part
def _finite_extremes(tile, count, block, peaks, floors):
    for start in range(0, count, block):
        peak, least = np.float32(0), np.float32(np.inf)
        for i in range(start, min(start + block, count)):
            if 0 < abs(tile[i]) < np.inf:
                peak, least = max(peak, abs(tile[i])), min(least, abs(tile[i]))
        peaks[start // block] = peak
        floors[start // block] = bits_of(least) - 1 if peak else 0xFFFFFFFF


@part
def _add_values_slowly(tile, count, record):
    finite, total, magnitudes, low, high, amin = 0, 0.0, 0.0, np.inf, -np.inf, np.inf
    for i in range(count):
        value = np.float64(tile[i])
        if not math.isfinite(value):
            record[r.NANS if math.isnan(value) else r.INFS] += 1
            continue
        finite, total, magnitudes = finite + 1, total + value, magnitudes + abs(value)
        low, high = min(low, value), max(high, value)
        if value:
            amin = min(amin, abs(value))
            record[r.EXPONENTS + (bits_of(abs(value)) >> 23)] += 1
        else:
            record[r.ZEROS] += 1
    if finite:
        mean, squares = total / finite, 0.0
        for i in range(count):
            if math.isfinite(tile[i]):
                squares += (tile[i] - mean) ** 2
        _add_moments(finite, total, squares, low, high, record)
        record[r.MAGNITUDES] += magnitudes
        record[r.MINUS_AMIN] = max(record[r.MINUS_AMIN], -amin)


@part
def _add_cast_slowly(tile, count, rule, scales, inverses, shift, limits, record):
    largest, smallest_normal, beyond, mantissa_bits = limits
    headroom = np.float64(1 << 52 - mantissa_bits)
    error, underflows, overflows, clipped, subnormals = 0.0, 0, 0, 0, 0
    for i in range(count):
        magnitude, scale = abs(tile[i]), scales[i >> shift]
        if not 0 < magnitude < np.inf:
            continue
        scaled = magnitude * scale
        held = min(np.float64(scaled), largest)
        binade = np.uint32(bits_of(held) & tiles.EXPONENT).view(np.float32)
        large = max(np.float64(binade), smallest_normal) * headroom
        code = np.float32((held + large) - large)
        back = code / scale if rule == GIVEN else code * inverses[i >> shift]
        error += (min(np.float64(back), FLOAT32_MAX) - magnitude) ** 2
        underflows += code == 0
        overflows += scaled >= beyond
        clipped += scaled > largest
        subnormals += (code > 0) & (code < smallest_normal)
    record[r.ERROR] += error
    record[r.UNDERFLOWS] += underflows
    record[r.OVERFLOWS] += overflows
    record[r.CLIPPED] += clipped
    record[r.SUBNORMALS] += subnormals
