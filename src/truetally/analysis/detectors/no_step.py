"""`optimizer.step()` is never called."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from truetally.analysis.detectors.detector import (
    GRADIENTS,
    Detector,
    Entries,
    Facts,
    at,
)

if TYPE_CHECKING:
    from torch import Tensor

    from truetally.guarding.calls import Call
    from truetally.guarding.losses import Loss
    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.training import Training

_CLEARED = 12  # times, with sound gradients; a loss scaler skips only those that are not
_UNCLEARED = 2048  # passes, more than any accumulation


class NoStep(Detector):
    """Gradients come and are cleared, no optimizer has ever stepped, and the weights stay put.

    If they move all the same, the script updates them by hand, and the guard says that it is blind.
    """

    kind = "no-step"
    needs = (GRADIENTS,)
    is_early_only = True
    is_revocable = True

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._count = self._cleared = 0
        self._first: Tensor | None = None
        self._line = ""
        self._is_over = self._has_found = self._is_analysis = False

    def loss(self, loss: Loss) -> None:
        if not self._is_over:
            self._line, self._is_analysis = loss.line, not loss.accumulates

    def backward(self, call: Call) -> None:
        self._is_analysis |= call.takes_activations or not call.is_training

    def arrival(self, optimizer: Optimizer, gradient: Tensor) -> None:
        # Saliency, an attack or a Fisher matrix has gradients and no steps by design.
        if self._is_over or self._is_analysis or not optimizer.keeps_gradients:
            return
        weight = optimizer.sentinels[0]
        if self.training.optimizers.any_steps:  # a critic may be trained alone at first
            return
        if self._first is None:
            self._first, self._watched = weight.values().clone(), weight
        if weight.parameter is self._watched.parameter:
            left = weight.gradient()
            is_sound = gradient.isfinite().all() & gradient.any()
            has_moved = (weight.values() != self._first).any()
            self._count += 1
            self._is_over = self._count >= _UNCLEARED
            build = partial(self._entries, self._count, self._line)
            self.defer(build, is_sound, left is not None and left.any(), has_moved)

    def before_step(self, optimizer: Optimizer) -> None:
        self._is_over = True
        if self._first is not None and not optimizer.taken:
            # With a tensor, it comes after what is still waiting for the device.
            self.defer(lambda _: self.found(0) if self._has_found else [], self._first.any())

    def _entries(
        self, count: int, line: str, is_sound: bool, is_left: bool, has_moved: bool
    ) -> Entries:
        self._cleared += is_sound and not is_left
        if self._cleared <= _CLEARED and count < _UNCLEARED:
            return []
        if has_moved:
            self._is_over = True
            self.training.cannot_see("the weights change with no optimizer's step")
            return self.found(0) if self._has_found else []
        if self._has_found:
            return []
        self._has_found = True
        return self.found(self.training.done, passes=count, name=self._watched.name, line=line)

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = (
            f"After {facts['passes']:,} backward passes{at(facts['line'])}, the optimizer has not "
            f"stepped, and {facts['name']} has not changed."
        )
        return "optimizer", evidence, "Call optimizer.step() after backward(), before zero_grad()."
