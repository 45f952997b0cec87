"""Lets a torchmetrics metric whose states are sums travel in a Tally's one exchange."""

import copy
import zlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from truetally.errors import missing_extra
from truetally.recording.deferred import Deferred
from truetally.reduce.transfer import widen
from truetally.states import State, Undefined
from truetally.states.state import Readings

try:
    from torchmetrics import Metric
    from torchmetrics.utilities.data import dim_zero_sum
except ImportError as error:
    raise missing_extra("torchmetrics") from error

__all__ = ["Summed"]

# A state holds only numbers, so it finds the metric that reads them by its signature.
_METRICS: dict[str, Metric] = {}


class Summed:
    """Wraps a metric. Calling it with one batch gives that batch's state, for `tally.add`.

    The metric itself is left alone, and never synchronises. A result with several numbers gives
    one reading for each index or key.

    >>> import truetally as tt
    >>> from torchmetrics.classification import BinaryPrecision
    >>> tally, precision = tt.Tally(sinks=[]), Summed(BinaryPrecision())
    >>> tally.add("precision", precision(torch.tensor([1, 1, 1]), torch.tensor([1, 1, 1])))
    >>> tally.add("precision", precision(torch.tensor([1]), torch.tensor([0])))
    >>> tally.flush(1)["precision"]
    0.75
    """

    def __init__(self, metric: Metric) -> None:
        _check(metric)
        self._metric = metric.clone()
        self._metric.reset()
        self._signature = _signature(self._metric)
        _METRICS[self._signature] = self._metric.clone().cpu()

    def __call__(self, *args: Any, **kwargs: Any) -> Deferred:
        """Take what the metric's `update` takes. The sums stay on their device until the flush."""
        metric = self._metric
        tensors = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor))
        device = next((tensor.device for tensor in tensors), metric.device)
        if device != metric.device:
            metric.to(device, non_blocking=device.type != "cpu")
        for name, default in metric._defaults.items():
            setattr(metric, name, _zeros_like(default, device))
        metric.update(*args, **kwargs)
        sums = {name: torch.as_tensor(getattr(metric, name)).detach() for name in metric._defaults}
        return _Sums(self._signature, {name: widen(part) for name, part in sums.items()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A spawned rank unpickles the module that holds this, and must learn the metric too.
        vars(self).update(state)
        _METRICS.setdefault(self._signature, self._metric.clone().cpu())


class MetricSums(State, kind="torchmetrics"):
    """A metric's states as nested tuples of numbers, which its own `compute` reads."""

    settings = ("metric",)

    metric: str = ""
    sums: dict[str, Any] = field(default_factory=dict)

    def read(self) -> Readings:
        if not self.sums:
            return {"value": Undefined("nothing was observed")}
        if self.metric not in _METRICS:
            return {"value": Undefined(f"{self.metric} is unknown here; wrap it in Summed first")}
        metric = copy.copy(_METRICS[self.metric])
        for name, numbers in self.sums.items():
            exact = not torch.tensor(numbers).is_floating_point()
            setattr(metric, name, torch.tensor(numbers, dtype=None if exact else torch.float64))
        # The class's own method: the instance's is wrapped in a collective.
        return {key or "value": value for key, value in _numbers(type(metric).compute(metric))}


@dataclass(frozen=True)
class _Sums(Deferred):
    metric: str
    sums: dict[str, Tensor]
    kind = MetricSums.kind

    def tensors(self) -> Sequence[Tensor]:
        return list(self.sums.values())

    def lane(self) -> Hashable:
        return self.metric, super().lane()

    def then(self, later: "_Sums") -> "_Sums":
        return replace(self, sums={name: a + later.sums[name] for name, a in self.sums.items()})

    def settle(self, arrays: Sequence[Any]) -> State:
        pairs = zip(self.sums, arrays, strict=True)
        return MetricSums(self.metric, {name: _tuples(array.tolist()) for name, array in pairs})


def _check(metric: Metric) -> None:
    name = type(metric).__name__
    if not isinstance(metric, Metric):
        raise TypeError(f"Summed takes one torchmetrics Metric, not a {name}")
    if not metric._defaults or any(isinstance(child, Metric) for child in metric.children()):
        raise TypeError(f"{name} keeps its states in other metrics; wrap each of those instead")
    for state, default in metric._defaults.items():
        summed = metric._reductions[state] is dim_zero_sum and isinstance(default, Tensor)
        if not summed or torch.as_tensor(default).any():
            raise TypeError(
                f"{name}'s state {state!r} is not a sum from zero, so it cannot be merged exactly; "
                "a curve such as AUROC has summed states when given thresholds="
            )


def _signature(metric: Metric) -> str:
    """Name the class and its options, alike in every process."""
    bookkeeping = vars(_Bare()).keys() | metric._defaults.keys()
    options = {key: value for key, value in vars(metric).items() if key not in bookkeeping}
    described = repr(_describe({**options, **dict(metric.named_buffers())}))
    return f"{type(metric).__name__}:{zlib.crc32(described.encode()):08x}"


class _Bare(Metric):
    def update(self) -> None: ...

    def compute(self) -> None: ...


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.tolist()
    if isinstance(value, Mapping):
        return sorted((str(key), _describe(item)) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, tuple | list):
        return [_describe(item) for item in value]
    if isinstance(value, int | float | str | None):
        return value
    return getattr(value, "__qualname__", type(value).__qualname__)


def _zeros_like(default: Any, device: torch.device) -> Tensor:
    return widen(torch.zeros_like(default, device=device))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _numbers(result: Any, key: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(result, Tensor):
        result = result.item() if result.numel() == 1 else result.tolist()
    if not isinstance(result, Mapping | tuple | list):
        yield key, result
        return
    for name, part in result.items() if isinstance(result, Mapping) else enumerate(result):
        yield from _numbers(part, f"{key}/{name}" if key else str(name))
