"""Makes the figures of a TRL trainer exact, under their own names and through its own `log`."""

import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from truetally.errors import reraise_interruption
from truetally.integrations._hosted import HostedTally
from truetally.integrations.transformers import trl_names
from truetally.integrations.transformers.audit import Audit, Figure
from truetally.integrations.transformers.batches import ALL_REPEATS, Padding
from truetally.integrations.transformers.logs import UNSPLIT, UNWEIGHED
from truetally.integrations.transformers.objectives import Scores
from truetally.integrations.transformers.trl_names import Locals, Method
from truetally.states import Undefined
from truetally.states.elementwise import IGNORED

Listener = Callable[[str, float, FrameType], None]


class _Series(list[float]):
    """One key's floats. It tells who appends each."""

    def __init__(self, key: str, listener: Listener) -> None:
        self._key, self._listener = key, listener

    def append(self, value: float) -> None:
        super().append(value)
        self._listener(self._key, value, sys._getframe(1))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class _Metrics(defaultdict[str, list[float]]):
    listener: Listener

    def __missing__(self, key: str) -> list[float]:
        return self.setdefault(key, _Series(key, self.listener))

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (list, dict(self))


class TrlFigures:
    """For a trainer of a known method. `on_rollout` is given GRPO's log-probabilities."""

    def __init__(self, trainer: Trainer, method: Method) -> None:
        self.method = method
        self.on_rollout: Callable[..., None] | None = None
        self._trainer = trainer
        self._rank: int = trainer.args.process_index
        self._audit = Audit(self._rank, trainer.args.world_size)
        self.heard: set[str] = set()
        self._batch: tuple[Padding | None] | None = None
        self._loss_locals: Locals | None = None
        self._by_row: dict[str, Figure] = {}

    def start(self) -> None:
        """Listen to the trainer, having forgotten what an interrupted loop left."""
        self._audit.drop()
        modes = lists_of(self._trainer)
        for mode, lists in modes.items():
            if type(lists) is defaultdict:
                modes[mode] = listening = _Metrics(list)
                listening.listener = self._hear
                for key, values in lists.items():
                    listening[key].extend(values)

    @contextmanager
    def watching(self, padding: Padding | None) -> Iterator[None]:
        """Take the figures of this block as those of one batch."""
        self._batch = (padding,)
        try:
            yield
        finally:
            self._batch, self._loss_locals, self._by_row = None, None, {}

    def take_rows(self, scores: Scores, targets: Tensor) -> None:
        """Calculate SFT's figures by token, for a batch with repeats of which TRL has only sums."""
        entropies, hits = [], []
        for logits, wanted in scores.with_targets(targets):
            entropies.append(torch.special.entr(logits.softmax(-1)).sum(-1))
            hits.append(logits.argmax(-1) == wanted)
        for key, parts in {"entropy": entropies, "mean_token_accuracy": hits}.items():
            self._by_row[key] = Figure(torch.cat(parts).view_as(targets), targets != IGNORED)

    def take_loss(self, loss: Tensor) -> None:
        """Take what `compute_loss` has just returned."""
        variables, self._loss_locals = self._loss_locals, None
        if variables is None or self._batch is None or self.method.loss is None:
            self._audit.fail("loss")
            return
        try:
            self._audit.add("loss", *self.method.loss(variables, loss.detach()), *self._batch)
        except Exception as error:
            reraise_interruption(error)
            self._audit.fail("loss")

    def settle(self, tally: HostedTally) -> None:
        """Record the batches so far. Every rank must call this."""
        self._audit.settle(tally)
        if "loss" in self._audit.rejected:
            tally.sum(UNWEIGHED, 1)

    def owns(self, key: str) -> bool:
        """Whether a key of the Tally is one of the trainer's, or a reading of one."""
        return bool(self.method.reader(key) or self.method.reader(key.rpartition("/")[0]))

    def exact(self, figures: dict[str, float]) -> dict[str, float]:
        """Return the trainer's keys among the Tally's figures, as the trainer names them."""
        exact = {}
        for key in figures.keys() & self.heard - self._audit.rejected:
            exact[key] = figures[key]
            spread = trl_names.spread_key(key)
            if spread in self.heard and spread not in self._audit.rejected:
                exact[spread] = figures[f"{key}/std"]
        return {key: exact[key] for key in sorted(exact) if not isinstance(exact[key], Undefined)}

    def correct(
        self, mode: str, figures: dict[str, float], run: dict[str, float]
    ) -> dict[str, float]:
        """Leave one float under each key, so that the mean that the trainer logs is that float.

        Return what it would have logged.
        """
        exact = self.exact(figures)
        if self.method.counts_tokens and "tokens" in run and UNSPLIT not in run:
            exact["num_tokens"] = run["tokens"]
        lists = lists_of(self._trainer).get(mode, {})
        stock = {key: statistics.fmean(lists[key]) for key in exact if lists.get(key)}
        for key in lists.keys() & exact.keys():
            lists[key][:] = [exact[key]]
        return stock

    def is_exact(self, key: str) -> bool:
        return key in self.heard and key not in self._audit.rejected

    def _hear(self, key: str, value: float, frame: FrameType) -> None:
        read = self.method.reader(key)
        if self._batch is None or read is None:
            return
        self.heard.add(key)
        try:
            variables = Locals(**frame.f_locals)
            if key == trl_names.LOSS_KEY:
                self._loss_locals = variables
            is_left_out = key in self.method.cut_short and self._is_cut_off()
            (padding,) = self._batch
            if key in self._by_row:  # TRL's sums are then only checked
                self._audit.add(key, self._by_row[key], None, padding)
                padding = ALL_REPEATS
            self._audit.add(key, read(variables), None if is_left_out else value, padding)
            wanted = key == trl_names.LOSS_KEY
            if wanted and self.on_rollout and (rollout := trl_names.rollout(variables)):
                self.on_rollout(*rollout[:2], mask=rollout[2])
        except Exception as error:
            reraise_interruption(error)
            self._audit.fail(key)

    def _is_cut_off(self) -> bool:
        """`gather_for_metrics` takes each rank's sum for a sample, and drops those past the end."""
        state = self._trainer.accelerator.gradient_state
        return bool(self._rank and state.end_of_dataloader and 0 < state.remainder <= self._rank)


def lists_of(trainer: Trainer) -> dict[str, dict[str, list[float]]]:
    """Return the floats that a TRL trainer has yet to log, by mode and key."""
    modes = trl_names.METRICS.of(trainer)
    usable = isinstance(modes, dict) and all(isinstance(m, dict) for m in modes.values())
    return modes if usable and trl_names.is_from_trl(trainer) else {}
