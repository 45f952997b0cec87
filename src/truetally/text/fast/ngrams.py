"""Counts the n-grams that hypotheses share with references, without ever building an n-gram.

An n-gram is the pair of its first n − 1 tokens' number and its last token, and its own number is
its slot in a hash table of such pairs. So numbers never collide, and a reference's n-gram whose
start had no match is not even looked up.
"""

import numpy as np

from truetally.kernels import kernel
from truetally.text.fast.tokens import Numbers, Tokens, table_size
from truetally.text.ngrams import f_score
from truetally.text.segments import Integers

_f_score = kernel()(f_score)
_SPARSENESS = 4  # slots for each n-gram: a collision costs a mispredicted branch


def count_matches(tokens: Tokens, orders: int, pooled: bool) -> Integers:
    """Return clipped matches by text and order, at the texts that are references.

    If `pooled`, a reference is credited only with what the segment's earlier ones did not match,
    so that they add up to BLEU's count.
    """
    matches = np.zeros((len(tokens.bounds) - 1, orders), np.int64)
    longest = int(np.diff(tokens.bounds[tokens.first]).max())
    size = table_size(_SPARSENESS * int(np.diff(tokens.bounds)[tokens.first[:-1]].max()))
    scratch = np.empty(size, np.int64), np.empty((size, 4), np.int32), np.empty(longest, np.int32)
    _match(*tokens, pooled, *scratch, matches)
    return matches


@kernel()
def _match(
    numbers: Numbers,
    bounds: Integers,
    first: Integers,
    pooled: bool,
    keys: Integers,
    tallies: Numbers,
    grams: Numbers,
    matches: Integers,
) -> None:
    """`grams` holds the number of the n-gram that starts at each of a segment's tokens, or −1.

    A slot's `tallies` are its count in the hypothesis, the reference that last had it, its count
    there, and the highest count that has been credited.
    """
    for segment in range(len(first) - 1):
        origin = bounds[first[segment]]
        hyp_length = bounds[first[segment] + 1] - origin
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
                    place = np.uint64((key * 0x2545F4914F6CDD1D >> 36) & mask)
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


@kernel()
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
