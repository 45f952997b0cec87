"""Where each of Lightning's hooks meets the Tally."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from truetally import guarding
from truetally.errors import InputError, TallyWarning, warn
from truetally.integrations._hosted import figures, guard_options
from truetally.integrations.lightning import failures, internals, overrides, publishing, record
from truetally.integrations.lightning.evaluation import Evaluation, Past
from truetally.integrations.lightning.internals import logger_step
from truetally.integrations.lightning.packages import Callback
from truetally.integrations.lightning.rotation import Spared
from truetally.integrations.lightning.shield import Shield, shielded
from truetally.integrations.lightning.staging import StagingTally
from truetally.recording.alarms import Stop, kinds_to_stop
from truetally.recording.exits import fault_in
from truetally.recording.tally import Tally
from truetally.report import Report

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_PHASES = ("val", "test", "predict")
_OPTIONS = ("_run_dir", "_prog_bar", "_sinks", "_guard_options", "_rerun", "_tally_options")


class TallyCallback(Callback):
    """Gives the module `self.tally`, and publishes what it records as `self.log` would.

    Training's keys appear every `log_every_n_steps`, and under `epoch/` for each whole epoch.
    Those of validation and testing start with `val/` and `test/`, and count each sample once.
    `run_dir` gets the run log, and is the trainer's `log_dir` unless given. `prog_bar` names the
    keys for the progress bar, and `sinks` are outputs besides Lightning's loggers. It serves
    both `lightning` and `pytorch_lightning`. `guard=True` runs `tt.guard` during `fit`; a dict
    gives its options. To leave out a sample that the sampler repeats, an evaluation's step runs
    once more and is undone, unless `rerun=False`. `config`, `stop` and `stall_after` are as for a
    `Tally`. With `stop`, the last checkpoint from before a fault is not deleted.

    >>> from lightning.pytorch.callbacks import EarlyStopping
    >>> callbacks = [TallyCallback(), EarlyStopping(monitor="val/loss")]
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None = None,
        *,
        prog_bar: str | Iterable[str] = ("loss", "val/loss"),
        sinks: Iterable[Any] = (),
        guard: bool | Mapping[str, Any] = False,
        rerun: bool = True,
        config: Any = None,
        stop: Stop = False,
        stall_after: float | None = 300,
    ) -> None:
        stop = kinds_to_stop(stop)
        self._tally_options = {"config": config, "stop": stop, "stall_after": stall_after}
        self._run_dir, self._rerun = run_dir, rerun
        self._prog_bar = (prog_bar,) if isinstance(prog_bar, str) else tuple(prog_bar)
        self._sinks = list(sinks)
        self._guard_options = guard_options(guard)
        self._detach()

    def _detach(self) -> None:
        self._hosted: StagingTally | None = None
        self._guard: guarding.Guard | None = None
        self._trainer: weakref.ref[Trainer] | None = None
        self._shield, self._past = Shield(), Past(self._rerun)
        self._in_training, self._in_phase = ExitStack(), ExitStack()
        self._in_batch, self._in_hook = ExitStack(), ExitStack()
        self._in_stage = ExitStack()
        self._fitting = self._is_publishing = False
        self._folder: str | os.PathLike[str] | None = None
        self._failed = False  # the ranks may no longer be in step
        self._phase = ""
        self._before_phase: dict[str, Any] | None = None
        self._evaluation: Evaluation | None = None
        self._has_shared = False  # the figures of an evaluation that has not ended
        self._validates_again = False
        self._validates_in_part = False
        self._epoch: int | None = None
        self._is_whole_epoch = True
        self._counted_step = 0
        self._follows_batch = False
        self._returned: list[Any] = []

    @property
    def tally(self) -> Tally:
        """The Tally that the module records on. It exists once the trainer has started."""
        return self._tally

    @property
    def guard(self) -> guarding.Guard | None:
        """The guard of the latest `fit`, with its `findings`, if one was asked for."""
        return self._guard

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._trainer is None or self._trainer() is not trainer:
            self._attach(trainer)
        self._tally.lend_to(pl_module)
        if getattr(pl_module, "tally", None) is not self._tally:
            self._tally.tell_once("the module has a `tally` of its own; record on `callback.tally`")
        self._fitting, self._failed, self._before_phase = stage == "fit", False, None
        with self._shield():
            self._in_stage.close()
            self._tally.describe(record.settings(trainer))
            if after := record.follow_logging(trainer, partial(self._copy, trainer)):
                self._in_stage.callback(after.remove)
        # First, so that callbacks that monitor a key find it there in the same hook.
        others = [c for c in trainer.callbacks if c is not self]  # type: ignore[attr-defined]
        trainer.callbacks = [self, *others]  # type: ignore[attr-defined]

    @shielded
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._in_training.enter_context(self._tally.stopwatch.running())
        self._counted_step = trainer.global_step
        if self._validates_again:
            self._validates_again = False
            self._validates_in_part = not internals.restart_validation(trainer)
        if self._guard_options is not None and trainer.optimizers:
            options = self._guard_options
            self._guard = guarding.guard(pl_module, trainer.optimizers, self._tally, **options)
        self._tally.begin_training(record.settings(trainer), record.planned_steps(trainer))
        if self._tally.may_stop:
            spared = Spared(trainer, self._tally)
            self._in_stage.callback(lambda: spared.release(has_failed=self._failed))

    @shielded
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # Not `on_train_epoch_start`, which a resume may repeat or leave out.
        if self._epoch != trainer.current_epoch:
            # A checkpoint that was saved without this callback may resume in an epoch's middle.
            self._is_whole_epoch = self._epoch is not None or not (trainer.ckpt_path and batch_idx)
            self._epoch = trainer.current_epoch
            self._tally.flush_pending(trainer.global_step)
            self._tally.reset("epoch")

    @shielded
    def on_before_optimizer_step(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._tally.before_update(_scaler(trainer))

    @shielded
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        module = trainer.lightning_module
        with self._shield():
            record.record_batch(self._tally, trainer, outputs, self._counted_step + 1)
        if trainer.global_step != self._counted_step:
            self._counted_step = trainer.global_step
            with self._shield():  # apart, so that this rank still comes to the flush
                skipped = self._tally.count_step(_scaler(trainer))
                if skipped is not None:
                    self._tally.rate("skipped", skipped, replicated=True)
        elif module.automatic_optimization:
            return  # gradients are accumulating; under manual optimisation, loggers count batches
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and (logger_step(trainer) + 1) % every == 0:
            self._tally.flush_at(trainer.global_step)
            self._after(module, "on_train_batch_end", partial(self._end_window, trainer))
            # Checkpoints look before the module's own hook runs, and loggers after.
            self._show(trainer, _training(self._tally.unlogged()))

    @shielded
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._after(pl_module, "on_train_epoch_end", partial(self._end_epoch, trainer))
        self._tally.flush_pending(trainer.global_step)
        self._show(trainer, _training(self._tally.unlogged()) | self._whole_epoch(trainer))

    @shielded
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._in_training.close()
        self._after(pl_module, "on_train_end", partial(self._end_training, trainer))

    @shielded
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._phase = "predict" if trainer.predicting else "test" if trainer.testing else "val"
        with self._shield():
            if self._has_shared:
                self._has_shared = False
                self._tally.flush_at(trainer.global_step)  # keeps the last evaluation apart
            validating = self._fitting and not trainer.sanity_checking
            self._before_phase = self._state() | {"validating": validating}
        if not trainer.sanity_checking:
            self._in_phase.enter_context(self._tally.stopwatch.running())
        self._in_phase.enter_context(self._tally.phase(self._phase))

    @shielded
    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only now are the loaders final, since a `BatchSizeFinder` replaces them.
        if not trainer.sanity_checking:
            self._evaluation = Evaluation(trainer, self._tally, self._past, self._shield)

    @shielded
    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int | None = None,
    ) -> None:
        self._follows_batch = False
        if self._evaluation:
            with self._shield():
                self._follows_batch = self._evaluation.start_batch(batch, batch_idx, dataloader_idx)
        if dataloader_idx is not None:
            self._in_batch.enter_context(self._tally.phase(str(dataloader_idx)))

    @shielded
    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._in_batch.close()
        if self._evaluation and self._follows_batch:
            hook = "on_test_batch_end" if trainer.testing else "on_validation_batch_end"
            self._after(trainer.lightning_module, hook, self._evaluation.end_batch)
            self._evaluation.end_step()

    @shielded
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The flush waits for the module's own hook. Other callbacks look before that.
        if self._evaluation:
            self._evaluation.close()
        if self._validates_in_part:
            self._tally.take_phase(self._phase)
        if trainer.sanity_checking:  # Lightning clears these afterwards, as it does its own
            report = self._tally.merged(self._tally.take_phase(self._phase))
            publishing.to_monitors(trainer, figures(report, phase=self._phase), ())
            return
        self._has_shared = True
        self._tally.share()
        self._show(trainer, figures(self._tally.peek(), phase=self._phase))
        self._returned = [] if self._fitting else internals.evaluation_results(trainer)

    @shielded
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        phase, evaluation, returned = self._phase, self._evaluation, self._returned
        self._leave_phase(is_whole=not (trainer.sanity_checking or self._validates_in_part))
        self._validates_in_part = False
        if trainer.sanity_checking:
            return
        values = figures(self._tally.flush_at(trainer.global_step), phase=phase)
        self._has_shared = False
        for results in returned:
            results.update(values)
        self._publish(trainer, values, logger_step(trainer))
        if evaluation:
            evaluation.finish(phase, values)

    @shielded
    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._leave_phase(is_whole=True)
        self._tally.share()
        if self._tally.open_keys():
            values = figures(self._tally.flush_at(trainer.global_step), phase="predict")
            self._publish(trainer, values, logger_step(trainer))

    on_test_start = on_predict_start = on_validation_start
    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    @shielded
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._failed, before = True, self._before_phase
        self._in_hook.close()
        self._remove_guard()
        self._leave_phase(is_whole=False)
        self._in_training.close()
        self._before_phase = before  # for a checkpoint that is saved now
        self._in_stage.close()
        if self._fitting:  # Lightning's exception for SIGTERM is an exit without a status
            self._tally.end_training(fault_in(exception) or exception)

    @shielded
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._leave_phase(is_whole=False)  # a `Tuner` ends the call from inside a hook
        self._in_training.close()
        self._in_stage.close()
        if self._fitting:
            self._tally.end_training(None)
        if internals.is_spawned(trainer):
            self._tally.flush_pending(trainer.global_step)
            internals.carry(trainer, {"folder": self._folder, **self.state_dict()})
            self._tally.close()  # a spawned process ends without running what would close it

    def state_dict(self) -> dict[str, Any]:
        """Return the Tally's state. Every rank must call this, as `save_checkpoint` does.

        After an exception, and in a signal's handler, it waits only briefly for the other ranks.
        """
        with self._shield():
            if self._hosted is not None:
                return self._before_phase or self._state()  # a resume begins a validation again
        return {}

    @shielded
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # `test(ckpt_path="best")` loads callbacks too, and must not rewind the run. A finder that
        # has made its trials inside a phase must.
        if not (self._fitting or self._phase):
            return
        self._tally.load_state_dict(state_dict["tally"])
        self._epoch, self._has_shared = state_dict["epoch"], False
        self._validates_again = state_dict.get("validating", False)
        self._is_whole_epoch = not (state_dict.get("one_rank") or state_dict.get("part_of_epoch"))
        if state_dict.get("one_rank"):
            self._tally.tell_once(
                "one rank saved this checkpoint alone, so the totals and the next figures lack "
                f"what the others recorded between step {self._tally.total().step} and the failure"
            )

    def __getstate__(self) -> dict[str, Any]:
        return {key: vars(self)[key] for key in _OPTIONS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._detach()

    @property
    def _tally(self) -> StagingTally:
        if self._hosted is None:
            raise AttributeError("the tally exists once fit(), validate() or test() has started")
        return self._hosted

    def _attach(self, trainer: Trainer) -> None:
        """Start a run. Only now are the ranks known, and `log_dir` with them."""
        earlier = internals.carried(trainer)
        run_dir = earlier["folder"] if earlier else self._run_dir or trainer.log_dir
        if "://" in str(run_dir):
            warn(f"there is no run log, as {run_dir} is not a local folder; pass run_dir=")
            run_dir = None
        self._detach()
        self._trainer, self._folder = weakref.ref(trainer), run_dir
        try:
            tally = StagingTally(run_dir, self._sinks, **self._tally_options)
        except InputError as error:
            if self._run_dir:
                raise
            warn(f"there is no run log: {error}; pass run_dir=")
            tally, self._folder = StagingTally(None, self._sinks, **self._tally_options), None
        self._hosted = tally
        tally.close_with(self)
        if earlier and "tally" in earlier:
            with self._shield():
                tally.load_state_dict(earlier["tally"])

    def _state(self) -> dict[str, Any]:
        state = {"epoch": self._epoch, **({} if self._is_whole_epoch else {"part_of_epoch": True})}
        unplanned = self._failed or failures.in_signal_handler()
        if not unplanned or failures.all_ranks_come(self._tally.world_size):
            self._tally.share()
            return {"tally": self._tally.state_dict(), **state}
        with warnings.catch_warnings():  # the resume warns, as it is the one to log those figures
            warnings.simplefilter("ignore", TallyWarning)
            return {"tally": self._tally.state_dict(), **state, "one_rank": True}

    def _leave_phase(self, *, is_whole: bool) -> None:
        """Close what an evaluation has opened. One that saw a part of its data leaves no figure."""
        phase, evaluation = self._phase, self._evaluation
        self._phase, self._evaluation, self._before_phase, self._returned = "", None, None, []
        self._in_batch.close()
        self._in_phase.close()
        if evaluation:
            evaluation.close()
        if phase and not is_whole:
            self._tally.take_phase(phase)

    def _after(self, module: LightningModule, hook: str, action: Callable[[], object]) -> None:
        self._in_hook.close()
        after = overrides.once_after(module, hook, self._shield()(action))
        self._in_hook.callback(after.remove)

    def _end_window(self, trainer: Trainer) -> None:
        if overrides.has_own(trainer.lightning_module, "on_train_batch_end"):
            self._tally.flush_pending(trainer.global_step)
        self._publish(trainer, _training(self._tally.take_unlogged()), logger_step(trainer))

    def _end_epoch(self, trainer: Trainer) -> None:
        step = self._publish_pending(trainer)
        if self._is_whole_epoch:
            self._publish(trainer, self._whole_epoch(trainer), step)
        else:
            self._show(trainer, self._whole_epoch(trainer))
            self._tally.tell_once(
                f"the figures under epoch/ are not logged for epoch {self._epoch}, as the "
                "checkpoint lacks a part of it; a monitor gets those of the rest"
            )

    def _whole_epoch(self, trainer: Trainer) -> dict[str, float]:
        if self._epoch != trainer.current_epoch:
            return {}
        whole = {f"epoch/{key}": v for key, v in _training(self._tally.total("epoch")).items()}
        keys = (
            whole.keys() if self._is_whole_epoch else whole.keys() & publishing.monitored(trainer)
        )
        return {key: whole[key] for key in keys}

    def _end_training(self, trainer: Trainer) -> None:
        try:
            self._publish_pending(trainer)
        finally:
            self._remove_guard()

    def _remove_guard(self) -> None:
        if self._guard is not None:
            self._guard.remove()

    def _publish_pending(self, trainer: Trainer) -> int:
        self._tally.flush_pending(trainer.global_step)
        step = max(logger_step(trainer) - 1, 0)
        self._publish(trainer, _training(self._tally.take_unlogged()), step)
        return step

    @shielded
    def _show(self, trainer: Trainer, values: dict[str, float]) -> None:
        publishing.to_monitors(trainer, values, self._prog_bar)

    @shielded
    def _publish(self, trainer: Trainer, values: dict[str, float], step: int) -> None:
        self._show(trainer, values)
        self._is_publishing = True
        try:
            publishing.to_loggers(trainer, values, step)
        finally:
            self._is_publishing = False

    @shielded
    def _copy(self, trainer: Trainer, logged: Mapping[str, Any]) -> None:
        if not self._is_publishing:  # an evaluation's window is still to come
            self._tally.copy(logged, None if self._phase else trainer.global_step)


def _training(report: Report) -> dict[str, float]:
    return figures(report, outside=_PHASES)


def _scaler(trainer: Trainer) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)
