"""The training loop that every recipe shares, and what it asks of a task.

Between two flushes nothing here waits for the device: counts are taken on the host, and losses
go to the Tally as tensors.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor, nn

from truetally.errors import printable
from truetally.recipes.batching import Schedule, Turn, batch_by_tokens, shuffled
from truetally.recipes.optimization import Updater
from truetally.recipes.options import TrainingOptions
from truetally.recipes.ranks import Rank
from truetally.recording import ExactSampler, Tally
from truetally.report import Report
from truetally.sinks import Console


@dataclass(frozen=True)
class Loss:
    """One batch's losses, each summed over its `labels`. `total` is the one to minimise."""

    total: Tensor
    labels: int
    tokens: int
    others: Mapping[str, Tensor] = field(default_factory=dict)

    def record(self, tally: Tally) -> None:
        for name, total in {"loss": self.total, **self.others}.items():
            tally.loss(name, total=total, weight=self.labels)
        tally.rate("tokens", self.tokens)


class Task(Protocol):
    """A model and its data, on one rank. Examples are known to the loop only by index."""

    @property
    def model(self) -> nn.Module:
        """The model, on the rank's device."""

    @property
    def lengths(self) -> Sequence[int]:
        """The size of each training example, in tokens."""

    @property
    def valid_lengths(self) -> Sequence[int]:
        """The size of each validation example, in tokens."""

    @property
    def description(self) -> str:
        """One line about the data."""

    @property
    def columns(self) -> Sequence[str]:
        """The keys to show on the console."""

    def loss(self, model: nn.Module, examples: Sequence[int], epoch: int) -> Loss:
        """Run `model`, which wraps `self.model`, on training examples."""

    def validate(self, tally: Tally, batches: Sequence[Sequence[int]], *, final: bool) -> None:
        """Record figures for this rank's batches. Every rank calls it, even one that has none."""


def train(task: Task, options: TrainingOptions, rank: Rank) -> Report:
    """Train and validate, and return the last report, which holds the final validation."""
    batches = batch_by_tokens(
        shuffled(len(task.lengths), options.seed),
        task.lengths,
        options.max_tokens,
        options.batch_size,
    )
    schedule = Schedule(batches, rank.world_size, options.seed)
    last_update = options.last_update(schedule.updates_per_epoch)
    updater = Updater(task.model, options, rank)
    torch.manual_seed(options.seed + 1 + rank.index)  # replicas should not drop the same units

    console = Console(total=last_update, keys=["epoch", *task.columns])
    if rank.is_first:
        console.print(printable(task.description))
        console.print(_plan(task.model, rank, last_update, schedule.updates_per_epoch))

    with Tally(options.save_dir, sinks=[console] if rank.is_first else []) as tally:
        for update in range(1, last_update + 1):
            turn = schedule.turn(update, rank.index)
            take_turn(task, updater, tally, turn, update)
            if rank.is_first:
                console.advance(update)
            if update == last_update:
                break
            if _validation_is_due(options, update, turn):
                _validate(task, options, rank, tally, final=False)
                tally.flush(update)
            elif update % options.log_interval == 0:
                tally.flush(update)
        _validate(task, options, rank, tally, final=True)
        return tally.flush(last_update)


def take_turn(task: Task, updater: Updater, tally: Tally, turn: Turn, update: int) -> None:
    """Do this rank's part of one update, and record it."""
    loss = task.loss(updater.model, turn.examples, turn.epoch)
    updater.backward(loss.total, 0 if turn.is_dummy else loss.labels)
    tally.last("lr", updater.step(update))
    tally.last("epoch", turn.epoch)
    if not turn.is_dummy:
        loss.record(tally)
        tally.sum("examples", len(turn.examples))


def validation_batches(
    lengths: Sequence[int], options: TrainingOptions, rank_index: int, world_size: int
) -> list[list[int]]:
    """One rank's batches. Over all ranks they hold each example once."""
    share = ExactSampler(lengths, rank=rank_index, world_size=world_size)
    max_examples = options.batch_size_valid or options.batch_size
    return batch_by_tokens(share, lengths, options.max_tokens, max_examples)


def _validate(
    task: Task, options: TrainingOptions, rank: Rank, tally: Tally, *, final: bool
) -> None:
    task.model.eval()
    with tally.phase("valid"), torch.no_grad():
        batches = validation_batches(task.valid_lengths, options, rank.index, rank.world_size)
        tally.sum("examples", sum(map(len, batches)))
        task.validate(tally, batches, final=final)
    task.model.train()


def _validation_is_due(options: TrainingOptions, update: int, turn: Turn) -> bool:
    if turn.ends_epoch and turn.epoch % options.validate_interval == 0:
        return True
    return options.validate_interval_updates > 0 and update % options.validate_interval_updates == 0


def _plan(model: nn.Module, rank: Rank, last_update: int, updates_per_epoch: int) -> str:
    parameters = sum(parameter.numel() for parameter in model.parameters())
    ranks = "1 rank" if rank.world_size == 1 else f"{rank.world_size} ranks"
    return (
        f"{parameters:,} parameters on {ranks} ({rank.device.type}); "
        f"updates: {last_update:,} in all, {updates_per_epoch:,} an epoch"
    )
