"""Pairs hypotheses with their references in batches, and refuses misleading shapes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, Sized
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import numpy.typing as npt

References = Iterable[str | Sequence[str | None]]
Integers = npt.NDArray[np.int64]

# A batch of this many characters stays in the processor's cache, and hides the cost of a call.
_BATCH_CHARACTERS = 150_000
FIRST_BATCH = 256
_LARGEST_BATCH = 4096


@dataclass(frozen=True)
class Batch:
    """Some segments. Hypothesis `i` owns the next `nrefs[i]` of `references`."""

    hypotheses: list[str]
    references: list[str]
    nrefs: Integers

    def __iter__(self) -> Iterator[tuple[str, list[str]]]:
        references = iter(self.references)
        for hypothesis, count in zip(self.hypotheses, self.nrefs.tolist(), strict=True):
            yield hypothesis, list(islice(references, count))

    @cached_property
    def lengths(self) -> Integers:
        """The length of each hypothesis, then of each reference."""
        texts = self.hypotheses + self.references
        return np.fromiter(map(len, texts), np.int64, len(texts))

    @property
    def characters(self) -> int:
        """The batch's size, in which an empty text takes some room too."""
        return int(self.lengths.sum()) + len(self.lengths)

    def next_size(self) -> int:
        """Return how many segments like these the next batch should hold."""
        return min(_LARGEST_BATCH, 1 + len(self.nrefs) * _BATCH_CHARACTERS // self.characters)

    def map(self, change: Callable[[str], str]) -> "Batch":
        """Return the batch with every text changed."""
        return Batch([*map(change, self.hypotheses)], [*map(change, self.references)], self.nrefs)


def batches(
    hypotheses: Iterable[str], references: References, remove_subwords: str | None = None
) -> Iterator[Batch]:
    """Yield the segments in batches of bounded size. `None` is a missing reference."""
    if remove_subwords is not None and remove_subwords not in SUBWORDS:
        raise ValueError(f"remove_subwords is {remove_subwords!r}; choose bpe or sentencepiece")
    if isinstance(hypotheses, str) or isinstance(references, str):
        raise TypeError("hypotheses and references are lists; put a single segment in a list")
    if isinstance(hypotheses, Mapping | Set) or isinstance(references, Mapping | Set):
        raise TypeError("hypotheses and references pair up by position; pass lists, in one order")
    hyp_stream, ref_stream = iter(hypotheses), iter(references)
    done, size = 0, FIRST_BATCH
    while True:
        hyps, entries = list(islice(hyp_stream, size)), list(islice(ref_stream, size))
        if len(hyps) != len(entries):
            n_hyps = done + len(hyps) + sum(1 for _ in hyp_stream)
            n_entries = done + len(entries) + sum(1 for _ in ref_stream)
            raise _unequal(n_hyps, n_entries, entries)
        if not hyps:
            return
        batch = _batch(hyps, entries, done)
        yield batch.map(SUBWORDS[remove_subwords]) if remove_subwords else batch
        done += size
        size = batch.next_size()


def _batch(hyps: list[str], entries: list[Any], done: int) -> Batch:
    kinds = set(map(type, entries))
    if set(map(type, hyps)) == {str}:
        if kinds == {str}:
            return Batch(hyps, entries, np.ones(len(hyps), np.int64))
        if kinds <= {list, tuple}:
            flat = list(chain.from_iterable(entries))
            nrefs = np.fromiter(map(len, entries), np.int64, len(entries))
            if set(map(type, flat)) == {str} and nrefs.all():
                return Batch(hyps, flat, nrefs)
    groups = []
    for index, (hyp, entry) in enumerate(zip(hyps, entries, strict=True), start=done):
        several = isinstance(entry, Iterable) and not isinstance(entry, str | Mapping)
        present = [text for text in (entry if several else [entry]) if text is not None]
        for text in (hyp, *present):
            if not isinstance(text, str):
                raise TypeError(
                    f"segment {index} is not text: it holds a {type(text).__name__}; "
                    "decode token ids to strings first"
                )
        if not present:
            raise ValueError(f"hypothesis {index} has no reference")
        groups.append(present)
    return Batch(hyps, list(chain(*groups)), np.array([len(g) for g in groups], np.int64))


def _unequal(n_hyps: int, n_entries: int, entries: list[Any]) -> ValueError:
    lengths = {len(e) if isinstance(e, Sized) and not isinstance(e, str) else -1 for e in entries}
    hint = "; they look transposed: pass list(zip(*references))" if lengths == {n_hyps} else ""
    return ValueError(
        f"references[i] belongs to hypotheses[i], but there are {n_hyps} hypotheses and "
        f"{n_entries} entries of references{hint}"
    )


def _join_bpe(text: str) -> str:
    return text.replace("@@ ", "").removesuffix("@@")


def _join_pieces(text: str) -> str:
    # Plain references often go with hypotheses in pieces, and must keep their spaces.
    return text.replace(" ", "").replace("▁", " ").strip() if "▁" in text else text


SUBWORDS = {"bpe": _join_bpe, "sentencepiece": _join_pieces}
