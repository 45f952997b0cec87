"""TER's search for shifts: `truetally.text.shifts`, on arrays that are allocated once.

The table of distances keeps only the beam. Cell (i, j) is `cells[rows[i, _ORIGIN] + j]`, and each
row has a margin of unreached cells wherever the next row will look.
"""

import math

import numpy as np

from truetally.text.fast import compiled
from truetally.text.fast.tokens import Numbers, Tokens
from truetally.text.segments import Integers
from truetally.text.shifts import BEAM, CANDIDATES, FARTHEST_SHIFT, LONGEST_SHIFT, UNREACHED

_LOW, _HIGH, _ORIGIN = range(3)


def count_edits(tokens: Tokens) -> Integers:
    """Return each segment's fewest edits."""
    size = int(np.diff(tokens.bounds).max()) + 2
    edits = np.empty(len(tokens.first) - 1, np.int64)
    # A row is as wide as the beam plus the slope, twice over, and the slopes add up to one length.
    tables = np.empty((2, size * (2 * BEAM + 12)), np.int32)
    lists = np.empty((5, size), np.int32)
    _fewest_edits(*tokens, np.empty((size, 3), np.int64), tables, lists, edits)
    return edits


@compiled
def _lay_out(hyp_length: int, ref_length: int, rows: Integers, tables: Numbers) -> None:
    slope = ref_length / hyp_length
    beam = math.ceil(slope / 2 + BEAM) if slope / 2 > BEAM else BEAM
    rows[0, _LOW], rows[0, _HIGH] = 0, ref_length + 1
    for i in range(1, hyp_length + 1):
        diagonal = math.floor(i * slope)
        rows[i, _LOW] = max(0, diagonal - beam)
        rows[i, _HIGH] = min(ref_length + 1, diagonal + beam)
    used = 0
    for i in range(hyp_length + 1):
        rows[i, _ORIGIN] = used + 1 - rows[i, _LOW]
        used = rows[i, _ORIGIN] + max(rows[i, _HIGH], rows[min(i + 1, hyp_length), _HIGH])
    for cell in range(used):
        tables[0, cell] = tables[1, cell] = UNREACHED
    for j in range(ref_length + 1):
        tables[0, rows[0, _ORIGIN] + j] = j


@compiled
def _distance(
    hyp: Numbers, ref: Numbers, kept: int, rows: Integers, known: Numbers, cells: Numbers
) -> int:
    """Fill `cells` below row `kept`, which comes from `known`, and return the last cell."""
    for j in range(rows[kept, _LOW], rows[kept, _HIGH]):
        cells[rows[kept, _ORIGIN] + j] = known[rows[kept, _ORIGIN] + j]
    for i in range(kept + 1, len(hyp) + 1):
        word, low, here, above = hyp[i - 1], rows[i, _LOW], rows[i, _ORIGIN], rows[i - 1, _ORIGIN]
        cost = UNREACHED
        if low == 0:
            cells[here] = cost = i
            low = 1
        for j in range(low, rows[i, _HIGH]):
            corner = cells[np.uint64(above + j - 1)] + (word != ref[np.uint64(j - 1)])
            cost = min(min(corner, cells[np.uint64(above + j)] + 1), cost + 1)
            cells[np.uint64(here + j)] = cost
    return int(cells[rows[len(hyp), _ORIGIN] + len(ref)])


@compiled
def _shift(words: Numbers, start: int, length: int, target: int, shifted: Numbers) -> int:
    """Move a phrase, and return how many leading words stay as they were."""
    at = min(target - length if target > start + length else target, len(words) - length)
    for i in range(len(words)):
        if at <= i < at + length:
            shifted[i] = words[start + i - at]
        else:
            rest = i if i < at else i - length
            shifted[i] = words[rest if rest < start else rest + length]
    return min(at, start)


