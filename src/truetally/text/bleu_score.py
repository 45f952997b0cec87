"""BLEU."""

import math
import operator
from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np

from truetally.states import Readings, Undefined
from truetally.states.arithmetic import divide
from truetally.text import tokenizers
from truetally.text.counting import total
from truetally.text.metric import Advice, TextMetric, whole_number
from truetally.text.ngrams import count_ngrams, matches
from truetally.text.segments import Batch, Integers, References

SMOOTHING = {"exp": None, "floor": 0.1, "add-k": 1.0, "none": None}
"""Each method's default value."""


class Bleu(TextMetric, kind="bleu"):
    """BLEU's sufficient statistics: matched and total n-grams for each order, and both lengths."""

    settings = (
        "tokenize",
        "lowercase",
        "smooth_method",
        "smooth_value",
        "max_ngram_order",
        "effective_order",
        "tokenizer_signature",
    )
    _plain_seconds = 3e-7

    counts: tuple[int, ...] = ()
    totals: tuple[int, ...] = ()
    sys_len: int = 0
    ref_len: int = 0
    tokenize: str = "13a"
    lowercase: bool = False
    smooth_method: str = "exp"
    smooth_value: float | None = None
    max_ngram_order: int = 4
    effective_order: bool = False
    tokenizer_signature: str | None = None  # a borrowed tokeniser's, which holds its version

    @property
    def precisions(self) -> tuple[float, ...]:
        """Each order's precision as a percentage, after smoothing; 0 where sacreBLEU has 0."""
        reached = self._precisions() if any(self.counts) else []
        return (*reached, *[0.0] * (self.max_ngram_order - len(reached)))

    @property
    def bp(self) -> float:
        """The brevity penalty."""
        if not self.segments:
            return Undefined("there are no segments")
        if self.sys_len >= self.ref_len:
            return 1.0
        return math.exp(1 - self.ref_len / self.sys_len) if self.sys_len else 0.0

    @property
    def details(self) -> str:
        ratio = divide(self.sys_len, self.ref_len, "the references are empty")
        return (
            f"{'/'.join(f'{p:.1f}' for p in self.precisions)} (BP = {self.bp:.3f} "
            f"ratio = {ratio:.3f} hyp_len = {self.sys_len} ref_len = {self.ref_len})"
        )

    def read(self) -> Readings:
        return {"value": self.score, "sys_len": self.sys_len, "ref_len": self.ref_len}

    def _precisions(self) -> list[float]:
        """Return the precisions, up to the first order that has no n-gram."""
        precisions, halved, value = [], 1.0, self.smooth_value or 0.0
        for order, (count, seen) in enumerate(zip(self.counts, self.totals, strict=True), start=1):
            added = value if self.smooth_method == "add-k" and order > 1 else 0
            if not seen + added:
                break
            if count + added:
                precisions.append(100.0 * (count + added) / (seen + added))
            elif self.smooth_method == "exp":
                halved *= 2
                precisions.append(100.0 / (halved * seen))
            else:
                precisions.append(100.0 * value / seen if self.smooth_method == "floor" else 0.0)
        return precisions

    def _score(self) -> float:
        if not any(self.counts):
            return 0.0
        precisions = self._precisions() if self.effective_order else self.precisions
        if not all(precisions):
            return 0.0
        # Python 3.12's `sum` compensates for rounding, which moves the last digit.
        logs = reduce(operator.add, map(math.log, precisions))
        score = self.bp * math.exp(logs / len(precisions))
        return 100.0 if math.isclose(score, 100, rel_tol=1e-14) else score

    def _signed(self) -> dict[str, object]:
        value = "" if self.smooth_value is None else f"[{self.smooth_value:.2f}]"
        return {
            "case": "lc" if self.lowercase else "mixed",
            "eff": self.effective_order,
            "tok": self.tokenizer_signature or self.tokenize,
            "smooth": self.smooth_method + value,
            **({} if self.max_ngram_order == 4 else {"order": self.max_ngram_order}),
        }

    def _needs_spaces(self) -> Advice | None:
        advice = Advice("pass tokenize='zh' or 'ja-mecab'", "pass -tok zh or -tok ja-mecab")
        return advice if self.tokenize in ("13a", "intl") else None

    def _fields_of(self, row: list[int], nrefs: int) -> dict[str, Any]:
        counts, totals = row[2 : 2 + self.max_ngram_order], row[2 + self.max_ngram_order :]
        return {"sys_len": row[0], "ref_len": row[1], "counts": (*counts,), "totals": (*totals,)}

    def _rows(self, batch: Batch, fast: bool) -> Integers:
        tokenize = self.tokenize
        if self.lowercase:
            batch = batch.map(str.lower)
        if tokenize not in tokenizers.OWN:
            batch, tokenize = batch.map(tokenizers.borrow(tokenize).spaced), "none"
        if fast:
            from truetally.text.fast.rows import bleu_rows

            return bleu_rows(batch, tokenize, self.max_ngram_order)
        split = tokenizers.OWN[tokenize]
        rows = [_row(split(hyp), [*map(split, refs)], self.max_ngram_order) for hyp, refs in batch]
        return np.array(rows, np.int64)


