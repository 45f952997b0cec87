"""An optimizer's learning rate and step count: what a resume should carry on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truetally.analysis.checks.guard.evidence import state
from truetally.guarding.notebook import Entries, Notebook
from truetally.guarding.optimizers import rounds_to_nearest
from truetally.guarding.tensors import shard
from truetally.report import Report
from truetally.states.guard import RATES, STATE_STEPS, Series

COMPARED = 4


class Schedule:
    """Remembers one optimizer's progress, and keeps what its first steps after a resume show."""

    def __init__(
        self, notebook: Notebook, optimizer: torch.optim.Optimizer, index: int, past: Report
    ) -> None:
        self._notebook, self._optimizer = notebook, optimizer
        self._keys = f"{RATES}{index}", f"{STATE_STEPS}{index}"
        self._rates, self._state_steps = (state(past, key, Series) for key in self._keys)
        self._count = self._rates.count
        self._resumed_rates: list[Any] = []
        self._resumed_steps: Any = 0
        self._rate: Any = 0.0
        self._previous: list[Any] = []
        self._peaks: dict[int, float] = {}

    def before_step(self) -> None:
        rate = self._optimizer.param_groups[0].get("lr")
        self._rate = 0.0 if rate is None else _kept(rate)
        if not self._resumed_rates:
            self._resumed_steps = self._steps_taken()

    def after_step(self) -> None:
        self._previous = [group.get("lr") for group in self._optimizer.param_groups]
        if len(self._resumed_rates) < COMPARED:
            self._resumed_rates.append(self._rate)
        count, (rates, state_steps) = self._count, self._keys
        self._count += 1

        def build(rate: float, steps: float) -> Entries:
            yield rates, Series.of(count, float(rate), 2)
            yield state_steps, Series(count + 1, (), (int(steps),))

        if self._notebook.rank == 0:
            self._notebook.defer(build, self._rate, self._steps_taken())

    def across_the_resume(self) -> tuple[Any, ...] | None:
        """Return the values for `facts`, if this optimizer stepped before a resume and since."""
        if not (self._state_steps.latest and self._resumed_rates):
            return None
        steps = self._state_steps.latest[-1], self._resumed_steps
        return steps, (self._rates.head[:COMPARED], self._rates.latest, self._resumed_rates)

    def at_risk(self) -> dict[int, float]:
        """Return what `Look.take_gradients` takes.

        Small steps are the point of a warm-up and of a decay's end, so those do not count.
        """
        risks: dict[int, float] = {}
        if not rounds_to_nearest(self._optimizer):
            return risks
        for index, group in enumerate(self._optimizer.param_groups):
            rate, planned = group.get("lr"), group.get("max_lr", group.get("initial_lr"))
            previous = self._previous[index] if index < len(self._previous) else None
            if not (isinstance(rate, float) and isinstance(previous, float) and rate > 0):
                continue
            planned = planned if isinstance(planned, float) else 0.0
            peak = self._peaks[index] = max(self._peaks.get(index, 0.0), previous, planned)
            if rate == previous or peak / 2 <= rate < previous:
                risks |= dict.fromkeys(map(id, group["params"]), 0.0)
            elif previous < rate <= planned and "betas" in group:  # Adam steps by about its rate
                risks |= dict.fromkeys(map(id, group["params"]), planned)
        return risks

    def _steps_taken(self) -> Any:
        """Return the optimizer's own count, or the guard's if it has a state that keeps none."""
        first = next(filter(None, self._optimizer.state.values()), None)
        if not isinstance(first, dict):
            return 0
        return _kept(first.get("step", max(self._count, 2)))


def facts(schedules: Sequence[tuple[int, Any]]) -> dict[Any, Any]:
    """Return what the rule on resumes reads, for each optimizer's index."""
    return {index: {"state_steps": steps, "rates": rates} for index, (steps, rates) in schedules}


def _kept(number: Any) -> Any:
    """Copy a number that may be a tensor, which the optimizer changes in place."""
    if not isinstance(number, Tensor):
        return number
    return (
        number.item() if number.is_cpu else shard(number).to(torch.float32, copy=True).reshape(())
    )
