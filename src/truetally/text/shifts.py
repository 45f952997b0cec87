"""TER's search for shifts, plainly. `fast.shifts` is held to this.

Finding the fewest edits with moves is NP-complete, so TER is defined by tercom's greedy search.
Its limits and its ways of breaking ties are part of the metric.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

LONGEST_SHIFT = 10
FARTHEST_SHIFT = 50
BEAM = 25
CANDIDATES = 1000
UNREACHED = 1 << 30

Words = list[int]
_Table = list[dict[int, int]]


class _Shift(NamedTuple):
    start: int
    length: int
    target: int


def count_edits(hypothesis: list[str], reference: list[str]) -> int:
    """Return the number of insertions, deletions, substitutions and shifts.

    >>> count_edits("on Monday it rained".split(), "it rained on Monday".split())
    1
    """
    if not hypothesis or not reference:
        return len(hypothesis) + len(reference)
    numbers: dict[str, int] = {}
    hyp, ref = ([numbers.setdefault(w, len(numbers)) for w in t] for t in (hypothesis, reference))
    shifts, budget = 0, CANDIDATES
    while True:
        table = _table(hyp, ref)
        distance = table[-1][len(ref)]
        candidates = []
        for candidate in _candidates(hyp, ref, table):
            candidates.append(candidate)
            if len(candidates) >= budget:
                return shifts + distance
        budget -= len(candidates)
        best, best_rank = None, (0, LONGEST_SHIFT + 1, 0, 0)  # only a real gain outranks this
        for shift in candidates:
            words = _shifted(hyp, shift)
            # The distance within the beam is at least the true one, and equal if the beam holds
            # every cell. That spares most of the tables.
            ties = (shift.length, -shift.start, -shift.target)
            rank = (distance - Levenshtein.distance(words, ref), *ties)
            if rank > best_rank and len(ref) >= BEAM:
                rank = (distance - _table(words, ref)[-1][len(ref)], *ties)
            if rank > best_rank:
                best, best_rank = words, rank
        if best is None:
            return shifts + distance
        hyp, shifts = best, shifts + 1


def _table(hyp: Words, ref: Words) -> _Table:
    """Return the edit distances between prefixes, for the cells in a beam along the diagonal."""
    slope = len(ref) / len(hyp)
    beam = math.ceil(slope / 2 + BEAM) if slope / 2 > BEAM else BEAM
    table = [{j: j for j in range(len(ref) + 1)}]
    for i, word in enumerate(hyp, start=1):
        diagonal, above = math.floor(i * slope), table[-1]
        row = {0: i} if diagonal <= beam else {}
        low = max(1, diagonal - beam)
        cost, corner = row.get(0, UNREACHED), above.get(low - 1, UNREACHED)
        for j in range(low, min(len(ref) + 1, diagonal + beam)):
            up = above.get(j, UNREACHED)
            row[j] = cost = min(corner + (word != ref[j - 1]), up + 1, cost + 1)
            corner = up
        table.append(row)
    return table


def _align(hyp: Words, ref: Words, table: _Table) -> tuple[list[int], list[bool], list[bool]]:
    """Return how much of `hyp` goes with each prefix of `ref`, and each side's wrong words."""
    after, hyp_wrong, ref_wrong = [0] * (len(ref) + 1), [True] * len(hyp), [True] * len(ref)
    i, j = len(hyp), len(ref)
    while i and j:
        cost, differ = table[i][j], hyp[i - 1] != ref[j - 1]
        if cost == table[i - 1].get(j - 1, UNREACHED) + differ:
            after[j] = i
            i, j = i - 1, j - 1
            hyp_wrong[i] = ref_wrong[j] = differ
        elif cost == table[i - 1].get(j, UNREACHED) + 1:
            i -= 1
        else:
            after[j] = i
            j -= 1
    return after, hyp_wrong, ref_wrong


def _candidates(hyp: Words, ref: Words, table: _Table) -> Iterator[_Shift]:
    """Yield moves of a phrase that has an error to where the reference has it, with an error."""
    after, hyp_wrong, ref_wrong = _align(hyp, ref, table)
    for h, word in enumerate(hyp):
        for r in range(max(0, h - FARTHEST_SHIFT), min(len(ref), h + FARTHEST_SHIFT + 1)):
            if word != ref[r]:
                continue
            for length in range(1, min(LONGEST_SHIFT, len(hyp) - h, len(ref) - r) + 1):
                if hyp[h + length - 1] != ref[r + length - 1]:
                    break
                mends = any(hyp_wrong[h : h + length]) and any(ref_wrong[r : r + length])
                if mends and not h < after[r + 1] <= h + length:
                    for target in dict.fromkeys(after[r : r + length + 1]):
                        yield _Shift(h, length, target)


def _shifted(words: Words, shift: _Shift) -> Words:
    start, length, target = shift
    rest = words[:start] + words[start + length :]
    at = target - length if target > start + length else target
    return rest[:at] + words[start : start + length] + rest[at:]
