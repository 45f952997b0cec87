"""Gradients are clipped while the loss scale is still in them."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

from truetally.analysis.detectors.detector import (
    GRADIENTS,
    Detector,
    Entries,
    Facts,
)
from truetally.analysis.finding import shown

if TYPE_CHECKING:
    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.training import Training
    from truetally.guarding.updates import Layers

_LEAST_SCALE = 64
_CLOSE = 1e-3  # clipping adds a small epsilon, and rounds in 32 bits


class ScaledClipping(Detector):
    """At two inspections, the gradient's norm times the loss scale is one round number.

    If clipping is right and bites at every step, the norm itself is the round number.
    """

    kind = "scaled-clipping"
    needs = (GRADIENTS,)

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._limits: dict[int, float] = {}

    def after_step(self, optimizer: Optimizer) -> None:
        if optimizer.update:
            step = self.training.step_of(optimizer)
            optimizer.update.readers.append(partial(self._entries, step, optimizer.index))

    def _entries(self, step: int, index: int, layers: Layers, scale: float) -> Entries:
        norm = math.sqrt(sum(norms.gradient for norms in layers.values()))
        earlier, limit = self._limits.get(index, 0.0), norm * scale
        self._limits[index] = limit
        is_limit = math.isclose(limit, earlier, rel_tol=_CLOSE) and _is_round(limit)
        if scale >= _LEAST_SCALE and is_limit and not _is_round(norm):
            return self.found(step, limit=float(f"{limit:.2g}"), scale=scale)
        return []

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = (
            f"At step {step:,}, the gradient was clipped to {shown(facts['limit'])} with the loss "
            f"scale still in it, so the optimizer gets one {shown(facts['scale'])} times too small."
        )
        return "grad_norm", evidence, "Call scaler.unscale_(optimizer) before clipping."


def _is_round(number: float) -> bool:
    return 0 < number < math.inf and math.isclose(number, float(f"{number:.2g}"), rel_tol=_CLOSE)
