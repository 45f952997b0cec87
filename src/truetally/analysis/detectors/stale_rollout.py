"""The sampler's log-probabilities have drifted from the trainer's."""

from __future__ import annotations

from typing import TYPE_CHECKING

from truetally.analysis.detectors.detector import (
    Detector,
    Entries,
    occurrence,
    state,
)
from truetally.analysis.finding import Finding, shown
from truetally.report import Report
from truetally.states import Mean
from truetally.states.guard import Occurrence

if TYPE_CHECKING:
    from torch import Tensor


ROLLOUT_KL, FIRST_ROLLOUT = "guard/rollout_kl", "guard/first_rollout"

# Two engines with the same weights differ by about 1e-3 nats a token, and by more with experts.
_SUSPECT, _GROWTH, _WRONG = 2e-3, 4, 2e-2
_ADVICE = (
    "Send the new weights to the sampler after each update. If it has them, compare the two "
    "sides' temperature, precision and chat template."
)


class StaleRollout(Detector):
    kind = "stale-rollout"
    keys = ROLLOUT_KL, FIRST_ROLLOUT

    def rollout(self, sampler: Tensor, trainer: Tensor, is_counted: Tensor) -> None:
        gap, step = trainer - sampler, self.training.done + 1
        # Samplers give NaN for a token that they did not score.
        is_counted, gap = is_counted & gap.isfinite(), gap.clamp(max=20)

        def build(total: float, tokens: int) -> Entries:
            if tokens:
                yield ROLLOUT_KL, Mean(total, tokens)
                yield FIRST_ROLLOUT, Occurrence(step, self.me, {"kl": total / tokens})

        # exp(gap) − 1 − gap estimates the KL without bias, and is never negative.
        self.defer(build, (gap.expm1() - gap).where(is_counted, 0).sum(), is_counted.sum())

    @classmethod
    def judge(cls, window: Report, total: Report) -> Finding | None:
        mismatch = state(window, ROLLOUT_KL, Mean).read()["value"]
        first = occurrence(total, FIRST_ROLLOUT)
        if not first or not mismatch > min(_WRONG, max(_SUSPECT, _GROWTH * first.facts["kl"])):
            return None
        evidence = (
            f"By step {window.step:,}, the sampler's log-probabilities differ from the trainer's "
            f"by a KL of {shown(mismatch)} nats a token. It was {shown(first.facts['kl'])} at the "
            "first rollout, and a healthy one is below 0.001."
        )
        return Finding(cls.kind, ROLLOUT_KL, window.step, "warning", evidence, _ADVICE)
