"""One update: gradients per label, in any precision, then clipping and the optimizer."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from truetally.bmuf import BlockMomentumAverager
from truetally.health import record_step
from truetally.recipes.loading import Work
from truetally.recipes.options import TrainingOptions
from truetally.recipes.ranks import Rank
from truetally.recording.tally import Tally


def learning_rate(update: int, peak: float, warmup_updates: int, decay: bool = True) -> float:
    """Rise linearly to `peak`, then fall with the square root of `update`, which counts from 1.

    >>> [learning_rate(update, 1.0, warmup_updates=4) for update in (1, 4, 16)]
    [0.25, 1.0, 0.5]
    """
    peak_at = warmup_updates or 1
    return peak * min(update / peak_at, math.sqrt(peak_at / update) if decay else 1)


class Updater:
    """Trains this rank's replica of a model. Compute losses through `self.model`.

    Replicas follow the gradient of all ranks' batches, or under BMUF of their own until a sync.
    """

    def __init__(self, model: nn.Module, options: TrainingOptions, rank: Rank) -> None:
        self.options = options
        self._rank = rank
        self._replica = self.model = model
        self._parameters = list(model.parameters())
        self.optimizer = _optimizer(self._parameters, options)
        self.scaler = torch.amp.GradScaler(
            rank.device.type,
            init_scale=options.fp16_init_scale,
            growth_interval=options.fp16_scale_window,
            enabled=options.fp16,
        )
        self.averager: BlockMomentumAverager | None = None
        if options.use_bmuf:
            self.averager = BlockMomentumAverager(
                options.global_sync_iter,
                options.warmup_iterations,
                block_momentum=options.block_momentum,
                block_lr=options.block_lr,
                nesterov=options.use_nbm,
                optimizer=self.optimizer if options.average_sync else None,
            )
            if not options.warmup_iterations:
                self.averager.start(self._parameters)
        elif rank.world_size > 1:
            self.model = DistributedDataParallel(model, gradient_as_bucket_view=True)

    def settle(self, loss: Callable[[], Tensor]) -> None:
        """Let DDP lay out its buckets, on a loss whose gradient is dropped. Every rank calls it.

        It does so after its first pass, and the layout decides the order of the sums. A resumed
        run would otherwise round its first update differently from one that never stopped.
        """
        if isinstance(self.model, DistributedDataParallel):
            for _ in range(2):
                loss().backward()
                self.optimizer.zero_grad()

    def autocast(self) -> AbstractContextManager[Any]:
        """The block in which to run the model."""
        if self.options.precision == "fp32":
            return nullcontext()
        dtype = torch.float16 if self.options.fp16 else torch.bfloat16
        return torch.autocast(self._rank.device.type, dtype)

    def accumulating(self, more_follow: bool) -> AbstractContextManager[Any]:
        """The block for a batch's two passes. Ranks exchange gradients only after the last."""
        if more_follow and isinstance(self.model, DistributedDataParallel):
            return self.model.no_sync()
        return nullcontext()

    def backward(self, total: Tensor, work: Work) -> None:
        """Add one of `work`'s batches to the gradient of the loss per label."""
        if work.turn.is_dummy:
            share = 0.0
        elif self.averager:
            share = 1 / work.labels
        else:
            # DDP divides the sum of the ranks' gradients by their number, which this undoes.
            share = self._rank.world_size / work.everyones_labels
        self.scaler.scale(total * share).backward()

    def step(self, update: int, tally: Tally) -> Any:
        """Apply the gradient, record the step's health, and return whether fp16 overflowed."""
        options = self.options
        decay = options.lr_scheduler == "inverse_sqrt"
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(update, options.lr, options.warmup_updates, decay)
        self.scaler.unscale_(self.optimizer)
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        if options.clip_norm:
            nn.utils.clip_grads_with_norm_(self._parameters, options.clip_norm, norm)
        self.scaler.step(self.optimizer)
        overflowed = record_step(
            tally,
            self.optimizer,
            grad_norm=norm,
            max_norm=options.clip_norm,
            scaler=self.scaler,
            replicated=not self.averager,
        )
        self.scaler.update()
        return overflowed

    def sync(self) -> bool:
        """Count an iteration towards BMUF's next sync, and return whether that was now.

        Every rank calls it after every turn, even a dummy one or one that overflowed.
        """
        return self.averager is not None and self.averager.average_parameters(self._parameters)

    @contextmanager
    def as_first_replica(self) -> Iterator[None]:
        """Give every rank the first one's weights for a block, so that all score one model."""
        if not self.averager or self._rank.world_size == 1:
            yield
            return
        own = [parameter.detach().clone() for parameter in self._parameters]
        first = torch.cat([weights.flatten() for weights in own])
        dist.broadcast(first, 0)
        self._assign(first.split([weights.numel() for weights in own]))
        yield
        self._assign(own)

    def state_dict(self) -> dict[str, Any]:
        """This replica's state. It has no settings: those come from the flags of each run."""
        scaler = self.scaler.state_dict()
        moments = self.optimizer.state_dict()["state"]
        return {
            "model": _on_cpu(self._replica.state_dict()),
            "optimizer": {index: _on_cpu(state) for index, state in moments.items()},
            "scaler": {name: scaler[name] for name in ("scale", "_growth_tracker") if scaler},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._replica.load_state_dict(state["model"])
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]})
        if self.options.fp16:
            scaler = self.scaler.state_dict() | state["scaler"]
            # The scale grows when the count equals the window, which may now be a shorter one.
            scaler["_growth_tracker"] = min(
                scaler["_growth_tracker"], self.options.fp16_scale_window - 1
            )
            self.scaler.load_state_dict(scaler)

    @torch.no_grad()
    def _assign(self, weights: Any) -> None:
        for parameter, values in zip(self._parameters, weights, strict=True):
            parameter.copy_(values.view_as(parameter))


def _optimizer(parameters: list[nn.Parameter], options: TrainingOptions) -> torch.optim.Optimizer:
    # Fused optimizers skip an overflowed step on the device, so the scaler need not wait for it.
    if options.optimizer == "sgd":
        return torch.optim.SGD(parameters, weight_decay=options.weight_decay, fused=True)
    # fairseq's Adam decouples weight decay, as AdamW does.
    return torch.optim.AdamW(
        parameters,
        betas=options.adam_betas,
        eps=options.adam_eps,
        weight_decay=options.weight_decay,
        fused=True,
    )


def _on_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.cpu() for name, tensor in tensors.items()}
