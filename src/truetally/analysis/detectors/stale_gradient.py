"""Gradients are not cleared between steps."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, NamedTuple

from truetally.analysis.detectors.detector import (
    GRADIENTS,
    Detector,
    occurrence,
)
from truetally.analysis.finding import Finding
from truetally.report import Report
from truetally.states.guard import Occurrence

if TYPE_CHECKING:
    from torch import Tensor

    from truetally.guarding.losses import Loss
    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.placement import Weight
    from truetally.guarding.training import Training

UNCLEARED = "guard/uncleared"

_PASSES_AT_MOST = 256
_ADVICE = "Each update then follows the sum of all gradients so far. Call zero_grad() every step."


class _Used(NamedTuple):
    """A gradient that a step has used, and whether any of it was left as each later pass began."""

    weight: Weight
    gradient: weakref.ref[Tensor]
    leftovers: list[Tensor]


class StaleGradient(Detector):
    """After an inspection, a sentinel's gradient must be gone before the next is added.

    It counts only if it is there for every pass: a GAN's generator leaves gradients in the
    discriminator, which are cleared only later.
    """

    kind = "stale-gradient"
    needs = (GRADIENTS,)
    keys = (UNCLEARED,)

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._used: dict[int, _Used] = {}
        self._accumulates = True

    def after_step(self, optimizer: Optimizer) -> None:
        for weight in optimizer.sentinels[:1] if optimizer.update else ():
            if (gradient := weight.parameter.grad) is not None:
                self._used[optimizer.index] = _Used(weight, weakref.ref(gradient), [])

    def loss(self, loss: Loss) -> None:
        # What `autograd.grad` returns may be copied over the old gradient, and is added to none.
        self._accumulates = bool(self._used) and loss.accumulates
        for index in list(self._used):
            self._note(index)

    def arrival(self, optimizer: Optimizer, gradient: Tensor) -> None:
        if optimizer.index in self._used:
            self._note(optimizer.index)

    def gradients(self, optimizer: Optimizer) -> None:
        used = self._used.pop(optimizer.index, None)
        if used and used.leftovers and _is_there(used):
            seen = Occurrence(self.training.step_of(optimizer), self.me, {"name": used.weight.name})
            self.defer(lambda left: [(UNCLEARED, seen)] if all(left) else [], used.leftovers)

    def _note(self, index: int) -> None:
        used = self._used[index]
        if not _is_there(used) or (left := used.weight.gradient()) is None:
            del self._used[index]
        elif self._accumulates and len(used.leftovers) < _PASSES_AT_MOST:
            used.leftovers.append(left.any())

    @classmethod
    def judge(cls, window: Report, total: Report) -> Finding | None:
        if not (seen := occurrence(total, UNCLEARED)):
            return None
        name = seen.facts["name"]
        evidence = (
            f"Step {seen.step:,} added its gradient to that of the step before: {name}.grad was "
            "never cleared."
        )
        return Finding(cls.kind, name, seen.step, "error", evidence, _ADVICE)


def _is_there(used: _Used) -> bool:
    gradient = used.weight.parameter.grad
    return gradient is not None and gradient is used.gradient()
