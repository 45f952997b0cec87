"""The norms of one layer, at the steps that the guard inspects."""

import math
from dataclasses import replace

from typing_extensions import Self

from truetally.states.arithmetic import divide
from truetally.states.state import Readings, State
from truetally.states.undefined import Undefined

LAYERS = "layers/"


class LayerNorms(State, kind="guard.layer_norms"):
    """Sums of squares over the ranks' shards. A window reads as their root mean square.

    `looks` counts the inspections, and `unreduced` the gradients whose norm no rank can know alone.

    >>> (LayerNorms(1, 9.0, 64.0, 1.0) + LayerNorms(1, 16.0, 36.0, 0.0)).read()
    {'grad_norm': 5.0, 'weight_norm': 10.0, 'update_ratio': 0.1}
    """

    looks: int = 0
    gradient: float = 0.0
    weight: float = 0.0
    update: float = 0.0
    unreduced: int = 0

    def merge(self, other: Self) -> Self:
        return replace(super().merge(other), looks=max(self.looks, other.looks))

    def then(self, later: Self) -> Self:
        self.check_mergeable(later)
        return super().merge(later)

    def read(self) -> Readings:
        partial = Undefined("the gradient is sparse, or yet to be summed over the ranks")
        squares = {
            "grad_norm": partial
            if self.unreduced
            else divide(self.gradient, self.looks, "no inspection"),
            "weight_norm": divide(self.weight, self.looks, "no inspection"),
            "update_ratio": divide(self.update, self.weight, "the weights are all zero"),
        }
        return {name: math.sqrt(x) if x > 0 else x for name, x in squares.items()}
