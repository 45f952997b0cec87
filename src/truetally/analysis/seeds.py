"""Which settings of a sweep are worse than the best, beyond what their seeds explain.

Each setting is held against the best by a t test, paired by seed where both ran the same seeds.
The best is chosen after the fact, so the level is shared among all pairs of settings, as
Bonferroni's rule has it. A few seeds say little of their own spread, so settings pool it.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Literal, NamedTuple

import numpy as np

from truetally.analysis.noise import Floats

Verdict = Literal["best", "worse", "tied", "unknown"]
BySeed = Mapping[Hashable, float]

# The promise is 5% of sweeps of equal settings. The rest is for seeds that are not Gaussian.
_LEVEL = 0.04
_ERRATIC = 0.01  # the chance that a setting with the usual spread is kept out of the pool
_ANGLES = 1000  # which give a tail's probability to two digits or more


class _Pool(NamedTuple):
    """The seeds' variance in each of some settings, and in all of them."""

    own: dict[int, float]
    variance: float
    freedom: int


def verdicts(settings: Sequence[BySeed], grain: float = 0.0) -> list[Verdict]:
    """Judge each setting by its seeds' figures, of which lower is better.

    `grain` is the step in which the figures come, such as 0.01 for an accuracy on 100 samples.

    >>> verdicts([{0: 2.0, 1: 2.2, 2: 2.1}, {0: 2.1, 1: 2.1, 2: 2.2}, {0: 3.0, 1: 3.2}, {0: 2.4}])
    ['best', 'tied', 'worse', 'unknown']
    """
    left = {index: seeds for index, seeds in enumerate(settings) if len(seeds) > 1}
    found: list[Verdict] = ["tied" if i in left else "unknown" for i in range(len(settings))]
    if not left:
        return found
    best = min(left, key=lambda index: np.mean([*left[index].values()]))
    found[best] = "best"
    # A setting that is far worse often scatters more too, so the rest are judged again without it.
    while worse := _worse(left, best, grain**2 / 12):
        for index in worse:
            found[index] = "worse"
            del left[index]
    return found


def _worse(settings: Mapping[int, BySeed], best: int, least_variance: float) -> list[int]:
    pool_of = cache(partial(_pool_of, settings))
    worse, level = [], _LEVEL / math.comb(max(2, len(settings)), 2)
    for index in settings.keys() - {best}:
        sides = settings[index], settings[best]
        shared = tuple(seed for seed in settings[best] if seed in settings[index])
        shared = shared if len(shared) == min(map(len, sides)) else ()
        ours, theirs = ([side[seed] for seed in shared or side] for side in sides)
        pool = pool_of(shared)
        # The pool says nothing of an erratic setting, so that must lose with its kindest seed.
        ours = ours if index in pool.own else [min(ours)]
        theirs = theirs if best in pool.own else [max(theirs)]
        gap = sum(ours) / len(ours) - sum(theirs) / len(theirs)
        variance = sum(
            max(pool.variance, pool.own.get(side, 0.0), least_variance) / len(figures)
            for side, figures in ((index, ours), (best, theirs))
        )
        if gap > 0 and f_tail(gap * gap, variance, 1, pool.freedom) < level:
            worse.append(index)
    return worse


def _pool_of(settings: Mapping[int, BySeed], shared: tuple[Hashable, ...]) -> _Pool:
    """Pool all settings, or all that ran the `shared` seeds, but for the erratic ones.

    An erratic setting scatters far more than the rest, as when one of its seeds diverged.
    """
    rows = {
        index: np.array([figures[seed] for seed in shared or figures])
        for index, figures in settings.items()
        if all(seed in figures for seed in shared)
    }
    pool = _pooled(rows, paired=bool(shared))
    while len(rows) > 2:
        del rows[max(pool.own, key=pool.own.__getitem__)]
        rest = _pooled(rows, paired=bool(shared))
        freedom = pool.freedom - rest.freedom
        extra = (pool.variance * pool.freedom - rest.variance * rest.freedom) / freedom
        if f_tail(max(0.0, extra), rest.variance, freedom, rest.freedom) > _ERRATIC / len(pool.own):
            break
        pool = rest
    return pool


def _pooled(rows: Mapping[int, Floats], *, paired: bool) -> _Pool:
    """Pairing takes out what a seed does to all settings alike, and costs one setting's freedom."""
    by_seed = sum(rows.values()) / len(rows) if paired else 0.0
    kept = 1 - paired / len(rows)
    own = {index: _variance((row - by_seed).tolist()) / kept for index, row in rows.items()}
    weights = [len(row) - 1 for row in rows.values()]
    return _Pool(
        own, float(np.average([*own.values()], weights=weights)), round(sum(weights) * kept)
    )


def _variance(figures: list[float]) -> float:
    mean = sum(figures) / len(figures)
    return sum((x - mean) * (x - mean) for x in figures) / (len(figures) - 1)


def f_tail(above: float, below: float, m: int, n: int) -> float:
    """Return the chance that F(m, n) exceeds `above / below`. With m = 1, F is the square of t.

    >>> round(f_tail(2.228**2, 1.0, 1, 10), 3)
    0.05
    """
    if not (above > 0 and below < math.inf):
        return 1.0
    # As an angle, F has the density of sin^(m-1) cos^(n-1) on a quarter of the circle.
    span = math.atan2(math.sqrt(n * below), math.sqrt(m * above))
    if not span:
        return 0.0
    angles = (np.arange(_ANGLES) + 0.5) * span / _ANGLES
    scale = math.lgamma((m + n) / 2) - math.lgamma(m / 2) - math.lgamma(n / 2)
    logs = scale + (m - 1) * np.log(np.cos(angles)) + (n - 1) * np.log(np.sin(angles))
    return 2 * span * float(np.exp(logs).mean())
