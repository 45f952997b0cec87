"""Records each batch's loss with its weight, or says why it cannot."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Trainer

from truetally.integrations._hosted import WORST, HostedTally
from truetally.integrations.transformers import logs, scalars
from truetally.integrations.transformers.forward import Call, Forward, Setting, Sums
from truetally.integrations.transformers.matching import MIXED, Batch, Matcher, Weighed
from truetally.integrations.transformers.objectives import Inputs
from truetally.integrations.transformers.scalars import Number, kept

_WAITING = 1024  # batches that may wait on a device

_PASS_A_WEIGHT = (
    "it could not be matched with a direct calculation. Pass loss_weight=, a function from a "
    "batch to the number of items that its loss is a mean over, and loss_uses_num_items=True if "
    "it is a sum divided by num_items_in_batch"
)
_RETURN_ONE_LOSS = "loss_weight needs one number for each batch, returned by compute_loss"
_USES_NUM_ITEMS = (
    "it is declared a mean over loss_weight, but the model divides by num_items_in_batch. Pass "
    "loss_uses_num_items=True"
)
_SCALED = "compute_loss scales it for gradient accumulation in a way of its own"
_CHANGED = "it stopped being a plain cross-entropy, and loss_weight counts other items than that"
_DATA_PARALLEL = "DataParallel hides each replica's weight; launch with torchrun instead"


class _Entry(NamedTuple):
    path: str
    batch: Batch
    declared: Number | None
    alone: bool
    step: int


class Losses:
    """Goes by a direct calculation, and by the user's `weight` where that has no match.

    `remedy` says why the last loss that could not be weighed was not.
    """

    def __init__(
        self,
        trainer: Trainer,
        tally: HostedTally,
        weight: Callable[[Inputs], Number] | None,
        uses_num_items: bool,
    ) -> None:
        if weight is not None and not callable(weight):
            raise TypeError("loss_weight is a function from a batch to its number of items")
        if uses_num_items and weight is None:
            raise ValueError("loss_uses_num_items describes a loss that has a loss_weight=")
        self._trainer, self._tally = trainer, tally
        self.weight, self._uses_num_items = weight, uses_num_items
        self._setting, self._divides_by_items = Setting(), False
        self._matchers: dict[str, Matcher] = {}
        self._waiting: list[_Entry] = []
        self._unsettled: set[str] = set()  # the paths that have matched since the last settling
        self._overruled: set[str] = set()
        self._record: Callable[..., None] | None = None
        self.has_given_up = False
        self.remedy = _PASS_A_WEIGHT if weight is None else _RETURN_ONE_LOSS

    @property
    def is_direct(self) -> bool:
        """Whether an evaluation's loss has proved to be one that is calculated for each label."""
        matcher = self._matchers.get("evaluation")
        is_stock = not self._setting.own_code
        return (
            is_stock
            and matcher is not None
            and bool(matcher.objectives)
            and not matcher.is_learning
        )

    def start(self, setting: Setting, divides_by_items: bool = False) -> None:
        """Forget what an interrupted loop left, and all that was learnt if the setting is new."""
        self._waiting, self._unsettled, self.has_given_up = [], set(), False
        self._divides_by_items = divides_by_items
        if setting != self._setting:
            self._setting, self._matchers, self._overruled = setting, {}, set()

    def record(self, call: Call) -> Any:
        """Return `call.run()`, having taken its loss. Only the first batches wait for a device."""
        setting = self._setting
        if call.path not in self._matchers:
            self._matchers[call.path] = Matcher(setting, call.path)
        matcher = self._matchers[call.path]
        declared = None if self.weight is None else kept(self.weight(call.inputs))
        labels = call.inputs.get("labels") if isinstance(call.inputs, Mapping) else None
        forward, is_spared = None, False
        if isinstance(labels, Tensor) and matcher.objectives and not setting.data_parallel:
            is_spared = matcher.takes_models_loss(call)
            forward = Forward(call, setting, matcher.objectives, counts_only=is_spared)
            result = forward.run(with_hidden=not matcher.has_logits)
            matcher.has_logits = not forward.is_fused
            if forward.has_repeats:
                self._tally.sum(logs.UNSPLIT, 1)
        else:
            result = call.run()
        loss = loss_in(result)
        if setting.data_parallel or not isinstance(loss, Tensor) or loss.numel() != 1:
            if loss is not None:
                self.give_up(_DATA_PARALLEL if setting.data_parallel else self.remedy)
            return result
        batch = self._batch(call, loss, labels, forward)
        step = self._trainer.state.global_step + 1
        self._waiting.append(_Entry(call.path, batch, declared, call.alone, step))
        if (batch.sums and matcher.is_learning) or len(self._waiting) >= _WAITING:
            self._read()
        return result

    def settle(self) -> None:
        """Record the batches that wait."""
        self._read()
        paths, self._unsettled = self._unsettled, set()
        if self.weight is None and any(self._matchers[p].may_hide_class_weights for p in paths):
            self.give_up(self.remedy)

    def give_up(self, remedy: str) -> None:
        """Count a batch that could not be weighed. The others' mean is not the loss."""
        self.remedy, self.has_given_up = remedy, True
        self._tally.sum(logs.UNWEIGHED, 1)
        self._tally.void("loss", "the loss of some batches could not be weighted")

    def _batch(self, call: Call, loss: Tensor, labels: Any, forward: Forward | None) -> Batch:
        items = None if call.items is None else kept(call.items)
        if forward is None or forward.positions is None:
            return Batch({}, kept(loss), math.nan, items, 0.0, MIXED, call.steps, False, False, 0.0)
        setting, per_position = self._setting, len(forward.positions) > 1
        only_class: Number = MIXED
        if setting.own_code and not per_position:
            only_class = kept(labels.max().where(labels.min() == labels.max(), MIXED))
        # Label smoothing works in the logits' own precision, and then widens its result.
        dtype = forward.dtype if setting.smoothing else loss.dtype
        return Batch(
            forward.sums,
            kept(loss),
            forward.model_loss,
            items,
            kept(call.router_term()),
            only_class,
            call.steps,
            per_position,
            forward.is_fused,
            torch.finfo(dtype).eps if dtype.itemsize < 4 else 0.0,
        )

    def _read(self) -> None:
        waiting, self._waiting = self._waiting, []
        if tensors := list(_tensors_in(waiting)):
            waiting = _with_numbers(waiting, iter(scalars.read(tensors)))
        for entry in waiting:
            weighed = self._weigh(entry)
            if isinstance(weighed, str):
                self.give_up(weighed)
                continue
            # A name keeps its kind, so the first batch decides whether there is a perplexity.
            if self._record is None:
                self._record = self._tally.loss if weighed.per_token else self._tally.mean
            self._record("loss", total=weighed.total, weight=weighed.weight)
            if entry.path == "training" and weighed.weight:
                self._tally.worst(WORST, weighed.total / weighed.weight, ids=entry.step)

    def _weigh(self, entry: _Entry) -> Weighed | str:
        """Return a batch's loss, or why it has none."""
        (path, batch, _, alone, _), matcher = entry, self._matchers[entry.path]
        found, declared = matcher.weigh(batch), entry.declared
        if found is not None:
            # Another count for a row's loss may hold class weights, which cancel in some batches.
            is_sure = batch.per_position or not self._setting.own_code
            count = next(iter(batch.sums.values())).labels
            if declared is None or is_sure or declared == count:
                self._unsettled.add(path)
                if declared not in (None, found.weight):
                    self._overruled.add(path)
                return found
        if declared is None:
            return _PASS_A_WEIGHT
        if path in self._overruled:
            self._overruled.discard(path)
            return _CHANGED
        trainer, items = self._trainer, batch.items
        by_items = self._divides_by_items or matcher.model_divides_by_items
        if by_items and items is not None and not (self._uses_num_items or alone):
            return _USES_NUM_ITEMS
        if getattr(trainer, "loss_is_scaled_for_ga", None) and not alone and items is None:
            return _SCALED
        multiplier = items if self._uses_num_items and items is not None else declared
        # The stock method multiplies by the ranks even if the model ignores the items.
        is_stock = type(trainer).compute_loss is Trainer.compute_loss
        is_averaged = items is not None and trainer.args.average_tokens_across_devices
        if is_averaged and (is_stock or self._uses_num_items):
            multiplier = multiplier / self._setting.ranks
        return Weighed(batch.loss * multiplier, declared, False)  # type: ignore[arg-type]


def loss_in(result: Any) -> Any:
    """Return the loss from what `compute_loss` or `prediction_step` returned."""
    return result[0] if isinstance(result, tuple) else result


def _tensors_in(nested: Any) -> Iterator[Tensor]:
    for part in nested.values() if isinstance(nested, dict) else nested:
        if isinstance(part, Tensor):
            yield part
        elif isinstance(part, tuple | dict):
            yield from _tensors_in(part)


def _with_numbers(nested: Any, numbers: Iterator[float]) -> Any:
    """Put the numbers where `_tensors_in` found tensors."""
    if isinstance(nested, Tensor):
        return next(numbers)
    if isinstance(nested, dict):
        return {key: _with_numbers(part, numbers) for key, part in nested.items()}
    if isinstance(nested, list):
        return [_with_numbers(part, numbers) for part in nested]
    if isinstance(nested, _Entry | Batch | Sums):
        parts: list[Any] = [_with_numbers(part, numbers) for part in nested]
        return type(nested)(*parts)
    return nested
