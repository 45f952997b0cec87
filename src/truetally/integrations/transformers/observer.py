"""What happens as a trainer starts, logs, evaluates and saves."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from truetally.guarding import Guard, guard
from truetally.integrations._hosted import HostedTally
from truetally.integrations.transformers import internals, logs
from truetally.integrations.transformers.corrections import Corrections
from truetally.integrations.transformers.logs import Logs
from truetally.integrations.transformers.rotation import Spared
from truetally.integrations.transformers.shield import Shield
from truetally.integrations.transformers.steps import Step, StepHooks
from truetally.recording.exits import fault_in
from truetally.report import Report
from truetally.states import Undefined

_LOWER_IS_BETTER = "_perplexity", "_ter", "_wer", "_cer"
_JUDGED_EVERY = 10  # steps, at most, where an alarm may stop the training


class Observer:
    """Most methods take the trainer's own, and call it once. All ranks flush at the same moments,
    even after a fault on one of them.
    """

    def __init__(
        self,
        trainer: Any,
        tally: HostedTally,
        steps: StepHooks,
        shield: Shield,
        guard: dict[str, Any] | None,
    ) -> None:
        self.tally, self.steps, self.shield = tally, steps, shield
        self._trainer, self._guard_options = trainer, guard
        self._guard: Guard | None = None
        self._spared = Spared()
        self._run_log_only = set() if guard is None else {"guard", "layers"}
        self._evaluations: set[str] = set()
        self._added_keys: set[str] = set()
        self._corrections = Corrections(trainer, tally, steps, shield, self._whole_run)
        self._next_logs: Logs | None = None
        self._evaluating = self._has_trained = self._owes_summary = self._owes_log = False
        self._owes_record = False
        tally.describe(logs.settings(trainer))

    def train(self, train: Step, *args: Any, **kwargs: Any) -> Any:
        try:
            output = train(*args, **kwargs)
        except BaseException as error:
            self.shield.hook(self.tally.end_training)(fault_in(error))
            raise
        self.tally.end_training(None)
        if self.tally.is_calm:
            self._spared.release()
        if "train_loss" in getattr(output, "metrics", ()) and hasattr(output, "training_loss"):
            return output._replace(training_loss=output.metrics["train_loss"])
        return output

    def training_loop(self, loop: Step, *args: Any, **kwargs: Any) -> Any:
        """A search comes here for each trial, and `auto_find_batch_size` for each attempt."""
        if not self.steps.follows_training:
            return loop(*args, **kwargs)
        checkpoint = kwargs.get("resume_from_checkpoint")
        evaluations = None if checkpoint is None else logs.load(self.tally, Path(checkpoint))
        if evaluations is None:
            self.tally.start_over(self._has_trained)
        self._evaluations |= evaluations or set()
        self.steps.has_stepped, self._has_trained, self._owes_summary = False, True, True
        self._owes_log, self._owes_record = False, True
        self.shield.hook(self.steps.start)()
        try:
            with self.tally.stopwatch.running():
                return loop(*args, **kwargs)
        finally:
            self.shield.hook(self.steps.losses.settle)()  # an error leaves them in the run log
            if self._guard is not None:
                self._guard.remove()
                self._guard = None

    def batch_samples(self, fetch: Step, batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if not self.steps.follows_training:
            return fetch(batches, *args, **kwargs)
        if self._owes_record:  # now there is a plan
            self._owes_record = False
            self.tally.begin_training(logs.settings(self._trainer), self._trainer.state.max_steps)
        if self._guard_options is not None and self._guard is None:  # now there is an optimizer
            trainer, options = self._trainer, self._guard_options
            self._guard = guard(trainer.model, trainer.optimizer, self.tally, **options)
            trainer.guard = self._guard
            if self.steps.trl:
                self.steps.trl.on_rollout = self._guard.rollout
        note = self.shield.hook(self.steps.note_padding)

        def noted(batch: object) -> object:
            note(batch)
            return batch

        return fetch(map(noted, batches), *args, **kwargs)

    def after_step(self, go_on: Step, loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, has_stepped = self._trainer, self.steps.has_stepped
        control, step, may_stop = trainer.control, trainer.state.global_step, self.tally.may_stop
        if has_stepped:  # the Trainer comes here at the end of an epoch too
            self.steps.has_stepped, self._owes_log = False, True
            self.shield.hook(self._record_step)(grad_norm, kwargs.get("learning_rate"))
        if control.should_log and self._owes_log:
            self._owes_log = False
            self._flush(step)
            self._next_logs = self._of_training(self.tally.take_unlogged())
        elif has_stepped and (control.should_save or step % _JUDGED_EVERY == 0) and may_stop:
            # The next log may be far off, and a spoiled checkpoint may push out the last good one.
            self._flush(step)
        return go_on(loss, grad_norm, *args, **kwargs)

    def evaluation_loop(
        self,
        loop: Step,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None,
        ignore_keys: list[str] | None,
        prefix: str,
    ) -> Any:
        tally, phase, trainer = self.tally, prefix or "eval", self._trainer
        self._evaluations.add(phase)
        if self._evaluating:
            tally.flush_at(trainer.state.global_step)  # one was interrupted: keep it apart
        else:
            self.steps.settle()
        self.shield.hook(self.steps.start)()
        self._evaluating = True
        with tally.stopwatch.running(), tally.phase(phase):
            with self.steps.evaluating(dataloader, phase):
                output = loop(dataloader, description, prediction_loss_only, ignore_keys, prefix)
            self.steps.settle()
        self._evaluating = False
        figures = logs.choose(tally.flush_at(trainer.state.global_step), phase=phase)
        ours = self._corrections.apply(output.metrics, figures, f"{prefix}_", "eval")
        ours |= self._corrections.count_left_out(output.metrics, dataloader, f"{prefix}_samples")
        self._added_keys |= ours
        best = trainer.args.metric_for_best_model or ""
        # The Trainer takes any name that does not end in "loss" for a score to raise.
        if {best, f"eval_{best}"} & {key for key in ours if key.endswith(_LOWER_IS_BETTER)}:
            trainer.args.greater_is_better = False
        return output

    def log(self, log: Step, stock: Logs, *args: Any, **kwargs: Any) -> Any:
        if self._next_logs is not None and "loss" in stock:
            figures, self._next_logs = self._next_logs, None
            self._corrections.apply(stock, figures, "", "train")
        elif self._owes_summary and "train_loss" in stock and "total_flos" in stock:
            self._owes_summary = False
            if not self._summarise(stock):
                # Callbacks and trainer_state.json have no way to say that there is no such figure.
                del stock["train_loss"]
                result = log(stock, *args, **kwargs)
                stock["train_loss"] = Undefined("no step was taken")
                return result
        elif self.shield.fault:
            self._corrections.tell_of_fault()
        result, state = log(stock, *args, **kwargs), self._trainer.state
        # A subclass's `log` adds figures of its own, and only the history has them all.
        for logged in state.log_history[-1:]:
            self.tally.copy(self._corrections.not_ours(logged), state.global_step)
        return result

    def save_checkpoint(self, save: Step, model: Any, trial: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        self.steps.settle()
        self.tally.share()
        folder = internals.checkpoint_folder(trainer, trial) if trainer.args.should_save else None
        if folder is not None:
            logs.save(self.tally, self._evaluations, folder)
        sparing: Any = nullcontext()
        if folder is not None and self.tally.may_stop:
            sparing = self._spared.during_a_save(trainer, folder, self.tally.calm)
        with self.tally.phase("checkpoint"), sparing:
            return save(model, trial, **kwargs)

    def without_our_keys(self, objective: Callable[[Logs], float], metrics: Logs) -> float:
        """Hide our keys from the default objective, which adds up all that it does not know."""
        stock = {key: value for key, value in metrics.items() if key not in self._added_keys}
        return objective(stock)

    def _flush(self, step: int) -> None:
        self.steps.settle()
        self.tally.flush_at(step)

    def _of_training(self, report: Report) -> Logs:
        return logs.choose(report, outside=self._evaluations | self._run_log_only)

    def _whole_run(self) -> Logs:
        return self._of_training(self.tally.total())

    def _summarise(self, stock: Logs) -> bool:
        """Correct the whole run's figures, and return whether it has any."""
        self.steps.settle()
        self.tally.flush_pending(self._trainer.state.global_step)
        run, trl = self._whole_run(), self.steps.trl
        if not run:
            return False
        self._corrections.apply(
            stock, run, "train_", "train", self._of_training(self.tally.take_unlogged())
        )
        if trl and logs.FAULTS not in run:
            stock.update({f"train_{key}": value for key, value in trl.exact(run).items()})
        return True

    def _record_step(self, grad_norm: Any, learning_rate: float | None) -> None:
        tally, accelerator = self.tally, self._trainer.accelerator
        skipped = tally.count_step(accelerator.scaler)
        if skipped is None:
            skipped = accelerator.optimizer_step_was_skipped  # DeepSpeed scales for itself
        if hasattr(grad_norm, "full_tensor"):
            grad_norm = grad_norm.full_tensor()
        if self._trainer.args.process_index:
            return  # all ranks take the same step
        tally.rate("skipped", skipped)
        if learning_rate is not None:
            tally.last("lr", learning_rate)
        if grad_norm is not None:
            on_device = isinstance(grad_norm, torch.Tensor) and not grad_norm.is_cpu
            nonfinite = ~grad_norm.isfinite() if on_device else not math.isfinite(grad_norm)
            tally.sum("nonfinite_steps", nonfinite)
            tally.mean("grad_norm", grad_norm, weight=skipped == 0)
