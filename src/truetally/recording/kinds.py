"""How each recording call reduces its observations: from numbers, from arrays, on a device."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from truetally.recording import host, peaks
from truetally.recording.deferred import Deferred
from truetally.recording.operands import Batch
from truetally.recording.partials import Latest
from truetally.states import Flops, Loss, Max, Mean, Min, Norm, Rate, State, Sum
from truetally.states.arithmetic import as_float


@dataclass(frozen=True, eq=False)
class Kind:
    """One row of the table below."""

    name: str
    of_numbers: Callable[[list[Any]], State]
    of_arrays: Callable[[Batch], State]
    on_device: Callable[[Batch], Deferred]
    # Turns the buffer's state into the report's, given the phase and the call's own option.
    finish: Callable[[Any, str, Any], State] | None = None
    paired: bool = False  # an observation is (total, weight), not a bare number
    discardable: bool = True  # a discarded step takes it along
    replicated: bool = True  # the Tally's `replicated_dims` apply to it

    def observation(self, batch: Batch) -> Any:
        """Return a batch of host scalars as `of_numbers` takes it."""
        if not self.paired:
            return batch.values
        as_given = batch.summed or self is LAST
        return batch.values if as_given else batch.values * batch.weights, batch.weights


# The device modules import torch, so they load only when a tensor calls for them.
def _totals(cls: type[Mean] | type[Sum], batch: Batch) -> Deferred:
    from truetally.recording.device.totals import totals

    return totals(cls, batch)


def _extremes(cls: type[Min | Max], batch: Batch) -> Deferred:
    from truetally.recording.device.picks import extremes

    return extremes(cls, batch)


def _newest(batch: Batch) -> Deferred:
    from truetally.recording.device.picks import newest

    return newest(batch)


def _histogram(batch: Batch) -> Deferred:
    from truetally.recording.device.histogram import histogram

    return histogram(batch)


def _weighted(cls: type[Mean], *, replicated: bool = True) -> Kind:
    reducers = cls.of, partial(host.mean, cls), partial(_totals, cls)
    return Kind(cls.kind, *reducers, paired=True, replicated=replicated)


def _extreme(cls: type[Min | Max]) -> Kind:
    reducers = cls.of, partial(host.extreme, cls), partial(_extremes, cls)
    return Kind(cls.kind, *reducers, replicated=False)


def _distribution(numbers: list[float]) -> State:
    return host.distribution(Batch(np.array([as_float(number) for number in numbers])))


def _rate(state: Sum, phase: str, _: None) -> Rate:
    return Rate(state.total, state.carry, state.nonfinite, state.nonfinite_total, phase)


def _flops(state: Sum, phase: str, peak_or_dtype: float | str) -> Flops:
    peak = peaks.current(peak_or_dtype) if isinstance(peak_or_dtype, str) else peak_or_dtype
    flops = Flops(*_rate(state, phase, None).fields())
    if isinstance(peak, str):
        return dataclasses.replace(flops, no_peak=peak)
    return dataclasses.replace(flops, peak_seconds=as_float(state.total) / peak)


def _last(state: Latest, *_: object) -> State:
    return state.last()


MEAN = _weighted(Mean)
LOSS = _weighted(Loss)
NORM = _weighted(Norm, replicated=False)
SUM = Kind("sum", Sum.of, host.total, partial(_totals, Sum))
RATE = dataclasses.replace(SUM, name="rate", finish=_rate, discardable=False)
FLOPS = dataclasses.replace(RATE, name="flops", finish=_flops)
MIN = _extreme(Min)
MAX = _extreme(Max)
LAST = Kind("last", Latest.of, host.latest, _newest, _last, True, False, False)
DISTRIBUTION = Kind("distribution", _distribution, host.distribution, _histogram)

BY_NAME = {k.name: k for k in (MEAN, LOSS, NORM, SUM, RATE, FLOPS, MIN, MAX, LAST, DISTRIBUTION)}


def _ready_made(_: Any) -> Any:
    raise AssertionError("these buffers take states, not observations")


STATE = Kind("state", _ready_made, _ready_made, _ready_made)
TIMER = dataclasses.replace(STATE, name="timer", discardable=False, replicated=False)
