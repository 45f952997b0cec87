"""One call that records an optimizer step's health.

>>> import truetally as tt
>>> weight = torch.nn.Parameter(torch.zeros(2))
>>> optimizer, tally = torch.optim.SGD([weight], lr=0.1), tt.Tally(sinks=[])
>>> weight.grad = torch.tensor([3.0, 4.0])
>>> _ = record_step(tally, optimizer, max_norm=1.0, grad_norm=5.0)
>>> report = tally.flush(1)
>>> report["lr"], report["grad_norm"], report["clipped"]
(0.1, 5.0, 1.0)
"""

from typing import Any

import torch

from truetally import internals
from truetally.distributed.layout import Replicated
from truetally.recording.tally import Tally
from truetally.reduce.norms import sum_of_squares


def record_step(
    tally: Tally,
    optimizer: torch.optim.Optimizer,
    *,
    grad_norm: Any = None,
    max_norm: float | None = None,
    scaler: torch.amp.GradScaler | None = None,
    replicated: Replicated = True,
) -> Any:
    """Record `lr`, `grad_norm`, `clipped`, `loss_scale` and `skipped`, without waiting.

    Call it after `scaler.step(optimizer)` and before `scaler.update()`. `grad_norm` is the norm
    before clipping, as `clip_grad_norm_` returns it; without it, the gradients are measured as
    they stand. `clipped` is the share of steps above `max_norm`. `skipped` counts the steps that
    the scaler skipped, whose norms are left out. `replicated=False` is for replicas that step on
    their own, as under BMUF: each one's steps then count.

    Returns whether the step was skipped, as `step.discard(..., when=)` takes it.
    """
    scaled = scaler is not None and scaler.is_enabled()
    if max_norm and grad_norm is None:
        raise TypeError("max_norm needs grad_norm=, the norm that clip_grad_norm_ returned")
    skipped = _was_skipped(scaler, optimizer) if scaled else False
    if grad_norm is None:
        grad_norm = _gradient_norm(optimizer)

    if any(place.is_partial() for place in getattr(grad_norm, "placements", ())):
        # Older torch leaves FSDP2's norm unreduced, and a mean of norms needs each one whole.
        grad_norm = grad_norm.full_tensor()

    tally.last("lr", optimizer.param_groups[0]["lr"])
    for index, group in enumerate(optimizer.param_groups[1:], start=1):
        tally.last(f"lr/{group.get('name', index)}", group["lr"])
    if scaled:
        tally.last("loss_scale", internals.loss_scale(scaler))
    if skipped is None:
        return False
    taken = ~skipped if scaled else 1
    tally.mean("grad_norm", grad_norm, taken, replicated=replicated)
    if max_norm:
        clipped = (grad_norm > max_norm) + 0 * grad_norm  # NaN, where the norm is not finite
        tally.mean("clipped", clipped, taken, replicated=replicated)
    if scaled:
        tally.rate("skipped", skipped, replicated=replicated)  # a rate outlives a discarded step
    return skipped


def _was_skipped(scaler: Any, optimizer: torch.optim.Optimizer) -> Any:
    # The scaler has no public way to tell. Hooks do not serve: fused Adam's fire on skipped steps.
    found = internals.found_infs(scaler, optimizer)
    if found is None:
        return None
    if not found:
        raise RuntimeError("call record_step() after scaler.step(), and before scaler.update()")
    # A copy to the host that does not wait may be read before it is done.
    device = next((flag for flag in found if not flag.is_cpu), found[0]).device
    return torch.stack([flag.to(device, non_blocking=True) for flag in found]).any()


def _gradient_norm(optimizer: torch.optim.Optimizer) -> Any:
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    gradients = [p.grad for p in parameters if p.grad is not None]
    if not gradients:
        raise RuntimeError("there are no gradients: call record_step() before zero_grad()")
    if any(hasattr(gradient, "placements") for gradient in gradients):
        raise TypeError(
            "the norm of sharded gradients takes a collective, and recording has none: pass "
            "grad_norm=clip_grad_norm_(model.parameters(), max_norm), with inf to clip nothing"
        )
    return sum_of_squares(gradients) ** 0.5
