"""A causal model's labels are shifted twice, so it learns the token after the next."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any

from truetally.analysis.detectors.detector import (
    CALLS,
    OUTPUTS,
    Detector,
    Entries,
    Facts,
)
from truetally.analysis.detectors.sequences import agreements, offset_of, tokens_of

if TYPE_CHECKING:
    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.training import Training


class DoubleShift(Detector):
    """Some output's targets are 2 ahead and none's are 1 ahead, as they are beside extra heads."""

    kind = "double-shift"
    needs = CALLS, OUTPUTS
    is_early_only = True
    is_revocable = True

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._offsets: Counter[int | None] = Counter()

    def step(self, step: int, optimizer: Optimizer) -> None:
        if found := tokens_of(self.training.calls):
            counts = [agreements(tokens, axis) for tokens in found for axis in (0, 1)]
            self.defer(partial(self._entries, step), counts)

    def _entries(self, step: int, counts: Any) -> Entries:
        self._offsets.update(set(map(offset_of, counts)))
        if self._offsets[2] < 2:  # heads may take turns
            return []
        return self.found(step) if self._offsets[1] else self.found(step, offset=2)

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = f"At step {step:,}, each position's target is the input token 2 places ahead."
        cure = (
            "The labels are shifted twice. Transformers' causal models shift them inside, so give "
            "them labels=input_ids."
        )
        return "labels", evidence, cure
