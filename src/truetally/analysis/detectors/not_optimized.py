"""A parameter gets gradients, and no optimizer holds it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from truetally.analysis.detectors.detector import (
    Detector,
    Entries,
    occurrence,
    some,
    spelled,
)
from truetally.analysis.finding import Finding, Severity, counted
from truetally.report import Report
from truetally.states.guard import Occurrence
from truetally.states.guard_layers import LAYERS, LayerNorms

if TYPE_CHECKING:
    from torch import Tensor

    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.placement import Weight
    from truetally.guarding.training import Training

UNHELD = "guard/unheld"

_PATIENCE = 7  # steps, in which an optimizer that is seldom stepped would have moved them


class NotOptimized(Detector):
    """An inspection finds the suspects, and a few steps later they must still be as they were."""

    kind = "not-optimized"
    keys = (UNHELD,)
    is_by_layer = True

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._suspects: list[tuple[Weight, Any]] = []
        self._since = self._strays = 0

    def candidates(self) -> Sequence[Weight]:
        """Return the weights that should be in an optimizer if they have gradients."""
        return self.training.survey.weights

    def gradients(self, optimizer: Optimizer) -> None:
        if self._suspects or not optimizer.update:
            return
        held, training = self._held(), self.training
        unheld = [
            weight
            for weight in training.watched(self.candidates())
            if id(weight.parameter) not in held
            and weight.parameter.requires_grad
            and weight.parameter.grad is not None
            and weight.size
        ]
        own = {id(weight.parameter) for weight in training.survey.weights}
        others = [tensor for key, tensor in held.items() if key not in own]
        # Tensors outside the model that are given gradients are master copies, or their shards.
        masters = sum(tensor.numel() for tensor in others if tensor.grad is not None)
        if masters * training.world_size < sum(weight.parameter.numel() for weight in unheld):
            self._suspects = [(w, (w.fingerprint(), w.squares())) for w in unheld]
            self._since = training.step_of(optimizer)
            self._strays = sum(tensor.grad is None and tensor.requires_grad for tensor in others)

    def step(self, step: int, optimizer: Optimizer) -> None:
        if self._suspects and step >= self._since + _PATIENCE:
            held, suspects, self._suspects = self._held(), self._suspects, []
            still = [
                (weight.name, weight.layer, weight.copies, weight.fingerprint(), *before)
                for weight, before in suspects
                if id(weight.parameter) not in held
            ]
            self.defer(partial(self._entries, self._since, self._strays), still)

    def _held(self) -> dict[int, Tensor]:
        return {id(tensor): tensor for one in self.training.optimizers for tensor in one.tensors()}

    def _entries(self, step: int, strays: int, suspects: Any) -> Entries:
        """Name those that have not moved, and give their layers the norms that no step does."""
        names: list[str] = []
        layers: dict[tuple[str, str], LayerNorms] = {}
        for name, layer, copies, now, before, (gradient, weight) in suspects:
            if now == before:
                names.append(name)
                slot, norms = (LAYERS + layer, copies), (gradient or 0.0, weight, 0.0)
                layers[slot] = layers.get(slot, LayerNorms()) + LayerNorms(
                    1, *norms, gradient is None
                )
        if names:
            yield self.keys[0], Occurrence(step, self.me, {**some(names), "strays": strays})
        yield from layers.items()

    @classmethod
    def judge(cls, window: Report, total: Report) -> Finding | None:
        if not (seen := occurrence(total, cls.keys[0])):
            return None
        evidence = (
            f"At step {seen.step:,}, gradients reach {spelled(seen.facts)}, which no optimizer "
            "holds and nothing updates."
        )
        severity: Severity = "warning"
        advice = "Give them to an optimizer that the guard knows, or set requires_grad to False."
        if strays := seen.facts["strays"]:
            severity = "error"
            evidence += f" The optimizer holds {counted(strays, 'tensor')} that the model does not."
            advice = (
                "Make the optimizer last: after replacing layers, and after sharding the model."
            )
        return Finding(cls.kind, seen.facts["names"][0], seen.step, severity, evidence, advice)
