"""Padding counts in the loss."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from truetally.analysis.detectors.detector import (
    CALLS,
    OUTPUTS,
    Detector,
    Entries,
    Facts,
)
from truetally.analysis.detectors.sequences import tokens_of
from truetally.states.elementwise import IGNORED

if TYPE_CHECKING:
    from truetally.guarding.optimizers import Optimizer

_FEWEST = 8  # positions
_NEARLY_ALL = 0.95


class PaddingInLoss(Detector):
    """Where `attention_mask` is 0, the positions have a loss, and all have one target.

    An encoder-decoder's mask belongs to its source, so there the targets vary.
    """

    kind = "padding-in-loss"
    needs = CALLS, OUTPUTS
    is_early_only = True
    _has_found = False

    def step(self, step: int, optimizer: Optimizer) -> None:
        for _, targets, mask, *_ in tokens_of(self.training.calls):
            if mask is not None and mask.shape[1] > 1:
                # The last of a row's left padding predicts its first token.
                is_padding, targets = ~(mask[:, :-1] | mask[:, 1:]), targets[:, :-1]
                highest = targets.where(is_padding, IGNORED).amax()
                alike = (is_padding & (targets == highest)).sum()
                counts = is_padding.sum(), alike, highest, (targets != IGNORED).sum()
                self.defer(partial(self._entries, step), *counts)

    def _entries(self, step: int, padding: int, alike: int, target: int, targets: int) -> Entries:
        if self._has_found or target < 0 or alike < max(_FEWEST, _NEARLY_ALL * padding):
            return []
        self._has_found = True
        return self.found(step, share=alike / targets, target=target)

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = (
            f"At step {step:,}, {facts['share']:.0%} of the loss's targets are padding: "
            f"attention_mask is 0 there, and the label is {facts['target']}."
        )
        return "labels", evidence, "Set the labels to -100 wherever attention_mask is 0."
