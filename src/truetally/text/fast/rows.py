"""Each metric's rows, from the kernels."""

import numpy as np

from truetally.text.fast.ngrams import count_matches, find_best
from truetally.text.fast.tokens import tokenize
from truetally.text.segments import Batch, Integers


def bleu_rows(batch: Batch, tokenizer: str, orders: int) -> Integers:
    """Return both lengths, then the matched and the total n-grams of each order."""
    tokens = tokenize(batch, tokenizer)
    lengths, hyps = np.diff(tokens.bounds), tokens.first[:-1]
    # Twice the distance, plus one if longer: the least of these is the closest, then the shortest.
    surplus = lengths - np.repeat(lengths[hyps], batch.nrefs + 1)
    remoteness = 2 * np.abs(surplus) + (surplus > 0)
    remoteness[hyps] = np.iinfo(np.int64).max
    distance, longer = np.divmod(np.minimum.reduceat(remoteness, hyps), 2)
    closest = lengths[hyps] + np.where(longer, distance, -distance)
    counts = np.add.reduceat(count_matches(tokens, orders, pooled=True), hyps)
    return np.column_stack((lengths[hyps], closest, counts, _totals(lengths[hyps], orders)))


def chrf_rows(
    batch: Batch, orders: dict[str, int], beta_squared: float, eps_smoothing: bool
) -> Integers:
    """Return three counts for each order of each tokeniser, against the best reference."""
    parts = []
    for tokenizer, highest in orders.items():
        if highest:
            tokens = tokenize(batch, tokenizer)
            totals = _totals(np.diff(tokens.bounds), highest)
            hyp_totals = np.repeat(totals[tokens.first[:-1]], batch.nrefs + 1, axis=0)
            matches = count_matches(tokens, highest, pooled=False)
            triples = np.stack((hyp_totals * (totals > 0), totals, matches), axis=-1)
            parts.append(triples.reshape(len(totals), -1))
    rows, best = np.hstack(parts), np.empty(len(batch.nrefs), np.int64)
    find_best(rows, tokens.first, float(beta_squared), eps_smoothing, best)
    return rows.take(best, axis=0)


def ter_rows(batch: Batch) -> Integers:
    """Return the fewest edits, and the words of all the references."""
    from truetally.text.fast.shifts import count_edits  # it brings rapidfuzz, which BLEU can spare

    tokens = tokenize(batch, "none")
    ref_words = tokens.bounds[tokens.first[1:]] - tokens.bounds[tokens.first[:-1] + 1]
    return np.column_stack((count_edits(tokens), ref_words))


def _totals(lengths: Integers, orders: int) -> Integers:
    totals: Integers = np.maximum(lengths[:, None] - np.arange(orders), 0)
    return totals
