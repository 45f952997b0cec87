"""What to measure of one tensor of one layer, when, and under which keys."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from truetally.numerics import pieces, records, reference, scales
from truetally.numerics.casts import GIVEN, Cast, plan
from truetally.numerics.measurement import REFERENCE_SHARE, scan
from truetally.numerics.targets import DelayedScaling, Target
from truetally.numerics.torchao import Float8Cast
from truetally.recording.deferred import Deferred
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
    target: Target | Float8Cast | None
    views: tuple[View, ...]
    columnwise: bool = False

    def scan(self, x: Tensor, loss_scale: Tensor | None) -> Tensor:
        """Return the record, without waiting for the device."""
        if self.columnwise and x.ndim > 1:
            x = x.flatten(0, -2).T
        target = self.target
        record = (
            _scan_float8(x, target) if isinstance(target, Float8Cast) else scan(x, plan(x, target))
        )
        if loss_scale is None:
            return record
        # A copy to the host that does not wait may be read before it is done.
        loss_scale = loss_scale.to(record.device, non_blocking=not record.is_cpu)
        return records.unscaled(record, loss_scale)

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


def _scan_float8(x: Tensor, cast: Float8Cast) -> Tensor:
    x = cast.operand(x)
    if cast.axis is None or not x.numel():
        return scan(x, Cast(GIVEN, cast.format, cast.scale(scales.amax(x))))
    # The kernels' blocks are too short for a scale that covers a whole row.
    rows = max(pieces.limit_for(x) // REFERENCE_SHARE // x.shape[1], 1)
    record = records.fold(
        reference.scan(part, Cast(GIVEN, cast.format, cast.scale(part.abs().amax(1, True))))
        for part in x.split(rows)
    )
    assert record is not None
    return record
