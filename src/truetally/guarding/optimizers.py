"""Finds the optimizer that takes the steps, inside other libraries' wrappers."""

from typing import Any

import torch

_ROUNDING_TO_NEAREST = ("torch.optim.", "transformers.optimization", "bitsandbytes.")


def is_optimizer(candidate: Any) -> bool:
    """Tell an optimizer, a wrapper of one, or Accelerate's stand-in for one of DeepSpeed's."""
    return hasattr(candidate, "step") or _is_deepspeeds(candidate)


def innermost(optimizer: Any) -> torch.optim.Optimizer | None:
    """Return the optimizer inside Accelerate's or Lightning's wrappers, if its hooks will serve.

    DeepSpeed steps on flat partitions of its own, and never leaves gradients on the model.
    """
    while not _is_deepspeeds(optimizer):
        if not hasattr(getattr(optimizer, "optimizer", None), "step"):
            return optimizer if _takes_hooks(optimizer) else None
        optimizer = optimizer.optimizer
    return None


def rounds_to_nearest(optimizer: torch.optim.Optimizer) -> bool:
    """Tell an optimizer that is known to have no master copy, compensation or random rounding."""
    return type(optimizer).step.__module__.startswith(_ROUNDING_TO_NEAREST)


def _is_deepspeeds(optimizer: Any) -> bool:
    return any("deepspeed" in cls.__module__.split(".") for cls in type(optimizer).__mro__)


def _takes_hooks(optimizer: Any) -> bool:
    try:
        optimizer.register_step_pre_hook(lambda *_: None).remove()
    except AttributeError:  # it is not torch's, or has skipped `Optimizer.__init__`
        return False
    return True
