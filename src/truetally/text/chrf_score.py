"""chrF and chrF++."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from truetally.text.counting import total
from truetally.text.metric import TextMetric, whole_number
from truetally.text.ngrams import Ngrams, count_ngrams, f_score, matches
from truetally.text.segments import Batch, Integers, References
from truetally.text.tokenizers import tokenize_chrf


class Chrf(TextMetric, kind="chrf"):
    """chrF's sufficient statistics.

    For each character order and then each word order, `statistics` holds three counts: the
    n-grams of the hypotheses, of the references, and of both.
    """

    settings = ("char_order", "word_order", "beta", "lowercase", "whitespace", "eps_smoothing")
    _plain_seconds = 9e-7

    statistics: tuple[int, ...] = ()
    char_order: int = 6
    word_order: int = 0
    beta: float = 2
    lowercase: bool = False
    whitespace: bool = False
    eps_smoothing: bool = False

    @property
    def name(self) -> str:
        return f"chrF{self.beta:g}{'+' * self.word_order}"

    def _score(self) -> float:
        return self._f_score(self.statistics)

    def _f_score(self, row: Sequence[int]) -> float:
        return f_score(row, self.beta**2, self.eps_smoothing)

    def _signed(self) -> dict[str, object]:
        return {
            "case": "lc" if self.lowercase else "mixed",
            "eff": not self.eps_smoothing,
            "nc": self.char_order,
            "nw": self.word_order,
            "space": self.whitespace,
        }

    def _fields_of(self, row: list[int], nrefs: int) -> dict[str, Any]:
        return {"statistics": tuple(row)}

    def _rows(self, batch: Batch, fast: bool) -> Integers:
        if self.lowercase:
            batch = batch.map(str.lower)
        if fast:
            from truetally.text.fast.rows import chrf_rows

            orders = {"every" if self.whitespace else "char": self.char_order}
            orders["chrf"] = self.word_order
            return chrf_rows(batch, orders, self.beta**2, self.eps_smoothing)
        return np.array([self._best_row(hyp, refs) for hyp, refs in batch], np.int64)

    def _best_row(self, hypothesis: str, references: list[str]) -> list[int]:
        hyp, rows = self._ngrams(hypothesis), []
        for reference in references:
            row = []
            for ours, theirs in zip(hyp, self._ngrams(reference), strict=True):
                row += [ours.total() if theirs else 0, theirs.total(), matches(ours, theirs)]
            rows.append(row)
        return max(rows, key=self._f_score)

    def _ngrams(self, text: str) -> list[Ngrams]:
        characters = text if self.whitespace else "".join(text.split())
        words = tokenize_chrf(text) if self.word_order else []
        return count_ngrams(characters, self.char_order) + count_ngrams(words, self.word_order)


def chrf(
    hypotheses: Iterable[str],
    references: References,
    *,
    char_order: int = 6,
    word_order: int = 0,
    beta: float = 2,
    lowercase: bool = False,
    whitespace: bool = False,
    eps_smoothing: bool = False,
    remove_subwords: str | None = None,
    force: bool = False,
) -> Chrf:
    """Count chrF's statistics, against each segment's best reference. `word_order=2` is chrF++.

    The arguments are as for `bleu`, and the options are those of sacreBLEU's `CHRF`.

    >>> print(chrf(["a cat, sat"], ["the cat sat"], word_order=2))
    chrF2++ = 26.58
    """
    if not 0 <= beta <= 1000:
        raise ValueError(f"beta is {beta}; it must be from 0 to 1,000")
    blank = Chrf(
        char_order=whole_number("char_order", char_order, least=0 if word_order else 1),
        word_order=whole_number("word_order", word_order, least=0),
        beta=int(beta) if beta == int(beta) else float(beta),
        lowercase=bool(lowercase),
        whitespace=bool(whitespace),
        eps_smoothing=bool(eps_smoothing),
    )
    return total(blank, hypotheses, references, remove_subwords, force)
