"""One batch's forward pass, and the sums of its labels' losses, taken while its logits exist."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear, Module, functional
from transformers import PreTrainedModel

from truetally.integrations.transformers import trl_names
from truetally.integrations.transformers.objectives import (
    NEXT_TOKEN,
    CrossEntropy,
    Inputs,
    Objective,
    Scores,
)
from truetally.integrations.transformers.scalars import Number, count_true, kept, total_of


class Setting(NamedTuple):
    """What is known of a loss beforehand."""

    ranks: int = 1  # those that hold different data
    model: Module | None = None  # without its wrappers, unless it is compiled
    predicts_next_token: bool = True
    smoothing: float = 0.0
    dft: bool = False  # each token's loss is multiplied by its probability
    autocast: torch.dtype | None = None
    own_code: bool = False  # the user's code calculates the loss, in the model or outside it
    data_parallel: bool = False


class Call(NamedTuple):
    """One calculation of a loss. `run()` gives the loss, or a tuple that starts with it."""

    path: str  # the code that computes it: "training", "evaluation" or "generation"
    model: Module
    inputs: Inputs
    run: Callable[[], Any]
    items: Number | None = None  # the Trainer's num_items_in_batch
    rows: int | None = None  # how many rows count, if not all
    steps: int = 1  # the batches of this optimizer step
    alone: bool = False  # the items are those of this batch and no other
    router_term: Callable[[], Number] = float  # once the model has returned
    on_hidden: Callable[[Scores, Tensor], None] | None = None  # with the targets


class Sums(NamedTuple):
    """One objective's losses over a batch. A `total` of `None` is left to the model's own loss."""

    labels: Number
    total: Number | None = None
    # The total of the losses when each is rounded to 16 bits, as by CUDA's autocast, and the
    # most that one of them gains by rounding the other way.
    rounded: Number | None = None
    spacing: Number = 0.0
    # Without the rows that only repeat others.
    real_labels: Number | None = None
    real_total: Number | None = None


class Forward:
    """A forward hook for the first pass of a batch. It keeps no logits, and runs no module again.

    With `counts_only` it just counts the labels. Otherwise, where a fused or chunked head returns
    no logits, it makes them from the hidden states, a few at a time.
    """

    def __init__(
        self, call: Call, setting: Setting, objectives: list[Objective], counts_only: bool
    ) -> None:
        self.sums: dict[Objective, Sums] = {}
        self.model_loss: Number = math.nan
        self.positions: torch.Size | None = None
        self.dtype = torch.float32
        self.is_fused = self.has_repeats = False
        self._call, self._setting = call, setting
        self._objectives, self._counts_only = objectives, counts_only
        self._inputs = dict(call.inputs)  # the trainer may pop the labels
        self._hidden: Tensor | None = None
        self._has_run = False

    def run(self, with_hidden: bool) -> Any:
        """Return what the call returns, having watched it."""
        model = self._setting.model
        hooks = [self._call.model.register_forward_hook(self, with_kwargs=True)]
        try:
            if with_hidden and isinstance(model, PreTrainedModel) and model.base_model is not model:
                hooks.append(model.base_model.register_forward_hook(self._keep_hidden))
            return self._call.run()
        finally:
            for hook in hooks:
                hook.remove()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, model: Module, args: object, kwargs: dict[str, Any], outputs: Any) -> None:
        hidden, self._hidden = self._hidden, None
        if self._has_run or (self._call.path == "generation" and "labels" not in kwargs):
            return
        self._has_run = True
        # Outputs of a form that is not foreseen are no evidence, and no reason to stop training.
        with suppress(AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            loss, logits = _loss_and_logits(outputs)
            if loss is not None:
                self.model_loss = kept(loss)
            self.is_fused = logits is None
            if logits is not None:
                self._take(Scores(logits, logits.shape[-1]))
            elif (given := trl_names.token_losses(outputs)) is not None:
                self.positions, self.is_fused = given[0].shape, False
                self.sums[NEXT_TOKEN] = self._sum(*given, None)
            else:
                self._take_fused(hidden, outputs, kwargs)

    def _take_fused(self, hidden: Tensor | None, outputs: Any, kwargs: dict[str, Any]) -> None:
        call, count = self._call, trl_names.chunked_count(outputs)
        if count is None or call.rows is not None:
            scores = None if hidden is None else self._scores_of(hidden)
            if scores is not None:
                self._take(scores)
                targets = NEXT_TOKEN.targets(self._inputs, scores.values.shape[:-1])
                if count is not None and call.on_hidden and targets is not None:
                    call.on_hidden(scores, targets.to(scores.values.device))
                return
        if count is not None:  # TRL's chunked loss, whose formula is known
            items = kwargs.get("num_items_in_batch")
            total = (self.model_loss - call.router_term()) * (count if items is None else items)
            self.positions, self.has_repeats = self._inputs["labels"].shape, call.rows is not None
            self.sums[NEXT_TOKEN] = Sums(kept(count), kept(total))

    def _take(self, scores: Scores) -> None:
        self.positions, self.dtype = scores.values.shape[:-1], scores.values.dtype
        narrow = self.dtype if self.dtype.itemsize < 4 else self._setting.autocast
        for objective in self._objectives:
            if self._counts_only and isinstance(objective, CrossEntropy):
                if (count := objective.count(self._inputs, self.positions)) is not None:
                    self.sums[objective] = Sums(count)
                continue
            with torch.no_grad():
                found = objective.losses(scores, self._inputs, self._setting.smoothing)
            if found is not None:
                self.sums[objective] = self._sum(*found, narrow)

    def _sum(self, losses: Tensor, scored: Tensor, narrow: torch.dtype | None) -> Sums:
        losses = losses * (-losses).exp() if self._setting.dft else losses
        sums, rows = Sums(count_true(scored), total_of(losses)), self._call.rows
        if narrow is not None:
            spacing = kept(losses.max()) * torch.finfo(narrow).eps
            sums = sums._replace(rounded=total_of(losses.to(narrow)), spacing=spacing)
        if rows is not None:
            samples = len(self._inputs["labels"])
            losses, scored = (part.reshape(samples, -1)[:rows] for part in (losses, scored))
            sums = sums._replace(real_labels=count_true(scored), real_total=total_of(losses))
        return sums

    def _keep_hidden(self, model: Module, args: object, outputs: object) -> None:
        hidden = getattr(outputs, "last_hidden_state", None)
        self._hidden = hidden.detach() if isinstance(hidden, Tensor) else None

    def _scores_of(self, hidden: Tensor) -> Scores | None:
        model: Any = self._setting.model
        head = model.get_output_embeddings()
        if type(head) is not Linear or not (self._counts_only or _is_whole(head)):
            return None
        config, dtype = model.config.get_text_config(), self._setting.autocast or head.weight.dtype
        return Scores(hidden, head.out_features, partial(_logits, head, config, dtype))


@torch.no_grad()
def _logits(head: Linear, config: object, dtype: torch.dtype, hidden: Tensor) -> Tensor:
    bias = None if head.bias is None else head.bias.to(dtype)
    logits = functional.linear(hidden.to(head.weight.device, dtype), head.weight.to(dtype), bias)
    logits = logits.to(hidden.device, torch.float32) * (getattr(config, "logit_scale", None) or 1)
    cap = getattr(config, "final_logit_softcapping", None)
    return cap * (logits / cap).tanh() if cap else logits


def _loss_and_logits(outputs: Any) -> tuple[Tensor | None, Tensor | None]:
    if isinstance(outputs, Mapping):
        loss, logits = outputs.get("loss"), outputs.get("logits", outputs.get("prediction_logits"))
    else:
        parts = outputs if isinstance(outputs, tuple | list) else [outputs]
        loss, logits = parts[0], next((p for p in parts if isinstance(p, Tensor) and p.ndim), None)
    usable = isinstance(logits, Tensor) and logits.is_floating_point()
    return (
        loss if isinstance(loss, Tensor) and loss.numel() == 1 else None,
        logits if usable and logits.ndim and logits.numel() else None,
    )


def _is_whole(head: Linear) -> bool:
    """FSDP and ZeRO-3 leave each rank a shard, which only a collective would complete."""
    is_sharded = hasattr(head.weight, "placements")
    return not is_sharded and head.weight.shape == (head.out_features, head.in_features)
