"""Confidence intervals and paired tests, from the same bootstrap resamples as sacreBLEU's."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from truetally.states import Undefined
from truetally.text.counting import rows_of
from truetally.text.metric import TextMetric, whole_number
from truetally.text.segments import Integers, References

RESAMPLES = 1000
MOST_RESAMPLES = 1_000_000
SEED = 12345

_Floats = npt.NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    """A system's score, and how it varies over resamples of the test set.

    The 95% confidence interval is `mean ± ci`. `p_value` is for the hypothesis that the system
    differs from the first one only by chance; the first one's is `Undefined`.
    """

    score: float
    mean: float
    ci: float
    p_value: float


def bootstrap(
    metric: Callable[..., TextMetric],
    systems: Iterable[Iterable[str]],
    references: References,
    *,
    resamples: int = RESAMPLES,
    seed: int = SEED,
    remove_subwords: str | None = None,
    force: bool = False,
    **options: Any,
) -> list[Estimate]:
    """Return an `Estimate` for each system, a list of hypotheses. The first is the baseline.

    >>> from truetally.text import wer
    >>> references = ["a b c d"] * 40
    >>> old, new = ["a b x x", "a b c x"] * 20, ["a b c d", "a b c x"] * 20
    >>> baseline, ours = bootstrap(wer, [old, new], references)
    >>> baseline.score, ours.score, ours.p_value < 0.01
    (37.5, 12.5, True)
    """
    resamples = whole_number("resamples", resamples, 1, MOST_RESAMPLES)
    blank = metric([], [], **options)
    references = references if isinstance(references, Sequence) else list(references)
    counted = [list(rows_of(blank, s, references, remove_subwords, force)) for s in systems]
    if not references or not counted:
        return [Estimate(*[Undefined("there are no segments")] * 4) for _ in counted]
    tables = [np.concatenate([rows for rows, _ in system]) for system in counted]
    return estimate(blank, tables, np.concatenate([n for _, n in counted[0]]), resamples, seed)


def estimate(
    blank: TextMetric, tables: Sequence[Integers], nrefs: Integers, resamples: int, seed: int
) -> list[Estimate]:
    """Resample the rows of each system, which `tables` holds."""
    scores = [blank._plus_rows(rows, nrefs).score for rows in tables]
    resampled = _resampled_scores(blank, tables, nrefs, resamples, seed)
    estimates = []
    for system, (score, drawn) in enumerate(zip(scores, resampled, strict=True)):
        p_value: float = Undefined("this is the baseline")
        if np.isnan(drawn).any() or np.isnan(resampled[0]).any():
            nothing = Undefined("a resample has only empty references")
            estimates.append(Estimate(score, nothing, nothing, nothing))
            continue
        if system:
            gaps = np.abs(drawn - resampled[0])
            as_large = int((gaps - gaps.mean() > abs(score - scores[0])).sum())
            # With no gap in any resample the count is 0, yet nothing speaks for a difference.
            p_value = (as_large + 1) / (resamples + 1) if gaps.any() else 1.0
        ordered, tail = np.sort(drawn), resamples // 40
        ci = float(ordered[-1 - tail] - ordered[tail]) / 2
        estimates.append(Estimate(score, float(drawn.mean()), ci, p_value))
    return estimates


def _resampled_scores(
    blank: TextMetric, tables: Sequence[Integers], nrefs: Integers, resamples: int, seed: int
) -> _Floats:
    """Return scores by system and resample. A resample is a weight for each segment."""
    # Doubles hold these integers exactly, and their product is BLAS's.
    side_by_side = np.hstack(tables).astype(np.float64)
    groups = [(n, nrefs == n, side_by_side[nrefs == n]) for n in np.unique(nrefs).tolist()]
    generator = np.random.default_rng(seed)
    scores = np.empty((len(tables), resamples))
    for resample in range(resamples):
        drawn = generator.integers(len(nrefs), size=len(nrefs))
        weights = np.bincount(drawn, minlength=len(nrefs)).astype(np.float64)
        states = [blank] * len(tables)
        for n, members, rows in groups:
            sums = (weights[members] @ rows).astype(np.int64).reshape(len(tables), -1).tolist()
            states = [s.merge(blank._state_of(r, n)) for s, r in zip(states, sums, strict=True)]
        scores[:, resample] = [state.score for state in states]
    return scores
