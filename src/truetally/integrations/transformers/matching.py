"""Tells whether the loss that a trainer got is one of the objectives, so that ours may replace it.

Our figure is the direct calculation's, and so needs no knowledge of how the trainer scaled its own.
That one only has to equal ours under some usual scaling: divided by the labels or by
`num_items_in_batch`, perhaps multiplied by the ranks, perhaps with a router's term added.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from truetally.integrations.transformers import objectives
from truetally.integrations.transformers.forward import Call, Setting
from truetally.integrations.transformers.objectives import CrossEntropy, Objective

# Summing float32 in another order moves a total by about 1e-6, and one label in 10,000 by 1e-4.
_TOLERANCE = 2e-5
_FLOOR = 1e-6  # for each label, since a loss near 0 is all rounding
_NARROW_TOLERANCE = 4  # in units of the epsilon of a loss that is itself in 16 bits
_FUSED_TOLERANCE = 2e-3  # a fused kernel rounds its 16-bit logits in a way of its own
_CLOSE = 1 / _NARROW_TOLERANCE  # the share of a tolerance within which objectives are tied
_CHECK_EVERY = 256  # batches, as a term may join the loss after a warm-up

MIXED = -1


class Batch(NamedTuple):
    """What one batch left. `matches` takes it once its numbers are on the host."""

    sums: dict[Objective, Any]
    loss: Any  # the trainer's
    model_loss: Any
    items: Any
    router_term: Any
    only_class: Any  # of a batch whose labels are all the same, and otherwise MIXED
    steps: int
    per_position: bool
    is_fused: bool
    epsilon: float  # of the loss's own arithmetic, if that is in 16 bits


class Weighed(NamedTuple):
    """One batch's loss. `per_token` says that its exponential is a perplexity."""

    total: float
    weight: float
    per_token: bool


