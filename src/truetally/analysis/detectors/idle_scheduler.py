"""A learning-rate scheduler is made, and never stepped."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from truetally.analysis.detectors.detector import (
    Detector,
    Facts,
)
from truetally.analysis.finding import shown

if TYPE_CHECKING:
    from truetally.guarding.calls import Call
    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.training import Training

_EPOCHS = 2  # so that one which is stepped once an epoch has had its turn
_STEPS_AT_ZERO = 100  # where no loader shows the epochs


class IdleScheduler(Detector):
    """A scheduler leaves `initial_lr` in the groups. The rate never changes, and none is stepped.

    That is proof if the rate is 0. Otherwise the script may step it only later.
    """

    kind = "idle-scheduler"
    is_revocable = True

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._rates: dict[int, list[Any]] = {}
        self._epochs, self._position = 0, 0
        self._has_found = self._is_stepped = False

    def backward(self, call: Call) -> None:
        if call.source:
            self._epochs += call.source.position < self._position
            self._position = call.source.position

    def after_step(self, optimizer: Optimizer) -> None:
        groups, training = optimizer.groups, self.training
        if self._is_stepped or not groups or not all("initial_lr" in group for group in groups):
            return
        rates = [group.get("lr") for group in groups]
        if not all(isinstance(rate, int | float) for rate in rates):
            return
        if rates != self._rates.setdefault(optimizer.index, rates):
            self.scheduler_step()
            return
        is_long = not self._position and not self._epochs and training.taken >= _STEPS_AT_ZERO
        if not self._has_found and (self._epochs >= _EPOCHS or (is_long and not any(rates))):
            self._has_found = True
            facts = {"rate": max(rates), "steps": training.taken}
            self.record(self.found(training.done, is_hint=any(rates), **facts))

    def scheduler_step(self) -> None:
        self._is_stepped = True
        if self._has_found:
            self._has_found = False
            self.record(self.found(self.training.done))

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = (
            f"The optimizer has a scheduler that has not been stepped in {facts['steps']:,} steps, "
            f"so the learning rate is still {shown(facts['rate'])}."
        )
        return "lr", evidence, "Call scheduler.step() after optimizer.step(), or after each epoch."
