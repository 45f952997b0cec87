"""DPO and its kin, where the margin can grow while the chosen answers become less likely too."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from truetally.analysis.curves import Curve, Curves
from truetally.analysis.finding import Finding, Severity, shown
from truetally.analysis.noise import rise, running_median
from truetally.keys import Role

_LIKELIHOODS = (Role.CHOSEN_LIKELIHOOD, Role.REJECTED_LIKELIHOOD)
_REWARDS = (Role.CHOSEN_REWARD, Role.REJECTED_REWARD)
_FEWEST_POINTS = 6
_SURE = 2.5  # standard errors
# Shares of the log-likelihood. Most sound runs lose a little of it.
_NOTABLE, _GRAVE = 0.05, 0.25
_LEAST_NATS = 0.5  # a smaller fall is of no account, whatever its share
_GRAVE_REWARD = 5  # without the likelihoods themselves: 50 nats at the usual beta
_ENDS = 8  # the first and the last such fraction of the run are compared
_LEVEL = 5  # values


class _Fall(NamedTuple):
    curve: Curve
    begin: float
    end: float

    def __str__(self) -> str:
        return f"{self.curve.key} from about {shown(self.begin)} to {shown(self.end)}"


def likelihoods(curves: Curves) -> list[Curve]:
    """Return the chosen and the rejected answers' log-likelihoods, or else their rewards."""
    return _both(curves, _LIKELIHOODS) or _both(curves, _REWARDS)


def _both(curves: Curves, roles: tuple[Role, Role]) -> list[Curve]:
    chosen, rejected = map(curves.in_training, roles)
    return [chosen, rejected] if chosen and rejected else []


def find(curves: Curves) -> Iterator[Finding]:
    # A reward is the likelihood less the reference's, which takes out the batch's own noise.
    plain, steady = (_falls(_both(curves, roles)) for roles in (_LIKELIHOODS, _REWARDS))
    falls = plain or steady
    if not falls or (not steady and _both(curves, _REWARDS)):
        return
    chosen, rejected = falls
    lost = chosen.begin - chosen.end
    share = lost / abs(chosen.begin) if plain else lost * _GRAVE / _GRAVE_REWARD
    if not (share > _NOTABLE and lost > _LEAST_NATS):
        return
    evidence = f"The likelihoods of both answers fall: {chosen}, and {rejected}."
    advice = (
        "The loss sees only their gap, so read some generations. To hold the chosen answers up, "
        "raise beta, lower the learning rate or add a supervised term on them."
    )
    level = running_median(chosen.curve.values, _LEVEL)
    step = chosen.curve.step(np.argmax(level < chosen.begin - lost / 2))
    severity: Severity = "warning" if share > _GRAVE else "info"
    yield Finding("likelihood-fall", chosen.curve.key, step, severity, evidence, advice)


def _falls(pair: list[Curve]) -> list[_Fall]:
    """Return how both curves fall, if both surely do."""
    falls = []
    for curve in pair:
        values, part = curve.values, max(2, len(curve) // _ENDS)
        first, last = slice(part), slice(-part, None)
        if len(curve) < _FEWEST_POINTS or rise(values, first, last) > -_SURE:
            return []
        falls.append(_Fall(curve, values[first].mean(), values[last].mean()))
    return falls
