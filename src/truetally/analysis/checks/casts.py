"""Watched tensors of which a cast would flush too much to zero, or clip too much."""

from collections.abc import Iterator

import numpy as np

from truetally.analysis.curves import Curves, stretches
from truetally.analysis.finding import Finding, Severity, listed
from truetally.analysis.noise import running_median
from truetally.analysis.tensors import Cast, casts_in
from truetally.keys import Role

# Per cent. Four-bit recipes flush a tenth of Gaussian values, and block scales clip a hundredth.
_LIMITS = {"underflow": (10.0, 35.0), "overflow": (0.5, 3.0)}
_CLEAR_SIGNAL_DB = 20  # the error is then a hundredth of the signal's power
_MODEST, _GRAVE = 30, 50  # per cent of underflow: what a clear signal excuses, and never does
_LASTING = 3  # windows
_ADVICE = {
    "underflow": "Try a larger scale, scaling by blocks, or a wider format for this layer.",
    "overflow": "Try a smaller scale, a margin on delayed scaling, or a wider format here.",
}


def find(curves: Curves) -> Iterator[Finding]:
    casts = casts_in(curves)
    for kind in _LIMITS:
        found = [hit for cast in casts if cast.measure == kind and (hit := _judge(curves, cast))]
        if not found:
            continue
        found.sort(key=lambda hit: (not hit[0].is_alarm, -hit[1]))
        worst = found[0][0]
        others = [name for finding, _, name in found[1:] if finding.severity == worst.severity]
        also = f" It is also high in {listed(others, most=2)}." if others else ""
        yield Finding(
            kind, worst.key, worst.step, worst.severity, worst.evidence + also, worst.advice
        )


def _judge(curves: Curves, cast: Cast) -> tuple[Finding, float, str] | None:
    curve = curves[cast.key].finite
    usual, lenient = _LIMITS[cast.measure]
    if not len(curve) or curve.values.max() < usual:
        return None
    target = cast.target(curves, curve.windows[-1])
    coarse = ("fp4", "e2m1") if cast.measure == "underflow" else ("mx",)
    limit = lenient if any(word in target for word in coarse) else usual
    # A single clipped step does harm, unless a loss scaler is there to skip it.
    every_step = cast.measure == "overflow" and not curves.in_training(Role.LOSS_SCALE)
    level = curve.values if every_step else running_median(curve.values, _LASTING)
    spans = stretches(level >= limit)
    spans = [s for s in spans if every_step or s[1] - s[0] >= min(_LASTING, len(curve))]
    if not spans:
        return None
    start, stop = spans[0][0], spans[-1][1]
    peak = start + int(np.argmax(curve.values[start:stop]))
    percent = float(curve.values[peak])
    fate = "round to zero" if cast.measure == "underflow" else "are clipped"
    evidence = (
        f"From step {curve.step(start):,}, up to {percent:.3g}% of the values of {cast.name} {fate}"
        f"{f' in {target}' if target else ''}; {curve.values[-1]:.3g}% do at the end."
    )
    severity: Severity = "warning"
    advice = _ADVICE[cast.measure]
    snr = curves.first(f"{cast.metric}/snr_db")
    if cast.measure == "underflow" and snr is not None and len(snr.finite) and percent < _GRAVE:
        clarity = snr.finite.values.min()
        # A softmax's gradient loses more and more as the model grows sure, and comes to no harm.
        modest = percent < max(_MODEST, 2 * curve.values[:_LASTING].max())
        if clarity >= _CLEAR_SIGNAL_DB and modest:
            severity = "info"
            advice = f"They are small: the signal stays {clarity:.0f} dB above the error."
    finding = Finding(cast.measure, cast.key, curve.step(start), severity, evidence, advice)
    return finding, percent, cast.name
