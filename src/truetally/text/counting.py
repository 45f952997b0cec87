"""Runs metrics over batches: plainly or in kernels, on one thread or several."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TypeVar

from truetally import kernels
from truetally.errors import warn
from truetally.text import paths
from truetally.text.doubts import doubts
from truetally.text.metric import TextMetric
from truetally.text.segments import Batch, Integers, References, batches

Metric = TypeVar("Metric", bound=TextMetric)
Counted = tuple[Integers, list[list[Integers]]]
"""The number of references of each segment in a batch, and its rows by system and metric."""

_BATCHES_WORTH_THREADS = 4


def count(metrics: Sequence[TextMetric], stream: Iterator[Sequence[Batch]]) -> Iterator[Counted]:
    """Count batch by batch. Each item of `stream` holds the same segments from every system."""
    fast, stream = paths.choose(metrics, stream)

    def rows(systems: Sequence[Batch]) -> Counted:
        by_system = [[m._rows(b, f) for m, f in zip(metrics, fast, strict=True)] for b in systems]
        return systems[0].nrefs, by_system

    first = list(islice(stream, _BATCHES_WORTH_THREADS))
    threads = kernels.thread_count() if any(fast) and len(first) == _BATCHES_WORTH_THREADS else 1
    return kernels.map_in_threads(rows, chain(first, stream), threads)


def rows_of(
    blank: TextMetric,
    hypotheses: Iterable[str],
    references: References,
    remove_subwords: str | None,
    force: bool,
) -> Iterator[tuple[Integers, Integers]]:
    """Yield each batch's rows under one metric, and its segments' numbers of references."""

    def checked() -> Iterator[list[Batch]]:
        for index, batch in enumerate(batches(hypotheses, references, remove_subwords)):
            if index == 0 and not force:
                for doubt in doubts(blank, batch):
                    warn(f"{doubt}; force=True silences this")
            yield [batch]

    for nrefs, ((rows,),) in count([blank], checked()):
        yield rows, nrefs


def total(
    blank: Metric,
    hypotheses: Iterable[str],
    references: References,
    remove_subwords: str | None,
    force: bool,
) -> Metric:
    """Return the state of all the segments, with the settings of the empty state `blank`."""
    state = blank
    for rows, nrefs in rows_of(blank, hypotheses, references, remove_subwords, force):
        state = state._plus_rows(rows, nrefs)
    return state


def sentence_states(blank: Metric, rows: Integers, nrefs: Integers) -> Iterator[Metric]:
    """Yield a state for each row."""
    return map(blank._state_of, rows.tolist(), nrefs.tolist())


def by_sentence(
    metric: Callable[..., Metric],
    hypotheses: Iterable[str],
    references: References,
    *,
    remove_subwords: str | None = None,
    force: bool = False,
    **options: Any,
) -> list[Metric]:
    """Return a state for each segment. `metric` is `bleu`, `chrf`, `ter`, `wer` or `cer`.

    BLEU's `effective_order` is on unless you turn it off, as in sacreBLEU's `sentence_bleu`.

    >>> from truetally.text import bleu
    >>> [round(s.score, 1) for s in by_sentence(bleu, ["a b", "a b x"], ["a b", "a b c"])]
    [100.0, 55.0]
    """
    if "effective_order" in metric([], []).settings:
        options.setdefault("effective_order", True)
    blank = metric([], [], **options)
    counted = rows_of(blank, hypotheses, references, remove_subwords, force)
    return [state for rows, nrefs in counted for state in sentence_states(blank, rows, nrefs)]
