"""The mixin: where each of the Trainer's moments meets the Tally."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from truetally.integrations._hosted import HostedTally
from truetally.integrations.transformers import batches, generation, logs
from truetally.integrations.transformers.batches import Padding
from truetally.integrations.transformers.losses import Losses
from truetally.integrations.transformers.objectives import Inputs
from truetally.integrations.transformers.scale import Call
from truetally.recording import Tally
from truetally.report import Report
from truetally.states import Undefined

if TYPE_CHECKING:
    _Trainer: Any = Trainer
else:
    _Trainer = object


class TallyMixin(_Trainer):  # type: ignore[misc]
    """Makes a `Trainer`'s `loss`, `eval_loss` and `train_loss` exact. Put it first among the bases.

    It takes the Trainer's arguments, and these:

    - `loss_weight`: for a loss that cannot be matched with the logits, a function from a batch to
      the number of items that the loss is a mean over.
    - `loss_uses_num_items`: that loss is instead a sum divided by `num_items_in_batch`.
    - `text_metrics`: names such as `"bleu"` and `"chrf"`, or a dict of functions like
      `truetally.text.bleu`, which score what a `Seq2SeqTrainer` generates.
    - `sinks`: outputs besides the Trainer's own and the run log.

    Whatever the trainer or the model records on `self.tally` appears in the Trainer's logs.

    >>> from transformers import Seq2SeqTrainer
    >>> class Translator(TallyMixin, Seq2SeqTrainer):
    ...     pass
    """

    def __init__(
        self,
        *args: Any,
        loss_weight: Callable[[Inputs], Any] | None = None,
        loss_uses_num_items: bool = False,
        text_metrics: generation.TextMetrics = (),
        sinks: Iterable[Any] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._scorers = generation.choose_scorers(text_metrics, self)
        self._tally = HostedTally(self.args.output_dir, sinks)
        self._tally.close_with(self)
        self._tally.lend_to(self._own_model())
        ranks = self.args.world_size // self.get_tp_size()
        self._losses = Losses(self._tally, ranks, loss_weight, loss_uses_num_items)
        self._evaluations: set[str] = set()
        self._eval_loader: Any = None
        self._padded_batch: tuple[Any, int | None] = None, None
        self._loss_path: tuple[str, int | None] | None = None
        self._has_stepped = self._owes_summary = False
        self._next_logs: dict[str, float] = {}
        # On the instance, since subclasses replace these three without calling `super()`.
        for name in ("training_step", "prediction_step", "compute_loss"):
            method = getattr(self, name)
            watcher = partial(getattr(self, f"_watch_{name}"), method)
            setattr(self, name, update_wrapper(watcher, method))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__[: cls.__mro__.index(TallyMixin)]:
            raise TypeError(f"put TallyMixin first: class {cls.__name__}(TallyMixin, ...)")

    @property
    def tally(self) -> Tally:
        """Records further metrics. During an evaluation its keys start with that one's prefix."""
        return self._tally

    def train(self, *args: Any, **kwargs: Any) -> Any:
        output = super().train(*args, **kwargs)
        return output._replace(training_loss=output.metrics["train_loss"])

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        return super().get_batch_samples(map(self._note_padding, epoch_iterator), *args, **kwargs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        tally, prefix, phase = self._tally, metric_key_prefix, metric_key_prefix or "eval"
        tally.lend_to(self._own_model())
        self._evaluations.add(phase)
        if self._eval_loader is not None:
            tally.flush_at(self.state.global_step)  # an evaluation was interrupted: keep it apart
        self._eval_loader = dataloader
        with tally.stopwatch.running(), tally.phase(phase):
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, prefix
            )
        self._eval_loader = None
        figures = logs.as_logs(tally.flush_at(self.state.global_step), f"{prefix}_", phase=phase)
        # What `compute_metrics` returned under one of these names is the user's choice.
        for key in output.metrics.keys() - {f"{prefix}_loss"}:
            figures.pop(key, None)
        self._correct(output.metrics, f"{prefix}_loss", figures)
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._next_logs and "loss" in logs:
            figures, self._next_logs = self._next_logs, {}
            self._correct(logs, "loss", figures)
        elif self._owes_summary and "train_loss" in logs and "total_flos" in logs:
            self._owes_summary = False
            self._tally.flush_pending(self.state.global_step)
            figures = self._as_logs(self._tally.total(), "train_")
            if not figures:
                figures["train_loss"] = Undefined("no step was taken")
            self._correct(logs, "train_loss", figures)
        super().log(logs, *args, **kwargs)

    def _inner_training_loop(self, batch_size: int | None = None, **kwargs: Any) -> Any:
        checkpoint = kwargs.get("resume_from_checkpoint")
        if checkpoint is None:
            self._tally.start_over()
        else:
            self._evaluations |= logs.load(self._tally, Path(checkpoint))
        self._tally.lend_to(self._own_model())
        self._losses.forget()
        self._owes_summary = True
        with self._tally.stopwatch.running():
            return super()._inner_training_loop(batch_size, **kwargs)

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, *args: Any, **kwargs: Any
    ) -> None:
        step = self.state.global_step
        if self._has_stepped:  # the Trainer comes here at the end of an epoch too
            self._has_stepped = False
            self._record_step(grad_norm, kwargs.get("learning_rate"))
        if self.control.should_log and step > self._globalstep_last_logged:
            self._tally.flush_at(step)
            self._next_logs = self._as_logs(self._tally.take_unlogged())
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any, **kwargs: Any) -> None:
        self._tally.share()
        if self.args.should_save:
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            logs.save(self._tally, self._evaluations, Path(self._get_output_dir(trial), name))
        with self._tally.phase("checkpoint"):
            super()._save_checkpoint(model, trial, **kwargs)

    def _watch_training_step(
        self, method: Any, model: Any, inputs: Inputs, *args: Any, **kwargs: Any
    ) -> Any:
        self._has_stepped = True
        padded, rows = self._padded_batch
        rows = rows if inputs is padded else None
        with self._watching("training", rows):
            batches.record_tokens(self._tally, inputs, rows)
            loss = method(model, inputs, *args, **kwargs)
        self._tally.before_update(self.accelerator.scaler)
        return loss

    def _watch_compute_loss(
        self, method: Any, model: Any, inputs: Inputs, *args: Any, **kwargs: Any
    ) -> Any:
        run = partial(method, model, inputs, *args, **kwargs)
        if self._loss_path is None:
            return run()
        path, rows = self._loss_path
        items = args[1] if len(args) > 1 else kwargs.get("num_items_in_batch")
        return self._losses.record(self, Call(path, model, inputs, run, items, rows))

    def _watch_prediction_step(
        self,
        method: Any,
        model: Any,
        inputs: Inputs,
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._eval_loader is None:
            return method(model, inputs, prediction_loss_only, *args, **kwargs)
        padding = self._find_padding(self._eval_loader, inputs)
        rows = padding.rows if padding else None
        if padding and padding.problem:
            self._tally.tell_once(f"the last batch may count samples twice: {padding.problem}")
        loss_only = prediction_loss_only and not self._scorers

        def predict(batch: Inputs, loss_only: bool) -> Any:
            run = partial(method, model, batch, loss_only, *args, **kwargs)
            if loss_only or not getattr(self.args, "predict_with_generate", False):
                with self._watching("evaluation"):
                    return run()
            with self._watching(None):  # generation goes round `compute_loss`
                return self._losses.record(self, Call("generation", model, batch, run))

        extra_work = loss_only != prediction_loss_only
        with self._tally.paused(padding is not None), _same_random_numbers(self.args, extra_work):
            loss, generated, labels = predict(inputs, loss_only)
        if padding:
            # Every rank runs again, as the step may communicate.
            with self._tally.paused(rows == 0), _same_random_numbers(self.args):
                predict(batches.first_rows(inputs, rows) if rows else inputs, loss_only=True)
        with self._watching(None):
            batches.record_tokens(self._tally, inputs, rows)
            if self._scorers and labels is not None and rows != 0:
                texts = self.processing_class, generated[:rows], labels[:rows]
                generation.record_scores(self._tally, self._scorers, *texts)
        return (loss, None, None) if prediction_loss_only else (loss, generated, labels)

    @contextmanager
    def _watching(self, path: str | None, rows: int | None = None) -> Iterator[None]:
        """Send the losses of this block to `path`. Tensor-parallel ranks count as one."""
        outer, self._loss_path = self._loss_path, None if path is None else (path, rows)
        try:
            with self._tally.paused(self.args.process_index % self.get_tp_size() != 0):
                yield
        finally:
            self._loss_path = outer

    def _note_padding(self, batch: Inputs) -> Inputs:
        # The Trainer fetches a whole step ahead, so by `training_step` the loader has moved on.
        loader = self.accelerator.gradient_state.active_dataloader
        if padding := self._find_padding(loader, batch):
            self._padded_batch = batch, padding.rows
        return batch

    def _find_padding(self, loader: Any, batch: Inputs) -> Padding | None:
        if not getattr(loader, "end_of_dataloader", False) or self.args.dataloader_drop_last:
            return None
        replicas = self.get_tp_size() * self.get_cp_size()
        shard, shards = self.args.process_index // replicas, self.args.world_size // replicas
        return batches.find_padding(loader, batch, shard, shards)

    def _record_step(self, grad_norm: Any, learning_rate: float | None) -> None:
        tally = self._tally
        skipped = tally.count_step(self.accelerator.scaler)
        if skipped is None:
            skipped = self.accelerator.optimizer_step_was_skipped  # DeepSpeed scales for itself
        if hasattr(grad_norm, "full_tensor"):
            grad_norm = grad_norm.full_tensor()
        if self.args.process_index:
            return  # all ranks take the same step
        tally.rate("skipped", skipped)
        if learning_rate is not None:
            tally.last("lr", learning_rate)
        if grad_norm is not None:
            on_device = isinstance(grad_norm, torch.Tensor) and not grad_norm.is_cpu
            nonfinite = ~grad_norm.isfinite() if on_device else not math.isfinite(grad_norm)
            tally.sum("nonfinite_steps", nonfinite)
            tally.mean("grad_norm", grad_norm, weight=skipped == 0)

    def _as_logs(self, report: Report, prefix: str = "") -> dict[str, float]:
        return logs.as_logs(report, prefix, outside=self._evaluations)

    def _correct(self, stock: dict[str, float], loss_key: str, figures: dict[str, float]) -> None:
        if loss_key in stock and loss_key not in figures:
            self._losses.explain(self)
        stock.update(figures)

    def _own_model(self) -> Any:
        model: Any = getattr(self.model, "_orig_mod", self.model)
        return model.get_base_model() if hasattr(model, "get_base_model") else model


class TallyTrainer(TallyMixin, Trainer):  # type: ignore[misc]
    """`transformers.Trainer` with exact figures. `TallyMixin` lists the further arguments."""


def _same_random_numbers(args: Any, enabled: bool = True) -> Any:
    """Keep work that the stock Trainer would not do from changing what training draws."""
    if args.device.type == "cpu":
        return torch.random.fork_rng([], enabled)
    return torch.random.fork_rng([args.device], enabled, device_type=args.device.type)
