"""The Triton body: one launch for a small batch, and two for a large one.

Each program reduces its share of one group to a row of its own. Those rows are then merged in a
fixed order, so a rerun gives the same bits. Only the histogram uses atomics, on whole numbers.
"""

# Triton types this code.
# mypy: ignore-errors

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from truetally.reduce import cells as at
from truetally.reduce import plain
from truetally.reduce.transfer import upload
from truetally.states import reductions as wanted

BLOCK = 1024
# A program takes at least this many blocks, so 16,384 values need no second launch.
ROUNDS = 16
PROGRAMS = 128
# A product that is fused into a sum would round otherwise than on the host.
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}

WEIGHT, NONFINITE_WEIGHT, NEGATIVE = map(
    tl.constexpr, (at.WEIGHT, at.NONFINITE_WEIGHT, at.NEGATIVE)
)
TOTAL, RAW_TOTAL, LIMBS = map(tl.constexpr, (at.TOTAL, at.RAW_TOTAL, at.LIMBS))
FINITE, LIVE, SEEN = map(tl.constexpr, (at.FINITE, at.LIVE, at.SEEN))
CARRIES, SQUARES, WIDTH = map(tl.constexpr, (at.CARRIES, at.SQUARES, at.WIDTH))
MAXIMA, INTEGER_MAXIMA = map(tl.constexpr, (at.MAXIMA, at.INTEGER_MAXIMA))
LAST, FINITE_LAST, LAST_IS_INTEGER = map(
    tl.constexpr, (at.LAST, at.FINITE_LAST, at.LAST_IS_INTEGER)
)
SPREAD, EXTREMA, LATEST = map(tl.constexpr, (wanted.SPREAD, wanted.EXTREMA, wanted.LATEST))
LIMB_BITS, LIMB = tl.constexpr(at.LIMB_BITS), tl.constexpr(2**at.LIMB_BITS - 1)
DROPPED_BITS, HALF_BUCKETS = tl.constexpr(wanted.DROPPED_BITS), tl.constexpr(at.BUCKETS // 2)
HALF_A_BUCKET = tl.constexpr(1 << wanted.DROPPED_BITS - 1)
LOWEST, INF = tl.constexpr(-(2**63)), tl.constexpr(float("inf"))
# Where the weights come from.
UNWEIGHTED, FROM_TENSOR, ONE_INTEGER, ONE_FLOAT = map(tl.constexpr, range(4))


def reduce(
    rows: Tensor,
    counts: Tensor | None,
    values: Tensor,
    weights: Tensor | float | None,
    mask: Tensor | None,
    ids: Tensor | None,
    reductions: int,
    summed: bool,
    bins: int,
) -> None:
    """Do what `plain.reduce` does."""
    size, groups = len(values), len(rows)
    parts = min(-(-size // (BLOCK * ROUNDS)), max(PROGRAMS // 8, PROGRAMS // groups))
    share = -(-size // (parts * BLOCK)) * BLOCK
    source, weight = UNWEIGHTED, 0
    if isinstance(weights, Tensor):
        source = FROM_TENSOR
    elif weights is not None:
        source = ONE_FLOAT if isinstance(weights, float) else ONE_INTEGER
        # Triton would pass a float as float32.
        (weight,) = struct.unpack("q", struct.pack("d" if source is ONE_FLOAT else "q", weights))
        weights = None
    tensors = values, weights, mask, ids
    strides = [0 if tensor is None else tensor.stride(0) for tensor in tensors]
    partial = rows.new_empty(parts, groups, at.WIDTH)
    with torch.cuda.device_of(rows):
        _launch(
            scan,
            (groups, parts),
            *(rows, partial, counts, *tensors, *strides, weight, size, share, bins),
            *(reductions, source.value, summed, parts == 1, BLOCK),
        )
        if parts > 1:
            _launch(merge, (groups,), rows, partial, None, 0, parts, PROGRAMS, False)


def fold(held: Tensor, rows: Tensor, dropped: Tensor | None) -> None:
    """Do what `plain.fold` does."""
    with torch.cuda.device_of(rows):
        _launch(merge, (len(rows),), held, rows, dropped, held.stride(0), 1, 1, True)


def probe(device: torch.device) -> list[Tensor]:
    """Run this body and the plain one on awkward data, without waiting for either."""
    numbers = np.random.default_rng(0).lognormal(0, 3, BLOCK * ROUNDS + 999)
    numbers[:3] = math.nan, math.inf, -1e-3
    values, weights = (
        upload(numbers, device),
        upload(np.arange(len(numbers)) % 7 * (2**50 + 2**30 + 12_345), device),
    )
    one, results = weights[1:2], []
    spread = wanted.SUMS | wanted.SPREAD | wanted.EXTREMA | wanted.HISTOGRAM
    for add, sweep in ((reduce, fold), (plain.reduce, plain.fold)):
        rows = plain.constants(device).blank.repeat(6, 1)
        counts, held = rows.new_zeros(at.BUCKETS), rows.repeat(2, 1, 1)
        add(rows[:4], None, values, weights, values < 9, weights % 5, wanted.SUMS, False, 0)
        add(rows[4:5], counts, values.float(), None, None, None, spread, False, 0)
        add(rows[5:], None, one, None, None, None, wanted.EXTREMA | wanted.LATEST, False, 0)
        sweep(held, rows, one.sign())
        results += held[1], counts
    return results


def agrees(arrays: Sequence[at.Array]) -> bool:
    """Tell from the host's copies of a probe's results whether the two bodies agree."""
    ours, theirs = arrays[0].copy(), arrays[2].copy()
    for rows in (ours, theirs):  # these depend on the order of the sums, or mean nothing
        rows[:, at.SEEN] = rows[:, at.CARRIES : at.SQUARES] = rows[:4, at.SQUARES] = 0
    floats, bits = np.s_[:, : at.INTEGER_MAXIMA], np.s_[4:, at.INTEGER_MAXIMA :]
    return (
        np.allclose(ours[floats], theirs[floats], rtol=1e-10, atol=0, equal_nan=True)
        and ours[bits].tobytes() == theirs[bits].tobytes()
        and np.array_equal(arrays[1], arrays[3])
    )


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
    kernel[grid](*arguments, **OPTIONS)


@triton.jit
def _blank():
    column = tl.arange(0, WIDTH)
    row = tl.where((column >= MAXIMA) & (column < INTEGER_MAXIMA), -INF, 0.0).to(tl.float64)
    is_integer = (column >= INTEGER_MAXIMA) & (column < LAST)
    return tl.where(is_integer, tl.full((WIDTH,), LOWEST, tl.int64), _bits(row))


@triton.jit
def _bits(x):
    return x.to(tl.int64, bitcast=True)


@triton.jit
def _floats(bits):
    return bits.to(tl.float64, bitcast=True)


@triton.jit
def _put(row, cell, value):
    return tl.where(tl.arange(0, WIDTH) == cell, _bits(value), row)


@triton.jit
def _larger(a, b):
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def _largest(x):
    """The maximum along the first axis, in which NaN wins."""
    nan = tl.sum(tl.where(x != x, x, 0.0), 0)
    return tl.where(nan != nan, nan, tl.max(tl.where(x != x, -INF, x), 0))


@triton.jit
def _block(
    values, weights, mask, ids, value_stride, weight_stride, mask_stride, id_stride,
    weight, index, stop, source, summed,
):  # fmt: skip
    """Load one block. Return the terms, the weights, which are live, and the integers if any."""
    live = index < stop
    if ids is not None:
        group = tl.load(ids + index * id_stride, live, other=0).to(tl.int64)
        stray = tl.num_programs(0) - 1
        live &= tl.where((group < 0) | (group > stray), stray, group) == tl.program_id(0)
    if mask is not None:
        live &= tl.load(mask + index * mask_stride, live, other=0) != 0
    whole = tl.load(values + index * value_stride, live, other=0)
    terms = whole.to(tl.float64)
    wide = tl.full(index.shape, 1, tl.float64)
    if source != UNWEIGHTED:
        if source == FROM_TENSOR:
            whole = tl.load(weights + index * weight_stride, live, other=0)
        elif source == ONE_INTEGER:
            whole = tl.zeros(index.shape, tl.int64) + weight
        else:
            whole = _floats(tl.zeros(index.shape, tl.int64) + weight)
        wide = whole.to(tl.float64)
        live &= wide != 0
        if not summed:
            terms *= wide
        terms += wide - wide  # NaN, where the weight is not finite
    return tl.where(live, terms, 0.0), tl.where(live, wide, 0.0), live, whole


@triton.jit(do_not_specialize=["weight", "size", "share", "bins"])
def scan(
    rows,
    partial,
    counts,
    values,
    weights,
    mask,
    ids,
    value_stride,
    weight_stride,
    mask_stride,
    id_stride,
    weight: tl.int64,
    size: tl.int64,
    share: tl.int64,
    bins: tl.int64,
    reductions: tl.constexpr,
    source: tl.constexpr,
    summed: tl.constexpr,
    alone: tl.constexpr,
    block: tl.constexpr,
):
    """Reduce one share of one group into its row of `partial`, and if `alone`, on into `rows`."""
    start = tl.program_id(1).to(tl.int64) * share
    stop = tl.minimum(start + share, size)
    zero = tl.zeros((block,), tl.float64)
    total, raw, found, lived = zero, zero, zero, zero
    good_weight, bad_weight, negative = zero, zero, zero
    low, middle, high = zero, zero, zero
    top, bottom, finite_top, finite_bottom = zero - INF, zero - INF, zero - INF, zero - INF
    integer_top = tl.full((block,), LOWEST, tl.int64)
    integer_bottom = integer_top
    for first in range(start, stop, block):
        index = first + tl.arange(0, block).to(tl.int64)
        terms, wide, live, whole = _block(
            values, weights, mask, ids, value_stride, weight_stride, mask_stride, id_stride,
            weight, index, stop, source, summed,
        )  # fmt: skip
        finite = live & (terms - terms == 0)
        total += tl.where(finite, terms, 0.0)
        raw += terms
        found += finite.to(tl.float64)
        lived += live.to(tl.float64)
        if source != UNWEIGHTED:
            good_weight += tl.where(finite, wide, 0.0)
            bad_weight += tl.where(finite, 0.0, wide)
            negative += tl.where(wide < 0, wide, 0.0)
        if whole.dtype.is_int():
            integers = tl.where(finite, whole.to(tl.int64), 0)
            low += (integers & LIMB).to(tl.float64)
            middle += (integers >> LIMB_BITS & LIMB).to(tl.float64)
            high += (integers >> 2 * LIMB_BITS).to(tl.float64)
            if EXTREMA & reductions:
                integer_top = tl.where(live, tl.maximum(integer_top, integers), integer_top)
                integer_bottom = tl.where(
                    live, tl.maximum(integer_bottom, ~integers), integer_bottom
                )
        elif EXTREMA & reductions:
            top = tl.where(live, _larger(top, terms), top)
            bottom = tl.where(live, _larger(bottom, terms * -1), bottom)
            finite_top = tl.where(finite, _larger(finite_top, terms), finite_top)
            finite_bottom = tl.where(finite, _larger(finite_bottom, terms * -1), finite_bottom)
        if counts is not None:
            rounded = _bits(tl.abs(terms)) + HALF_A_BUCKET >> DROPPED_BITS
            places = tl.where(_bits(terms) < 0, rounded, rounded + HALF_BUCKETS)
            if whole.dtype.is_int():
                in_range = tl.where((integers < 0) | (integers > bins), bins, integers)
                places = tl.where(bins > 0, in_range, places)
            tl.atomic_add(counts + places, zero + 1, finite, sem="relaxed")

    row = _put(_blank(), TOTAL, tl.sum(total))
    row = _put(row, RAW_TOTAL, tl.sum(raw))
    row = _put(row, FINITE, tl.sum(found))
    row = _put(row, LIVE, tl.sum(lived))
    row = _put(row, SEEN, tl.full((), 1, tl.float64))
    row = _put(_put(row, LIMBS, tl.sum(low)), LIMBS + 1, tl.sum(middle))
    row = _put(row, LIMBS + 2, tl.sum(high))
    if source != UNWEIGHTED:
        row = _put(row, WEIGHT, tl.sum(good_weight))
        row = _put(row, NONFINITE_WEIGHT, tl.sum(bad_weight))
        row = _put(row, NEGATIVE, tl.sum(negative))
    if EXTREMA & reductions:
        row = _put(_put(row, MAXIMA, _largest(top)), MAXIMA + 1, _largest(bottom))
        row = _put(_put(row, MAXIMA + 2, tl.max(finite_top)), MAXIMA + 3, tl.max(finite_bottom))
        row = _put(row, INTEGER_MAXIMA, tl.max(integer_top))
        row = _put(row, INTEGER_MAXIMA + 1, tl.max(integer_bottom))
    if SPREAD & reductions:
        mean, squares = tl.sum(total) / tl.sum(found), zero
        for first in range(start, stop, block):
            index = first + tl.arange(0, block).to(tl.int64)
            terms, _, live, _whole = _block(
                values, weights, mask, ids, value_stride, weight_stride, mask_stride, id_stride,
                weight, index, stop, source, summed,
            )  # fmt: skip
            gaps = tl.where(live & (terms - terms == 0), terms - mean, 0.0)
            squares += gaps * gaps
        row = _put(row, SQUARES, tl.sum(squares))
    if LATEST & reductions:
        value = tl.load(values)
        row = _put(row, LAST, value.to(tl.float64))
        if value.dtype.is_int():
            row = _put(row, FINITE_LAST, value.to(tl.int64))
            row = _put(row, LAST_IS_INTEGER, tl.full((), 1, tl.float64))
        else:
            row = _put(row, FINITE_LAST, value.to(tl.float64))

    own = partial + (tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * WIDTH
    tl.store(own + tl.arange(0, WIDTH), _floats(row))
    if alone:
        tl.debug_barrier()
        merge(rows, partial, None, 0, 1, 1, False)


@triton.jit(do_not_specialize=["side_stride", "parts"])
def merge(rows, partial, dropped, side_stride, parts, most: tl.constexpr, clear: tl.constexpr):
    """Merge one group's row in each of the `parts` of `partial` into its row of `rows`."""
    column, part = tl.arange(0, WIDTH), tl.arange(0, most)
    target = rows + tl.program_id(0) * WIDTH
    if dropped is not None:
        target += tl.load(dropped) * side_stride
    sources = partial + (part.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * WIDTH
    there, is_sum = part < parts, column < CARRIES
    tile = tl.load(sources[:, None] + column[None, :], there[:, None], other=0.0)
    carries = tl.load(
        sources[:, None] + CARRIES + column[None, :], there[:, None] & is_sum[None, :], other=0.0
    )
    earlier = tl.load(target + column)

    later = tl.sum(tile, 0)
    grown = earlier + later
    arrived = grown - earlier
    lost = (earlier - (grown - arrived)) + (later - arrived)
    carried = tl.load(target + CARRIES + column, is_sum, other=0.0) + tl.sum(carries, 0) + lost

    # Each row's squares are about its own mean, and that lies off the mean of them all.
    totals = tl.load(sources + TOTAL, there, other=0.0)
    counts = tl.load(sources + FINITE, there, other=0.0)
    total, count = tl.load(target + TOTAL), tl.load(target + FINITE)
    mean = (total + tl.sum(totals)) / (count + tl.sum(counts))
    gaps, gap = totals / counts - mean, total / count - mean
    between = tl.sum(tl.where(counts > 0, gaps * gaps * counts, 0.0))
    between += tl.where(count > 0, gap * gap * count, 0.0)
    merged = tl.where(column == SQUARES, grown + between, grown)

    padded = tl.where(there[:, None], _bits(tile), _blank()[None, :])
    bits = _bits(tl.where(column < MAXIMA, merged, _larger(earlier, _largest(_floats(padded)))))
    bits = tl.where(column < INTEGER_MAXIMA, bits, tl.maximum(_bits(earlier), tl.max(padded, 0)))
    # Only a row that is alone has a latest value.
    lived = tl.sum(tl.load(sources + LIVE, there, other=0.0))
    is_newer = tl.where(column == LAST, lived, tl.sum(counts)) > 0
    bits = tl.where(column < LAST, bits, tl.where(is_newer, tl.sum(padded, 0), _bits(earlier)))

    tl.debug_barrier()  # every thread has read what any of them is about to overwrite
    tl.store(target + column, _floats(bits), is_sum | (column >= SQUARES))
    tl.store(target + CARRIES + column, carried, is_sum)
    if clear:
        tl.store(partial + tl.program_id(0) * WIDTH + column, _floats(_blank()))