@compiled
def _align(hyp: Numbers, ref: Numbers, rows: Integers, cells: Numbers, lists: Numbers) -> None:
    """Fill the last three `lists` with what the plain `_align` returns."""
    after, hyp_wrong, ref_wrong = lists[2], lists[3], lists[4]
    for k in range(max(len(hyp), len(ref)) + 1):
        after[k], hyp_wrong[k], ref_wrong[k] = 0, 1, 1
    i, j = len(hyp), len(ref)
    while i and j:
        cost, above = cells[rows[i, _ORIGIN] + j], rows[i - 1, _ORIGIN] + j
        differ = hyp[i - 1] != ref[j - 1]
        if cost == cells[above - 1] + differ:
            after[j] = i
            i, j = i - 1, j - 1
            hyp_wrong[i] = ref_wrong[j] = differ
        elif cost == cells[above] + 1:
            i -= 1
        else:
            after[j] = i
            j -= 1


@compiled
def _search(hyp: Numbers, ref: Numbers, rows: Integers, tables: Numbers, lists: Numbers) -> int:
    """Return the edits for one reference. `hyp` is shifted in place."""
    cells, trial, shifted = tables[0], tables[1], lists[1][: len(hyp)]
    after, hyp_wrong, ref_wrong = lists[2], lists[3], lists[4]
    _lay_out(len(hyp), len(ref), rows, tables)
    # With a literal 0, Numba would compile each callee a second time, for that very value.
    zero = len(hyp) * 0
    shifts, tried, kept = 0, 0, zero
    while True:
        distance = _distance(hyp, ref, kept, rows, cells, cells)
        _align(hyp, ref, rows, cells, lists)
        gain = best_length = best_start = best_target = zero
        for h in range(len(hyp)):
            for r in range(max(0, h - FARTHEST_SHIFT), min(len(ref), h + FARTHEST_SHIFT + 1)):
                hyp_errors = ref_errors = 0
                for length in range(1, min(LONGEST_SHIFT, len(hyp) - h, len(ref) - r) + 1):
                    if hyp[h + length - 1] != ref[r + length - 1]:
                        break
                    hyp_errors += hyp_wrong[h + length - 1]
                    ref_errors += ref_wrong[r + length - 1]
                    if not hyp_errors or not ref_errors or h < after[r + 1] <= h + length:
                        continue
                    for k in range(r, r + length + 1):
                        target = zero + after[k]
                        if k > r and target == after[k - 1]:
                            continue
                        tried += 1
                        if tried >= CANDIDATES:
                            return shifts + distance
                        same = _shift(hyp, h, length, target, shifted)
                        saved = distance - _distance(shifted, ref, same, rows, cells, trial)
                        # Starts only grow, so an earlier one keeps its tie.
                        wins_tie = length > best_length or (
                            length == best_length and h == best_start and target < best_target
                        )
                        if saved > gain or (saved == gain and wins_tie):
                            gain, best_length, best_start, best_target = saved, length, h, target
        if gain == 0:
            return shifts + distance
        kept = _shift(hyp, best_start, best_length, best_target, shifted)
        for i in range(len(hyp)):
            hyp[i] = shifted[i]
        shifts += 1


@compiled
def _fewest_edits(
    numbers: Numbers,
    bounds: Integers,
    first: Integers,
    rows: Integers,
    tables: Numbers,
    lists: Numbers,
    edits: Integers,
) -> None:
    for segment in range(len(edits)):
        origin = bounds[first[segment]]
        hyp = lists[0][: bounds[first[segment] + 1] - origin]
        edits[segment] = UNREACHED
        for text in range(first[segment] + 1, first[segment + 1]):
            ref = numbers[bounds[text] : bounds[text + 1]]
            for i in range(len(hyp)):
                hyp[i] = numbers[origin + i]
            empty = not len(hyp) or not len(ref)
            found = len(hyp) + len(ref) if empty else _search(hyp, ref, rows, tables, lists)
            edits[segment] = min(edits[segment], found)
