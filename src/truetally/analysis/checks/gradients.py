"""Gradient norms that are huge from first to last, which no single jump gives away."""

from collections.abc import Iterator

import numpy as np

from truetally.analysis.curves import Curve, Curves
from truetally.analysis.finding import Finding, shown
from truetally.keys import Role

_HUGE = 1000  # sound runs lie between 0.1 and 100
_HUGE_FOR_THE_LOSS = 100  # a loss that is a sum has gradients to match
_THROUGHOUT = 0.8  # of the values, which leaves out a start that is rough
_FEWEST_VALUES = 5
_LAST = 3  # values, most of which must still be huge


def norms(curves: Curves) -> list[Curve]:
    """Return the norms of the whole gradient: one, or one each for an actor and a critic."""
    keys = curves.roles.in_training(Role.GRADIENT_NORM)
    return [curves[key] for key in [key for key in keys if "/" not in key] or keys[:2]]


def find(curves: Curves) -> Iterator[Finding]:
    losses = [np.median(np.abs(c.finite.values)) for c in curves.training_losses if len(c.finite)]
    limit = max(_HUGE, _HUGE_FOR_THE_LOSS * float(sum(losses)))
    for norm in (curve.finite for curve in norms(curves)):
        huge = norm.values > limit
        if len(norm) < _FEWEST_VALUES or huge.mean() < _THROUGHOUT or not np.median(huge[-_LAST:]):
            continue
        evidence = (
            f"{norm.key} is huge throughout: its median is {shown(np.median(norm.values))}, and it "
            f"is above {shown(limit)} in {huge.mean():.0%} of its values."
        )
        advice = (
            "Clipping hides this. See whether the norm is taken before fp16's loss scale is "
            "undone, whether the loss is a sum and not a mean, and whether a layer is unstable."
        )
        step = norm.step(np.argmax(huge))
        yield Finding("gradient-norm", norm.key, step, "warning", evidence, advice)