def _row(hyp: list[str], refs: list[list[str]], orders: int) -> list[int]:
    closest = min(map(len, refs), key=lambda length: (abs(length - len(hyp)), length))
    by_order = zip(*(count_ngrams(ref, orders) for ref in refs), strict=True)
    allowed = (reduce(operator.or_, ngrams) for ngrams in by_order)
    counts = map(matches, count_ngrams(hyp, orders), allowed)
    return [len(hyp), closest, *counts, *(max(0, len(hyp) - n) for n in range(orders))]


class _Default(str):
    """A tokeniser that the caller did not choose, so that `trg_lang` may."""


def bleu(
    hypotheses: Iterable[str],
    references: References,
    *,
    tokenize: str | None = _Default("13a"),
    lowercase: bool = False,
    smooth_method: str = "exp",
    smooth_value: float | None = None,
    max_ngram_order: int = 4,
    effective_order: bool = False,
    trg_lang: str = "",
    remove_subwords: str | None = None,
    force: bool = False,
) -> Bleu:
    """Count BLEU's statistics. `references[i]` is the string or strings for `hypotheses[i]`.

    The options are those of sacreBLEU's `BLEU`. `remove_subwords` is `"bpe"` or `"sentencepiece"`,
    and `force` silences the warnings about text that looks unfit for the metric.

    >>> print(bleu(["The cat sat on a mat."], [["The cat sat on the mat.", "A cat sat."]]))
    BLEU = 48.89 85.7/66.7/40.0/25.0 (BP = 1.000 ratio = 1.000 hyp_len = 7 ref_len = 7)
    """
    if tokenize is None or isinstance(tokenize, _Default):
        tokenize = tokenizers.FOR_LANGUAGE.get(trg_lang, "13a")
    if tokenize not in (names := (*tokenizers.OWN, *tokenizers.BORROWED)):
        raise ValueError(f"unknown tokeniser {tokenize!r}; choose from {', '.join(names)}")
    if smooth_method not in SMOOTHING:
        raise ValueError(f"unknown smoothing {smooth_method!r}; choose from {', '.join(SMOOTHING)}")
    if smooth_value is None or SMOOTHING[smooth_method] is None:
        smooth_value = SMOOTHING[smooth_method]
    elif not 0 <= smooth_value < math.inf:
        raise ValueError(f"smooth_value is {smooth_value}; it must be finite and not negative")
    borrowed = tokenize in tokenizers.BORROWED
    blank = Bleu(
        tokenize=tokenize,
        lowercase=bool(lowercase),
        smooth_method=smooth_method,
        smooth_value=None if smooth_value is None else float(smooth_value),
        max_ngram_order=whole_number("max_ngram_order", max_ngram_order, least=1),
        effective_order=bool(effective_order),
        tokenizer_signature=tokenizers.borrow(tokenize).signature if borrowed else None,
    )
    return total(blank, hypotheses, references, remove_subwords, force)
