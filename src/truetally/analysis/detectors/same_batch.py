"""Data-parallel ranks train on the same batches."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from truetally.analysis.detectors.data_replay import mixed
from truetally.analysis.detectors.detector import (
    CALLS,
    Detector,
    Entries,
    named,
    state,
)
from truetally.analysis.finding import Finding
from truetally.report import Report
from truetally.states.guard_hashes import BatchHashes, Groups

if TYPE_CHECKING:
    from torch import Tensor

    from truetally.guarding.calls import Call
    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.training import Training

BATCH_HASHES = "guard/batch_hashes"
_CALLS_COMPARED = 4
_IN_A_ROW = 3

_ADVICE = (
    "Their extra work adds nothing. Use a distributed sampler, or seed the data by rank. If they "
    "share batches by design, give the Tally mesh= and replicated_dims=."
)


class SameBatch(Detector):
    """From each inspection on, a few steps send a hash of their inputs."""

    kind = "same-batch"
    needs = (CALLS,)
    keys = (BATCH_HASHES,)

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._hashes: list[Tensor] = []

    def backward(self, call: Call) -> None:
        training = self.training
        if len(training.calls) < _CALLS_COMPARED and self._compares(training.done + 1):
            self._hashes += call.hashes

    def step(self, step: int, optimizer: Optimizer) -> None:
        hashes, self._hashes = self._hashes, []
        if self._compares(step) and self.training.survey.is_placed:
            self.defer(partial(self._entries, step, self.training.survey.data_group), hashes)

    def _compares(self, step: int) -> bool:
        return self.training.tally.world_size > 1 and self.training.is_inspected(step, _IN_A_ROW)

    def _entries(self, step: int, group: str, hashes: Sequence[int]) -> Entries:
        groups: Groups = {(group, ()): {(mixed(hashes),): self.me}} if hashes else {}
        yield BATCH_HASHES, BatchHashes(self.training.world_size, {step: (self.me, groups)})

    @classmethod
    def judge(cls, window: Report, total: Report) -> Finding | None:
        alike: dict[int, dict[int, tuple[int, ...]]] = {}  # by ranks, and then by step
        for step, (_, groups) in state(total, BATCH_HASHES, BatchHashes).looks.items():
            for variants in groups.values():
                for batch, ranks in BatchHashes.suspect(variants).items():
                    alike.setdefault(ranks, {})[step] = batch
        for ranks, batches in alike.items():
            for step in batches:
                run = [batches.get(step + later) for later in range(_IN_A_ROW)]
                if None not in run and len(set(run)) > 1:  # a constant input is no batch
                    evidence = (
                        f"The model had the same inputs on {named(ranks)} in steps {step:,} to "
                        f"{step + _IN_A_ROW - 1:,}."
                    )
                    return Finding(cls.kind, "batch", step, "error", evidence, _ADVICE)
        return None
