"""Counts n-grams plainly, and scores the counts as chrF. `fast.ngrams` is held to this."""

import operator
from collections import Counter
from collections.abc import Sequence

Ngrams = Counter[str]


def count_ngrams(tokens: Sequence[str], orders: int) -> list[Ngrams]:
    """Return the n-grams of each order up to `orders`, of a string or of a list of words."""
    units = tokens if isinstance(tokens, str) else [word + " " for word in tokens]
    counters, ngrams = [], units
    for n in range(orders):
        ngrams = list(map(operator.add, ngrams, units[n:])) if n else units
        counters.append(Counter(ngrams))
    return counters


def matches(hypothesis: Ngrams, reference: Ngrams) -> int:
    """Return how many n-grams are in both, none counting more often than it occurs in either.

    >>> matches(count_ngrams("aaab", 1)[0], count_ngrams("aac", 1)[0])
    2
    """
    shared = hypothesis.keys() & reference.keys()
    if hypothesis.total() == len(hypothesis):
        return len(shared)
    return sum(map(min, map(hypothesis.__getitem__, shared), map(reference.__getitem__, shared)))


def f_score(row: Sequence[int], beta_squared: float, eps_smoothing: bool) -> float:
    """Return chrF for a row of (hypothesis, reference, both) counts. Numba compiles this too.

    The operations come in sacreBLEU's order, since the last bit decides between references.
    """
    if eps_smoothing:
        # chrF++.py's own rule, which stands a tiny number in for an order without n-grams.
        tiny, f_scores = 1e-16, 0.0
        for i in range(0, len(row), 3):
            precision = row[i + 2] / row[i] if row[i] else tiny
            recall = row[i + 2] / row[i + 1] if row[i + 1] else tiny
            weighted = beta_squared * precision + recall
            f_scores += (1 + beta_squared) * precision * recall / weighted if weighted else tiny
        return 100 * f_scores / (len(row) // 3)
    precision, recall, orders = 0.0, 0.0, 0
    for i in range(0, len(row), 3):
        if row[i] and row[i + 1]:
            precision += row[i + 2] / row[i]
            recall += row[i + 2] / row[i + 1]
            orders += 1
    if not recall:
        return 0.0
    precision, recall = precision / orders, recall / orders
    return 100 * ((1 + beta_squared) * precision * recall / (beta_squared * precision + recall))
