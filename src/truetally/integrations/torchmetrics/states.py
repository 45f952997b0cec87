"""A metric's sums as a state, and on their way to one from a device."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from truetally.errors import reraise_interruption
from truetally.integrations.torchmetrics.precision import InFloat64
from truetally.integrations.torchmetrics.sums import AS_LOGITS, LOGITS, NANS, Sums, count_in
from truetally.recording.deferred import Deferred
from truetally.states import State, Undefined
from truetally.states.collected import flattened
from truetally.states.state import Readings

# A state holds only numbers, so it finds the metric that reads them by its signature.
METRICS: dict[str, Metric] = {}

# R² takes a sum of squares below 1e-4 for 0. It is a ratio, so the data's unit can be changed to
# one where none is that small. A power of two rounds nothing.
_UNIT = 2.0**-100


class MetricSums(State, kind="torchmetrics"):
    """A metric's `Sums` as nested tuples of numbers, which its own `compute` reads."""

    settings = ("metric",)

    metric: str = ""
    sums: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Any] = field(default_factory=dict)

    def merge(self, other: "MetricSums") -> "MetricSums":
        return _state(self.metric, [self._arrays(), other._arrays()])

    def read(self) -> Readings:
        if not self.sums:
            return {"value": Undefined("nothing was observed")}
        if self.metric not in METRICS:
            return {"value": Undefined(f"{self.metric} is unknown here; wrap it in Summed first")}
        try:
            with InFloat64():
                result = self._compute()
        except RuntimeError as error:  # a user's own may mix in float32 tensors
            reraise_interruption(error)
            result = self._compute()
        readings = dict(flattened(result))
        return readings | ({"nonfinite": self.sums[NANS]} if self.sums.get(NANS) else {})

    def _compute(self) -> Any:
        metric, states = copy.copy(METRICS[self.metric]), self._arrays().states
        for name in states.keys() - {LOGITS, NANS}:
            state = states[name]
            if states.get(LOGITS, 0):
                state = state + states.get(AS_LOGITS + name, 0)
            if self.origins and name != count_in(states):
                state = state / _UNIT ** (1 if name in self.origins else 2)
            setattr(metric, name, torch.tensor(state.tolist(), dtype=_dtype(state)))
        if getattr(metric, "rmse_map", 0) is None:  # made by `update`, and not part of the result
            metric.rmse_map = torch.zeros(())
        # The class's own method: the instance's is wrapped in a collective.
        return type(metric).compute(metric)

    def _arrays(self) -> Sums:
        return Sums(*({k: np.array(v) for k, v in d.items()} for d in (self.sums, self.origins)))


@dataclass(frozen=True)
class Pending(Deferred):
    """The sums of runs of batches, each with how many it has, the longest first."""

    metric: str
    runs: tuple[tuple[int, Sums], ...]
    kind = MetricSums.kind

    def tensors(self) -> Sequence[Tensor]:
        return [tensor for _, sums in self.runs for part in sums for tensor in part.values()]

    def merge_key(self) -> Hashable:
        named = (item for _, sums in self.runs[:1] for part in sums for item in part.items())
        return self.metric, *((name, t.device, t.dtype, t.shape) for name, t in named)

    def then(self, later: "Pending") -> "Pending":
        runs = list(self.runs)
        for count, sums in later.runs:
            # Adding in pairs is no more work than a running sum, whose error grows with its length.
            while runs and runs[-1][0] <= count:
                more, earlier = runs.pop()
                count, sums = count + more, earlier.plus(sums)
            runs.append((count, sums))
        return replace(self, runs=tuple(runs))

    def settle(self, arrays: Sequence[Any]) -> State:
        rest = iter(arrays)
        runs = [Sums(*({name: next(rest) for name in p} for p in sums)) for _, sums in self.runs]
        return _state(self.metric, runs)


def _state(metric: str, parts: Sequence[Sums]) -> MetricSums:
    with np.errstate(all="ignore"):
        whole = reduce(Sums.plus, parts, Sums({}, {}))
    return MetricSums(metric, *({k: _tuples(v.tolist()) for k, v in p.items()} for p in whole))


def _dtype(array: Any) -> torch.dtype:
    return torch.int64 if array.dtype.kind == "i" else torch.float64


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
