"""A pretrained part is left in evaluation mode, under a new head that is not."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from truetally.analysis.detectors.detector import (
    CALLS,
    Detector,
    Facts,
)
from truetally.analysis.detectors.layers import (
    has_batch_statistics,
    has_dropout,
    learns,
)

if TYPE_CHECKING:
    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.training import Training


class PartialEvalMode(Detector):
    """A part that learns has all its dropout off, while the model around it is in training mode."""

    kind = "partial-eval-mode"
    needs = (CALLS,)
    is_revocable = is_by_layer = True

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._told: Any = None

    def step(self, step: int, optimizer: Optimizer) -> None:
        training = self.training
        if not (training.is_inspected(step) and any(call.is_training for call in training.calls)):
            return
        modules = dict(training.modules())
        if not any(module.training and learns(module) for module in modules.values()):
            return  # nothing trains in training mode, which is `eval-mode`
        found, prefix = None, "."
        for name, part in modules.items():
            if not (part.training or name.startswith(prefix) or training.is_ignored(f"{name}.")):
                prefix, inside = f"{name}.", list(part.modules())
                is_off = not any(module.training for module in inside)
                if is_off and any(map(has_dropout, inside)) and any(map(learns, inside)):
                    # Partly frozen, or with batch norm to hold still, it may be so on purpose.
                    is_frozen = not all(p.requires_grad for p in part.parameters())
                    found = name, is_frozen or any(map(has_batch_statistics, inside))
                    break
        if found != self._told:
            self._told = found
            self.record(
                self.found(step, is_hint=found[1], part=found[0]) if found else self.found(step)
            )

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = (
            f"At step {step:,}, {facts['part']} learns in evaluation mode, with all its dropout "
            "off, while the rest of the model is in training mode."
        )
        cure = "from_pretrained() leaves a model so. Call train() on the whole model."
        return facts["part"], evidence, cure
