"""One update: gradients per label over all ranks, then Adam on an inverse-square-root schedule."""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from truetally.recipes.options import TrainingOptions
from truetally.recipes.ranks import Rank


def learning_rate(update: int, peak: float, warmup_updates: int) -> float:
    """Rise linearly to `peak`, then fall with the square root of `update`, which counts from 1.

    >>> [learning_rate(update, 1.0, warmup_updates=4) for update in (1, 4, 16)]
    [0.25, 1.0, 0.5]
    """
    peak_at = warmup_updates or 1
    return peak * min(update / peak_at, math.sqrt(peak_at / update))


class Updater:
    """Keeps the ranks' replicas of a model equal. Compute losses through `self.model`."""

    def __init__(self, model: nn.Module, options: TrainingOptions, rank: Rank) -> None:
        self._options = options
        self._rank = rank
        self.model = model
        if rank.world_size > 1:
            self.model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        # fairseq's Adam decouples weight decay, as AdamW does.
        self._adam = torch.optim.AdamW(
            model.parameters(),
            betas=options.adam_betas,
            eps=options.adam_eps,
            weight_decay=options.weight_decay,
            fused=True,
        )

    def backward(self, total: Tensor, labels: int) -> None:
        """Set the gradient to that of all ranks' `total` over all ranks' `labels`.

        Every rank must call it. One that passes no labels adds nothing, whatever its total.
        """
        all_labels = torch.full((), labels, device=self._rank.device)
        if self._rank.world_size > 1:
            dist.all_reduce(all_labels)
        # DDP divides the sum of the ranks' gradients by their number, which this undoes.
        share = self._rank.world_size if labels else 0
        self._adam.zero_grad()
        (total * share / all_labels).backward()

    def step(self, update: int) -> float:
        """Apply the gradient, and return the learning rate that was used."""
        lr = learning_rate(update, self._options.lr, self._options.warmup_updates)
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._adam.step()
        return lr
