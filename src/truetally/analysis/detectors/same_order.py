"""`set_epoch` is never called, so a `DistributedSampler` shuffles every epoch alike."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from truetally.analysis.detectors.detector import (
    CALLS,
    Detector,
    Facts,
)

if TYPE_CHECKING:
    from truetally.guarding.calls import Call
    from truetally.guarding.loaders import Batch
    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.training import Training


class SameOrder(Detector):
    """Training has gone through a whole epoch, and starts the next with the same seed and epoch."""

    kind = "same-order"
    needs = (CALLS,)

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._epoch: tuple[Any, ...] | None = None  # the latest batch's dataset, seed and epoch
        self._trained: tuple[tuple[Any, ...], int] | None = None  # and position, if it trained
        self._has_found = False

    def batch(self, batch: Batch) -> None:
        sampler = batch.source.sampler
        # A subclass with an order of its own may take its randomness from elsewhere.
        order = getattr(getattr(type(sampler), "__iter__", None), "__qualname__", "")
        shuffles = order == "DistributedSampler.__iter__" and sampler.shuffle
        self._epoch = (batch.source.dataset, sampler.seed, sampler.epoch) if shuffles else None

    def backward(self, call: Call) -> None:
        source = call.source
        if self._has_found or self._epoch is None or source is None or not source.length:
            return
        if (
            self._trained == (self._epoch, source.length - 1)
            and source.position < source.length - 1
        ):
            self._has_found = True
            facts = {"epoch": self._epoch[2], "dataset": source.name}
            self.record(self.found(self.training.done + 1, is_hint=False, **facts))
        self._trained = self._epoch, source.position

    def new_optimizer(self, optimizer: Optimizer) -> None:
        self._trained = None

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = (
            f"At step {step:,} a new epoch of {facts['dataset']} begins in the order of the last: "
            f"its DistributedSampler is still at epoch {facts['epoch']}."
        )
        return "batch", evidence, "Call sampler.set_epoch(epoch) before each epoch."
