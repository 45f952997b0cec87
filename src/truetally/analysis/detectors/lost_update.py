"""The weights' precision rounds nearly every update away."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from truetally.analysis.detectors.detector import (
    GRADIENTS,
    Detector,
    Entries,
    some,
    spelled,
    state,
)
from truetally.analysis.finding import Finding
from truetally.report import Report
from truetally.states.guard import Rounded

if TYPE_CHECKING:
    from torch import Tensor

    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.training import Training
    from truetally.guarding.updates import Sample

ROUNDED = "guard/rounded"

_GAPS = {"bfloat16": 2**-7, "float16": 2**-10}  # between neighbouring values, from 1 upwards
_NEARLY_ALL = 0.95
_FEWEST_UPDATES = 24
_ADVICE = (
    "The steps are smaller than the gap between neighbouring values. Keep the weights in float32 "
    "and use autocast, or take an optimizer with Kahan summation or stochastic rounding."
)


class LostUpdate(Detector):
    """An inspection counts the sampled 16-bit elements that have a gradient and do not move."""

    kind = "lost-update"
    needs = (GRADIENTS,)
    keys = (ROUNDED,)
    is_by_layer = True

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._previous: dict[int, list[Any]] = {}  # each optimizer's rates at its last step
        self._peaks: dict[tuple[int, int], float] = {}
        self._pushed: dict[int, list[tuple[Sample, str, Tensor]]] = {}

    def gradients(self, optimizer: Optimizer) -> None:
        pushed = self._pushed[optimizer.index] = []
        if not (optimizer.update and optimizer.rounds_to_nearest):
            return
        at_risk = self._at_risk(optimizer)
        for sample in optimizer.update.samples:
            dtype, largest = _dtype(sample), at_risk.get(id(sample.weight.parameter))
            if (
                dtype not in _GAPS
                or largest is None
                or self.training.is_ignored(sample.weight.name)
            ):
                continue
            if (gradient := sample.gradient()) is not None:
                is_coarse = sample.before.float().abs() * _GAPS[dtype] >= 4 * largest
                pushed.append((sample, dtype, (gradient != 0) & is_coarse))

    def after_step(self, optimizer: Optimizer) -> None:
        self._previous[optimizer.index] = [group.get("lr") for group in optimizer.groups]
        if (pushed := self._pushed.pop(optimizer.index, [])) and optimizer.update:
            keys = [
                (f"{s.weight.copies} #{optimizer.index}", s.weight.name, d) for s, d, _ in pushed
            ]
            counts = [((each & (s.change() == 0)).sum(), each.sum()) for s, _, each in pushed]
            self.defer(partial(_entries, keys), counts, optimizer.update.skipped)

    def _at_risk(self, optimizer: Optimizer) -> dict[int, float]:
        """Return the parameters, by id, whose lost updates count.

        Small steps are the point of a warm-up and of a decay's end. So with each comes the largest
        step that is yet to come in a warm-up, or 0: only weights too coarse even for that count.
        """
        risks: dict[int, float] = {}
        rates = zip(optimizer.groups, self._previous.get(optimizer.index, ()), strict=False)
        for index, (group, previous) in enumerate(rates):
            rate, planned = group.get("lr"), group.get("max_lr", group.get("initial_lr"))
            if not (isinstance(rate, float) and isinstance(previous, float) and rate > 0):
                continue
            planned, key = planned if isinstance(planned, float) else 0.0, (optimizer.index, index)
            peak = self._peaks[key] = max(self._peaks.get(key, 0.0), previous, planned)
            if rate == previous or peak / 2 <= rate < previous:
                risks |= dict.fromkeys(map(id, group["params"]), 0.0)
            elif previous < rate <= planned and "betas" in group:  # Adam steps by about its rate
                risks |= dict.fromkeys(map(id, group["params"]), planned)
        return risks

    @classmethod
    def judge(cls, window: Report, total: Report) -> Finding | None:
        for span in (total, window):
            counts = state(span, ROUNDED, Rounded).counts
            shares = {
                key: lost / seen
                for key, (lost, seen) in counts.items()
                if seen >= _FEWEST_UPDATES and lost >= _NEARLY_ALL * seen
            }
            if not shares:
                continue
            name, dtype = worst = max(shares, key=shares.__getitem__)
            evidence = (
                f"By step {window.step:,}, {dtype} has rounded away {shares[worst]:.1%} of "
                f"{counts[worst][1]:,} sampled updates to {name}."
            )
            if rest := [other for other, _ in shares if other != name]:
                evidence += f" It loses {_NEARLY_ALL:.0%} or more in {spelled(some(rest))} too."
            return Finding(cls.kind, name, window.step, "warning", evidence, _ADVICE)
        return None


def _dtype(sample: Sample) -> str:
    return str(sample.before.dtype).removeprefix("torch.")


def _entries(keys: Sequence[tuple[str, str, str]], counts: Any, skipped: float) -> Entries:
    rounded: dict[str, dict[tuple[str, str], tuple[int, int]]] = {}
    for (copies, name, dtype), count in zip(keys, counts, strict=True):
        rounded.setdefault(copies, {})[name, dtype] = count
    return [] if skipped else [((ROUNDED, copies), Rounded(own)) for copies, own in rounded.items()]
