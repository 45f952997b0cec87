"""Turns the loss that a Trainer sees back into a total and a count of labels.

Models divide by their own count of labels or by `num_items_in_batch`, which some accept and
ignore, and the Trainer may multiply by the number of ranks. No attribute tells which, so each
formula is held to a direct calculation from the logits, until those that are left agree.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truetally.integrations.transformers.batches import first_rows
from truetally.integrations.transformers.objectives import (
    OBJECTIVES,
    CrossEntropy,
    Inputs,
    Objective,
)

# Summing float32 in another order moves a total by about 1e-6, and one label in 10,000 by 1e-4.
_TOLERANCE = 2e-5
_NARROW_TOLERANCE = 4  # in units of a 16-bit format's epsilon


class Call(NamedTuple):
    """One calculation of a loss. `run()` gives the loss, or a tuple that starts with it."""

    path: str  # names the code that computes it, such as training's
    model: Any
    inputs: Inputs
    run: Callable[[], Any]
    items: Any = None  # the Trainer's num_items_in_batch
    rows: int | None = None  # how many rows count, if not all


class Weighed(NamedTuple):
    """One batch's loss. `per_token` says that its exponential is a perplexity."""

    total: Any
    count: Any
    per_token: bool


@dataclass(frozen=True)
class Formula:
    """loss = factor · total / (num_items_in_batch if by_items, else the objective's count)."""

    objective: Objective
    by_items: bool
    factor: int

    def terms(self, inputs: Inputs, items: Any) -> tuple[Any, Any]:
        """Return the count of labels, and what the loss is multiplied by to give their total."""
        count = self.objective.count(inputs)
        if items is None:
            return count, count
        return count, (items if self.by_items else count) / self.factor


class Scale:
    """Weighs the losses of one code path, such as training. It learns their formula as it goes."""

    def __init__(self, ranks: int, smoothing: float) -> None:
        choices = itertools.product(OBJECTIVES, (False, True), sorted({1, ranks}))
        self._formulas = [Formula(*choice) for choice in choices]
        self._smoothing = smoothing
        self._confirmed = False
        self._per_token = False

    def weigh(self, call: Call) -> tuple[Any, Weighed | None]:
        """Return the call's result, and its loss unless that follows no known formula."""
        _, model, inputs, run, items, rows = call
        inputs = dict(inputs)  # `run` may pop the labels
        if not isinstance(inputs.get("labels"), Tensor):
            return run(), None
        if isinstance(items, Tensor) and items.is_cpu:
            items = items.item()
        formulas = [f for f in self._formulas if f.objective.applies(inputs)]
        terms = [formula.terms(inputs, items) for formula in formulas]
        if not terms:
            return run(), None
        # With one formula left nothing is compared, and so nothing waits for a device.
        if self._confirmed and rows is None and all(other == terms[0] for other in terms[1:]):
            result = run()
            count, multiplier = terms[0]
            return result, Weighed(total_of(loss_in(result), multiplier), count, self._per_token)
        witness = _Witness({f.objective for f in formulas}, inputs, self._smoothing)
        with model.register_forward_hook(witness, with_kwargs=True):
            result = run()
        loss = loss_in(result)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            return result, None
        best = self._eliminate(dict(zip(formulas, terms, strict=True)), loss, witness)
        if best is None:
            return result, None
        count, multiplier = terms[formulas.index(best)]
        if rows is None:
            return result, Weighed(total_of(loss, multiplier), count, self._per_token)
        count = best.objective.count(first_rows(inputs, rows))
        total = witness.totals[best.objective][:rows].sum().item()
        return result, Weighed(total, count, self._per_token)

    def _eliminate(
        self, terms: dict[Formula, tuple[Any, Any]], loss: Tensor, witness: "_Witness"
    ) -> Formula | None:
        """Keep the formulas that give this loss, and return the nearest."""
        seen, errors = loss.item(), {}
        for formula, (_, multiplier) in terms.items():
            if formula.objective in witness.totals:
                expected = (witness.totals[formula.objective].sum() / float(multiplier)).item()
                errors[formula] = _relative_error(seen, expected)
        # Label smoothing works in the logits' own precision, and then widens its result.
        epsilon = torch.finfo(witness.dtype if self._smoothing else loss.dtype).eps
        tolerance = max(_TOLERANCE, _NARROW_TOLERANCE * epsilon)
        ranked = sorted(errors, key=errors.__getitem__)
        if math.isfinite(seen):
            self._formulas = ranked = [f for f in ranked if errors[f] <= tolerance]
            self._confirmed = seen != 0 or self._confirmed  # a batch without labels shows little
        if not ranked:
            return None
        by_token = isinstance(ranked[0].objective, CrossEntropy) and witness.per_position
        self._per_token = by_token and not self._smoothing
        return ranked[0]


class _Witness:
    """A forward hook that calculates each objective at once, so that no logits are kept."""

    def __init__(self, objectives: set[Objective], inputs: Inputs, smoothing: float) -> None:
        self.totals: dict[Objective, Tensor] = {}
        self.dtype = torch.float32
        self.per_position = False
        self._objectives, self._inputs, self._smoothing = objectives, inputs, smoothing

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, model: Any, args: Any, kwargs: dict[str, Any], outputs: Any) -> None:
        if kwargs.get("past_key_values") is not None and "labels" not in kwargs:
            return  # a step of generation
        if isinstance(outputs, Mapping):
            logits = outputs.get("logits", outputs.get("prediction_logits"))
        else:
            parts = outputs if isinstance(outputs, tuple | list) else [outputs]
            logits = next((p for p in parts if isinstance(p, Tensor) and p.ndim), None)
        if not isinstance(logits, Tensor) or not logits.is_floating_point() or not logits.ndim:
            return
        self.dtype, self.per_position = logits.dtype, logits.ndim > 2
        for objective in self._objectives:
            totals = objective.row_totals(logits.detach(), self._inputs, self._smoothing)
            if totals is not None:
                self.totals[objective] = totals


def loss_in(result: Any) -> Any:
    """Return the loss from what `compute_loss` or `prediction_step` returned."""
    return result[0] if isinstance(result, tuple) else result


def total_of(loss: Tensor, multiplier: Any) -> Any:
    """Multiply in float64 on the host. On a device float32 has to do, as not all have more."""
    if loss.is_cpu:
        return loss.item() * float(multiplier)
    if isinstance(multiplier, Tensor):
        multiplier = multiplier.to(loss.device, non_blocking=True)
    return (loss.detach().float() * multiplier).reshape(())


def _relative_error(seen: float, expected: float) -> float:
    if not (math.isfinite(seen) and math.isfinite(expected)):
        return 0.0 if math.isfinite(seen) == math.isfinite(expected) else math.inf
    return abs(seen - expected) / max(abs(seen), abs(expected)) if seen != expected else 0.0
