"""The wrapper, the metrics that it accepts, and the name by which ranks know one."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from truetally.integrations.torchmetrics.states import METRICS, Pending
from truetally.integrations.torchmetrics.updates import update_for
from truetally.recording.deferred import Deferred

_COLLECT = "use tally.collect(name, metric, predictions, targets)"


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
        if not isinstance(metric, Metric):
            given = type(metric).__name__
            raise TypeError(f"Summed takes one torchmetrics Metric, not a {given}; {_COLLECT}")
        self._metric = _fresh(metric)
        _check(_fresh(metric))
        self._signature = _signature(self._metric)
        METRICS[self._signature] = _fresh(metric).cpu()

    def __call__(self, *args: Any, **kwargs: Any) -> Deferred:
        """Take what the metric's `update` takes. The sums stay on their device until the flush."""
        observe = self._observe
        if torch.compiler.is_compiling():  # whose rounding and guards have no place in it
            observe = torch.compiler.disable(observe)
        return observe(args, kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A spawned rank unpickles the module that holds this, and must learn the metric too.
        vars(self).update(state)
        METRICS.setdefault(self._signature, _fresh(self._metric).cpu())

    def _observe(self, args: Any, kwargs: dict[str, Any]) -> Deferred:
        metric = self._metric
        tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
        if tensors and not any(tensor.numel() for tensor in tensors):
            return Pending(self._signature, ())
        if tensors and (device := tensors[0].device) != metric.device:
            metric.to(device, non_blocking=device.type != "cpu")
        with torch.no_grad():
            sums = update_for(metric)(metric, *args, **kwargs)
        return Pending(self._signature, ((1, sums),))


def _fresh(metric: Metric) -> Metric:
    metric = metric.clone()
    metric.reset()
    return metric


def _check(metric: Metric) -> None:
    """Raise unless the metric's states are sums from zero. This spoils the metric."""
    name, defaults = type(metric).__name__, metric.metric_state
    if not defaults or any(isinstance(child, Metric) for child in metric.children()):
        raise TypeError(
            f"{name} keeps its states in other metrics; wrap each of those, or {_COLLECT}"
        )
    wrong = [key for key, s in defaults.items() if not isinstance(s, Tensor) or s.any()]
    if not wrong:
        # The metric shows how it merges, if two ranks seem to hold 2 and 3.
        metric.sync(lambda zero, **_: [zero + 2, zero + 3], distributed_available=lambda: True)
        merged: dict[str, Any] = metric.metric_state
        wrong = [key for key in defaults if not _is_all(merged[key], 5, like=defaults[key])]
    if wrong:
        raise TypeError(
            f"{name}'s state {wrong[0]!r} is not a sum from zero, so it cannot be merged exactly; "
            f"{_COLLECT}, or give a curve such as AUROC thresholds="
        )
    is_ssim = any("StructuralSimilarity" in cls.__name__ for cls in type(metric).__mro__)
    if is_ssim and getattr(metric, "data_range", 1) is None:
        raise TypeError(
            f"{name} would take its range from each batch, so its value would depend on the "
            f"batch size; give it data_range=, or {_COLLECT}"
        )


def _is_all(state: Any, number: int, like: Any) -> bool:
    return isinstance(state, Tensor) and state.shape == like.shape and bool((state == number).all())


def _signature(metric: Metric) -> str:
    """Name the class and its options, alike in every process."""
    bookkeeping = vars(_Bare()).keys() | metric.metric_state.keys()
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
