"""DeepSpeed's optimizers, which step on flat copies and leave no gradient on the model."""

from typing import Any

from torch import Tensor, nn

from truetally.private import Private

_UNSEEN = "the guard cannot see DeepSpeed's steps"
_ZERO = "DeepSpeedZeroOptimizer"
# The classes that keep whole weights on each rank, and where each lists them.
_GROUPS = {
    _ZERO: Private("deepspeed", "bit16_groups", _UNSEEN),
    "BF16_Optimizer": Private("deepspeed", "bf16_groups", _UNSEEN),
    "FP16_Optimizer": Private("deepspeed", "fp16_groups", _UNSEEN),
    "FP16_UnfusedOptimizer": Private("deepspeed", "fp16_groups", _UNSEEN),
}
_NO_NORMS = "the guard has no gradients' norms by layer under DeepSpeed"
_FRAGMENT = Private("deepspeed", "_hp_mapping", _NO_NORMS)
_INDEX = Private("deepspeed", "_index_in_param_group", _NO_NORMS)


def is_deepspeeds(thing: Any) -> bool:
    """Tell an engine, an optimizer that wraps another, or Accelerate's stand-in for either."""
    modules = [cls.__module__ for cls in type(thing).__mro__]
    return any(m.startswith("deepspeed.runtime") or m.endswith(".deepspeed") for m in modules)


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model that an engine calls, or any other model as it is."""
    return getattr(model, "module", model) if is_deepspeeds(model) else model


def parameters_of(optimizer: Any) -> list[Tensor] | None:
    """Return the model's parameters that an optimizer trains, if each rank has them whole."""
    name = _GROUPS.get(type(optimizer).__name__)
    groups = name and name.of(optimizer)
    return [parameter for group in groups for parameter in group] if groups else None


def gradient_fragment(optimizer: Any, parameter: Tensor) -> Tensor | None:
    """Return this rank's piece of a reduced gradient under ZeRO, with the loss scale still in it.

    DeepSpeed's public way to the gradient would communicate.
    """
    fragment: Any = _FRAGMENT.of(parameter, False) if type(optimizer).__name__ == _ZERO else False
    if not fragment:
        return parameter.new_zeros(0) if fragment is None else None
    try:
        piece: Tensor = fragment.get_lp_grad_fragment(_INDEX.of(parameter))
        return piece.detach() if piece.numel() == fragment.lp_fragment_address.numel else None
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def has_skipped(optimizer: Any) -> bool:
    """Tell whether the step just taken was skipped for an overflow."""
    return bool(getattr(optimizer, "overflow", False))
