"""The end-of-sequence token doubles as padding, and is masked along with it."""

from __future__ import annotations

from collections.abc import Sequence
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
    from truetally.guarding.training import Training

_FEWEST_ROWS = 4


class MaskedEos(Detector):
    """In every padded row, the last attended token is the padding id and is no target.

    The token before it is one, which spares masked prompts and masked language models.
    """

    kind = "masked-eos"
    needs = CALLS, OUTPUTS
    is_early_only = True
    is_revocable = True

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._padded = self._masked = self._learned = 0

    def step(self, step: int, optimizer: Optimizer) -> None:
        for ids, targets, mask, *_ in tokens_of(self.training.calls):
            if mask is None or ids.shape[1] < 3:
                continue
            last = (mask.cumsum(1) < mask.sum(1, keepdim=True)).sum(1, keepdim=True).clamp(min=2)
            padding = ids.gather(1, mask.int().argmin(1, keepdim=True))
            is_padded = ~mask.all(1, keepdim=True) & (targets != IGNORED).any(1, keepdim=True)
            is_masked = (
                (ids.gather(1, last) == padding)
                & (targets.gather(1, last - 1) == IGNORED)
                & (targets.gather(1, last - 2) == ids.gather(1, last - 1))
            )
            # A row that is cut off, or that lacks the token, says nothing either way.
            ends = is_padded & (ids.gather(1, last) == padding)
            counts = ends, ends & is_masked, is_padded & (targets == padding)
            self.defer(partial(self._entries, step), [part.sum() for part in counts])

    def _entries(self, step: int, counts: Sequence[int]) -> Entries:
        self._padded += counts[0]
        self._masked += counts[1]
        self._learned += counts[2]
        if self._masked < _FEWEST_ROWS:
            return []
        is_always = self._masked == self._padded and not self._learned
        return self.found(step, rows=self._masked) if is_always else self.found(step)

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = (
            f"By step {step:,}, {facts['rows']:,} padded rows have ended with the token that also "
            "pads them, and it was masked in each, so the model never learns to stop."
        )
        cure = "Mask the labels by attention_mask and not by the padding id, or add a pad token."
        return "labels", evidence, cure