class Matcher:
    """Follows the losses of one code path, such as training. `objectives` are those still open."""

    def __init__(self, setting: Setting, path: str) -> None:
        self.objectives = objectives.likeliest_first(setting.predicts_next_token)
        self.has_logits = self.model_divides_by_items = False
        self._setting = setting
        self._spares_logits = path == "training" and not setting.own_code
        self._has_matched = False
        self._classes: set[int] = set()  # each matching batch's `only_class`, of the user's loss
        # Each rank may be evaluating one class. In training they will soon meet others.
        self._fewest_classes = 1 if setting.ranks > 1 and path != "training" else 2
        # How the model's own loss gives the total: (divided by the items, has the router's term).
        self._formulas: set[tuple[bool, bool]] = set()
        self._unchecked = 0

    @property
    def is_learning(self) -> bool:
        """Whether the next batch's work depends on what this one shows."""
        return len(self.objectives) > self._has_matched

    @property
    def may_hide_class_weights(self) -> bool:
        """Class weights cancel in a batch of one class, and only such batches have matched."""
        return MIXED not in self._classes and len(self._classes) >= self._fewest_classes

    def takes_models_loss(self, call: Call) -> bool:
        """Whether to spare this batch the direct calculation, which reads all logits once more.

        That is for a model whose own loss has proved to be the same float32 sum: if it has no
        logits, or in training if no code of the user's can change it.
        """
        is_clear = call.alone or len({by_items for by_items, _ in self._formulas}) == 1
        is_costly = self._is_costly(not self.has_logits)
        is_spared = bool(self._formulas) and is_clear and is_costly and not self.is_learning
        is_spared = is_spared and call.rows is None and self._unchecked < _CHECK_EVERY
        self._unchecked = self._unchecked + 1 if is_spared else 0
        return is_spared

    def weigh(self, batch: Batch) -> Weighed | None:
        """Return the batch's loss, unless the trainer's is none of the objectives."""
        sums = {o: batch.sums[o] for o in self.objectives if o in batch.sums}
        if not sums:
            return None
        is_direct = all(s.total is not None for s in sums.values())
        if not is_direct:
            sums = {o: s._replace(total=self._models_total(batch, s)) for o, s in sums.items()}
        errors = {o: self._error(batch, s) for o, s in sums.items() if s.total is not None}
        matching = sorted((o for o in errors if errors[o] <= 1), key=lambda o: errors[o] > _CLOSE)
        best = matching[0] if matching else next(iter(sums))
        found, is_cross_entropy = sums[best], isinstance(best, CrossEntropy)
        shows_something = found.labels and math.isfinite(batch.loss)
        by_token = is_cross_entropy and batch.per_position
        if is_direct and shows_something:
            self._formulas = set(self._fitting_formulas(batch, found)) if by_token else set()
            self.model_divides_by_items = {by_items for by_items, _ in self._formulas} == {True}
        if not matching:
            self._formulas = set()
            if self._setting.own_code or not self._has_matched:
                self.objectives = []
            return None
        if shows_something:
            self.objectives, self._has_matched = matching, True
            if self._setting.own_code and is_cross_entropy and not batch.per_position:
                self._classes.add(int(batch.only_class))
        total, count = found.total, found.labels
        if found.real_labels is not None:
            total, count = found.real_total, found.real_labels
        elif math.isfinite(total) and not math.isfinite(batch.loss):
            total = batch.loss  # whatever made it so, it is to be seen
        elif is_direct and shows_something and self._formulas and self._is_costly(batch.is_fused):
            # As in the batches that are spared, so that a resume changes no bit.
            total = self._models_total(batch, found) or total
        is_plain = not (self._setting.smoothing or self._setting.dft)
        return Weighed(total, int(count), by_token and is_plain)

    def _is_costly(self, is_fused: bool) -> bool:
        return is_fused or self._spares_logits

    def _error(self, batch: Batch, sums: Any) -> float:
        """Return how far the trainer's loss is from these sums. Rounding explains up to 1."""
        has_value = sums.labels and math.isfinite(sums.total)
        if not math.isfinite(batch.loss):
            return 1.0 if has_value else 0.0
        if not has_value:
            return math.inf if sums.labels else 0.0 if batch.loss == 0 else 1.0
        allowed = self._allowed(batch, sums)
        totals = [(sums.total, allowed)]
        if sums.rounded is not None:
            totals.append((sums.rounded, allowed + sums.spacing))
        error: float = min(
            abs((batch.loss - share * batch.router_term) * divisor / factor - total) / room
            for divisor in {sums.labels, batch.items or sums.labels}
            for factor in {1, self._setting.ranks}
            for share in {0, factor, 1 / batch.steps}
            for total, room in totals
        )
        return error

    def _allowed(self, batch: Batch, sums: Any) -> float:
        relative = max(_TOLERANCE, _NARROW_TOLERANCE * batch.epsilon)
        if batch.is_fused and sums.rounded is not None:
            relative = max(relative, _FUSED_TOLERANCE)
        allowed = relative * abs(sums.total) + max(_FLOOR, batch.epsilon) * sums.labels
        return float(allowed + _FLOOR * abs(batch.router_term) * (batch.items or sums.labels))

    def _fitting_formulas(self, batch: Batch, sums: Any) -> Iterator[tuple[bool, bool]]:
        allowed = self._allowed(batch, sums)
        if not batch.is_fused and batch.epsilon:
            return
        if not batch.is_fused and sums.rounded is not None:
            allowed = min(allowed, abs(sums.rounded - sums.total) / 4)  # it has not rounded so
        for formula in [(False, False), (False, True), (True, False), (True, True)]:
            if abs(_total_by(formula, batch, sums.labels) - sums.total) <= allowed:
                yield formula

    def _models_total(self, batch: Batch, sums: Any) -> float | None:
        """Return the total that the model's loss gives, unless the formulas that fit differ."""
        if not (sums.labels and math.isfinite(batch.model_loss)):
            return batch.model_loss if sums.labels else 0.0
        totals = [_total_by(formula, batch, sums.labels) for formula in sorted(self._formulas)]
        is_clear = totals and math.isclose(min(totals), max(totals), rel_tol=_TOLERANCE)
        return totals[-1] if is_clear else None


def _total_by(formula: tuple[bool, bool], batch: Batch, count: float) -> float:
    by_items, routed = formula
    divisor = batch.items if by_items and batch.items is not None else count
    return float((batch.model_loss - routed * batch.router_term) * divisor)
