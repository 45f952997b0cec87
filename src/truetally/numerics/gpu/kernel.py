"""The kernel: one launch that reads memory once and leaves the record on the device.

Each program sweeps a span in float32. If that cannot do the span justice, because it holds NaN,
inf or extreme magnitudes, or needs a mask, the program sweeps it carefully, in float64. Counts
are added to the record atomically, which is exact. Other sums and the extremes are left in a row
for each program, which the last to finish merges in order, so every run gives the same bits.
"""

# Triton types this code.
# mypy: ignore-errors

import triton
import triton.language as tl

from truetally.numerics import casts, records
from truetally.numerics.gpu import counters, quads
from truetally.numerics.gpu.rounding import (
    bits_of,
    block_scales,
    divide,
    float_of,
    nearest,
    scale_back,
)

NO_CAST, GIVEN, CEIL = map(tl.constexpr, (casts.NO_CAST, casts.GIVEN, casts.CEIL))
TOTAL, SQUARES, HIGH = map(tl.constexpr, (records.TOTAL, records.SQUARES, records.HIGH))
EXPONENTS, BINS = tl.constexpr(records.EXPONENTS), tl.constexpr(records.BINS)
INF = tl.constexpr(float("inf"))

# A program's row holds the record's fields from TOTAL up to EXPONENTS, and then its count.
ROW = tl.constexpr(16)
COUNT = tl.constexpr(records.EXPONENTS - records.TOTAL)


@triton.jit(do_not_specialize=["rounds", "mantissa_bits"])
def scan(
    source, record, rows, size, columns, rounds, scale, square_peaks,
    largest, smallest_normal, beyond, mantissa_bits,
    RULE: tl.constexpr, BLOCK: tl.constexpr, THREADS: tl.constexpr,
    RAGGED: tl.constexpr, SCALE_IN_MEMORY: tl.constexpr,
):  # fmt: skip
    """Add `source` to a record of zeros. A round is four chunks of four elements a thread."""
    scale = tl.load(scale) if SCALE_IN_MEMORY else tl.zeros((), tl.float32) + scale
    first = tl.program_id(0) * rounds * 4
    done = first < 0
    if not RAGGED:  # noqa: SIM102 (decided when compiling, unlike the next)
        if (first + rounds * 4) * (THREADS * 4) <= size:
            done = _sweep(
                source, record, rows, size, columns, first, rounds, scale, square_peaks,
                largest, smallest_normal, beyond, mantissa_bits, RULE, BLOCK, THREADS, RAGGED, False
            )  # fmt: skip
    if not done:
        _sweep(
            source, record, rows, size, columns, first, rounds, scale, square_peaks,
            largest, smallest_normal, beyond, mantissa_bits, RULE, BLOCK, THREADS, RAGGED, True
        )  # fmt: skip
    # Until the merge overwrites it, the field SQUARES counts the programs that have finished.
    tl.debug_barrier()
    if tl.atomic_add(record + SQUARES, 1.0, sem="acq_rel") == tl.num_programs(0) - 1:
        _merge(record, rows)


