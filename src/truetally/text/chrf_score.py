"""chrF and chrF++ as a state of integers."""

import string
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import field

from truetally.states import Readings, State, Undefined
from truetally.text.segments import References, pair_up
from truetally.version import __version__


class Chrf(State, kind="chrf"):
    """For each order, the n-grams of the hypotheses, of the references, and of both."""

    settings = ("char_order", "word_order", "beta")

    statistics: tuple[int, ...] = ()
    segments: dict[int, int] = field(default_factory=dict)
    char_order: int = 6
    word_order: int = 0
    beta: int = 2

    @property
    def score(self) -> float:
        if not self.segments:
            return Undefined("there are no segments")
        return _f_score(self.statistics, self.beta)

    @property
    def signature(self) -> str:
        nrefs = "var" if len(self.segments) > 1 else next(iter(self.segments), 0)
        return (
            f"nrefs:{nrefs}|case:mixed|eff:yes|nc:{self.char_order}|nw:{self.word_order}|space:no"
            f"|version:truetally-{__version__}"
        )

    def read(self) -> Readings:
        return {"value": self.score}


def chrf(
    hypotheses: Iterable[str],
    references: References,
    *,
    char_order: int = 6,
    word_order: int = 0,
    beta: int = 2,
) -> Chrf:
    """Count chrF's statistics. `word_order=2` gives chrF++."""

    def ngrams(text: str) -> list[Counter[Sequence[str]]]:
        words = tuple(part for word in text.split() for part in _parts(word))
        return [
            Counter(units[i : i + n] for i in range(len(units) - n + 1))
            for units, order in (("".join(text.split()), char_order), (words, word_order))
            for n in range(1, order + 1)
        ]

    state = Chrf((), {}, char_order, word_order, beta)
    for hypothesis, texts in pair_up(hypotheses, references):
        hyp = ngrams(hypothesis)
        rows = [
            tuple(
                count
                for h, r in zip(hyp, ngrams(text), strict=True)
                for count in (h.total() if r else 0, r.total(), (h & r).total())
            )
            for text in texts
        ]
        best = max(rows, key=lambda row: _f_score(row, beta))
        state += Chrf(best, {len(texts): 1}, char_order, word_order, beta)
    return state


def _parts(word: str) -> list[str]:
    if len(word) > 1 and word[-1] in string.punctuation:
        return [word[:-1], word[-1]]
    return [word[0], word[1:]] if len(word) > 1 and word[0] in string.punctuation else [word]


def _f_score(row: Sequence[int], beta: int) -> float:
    orders = [row[i : i + 3] for i in range(0, len(row), 3) if row[i] and row[i + 1]]
    if not any(both for _, _, both in orders):
        return 0.0
    precision = sum(both / hyp for hyp, _, both in orders) / len(orders)
    recall = sum(both / ref for _, ref, both in orders) / len(orders)
    return 100 * ((1 + beta**2) * precision * recall / (beta**2 * precision + recall))
