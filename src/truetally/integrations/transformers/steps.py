"""What happens around each batch: in `training_step`, `prediction_step` and `compute_loss`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.utils import gather_object
from torch.nn import Module

from truetally.integrations._code import names_tally
from truetally.integrations._hosted import HostedTally
from truetally.integrations.transformers import (
    batches,
    generation,
    internals,
    last_batch,
    logs,
    trl_names,
)
from truetally.integrations.transformers.batches import ALL_REPEATS, UNKNOWN, Filled, Padding
from truetally.integrations.transformers.experts import Router
from truetally.integrations.transformers.forward import Call, Setting
from truetally.integrations.transformers.losses import Losses, loss_in
from truetally.integrations.transformers.objectives import Inputs
from truetally.integrations.transformers.shield import Shield
from truetally.integrations.transformers.trl_figures import TrlFigures
from truetally.internals import is_compiled, is_compiled_wrapper
from truetally.random_state import RandomState

Step = Callable[..., Any]

_NOTHING = nullcontext()
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_LIBRARIES = "transformers.", "trl.", "truetally."
_OF_BATCHES = "loss", "aux_loss", "experts", "tokens", "padded_tokens"
_OUR_KEYS = {"guard", *_OF_BATCHES, logs.UNSPLIT, logs.UNWEIGHED, logs.FAULTS}


class StepHooks:
    """The three methods that take the trainer's own give what it would have given."""

    def __init__(
        self,
        trainer: Any,
        tally: HostedTally,
        shield: Shield,
        losses: Losses,
        scorers: dict[str, generation.Scorer],
    ) -> None:
        self._trainer, self._tally, self._shield = trainer, tally, shield
        self.losses, self._scorers = losses, scorers
        method = trl_names.method_of(trainer)
        self.trl = None if method is None else TrlFigures(trainer, method)
        self._from_trl, self.has_stepped = trl_names.is_from_trl(trainer), False
        self.follows_training = internals.can_follow_training()
        self._evaluation: tuple[Any, str] | None = None  # its loader and its phase
        self._latest_loss: Any = None  # of that evaluation
        self._padded_batch: tuple[object, Padding | None] = None, None
        self._batch: tuple[str, Padding | None] | None = None
        self._replicas = 1

    def start(self) -> None:
        """Look at the trainer anew, as a training or an evaluation begins."""
        trainer, args, model = self._trainer, self._trainer.args, own_model(self._trainer)
        self._tally.lend_to(model)
        if args.world_size > 1 and self._tally.world_size == 1:  # as under XLA
            raise NotImplementedError("its ranks do not use torch.distributed")
        self._rank: int = args.process_index
        self._tensor_parallel, context_parallel = internals.parallel_sizes(trainer)
        self._replicas = self._tensor_parallel * context_parallel
        self._ranks: int = args.world_size // self._tensor_parallel
        self._pad = getattr(trainer.data_collator, "pad_token_id", None)
        compiled = args.torch_compile or any(map(is_compiled, trainer.model.modules()))
        self._router = Router(trainer, model, compiled)
        has_function = callable(trainer.compute_loss_func)
        own_loss = has_function or not _is_stock(type(trainer).compute_loss)
        smoothing = getattr(trainer.label_smoother, "epsilon", 0.0)
        is_dft = trl_names.is_dft(trainer)
        setting = Setting(
            self._ranks,
            None if compiled else model,
            _predicts_next_token(model),
            0.0 if is_dft else smoothing,
            is_dft,
            _AUTOCAST.get(trainer.accelerator.mixed_precision),
            own_code=own_loss or not _is_stock(type(model).forward),
            data_parallel=args.n_gpu > 1,
        )
        method = self.trl and self.trl.method
        is_replaced = smoothing or has_function or args.n_gpu > 1
        is_declared = own_loss and self.losses.weight is not None
        self._loss_is_trls = bool(method and method.loss and not (is_replaced or is_declared))
        self.losses.start(setting, bool(method and method.divides_by_items and not is_replaced))
        if self.trl:
            self.trl.start()

    @property
    def remedy(self) -> str:
        """Why a loss could not be weighed, and what to do about it."""
        if self._loss_is_trls and _is_stock(type(self._trainer).compute_loss):
            return "TRL does not calculate it as a mean over samples or tokens in any known way"
        return self.losses.remedy

    @contextmanager
    def evaluating(self, loader: Any, phase: str) -> Iterator[None]:
        self._evaluation, self._latest_loss = (loader, phase), None
        try:
            yield
        finally:
            self._evaluation = self._latest_loss = None

    def settle(self) -> None:
        """Record what has waited on the device. Every rank must call this, even after a fault."""
        hook, tally = self._shield.hook, self._tally
        if self.trl:
            hook(self.trl.settle)(tally)
        if not self._shield.fault:
            hook(self.losses.settle)()
            hook(self._router.settle)(tally)
        if self._shield.fault:
            tally.sum(logs.FAULTS, 1)
            for key in (*_OF_BATCHES, *self._scorers, *(self.trl.heard if self.trl else ())):
                tally.void(key, "truetally could not follow all batches")

    def note_padding(self, batch: object) -> None:
        """The Trainer fetches a whole step ahead, so by `training_step` the loader has moved on."""
        if padding := self._padding_in(self._filled(batch)):
            self._padded_batch = batch, padding

    def training_step(
        self, step: Step, model: Module, inputs: Inputs, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.follows_training:
            return step(model, inputs, *args, **kwargs)
        self.has_stepped = True
        return self._shield.unless_faulty(self._train, step, model, inputs, *args, **kwargs)

    def prediction_step(
        self, step: Step, model: Module, inputs: Inputs, *args: Any, **kwargs: Any
    ) -> Any:
        """All ranks take the same way through this, even after a fault on one of them."""
        if self._evaluation is None:
            return step(model, inputs, *args, **kwargs)

        def run(batch: Inputs, padding: Padding | None) -> Any:
            watcher = partial(self._predict, padding)
            return self._shield.unless_faulty(watcher, step, model, batch, *args, **kwargs)

        ask, earlier = self._shield.hook, self._latest_loss
        filled = ask(self._filled)(inputs)
        padding = ask(self._usable)(ask(self._padding_in)(filled), inputs)
        ask(self._record_tokens)(inputs, padding)
        if filled and self._agree_to_cut(filled, inputs):
            cut, real = filled.real % filled.size, padding.real if padding else filled.size
            result, latest, is_exact = last_batch.in_parts(
                run, inputs, cut, real, self.losses, self._trainer.args
            )
        else:
            result = run(inputs, padding)
            self._latest_loss, latest = loss_in(result), [loss_in(result)]
            is_exact = not (padding and padding.real and ask(self._counts_every_row)())
        if not is_exact:
            self._tally.sum(logs.UNSPLIT, 1)
        if filled and self.losses.weight is not None:
            last_batch.refuse_if_gathered([earlier, *latest], self.losses)
        return result

    def compute_loss(
        self, compute: Step, model: Module, inputs: Inputs, *args: Any, **kwargs: Any
    ) -> Any:
        if self._batch is None:
            return compute(model, inputs, *args, **kwargs)
        return self._shield.unless_faulty(self._compute, compute, model, inputs, *args, **kwargs)

    def _train(self, step: Step, model: Module, inputs: Inputs, *args: Any, **kwargs: Any) -> Any:
        padded, padding = self._padded_batch
        padding = self._usable(padding if inputs is padded else None, inputs)
        self._record_tokens(inputs, padding)
        with self._watching("training", padding):
            loss = step(model, inputs, *args, **kwargs)
        self._tally.before_update(self._trainer.accelerator.scaler)
        return loss

    def _predict(
        self,
        padding: Padding | None,
        step: Step,
        model: Module,
        inputs: Inputs,
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        trainer, tally = self._trainer, self._tally
        loss_only = prediction_loss_only and not self._scorers
        run = partial(step, model, inputs, loss_only, *args, **kwargs)
        rows = padding.real if padding else None
        generates = not loss_only and getattr(trainer.args, "predict_with_generate", False)
        # Work that the stock Trainer would not do must not change what training draws.
        state = RandomState.of(trainer.args.device) if loss_only != prediction_loss_only else None
        with tally.paused(rows == 0), self._watching(None if generates else "evaluation", padding):
            if generates and not tally.is_paused:  # generation goes round `compute_loss`
                result = self.losses.record(Call("generation", model, inputs, run, rows=rows))
            else:
                result = run()
            if self._scorers and result[2] is not None and not tally.is_paused:
                texts = trainer.processing_class, result[1][:rows], result[2][:rows]
                generation.record_scores(tally, self._scorers, *texts)
        if state is None:
            return result
        state.restore()
        return result[0], None, None

    def _compute(
        self, compute: Step, model: Module, inputs: Inputs, *args: Any, **kwargs: Any
    ) -> Any:
        assert self._batch is not None
        run = partial(compute, model, inputs, *args, **kwargs)
        (path, padding), router = self._batch, self._router
        with router.watching(model) if router else _NOTHING:
            if self.trl and self._loss_is_trls:
                result = run()
                self.trl.take_loss(loss_in(result))
            elif self._tally.is_paused:
                return run()
            else:
                items = args[1] if len(args) > 1 else kwargs.get("num_items_in_batch")
                result = self.losses.record(self._call(path, model, inputs, run, items, padding))
        if router:
            router.record(self._tally, padding, with_aux_loss=not self._from_trl)
        return result

    def _call(
        self,
        path: str,
        model: Module,
        inputs: Inputs,
        run: Step,
        items: Any,
        padding: Padding | None,
    ) -> Call:
        args, is_training = self._trainer.args, path == "training"
        steps = internals.batches_in_step(self._trainer) if is_training else 1
        is_local = self._ranks == 1 or not args.average_tokens_across_devices
        alone = is_local and not (is_training and args.gradient_accumulation_steps > 1)
        rows, on_hidden = (
            padding.real if padding else None,
            self.trl.take_rows if self.trl else None,
        )
        return Call(
            path, model, inputs, run, items, rows, steps, alone, self._router.term, on_hidden
        )

    @contextmanager
    def _watching(self, path: str | None, padding: Padding | None) -> Iterator[None]:
        """Send the losses of this block to `path`. Tensor-parallel ranks count as one."""
        is_replica = self._rank % self._tensor_parallel != 0
        outer, self._batch = self._batch, None if path is None else (path, padding)
        try:
            with (
                self._tally.paused() if is_replica else _NOTHING,
                self.trl.watching(ALL_REPEATS if is_replica else padding) if self.trl else _NOTHING,
            ):
                yield
        finally:
            self._batch = outer

    def _record_tokens(self, inputs: object, padding: Padding | None) -> None:
        # Context-parallel ranks too are each handed the whole batch.
        if self._rank % self._replicas == 0:
            batches.record_tokens(self._tally, inputs, padding, self._pad)

    def _filled(self, batch: object) -> Filled | None:
        trainer = self._trainer
        shards = trainer.args.world_size // self._replicas
        if shards == 1 or self._tally.world_size == 1 or trainer.args.dataloader_drop_last:
            return None
        loader = self._evaluation[0] if self._evaluation else internals.training_loader(trainer)
        return batches.find_filled(loader, batch, shards)

    def _padding_in(self, filled: Filled | None) -> Padding | None:
        return None if filled is None else filled.padding(self._rank // self._replicas)

    def _usable(self, padding: Padding | None, batch: object) -> Padding | None:
        """Return the padding if its rows can be told apart, and otherwise count the batch."""
        if padding is None or (padding is not UNKNOWN and not padding.real):
            return padding
        rows = padding.size * (self.trl.method.rows_per_sample if self.trl else 1)
        if padding is not UNKNOWN and batches.has_rows(batch, rows):
            return padding
        self._tally.sum(logs.UNSPLIT, 1)
        return None

    def _agree_to_cut(self, filled: Filled, inputs: Inputs) -> bool:
        """Whether all ranks run the last batch in two parts. Not under TRL, whose own figures
        would then be means of other batches.
        """
        if self._from_trl or not filled.size or not filled.real % filled.size:
            return False
        ask, is_only_batch = self._shield.hook, self._latest_loss is None
        wants = ask(self._counts_every_row)() or (is_only_batch and ask(self._may_record)())
        can = isinstance(inputs, Mapping) and batches.has_rows(inputs, filled.size)
        ranks = gather_object([(wants, can and not self._shield.fault)])
        return any(wants for wants, _ in ranks) and all(can for _, can in ranks)

    def _may_record(self) -> bool:
        """Whether the user's code names the tally, the only sign there is before it has run."""
        trainer = self._trainer
        classes = (c for c in type(trainer).__mro__ if not c.__module__.startswith(_LIBRARIES))
        function = SimpleNamespace(function=trainer.compute_loss_func)
        return any(map(names_tally, (own_model(trainer), function, *classes)))

    def _counts_every_row(self) -> bool:
        """Whether there are figures that cannot be taken apart by row once the step has run."""
        if self.losses.weight is not None and not self._loss_is_trls and not self.losses.is_direct:
            return True
        prefix = f"{self._evaluation[1]}/" if self._evaluation else ""
        keys = (k.removeprefix(prefix) for k in self._tally.open_keys() if k.startswith(prefix))
        return bool({key.partition("/")[0] for key in keys} - _OUR_KEYS - self._scorers.keys())


def own_model(trainer: Any) -> Module:
    """Return the model without what `torch.compile` and PEFT wrap it in."""
    model: Any = trainer.model
    model = next(model.children()) if is_compiled_wrapper(model) else model
    inner: Module = model.get_base_model() if hasattr(model, "get_base_model") else model
    return inner


def _predicts_next_token(model: Any) -> bool:
    if not hasattr(model, "can_generate"):
        return True
    return bool(model.can_generate()) and not getattr(model.config, "is_encoder_decoder", False)


def _is_stock(function: Callable[..., Any]) -> bool:
    return getattr(function, "__module__", "").startswith(("transformers.", "trl."))
