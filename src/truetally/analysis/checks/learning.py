"""A model that does not learn, has stopped learning, or learns only its training data."""

from collections.abc import Iterator

import numpy as np

from truetally.analysis.checks.jumps import negligible, noise
from truetally.analysis.curves import Curve, Curves, running_median, stretches
from truetally.analysis.finding import Finding, counted, listed, shown
from truetally.states import Undefined

_FROZEN_WINDOWS = 10
_PLATEAU_POINTS = 40
_PLATEAU_BAND = 0.03
_LEAST_OVERFIT = 0.05


def stuck(curves: Curves) -> Iterator[Finding]:
    loss = curves.training_loss
    if loss is not None:
        finite = loss.finite
        found = _valueless(curves, loss) or _frozen(finite) or _flat(finite) or _plateau(finite)
        if found:
            yield found


def _valueless(curves: Curves, loss: Curve) -> Finding | None:
    start, stop = [(0, 0), *stretches(loss.undefined)][-1]
    if stop < len(loss) or stop - start < 3:
        return None
    value = curves.figure(loss.key, start)
    reason = value.reason if isinstance(value, Undefined) else ""
    evidence = f"{loss.key} has had no value since step {loss.step(start):,}: {reason}."
    advice = "See whether every label is masked, or every step discarded."
    return Finding("stuck", loss.key, loss.step(start), "warning", evidence, advice)


def _frozen(loss: Curve) -> Finding | None:
    values = loss.values
    for start, last in stretches(np.diff(values) == 0):
        if last - start + 1 < _FROZEN_WINDOWS:
            continue
        # A rounded loss also comes to rest, but by small steps.
        approach = np.abs(np.diff(values[max(0, start - 5) : start + 1]))
        if not start or (last == len(loss) - 1 and approach[-1] > 20 * loss.resolution > 0):
            abrupt = start > 0 or last == len(loss) - 1
        else:
            abrupt = approach[-1] > negligible(loss) and np.median(approach) > 0
        if abrupt:
            evidence = (
                f"{loss.key} is exactly {shown(values[start])} from step {loss.step(start):,} to "
                f"step {loss.step(last):,}."
            )
            advice = (
                "Some trainers log 0 for NaN. See also whether every label is masked."
                if values[start] == 0
                else "See whether the weights are updated at all, and whether the batches differ."
            )
            return Finding("stuck", loss.key, loss.step(start), "warning", evidence, advice)
    return None


def _flat(loss: Curve) -> Finding | None:
    """A loss that has not moved since the start of training."""
    values, part = loss.values, max(5, len(loss) // 5)
    if len(loss) < 20 or loss.steps[-1] < 40 or loss.steps[0] > loss.steps[-1] / 10:
        return None
    begin, end = np.median(values[:part]), np.median(values[-part:])
    scatter = noise(values)
    chance = 2 * scatter / np.sqrt(part)
    if abs(begin - end) > max(min(chance, 0.05 * abs(end)), 0.005 * abs(end)):
        return None
    if values[:3].max() - end > max(2 * scatter, 0.01 * abs(end)):  # it learned at once
        return None
    evidence = (
        f"{loss.key} has not fallen in {counted(loss.step(-1), 'step')}: it starts at about "
        f"{shown(begin)} and ends at about {shown(end)}."
    )
    advice = (
        "See whether the learning rate is above zero, the parameters are in the optimizer and "
        "the labels match the inputs."
    )
    return Finding("stuck", loss.key, loss.step(0), "warning", evidence, advice)


def _plateau(loss: Curve) -> Finding | None:
    """A loss that fell, and then stood for most of the run well above zero."""
    if len(loss) < _PLATEAU_POINTS:
        return None
    _, *later = (np.median(quarter) for quarter in np.array_split(loss.values, 4))
    begin, end = np.median(loss.values[:3]), later[-1]
    band = _PLATEAU_BAND * abs(end)
    if max(later) - min(later) > band or not 0.3 * begin < end < begin - 5 * band:
        return None
    step = loss.step(np.argmax(running_median(loss.values, 9) <= end + band))
    evidence = (
        f"{loss.key} is on a plateau: it has stayed at about {shown(end)} from step {step:,} to "
        f"step {loss.step(-1):,}."
    )
    advice = "If that is not good enough, more steps will not help; try a lower learning rate."
    return Finding("stuck", loss.key, step, "info", evidence, advice)


def overfit(curves: Curves) -> Iterator[Finding]:
    if curves.training_loss is None:
        return
    training = curves.training_loss.finite
    validations = (curve.finite for curve in curves.validation_losses)
    worse = [(curve, best) for curve in validations if (best := _turning_point(curve)) is not None]
    if not worse or len(training) < 3:
        return
    valid, best = worse[0]
    level = running_median(training.values, 5)
    then, now = np.interp(valid.steps[best], training.steps, level), np.median(training.values[-5:])
    if not now < then:
        return
    evidence = (
        f"{valid.key} was lowest at step {valid.step(best):,}, at {shown(valid.values[best])}, and "
        f"has risen to {shown(valid.values[-1])}, while {training.key} fell from {shown(then)} to "
        f"{shown(now)}."
    )
    if len(worse) > 1:
        evidence += f" The same goes for {listed([curve.key for curve, _ in worse[1:]], most=5)}."
    advice = "Use the checkpoint from that step, or add data, dropout or weight decay."
    yield Finding("overfit", valid.key, valid.step(best), "warning", evidence, advice)


def _turning_point(valid: Curve) -> int | None:
    """Return where a validation loss was lowest, if it has been clearly higher ever since."""
    values = valid.values
    if len(values) < 4:
        return None
    best = int(np.argmin(values))
    since = values[best + 1 :]
    if len(since) < 2:
        return None
    scatter = np.median(np.abs(np.diff(since, 2))) if len(since) > 4 else 0
    margin = max(_LEAST_OVERFIT * abs(values[best]), negligible(valid) / 10, 2 * scatter)
    rise = since[-3:] - values[best]
    return best if np.median(rise) > margin and rise.min() > margin / 2 else None