@triton.jit
def _load(
    source, size, columns, chunk,
    BLOCK: tl.constexpr, THREADS: tl.constexpr, RAGGED: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Return a chunk as (blocks, threads of a block, 4), which of it exists, and its blocks."""
    # Loading it flat keeps neighbouring threads on neighbouring addresses, and a block in a warp.
    offsets = chunk * (THREADS * 4) + tl.arange(0, THREADS * 4)
    exists = offsets < size
    if RAGGED:
        per_row = tl.cdiv(columns, BLOCK)
        block = chunk * (THREADS * 4 // BLOCK) + tl.arange(0, THREADS * 4) // BLOCK
        row, column = block // per_row, block % per_row * BLOCK + tl.arange(0, THREADS * 4) % BLOCK
        offsets, exists = row * columns + column, (column < columns) & (row < size // columns)
    x = tl.load(source + offsets, exists, 0) if MASKED else tl.load(source + offsets)
    if x.dtype == tl.bfloat16:
        x = float_of(x.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    x = tl.reshape(x.to(tl.float32), (THREADS * 4 // BLOCK, BLOCK // 4, 4))
    return x, tl.reshape(exists, x.shape), chunk * x.shape[0] + tl.arange(0, x.shape[0])[:, None]


@triton.jit
def _sweep(
    source, record, rows, size, columns, first, rounds, unit, square_peaks,
    largest, smallest_normal, beyond, mantissa_bits,
    RULE: tl.constexpr, BLOCK: tl.constexpr, THREADS: tl.constexpr,
    RAGGED: tl.constexpr, CAREFUL: tl.constexpr,
):  # fmt: skip
    """Add this program's span to the record, unless that takes care. Return whether it did."""
    zero = tl.zeros((THREADS * 4 // BLOCK, BLOCK // 4), tl.float32)
    wide = zero.to(tl.float64) if CAREFUL else zero
    total, magnitudes, energy, error, ratio = wide, wide, wide, wide, wide
    low, high, scale_low, scale_high = zero + INF, zero - INF, zero + INF, zero
    none = zero.to(tl.int32)
    least = (none - 1).to(tl.uint32)  # of magnitude − 1, so that zero wraps round to the top
    nans, infs, finite = zero, zero, zero
    nonzero, kept, normal, overflows, clipped = zero, zero, zero, zero, zero
    p0, p1, p2, p3, p4, p5, p6, p7 = none, none, none, none, none, none, none, none
    scale, inverse, pivot = unit, divide(tl.full((), 1, tl.float32), unit), 0.0
    if CAREFUL:  # Σ (x − pivot)² cannot cancel badly in float64 if the pivot is among the values
        x, exists, _ = _load(source, size, columns, first, BLOCK, THREADS, RAGGED, True)
        pivot = tl.max(tl.where(exists & (tl.abs(x) < INF), x, -INF))
        pivot = tl.where(pivot > -INF, pivot, 0.0).to(tl.float64)

    for turn in range(rounds):
        fours, eights = none, none
        for step in tl.static_range(4):
            chunk = first + turn * 4 + step
            x, exists, blocks = _load(source, size, columns, chunk, BLOCK, THREADS, RAGGED, CAREFUL)
            if CAREFUL:
                nans += quads.count(x != x)
                infs += quads.count(tl.abs(x) == INF)
                good = exists & (tl.abs(x) < INF)
                finite += quads.count(good)
                low = tl.minimum(low, quads.smallest(tl.where(good, x, INF)))
                high = tl.maximum(high, quads.largest(tl.where(good, x, -INF)))
                x = tl.where(good, x, 0.0)
                gap = tl.where(good, x.to(tl.float64) - pivot, 0.0)
            else:
                low, high = tl.minimum(low, quads.smallest(x)), tl.maximum(high, quads.largest(x))
                gap = x
            a = tl.abs(x)
            total += quads.total(gap)
            energy += quads.squares(gap)
            magnitudes += quads.total(a.to(wide.dtype))
            nonzero += quads.count(a > 0)
            lesser = quads.smallest((bits_of(a) - 1).to(tl.uint32))
            least = tl.minimum(least, lesser)

            p0, p1, carry = counters.add_four(p0, p1, 1 << ((bits_of(x) >> 23) & 31))
            if step % 2 == 0:
                fours = carry
            elif step == 1:
                p2, eights = counters.add(p2, fours, carry)
            else:
                p2, carry = counters.add(p2, fours, carry)
                p3, carry = counters.add(p3, eights, carry)
                p4, carry = counters.increment(p4, carry)
                p5, carry = counters.increment(p5, carry)
                p6, carry = counters.increment(p6, carry)
                p7 |= carry

            if RULE != NO_CAST:
                factor, divisor = scale, inverse
                if RULE >= CEIL:
                    if square_peaks is None:
                        peak = tl.max(quads.largest(a), 1, keep_dims=True)
                    else:
                        per_row = tl.cdiv(columns, BLOCK)
                        row = blocks // per_row
                        square = row // BLOCK * per_row + blocks % per_row
                        peak = tl.load(square_peaks + square, row < size // columns, 0.0)
                    own, undo = block_scales(peak, unit, largest, RULE)
                    amin = float_of(lesser + 1)
                    spread = peak.to(wide.dtype) / amin.to(wide.dtype)
                    ratio = tl.maximum(ratio, tl.where(amin > 0, spread, 0.0))
                    used = (amin > 0) & (own > 0)
                    scale_low = tl.where(used, tl.minimum(scale_low, own), scale_low)
                    scale_high = tl.where(used, tl.maximum(scale_high, own), scale_high)
                    factor, divisor = quads.repeat(own, a), quads.repeat(undo, a)
                scaled = a * factor
                codes = nearest(
                    tl.minimum(scaled, largest), smallest_normal, mantissa_bits, CAREFUL
                )
                back = scale_back(codes, factor, divisor, RULE, CAREFUL)
                miss = back.to(wide.dtype) - a.to(wide.dtype)
                error += quads.squares(miss)
                kept += quads.count(codes > 0)
                normal += quads.count(codes >= smallest_normal)
                if RULE != CEIL:
                    overflows += quads.count(scaled >= beyond)
                    clipped += quads.count(scaled > largest)

    slots = rounds * (THREADS * 16)
    count = _count(finite) if CAREFUL else slots
    lowest, highest, amin = tl.min(low), tl.max(high), float_of(tl.min(least) + 1)
    amax = tl.maximum(tl.maximum(-lowest, highest), 0.0)
    drift, sum_squares, sum_magnitudes = _sum(total), _sum(energy), _sum(magnitudes)
    squares = tl.where(count > 0, tl.maximum(sum_squares - drift * drift / count, 0.0), 0.0)
    sum_error, widest = _sum(error), tl.max(ratio)
    done = count >= 0
    if not CAREFUL:
        done = (sum_magnitudes < INF) & (sum_error < INF) & (widest < INF)
        done &= (amax == 0) | ((amax > 2.0**-48) & (amax < 2.0**50) & (squares * 2 >= sum_squares))
        if RULE != NO_CAST:
            done &= (sum_error > 2.0**-100) | (amin == 0) | (amin > 2.0**-38)
            done &= tl.minimum(amax * unit, largest) < 2.0**100
    if done:
        filled = _count(nonzero)
        survivors, in_range = (
            (_count(kept), _count(normal)) if RULE != NO_CAST else (filled, filled)
        )
        field = tl.arange(0, ROW)
        counts = _fields(
            field, 0, count, _count(nans), _count(infs), count - filled,
            filled - survivors, _count(overflows), _count(clipped), survivors - in_range,
        )  # fmt: skip
        tl.atomic_add(record + field, counts, counts > 0, sem="relaxed")

        smallest, greatest = (
            (tl.min(scale_low), tl.max(scale_high)) if RULE >= CEIL else (unit, unit)
        )
        row = _fields(
            field, 0, pivot * count + drift, sum_magnitudes, sum_error, squares,
            highest, -lowest, tl.where(amin > 0, -amin, -INF),
            tl.where(greatest > 0, greatest, -INF),
        )  # fmt: skip
        row += _fields(
            field, 8, -smallest, tl.where(widest > 0, widest, -INF), count, 0, 0, 0, 0, 0
        )
        tl.store(rows + tl.program_id(0) * ROW + field, row)

        last = bits_of(amax) >> 23
        if last - (bits_of(amin) >> 23) < 32:
            bins = tl.arange(0, 32)
            found = counters.totals(p0, p1, p2, p3, p4, p5, p6, p7)
            found -= tl.where(bins == 0, slots - filled, 0)
            target = record + EXPONENTS + last - ((last - bins) & 31)
            tl.atomic_add(target, found.to(tl.float64), found > 0, sem="relaxed")
        else:
            _wide_histogram(source, record, size, columns, first, rounds, BLOCK, THREADS, RAGGED)
    return done


@triton.jit
def _wide_histogram(
    source, record, size, columns, first, rounds,
    BLOCK: tl.constexpr, THREADS: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    """Count the exponents of a span in which they lie too far apart to be told modulo 32."""
    bins = tl.arange(0, 256)
    found = tl.zeros((256,), tl.int32)
    for chunk in range(first, first + rounds * 4):
        x, _, _ = _load(source, size, columns, chunk, BLOCK, THREADS, RAGGED, True)
        fields = tl.where(x == 0, BINS, (bits_of(x) >> 23) & 255)
        found += tl.histogram(tl.reshape(fields, (THREADS * 4,)), 256)
    some = (found > 0) & (bins < BINS)
    tl.atomic_add(record + EXPONENTS + bins, found.to(tl.float64), some, sem="relaxed")


@triton.jit
def _merge(record, rows):
    field, batch = tl.arange(0, ROW), tl.arange(0, 128)
    # Other programs wrote the rows, so the loads must pass by this multiprocessor's cache.
    count = tl.load(rows + COUNT, cache_modifier=".cg")
    pivot = tl.where(count > 0, tl.load(rows, cache_modifier=".cg") / count, 0.0)
    adds = field < HIGH - TOTAL
    merged = tl.zeros((128, ROW), tl.float64) + tl.where(adds, 0.0, -INF)[None, :]
    between, drift, finite = (
        tl.zeros((128,), tl.float64), tl.zeros((128,), tl.float64), tl.zeros((128,), tl.float64)
    )  # fmt: skip
    for start in range(0, tl.num_programs(0), 128):
        exists = start + batch < tl.num_programs(0)
        at = rows + (start + batch) * ROW
        row = tl.load(at[:, None] + field[None, :], exists[:, None], 0.0, cache_modifier=".cg")
        both = tl.where(adds[None, :], merged + row, tl.maximum(merged, row))
        merged = tl.where(exists[:, None], both, merged)
        counts = tl.load(at + COUNT, exists, 0.0, cache_modifier=".cg")
        gap = tl.load(at, exists, 0.0, cache_modifier=".cg") - pivot * counts
        between += tl.where(counts > 0, gap * gap / counts, 0.0)
        drift += gap
        finite += counts
    shift, everything = tl.sum(drift), tl.sum(finite)
    spread = tl.where(everything > 0, tl.sum(between) - shift * shift / everything, 0.0)
    result = tl.where(adds, tl.sum(merged, 0), tl.max(merged, 0))
    result += tl.where(field == SQUARES - TOTAL, tl.maximum(spread, 0.0), 0.0)
    tl.store(record + TOTAL + field, result, field < COUNT)


@triton.jit
def _sum(x):
    return tl.sum(x.to(tl.float64))


@triton.jit
def _count(x):
    return tl.sum(x.to(tl.int32))


@triton.jit
def _fields(field, start: tl.constexpr, a, b, c, d, e, f, g, h):
    """Lay eight scalars out from `start` on, in a vector of zeros."""
    row = tl.zeros(field.shape, tl.float64)
    row = tl.where(field == start, a, tl.where(field == start + 1, b, row))
    row = tl.where(field == start + 2, c, tl.where(field == start + 3, d, row))
    row = tl.where(field == start + 4, e, tl.where(field == start + 5, f, row))
    return tl.where(field == start + 6, g, tl.where(field == start + 7, h, row))
