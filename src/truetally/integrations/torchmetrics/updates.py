"""Takes one batch's sums from a metric, such that they add up to the same however data is split.

The metric's own `update` does the work. Where that loses precision, or decides something from the
batch as a whole, a function here gives it inputs for which it does not.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from truetally.errors import reraise_interruption
from truetally.integrations.torchmetrics.precision import InFloat64
from truetally.integrations.torchmetrics.sums import (
    AS_LOGITS,
    LOGITS,
    NANS,
    Sums,
    count_in,
    squares_of,
)
from truetally.reduce.transfer import widen

Update = Callable[..., Sums]

# The packages whose integer inputs are quantities, and not labels.
_QUANTITIES = ("audio", "image", "regression")

# A language model's logits are widened so many at a time, which takes 128 MiB.
_LOGITS_AT_ONCE = 1 << 24


def update_for(metric: Metric) -> Update:
    """Return a function of the metric and what its `update` takes."""
    owner = _owner(metric, "update")
    if not _package(owner):  # a user's own, whose arguments may mean anything
        return _widened
    if owner.__name__ in _UPDATES:
        return _UPDATES[owner.__name__]
    is_binary = owner.__name__.startswith(("Binary", "Multilabel"))
    return _binary_scores if is_binary and _package(owner) == "classification" else _widened


def _owner(metric: Metric, method: str) -> type:
    return next(cls for cls in type(metric).__mro__ if method in vars(cls))


def _package(cls: type) -> str:
    library, _, rest = cls.__module__.partition(".")
    return rest.partition(".")[0] if library == "torchmetrics" else ""


def _widened(metric: Metric, *args: Any, **kwargs: Any) -> Sums:
    """Update in 64 bits or, if the metric refuses that, as it was called."""
    if metric.device.type != "mps" and not any(True for _ in metric.parameters()):
        Metric.reset(metric)
        packages = set(map(_package, type(metric).__mro__))
        # One that only counts may compare with a threshold, which rounds to the input's dtype.
        counts = not any(torch.as_tensor(s).is_floating_point() for s in _states(metric).values())

        def wide(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if value.is_complex():
                return value.to(torch.complex128)
            if value.is_floating_point() or not packages.isdisjoint(_QUANTITIES):
                return value if counts else value.double()
            return value.long() if "classification" in packages else value

        try:
            wide_args, wide_kwargs = [*map(wide, args)], {k: wide(v) for k, v in kwargs.items()}
            return _updated(
                metric, nullcontext() if counts else InFloat64(), wide_args, wide_kwargs
            )
        except Exception as error:  # it has float32 weights, say. Bad input raises again below.
            reraise_interruption(error)
    Metric.reset(metric)
    return _updated(metric, nullcontext(), args, kwargs)


def _updated(metric: Metric, context: Any, args: Any, kwargs: Any) -> Sums:
    for name, state in _states(metric).items():
        setattr(metric, name, widen(state))
    with context:
        metric.update(*args, **kwargs)
    states = _states(metric).items()
    return Sums({name: widen(torch.as_tensor(state).detach()) for name, state in states}, {})


def _states(metric: Metric) -> dict[str, Any]:
    return metric.metric_state


# Scores. torchmetrics takes a batch for logits if any of its scores is outside [0, 1].


def _binary_scores(metric: Any, preds: Any, target: Any, update: Update = _widened) -> Sums:
    if not _are_scores(preds) or getattr(metric, "normalization", "sigmoid") != "sigmoid":
        return update(metric, preds, target)
    preds = _without_ignored(metric, preds, target, preds.shape, lambda mask: mask)
    return _either_way(lambda scores: update(metric, scores, target), preds, torch.sigmoid)


def _class_scores(metric: Any, preds: Any, target: Any) -> Sums:
    if not _are_scores(preds) or preds.ndim < 2:
        return _widened(metric, preds, target)
    shape = preds.shape[:1] + preds.shape[2:]
    preds = _without_ignored(metric, preds, target, shape, lambda mask: mask.unsqueeze(1))
    return _either_way(lambda s: _widened(metric, s, target), preds, lambda s: s.softmax(1))


def _are_scores(preds: Any) -> bool:
    return isinstance(preds, Tensor) and preds.is_floating_point()


def _without_ignored(metric: Any, preds: Tensor, target: Any, shape: Any, spread: Any) -> Tensor:
    ignored = getattr(metric, "ignore_index", None)
    if ignored is None or getattr(target, "shape", None) != shape:
        return preds
    return preds.masked_fill(spread(target == ignored), 0)


def _either_way(update: Update, preds: Tensor, normalise: Callable[[Tensor], Tensor]) -> Sums:
    """Return the sums for probabilities, and what would change if any batch turns out logits."""
    preds = preds.detach().to(torch.promote_types(preds.dtype, torch.float32))
    outside, nans = ((preds < 0) | (preds > 1)).sum(), preds.isnan().sum()
    # A NaN reaches no threshold, as 0 does not. Left in, it would make its whole batch logits.
    states = update(normalise(widen(preds)).nan_to_num(0)).states
    if not (outside.is_cpu and outside):
        as_logits, states = states, update(preds.clamp(0, 1).nan_to_num(0)).states
        states |= {AS_LOGITS + name: as_logits[name] - states[name] for name in as_logits}
    for name, state in states.items():
        if state.is_floating_point():
            states[name] = state.masked_fill(nans > 0, torch.nan)
    return Sums({**states, LOGITS: outside, NANS: nans}, {})


def _by_group(metric: Any, preds: Any, target: Any, groups: Any) -> Sums:
    """torchmetrics numbers only the groups that a batch has, so each gets one more sample."""
    shape = getattr(preds, "shape", ())
    if not shape or any(t is not None and len(t) != shape[0] for t in (target, groups)):
        return _widened(metric, preds, target, groups)
    every = torch.arange(metric.num_groups, device=groups.device)
    padded_groups = torch.cat([groups.flatten(), every])

    def padded(part: Any) -> Any:
        return part if part is None else torch.cat([part, part.new_zeros(len(every), *shape[1:])])

    def update(metric: Any, preds: Tensor, target: Any) -> Sums:
        states = _widened(metric, padded(preds), padded(target), padded_groups).states
        alone = (part if part is None else padded(part[:0]) for part in (preds, target))
        added = _widened(metric, *alone, every).states
        return Sums({name: states[name] - added[name] for name in states}, {})

    return _binary_scores(metric, preds, target, update)


def _ranking_loss(metric: Any, preds: Any, target: Any) -> Sums:
    """A batch in which no sample has both kinds of label would count as one sample."""

    def update(metric: Any, preds: Tensor, target: Tensor) -> Sums:
        states = _widened(metric, preds, target).states
        if "total" in states:
            states["total"] = torch.full_like(states["total"], preds.numel() // metric.num_labels)
        return Sums(states, {})

    return _binary_scores(metric, preds, target, update)


# Variances, from values less the batch's first.


def _about_the_target(metric: Metric, preds: Any, target: Any) -> Sums:
    if not _can_shift(metric, preds, target, "sum_error"):
        return _widened(metric, preds, target)
    origin = _real(target[0], copy=True)
    states = _widened(metric, _real(preds) - origin, _real(target) - origin).states
    return Sums(states, {"sum_error": origin})  # which, despite its name, sums the targets


def _about_both(metric: Metric, preds: Any, target: Any) -> Sums:
    if not _can_shift(metric, preds, target, "sum_error", "sum_target"):
        return _widened(metric, preds, target)
    first, origin = _real(preds[0]), _real(target[0], copy=True)
    states = _widened(metric, _real(preds) - first, _real(target) - origin).states
    return Sums(states, {"sum_error": origin - first, "sum_target": origin})


def _can_shift(metric: Metric, preds: Any, target: Any, *names: str) -> bool:
    states = _states(metric)
    are_alike = isinstance(preds, Tensor) and preds.shape == getattr(target, "shape", None) != ()
    has_states = states.keys() >= {*names, *map(squares_of, names), count_in(states)}
    # A subclass's own `compute` may need the sums themselves, and not just their variance.
    return are_alike and has_states and _owner(metric, "compute") is _owner(metric, "update")


def _real(values: Tensor, *, copy: bool = False) -> Tensor:
    return values.detach().to(torch.float32 if values.is_mps else torch.float64, copy=copy)


# A part of the batch at a time.


def _by_sample(metric: Metric, preds: Any, target: Any) -> Sums:
    """A class that a sample lacks would get its weight from the other samples of the batch."""
    if len(preds) != len(target):
        return _widened(metric, preds, target)
    return _in_parts(metric, preds.split(1), target.split(1))


def _by_tokens(metric: Metric, preds: Any, target: Any) -> Sums:
    if preds.ndim != 3 or preds.shape[:2] != target.shape or preds.numel() <= _LOGITS_AT_ONCE:
        return _widened(metric, preds, target)
    tokens = max(1, _LOGITS_AT_ONCE // (len(preds) * preds.shape[2]))
    return _in_parts(metric, preds.split(tokens, dim=1), target.split(tokens, dim=1))


def _in_parts(metric: Metric, *columns: Any) -> Sums:
    return reduce(Sums.plus, (_widened(metric, *part) for part in zip(*columns, strict=True)))


# By the class of torchmetrics that defines `update`.
_UPDATES: dict[str, Update] = {
    "BinaryFairness": _by_group,
    "BinaryGroupStatRates": _by_group,
    "ExplainedVariance": _about_both,
    "GeneralizedDiceScore": _by_sample,
    "MulticlassHingeLoss": _class_scores,
    "MulticlassPrecisionRecallCurve": _class_scores,
    "MultilabelRankingLoss": _ranking_loss,
    "Perplexity": _by_tokens,
    "R2Score": _about_the_target,
    "RelativeSquaredError": _about_the_target,
}
