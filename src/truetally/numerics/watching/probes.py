"""What to measure of one tensor of one layer, when, and under which keys."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from truetally.numerics import records
from truetally.numerics.casts import plan
from truetally.numerics.measurement import scan
from truetally.numerics.targets import DelayedScaling, Target
from truetally.recording import Deferred
from truetally.states import State, TensorStats
from truetally.states.tensor_stats import NamedStats

Schedule = Callable[[int], bool]


@dataclass(frozen=True)
class View:
    """One state to build from a record: all its statistics, or Transformer Engine's `names`."""

    suffix: str = ""
    target: str = ""
    format: str = ""
    names: str = ""

    def __call__(self, record: NDArray[Any]) -> State:
        state = records.settle(record, self.target, self.format)
        return NamedStats({self.names: state.fields()}) if self.names else state


@dataclass(frozen=True)
class Probe:
    """One pass over a tensor. With `columnwise`, blocks run down the matrix that it flattens to."""

    tensor: str
    schedule: Schedule
    target: Target | None
    views: tuple[View, ...]
    columnwise: bool = False

    def scan(self, x: Tensor, loss_scale: Tensor | None) -> Tensor:
        """Return the record, without waiting for the device."""
        if self.columnwise and x.ndim > 1:
            x = x.flatten(0, -2).T
        record = scan(x, plan(x, self.target))
        if loss_scale is None:
            return record
        return records.unscaled(record, loss_scale.to(record.device, non_blocking=True))

    def states(self, record: Tensor) -> Iterator[tuple[str, State | Deferred]]:
        """Yield what to add to the Tally, each with the end of its key."""
        for view in self.views:
            if record.is_cpu:
                yield view.suffix, view(record.numpy())
            else:
                kind = NamedStats.kind if view.names else TensorStats.kind
                yield view.suffix, records.Waiting(kind, view, [record])

    def step(self) -> None:
        """End a step."""
        if isinstance(self.target, DelayedScaling):
            self.target.amaxes.step()
