"""Blockwise model-update filtering (Chen and Huo, 2016): replicas train alone, and sync rarely.

At the end of the warm-up, the first rank's model replaces the others'. At every sync after it:

    G = mean over ranks of (W_global − W_local)
    D = block_momentum · D + block_lr · G
    W_global = W_global − D, and with `nesterov` also − block_momentum · D
    W_local = W_global
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.model_averaging.averagers import ModelAverager

from truetally.bmuf.replicas import Replicas
from truetally.errors import InputError

FORMAT = 1


class BlockMomentumAverager(ModelAverager):
    """Call `average_parameters` on every iteration, even one whose update the loss scaler skipped.

    Syncs fall on the iterations after `warmup_steps` that are multiples of `period`. Without a
    warm-up, the first call broadcasts the first rank's model, that iteration's update included;
    call `start` before training to broadcast the initial one instead.

    With `optimizer`, each sync also averages its state. `buffers` is a module whose buffers each
    sync evens out: floats by their mean, others from the first rank. Tensors travel in buckets of
    about `bucket_bytes`. Without a process group, this process is the only replica.

    >>> model = nn.Linear(2, 1)
    >>> averager = BlockMomentumAverager(period=2, warmup_steps=1)
    >>> [averager.average_parameters(model.parameters()) for _ in range(4)]
    [True, True, False, True]
    """

    def __init__(
        self,
        period: int = 50,
        warmup_steps: int = 500,
        process_group: dist.ProcessGroup | None = None,
        *,
        block_momentum: float = 0.875,
        block_lr: float = 1.0,
        nesterov: bool = False,
        optimizer: torch.optim.Optimizer | None = None,
        buffers: nn.Module | None = None,
        bucket_bytes: int = 25 << 20,
    ) -> None:
        for holds, rule in (
            (period >= 1, f"period is at least 1, not {period}"),
            (warmup_steps >= 0, f"warmup_steps is at least 0, not {warmup_steps}"),
            (0 <= block_momentum < 1, f"block_momentum is in [0, 1), not {block_momentum}"),
            (block_lr > 0, f"block_lr is above 0, not {block_lr}"),
        ):
            if not holds:
                raise ValueError(rule)
        # The base class would insist on an initialised group.
        self.process_group = process_group  # type: ignore[assignment]
        self.step = 0
        self.period = period
        self.warmup_steps = warmup_steps
        self.block_momentum = block_momentum
        self.block_lr = block_lr
        self.nesterov = nesterov
        self._optimizer = optimizer
        self._buffers = buffers
        self._replicas = Replicas(process_group, bucket_bytes)
        self._global: list[Tensor] = []
        self._momentum: list[Tensor] = []

    @torch.no_grad()
    def average_parameters(self, params: Iterable[Any]) -> bool:
        """Count an iteration, sync if one is due, and return whether it was.

        `params` are parameters or an optimizer's `param_groups`, in the same order every time.
        """
        self.step += 1
        if self.step >= self.warmup_steps and (self.step == self.warmup_steps or not self._global):
            self.start(params)
        elif self.step > self.warmup_steps and self.step % self.period == 0:
            self._sync(_parameters(params))
        else:
            return False
        return True

    @torch.no_grad()
    def start(self, params: Iterable[Any]) -> None:
        """Make the first rank's model everyone's, and the start of the first block."""
        parameters = _parameters(params)
        self._replicas.broadcast(parameters + self._buffer_tensors())
        self._average_optimizer()
        # Half precision would round a block's small update away.
        wide = [torch.promote_types(p.dtype, torch.float32) for p in parameters]
        self._global = [p.to(dtype, copy=True) for p, dtype in zip(parameters, wide, strict=True)]
        self._momentum = [torch.zeros_like(weights) for weights in self._global]

    def state_dict(self) -> dict[str, Any]:
        """Return the iteration, the global model and the momentum, which all ranks agree on.

        Between syncs, each replica's model and optimizer are its own, and need saving as such.
        """
        return {
            "format": FORMAT,
            "step": self.step,
            # A tuple of tuples is one value to `torch.distributed.checkpoint`, which could not
            # load lists of tensors into a fresh averager's empty ones.
            "blocks": tuple(
                (weights.to("cpu", copy=True), momentum.to("cpu", copy=True))
                for weights, momentum in zip(self._global, self._momentum, strict=True)
            ),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Carry on from a saved state. The settings stay those that this averager was given."""
        if state_dict.get("format") != FORMAT or not {"step", "blocks"} <= state_dict.keys():
            raise InputError(
                f"this is not a BlockMomentumAverager's state of format {FORMAT}; "
                "if a later truetally saved it, upgrade"
            )
        self.step = state_dict["step"]
        self._global = [weights.clone() for weights, _ in state_dict["blocks"]]
        self._momentum = [momentum.clone() for _, momentum in state_dict["blocks"]]

    def _sync(self, parameters: list[Tensor]) -> None:
        if [p.shape for p in parameters] != [weights.shape for weights in self._global]:
            raise ValueError("these are not the parameters that the averager started with")
        for tensors in (self._global, self._momentum):  # a loaded state is on the CPU
            tensors[:] = [t.to(p.device) for t, p in zip(tensors, parameters, strict=True)]
        for bucket in self._replicas.buckets(self._global):
            drifts = [_drift(self._global[index], parameters[index]) for index in bucket]
            self._replicas.average(drifts)
            for index, drift in zip(bucket, drifts, strict=True):
                momentum = self._momentum[index].mul_(self.block_momentum)
                momentum.add_(drift, alpha=self.block_lr)
                lookahead = self.block_momentum if self.nesterov else 0
                parameters[index].copy_(self._global[index].sub_(momentum, alpha=1 + lookahead))
        buffers = self._buffer_tensors()
        # In float64, so that a constant, even the most negative float32 of a mask, stays as it is.
        floats = [buffer for buffer in buffers if buffer.is_floating_point()]
        self._replicas.average(floats, precision=torch.float64)
        self._replicas.broadcast([buffer for buffer in buffers if not buffer.is_floating_point()])
        self._average_optimizer()

    def _buffer_tensors(self) -> list[Tensor]:
        return [] if self._buffers is None else list(self._buffers.buffers())

    def _average_optimizer(self) -> None:
        if self._optimizer is not None:
            self._replicas.average_state(self._optimizer)


def _drift(start: Tensor, local: Tensor) -> Tensor:
    # A half-precision replica began from the rounded weights. Counting that rounding as an update
    # at every sync would feed the momentum for ever.
    return start.to(local.dtype).to(start.dtype) - local


def _parameters(params: Iterable[Any]) -> list[Tensor]:
    # Unlike torch's averagers, this does not skip parameters without a gradient: which those are
    # can differ from rank to rank.
    groups = (item["params"] if isinstance(item, dict) else [item] for item in params)
    return [parameter for group in groups for parameter in group]
