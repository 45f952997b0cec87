"""The mixin and `attach`: where each of the Trainer's moments is handed to truetally."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial, update_wrapper
from typing import TYPE_CHECKING, Any, TypeVar

from transformers import Trainer

from truetally.integrations._hosted import HostedTally, guard_options
from truetally.integrations.transformers import generation, internals
from truetally.integrations.transformers.logs import Logs
from truetally.integrations.transformers.losses import Losses
from truetally.integrations.transformers.objectives import Inputs
from truetally.integrations.transformers.observer import Observer
from truetally.integrations.transformers.scalars import Number
from truetally.integrations.transformers.shield import Shield
from truetally.integrations.transformers.steps import Step, StepHooks
from truetally.recording.alarms import Stop
from truetally.recording.tally import Tally
from truetally.states import Undefined

if TYPE_CHECKING:
    _Trainer: Any = Trainer
else:
    _Trainer = object

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


class TallyMixin(_Trainer):  # type: ignore[misc]
    """Makes a trainer's losses exact, and the figures of TRL's SFT, DPO and GRPO trainers.

    Put it first among the bases. It takes the trainer's arguments, and these:

    - `loss_weight`: for a loss that matches no direct calculation, a function from a batch to the
      number of items that the loss is a mean over.
    - `loss_uses_num_items`: that loss is instead a sum divided by `num_items_in_batch`.
    - `text_metrics`: names such as `"bleu"` and `"chrf"`, or a dict of functions like
      `truetally.text.bleu`, which score what a `Seq2SeqTrainer` generates.
    - `sinks`: outputs besides the Trainer's own and the run log.
    - `guard`: watch each training with `truetally.guard`, which is then `self.guard`. A dict gives
      it options, such as `{"every": 50}`.
    - `stop` and `stall_after`: as for a `Tally`. With `stop`, `save_total_limit` spares the last
      checkpoint from before a fault.
    - `run_config`: settings for the run log, beside the trainer's and the model's.

    Whatever the trainer or the model records on `self.tally` appears in the Trainer's logs.

    >>> from transformers import Seq2SeqTrainer
    >>> class Translator(TallyMixin, Seq2SeqTrainer):
    ...     pass
    """

    # The only attribute, so that no subclass's can clash. A base's `__init__` may run without it.
    _truetally: Observer | None = None

    def __init__(
        self,
        *args: Any,
        loss_weight: Callable[[Inputs], Number] | None = None,
        loss_uses_num_items: bool = False,
        text_metrics: generation.TextMetrics = (),
        sinks: Iterable[Any] = (),
        guard: bool | Mapping[str, Any] = False,
        stop: Stop = False,
        stall_after: float | None = 300,
        run_config: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        own = {"sinks": sinks, "stop": stop, "stall_after": stall_after, "config": run_config}
        _observe(self, loss_weight, loss_uses_num_items, text_metrics, guard, **own)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__[: cls.__mro__.index(TallyMixin)]:
            raise TypeError(f"put TallyMixin first: class {cls.__name__}(TallyMixin, ...)")

    @property
    def tally(self) -> Tally:
        """Records further metrics. During an evaluation its keys start with that one's prefix."""
        if self._truetally is None:
            raise AttributeError("the tally exists once the trainer's __init__ has returned")
        return self._truetally.tally

    @property
    def compute_objective(self) -> Any:
        """A search's objective. The default one does not see truetally's keys."""
        if "compute_objective" not in vars(self):
            return super().compute_objective
        objective, observer = vars(self)["compute_objective"], self._truetally
        if observer and objective is not None and objective is internals.DEFAULT_OBJECTIVE.get():
            return partial(observer.without_our_keys, objective)
        return objective

    @compute_objective.setter
    def compute_objective(self, objective: Any) -> None:
        self.__dict__["compute_objective"] = objective

    def train(self, *args: Any, **kwargs: Any) -> Any:
        return _hand_over(self, Observer.train, super().train, *args, **kwargs)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        fetch = super().get_batch_samples
        return _hand_over(self, Observer.batch_samples, fetch, epoch_iterator, *args, **kwargs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **kwargs: Any,
    ) -> Any:
        loop = partial(super().evaluation_loop, **kwargs)
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        return _hand_over(self, Observer.evaluation_loop, loop, *arguments)

    def log(self, logs: Logs, *args: Any, **kwargs: Any) -> None:
        _hand_over(self, Observer.log, super().log, logs, *args, **kwargs)

    def save_metrics(self, split: str, metrics: Logs, *args: Any, **kwargs: Any) -> None:
        """Write a figure that does not exist as `null`, since JSON has no NaN."""
        strict = {key: None if isinstance(v, Undefined) else v for key, v in metrics.items()}
        super().save_metrics(split, strict, *args, **kwargs)

    def _inner_training_loop(self, batch_size: int | None = None, *rest: Any, **kwargs: Any) -> Any:
        loop = super()._inner_training_loop
        return _hand_over(self, Observer.training_loop, loop, batch_size, *rest, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        go_on = super()._maybe_log_save_evaluate
        return _hand_over(self, Observer.after_step, go_on, *args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        return _hand_over(self, Observer.save_checkpoint, super()._save_checkpoint, *args, **kwargs)


class TallyTrainer(TallyMixin, Trainer):
    """`transformers.Trainer` with exact figures. `TallyMixin` lists the further arguments."""


def attach(
    trainer: AnyTrainer,
    *,
    loss_weight: Callable[[Inputs], Number] | None = None,
    loss_uses_num_items: bool = False,
    text_metrics: generation.TextMetrics = (),
    sinks: Iterable[Any] = (),
    guard: bool | Mapping[str, Any] = False,
    stop: Stop = False,
    stall_after: float | None = 300,
    config: Any = None,
) -> AnyTrainer:
    """Give a trainer that is already built all that `TallyMixin` gives, and return it.

    `config` is the mixin's `run_config`.

    >>> import tempfile, torch, transformers
    >>> args = transformers.TrainingArguments(tempfile.mkdtemp(), use_cpu=True, report_to="none")
    >>> attach(Trainer(torch.nn.Linear(1, 1), args)).tally.total().step
    0
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"attach() takes a transformers.Trainer, not {type(trainer).__name__}")
    if isinstance(trainer, TallyMixin):
        raise ValueError("this trainer has a tally already: give the options where it got that")
    own = {"sinks": sinks, "stop": stop, "stall_after": stall_after, "config": config}
    _observe(trainer, loss_weight, loss_uses_num_items, text_metrics, guard, **own)
    cls: Any = type(trainer)
    trainer.__class__ = _with_mixin(cls)
    return trainer


@cache
def _with_mixin(cls: type) -> Any:
    # Under the same name, which model cards and telemetry show.
    return type(cls)(cls.__name__, (TallyMixin, cls), {"__doc__": cls.__doc__})


def _observe(
    trainer: Any,
    loss_weight: Callable[[Inputs], Number] | None,
    loss_uses_num_items: bool,
    text_metrics: generation.TextMetrics,
    guard: bool | Mapping[str, Any],
    **own: Any,
) -> None:
    scorers, options = generation.choose_scorers(text_metrics, trainer), guard_options(guard)
    tally, shield = HostedTally(trainer.args.output_dir, **own), Shield()
    tally.close_with(trainer)
    losses = Losses(trainer, tally, loss_weight, loss_uses_num_items)
    steps = StepHooks(trainer, tally, shield, losses, scorers)
    trainer._truetally = Observer(trainer, tally, steps, shield, options)
    shield.hook(steps.start)()
    # On the instance, since subclasses replace these three without calling `super()`.
    for name in ("training_step", "prediction_step", "compute_loss"):
        method = getattr(trainer, name)
        setattr(trainer, name, update_wrapper(partial(getattr(steps, name), method), method))


def _hand_over(
    trainer: TallyMixin, moment: Step, method: Step, /, *args: Any, **kwargs: Any
) -> Any:
    observer = trainer._truetally
    if observer is None:
        return method(*args, **kwargs)
    return observer.shield.around(partial(moment, observer), method, *args, **kwargs)
