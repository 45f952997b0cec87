"""What a call of one of torch's loss functions has averaged over. Nothing here waits for a device.

A *term* is the result of one such call, with the weight that makes many of them add up exactly.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

_OF_LABELS = ("cross_entropy", "linear_cross_entropy", "nll_loss")
_OF_ELEMENTS = (
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "gaussian_nll_loss"),
    *("hinge_embedding_loss", "huber_loss", "kl_div", "l1_loss", "margin_ranking_loss"),
    *("mse_loss", "poisson_nll_loss", "smooth_l1_loss", "soft_margin_loss"),
)
_OF_ROWS = (
    *("cosine_embedding_loss", "multi_margin_loss", "multilabel_margin_loss"),
    *("multilabel_soft_margin_loss", "triplet_margin_loss", "triplet_margin_with_distance_loss"),
)
FUNCTIONS = (*_OF_LABELS, *_OF_ELEMENTS, *_OF_ROWS, "ctc_loss")

_DIVIDING_BY_WEIGHTS = ("l1_loss", "mse_loss")  # the others that take weights divide by the count
_IGNORED = -100

Number = float | Tensor  # a tensor of no dimensions, if it is on a device


class Call(NamedTuple):
    """What counts of a call. `items` is the weight, unless `target` or `weight` tell otherwise."""

    function: str
    reduction: str
    ignore_index: int
    has_gradient: bool
    result: Tensor
    items: int
    target: Tensor | None
    weight: Tensor | None


def call_of(
    function: str,
    parameters: Sequence[str],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    result: Any,
) -> Call | None:
    """Read a call's arguments. `torch.compile` traces this, so it is kept very plain."""
    given = dict(zip(parameters, args))  # noqa: B905
    given.update(kwargs)
    first, target, weight = given[parameters[0]], given.get("target"), None
    if not (isinstance(result, Tensor) and isinstance(first, Tensor)):
        return None
    if hasattr(result, "placements"):  # a DTensor has no value without a collective
        return None
    reduction, ignored = given.get("reduction", "mean"), given.get("ignore_index")
    if given.get("reduce") is False:
        reduction = "none"
    elif given.get("size_average") is False:
        reduction = "sum"
    if function in _OF_LABELS and target is not None and not target.is_floating_point():
        items, weight = target.numel(), given.get("weight")
    elif function in _OF_LABELS and target is not None:
        items = target.numel() // max(target.shape[1 if target.ndim > 1 else 0], 1)
    elif function in _OF_ELEMENTS and reduction != "batchmean":
        items = first.numel()
        weight = given.get("weight") if function in _DIVIDING_BY_WEIGHTS else None
    elif function == "ctc_loss":
        items = first.shape[1] if first.ndim > 2 else 1
    else:
        items = first.shape[0] if first.ndim > 1 or reduction == "batchmean" else 1
    ignored = _IGNORED if ignored is None else ignored
    return Call(function, reduction, ignored, result.requires_grad, result, items, target, weight)


def taken_apart(call: Call) -> tuple[tuple[Any, ...], list[Any]]:
    """Return a call as a compiled graph's operator takes it: its constants, and its other parts."""
    target = call.target if call.function in _OF_LABELS else None
    # A tensor on the host keeps the operator out of CUDA graphs, which run no Python.
    parts = [call.result, call.items, target, call.weight, torch.empty(0, device="cpu")]
    return (call.function, call.reduction, call.ignore_index, call.has_gradient), parts


def put_together(constants: tuple[Any, ...], parts: list[Any]) -> Call:
    """Undo `taken_apart`."""
    return Call._make((*constants, *parts[:-1]))


def held(tensor: Tensor) -> Number:
    """Return a scalar's present value, as the script may go on to change it in place."""
    if tensor.is_cpu:
        return tensor.item()
    tensor = tensor.detach().as_subclass(Tensor).reshape(())
    is_wide = tensor.dtype is torch.float64
    return tensor.to(torch.float64 if is_wide else torch.float32, copy=True)


@dataclass(eq=False)
class Term:
    """`value` is the mean over `weight` items, or their total if it `is_summed`."""

    function: str
    value: Number
    weight: Number
    is_summed: bool
    is_reduced: bool
    is_in_nats: bool
    precision: float
    name: str = ""
    is_trained: bool = False
    is_evaluated: bool = False


def term_of(call: Call) -> Term:
    """Weigh a call. Of an unreduced loss, all elements count."""
    result, weights = call.result, weights_of(call)
    is_reduced = call.reduction != "none"
    if not is_reduced:
        result = result.detach().sum(dtype=torch.promote_types(result.dtype, torch.float32))
    weight = call.items if is_reduced else call.result.numel()
    return Term(
        call.function,
        held(result),
        weight if weights is None else held(weights.sum()),
        is_summed=call.reduction in ("sum", "none"),
        is_reduced=is_reduced,
        is_in_nats=call.function in _OF_LABELS,
        precision=torch.finfo(call.result.dtype).eps,
    )


def weights_of(call: Call) -> Tensor | None:
    """Return each element's share of what a mean divides by, or None if each counts once."""
    target, weight = call.target, None if call.weight is None else call.weight.detach().float()
    if call.function not in _OF_LABELS or target is None or target.is_floating_point():
        return weight
    target = target if target.dtype is torch.int64 else target.long()
    counted = target != call.ignore_index
    return counted if weight is None else weight[target * counted] * counted
