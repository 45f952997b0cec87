"""What the training loop asks of a task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from truetally.recipes.batching import Batches
from truetally.recipes.provenance import Provenance
from truetally.recipes.vocabulary import Ids, Lengths
from truetally.recording.tally import Tally
from truetally.speed import record_batch

# Arrays rather than tensors: they come from a loader's workers without shared memory, and
# counting them never waits for a device.
Batch = tuple[Ids, ...]


@dataclass(frozen=True)
class Loss:
    """One batch's losses, each summed over its `labels`. `total` is the one to minimise.

    `mask` tells real tokens from padding, and `flops` covers the forward and the backward pass.
    """

    total: Tensor
    labels: int
    mask: NDArray[np.bool_]
    flops: int
    other_losses: Mapping[str, Tensor] = field(default_factory=dict)
    other_totals: Mapping[str, Tensor] = field(default_factory=dict)
    other_counts: Mapping[str, int] = field(default_factory=dict)

    def record(self, tally: Tally) -> None:
        tally.loss("loss", total=self.total, weight=self.labels)
        for name, total in self.other_losses.items():
            tally.loss(name, total=total, weight=self.labels)
        for name, total in self.other_totals.items():
            tally.mean(name, total=total, weight=self.labels)
        record_batch(tally, self.mask, n_labels=self.labels)
        for name, count in self.other_counts.items():
            tally.rate(name, count)
        tally.sum("examples", len(self.mask))


class Examples(Protocol):
    """A split of the data, whose examples the loop knows only by index. It is picklable."""

    @property
    def lengths(self) -> Lengths:
        """What each example takes up in a batch, in tokens."""

    @property
    def labels(self) -> Lengths:
        """How many labels each example has."""

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        """The same arrays for the same arguments, in whichever process."""


class Task(Protocol):
    """A model and its data, on one rank."""

    @property
    def model(self) -> nn.Module:
        """The model, on the rank's device."""

    @property
    def train(self) -> Examples:
        """The training examples."""

    @property
    def valid(self) -> Examples:
        """The validation examples."""

    @property
    def provenance(self) -> Provenance:
        """What a checkpoint must have been made from."""

    @property
    def description(self) -> str:
        """One line about the data."""

    @property
    def columns(self) -> Sequence[str]:
        """The keys to show on the console. `run/KEY` is that key over the whole run."""

    @property
    def best_key(self) -> str:
        """The key that `--best-checkpoint-metric` names."""

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        """Run `model`, which is or wraps `self.model`, on a batch."""

    def evaluate(self, tally: Tally, batches: Batches, *, final: bool) -> Sequence[str]:
        """Record any figures beyond the loss for this rank's validation batches.

        Every rank calls it, even one that has none. The first one's lines are printed.
        """
