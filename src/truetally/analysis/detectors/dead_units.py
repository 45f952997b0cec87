"""Nearly all of a layer's ReLUs give 0 for every sample, and so can never learn again."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from truetally.analysis.detectors.detector import (
    INSIDE,
    Detector,
    Entries,
    Facts,
)
from truetally.analysis.detectors.graphs import behind_views, inputs, operator, parameter_of

if TYPE_CHECKING:
    from torch import Tensor

    from truetally.guarding.losses import Loss
    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.training import Training

# The axis of a layer's units, by its operator.
_UNITS = {"Addmm": -1, "Mm": -1, "Convolution": 1, "NativeBatchNorm": 1, "CudnnBatchNorm": 1}
_FEWEST_UNITS, _FEWEST_SAMPLES = 8, 8
_NEARLY_ALL, _ALL = 0.9, 0.98  # a healthy layer may have half of its units silent
_IN_A_ROW = 3
_DENSER = (8, 16, 24, 32, 48, 64)  # steps: a rate that is too high kills them early


class DeadUnits(Detector):
    """Hooks the ReLUs' autograd nodes. A unit is dead if a gradient comes to it and none passes.

    None comes to an idle expert, behind a margin that is met, or before an adapter that is at zero.
    """

    kind = "dead-units"
    needs = (INSIDE,)
    is_by_layer = True

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._hooked_at, self._has_relus = 0, False
        self._shares: dict[str, deque[float]] = {}
        self._counts: list[tuple[str, Tensor, Tensor, int]] = []
        self._worst = 0.0

    def loss(self, loss: Loss) -> None:
        training, step = self.training, self.training.done + 1
        is_due = training.is_inspected(step) or step - training.start in _DENSER
        if not is_due or step == self._hooked_at or not (self._has_relus or training.is_early):
            return
        self._hooked_at = step
        layers = {id(w.parameter): w.layer for w in training.watched(training.survey.weights)}
        for node in loss.nodes:
            if (
                operator(node) == "Relu"
                and operator(layer := behind_views(inputs(node)[0])) in _UNITS
            ):
                self._has_relus = True
                if name := layers.get(id(parameter_of(layer))):
                    count = partial(self._count, name, _UNITS[operator(layer)])
                    self.handles.append(node.register_hook(training.hook(count, kind=self.kind)))

    def _count(self, name: str, axis: int, passed: Any, given: Any) -> None:
        if passed[0] is None or given[0] is None or passed[0].ndim < 2:
            return
        units = passed[0].shape[axis]
        if units >= _FEWEST_UNITS and passed[0].numel() >= _FEWEST_SAMPLES * units:
            others = [other for other in range(passed[0].ndim) if other != axis % passed[0].ndim]
            came, went = (_any(g[0].detach(), others) for g in (given, passed))
            self._counts.append((name, came.sum(), went.sum(), units))

    def step(self, step: int, optimizer: Optimizer) -> None:
        self.remove()
        if self._counts:
            self.defer(partial(self._entries, step), self._counts)
            self._counts = []

    def _entries(self, step: int, counts: Sequence[tuple[str, int, int, int]]) -> Entries:
        dead: dict[str, float] = {}
        for name, came, went, units in counts:  # a layer may run more than once
            dead[name] = min(dead.get(name, 1.0), (came - went) / units)
        for name, share in dead.items():
            shares = self._shares.setdefault(name, deque([0.0], maxlen=_IN_A_ROW))
            shares.append(share)
            if min(shares) >= _NEARLY_ALL and min(shares) > self._worst:
                self._worst = min(shares)
                yield from self.found(step, is_hint=self._worst < _ALL, layer=name, share=share)

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = (
            f"By step {step:,}, {facts['share']:.0%} of the ReLUs after the layer {facts['layer']} "
            f"give 0 for every sample, in {_IN_A_ROW} checks running."
        )
        cure = "Lower the learning rate and scale the inputs, or use LeakyReLU or GELU."
        return facts["layer"], evidence, cure


def _any(gradient: Tensor, axes: list[int]) -> Tensor:
    """Tell for each unit whether it has a gradient, with no temporary of the gradient's size."""
    return (gradient.amax(axes) != 0) | (gradient.amin(axes) != 0)
