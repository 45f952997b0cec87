"""Predictions of shape (N, 1) meet targets of shape (N,), so each is compared with all."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from truetally.analysis.detectors.detector import (
    Detector,
    Facts,
    at,
)
from truetally.analysis.detectors.graphs import behind_views, inputs, operator

if TYPE_CHECKING:
    from truetally.guarding.losses import Loss

_LOSSES = {"MseLoss", "SmoothL1Loss", "HuberLoss"}
_DISTANCES, _REDUCTIONS = {"Pow", "Abs"}, {"Mean", "Sum"}


class BroadcastLoss(Detector):
    """In the autograd graph, N predictions become N × N differences that go straight into a mean.

    A loss on pairs subtracts predictions from each other first, or weighs the pairs afterwards.
    """

    kind = "broadcast-loss"
    is_early_only = True
    _has_found = False

    def loss(self, loss: Loss) -> None:
        for node in loss.nodes if self.training.reads_graphs and not self._has_found else ():
            if (difference := _difference(node, loss)) and (shape := _broadcast(difference, loss)):
                self.record(self.found(self.training.done + 1, line=loss.line, shape=shape))
                self._has_found = True
                return

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        rows = max(facts["shape"])
        evidence = (
            f"The loss at step {step:,}{at(facts['line'])} broadcasts predictions of shape "
            f"{facts['shape']} to ({rows}, {rows}), so each is compared with every target."
        )
        cure = "The model can only learn the mean. Give the two one shape, as with squeeze(-1)."
        return "loss", evidence, cure


def _difference(node: Any, loss: Loss) -> Any:
    """Return the node that compares two tensors, if this one is their mean or total distance."""
    if operator(node) in _LOSSES and loss.shape(node) == ():
        return node
    if operator(node) in _REDUCTIONS and loss.shape(node) == ():
        (distance,) = inputs(node)
        if operator(distance) in _DISTANCES and operator(inputs(distance)[0]) == "Sub":
            return inputs(distance)[0]
    return None


def _broadcast(difference: Any, loss: Loss) -> tuple[int, ...] | None:
    """Return the shape of predictions that are made square, unless they meet themselves."""
    sides = [edge for edge in difference.next_functions if edge[0] is not None]
    whole = loss.shape(difference) if operator(difference) == "Sub" else loss.shape(*sides[0])
    sides = [edge[0].next_functions[0] if operator(edge[0]) == "Expand" else edge for edge in sides]
    if not whole or whole != (whole[0],) * 2 or whole[0] < 2:
        return None
    shapes = [loss.shape(*edge) for edge in sides]
    are_apart = len({behind_views(node) for node, _ in sides}) == len(sides)
    return shapes[0] if are_apart and {*shapes} <= {whole[:1], (whole[0], 1)} else None
