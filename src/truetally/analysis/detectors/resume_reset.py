"""After a resume, the optimizer's state or the learning-rate schedule starts again."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from truetally.analysis.detectors.detector import (
    Detector,
    Entries,
    occurrence,
    state,
)
from truetally.analysis.detectors.layers import (
    is_a,
)
from truetally.analysis.finding import Finding, counted, listed, shown
from truetally.report import Report
from truetally.states.guard import Occurrence, Series

if TYPE_CHECKING:
    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.training import Training

RESUME = "guard/resume"
RATES, STATE_STEPS = "guard/lr/", "guard/state_steps/"  # and the optimizer's index

_COMPARED = 4


class _Progress:
    """One optimizer's learning rate and step count, before a resume and just after."""

    def __init__(self, past: Report, index: int) -> None:
        self.rates, self.steps = (state(past, f"{k}{index}", Series) for k in (RATES, STATE_STEPS))
        self.count = self.rates.count
        self.rate: Any = 0.0
        self.resumed_rates: list[Any] = []
        self.resumed_steps: Any = 0


class ResumeReset(Detector):
    """The first rank remembers each optimizer's progress in the Tally's state."""

    kind = "resume-reset"
    keys = (RESUME,)

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._progress: dict[int, _Progress] = {}

    def before_step(self, optimizer: Optimizer) -> None:
        if optimizer.index not in self._progress:
            self._progress[optimizer.index] = _Progress(self.training.past, optimizer.index)
        progress = self._progress[optimizer.index]
        progress.rate = _kept(optimizer.groups[0].get("lr", 0.0))
        if not progress.resumed_rates:
            progress.resumed_steps = _steps_taken(optimizer, progress.count)

    def after_step(self, optimizer: Optimizer) -> None:
        progress, index = self._progress[optimizer.index], optimizer.index
        if len(progress.resumed_rates) < _COMPARED:
            progress.resumed_rates.append(progress.rate)
        count, progress.count = progress.count, progress.count + 1

        def build(rate: float, steps: float) -> Entries:
            yield f"{RATES}{index}", Series.of(count, float(rate), 2)
            yield f"{STATE_STEPS}{index}", Series(count + 1, (), (int(steps),))

        if self.training.rank == 0:
            self.defer(build, progress.rate, _steps_taken(optimizer, progress.count))

    def step(self, step: int, optimizer: Optimizer) -> None:
        training = self.training
        if training.rank or not training.is_resumed or step - training.start != _COMPARED:
            return
        known = [
            (
                index,
                (p.steps.latest[-1], p.resumed_steps),
                (p.rates.head[:_COMPARED], p.rates.latest, p.resumed_rates),
            )
            for index, p in self._progress.items()
            if p.steps.latest and p.resumed_rates
        ]

        def build(known: Any) -> Entries:
            facts = {index: {"state_steps": steps, "rates": rates} for index, steps, rates in known}
            yield RESUME, Occurrence(training.start + 1, self.me, facts)

        if known:
            self.defer(build, known)

    @classmethod
    def judge(cls, window: Report, total: Report) -> Finding | None:
        if not (seen := occurrence(total, RESUME)):
            return None
        resets, lost = [], {}
        for index, facts in seen.facts.items():
            whose = "the optimizer" if len(seen.facts) == 1 else f"optimizer {index}"
            (before, after), (first, last, now) = facts["state_steps"], facts["rates"]
            # A distributed checkpoint fills an optimizer by one empty step, before it loads.
            if after < before and after <= 1:
                lost["optimizer"] = True
                resets.append(
                    f"{whose}'s state starts again (it had taken {counted(before, 'step')}, and "
                    f"now has taken {after:,.0f})"
                )
            if _starts_again(first, last, now):
                lost["scheduler"] = True
                resets.append(
                    f"{whose}'s learning rate follows its schedule from the start (it was "
                    f"{shown(last[-1])}, and at step {seen.step + 1:,} is {shown(now[1])}, "
                    "as at step 2)"
                )
        if not resets:
            return None
        evidence = f"After the resume at step {seen.step:,}, {listed(resets)}."
        advice = f"Save and load the state_dict() of the {' and the '.join(lost)} with the weights."
        key = "optimizer" if "optimizer" in lost else "lr"
        return Finding(cls.kind, key, seen.step, "warning", evidence, advice)


def _starts_again(first: Sequence[float], last: Sequence[float], now: Sequence[float]) -> bool:
    """The first rate of `now` is no guide: loading an optimizer restores it for one step."""
    if min(len(first), len(now)) < 3 or len(last) < 2:
        return False
    if not all(map(math.isclose, first[1:], now[1:])) or math.isclose(now[1], last[-1]):
        return False
    fall, early, later = last[-2] - last[-1], first[0] - first[1], first[1] - first[2]
    # A whole cosine ends as gently as it began, and then restarts by design.
    ends_a_cosine = later > 2 * early > 0 and math.isclose(fall, later, rel_tol=1e-3)
    return abs(now[1] - last[-1]) > 2.5 * abs(fall) and not ends_a_cosine


def _steps_taken(optimizer: Optimizer, count: int) -> Any:
    """Return the optimizer's own count, or the guard's if it has a state that keeps none."""
    first = next(filter(None, optimizer.state.values()), None)
    return _kept(first.get("step", max(count, 2))) if isinstance(first, dict) else 0


def _kept(number: Any) -> Any:
    """Copy a number that may be a tensor, which the optimizer changes in place."""
    if not is_a(number, "Tensor"):
        return number or 0.0
    part = number.to_local() if hasattr(number, "to_local") else number
    return part.item() if part.is_cpu else part.detach().float().reshape(()).clone()
