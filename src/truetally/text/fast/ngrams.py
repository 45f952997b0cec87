"""Counts the n-grams that hypotheses share with references, without ever building an n-gram.

Sentences take `_match_bits`, which is quicker but quadratic. Documents take `_match_hashed`.
"""

import numpy as np

from truetally.text.fast import compiled
from truetally.text.fast.tokens import SCRAMBLE, Numbers, Tokens, table_size
from truetally.text.ngrams import f_score
from truetally.text.segments import Integers

_f_score = compiled(f_score)
_BITS = 62  # positions in an int64, short of its sign
_SLOTS = 512
_LONGEST_SENTENCE = 400
_SPARSENESS = 4  # slots for each n-gram: a collision costs a mispredicted branch


def count_matches(tokens: Tokens, orders: int, pooled: bool) -> Integers:
    """Return clipped matches by text and order, at the texts that are references.

    If `pooled`, a reference is credited only with what the segment's earlier ones did not match,
    so that they add up to BLEU's count.
    """
    matches = np.zeros((len(tokens.bounds) - 1, orders), np.int64)
    starts = tokens.bounds[tokens.first]
    longest = int((starts[1:] - starts[:-1]).max())
    limit = _LONGEST_SENTENCE if orders <= _BITS // 2 else 0
    table, lists = np.empty((2, _SLOTS), np.int64), np.empty((4, longest + orders), np.int64)
    _match_bits(*tokens, pooled, limit, table, lists, matches)
    size = table_size(_SPARSENESS * longest)
    scratch = np.empty(size, np.int64), np.empty((size, 4), np.int32), np.empty(longest, np.int32)
    _match_hashed(*tokens, pooled, limit, *scratch, matches)
    return matches


@compiled
def _match_bits(
    numbers: Numbers,
    bounds: Integers,
    first: Integers,
    pooled: bool,
    limit: int,
    table: Integers,
    lists: Integers,
    matches: Integers,
) -> None:
    """Match hypotheses of up to `limit` tokens, a machine word of positions at a time.

    Each n-gram of a reference claims the first unclaimed position at which the hypothesis has it.
    That clips the counts, and references that have the same n-gram claim the same positions.
    """
    orders, keys, positions = matches.shape[1], table[0], table[1]
    of_token, of_ngram, claimed, credited = lists[0], lists[1], lists[2], lists[3]
    stride = _BITS + 1 - orders  # windows overlap, so that each n-gram lies whole in one
    for segment in range(len(first) - 1):
        hyp = numbers[bounds[first[segment]] : bounds[first[segment] + 1]]
        origin = bounds[first[segment] + 1]
        refs = numbers[origin : bounds[first[segment + 1]]]
        if len(hyp) > limit:
            continue
        claimed[: len(refs)] = 0  # a bit for each order
        for start in range(0, len(hyp), stride):
            positions[:] = 0
            credited[:orders] = 0
            for bit in range(min(_BITS, len(hyp) - start)):
                slot = _slot(hyp[start + bit], keys, positions)
                keys[slot] = hyp[start + bit]
                positions[slot] |= 1 << bit
            for at in range(len(refs)):
                of_token[at] = positions[_slot(refs[at], keys, positions)]
                of_ngram[at] = (1 << stride) - 1
            for text in range(first[segment] + 1, first[segment + 1]):
                begin, end = bounds[text] - origin, bounds[text + 1] - origin
                for n in range(orders):
                    free, found, fresh = -1, 0, ~credited[n]
                    for place in range(begin, end - n):
                        here = np.uint64(place)
                        of_ngram[here] &= of_token[np.uint64(place + n)] >> n
                        open_to = of_ngram[here] & ((claimed[here] >> n & 1) - 1) & free
                        claim = open_to & -open_to
                        free ^= claim
                        claimed[here] |= (claim != 0) << n
                        found += claim & fresh != 0
                    credited[n] |= ~free * pooled
                    matches[text, n] += found


@compiled
def _slot(number: int, keys: Integers, positions: Integers) -> int:
    """Return the token's slot, or the empty one that it would take."""
    slot = (number ^ number >> 9) & (_SLOTS - 1)
    while (positions[slot] != 0) & (keys[slot] != number):
        slot = (slot + 1) & (_SLOTS - 1)
    return slot


@compiled
def _match_hashed(
    numbers: Numbers,
    bounds: Integers,
    first: Integers,
    pooled: bool,
    limit: int,
    keys: Integers,
    tallies: Numbers,
    grams: Numbers,
    matches: Integers,
) -> None:
    """Match hypotheses of more than `limit` tokens.

    An n-gram is the pair of its first n − 1 tokens' number and its last token, and its own number
    is its slot in a hash table of such pairs. So numbers never collide.

    `grams` holds the number of the n-gram that starts at each of a segment's tokens, or −1.
    A slot's `tallies` are its count in the hypothesis, the reference that last had it, its count
    there, and the highest count that has been credited.
    """
    for segment in range(len(first) - 1):
        origin = bounds[first[segment]]
        hyp_length = bounds[first[segment] + 1] - origin
        if hyp_length <= limit:
            continue
        mask = 0
        while mask < _SPARSENESS * hyp_length:
            mask = 2 * mask + 1
        for at in range(bounds[first[segment + 1]] - origin):
            grams[at] = 0
        for n in range(min(matches.shape[1], hyp_length)):
            for slot in range(mask + 1):
                keys[slot] = -1
            for text in range(first[segment], first[segment + 1]):
                is_hypothesis, found = text == first[segment], 0
                for at in range(bounds[text] - origin, bounds[text + 1] - origin - n):
                    prefix = grams[np.uint64(at)]
                    if prefix < 0:
                        continue
                    key = np.int64(prefix) << 32 | numbers[np.uint64(origin + at + n)]
                    place = np.uint64((key * SCRAMBLE >> 36) & mask)
                    while keys[place] != key and keys[place] >= 0:
                        place = np.uint64((np.int64(place) + 1) & mask)
                    known = keys[place] == key
                    if is_hypothesis:
                        keys[place] = key
                        tallies[place, 0] = tallies[place, 0] * known + 1
                        tallies[place, 1] = tallies[place, 3] = 0
                    elif known:
                        seen = tallies[place, 2] * (tallies[place, 1] == text) + 1
                        tallies[place, 1], tallies[place, 2] = text, seen
                        credit = (seen <= tallies[place, 0]) & (seen > tallies[place, 3])
                        tallies[place, 3] += credit & pooled
                        found += credit
                    grams[np.uint64(at)] = np.int32(place) if is_hypothesis or known else -1
                matches[text, n] = found


@compiled
def find_best(
    rows: Integers, first: Integers, beta_squared: float, eps_smoothing: bool, best: Integers
) -> None:
    """Fill `best` with each segment's first reference that has the highest chrF."""
    for segment in range(len(best)):
        highest = -1.0
        for text in range(first[segment] + 1, first[segment + 1]):
            score = _f_score(rows[text], beta_squared, eps_smoothing)
            if score > highest:
                highest, best[segment] = score, text
