"""Word and character error rates."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from truetally.states import Readings
from truetally.states.arithmetic import divide
from truetally.text.counting import total
from truetally.text.metric import Advice, TextMetric
from truetally.text.segments import Batch, Integers, References

_COUNTS = ("substitutions", "deletions", "insertions", "ref_len")


class _ErrorRate(TextMetric):
    settings = ("lowercase",)

    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    ref_len: int = 0
    lowercase: bool = False

    @property
    def num_edits(self) -> int:
        """The Levenshtein distance, summed over segments."""
        return self.substitutions + self.deletions + self.insertions

    @property
    def details(self) -> str:
        return (
            f"(sub = {self.substitutions} del = {self.deletions} ins = {self.insertions} "
            f"ref_len = {self.ref_len})"
        )

    def read(self) -> Readings:
        return {"value": self.score, **{name: getattr(self, name) for name in _COUNTS}}

    def _score(self) -> float:
        return divide(100 * self.num_edits, self.ref_len, "the references are empty")

    def _signed(self) -> dict[str, object]:
        return {"case": "lc" if self.lowercase else "mixed"}

    def _fields_of(self, row: list[int], nrefs: int) -> dict[str, Any]:
        return dict(zip(_COUNTS, row, strict=True))

    def _units(self, text: str) -> Sequence[str]:
        raise NotImplementedError

    def _rows(self, batch: Batch, fast: bool) -> Integers:
        from rapidfuzz.distance import Levenshtein

        rows = []
        for hypothesis, references in batch.map(str.lower) if self.lowercase else batch:
            hyp, refs = self._units(hypothesis), [*map(self._units, references)]
            ref = refs[0]
            if len(refs) > 1:
                # The longest of the nearest, so that the references' order does not matter.
                ref = min((Levenshtein.distance(r, hyp), -len(r), r) for r in refs)[-1]
            edits = Levenshtein.editops(ref, hyp).as_list()
            tags = [edit[0] for edit in edits]
            rows.append([*map(tags.count, ("replace", "delete", "insert")), len(ref)])
        return np.array(rows, np.int64)


class Wer(_ErrorRate, kind="wer"):
    """The edits that turn the references' words into the hypotheses', and how many words."""

    def _units(self, text: str) -> Sequence[str]:
        return text.split()

    def _needs_spaces(self) -> Advice | None:
        return Advice("use cer", "use -m cer")


class Cer(_ErrorRate, kind="cer"):
    """As `Wer`, for characters."""

    def _units(self, text: str) -> Sequence[str]:
        return text.strip()


def wer(
    hypotheses: Iterable[str],
    references: References,
    *,
    lowercase: bool = False,
    remove_subwords: str | None = None,
    force: bool = False,
) -> Wer:
    """Count word errors, against each segment's nearest reference. Any whitespace ends a word.

    The arguments are as for `bleu`. Insertions can take the score above 100.

    >>> print(wer(["the cat sat down"], ["a cat sat"]))
    WER = 66.67 (sub = 1 del = 0 ins = 1 ref_len = 3)
    """
    return total(Wer(lowercase=bool(lowercase)), hypotheses, references, remove_subwords, force)


def cer(
    hypotheses: Iterable[str],
    references: References,
    *,
    lowercase: bool = False,
    remove_subwords: str | None = None,
    force: bool = False,
) -> Cer:
    """Count character errors, as `wer` counts words. Whitespace counts, except at either end.

    >>> print(cer(["kitten"], ["sitting"]))
    CER = 42.86 (sub = 2 del = 1 ins = 0 ref_len = 7)
    """
    return total(Cer(lowercase=bool(lowercase)), hypotheses, references, remove_subwords, force)
