"""Training steps have no label to learn from."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from truetally.analysis.detectors.detector import (
    Detector,
    Entries,
    state,
)
from truetally.analysis.finding import Finding, Severity
from truetally.report import Report
from truetally.states.guard import Occasions

if TYPE_CHECKING:
    from torch import Tensor

    from truetally.guarding.losses import Loss
    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.training import Training

UNLABELLED, ZERO_GRADIENT = "guard/unlabelled", "guard/zero_gradient"

_FEWEST_STEPS = 5
_ADVICE = (
    "Look at the collator's mask, and at truncation: a response that is cut off, or a template "
    "that is not found, masks every label."
)
# A gradient of zero has other causes too, such as a margin that is met, so it takes more of them.
_SIGNS = (
    (UNLABELLED, 0.05, "every label was masked"),
    (ZERO_GRADIENT, 0.25, "the gradient was exactly zero, as it is without labels,"),
)


class NoLabels(Detector):
    """It reads the model's `labels`. If it is given none, a gradient of zero is the sign."""

    kind = "no-labels"
    keys = UNLABELLED, ZERO_GRADIENT

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._nonzero: dict[int, list[Tensor]] = {}
        self._has_classes = self._has_learned = False

    def loss(self, loss: Loss) -> None:
        if self.training.reads_graphs and not self._has_classes:
            self._has_classes = any(node.name().startswith("NllLoss") for node in loss.nodes)

    def arrival(self, optimizer: Optimizer, gradient: Tensor) -> None:
        if not optimizer.keeps_gradients and self.training.rank == 0:
            self._nonzero.setdefault(optimizer.index, []).append(gradient.any())

    def gradients(self, optimizer: Optimizer) -> None:
        if optimizer.keeps_gradients and self.training.rank == 0:
            found = (weight.gradient() for weight in optimizer.sentinels)
            self._nonzero[optimizer.index] = [g.any() for g in found if g is not None]

    def step(self, step: int, optimizer: Optimizer) -> None:
        training, nonzero = self.training, self._nonzero.pop(optimizer.index, [])
        labels = [call.is_labelled for call in training.calls if call.is_labelled is not None]
        # A policy's gradient is zero whenever its rollouts all earn the same reward.
        is_excused = training.has_rollouts or training.tally.is_paused
        if labels or (nonzero and not is_excused):
            self.defer(partial(self._entries, step), labels, nonzero)

    def _entries(self, step: int, labels: Sequence[bool], nonzero: Sequence[bool]) -> Entries:
        self._has_learned |= any(nonzero)
        # A margin that has come to be met gives no gradient either. Cross-entropy always gives one.
        may_be_met = self._has_learned and not self._has_classes
        if not any(labels or nonzero) and (labels or not may_be_met):
            yield UNLABELLED if labels else ZERO_GRADIENT, Occasions({self.training.rank: (step,)})

    @classmethod
    def judge(cls, window: Report, total: Report) -> Finding | None:
        for name, alarming, sign in _SIGNS:
            for rank, steps in sorted(state(total, name, Occasions).steps.items()):
                for start in range(len(steps) - _FEWEST_STEPS + 1):
                    first, count = steps[start], len(steps) - start
                    if (share := count / (steps[-1] - first + 1)) < alarming:
                        continue
                    where = f" on rank {rank}" if name == UNLABELLED and rank else ""
                    evidence = (
                        f"From step {first:,} to step {steps[-1]:,}, {sign} in {share:.0%} of the "
                        f"steps{where}."
                    )
                    severity: Severity = "error" if name == UNLABELLED and share == 1 else "warning"
                    return Finding(cls.kind, "labels", first, severity, evidence, _ADVICE)
        return None
