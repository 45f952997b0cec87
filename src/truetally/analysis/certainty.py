"""When a finding is beyond doubt. `check` has seen a run's end, and the live watch has not.

To stop a healthy run is far worse than to stop a lost one late. So a warm-up's hump, a hard window
and a new mix of data must all fall short of what is asked here.
"""

from collections.abc import Callable

import numpy as np

from truetally.analysis.checks.losses import negligible
from truetally.analysis.curves import Curves
from truetally.analysis.finding import Finding
from truetally.analysis.noise import Floats, rise, running_median, standard_error
from truetally.keys import Role

_FEWEST_WINDOWS, _FEWEST_STEPS = 3, 50
# A modest spike is a hard batch if its like follows within so many windows. A tall one is not.
_UNTIL_ITS_LIKE, _TALL = 60, 2.5
_SLOW_START = 2000  # steps

# Values since the loss turned. Where windows are long, fewer will do.
_LASTING, _LASTING_EXPLOSION = 20, 8
_FEWEST, _MANY_STEPS = 6, 1000
_LEVEL = 5
# Rises, in times the lowest level.
_DOUBLED, _BEYOND_NEW_DATA, _EXPLOSION = 1, 3, 30
_AS_AT_THE_START, _FAR_BEYOND_THE_START = 0.85, 4  # times the first level
_HALF_UNDONE = 0.5  # of what it had learned
_LEARNED = 0.7  # of its start; above that, a rise may be a warm-up's hump
_SURE = 2.5  # standard errors
_RECOVERY, _NO_RECOVERY, _CLIMB = 0.1, 0.04, 0.15  # of the rise

_NAN_WINDOWS, _NAN_STEPS = 3, 20  # a few batches in a row may all lack labels
_COLLAPSE_SHARE = 0.25  # of the run; policies often win back a shorter fall


def is_lost(finding: Finding, curves: Curves) -> bool:
    """Say whether later data could hardly undo an `error`."""
    rule = RULES.get(finding.kind)
    return rule is not None and finding.key in curves and rule(finding, curves)


def patience(finding: Finding, curves: Curves) -> tuple[int, int]:
    """Return for how many windows, and how many steps, a finding must stand to be believed.

    That is as many steps again as it took to show, unless its kind asks for more.
    """
    age = int(curves.steps[-1]) - finding.step
    if finding.kind == "spike" and finding.key in curves:
        loss = curves[finding.key].finite
        at = int(loss.steps.searchsorted(finding.step))
        level = np.median(loss.values[max(0, at - _LASTING) : at + 1])
        is_tall = at > _LASTING and loss.values[at : at + _LEVEL].max() > _TALL * abs(level)
        return _FEWEST_WINDOWS if is_tall else _UNTIL_ITS_LIKE, 0
    if finding.kind == "stuck":
        return _FEWEST_WINDOWS, max(age, _SLOW_START)
    return _FEWEST_WINDOWS, max(age, _FEWEST_STEPS * (finding.kind != "nonfinite"))


def may_pass(finding: Finding, curves: Curves) -> bool:
    """Say whether something shows that a finding, however long it has stood, may yet go away."""
    if finding.kind == "divergence" and finding.key in curves:
        return _is_warming_up(curves) or _is_recovering(finding, curves)
    if finding.kind == "nonfinite":  # a loss scaler overflows until it has found its scale
        is_norm = curves.roles.get(finding.key) is Role.GRADIENT_NORM
        return is_norm and bool(curves.steps[-1] - finding.step < _FEWEST_STEPS)
    return finding.kind == "stuck" and _is_warming_up(curves)


def _is_warming_up(curves: Curves) -> bool:
    """Say whether the learning rate is higher than it has ever been."""
    rate = curves.in_training(Role.LEARNING_RATE)
    return rate is not None and len(rate) > 1 and bool(rate.values[-1] > rate.values[:-1].max())


def _is_recovering(finding: Finding, curves: Curves) -> bool:
    """Say whether a loss that rose is on its way down."""
    loss = curves[finding.key].finite
    since = loss.values[loss.steps >= finding.step][-2 * _LASTING :]
    if (third := len(since) // 3) < 2:
        return True
    height = np.median(since) - running_median(loss.values, _LEVEL).min()
    fall = np.median(since[third:-third]) - np.median(since[-third:])
    return bool(fall > _RECOVERY * height or _trend(since) < -_SURE)


def _trend(values: Floats) -> float:
    third = len(values) // 3
    return rise(values, slice(-2 * third, -third), slice(-third, None))


def _diverged(finding: Finding, curves: Curves) -> bool:
    loss = curves[finding.key].finite
    since = loss.values[loss.steps >= finding.step]
    if len(since) < _FEWEST:
        return False
    best, end = running_median(loss.values, _LEVEL).min(), np.median(since[-_LEVEL:])
    times = (end - best) / max(abs(best), 2 * negligible(loss))
    has_lasted = len(since) >= _LASTING or loss.step(-1) - finding.step >= _MANY_STEPS
    if end - best > _EXPLOSION * max(abs(best), abs(loss.start)):
        is_growing = end >= np.median(since[:_LEVEL]) / 2
        return bool(has_lasted or (len(since) >= _LASTING_EXPLOSION and is_growing))
    if not has_lasted or _is_recovering(finding, curves):
        return False
    if end > _FAR_BEYOND_THE_START * loss.start and times > _BEYOND_NEW_DATA:
        return True
    if end > _AS_AT_THE_START * loss.start and times > _BEYOND_NEW_DATA:
        # A new task looks the same, but for a fall that noise may hide.
        latest = since[-2 * _LASTING :]
        first, last = slice(half := len(latest) // 2), slice(half, None)
        fall = latest[first].mean() - latest[last].mean()
        if fall + _SURE * standard_error(latest, first, last) < _NO_RECOVERY * (end - best):
            return True
    if _is_warming_up(curves) or best > _LEARNED * loss.start:
        return False
    is_undone = end - best > _HALF_UNDONE * (loss.start - best)
    return bool(times > _DOUBLED and is_undone and _climbs(since[-2 * _LASTING :], end - best))


def _climbs(values: Floats, height: float) -> bool:
    """Say whether each third lies well above the one before. The rules look too often for less."""
    first, middle, last = (np.median(third) for third in np.array_split(values, 3))
    return bool(min(middle - first, last - middle) > _CLIMB * height and _trend(values) > _SURE)


def _spoiled(finding: Finding, curves: Curves) -> bool:
    """A window with one NaN batch among good ones is NaN too, but the weights are sound."""
    curve = curves[finding.key]
    part, count = (curves.first(f"{curve.key}/{name}") for name in ("finite", "nonfinite"))
    sound = [c.finite.step(-1) for c in (curve, part) if c and len(c.finite)]
    last = max(sound, default=curve.step(0) - 1)
    values = count.values[count.steps > last].sum() if count else 0
    is_long = min(values, curve.step(-1) - last) >= _NAN_STEPS
    return bool(is_long or (curve.nonfinite & (curve.steps > last)).sum() >= _NAN_WINDOWS)


def _collapsed(finding: Finding, curves: Curves) -> bool:
    reward = curves[finding.key].finite
    since = reward.values[reward.steps >= finding.step]
    is_long = reward.step(-1) - finding.step >= _COLLAPSE_SHARE * (reward.step(-1) - reward.step(0))
    return len(since) >= _LASTING and is_long and _trend(since) < _SURE / 2


RULES: dict[str, Callable[[Finding, Curves], bool]] = {
    "divergence": _diverged,
    "nonfinite": _spoiled,
    "reward-collapse": _collapsed,
}
