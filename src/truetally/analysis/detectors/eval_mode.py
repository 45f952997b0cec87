"""A model with dropout or batch norm trains wholly in evaluation mode."""

from __future__ import annotations

import weakref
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
from truetally.analysis.detectors.layers import (
    depends_on_mode,
    learns,
)
from truetally.analysis.finding import Finding
from truetally.report import Report
from truetally.states.guard import Occurrence

if TYPE_CHECKING:
    from torch import Tensor

    from truetally.guarding.calls import Call
    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.training import Training

EVALUATING = "guard/evaluating"

_IN_A_ROW = 3
_ROWS_AT_MOST = 1 << 15
_CALLS_AT_MOST = 4096  # without gradients, whose rows are hashed
_ADVICE = "Call model.train() after validating, and after from_pretrained()."


class EvalMode(Detector):
    """It walks the modules only at an inspection, when the model's flag changes, and in doubt.

    A policy is kept in evaluation mode on purpose, so that it is trained as it acted. It trains on
    rows that it has just seen without gradients, and never in training mode.
    """

    kind = "eval-mode"
    keys = (EVALUATING,)

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._flag: bool | None = None
        self._names: list[str] = []  # of the modules that are switched off, while all are
        self._evaluating: weakref.WeakSet[Call] = weakref.WeakSet()
        self._streak: list[list[Tensor]] = []  # the rows of each step
        self._rows: list[Tensor] = []
        self._acted: set[int] = set()
        self._trained: set[int] = set()
        self._hashed = 0

    def forward(self, call: Call) -> None:
        if len(self._streak) == _IN_A_ROW or not self._is_evaluating(
            call.is_training, call.has_grad
        ):
            return
        if call.has_grad:
            self._evaluating.add(call)
        elif self._hashed < _CALLS_AT_MOST and call.rows is not None:
            self._hashed += 1
            self.defer(partial(_remember, self._acted), call.rows.hashes())

    def backward(self, call: Call) -> None:
        if call in self._evaluating:
            self._rows += [call.rows.hashes()] if call.rows is not None and not self._rows else []
        elif self.training.is_early and call.rows is not None:
            self.defer(partial(_remember, self._trained), call.rows.hashes())

    def step(self, step: int, optimizer: Optimizer) -> None:
        if len(self._streak) == _IN_A_ROW:
            return
        calls, rows, self._rows = self.training.calls, self._rows, []
        is_off = all(call in self._evaluating for call in calls)
        is_off &= bool(calls) or self._is_evaluating(self.training.model.training, True)
        self._streak = [*self._streak, rows] if is_off else []
        if len(self._streak) == _IN_A_ROW:
            seen = Occurrence(step - _IN_A_ROW + 1, self.me, some(self._names))
            self.defer(partial(self._entries, seen), self._streak)

    def _entries(self, seen: Occurrence, steps: Any) -> Entries:
        rows = {row for step in steps for batch in step for row in batch}
        is_acted_on = 2 * len(rows & self._acted) > len(rows)
        # An estimate on the training split shows the model rows that it has trained on before.
        is_policy = is_acted_on and self._trained.isdisjoint(self._acted)
        return [] if is_policy else [(EVALUATING, seen)]

    def _is_evaluating(self, flag: bool, has_grad: bool) -> bool:
        is_due = self._names or self.training.is_inspected(self.training.done + 1)
        if flag != self._flag or (has_grad and is_due):
            self._flag, self._names = flag, self._switched_off()
        return bool(self._names)

    def _switched_off(self) -> list[str]:
        """Name the modules that the mode matters to, unless they or any that learn are training."""
        names, any_learns = [], False
        for name, module in self.training.modules():
            matters, is_trainable = depends_on_mode(module), learns(module)
            if module.training and (matters or is_trainable):
                return []
            any_learns |= is_trainable
            if matters:
                names.append(name or "the model")
        return names if any_learns else []

    @classmethod
    def judge(cls, window: Report, total: Report) -> Finding | None:
        if not (seen := occurrence(total, EVALUATING)):
            return None
        evidence = (
            f"The model trains in evaluation mode from step {seen.step:,} on, which switches off "
            f"the dropout or the batch statistics of {spelled(seen.facts)}."
        )
        return Finding(cls.kind, seen.facts["names"][0], seen.step, "warning", evidence, _ADVICE)


def _remember(known: set[int], rows: Sequence[int]) -> Entries:
    if len(known) < _ROWS_AT_MOST:
        known.update(rows)
    return []
