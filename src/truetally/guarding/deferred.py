"""Records states whose numbers may still be on a device, without waiting for it."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from truetally.analysis.detectors.detector import Entries
from truetally.distributed.wire import Slot
from truetally.hooks import Shield
from truetally.recording.listeners import Subscription
from truetally.states import State


def defer(
    subscription: Subscription, shield: Shield, build: Callable[..., Entries], *values: Any
) -> None:
    """Record the entries of `build(*values)`, with each tensor as a number or a list of them.

    The tensors may stand in lists and tuples, and must not change afterwards.
    """
    waiting: list[Tensor] = []
    held = _read_on_the_host(values, waiting)

    def settle(arrays: list[Any]) -> list[tuple[Slot, State]]:
        if any(isinstance(array, Exception) for array in arrays):
            return []  # the device has failed, which the training will hear of
        entries = build(*(_filled(held, iter(arrays)) if arrays else held))
        return [((key, "") if isinstance(key, str) else key, state) for key, state in entries]

    # A device's values are settled in the flush, and so outside any hook.
    subscription.record(waiting, lambda arrays: shield.call(settle, arrays) or [])


def _read_on_the_host(value: Any, waiting: list[Tensor]) -> Any:
    if type(value) in (list, tuple):
        return tuple([_read_on_the_host(item, waiting) for item in value])
    if isinstance(value, Tensor):
        if value.is_cpu:
            return value.tolist()
        waiting.append(value)
    return value


def _filled(value: Any, arrays: Iterator[Any]) -> Any:
    if type(value) is tuple:
        return tuple([_filled(item, arrays) for item in value])
    return next(arrays).reshape(value.shape).tolist() if isinstance(value, Tensor) else value
