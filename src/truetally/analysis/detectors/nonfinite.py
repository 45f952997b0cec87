"""NaN or inf appears in the model's output, or reaches its weights."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from truetally.analysis.detectors.detector import (
    Detector,
    Entries,
    named,
    occurrence,
    some,
    spelled,
)
from truetally.analysis.finding import Finding
from truetally.report import Report
from truetally.states import FirstNonFinite
from truetally.states.guard import Occurrence

if TYPE_CHECKING:
    from torch import Tensor

    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.training import Training
    from truetally.guarding.updates import Layers

OUTPUT, WEIGHTS, LAYERS = "guard/spoiled_output", "guard/spoiled_weights", "guard/spoiled_layers"
FORWARD, BACKWARD, UPDATE = range(3)  # the stages of the occurrence

_ARRIVALS_AT_MOST = 256
_PASSES = {FORWARD: "forward pass", BACKWARD: "loss or the backward pass"}
_LOST = (
    "Go back to a checkpoint before it. Look at that batch, then try a lower learning rate, "
    "gradient clipping, or bf16 in place of fp16."
)
_UNHARMED = "The weights are unharmed so far. Look at that batch, and at fp16's range if in use."


class NonFinite(Detector):
    """Each step checks the outputs and the sentinels, and an inspection checks every layer."""

    kind = "nonfinite"
    keys = OUTPUT, WEIGHTS, LAYERS

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._arrived: deque[Tensor] = deque(maxlen=_ARRIVALS_AT_MOST)

    def arrival(self, optimizer: Optimizer, gradient: Tensor) -> None:
        self._arrived.append(gradient.float().sum())

    def after_step(self, optimizer: Optimizer) -> None:
        if optimizer.update:
            optimizer.update.readers.append(partial(self._layers, self.training.step_of(optimizer)))

    def step(self, step: int, optimizer: Optimizer) -> None:
        calls = self.training.calls
        weights = [w.values().float().sum() for o in self.training.optimizers for w in o.sentinels]
        gradients = [*self._arrived, *(total for call in calls for total in call.gradient_sums)]
        self._arrived.clear()
        outputs = [(call.is_labelled, call.peaks) for call in calls]
        self.defer(partial(self._sums, step), outputs, gradients, weights)

    def _sums(
        self, step: int, outputs: Any, gradients: Sequence[float], weights: Sequence[float]
    ) -> Entries:
        # An output of minus infinity is a masked logit, and a mean over no labels is NaN.
        peaks = [x for is_labelled, found in outputs if is_labelled is not False for x in found]
        forward = any(not x < math.inf for x in peaks)
        if not all(map(math.isfinite, weights)):
            stage = (
                FORWARD if forward else UPDATE if all(map(math.isfinite, gradients)) else BACKWARD
            )
            yield WEIGHTS, Occurrence(step, self.me, stage=stage)
        elif forward:
            yield OUTPUT, Occurrence(step, self.me, stage=FORWARD)

    def _layers(self, step: int, layers: Layers, _: float) -> Entries:
        spoiled = [key[0] for key, n in layers.items() if not math.isfinite(n.weight + n.update)]
        if spoiled:
            facts = {**some(spoiled[::-1]), "all": len(spoiled) == len(layers)}
            yield LAYERS, Occurrence(step, self.me, facts, UPDATE)

    @classmethod
    def judge(cls, window: Report, total: Report) -> Finding | None:
        weights, layers = occurrence(total, WEIGHTS), occurrence(total, LAYERS)
        seen = weights if weights and weights.step == lost_at(total) else layers
        lost = seen is not None
        if not (seen := seen or occurrence(total, OUTPUT)):
            return None
        what = "weights after" if lost else "model's output at"
        evidence, key = f"NaN or inf is in the {what} step {seen.step:,}.", "model"
        if seen.stage in _PASSES:
            evidence += f" It arose in the {_PASSES[seen.stage]} on {named(seen.ranks)}."
        watched = [s for s in window.states.values() if isinstance(s, FirstNonFinite) and s.tensor]
        if watched:
            key = watched[0].layer
            evidence += f" The watcher first saw it in the {watched[0].tensor} of {key}."
        elif layers and layers.step == seen.step and not layers.facts["all"]:
            key = layers.facts["names"][0]
            evidence += f" Counting from the output, it has reached {spelled(layers.facts)}."
        if lost:
            return Finding(cls.kind, key, seen.step, "error", evidence, _LOST)
        return Finding(cls.kind, key, seen.step, "warning", evidence, _UNHARMED)


def lost_at(total: Report) -> float:
    """Return the first step after which weights were not finite, or infinity."""
    seen = (occurrence(total, name) for name in (WEIGHTS, LAYERS))
    return min((one.step for one in seen if one), default=math.inf)
