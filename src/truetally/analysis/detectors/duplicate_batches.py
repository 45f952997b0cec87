"""Each of a DataLoader's workers gives the whole of an `IterableDataset`."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from truetally.analysis.detectors.detector import (
    Detector,
    Entries,
    Facts,
)

if TYPE_CHECKING:
    from torch import Tensor

    from truetally.guarding.loaders import Batch, Source
    from truetally.guarding.training import Training

_ROUNDS = 3  # of one batch from each worker


class DuplicateBatches(Detector):
    """The workers take turns, so each of a stream's first batches comes once from every one."""

    kind = "duplicate-batches"

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._rounds: dict[int, list[list[list[Tensor]]]] = {}  # the hashes, for each dataset

    def batch(self, batch: Batch) -> None:
        source = batch.source
        if source.sampler is not None or source.workers < 2:
            return
        rounds, turn = self._rounds.setdefault(source.dataset, []), source.position % source.workers
        if len(rounds) <= _ROUNDS and not turn:
            rounds.append([])
        if rounds and len(rounds[-1]) == turn and len(rounds) <= _ROUNDS:
            rounds[-1].append(batch.hashes())
            if len(rounds) == _ROUNDS and turn == source.workers - 1:
                self.defer(partial(self._entries, self.training.done + 1, source), rounds)

    def _entries(self, step: int, source: Source, rounds: Any) -> Entries:
        # Batches that never change are no stream of data.
        if all(len(set(turns)) == 1 for turns in rounds) and len({t[0] for t in rounds}) == _ROUNDS:
            return self.found(step, dataset=source.name, workers=source.workers)
        return []

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = (
            f"By step {step:,}, each batch of {facts['dataset']} has come {facts['workers']} times "
            "running, once from each of the loader's workers."
        )
        cure = "In its __iter__, give each worker its own share, by get_worker_info()."
        return "batch", evidence, cure
