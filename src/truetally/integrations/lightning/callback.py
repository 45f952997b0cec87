"""Where each of Lightning's hooks meets the Tally."""

import os
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader

from truetally.errors import warn
from truetally.integrations._hosted import HostedTally, figures
from truetally.integrations.lightning import unpadded
from truetally.recording import Tally
from truetally.states import Undefined

_EVALUATIONS = ("val", "test")


class TallyCallback(Callback):
    """Gives the module `self.tally`, and publishes what it records as `self.log` would.

    Training's keys appear every `log_every_n_steps`, and under `epoch/` for each whole epoch.
    Those of validation and testing start with `val/` and `test/`, and count each sample once.
    `run_dir` gets the run log, and is the trainer's `log_dir` unless given. `prog_bar` names the
    keys for the progress bar, and `sinks` are outputs besides Lightning's loggers.

    >>> from lightning.pytorch.callbacks import EarlyStopping
    >>> callbacks = [TallyCallback(), EarlyStopping(monitor="val/loss")]
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None = None,
        *,
        prog_bar: str | Iterable[str] = ("loss", "val/loss"),
        sinks: Iterable[Any] = (),
    ) -> None:
        self._run_dir = run_dir
        self._prog_bar = (prog_bar,) if isinstance(prog_bar, str) else tuple(prog_bar)
        self._sinks = list(sinks)
        self._detach()

    def _detach(self) -> None:
        self._hosted: HostedTally | None = None
        self._trainer: weakref.ref[Trainer] | None = None
        self._training, self._evaluation, self._batch = ExitStack(), ExitStack(), ExitStack()
        self._fitting = False
        self._interrupted = False
        self._epoch: int | None = None
        self._counted_step = 0
        self._dummies: list[int | None] = []
        self._returned: list[Any] = []

    @property
    def tally(self) -> Tally:
        """The Tally that the module records on. It exists once the trainer has started."""
        return self._tally

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._trainer is None or self._trainer() is not trainer:
            self._attach(trainer)
        self._tally.lend_to(pl_module)
        if vars(pl_module).get("tally") is not self._tally:
            raise TypeError("the module already has an attribute `tally`; rename it")
        self._fitting = stage == "fit"
        # First, so that callbacks that monitor a key find it there in the same hook.
        others = [c for c in trainer.callbacks if c is not self]  # type: ignore[attr-defined]
        trainer.callbacks = [self, *others]  # type: ignore[attr-defined]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training.enter_context(self._tally.stopwatch.running())
        self._counted_step = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # Not `on_train_epoch_start`, which a resume may repeat or leave out.
        if self._epoch != trainer.current_epoch:
            self._tally.flush_pending(trainer.global_step)
            self._tally.reset("epoch")
            self._epoch = trainer.current_epoch

    def on_before_optimizer_step(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._tally.before_update(_scaler(trainer))

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step == self._counted_step:
            return  # gradients are accumulating
        self._counted_step = trainer.global_step
        skipped = self._tally.count_step(_scaler(trainer))
        if skipped is not None:
            self._tally.rate("skipped", skipped, replicated=True)
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and (_logger_step(trainer) + 1) % every == 0:
            self._tally.flush_at(trainer.global_step)
            self._publish_training(trainer, _logger_step(trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tally.flush_pending(trainer.global_step)
        step = max(_logger_step(trainer) - 1, 0)
        self._publish_training(trainer, step)
        if self._epoch == trainer.current_epoch:
            whole = figures(self._tally.total("epoch"), outside=_EVALUATIONS)
            self._publish(trainer, {f"epoch/{key}": value for key, value in whole.items()}, step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training.close()
        self._tally.flush_pending(trainer.global_step)
        self._publish_training(trainer, max(_logger_step(trainer) - 1, 0))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        combined = loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)
        if self._interrupted:
            self._tally.flush_at(trainer.global_step)  # keeps the unfinished evaluation apart
        self._interrupted = not trainer.sanity_checking  # until it ends
        self._dummies = [unpadded.dummy_batch(loader) for loader in combined.flattened]
        self._evaluation.enter_context(self._tally.paused(trainer.sanity_checking))
        if not trainer.sanity_checking:
            self._evaluation.enter_context(self._tally.stopwatch.running())
            self._evaluation.enter_context(self._tally.phase(_phase(trainer)))

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int | None = None,
    ) -> None:
        dummies = self._dummies
        if dataloader_idx is not None:
            self._batch.enter_context(self._tally.phase(str(dataloader_idx)))
            dummies = [dummies[dataloader_idx]]
        if all(index == batch_idx for index in dummies):
            self._batch.enter_context(self._tally.paused())

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._batch.close()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The flush waits for the module's own hook. These are what `validate()` will then return.
        loop = trainer.test_loop if trainer.testing else trainer.validate_loop
        self._returned = [] if self._fitting else loop._logged_outputs

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluation.close()
        self._interrupted = False
        if trainer.sanity_checking:
            return
        values = figures(self._tally.flush_at(trainer.global_step), phase=_phase(trainer))
        self._publish(trainer, values, _logger_step(trainer))
        for results in self._returned:
            results.update(values)

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def on_exception(self, *_: Any, **__: Any) -> None:
        for blocks in (self._batch, self._evaluation, self._training):
            blocks.close()

    def state_dict(self) -> dict[str, Any]:
        """Return the Tally's state. Every rank must call this, as `save_checkpoint` does."""
        if self._hosted is None:
            return {}
        self._tally.share()
        return {"tally": self._tally.state_dict(), "epoch": self._epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # `test(ckpt_path="best")` loads callbacks too, and must not rewind the run.
        if self._fitting:
            self._tally.load_state_dict(state_dict["tally"])
            self._epoch = state_dict["epoch"]

    def __getstate__(self) -> dict[str, Any]:
        return {key: vars(self)[key] for key in ("_run_dir", "_prog_bar", "_sinks")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._detach()

    @property
    def _tally(self) -> HostedTally:
        if self._hosted is None:
            raise AttributeError("the tally exists once fit(), validate() or test() has started")
        return self._hosted

    def _attach(self, trainer: Trainer) -> None:
        """Start a run. Only now are the ranks known, and `log_dir` with them."""
        run_dir = self._run_dir or trainer.log_dir
        if "://" in str(run_dir):
            warn(f"there is no run log, as {run_dir} is not a local folder; pass run_dir=")
            run_dir = None
        self._detach()
        self._trainer = weakref.ref(trainer)
        tally = self._hosted = HostedTally(run_dir, self._sinks)
        tally.close_with(self)
        # No hook falls between Lightning's adding a sampler and its workers' first fetch.
        vars(trainer.strategy)["process_dataloader"] = partial(_process_dataloader, trainer, tally)

    def _publish_training(self, trainer: Trainer, step: int) -> None:
        self._publish(trainer, figures(self._tally.take_unlogged(), outside=_EVALUATIONS), step)

    def _publish(self, trainer: Trainer, values: dict[str, float], step: int) -> None:
        # Monitors see an undefined figure as NaN, since they would otherwise act on a stale one.
        trainer.callback_metrics.update(
            {key: torch.tensor(float(value), dtype=torch.float64) for key, value in values.items()}
        )
        trainer.progress_bar_metrics.update({k: values[k] for k in self._prog_bar if k in values})
        defined = {key: value for key, value in values.items() if not isinstance(value, Undefined)}
        if defined:
            for logger in trainer.loggers:
                logger.log_metrics({**defined, "epoch": trainer.current_epoch}, step)
                logger.save()


def _process_dataloader(trainer: Trainer, tally: HostedTally, dataloader: Any) -> Any:
    if trainer.evaluating or trainer.sanity_checking:
        if unpadded.hides_repeats(dataloader):
            tally.tell_once(
                "a custom batch sampler hides the samples that DistributedSampler repeats, so "
                "they count twice; use ExactSampler, with use_distributed_sampler=False"
            )
        dataloader = unpadded.without_repeat(dataloader)
    return type(trainer.strategy).process_dataloader(trainer.strategy, dataloader)


def _phase(trainer: Trainer) -> str:
    return "test" if trainer.testing else "val"


def _logger_step(trainer: Trainer) -> int:
    """Return the step that `self.log` is plotted against."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def _scaler(trainer: Trainer) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)
