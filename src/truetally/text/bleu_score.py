"""Corpus BLEU as a state of integers."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import field

from truetally.states import Readings, State, Undefined
from truetally.text.segments import References, pair_up
from truetally.text.tokenizers import TOKENIZERS
from truetally.version import __version__

_ORDERS = range(1, 5)


class Bleu(State, kind="bleu"):
    """BLEU's sufficient statistics: matched and total n-grams for each order, and both lengths."""

    settings = ("tokenize", "lowercase")

    counts: tuple[int, ...] = (0, 0, 0, 0)
    totals: tuple[int, ...] = (0, 0, 0, 0)
    sys_len: int = 0
    ref_len: int = 0
    segments: dict[int, int] = field(default_factory=dict)  # by their number of references
    tokenize: str = "13a"
    lowercase: bool = False

    @property
    def score(self) -> float:
        """BLEU from 0 to 100, with exponential smoothing."""
        if not self.segments:
            return Undefined("there are no segments")
        if not any(self.counts) or not all(self.totals):
            return 0.0
        log_precisions, smoothing = 0.0, 1.0
        for count, total in zip(self.counts, self.totals, strict=True):
            smoothing *= 1 if count else 2
            log_precisions += math.log(100 * count / total if count else 100 / (smoothing * total))
        brevity = math.exp(min(0, 1 - self.ref_len / self.sys_len))
        return min(100.0, brevity * math.exp(log_precisions / len(self.counts)))

    @property
    def signature(self) -> str:
        """The settings, in sacreBLEU's notation."""
        nrefs = "var" if len(self.segments) > 1 else next(iter(self.segments), 0)
        case = "lc" if self.lowercase else "mixed"
        return (
            f"nrefs:{nrefs}|case:{case}|eff:no|tok:{self.tokenize}|smooth:exp"
            f"|version:truetally-{__version__}"
        )

    def read(self) -> Readings:
        return {"value": self.score, "sys_len": self.sys_len, "ref_len": self.ref_len}


def bleu(
    hypotheses: Iterable[str],
    references: References,
    *,
    tokenize: str = "13a",
    lowercase: bool = False,
) -> Bleu:
    """Count BLEU's statistics. `references[i]` is the string or strings for `hypotheses[i]`.

    >>> merged = bleu(["a b c d"], ["a b c d"]) + bleu(["e f g x"], ["e f g h"])
    >>> round(merged.score, 4), merged.sys_len, merged.ref_len
    (72.3127, 8, 8)
    """
    if tokenize not in TOKENIZERS:
        raise ValueError(f"unknown tokeniser {tokenize!r}; choose from {', '.join(TOKENIZERS)}")

    def words(segment: str) -> list[str]:
        return TOKENIZERS[tokenize]((segment.lower() if lowercase else segment).rstrip())

    state = Bleu(tokenize=tokenize, lowercase=lowercase)
    for hypothesis, texts in pair_up(hypotheses, references):
        hyp, refs = words(hypothesis), [words(text) for text in texts]
        state += Bleu(
            counts=tuple(_matches(hyp, refs, n) for n in _ORDERS),
            totals=tuple(max(0, len(hyp) - n + 1) for n in _ORDERS),
            sys_len=len(hyp),
            ref_len=min(map(len, refs), key=lambda length: (abs(length - len(hyp)), length)),
            segments={len(refs): 1},
            tokenize=tokenize,
            lowercase=lowercase,
        )
    return state


def _matches(hyp: list[str], refs: list[list[str]], n: int) -> int:
    def ngrams(words: list[str]) -> Counter[tuple[str, ...]]:
        return Counter(tuple(words[i : i + n]) for i in range(len(words) - n + 1))

    allowed: Counter[tuple[str, ...]] = Counter()
    for ref in refs:
        allowed |= ngrams(ref)
    return (ngrams(hyp) & allowed).total()
