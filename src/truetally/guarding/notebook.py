"""Where the guard's parts write: values may be on a device, and become states when it is read."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from truetally.distributed.wire import Slot
from truetally.hooks import Function, Hook, Shield
from truetally.recording import Tally
from truetally.recording.context import is_capturing
from truetally.recording.listeners import Subscription
from truetally.states import State
from truetally.states.guard import Sighting

Entries = Iterable[tuple[str | Slot, State]]


class Notebook:
    """One rank's way into the Tally. `failed` takes any error of the guard's own."""

    def __init__(self, tally: Tally, subscription: Subscription, failed: Function) -> None:
        self.tally, self._subscription = tally, subscription
        self.shield = Shield(failed)
        self.locate()

    def locate(self) -> None:
        """Ask the Tally where this rank stands, which changes if it joins a group later."""
        self.rank, self.world_size = self.tally.rank, self.tally.world_size
        self.me = 1 << self.rank  # the set of ranks that holds just this one

    def hook(self, function: Function, traced: Function | None = lambda *_: None) -> Hook:
        """Return a hook whose first error turns all of the guard's hooks off.

        In a compiled graph it does what `traced` does. With None, it breaks the graph and runs.
        """
        return self.shield.hook(partial(_unless_captured, function), traced)

    def add(self, name: str, state: State) -> None:
        """Record a state that the host knows."""
        self._subscription.record((), lambda _: [((name, ""), state)])

    def sight(self, name: str, step: int, facts: dict[str, Any]) -> None:
        self.add(name, Sighting(step, self.me, facts))

    def defer(self, build: Callable[..., Entries], *values: Any) -> None:
        """Record the entries of `build(*values)`, with a number for each 0-dimensional tensor.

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
        self._subscription.record(waiting, lambda arrays: self.shield.call(settle, arrays) or [])


def _unless_captured(function: Function, *args: Any) -> None:
    if not is_capturing():
        function(*args)


def _read_on_the_host(value: Any, waiting: list[Tensor]) -> Any:
    if type(value) in (list, tuple):
        return tuple([_read_on_the_host(item, waiting) for item in value])
    if isinstance(value, Tensor):
        if value.is_cpu:
            return value.item()
        waiting.append(value)
    return value


def _filled(value: Any, arrays: Iterator[Any]) -> Any:
    if type(value) is tuple:
        return tuple([_filled(item, arrays) for item in value])
    return next(arrays).item() if isinstance(value, Tensor) else value
