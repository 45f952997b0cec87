"""Rows of an embedding are frozen by zeroing their gradient, and weight decay shrinks them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from truetally.analysis.detectors.detector import (
    GRADIENTS,
    INSIDE,
    Detector,
    Entries,
    Facts,
)
from truetally.analysis.detectors.layers import (
    is_a,
)

if TYPE_CHECKING:
    from torch import Tensor

    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.placement import Weight
    from truetally.guarding.training import Training

_IDS_AT_MOST = 256
_FEWEST_ROWS = 4


@dataclass
class _Lookup:
    """The rows that a call used, which of them were sent a gradient, and then lost it."""

    weight: Weight
    ids: Tensor
    is_frozen: Tensor | None = None
    norms: Tensor | None = None  # before the step


class DecayedRows(Detector):
    """A gradient came for a row, the step found none, and at the next call the row has shrunk.

    A row that no batch used was sent none, and a script that restores its rows has done so by then.
    """

    kind = "decayed-rows"
    needs = INSIDE, GRADIENTS
    is_early_only = True
    is_by_layer = True

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._lookups: dict[str, _Lookup] = {}

    def step(self, step: int, optimizer: Optimizer) -> None:
        training = self.training
        if training.taken == 3:
            self.remove()
        for one in training.optimizers if not (training.taken or training.is_compiled) else ():
            decayed = {id(p) for g in one.groups if g.get("weight_decay") for p in g["params"]}
            for weight in training.watched(training.survey.weights):
                owner = weight.owner
                is_plain = is_a(owner, "Embedding") and not (owner.sparse or owner.max_norm)
                if (
                    is_plain
                    and id(weight.parameter) in decayed
                    and not is_a(weight.parameter, "DTensor")
                ):
                    hook = partial(self._looked_up, weight)
                    self.handles.append(self.attach(owner, "register_forward_hook", hook))

    def gradients(self, optimizer: Optimizer) -> None:
        for lookup in self._lookups.values():
            parameter, ids = lookup.weight.parameter, lookup.ids
            if lookup.is_frozen is not None and lookup.norms is None and parameter.grad is not None:
                lookup.is_frozen &= ~parameter.grad[ids].any(1)
                lookup.norms = _norms(lookup)

    def remove(self) -> None:
        self._lookups = {}
        super().remove()

    def _looked_up(self, weight: Weight, module: Any, args: Any, output: Any) -> None:
        lookup = self._lookups.get(weight.name)
        if lookup and lookup.is_frozen is not None and lookup.norms is not None:
            shrunk = lookup.is_frozen & (_norms(lookup) < lookup.norms)
            self.defer(partial(self._entries, self.training.done, weight.name), lookup.ids, shrunk)
            lookup.is_frozen = None
        elif not lookup and args and output.requires_grad and output.shape[:-1] == args[0].shape:
            ids = args[0].reshape(-1)[:_IDS_AT_MOST].clone()
            lookup = self._lookups[weight.name] = _Lookup(weight, ids)
            came = partial(_note_gradient, lookup, module.padding_idx)
            output.register_hook(self.training.hook(came, kind=self.kind))

    def _entries(self, step: int, name: str, ids: Sequence[int], shrunk: Sequence[bool]) -> Entries:
        rows = {row for row, has_shrunk in zip(ids, shrunk, strict=True) if has_shrunk}
        return self.found(step, name=name, rows=len(rows)) if len(rows) >= _FEWEST_ROWS else []

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = (
            f"At step {step:,}, {facts['rows']:,} rows of {facts['name']} were used and had their "
            "gradient zeroed, and weight decay shrank them all the same."
        )
        cure = "Give that weight a group with weight_decay=0, or restore the rows after each step."
        return facts["name"], evidence, cure


def _note_gradient(lookup: _Lookup, padding: int | None, gradient: Tensor | None) -> None:
    if gradient is not None:
        came = gradient.detach().flatten(0, -2) if gradient.ndim > 1 else gradient.detach()[None]
        lookup.is_frozen = came[:_IDS_AT_MOST].any(1) & (
            lookup.ids != (-1 if padding is None else padding)
        )


def _norms(lookup: _Lookup) -> Tensor:
    return lookup.weight.parameter.detach()[lookup.ids].float().square().sum(1)
