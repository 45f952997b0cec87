"""Probabilities go into a loss that takes logits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from truetally.analysis.detectors.detector import (
    INSIDE,
    Detector,
    Facts,
    at,
)
from truetally.analysis.detectors.graphs import behind_views, inputs, operator
from truetally.analysis.detectors.layers import (
    is_a,
)

if TYPE_CHECKING:
    from truetally.guarding.losses import Loss

# The loss's first operator, the one that must not feed it, and the layer that has that one.
_TWICE = {"LogSoftmax": "Softmax", "BinaryCrossEntropyWithLogits": "Sigmoid"}


class DoubleSoftmax(Detector):
    """In the autograd graph, a softmax feeds the loss's own, with only views between."""

    kind = "double-softmax"
    needs = (INSIDE,)
    is_early_only = True
    _has_found = False

    def loss(self, loss: Loss) -> None:
        for node in loss.nodes if self.training.reads_graphs and not self._has_found else ():
            first = _TWICE.get(operator(node))
            if first and operator(behind_views(inputs(node)[0])) == first:
                layers = [name for name, module in self.training.modules() if is_a(module, first)]
                facts = {
                    "line": loss.line,
                    "function": first.lower(),
                    "layer": "".join(layers[-1:]),
                }
                self.record(self.found(self.training.done + 1, is_hint=False, **facts))
                self._has_found = True
                return

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        function = facts["function"]
        evidence = (
            f"The loss at step {step:,}{at(facts['line'])} is given the output of a "
            f"{function}{at(facts['layer'])}, and applies a {function} of its own."
        )
        cure = f"That flattens the gradients. Take the model's {function} out, and pass it logits."
        return facts["layer"] or "loss", evidence, cure
