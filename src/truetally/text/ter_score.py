"""TER, the translation edit rate."""

from collections.abc import Iterable
from dataclasses import field
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from truetally.states import Readings
from truetally.text.counting import total
from truetally.text.metric import Advice, TextMetric
from truetally.text.segments import Batch, Integers, References
from truetally.text.tokenizers import normalize_ter, strip_ter_marks


class Ter(TextMetric, kind="ter"):
    """TER's sufficient statistics.

    A segment's length is the mean over its references. To stay in integers, `ref_words` keeps the
    references' words apart by their segment's number of references.
    """

    settings = ("normalized", "no_punct", "asian_support", "case_sensitive")
    _plain_seconds = 3e-6

    num_edits: int = 0
    ref_words: dict[int, int] = field(default_factory=dict)
    normalized: bool = False
    no_punct: bool = False
    asian_support: bool = False
    case_sensitive: bool = False

    @property
    def ref_length(self) -> float:
        """The sum over segments of their references' mean length."""
        return float(sum(Fraction(words, nrefs) for nrefs, words in self.ref_words.items()))

    def read(self) -> Readings:
        return {"value": self.score, "num_edits": self.num_edits, "ref_length": self.ref_length}

    def _score(self) -> float:
        if length := self.ref_length:
            return 100 * (self.num_edits / length)
        return 100.0 if self.num_edits else 0.0  # tercom's definition for empty references

    def _signed(self) -> dict[str, object]:
        return {
            "case": "mixed" if self.case_sensitive else "lc",
            "tok": "tercom",
            "norm": self.normalized,
            "punct": not self.no_punct,
            "asian": self.asian_support,
        }

    def _needs_spaces(self) -> Advice | None:
        if self.normalized and self.asian_support:
            return None
        return Advice(
            "pass normalized=True, asian_support=True", "pass --ter-normalized --ter-asian-support"
        )

    def _fields_of(self, row: list[int], nrefs: int) -> dict[str, Any]:
        return {"num_edits": row[0], "ref_words": {nrefs: row[1]}}

    def _rows(self, batch: Batch, fast: bool) -> Integers:
        batch = self._prepared(batch)
        if self.normalized:
            # sacreBLEU normalises references twice, and the second pass can split more.
            again = self._prepared(Batch([], batch.references, batch.nrefs))
            batch = Batch(batch.hypotheses, again.references, batch.nrefs)
        if fast:
            from truetally.text.fast.rows import ter_rows

            return ter_rows(batch)
        from truetally.text.shifts import count_edits

        rows = []
        for hypothesis, references in batch:
            hyp, refs = hypothesis.split(), [reference.split() for reference in references]
            rows.append([min(count_edits(hyp, ref) for ref in refs), sum(map(len, refs))])
        return np.array(rows, np.int64)

    def _prepared(self, batch: Batch) -> Batch:
        if not self.case_sensitive:
            batch = batch.map(str.lower)
        if self.normalized:
            batch = batch.map(partial(normalize_ter, asian=self.asian_support))
        if self.no_punct:
            batch = batch.map(partial(strip_ter_marks, asian=self.asian_support))
        return batch


def ter(
    hypotheses: Iterable[str],
    references: References,
    *,
    normalized: bool = False,
    no_punct: bool = False,
    asian_support: bool = False,
    case_sensitive: bool = False,
    remove_subwords: str | None = None,
    force: bool = False,
) -> Ter:
    """Count TER's edits, against each segment's nearest reference. Lower is better.

    The arguments are as for `bleu`, and the options are those of sacreBLEU's `TER`.

    >>> print(ter(["On Monday it rained"], ["It rained on Monday"]))
    TER = 25.00
    """
    blank = Ter(
        normalized=bool(normalized),
        no_punct=bool(no_punct),
        asian_support=bool(asian_support),
        case_sensitive=bool(case_sensitive),
    )
    return total(blank, hypotheses, references, remove_subwords, force)
