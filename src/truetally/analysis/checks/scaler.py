"""An fp16 loss scale that collapses. One that halves now and then is doing its job."""

from collections.abc import Iterator

import numpy as np

from truetally.analysis.curves import Curve, Curves
from truetally.analysis.finding import Finding, shown
from truetally.analysis.noise import running_median
from truetally.keys import Role

_COLLAPSE = 256  # eight halvings in a row, where routine overflows take one or two
_MOST_SKIPPED = 0.25  # of the steps; a sound scaler skips one in a thousand
_SEARCH = 20  # steps: sixteen halvings take the usual first scale down to 1
_LEVEL, _LASTING = 5, 3  # windows
_ADVICE = "The gradients are exploding. Lower the learning rate, or train in bf16."


def find(curves: Curves) -> Iterator[Finding]:
    scale = curves.in_training(Role.LOSS_SCALE)
    if scale is None:
        return
    if found := _collapse(curves, scale) or _skipping(curves, scale) or _dip(scale):
        yield found


def _collapse(curves: Curves, scale: Curve) -> Finding | None:
    values, last = scale.values, scale.values[-1]
    notices = curves.in_training(Role.OVERFLOW_SCALE)
    if notices is not None and notices.steps[-1] >= scale.steps[-1]:
        last = min(last, notices.values[-1])
    # The final descent begins after the last time that the scale grew.
    grew = np.flatnonzero(np.diff(values) > 0)
    top = int(grew[-1]) + 1 if len(grew) else 0
    from_its_usual = last < 1 and last * _COLLAPSE <= np.median(values)
    if not (from_its_usual or (last <= 1 and last * _COLLAPSE <= values[top])):
        return None
    falling = np.flatnonzero(values[top:] < values[top])
    step = scale.step(top + falling[0] if len(falling) else -1)
    evidence = (
        f"{scale.key} collapses from step {step:,} on: it was {shown(values[top])}, and ends at "
        f"{shown(last)}."
    )
    return Finding("loss-scale", scale.key, step, "warning", evidence, _ADVICE)


def _skipping(curves: Curves, scale: Curve) -> Finding | None:
    skipped = curves.in_training(Role.SKIPPED)
    if skipped is None or len(skipped) <= _LASTING:
        return None
    share = np.nan_to_num(skipped.values[1:] / np.diff(skipped.steps), posinf=0)
    settled = skipped.steps[1:] > _SEARCH
    high = settled & (running_median(share, _LEVEL) > _MOST_SKIPPED)
    if not high[-_LASTING:].all():
        return None
    start = int(np.flatnonzero(~high)[-1]) + 1 if not high.all() else 0
    steps = skipped.step(-1) - skipped.step(start)
    step = skipped.step(start + 1)
    evidence = (
        f"The loss scaler has skipped {shown(skipped.values[start + 1 :].sum())} of the last "
        f"{steps:,} steps, from step {step:,} on; {scale.key} is {shown(scale.values[-1])}."
    )
    return Finding("loss-scale", scale.key, step, "warning", evidence, _ADVICE)


def _dip(scale: Curve) -> Finding | None:
    lowest = int(np.argmin(scale.values))
    low, last = scale.values[lowest], scale.values[-1]
    if not low < min(1, last):
        return None
    evidence = (
        f"{scale.key} dips to {shown(low)} at step {scale.step(lowest):,}, and recovers to "
        f"{shown(last)}."
    )
    advice = "Small gradients are lost while it is below 1; bf16 needs no scale."
    return Finding("loss-scale", scale.key, scale.step(lowest), "info", evidence, advice)
